import pickle
import subprocess
import sys
import textwrap
from itertools import pairwise

import numpy as np

from replaymem import Field, ReplayBuffer


def assert_identical(actual, expected):
    """Equal in dtype, shape and every bit."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual} is not {expected}"


def numbered_episode(first, steps, shape=(2,)):
    """States that count up from `first`; an action and a reward repeat the state they leave."""
    states = [np.full(shape, first + step, np.float32) for step in range(steps + 1)]
    return states[0], [(first + n, first + n, states[n + 1]) for n in range(steps)]


def contents(memory):
    """Everything that a memory holds, in a form that compares."""
    return pickle.dumps(memory.__getstate__())


def run_python(source, *arguments):
    """Runs a script in a fresh interpreter, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def scalar_buffer(capacity=16, **options):
    """A buffer whose observations are single numbers."""
    return ReplayBuffer(
        capacity, Field((), "float32"), Field((), "int64"), **{"seed": 0, **options}
    )


def walk(buffer, states, rewards=None, env=0, terminated=False, truncated=False):
    """Adds the steps between consecutive states. The flags apply to the last."""
    for n, (state, next_state) in enumerate(pairwise(states)):
        last = n == len(states) - 2
        reward = 0 if rewards is None else rewards[n]
        buffer.add(state, 0, reward, next_state, terminated and last, truncated and last, env)


def pairs(buffer, **window):
    batch = buffer.get(buffer.ids(), **window)
    return list(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))


def assert_frequencies(draws, weights):
    """Each value is drawn in proportion to its weight, within five standard deviations."""
    values, counts = np.unique(draws, return_counts=True)
    assert values.tolist() == sorted(value for value, weight in weights.items() if weight)
    chances = np.array([weights[value] for value in values.tolist()]) / sum(weights.values())
    spread = np.sqrt(len(draws) * chances * (1 - chances))
    assert (abs(counts - len(draws) * chances) <= 5 * spread).all(), (counts, chances)


def assert_moments(stats, values):
    """A `RunningStats` agrees with NumPy's two passes in float64."""
    values = np.asarray(values, np.float64)
    assert stats.count == len(values)
    np.testing.assert_allclose(stats.mean, values.mean(0), rtol=1e-13, atol=1e-13)
    np.testing.assert_allclose(stats.var, values.var(0), rtol=1e-8, atol=1e-13)
    assert_identical(stats.std, np.sqrt(stats.var))


def ids_by_episode(buffer):
    ids = buffer.ids()
    episodes = buffer.locate(ids).episode
    return [ids[episodes == first] for first in dict.fromkeys(episodes.tolist())]
