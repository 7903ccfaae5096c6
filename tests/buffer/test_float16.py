"""The float16 kernels against NumPy's casts, bit for bit."""

import warnings

import numpy as np
import pytest

from replaymem import ReplayMemory

from ..support.helpers import assert_identical

pytestmark = pytest.mark.usefixtures("kernels")

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def narrowed(values):
    memory = ReplayMemory(1, values.shape, 1)
    memory.add_episode(values, [(0, 0, 0)])
    return memory.state[0]


def assert_same_numbers(actual, expected):
    nan = np.isnan(expected)
    assert_identical(np.isnan(actual), nan)
    assert_identical(actual[~nan], expected[~nan])


def assert_narrows_like_numpy(values):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        fitting = values[np.isfinite(values.astype(np.float16)) == np.isfinite(values)]
        assert_same_numbers(narrowed(fitting), fitting.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_half_every_tie_and_their_neighbours(dtype):
    halves = np.append(EVERY_HALF[:0x7C00].astype(dtype), dtype(65536))
    points = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2])
    nearby = [points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))]
    values = np.concatenate([*nearby, np.array([np.inf, np.nan], dtype)])
    assert_narrows_like_numpy(np.concatenate([values, -values]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_bits(dtype):
    rng = np.random.default_rng(0)
    assert_narrows_like_numpy(np.frombuffer(rng.bytes(8_000_000), dtype))
    assert_narrows_like_numpy((2 ** rng.uniform(-27, 17, 1_000_000)).astype(dtype))


def test_float64_is_rounded_once():
    assert narrowed(np.full(9, 1 + 2**-11 + 2**-30)).tolist() == [1 + 2**-10] * 9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [*range(1, 20), 33, 70])
def test_overflow_is_seen_at_every_place_and_only_when_finite(dtype, length):
    for place in range(length):
        values = np.arange(length, dtype=dtype) / 3
        for harmless in [65519, -np.inf, np.nan]:
            values[place] = harmless
            assert_same_numbers(narrowed(values), values.astype(np.float16))
        values[place] = -65520
        with pytest.raises(ValueError, match="dtype="):
            narrowed(values)
