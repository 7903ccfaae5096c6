"""`Replay`, and the methods that every buffer gets from its basic ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..batches import BatchSize, Chunks, Episodes, Steps
from ..protocol import BasicReplay
from . import chunks, episodes

if TYPE_CHECKING:
    from typing import Protocol
else:  # a real one would give every buffer a metaclass, and so a slow `isinstance`
    Protocol = object


class Derived(Protocol):
    """Each method calls a function that needs only a `BasicReplay`."""

    __slots__ = ()

    def episodes(self: Any) -> Episodes:
        """A table of the episodes that have live rows, in the order of their ids: oldest first.

        It holds NumPy arrays, wherever the buffer lies.
        """
        return episodes.list_episodes(self)

    def episode(self: Any, id: int) -> Steps:
        """The live steps of the episode with this id, which is as in `episodes` and `locate`.

        Raises
        ------
        ValueError
            If there is no such episode, or all of it has been evicted.
        """
        return episodes.read_episode(self, id)

    def sample_at(
        self: Any,
        batch_size: BatchSize,
        offsets: chunks.Offsets,
        *,
        after: int = 0,
        beta: float = 0.4,
    ) -> Chunks:
        """Draw rows as `sample` does, and copy each field at its own offsets from them.

        An offset that would leave the live rows of its episode repeats the nearest of them, and
        there the field's entry in `masks` is false.

        Parameters
        ----------
        batch_size : int, or a shape
        offsets : dict
            A list of offsets for each name or path to copy, which are as for `take`. An example is
            ``{("obs", "pixels"): [-1, 0], "action": range(16)}``.
        after : int
            Draw only rows that have so many live steps after them in their episode.
        beta : float
            The exponent of the importance weights.
        """
        return chunks.sample_at(self, batch_size, offsets, after, beta)

    def take_at(self: Any, ids: Any, offsets: chunks.Offsets) -> Chunks:
        """What `sample_at` would give for the rows with these ids, with weight 1."""
        return chunks.take_at(self, ids, offsets)


class Replay(Derived, BasicReplay, Protocol):
    """What every buffer answers. Each member means what it does in `ReplayBuffer`.

    A subclass writes `fields`, `ids`, `sample_ids`, `locate`, `walk`, `take`, `update` and `seed`,
    and the rest follows from those. If it has a method `paused`, each draw runs in one pause.
    A batch size that is a shape calls `sample_ids` once for each batch.

    Attributes
    ----------
    fields : dict
        The fields of its transitions, under the keys obs, action and extras.
    alpha : float or None
        The exponent of its priorities. The default is None, which says that it has none.
    summed : tuple of str
        The extras that n-step windows sum. The default is none.
    """
