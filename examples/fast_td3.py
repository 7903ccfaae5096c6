"""FastTD3's loop on a `DeviceBuffer`: many environments, large batches and few updates a step.

Needs torch. The critics here are plain ones, and not FastTD3's distributional ones.
"""

from __future__ import annotations

import copy

import torch
from torch import nn

import replaymem as rm
from replaymem.integrations.torch import DeviceBuffer

from .reaching import Reaching, mean_return


def network(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


class TD3:
    """The actor sees `obs["policy"]`, and the critics see `obs["critic"]`."""

    def __init__(self, obs: dict[str, torch.Tensor], actions: int) -> None:
        (envs, seen), known = obs["policy"].shape, obs["critic"].shape[1]
        device = obs["policy"].device
        self.actor = nn.Sequential(network(seen, actions), nn.Tanh()).to(device)
        self.critics = nn.ModuleList(network(known + actions, 1) for _ in range(2)).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-3)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 3e-3)
        self.noise = torch.linspace(0.05, 0.8, envs, device=device)[:, None]  # each has its own

    @torch.no_grad()
    def explore(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
        action = self.actor(obs["policy"])
        return (action + self.noise * torch.randn_like(action)).clamp(-1, 1)

    def update(self, batch: rm.Transitions, with_actor: bool) -> None:
        with torch.no_grad():
            action = self.actor(batch.next_obs["policy"])
            action = (action + 0.05 * torch.randn_like(action)).clamp(-1, 1)
            later = values(self.targets, batch.next_obs, action).amin(0)
            target = batch.reward + batch.discount * later
        errors = values(self.critics, batch.obs, batch.action) - target
        descend(self.critic_optimizer, errors.square().mean())
        if with_actor:
            action = self.actor(batch.obs["policy"])
            descend(self.actor_optimizer, -values(self.critics, batch.obs, action).amin(0).mean())
        for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            old.lerp_(new.detach(), 0.1)


def values(critics: nn.ModuleList, obs: dict, action: torch.Tensor) -> torch.Tensor:
    inputs = torch.cat([obs["critic"], action], 1)
    return torch.stack([critic(inputs)[:, 0] for critic in critics])


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(steps: int = 500, seed: int = 0, device: str = "cpu") -> float:
    """Returns the trained policy's mean return."""
    torch.manual_seed(seed)
    env = Reaching(128, device)
    obs = env.observe()
    agent, history = TD3(obs, actions=2), {"policy": rm.History(env.HISTORY, env.TERMS)}
    buffer = DeviceBuffer.like(
        obs, agent.explore(obs), memory="4MB", frame_stack=history, seed=seed
    )
    rollout = rm.Rollout(buffer, obs)
    for step in range(steps):
        action = agent.explore(obs)
        obs, reward, terminated, truncated, info = env.step(action)
        rollout.step(action, reward, obs, terminated, truncated, info["final_obs"])
        for update in range(2 if step >= 10 else 0):
            agent.update(buffer.sample(512, n_step=3, gamma=0.9), with_actor=update == 1)
    return mean_return(lambda obs: agent.actor(obs["policy"]), device)


if __name__ == "__main__":
    score = train(device="cuda" if torch.cuda.is_available() else "cpu")
    print(f"The policy scores {score:.1f}. Doing nothing scores 7, and the best 46.")
