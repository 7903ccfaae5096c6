"""Holds a save still once it has begun, so that a test decides what comes before its reading."""

import contextlib
import pickle
import threading
from unittest import mock

from replaymem._buffer import stalls
from replaymem.checkpoint import writing


def contents(buffer):
    """With no history of its streams."""
    copy = pickle.loads(pickle.dumps(buffer))
    copy.seed(0)
    return pickle.dumps(copy)


def started(call, *arguments, **options):
    thread = threading.Thread(target=call, args=arguments, kwargs=options, daemon=True)
    thread.start()
    thread.join(0.1)
    return thread


@contextlib.contextmanager
def save_held_at(owner, name, buffer, path):
    """Gives the future of a save that waits to call this function, and what lets it go on."""
    gate, waiting, call = threading.Event(), threading.Event(), getattr(owner, name)

    def call_later(*arguments):
        waiting.set()
        gate.wait()
        call(*arguments)

    with mock.patch.object(owner, name, call_later):
        future = buffer.save(path, wait=False)
        assert waiting.wait(60)
    try:
        yield future, gate.set
    finally:
        gate.set()
        future.exception(60)


@contextlib.contextmanager
def held_save(buffer, path):
    """Gives a function that lets it go on. The block's end does so too, and waits for the file."""
    never_ahead = mock.patch.object(stalls, "_ROOM_BYTES", 0)
    with never_ahead, save_held_at(writing, "write", buffer, path) as (future, go_on):
        yield go_on
    future.result()
