import multiprocessing
import queue
import sys
import threading
import types

import numpy as np
import pytest

from replaymem import PrefBuffer, PrefDB

from ..support.helpers import run_python
from ..support.redis_server import wait_until


def feed(buffer, items, pipe=None):
    """Sends the items, and returns once the buffer has dealt with them all."""
    pipe = pipe or queue.Queue()
    for item in items:
        pipe.put(item)
    buffer.start_recv_thread(pipe)
    for _ in range(3000):
        if buffer.received + buffer.rejected == len(items):
            break
        threading.Event().wait(0.01)
    buffer.stop_recv_thread()


@pytest.mark.parametrize("make_queue", [queue.Queue, multiprocessing.Queue])
def test_one_global_draw_decides_each_side(make_queue):
    train, val, logged = PrefDB(300), PrefDB(100.0), {}
    buffer = PrefBuffer(train, val, logged.__setitem__, split_by="preference")
    np.random.seed(0)
    expected = np.flatnonzero(np.random.rand(200) < 0.25).tolist()
    np.random.seed(0)
    feed(buffer, [(n, -1, n) for n in range(200)], make_queue())
    assert [pref for _, _, pref in val.prefs] == expected
    with buffer.lock:
        lengths = {"train_db_len": buffer.train_db_len(), "val_db_len": buffer.val_db_len()}
    assert logged == {**lengths, "n_prefs_recvd": 200}
    assert len(train) == 200 - len(expected)


def test_a_pairs_votes_stay_together():
    buffer = PrefBuffer(PrefDB(3000), PrefDB(1000))
    feed(buffer, [vote for n in range(400) for vote in [(n, -1, 1), (-1, n, 0), (n, -1, 1)]])
    train, val = ({frozenset(pref[:2]) for pref in db.prefs} for db in buffer.get_dbs())
    assert not train & val
    assert 60 < len(val) < 140


def test_a_pair_that_a_loaded_database_holds_stays_there():
    train, val = PrefDB(100), PrefDB(100)
    for n in range(20):
        (val if n % 2 else train).append(n, -1, n)
    feed(PrefBuffer(train, val), [(-1, n, n) for n in range(20)])
    assert [pref for _, _, pref in val.prefs] == [*range(1, 20, 2)] * 2


def test_bad_items_and_a_failing_log_do_not_stop_the_thread(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "easy_tf_log", types.SimpleNamespace(tflog=lambda *_: 1 / 0))
    buffer = PrefBuffer(PrefDB(9), PrefDB(0))
    feed(buffer, [None, (1, 2), (lambda: 0, 1, 1), (1, 2, 3), (4, 5, 6)])
    assert (buffer.rejected, len(buffer.train_db), buffer.lock.locked()) == (3, 2, False)
    assert caplog.text.count("not a preference") == 3
    assert caplog.text.count("log callback failed") == 2


def test_there_is_one_thread_and_stopping_joins_it():
    def receivers():
        return sum(thread.name == "PrefBuffer" for thread in threading.enumerate())

    buffer = PrefBuffer(PrefDB(9), PrefDB(9))
    for _ in range(3):
        buffer.start_recv_thread(queue.Queue())
    assert receivers() == 1
    buffer.stop_recv_thread()
    assert receivers() == 0


def test_the_thread_never_blocks_exit():
    script = """
        import queue
        from replaymem import PrefBuffer, PrefDB
        PrefBuffer(PrefDB(9), PrefDB(9)).start_recv_thread(queue.Queue())
        print("done")
    """
    assert run_python(script) == "done\n"


def test_snapshots_are_independent():
    buffer = PrefBuffer(PrefDB(1), PrefDB(1))
    buffer.train_db.append(1, 2, 3)
    train, _ = buffer.get_dbs()
    buffer.train_db.append(4, 5, 6)
    assert [train.segments[key] for key in train.prefs[0][:2]] == [1, 2]


def test_waiting_sees_direct_appends_to_both_databases():
    buffer = PrefBuffer(PrefDB(9), PrefDB(9))
    buffer.train_db.append(1, 2, 3)
    with pytest.raises(TimeoutError, match="1 of 1 training preferences, and 0 for validation"):
        buffer.wait_until_len(1, timeout=0.01)
    threading.Timer(0.05, buffer.val_db.append, (1, 2, 3)).start()
    buffer.wait_until_len(1, timeout=30)
    assert len(buffer.val_db) == 1


def test_waiting_for_what_cannot_come():
    buffer = PrefBuffer(PrefDB(2), PrefDB(0))
    buffer.train_db.append(1, 2, 3)
    buffer.wait_until_len(1, timeout=0)
    with pytest.raises(ValueError, match="maxlen is 2"):
        buffer.wait_until_len(3)


class Unreadable:
    def __reduce__(self):
        return open, ("/no/such/file",)


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_only_a_closed_queue_ends_the_thread(kind):
    pipe = getattr(multiprocessing.get_context("spawn"), kind)()
    for item in [Unreadable(), "bad", {"s1": 1, "s2": 2, "pref": 1}, (1, 2, 1)]:
        pipe.put(item)
    buffer = PrefBuffer(PrefDB(5), PrefDB(0))
    buffer.start_recv_thread(pipe)
    buffer.wait_until_len(1, timeout=30)
    buffer.stop_recv_thread()
    assert (buffer.received, buffer.rejected) == (1, 3)


def test_stopping_with_the_lock_held_neither_hangs_nor_loses_an_item():
    buffer, pipe = PrefBuffer(PrefDB(5), PrefDB(0)), queue.Queue()
    with buffer.lock:
        pipe.put((1, 2, 1))
        buffer.start_recv_thread(pipe)
        wait_until(pipe.empty)
        buffer.stop_recv_thread()
    buffer.wait_until_len(1, timeout=30)


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(TypeError, match="must be a queue"):
        PrefBuffer(PrefDB(5), PrefDB(1)).start_recv_thread(None)
    with pytest.raises(ValueError, match="must be finite"):
        PrefBuffer(PrefDB(5), PrefDB(float("inf")))
