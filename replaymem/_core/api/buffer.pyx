"""The methods of `ReplayBuffer` that every step calls, where a Python frame would show."""

cimport cython

from ..store.engine cimport Engine
from ..store.ring cimport count_rows
from . cimport adding, reading, updating

from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from ...batches import BatchSize, Transitions


@cython.auto_pickle(False)
cdef class BufferCore:
    """Each call holds its own reference to the engine, so closing cannot pull it away."""

    cdef Engine _held
    cdef bint _closed

    cdef inline Engine _open(self):
        if self._held is not None:
            return self._held
        if self._closed:
            raise ValueError("the buffer is closed")
        raise RuntimeError("ReplayBuffer.__init__ has not been called")

    def _attach(self, Engine engine not None):
        self._held = engine

    def _detach(self):
        if self._held is not None:
            self._held.stop_waiting()
        self._held, self._closed = None, True

    @property
    def _engine(self):
        return self._open()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._held is None

    def __len__(self):
        return self._open().inspect(count_rows, NULL, False)

    def add(self, obs: Any, action: Any, reward: SupportsFloat, next_obs: Any,
            terminated: bool | np.bool_, truncated: bool | np.bool_ = False,
            env: SupportsIndex = 0, extras: Mapping[str, Any] | None = None, *,
            priority: SupportsFloat | None = None) -> None:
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
        adding.add(self._open(), obs, action, reward, next_obs, terminated, truncated, env,
                   extras, priority)

    def add_vector(self, obs: Any, action: Any, reward: ArrayLike, next_obs: Any,
                   terminated: ArrayLike, truncated: ArrayLike, envs: ArrayLike | None = None,
                   extras: Mapping[str, Any] | None = None, *,
                   priority: ArrayLike | None = None) -> None:
        """Add one step of each environment, or of those numbered in `envs`, as `add` would.

        Every argument has a leading axis with an entry for each of those environments.
        `priority` may also be one number.
        """
        adding.add_vector(self._open(), obs, action, reward, next_obs, terminated, truncated,
                          envs, extras, priority)

    def sample(self, batch_size: BatchSize, n_step: int = 1, gamma: float = 0.99,
               beta: float = 0.4, out: Transitions | None = None) -> Transitions:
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
        A priority that is negative or not finite refuses the whole call.
        """
        updating.update_priorities(self._open(), ids, priorities, False)
