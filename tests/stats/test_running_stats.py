import copy
import pickle
import threading
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaymem import RunningStats
from replaymem._core.values.columns import use_vector_kernels

from ..support.helpers import assert_identical, assert_moments


def seen(values, shape=None):
    values = np.asarray(values)
    stats = RunningStats(values.shape[1:] if shape is None else shape)
    stats.update(values)
    return stats


@pytest.mark.parametrize("values", [[1799, 1800, 1801], 1e9 + np.arange(3)])
@pytest.mark.parametrize("step", [1, 3])
def test_a_large_mean_costs_no_variance(values, step):
    stats = RunningStats(())
    for start in range(0, 3, step):
        stats.update(values[start : start + step])
    assert stats.var == pytest.approx(2 / 3, rel=1e-15)


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdg", ">f4", ">i2"])
@pytest.mark.parametrize("shape", [(1,), (7, 3), (600, 2, 3), (6, 1100), (4, 0)])
def test_every_dtype_and_shape_agrees_with_two_passes(kernels, dtype, shape):
    values = np.random.default_rng(0).integers(0, 127, shape).astype(dtype)
    assert_moments(seen(values), values)


@pytest.mark.parametrize("dtype", [*"bBhHiIlL"])
def test_integers_do_not_overflow(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max] * 5, dtype)
    assert seen(values).std == pytest.approx((limits.max - limits.min) / 2, rel=1e-14)


def test_any_layout_gives_the_same_bits():
    values = np.random.default_rng(0).normal(size=(300, 5))
    unaligned = np.frombuffer(b"x" + values.tobytes(), offset=1).reshape(values.shape)
    strided = np.repeat(values, 2, axis=1)[:, ::2]
    for other in [unaligned, strided, np.asfortranarray(values), values.tolist()]:
        stats = RunningStats(5)
        stats.update(other)
        assert_identical(stats.var, seen(values).var)
    use_vector_kernels(False)
    portable = seen(values)
    use_vector_kernels(True)
    assert_identical(portable.var, seen(values).var)


def test_an_outlier_in_the_first_row_agrees_with_exact_arithmetic():
    values = np.append(1e12, np.random.default_rng(0).normal(size=2000))
    exact = [Fraction(value) for value in values]
    mean = sum(exact) / len(exact)
    variance = sum((value - mean) ** 2 for value in exact) / len(exact)
    assert seen(values).var == pytest.approx(float(variance), rel=1e-12)


@given(st.data(), st.integers(1, 700), st.sampled_from([0, 1e3, -1e6]))
def test_any_split_and_merge_order_gives_the_same_moments(data, rows, offset):
    values = np.random.default_rng(rows).normal(offset, size=(rows, 3))
    cuts = sorted(data.draw(st.lists(st.integers(0, rows), max_size=8)))
    parts = [seen(values[start:stop]) for start, stop in pairwise([0, *cuts, rows])]
    while len(parts) > 1:
        parts = data.draw(st.permutations(parts))
        parts[0].merge(parts.pop())
    assert_moments(parts[0], values)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([[1, 2], [3, np.nan]], r"nan at \(1, 1\)"),
        ([[np.inf, 0]], r"inf at \(0, 0\)"),
        ([[1e200, 0], [-1e200, 0]], "too far apart"),
        ([[1e200, 0]], "too far apart"),
        ([1, 2], r"shape \(2,\), expected \(n, 2\)"),
        ([[1, 2, 3]], r"shape \(1, 3\)"),
        (None, "numbers"),
        (np.array([["1", "2"]]), "numbers"),
        (np.array([[1j, 2]]), "real"),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), "masked"),
    ],
)
def test_a_refused_batch_changes_nothing(batch, message):
    stats = seen([[1, 2], [3, 5]])
    before = pickle.dumps(stats)
    with pytest.raises(ValueError, match=message):
        stats.update(batch)
    assert pickle.dumps(stats) == before


def test_merging_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"shape \(3,\), expected \(2,\)"):
        RunningStats(2).merge(RunningStats(3))
    with pytest.raises(TypeError, match="RunningStats"):
        RunningStats(2).merge([1, 2])


