import threading

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, set_threads
from replaymem.integrations.gymnasium import Record

from ..support.helpers import assert_identical


def frames_buffer(capacity, **options):
    return ReplayBuffer(capacity, Field((5000,), "uint8"), Field((), "int64"), **options)


def test_noise_is_stored_whole_and_capacity_still_counts_transitions():
    noise = np.random.default_rng(0).integers(256, size=(201, 5000), dtype=np.uint8)
    buffer = frames_buffer(100, compress=True)
    for step in range(0, 200, 2):  # no state is shared
        buffer.add(noise[step], 0, 0, noise[step + 1], False)
    assert_identical(buffer.get(buffer.ids()).obs, noise[:200:2])
    assert 200 * 5000 < buffer.nbytes < 200 * 5000 * 1.1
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


@pytest.mark.parametrize("game", ["pong", "breakout", "seaquest"])
def test_real_frames_come_back_exactly_from_under_1000_bytes(extra, game, tmp_path):
    envs = extra("ale_py.vector_env").AtariVectorEnv(game, 2)
    small, plain = (ReplayBuffer.for_env(envs, 1500, compress=c) for c in [True, False])
    envs = Record(Record(envs, small), plain)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(900):
        envs.step(envs.action_space.sample())
    small.save(tmp_path / "saved")
    assert max(small.nbytes, (tmp_path / "saved").stat().st_size) < 1000 * len(small)
    got, expected = (
        b.get(b.ids(), n_step=2) for b in [ReplayBuffer.load(tmp_path / "saved"), plain]
    )
    assert_identical(got.obs, expected.obs)
    assert_identical(got.next_obs, expected.next_obs)
