"""`Replay`, and the methods that every buffer gets from its basic ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from ..batches import BatchSize, Chunks, Description, Episodes, Steps, Transitions
from ..protocol import BasicReplay
from . import chunks, copying, describing, episodes, epochs, summaries
from .selection import Selection, select, split
from .views import BasicView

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

    def view(
        self: Any,
        episodes: ArrayLike | None = None,
        *,
        without: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Replay:
        """A `Replay` over some episodes, which copies no rows and follows the buffer's changes.

        Its ids are the buffer's, and it refuses those of other episodes' rows.

        A walk or a window with `across` stops before an episode outside it, and `newest` counts its
        own rows. An episode that is unknown or evicted is refused. A view of a mixture is a mixture
        of views, with the shares that it had then.

        Parameters
        ----------
        episodes : list of int, optional
            Ids, as in `episodes`.
        without : list of int, optional
            Have all the episodes but these, future ones included.
        weights : list of float, optional
            One for each of `episodes`, which multiplies the chances of its rows. The importance
            weights of a batch undo only the priorities, and not these.
        """
        view: Replay = self._narrowed(select(self, episodes, without, weights))
        return view

    def holdout(self: Any, fraction: float, seed: int | None = None) -> tuple[Replay, Replay]:
        """Two views that share no episode. The second has this fraction of them, at random.

        Each has at least one, and future episodes go to the first. Without `seed`, the choice comes
        from the buffer's random stream.
        """
        rest, held = split(self, fraction, seed)
        return self._narrowed(rest), self._narrowed(held)

    def _narrowed(self: Any, selection: Selection) -> Replay:
        return View(self, selection)

    def extend_from(
        self: Any, source: BasicReplay, defaults: Mapping[str, Any] | None = None
    ) -> int:
        """Copy the rows of any `Replay`, with their episodes and priorities, and say how many.

        They come episode after episode, as those of `add_episode` do, and join no open one. If any
        row is refused, none is added. Extras that this buffer has no field for are left out.

        Parameters
        ----------
        source : Replay
            It may be a view of this buffer. The other writers of both wait meanwhile.
        defaults : dict, optional
            One value for each extra that the source lacks.
        """
        return copying.extend_from(self, source, defaults)

    def epoch(
        self: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = None,
        rank: int = 0,
        world: int = 1,
        start: int = 0,
    ) -> Iterator[Transitions]:
        """Iterate over batches that hold, once each, the rows that are live as this is called.

        Rows that are evicted before their turn are skipped, and the last batch may be short.
        Priorities, weights and a rate limit play no part.

        Parameters
        ----------
        shuffle : bool
            Without it, the rows come in the order of `ids`.
        seed : int, optional
            The order then depends on nothing else. By default it follows the buffer's stream.
        rank, world : int
            Take the share of one of `world` processes, which have the same rows and `seed`. All get
            equally many batches, none of them empty. If only repeated rows allow that, they come.
        start : int
            Skip so many batches, to resume.
        """
        return epochs.begin(self, batch_size, shuffle, n_step, gamma, seed, rank, world, start)

    def describe(self: Any, field: str | tuple[Any, ...]) -> Description:
        """The statistics of each element of a field, over the live rows, read a part at a time.

        `field` is a name such as "action" or a path such as ``("obs", "joints")``, as in `take`.
        """
        return describing.describe(self, field)

    def __str__(self: Any) -> str:
        return summaries.as_text(self)

    def _repr_html_(self: Any) -> str:
        return summaries.as_html(self)


class Replay(Derived, BasicReplay, Protocol):
    """What every buffer answers. Each member means what it does in `ReplayBuffer`.

    A subclass writes `fields`, `ids`, `sample_ids`, `locate`, `walk`, `take`, `update` and `seed`,
    and the rest follows from those. If it has a method `paused`, each draw runs in one pause.
    A batch size that is a shape calls `sample_ids` once for each batch.

    Its `update` must skip the id -1. With priorities, it also replaces `alpha`, `priorities` and
    `update_priorities`. For any subclass, `hindsight` chooses goals from NumPy's global stream, and
    a view draws too many rows and rejects some. A mixture checks only the ids of an update for it,
    and updates it first. A loader's worker cannot tell when its copy has gone stale.

    Attributes
    ----------
    fields : dict
        The fields of its transitions, under the keys obs, action and extras.
    alpha : float or None
        The exponent of its priorities. The default is None, which says that it has none.
    summed : tuple of str
        The extras that n-step windows sum. The default is none.
    """


class View(BasicView, Replay):
    """Some episodes of a buffer, as `view` gives them."""

    def _narrowed(self, selection: Selection) -> Replay:
        return View(self._viewed, selection.within(self._selection))
