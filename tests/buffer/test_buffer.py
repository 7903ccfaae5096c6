"""The rest of `ReplayBuffer`: dtypes, batches, relabelling, closing and `memory.buffer`."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, ReplayMemory
from replaymem._core.values.columns import can_widen

from ..support.helpers import assert_identical, numbered_episode, pairs, scalar_buffer, walk

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdFD"]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("store", "dtype"),
    [(a, b) for a, b in itertools.product(DTYPES, repeat=2) if a == b or can_widen(a, b)],
    ids=str,
)
def test_every_stored_dtype_comes_back_as_numpy_widens_it(store, dtype):
    count = (1 << 16) + 3
    if store.itemsize == 2:
        values = np.arange(count).astype(np.uint16).view(store)
    else:
        values = np.frombuffer(np.random.default_rng(0).bytes(count * store.itemsize), store)
    values = values.view(np.uint8) % 2 == 1 if store.kind == "b" else values
    field = Field(count, dtype, store)
    buffer = ReplayBuffer(1, field, field)
    buffer.add(values, values, 0, values, False)
    batch, known = buffer.sample(1), ~np.isnan(values)
    assert np.can_cast(store, dtype)
    for got in [batch.obs[0], batch.action[0]]:
        assert_identical(got[known], values[known].astype(dtype))
        assert np.isnan(got[~known]).all()


def test_every_size_of_value_is_copied_whole():
    rng = np.random.default_rng(0)
    for size in [*range(330), 2047, 2048, 2049]:
        buffer = ReplayBuffer(3, Field(size, "uint8"), Field(size, "uint8"))
        obs, actions = rng.integers(0, 256, (2, 4, size), np.uint8)
        buffer.add_episode(obs, actions[:3], [0, 0, 0])
        batch = pickle.loads(pickle.dumps(buffer)).get([2, 0, 1])
        assert_identical(batch.next_obs, obs[[3, 1, 2]])
        assert_identical(batch.action, actions[[2, 0, 1]])


def test_a_batch_has_the_promised_dtypes_even_when_empty():
    buffer = scalar_buffer()
    walk(buffer, range(3))
    dtypes = {"reward": "f4", "terminated": "?", "truncated": "?", "discount": "f4", "weight": "f4"}
    for batch, size in [(buffer.sample(5), 5), (buffer.sample(0), 0), (buffer.get([]), 0)]:
        assert batch.extras == {}
        for name, dtype in {**dtypes, "ids": "i8"}.items():
            assert (getattr(batch, name).dtype, getattr(batch, name).shape) == (dtype, (size,))
    assert buffer.sample_sequences(0, 2).obs.shape == (0, 3)


def test_out_is_filled_in_place():
    buffer = scalar_buffer(100)
    walk(buffer, range(101))
    batch = buffer.sample(20)
    obs, before = batch.obs, batch.obs.copy()
    assert buffer.sample(20, out=batch) is batch
    assert batch.obs is obs
    assert (obs == batch.ids).all()
    assert (obs != before).any()


def test_tensors_share_the_batchs_memory(extra):
    torch = extra("torch")
    obs = {"a": (Field(2, "float32"),)}
    buffer = ReplayBuffer(4, obs, Field((), "int64"), extras={"b": Field((), "float16")})
    buffer.add({"a": ([1, 2],)}, 3, 4, {"a": ([5, 6],)}, True, extras={"b": 7})
    for batch in [buffer.sample(2), buffer.sample_sequences(2, 1)]:
        tensors = batch.torch()
        assert type(tensors) is type(batch)
        assert tensors.obs["a"][0].data_ptr() == batch.obs["a"][0].ctypes.data
        assert (tensors.terminated.dtype, tensors.extras["b"].dtype) == (torch.bool, torch.float16)
        assert batch.torch("meta").reward.device.type == "meta"


def test_relabel_covers_every_chunk_or_nothing():
    buffer = scalar_buffer(10_000)
    buffer.add_episode(np.arange(12_001), np.zeros(12_000), np.ones(12_000))
    with pytest.raises(ValueError, match="finite"):
        buffer.relabel(lambda batch: np.where(batch.ids == 11_999, np.nan, 0))
    assert (buffer.get(buffer.ids()).reward == 1).all()
    buffer.relabel(lambda batch: batch.obs + batch.reward)
    assert buffer.get(buffer.ids()).reward.tolist() == list(range(2001, 12_001))


def test_rows_added_during_a_relabel_keep_their_rewards():
    buffer = scalar_buffer(4)
    walk(buffer, range(5))

    def meddle(batch):
        walk(buffer, [4, 5, 6], [-1, -1])
        return batch.obs

    buffer.relabel(meddle)
    assert buffer.get(buffer.ids()).reward.tolist() == [2, 3, -1, -1]


def test_rows_evicted_during_a_relabel_are_passed_over_and_are_no_stale_updates():
    buffer = scalar_buffer(10_000)
    buffer.add_episode(np.arange(10_001), np.zeros(10_000), np.ones(10_000))

    def meddle(batch):
        if batch.ids[0] == 0:
            buffer.add_episode(np.arange(6001), np.zeros(6000), np.ones(6000))
        return -batch.ids

    buffer.relabel(meddle)
    assert buffer.get(buffer.ids()).reward.tolist() == [*range(-6000, -10_000, -1), *[1] * 6000]
    assert buffer.stats()["stale_updates"] == 0


def test_nbytes_counts_each_frame_once():
    buffer = ReplayBuffer(10**6, Field((4, 84, 84), "uint8"), Field((), "int8"), frame_stack=4)
    assert buffer.nbytes == 0
    buffer.add_episode(np.zeros((501, 4, 84, 84), np.uint8), np.zeros(500), np.zeros(500))
    assert 504 * 84 * 84 < json.loads(json.dumps(buffer.stats()))["nbytes"] < 500 * 7300


def test_ids_go_on_after_clear():
    buffer = scalar_buffer()
    walk(buffer, range(4))
    buffer.clear()
    walk(buffer, [3, 4])
    assert (buffer.ids().tolist(), pairs(buffer)) == ([3], [(3, 4)])


def test_a_closed_buffer_refuses_and_its_batches_live_on():
    with scalar_buffer() as buffer:
        walk(buffer, [7, 8])
        batch = buffer.sample(2)
    buffer.close()
    for call in [buffer.ids, buffer.clear, lambda: len(buffer), lambda: walk(buffer, [1, 2])]:
        with pytest.raises(ValueError, match="closed"):
            call()
    assert (batch.obs.tolist(), repr(buffer)) == ([7, 7], "<ReplayBuffer: closed>")


class TestTheBufferOfAMemory:
    @pytest.fixture
    def memory(self):
        memory = ReplayMemory(6, (2,), 1)
        memory.add_episode(*numbered_episode(10, 4))
        memory.add_episode(*numbered_episode(20, 4))
        return memory

    def test_it_follows_the_memory(self, memory):
        buffer = memory.buffer
        memory.add_episode(*numbered_episode(30, 1))
        batch = buffer.get(buffer.ids(), n_step=2, gamma=1)
        assert batch.reward.tolist() == [13, 41, 43, 45, 23, 30]
        assert batch.terminated.tolist() == [True, False, False, True, True, True]
        buffer.relabel(lambda batch: -batch.reward)
        assert memory.reward.max() == -13

    def test_it_refuses_to_change_the_rows(self, memory):
        buffer, state = memory.buffer, np.zeros(2)
        for call in [
            buffer.clear,
            lambda: buffer.add(state, [0], 0, state, False),
            lambda: buffer.add_vector([state], [[0]], [0], [state], [False], [False]),
            lambda: buffer.add_episode([state, state], [[0]], [0]),
        ]:
            with pytest.raises(ValueError, match="belongs to a ReplayMemory"):
                call()

    def test_it_and_its_checkpoint_see_the_mask(self, memory):
        memory.terminal_mask[[5, 1]] = [[0], [1]]  # ids 5 and 7
        for buffer in [memory.buffer, pickle.loads(pickle.dumps(memory.buffer))]:
            batch = buffer.get([4, 6], n_step=9, gamma=0.5)
            assert (batch.next_obs[:, 0].tolist(), batch.discount.tolist()) == ([22, 24], [0, 0.25])
            assert set(buffer.sample_sequences(99, 2).ids) == {2, 4, 6}

    def test_closing_it_leaves_the_memory_open(self, memory):
        memory.buffer.close()
        assert len(memory.buffer) == memory.size() == 6

    def test_a_copy_of_the_memory_has_its_own(self, memory):
        buffer, clone = memory.buffer, copy.deepcopy(memory)
        clone.add_episode(*numbered_episode(30, 1))
        assert (buffer.ids()[-1], clone.buffer.ids()[-1]) == (7, 8)

    def test_the_global_seed_makes_it_repeatable(self):
        def draw(seed):
            np.random.seed(seed)
            memory = ReplayMemory(50, (2,), 1)
            memory.add_episode(*numbered_episode(0, 50))
            return memory.buffer.sample(20).ids.tolist()

        assert draw(1) == draw(1) != draw(2)
