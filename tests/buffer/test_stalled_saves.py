"""A background save whose disk stalls reads ahead, so that a full buffer still takes rows."""

import contextlib
import threading
from unittest import mock

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer
from replaymem._buffer import stalls
from replaymem.checkpoint.scattering import ScatteringWriter

from ..support.redis_server import wait_until
from ..support.saves import contents, save_held_at, started

ROWS, ENVS, FRAME_BYTES = 1200, 4, 10_000  # three blocks


def play(buffer, rows):
    rng = np.random.default_rng(buffer.stats()["added"])
    obs = rng.integers(256, size=(ENVS, FRAME_BYTES), dtype=np.uint8)
    for step in range(rows // ENVS):
        before, obs = obs, rng.integers(256, size=obs.shape, dtype=np.uint8)
        flags = rng.random((2, ENVS)) < 0.01
        buffer.add_vector(before, [step] * ENVS, rng.random(ENVS), obs, *flags)
        buffer.update(buffer.sample_ids(4)[0], reward=rng.random(4))


def full_buffer(**options):
    fields = Field(FRAME_BYTES, "uint8"), Field((), "int64")
    play(buffer := ReplayBuffer(ROWS, *fields, num_envs=ENVS, **options), ROWS + 100)
    return buffer


@contextlib.contextmanager
def stalled_save(buffer, path):
    """Its first write lasts as long as the block. Gives the future."""
    with save_held_at(ScatteringWriter, "_scatter", buffer, path) as (future, _):
        yield future
    assert "replaymem-read-ahead" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("rows", [ROWS // 2, 2 * ROWS])
@pytest.mark.parametrize(
    "options", [{}, {"compress": True}, pytest.param({"shared": True}, marks=pytest.mark.linux)]
)
def test_adds_go_on_and_the_file_keeps_its_instant(tmp_path, rows, options):
    expected = contents(buffer := full_buffer(**options))
    with stalled_save(buffer, tmp_path / "saved") as future:
        (player := started(play, buffer, rows)).join(60)
        assert not player.is_alive()
    future.result()
    assert contents(ReplayBuffer.load(tmp_path / "saved")) == expected


def test_they_wait_once_the_room_is_full(tmp_path):
    expected = contents(buffer := full_buffer())
    with mock.patch.object(stalls, "_ROOM_BYTES", 1), stalled_save(buffer, tmp_path / "saved"):
        (player := started(play, buffer, ROWS)).join(1)
        assert player.is_alive()
    player.join(60)
    assert contents(ReplayBuffer.load(tmp_path / "saved")) == expected


def test_a_failure_to_read_ahead_fails_the_save(tmp_path):
    buffer = full_buffer()
    with (
        mock.patch.object(stalls._Reader, "_keep_next", side_effect=MemoryError) as keep_next,
        stalled_save(buffer, tmp_path / "saved") as future,
    ):
        player = started(play, buffer, ROWS)
        wait_until(lambda: keep_next.called)
    player.join(60)
    assert isinstance(future.exception(), MemoryError)
    assert (player.is_alive(), list(tmp_path.iterdir())) == (False, [])
