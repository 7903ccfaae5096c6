"""`PrefBuffer`: takes preferences from a queue into a training and a validation database."""

from __future__ import annotations

import logging
import math
import queue
import reprlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .._util.interrupts import holding
from .._util.liveness import is_running
from . import database_lock
from .database import PrefDB
from .values import content_key, pair_key

_logger = logging.getLogger("replaymem.prefs")
_POLL_SECONDS = 0.05  # how soon the receiver sees `stop_recv`


class PrefBuffer:
    """Splits arriving preferences between two databases, in proportion to their `maxlen`.

    A pair that a database held at the start stays there.

    Parameters
    ----------
    db_train, db_val : PrefDB
    log : callable (key, value), optional
        Told `train_db_len`, `val_db_len` and `n_prefs_recvd` after each preference. The default
        is `easy_tf_log.tflog`, if the program has imported that.
    split_by : "pair" or "preference"
        With "pair", all votes on the same two segments go to the same side, in any order and
        any process. "preference" draws a side for each vote from NumPy's global stream.

    Attributes
    ----------
    received, rejected : int
        How many items were stored, and how many were logged as bad and skipped.
    """

    def __init__(
        self,
        db_train: PrefDB,
        db_val: PrefDB,
        log: Callable[[str, int], object] | None = None,
        *,
        split_by: str = "pair",
    ) -> None:
        if split_by not in ("preference", "pair"):
            raise ValueError(f'split_by must be "preference" or "pair", got {split_by!r}')
        if db_val.maxlen and math.isinf(db_train.maxlen + db_val.maxlen):
            raise ValueError("the two maxlen values set the split, so they must be finite")
        self.train_db, self.val_db = db_train, db_val
        self.lock = threading.Lock()
        self.stop_recv = False
        self.received = self.rejected = 0
        self._log, self._split_by = log, split_by
        self._held_out = {  # databases that were loaded may have been split in another way
            pair_key(one, other): db is db_val
            for db in (db_val, db_train)
            for one, other, _ in db.prefs
        }
        self._thread: threading.Thread | None = None
        self._waiting_since = math.inf  # for `lock`

    def start_recv_thread(self, pref_pipe: Any) -> None:
        """Run `recv_prefs` on a thread that never blocks exit, in place of any earlier one."""
        _check_queue(pref_pipe)
        self.stop_recv_thread()
        self.stop_recv = False
        self._thread = threading.Thread(
            target=self.recv_prefs, args=(pref_pipe,), name="PrefBuffer", daemon=True
        )
        self._thread.start()

    def stop_recv_thread(self) -> None:
        """Stop receiving, and wait until the thread has stored what it had taken."""
        self.stop_recv = True
        thread = self._thread
        # If the caller holds `lock`, the thread can finish only after this returns.
        if thread is not None and thread is not threading.current_thread():
            while is_running(thread) and time.monotonic() - self._waiting_since < 1:
                time.sleep(0.001)  # Ctrl-C in `join` could mark the thread as ended

    def recv_prefs(self, pref_pipe: Any) -> None:
        """Store each ``(s1, s2, pref)`` from a queue, until `stop_recv` is set."""
        _check_queue(pref_pipe)
        started_as = self._thread
        while not self.stop_recv and self._thread is started_as:
            try:
                item = _next_item(pref_pipe)
            except queue.Empty:
                continue
            except Exception as error:
                if _is_closed(pref_pipe, error):
                    _logger.warning("stopped receiving preferences: %s", error)
                    return
                self._reject()  # it could not be unpickled
                time.sleep(_POLL_SECONDS)
                continue
            try:
                if not isinstance(item, tuple | list | np.ndarray):
                    raise TypeError(f"it is {reprlib.repr(item)}")
                self._store(*item)
            except Exception:
                self._reject()
            else:
                self._report()

    def _is_held_out(self, s1: Any, s2: Any) -> bool:
        total, held_out = self.train_db.maxlen + self.val_db.maxlen, self.val_db.maxlen
        if self._split_by == "preference":
            return bool(np.random.rand() * total < held_out)
        key = pair_key(content_key(s1), content_key(s2))
        return self._held_out.get(key, key / 2**63 * total < held_out)

    def _store(self, s1: Any, s2: Any, pref: Any) -> None:
        to_validation = self._is_held_out(s1, s2)
        self._waiting_since = time.monotonic()
        with holding(self.lock):
            self._waiting_since = math.inf
            (self.val_db if to_validation else self.train_db).append(s1, s2, pref)
            self.received += 1

    def _reject(self) -> None:
        _logger.exception("skipped an item that is not a preference (s1, s2, pref)")
        self.rejected += 1

    def _report(self) -> None:
        log = self._log or getattr(sys.modules.get("easy_tf_log"), "tflog", None)
        if log is None:
            return
        try:
            log("train_db_len", self.train_db_len())
            log("val_db_len", self.val_db_len())
            log("n_prefs_recvd", self.received)
        except Exception:
            _logger.exception("the log callback failed")

    def train_db_len(self) -> int:
        """How many preferences the training database holds."""
        return len(self.train_db)

    def val_db_len(self) -> int:
        """How many preferences the validation database holds."""
        return len(self.val_db)

    def get_dbs(self) -> tuple[PrefDB, PrefDB]:
        """Independent snapshots of the training and the validation database."""
        with holding(self.lock):
            return self.train_db.copy(), self.val_db.copy()

    def wait_until_len(self, min_len: int, timeout: float | None = None) -> None:
        """Wait, showing progress, until training has `min_len` preferences and validation one.

        Validation is not waited for if it can hold none.

        Raises
        ------
        ValueError
            If the training database cannot hold that many.
        TimeoutError
            If `timeout` seconds pass first.
        """
        from tqdm import tqdm

        def state() -> tuple[int, bool]:
            return min(len(self.train_db), min_len), bool(self.val_db) or self.val_db.maxlen < 1

        if math.ceil(min_len) > self.train_db.maxlen:
            raise ValueError(f"cannot wait for {min_len}: the maxlen is {self.train_db.maxlen}")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with tqdm(total=min_len, desc="Waiting for preferences", unit="pref") as progress:
            while True:
                left = deadline - time.monotonic()
                database_lock.wait_for(lambda: state() == (min_len, True), min(left, 1))
                held, validated = state()
                progress.update(held - progress.n)
                if held == min_len and validated:
                    return
                if left <= 0:
                    raise TimeoutError(
                        f"after {timeout} seconds there are {len(self.train_db)} of {min_len} "
                        f"training preferences, and {len(self.val_db)} for validation"
                    )


def _check_queue(pipe: Any) -> None:
    if not callable(getattr(pipe, "get", None)):
        raise TypeError(f"pref_pipe must be a queue, got {type(pipe).__name__}")


def _next_item(pipe: Any) -> Any:
    if type(pipe).__name__ != "SimpleQueue" or hasattr(pipe, "get_nowait"):
        return pipe.get(block=True, timeout=_POLL_SECONDS)
    if pipe.empty():  # multiprocessing's has no time-out
        time.sleep(_POLL_SECONDS)
        raise queue.Empty
    return pipe.get()


def _is_closed(pipe: Any, error: Exception) -> bool:
    """Unpickling an item can raise the same errors, so ask the queue something harmless."""
    if getattr(pipe, "_closed", False):
        return True
    try:
        if isinstance(error, EOFError | OSError):
            pipe.empty()
    except (AttributeError, EOFError, OSError):
        return True
    return False
