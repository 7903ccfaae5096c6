"""The methods of `ReplayBuffer` that move many rows, and so lose nothing by being Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.api import adding, reading, updating
from .._core.api.buffer import BufferCore
from ..batches import BatchSize, Locations, Sequences, Steps, Transitions


class Rows(BufferCore):
    __slots__ = ()

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike | None = None,
        *,
        env: SupportsIndex = 0,
        extras: Mapping[str, Any] | None = None,
        priority: ArrayLike | None = None,
        goes_on: ArrayLike | None = None,
    ) -> NDArray[np.int64]:
        """Add consecutive steps of one environment, just as a loop of `add` would store them.

        Every argument but `env` has a leading axis of steps, though `priority` may be one number.
        Episodes may end anywhere among them. If any step is refused, none is added. Where `goes_on`
        is true, a terminated step does not end its episode, as when a success is marked and the
        rollout is not reset.

        Returns
        -------
        int64 array
            The steps' ids.
        """
        return adding.extend(
            self._engine,
            obs,
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            env,
            extras,
            priority,
            goes_on,
        )

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        terminated: ArrayLike = True,
        extras: Mapping[str, Any] | None = None,
        *,
        priority: ArrayLike | None = None,
    ) -> None:
        """Add a whole episode, which joins no other. `obs` has one row more than the rest.

        `terminated` is a flag for the last step, or one for each step. A terminated step before the
        last has discount 0 and ends an n-step sum, while the episode goes on. A last step that is
        not terminated is marked as truncated. `priority` is one number, or one for each step.
        """
        adding.add_episode(self._engine, obs, action, reward, terminated, extras, priority)

    def end_episode(self, env: SupportsIndex | None = None) -> None:
        """End the open episode of the environment numbered `env`, or of every one.

        Call it when an environment is reset in mid-episode. The last step keeps its flags, so it
        still bootstraps. If no episode is open, nothing happens.
        """
        adding.end_episode(self._engine, env)

    def clear(self) -> None:
        """Drop every row, and forget the largest priority. Ids are still never reused."""
        adding.clear(self._engine)

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """The transitions with the given ids, as `sample` would give them, with weight 1."""
        return reading.get(self._engine, ids, n_step, gamma)

    def sample_sequences(
        self, batch_size: BatchSize, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences:
        """Draw runs of `length` consecutive steps, none of which crosses an episode's end.

        Every such run is equally likely, or with priorities as likely as its first step.
        With `pad=True` any step can start one, and zeros fill it past its episode's end.

        Returns
        -------
        Sequences
        """
        return reading.sample_sequences(self._engine, batch_size, length, pad, beta)

    def take(
        self, ids: ArrayLike, fields: Iterable[Any] | None = None, *, mask: ArrayLike | None = None
    ) -> Steps:
        """The steps with the given ids, as they were stored. Arrays lead with the shape of `ids`.

        Parameters
        ----------
        ids : array of integers
        fields : list, optional
            What to copy, of "obs", "action", "reward", "next_obs", "terminated", "truncated" and
            "extras", or paths into them such as ``("obs", "pixels")``. The default is everything.
        mask : array of bool, optional
            The result's `mask`. Pass the `valid` of the `walk` that gave the ids.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        return reading.take(self._engine, ids, fields, mask)

    def sample_ids(
        self,
        count: BatchSize,
        *,
        after: int = 0,
        across: bool = False,
        newest: int | None = None,
        beta: float = 0.4,
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Draw rows as `sample` does, and copy nothing.

        Parameters
        ----------
        count : int, or a shape
        after : int
            Draw only rows that have so many live steps after them in their episode.
        across : bool
            Count the steps of the environment's later episodes too.
        newest : int, optional
            Draw only among so many of the newest rows.
        beta : float
            The exponent of the importance weights.

        Returns
        -------
        ids : int64 array
        weight : float32 array
        """
        return reading.sample_ids(self._engine, count, after, across, newest, beta)

    def sample_windows(
        self,
        batch_size: BatchSize,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        fields: Iterable[Any] | None = None,
        beta: float = 0.4,
        out: Steps | None = None,
    ) -> Steps:
        """Draw rows, and copy the `length` steps that start at each, and `before` earlier ones.

        Arrays have the shape ``(batch_size, before + length, ...)``, and the rows that were drawn
        are ``ids[:, before]``. A window that would pass the oldest live row of its episode, or the
        newest, repeats that row, and there `mask` is false.

        Parameters
        ----------
        batch_size : int, or a shape
        length : int
        before : int
            History is never required, so an episode's first steps are drawn too.
        across : bool
            Follow the environment through its resets, which `first` marks.
        pad : bool
            Draw any row, and not only those that start `length` live steps.
        fields : list, optional
            What to copy, as for `take`.
        beta : float
            The exponent of the importance weights, which are one to a window.
        out : Steps, optional
            An earlier batch of the same shape and fields, whose arrays are filled and returned.
        """
        return reading.sample_windows(
            self._engine, batch_size, length, before, across, pad, fields, beta, out
        )

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities of rows as they were set, in the shape of `ids`. Without `alpha`, all 1.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        return reading.priorities(self._engine, ids)

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """Overwrite the rewards of rows, and any of their extras.

        Each value leads with the shape of `ids`. Of repeated ids the last wins. An id that has
        been evicted is skipped, and counted in ``stats()["stale_updates"]``. Whoever reads a row
        finds these values all old or all new, even if this process is killed.

        Returns
        -------
        int
            How many entries of `ids` named a live row.
        """
        return updating.update(self._engine, ids, reward, extras, False)

    def locate(self, ids: ArrayLike) -> Locations:
        """Say which environment and episode each row is of, and how far along it lies.

        `ids` may have any shape, and each array of the result has the same.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        return reading.locate(self._engine, ids)

    def walk(
        self, ids: ArrayLike, offsets: ArrayLike, *, across: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Find the rows that lie `offsets` steps later in their episodes, or earlier if negative.

        The cost does not grow with the offsets.

        Parameters
        ----------
        ids, offsets : arrays of integers
            They are broadcast against each other.
        across : bool
            Follow the environment through its resets. The episodes of `add_episode` follow one
            another, as if they were of one more environment.

        Returns
        -------
        rows : int64 array
            The ids that were reached. A walk that would pass the oldest live row, or the newest,
            stops at that row.
        valid : bool array
            False where it had to stop.
        """
        return reading.walk(self._engine, ids, offsets, across)
