"""Reads cartpole++ event logs: length-prefixed protobuf episodes, plain or gzipped."""

from __future__ import annotations

import gzip
import io
import itertools
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._files.identify import refuse_foreign
from .._util.optional import needs

with needs("reading an event log", "protobuf", "Pillow"):
    import google.protobuf
    from google.protobuf.message import DecodeError
    from PIL.PngImagePlugin import PngImageFile

    from ._event_schema import EpisodeMessage

if tuple(map(int, google.protobuf.__version__.split(".")[:2])) < (4, 25):
    raise ImportError(
        f"protobuf {google.protobuf.__version__} can crash on a valid event log: "
        "pip install 'protobuf>=4.25'"
    )

__all__ = ["LoggedEpisode", "read_episodes"]

_MAX_RECORD_BYTES = 256 << 20
_MAX_EPISODE_VALUES = 1 << 30
_MAX_RENDER_SIDE = 8192
_POSE_LENGTH = 7
_GZIP_MAGIC = b"\x1f\x8b\x08"


class LoggedEpisode(NamedTuple):
    """An episode with one more state than it has steps. The last step is terminal."""

    states: NDArray[Any]
    actions: NDArray[np.float32]
    rewards: NDArray[np.float32]
    origin: str
    """The file and the byte offset, for messages."""


def read_episodes(
    path: str | os.PathLike[str],
    state_shape: tuple[int, ...] | None = None,
    *,
    raw_pixels: bool = False,
) -> Iterator[LoggedEpisode]:
    """Yield a log's episodes one at a time, skipping those with no step.

    A state is ``(repeats, 2, 7)`` poses, or ``(height, width, 3, cameras, repeats)`` pixels
    from 0 to 1 (uint8 with `raw_pixels`). An episode that is damaged, or whose states are not
    of `state_shape`, raises a `ValueError` that gives its offset in the uncompressed log.
    """
    with Path(path).open("rb") as file:
        gzipped = _is_gzipped(file)
        stream = gzip.GzipFile(fileobj=file) if gzipped else file
        offset = 0
        while True:
            origin = f"{path}, record at byte {offset}" + (" once unzipped" if gzipped else "")
            try:
                record = _read_record(stream)
                if record is None:
                    return
                episode = _decode(record, origin, state_shape, raw_pixels)
            except (DecodeError, EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
                if offset == 0:
                    refuse_foreign(Path(path), "an event log")
                raise ValueError(f"{origin}: {_cause(error)}") from error
            if episode is not None:
                yield episode
            offset += 4 + len(record)


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the log is cut short"
    return (
        str(error) if isinstance(error, ValueError) else f"damaged, or not an event log ({error})"
    )


def _is_gzipped(file: io.BufferedReader) -> bool:
    start = file.peek(5)[:5]
    if not start.startswith(_GZIP_MAGIC):
        return False
    if start[4:] != b"\x0a" or not file.seekable():
        return True
    # A plain log can start alike: a length of 0x088B1F, and then the tag of an event.
    try:
        return not EpisodeMessage.FromString(_read_record(file)).event
    except (DecodeError, EOFError, ValueError):
        return True
    finally:
        file.seek(0)


def _read_record(stream: io.BufferedIOBase) -> bytes | None:
    prefix = stream.read(4)
    if not prefix:
        return None
    if len(prefix) < 4:
        raise EOFError
    length = int.from_bytes(prefix, "little", signed=True)
    if not 0 <= length <= _MAX_RECORD_BYTES:
        raise ValueError(
            f"damaged, or not an event log (a record of {length:,} bytes, "
            f"where the limit is {_MAX_RECORD_BYTES:,})"
        )
    record = stream.read(length)
    if len(record) < length:
        raise EOFError
    return record


def _decode(
    record: bytes, origin: str, expected: tuple[int, ...] | None, raw_pixels: bool
) -> LoggedEpisode | None:
    events = EpisodeMessage.FromString(record).event
    if record and not events:
        raise ValueError("damaged, or not an event log (a record with no event)")
    if len(events) < 2:
        return None
    shape = _state_shape(events[0])
    if expected is not None and shape != expected:
        raise ValueError(f"its states have shape {shape}, expected {expected}")
    if len(events) * math.prod(shape) > _MAX_EPISODE_VALUES:
        raise ValueError(f"its states pass the limit of {_MAX_EPISODE_VALUES:,} values an episode")

    pixels = len(shape) == 5
    states = np.empty((len(events), *shape), np.uint8 if pixels else np.float32)
    for number, event in enumerate(events):
        try:
            if _state_shape(event) != shape:
                raise ValueError(f"its state has shape {_state_shape(event)}, expected {shape}")
            (_read_pixels if pixels else _read_poses)(event, states[number])
            if number and len(event.action) != len(events[1].action):
                raise ValueError(
                    f"its action has {len(event.action)} values, expected {len(events[1].action)}"
                )
        except ValueError as error:
            raise ValueError(f"event {number}: {error}") from error
    steps = events[1:]
    return LoggedEpisode(
        states / np.float32(255) if pixels and not raw_pixels else states,
        np.array([list(event.action) for event in steps], np.float32),
        np.array([event.reward for event in steps], np.float32),
        origin,
    )


def _state_shape(event: Any) -> tuple[int, ...]:
    if not event.state:
        raise ValueError("an event has no state")
    renders = event.state[0].render
    if not renders:
        return (len(event.state), 2, _POSE_LENGTH)
    height, width = renders[0].height, renders[0].width
    if not (0 < height <= _MAX_RENDER_SIDE and 0 < width <= _MAX_RENDER_SIDE):
        raise ValueError(f"a render is {height} by {width}; the limit is {_MAX_RENDER_SIDE} a side")
    return (height, width, 3, len(renders), len(event.state))


def _read_poses(event: Any, out: NDArray[Any]) -> None:
    for repeat, state in enumerate(event.state):
        for body, pose in enumerate([state.cart_pose, state.pole_pose]):
            if len(pose) != _POSE_LENGTH:
                raise ValueError(f"a pose has {len(pose)} values, expected {_POSE_LENGTH}")
            out[repeat, body] = list(pose)


def _read_pixels(event: Any, out: NDArray[Any]) -> None:
    height, width, _, cameras, repeats = out.shape
    if any(len(state.render) != cameras for state in event.state):
        raise ValueError(f"not every repeat has {cameras} renders")
    for repeat, camera in itertools.product(range(repeats), range(cameras)):
        png = event.state[repeat].render[camera].png
        out[..., camera, repeat] = _decode_png(png, height, width)


def _decode_png(png: bytes, height: int, width: int) -> NDArray[np.uint8]:
    try:
        PngImageFile(io.BytesIO(png)).verify()  # decoding alone skips the data's checksums
        image = PngImageFile(io.BytesIO(png))
        if image.size != (width, height):
            raise ValueError(
                f"a render is {image.height} by {image.width}, expected {height} by {width}"
            )
        if image.mode.startswith("I"):
            raise ValueError("a render is 16-bit greyscale, expected 8 bits a channel")
        return np.asarray(image.convert("RGBA"))[..., :3]
    except (EOFError, IndexError, OSError, SyntaxError) as error:
        raise ValueError(f"a render is not a whole PNG ({error})") from error
