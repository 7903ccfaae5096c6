from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import disjoint_base

from ...batches import BatchSize, Transitions
from ..store.engine import Engine

@disjoint_base
class BufferCore:
    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""

    @property
    def _engine(self) -> Engine: ...
    def _attach(self, engine: Engine) -> None: ...
    def _detach(self) -> None: ...
    def __len__(self) -> int: ...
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
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of rows. Of repeated ids the last wins.

        An id that has been evicted is ignored, and counted in ``stats()["stale_updates"]``.
        A priority that is negative or not finite refuses the whole call.
        """
