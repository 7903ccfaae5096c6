"""A replay buffer for Stable-Baselines3."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _links, _spaces
from .._core.batches import map_arrays
from .._core.coerce import to_count, to_real
from .._core.optional import needs
from ..buffer import ReplayBuffer as _Buffer
from ..fields import Field

with needs("This buffer", "stable-baselines3"):
    from gymnasium import spaces
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
    from stable_baselines3.common.utils import get_device

__all__ = ["ReplayBuffer"]

_STOCK_ARRAYS = {"observations", "next_observations", "actions", "rewards", "timeouts"}
_TENSOR_ALIGNMENT = 64


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass this as ``replay_buffer_class=`` to DQN, SAC or TD3.

    It draws the same batches as the stock buffer. `optimize_memory_usage` changes nothing, since
    each state is stored once anyway. The keyword-only options go in ``replay_buffer_kwargs``.

    Parameters
    ----------
    n_steps : int
        Sum up to this many rewards.
    gamma : float
        The discount within those sums. Pass the model's.
    frame_stack : int, or a dict of them by key
        How many frames an observation stacks, so that each is stored once.
    stack_axis : 0 or -1, or a dict of them by key, optional
        By default it is worked out from the shape.
    store : dtype, optional
        Keep float observations as this narrower float, such as ``"float16"``.
    compress : bool
        Compress each frame, without loss.
    """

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
        gamma: float = 0.99,
        frame_stack: Any = 1,
        stack_axis: Any = None,
        store: DTypeLike | None = None,
        compress: bool = False,
    ) -> None:
        # The stock __init__ is not called: it would allocate the arrays that this replaces.
        obs = _spaces.narrowed(_obs_fields(observation_space), store)
        action = _action_field(action_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), action.shape[0]
        self.device, self.n_envs = get_device(device), to_count("n_envs", n_envs, 1)
        self.buffer_size = max(to_count("buffer_size", buffer_size, 1) // n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = to_count("n_steps", n_steps, 1), to_real("gamma", gamma, 1)
        self._first_id = 0
        self._buffer = _Buffer(
            self.buffer_size * n_envs,
            obs,
            action,
            num_envs=n_envs,
            frame_stack=frame_stack,
            compress=compress,
            stack_axis=_spaces.stack_axes(obs, frame_stack) if stack_axis is None else stack_axis,
        )

    @property
    def buffer(self) -> _Buffer:
        """The `replaymem.ReplayBuffer` that holds the steps. A loaded one may take its place."""
        return self._buffer

    @buffer.setter
    def buffer(self, other: _Buffer) -> None:
        for name in ["capacity", "num_envs", "fields"]:
            if (came := getattr(other, name)) != (held := getattr(self._buffer, name)):
                raise ValueError(f"that buffer has {name}={came}, and this one needs {held}")
        self._buffer, self._first_id = other, 0

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    @property
    def pos(self) -> int:
        if not self.full:
            return self.size()
        return (self._head() - self._first_id) // self.n_envs % self.buffer_size

    @property
    def dones(self) -> _Dones:
        return _Dones(self)

    def __getattr__(self, name: str) -> Any:
        hint = ": read its rows through .buffer" if name in _STOCK_ARRAYS else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def size(self) -> int:
        return len(self._buffer) // self.n_envs

    def _head(self) -> int:
        return int(self._buffer._storage.engine.counters()["head"])

    def reset(self) -> None:
        self._buffer.clear()
        self._first_id = self._head()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        watch = self.handle_timeout_termination
        timed_out = np.array([watch and info.get("TimeLimit.truncated", False) for info in infos])
        self._buffer.add_vector(
            self._by_env(obs, self.obs_shape),
            self._by_env(action, (self.action_dim,)),
            self._by_env(reward, ()),
            self._by_env(next_obs, self.obs_shape),
            np.logical_and(self._by_env(done, ()), np.logical_not(timed_out)),
            timed_out,
        )

    def _by_env(self, value: Any, shape: Any) -> Any:
        """Add or flatten axes as the stock buffer does, but never reshape one image to another."""
        if isinstance(shape, dict):
            return {key: self._by_env(part, shape.get(key, ())) for key, part in value.items()}
        array, wanted = np.asarray(value), (self.n_envs, *shape)
        fits = len(shape) <= 1 or array.shape == shape
        return array.reshape(wanted) if fits and array.size == np.prod(wanted) else array

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if not self.size():
            raise ValueError("cannot sample from an empty buffer")
        return self._get_samples(np.random.randint(0, self.size(), size=batch_size), env)

    def _get_samples(self, batch_inds: NDArray[Any], env: Any = None) -> Any:
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))
        engine, discounts = self._buffer._storage.engine, None
        with engine.paused():
            steps_back = (self.pos - 1 - batch_inds) % self.buffer_size + 1
            ids = self._head() - steps_back * self.n_envs + envs
            batch = self._buffer.get(ids, self.n_steps)
            if self.n_steps == 1:
                rewards = self._normalize_reward(batch.reward[:, None], env)
            else:
                rewards, discounts = self._sum(
                    *_links.window_rewards(engine, ids, self.n_steps), env
                )
        is_dict = isinstance(batch.obs, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=map_arrays(self._tensor, self._normalize_obs(batch.obs, env)),
            actions=self._tensor(batch.action),
            next_observations=map_arrays(self._tensor, self._normalize_obs(batch.next_obs, env)),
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
    """Takes the write with which a second `learn()` ends the last episode, and drops it.

    The buffer finds that reset by itself, and the last step should still bootstrap.
    """

    def __init__(self, owner: ReplayBuffer) -> None:
        self._last = (owner.pos - 1) % owner.buffer_size

    def __setitem__(self, position: Any, value: Any) -> None:
        if not (value is True and isinstance(position, int) and position == self._last):
            raise TypeError("dones cannot be written to")

    def __getitem__(self, position: Any) -> Any:
        raise TypeError("dones cannot be read: read the rows through .buffer")


def _obs_fields(space: Any) -> Any:
    fields = _spaces.fields_of("observation_space", space)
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
    dtype = _flat("action_space", space, _spaces.fields_of("action_space", space)).dtype
    return Field((get_action_dim(space),), np.float32 if dtype == np.float64 else dtype)
