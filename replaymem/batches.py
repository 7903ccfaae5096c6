"""What sampling returns."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._util import batching, tensors
from ._util.batching import Arrays
from ._util.nested import leaves, map_arrays, unnamed
from ._util.pickling import set_attributes
from ._util.pytrees import pytree

if TYPE_CHECKING:
    from ._tensor_batches import (  # noqa: F401
        TensorChunks,
        TensorSequences,
        TensorSteps,
        TensorTransitions,
    )

BatchSize = int | tuple[int, ...]  # a shape stands for several batches of its last length


class Batch(NamedTuple):
    """Transitions from a `ReplayMemory`. `terminal_mask` is 0 where an episode ended."""

    state_1: NDArray[Any]
    """The state that each transition starts in."""
    action: NDArray[np.float32]
    """A row of `action_dim` values for each transition."""
    reward: NDArray[np.float32]
    """A column of rewards."""
    terminal_mask: NDArray[np.float32]
    """A column that is 0 where an episode ended, and 1 elsewhere."""
    state_2: NDArray[Any]
    """The state that each transition leads to."""

    def as_dict(self) -> dict[str, Any]:
        """The fields by name. The arrays are not copied."""
        return self._asdict()

    def map(self, fn: Callable[[Any], Any]) -> Batch:
        """A batch with ``fn(array)`` in place of each array."""
        return Batch(*map_arrays(fn, self))

    @classmethod
    def concatenate(cls, batches: Iterable[Batch]) -> Batch:
        """Join batches along their first axes."""
        return cls(*batching.join_tuples(cls, batches))

    def torch(self, device: Any = "cpu") -> Any:
        """The same batch as PyTorch tensors on `device`. On the CPU they share its memory."""
        return self.map(batching.to_torch(device))

    def pin_memory(self) -> Batch:
        """The same batch as PyTorch tensors in pinned memory."""
        return self.map(batching.to_pinned())

    def jax(self, device: Any = None) -> Any:
        """A copy of the batch as JAX arrays on `device`, or on JAX's default one."""
        return self.map(batching.to_jax(device))


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Transitions(Arrays["TensorTransitions"]):
    """A batch of B transitions from a `ReplayBuffer`, in arrays of its own.

    Attributes
    ----------
    obs, action, extras
        Those of each window's first step, nested as their fields are. The extras that the buffer
        calls `summed` are discounted sums over the window.
    reward : float32, shape (B,)
        The discounted sum over the window.
    next_obs, terminated, truncated
        Those of the window's last step.
    discount : float32, shape (B,)
        Gamma to the number of steps taken, or 0 if the window terminated.
    weight : float32, shape (B,)
        The importance weight, over the batch's largest. All ones without priorities.
    ids : int64, shape (B,)
        The first steps' ids, for `get` and `update_priorities`.
    steps : int32, shape (B,)
        How many steps each window has.
    """

    obs: NDArray[Any] | Any
    """The first step's observation: an array, or a dict or tuple of them."""
    action: NDArray[Any] | Any
    """The first step's action: an array, or a dict or tuple of them."""
    reward: NDArray[np.float32]
    """The discounted sum over the window."""
    next_obs: NDArray[Any] | Any
    """The observation that the window's last step leads to, nested as `obs` is."""
    terminated: NDArray[np.bool_]
    """Whether the window's last step reached a terminal state."""
    truncated: NDArray[np.bool_]
    """Whether the episode was cut off at the window's last step."""
    discount: NDArray[np.float32]
    """Gamma to the number of steps taken, or 0 if the window terminated."""
    weight: NDArray[np.float32]
    """The importance weight, over the batch's largest."""
    ids: NDArray[np.int64]
    """The first steps' ids, for `get` and `update_priorities`."""
    extras: dict[str, Any]
    """The first step's further values, by name."""
    steps: NDArray[np.int32] = None  # type: ignore[assignment]
    """How many steps each window has. It is None in a batch that was built without it."""

    def __len__(self) -> int:
        return len(self.reward)

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        set_attributes(self, {"steps": None, **(state[0] or {}), **state[1]})  # format 1 had none


