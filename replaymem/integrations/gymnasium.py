"""Records Gymnasium environments into a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._options.spaces import check_shapes, is_envpool
from .._util.coerce import to_count
from .._util.nested import map_arrays
from .._util.optional import needs
from ..compose.rollout import Rollout
from ..protocol import hooks
from . import _same_step
from ._interventions import intervention, intervention_at, may_intervene, replaced
from ._same_step import copied

with needs("Record", "gymnasium"):
    import gymnasium
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

__all__ = ["Record"]

_CONVERTING = {"DiscretizeAction", "RescaleAction", "TransformAction", "VectorizeTransformAction"}
_NOT_RESET = "call reset() on the Record wrapper before step()"


class Record:
    """Wraps an environment, single or vector, and adds every real transition to `buffer`.

    Steps that only reset are left out, and an episode's last step gets its true final
    observation, in every autoreset mode. It stores the steps of the environment that it wraps. If
    that reports a person's action in place of the given one, as HIL-SERL's and LeRobot's do, then
    the person's is stored.

    Environments that reset within a step, such as Isaac Lab's and ManiSkill's, go through a
    `Rollout`, whose rule holds if they give no final observation.

    A vector environment may fill a `DeviceBuffer`. Around an EnvPool, `step` and `send` also take
    an `env_id`, or a dict with "action" and "env_id".

    Parameters
    ----------
    buffer : ReplayBuffer or DeviceBuffer
    first_env : int
        The buffer's `env` number for the first environment, when several wrappers share a buffer.
    extras : callable, optional
        Gets a step's info, and returns the buffer's extras for that step. For a vector environment
        both have a row for each environment, and one that reset has the info of its last step.
    """

    env: Any
    _extras: Any = None  # for a wrapper that was pickled without it

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> Any:
        if cls is not Record:
            return super().__new__(cls)
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise TypeError(f"env must be a gymnasium.Env or VectorEnv, got {type(env).__name__}")
        return super().__new__(_recorder_of(env))

    def __init__(
        self,
        env: Any,
        buffer: Any,
        *,
        first_env: int = 0,
        extras: Callable[[Any], Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper comes next
        self.buffer, self._first = buffer, to_count("first_env", first_env)
        self._fields = buffer.fields
        self._refuse_a_copy()
        needed = self._first + self._count()
        if needed > buffer.num_envs:
            raise ValueError(f"the buffer needs num_envs={needed}, and has {buffer.num_envs}")
        if not (extras is None or callable(extras)):
            raise TypeError(f"extras must be a function of a step's info, got {extras!r}")
        if self._fields["extras"] and extras is None:
            names = list(self._fields["extras"])
            raise ValueError(f"Record cannot fill the extras {names} without extras=")
        if extras is not None and not self._fields["extras"]:
            raise ValueError("the buffer has no extras to fill")
        self._extras = extras
        if not isinstance(self, _RecordSimulator):  # whose wrappers tell only a batch's spaces
            check_shapes(env, self._fields)
        self._obs: Any = None
        self._start()

    def _start(self) -> None:
        raise NotImplementedError

    def _count(self) -> int:
        return int(self.env.num_envs) if isinstance(self.env, VectorEnv) else 1

    def _refuse_a_copy(self) -> None:
        """Asked at every call, since a wrapper can be forked or pickled after it is built."""
        if hooks(self.buffer)._is_stray():
            raise ValueError(
                "this is only a private copy of the buffer, so its steps would never reach the "
                "original: build the buffer with shared=True and pass it by multiprocessing or by "
                "its handle(), or put Record outside the vector environment. To fill a copy on "
                "purpose, pass copy.copy(buffer)"
            )

    def _end_episodes(self, envs: Iterable[int]) -> None:
        """A new episode may start from the very state where the last one stopped."""
        for env in [] if getattr(self.buffer, "closed", False) else envs:
            self.buffer.end_episode(self._first + env)

    def _refuse_other_units(self) -> None:
        """Gymnasium's wrappers convert an action on its way in, but not one that is reported."""
        inner = self.env
        while type(inner).__module__.startswith("gymnasium.wrappers."):
            if (name := type(inner).__name__) in _CONVERTING:
                raise ValueError(
                    f"an intervention was reported from inside {name}, and so in other units than "
                    f"the actions: put Record inside {name}, or the intervening wrapper outside it"
                )
            inner = inner.env

    def _executed(self, actions: Any, rows: Any, info: dict[str, Any]) -> Any:
        for place, row in enumerate(rows):
            if (executed := intervention_at(info, row)) is not None:
                self._refuse_other_units()
                actions = self._each(
                    "action", lambda a, b, n=place: replaced(a, n, b), actions, executed
                )
        return actions

    def _each(self, name: str, function: Callable[..., Any], *values: Any) -> Any:
        """Apply a function to the corresponding arrays of observations, or of actions."""
        return map_arrays(lambda _, *arrays: function(*arrays), self._fields[name], *values)


