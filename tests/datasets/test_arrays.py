from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from replaymem import datasets
from replaymem.datasets import steps as stepping
from replaymem.datasets.readers.columns import LazyArray

from ..support.helpers import run_python
from . import layouts
from .layouts import expected, flat, loaded, play, write_hdf5
from .other_layouts import OTHER_WRITERS
from .writers import WRITERS


@given(
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=6),
    st.booleans(),
    st.sampled_from(["drop", "repeat"]),
    st.integers(1, 7),
)
def test_any_episodes_in_any_blocks_give_what_the_plain_loop_gives(forms, finals, last, block):
    episodes = play(*zip(*forms, strict=True))
    assume(steps := expected(episodes, finals, last))
    arrays = flat(episodes, finals)
    arrays["timeouts"][-1] = False  # the end of the data is an end
    with mock.patch.object(stepping, "_BLOCK_ROWS", block):
        buffer = datasets.from_arrays(*arrays.values(), last=last, after_terminal="reset")
    assert (loaded(buffer), buffer.capacity) == (steps, len(steps))
    assert buffer.stats()["silent_resets"] == 0


@given(st.integers(1, 9), st.lists(st.slices(20)))
def test_a_column_slices_as_an_array_does(grain, slices):
    def read(start, stop):
        assert start % grain == 0
        return np.arange(start, stop)

    column = LazyArray([20], np.dtype(int), read, grain)
    for rows in (slice(each.start, each.stop) for each in slices):
        assert column[rows].tolist() == list(range(20))[rows]


def test_nested_observations_extras_and_lazy_arrays(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "file", {"x": [0.0, 1.0, 2.0]})) as file:
        obs, extras = {"x": file["x"], "pair": ([3, 4, 5], np.eye(3))}, {"a": {"b": [7, 8]}}
        buffer = datasets.from_arrays(obs, [1, 0], terminated=[0, 1], extras=extras)
    steps = buffer.take([0, 1])
    assert (steps.next_obs["x"].tolist(), steps.next_obs["pair"][0].tolist()) == ([1, 2], [4, 5])
    assert (steps.extras["a"]["b"].tolist(), steps.terminated.tolist()) == ([7, 8], [False, True])


def test_bfloat16_is_widened(extra):
    obs = extra("torch").tensor([0.5, 1.5]).bfloat16()
    assert datasets.from_arrays(obs, [0]).take([0]).next_obs.tolist() == [1.5]


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize("length", [2, 50, 500])
def test_steps_that_never_link_are_not_taken_for_episodes(block, length, tmp_path, caplog):
    o = np.arange(500.0)
    arrays = {"observations": o + 0.01, "actions": o, "rewards": o, "terminals": o < 0}
    arrays |= {"timeouts": o % length == length - 1, "next_observations": o + 1}
    np.savez(tmp_path / "noisy.npz", **arrays)
    with mock.patch.object(stepping, "_BLOCK_ROWS", block):
        buffers = datasets.from_arrays(*arrays.values()), datasets.load(tmp_path / "noisy.npz")
    for buffer in buffers:
        assert buffer.take(buffer.ids()).next_obs.tolist() == (o + 1).tolist()
        assert len(buffer.sample(4).ids) == 4
        with pytest.raises(ValueError, match="this read needs episodes"):
            buffer.sample(4, n_step=3)
    assert f"left as silent_resets: {497 - 500 // length}" in caplog.text


def test_a_few_short_episodes_with_no_flags_are_truncated():
    last_rows = np.cumsum([5, 1, 1, 4] * 50) - 1
    o = np.arange(last_rows[-1] + 1.0)
    buffer = datasets.from_arrays(o, o, next_obs=np.where(np.isin(o, last_rows), -1, o + 1))
    assert np.flatnonzero(buffer.take(buffer.ids()).truncated).tolist() == last_rows.tolist()
    assert buffer.stats()["silent_resets"] == 0


