"""Trains a small NumPy DQN on CartPole out of a `ReplayMemory`: python -m examples.cartpole_dqn."""

from __future__ import annotations

import argparse
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
from tqdm import tqdm

from benchmarks.timing import median_microseconds
from benchmarks.workloads.numpy_memory import NumpyMemory
from replaymem import Batch, ReplayMemory

CAPACITY = 100_000
BATCH_SIZE = 128
GAMMA = 0.99
LEARNING_RATE = 1e-3
TARGET_RATE = 0.01
WARM_UP_STEPS = 1_000
EXPLORING_STEPS = 10_000
RECENT_EPISODES = 20
GOAL = 150

Layers = list[np.ndarray]  # each a matrix whose last row is the bias
Episode = tuple[np.ndarray, list[tuple[int, float, np.ndarray]]]


def forward(layers: Layers, states: np.ndarray) -> list[np.ndarray]:
    """Every layer's input, and then the action values."""
    outputs = [states.astype(np.float32)]
    for layer in layers:
        output = outputs[-1] @ layer[:-1] + layer[-1]
        outputs.append(output if layer is layers[-1] else np.maximum(output, 0))
    return outputs


class Agent:
    """Double DQN with a squared loss, trained by Adam."""

    def __init__(self, sizes: list[int], total_updates: int) -> None:
        self.layers = [
            (np.random.randn(inputs + 1, outputs) / np.sqrt(inputs + 1)).astype(np.float32)
            for inputs, outputs in pairwise(sizes)
        ]
        self.target = [layer.copy() for layer in self.layers]
        self.means = [np.zeros_like(layer) for layer in self.layers]
        self.squares = [np.zeros_like(layer) for layer in self.layers]
        self.updates, self.total_updates = 0, total_updates

    def act(self, state: np.ndarray, epsilon: float) -> int:
        if np.random.rand() < epsilon:
            return np.random.randint(self.layers[-1].shape[1])
        return int(forward(self.layers, state)[-1].argmax())

    def learn(self, batch: Batch) -> None:
        rows, actions = np.arange(len(batch.action)), batch.action[:, 0].astype(int)
        best = forward(self.layers, batch.state_2)[-1].argmax(axis=1)
        future = forward(self.target, batch.state_2)[-1][rows, best]
        wanted = batch.reward[:, 0] + GAMMA * batch.terminal_mask[:, 0] * future

        *inputs, values = forward(self.layers, batch.state_1)
        slope = np.zeros_like(values)
        slope[rows, actions] = (values[rows, actions] - wanted) / len(rows)
        self.updates += 1
        for index in reversed(range(len(self.layers))):
            gradient = np.vstack([inputs[index].T @ slope, slope.sum(axis=0)])
            slope = (slope @ self.layers[index][:-1].T) * (inputs[index] > 0)
            self._descend(index, gradient)

    def _descend(self, index: int, gradient: np.ndarray) -> None:
        mean, square = self.means[index], self.squares[index]
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        rate = LEARNING_RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        rate *= max(0, 1 - self.updates / self.total_updates)
        self.layers[index] -= rate * mean / (np.sqrt(square) + 1e-8)
        self.target[index] += TARGET_RATE * (self.layers[index] - self.target[index])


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
                    agent.learn(memory.batch(BATCH_SIZE))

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
