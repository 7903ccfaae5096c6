"""Windows, goals and walks: hard cases against easy ones, and against other libraries."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..timing import Call, Row, race
from ..workloads import episodes
from .buffer import cold_copy

METHODS = ["sample_windows", "sample_sequences"]


def hard_cases() -> Iterator[Row]:
    for method in METHODS:
        for learns in [False, True]:
            title = f"`{method}`: 64 of 40 from 2M, aged priorities{', in a loop' * learns}"
            hard, easy = (episodes.aged(method, is_aged, learns) for is_aged in [True, False])
            yield from race(title, hard, {"even priorities": easy})
        hard, easy = (episodes.rare(method, rows) for rows in [2_000_000, 20_000])
        title = f"`{method}`: 16 of 64 from 2M, 1% of episodes long enough"
        yield from race(title, hard, {"20,000 such rows": easy})
    far, near = map(partial(episodes.walks, episodes.uneven_buffer()), [1000, 1])
    yield from race("`walk` 256 rows by 1,000, in uneven environments", far, {"by 1": near})


def chunks_and_finals() -> Iterator[Row]:
    buffer = episodes.chunk_buffer()
    rivals = {"`sample_ids`, two `walk`s and two `take`s": episodes.chunks_by_hand(buffer)}
    title = "`sample_at`: 64 of 2 images of 96x96x3 and 16 actions"
    yield from race(title, episodes.chunks(buffer), rivals)
    buffer = episodes.pixel_buffer()
    rivals = {"without them, or `next_obs`": episodes.pixel_windows(buffer, with_next=False)}
    title = "`sample_windows`: 16 of 64 of 64x64x3, with final steps"
    yield from race(title, episodes.windows_with_finals(buffer), rivals)


def views() -> Iterator[Row]:
    for envs, alpha in [(1, None), (64, None), (1, 0.6)]:
        buffer = episodes.many_episodes(alpha, envs)
        of = f", of {envs} environments" * (envs > 1) + ", by priority" * (alpha is not None)
        if alpha is None:
            rivals: dict[str, Call] = {"`locate(ids())`": lambda b=buffer: b.locate(b.ids())}
            yield from race(f"`episodes`: 5,000 in 1M rows{of}", buffer.episodes, rivals)
        for which in episodes.VIEWS:
            ours, own = episodes.viewed(buffer, which), partial(buffer.sample, 256)
            yield from race(f"Sample 256 from a view of {which}{of}", ours, {"the buffer": own})


def _slice_sampler(with_next: bool) -> Call:
    """A row of storage for each environment, and no end flag, so that slices cross episodes."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

    (size, length), envs = episodes.PIXEL_WINDOWS, episodes.PIXEL_ENVS
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(episodes.PIXEL_ROWS, ndim=2),
        sampler=SliceSampler(slice_len=length, traj_key="env", cache_values=True),
        batch_size=size * length,
    )
    rollout = []
    for obs, action, reward, next_obs, terminated, truncated in episodes.pixel_steps():
        following = {"reward": reward, "terminated": terminated, "truncated": truncated}
        following |= {"obs": next_obs} if with_next else {}
        step = {"obs": obs, "action": action, "env": torch.arange(envs), "next": following}
        rollout.append(TensorDict(step, [envs]))
        if len(rollout) == 25:  # as its collectors deliver them
            buffer.extend(torch.stack(rollout, 1))
            rollout.clear()
    return buffer.sample


def _her_buffer() -> Call:
    import gymnasium
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    def box(size: int) -> Any:
        return gymnasium.spaces.Box(-1, 1, (size,))

    class Goals(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict(
            {k: box(n) for k, n in episodes.GOAL_SIZES.items()}
        )
        action_space, compute_reward = box(4), staticmethod(episodes.goal_reward)

    spaces, envs = (Goals.observation_space, Goals.action_space), episodes.GOAL_ENVS
    buffer = HerReplayBuffer(episodes.GOAL_ROWS, *spaces, DummyVecEnv([Goals]), "cpu", envs)
    for obs, action, reward, next_obs, terminated, _ in episodes.goal_steps():
        buffer.add(obs, next_obs, action, reward, terminated, [{}] * envs)
    return partial(buffer.sample, episodes.GOAL_BATCH)


def against_peers() -> Iterator[Row]:
    buffer = episodes.pixel_buffer()
    for with_next in [True, False]:
        title = f"`sample_windows`: 16 of 64 of 64x64x3, {'with' if with_next else 'no'} `next_obs`"
        ours = episodes.pixel_windows(buffer, with_next)
        size = (1 + with_next) * np.prod([*episodes.PIXEL_WINDOWS, *episodes.PIXELS])
        yield from race(title, ours, {"a cold copy": cold_copy(size)})
        if importlib.util.find_spec("torchrl"):
            yield from race(title, ours, {"TorchRL's SliceSampler": _slice_sampler(with_next)})
    if importlib.util.find_spec("stable_baselines3"):
        rivals = {"SB3's HerReplayBuffer": _her_buffer()}
        yield from race("`hindsight`: 256 of 1M", episodes.goals(), rivals)
