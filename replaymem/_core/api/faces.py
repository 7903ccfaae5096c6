# cython: auto_pickle=False
# mypy: disable-error-code="attr-defined, no-any-return"
"""The methods of `ReplayBuffer` and `ReplayMemory` that move rows.

Cython compiles this file, with the C types of `faces.pxd`, so that a call has no Python frame.
It also checks the calls of C functions, which mypy cannot see.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._util.coerce import to_flag
from ...batches import Batch, BatchSize, Locations, Sequences, Steps, Transitions
from ..store.engine import Engine
from . import adding, memory, reading, updating


class BufferCore:
    """Each call holds its own reference to the engine, so closing cannot pull it away."""

    _held: Engine | None
    _closed: bool

    def _open(self) -> Engine:
        if self._held is not None:
            return self._held
        if self._closed:
            raise ValueError("the buffer is closed")
        raise RuntimeError("ReplayBuffer.__init__ has not been called")

    def _attach(self, engine: Engine) -> None:
        self._held = engine

    def _detach(self) -> None:
        if self._held is not None:
            self._held.stop_waiting()
        self._held, self._closed = None, True

    @property
    def _engine(self) -> Engine:
        return self._open()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._held is None

    def __len__(self) -> int:
        return self._open().size()

    def add(
        self,
        obs: Any,
        action: Any,
        reward: SupportsFloat,
        next_obs: Any,
        terminated: bool | np.bool_,
        truncated: bool | np.bool_ = False,
        env: SupportsIndex = 0,
        extras: Mapping[str, Any] | None = None,
        *,
        priority: SupportsFloat | None = None,
    ) -> None:
        """Add one step of the environment numbered `env`.

        It continues that environment's episode only if the last step did not end and `obs`
        equals that step's `next_obs`. After a reset with no flag, call `end_episode`, since the
        new episode may start from that very state. Values are copied. The row gets `priority`, or
        else the largest so far.

        Raises
        ------
        ValueError
            If a value has the wrong shape or keys, or does not fit its dtype, or the reward is
            not finite. The buffer is unchanged.
        """
        adding.add(
            self._open(),
            obs,
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            env,
            extras,
            priority,
        )

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike,
        envs: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
        *,
        priority: ArrayLike | None = None,
    ) -> None:
        """Add one step of each environment, or of those numbered in `envs`, as `add` would.

        Every argument has a leading axis with an entry for each of those environments.
        `priority` may also be one number.
        """
        adding.add_vector(
            self._open(),
            obs,
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            envs,
            extras,
            priority,
        )

    def sample(
        self,
        batch_size: BatchSize,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        out: Transitions | None = None,
    ) -> Transitions:
        """Draw transitions with replacement: uniformly, or by priority if `alpha` is set.

        Parameters
        ----------
        batch_size : int, or a shape
            ``(8, 256)`` gives eight batches of 256, and every array leads with that shape.
        n_step : int
            Sum up to this many discounted rewards. The window stops early at the end of an
            episode, or at its newest step.
        gamma : float
            The discount of one step, from 0 to 1.
        beta : float
            The exponent of the importance weights. It matters only with priorities.
        out : Transitions, optional
            An earlier batch of the same size, to fill and return.

        Returns
        -------
        Transitions
            The learning target is ``reward + discount * value(next_obs)``.
        """
        return reading.sample(self._open(), batch_size, n_step, gamma, beta, out)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of rows. Of repeated ids the last wins.

        An id that has been evicted is ignored, and counted in ``stats()["stale_updates"]``.
        The id -1 is skipped. A priority that is negative or not finite refuses the whole call.
        """
        updating.update_priorities(self._open(), ids, priorities, False)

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
            self._open(),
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
        adding.add_episode(self._open(), obs, action, reward, terminated, extras, priority)

    def end_episode(self, env: SupportsIndex | None = None) -> None:
        """End the open episode of the environment numbered `env`, or of every one.

        Call it when an environment is reset in mid-episode. The last step keeps its flags, so it
        still bootstraps. If no episode is open, nothing happens.
        """
        adding.end_episode(self._open(), env)

    def clear(self) -> None:
        """Drop every row, and forget the largest priority. Ids are still never reused."""
        adding.clear(self._open())

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """The transitions with the given ids, as `sample` would give them, with weight 1."""
        return reading.get(self._open(), ids, n_step, gamma)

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
        return reading.sample_sequences(self._open(), batch_size, length, pad, beta)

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
        return reading.take(self._open(), ids, fields, mask)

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
        return reading.sample_ids(self._open(), count, after, across, newest, beta)

    def sample_windows(
        self,
        batch_size: BatchSize,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        finals: bool = False,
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
        finals : bool
            Make each episode's final observation a step of its own, with the id -1, and zeros for
            its action and extras. Each step then has the reward and flags of arriving at it, which
            are zero on a first step. There is no `next_obs`, and `out` is refused.
        fields : list, optional
            What to copy, as for `take`.
        beta : float
            The exponent of the importance weights, which are one to a window.
        out : Steps, optional
            An earlier batch of the same shape and fields, whose arrays are filled and returned.
        """
        if finals is not False and to_flag("finals", finals):
            if out is not None:
                raise ValueError("out= cannot be filled with finals=True")
            return self._sample_with_finals(batch_size, length, before, across, pad, fields, beta)
        return reading.sample_windows(
            self._open(), batch_size, length, before, across, pad, fields, beta, out
        )

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities of rows as they were set, in the shape of `ids`. Without `alpha`, all 1.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        return reading.priorities(self._open(), ids)

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """Overwrite the rewards of rows, and any of their extras.

        Each value leads with the shape of `ids`. Of repeated ids the last wins. An id that has
        been evicted is skipped, and counted in ``stats()["stale_updates"]``. The id -1 is just
        skipped. Whoever reads a row finds these values all old or all new, even if this process is
        killed.

        Returns
        -------
        int
            How many entries of `ids` named a live row.
        """
        return updating.update(self._open(), ids, reward, extras, False)

    def locate(self, ids: ArrayLike) -> Locations:
        """Say which environment and episode each row is of, and how far along it lies.

        `ids` may have any shape, and each array of the result has the same.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        return reading.locate(self._open(), ids)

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
        return reading.walk(self._open(), ids, offsets, across)


class MemoryCore:
    _held: Engine | None
    _stats: Counter[str]
    _buffer: Any

    def _allocate(
        self,
        capacity: int,
        state_shape: tuple[int, ...],
        action_dim: int,
        dtype: np.dtype[Any],
        eager: int,
        seed: np.random.SeedSequence,
    ) -> None:
        self._held = memory.allocate(capacity, state_shape, action_dim, dtype, eager, seed)
        self._stats, self._buffer = Counter(), None

    def _adopt(self, other: MemoryCore) -> None:
        self._held, self._stats, self._buffer = other._engine, other.stats, None

    def _open(self) -> Engine:
        if self._held is None:
            raise RuntimeError("ReplayMemory.__init__ has not been called")
        return self._held

    @property
    def _engine(self) -> Engine:
        return self._open()

    @property
    def stats(self) -> Counter[str]:
        """A `Counter` of calls (`>add_episode`, `>batch`), steps and evicted episode ends."""
        return self._stats

    @stats.setter
    def stats(self, stats: Counter[str]) -> None:
        if not isinstance(stats, dict):
            raise TypeError(f"stats must be a Counter, got {type(stats).__name__}")
        self._stats = stats

    def add_episode(
        self,
        initial_state: ArrayLike,
        action_reward_state_sequence: Iterable[tuple[ArrayLike, ArrayLike, ArrayLike]],
    ) -> None:
        """Append an episode, overwriting the oldest transitions once the memory is full.

        Parameters
        ----------
        initial_state : array_like
            The state that the episode starts in.
        action_reward_state_sequence : iterable of (action, reward, state)
            Each action with the reward and the state that followed it. The last is terminal.

        Raises
        ------
        ValueError
            If the episode is empty or a value does not fit. The memory is unchanged.
        """
        memory.add_episode(self._open(), self._stats, initial_state, action_reward_state_sequence)

    def size(self) -> int:
        """The number of transitions held."""
        return memory.size(self._open())

    def random_indexes(self, n: int | Sequence[int] | None = 1) -> Any:
        """Ring positions, drawn as `np.random.randint(0, size, n)`; `[]` if there are none."""
        return memory.random_indexes(self._open(), n)

    def batch(
        self, batch_size: int | Sequence[int] | None = None, idxs: ArrayLike | None = None
    ) -> Batch:
        """Copy transitions out of the memory.

        Parameters
        ----------
        batch_size : int, tuple of int or None
            How many to draw, uniformly and with replacement, from NumPy's global stream.
            None gives one transition with no batch axis.
        idxs : array_like of int, optional
            Ring positions to take instead of drawing.

        Returns
        -------
        Batch
            Fresh arrays. An empty memory gives arrays of zero rows.
        """
        if idxs is None:
            idxs = self.random_indexes(batch_size)  # by name, so that a subclass can replace it
        elif batch_size is not None:
            raise TypeError("pass batch_size or idxs, not both")
        return memory.batch(self._open(), self._stats, idxs)
