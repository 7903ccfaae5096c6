"""Compressed and shared buffers, beside private ones and beside their peers."""

from __future__ import annotations

import importlib.util
import mmap
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaymem import ReplayBuffer

from ..timing import Call, Row, race
from ..workloads.buffer import (
    WORKLOADS,
    adder,
    episode,
    episodes_to_wrap,
    full_buffer,
    resident_bytes,
)
from . import peers

GAMES = [
    "pong",
    "breakout",
    "seaquest",
    "space_invaders",
    "ms_pacman",
    "qbert",
    "enduro",
    "riverraid",
]
ATARI, SMALL = WORKLOADS["atari"], WORKLOADS["small"]


def recorded(game: str, capacity: int, into: Any = None, **options: Any) -> Any:
    """Eight emulators, which add real frames to their `buffer`: a new one, or `into`."""
    from ale_py.vector_env import AtariVectorEnv

    from replaymem.integrations.gymnasium import Record

    envs = AtariVectorEnv(game, 8)
    buffer = ReplayBuffer.for_env(envs, capacity, seed=0, **options) if into is None else into
    envs = Record(envs, buffer)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    return envs


def play_at_random(envs: Any, steps: int) -> Any:
    for _ in range(steps // 8):
        envs.step(envs.action_space.sample())
    return envs.buffer


def played(game: str, capacity: int, steps: int, into: Any = None, **options: Any) -> Any:
    return play_at_random(recorded(game, capacity, into, **options), steps)


def in_colour(game: str) -> ReplayBuffer:
    """The emulator's whole screen, unstacked."""
    import ale_py
    import gymnasium

    from replaymem.integrations.gymnasium import Record

    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5")
    env = Record(env, ReplayBuffer.for_env(env, 5000, compress=True, seed=0))
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(6000):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env.buffer


def compression() -> Iterator[Row]:
    if not (importlib.util.find_spec("ale_py") and "SB3" in peers.installed()):
        return
    stock = peers.installed()["SB3"](ATARI, False)["sample"]
    sizes = []
    for game in GAMES:
        buffer = played(game, ATARI.capacity, ATARI.capacity * 6 // 5, compress=True)
        title = f"Compressed {game.title().replace('_', ' ')}"
        yield from race(f"{title}: sample 32", partial(buffer.sample, 32), {"SB3": stock})
        before = resident_bytes()
        buffer.close()
        sizes.append((before - resident_bytes()) / ATARI.capacity)
        yield Row(f"{title}: resident memory a step", sizes[-1], "a frame", 84 * 84, "B")
    title = "Compressed, the mean of these games: resident memory a step"
    yield Row(title, statistics.mean(sizes), "a frame", 84 * 84, "B")
    for game in ["Pong", "MsPacman", "Enduro", "Riverraid"]:
        buffer, title = in_colour(game), f"Compressed {game} in colour: `nbytes` a step"
        yield Row(title, buffer.nbytes / len(buffer), "a frame", 210 * 160 * 3, "B")


def _calls(buffer: ReplayBuffer, workload: Any) -> dict[str, Call]:
    add = adder(buffer.add, workload, lambda *step: step)
    return {"add": add, "sample": partial(buffer.sample, workload.batch)}


def _cpprb_calls() -> dict[str, Call]:
    import cpprb

    state = {"shape": SMALL.shape}
    fields = {
        "obs": state,
        "next_obs": state,
        "act": {"shape": SMALL.action_dim},
        "rew": {},
        "done": {},
    }
    buffer = cpprb.MPReplayBuffer(SMALL.capacity, fields)
    obs, actions, rewards = episode(SMALL)
    for _ in episodes_to_wrap(SMALL):
        buffer.add(obs=obs[:-1], act=actions, rew=rewards, next_obs=obs[1:], done=0 * rewards)

    def add(obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=terminated)

    return {"add": adder(add, SMALL, lambda *s: s), "sample": partial(buffer.sample, SMALL.batch)}


def _repeat(call: Call, counts: Any, place: int) -> None:
    while not counts[-1]:
        for _ in range(20):
            call()
        counts[place] += 20


def _side_by_side(calls: dict[str, Call]) -> Any:
    """Microseconds a call, with each kind of call repeated in a process of its own."""
    counts = np.frombuffer(mmap.mmap(-1, 8 * (len(calls) + 1)), np.int64)
    forked = multiprocessing.get_context("fork").Process
    workers = [forked(target=_repeat, args=(c, counts, n)) for n, c in enumerate(calls.values())]
    for worker in workers:
        worker.start()
    time.sleep(1)  # a child maps shared pages as it first meets them
    before, started = counts.copy(), time.perf_counter()
    time.sleep(1)
    each = 1e6 * (time.perf_counter() - started) / np.maximum(counts - before, 1)[:-1]
    counts[-1] = 1
    for worker in workers:
        worker.join()
    return each


def sharing() -> Iterator[Row]:
    if sys.platform != "linux":
        return
    for workload in [ATARI, SMALL]:
        shared, private = (_calls(full_buffer(workload, shared=s), workload) for s in [True, False])
        for name in ["sample", "add"]:
            title = f"Shared: {name}, {workload.title}"
            yield from race(title, shared[name], {"private": private[name]})
    if "cpprb" in peers.installed():
        turns = [_side_by_side(calls) for calls in [shared, _cpprb_calls()] * 5]
        for place, name in enumerate(shared):
            ours, theirs = (statistics.median(t[place] for t in turns[n::2]) for n in range(2))
            title = f"Shared, a writer beside a sampler: {name}"
            yield Row(title, ours, "cpprb's MPReplayBuffer", theirs)
