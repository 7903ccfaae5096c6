"""Blocks: the rows that a buffer has added or changed since a mark, with their frames as stored.

Checkpoints and the mirror on a device know a buffer by these alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

__all__: list[str] = []

# Flat arrays under the names of a checkpoint's members, which docs/formats.md describes. Columns
# and frames are bytes, but a column of text is an array of `str` objects. A block is good only
# until the next is taken.
Block = dict[str, NDArray[Any]]
_Result = TypeVar("_Result")


class Mark(NamedTuple):
    """How far a buffer had got. The default lies before everything."""

    head: int = 0
    rewrites: int = 0
    mass_changes: int = 0


@dataclasses.dataclass
class Export:
    """A buffer at one instant.

    Attributes
    ----------
    spec, counters, random_state : dict
        As a checkpoint's manifest has them.
    first : int
        The id of the first row in `added`.
    added : iterator of Block
        Consecutive rows, up to the newest. An episode that `episode_resumes` goes on from a row
        before `first`, and so brings no frames for its first state.
    changed : callable
        ``changed(part)`` gives the earlier rows whose "extras", "reward" or "priority" may have
        changed, as blocks of `ids` and those members.
    lengths : dict
        How many entries some members would have in all the live rows.
    mark : Mark
        For the next export.
    """

    spec: dict[str, Any]
    counters: dict[str, Any]
    random_state: dict[str, Any]
    first: int
    added: Iterator[Block]
    changed: Callable[[str], Iterable[Block]] = lambda part: ()
    lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    mark: Mark = dataclasses.field(default_factory=Mark)


class Exporting(Protocol):
    """The private pair that goes with `Replay`."""

    def _export(
        self,
        use: Callable[[Export], _Result],
        since: Mark | None = None,
        *,
        pauses: bool = True,
        with_slots: bool = False,
    ) -> _Result:
        """Call `use` with its rows since a mark, which are good until that returns.

        Without `pauses`, others go on writing meanwhile. Such exports take turns, and begin at no
        mark. With `with_slots`, blocks also have `slots_N`, which numbers the place of each frame
        that they bring, and `states_N`, the places of each row's two states.
        """

    def _import(self, export: Export) -> None:
        """Take in a whole export, or one since the last. Nobody else may be using the buffer."""


def spec_of(buffer: Exporting) -> dict[str, Any]:
    return buffer._export(lambda export: export.spec)
