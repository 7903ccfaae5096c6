"""`ReplayMemory` against the plain NumPy reference, under any sequence of calls."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from benchmarks.workloads.numpy_memory import NumpyMemory
from replaymem import ReplayMemory

from ..support.helpers import assert_identical, numbered_episode
from ..support.machines import only_if

SPELLINGS = {
    "float32": lambda state: state,
    "float64": lambda state: state.astype(np.float64),
    "float16": lambda state: state.astype(np.float16),
    "integer": lambda state: state.astype(np.int16),
    "swapped": lambda state: state.astype(">f4"),
    "list": lambda state: state.tolist(),
    "strided": lambda state: np.stack([state, -state], axis=-1)[..., 0],
    "leading axis": lambda state: state[np.newaxis],
    "scalar": lambda state: float(state.flat[0]),
}
LARGEST_NUMBER = 2000  # float16 counts exactly up to 2048


class MemoryMachine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 12),
        shape=st.sampled_from([(), (1,), (3,), (2, 5), (3, 50)]),
        action_dim=st.integers(1, 3),
        load_factor=st.sampled_from([1.5, 1.7, 2, 3.5]),
        dtype=st.sampled_from(["float16", "float32", "int16"]),
    )
    def build(self, capacity, shape, action_dim, load_factor, dtype):
        self.memory = ReplayMemory(capacity, shape, action_dim, load_factor, dtype=dtype)
        self.reference = NumpyMemory(capacity, shape, action_dim, load_factor, dtype)
        self.shape, self.number, self.first_ids = shape, 0, []

    def episode(self, steps):
        first = self.number if self.number + steps < LARGEST_NUMBER else 0
        self.number = first + steps + 1
        return numbered_episode(first, steps, self.shape)

    @rule(
        steps=st.one_of(st.just(1), st.integers(1, 4), st.integers(5, 40)),
        spelling=st.sampled_from(list(SPELLINGS)),
    )
    def add(self, steps, spelling):
        spell = SPELLINGS[spelling]
        initial, sequence = self.episode(steps)
        self.memory.add_episode(spell(initial), [(a, r, spell(s)) for a, r, s in sequence])
        self.reference.add_episode(initial, sequence)
        self.first_ids += [len(self.first_ids)] * steps

    @rule(
        steps=st.integers(1, 20),
        where=st.integers(0, 19),
        field=st.integers(0, 2),
        bad=st.sampled_from([np.zeros((7, 7)), "text", None, [[1], [2, 3]], {}]),
    )
    def refused_add(self, steps, where, field, bad):
        initial, sequence = self.episode(steps)
        where %= steps
        sequence[where] = [bad if n == field else value for n, value in enumerate(sequence[where])]
        name = ["action", "reward", "state"][field]
        with pytest.raises(ValueError, match=f"step {where}: {name}"):
            self.memory.add_episode(initial, sequence)

    @only_if(lambda self: self.reference.size())
    @rule(
        size=st.one_of(st.none(), st.integers(0, 40), st.just((2, 3))),
        seed=st.integers(0, 2**32 - 1),
    )
    def batch(self, size, seed):
        np.random.seed(seed)
        actual, actual_next = self.memory.batch(size), np.random.random()
        np.random.seed(seed)
        expected, expected_next = self.reference.batch(size), np.random.random()
        assert actual_next == expected_next
        for got, wanted in zip(actual, expected, strict=True):
            assert_identical(got, wanted)

    @only_if(lambda self: self.reference.size())
    @rule(row=st.integers(0, 11), mask=st.sampled_from([0, 1, 0.5]))
    def write_mask(self, row, mask):
        row %= self.reference.size()
        self.memory.terminal_mask[row] = self.reference.terminal_mask[row] = mask

    @rule(deep=st.booleans())
    def clone(self, deep):
        memory = self.memory
        self.memory = copy.deepcopy(memory) if deep else pickle.loads(pickle.dumps(memory))

    @invariant()
    def matches_the_reference(self):
        memory, reference = self.memory, self.reference
        assert memory.size() == reference.size()
        assert (memory.insert, memory.full) == (reference.insert, reference.full)
        assert memory.state_free_slots == list(reference.free)
        assert memory.current_stats() == {**reference.stats, "free_slots": len(reference.free)}
        assert_identical(memory.state, reference.state[: reference.slot_count])
        for name in ["state_1_idx", "state_2_idx", "action", "reward", "terminal_mask"]:
            assert_identical(getattr(memory, name), getattr(reference, name))

    @invariant()
    def each_slot_is_free_or_used_once(self):
        size = self.memory.size()
        ends = self.memory.state_2_idx[:size][self.reference.ends_episode[:size]]
        slots = [*self.memory.state_1_idx[:size], *ends, *self.memory.state_free_slots]
        assert sorted(slots) == list(range(len(self.memory.state)))

    @invariant()
    def its_buffer_knows_the_episodes(self):
        ids = self.memory.buffer.ids()
        where = self.memory.buffer.locate(ids)
        assert where.episode.tolist() == [self.first_ids[id] for id in ids]
        assert (where.step == ids - where.episode).all()

    @invariant()
    def states_describe_their_rows(self):
        memory = self.memory
        for row in range(memory.size()):
            assert (memory.state[memory.state_1_idx[row]] == memory.reward[row, 0]).all()
            assert (memory.state[memory.state_2_idx[row]] == memory.reward[row, 0] + 1).all()


TestMemoryMachine = pytest.mark.hypothesis(MemoryMachine.TestCase)
