"""The behaviour that programs written for the old `replay_memory` module rely on."""

import json
from collections import Counter, deque
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from tqdm import tqdm

import replaymem
from benchmarks.workloads.numpy_memory import NumpyMemory
from replaymem.compat.replay_memory import Batch, ReplayMemory

from ..support.helpers import assert_identical, contents, numbered_episode


@pytest.fixture
def memory():
    memory = ReplayMemory(8, (2,), 2)
    memory.add_episode(*numbered_episode(10, 5))
    return memory


def test_the_compat_module_offers_the_same_classes():
    assert (Batch, ReplayMemory) == (replaymem.Batch, replaymem.ReplayMemory)
    assert Batch._fields == ("state_1", "action", "reward", "terminal_mask", "state_2")


def test_the_oldest_rows_are_overwritten():
    memory = ReplayMemory(3, (), 1, load_factor=2)
    memory.add_episode(0, [(0, reward, 0) for reward in (18, 28, 38, 48)])
    memory.add_episode(0, [(0, reward, 0) for reward in (68, 78, 88)])
    assert memory.reward.ravel().tolist() == [88, 68, 78]
    assert memory.terminal_mask.ravel().tolist() == [0, 1, 1]
    assert memory.stats == Counter({">add_episode": 2, ">add": 7, "cache_evicted_s2": 1})


@pytest.mark.parametrize("shape", [(2, 2, 7), (50, 50, 3, 1, 2)])
def test_a_seeded_run_equals_the_reference_past_several_wraps(shape):
    def run(memory):
        np.random.seed(3)
        for _ in range(120):
            states = np.random.rand(np.random.randint(2, 12), *shape).astype(np.float32)
            steps = [(np.random.rand(1, 2), np.random.rand(), state) for state in states[1:]]
            memory.add_episode(states[0], steps)
            yield [*memory.batch(32), memory.state_1_idx.copy(), memory.state_2_idx.copy()]

    ours, reference = ReplayMemory(100, shape, 2), NumpyMemory(100, shape, 2)
    for actual, expected in zip(list(run(ours)), run(reference), strict=True):
        for got, wanted in zip(actual, expected, strict=True):
            assert_identical(got, wanted)
    assert ours.stats == reference.stats
    assert ours.stats[">add"] > 500


@pytest.mark.parametrize("steps", [1, 2])
def test_short_episodes_never_run_out_of_slots(steps):
    memory = ReplayMemory(1000, (2,), 1, dtype="float32")
    for episode in range(3000):
        memory.add_episode(*numbered_episode(10 * episode, steps))
    batch = memory.batch(idxs=np.arange(1000))
    assert (batch.state_1 == batch.reward).all()
    assert (batch.state_2 == batch.reward + 1).all()
    assert len(memory.state) > memory.state_buffer_size == 1500


@pytest.mark.parametrize("generator", [np.random.MT19937, np.random.PCG64, np.random.Philox])
@pytest.mark.parametrize("size", [1, 2, 3, 64, 65])
def test_indexes_are_those_of_randint(generator, size):
    memory = ReplayMemory(100, (2,), 1)
    memory.add_episode(*numbered_episode(0, size))
    original = np.random.get_bit_generator()
    try:
        draws = []
        for draw in [memory.random_indexes, lambda n: np.random.randint(0, size, n)]:
            np.random.set_bit_generator(generator(5))
            draws.append([draw(n) for n in [1, 0, 301, (2, 3), None, np.int8(4)]])
            draws[-1].append(np.random.random())
    finally:
        np.random.set_bit_generator(original)
    for got, wanted in zip(*draws, strict=True):
        assert type(got) is type(wanted)
        assert_identical(got, wanted)


@pytest.mark.parametrize("size", [None, 4, (2, 3)])
def test_an_empty_memory_gives_zero_rows(size):
    memory = ReplayMemory(4, (2, 3), 5)
    assert memory.random_indexes() == []
    assert memory.current_stats() == {"free_slots": 6}
    shapes = [array.shape for array in memory.batch(size)]
    assert shapes == [(0, 2, 3), (0, 5), (0, 1), (0, 1), (0, 2, 3)]


def test_given_positions_count_from_the_end_when_negative(memory):
    assert memory.batch(idxs=[4, 0, -8]).reward.ravel().tolist() == [14, 10, 10]
    assert memory.batch(idxs=np.uint8(3)).state_2.tolist() == [14, 14]


def test_stats_are_live_and_ready_for_json(memory):
    stats = memory.stats
    memory.batch(2)
    assert stats[">batch"] == 1
    expected = {">add_episode": 1, ">add": 5, ">batch": 1, "free_slots": 6}
    assert json.loads(json.dumps(memory.current_stats())) == expected


