"""Whole Stable-Baselines3 runs on this buffer and on the stock one, each in a fresh process."""

from __future__ import annotations

import importlib.util
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from typing import Any

from ..timing import Row
from ..workloads.buffer import resident_bytes

ATARI_STEPS, TRAINING_STEPS, ROUNDS = 30_000, 6000, 3


def _options(ours: bool, **kwargs: Any) -> dict[str, Any]:
    from replaymem.integrations.sb3 import ReplayBuffer

    return {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": kwargs} if ours else {}


def _pong(ours: bool, kwargs: dict[str, Any], **options: Any) -> Any:
    import ale_py
    import gymnasium
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    options |= _options(ours, frame_stack=4, **kwargs)
    return DQN("CnnPolicy", env, buffer_size=ATARI_STEPS, seed=0, device="cpu", **options)


def _resident(ours: bool, kwargs: dict[str, Any]) -> float:
    """What the process gains while it fills the buffer with real frames."""
    _pong(ours, kwargs, learning_starts=ATARI_STEPS).learn(100)  # loads all that a run needs
    before = resident_bytes()
    model = _pong(ours, kwargs, learning_starts=ATARI_STEPS).learn(ATARI_STEPS)
    return (resident_bytes() - before) / model.replay_buffer.size()


def _seconds(ours: bool, game: str) -> float:
    import torch
    from stable_baselines3 import DQN

    torch.set_num_threads(1)
    if game == "Pong":
        model, steps = _pong(ours, {}), TRAINING_STEPS // 4
    else:
        model = DQN("MlpPolicy", game, batch_size=256, train_freq=1, seed=0, **_options(ours))
        steps = TRAINING_STEPS
    started = time.perf_counter()
    model.learn(steps)
    return time.perf_counter() - started


def compare() -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ["stable_baselines3", "ale_py", "cv2"])):
        return
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        ours, stock = (fresh.apply(_resident, (side, {})) for side in [True, False])
        yield Row("SB3 on Pong: resident memory a step", ours, "stock", stock, "B")
        ours = fresh.apply(_resident, (True, {"compress": True}))
        yield Row("SB3 on Pong, compressed: the same", ours, "stock", stock, "B")
        for game in ["CartPole-v1", "Pong"]:
            turns = [fresh.apply(_seconds, (side, game)) for side in [True, False] * ROUNDS]
            ours, stock = statistics.median(turns[::2]), statistics.median(turns[1::2])
            yield Row(f"SB3's DQN on {game}: a short run", ours, "stock", stock, "s")
