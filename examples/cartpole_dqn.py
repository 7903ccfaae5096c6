"""Trains a small NumPy DQN on CartPole out of a `ReplayMemory`: python -m examples.cartpole_dqn."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from tqdm import tqdm

from benchmarks.timing import median_microseconds
from benchmarks.workloads.numpy_memory import NumpyMemory
from replaymem import Batch, ReplayMemory

from .numpy_dqn import Agent

CAPACITY = 100_000
BATCH_SIZE = 128
GAMMA = 0.99
WARM_UP_STEPS = 1_000
EXPLORING_STEPS = 10_000
RECENT_EPISODES = 20
GOAL = 150

Episode = tuple[np.ndarray, list[tuple[int, float, np.ndarray]]]


def learn(agent: Agent, batch: Batch) -> None:
    actions, discounts = batch.action[:, 0].astype(int), GAMMA * batch.terminal_mask[:, 0]
    agent.fit(batch.state_1, actions, batch.reward[:, 0], discounts, batch.state_2)


def play(env: Any, agent: Agent, epsilon: float) -> Episode:
    initial_state = state = env.reset()[0]
    steps, done = [], False
    while not done:
        action = agent.act(state, epsilon)
        state, reward, terminated, truncated, _ = env.step(action)
        steps.append((action, reward, state))
        done = terminated or truncated
    return initial_state, steps


def train(total_steps: int, seed: int) -> tuple[float, Episode]:
    """Returns the best mean return over recent episodes, and the last episode."""
    np.random.seed(seed)
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    agent = Agent([4, 64, 64, 2], total_steps)
    memory = ReplayMemory(CAPACITY, state_shape=(4,), action_dim=1)
    returns: list[float] = []
    best, played = 0.0, 0
    with tqdm(total=total_steps, unit="step", mininterval=0.5) as progress:
        while played < total_steps:
            initial_state, steps = play(env, agent, max(0.02, 1 - played / EXPLORING_STEPS))
            memory.add_episode(initial_state, steps)
            if memory.size() >= WARM_UP_STEPS:
                for _ in steps:
                    learn(agent, memory.batch(BATCH_SIZE))

            returns.append(sum(reward for _, reward, _ in steps))
            recent = float(np.mean(returns[-RECENT_EPISODES:]))
            best = max(best, recent)
            tenth, played = 10 * played // total_steps, played + len(steps)
            progress.set_postfix_str(f"return {recent:.0f}", refresh=False)
            progress.update(min(played, total_steps) - progress.n)
            if 10 * played // total_steps > tenth:
                progress.write(f"step {played:>6,}  return {recent:3.0f} {'#' * int(recent / 10)}")
    return best, (initial_state, steps)


def compare_speed(episode: Episode) -> None:
    memories = {
        "replaymem": ReplayMemory(CAPACITY, (4,), 1),
        "NumPy": NumpyMemory(CAPACITY, (4,), 1),
    }
    for memory in memories.values():
        while not memory.full:
            memory.add_episode(*episode)
    for title, method, arguments in [
        (f"add an episode of {len(episode[1])} steps", "add_episode", episode),
        (f"draw a batch of {BATCH_SIZE}", "batch", (BATCH_SIZE,)),
    ]:
        calls = {name: partial(getattr(m, method), *arguments) for name, m in memories.items()}
        ours, plain = median_microseconds(calls).values()
        print(f"{title}: {ours:.1f} µs, plain NumPy {plain:.1f} µs ({plain / ours:.1f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="steps to train for")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    best, episode = train(options.steps, options.seed)
    verdict = "past" if best > GOAL else "short of"
    print(f"best mean return over {RECENT_EPISODES} episodes: {best:.0f}, {verdict} {GOAL}")
    compare_speed(episode)


if __name__ == "__main__":
    main()
