"""Ctrl-C may come at any moment. It must arrive, and leave nothing locked or half done."""

import sys
import threading

import pytest

from replaymem import Field, ReplayBuffer, ReplayMemory
from replaymem._util.interrupts import holding

from ..support.helpers import numbered_episode, run_python

INTERRUPTING = """
    import collections, os, pickle, random, signal, sys, threading, numpy as np, replaymem as rm

    def interrupt(call, times, within=0.001):
        "Yields after each interrupt. One that is swallowed fails the script."
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda lost: (print(lost, file=sys.stderr), os._exit(1))
        random.seed(0)
        for _ in range(times):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + within * random.random())
                while True:
                    call()
            except KeyboardInterrupt as error:
                sys.last_value = error  # as at a prompt, its frames stay alive
            yield

    def finishes_on_another_thread(call):
        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(30)
        return not thread.is_alive()
"""


@pytest.mark.posix
def test_a_preference_database_stays_unlocked_and_its_counts_right():
    source = """
    db, rng = rm.PrefDB(3), random.Random(0)
    for _ in interrupt(lambda: db.append(rng.randrange(9), rng.randrange(9), 1), 3000):
        assert db.seg_refs == collections.Counter(key for pref in db.prefs for key in pref[:2])
        assert db.segments.keys() == db.seg_refs.keys() and len(db) <= 3
    assert finishes_on_another_thread(rm.PrefDB(1).copy)
    """
    run_python(INTERRUPTING + source)


@pytest.mark.posix
def test_statistics_and_receivers_stay_unlocked():
    source = """
    stats, receiver = rm.RunningStats(), rm.PrefBuffer(rm.PrefDB(3), rm.PrefDB(1))
    for _ in interrupt(lambda: (stats.update([1, 2]), receiver.get_dbs()), 2000):
        assert not receiver.lock.locked() and not rm.stats.process.lock.locked()
        assert stats.count == sum(share.count for share in stats._tally.shares.values())
    """
    run_python(INTERRUPTING + source)


@pytest.mark.parametrize("shared", [False, True] if sys.platform == "linux" else [False])
@pytest.mark.posix
def test_pickling_and_dropping_buffers_neither_swallows_nor_disguises_it(shared):
    source = f"""
    def build_copy_and_drop():
        buffer = rm.ReplayBuffer(2, rm.Field((), "int8"), rm.Field((), "int8"), shared={shared})
        pickle.loads(pickle.dumps(buffer))

    build_copy_and_drop()
    print(len(list(interrupt(build_copy_and_drop, 1500, within=0.004))))
    """
    assert run_python(INTERRUPTING + source) == "1500\n"


@pytest.mark.linux
@pytest.mark.parametrize(
    "call",
    [
        "buffer.save('saved')",
        "buffer.save('saved', wait=False)",
        "rm.RunningStats().save('stats')",
        "rm.ReplayBuffer.load('whole', shared=True)",
        "rm.ReplayBuffer.attach(buffer.handle())",
    ],
)
def test_no_descriptor_leaks(tmp_path, call):
    source = f"""
    import gc, time
    os.chdir(sys.argv[1])
    os.fsync = os.fstat  # a busy disk would make hundreds of saves take minutes
    buffer = rm.ReplayBuffer(2, rm.Field((), "int8"), rm.Field((), "int8"), shared=True)
    buffer.save("whole")
    started = time.perf_counter()
    {call}
    within = 3 * (time.perf_counter() - started)

    def descriptors():
        sys.last_value = None
        for _ in range(6000):
            if not any(thread.name == "replaymem-save" for thread in threading.enumerate()):
                break
            time.sleep(0.01)
        buffer.save("saved")
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    assert len(list(interrupt(lambda: {call}, 400, min(within, 0.005)))) == 400
    # An abandoned save may still be starting, and then has its file open for a moment.
    print(next((0 for _ in range(99) if descriptors() == before or time.sleep(0.1)), 1))
    """
    assert run_python(INTERRUPTING + source, tmp_path) == "0\n"


