"""Workloads of windows, goals and walks, shared by asv and the side-by-side report."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from replaymem import Field, ReplayBuffer, hindsight

from ..timing import Call

STATE, ACTION = Field((17,), "float32"), Field((6,), "float32")
PIXELS, PIXEL_ROWS, PIXEL_ENVS, PIXEL_WINDOWS = (64, 64, 3), 100_000, 16, (16, 64)
GOAL_SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}  # as in the Fetch tasks
GOAL_ROWS, GOAL_ENVS, GOAL_STEPS, GOAL_BATCH = 1_000_000, 100, 50, 256


def _of_episodes(rows: int, lengths: list[int], alpha: float | None = None) -> ReplayBuffer:
    """Full and past the wrap, with episodes of these lengths in turn."""
    buffer = ReplayBuffer(rows, STATE, ACTION, alpha=alpha, seed=0)
    steps, rng = sum(lengths), np.random.default_rng(0)
    obs, ends = rng.random((steps + 1, 17), np.float32), np.zeros(steps, bool)
    ends[np.cumsum(lengths) - 1] = True
    for _ in range(11 * rows // (10 * steps) + 1):
        buffer.extend(obs[:-1], obs[1:, :6], obs[1:, 0], obs[1:], ends)
    return buffer


def _drawing(buffer: ReplayBuffer, method: str, size: int, length: int) -> Call:
    return partial(getattr(buffer, method), size, length)


def aged(method: str, is_aged: bool, learns: bool = False) -> Call:
    """64 windows of 40 from 2M rows.

    Training lowers the priority of every row that is drawn, so in time nearly all of it lies on the
    rows that start no window. With `learns`, each call also adds a step and sets the priorities.
    """
    buffer = _of_episodes(2_000_000, [400] * 10, alpha=0.6)
    ids, errors = buffer.ids(), np.full(64, 1e-8 if is_aged else 1)
    starts = ids[buffer.locate(ids).after >= 39]
    buffer.update_priorities(starts, np.full(len(starts), errors[0]))
    draw, zeros, times = (
        _drawing(buffer, method, 64, 40),
        np.zeros(17, np.float32),
        itertools.count(1),
    )

    def learn() -> None:
        time = next(times) % 400
        buffer.add(
            zeros, zeros[:6], 0.0, zeros, time == 0, priority=errors[0] if time <= 361 else 1
        )
        buffer.update_priorities(draw().ids.reshape(64, -1)[:, 0], errors)

    return learn if learns else draw


def rare(method: str, rows: int) -> Call:
    """16 windows of 64, where one episode in a hundred is long enough."""
    return _drawing(_of_episodes(rows, [20] * 99 + [70]), method, 16, 64)


def pixel_steps() -> Iterator[tuple[Any, ...]]:
    """A step of every environment at a time, until past the wrap. Episodes take 250 steps."""
    frames = np.random.default_rng(0).integers(0, 256, (32, PIXEL_ENVS, *PIXELS), np.uint8)
    actions, rewards = np.zeros((PIXEL_ENVS, 6), np.float32), np.zeros(PIXEL_ENVS, np.float32)
    for time in range(11 * PIXEL_ROWS // (10 * PIXEL_ENVS)):
        ends = (time + 15 * np.arange(PIXEL_ENVS)) % 250 == 0
        yield frames[time % 32], actions, rewards, frames[(time + 1) % 32], ends, ends & False


def pixel_buffer() -> ReplayBuffer:
    buffer = ReplayBuffer(PIXEL_ROWS, Field(PIXELS, "uint8"), ACTION, num_envs=PIXEL_ENVS, seed=0)
    for step in pixel_steps():
        buffer.add_vector(*step)
    return buffer


def pixel_windows(buffer: ReplayBuffer, with_next: bool) -> Call:
    fields = None if with_next else ["obs", "action", "reward", "terminated", "truncated"]
    return partial(buffer.sample_windows, *PIXEL_WINDOWS, across=True, fields=fields)


def goal_steps() -> Iterator[tuple[Any, ...]]:
    """A step of every environment at a time, until past the wrap."""
    rng = np.random.default_rng(0)
    obs = [
        {key: rng.random((GOAL_ENVS, size), np.float32) for key, size in GOAL_SIZES.items()}
        for _ in range(GOAL_STEPS + 1)
    ]
    actions, rewards = np.zeros((GOAL_ENVS, 4), np.float32), np.zeros(GOAL_ENVS, np.float32)
    for time in range(11 * GOAL_ROWS // (10 * GOAL_ENVS)):
        step = time % GOAL_STEPS
        ends = np.full(GOAL_ENVS, step == GOAL_STEPS - 1)
        yield obs[step], actions, rewards, obs[step + 1], ends, ends & False


def goal_reward(achieved: Any, goal: Any, info: Any = None) -> Any:
    return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def goals() -> Call:
    obs = {key: Field((size,), "float32") for key, size in GOAL_SIZES.items()}
    buffer = ReplayBuffer(GOAL_ROWS, obs, Field((4,), "float32"), num_envs=GOAL_ENVS, seed=0)
    for step in goal_steps():
        buffer.add_vector(*step)
    return partial(hindsight, buffer, GOAL_BATCH, goal_reward, terminated_fn=None)


def uneven_buffer() -> ReplayBuffer:
    """1M rows of 16 environments, each of which steps at its own pace, in episodes that go on."""
    buffer = ReplayBuffer(1_000_000, STATE, ACTION, num_envs=16, seed=0)
    rng, zeros = np.random.default_rng(0), np.zeros((16, 17), np.float32)
    for stepping in rng.random((130_000, 16)) < np.linspace(0.1, 1, 16):
        rows = zeros[: stepping.sum()]
        flags, envs = np.zeros(len(rows), bool), np.flatnonzero(stepping)
        buffer.add_vector(rows, rows[:, :6], rows[:, 0], rows, flags, flags, envs)
    return buffer


def walks(buffer: ReplayBuffer, offset: int) -> Call:
    """From 256 rows, other ones each time."""
    starts = itertools.cycle(buffer.sample_ids(4096 * 256, after=1000)[0].reshape(-1, 256))
    return lambda: buffer.walk(next(starts), offset)


def chunk_buffer() -> ReplayBuffer:
    """10,000 rows of demonstrations with one camera, as in PushT."""
    buffer = ReplayBuffer(10_000, Field((96, 96, 3), "uint8"), Field((2,), "float32"), seed=0)
    frames = np.random.default_rng(0).integers(0, 256, (126, 96, 96, 3), np.uint8)
    for _ in range(80):
        buffer.add_episode(frames, np.zeros((125, 2)), np.zeros(125))
    return buffer


def chunks(buffer: ReplayBuffer) -> Call:
    return partial(buffer.sample_at, 64, {"obs": [-1, 0], "action": range(16)})


def chunks_by_hand(buffer: ReplayBuffer) -> Call:
    def draw() -> Any:
        ids, _ = buffer.sample_ids(64)
        rows, valid = buffer.walk(ids[:, None], [-1, 0])
        history = buffer.take(rows, ["obs"], mask=valid)
        rows, valid = buffer.walk(ids[:, None], range(16))
        return history, buffer.take(rows, ["action"], mask=valid)

    return draw


def windows_with_finals(buffer: ReplayBuffer) -> Call:
    return partial(buffer.sample_windows, *PIXEL_WINDOWS, across=True, finals=True)


def many_episodes(alpha: float | None = None, num_envs: int = 1) -> ReplayBuffer:
    """1M rows in about 5,000 episodes, full and past the wrap."""
    if num_envs == 1:
        return _of_episodes(1_000_000, [200] * 10, alpha)
    buffer = ReplayBuffer(1_000_000, STATE, ACTION, num_envs=num_envs, alpha=alpha, seed=0)
    obs = np.random.default_rng(0).random((num_envs, 17), np.float32)
    for time in range(1_100_000 // num_envs):
        ends = (time + np.arange(num_envs)) % 200 == 0
        buffer.add_vector(obs, obs[:, :6], obs[:, 0], obs, ends, ends & False)
    return buffer


VIEWS = ["1% of the episodes", "all episodes but one", "all episodes, weighted"]


def viewed(buffer: ReplayBuffer, which: str) -> Call:
    """256 transitions from one of `VIEWS`."""
    ids = buffer.episodes().id
    options = [
        {"episodes": ids[::100]},
        {"without": [ids[len(ids) // 2]]},
        {"episodes": ids, "weights": 1 + np.arange(len(ids)) % 3},
    ]
    return partial(buffer.view(**options[VIEWS.index(which)]).sample, 256)
