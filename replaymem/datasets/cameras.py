"""Finds a table's images, and decodes and resizes them on every core.

Resizing is Pillow's antialiased bilinear filter. For a video it is FFmpeg's, which comes within a
few levels of that.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._os import limits
from .._util.coerce import brief, to_count
from .._util.nested import leaves, map_arrays
from .._util.optional import needs
from .readers.columns import row_bytes
from .readers.images import Images
from .table import Table

_LEAST_SIDE = 16  # a shorter axis is one of channels, or of stacked frames
_MOST_SIDE = 8192
_AHEAD_BYTES = 64 << 20  # of each column's decoded frames
_READ_BYTES = 1 << 20


def height_axis(array: Any) -> int | None:
    """Counted from the end. None if its rows are no images."""
    shape = array.shape[1:]
    if array.dtype != np.uint8 or len(shape) < 2:
        return None
    sides = [axis - len(shape) for axis, size in enumerate(shape) if size >= _LEAST_SIDE]
    if sides in ([-3, -2], [-2, -1]):
        return sides[0]
    return -min(len(shape), 3) if isinstance(array, Images) else None


def as_cameras(table: Table) -> Table:
    """Its images count as encoded, so that `inspect` and evicted rows leave them unread."""

    def marked(array: Any) -> Any:
        return _as_images(array) if height_axis(array) and not isinstance(array, Images) else array

    return table if table.next_obs is not None else _mapped(table, marked)


def has_images(table: Table) -> bool:
    return any(height_axis(array) for array in leaves((table.obs, table.extras)))


def has_encoded(table: Table) -> bool:
    return any(isinstance(array, Images) for array in leaves((table.obs, table.extras)))


def without_encoded(table: Table) -> Table:
    """With a zero in place of each frame that would have to be decoded."""

    def blank(array: Any) -> Any:
        return np.broadcast_to(np.uint8(0), len(array)) if isinstance(array, Images) else array

    return _mapped(table, blank)


def _mapped(table: Table, function: Callable[[Any], Any]) -> Table:
    names = ["obs", "extras"] + ["next_obs"] * (table.next_obs is not None)
    parts = {name: map_arrays(function, getattr(table, name)) for name in names}
    return dataclasses.replace(table, **parts)


class Cameras(contextlib.AbstractContextManager["Cameras"]):
    def __init__(self, resize: Any) -> None:
        self.size = None if resize is None else _to_size(resize)
        self._cores = limits.cores()
        self._pool = ThreadPoolExecutor(self._cores, "replaymem-decode")  # its threads start lazily

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def prepared(self, table: Table, evicted: int = 0) -> Table:
        """With its frames as the buffer gets them. Those of the first `evicted` may be black."""
        if self.size is None and not has_encoded(table):
            return table
        evicted *= table.next_obs is None  # else its frames say where episodes end
        return _mapped(table, functools.partial(self._column, table.name, evicted))

    def _column(self, name: str, evicted: int, array: Any) -> Any:
        axis, shape = height_axis(array), list(array.shape)
        if axis and self.size:
            shape[axis], shape[axis + 1] = self.size
        if not isinstance(array, Images) and tuple(shape) == array.shape:
            return array
        source = array if isinstance(array, Images) else _as_images(array)

        def frame_of(item: Any) -> NDArray[Any]:
            if source.resizes:
                return source.decode(item, self.size)
            frame = source.decode(item)
            if frame.shape != array.shape[1:]:
                raise ValueError(
                    f"{name} has a frame of shape {frame.shape}, not {array.shape[1:]}"
                )
            return _resized(frame, axis, self.size) if axis and self.size else frame

        ahead = min(2 * self._cores + 8, _AHEAD_BYTES // row_bytes(array))

        def frames_from(row: int) -> Iterator[NDArray[Any]]:
            first = min(max(row, evicted), len(source))
            yield from np.broadcast_to(np.zeros((), array.dtype), (first - row, *shape[1:]))
            if first < len(source):
                yield from self._in_parallel(frame_of, source.encoded(first, len(source)), ahead)

        return _Stream(tuple(shape), array.dtype, frames_from)

    def _in_parallel(
        self, work: Callable[[Any], Any], items: Iterable[Any], ahead: int
    ) -> Iterator[Any]:
        if self._cores == 1:  # each frame is then used while it is in the cache
            yield from map(work, items)
            return
        waiting: collections.deque[Future[Any]] = collections.deque()
        for item in items:
            waiting.append(self._pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


@dataclasses.dataclass
class _Stream:
    """Frames that are sliced in order. It keeps the last slice's, which the next may overlap."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    frames_from: Callable[[int], Iterator[NDArray[Any]]]
    first: int = -1
    held: list[NDArray[Any]] = dataclasses.field(default_factory=list)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        if not self.first <= start < self.first + len(self.held) + bool(self.held):
            self._coming, self.first, self.held = self.frames_from(start), start, []
        self.held, self.first = self.held[start - self.first :], start
        self.held += itertools.islice(self._coming, max(stop - start - len(self.held), 0))
        return np.stack(self.held[: stop - start])


def _to_size(resize: Any) -> tuple[int, int]:
    if not isinstance(resize, tuple | list) or len(resize) != 2:
        raise TypeError(f"resize must be (height, width), got {brief(resize)}")
    height, width = (to_count("each side of resize", side, 1, _MOST_SIDE) for side in resize)
    with needs("resize=", "Pillow"):
        import PIL  # noqa: F401
    return height, width


def _as_images(array: Any) -> Images:
    step = max(_READ_BYTES // row_bytes(array), 1)

    def rows(start: int, stop: int) -> Iterator[NDArray[Any]]:
        for first in range(start, stop, step):
            yield from array[first : min(first + step, stop)]

    return Images(array.shape, rows, np.asarray)


def _resized(frame: NDArray[Any], axis: int, size: tuple[int, int]) -> NDArray[Any]:
    """Pillow's bilinear filter widens as it shrinks, and is what torchvision's `Resize` copies."""
    from PIL import Image

    if frame.ndim > -axis:
        return np.stack([_resized(part, axis, size) for part in frame])
    if frame.ndim == 3 and frame.shape[-1] != 3:  # Pillow would take a fourth channel for opacity
        return np.moveaxis(_resized(np.moveaxis(frame, -1, 0), -2, size), 0, -1)
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))
