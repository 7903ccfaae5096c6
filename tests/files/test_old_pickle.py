"""The allow-list unpickler reads data, runs nothing, and neither hangs nor crashes."""

import collections
import io
import os
import pickle
import zlib

import numpy as np
import pytest

from replaymem._files import old_pickle

from ..prefs.test_pref_db import exactly

DATA = [
    np.arange(6, dtype=">i4").reshape(2, 3),
    np.asfortranarray(np.eye(3, 2)),
    np.zeros((0, 2), "f2"),
    np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    np.array(["ab", "c"]),
    np.array(True),
    np.float32(1.5),
    np.str_("a"),
    np.dtype("u1"),
    {"a": (1, 2.0, None, b"x", b"", 1j, bytearray(b"y"))},
    {1},
    frozenset([(1, 2)]),
    collections.deque([1], 5),
    collections.OrderedDict(a=1),
]


def load(data):
    with old_pickle.reading("the file"):
        return old_pickle.load(io.BytesIO(data), {}, trusted=False)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_it_reads_what_pickle_reads(protocol):
    data = pickle.dumps([DATA, np.array([{"a": 1}, None], object)], protocol)
    values, objects = load(data)
    assert exactly(values) == exactly(pickle.loads(data)[0])
    assert objects.tolist() == [{"a": 1}, None]


def test_nothing_runs(tmp_path):
    for hidden in [Call(os.mkdir, (str(tmp_path / "ran"),)), Call(np.load, ("file",))]:
        with pytest.raises(
            ValueError, match=rf"names ({os.name}\.mkdir|numpy.*load), which is not"
        ):
            load(pickle.dumps(np.array([hidden], object)))
    assert not list(tmp_path.iterdir())


def array_with(*state):
    return Call(*np.zeros(1).__reduce__()[:2], state)


def doubling(kind, levels):
    value = kind()
    for _ in range(levels):
        value = kind([value, value])
    return value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(Call(np.ndarray, ((1,), "O", b"12345678"))), "damaged"),
        (pickle.dumps(array_with(1, (9,), np.dtype(object), False, [])), "does not match"),
        (pickle.dumps(array_with(1, (2**40,), np.dtype("f8"), False, b"")), "does not match"),
        (
            pickle.dumps(Call(np.float64(0).__reduce__()[0], (np.dtype(object), b"12345678"))),
            "damaged",
        ),
        (pickle.dumps(np.zeros(1, "i4,i4")), "names the dtype V8"),
        (pickle.dumps(Call(bytearray, (2**40,))), "bytes were expected"),
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little"), "expands past"),
        (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "expands past"),
        (pickle.dumps(doubling(list, 60)), "expands past"),
        (b"\x80\x02}" + pickle.dumps(doubling(tuple, 60), 2)[2:-1] + b"Ns.", "key passes"),
        (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "key passes"),
        (b"\x80\x02)" + b"\x85" * 200_000 + b".", "levels of nesting"),
        (b"\x80\x02]q\x00h\x00a.", "levels of nesting"),
        (b"", "cut short"),
    ],
    ids=range(14),
)
def test_impossible_contents(data, message):
    with pytest.raises(ValueError, match=message):
        load(data)


def test_a_nested_stream_has_a_limit():
    with pytest.raises(ValueError, match="expands past the limit"):
        old_pickle.inflate(zlib.compress(bytes((256 << 20) + 9999), 1), trusted=False)


def test_random_damage_raises_nothing_but_value_error():
    rng, refused = np.random.default_rng(0), 0
    for protocol in [0, 2, 5]:
        whole = np.frombuffer(pickle.dumps(DATA, protocol), np.uint8)
        for _ in range(1500):
            damaged = whole.copy()
            damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
            try:
                load(damaged.tobytes())
            except ValueError:
                refused += 1
    assert refused > 3000
