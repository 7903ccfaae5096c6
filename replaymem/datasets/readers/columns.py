"""Arrays in other projects' files, read a block of rows at a time."""

from __future__ import annotations

import contextlib
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..._util.coerce import to_numbers

MAX_ARRAYS = 4096
BEST_RATIO = 1100  # a little above deflate's
_EXACT_IN_FLOAT64 = 1 << 53
_SPARE_BYTES = 16 << 20  # HDF5 stores no zeros that were never written
_READ_AHEAD_BYTES = 64 << 10
# NumPy parses a header as Python, and lets the parser's errors through.
SYMPTOMS = (
    EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


class LazyArray:
    """An array that can only be sliced. It keeps its last block, which the next may overlap.

    `read(start, stop)` gives those rows. It is asked for whole multiples of `grain` rows. A grain
    of 0 says that to read a row again costs less than to keep it.
    """

    def __init__(
        self,
        shape: Iterable[int],
        dtype: np.dtype[Any],
        read: Callable[[int, int], NDArray[Any]],
        grain: int = 1,
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype.newbyteorder("=")
        self._read, self._grain = read, grain
        self._first, self._block = 0, np.empty(0)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if not self._grain:
            return self._read(start, stop).astype(self.dtype, copy=False)
        end = self._first + len(self._block)
        if start < self._first or stop > end:
            overlaps = self._first <= start < end
            begin = end if overlaps else start - start % self._grain
            kept = self._block[start - self._first :].copy() if overlaps else None
            self._first, self._block = 0, np.empty(0)  # so that two blocks are not held at once
            block = self._read(begin, min(stop + -stop % self._grain, len(self)))
            block = block.astype(self.dtype, copy=False)
            self._first = start if overlaps else begin
            self._block = block if kept is None else np.concatenate([kept, block])
        return self._block[start - self._first : stop - self._first]

    def part(self, first: int, count: int) -> LazyArray:
        return rows_of(self, first, count)


class Texts(LazyArray):
    """A `str` for each row."""

    def __init__(self, rows: int, read: Callable[[int, int], Any]) -> None:
        super().__init__([rows], np.dtype(object), lambda *span: np.array(read(*span), object))

    def part(self, first: int, count: int) -> Texts:
        return Texts(count, lambda start, stop: self[first + start : first + stop])


def texts_in(array: Any) -> Texts:
    """For an array of `str`, or of bytes in UTF-8."""
    read = np.char.decode if array.dtype.kind == "S" else np.asarray
    return Texts(array.shape[0], lambda start, stop: read(array[start:stop]))


def rows_of(array: Any, first: int, count: int) -> LazyArray:
    shape = (count, *array.shape[1:])
    return LazyArray(shape, array.dtype, lambda start, stop: array[first + start : first + stop])


def row_bytes(array: Any) -> int:
    return int(array.dtype.itemsize * math.prod(array.shape[1:]))


def holds_rows(array: Any) -> bool:
    """Whether it has a first axis, and numbers in each row."""
    return array.dtype.kind in "biufc" and len(array.shape) > 0 and row_bytes(array) > 0


def holds_text(array: Any) -> bool:
    return isinstance(array, Texts) or (array.dtype.kind in "SU" and len(array.shape) == 1)


def can_be_kept(array: Any) -> bool:
    """Whether a field could hold its rows. The bytes of a long double vary by platform."""
    return holds_rows(array) and array.dtype.char not in "gG"


def nest(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Paths with slashes become dicts within dicts."""
    nested: dict[str, Any] = {}
    for path, value in items:
        *groups, last = path.split("/")
        parent: Any = nested
        for group in groups:
            parent = parent.setdefault(group, {}) if isinstance(parent, dict) else None
        if not isinstance(parent, dict) or last in parent:
            raise ValueError(f"{path!r} uses one name for both an array and a group")
        parent[last] = value
    return nested


def paths_in(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What `nest` takes."""
    for key, part in nested.items():
        if not isinstance(key, str):
            raise TypeError(f"extras must have strings for keys, and have {key!r}")
        if isinstance(part, Mapping):
            yield from paths_in(part, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", part


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With demo_10 after demo_9."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(32), name), name))


def widen_exactly(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy's common dtype for int64 and uint64, or for either and a float, rounds."""
    if dtype.hasobject:  # text
        return np.asarray(values)
    array = to_numbers("an array", values)
    if array.dtype.kind in "iu" and dtype.kind in "fc" and array.size:
        largest = max(int(array.min()), int(array.max()), key=abs)
        if abs(largest) > _EXACT_IN_FLOAT64:
            raise ValueError(
                f"{largest} is {array.dtype}, and other rows of its field are not; {dtype} would "
                "have to hold both, and is not exact at that size, so give them all one dtype"
            )
    return array.astype(dtype, copy=False)


def check_size(path: Path, columns: Iterable[LazyArray]) -> None:
    """Refuse arrays that the file is too small to hold, before any is read."""
    claimed = sum(len(column) * row_bytes(column) for column in columns if holds_rows(column))
    if claimed > BEST_RATIO * (size := path.stat().st_size) + _SPARE_BYTES:
        raise ValueError(f"{path} claims {claimed:,} bytes of arrays, and has only {size:,}")


@contextlib.contextmanager
def _naming_faults(name: object) -> Iterator[None]:
    try:
        yield
    except SYMPTOMS as error:
        cause = "it is cut short" if isinstance(error, EOFError) else error
        raise ValueError(f"{name} is damaged: {cause}; download or copy it again") from error


def in_stream(
    name: str, file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: Any, by_column: bool
) -> LazyArray:
    """The array whose bytes begin at `offset`. One that is stored by column is read whole."""
    size = dtype.itemsize * math.prod(shape[1:])

    def read(start: int, stop: int) -> NDArray[Any]:
        with _naming_faults(name):
            file.seek(offset + start * size)
            data = file.read((stop - start) * size)
            if len(data) < (stop - start) * size:
                raise EOFError
        values = np.frombuffer(data, dtype)
        return values.reshape((stop - start, *shape[1:]), order="F" if by_column else "C")

    # With a grain of 2 or more, skipping row 0 needs no seek, which turns a zip's checksum off.
    grain = shape[0] if by_column and shape else _READ_AHEAD_BYTES // max(size, 1)
    return LazyArray(shape, dtype, read, max(grain, 2))


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[dict[str, LazyArray]]:
    """Its arrays by name. Those of objects are listed, and never unpickled."""
    with contextlib.ExitStack() as opened:
        file = opened.enter_context(path.open("rb"))
        with _naming_faults(path):
            archive = opened.enter_context(zipfile.ZipFile(file))
        if len(archive.infolist()) > MAX_ARRAYS:
            raise ValueError(f"{path} passes the limit of {MAX_ARRAYS:,} arrays")
        columns = {}
        for entry in (each for each in archive.infolist() if each.filename.endswith(".npy")):
            name = entry.filename.removesuffix(".npy")
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name!r} of {path} is packed in a way that NumPy never packs")
            with _naming_faults(where := f"{name!r} of {path}"):
                member = opened.enter_context(archive.open(entry))
                columns[name] = _of_npy(where, member, entry.file_size)
        check_size(path, columns.values())
        yield columns


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)


def _of_npy(name: str, file: IO[bytes], size: int) -> LazyArray:
    shape, by_column, dtype = read_npy_header(file)
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and (needed != size or min(shape, default=0) < 0):
        raise ValueError(f"its shape {shape} needs {needed:,} bytes, and it has {size:,}")
    return in_stream(name, file, file.tell(), shape, dtype, by_column)