@pytest.mark.posix
def test_python_still_waits_for_its_threads_after_interrupted_saves(tmp_path):
    source = """
    from replaymem.checkpoint.saving import _Saver

    buffer = rm.ReplayBuffer(2, rm.Field((), "int8"), rm.Field((), "int8"))
    _Saver._start = lambda saver: saver.begun.release() or True  # so that most come before it
    list(interrupt(lambda: buffer.save(sys.argv[1], wait=False), 3000, 0.0001))
    threading.Timer(0.3, print, ["waited"]).start()
    """
    assert run_python(INTERRUPTING + source, tmp_path / "saved") == "waited\n"


def test_it_reaches_the_caller_of_a_background_save_that_got_no_thread(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("replaymem.checkpoint.saving._Saver._start", lambda _: False)
    monkeypatch.setattr("replaymem.checkpoint.writing.write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ReplayBuffer(2, Field((), "int8"), Field((), "int8")).save(tmp_path / "saved", wait=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.posix
def test_a_study_stays_unlocked_and_whole(tmp_path):
    source = """
    study = rm.prefs.Study(sys.argv[1])
    ids = study.add_clips([[1], [2]]).tolist()  # NumPy can swallow Ctrl-C as it unpacks strings
    other = sqlite3.connect(sys.argv[1], timeout=0)
    calls = lambda: (study.add_clips([[3], [4]]), study.add_vote(*ids, "tie", "ann"), study.votes())
    calls()
    for _ in interrupt(calls, 150, within=0.03):
        other.executescript("BEGIN EXCLUSIVE; ROLLBACK")
        assert len(study.clip_ids()) % 2 == 0
    other.close()
    """
    run_python(f"{INTERRUPTING}    import sqlite3{source}", tmp_path / "study")


def test_a_hold_ends_even_if_its_block_is_never_entered():
    """Python 3.14 can raise between `__enter__` and the block, and then only drops the object."""
    memory, lock = ReplayMemory(8, (2,), 1), threading.Lock()
    memory._engine.paused().__enter__()
    holding(lock).__enter__()
    memory.add_episode(*numbered_episode(0, 1))
    assert (memory.size(), lock.locked()) == (1, False)


STOPPED_HOLDER = """
    import os, signal, sys, threading, time, numpy as np, replaymem as rm

    buffer = rm.ReplayBuffer(64, rm.Field((100_000,), "int8"), rm.Field((), "int8"), shared=True)
    episode = np.zeros((65, 100_000), "int8"), np.zeros(64, "int8"), np.zeros(64)
    buffer.add_episode(*episode)
    if (holder := os.fork()) == 0:
        signal.alarm(100)
        while True:
            buffer.add_episode(*episode)

    def buffer_is_locked():
        waiter = threading.Thread(target=len, args=[buffer], daemon=True)
        waiter.start()
        waiter.join(0.3)
        return waiter.is_alive()

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while True:
            os.kill(holder, signal.SIGSTOP)
            os.waitpid(holder, os.WUNTRACED)
            if buffer_is_locked():
                break
            os.kill(holder, signal.SIGCONT)
            time.sleep(0.01)
"""


@pytest.mark.linux
def test_a_wait_for_a_stopped_process_yields_to_signals_and_to_a_fork(tmp_path):
    source = """
        calls = [len, repr, lambda b: b.sample(1), lambda b: b.sample(9), lambda b: b.clear()]
        calls += [lambda b: b.add_episode(*episode), lambda b: b.save(sys.argv[1])]
        for call in calls:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                call(buffer)
            except KeyboardInterrupt:
                print("interrupted")
        if os.fork() == 0:  # while a thread still waits
            os._exit(0)
    finally:
        os.kill(holder, signal.SIGKILL)
    buffer.clear()
    print(len(buffer))
    """
    printed = run_python(STOPPED_HOLDER + source, tmp_path / "saved")
    assert printed.split() == ["interrupted"] * 7 + ["0"]


@pytest.mark.posix
def test_a_wait_for_a_locked_study_yields_to_ctrl_c(tmp_path):
    source = """
        import signal, sqlite3, sys, replaymem as rm

        study, other = rm.prefs.Study(sys.argv[1]), sqlite3.connect(sys.argv[1])
        other.execute("BEGIN EXCLUSIVE")

        def release(*_):  # a handler that cannot run leaves the call to fail after a minute
            other.close()

        signal.signal(signal.SIGALRM, release)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        print(len(study.clip_ids()))
    """
    assert run_python(source, tmp_path / "study") == "0\n"