def test_states_that_hold_nan_still_link():
    obs = np.array([[np.nan, 0], [np.nan, 1], [np.nan, 2]])
    buffer = datasets.from_arrays(obs[:-1], [0, 0], next_obs=obs[1:])
    assert buffer.locate([0, 1]).step.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"obs": [0] * 5}, "3 actions, but 5 rows of obs"),
        ({"obs": ["a"] * 3}, "no rows of numbers for obs"),
        ({"obs": {"a": None}}, r"no rows of numbers for obs\['a'\]"),
        ({"action": 1}, "no rows of numbers for action"),
        ({"reward": np.ones((3, 2))}, r"reward needs the shape \(3,\)"),
        ({"reward": [0, np.nan, 0]}, "rows 0 to 2 of the data: .*finite"),
        ({"terminated": [0, 0.99, 0]}, "0.99 for terminated in row 1"),
        ({"next_obs": np.ones((3, 2))}, r"next ones of shape \[2\]"),
        ({"truncated": [1, 1, 1]}, "holds no whole transition"),
        ({"extras": {"cost": [1]}}, "needs 3 rows"),
        ({"last": "keep"}, "'drop' or 'repeat'"),
        ({"capacity": 0}, "capacity"),
        ({"tolerance": -1}, "tolerance"),
        ({"obs": np.ma.array([0, 1, 2], mask=[0, 1, 0])}, "masked values"),
        ({"time_limit": 0}, "time_limit"),
        ({"after_terminal": "stop"}, "'reset' or 'continue'"),
    ],
)
def test_bad_arrays_are_refused_by_name(changes, cause):
    with pytest.raises(ValueError, match=cause):
        datasets.from_arrays(**({"obs": [0, 1, 2], "action": [0, 0, 0]} | changes))


def test_an_array_for_extras_is_refused_by_name():
    with pytest.raises(TypeError, match="extras must be a dict of arrays"):
        datasets.from_arrays([0, 1, 2], [0, 0, 0], extras=np.zeros(3))


@pytest.mark.parametrize("sizes", [[100] * 5, [3, 4]])
@pytest.mark.parametrize("final", [0, 1])
def test_lists_of_episodes_are_not_taken_for_steps(sizes, final):
    obs, action = [np.ones((n + final, 2)) for n in sizes], [np.ones(n) for n in sizes]
    for arguments in [(obs, action), ({"x": obs}, action), (obs, action, action)]:
        with pytest.raises(ValueError, match=f"ambiguous: they may hold {len(sizes)} episodes"):
            datasets.from_arrays(*arguments, terminated=[True] * len(sizes))


def test_lists_of_steps_are_steps_where_that_is_plain():
    obs = [np.full(2, n) for n in range(4)]
    for arguments in [(obs[:-1],), (obs, [0] * 4), (obs, [[0]] * 4), ([np.ones(5)] * 4,)]:
        assert len(datasets.from_arrays(obs, *arguments)) == 3


def test_integers_that_no_common_dtype_holds_are_refused():
    obs = np.array([2**60, 2**60 + 1, 2**60 + 2])
    for wider in ["uint64", "float32"]:
        with pytest.raises(ValueError, match=r"1152921504606846977 is int64.*give them all one"):
            datasets.from_arrays(obs[:-1], [0, 0], next_obs=obs[1:].astype(wider))
    buffer = datasets.from_arrays([0, 1], [0, 0], next_obs=np.uint64([1, 2**53]))
    assert buffer.take([1]).next_obs.tolist() == [2**53]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, "4,000,000"),
        ({"store": "float16"}, "2,000,000"),
        ({"frame_stack": 4}, "1,000,000"),
        ({"frame_stack": {"x": 4}, "capacity": 10**8}, "100,000"),
        ({"directory": "ring"}, "4,000,000"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_read(options, size, tmp_path, monkeypatch):
    def unread(*shape):
        return LazyArray((10**9, *shape), np.dtype("f4"), lambda *rows: pytest.fail("it was read"))

    monkeypatch.chdir(tmp_path)
    with pytest.raises(MemoryError, match=rf"needs at least {size[:-1]}\d\.\d GB"):
        datasets.from_arrays({"x": unread(4, 500, 500)}, *[unread()] * 4, **options)


@pytest.mark.parametrize(
    "any_layout",
    [*layouts.WRITERS, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_WRITERS)],
    indirect=True,
)
def test_memory_beyond_the_buffer_is_flat(any_layout, tmp_path):
    script = """
        import sys, tracemalloc, h5py, tqdm, replaymem
        replaymem.datasets.steps._BLOCK_BYTES = 1 << 17
        replaymem.datasets.readers.csv_table._BATCH_CELLS = 1 << 13
        for path in sys.argv[1:]:
            tracemalloc.start()
            replaymem.datasets.load(path, 1)
            print(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    """
    width = 25 if any_layout == "table csv" else 500  # as text, a number takes 20 times the room
    paths = [
        WRITERS[any_layout](tmp_path / str(count), play([200] * count, [1] * count, width=width))
        for count in [1, 4, 40]
    ]
    _, small, large = map(int, run_python(script, *paths).split())
    assert large < small + 3_000_000  # of 16 MB of states
