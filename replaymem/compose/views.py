"""The basic members of a view, each of which keeps to the view's episodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.batching import in_shape
from .._util.coerce import to_batch_shape, to_count, to_flag, to_indexes, to_real, to_seed, to_walks
from .._util.tensors import place
from ..batches import BatchSize, Episodes, Locations, Steps, Transitions
from ..protocol import BasicReplay, Hooks, Ids, are_live, hooks, pause
from .episodes import list_episodes, undisturbed, unless_disturbed
from .hindsight import find_goals
from .selection import Selection
from .summaries import in_brief
from .view_draws import ViewDraw
from .view_rows import ViewRows

_MOST = 2**31 - 1


class BasicView(Hooks, BasicReplay):
    def __init__(self, buffer: BasicReplay, selection: Selection) -> None:
        self._viewed, self._selection, self._rows = buffer, selection, ViewRows(buffer, selection)
        self._own_generator = np.random.default_rng()  # for a buffer whose stream is out of reach

    @property
    def buffer(self) -> Any:
        """The buffer that holds its rows."""
        return self._viewed

    @property
    def fields(self) -> dict[str, Any]:
        """Those of the buffer."""
        return self._viewed.fields

    @property
    def alpha(self) -> float | None:
        """That of the buffer."""
        return self._viewed.alpha

    @property
    def summed(self) -> tuple[str, ...]:
        """Those of the buffer."""
        return self._viewed.summed

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Pause the buffer, if it can be paused."""
        return pause(self._viewed)

    def seed(self, seed: int | None) -> None:
        """Restart the buffer's random stream, from which the view draws."""
        self._own_generator = np.random.default_rng(to_seed(seed).spawn(1)[0])
        self._viewed.seed(seed)

    def __len__(self) -> int:
        return undisturbed(self._viewed, self._rows.count)

    def __bool__(self) -> bool:
        return bool(self._viewed) and (
            self._rows.has_witness() or undisturbed(self._viewed, self._rows.find_witness)
        )

    def __repr__(self) -> str:
        return f"<view of {self._selection} of {self._viewed!r}>"

    def ids(self) -> NDArray[np.int64]:
        """The ids of its live rows, which are the buffer's, in ascending order."""
        ids: Ids = place(undisturbed(self._viewed, self._rows.ids), self._device())
        return ids

    def _own(self, ids: ArrayLike) -> Ids:
        """A row never changes its episode, so the answer holds without a pause."""
        named = to_indexes("ids", ids)
        episodes = self._rows.locate(named).episode
        if not (inside := self._selection.has(episodes)).all():
            raise ValueError(
                f"ids holds {named[~inside][0]}, whose episode {episodes[~inside][0]} is not in "
                "the view"
            )
        return named

    def _own_or_gone(self, ids: ArrayLike) -> Ids:
        """For a write, which skips the rows that are evicted."""
        named = to_indexes("ids", ids)
        live = named[are_live(self._viewed, named)]
        while True:
            try:
                self._own(live)
            except ValueError:
                if (still := are_live(self._viewed, live)).all():
                    raise
                live = live[still]
            else:
                return named

    def sample_ids(
        self,
        count: BatchSize,
        *,
        after: int = 0,
        across: bool = False,
        newest: int | None = None,
        beta: float = 0.4,
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """As `ReplayBuffer.sample_ids`. `newest` counts the view's own rows."""
        shape, beta = to_batch_shape("count", count), to_real("beta", beta)
        after = to_count("after", after, 0, _MOST)
        across = to_flag("across", across) and after > 0
        newest = None if newest is None else to_count("newest", newest, 1)
        if not (across or newest) and (
            drawn := hooks(self._viewed)._sample_among(shape, *self._selection, after, beta)
        ):
            return drawn
        draw = ViewDraw(self._rows, shape, after, across, beta)
        return undisturbed(self._viewed, lambda: draw.run(newest, self._generator))

    def sample(
        self, batch_size: BatchSize, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Transitions:
        """As `ReplayBuffer.sample`."""
        n_step, gamma = to_count("n_step", n_step, 1), to_real("gamma", gamma, 1)
        shape = to_batch_shape("batch_size", batch_size)

        def read() -> Transitions:
            ids, weight = self.sample_ids(batch_size, beta=beta)
            try:
                batch = self._viewed.get(ids.reshape(-1), n_step, gamma)
            except BaseException:
                self._uncount(ids.reshape(-1))
                raise
            batch.weight = weight.reshape(-1)
            return in_shape(batch, shape)

        return unless_disturbed(self._viewed, read)

    def sample_windows(self, *arguments: Any, **options: Any) -> Steps:
        """As `ReplayBuffer.sample_windows`."""
        draw = super().sample_windows
        return undisturbed(self._viewed, lambda: draw(*arguments, **options))

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """As `ReplayBuffer.get`. Like every call that takes ids, it refuses those of other rows."""
        return self._viewed.get(self._own(ids), n_step, gamma)

    def take(
        self, ids: ArrayLike, fields: Iterable[Any] | None = None, *, mask: ArrayLike | None = None
    ) -> Steps:
        """As `ReplayBuffer.take`."""
        return self._viewed.take(self._own(ids), fields, mask=mask)

    def locate(self, ids: ArrayLike) -> Locations:
        """As `ReplayBuffer.locate`."""
        return self._viewed.locate(self._own(ids))

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """As `ReplayBuffer.priorities`. The view's weights play no part in them."""
        return self._viewed.priorities(self._own(ids))

    def walk(
        self, ids: ArrayLike, offsets: ArrayLike, *, across: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """As `ReplayBuffer.walk`. With `across`, it stops before an episode outside the view."""
        starts = self._own(ids)
        if not to_flag("across", across):
            return self._viewed.walk(starts, offsets)
        spread, moves = to_walks(starts, offsets)
        with pause(self._viewed):
            before = self._rows.reach(starts, min(-int(moves.min(initial=0)), _MOST), True)
            allowed = moves.clip(-before, self._rows.reach(starts, int(moves.max(initial=0))))
            rows, valid = self._viewed.walk(spread, allowed, across=True)
        return rows, valid & place(allowed == moves, self._device())

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """As `ReplayBuffer.update`."""
        return self._viewed.update(self._own_or_gone(ids), reward=reward, extras=extras)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """As `ReplayBuffer.update_priorities`."""
        self._viewed.update_priorities(self._own_or_gone(ids), priorities)

    # What `Hooks` declares, and explains.

    def _rehearse(self, ids: Ids, **values: Any) -> None:
        named = self._own_or_gone(ids)
        if isinstance(self._viewed, Hooks):
            self._viewed._rehearse(named, **values)
        else:
            self._viewed.update(named)  # of nothing, which at least checks the ids

    def _sample_goals(self, batch_size: BatchSize, **options: Any) -> Any:
        return undisturbed(self._viewed, lambda: find_goals(self, batch_size, **options))

    def _list_episodes(self) -> Episodes:
        table = list_episodes(self._viewed)
        inside = self._selection.has(table.id)
        return table.map(lambda column: column[inside])

    def _weights_of(self, ids: Ids) -> NDArray[np.float64] | None:
        if not hooks(self._viewed)._draws_by_priority():
            return None
        return self._rows.chances(ids, 0, False)

    def _made_of(self) -> tuple[Any, ...]:
        return (self._viewed,)

    def _are_live(self, ids: Ids) -> NDArray[np.bool_]:
        return are_live(self._viewed, ids)

    def _generator(self) -> np.random.Generator:
        return hooks(self._viewed)._generator() or self._own_generator

    def _device(self) -> Any:
        return hooks(self._viewed)._device()

    def _wait_to_draw(self, deadline: float) -> float | None:
        return hooks(self._viewed)._wait_to_draw(deadline)

    def _uncount(self, ids: Ids) -> None:
        hooks(self._viewed)._uncount(ids)

    def _facts(self) -> dict[str, str] | None:
        facts = hooks(self._viewed)._facts()
        if facts is None:
            return None
        size = {"transitions": f"{len(self):,}"} if "episodes" in facts else {}  # then it is cheap
        return {"has": f"{self._selection} of {in_brief(self._viewed)}", **size}
