"""`hindsight`: transitions whose goals are replaced by what their episodes did achieve."""

from __future__ import annotations

import functools
import operator
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._buffer.joined import Joined
from ._util.coerce import to_stored
from ._util.nested import map_arrays
from .batches import Transitions
from .buffer import ReplayBuffer

Key = str | int | tuple[str | int, ...]


def hindsight(
    buffer: ReplayBuffer | Joined,
    batch_size: int,
    reward_fn: Callable[[Any, Any], ArrayLike],
    *,
    strategy: str = "future",
    share: float = 0.8,
    goal: Key = "desired_goal",
    achieved: Key = "achieved_goal",
    gamma: float = 0.99,
    beta: float = 0.4,
) -> Transitions:
    """Draw one-step transitions as `sample` does, and give some of them goals that were reached.

    In those, the goal in `obs` and `next_obs` becomes ``next_obs[achieved]`` of another live step
    of the episode, and the reward is worked out anew. The flags stay, and so does what is stored.

    Parameters
    ----------
    buffer : ReplayBuffer, Mixture or ShardedBuffer
    batch_size : int
    reward_fn : callable
        ``reward_fn(next_obs[achieved], goal)`` gets the rows that have new goals, and returns one
        reward for each.
    strategy : str
        Which step gives the goal. "future" is uniform over this step and the later ones, "final" is
        the episode's newest, and "episode" is uniform over them all.
    share : float
        The part of the batch that gets new goals. The count is rounded at random.
    goal, achieved : key, or tuple of keys
        Where the two lie in an observation.
    gamma, beta : float
        As for `ReplayBuffer.sample`.
    """
    if not isinstance(buffer, ReplayBuffer | Joined):
        raise TypeError(f"buffer must be a ReplayBuffer, got {type(buffer).__name__}")
    if not callable(reward_fn):
        raise TypeError(f"reward_fn must be a function, got {reprlib.repr(reward_fn)}")
    goal, achieved = (key if isinstance(key, tuple) else (key,) for key in [goal, achieved])
    _check_keys(buffer.fields["obs"], goal, achieved)
    drawn = buffer._sample_goals(
        batch_size, strategy=strategy, share=share, achieved=achieved, gamma=gamma, beta=beta
    )
    try:
        _give_goals(drawn, goal, achieved, reward_fn)
    except BaseException:
        buffer._uncount(drawn.ids)
        raise
    return Transitions(*drawn._parts()[:-2])


def _give_goals(
    drawn: Any, goal: tuple[Any, ...], achieved: tuple[Any, ...], reward_fn: Callable[..., Any]
) -> None:
    if not len(rows := drawn.picked.nonzero()[0]):
        return

    def at_rows(array: Any) -> Any:
        return array.take(rows, axis=0)

    def replace(in_obs: Any, in_next_obs: Any, reached: Any) -> Any:
        new = at_rows(reached)
        if new.dtype != in_obs.dtype:
            new = to_stored("what is achieved", new, new.shape, in_obs.dtype)
        in_obs[rows] = in_next_obs[rows] = new
        return new

    reached = map_arrays(at_rows, _at(drawn.next_obs, achieved))
    goals = map_arrays(
        replace, _at(drawn.obs, goal), _at(drawn.next_obs, goal), _at(drawn.reached, achieved)
    )
    drawn.reward[rows] = _check_rewards(reward_fn(reached, goals), len(rows))


def _check_rewards(result: ArrayLike, count: int) -> NDArray[np.float32]:
    rewards = to_stored("reward_fn's result", result, (count,), np.dtype(np.float32))
    if not (finite := np.isfinite(rewards)).all():
        raise ValueError(f"reward_fn's result must be finite, got {rewards[~finite][0]}")
    return rewards


def _at(nested: Any, path: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.getitem, path, nested)


def _check_keys(fields: Any, goal: tuple[Any, ...], achieved: tuple[Any, ...]) -> None:
    found = []
    for name, path in [("goal", goal), ("achieved", achieved)]:
        try:
            found.append(_at(fields, path or (None,)))
        except (LookupError, TypeError):
            has = f"has the keys {list(fields)}" if isinstance(fields, dict) else "is not a dict"
            key = path[0] if len(path) == 1 else path
            raise ValueError(f"{name} is {key!r}, but obs {has}") from None
    shapes = [map_arrays(lambda field: list(field.shape), part) for part in found]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the goal has shape {shapes[0]}, and what is achieved {shapes[1]}")

    def check_dtypes(to: Any, source: Any) -> None:
        both_floats = to.dtype.kind == source.dtype.kind == "f"
        if not (both_floats or np.can_cast(source.store, to.dtype)):
            raise ValueError(
                f"the goal is {to.dtype}, which cannot hold the {source.dtype} achieved"
            )

    map_arrays(check_dtypes, *found)
