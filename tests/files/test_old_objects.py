"""An old program's own `pickle.load`, with the drop-ins standing in for its modules."""

import collections
import gzip
import pickle
import sys
import types
import zlib

import numpy as np
import pytest

from replaymem import PrefDB
from replaymem.compat import pref_db, replay_memory, shared_running_stats

from ..support.helpers import assert_identical


def as_the_old_module_pickles(monkeypatch, module, name, attributes):
    """Returns what the drop-in makes of an object with these attributes."""
    short = module.__name__.rpartition(".")[2]
    kind = type(name, (), {"__module__": short})
    monkeypatch.setitem(sys.modules, short, types.SimpleNamespace(**{name: kind}))
    vars(old := kind()).update(attributes)
    blob = pickle.dumps(old)
    monkeypatch.setitem(sys.modules, short, module)
    return pickle.loads(blob)


def first_values(db):
    return [[int(db.segments[key][0][0, 0, 0]) for key in pref[:2]] for pref in db.prefs]


@pytest.mark.parametrize("name", ["again.npz", "again.pkl.gz"])
def test_a_preference_database_is_read_and_saved_whole(data, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pref_db", pref_db)
    db = pickle.loads(gzip.decompress((data / "pref_db/train.pkl.gz").read_bytes()))
    assert first_values(db) == [[0, 10], [10, 20]]
    assert db.prefs == PrefDB.load(data / "pref_db/train.pkl.gz").prefs
    db.append(*(db.segments[key] for key in db.prefs[0][:2]), 1)
    assert sorted(db.seg_refs.values()) == [1, 2, 3]
    db.save(tmp_path / name)
    for again in [PrefDB.load(tmp_path / name), pickle.loads(pickle.dumps(db)), db.copy()]:
        assert first_values(again) == [[0, 10], [10, 20], [0, 10]]


def test_a_file_that_holds_unconverted_segments_opens(data):
    """0.1.0 wrote this after such a `pickle.load`."""
    assert first_values(PrefDB.load(data / "pref_db/unconverted_format_1.npz")) == [
        [0, 10],
        [10, 20],
    ]


def test_a_compressed_dict_keeps_its_keys(monkeypatch):
    store = {"key": zlib.compress(pickle.dumps(collections.Counter("aab")))}
    found = as_the_old_module_pickles(monkeypatch, pref_db, "CompressedDict", {"store": store})
    assert dict(found) == {"key": {"a": 2, "b": 1}}


def test_statistics_keep_their_private_attributes(monkeypatch):
    stats, samples = shared_running_stats.NumpySharedRunningStats("x"), np.arange(12).reshape(4, 3)
    stats.set_params([3])
    stats.push(samples)
    old = {"_count": 4.01, "_sum": samples.sum(0), "_sum_squares": (samples**2).sum(0) + 0.01}
    old |= {"_mean": old["_sum"] / 4.01, "_shape": [3]}
    old["_std"] = np.sqrt((old["_sum_squares"] - 4.01 * old["_mean"] ** 2) / 3.01)
    attributes = old | {"name": "x", "epsilon": 0.01, "clip_values": None, "pubsub": None}
    loaded = as_the_old_module_pickles(
        monkeypatch, shared_running_stats, "NumpySharedRunningStats", attributes
    )
    for each in [stats, loaded, pickle.loads(pickle.dumps(stats))]:
        for name, value in old.items():
            np.testing.assert_allclose(getattr(each, name), value)
    loaded.push(samples)
    assert loaded._count == loaded.n == 8.01


def test_a_memory_goes_on_from_where_it_was(monkeypatch):
    """Size 3, after the episodes 1>2>3 and 5>6>7."""
    attributes = {"buffer_size": 3, "state_shape": (1,), "state_buffer_size": 6, "tag": "mine"}
    attributes |= {"insert": 1, "full": True, "stats": collections.Counter({">add": 4})}
    attributes |= {
        "state": np.array([[1], [2], [3], [5], [6], [7]], np.float16),
        "state_1_idx": np.array([4, 1, 3], np.int32),
        "state_2_idx": np.array([5, 2, 4], np.int32),
        "state_free_slots": [0],
        "action": np.zeros((3, 1), np.float32),
        "reward": np.array([[6], [2], [5]], np.float32),
        "terminal_mask": np.array([[0], [0], [1]], np.float32),
    }
    memory = as_the_old_module_pickles(monkeypatch, replay_memory, "ReplayMemory", attributes)
    memory.add_episode([8], [(0, 8, [9])])
    batch = memory.batch(idxs=range(3))
    assert_identical(batch.state_1, np.array([[6], [8], [5]], np.float16))
    assert_identical(batch.state_2, np.array([[7], [9], [6]], np.float16))
    assert (memory.tag, memory.stats[">add"], memory.state_free_slots) == ("mine", 5, [2])
