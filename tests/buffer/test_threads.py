"""Writers, samplers and savers at once. Every value says which row it belongs to."""

import contextlib
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

DEPTH = 2


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def observation(number, width):
    return np.arange(number, number + DEPTH, dtype=np.int32)[:, None].repeat(width, 1)


def add_step(buffer, env, step):
    number, width = 10_000_000 * env + step, buffer.fields["obs"].shape[1]
    obs, next_obs = observation(number, width), observation(number + 1, width)
    buffer.add(obs, number, 1, next_obs, step % 7 == 6, env=env)


def assert_whole(batch):
    """With gamma 1 the reward is the number of steps taken."""
    frames = batch.action[:, None, None] + np.arange(DEPTH)[:, None]
    assert (batch.obs == frames).all()
    assert (batch.next_obs == frames + batch.reward.astype(int)[:, None, None]).all()


@contextlib.contextmanager
def written_by_two_threads(width):
    obs = Field((DEPTH, width), "int32")
    buffer = ReplayBuffer(12, obs, Field((), "int64"), num_envs=2, frame_stack=DEPTH, alpha=1)
    stop = threading.Event()
    add_step(buffer, 0, 0)

    def write(env):
        step = 0
        while not stop.is_set():
            step += 1
            add_step(buffer, env, step)
        return step

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, env) for env in range(2)]
        try:
            yield buffer
        finally:
            stop.set()
        assert 1 + sum(writer.result() for writer in writers) == buffer.stats()["added"]


@pytest.mark.parametrize("width", [4, 40_000], ids=["inside the lock", "outside it"])
def test_no_sample_is_torn(width):
    def sample(buffer):
        for _ in range(150):
            batch = buffer.sample(6, n_step=3, gamma=1)
            assert_whole(batch)
            buffer.update_priorities(batch.ids, batch.reward)
            clips = buffer.sample_sequences(3, 2, pad=True)
            assert (clips.obs[:, 1:, 0] == (clips.action + clips.mask)[..., None]).all()

    with written_by_two_threads(width) as buffer, ThreadPoolExecutor() as pool:
        list(pool.map(sample, [buffer, buffer]))


def test_a_checkpoint_is_one_moment():
    with written_by_two_threads(40_000) as buffer:
        for _ in range(30):
            saved = pickle.loads(pickle.dumps(buffer))
            assert_whole(saved.get(saved.ids(), n_step=3, gamma=1))
            buffer.relabel(lambda batch: batch.reward)


def test_closing_during_use_is_an_error_and_no_crash():
    buffer = ReplayBuffer(12, Field((DEPTH, 40_000), "int32"), Field((), "int64"))
    add_step(buffer, 0, 0)
    started = threading.Event()

    def sample():
        while True:
            assert_whole(buffer.sample(32))
            started.set()

    with ThreadPoolExecutor() as pool:
        sampler = pool.submit(sample)
        started.wait(30)
        buffer.close()
        with pytest.raises(ValueError, match="closed"):
            sampler.result()
