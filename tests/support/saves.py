"""Holds a save still once it has begun, so that a test decides what comes before its reading."""

import contextlib
import pickle
import threading
from unittest import mock

from replaymem._buffer.checkpoint import writing


def contents(buffer):
    """With no history of its streams."""
    copy = pickle.loads(pickle.dumps(buffer))
    copy.seed(0)
    return pickle.dumps(copy)


@contextlib.contextmanager
def held_save(buffer, path):
    """Gives a function that lets it go on. The block's end does so too, and waits for the file."""
    gate, waiting, write = threading.Event(), threading.Event(), writing._write

    def write_later(*arguments):
        waiting.set()
        gate.wait()
        write(*arguments)

    with mock.patch.object(writing, "_write", write_later):
        future = buffer.save(path, wait=False)
        assert waiting.wait(60)
    try:
        yield gate.set
    finally:
        gate.set()
        future.result(60)
