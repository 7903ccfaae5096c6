"""`Replay`, and the methods that every buffer gets from its basic ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..batches import Episodes, Steps
from ..protocol import BasicReplay
from . import episodes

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
