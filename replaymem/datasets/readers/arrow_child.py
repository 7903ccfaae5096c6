"""The half of `arrow_table` that runs in the child.

No extension type is registered here, so each is read as the plain type that stores it. A *part* is
a row group of a parquet file, or a batch of an Arrow file.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MAX_ROWS = 1_000_000_000
_MAX_NESTING = 16
_BATCH_BYTES = 4 << 20
_KINDS = dict.fromkeys(["string", "large_string", "string_view"], "text")
_KINDS |= dict.fromkeys(["binary", "large_binary", "binary_view"], "files")


class _UnfitError(Exception):
    """Says what a column has that a field cannot hold."""


class Reader:
    def __init__(
        self, note_progress: Callable[[], None], path: str, most_bytes: int, most_columns: int
    ) -> None:
        import pyarrow
        import pyarrow.parquet

        self._pa, self._note_progress, self._most_bytes = pyarrow, note_progress, most_bytes
        file = pyarrow.memory_map(path)  # given a name, a reader could take it for a URL
        magic, self._parquet, self._batches = file.read(6), None, []
        file.seek(0)
        with self._naming_damage():
            if magic.startswith(b"PAR1"):
                self._parquet = pyarrow.parquet.ParquetFile(file)
                schema = self._parquet.schema_arrow
            elif magic == b"ARROW1":
                schema = (table := pyarrow.ipc.open_file(file).read_all()).schema
                self._batches = table.to_batches()
            else:
                schema = (stream := pyarrow.ipc.open_stream(file)).schema
                self._batches = list(stream)
                if file.read_at(8, max(file.size() - 8, 0)) != b"\xff" * 4 + bytes(4):
                    raise OSError("it lacks the mark of its end")
        self._types = dict(zip(schema.names, schema.types, strict=True))
        paths = list(itertools.islice(self._leaves(schema, ()), most_columns + 1))
        if len(paths) > most_columns:
            raise ValueError(f"it passes the limit of {most_columns:,} columns")
        self._paths = {".".join(path): path for path in paths}
        if len(self._paths) < len(paths) or len(self._types) < len(schema):
            raise ValueError("two of its columns have one name")
        with self._naming_damage():
            self._check_claims()
        self._forms: dict[str, tuple[bool, list[int], Any, Any]] = {}
        self._cursors: dict[tuple[str, bool], tuple[int, Any, Iterator[Any]]] = {}

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, self._pa.ArrowException) as error:
            raise ValueError(f"it is cut short or damaged ({error}); download it again") from error

    def _leaves(self, fields: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for field in fields:
            if self._pa.types.is_struct(field.type) and len(path) < _MAX_NESTING:
                yield from self._leaves(field.type, (*path, field.name))
            else:
                yield (*path, field.name)

    def _check_claims(self) -> None:
        self._rows, values = sum(batch.num_rows for batch in self._batches), 0
        self._bytes: collections.Counter[str] = collections.Counter()
        if self._parquet is not None:
            about, paths = self._parquet.metadata, self._parquet.reader.column_paths
            for group in map(about.row_group, range(about.num_row_groups)):
                self._rows += group.num_rows
                for number, (top, *_) in enumerate(paths):
                    values += (chunk := group.column(number)).num_values
                    self._bytes[top] += chunk.total_uncompressed_size
        self._least_bytes = max(8 * values, 1)  # as a batch of every column is held at once
        if not 0 <= self._rows <= _MAX_ROWS or max(self._rows, values) > self._most_bytes:
            raise ValueError(
                f"it claims {max(self._rows, values):,} values, which is too many for its size"
            )

    def names(self) -> list[str]:
        return list(self._paths)

    def outline(self) -> list[Any]:
        """Its number of rows, and what each column holds, with no struct taken apart."""
        return [self._rows, {name: self._kind(each) for name, each in self._types.items()}]

    def _kind(self, each: Any) -> str:
        types, each = self._pa.types, getattr(each, "storage_type", each)
        if types.is_dictionary(each):
            return self._kind(each.value_type)
        if hasattr(each, "value_type"):  # a list
            return "numbers" if self._kind(each.value_type) == "numbers" else "other"
        if types.is_integer(each) or types.is_floating(each) or types.is_boolean(each):
            return "numbers"
        if types.is_struct(each):  # as Hugging Face stores images
            return "files" if each.get_field_index("bytes") >= 0 else "other"
        return _KINDS.get(str(each), "other")

    def _parts(self, name: str, unlisted: bool) -> Iterator[Any]:
        top, *inner = self._paths.get(name, [name])
        batches = self._batches
        with self._naming_damage():
            if self._parquet is not None:
                rows = _BATCH_BYTES * self._rows // max(self._bytes[top], self._least_bytes)
                batches = self._parquet.iter_batches(max(rows, 1), None, [top], use_threads=False)
            for batch in batches:
                self._note_progress()
                (array := batch.column(top)).validate(full=True)
                for field in inner:
                    array = importlib.import_module("pyarrow.compute").struct_field(array, field)
                array = self._plain(array)
                if unlisted and (not self._is_list(array) or array.null_count):
                    raise _UnfitError("no list in each row")
                if unlisted:  # a batch may hold a thousand episodes
                    yield from (array.slice(row, 1).flatten() for row in range(len(array)))
                else:
                    yield array

    def _plain(self, array: Any) -> Any:
        if isinstance(array, self._pa.ExtensionArray):
            return array.storage
        return array.dictionary_decode() if self._pa.types.is_dictionary(array.type) else array

    def _is_list(self, array: Any) -> bool:
        kinds = self._pa.ListArray, self._pa.LargeListArray, self._pa.FixedSizeListArray
        return isinstance(array, kinds) and not isinstance(array, self._pa.MapArray)

    def _values(self, array: Any, depth: int = 0) -> tuple[Any, Any]:
        """Those of the cells that are filled, and flags for the others."""
        array = self._plain(array)
        gaps = np.zeros(len(array), bool)
        if array.null_count:
            gaps, array = array.is_null().to_numpy(zero_copy_only=False), array.drop_null()
        if gaps.all():
            return None, gaps
        if self._is_list(array) and depth < _MAX_NESTING:
            if hasattr(array.type, "list_size"):
                bounds = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
            else:
                bounds = array.offsets.to_numpy()
            # Not by `flatten`, which imports `pyarrow.compute`, in a fifth of a child's start.
            items, lengths = array.values[bounds[0] : bounds[-1]], np.zeros(len(gaps), np.int64)
            lengths[~gaps] = np.diff(bounds)
            if (gaps := lengths == 0).all():
                return None, gaps
            items, holes = self._values(items, depth + 1)
            if holes.any() or (lengths[~gaps] != lengths.max()).any():
                raise _UnfitError("lists of several lengths, or with empty items")
            return items.reshape(-1, lengths.max(), *items.shape[1:]), gaps
        kind = "other" if hasattr(array.type, "value_type") else self._kind(array.type)
        if kind != "numbers" and (kind != "text" or depth):
            raise _UnfitError(f"values of the type {array.type}")
        return array.to_numpy(zero_copy_only=False), gaps

    def describe(self, name: str, unlisted: bool) -> list[Any]:
        """Its shape and dtype, whether it has empty cells, and what it has if not numbers."""
        starts, forms, has_gaps = [0], set(), False
        try:
            for part in self._parts(name, unlisted):
                values, gaps = self._values(part)
                starts.append(starts[-1] + len(gaps))
                has_gaps |= bool(gaps.any())
                forms |= set() if values is None else {(values.shape[1:], values.dtype)}
            if len(forms) > 1:
                raise _UnfitError("lists of several lengths")
        except _UnfitError as error:
            return [[0], "O", False, str(error)]
        if len(starts) == 2:  # its only part need not be read again
            self._cursors[name, unlisted] = 0, part, iter(())
        shape, dtype = forms.pop() if forms else ((), np.dtype(float))
        self._forms[name] = unlisted, starts, shape, dtype
        code, fault = ("U", "text") if dtype.hasobject else (dtype.str, "")
        return [[starts[-1], *shape], code, has_gaps, fault]

    def lengths(self, name: str) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self._forms[name][1])]

    def _read(self, name: str, start: int, stop: int) -> tuple[Any, Any]:
        if name not in self._forms:  # another file was open meanwhile
            self.describe(name, False)
        unlisted, _, shape, dtype = self._forms[name]
        values = np.full((stop - start, *shape), "" if dtype.hasobject else 0, dtype)
        gaps, first = np.zeros(stop - start, bool), 0
        for piece in self._pieces(name, unlisted, start, stop):
            rows = slice(first, first := first + len(piece))
            filled, gaps[rows] = self._values(piece)
            if filled is not None:
                values[rows][~gaps[rows] if len(filled) < len(piece) else ...] = filled
        return values, gaps

    def _pieces(self, name: str, unlisted: bool, start: int, stop: int) -> Iterator[Any]:
        """Parts come in order, so to go back is to begin again."""
        if (key := (name, unlisted)) not in self._cursors or self._cursors[key][0] > start:
            self._cursors[key] = 0, (), self._parts(name, unlisted)
        first, part, rest = self._cursors[key]
        while start < stop:
            while start >= first + len(part):
                first, part = first + len(part), next(rest, None)
                if part is None:
                    raise ValueError(f"{name!r} has too few rows; download it again")
                self._cursors[key] = first, part, rest
            yield (piece := part.slice(start - first, stop - start))
            start += len(piece)

    def rows(self, name: str, start: int, stop: int) -> memoryview:
        return memoryview(self._read(name, start, stop)[0].reshape(-1).view("u1"))

    def gaps(self, name: str, start: int, stop: int) -> memoryview:
        return memoryview(self._read(name, start, stop)[1].view("u1"))

    def texts(self, name: str, start: int, stop: int) -> list[str]:
        return list(self._read(name, start, stop)[0])

    def objects(self, name: str, start: int, stop: int) -> Any:
        """What JSON has no form for is None."""
        pieces = self._pieces(name, False, start, stop)
        cells = [cell for piece in pieces for cell in piece.to_pylist()]
        return json.loads(json.dumps(cells, default=lambda _: None))

    def file_in(self, name: str, row: int) -> memoryview | str | None:
        """Its bytes, or else its path."""
        cell = next(self._pieces(name, False, row, row + 1))[0].as_py()
        data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if isinstance(data, bytes):
            return memoryview(data)
        return path if isinstance(path, str) else None
