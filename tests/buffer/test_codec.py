"""The codec's two formats, against the lz4 package and against a plain reading of the manual."""

import contextlib
import dataclasses
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaymem import Field, ReplayBuffer

lz4 = pytest.importorskip("lz4.block")
SIZES = st.sampled_from([256, 257, 511, 1000, 4095, 4097, 7056, 70_001])


def scene(rng, size):
    """Runs, repeats at every short distance and at long ones, and noise."""
    frame = rng.integers(256, size=size, dtype=np.uint8)
    for _ in range(rng.integers(60)):
        distance = rng.choice([rng.integers(1, 20), rng.integers(1, size)])
        start = rng.integers(distance, size)
        run = frame[start : start + int(size ** rng.random())]
        run[:] = np.resize(frame[start - distance : start], len(run))
    return frame


def film(seed, size):
    rng = np.random.default_rng(seed)
    frames = [scene(rng, size)]
    for _ in range(6):
        places = np.repeat(rng.random(size) < rng.random() ** 3, rng.choice([1, 40]))[:size]
        frames.append(frames[-1] ^ places * scene(rng, size))
    return np.array(frames)


def stored_forms(frames):
    """Each frame's bytes in a checkpoint, and whether they are a delta."""
    buffer = ReplayBuffer(9, Field(frames.shape[1:], "uint8"), Field((), "int8"), compress=True)
    buffer.add_episode(frames, np.zeros(len(frames) - 1), np.zeros(len(frames) - 1))
    assert (pickle.loads(pickle.dumps(buffer)).get(buffer.ids()).next_obs == frames[1:]).all()
    with np.load(io.BytesIO(buffer._capture())) as arrays:
        pieces = np.split(arrays["packed_0"], np.cumsum(arrays["sizes_0"])[:-1])
        return list(zip(map(bytes, pieces), arrays["ages_0"] > 0, strict=True))


def decode_frame(stored, size, base=None):
    """A key frame, or with the frame before it a delta, as the next state of an imported row."""
    fields = Field((size,), "uint8"), Field((), "int8")
    source, target = (ReplayBuffer(1, *fields, compress=True) for _ in range(2))
    source.add_episode(np.zeros((2, size), np.uint8), [0], [0])
    frames = {
        "packed_0": np.frombuffer((base or bytes(size)) + stored, np.uint8),
        "sizes_0": np.array([size, len(stored)], np.uint32),
        "ages_0": np.array([0, base is not None], np.uint8),
    }

    def send(export):
        target._import(dataclasses.replace(export, added=[next(export.added) | frames]))

    source._export(send)
    return target.get([0]).next_obs.tobytes()


def thicken(bitmap, stream, size):
    places = np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little"))
    out, recent = np.zeros((-(-size // 8), 8), np.uint8), {}
    for number, (place, mask) in enumerate(zip(places, stream.read(len(places)), strict=True)):
        if mask:
            out[place] = [stream.read(1)[0] if mask >> bit & 1 else 0 for bit in range(8)]
        else:
            out[place] = recent[stream.read(1)[0]]
        recent[number % 256] = out[place]
    return out.ravel()[:size]


def apply_plainly(delta, base):
    stream, lines = io.BytesIO(delta), -(-len(base) // 64)
    bitmap = thicken(stream.read(-(-lines // 64)), stream, lines)
    frame = base ^ thicken(bitmap, stream, len(base))
    assert not stream.read()
    return frame


@given(st.integers(0, 2**32), SIZES)
def test_others_can_read_what_it_writes(seed, size):
    frames = film(seed, size)
    for number, (stored, is_delta) in enumerate(stored_forms(frames)):
        if is_delta:
            stored = apply_plainly(stored, frames[number - 1]).tobytes()
        elif len(stored) < size:
            stored = lz4.decompress(stored, size)
        assert stored == frames[number].tobytes()


def test_those_films_take_every_form():
    forms = [form for seed in range(20) for form in stored_forms(film(seed, 1000))]
    assert len({(is_delta, len(stored) == 1000) for stored, is_delta in forms}) == 3


@given(st.integers(0, 2**32), SIZES, st.sampled_from(["default", "high_compression"]))
def test_it_reads_the_blocks_of_the_lz4_package(seed, size, mode):
    frame = scene(np.random.default_rng(seed), size).tobytes()
    block = lz4.compress(frame, mode, store_size=False)
    assert decode_frame(min(frame, block, key=len), size) == frame


@given(st.integers(0, 2**32), SIZES)
def test_damaged_bytes_give_an_error_or_a_frame_and_cut_ones_an_error(seed, size):
    frames, rng = film(seed, size), np.random.default_rng(seed)
    for number, (stored, is_delta) in enumerate(stored_forms(frames)):
        base = frames[number - 1].tobytes() if is_delta else None
        for _ in range(20):
            damaged = np.frombuffer(stored, np.uint8).copy()
            places = (len(stored) ** rng.random(3)).astype(int) - 1
            damaged[places] = rng.choice([0, 15, 240, 255, rng.integers(256)], 3)
            with contextlib.suppress(ValueError):
                assert len(decode_frame(damaged.tobytes(), size, base)) == size
            if len(stored) < size:
                with pytest.raises(ValueError, match="frame"):
                    decode_frame(stored[: rng.integers(len(stored))], size, base)
