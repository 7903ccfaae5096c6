"""Whether threads run, asked in ways that Ctrl-C cannot spoil.

Up to Python 3.12, a `Thread.is_alive` that is interrupted marks its thread as ended for good. If
that is the main one, Python then exits without waiting for the others, and their work is lost.
"""

from __future__ import annotations

import threading


def is_running(thread: threading.Thread) -> bool:
    return thread in threading.enumerate()


def has_main_ended() -> bool:
    """If so, Python may not wait for a thread that starts now."""
    return getattr(threading, "_SHUTTING_DOWN", True) and not threading.main_thread().is_alive()
