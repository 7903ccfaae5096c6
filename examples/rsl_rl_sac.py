"""Trains rsl_rl's SAC with its own buffer and with replaymem's, which is one changed setting.

pip install ".[rsl-rl]"
python -m examples.rsl_rl_sac
"""

from __future__ import annotations

import contextlib
import io

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OffPolicyRunner
from tensordict import TensorDict

import replaymem as rm

from .reaching import Reaching, mean_return

STOCK = {"class_name": "SAC"}
OURS = {
    "class_name": "replaymem.integrations.rsl_rl:SAC",
    "frame_stack": {"policy": rm.History(Reaching.HISTORY, Reaching.TERMS)},
}


class ReachingEnv(VecEnv):
    """The task as rsl_rl takes it."""

    num_actions, max_episode_length, cfg = 2, Reaching.LIMIT, None

    def __init__(self, num_envs: int = 32, device: str = "cpu") -> None:
        self.task, self.num_envs, self.device = Reaching(num_envs, device), num_envs, device

    def get_observations(self) -> TensorDict:
        return TensorDict(self.task.observe(), [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple:
        obs, reward, terminated, truncated, info = self.task.step(actions)
        final_obs = TensorDict(info["final_obs"], [self.num_envs])
        extras = {"time_outs": truncated & ~terminated, "final_obs": final_obs}
        return TensorDict(obs, [self.num_envs]), reward, (terminated | truncated).long(), extras


def settings() -> dict:
    model = {"hidden_dims": [64, 64], "obs_normalization": True}
    distribution = {"class_name": "SquashedGaussianDistribution"}
    return {
        "num_steps_per_env": 2,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "actor": {"class_name": "MLPModel", "distribution_cfg": distribution, **model},
        "critic": {"class_name": "QMLPModel", **model},
        "algorithm": {
            "class_name": "SAC",
            "replay_buffer_capacity": 8000,
            "num_warmup_transitions": 1000,
            "num_updates": 2,
            "batch_size": 128,
            "num_bins": 51,
            "gamma": 0.9,
            "tau": 0.05,
            "actor_learning_rate": 0.002,
            "critic_learning_rate": 0.002,
        },
    }


def train(algorithm: dict, seed: int, iterations: int = 400, device: str = "cpu") -> float:
    """Returns the trained policy's mean return."""
    torch.manual_seed(seed)
    cfg = settings()
    cfg["algorithm"] |= algorithm
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its models
        runner = OffPolicyRunner(ReachingEnv(device=device), cfg, device=device)
    runner.learn(iterations)
    policy = runner.get_inference_policy()
    return mean_return(lambda obs: policy(TensorDict(obs, [len(obs["policy"])])), device)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, algorithm in [("rsl_rl's buffer", STOCK), ("replaymem's", OURS)]:
        print(name, [round(train(algorithm, seed, device=device), 1) for seed in range(5)])
