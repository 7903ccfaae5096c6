"""Blocks: the rows that a buffer has added or changed since a mark, with their frames as stored.

Checkpoints, the mirror on a device and whatever crosses a network know a buffer by these alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._options import description
from .batches import Steps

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
        resumes: bool = True,
    ) -> _Result:
        """Call `use` with its rows since a mark, which are good until that returns.

        Without `pauses`, others go on writing meanwhile. Such exports take turns, and begin at no
        mark. With `with_slots`, blocks also have `slots_N`, which numbers the place of each frame
        that they bring, and `states_N`, the places of each row's two states. Without `resumes`,
        every episode brings its first state.
        """

    def _import(self, export: Export) -> None:
        """Take in a whole export, or one since the last. Nobody else may be using the buffer."""


NO_ROW, BREAK, NEWEST = -1, -2, -3


class Arrivals(NamedTuple):
    """Consecutive rows of a remote writer, from its own id `first` on.

    Attributes
    ----------
    envs : int64 array
        -1 for the rows of whole episodes.
    follows : int64 array
        The id of the row that each goes on from, or NEWEST for whichever ends its environment's
        open episode. Otherwise NO_ROW, or BREAK after a silent reset.
    ends : bool array
        Whether each closes its episode.
    priorities : float64 array
        Infinity stands for the largest so far.
    """

    writer: int
    first: int
    steps: Steps
    envs: NDArray[Any]
    follows: NDArray[Any]
    ends: NDArray[Any]
    priorities: NDArray[Any]


class Linking(Protocol):
    """What the two ends of a link need besides `Exporting`."""

    def _add_arrivals(self, arrivals: Arrivals) -> int:
        """Add them and move their writer's receipt, as one step. Returns the first new id."""

    def _receipt(self, writer: int) -> tuple[int, int] | None:
        """Its own id of the row that comes next, and the buffer's id after its last row."""

    def _mark_ledger(self, name: int) -> None:
        """Give the name an empty receipt, which lasts only while no writer is forgotten."""

    def _end_episodes_at(self, ids: dict[int, int]) -> None:
        """End the open episode of each of these environments, if that id is its newest."""

    def _hold_from(self, writer: int, first: int) -> int:
        """As this writer's outbox, refuse adds that would evict rows from `first` on.

        Returns the oldest of them that is still there. A new buffer's ids start at `first`.
        """

    def _open_ids(self) -> NDArray[Any]:
        """For each environment, the newest id of its open episode, or -1."""


def spec_of(buffer: Exporting) -> dict[str, Any]:
    return buffer._export(lambda export: export.spec)


def count_frames(
    depth: int, shifts: NDArray[Any], bases: NDArray[Any], rows: int, episodes: int
) -> int:
    """How many frames of a field the first rows bring, if they begin so many episodes."""
    shifted = int(np.count_nonzero(shifts[:rows]))
    return (episodes + rows - shifted) * depth + shifted + int(bases[:episodes].sum())


def depths_of(spec: dict[str, Any]) -> list[int]:
    return [leaf["frame_stack"] for _, leaf in description.leaves("obs", spec["fields"]["obs"])]


def count_entries(block: Block, name: str, rows: int, episodes: int, depths: list[int]) -> int:
    """How many of a member's belong to the first rows, which are of so many episodes."""
    kind, _, field = name.rpartition("_")
    if kind in ("episode", "bases"):
        return episodes
    if kind not in ("frames", "packed", "sizes", "ages"):
        return len(block[name]) // len(block["next"]) * rows
    depth, none = depths[int(field)], np.zeros(0, np.uint8)
    marks = block.get(f"shifted_{field}", none), block.get(f"bases_{field}", none)

    def frames_of(rows: int, episodes: int) -> int:
        resumed = np.count_nonzero(block.get("episode_resumes", none)[:episodes])
        return count_frames(depth, *marks, rows, episodes) - depth * int(resumed)

    if kind == "packed":
        return int(block[f"sizes_{field}"][: frames_of(rows, episodes)].sum(dtype=np.int64))
    every = frames_of(len(block["next"]), len(block["episode_first"]))
    return len(block[name]) // every * frames_of(rows, episodes)
