"""Saves that others go on beside: the instant that they keep, who waits, and how they fail."""

import errno
import pickle
import threading
from unittest import mock

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, ReplayMemory
from replaymem.checkpoint import saving, writing

from ..support.helpers import numbered_episode, pairs, run_python, scalar_buffer, walk
from ..support.redis_server import wait_until
from ..support.saves import contents, held_save, started

places = pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.linux)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@places
@pytest.mark.parametrize("compress", [False, True])
def test_a_save_of_many_blocks_keeps_its_instant_while_the_ring_is_lapped(path, shared, compress):
    fields, rng = (Field((2, 300), "uint8"), Field((), "int64")), np.random.default_rng(0)
    options = {"extras": {"value": Field(3, "float32")}, "num_envs": 500, "frame_stack": 2}
    buffer = ReplayBuffer(70_000, *fields, **options, alpha=1, compress=compress, shared=shared)
    obs = rng.integers(256, size=(500, 2, 300), dtype=np.uint8)

    def play(steps):
        for step in range(steps):
            before = obs.copy()
            obs[:, 0], obs[:, 1, step] = before[:, 1], step
            flags, extras = rng.random((2, 500)) < 0.01, {"value": rng.random((500, 3))}
            buffer.add_vector(before, [step] * 500, rng.random(500), obs, *flags, extras=extras)
            ids = buffer.sample_ids(200)[0]
            buffer.update(ids, reward=rng.random(200), extras={"value": rng.random((200, 3))})
            buffer.update_priorities(ids, rng.random(200))

    play(160)
    expected = contents(buffer)
    future = buffer.save(path, wait=False)
    play(160)
    assert future.result(60) is None
    assert contents(ReplayBuffer.load(path)) == expected


@places
def test_only_what_would_lose_an_unread_row_waits(path, shared):
    buffer = scalar_buffer(4, alpha=1, shared=shared)
    walk(buffer, range(4))
    with held_save(buffer, path):
        walk(buffer, [3, 4])
        buffer.update_priorities([0], [0])
        buffer.relabel(lambda rows: rows.reward + 7)
        with buffer.paused():
            assert pairs(pickle.loads(pickle.dumps(buffer))) == pairs(buffer)
        waiters = [started(walk, buffer, [4, 5]), started(buffer.clear)]
        assert [waiter.is_alive() for waiter in waiters] == [True, True]
        assert buffer.ids().tolist() == [0, 1, 2, 3]
    for waiter in waiters:
        waiter.join(60)
    loaded = ReplayBuffer.load(path)
    assert pairs(loaded, n_step=9) == [(0, 3), (1, 3), (2, 3)]
    assert set(loaded.sample(99).ids) == {0, 1, 2}
    assert loaded.get([0]).reward < 7
    assert (len(buffer) <= 1, buffer.stats()["added"]) == (True, 5)


def test_so_does_a_memorys_episode(path):
    memory = ReplayMemory(4, (2,), 1)
    memory.add_episode(*numbered_episode(0, 4))
    with held_save(memory.buffer, path):
        adder = started(memory.add_episode, *numbered_episode(1, 2))
        assert adder.is_alive()
    adder.join(60)
    assert (ReplayBuffer.load(path).ids()[0], memory.buffer.ids()[0]) == (0, 2)


@places
def test_an_update_that_the_journal_cannot_hold_waits(path, shared):
    buffer = scalar_buffer(2, extras={"wide": Field(20_000_000, "uint8")}, shared=shared)
    buffer.add(0, 0, 0, 1, False, extras={"wide": (wide := np.zeros(20_000_000, np.uint8))})
    with held_save(buffer, path):
        buffer.update(0, extras={"wide": wide + 1})
        updater = started(buffer.update, 0, extras={"wide": wide + 4})
        assert updater.is_alive()
    updater.join(60)
    assert not ReplayBuffer.load(path).take(0).extras["wide"].any()
    assert (buffer.take(0).extras["wide"] == 4).all()


@places
def test_a_second_save_waits_so_that_the_newer_file_stays(path, shared):
    walk(buffer := scalar_buffer(shared=shared), [0, 1])
    with held_save(buffer, path):
        walk(buffer, [1, 2])
        second = started(buffer.save, path)
        assert (second.is_alive(), path.exists()) == (True, False)
    second.join(60)
    assert len(ReplayBuffer.load(path)) == 2


def test_it_outlives_a_close_and_can_start_in_a_pause(path):
    walk(buffer := scalar_buffer(), [0, 1])
    with buffer.paused():
        buffer.save(path, wait=False).result(60)
    with held_save(buffer, path):
        buffer.close()
    assert pairs(ReplayBuffer.load(path)) == [(0, 1)]


@places
def test_a_failure_is_logged_and_raised_and_keeps_the_earlier_file(path, shared, caplog):
    walk(buffer := scalar_buffer(2, shared=shared), [0, 1])
    buffer.save(path)
    walk(buffer, [1, 2])
    full = OSError(errno.ENOSPC, "No space left")
    with mock.patch.object(writing.ScatteringWriter, "add_together", side_effect=full):
        assert buffer.save(path, wait=False).exception(60).errno == errno.ENOSPC
    with pytest.raises(FileNotFoundError):
        buffer.save(path.parent / "missing/file", wait=False).result()
    walk(buffer, range(2, 9))
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 2
    assert f"Saving {path} failed" in caplog.text
    assert (pairs(ReplayBuffer.load(path)), list(path.parent.iterdir())) == ([(0, 1)], [path])


