"""Takes the place of rsl_rl's replay buffer."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from .._util.nested import map_arrays
from .._util.optional import needs
from ..fields import History

with needs("replaymem.integrations.rsl_rl", "rsl-rl-lib~=6.1"):
    import torch
    from rsl_rl.algorithms import SAC as StockSAC
    from rsl_rl.storage import ReplayBuffer as StockBuffer
    from tensordict import TensorDict

from .torch import DeviceBuffer

__all__ = ["SAC", "ReplayBuffer"]

_ARRAYS = ("observations", "actions", "rewards", "next_observations", "dones", "terminated")


class ReplayBuffer(StockBuffer):
    """rsl_rl's `ReplayBuffer`, with each state stored once.

    It has the same arguments and methods. Writing and sampling read nothing back, so they can be
    captured in CUDA graphs. It has no arrays such as `observations`: use `buffer` in their place.

    Parameters
    ----------
    store : str, optional
        Keep float observations as ``"float16"`` or ``"bfloat16"``.
    frame_stack : dict, optional
        The `History` of each observation group that has one. In a file of settings, write its
        arguments, as in ``{"policy": {"length": 5, "terms": [3, 3, 12]}}``.

    Attributes
    ----------
    buffer : DeviceBuffer or None
        It is built from the first transition, with a seed that follows `torch.manual_seed`.
    """

    def __init__(
        self,
        num_envs: int,
        capacity: int,
        min_steps_per_env: int = 1,
        max_memory_fraction: float | None = None,
        device: Any = "cpu",
        *,
        store: str | None = None,
        frame_stack: Any = 1,
    ) -> None:
        super().__init__(num_envs, capacity, min_steps_per_env, max_memory_fraction, device)
        self.num_slots: int
        for name in _ARRAYS:
            delattr(self, name)
        self.buffer: Any = None
        self._store, self._frame_stack = store, frame_stack
        self._add, self._draw = _add, _draw
        self._newest = torch.full((num_envs,), -1, device=device)  # each environment's last id

    def __getattr__(self, name: str) -> Any:
        hint = ", since it stores each state once; use buffer.take or buffer.update"
        raise AttributeError(f"replaymem's ReplayBuffer has no {name!r}{hint * (name in _ARRAYS)}")

    def compile(self) -> None:
        """Pass its writing and sampling through `torch.compile`, which fuses their many kernels."""
        self._add = functools.partial(_on_copies, torch.compile(_add, dynamic=False))
        self._draw = torch.compile(_draw, dynamic=False)

    def write_transition(self, transition: Any) -> None:
        """Store a step of each environment, on the device alone. `advance` must follow."""
        obs = transition.observations.to(self.device).to_dict()
        next_obs = transition.next_observations.to(self.device).to_dict()
        values = transition.actions, transition.rewards, transition.terminated, transition.dones
        action, *outcome = (value.to(self.device) for value in values)
        buffer = self._build(obs, action) if self.buffer is None else self.buffer
        self._newest.copy_(self._add(buffer, obs, action, next_obs, *outcome))
        self.buffer = buffer
        self.write_index.copy_((self.write_index + 1) % self.num_slots)

    def _build(self, obs: dict[str, Any], action: Any) -> DeviceBuffer:
        self._check_room(self.num_slots)
        memory = None
        if self.max_memory_fraction is not None and action.is_cuda:
            memory = int(self.max_memory_fraction * torch.cuda.mem_get_info(action.device)[0])
        buffer = DeviceBuffer.like(
            obs,
            action,
            memory=memory,
            capacity=self.num_slots * self.num_envs,
            store=self._store,
            seed=torch.initial_seed(),
            frame_stack=_with_histories(self._frame_stack, obs),
        )
        if buffer.num_envs != self.num_envs:
            raise ValueError(f"a transition has {buffer.num_envs} rows, expected {self.num_envs}")
        if (slots := buffer.capacity // self.num_envs) < self.num_slots:
            self._check_room(slots)
            warnings.warn(
                f"max_memory_fraction leaves room for {slots:,} steps of each environment, "
                f"and not {self.num_slots:,}",
                stacklevel=3,
            )
            self.num_slots = slots
        return buffer

    def _check_room(self, slots: int) -> None:
        if slots < self.min_steps_per_env:
            raise ValueError(
                f"there is room for {slots:,} steps of each environment, and min_steps_per_env is "
                f"{self.min_steps_per_env:,}"
            )

    def clear(self) -> None:
        """Drop every transition, and keep the memory."""
        super().clear()
        if self.buffer is not None:
            self.buffer.clear()

    def latest_observations(self, num_steps: int) -> Any:
        """Those of the newest steps of every environment, oldest first, as one flat batch."""
        offsets = torch.arange(1 - min(num_steps, self.num_steps), 1, device=self.device)
        ids, live = self._filled().walk(self._newest, offsets[:, None], across=True, check=False)
        ids = ids[live]  # what stands in for a missing row must not reach a normaliser
        return self._groups(self.buffer.take(ids, ["obs"], check=False).obs, len(ids))

    def sample(self, batch_size: int, length: int = 1) -> Any:
        """Draw windows of up to `length` steps, which stop at an episode's end or newest step."""
        obs, action, rewards, valid, next_obs, terminated = self._draw(
            self._filled(), batch_size, length
        )
        obs, next_obs = self._groups(obs, batch_size), self._groups(next_obs, batch_size)
        return self.Batch(obs, action, rewards, valid, next_obs, terminated)

    def _filled(self) -> Any:
        """A compiled call that read `num_steps` would be compiled again as that grows."""
        if self.buffer is None or not (torch.compiler.is_dynamo_compiling() or self.num_steps):
            raise RuntimeError("the replay buffer is empty")
        return self.buffer

    def _groups(self, obs: dict[str, Any], count: int) -> Any:
        return TensorDict(obs, batch_size=[count], device=self.device)


