"""Changing options as a checkpoint is loaded, beyond what the state machine covers."""

import pickle
import tracemalloc

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

from ..support.buffer_model import as_bytes
from ..support.helpers import scalar_buffer, walk


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("compress", [False, True])
def test_a_buffer_of_many_chunks_keeps_its_newest_rows_and_goes_on(tmp_path, saved, compress):
    fields, rng = (Field((3, 2000), "uint8"), Field((), "int64")), np.random.default_rng(0)
    options = {"num_envs": 4, "frame_stack": 3}
    large = ReplayBuffer(1500, *fields, **options, compress=saved)
    small = ReplayBuffer(700, *fields, **options, compress=compress)
    obs = np.zeros((4, 3, 2000), np.uint8)

    def play(buffers, steps):
        for step in range(steps):
            env, before = min(rng.integers(7), 3), obs.copy()
            frame = rng.integers(256, size=2000) * (np.arange(2000) < step * 37 % 2500)
            obs[env] = [*before[env, 1:], frame]
            for buffer in buffers:
                buffer.add(before[env], step, step, obs[env], step % 97 == 0, env=env)

    play([large, small], 2000)
    large.save(tmp_path / "saved")
    loaded = ReplayBuffer.load(tmp_path / "saved", capacity=700, compress=compress)
    small.end_episode()
    for _ in range(2):
        found, expected = (
            (each.take(small.ids()).as_dict(), each.locate(each.ids()).as_dict())
            for each in [loaded, small]
        )
        assert (as_bytes(found), loaded.nbytes) == (as_bytes(expected), small.nbytes)
        play([loaded, small], 400)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_can_be_changed(data, version):
    path = data / f"compressed_format_{version}.npz"
    whole = ReplayBuffer.load(path)
    changed = ReplayBuffer.load(path, capacity=3, alpha=None, num_envs=2, compress=False)
    assert changed.ids().tolist() == [10, 11, 12]
    found, expected = (each.get([10, 11, 12], 2).as_dict() for each in [changed, whole])
    assert as_bytes(found) == as_bytes(expected)


def test_rows_keep_their_environments_when_fewer_go_on(tmp_path):
    walk(buffer := scalar_buffer(num_envs=3), range(3), env=2)
    buffer.save(tmp_path / "saved")
    loaded = pickle.loads(pickle.dumps(ReplayBuffer.load(tmp_path / "saved", num_envs=1)))
    assert (loaded.num_envs, loaded.locate([0, 1]).env.tolist()) == (1, [2, 2])
    with pytest.raises(ValueError, match="env must be at most 0"):
        walk(loaded, range(2), env=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 0}, "^capacity must be at least 1"),
        ({"alpha": -1}, "^alpha must be"),
        ({"num_envs": 1.5}, "^num_envs must be an integer"),
        ({"compress": "yes"}, "^compress must be True or False"),
        ({"limit": 3}, "^limit must be a RateLimit"),
        ({"alpha": 40}, "^cannot load .* to the power alpha=40"),
        ({"capacity": 10**9}, "^cannot load .* could need 4,000,000,002 frames"),
    ],
)
def test_a_bad_option_is_not_blamed_on_the_file(tmp_path, changes, message):
    buffer = ReplayBuffer(9, Field((2,), "int8"), Field((), "int8"), frame_stack=2, alpha=1)
    buffer.add([0, 0], 0, 0, [0, 1], False, priority=1e9)
    buffer.save(tmp_path / "saved")
    with pytest.raises((TypeError, ValueError), match=message):
        ReplayBuffer.load(tmp_path / "saved", **changes)


def test_the_rows_that_are_dropped_never_take_memory(tmp_path):
    buffer = ReplayBuffer(99, Field(1 << 20, "uint8"), Field((), "int8"))
    buffer.add_episode(np.ones((100, 1 << 20), np.uint8), np.ones(99), np.ones(99))
    buffer.save(tmp_path / "saved")
    tracemalloc.start()
    loaded = ReplayBuffer.load(tmp_path / "saved", capacity=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + loaded.nbytes < 15 << 20
