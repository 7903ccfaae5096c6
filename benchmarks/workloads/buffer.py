"""The `ReplayBuffer` workloads, shared by asv and the side-by-side report."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaymem import Field, ReplayBuffer

from ..timing import Call

EPISODE_STEPS, ENVS = 500, 8


class Workload(NamedTuple):
    title: str
    capacity: int
    batch: int
    shape: tuple[int, ...]
    dtype: str
    action_dim: int
    frame_stack: int = 1
    envs: int = ENVS


WORKLOADS = {
    "small": Workload("256 of 1M: 17 float32", 1_000_000, 256, (17,), "float32", 6),
    "medium": Workload("256 of 300k: 376 float32", 300_000, 256, (376,), "float32", 17),
    "large": Workload("128 of 22k: 15,000 float16", 22_000, 128, (15_000,), "float16", 2),
    "atari": Workload("32 of 50k Atari stacks", 50_000, 32, (4, 84, 84), "uint8", 1, 4),
}
SIMULATOR = Workload("32,768 of 1M: 48 float32", 1 << 20, 32_768, (48,), "float32", 12, envs=1024)


def episode(workload: Workload) -> tuple[Any, Any, Any]:
    """Observations, actions and rewards. Stacked observations shift by one frame a step."""
    rng = np.random.default_rng(0)
    depth, (first, *rest) = workload.frame_stack, workload.shape
    frames = 255 * rng.random((EPISODE_STEPS + depth, first // depth, *rest), np.float32)
    frames = frames.astype(workload.dtype)
    obs = np.concatenate([frames[n : n + EPISODE_STEPS + 1] for n in range(depth)], axis=1)
    actions = rng.random((EPISODE_STEPS, workload.action_dim), np.float32)
    return obs, actions, rng.random(EPISODE_STEPS, np.float32)


def steps(workload: Workload) -> list[tuple[Any, Any, float, Any, bool]]:
    """The episode's steps, as an environment loop would pass them."""
    obs, actions, rewards = episode(workload)
    return [
        (obs[n].copy(), actions[n].copy(), float(reward), obs[n + 1].copy(), n == len(rewards) - 1)
        for n, reward in enumerate(rewards)
    ]


def adder(add: Callable[..., Any], workload: Workload, arrange: Callable[..., Any]) -> Call:
    """Calls `add` on the next step's arranged arguments, with no Python frame to dilute it."""
    arguments = itertools.cycle([arrange(*step) for step in steps(workload)])
    return itertools.starmap(add, arguments).__next__


def episodes_to_wrap(workload: Workload) -> range:
    return range(11 * workload.capacity // (10 * EPISODE_STEPS))


def play(buffer: ReplayBuffer, obs: Any, actions: Any, rewards: Any) -> ReplayBuffer:
    """Fill it past the wrap, step by step, from environments whose episodes are out of phase."""
    places = np.arange(buffer.num_envs) * 61 % EPISODE_STEPS
    for _ in range(11 * buffer.capacity // (10 * buffer.num_envs)):
        ends = places == EPISODE_STEPS - 1
        step = obs[places], actions[places], rewards[places], obs[places + 1]
        buffer.add_vector(*step, ends, ends & False)
        places = (places + 1) % EPISODE_STEPS
    return buffer


def aged_priorities(capacity: int) -> Any:
    """As long training leaves them: most are small, and a few very large."""
    return np.random.default_rng(0).lognormal(-2, 1.5, capacity)


def full_buffer(workload: Workload, widen_to: str | None = None, **options: Any) -> ReplayBuffer:
    obs, actions, rewards = episode(workload)
    if options.get("stack_axis") == -1:
        obs = np.ascontiguousarray(np.moveaxis(obs, 1, -1))
    buffer = ReplayBuffer(
        workload.capacity,
        Field(obs.shape[1:], widen_to or workload.dtype, store=workload.dtype),
        Field((workload.action_dim,), "float32"),
        num_envs=workload.envs,
        frame_stack=workload.frame_stack,
        seed=0,
        **options,
    )
    play(buffer, obs, actions, rewards)
    if buffer.alpha is not None:
        buffer.update_priorities(buffer.ids(), aged_priorities(workload.capacity))
    return buffer


def vector_steps(workload: Workload, episode_steps: int) -> list[tuple[Any, ...]]:
    """Steps of every environment, whose episodes end at random. The last leads to the first.

    Two sets of values take turns, and so stay in cache, as what a simulator has just written does.
    """
    rng, envs = np.random.default_rng(0), workload.envs
    obs = rng.random((2, envs, *workload.shape), np.float32)
    values = [
        (
            obs[turn].copy(),
            rng.random((envs, workload.action_dim), np.float32),
            rng.random(envs, np.float32),
            obs[1 - turn].copy(),
        )
        for turn in range(2)
    ]
    never = np.zeros(envs, bool)
    return [(*step, rng.random(envs) < 1 / episode_steps, never) for step in values * 251]


def resident_bytes() -> int:
    """This process's resident memory. Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def resident_bytes_per_transition(workload: Workload) -> float:
    """Measured by what closing a full buffer gives back, which leaves the inputs out."""
    buffer = full_buffer(workload)
    before = resident_bytes()
    buffer.close()
    return (before - resident_bytes()) / workload.capacity