HANDLING = """
    import os, signal, sys, threading, replaymem as rm
    from replaymem.checkpoint import writing

    os.chdir(sys.argv[1])
    signal.alarm(100)
    field, write, handling = rm.Field((), "int8"), writing.write, threading.Event()
    buffer = rm.ReplayBuffer(1, field, field, shared=sys.argv[2] == "True")
    buffer.add(0, 0, 0, 1, False)

    def save_until_handled(path, handler, meanwhile=tuple):
        def signal_and_write(*arguments):
            writing.write = write
            meanwhile()
            os.kill(os.getpid(), signal.SIGTERM)
            handling.wait()
            write(*arguments)

        writing.write = signal_and_write
        signal.signal(signal.SIGTERM, lambda *_: (handling.set(), handler()))
        buffer.save(path)
"""


@pytest.mark.posix
@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.linux)])
def test_a_save_a_paused_save_and_a_handlers_save_all_end(tmp_path, shared):
    source = """
    def save_in_a_pause(path):
        with buffer.paused():
            paused.set()
            buffer.save(path)

    paused, other = threading.Event(), threading.Thread(target=save_in_a_pause, args=["second"])
    save_until_handled(
        "first",
        lambda: (buffer.save("third"), save_in_a_pause("fourth")),
        lambda: (other.start(), paused.wait()),
    )
    other.join()
    """
    run_python(HANDLING + source, tmp_path, shared)
    assert [pairs(ReplayBuffer.load(path)) for path in tmp_path.iterdir()] == [[(0, 1)]] * 4


@pytest.mark.posix
def test_a_handler_may_evict_and_what_it_saves_is_not_replaced_by_older_rows(tmp_path):
    source = """
    save_until_handled("saved", lambda: (buffer.add(1, 0, 0, 2, False), buffer.save("saved")))
    """
    run_python(HANDLING + source, tmp_path, False)
    assert pairs(ReplayBuffer.load(tmp_path / "saved")) == [(1, 2)]


def test_ctrl_c_abandons_a_save_that_has_begun(path):
    walk(buffer := scalar_buffer(1), [0, 1])
    buffer.save(path)
    walk(buffer, [1, 2])
    write, savers = writing.write, []

    def write_once_abandoned(*arguments):
        savers.append(arguments[-1].__self__)
        wait_until(lambda: savers[0]._is_abandoned)
        write(*arguments)

    def interrupt(_):
        wait_until(lambda: savers)
        raise KeyboardInterrupt

    with (
        mock.patch.object(writing, "write", write_once_abandoned),
        mock.patch.object(saving, "_wait", interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        buffer.save(path)
    walk(buffer, [2, 3])  # which would wait for a save that still had the row to read
    wait_until(lambda: all(thread.name != "replaymem-save" for thread in threading.enumerate()))
    assert (pairs(ReplayBuffer.load(path)), list(path.parent.iterdir())) == ([(0, 1)], [path])


def test_one_that_ctrl_c_meets_in_the_queue_never_runs(path, caplog):
    walk(buffer := scalar_buffer(), [0, 1])
    with held_save(buffer, path):
        with (
            mock.patch.object(saving, "_wait", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            buffer.save(path, wait=False)
        walk(buffer, [1, 2])
    wait_until(lambda: all(thread.name != "replaymem-save" for thread in threading.enumerate()))
    assert (len(ReplayBuffer.load(path)), caplog.records) == (1, [])


@pytest.mark.linux
@pytest.mark.parametrize("name", ["saved", "missing/saved"])
def test_its_future_does_not_keep_a_directory_open(tmp_path, name):
    buffer = scalar_buffer(directory=tmp_path / "live")
    (future := buffer.save(tmp_path / name, wait=False)).exception(60)
    buffer.close()
    assert future.done()
    assert not (tmp_path / "live/in-use").exists()


SLOW_SAVE = """
    import os, signal, sys, time, warnings, replaymem as rm
    from replaymem.checkpoint import writing

    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside a thread
    write = writing.write
    writing.write = lambda *arguments: (time.sleep(0.3), write(*arguments))
    field = rm.Field((), "int8")
    buffer = rm.ReplayBuffer(1, field, field, shared=sys.argv[2] == "True")
    buffer.add(1, 0, 0, 2, False)
"""


@pytest.mark.posix
def test_python_waits_for_it_at_exit_and_a_forked_child_does_not(path):
    source = """
    buffer.save(sys.argv[1], wait=False)
    if os.fork() == 0:
        signal.alarm(60)
        buffer.add(2, 0, 0, 3, False)
        buffer.save(sys.argv[1] + "-child")
        os._exit(0)
    """
    run_python(SLOW_SAVE + source, path, "False")
    assert pairs(ReplayBuffer.load(path)) == [(1, 2)]
    assert pairs(ReplayBuffer.load(f"{path}-child")) == [(2, 3)]


def test_one_that_starts_as_python_exits_is_finished(path):
    source = """
    import atexit
    atexit.register(buffer.save, sys.argv[1], wait=False)
    """
    run_python(SLOW_SAVE + source, path, "False")
    assert pairs(ReplayBuffer.load(path)) == [(1, 2)]


@pytest.mark.linux
def test_an_add_goes_on_once_the_process_that_was_saving_is_killed(path):
    source = """
    if os.fork() == 0:
        writing.write = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        buffer.save(sys.argv[1])
    os.wait()
    buffer.add(2, 0, 0, 3, False)
    print(buffer.ids(), os.path.exists(sys.argv[1]))
    """
    assert run_python(SLOW_SAVE + source, path, "True") == "[1] False\n"
