"""A replay buffer for Stable-Baselines3."""

from __future__ import annotations

import functools
import reprlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._buffer.spaces import fields_of, narrowed, stack_axes
from .._util.coerce import to_count, to_real
from .._util.nested import map_arrays
from .._util.optional import needs
from ..buffer import ReplayBuffer as _Buffer
from ..fields import Field

with needs("This buffer", "stable-baselines3"):
    from gymnasium import spaces
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
    from stable_baselines3.common.utils import get_device

__all__ = ["ReplayBuffer"]

_STOCK_ARRAYS = {"observations", "next_observations", "actions", "rewards", "timeouts"}
_TENSOR_ALIGNMENT = 64
_USUAL_GAMMA = 0.99
_TELLING_ROWS = 32
_SCALING = (
    "SAC and TD3 expect them scaled to ±1, so pass those that you add yourself through "
    "model.policy.scale_action"
)
_CALLERS = 8  # how far up the stack the model is looked for


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass this as ``replay_buffer_class=`` to DQN, SAC or TD3.

    It draws the same batches as the stock buffer. `optimize_memory_usage` changes nothing, since
    each state is stored once anyway. The keyword-only options go in ``replay_buffer_kwargs``.

    Parameters
    ----------
    n_steps : int
        Sum up to this many rewards.
    gamma : float, optional
        The discount within those sums. The default is the model's, or 0.99 without a model.
    frame_stack : int, or a dict of them by key
        How many frames an observation stacks, so that each is stored once.
    stack_axis : 0 or -1, or a dict of them by key, optional
        By default it is worked out from the shape.
    store : dtype, optional
        Keep float observations as this narrower float, such as ``"float16"``.
    compress : bool
        Compress each frame, without loss.
    """

    # Defaults too for a buffer that was pickled without them.
    _taken_gamma: float | None = None  # while `gamma` is this, nobody has chosen another
    _last_reset: Any = None
    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: Any = 1,
        stack_axis: Any = None,
        store: DTypeLike | None = None,
        compress: bool = False,
    ) -> None:
        # The stock __init__ is not called: it would allocate the arrays that this replaces.
        obs = narrowed(_obs_fields(observation_space), store)
        action = _action_field(action_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), action.shape[0]
        self.device, self.n_envs = get_device(device), to_count("n_envs", n_envs, 1)
        self.buffer_size = max(to_count("buffer_size", buffer_size, 1) // n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = to_count("n_steps", n_steps, 1)
        self.gamma = _USUAL_GAMMA if gamma is None else to_real("gamma", gamma, 1)
        self._taken_gamma = _USUAL_GAMMA if gamma is None else None
        self._first_id = 0
        self._buffer = _Buffer(
            self.buffer_size * n_envs,
            obs,
            action,
            num_envs=n_envs,
            frame_stack=frame_stack,
            compress=compress,
            stack_axis=stack_axes(obs, frame_stack) if stack_axis is None else stack_axis,
        )
        self._follow_model(building=True)

    def _follow_model(self, building: bool = False) -> Any:
        """The model that is calling, if one is. It passes on neither its gamma nor its resets."""
        model = _calling_model()
        if model is None or model.replay_buffer is not (None if building else self):
            return None
        if self.gamma == self._taken_gamma:
            self.gamma = self._taken_gamma = float(model.gamma)
        elif self.n_steps > 1 and self.gamma != model.gamma:
            self._warn_once(
                f"the buffer discounts its {self.n_steps}-step returns by gamma={self.gamma}, and "
                f"the model has gamma={model.gamma}"
            )
        if model.n_steps not in (1, self.n_steps):
            self._warn_once(
                f"the model's n_steps={model.n_steps} is ignored, and the buffer has n_steps="
                f"{self.n_steps}; pass replay_buffer_kwargs={{'n_steps': {model.n_steps}}} instead"
            )
        return model

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warnings.warn(message, UserWarning, stacklevel=2)

    @property
    def buffer(self) -> _Buffer:
        """The `replaymem.ReplayBuffer` that holds the steps.

        A loaded one may take its place, or one that `for_env` built for the same spaces.
        """
        return self._buffer

    @buffer.setter
    def buffer(self, other: _Buffer) -> None:
        if not isinstance(other, _Buffer):
            raise TypeError(f"buffer must be a replaymem.ReplayBuffer, got {type(other).__name__}")
        for name, fits, needed in [
            ("capacity", other.capacity // self.n_envs == self.buffer_size, self._buffer.capacity),
            ("num_envs", other.num_envs >= self.n_envs, self.n_envs),
            ("fields", self._can_use(other.fields), self._buffer.fields),
        ]:
            if not fits:
                came = getattr(other, name)
                raise ValueError(f"that buffer has {name}={came}, and this one needs {needed}")
        self._buffer, self._first_id, self._last_reset = other, 0, None
        self._shapes = map_arrays(lambda field: field.shape, other.fields)
        if self._holds_narrow_actions():
            self._warn_once(f"the buffer's actions all lie in {self.action_space}; {_SCALING}")

    def _holds_narrow_actions(self) -> bool:
        """Whether they keep to bounds that are narrower than ±1, as scaled ones would not."""
        space = self.action_space
        if not isinstance(space, spaces.Box) or len(self._buffer) < _TELLING_ROWS:
            return False
        with self._buffer.paused():
            ids = self._buffer.ids()
            actions = self._buffer.get(ids[:: len(ids) // _TELLING_ROWS]).action.reshape(
                -1, *space.shape
            )
        is_narrow = (space.low > -1).any() or (space.high < 1).any()
        return bool(is_narrow and ((space.low <= actions) & (actions <= space.high)).all())

    def _can_use(self, fields: dict[str, Any]) -> bool:
        """Each is as the stock buffer would lay it out or as its space has it, however stored."""

        def widened(nested: Any) -> Any:
            return map_arrays(lambda field: Field(field.shape, field.dtype), nested)

        obs, action = self.observation_space, self.action_space
        return (
            not fields["extras"]
            and widened(fields["obs"]) in (_obs_fields(obs), fields_of("obs", obs))
            and widened(fields["action"]) in (_action_field(action), fields_of("", action))
        )

    @functools.cached_property
    def _shapes(self) -> Any:
        """Those that `buffer` holds, which for a number may lack the stock buffer's axis."""
        return map_arrays(lambda field: field.shape, self._buffer.fields)

    @property
    def full(self) -> bool:
        """Whether the next step will overwrite the oldest."""
        return len(self._buffer) == self._buffer.capacity

    @property
    def pos(self) -> int:
        """The index that the stock buffer would write its next step to."""
        if not self.full:
            return self.size() % self.buffer_size
        return (self._head() - self._first_id) // self.n_envs % self.buffer_size

    @property
    def dones(self) -> _Dones:
        """Stands in for the stock buffer's array of that name."""
        return _Dones(self)

    def __getattr__(self, name: str) -> Any:
        hint = ": read its rows through .buffer" if name in _STOCK_ARRAYS else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def size(self) -> int:
        """How many steps of the vector environment it holds."""
        return min(-(-len(self._buffer) // self.n_envs), self.buffer_size)

    def _head(self) -> int:
        return int(self._buffer.stats()["added"])

    def reset(self) -> None:
        """Drop every row."""
        self._buffer.clear()
        self._first_id = self._head()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of every environment, in the order of the stock buffer's arguments."""
        timed_out, model = self._timed_out(infos), self._follow_model()
        # The model makes this array anew whenever it resets its environments, and only then.
        if model is not None and model._last_episode_starts is not self._last_reset:
            self._end_episodes()
            self._last_reset = model._last_episode_starts
        self._buffer.add_vector(
            self._by_env(obs, self._shapes["obs"]),
            self._by_env(action, self._shapes["action"], flattened=True),
            self._by_env(reward, ()),
            self._by_env(next_obs, self._shapes["obs"]),
            np.logical_and(self._by_env(done, ()), np.logical_not(timed_out)),
            timed_out,
            None if self._buffer.num_envs == self.n_envs else range(self.n_envs),
        )

    def _end_episodes(self) -> None:
        for env in range(self.n_envs):  # any further ones are another writer's
            self._buffer.end_episode(env)

    def _timed_out(self, infos: Any) -> NDArray[Any]:
        if not self.handle_timeout_termination:
            return np.zeros(self.n_envs, bool)
        if infos is None or isinstance(infos, Mapping) or len(infos) != self.n_envs:
            raise ValueError(
                f"infos must list a dict for each of the {self.n_envs} environments, got "
                f"{reprlib.repr(infos)}; with Gymnasium's, pass handle_timeout_termination=False"
            )
        return np.array([info.get("TimeLimit.truncated", False) for info in infos])

    def _by_env(self, value: Any, shape: Any, flattened: bool = False) -> Any:
        """Add or flatten axes as the stock buffer does, but never reshape one image to another."""
        if isinstance(shape, dict):
            return {key: self._by_env(part, shape.get(key, ())) for key, part in value.items()}
        array, wanted = np.asarray(value), (self.n_envs, *shape)
        fits = flattened or len(shape) <= 1 or array.shape == shape
        return array.reshape(wanted) if fits and array.size == np.prod(wanted) else array

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch of tensors, normalized by `env` if that is a `VecNormalize`."""
        with self._buffer.paused():
            rows = len(self._buffer)
            if not rows:
                raise ValueError("cannot sample from an empty buffer")
            if rows % self.n_envs:  # steps were added through `buffer`, and form no whole vectors
                return self._samples_of(
                    self._head() - 1 - np.random.randint(0, rows, batch_size), env
                )
            return self._get_samples(np.random.randint(0, self.size(), size=batch_size), env)

    def _get_samples(self, batch_inds: NDArray[Any], env: Any = None) -> Any:
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))
        with self._buffer.paused():
            steps_back = (self.pos - 1 - batch_inds) % self.buffer_size + 1
            # A first vector that is not whole begins with the newest rows.
            back = (steps_back * self.n_envs - envs - 1) % max(len(self._buffer), 1)
            return self._samples_of(self._head() - 1 - back, env)

    def _samples_of(self, ids: NDArray[Any], env: Any) -> Any:
        """Writes must be paused."""
        model = self._follow_model()
        batch, discounts = self._buffer.get(ids, self.n_steps), None
        if self.n_steps == 1:
            rewards = self._normalize_reward(batch.reward[:, None], env)
        else:
            rows, inside = self._buffer.walk(ids[:, None], np.arange(self.n_steps))
            rewards = self._buffer.take(rows, ["reward"]).reward
            rewards, discounts = self._sum(rewards, inside, env)
        actions = batch.action.reshape(len(ids), self.action_dim)
        actions = actions.astype(self._maybe_cast_dtype(actions.dtype), copy=False)
        is_continuous = model is not None and isinstance(self.action_space, spaces.Box)
        if is_continuous and abs(actions).max(initial=0) > 1.001:
            self._warn_once(f"the buffer holds actions beyond ±1; {_SCALING}")

        def tensors(obs: Any) -> Any:
            shaped = map_arrays(lambda a, shape: a.reshape(len(a), *shape), obs, self.obs_shape)
            return map_arrays(self._tensor, self._normalize_obs(shaped, env))

        is_dict = isinstance(batch.obs, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=tensors(batch.obs),
            actions=self._tensor(actions),
            next_observations=tensors(batch.next_obs),
            dones=self._tensor(batch.terminated[:, None].astype(np.float32)),
            rewards=self._tensor(rewards),
            discounts=None if discounts is None else self._tensor(discounts),
        )

    def _sum(self, rewards: NDArray[Any], inside: NDArray[np.bool_], env: Any) -> tuple[Any, Any]:
        """The returns and discounts. `VecNormalize` clips each reward, so it cannot scale sums."""
        powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
        terms = self._normalize_reward(rewards, env) * powers[:-1] * inside
        return terms.sum(axis=1, keepdims=True), powers[inside.sum(axis=1, keepdims=True)]

    def _tensor(self, array: NDArray[Any]) -> Any:
        # BLAS may round differently on memory that is less aligned than PyTorch's own.
        return self.to_torch(array, copy=array.ctypes.data % _TENSOR_ALIGNMENT != 0)


class _Dones:
    """Takes the write with which a second `learn()` ends the last episode, and sets no flag.

    The last step should still bootstrap.
    """

    def __init__(self, owner: ReplayBuffer) -> None:
        self._owner, self._last = owner, (owner.pos - 1) % owner.buffer_size

    def __setitem__(self, position: Any, value: Any) -> None:
        if not (value is True and isinstance(position, int) and position == self._last):
            raise TypeError("dones cannot be written to")
        self._owner._end_episodes()

    def __getitem__(self, position: Any) -> Any:
        raise TypeError("dones cannot be read: read the rows through .buffer")


def _calling_model() -> Any:
    frame = sys._getframe(2)
    for _ in range(_CALLERS):
        if frame.f_back is None:
            break
        frame = frame.f_back
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return caller
    return None


def _obs_fields(space: Any) -> Any:
    fields = fields_of("observation_space", space)
    if not isinstance(fields, dict):
        return _flat("observation_space", space, fields)
    return {
        key: _flat(f"observation_space[{key!r}]", space[key], field)
        for key, field in fields.items()
    }


def _flat(name: str, space: Any, field: Any) -> Field:
    if not isinstance(field, Field):
        raise TypeError(f"{name} is a {type(space).__name__}, which Stable-Baselines3 cannot use")
    return Field((1,), field.dtype) if isinstance(space, spaces.Discrete) else field


def _action_field(space: Any) -> Field:
    dtype = _flat("action_space", space, fields_of("action_space", space)).dtype
    return Field((get_action_dim(space),), np.float32 if dtype == np.float64 else dtype)
