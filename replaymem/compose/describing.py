"""`describe`: the statistics of a field, from one pass over any buffer."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.coerce import brief
from .._util.nested import leaves, map_arrays, paths_of
from .._util.picking import pick
from .._util.tensors import to_host
from ..batches import Description
from ..fields import Field
from ..protocol import BasicReplay, Ids
from .epochs import read_in_parts

_QUANTILE_ROWS, _QUANTILE_BYTES = 100_000, 1 << 28
_NUMBERS_AT_ONCE = 1 << 20
_SCALARS = {name: Field((), "bool") for name in ["terminated", "truncated"]}
_SCALARS["reward"] = Field((), "float32")


class _Tally:
    """Of one array. Parts are merged by their means, so a large offset costs no precision."""

    def __init__(self, field: Field, sample_rows: int) -> None:
        self._shape, width = field.shape, math.prod(field.shape)
        self.count, self._mean, self._squares = 0, np.zeros(width), np.zeros(width)
        self._min, self._max = np.full(width, np.inf), np.full(width, -np.inf)
        self._sample, self._sampled = np.empty((sample_rows, width), field.dtype), 0

    def add(self, rows: NDArray[Any], is_sampled: NDArray[np.bool_]) -> None:
        flat = rows.reshape(len(rows), len(self._mean))
        kept, values = flat[is_sampled], flat.astype(np.float64)
        self._sample[self._sampled : self._sampled + len(kept)] = kept
        self._sampled += len(kept)
        self._min, self._max = (
            np.minimum(self._min, flat.min(0)),
            np.maximum(self._max, flat.max(0)),
        )
        mean, total = values.mean(0), self.count + len(rows)
        values -= mean
        shift = mean - self._mean
        self._squares += np.einsum("ij,ij->j", values, values)
        self._squares += shift**2 * (self.count * len(rows) / total)
        self._mean = self._mean * (self.count / total) + mean * (len(rows) / total)
        self.count = total

    def results(self) -> list[NDArray[np.float64]]:
        sample, quantiles = self._sample[: self._sampled], np.empty((2, len(self._mean)))
        width = _NUMBERS_AT_ONCE // len(sample) + 1
        for start in range(0, len(self._mean), width):
            columns = sample[:, start : start + width].T.astype(np.float64, order="C")
            quantiles[:, start : start + width] = np.quantile(columns, [0.01, 0.99], axis=1)
        std = np.sqrt(self._squares / self.count)
        return [a.reshape(self._shape) for a in [self._mean, std, self._min, self._max, *quantiles]]


def describe(buffer: BasicReplay, field: Any) -> Description:
    fields = buffer.fields
    pick([field], {name: paths_of(part) for name, part in fields.items()})  # refuses a bad path
    name, *keys = field if isinstance(field, tuple | list) else [field]
    named = _at((fields | _SCALARS)[name.removeprefix("next_")], keys)
    if not (parts := leaves(named)) or any(part.dtype.kind not in "biuf" for part in parts):
        raise ValueError(f"only real numbers can be described, and {field!r} is {brief(named)}")

    ids = to_host(buffer.ids())
    row_bytes = sum(part.dtype.itemsize * math.prod(part.shape) for part in parts)
    sample_rows = min(len(ids), _QUANTILE_ROWS, _QUANTILE_BYTES // (row_bytes or 1) + 1)
    # At random, since every nth row could be of one environment. The seed makes two calls agree.
    sampled = np.sort(np.random.default_rng(0).choice(ids, sample_rows, replace=False))
    tallies = map_arrays(lambda part: _Tally(part, sample_rows + 1), named)

    def read(rows: Ids) -> tuple[Ids, Any]:
        return rows, _at(getattr(buffer.take(rows, [(name, *keys)]), name), keys)

    size = _NUMBERS_AT_ONCE // (sum(math.prod(part.shape) for part in parts) + 4) + 1
    with np.errstate(all="ignore"):
        for rows, values in read_in_parts(buffer, ids, size, read):
            is_sampled = sampled.take(sampled.searchsorted(rows), mode="clip") == rows
            if not (leaves(tallies)[0].count or is_sampled.any()):
                is_sampled[0] = True  # in case all those that were drawn are evicted
            for tally, array in zip(leaves(tallies), leaves(_like(named, values)), strict=True):
                tally.add(array, is_sampled)
        if not (count := leaves(tallies)[0].count):
            raise ValueError("there are no rows to describe")
        results = map_arrays(_Tally.results, tallies)
    return Description(count, *(map_arrays(operator.itemgetter(n), results) for n in range(6)))


def _at(nested: Any, keys: list[Any]) -> Any:
    return functools.reduce(operator.getitem, keys, nested)


def _like(fields: Any, values: Any) -> Any:
    """On the host, and in the order of the fields."""
    return map_arrays(lambda _, array: to_host(array), fields, values)
