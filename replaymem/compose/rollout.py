"""`Rollout`: adds steps from environments that give one observation a step and reset within it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._util.coerce import to_id_list, to_numbers, to_stored
from .._util.nested import leaves, map_arrays, match_fields
from ..fields import Field
from ..protocol import check_replay, hooks

_FLAG = Field((), "bool")


class Rollout:
    """Adds the steps of environments that reset within a step, as GPU simulators do.

    It keeps a copy of the last observations. On a `DeviceBuffer`, `step` reads nothing back, and
    can be compiled and captured.

    Parameters
    ----------
    buffer : ReplayBuffer or DeviceBuffer
    obs
        The environments' first observations.
    envs : list of int, optional
        Their numbers, if they are only some of the buffer's.

    Examples
    --------
    >>> from replaymem import Field, ReplayBuffer
    >>> buffer = ReplayBuffer(9, Field((), "int8"), Field((), "int8"), num_envs=2)
    >>> rollout = Rollout(buffer, [10, 20])
    >>> rollout.step([0, 0], [1, 1], [11, 0], [False, False], [False, True], final_obs=[0, 21])
    >>> buffer.get(buffer.ids()).next_obs.tolist()
    [11, 21]
    """

    def __init__(self, buffer: Any, obs: Any, *, envs: Any = None) -> None:
        check_replay("buffer", buffer, "add_vector", "end_episode", "num_envs")
        self.buffer, self._fields = buffer, buffer.fields
        self._envs = np.arange(buffer.num_envs) if envs is None else to_id_list(envs)
        if len(np.intersect1d(self._envs, np.arange(buffer.num_envs))) < len(self._envs):
            raise ValueError(f"envs must be different numbers below {buffer.num_envs}, got {envs}")
        self._chosen: Any = None if envs is None else self._envs
        self._shape, self._refused = (len(self._envs),), list[bytes]()
        self._is_on_device = hooks(buffer)._device() is not None
        self._last = self._accept("obs", obs)
        if self._is_on_device:
            torch = sys.modules["torch"]
            with torch.inference_mode(False):  # so that any mode may write to them
                self._last = map_arrays(torch.clone, self._last)
                self._numbers = torch.tensor(self._envs, device=hooks(buffer)._device())
            self._chosen = None if envs is None else self._numbers
        self.reset(obs)

    def _accept(self, name: str, value: Any) -> Any:
        if self._is_on_device:
            return self.buffer._tensors(name, value, self._shape)
        fields = self._fields.get(name.removeprefix("final_"), _FLAG)
        return match_fields(name, fields, value, self._to_array)

    def _to_array(self, name: str, field: Field, value: Any) -> Any:
        return to_stored(name, value, (*self._shape, *field.shape), field.dtype)

    def reset(self, obs: Any, mask: Any = None) -> None:
        """End the open episodes, and start anew from `obs`.

        With `mask`, a flag for each environment, the others go on and their rows are ignored.
        """
        obs = self._accept("obs", obs)
        mask = self._accept("mask", np.ones(self._shape, bool) if mask is None else mask)
        if self._is_on_device:
            self.buffer.end_episode(self._numbers.where(mask, -1))
        else:
            self._end(mask)
        self._keep(_where(mask, obs, self._last))

    def step(
        self,
        action: Any,
        reward: Any,
        obs: Any,
        terminated: Any,
        truncated: Any,
        final_obs: Any = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one step. Every argument has a row for each environment.

        Where an episode ended, `obs` is the next one's first, and that row of `final_obs` is the
        true last. Its other rows are ignored. Without `final_obs`, a terminated step repeats its
        own observation, and a truncated step is left out. So nothing bootstraps from a reset.

        If the buffer refuses the step, nothing changes. Pass it again, or call `reset`.
        """
        obs = self._accept("obs", obs)
        flags = self._accept("terminated", terminated), self._accept("truncated", truncated)
        if self._is_on_device:
            ended, skip = flags[0] | flags[1], flags[1] & ~flags[0] if final_obs is None else None
            last = self._last if final_obs is None else self._accept("final_obs", final_obs)
            values = self._last, action, reward, _where(ended, last, obs), *flags
            self.buffer.add_vector(*values, self._chosen, extras, skip=skip)
        else:
            self._add_on_host(action, reward, obs, flags, final_obs, extras)
        self._keep(obs)

    def _add_on_host(
        self, action: Any, reward: Any, obs: Any, flags: Any, final_obs: Any, extras: Any
    ) -> None:
        if self._refused and self._refused != _bytes_of(obs):
            raise RuntimeError(
                "the last step was refused, so this one does not follow from the observations "
                "that were kept; call reset(obs) after a step that is not passed again"
            )
        try:
            ended, next_obs = flags[0] | flags[1], obs
            if ended.any():
                next_obs = self._with_finals(obs, ended, final_obs)
            values = [self._last, action, reward, next_obs, *flags, self._chosen, extras]
            if final_obs is None and (skip := flags[1] & ~flags[0]).any():
                self.buffer.add_vector(*self._without(skip, *values))
                self._end(skip)
            else:
                self.buffer.add_vector(*values)
        except BaseException:
            self._refused = _bytes_of(obs)
            raise

    def _with_finals(self, obs: Any, ended: Any, final_obs: Any) -> Any:
        def rows_of(name: str, field: Field, value: Any) -> Any:
            """The other rows may be anything, such as None."""
            every: Any = value if isinstance(value, list | np.ndarray) else to_numbers(name, value)
            if getattr(every, "ndim", 1) == 0 or len(every) != len(ended):
                raise ValueError(f"{name} must have a row for each of {len(ended)} environments")
            rows = [every[row] for row in np.flatnonzero(ended)]
            return to_stored(name, rows, (len(rows), *field.shape), field.dtype)

        def merged(states: Any, finals: Any) -> Any:
            states = states.copy()
            states[ended] = finals
            return states

        last = self._last if final_obs is None else final_obs
        return map_arrays(
            merged, obs, match_fields("final_obs", self._fields["obs"], last, rows_of)
        )

    def _without(self, skip: Any, *values: Any) -> list[Any]:
        """The arguments of `add_vector`, for the other environments."""
        obs, action, reward, next_obs, terminated, truncated, _, extras = values
        action = self._accept("action", action)
        extras = self._accept("extras", {} if extras is None else extras)
        reward = self._to_array("reward", Field((), "float32"), reward)
        whole = obs, action, reward, next_obs, terminated, truncated, self._envs, extras
        return list(map_arrays(lambda array: array[~skip], whole))

    def _end(self, mask: Any) -> None:
        for env in self._envs[mask].tolist():
            self.buffer.end_episode(env)

    def _keep(self, obs: Any) -> None:
        if self._is_on_device:  # in place, so that a graph's next replay finds them
            map_arrays(lambda kept, new: kept.copy_(new), self._last, obs)
        else:
            self._last, self._refused = obs, []


def _where(flags: Any, some: Any, others: Any) -> Any:
    def choose(one: Any, other: Any) -> Any:
        spread = flags.reshape(-1, *[1] * (one.ndim - 1))
        if isinstance(one, np.ndarray):
            return np.where(spread, one, other)
        return one.where(spread, other)

    return map_arrays(choose, some, others)


def _bytes_of(obs: Any) -> list[bytes]:
    return [array.tobytes() for array in leaves(obs)]