def _recorder_of(env: Any) -> type[Any]:
    if is_envpool(env):
        return _RecordPool
    if not isinstance(env, VectorEnv):
        is_simulator = getattr(env.unwrapped, "is_vector_env", False)
        return _RecordSimulator if is_simulator else _RecordSingle
    is_plain = _mode_of(env) == AutoresetMode.SAME_STEP and not hasattr(env.unwrapped, "ale")
    return _RecordSameStep if is_plain else _RecordVector


def _mode_of(env: Any) -> Any:
    # ALE and SyncVectorEnv write their mode into metadata that other instances share.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(f"{env} does not declare metadata['autoreset_mode']")
    return AutoresetMode(mode)


def _check_info(info: Any) -> None:
    if not isinstance(info, dict):
        raise TypeError("info must be a dict: put Record inside DictInfoToList")


class _Wrapper(gymnasium.Wrapper):
    @property
    def spec(self) -> Any:
        return self.env.spec  # a buffer is no part of how to make the environment again


class _RecordSingle(Record, _Wrapper):
    def _start(self) -> None:
        if not hasattr(self.buffer, "add"):
            raise TypeError(f"a {type(self.buffer).__name__} needs a vector environment")
        inner, self._ended = self.env, False
        while isinstance(inner, gymnasium.Wrapper) and not isinstance(
            inner, gymnasium.wrappers.Autoreset
        ):
            inner = inner.env
        self._autoresets = isinstance(inner, gymnasium.wrappers.Autoreset)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._refuse_a_copy()
        self._end_episodes([0])
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._ended = self._each("obs", copied, obs), False
        return obs, info

    def step(self, action: Any) -> Any:
        if self._obs is None:
            raise gymnasium.error.ResetNeeded(_NOT_RESET)
        self._refuse_a_copy()
        taken = self._each("action", copied, action)
        next_obs, reward, terminated, truncated, info = result = self.env.step(action)
        obs, real = self._obs, not (self._autoresets and self._ended)
        self._obs, self._ended = self._each("obs", copied, next_obs), terminated or truncated
        try:
            if real:
                if (executed := intervention(info)) is not None:
                    self._refuse_other_units()
                    taken = executed
                outcome = reward, self._obs, terminated, truncated
                extras = self._extras and self._extras(info)
                self.buffer.add(obs, taken, *outcome, self._first, extras)
        except Exception:
            self._end_episodes([0])  # no window may pass over the missing step
            raise
        return result


