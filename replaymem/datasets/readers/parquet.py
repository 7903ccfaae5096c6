"""The columns of a Parquet file, each read a few rows at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.optional import needs
from .columns import MAX_ARRAYS, LazyArray, Texts
from .folder import damaged

_MAX_ROWS = 20_000_000
_MAX_ROW_BYTES = 256 << 20
_BATCH_BYTES = 256 << 10
_BATCH_ROWS = 8192


class ParquetFile:
    def __init__(self, path: Path, opened: contextlib.ExitStack) -> None:
        with needs(f"Reading {path}", "pyarrow"):
            import pyarrow
            import pyarrow.parquet

        self.path, self._types = path, pyarrow.types
        self._faults = functools.partial(
            damaged, path, pyarrow.ArrowException, OSError, UnicodeError, OverflowError
        )
        with self._faults():
            file = opened.enter_context(pyarrow.OSFile(str(path)))  # so no name is taken for a URL
            self._file = pyarrow.parquet.ParquetFile(file, buffer_size=64 << 10, pre_buffer=False)
            schema, about = self._file.schema_arrow, self._file.metadata
            self.types = dict(zip(schema.names, schema.types, strict=True))
            self._leaves = self._file.reader.column_paths
            self._groups = [about.row_group(number) for number in range(about.num_row_groups)]
        self._starts = np.cumsum(
            [0, *(max(group.num_rows, 0) for group in self._groups)], 0, object
        )
        self.rows = int(self._starts[-1])
        if self.rows > _MAX_ROWS or len(schema) > MAX_ARRAYS:
            raise ValueError(
                f"{path} passes the limit of {_MAX_ROWS:,} rows, or {MAX_ARRAYS:,} columns"
            )
        if len(self.types) < len(schema):
            raise ValueError(f"{path} has two columns of one name")

    def column(self, name: str) -> Any:
        """Numbers or text. A column of anything else has objects, and cannot be read."""
        kind = self._type_of(name)
        if self._types.is_string(kind) or self._types.is_large_string(kind):
            values = self.values(name)
            return Texts(self.rows, lambda *span: [text or "" for text in values(*span)])
        while self._is_list(kind):
            kind = kind.value_type
        tests = [self._types.is_integer, self._types.is_floating, self._types.is_boolean]
        if not self.rows or not any(test(kind) for test in tests):
            return np.broadcast_to(np.empty((), object), self.rows)
        pieces = self._reader(name)
        first = self._numbers(name, next(pieces(0, 1)), None)
        shape = first.shape[1:]

        def read(start: int, stop: int) -> NDArray[Any]:
            return np.concatenate(
                [self._numbers(name, each, shape) for each in pieces(start, stop)]
            )

        grain = min(max(_BATCH_BYTES // max(first.nbytes, 1), 1), _BATCH_ROWS)
        return LazyArray((self.rows, *shape), first.dtype, read, grain)

    def values(self, name: str) -> Callable[[int, int], Iterator[Any]]:
        """A function that gives some rows of a column, as Python's objects."""
        pieces = self._reader(name)

        def rows(start: int, stop: int) -> Iterator[Any]:
            for piece in pieces(start, stop):
                with self._faults():
                    found = piece.to_pylist()
                yield from found

        return rows

    def holds_files(self, name: str) -> bool:
        """Whether it has bytes, alone or beside a path, as Hugging Face stores images."""
        if name not in self.types:
            return False
        if self._types.is_struct(kind := self._type_of(name)):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(self._types.is_binary(kind) or self._types.is_large_binary(kind))

    def _type_of(self, name: str) -> Any:
        if name not in self.types:
            raise ValueError(f"{self.path} has no column {name!r}")
        kind = self.types[name]
        kind = kind.value_type if self._types.is_dictionary(kind) else kind
        return getattr(kind, "storage_type", kind)

    def _is_list(self, kind: Any) -> bool:
        tests = [self._types.is_list, self._types.is_large_list, self._types.is_fixed_size_list]
        return any(test(kind) for test in tests)

    def _numbers(self, name: str, values: Any, wanted: tuple[int, ...] | None) -> NDArray[Any]:
        shape, values = [len(values)], getattr(values, "storage", values)
        while self._is_list(values.type) and not values.null_count:
            lengths = values.value_lengths().to_numpy()
            shape.append(int(lengths[0]) if len(lengths) else 0)
            values = values.flatten()
            if (lengths != shape[-1]).any():
                wanted = (-1,)
        if values.null_count or wanted not in (None, tuple(shape[1:])):
            fault = "has missing values" if values.null_count else "changes its shape between rows"
            raise ValueError(
                f"{name!r} of {self.path} {fault}; leave it out with keys= (or --keys)"
            )
        return np.reshape(values.to_numpy(zero_copy_only=False), shape)

    def _reader(self, name: str) -> Callable[[int, int], Iterator[Any]]:
        """It is quick for rows that follow those which it last gave."""
        self._type_of(name)
        batches: Iterator[Any] = iter(())
        first = self.rows
        batch: Any = []

        def pieces(start: int, stop: int) -> Iterator[Any]:
            nonlocal batches, first, batch
            while start < stop:
                group = int(np.searchsorted(self._starts, start, "right")) - 1
                if not self._starts[group] <= first <= start:
                    batches, first, batch = self._batches(name, group), self._starts[group], []
                while start >= first + len(batch):
                    first, batch = first + len(batch), next(batches, [])
                    if not len(batch):
                        raise ValueError(f"{self.path} is damaged: {name!r} has too few rows")
                piece = batch[start - first : stop - first]
                start += len(piece)
                yield piece

        return pieces

    def _batches(self, name: str, number: int) -> Iterator[Any]:
        group = self._groups[number]
        with self._faults():
            # Reading checks the column's metadata. To ask for it while it is damaged would abort.
            next(self._file.iter_batches(1, [number], [name], use_threads=False), None)
            chunks = [group.column(n) for n, path in enumerate(self._leaves) if path[0] == name]
            size = sum(max(each.total_uncompressed_size, 8 * each.num_values) for each in chunks)
        if (each := max(size // group.num_rows, 1)) > _MAX_ROW_BYTES:
            raise ValueError(f"{name!r} of {self.path} passes the limit of 256 MiB a row")
        rows = min(max(_BATCH_BYTES // each, 1), _BATCH_ROWS)
        with self._faults():
            for batch in self._file.iter_batches(rows, [number], [name], use_threads=False):
                yield batch.column(name)


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[ParquetFile]:
    with contextlib.ExitStack() as opened:
        yield ParquetFile(path, opened)
