"""Logging to TensorBoard, and around progress bars."""

from __future__ import annotations

import os
import secrets
import sys
import time
import weakref
from pathlib import Path
from typing import Any

from .._util.coerce import to_reals
from .._util.optional import needs


class EventFile:
    """The methods of TensorFlow's `FileWriter`.

    tensorboardX's own queues events for a thread, and its `flush` does not wait for that.
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        with needs("TensorBoardLogger", "tensorboardX"):
            from tensorboardX.event_file_writer import EventsWriter

        self._folder = Path(log_dir)
        self._folder.mkdir(parents=True, exist_ok=True)
        # Without a suffix, two loggers made in one second would share a file.
        self._file = EventsWriter(
            str(self._folder.absolute() / "events"), f".{secrets.token_hex(4)}"
        )
        self.close = weakref.finalize(self, self._file.close)

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        """Write a `Summary` message from any library, or its bytes."""
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=None if global_step is None else int(global_step))
        event.summary.ParseFromString(
            summary if isinstance(summary, bytes) else summary.SerializeToString()
        )
        self._file.write_event(event)

    def flush(self) -> None:
        self._file.flush()


class TensorBoardLogger:
    """Writes scalars that TensorBoard can read as soon as each call returns."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self.writer = EventFile(log_dir)

    def log_scalar(self, tag: str, value: Any, step: int) -> None:
        """Write one number under a tag."""
        from tensorboardX.proto.summary_pb2 import Summary

        number = to_reals("value", value)
        if number.size != 1:
            raise ValueError(f"value must be one number, got an array of shape {number.shape}")
        scalar = Summary.Value(tag=tag, simple_value=float(number.item()))
        self.writer.add_summary(Summary(value=[scalar]), step)
        self.writer.flush()

    def close(self) -> None:
        """Close the event file."""
        self.writer.close()


class TqdmStream:
    """A stream for `logging` that does not break progress bars. Pass the class itself."""

    @classmethod
    def write(cls, msg: str) -> None:
        """Print text above any progress bar."""
        from tqdm import tqdm

        tqdm.write(msg, end="")

    @classmethod
    def flush(cls) -> None:
        """Flush the standard output."""
        sys.stdout.flush()
