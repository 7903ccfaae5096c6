import collections
import dataclasses
import datetime
import gzip
import pickle
import pickletools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from replaymem import Field, ReplayBuffer
from replaymem.compat.pref_db import CompressedDict, PrefDB, Segment
from replaymem.prefs.values import content_key, pair_key

from ..support.helpers import assert_frequencies, assert_identical, run_python


def frames(first, count=3):
    return [np.full((2, 2, 4), first + n, np.uint8) for n in range(count)]


SEGMENTS = [
    0, 1, "text", frames(0), frames(10), np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((3, 2), "i8"),
    [{"a": np.zeros(2)}], [{"a": np.ones(2)}], {"obs": (np.ones(3),), "reward": [1.0, 2.0]},
]  # fmt: skip


def exactly(value):
    """Types, dtypes, shapes and bytes, in a form that compares."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return dict, [(exactly(key), exactly(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(part) for part in value]
    return type(value), repr(value)


def listed(db):
    return exactly([(db.segments[a], db.segments[b], pref) for a, b, pref in db.prefs])


class DatabaseMachine(RuleBasedStateMachine):
    @initialize(maxlen=st.sampled_from([0, 1, 3, 4.5, 2400.0]))
    def build(self, maxlen):
        self.db, self.model = PrefDB(maxlen), []

    @rule(
        pair=st.tuples(*[st.sampled_from(SEGMENTS)] * 2),
        pref=st.sampled_from([(1.0, 0.0), [0.5, 0.5], 7]),
    )
    def append(self, pair, pref):
        self.db.append(*pair, pref)
        self.model.append((*pair, pref))
        del self.model[: max(0, len(self.model) - int(self.db.maxlen))]

    @rule(n=st.integers(-6, 6))
    def delete(self, n):
        if -len(self.model) <= n < len(self.model):
            self.db.del_pref(n)
            del self.model[n]
        else:
            with pytest.raises(IndexError):
                self.db.del_pref(n)

    @rule(maxlen=st.integers(1, 9))
    def resize(self, maxlen):
        self.db.maxlen = maxlen

    @rule(name=st.sampled_from(["db.npz", "db.pkl.gz"]))
    def save_and_load(self, name):
        with tempfile.TemporaryDirectory() as folder:
            self.db.save(Path(folder, name))
            loaded = PrefDB.load(Path(folder, name).rename(Path(folder, "unnamed")))
        assert (loaded.maxlen, loaded.prefs) == (self.db.maxlen, self.db.prefs)
        self.db = loaded

    @rule(by_pickle=st.booleans())
    def spoil_a_copy(self, by_pickle):
        clone = pickle.loads(pickle.dumps(self.db)) if by_pickle else self.db.copy()
        assert listed(clone) == listed(self.db)
        while clone:
            if isinstance(clone.prefs[0][2], list):
                clone.prefs[0][2].clear()
            clone.del_first()

    @invariant()
    def use_counts_are_the_references(self):
        assert listed(self.db) == exactly(self.model)
        assert [] not in [pref for _, _, pref in self.db.prefs]
        references = collections.Counter(key for pref in self.db.prefs for key in pref[:2])
        assert self.db.seg_refs == references
        assert set(self.db.segments) == set(references)
        assert len(references) == len({id(part) for entry in self.model for part in entry[:2]})


TestDatabaseMachine = pytest.mark.hypothesis(DatabaseMachine.TestCase)

arrays = npst.arrays(
    npst.scalar_dtypes() | npst.unicode_string_dtypes(), npst.array_shapes(min_dims=0, min_side=0)
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
plain_data = st.recursive(
    scalars | st.complex_numbers() | arrays | st.just(np.float32(2)) | st.just(frames(3)),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.dictionaries(st.text(max_size=2) | st.integers(), parts, max_size=3)
    ),
    max_leaves=6,
)


@given(plain_data)
@example(-np.nan)
@example(complex(np.nan, -np.nan))
@example({"rewards": [1.0, -np.nan], "\ud83d\ude00": 0})
def test_plain_data_comes_back_exactly_with_its_key(value):
    stored = CompressedDict()
    stored["key"] = value
    assert exactly(stored["key"]) == exactly(value)
    assert content_key(stored["key"]) == content_key(value)


def test_a_compressed_dict_holds_anything_and_returns_fresh_copies():
    stored = CompressedDict()
    stored.update(frames=frames(1), date=datetime.date(2020, 1, 2), big=np.zeros(10**6))
    stored["frames"][0][:] = 99
    assert exactly(stored["frames"]) == exactly(frames(1))
    assert stored["date"].year == 2020
    assert len(stored.store["big"]) < 1000


def test_equal_segments_share_a_key_and_keep_their_first_type():
    db = PrefDB(9)
    db.append(frames(0), np.array(frames(0)), 1)
    db.append(np.asfortranarray(frames(0)), tuple(frames(0)), 1)
    db.append({"a": [1, 2], "b": 3}, {"b": 3, "a": np.array([1, 2])}, 1)
    assert list(db.seg_refs.values()) == [4, 2]
    assert type(db.segments[db.prefs[0][0]]) is list


def test_a_segment_is_named_by_its_id_or_its_frames():
    segments = [Segment() for _ in range(3)]
    for segment, first, seg_id in zip(segments, [0, 0, 1], [0, None, None], strict=True):
        for frame in frames(first):
            segment.append(frame, 1.0)
        assert segment.hash is None
        segment.finalise(seg_id)
    clone = pickle.loads(pickle.dumps(segments[1]))
    assert (segments[0].hash, len(clone), clone.rewards) == (0, 3, [1.0] * 3)
    assert clone.hash == content_key(frames(0)) != segments[2].hash


@pytest.mark.parametrize("name", ["train.pkl.gz", "format_1.npz"])
def test_stored_databases_open_and_gain_no_duplicate(data, name):
    db = PrefDB.load(data / "pref_db" / name)
    expected = [(frames(0), frames(10), (1.0, 0.0)), (frames(10), frames(20), (0.5, 0.5))]
    assert (db.maxlen, listed(db)) == (2400.0, exactly(expected))
    db.append(frames(20), frames(0), (0.0, 1.0))
    assert list(db.seg_refs.values()) == [2, 2, 2]


@pytest.mark.parametrize("name", ["db", "db.pkl.gz"])
def test_a_new_process_finds_no_duplicate(tmp_path, name, monkeypatch):
    db = PrefDB(99)
    for segment in SEGMENTS:
        db.append(segment, "text", 1)
    db.save(tmp_path / name)
    (tmp_path / "segments").write_bytes(pickle.dumps(SEGMENTS))
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    script = """
        import pickle, sys, replaymem
        db = replaymem.PrefDB.load(sys.argv[1])
        for segment in pickle.load(open(sys.argv[2], "rb")):
            db.append(segment, "text", 1)
        print(sorted(db.segments))
    """
    assert run_python(script, tmp_path / name, tmp_path / "segments") == f"{sorted(db.segments)}\n"


def test_an_old_program_opens_the_old_format(data, tmp_path):
    path = tmp_path / "copy.pkl.gz"
    PrefDB.load(data / "pref_db/train.pkl.gz").save(path)
    script = """
        import gzip, pickle, sys, zlib
        class PrefDB: pass
        class CompressedDict: pass
        class Segment: pass
        sys.modules["pref_db"] = sys.modules["__main__"]
        db = pickle.load(gzip.open(sys.argv[1]))
        inner = zlib.decompress(db.segments.store[db.prefs[1][1]])
        print(sorted(vars(db)), db.seg_refs[db.prefs[1][0]], pickle.loads(inner)[2].max())
        print(b"numpy._core" in inner, "replaymem" in sys.modules)
    """
    assert (
        run_python(script, path)
        == "['maxlen', 'prefs', 'seg_refs', 'segments'] 2 22\nFalse False\n"
    )
    names = [name for _, name, _ in pickletools.genops(gzip.decompress(path.read_bytes()))]
    assert "pref_db PrefDB" in names


def test_what_only_a_pickle_holds_is_refused_by_name(tmp_path):
    db = PrefDB(9)
    db.append([datetime.date(2020, 1, 2)], 0, 1)
    with pytest.raises(ValueError, match=r"cannot save a datetime\.date"):
        db.save(tmp_path / "db")
    assert not list(tmp_path.iterdir())
    db.save(tmp_path / "db.pkl.gz")
    with pytest.raises(ValueError, match=r"names datetime\.date"):
        PrefDB.load(tmp_path / "db.pkl.gz")
    assert listed(PrefDB.load(tmp_path / "db.pkl.gz", trusted=True)) == listed(db)


@pytest.mark.parametrize("name", ["train.pkl.gz", "format_1.npz"])
def test_damage_is_never_loaded(data, tmp_path, name):
    whole, path = (data / "pref_db" / name).read_bytes(), tmp_path / "db"
    first = 10 if name.endswith(".gz") else 0  # gzip does not check its own header
    for place in range(first + 20, len(whole) - 10, 3):
        for damaged in [
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :],
        ]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|not allowed"):
                PrefDB.load(path)


def test_a_refused_append_changes_nothing():
    db, loop = PrefDB(1), []
    loop.append(loop)
    db.append(0, 1, 1)
    for bad in [loop, lambda: None]:
        with pytest.raises((ValueError, AttributeError, pickle.PicklingError)):
            db.append(frames(0), bad, 1)
    assert (listed(db), len(db.segments)) == (exactly([(0, 1, 1)]), 2)


def numbered_db(count):
    db = PrefDB(count)
    for n in range(count):
        db.append(frames(n, 2 + n % 2), frames(100 + n), [(1, 0), 0.25, (2, 2)][n % 3])
    return db


def test_a_batch_pads_and_masks_unequal_lengths():
    batch = numbered_db(6).sample(6000, seed=0)
    numbers = batch.left[:, 0, 0, 0, 0]
    assert_frequencies(numbers, dict.fromkeys(range(6), 1))
    assert_identical(batch.label, np.float32([1, 0.25, 0.5])[numbers % 3])
    assert_identical(batch.left_mask, np.arange(3) < 2 + numbers[:, None] % 2)
    assert (batch.left[:, :, 1, 1, 3] == (numbers[:, None] + np.arange(3)) * batch.left_mask).all()
    assert (batch.right[:, 2, 0, 0, 0] == numbers + 102).all()
    assert batch.right_mask.all()


def test_sampling_follows_the_global_seed():
    db, draws = numbered_db(50), []
    for seed in [1, 1, 2]:
        np.random.seed(seed)
        draws.append(db.sample(9).left.tobytes())
    assert draws[0] == draws[1] != draws[2]


def test_an_epoch_covers_what_was_there_once():
    db = numbered_db(10)
    batches = db.epoch(4, seed=0)
    db.del_first()
    numbers = [batch.left[:, 0, 0, 0, 0].tolist() for batch in batches]
    flat = [number for batch in numbers for number in batch]
    assert list(map(len, numbers)) == [4, 4, 2]
    assert flat != sorted(flat) == list(range(10))


def test_lists_of_dict_frames_stack_by_key():
    db = PrefDB(1)
    db.append([{"x": [1, 2], "y": 3}] * 2, [{"y": 6, "x": [4, 5]}], 1)
    batch = db.sample(1)
    assert (batch.right["x"].tolist(), batch.left["y"].tolist()) == ([[[4, 5], [0, 0]]], [[3, 3]])


def test_clips_go_in_as_they_are_and_outlive_their_rows():
    obs = {"x": Field((), "int64"), "y": (Field(2, "int64"),)}
    buffer, db = ReplayBuffer(9, obs, Field((), "int64"), seed=0), PrefDB(99)
    states = np.arange(1, 6)
    buffer.add_episode({"x": states, "y": (np.c_[states, states],)}, states[:-1], states[:-1])
    clips = buffer.sample_sequences(20, 3, pad=True)
    for clip in clips:
        db.append(clip, clips[0], 1)
    buffer.close()
    (batch,) = db.epoch(20, shuffle=False)
    assert len(db.segments) == 4
    assert_identical(batch.left["obs"]["y"][0], clips.obs["y"][0])
    assert_identical(batch.left["reward"], clips.reward)
    assert_identical(batch.left_mask, clips.mask)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (None, "empty"),
        ((0, 1, 1), "axis of steps"),
        ((frames(0), frames(1), 7), "neither a pair of weights"),
        ((frames(0), [1, 2], 1), r"steps of shape \(\) and some steps of shape \(2, 2, 4\)"),
        (({"a": [1]}, {"b": [1]}, 1), "a dict of"),
    ],
)
def test_what_cannot_be_stacked_is_named(entry, message):
    db = PrefDB(1)
    if entry:
        db.append(*entry)
    with pytest.raises(ValueError, match=message):
        db.sample(1)


@pytest.mark.parametrize("slots", [False, True])
def test_segments_that_differ_in_any_attribute_stay_apart(slots):
    kind = dataclasses.make_dataclass("Clip", ["frames", "rewards", "actions"], slots=slots)
    assert content_key(kind([0], [0], [1])) != content_key(kind([0], [0], [2]))


def test_steps_that_are_tuples_and_fields_that_are_numbers_are_batched():
    db = PrefDB(1)
    clip = {"obs": [(np.zeros(2), np.ones(3))] * 4, "start_ind": 7}
    db.append(clip, clip | {"start_ind": 9}, 1.0)
    batch = db.sample(2)
    assert [part.shape for part in batch.left["obs"]] == [(2, 4, 2), (2, 4, 3)]
    assert (batch.right["start_ind"].tolist(), batch.left_mask.shape) == ([9, 9], (2, 4))


def test_a_reused_preference_array_is_copied():
    db, pref = PrefDB(1), np.array([1.0, 0.0])
    db.append([1], [2], pref)
    pref[:] = 0, 1
    assert db.sample(1).label.tolist() == [1]


def test_a_pairs_key_is_the_content_key_of_its_two_keys():
    """Which side of a split a pair is on depends on it."""
    for keys in [(3, 2**62 + 1), (9, 0)]:
        assert pair_key(*keys) == content_key(sorted(keys))


def test_a_database_with_a_plain_dict_of_segments_still_pickles():
    db = PrefDB(3)
    db.segments = {1: 2}
    assert pickle.loads(pickle.dumps(db)).segments == {1: 2}
