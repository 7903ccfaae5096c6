"""A goal task that DQN learns only with hindsight: python -m examples.hindsight_bits.

The agent flips one bit a step, and must match a random pattern. Chance almost never gets there, so
plain replay sees no reward. The task is from Andrychowicz et al., "Hindsight Experience Replay".
"""

from __future__ import annotations

import argparse

import numpy as np
from tqdm import trange

import replaymem as rm

from .numpy_dqn import Agent, forward

ENVS, UPDATES, BATCH_SIZE, GAMMA, EPSILON = 16, 20, 128, 0.9, 0.2


def reaches(achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """That pays 1, and ends the episode."""
    return (achieved == goal).all(axis=-1)


def features(obs: dict[str, np.ndarray]) -> np.ndarray:
    return 2.0 * np.concatenate([obs["achieved_goal"], obs["desired_goal"]], axis=-1) - 1


def play(agent: Agent, shape: tuple[int, int], buffer: rm.ReplayBuffer | None = None) -> float:
    """Plays an episode in each environment, and returns the share that reach their goals."""
    (envs, bits), going = shape, np.arange(shape[0])
    obs = {key: np.random.rand(*shape) < 0.5 for key in ["achieved_goal", "desired_goal"]}
    for step in range(bits):
        actions = forward(agent.layers, features(obs))[-1].argmax(axis=1)
        if buffer is not None:
            explores = np.random.rand(len(going)) < EPSILON
            actions[explores] = np.random.randint(bits, size=explores.sum())
        next_obs = obs | {"achieved_goal": obs["achieved_goal"] ^ np.eye(bits, dtype=bool)[actions]}
        rewards = reaches(next_obs["achieved_goal"], next_obs["desired_goal"])
        if buffer is not None:
            out_of_time = np.full(len(going), step == bits - 1)
            buffer.add_vector(obs, actions, rewards, next_obs, rewards > 0, out_of_time, going)
        going = going[rewards == 0]
        obs = {key: rows[rewards == 0] for key, rows in next_obs.items()}
    return 1 - len(going) / envs


def train(bits: int, rounds: int, share: float, seed: int = 0) -> float:
    """Returns the share of new goals that the greedy policy reaches."""
    np.random.seed(seed)
    pattern = rm.Field((bits,), "bool")
    obs = {"achieved_goal": pattern, "desired_goal": pattern}
    buffer = rm.ReplayBuffer(100_000, obs, rm.Field((), "int64"), num_envs=ENVS, seed=seed)
    agent = Agent([2 * bits, 256, bits], rounds * UPDATES, rate=3e-3)
    for _ in trange(rounds, desc=f"share={share}", disable=None):
        play(agent, (ENVS, bits), buffer)
        for _ in range(UPDATES):
            batch = rm.hindsight(
                buffer, BATCH_SIZE, reaches, terminated_fn=reaches, share=share, gamma=GAMMA
            )
            obs, next_obs = features(batch.obs), features(batch.next_obs)
            agent.fit(obs, batch.action, batch.reward, batch.discount, next_obs)
    return play(agent, (1000, bits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name, share in [("Without", 0.0), ("With", 0.8)]:
        reached = train(options.bits, options.rounds, share, options.seed)
        print(f"{name} hindsight, it reaches {reached:.0%} of new goals.")


if __name__ == "__main__":
    main()
