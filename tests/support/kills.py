"""Keeps forked workers going, and kills one after another at random moments."""

import mmap
import os
import signal
import time
import traceback

import numpy as np


def counters(count):
    """Shared with the processes that are forked later."""
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


def _start(workers, who, done, seed):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(60)  # it must not outlive a parent that crashed
        workers[who](who, done, np.random.default_rng(seed))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait_for_progress(done, pids):
    before, deadline = done.copy(), time.monotonic() + 20
    while not (done > before).all():
        assert time.monotonic() < deadline, "a process hangs"
        for pid in pids:
            assert not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), "one failed"
        time.sleep(0.0005)


def kill_at_random(kills, workers, done, audit):
    """Each worker is called with its number, `done` and a generator, and must raise its counter."""
    rng, pids = np.random.default_rng(0), [_start(workers, n, done, n) for n in range(len(workers))]
    try:
        for kill in range(kills):
            _wait_for_progress(done, pids)
            time.sleep(rng.random() * 0.002)
            who = rng.integers(len(pids))
            os.kill(pids[who], signal.SIGKILL)
            status = os.waitpid(pids[who], 0)[1]
            pids[who] = _start(workers, who, done, kill)
            assert status == signal.SIGKILL, "one failed"
            audit()
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    audit()
