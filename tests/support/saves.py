"""Holds a save still once it has begun, so that a test decides what comes before its reading."""

import contextlib
import pickle
import threading
from unittest import mock

from replaymem._buffer import stalls
from replaymem.checkpoint import writing
from replaymem.checkpoint.incremental import cutting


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
def save_held_at(owner, name, buffer, path, incremental=False):
    """Gives the future of a save that waits to call this function, and what lets it go on."""
    gate, waiting, call = threading.Event(), threading.Event(), getattr(owner, name)

    def call_later(*arguments):
        waiting.set()
        gate.wait()
        return call(*arguments)

    with mock.patch.object(owner, name, call_later):
        future = buffer.save(path, wait=False, incremental=incremental)
        assert waiting.wait(60)
    try:
        yield future, gate.set
    finally:
        gate.set()
        future.exception(60)


@contextlib.contextmanager
def held_save(buffer, path, incremental=False):
    """Gives a function that lets it go on. The block's end does so too, and waits for the file."""
    never_ahead = mock.patch.object(stalls, "_ROOM_BYTES", 0)
    place = (cutting, "spans") if incremental else (writing, "write")
    with never_ahead, save_held_at(*place, buffer, path, incremental) as (future, go_on):
        yield go_on
    future.result()


def pieces_of_a_few_rows():
    """So that an incremental save cuts even a tiny buffer."""
    return mock.patch.multiple(cutting, _FEWEST_BYTES=1, _MOST_PIECES=6)
