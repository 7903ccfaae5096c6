"""`Rollout`: adds steps from environments that give one observation a step and reset within it."""

from __future__ import annotations

import contextlib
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
        self.buffer, self._fields = buffer, buffer.fields | {"reward": Field((), "float32")}
        self._envs = np.arange(buffer.num_envs) if envs is None else to_id_list(envs)
        if len(np.intersect1d(self._envs, np.arange(buffer.num_envs))) < len(self._envs):
            raise ValueError(f"envs must be different numbers below {buffer.num_envs}, got {envs}")
        self._shape, self._is_on_device = (len(self._envs),), hooks(buffer)._device() is not None
        self._refused: list[Any] | None = None  # the marks of a step that was not taken in
        self._last = self._accept("obs", obs)
        self._numbers: Any = self._envs
        if self._is_on_device:
            self._last, self._numbers = map_arrays(buffer._lasting, (self._last, self._numbers))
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
        if mask is not None:
            self._refuse_if_behind(None)
        mask = self._accept("mask", self._numbers >= 0 if mask is None else mask)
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
        if self._refused is not None:
            self._refuse_if_behind(self._marks_of(obs, action, reward))
        try:
            self._take(action, reward, obs, terminated, truncated, final_obs, extras)
        except Exception:
            self._refused = self._marks_of(obs, action, reward)
            raise
        except BaseException:  # it may be half done
            self._refused = []
            raise

    def _marks_of(self, obs: Any, action: Any, reward: Any) -> list[Any]:
        """What tells one step from another: the bytes of each of these that makes any sense."""
        marks: list[Any] = [None] * 3
        for number, (name, value) in enumerate(
            [("obs", obs), ("action", action), ("reward", reward)]
        ):
            with contextlib.suppress(Exception):
                arrays = match_fields(name, self._fields[name], value, self._to_array)
                marks[number] = [array.tobytes() for array in leaves(arrays)]
        return marks

    def _refuse_if_behind(self, marks: list[Any] | None) -> None:
        """After a refusal, the environments have moved on unless that very step comes again."""
        if (old := self._refused) is None:
            return
        if not (old and marks and (old[0] == marks[0] if old[0] else old[1:] == marks[1:])):
            raise RuntimeError(
                "the last step was refused or interrupted, so the observations that were kept are "
                "out of date; call reset(obs), with no mask"
            )

    def _take(self, action: Any, reward: Any, obs: Any, *others: Any) -> None:
        terminated, truncated, final_obs, extras = others
        obs = self._accept("obs", obs)
        flags = self._accept("terminated", terminated), self._accept("truncated", truncated)
        ended, skip = flags[0] | flags[1], flags[1] & ~flags[0] if final_obs is None else None
        if self._is_on_device:
            last = self._last if final_obs is None else self._accept("final_obs", final_obs)
            values = self._last, action, reward, _where(ended, last, obs), *flags
            self.buffer.add_vector(*values, self._chosen, extras, skip=skip)
        else:
            next_obs = self._with_finals(obs, ended, final_obs) if ended.any() else obs
            values = self._last, action, reward, next_obs, *flags
            if skip is not None and skip.any():
                self.buffer.add_vector(*self._without(skip, values, extras))
                self._end(skip)
            else:
                self.buffer.add_vector(*values, self._chosen, extras)
        self._keep(obs)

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

    def _without(self, skip: Any, values: Any, extras: Any) -> Any:
        """The arguments of `add_vector`, for the other environments."""
        obs, action, reward, *outcome = values
        action, reward = self._accept("action", action), self._accept("reward", reward)
        extras = self._accept("extras", {} if extras is None else extras)
        whole = obs, action, reward, *outcome, self._envs, extras
        return map_arrays(lambda array: array[~skip], whole)

    def _end(self, mask: Any) -> None:
        for env in self._envs[mask].tolist():
            self.buffer.end_episode(env)

    def _keep(self, obs: Any) -> None:
        if self._is_on_device:  # in place, so that a graph's next replay finds them
            map_arrays(lambda kept, new: kept.copy_(new), self._last, obs)
        else:
            self._last = obs
        self._refused = None


def _where(flags: Any, some: Any, others: Any) -> Any:
    def choose(one: Any, other: Any) -> Any:
        spread = flags.reshape(-1, *[1] * (one.ndim - 1))
        if isinstance(one, np.ndarray):
            return np.where(spread, one, other)
        return one.where(spread, other)

    return map_arrays(choose, some, others)
