"""Threads, forks, recycled memory and what importing costs."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaymem
from replaymem import ReplayMemory

from ..support.helpers import numbered_episode, run_python

LARGE = (40_000,)


def assert_whole(batch):
    assert (batch.state_1 == batch.reward).all()
    assert (batch.state_2 == batch.reward + 1).all()


def large_memory():
    memory = ReplayMemory(6, LARGE, 1)
    memory.add_episode(*numbered_episode(0, 6, LARGE))
    return memory


@pytest.fixture
def busy_memory():
    """A memory that another thread keeps overwriting."""
    memory, stop = large_memory(), threading.Event()
    episodes = [numbered_episode(10 * number, 1 + number % 5, LARGE) for number in range(20)]

    def write():
        while not stop.is_set():
            for episode in episodes:
                memory.add_episode(*episode)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        yield memory
        stop.set()
        writer.result()


def test_no_row_is_torn_by_a_writer(busy_memory):
    for _ in range(300):
        assert_whole(busy_memory.batch(8))


@pytest.mark.posix
def test_a_fork_in_mid_write_gives_a_whole_memory(busy_memory):
    for _ in range(20):
        busy_memory.batch(16)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # forking with threads is the test
            child = os.fork()
        if child == 0:
            signal.alarm(20)
            try:
                assert_whole(busy_memory.batch(16))
                busy_memory.add_episode(*numbered_episode(0, 2, LARGE))
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("count", [1, 2, 7])
def test_any_number_of_threads_fills_a_batch(count):
    previous = replaymem.set_threads(count)
    try:
        assert_whole(large_memory().batch(101))
    finally:
        assert replaymem.set_threads(previous) == count


def test_a_held_batch_is_never_recycled():
    memory = large_memory()
    batches = [memory.batch(8) for _ in range(3)]
    kept = batches.pop().state_1[2:]
    expected = kept.copy()
    for _ in range(40):
        memory.batch(8).state_1.fill(-1)
    assert (kept == expected).all()
    for batch in batches:
        assert_whole(batch)


def test_a_large_batch_is_an_ordinary_array():
    states = large_memory().batch(8).state_1
    expected = states.copy()
    assert states.flags.owndata
    states.resize((20, *LARGE), refcheck=False)
    assert (states[:8] == expected).all()
    assert not states[8:].any()
    assert np.zeros(1 << 20).sum() == 0


@pytest.mark.posix
def test_ctrl_c_never_leaves_writes_paused():
    printed = run_python("""
        import signal
        from replaymem import ReplayMemory

        memory = ReplayMemory(8, (2,), 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    memory.current_stats()
            except KeyboardInterrupt:
                memory.add_episode(0, [(0, 0, 0)])
        print(memory.stats[">add"])
    """)
    assert printed == "300\n"


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "options",
    [
        "",
        "compress=True",
        pytest.param("compress=True, directory=sys.argv[1]", marks=pytest.mark.linux),
    ],
)
def test_a_thread_with_the_smallest_stack(options, tmp_path):
    source = f"""
        import contextlib, sys, threading, numpy as np, replaymem as rm

        def use():
            for _ in range(3):
                buffer.add(obs[0], 0, 0, obs[1], False)
            buffer.add_episode(obs, [0], [0])
            print(buffer.sample(1).next_obs[0, :, 0], buffer.sample_sequences(1, 1).obs.shape)
            stats.update(obs)
            rows, flags = {{"a": obs[0, :, 0], "b": obs[0, :, 1]}}, np.zeros(2, bool)
            plain.add_vector(rows, obs[0, :, 0], np.zeros(2), rows, flags, flags)
            plain.locate(1)

        obs = np.array([[0, 1], [1, 2]]).repeat(999).reshape(2, 2, -1)
        stats = rm.RunningStats((2, 999))
        fields = rm.Field((2, 999), "int64"), rm.Field((), "int64")
        buffer = rm.ReplayBuffer(2, *fields, frame_stack=2, {options})
        plain = rm.ReplayBuffer(2, dict.fromkeys("ab", fields[1]), fields[1], num_envs=2)
        # A ufunc of NumPy 2.2 takes 21 KiB, and Python 3.10 puts its own calls on this stack too.
        for kibibytes in [128, 64, 32 if sys.version_info >= (3, 11) else 48]:
            with contextlib.suppress(ValueError):  # newer Pythons ask for more
                threading.stack_size(kibibytes << 10)
        thread = threading.Thread(target=use)
        thread.start()
        thread.join()
        print(stats.count)
    """
    assert run_python(source, tmp_path) == "[1 2] (1, 2, 2, 999)\n2\n"


def test_importing_loads_no_optional_package():
    loaded = run_python("import sys, replaymem; print(*sys.modules)").split()
    assert not {"google", "PIL", "tqdm", "torch", "gymnasium", "matplotlib"} & set(loaded)
