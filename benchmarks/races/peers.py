"""Other libraries' buffers, full and past the wrap, each in its fastest set-up.

A builder returns its calls by name. It imports its library only when called.
"""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..timing import Call
from ..workloads.buffer import (
    EPISODE_STEPS,
    Workload,
    adder,
    aged_priorities,
    episode,
    episodes_to_wrap,
)

ALPHA, BETA = 0.6, 0.4


def priorities(workload: Workload) -> np.ndarray:
    return aged_priorities(workload.batch)


def _rlox(workload: Workload, prioritized: bool) -> dict[str, Call]:
    if workload.dtype != "float32":
        return {}
    import rlox

    sizes = (workload.capacity, *workload.shape, workload.action_dim)
    buffer = (
        rlox.PrioritizedReplayBuffer(*sizes, ALPHA, BETA)
        if prioritized
        else rlox.ReplayBuffer(*sizes)
    )
    seeds, errors = itertools.count(), priorities(workload)
    add = adder(buffer.push, workload, lambda s, a, r, s2, done: (s, a, r, done, False, s2))

    def sample() -> Any:
        return buffer.sample(workload.batch, next(seeds))

    for _ in range(len(episodes_to_wrap(workload)) * EPISODE_STEPS):
        add()
    if prioritized:
        buffer.update_priorities(
            np.arange(workload.capacity, dtype=np.uint64), aged_priorities(workload.capacity)
        )
    return {
        "add": add,
        "sample": sample,
        "update": lambda: buffer.update_priorities(sample()["indices"], errors),
    }


def _cpprb(workload: Workload, prioritized: bool) -> dict[str, Call]:
    import cpprb

    state = {"shape": workload.shape, "dtype": np.dtype(workload.dtype)}
    fields = {"obs": state, "next_obs": state, "act": {"shape": workload.action_dim}}
    kind = (
        partial(cpprb.PrioritizedReplayBuffer, alpha=ALPHA) if prioritized else cpprb.ReplayBuffer
    )
    buffer = kind(workload.capacity, {**fields, "rew": {}, "done": {}})
    obs, actions, rewards = episode(workload)
    for _ in episodes_to_wrap(workload):
        buffer.add(obs=obs[:-1], act=actions, rew=rewards, next_obs=obs[1:], done=0 * rewards)
    errors = priorities(workload)
    if prioritized:
        buffer.update_priorities(np.arange(workload.capacity), aged_priorities(workload.capacity))

    def add(obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=terminated)

    return {
        "add": adder(add, workload, lambda *step: step),
        "sample": partial(buffer.sample, workload.batch),
        "update": lambda: buffer.update_priorities(
            buffer.sample(workload.batch, BETA)["indexes"], errors
        ),
    }


def cpprb_sharing_frames(workload: Workload) -> dict[str, Call]:
    """With its options that store each frame once. They need the stack on the last axis."""
    import cpprb

    obs, actions, rewards = episode(workload)
    obs = np.moveaxis(obs, 1, -1)
    fields = {"obs": {"shape": obs.shape[1:], "dtype": obs.dtype}, "act": {}, "rew": {}, "done": {}}
    buffer = cpprb.ReplayBuffer(workload.capacity, fields, next_of="obs", stack_compress="obs")
    for _ in episodes_to_wrap(workload):
        buffer.add(obs=obs[:-1], act=actions, rew=rewards, next_obs=obs[1:], done=0 * rewards)
        buffer.on_episode_end()
    return {"sample": partial(buffer.sample, workload.batch)}


def sb3_sharing_states(workload: Workload) -> dict[str, Call]:
    """With its option that stores each state once. That rules out telling time-outs apart."""
    return _sb3(workload, False, optimize_memory_usage=True, handle_timeout_termination=False)


def _sb3(workload: Workload, prioritized: bool, **options: Any) -> dict[str, Call]:
    if prioritized:
        return {}
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    spaces = Box(0, 255, workload.shape, workload.dtype), Box(0, 1, (workload.action_dim,))
    buffer = ReplayBuffer(workload.capacity, *spaces, device="cpu", **options)
    add = adder(buffer.add, workload, lambda s, a, r, s2, done: (s, s2, a, r, done, [{}]))
    for _ in range(len(episodes_to_wrap(workload)) * EPISODE_STEPS):
        add()
    return {"add": add, "sample": partial(buffer.sample, workload.batch)}


def _torchrl(workload: Workload, prioritized: bool) -> dict[str, Call]:
    """Contiguous tensors in a `LazyTensorStorage`, which its manual advises for speed."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

    def row(obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> Any:
        following = {"obs": next_obs, "reward": reward, "done": done}
        return TensorDict({"obs": obs, "action": action, "next": following}, np.shape(done))

    buffer = ReplayBuffer(
        storage=LazyTensorStorage(workload.capacity),
        sampler=PrioritizedSampler(workload.capacity, ALPHA, BETA) if prioritized else None,
        batch_size=workload.batch,
    )
    obs, actions, rewards = episode(workload)
    rollout = row(obs[:-1], actions, rewards, obs[1:], rewards < 0)
    for _ in episodes_to_wrap(workload):
        buffer.extend(rollout)
    errors = torch.as_tensor(priorities(workload)).float()
    if prioritized:
        aged = torch.as_tensor(aged_priorities(workload.capacity)).float()
        buffer.update_priority(torch.arange(workload.capacity), aged)
    return {
        "add": adder(
            buffer.add, workload, lambda s, a, r, *rest: (row(s, a, np.float32(r), *rest),)
        ),
        "sample": buffer.sample,
        "update": lambda: buffer.update_priority(
            buffer.sample(return_info=True)[1]["index"], errors
        ),
    }


_PEERS = {
    "rlox": ("rlox", _rlox),
    "cpprb": ("cpprb", _cpprb),
    "SB3": ("stable_baselines3", _sb3),
    "TorchRL": ("torchrl", _torchrl),
}


def installed() -> dict[str, Callable[[Workload, bool], dict[str, Call]]]:
    return {
        name: build for name, (module, build) in _PEERS.items() if importlib.util.find_spec(module)
    }