@dataclasses.dataclass(slots=True, eq=False)
class WithGoals(Transitions):
    """What `hindsight` starts from."""

    reached: Any = None
    """Part of the `next_obs` of another step of each episode."""
    picked: Any = None
    """Which transitions get a new goal."""


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Steps(Arrays["TensorSteps"]):
    """Steps just as they were stored, from `ReplayBuffer.take` or `ReplayBuffer.sample_windows`.

    Arrays lead with the shape of `ids`. What `fields` left out is None, or absent from its dict.

    Attributes
    ----------
    obs, action, reward, next_obs, terminated, truncated, extras
        The final observation of an episode is its last step's `next_obs`.
    ids : int64
    first : bool
        Whether a step is the first of its episode.
    mask : bool
        False where a window repeats its nearest step, because it could reach no further.
    weight : float32
        The importance weight of each window, over the batch's largest. From `take`, all ones.
    """

    obs: NDArray[Any] | Any
    """Each step's observation: an array, or a dict or tuple of them."""
    action: NDArray[Any] | Any
    """Each step's action: an array, or a dict or tuple of them."""
    reward: NDArray[np.float32] | Any
    """Each step's reward."""
    next_obs: NDArray[Any] | Any
    """The observation that each step leads to."""
    terminated: NDArray[np.bool_] | Any
    """Whether each step reached a terminal state."""
    truncated: NDArray[np.bool_] | Any
    """Whether the episode was cut off at each step."""
    extras: dict[str, Any] | Any
    """Each step's further values, by name."""
    ids: NDArray[np.int64]
    """Each step's id, for `update` and `update_priorities`."""
    first: NDArray[np.bool_]
    """Whether each step is the first of its episode."""
    mask: NDArray[np.bool_]
    """False where a window repeats its nearest step, because it could reach no further."""
    weight: NDArray[np.float32]
    """The importance weight of each window, over the batch's largest."""

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One window without its padding, as a segment for a `PrefDB`, just as `Sequences` give."""
        if self.mask.ndim != 2:
            raise TypeError(f"only windows are clips, and these steps have shape {self.mask.shape}")
        index = operator.index(index)
        kept = self.mask[index]
        if self.first[index][kept][1:].any():
            raise ValueError(f"window {index} is no clip, since it runs across a reset")
        parts = leaves((self.obs, self.action, self.reward, self.next_obs))
        shapes = [map_arrays(np.shape, states) for states in [self.obs, self.next_obs]]
        if any(part is None for part in parts) or shapes[0] != shapes[1]:
            raise ValueError("a clip needs action, reward, and the same parts of obs and next_obs")

        def states(obs: Any, next_obs: Any) -> Any:
            return tensors.join("obs", [obs[index][kept][:1], next_obs[index][kept]])

        return _clip(self, map_arrays(states, self.obs, self.next_obs), (index, kept))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Sequences(Arrays["TensorSequences"]):
    """A batch of B runs of L consecutive steps from a `ReplayBuffer`, in arrays of its own.

    Attributes
    ----------
    obs : shape (B, L + 1, ...)
        Step t leads from ``obs[:, t]`` to ``obs[:, t + 1]``.
    action, reward, terminated, truncated, extras : shape (B, L, ...)
    mask : bool, shape (B, L)
        False where a step is padding, which is all zeros and empty texts.
    weight, ids : shape (B,)
        Those of the first steps.
    """

    obs: NDArray[Any] | Any
    """Each run's L + 1 observations: an array, or a dict or tuple of them."""
    action: NDArray[Any] | Any
    """Each step's action: an array, or a dict or tuple of them."""
    reward: NDArray[np.float32]
    """Each step's reward."""
    terminated: NDArray[np.bool_]
    """Whether each step reached a terminal state."""
    truncated: NDArray[np.bool_]
    """Whether the episode was cut off at each step."""
    mask: NDArray[np.bool_]
    """False where a step is padding, which is all zeros and empty texts."""
    weight: NDArray[np.float32]
    """Each run's importance weight, over the batch's largest."""
    ids: NDArray[np.int64]
    """The id of each run's first step."""
    extras: dict[str, Any]
    """Each step's further values, by name."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One run without its padding, as a segment for a `PrefDB`.

        It is a dict of `obs`, which has one row more, `action`, `reward` and any `extras`.
        """
        if self.mask.ndim != 2:
            raise TypeError(
                f"clips come from one batch, and these runs have shape {self.ids.shape}"
            )
        index = operator.index(index)
        steps = int(self.mask[index].sum())
        obs = map_arrays(lambda array: array[index, : steps + 1], self.obs)
        return _clip(self, obs, (index, slice(steps)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Chunks(Arrays["TensorChunks"]):
    """Fields at their own offsets, from `ReplayBuffer.sample_at` or `ReplayBuffer.take_at`.

    What `offsets` left out is None, or absent from its dict.

    Attributes
    ----------
    obs, action, reward, next_obs, terminated, truncated, extras : shape (B, offsets, ...)
    ids : int64, shape (B,)
        The rows from which the offsets count.
    weight : float32, shape (B,)
        The importance weight, over the batch's largest. From `take_at`, all ones.
    masks : dict of bool arrays, shape (B, offsets)
        Under each key of `offsets`: false where the nearest step of the episode is repeated.
    """

    obs: NDArray[Any] | Any
    """The observations at their offsets: an array, or a dict or tuple of them."""
    action: NDArray[Any] | Any
    """The actions at their offsets: an array, or a dict or tuple of them."""
    reward: NDArray[np.float32] | Any
    """The rewards at their offsets."""
    next_obs: NDArray[Any] | Any
    """The observations that the steps at their offsets lead to."""
    terminated: NDArray[np.bool_] | Any
    """Whether the steps at their offsets reached a terminal state."""
    truncated: NDArray[np.bool_] | Any
    """Whether the episode was cut off at the steps at their offsets."""
    extras: dict[str, Any] | Any
    """The further values at their offsets, by name."""
    ids: NDArray[np.int64]
    """The rows from which the offsets count, for `update` and `update_priorities`."""
    weight: NDArray[np.float32]
    """The importance weight, over the batch's largest."""
    masks: dict[Any, Any]
    """Under each key of `offsets`: false where the nearest step of the episode is repeated."""

    def __len__(self) -> int:
        return len(self.ids)


def _clip(batch: Steps | Sequences, obs: Any, steps: Any) -> dict[str, Any]:
    def rows(array: Any) -> Any:
        """Texts become a list, which a file can hold."""
        if not tensors.is_text(array):
            return array[steps]
        return array[tuple(map(tensors.to_host, steps))].tolist()

    clip = {"obs": obs}
    for name in ["action", "reward", "extras"] if batch.extras else ["action", "reward"]:
        clip[name] = map_arrays(rows, getattr(batch, name))
    return {name: unnamed(part) for name, part in clip.items()}  # files name no class


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Locations(Arrays[Any]):
    """Where rows lie in their episodes, as `ReplayBuffer.locate` gives it.

    Attributes
    ----------
    env : int64
        The environment that added the row. It is -1 for the rows of `add_episode`, and for those
        that came from a file of format 1.
    episode : int64
        The id of the episode's first row, even once that is evicted.
    step : int64
        How many steps after that first row it lies.
    before, after : int64
        How many live rows of the episode lie on each side of it.
    open : bool
        Whether the episode may still grow.
    """

    env: NDArray[np.int64]
    """The environment that added the row, or -1."""
    episode: NDArray[np.int64]
    """The id of the episode's first row, even once that is evicted."""
    step: NDArray[np.int64]
    """How many steps after the episode's first row it lies."""
    before: NDArray[np.int64]
    """How many live rows of the episode lie before it."""
    after: NDArray[np.int64]
    """How many live rows of the episode lie after it."""
    open: NDArray[np.bool_]
    """Whether the episode may still grow."""


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Episodes(Arrays[Any]):
    """An entry for each episode that has live rows, as `ReplayBuffer.episodes` gives it.

    ``pandas.DataFrame(episodes.as_dict())`` makes a table of it.

    Attributes
    ----------
    id, env : int64
        As `episode` and `env` in `Locations`.
    oldest : int64
        The id of its oldest live row.
    length : int64
        How many live rows it has.
    returns : float64
        The sum of their rewards.
    terminated, truncated : bool
        The flags of its newest row.
    open : bool
        Whether it may still grow.
    whole : bool
        Whether none of it has been evicted.
    """

    id: NDArray[np.int64]
    """The id of its first row, even once that is evicted."""
    env: NDArray[np.int64]
    """The environment that added it, or -1."""
    oldest: NDArray[np.int64]
    """The id of its oldest live row."""
    length: NDArray[np.int64]
    """How many live rows it has."""
    returns: NDArray[np.float64]
    """The sum of their rewards."""
    terminated: NDArray[np.bool_]
    """Whether its newest row reached a terminal state."""
    truncated: NDArray[np.bool_]
    """Whether it was cut off at its newest row."""
    open: NDArray[np.bool_]
    """Whether it may still grow."""
    whole: NDArray[np.bool_]
    """Whether none of it has been evicted."""

    def __len__(self) -> int:
        return len(self.id)


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class Description(Arrays[Any]):
    """The statistics of each element of a field, as `ReplayBuffer.describe` gives them.

    But for `count`, each is a float64 array of the field's shape, or a dict or tuple of them.

    Attributes
    ----------
    count : int
        How many rows were read.
    mean, std, min, max
        NumPy's, of all those rows.
    q01, q99
        NumPy's quantiles, of at most 100,000 rows drawn evenly, and of at most 256 MiB.
    """

    count: int
    """How many rows were read."""
    mean: NDArray[np.float64] | Any
    """Each element's mean."""
    std: NDArray[np.float64] | Any
    """Each element's standard deviation."""
    min: NDArray[np.float64] | Any
    """Each element's smallest value."""
    max: NDArray[np.float64] | Any
    """Each element's largest value."""
    q01: NDArray[np.float64] | Any
    """The value that 1% of the rows lie below."""
    q99: NDArray[np.float64] | Any
    """The value that 99% of the rows lie below."""
