from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from ...batches import Locations, Sequences, Steps, Transitions, WithGoals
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
    def end_episode(self, env: SupportsIndex | None = None) -> None:
        """End the open episode of the environment numbered `env`, or of every one.

        Call it when an environment is reset in mid-episode. The last step keeps its flags, so it
        still bootstraps. If no episode is open, nothing happens.
        """
    def clear(self) -> None:
        """Drop every row, and forget the largest priority. Ids are still never reused."""
    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        out: Transitions | None = None,
    ) -> Transitions:
        """Draw transitions with replacement: uniformly, or by priority if `alpha` is set.

        Parameters
        ----------
        batch_size : int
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
    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """The transitions with the given ids, as `sample` would give them, with weight 1."""
    def sample_sequences(
        self, batch_size: int, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences:
        """Draw runs of `length` consecutive steps, none of which crosses an episode's end.

        Every such run is equally likely, or with priorities as likely as its first step.
        With `pad=True` any step can start one, and zeros fill it past its episode's end.

        Returns
        -------
        Sequences
        """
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
    def sample_ids(
        self,
        count: int,
        *,
        after: int = 0,
        across: bool = False,
        newest: int | None = None,
        beta: float = 0.4,
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Draw rows as `sample` does, and copy nothing.

        Parameters
        ----------
        count : int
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
    def sample_windows(
        self,
        batch_size: int,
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
        batch_size, length : int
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
    def _sample_goals(
        self,
        batch_size: int,
        *,
        strategy: str,
        share: float,
        achieved: tuple[Any, ...],
        gamma: float,
        beta: float,
    ) -> WithGoals: ...
    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities of rows as they were set, in the shape of `ids`. Without `alpha`, all 1.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of rows. Of repeated ids the last wins.

        An id that has been evicted is ignored, and counted in ``stats()["stale_updates"]``.
        A priority that is negative or not finite refuses the whole call.
        """
    def _rehearse_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None: ...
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
    def _update(self, ids: ArrayLike, reward: Any, extras: Any, rehearses: bool) -> int: ...
    def _check_rewards(self, rewards: ArrayLike, count: int) -> NDArray[np.float32]: ...
    def _set_rewards(self, first_id: int, rewards: NDArray[np.float32]) -> None: ...
    def locate(self, ids: ArrayLike) -> Locations:
        """Say which environment and episode each row is of, and how far along it lies.

        `ids` may have any shape, and each array of the result has the same.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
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
