import pickle
import threading

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, set_threads
from replaymem.integrations.gymnasium import Record

from ..support.helpers import assert_identical
from .test_checkpoint import forge


def frames_buffer(capacity, **options):
    return ReplayBuffer(capacity, Field((5000,), "uint8"), Field((), "int64"), **options)


def test_noise_is_stored_whole_and_capacity_still_counts_transitions():
    noise = np.random.default_rng(0).integers(256, size=(201, 5000), dtype=np.uint8)
    buffer = frames_buffer(100, compress=True)
    for step in range(0, 200, 2):  # no state is shared
        buffer.add(noise[step], 0, 0, noise[step + 1], False)
    assert_identical(buffer.get(buffer.ids()).obs, noise[:200:2])
    assert 200 * 5000 < buffer.nbytes < 200 * 5000 * 1.07
    buffer.add_episode(np.zeros((101, 5000)), np.zeros(100), np.zeros(100))
    assert buffer.nbytes < 100 * 200


@pytest.mark.parametrize("threads", [1, 4])
def test_no_frame_is_torn_while_a_writer_laps_the_ring(threads):
    def frame(step):
        values = np.asarray(step)[..., None]
        return (
            (np.arange(5000) ** 2 // 7 + values) * (np.arange(5000) < values * 331 % 5000)
        ) % 251

    buffer, frames = frames_buffer(20, compress=True), frame(np.arange(501)).astype(np.uint8)
    previous, stop = set_threads(threads), threading.Event()

    def write():
        while not stop.is_set():
            buffer.add_episode(frames, np.arange(500), np.zeros(500))

    buffer.add(frames[0], 0, 0, frames[1], True)
    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(150):
            batch = buffer.sample(64)
            assert_identical(batch.next_obs, frames[batch.action + 1])
    finally:
        stop.set()
        writer.join()
        set_threads(previous)


def moving_scene(steps, size=5000):
    """Noise, which only deltas can shrink, with a few bytes changed at each step."""
    rng = np.random.default_rng(0)
    frames = np.tile(rng.integers(256, size=size, dtype=np.uint8), (steps + 1, 1))
    for step in range(1, steps + 1):
        frames[step:, rng.integers(size, size=9)] += 1
    return frames


@pytest.mark.parametrize("depth", [1, 2, 20])
@pytest.mark.parametrize("capacity", [1, 7, 16, 40])
def test_deltas_outlive_the_rows_that_they_depend_on(capacity, depth):
    frames = moving_scene(120 + depth)
    states = np.stack([frames[n : n + 121] for n in range(depth)], axis=1)
    fields = Field(states.shape[1:], "uint8"), Field((), "int64")
    buffer = ReplayBuffer(capacity, *fields, num_envs=2, frame_stack=depth, compress=True)
    for step in range(120):
        for env in range(1 + (step % 3 == 0)):
            n = step // 3 if env else step
            buffer.add(states[n], n, 0, states[n + 1], n == 70, env=env)
        for each in [buffer, pickle.loads(pickle.dumps(buffer))]:
            rows = each.get(each.ids(), n_step=2)
            assert_identical(rows.obs, states[rows.action])
            assert_identical(rows.next_obs, states[rows.action + rows.steps])
            assert each.nbytes == buffer.nbytes
    assert buffer.nbytes < 5500 * (5 + capacity // 8 + depth // 4) + 200 * capacity
    used = buffer.nbytes
    buffer._engine.rebuild()
    assert buffer.nbytes == used


def test_loading_with_compression_makes_deltas_too(tmp_path):
    frames = moving_scene(400)
    (plain := frames_buffer(400)).add_episode(frames, np.arange(400), np.zeros(400))
    plain.save(tmp_path / "saved")
    for capacity in [400, 333]:
        loaded = ReplayBuffer.load(tmp_path / "saved", compress=True, capacity=capacity)
        assert_identical(loaded.get(loaded.ids()).obs, frames[400 - capacity : -1])
        assert loaded.nbytes < 600 * capacity
        loaded.save(tmp_path / "saved")


@pytest.mark.parametrize("changes", [{}, {"compress": False}])
@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: arrays["ages_0"].put(0, 1),
        lambda arrays: arrays["ages_0"].put(3, 0),
        lambda arrays: arrays["ages_0"].put(16, 16),
        lambda arrays: arrays["bases_0"].put(0, 255),
        lambda arrays: arrays["sizes_0"].put([1, 2], [0, arrays["sizes_0"][1:3].sum()]),
        lambda arrays: arrays["packed_0"].put(5000, 255),
    ],
)
def test_frames_that_do_not_follow_from_one_another_are_refused(tmp_path, change, changes):
    buffer = frames_buffer(30, compress=True)
    buffer.add_episode(moving_scene(35), np.arange(35), np.zeros(35))
    buffer.save(path := tmp_path / "saved")
    forge(path, lambda manifest, arrays: change(arrays))
    with pytest.raises(ValueError, match="is damaged"):
        ReplayBuffer.load(path, **changes)


def test_only_a_tracks_oldest_episode_may_depend_on_evicted_frames(tmp_path):
    """The pool has room for no more."""
    buffer, frames = frames_buffer(2, num_envs=2, compress=True), moving_scene(5)
    for step in range(5):
        for env in range(2):
            buffer.add(frames[step], 0, 0, frames[step + 1], False, env=env)
    buffer.save(path := tmp_path / "saved")
    forge(path, lambda manifest, arrays: arrays["episode_track"].fill(1))
    with pytest.raises(ValueError, match="do not follow from one another"):
        ReplayBuffer.load(path)


def test_the_most_fields_can_all_be_compressed():
    buffer = ReplayBuffer(2, (Field(256, "uint8"),) * 256, Field((), "int8"), compress=True)
    buffer.add((np.zeros(256),) * 256, 0, 0, (np.ones(256),) * 256, False)
    assert 0 < pickle.loads(pickle.dumps(buffer)).nbytes == buffer.nbytes


@pytest.mark.parametrize("game", ["pong", "breakout", "seaquest"])
def test_real_frames_come_back_exactly_from_under_400_bytes(extra, game, tmp_path):
    envs = extra("ale_py.vector_env").AtariVectorEnv(game, 2)
    small, plain = (ReplayBuffer.for_env(envs, 1500, compress=c) for c in [True, False])
    envs = Record(Record(envs, small), plain)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(900):
        envs.step(envs.action_space.sample())
    small.save(tmp_path / "saved")
    assert max(small.nbytes, (tmp_path / "saved").stat().st_size) < 400 * len(small)
    got, expected = (
        b.get(b.ids(), n_step=2) for b in [ReplayBuffer.load(tmp_path / "saved"), plain]
    )
    assert_identical(got.obs, expected.obs)
    assert_identical(got.next_obs, expected.next_obs)