def _add(
    buffer: Any, obs: Any, action: Any, next_obs: Any, reward: Any, terminated: Any, done: Any
) -> Any:
    return buffer.add_vector(obs, action, reward.float(), next_obs, terminated, done & ~terminated)


def _on_copies(add: Any, buffer: Any, *values: Any) -> Any:
    """A capture passes tensors of another kind than its warm-up did, and must compile nothing."""
    copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return add(buffer, *map_arrays(copy, values))


def _draw(buffer: Any, batch_size: int, length: int) -> tuple[Any, ...]:
    """A window repeats its last step, so that is always the last entry."""
    window = buffer.sample_windows(batch_size, length, pad=True, fields=["reward"])
    first = buffer.take(window.ids[:, 0], ["obs", "action"], check=False)
    last = buffer.take(window.ids[:, -1], ["next_obs", "terminated"], check=False)
    return first.obs, first.action, window.reward, window.mask, last.next_obs, last.terminated


def _with_histories(frame_stack: Any, obs: Any) -> Any:
    """Training scripts pass their settings on as plain data, in which a `History` is a dict."""
    if not isinstance(frame_stack, Mapping):
        return frame_stack
    if torch.is_tensor(obs):
        return History(**frame_stack)
    return {
        key: _with_histories(part, obs[key]) if key in obs else part
        for key, part in frame_stack.items()
    }


class SAC(StockSAC):
    """rsl_rl's own SAC, which stores its transitions in this module's `ReplayBuffer`.

    Name it in the runner's settings, as the algorithm's ``"class_name"``:
    ``"replaymem.integrations.rsl_rl:SAC"``. They may then also have `store` and `frame_stack`.
    """

    def __init__(
        self,
        actor: Any,
        critics: Any,
        storage: Any,
        *arguments: Any,
        store: str | None = None,
        frame_stack: Any = 1,
        **options: Any,
    ) -> None:
        if type(storage) is not StockBuffer or storage.size:
            raise TypeError(
                "this SAC replaces rsl_rl's own ReplayBuffer while that is empty; to use another "
                "storage, pass it to rsl_rl's SAC"
            )
        sizes = storage.num_envs, storage.num_slots * storage.num_envs, storage.min_steps_per_env
        ours = ReplayBuffer(
            *sizes,
            storage.max_memory_fraction,
            storage.device,
            store=store,
            frame_stack=frame_stack,
        )
        super().__init__(actor, critics, ours, *arguments, **options)

    def compile(self, mode: str | None = None) -> None:
        """With a `torch_compile_mode`, the buffer is compiled as well as the models."""
        super().compile(mode)
        if mode is not None:
            self.storage.compile()
