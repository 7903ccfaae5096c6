import pickle
import subprocess
import sys
import textwrap

import numpy as np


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
