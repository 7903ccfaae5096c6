"""Bad input names its cause, changes nothing and never crashes."""

import sys

import numpy as np
import pytest

from replaymem import ReplayMemory

from ..support.helpers import contents, numbered_episode, run_python

GOOD_STEP = (0, 0, [1, 2])


@pytest.fixture
def memory():
    """A memory that the test must leave as it found it."""
    memory = ReplayMemory(8, (2,), 2)
    memory.add_episode(*numbered_episode(10, 5))
    before, stream = contents(memory), np.random.get_state()[1:3]
    yield memory
    assert contents(memory) == before
    np.testing.assert_equal(np.random.get_state()[1:3], stream)


@pytest.mark.parametrize("kind", [AssertionError, ValueError])
def test_old_assertions_are_caught_either_way(memory, kind):
    with pytest.raises(kind, match="at least one step"):
        memory.add_episode(0, [])
    for load_factor in [1.49, float("nan"), float("inf")]:
        with pytest.raises(kind, match="load_factor"):
            ReplayMemory(8, (2,), 2, load_factor)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"buffer_size": 0}, ValueError, "buffer_size must be at least 1"),
        ({"buffer_size": 2**64}, ValueError, "buffer_size must be at most"),
        ({"buffer_size": 8.0}, TypeError, "buffer_size must be an integer"),
        ({"state_shape": (2, -1)}, ValueError, "state_shape"),
        ({"state_shape": None}, TypeError, "state_shape"),
        ({"state_shape": (1,) * 25}, ValueError, "25 axes"),
        ({"state_shape": (2**32, 2**32)}, ValueError, "too large"),
        ({"state_shape": (2**36,), "buffer_size": 10**8}, MemoryError, "cannot reserve"),
        ({"action_dim": -1}, ValueError, "action_dim"),
        ({"load_factor": "2"}, TypeError, "load_factor"),
        ({"load_factor": 1e30}, ValueError, "load_factor"),
        ({"dtype": object}, TypeError, "dtype"),
    ],
)
def test_bad_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        ReplayMemory(**{"buffer_size": 8, "state_shape": (2,), "action_dim": 2, **arguments})


def test_a_memory_larger_than_ram_says_so_at_once():
    """Windows promises no memory that it does not have."""
    refused = pytest.raises(MemoryError, match="no room for the buffer's states")
    with refused if sys.platform == "win32" else pytest.warns(RuntimeWarning, match="GB when full"):
        ReplayMemory(10**6, (2000, 2000), 1)


@pytest.mark.parametrize(
    ("initial", "steps", "message"),
    [
        ([1, 2, 3], [GOOD_STEP], r"initial_state has shape \(3,\), expected \(2,\)"),
        (0, [GOOD_STEP, (0, 0, np.zeros((2, 1)))], r"step 1: state has shape \(2, 1\)"),
        (0, [GOOD_STEP, (0, [1, 2], 0)], "step 1: reward has shape"),
        (0, [GOOD_STEP, (0, 0, [1, None])], "step 1: state must be numbers"),
        (0, [GOOD_STEP, ("1", 0, 0)], "step 1: action must be numbers"),
        (0, [GOOD_STEP, (0, 10**400, 0)], "step 1: reward"),
        (0, [GOOD_STEP, (0, 0)], r"step 1 must be \(action, reward, state\)"),
        (0, [None], "step 0 must be"),
    ],
)
def test_bad_episode(memory, initial, steps, message):
    with pytest.raises(ValueError, match=message):
        memory.add_episode(initial, steps)


@pytest.mark.parametrize("value", [0.5, 300, -1, np.nan])
def test_an_integer_dtype_refuses_what_it_cannot_hold(value):
    memory = ReplayMemory(8, (2,), 1, dtype="uint8")
    with pytest.raises(ValueError, match=f"step 0: state holds {value}, which uint8"):
        memory.add_episode([0.0, 255.0], [(0, 0, [1, value])])
    assert memory.size() == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": -1}, ValueError, "at least 0"),
        ({"batch_size": (2, -1)}, ValueError, "at least 0"),
        ({"batch_size": 2.5}, TypeError, "integer"),
        ({"batch_size": 2**70}, ValueError, "at most"),
        ({"batch_size": 2**50}, MemoryError, "allocate"),
        ({"batch_size": (1,) * 9}, ValueError, "axes"),
        ({"idxs": [5]}, IndexError, "position 5 holds no transition"),
        ({"idxs": [-1]}, IndexError, "position -1"),
        ({"idxs": [-(2**63)]}, IndexError, "holds no transition"),
        ({"idxs": np.uint64([2**64 - 8])}, ValueError, "int64 cannot hold"),
        ({"idxs": [0.5]}, ValueError, "integers"),
        ({"idxs": [True]}, ValueError, "integers"),
        ({"idxs": [0], "batch_size": 1}, TypeError, "not both"),
    ],
)
def test_bad_batch(memory, arguments, error, message):
    with pytest.raises(error, match=message):
        memory.batch(**arguments)


@pytest.mark.parametrize(
    "name",
    ["buffer_size", "state_shape", "state_buffer_size", "insert", "full", "state_1_idx",
     "state_2_idx", "state_free_slots", "state", "action", "reward", "terminal_mask", "stats"],
)  # fmt: skip
def test_attributes_cannot_be_replaced_or_deleted(memory, name):
    for value in [None, np.zeros((3, 3, 3))]:
        with pytest.raises((AttributeError, TypeError, ValueError)):
            setattr(memory, name, value)
    with pytest.raises((AttributeError, NotImplementedError)):
        delattr(memory, name)


def test_slot_numbers_cannot_be_made_writable(memory):
    view = memory.state_1_idx
    while isinstance(view, np.ndarray):
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.setflags(write=True)
        view = view.base


def test_a_memory_that_skipped_init_says_so():
    memory = ReplayMemory.__new__(ReplayMemory)
    for call in [memory.size, memory.batch, memory.dump, lambda: memory.add_episode(0, [])]:
        with pytest.raises(RuntimeError, match="__init__"):
            call()


def test_an_input_that_rebuilds_the_memory_does_no_harm():
    memory = ReplayMemory(8, (1000,), 1)

    class Meddler:
        def __array__(self, dtype=None, copy=None):
            steps.clear()
            memory.__init__(1, (1,), 1)
            return np.ones(1000)

    steps = [(0, 0, Meddler()), (0, 0, np.ones(1000))]
    memory.add_episode(0, steps)
    assert (memory.size(), memory.state_shape) == (0, (1,))


@pytest.mark.unsanitized
@pytest.mark.linux
def test_running_out_of_memory_loses_nothing():
    printed = run_python("""
        import resource
        import numpy as np
        from replaymem import ReplayMemory

        memory = ReplayMemory(400, (1 << 20,), 1, dtype="uint8")
        state = np.ones(1 << 20, np.uint8)
        memory.add_episode(state, [(0, 0, state)])
        status = open("/proc/self/status").read()
        used = int(status.split("VmData:")[1].split()[0]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (20 << 20), resource.RLIM_INFINITY))
        try:
            for added in range(1, 400):
                memory.add_episode(state, [(0, added, state)])
        except MemoryError as error:
            resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
            print(error, memory.size() == added, memory.batch(idxs=added - 1).state_2.all())
    """)
    assert printed.strip().endswith("nothing was added True True")
