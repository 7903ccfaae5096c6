"""The short cuts of a load: plain HDF5 arrays, Arrow's lists, and adding in a second thread."""

import os
import threading

import h5py
import numpy as np
import pytest

from replaymem import datasets
from replaymem._os import limits
from replaymem.datasets import steps
from replaymem.datasets.readers.arrow_table import open_arrow
from replaymem.datasets.readers.hdf5 import open_hdf5

from .layouts import write_hdf5

VALUES = np.random.default_rng(0).integers(100, size=(9, 2, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def write_odd_arrays(file):
    """Their bytes are not what h5py gives."""
    shifted, biased = h5py.h5t.STD_I32LE.copy(), h5py.h5t.IEEE_F32LE.copy()
    shifted.set_precision(12)
    shifted.set_offset(5)
    biased.set_ebias(120)
    for name, kind in {"shifted": shifted, "biased": biased}.items():
        h5py.h5d.create(file.id, name.encode(), kind, h5py.h5s.create_simple(VALUES.shape))
        file[name][...] = VALUES
    file.create_dataset("unwritten", (9, 2), "i2", fillvalue=7)
    file.create_dataset("chunked", data=VALUES, chunks=(2, 1, 3))


@pytest.mark.parametrize("userblock", [0, 512])
def test_each_array_is_what_h5py_reads_and_a_plain_one_needs_no_child(path, userblock):
    plain = {code: VALUES.astype(code) for code in ["?", "u1", ">i2", "f2", "f4", ">f8", "c8"]}
    plain["flags"] = VALUES[:, 0, 0] > 50
    with h5py.File(path, "w", userblock_size=userblock) as file:
        file.update(plain)
        write_odd_arrays(file)
    with h5py.File(path) as file:
        wanted = {name: array[:] for name, array in file.items()}

    def check(names):
        for name in names:
            for rows in [slice(4, 7), slice(6, 99), slice(0, 1)]:
                assert columns[name][rows].dtype.isnative
                assert columns[name][rows].tolist() == wanted[name][rows].tolist(), name

    with open_hdf5(path) as file:
        columns = file.columns("/")
        check(wanted.keys() - plain.keys())
    check(plain)


@pytest.mark.posix
@pytest.mark.parametrize("change", ["cut", "replaced"])
def test_a_file_that_changes_during_its_load_is_refused(path, tmp_path, change):
    os.utime(write_hdf5(path, {"x": VALUES}), (0, 0))
    with open_hdf5(path) as file:
        column = file.columns("/")["x"]
        if change == "cut":
            os.truncate(path, 100)
        else:
            write_hdf5(tmp_path / "other", {"x": VALUES + 1}).replace(path)
        with pytest.raises(ValueError, match="changed while it was read"):
            column[:2]


def test_a_missing_h5py_is_named(path, tmp_path, monkeypatch):
    (tmp_path / "h5py.py").write_text("raise ModuleNotFoundError(name='h5py')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="pip install h5py"):
        datasets.load(write_hdf5(path, {"x": VALUES}))


def test_any_slice_of_arrows_lists_has_its_own_items(extra, path):
    pa, values = extra("pyarrow"), np.arange(600_000).reshape(-1, 2, 3)  # more than one read's
    inner = pa.FixedSizeListArray.from_arrays(values.ravel(), 3)
    fixed = pa.FixedSizeListArray.from_arrays(inner, 2)
    table = pa.table({"fixed": fixed, "free": fixed.cast(pa.list_(pa.large_list(pa.int64())))})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
    with open_arrow(path) as file:
        for name in table.column_names:
            assert (file.column(name)[70_001:90_000] == values[70_001:90_000]).all()


@pytest.fixture(params=["one core", "two cores", "no threads"])
def small_blocks(request, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(steps, "_BLOCK_ROWS", 10)
    monkeypatch.setattr(limits, "cores", lambda: 1 if request.param == "one core" else 2)
    if request.param == "no threads":
        monkeypatch.setattr(threading.Thread, "start", refuse)


@pytest.mark.filterwarnings("ignore:tqdm")
def test_blocks_are_added_once_and_in_order(small_blocks):
    buffer = datasets.from_arrays(np.arange(996.0), np.arange(995))
    batch = buffer.take(buffer.ids())
    assert batch.action.tolist() == batch.obs.tolist() == list(range(995))
    assert not [each for each in threading.enumerate() if each.name.startswith("replaymem-add")]


@pytest.mark.filterwarnings("ignore:tqdm")
@pytest.mark.parametrize("is_next_unreadable", [False, True])
def test_the_first_fault_is_the_one_named(small_blocks, is_next_unreadable):
    action, tasks = np.arange(50), ["a"] * 50
    tasks[25] = 3

    class Obs:
        shape, dtype = (51,), np.dtype(float)

        def __getitem__(self, rows):
            if is_next_unreadable and rows.start == 30:
                raise OSError("the disk has failed")
            return np.arange(51.0)[rows]

    with pytest.raises(ValueError, match="rows 20 to 29 of the data"):
        datasets.from_arrays(Obs(), action, extras={"task": tasks})


@pytest.mark.parametrize("width", [1, 3, 6, 8, 68])
@pytest.mark.parametrize("share", [0.01, 0.9])
def test_rows_differ_if_any_byte_does(width, share):
    rng = np.random.default_rng(0)
    one = rng.integers(256, size=(500, width), dtype=np.uint8)
    other, found = one ^ (rng.random(one.shape) < share), np.zeros(500, bool)
    found[steps._differing(one, other)] = True
    assert (found == (one != other).any(axis=1)).all()
