"""Finds the fields that hold every table of a dataset, from their shapes alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from .._files.identify import listed
from .._util.nested import leaves, map_arrays
from ..fields import Field, Text
from .readers.columns import Texts, can_be_kept, holds_text, in_natural_order
from .table import Table, row_shapes

_MAX_ROWS = 1_000_000_000
_MAX_FIELDS = 256  # of a buffer's actions and extras together
_MAX_NESTING = 14  # of the groups around an extra


class Survey:
    def __init__(self, infos: bool) -> None:
        self.obs: Any = None
        self.action: Any = None
        self.extras: dict[str, Field] = {}
        self.rows, self.envs = 0, 1
        self._infos = infos
        self._wanted: set[str] = set()

    def needed(self) -> dict[str, Field]:
        return {path: field for path, field in self.extras.items() if path in self._wanted}

    def finish(self) -> set[str]:
        """Drop the extras that no table needs, and name the others that cannot be kept."""
        self.extras = self.needed()
        return self._wanted - self.extras.keys()

    def add(self, table: Table) -> None:
        if table.rows > _MAX_ROWS:
            raise ValueError(f"{table.name} passes the limit of {_MAX_ROWS:,} rows")
        try:
            self._widen(table, table.extras if self._infos else {})
        except TypeError as error:  # a dtype that cannot be stored
            raise ValueError(f"{table.name}: {error}") from error
        self.rows, self.envs = self.rows + table.rows, max(self.envs, table.envs)

    def _widen(self, table: Table, offered: dict[str, Any]) -> None:
        kept = {p: a for p, a in offered.items() if isinstance(a, Texts) or can_be_kept(a)}
        extras = {p: a for p, a in kept.items() if a.shape[0] == table.rows}
        if self.obs is None:
            fitting = _within_the_limits(extras, len(leaves(table.action)))
            first = table.obs, table.action, {p: a for p, a in extras.items() if p in fitting}
            self.obs, self.action, self.extras = fields_for(first)
        self.obs = _widened(self.obs, table.obs, f"{table.name} has observations")
        if table.next_obs is not None:
            self.obs = _widened(self.obs, table.next_obs, "")
        self.action = _widened(self.action, table.action, f"{table.name} has actions")
        self.extras = {
            path: _widened(field, extras[path], "")
            for path, field in self.extras.items()
            if path in extras and _is_like(field, extras[path])
        }
        self._wanted |= offered.keys() - table.needless


def _is_like(field: Field, array: Any) -> bool:
    return array.shape[1:] == field.shape and isinstance(array, Texts) == isinstance(field, Text)


def _within_the_limits(paths: Iterable[str], other_fields: int) -> set[str]:
    """As many extras as a buffer has room for, the least nested first."""
    shallow = in_natural_order(path for path in paths if path.count("/") <= _MAX_NESTING)
    shallow.sort(key=lambda path: path.count("/"))
    return set(shallow[: max(_MAX_FIELDS - other_fields, 0)])


def why_left_out(paths: Collection[str], first: Table) -> str:
    texts = [path for path, array in first.extras.items() if path in paths and holds_text(array)]
    return (
        f"left out {listed(in_natural_order(paths))}, since a load keeps only numbers of one "
        f"shape for every step, in up to {_MAX_FIELDS} fields, and no long double"
        + (f"; to keep the text of {listed(texts)}, name it in keys= (or --keys)" if texts else "")
    )


def fields_for(nested: Any) -> Any:
    def field_for(array: Any) -> Field:
        if isinstance(array, Texts):
            return Text()
        return Field(array.shape[1:], array.dtype.newbyteorder("="))

    return map_arrays(field_for, nested)


def _widened(fields: Any, arrays: Any, subject: str) -> Any:
    first = map_arrays(lambda field: list(field.shape), fields)
    if row_shapes(arrays) != first:
        raise ValueError(f"{subject} of shape {row_shapes(arrays)}, and the first had {first}")

    def widened(field: Field, array: Any) -> Field:
        dtype = np.result_type(field.dtype, array.dtype)
        return field if dtype == field.dtype else Field(field.shape, dtype)

    return map_arrays(widened, fields, arrays)