def test_normalize():
    stats = seen([[0, 7], [4, 7]])
    assert stats.normalize([6, 8]).tolist() == [2, 1]
    assert stats.normalize([[[6, 0]]], clip=1.5).tolist() == [[[1.5, -1.5]]]
    assert stats.normalize([6, 0], clip=(None, 1)).tolist() == [1, -7]
    assert stats.normalize(np.uint8([0, 0])).tolist() == [-1, -7]
    assert RunningStats(()).normalize(3) == 3
    for x, clip, message in [([1], None, "shape"), ([1, 2], -1, "clip"), ([1, 2], (2, 1), "clip")]:
        with pytest.raises(ValueError, match=message):
            stats.normalize(x, clip)


def test_results_belong_to_the_caller():
    stats = seen([[0.0], [2.0]])
    mean = stats.mean
    stats.mean[:] = 9
    stats.update([[4.0]])
    assert (mean.tolist(), stats.mean.tolist()) == ([1], [2])


def test_threads_lose_no_update():
    stats, values = RunningStats(50), np.random.default_rng(0).normal(size=(4, 500, 8, 50))
    threads = [threading.Thread(target=lambda v=v: list(map(stats.update, v))) for v in values]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_moments(stats, values.reshape(-1, 50))


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_files_and_copies_are_exact_and_independent(tmp_path, shape):
    values = np.random.default_rng(0).normal(1e6, size=(9, *shape))
    stats = seen(values)
    stats.save(tmp_path / "stats")
    loaded = RunningStats.load(tmp_path / "stats")
    for other in [loaded, pickle.loads(pickle.dumps(stats)), copy.copy(stats)]:
        assert_identical(other.mean, stats.mean)
        assert_identical(other.var, stats.var)
        other.update(values)
        assert (other.count, stats.count) == (18, 9)


def test_format_1_opens(data):
    assert_moments(RunningStats.load(data / "stats_format_1.npz"), np.arange(12).reshape(4, 3))


def test_damage_is_reported(data, tmp_path):
    whole, path = (data / "stats_format_1.npz").read_bytes(), tmp_path / "bad"
    for place in range(0, len(whole), 7):
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in [whole[:place], flipped]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="bad"):
                RunningStats.load(path)
    with pytest.raises(ValueError, match="not a replaymem statistics file"):
        RunningStats.load(data / "checkpoint_format_1.npz")


@pytest.mark.parametrize("scale", [1, -1e-30, 1e30])
@pytest.mark.parametrize("twins", [[0.3, 0.1 + 0.2], [1, sum([0.01] * 100)]])
def test_rounding_noise_is_no_variance(twins, scale):
    stats = RunningStats()
    stats.update(np.multiply(twins, scale))
    assert stats.normalize((twins[0] + 0.01) * scale) == pytest.approx(0.01 * scale, 1e-9, 0)


def test_nor_is_noise_around_zero():
    stats = RunningStats()
    stats.update(np.random.default_rng(0).normal(0, 1e-17, 1000))
    assert stats.normalize(0.001) == pytest.approx(0.001)


def test_a_small_true_spread_is_scaled_unless_epsilon_outweighs_it():
    stats = RunningStats(2)
    stats.update([[1e12 - 1, 0], [1e12 + 1, 4e-12]])
    assert stats.normalize([1e12 + 1, 4e-12]).tolist() == [1, 1]
    assert stats.normalize([1e12 + 1, 3], epsilon=3) == pytest.approx([0.5, 3 / np.sqrt(3)], 1e-11)
    with pytest.raises(ValueError, match="epsilon must be finite and not negative"):
        stats.normalize([0, 0], epsilon=-1)


def test_float32s_rounding_is_no_variance_to_float32():
    stats, parts = RunningStats(), np.float32([0.1, 0.6, 0.7])
    stats.update([parts[0] + parts[1], parts[2]])
    assert stats.var > 0
    assert stats.normalize(np.float32(0.71)) == pytest.approx(0.01, 1e-4)
