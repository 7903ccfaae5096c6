"""`paused`: whom it holds back, and that it always ends."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from replaymem import ReplayBuffer

from ..support.helpers import run_python, scalar_buffer, walk


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.linux)], ids=["private", "shared"]
)
def buffer(request):
    with scalar_buffer(shared=request.param) as buffer:
        yield buffer


def start_adding(buffer):
    adder = threading.Thread(target=walk, args=[buffer, [0, 1]], daemon=True)
    adder.start()
    adder.join(0.1)
    return adder


def finishes(thread):
    thread.join(60)
    return not thread.is_alive()


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def pausing(buffer):
    with buffer.paused():
        yield


def test_it_holds_an_add_back_for_each_block_and_no_longer(buffer):
    pause = buffer.paused()
    walk(buffer, [0, 1])
    for size in [1, 2]:
        with pause:
            with pause:
                adder = start_adding(buffer)
            adder.join(0.1)
            assert len(buffer) == size
        assert finishes(adder)
    assert len(buffer) == 3


def test_another_thread_may_end_it(buffer, tmp_path):
    next(steps := pausing(buffer))
    adder = start_adding(buffer)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(list, steps).result() == []
        assert finishes(adder)
        pool.submit(buffer.save, tmp_path / "saved").result(60)
    walk(buffer, [1, 2])
    assert len(buffer) == 2


def test_it_outlasts_the_thread_that_began_it(buffer):
    starter = threading.Thread(target=next, args=[steps := pausing(buffer)])
    starter.start()
    starter.join()
    adder = start_adding(buffer)
    assert (len(buffer), adder.is_alive()) == (0, True)
    steps.close()
    assert finishes(adder)
    assert len(buffer) == 1


@pytest.mark.linux
def test_a_thread_knows_its_pause_through_another_handle(tmp_path):
    gc.collect()
    buffer = scalar_buffer(shared=True)
    other, descriptors = ReplayBuffer.attach(buffer.handle()), open_files()
    with buffer.paused():
        other.save(tmp_path / "saved")
        with pytest.raises(RuntimeError, match="has paused it"):
            walk(other, [0, 1])
    walk(other, [0, 1])
    assert open_files() <= descriptors


@pytest.mark.linux
def test_a_forked_child_neither_ends_its_parents_pause_nor_prolongs_it():
    source = """
        import os, signal, time, replaymem as rm

        buffer = rm.ReplayBuffer(9, rm.Field((), "int8"), rm.Field((), "int8"), shared=True)
        if os.fork() == 0:
            with buffer.paused():
                if os.fork():
                    time.sleep(0.3)
                    print(len(buffer), flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)
            signal.alarm(60)
            buffer.add(0, 0, 0, 0, False)
            print(len(buffer))
        else:
            os.wait()
    """
    assert run_python(source) == "0\n1\n"
