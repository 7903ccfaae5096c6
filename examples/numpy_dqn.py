"""A small DQN in plain NumPy, which other examples train."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

TARGET_RATE = 0.01

Layers = list[np.ndarray]  # each a matrix whose last row is the bias


def forward(layers: Layers, states: np.ndarray) -> list[np.ndarray]:
    """Every layer's input, and then the action values."""
    outputs = [states.astype(np.float32)]
    for layer in layers:
        output = outputs[-1] @ layer[:-1] + layer[-1]
        outputs.append(output if layer is layers[-1] else np.maximum(output, 0))
    return outputs


class Agent:
    """Double DQN with a squared loss, trained by Adam."""

    def __init__(self, sizes: list[int], total_updates: int, rate: float = 1e-3) -> None:
        self.layers = [
            (np.random.randn(inputs + 1, outputs) / np.sqrt(inputs + 1)).astype(np.float32)
            for inputs, outputs in pairwise(sizes)
        ]
        self.target = [layer.copy() for layer in self.layers]
        self.means = [np.zeros_like(layer) for layer in self.layers]
        self.squares = [np.zeros_like(layer) for layer in self.layers]
        self.updates, self.total_updates, self.rate = 0, total_updates, rate

    def act(self, state: np.ndarray, epsilon: float) -> int:
        if np.random.rand() < epsilon:
            return np.random.randint(self.layers[-1].shape[1])
        return int(forward(self.layers, state)[-1].argmax())

    def fit(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        discounts: np.ndarray,
        next_states: np.ndarray,
    ) -> None:
        rows = np.arange(len(actions))
        best = forward(self.layers, next_states)[-1].argmax(axis=1)
        wanted = rewards + discounts * forward(self.target, next_states)[-1][rows, best]

        *inputs, values = forward(self.layers, states)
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
        rate = self.rate * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        rate *= max(0, 1 - self.updates / self.total_updates)
        self.layers[index] -= rate * mean / (np.sqrt(square) + 1e-8)
        self.target[index] += TARGET_RATE * (self.layers[index] - self.target[index])
