"""Imitation from a camera, and then corrections: python -m examples.robot_imitation.

A scripted operator steers a dot to a mark, and the demonstrations become a LeRobot folder. A policy
learns chunks of actions from that folder. Then it drives while the operator takes over whenever it
strays, and learns from batches that are half demonstrations and half its own steps.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import nn

import replaymem as rm
from replaymem.integrations.gymnasium import Record

CAMERA, SIDE, CHUNK, SPEED, STEPS = "observation.images.top", 32, 4, 0.08, 25
Obs = dict[str, np.ndarray]


class Table(gymnasium.Env):
    """The hand is red and the mark is green."""

    observation_space = Dict({CAMERA: Box(0, 255, (SIDE, SIDE, 3), np.uint8)})
    action_space = Box(-1, 1, (2,))

    def __init__(self, is_watched: bool = False) -> None:
        self.is_watched = is_watched

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Obs, dict]:
        super().reset(seed=seed)
        (self.hand, self.mark), self.steps = self.np_random.uniform(0.1, 0.9, (2, 2)), 0
        return self._look(), {}

    def step(self, action: np.ndarray) -> tuple[Obs, float, bool, bool, dict]:
        wanted = self.operator()
        strays = self.is_watched and bool(np.linalg.norm(action - wanted) > 0.4)
        self.hand = (self.hand + SPEED * (wanted if strays else action)).clip(0, 1)
        self.steps += 1
        is_there = bool(np.linalg.norm(self.mark - self.hand) < 0.06)
        info = {"is_intervention": strays, "teleop_action": wanted}
        return self._look(), float(is_there), is_there, self.steps == STEPS, info

    def operator(self, _: Any = None) -> np.ndarray:
        way = self.mark - self.hand
        return (way / max(np.linalg.norm(way), SPEED)).astype(np.float32)

    def _look(self) -> Obs:
        image, grid = np.zeros((SIDE, SIDE, 3), np.uint8), np.indices((SIDE, SIDE)).T / SIDE
        for channel, place in enumerate([self.hand, self.mark]):
            image[..., channel] = 255 * np.exp(-((grid - place) ** 2).sum(-1) / 0.02)
        return {CAMERA: image}


class Policy(nn.Sequential):
    def __init__(self) -> None:
        layers = nn.Linear(3 * (SIDE // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, CHUNK * 2)
        super().__init__(nn.AvgPool2d(4), nn.Flatten(), *layers, nn.Unflatten(1, (CHUNK, 2)))
        self.optimizer = torch.optim.Adam(self.parameters(), 3e-3)

    def chunks(self, images: np.ndarray) -> torch.Tensor:
        return self(torch.from_numpy(images).movedim(-1, 1) / 255)

    def act(self, obs: Obs) -> np.ndarray:
        return self.chunks(obs[CAMERA][None])[0, 0].clamp(-1, 1).detach().numpy()

    def learn(self, data: rm.Replay, updates: int) -> None:
        for _ in range(updates):
            batch = data.sample_at(64, {"obs": [0], "action": range(CHUNK)})
            errors = self.chunks(batch.obs[CAMERA][:, 0]) - torch.from_numpy(batch.action)
            self.optimizer.zero_grad()
            errors[torch.from_numpy(batch.masks["action"])].square().mean().backward()
            self.optimizer.step()


def play(env: gymnasium.Env, act: Callable[[Obs], np.ndarray], seeds: range) -> float:
    """The share of episodes that reach the mark."""
    successes = 0.0
    for seed in seeds:
        (obs, _), is_over = env.reset(seed=seed), False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            successes, is_over = successes + reward, terminated or truncated
    return successes / len(seeds)


def train(folder: Path, rounds: int = 3) -> list[float]:
    """The share of successes after imitation, and after each round of corrections."""
    torch.manual_seed(0)
    recorded = rm.ReplayBuffer.for_env(table := Table(), 1000)
    play(Record(table, recorded), table.operator, range(8))
    rm.datasets.save(recorded, folder, fps=10, task="Go to the mark.")

    demos = rm.datasets.load(folder, last="repeat", store=rm.Jpeg(), infos=False, seed=0)
    online = rm.ReplayBuffer(10_000, **demos.fields, seed=0)
    mix = rm.Mixture([demos, online], shares=[0.5, 0.5])  # all demonstrations, until it has driven
    policy, watched, scores = Policy(), Record(Table(is_watched=True), online), []
    for number in range(rounds + 1):
        if number:
            play(watched, policy.act, range(100 * number, 100 * number + 50))
        policy.learn(mix, 300)
        scores.append(play(Table(), policy.act, range(9000, 9050)))
        print(f"{len(online):5,} steps beside the operator: alone, it succeeds in {scores[-1]:.0%}")
    return scores


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        train(Path(place, "demonstrations"))
