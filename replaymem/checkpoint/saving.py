"""Runs a save in a thread of its own.

Even a save that is waited for stays out of the main thread, where a signal's handler would run in
the middle of it, and could then wait for something that waits for this save.
"""

from __future__ import annotations

import _thread
import logging
import threading
import traceback
from concurrent.futures import CancelledError, Future

from .._os.atomic import replace_atomically
from .._util.liveness import has_main_ended
from ..blocks import Export, Exporting
from . import incremental, writing

_TICK = 0.05  # seconds; Windows lets Ctrl-C in only between waits
_GRACE = 1.0  # for an abandoned save to clear up


def save(buffer: Exporting, path: str, is_incremental: bool = False) -> None:
    """Writes go on meanwhile. Saves take turns up to their renames, so the newest comes last."""
    saver = _Saver(buffer, path, is_incremental, None)
    saver.run_until(saver.ended)
    if saver.errors:
        raise saver.errors.pop()


def save_in_background(buffer: Exporting, path: str, is_incremental: bool = False) -> Future[None]:
    """Returns once the instant is fixed. If Ctrl-C comes sooner, nothing is saved."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    saver = _Saver(buffer, path, is_incremental, future)
    saver.run_until(saver.begun)
    return future


class _Saver:
    """Its caller touches only bare locks, since Ctrl-C can break an `Event` or a `Thread`."""

    def __init__(
        self, buffer: Exporting, path: str, is_incremental: bool, future: Future[None] | None
    ) -> None:
        self._buffers = [buffer]  # so that a dropped one is gone by the time that it has ended
        self._path, self._is_incremental, self._future = path, is_incremental, future
        self._has_begun = self._has_ended = self._is_abandoned = False
        self.errors: list[BaseException] = []
        self.begun, self.ended = threading.Lock(), threading.Lock()
        self.begun.acquire()
        self.ended.acquire()

    def run_until(self, stage: threading.Lock) -> None:
        try:
            if has_main_ended() or not self._start():
                self._run(is_borrowing=True)
            _wait(stage)
        except BaseException:
            self._is_abandoned = True
            if self._has_begun and not self._has_ended:
                self.ended.acquire(timeout=_GRACE)
            raise

    def _start(self) -> bool:
        try:
            _thread.start_new_thread(self._hand_over, ())
        except RuntimeError:  # the system has no thread to spare
            return False
        return True

    def _hand_over(self) -> None:
        is_awaited = self._future is None
        try:
            threading.Thread(target=self._run, name="replaymem-save", daemon=is_awaited).start()
        except RuntimeError:
            self._run()

    def _run(self, is_borrowing: bool = False) -> None:
        try:
            if self._is_incremental:
                incremental.write(self._buffers.pop(), self._path, self._report)
            else:
                self._buffers.pop()._export(self._write, pauses=False)
        except BaseException as error:
            _drop_locals(error)
            if is_borrowing and not isinstance(error, Exception):  # Ctrl-C is for the caller
                raise
            if not self._is_abandoned:
                self._fail(error)
        else:
            if self._future is not None:
                self._future.set_result(None)
        finally:
            self._note_begun()
            self._has_ended = True
            self.ended.release()

    def _write(self, export: Export) -> None:
        with replace_atomically(self._path) as file:
            self._report()
            writing.write(file, export, self._report)
            self._report()

    def _report(self) -> None:
        if self._is_abandoned:
            raise CancelledError
        self._note_begun()

    def _note_begun(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.begun.release()

    def _fail(self, error: BaseException) -> None:
        if self._future is None:
            self.errors.append(error)
            return
        # Nobody may ever ask the future.
        logging.getLogger("replaymem").error("Saving %s failed: %r", self._path, error)
        self._future.set_exception(error)


def _wait(stage: threading.Lock) -> None:
    while not stage.acquire(timeout=_TICK):
        pass


def _drop_locals(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