def test_writes_to_the_views_reach_batches(memory):
    memory.reward *= 2
    memory.action[1] = [7, 8]
    memory.terminal_mask = 0.5
    memory.state[memory.state_2_idx[1]] = 99
    assert [part.tolist() for part in memory.batch(idxs=1)] == [
        [11, 11], [7, 8], [22], [0.5], [99, 99]
    ]  # fmt: skip


def test_a_view_outlives_its_memory():
    memory = ReplayMemory(4, (2,), 1)
    memory.add_episode(*numbered_episode(3, 1))
    state = memory.state
    del memory
    assert state[:2].tolist() == [[3, 3], [4, 4]]


def test_dump_prints_when_no_slot_is_free(capsys):
    memory = ReplayMemory(2, (2,), 1)
    memory.dump()
    assert "state free slots 0-2" in capsys.readouterr().out
    memory.add_episode(*numbered_episode(5, 2))
    memory.dump()
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == ["insert 0", "full? True", "state free slots none"]
    assert [line.split(", ")[2] for line in lines[3:]] == ["reward 5.0", "reward 6.0"]


@pytest.mark.parametrize(
    "value",
    [3, True, 2.5, np.float16(2), np.array(4), Fraction(1, 4), 2**70, [1, np.nan], (np.inf, 0),
     range(2), np.ones((1, 1, 2)), np.broadcast_to(np.float32(2), (2,)), np.array([5]),
     np.array([1, 2], object), np.array([1, 2], np.longdouble), np.ma.array([1.0, 2.0]),
     np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.float32, offset=1)],
    ids=repr,
)  # fmt: skip
def test_inputs_are_read_as_numpy_assignment_reads_them(value):
    memory = ReplayMemory(1, (2,), 2, dtype="float32")
    memory.add_episode(value, [(value, np.ones((1, 1)), value)])
    expected = np.empty((1, 2), np.float32)
    expected[0] = value
    batch = memory.batch(1)
    for got in [batch.state_1, batch.action, batch.state_2]:
        assert_identical(got, expected)


@pytest.mark.parametrize("wrap", [iter, partial(tqdm, total=3, disable=True)])
def test_a_lazy_episode_may_reuse_one_array(memory, wrap):
    state = np.zeros(2)

    def steps():
        for _ in range(3):
            state[:] += 1
            yield 0, 0, state

    memory.add_episode(state, wrap(steps()))
    assert memory.batch(idxs=[5, 6, 7]).state_1[:, 0].tolist() == [0, 1, 2]


def test_states_may_be_views_of_the_memory_itself():
    memory = ReplayMemory(2, (2,), 1)
    memory.add_episode(*numbered_episode(1, 2))
    memory.add_episode(memory.state[2], deque([(0, 0, memory.state[1]), (0, 0, memory.state[0])]))
    batch = memory.batch(idxs=[0, 1])
    assert (batch.state_1[:, 0].tolist(), batch.state_2[:, 0].tolist()) == ([3, 2], [2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda memory: memory.add_episode(0, [(0, 0, 1), (0, 0, 70000)]), "step 1: state.*dtype="),
        (lambda memory: memory.add_episode(70000, [(0, 0, 1)]), "initial_state.*dtype="),
        (lambda memory: memory.add_episode(0, [(0, 1e39, 1)]), "reward.*too large for float32$"),
        (lambda memory: memory.add_episode(0, [(1e39, 0, 1)]), "action.*too large for float32$"),
        (lambda memory: setattr(memory, "state", 70000), "70000, which float16 cannot hold"),
    ],
)
def test_a_finite_value_is_never_stored_as_infinity(memory, call, message):
    before = contents(memory)
    with pytest.raises(ValueError, match=message):
        call(memory)
    assert contents(memory) == before


def test_a_subclass_can_choose_the_rows():
    class Newest(ReplayMemory):
        def random_indexes(self, n=1):
            return [self.insert - 1] * n

    memory = Newest(8, (2,), 1)
    memory.add_episode(*numbered_episode(0, 4))
    assert memory.batch(2).reward.tolist() == [[3], [3]]


def test_its_buffer_can_be_seeded_and_has_no_episode_to_end():
    memory, drawn = ReplayMemory(99, (2,), 1), []
    memory.add_episode(*numbered_episode(0, 99))
    for env in [None, 0]:
        memory.buffer.end_episode(env)
        memory.buffer.seed(3)
        drawn.append(memory.buffer.sample(9, n_step=2).next_obs.tolist())
    assert drawn[0] == drawn[1]
