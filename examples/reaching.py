"""A small task in PyTorch, with the manners of a GPU simulator."""

from __future__ import annotations

import torch


class Reaching:
    """Many pucks, each of which must be pushed to the middle of its table without sliding off.

    As in Isaac Lab, an episode that ends is reset within the step, and `final_obs` has its last
    observation. The policy sees `HISTORY` steps of position and velocity, term by term.
    """

    HISTORY, TERMS, LIMIT = 3, (2, 2), 50

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, device
        self.past = self._starts()  # environment, time, position and velocity
        self.steps = torch.randint(self.LIMIT, (num_envs,), device=device)

    def _starts(self) -> torch.Tensor:
        position = 2 * torch.rand(self.num_envs, 1, 2, device=self.device) - 1
        return torch.cat([position, 0 * position], 2).repeat(1, self.HISTORY, 1)

    def observe(self) -> dict[str, torch.Tensor]:
        terms = [term.flatten(1) for term in self.past.split(self.TERMS, 2)]
        return {"policy": torch.cat(terms, 1), "critic": self.past[:, -1].clone()}

    def step(self, action: torch.Tensor) -> tuple:
        position, velocity = self.past[:, -1].split(self.TERMS, 1)
        velocity = 0.8 * velocity + 0.3 * action.clamp(-1, 1)
        position = position + 0.15 * velocity
        newest = torch.cat([position, velocity], 1)[:, None]
        self.past, self.steps = torch.cat([self.past[:, 1:], newest], 1), self.steps + 1
        reward = torch.exp(-3 * position.norm(dim=1))
        terminated, truncated = position.abs().amax(1) > 1.2, self.steps >= self.LIMIT

        info, ended = {"final_obs": self.observe()}, terminated | truncated
        self.past = torch.where(ended[:, None, None], self._starts(), self.past)
        self.steps = self.steps * ~ended
        return self.observe(), reward, terminated, truncated, info


@torch.no_grad()
def mean_return(policy, device: str = "cpu") -> float:
    """Of one episode in each of many environments. Doing nothing scores 7, and the best 46."""
    env, total, running = Reaching(512, device), 0.0, True
    env.steps.zero_()
    obs = env.observe()
    for _ in range(env.LIMIT):
        obs, reward, terminated, _, _ = env.step(policy(obs))
        total, running = total + reward * running, running & ~terminated
    return float(total.mean())
