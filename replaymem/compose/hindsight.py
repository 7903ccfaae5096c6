"""`hindsight`: transitions whose goals are replaced by what their episodes did achieve."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.batching import batch_sizes, end_to_end, in_shape
from .._util.coerce import brief, to_batch_shape, to_real, to_rewards, to_stored
from .._util.nested import map_arrays
from .._util.tensors import place, to_host
from ..batches import BatchSize, Transitions, WithGoals
from ..protocol import BasicReplay, check_replay, hooks, pause

Key = str | int | tuple[str | int, ...]

_STRATEGIES = ["future", "final", "episode"]


def hindsight(
    buffer: BasicReplay,
    batch_size: BatchSize,
    reward_fn: Callable[[Any, Any], ArrayLike],
    *,
    terminated_fn: Callable[[Any, Any], ArrayLike] | None,
    strategy: str = "future",
    share: float = 0.8,
    goal: Key = "desired_goal",
    achieved: Key = "achieved_goal",
    gamma: float = 0.99,
    beta: float = 0.4,
) -> Transitions:
    """Draw one-step transitions as `sample` does, and give some of them goals that were reached.

    In those, the goal in `obs` and `next_obs` becomes ``next_obs[achieved]`` of another live step
    of the episode, and the reward and `terminated` are worked out anew. What is stored stays.
    With a buffer on a device, the two functions get tensors.

    Parameters
    ----------
    buffer : Replay
    batch_size : int, or a shape
    reward_fn : callable
        ``reward_fn(next_obs[achieved], goal)`` gets the rows that have new goals, and returns one
        reward for each.
    terminated_fn : callable or None
        ``terminated_fn(next_obs[achieved], goal)`` says for each row whether reaching that goal
        ends the task. A row with a new goal is terminated if it reaches that one, or if it
        terminated without reaching its old one. None says that goals end nothing, and keeps the
        flags.
    strategy : str
        Which step gives the goal. "future" is uniform over this step and the later ones, "final" is
        the episode's newest, and "episode" is uniform over them all.
    share : float
        The part of each batch that gets new goals. The count is rounded at random.
    goal, achieved : key, or tuple of keys
        Where the two lie in an observation.
    gamma, beta : float
        As for `ReplayBuffer.sample`.
    """
    check_replay("buffer", buffer)
    if not callable(reward_fn):
        raise TypeError(f"reward_fn must be a function, got {brief(reward_fn)}")
    if not (terminated_fn is None or callable(terminated_fn)):
        raise TypeError(f"terminated_fn must be a function or None, got {brief(terminated_fn)}")
    goal, achieved = (key if isinstance(key, tuple) else (key,) for key in [goal, achieved])
    _check_keys(buffer.fields["obs"], goal, achieved)
    options = {"strategy": strategy, "share": share, "gamma": gamma, "beta": beta}
    shape = to_batch_shape("batch_size", batch_size)
    drawn = draw_goals(buffer, batch_size, achieved=achieved, **options)
    device = hooks(buffer)._device()
    try:
        if len(rows := drawn.picked.nonzero()[0]):
            reached = _rows_of(rows, drawn.next_obs, achieved)
            old = None if terminated_fn is None else _rows_of(rows, drawn.obs, goal)
            new = _give_goals(drawn, rows, goal, achieved, device)
            if terminated_fn is not None:
                at_old, at_new = (_check_flags(terminated_fn(reached, g), rows) for g in [old, new])
                ends = at_new | (to_host(drawn.terminated[rows]) & ~at_old)
                drawn.terminated[rows] = place(ends, device)
                drawn.discount[rows] = place(np.where(ends, 0, gamma).astype(np.float32), device)
            rewards = to_rewards("reward_fn's result", reward_fn(reached, new), len(rows))
            drawn.reward[rows] = place(rewards, device)
    except BaseException:
        hooks(buffer)._uncount(drawn.ids)
        raise
    *transitions, _, _ = drawn.as_dict().values()
    return in_shape(Transitions(*transitions), shape)


def draw_goals(buffer: BasicReplay, batch_size: BatchSize, **options: Any) -> WithGoals:
    """Several batches come end to end."""
    drawn: WithGoals | None = hooks(buffer)._sample_goals(batch_size, **options)
    return find_goals(buffer, batch_size, **options) if drawn is None else drawn


def find_goals(
    buffer: BasicReplay,
    size: BatchSize,
    strategy: str,
    share: float,
    achieved: Any,
    **options: Any,
) -> WithGoals:
    """If a buffer's own stream is out of reach, the goals come from NumPy's global one."""
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {_STRATEGIES}, got {strategy!r}")
    share, shape = to_real("share", share, 1), to_batch_shape("batch_size", size)
    with pause(buffer):
        batch = end_to_end(buffer.sample(size, **options), shape)
        where, own = buffer.locate(batch.ids).map(to_host), hooks(buffer)._generator()
        stream: Any = np.random if own is None else np.random.RandomState(own.bit_generator)
        earliest: Any = {"future": 0, "final": where.after, "episode": -where.before}[strategy]
        rows, _ = buffer.walk(batch.ids, stream.randint(earliest, where.after + 1))
        reached = buffer.take(rows, [("next_obs", *achieved)]).next_obs
    picked = np.concatenate(
        [stream.permutation(n) < int(share * n + stream.random()) for n in batch_sizes(shape)]
    )
    return WithGoals(**batch.as_dict(), reached=reached, picked=picked)


def _rows_of(rows: NDArray[Any], nested: Any, path: tuple[Any, ...]) -> Any:
    def pick(array: Any) -> Any:
        return array.take(rows, axis=0) if isinstance(array, np.ndarray) else array[rows]

    return map_arrays(pick, _at(nested, path))


def _give_goals(
    drawn: Any, rows: NDArray[Any], goal: tuple[Any, ...], achieved: tuple[Any, ...], device: Any
) -> Any:
    def replace(in_obs: Any, in_next_obs: Any, new: Any) -> Any:
        if new.dtype != in_obs.dtype:
            dtype = to_host(in_obs[:0]).dtype
            new = place(to_stored("what is achieved", new, tuple(new.shape), dtype), device)
        in_obs[rows] = in_next_obs[rows] = new
        return new

    reached = _rows_of(rows, drawn.reached, achieved)
    return map_arrays(replace, _at(drawn.obs, goal), _at(drawn.next_obs, goal), reached)


def _check_flags(result: ArrayLike, rows: NDArray[Any]) -> NDArray[np.bool_]:
    return to_stored("terminated_fn's result", result, rows.shape, np.dtype(bool))


def _at(nested: Any, path: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.getitem, path, nested)


def _check_keys(fields: Any, goal: tuple[Any, ...], achieved: tuple[Any, ...]) -> None:
    found = []
    for name, path in [("goal", goal), ("achieved", achieved)]:
        try:
            found.append(_at(fields, path or (None,)))
        except (LookupError, TypeError):
            is_dict = isinstance(fields, dict)
            has = f"has the keys {brief(list(fields))}" if is_dict else "is not a dict"
            key = path[0] if len(path) == 1 else path
            raise ValueError(f"{name} is {key!r}, but obs {has}") from None
    shapes = [map_arrays(lambda field: list(field.shape), part) for part in found]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the goal has shape {shapes[0]}, and what is achieved {shapes[1]}")

    def check_dtypes(to: Any, source: Any) -> None:
        both_floats = to.dtype.kind == source.dtype.kind == "f"
        held = source.store if isinstance(source.store, np.dtype) else source.dtype
        if not (both_floats or (held.kind != "f" and np.can_cast(held, to.dtype))):
            raise ValueError(
                f"the goal is {to.dtype}, which cannot hold the {source.dtype} achieved"
            )

    map_arrays(check_dtypes, *found)
