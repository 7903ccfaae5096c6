"""The half of `arrow_table` that runs in the child.

No extension type is registered here, so each is read as the plain type that stores it. A *part* is
a row group of a parquet file, or a batch of an Arrow file.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MAX_ROWS = 1_000_000_000
_MAX_NESTING = 16
_BATCH_BYTES = 4 << 20


class _UnfitError(Exception):
    """Says what a column has that a field cannot hold."""


class Reader:
    def __init__(
        self, note_progress: Callable[[], None], path: str, most_bytes: int, most_columns: int
    ) -> None:
        import pyarrow
        import pyarrow.compute
        import pyarrow.parquet

        self._pa, self._note_progress, self._most_bytes = pyarrow, note_progress, most_bytes
        file = pyarrow.memory_map(path)  # given a name, a reader could take it for a URL
        magic, self._parquet, self._batches = file.read(6), None, []
        file.seek(0)
        try:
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
        except (OSError, pyarrow.ArrowException) as error:
            raise ValueError(f"it is damaged or cut short ({error}); download it again") from error
        paths = list(itertools.islice(self._leaves(schema, ()), most_columns + 1))
        if len(paths) > most_columns:
            raise ValueError(f"it passes the limit of {most_columns:,} columns")
        self._paths = {".".join(path): path for path in paths}
        if len(self._paths) < len(paths):
            raise ValueError("two of its columns have one name")
        self._check_claims()
        self._forms: dict[str, tuple[bool, list[int], Any, Any]] = {}
        self._cursors: dict[str, tuple[int, Any, Iterator[Any]]] = {}

    def _leaves(self, fields: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for field in fields:
            if self._pa.types.is_struct(field.type) and len(path) < _MAX_NESTING:
                yield from self._leaves(field.type, (*path, field.name))
            else:
                yield (*path, field.name)

    def _check_claims(self) -> None:
        rows, values, self._batch_rows = sum(batch.num_rows for batch in self._batches), 0, 1
        if self._parquet is not None:
            about = self._parquet.metadata
            groups = [about.row_group(number) for number in range(about.num_row_groups)]
            values = sum(g.column(n).num_values for g in groups for n in range(g.num_columns))
            rows = sum(group.num_rows for group in groups)
            self._batch_rows = max(_BATCH_BYTES * rows // max(8 * values, 1), 1)
        if rows > _MAX_ROWS or max(rows, values) > self._most_bytes:
            raise ValueError(
                f"it claims {max(rows, values):,} values, which is too many for its size"
            )

    def names(self) -> list[str]:
        return list(self._paths)

    def _parts(self, name: str, unlisted: bool) -> Iterator[Any]:
        top, *inner = self._paths[name]
        batches = self._batches
        if self._parquet is not None:
            batches = self._parquet.iter_batches(self._batch_rows, columns=[top], use_threads=False)
        for batch in batches:
            self._note_progress()
            (array := batch.column(top)).validate(full=True)
            for field in inner:
                array = self._pa.compute.struct_field(array, field)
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
        return isinstance(array, kinds)

    def _values(self, array: Any, depth: int = 0) -> tuple[Any, Any]:
        """Those of the cells that are filled, and flags for the others."""
        array, types = self._plain(array), self._pa.types
        gaps = array.is_null().to_numpy(zero_copy_only=False)
        if gaps.all():
            return None, gaps
        if self._is_list(array) and depth < _MAX_NESTING:
            lengths = self._pa.compute.list_value_length(array).fill_null(0).to_numpy()
            if (gaps := lengths == 0).all():
                return None, gaps
            items, holes = self._values(array.flatten(), depth + 1)
            if holes.any() or (lengths[~gaps] != lengths.max()).any():
                raise _UnfitError("lists of several lengths, or with empty items")
            return items.reshape(-1, lengths.max(), *items.shape[1:]), gaps
        is_text = not depth and str(array.type) in ("string", "large_string", "string_view")
        tests = types.is_integer, types.is_floating, types.is_boolean
        if not is_text and not any(test(array.type) for test in tests):
            raise _UnfitError(f"values of the type {array.type}")
        return array.drop_null().to_numpy(zero_copy_only=False), gaps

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
        shape, dtype = forms.pop() if forms else ((), np.dtype(float))
        self._forms[name] = unlisted, starts, shape, dtype
        self._cursors.pop(name, None)
        code, fault = ("U", "text") if dtype.hasobject else (dtype.str, "")
        return [[starts[-1], *shape], code, has_gaps, fault]

    def lengths(self, name: str) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self._forms[name][1])]

    def _read(self, name: str, start: int, stop: int) -> tuple[Any, Any]:
        unlisted, starts, shape, dtype = self._forms[name]
        values = np.full((stop - start, *shape), "" if dtype.hasobject else 0, dtype)
        gaps = np.zeros(stop - start, bool)
        for number in range(
            bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        ):
            first, end = max(start, starts[number]), min(stop, starts[number + 1])
            part = self._part(name, unlisted, number).slice(first - starts[number], end - first)
            filled, gaps[first - start : end - start] = self._values(part)
            if filled is not None:
                values[first - start : end - start][~gaps[first - start : end - start]] = filled
        return values, gaps

    def _part(self, name: str, unlisted: bool, number: int) -> Any:
        """Parts come in order, so to go back is to begin again."""
        if name not in self._cursors or self._cursors[name][0] > number:
            self._cursors[name] = -1, None, self._parts(name, unlisted)
        at, part, rest = self._cursors[name]
        if at < number:
            part = next(itertools.islice(rest, number - at - 1, None))
            self._cursors[name] = number, part, rest
        return part

    def rows(self, name: str, start: int, stop: int) -> memoryview:
        return memoryview(self._read(name, start, stop)[0].reshape(-1).view("u1"))

    def gaps(self, name: str, start: int, stop: int) -> memoryview:
        return memoryview(self._read(name, start, stop)[1].view("u1"))

    def texts(self, name: str, start: int, stop: int) -> list[str]:
        return list(self._read(name, start, stop)[0])
