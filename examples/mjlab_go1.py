"""Records mjlab's Go1 on a device and on the host, and checks every transition against a plain log.

    pip install . mjlab
    python -m examples.mjlab_go1

Without a GPU it takes a few minutes, most of which go on compiling the simulator once.
"""

from __future__ import annotations

import mjlab.tasks  # noqa: F401  # registers the tasks
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg

import replaymem as rm
from replaymem.integrations.torch import DeviceBuffer

ENVS, STEPS, LENGTH = 4, 200, 10


def make_env(auto_reset: bool, device: str) -> ManagerBasedRlEnv:
    cfg = load_env_cfg("Mjlab-Velocity-Flat-Unitree-Go1")
    cfg.scene.num_envs, cfg.episode_length_s, cfg.seed = ENVS, 0.8, 0
    cfg.observations["actor"].history_length = LENGTH
    cfg.auto_reset = auto_reset  # with it, the final observations are lost
    return ManagerBasedRlEnv(cfg, device)


def record(env: ManagerBasedRlEnv) -> tuple[list, list[list[tuple]]]:
    """Returns both kinds of buffer, and each environment's transitions as plain lists."""
    obs, _ = env.reset()
    action = torch.zeros(env.action_space.shape, device=env.device)
    terms = [size // LENGTH for (size,) in env.observation_manager.group_obs_term_dim["actor"]]
    options = {"num_envs": ENVS, "frame_stack": {"actor": rm.History(LENGTH, terms)}}
    on_device = DeviceBuffer.like(obs, action, capacity=2 * ENVS * STEPS, **options)
    on_host = rm.ReplayBuffer(on_device.capacity, **on_device.fields, **options)
    rollouts, logs = [rm.Rollout(on_device, obs), rm.Rollout(on_host, obs)], [[] for _ in action]

    wildness = torch.logspace(-1, 0.8, ENVS, device=env.device)[:, None]  # so that some fall over
    for _ in range(STEPS):
        before, action = rows(obs), wildness * torch.randn_like(action)
        obs, reward, terminated, truncated, _ = env.step(action)
        final_obs, ended = None, terminated | truncated
        if not env.cfg.auto_reset and ended.any():
            final_obs = obs
            obs, _ = env.reset(env_ids=ended.nonzero()[:, 0])
        for rollout in rollouts:
            rollout.step(action, reward, obs, terminated, truncated, final_obs)

        after, last = rows(obs), before if final_obs is None else rows(final_obs)
        for n, log in enumerate(logs):
            if terminated[n] or not (truncated[n] and final_obs is None):
                outcome = [column[n].tolist() for column in (action, reward, terminated, truncated)]
                log.append((before[n], last[n] if ended[n] else after[n], *outcome))
    return [on_device, on_host], logs


def rows(obs: dict) -> list[tuple]:
    return list(zip(obs["actor"].tolist(), obs["critic"].tolist(), strict=True))


def check(buffer: rm.Replay, logs: list[list[tuple]]) -> None:
    ids = buffer.ids()
    for n, log in enumerate(logs):
        steps = buffer.take(ids[buffer.locate(ids).env == n])
        columns = steps.action, steps.reward, steps.terminated, steps.truncated
        stored = rows(steps.obs), rows(steps.next_obs), *(column.tolist() for column in columns)
        assert list(zip(*stored, strict=True)) == log, f"environment {n} differs"
    assert buffer.stats()["silent_resets"] == 0


if __name__ == "__main__":
    for auto_reset in [False, True]:
        buffers, logs = record(make_env(auto_reset, "cuda" if torch.cuda.is_available() else "cpu"))
        for buffer in buffers:
            check(buffer, logs)
        falls, limits = (sum(row[flag] for log in logs for row in log) for flag in (-2, -1))
        print(
            f"With auto_reset={auto_reset}, both buffers hold the log's {len(buffers[0])} steps of "
            f"{ENVS * STEPS} exactly, with {falls} falls and {limits} time limits. "
            f"A row on the device takes {buffers[0].nbytes / buffers[0].capacity:,.0f} bytes."
        )