class _RecordRollout(Record):
    """For environments that all step together, and reset within the step."""

    _rollout: Rollout | None = None  # without one, the next step starts a new one from `_obs`

    def _start(self) -> None:
        pass

    def _rollout_from(self, obs: Any) -> Rollout:
        count = self._count()
        envs = None if count == self.buffer.num_envs else self._first + np.arange(count)
        return Rollout(self.buffer, obs, envs=envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        mask = _same_step.reset_mask(options, self._count())  # first: the environment pops it
        self._refuse_a_copy()
        obs, info = self.env.reset(seed=seed, options=options)
        _check_info(info)
        if not getattr(self.buffer, "closed", False):
            rollout, self._rollout, self._obs = self._rollout, None, None  # in case it refuses
            if rollout is not None:
                rollout.reset(obs, mask)
            self._rollout = rollout or self._rollout_from(obs)
        return obs, info

    def step(self, actions: Any) -> Any:
        if self._rollout is None and self._obs is None:
            raise gymnasium.error.ResetNeeded(_NOT_RESET)
        self._refuse_a_copy()
        taken = self._each("action", copied, actions)
        obs, *outcome, info = result = self.env.step(actions)
        try:
            self._rollout = rollout = self._rollout or self._rollout_from(self._obs)
            reward, terminated, truncated, was_reset = _same_step.outcome(info, *outcome)
            final_obs = _same_step.final_obs(self.env, info, obs, self._fields["obs"])
            if may_intervene(info):
                taken = self._executed(taken, range(self._count()), info)
            extras = self._extras and self._extras(_same_step.before_resets(info, was_reset))
            rollout.step(taken, reward, obs, terminated, truncated, final_obs, extras)
        except BaseException:
            self._rollout, self._obs = None, self._each("obs", copied, obs)
            self._end_episodes(range(self._count()))  # no window may pass over the missing steps
            raise
        return result


class _RecordSameStep(_RecordRollout, VectorWrapper):
    """Gymnasium's same-step mode, which is also ManiSkill's."""


class _RecordSimulator(_RecordRollout, _Wrapper):
    """Isaac Lab's environments are many, although they are no `VectorEnv`."""

    def _count(self) -> int:
        return int(self.env.unwrapped.num_envs)


class _RecordVector(Record, VectorWrapper):
    """Rows are routed by `info["env_id"]` under ALE, whose batches may be of any environments."""

    def _start(self) -> None:
        count = self.env.num_envs
        self._mode, self._ale = _mode_of(self.env), hasattr(self.env.unwrapped, "ale")
        if self._ale and self._extras and self._mode == AutoresetMode.SAME_STEP:
            raise ValueError(
                "in SameStep mode, ALE loses the info of an episode's last step; for extras, use "
                "NextStep"
            )
        self._action = map_arrays(self._zeros, self._fields["action"])
        self._envs = np.arange(count)  # whose rows came last, and so whose actions go next
        self._acted, self._ended = np.zeros(count, bool), np.zeros(count, bool)
        self._episode_start = np.zeros(count, np.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled this class for every mode."""
        self.__dict__.update(state)
        if type(self) is _RecordVector and self._mode == AutoresetMode.SAME_STEP and not self._ale:
            self.__class__ = _RecordSameStep

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        mask = (options or {}).get("reset_mask")  # read first: the environment pops it
        self._refuse_a_copy()
        return self._note_reset(self.env.reset(seed=seed, options=options), mask)

    def _note_reset(self, result: Any, mask: Any) -> Any:
        obs, info = result
        fresh = np.ones(self.num_envs, bool) if mask is None else mask
        self._end_episodes(np.flatnonzero(fresh))
        self._acted[fresh] = self._ended[fresh] = False
        if self._obs is None:
            self._obs = self._each("obs", self._room_for, obs)
        self._route(info)
        self._remember(obs, info, np.flatnonzero(fresh[self._envs] | self._acted[self._envs]))
        return obs, info

    def step(self, actions: Any) -> Any:
        self._note(actions)
        return self._record(self.env.step(actions))

    def send(self, actions: Any) -> None:
        """The first half of `step`, for ALE."""
        self._note(actions)
        self.env.send(actions)

    def recv(self) -> Any:
        """The second half of `step`, for ALE."""
        return self._record(self.env.recv())

    def _zeros(self, field: Any) -> NDArray[Any]:
        return np.zeros((self.num_envs, *field.shape), field.dtype)

    def _room_for(self, rows: Any) -> NDArray[Any]:
        rows = np.asarray(rows)
        return np.zeros((self.num_envs, *rows.shape[1:]), rows.dtype)

    def _note(self, actions: Any) -> None:
        if self._obs is None:
            raise gymnasium.error.ResetNeeded(_NOT_RESET)
        self._refuse_a_copy()
        self._action = self._each("action", self._placed, self._action, actions)
        self._acted[self._envs] = True

    def _placed(self, kept: NDArray[Any], given: Any, rows: Any = slice(None)) -> NDArray[Any]:
        """Put rows at their environments' places, widening so that the buffer judges the values."""
        given = np.asarray(given)
        if given.shape != (expected := (len(self._envs), *kept.shape[1:])):
            raise ValueError(f"a batch has shape {given.shape}, expected {expected}")
        kept = kept.astype(np.result_type(kept, given), copy=False)
        kept[self._envs[rows]] = given[rows]
        return kept

    def _route(self, info: Any) -> None:
        _check_info(info)
        if self._ale:
            self._envs = np.array(info["env_id"], np.int64)

    def _remember(self, obs: Any, info: Any, rows: Any = slice(None)) -> None:
        self._obs = self._each("obs", lambda a, b: self._placed(a, b, rows), self._obs, obs)
        self._acted[self._envs[rows]] = False
        if self._ale:
            self._episode_start[self._envs[rows]] = _episode_starts(info)[rows]

    def _record(self, result: Any) -> Any:
        returned, reward, terminated, truncated, info = result
        self._route(info)
        envs, ended = self._envs, np.logical_or(terminated, truncated)
        was_reset = self._were_reset(info)
        rows = np.flatnonzero(
            self._acted[envs] & ((self._mode == AutoresetMode.SAME_STEP) | ~was_reset)
        )

        obs = self._each("obs", lambda kept: kept[envs[rows]], self._obs)
        self._remember(returned, info)  # before the add, which may refuse
        self._ended[envs] = ended
        next_obs = self._each("obs", lambda kept: kept[envs[rows]], self._obs)
        for place in np.flatnonzero(was_reset[rows]):  # only in ALE's SameStep mode
            final = info["final_obs"][rows[place]]
            self._each("obs", lambda a, b, n=place: a.__setitem__(n, b), next_obs, final)
        action = self._each("action", lambda kept: kept[envs[rows]], self._action)
        reward, terminated, truncated = (
            np.asarray(a)[rows] for a in [reward, terminated, truncated]
        )
        try:
            if len(rows):
                action = self._executed(action, rows, info) if may_intervene(info) else action
                steps = obs, action, reward, next_obs, terminated, truncated
                extras = self._extras and self._extras_at(rows, info)
                self.buffer.add_vector(*steps, envs=self._first + envs[rows], extras=extras)
        except Exception:
            self._end_episodes(envs[rows])  # no window may pass over the missing steps
            raise
        return result

    def _were_reset(self, info: Any) -> Any:
        if self._ale:  # with life_loss_info, an end need not reset
            return _episode_starts(info) != self._episode_start[self._envs]
        return self._ended[self._envs] & (self._mode == AutoresetMode.NEXT_STEP)

    def _extras_at(self, rows: Any, info: dict[str, Any]) -> Any:
        def at_rows(values: Any) -> Any:
            if isinstance(values, str):  # one text serves them all
                return values
            if np.shape(values)[:1] != self._envs.shape:
                raise ValueError(
                    f"an extra has shape {np.shape(values)}, and needs a row for each of the "
                    f"{len(self._envs)} environments"
                )
            array = np.asarray(values)  # whose own strings would drop NULs, and take in numbers
            return (np.array(values, object) if array.dtype.kind == "U" else array)[rows]

        return map_arrays(at_rows, dict(self._extras(info)))


class _RecordPool(_RecordVector):
    """EnvPool names the environments of each batch of steps, and is told those of the actions."""

    def reset(self, env_id: Any = None, *, seed: Any = None, options: Any = None) -> Any:
        if env_id is None:
            return super().reset(seed=seed, options=options)
        self._refuse_a_copy()
        result = self.env.reset(env_id, seed=seed, options=options)
        return self._note_reset(result, np.isin(np.arange(self.num_envs), env_id))

    def __len__(self) -> int:
        return int(self.num_envs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("all_env_ids", "config", "is_async"):
            raise AttributeError(f"Record has no attribute {name!r}")
        return getattr(self.env.unwrapped, name)

    def async_reset(self) -> None:
        """The first half of `reset`."""
        self._refuse_a_copy()
        self._end_episodes(range(self.num_envs))
        self.env.async_reset()
        self._acted[:] = False
        self._obs = map_arrays(self._zeros, self._fields["obs"])

    def step(self, actions: Any, env_id: Any = None) -> Any:
        self._address(actions, env_id)
        return self._record(self.env.step(actions, *[env_id] * (env_id is not None)))

    def send(self, actions: Any, env_id: Any = None) -> None:
        self._address(actions, env_id)
        self.env.send(actions, env_id)

    def _address(self, actions: Any, env_id: Any) -> None:
        if isinstance(actions, Mapping):  # it may name the environments too
            env_id = actions.get("env_id") if env_id is None else env_id
            actions = actions if isinstance(self._fields["action"], dict) else actions["action"]
        self._envs = np.arange(self.num_envs) if env_id is None else np.array(env_id, np.int64)
        self._note(actions)

    def _route(self, info: Any) -> None:
        super()._route(info)
        self._envs = np.array(info["env_id"], np.int64)

    def _were_reset(self, info: Any) -> Any:
        return self._ended[self._envs] | (info["elapsed_step"] == 0)  # a lost life keeps the count


def _episode_starts(info: dict[str, Any]) -> Any:
    return info["frame_number"] - info["episode_frame_number"]
