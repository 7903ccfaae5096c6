import copy
import pickle

import numpy as np
import pytest

from replaymem import ReplayMemory

from ..support.helpers import assert_identical, contents, numbered_episode


class Tagged(ReplayMemory):
    __slots__ = ("colour",)

    def __init__(self, tag):
        super().__init__(4, (2,), 1)
        self.tag, self.colour, self.itself = tag, "red", self


def wrapped_memory():
    memory = ReplayMemory(5, (2,), 1)
    for first, steps in [(0, 3), (10, 1), (20, 3)]:
        memory.add_episode(*numbered_episode(first, steps))
    return memory


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_subclass_keeps_its_attributes(protocol):
    clone = pickle.loads(pickle.dumps(Tagged("a"), protocol))
    assert (type(clone), clone.tag, clone.colour, clone.itself) == (Tagged, "a", "red", clone)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(clone):
    memory = wrapped_memory()
    before = contents(memory)
    clone(memory).add_episode(*numbered_episode(50, 4))
    assert contents(memory) == before


@pytest.mark.parametrize(("version", "first_id"), [(1, 2), (2, 0)])
def test_every_format_still_opens(data, version, first_id):
    memory = pickle.loads((data / f"memory_format_{version}.pickle").read_bytes())
    assert memory.buffer.locate(range(2, 7)).episode.tolist() == [first_id, 3, 4, 4, 4]
    expected = wrapped_memory()
    for each in [memory, expected]:
        each.add_episode(*numbered_episode(30, 2))
    assert memory.current_stats() == expected.current_stats()
    assert memory.state_free_slots == expected.state_free_slots
    for got, wanted in zip(memory.batch(idxs=range(5)), expected.batch(idxs=range(5)), strict=True):
        assert_identical(got, wanted)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("version", lambda value: 3),
        ("oldest_step", lambda value: 3),
        ("known_from", lambda value: 99),
        ("buffer_size", lambda value: 2**40),
        ("state_buffer_size", lambda value: 2**40),
        ("steps_added", lambda value: value - 1),
        ("state", lambda value: value[:-1]),
        ("state", lambda value: value.astype(object)),
        ("slots", lambda value: value + 1000),
        ("slots", lambda value: value[:, ::-1]),
        ("continues", np.ones_like),
        ("freed_slots", lambda value: [*value, 0]),
        ("reward", lambda value: value[:1]),
        ("stats", lambda value: None),
        ("random_state", lambda value: {**value, "words": [0] * 4}),
    ],
)
def test_a_damaged_state_is_refused(key, damage):
    memory = wrapped_memory()
    before = contents(memory)
    state = memory.__getstate__()
    (inner,) = state.values()
    inner[key] = damage(inner[key])
    with pytest.raises(ValueError, match="pickled"):
        memory.__setstate__(state)
    assert contents(memory) == before
