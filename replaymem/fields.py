"""`Field`: the shape and dtype of one array in a transition."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._core.values.columns import can_widen
from ._util.coerce import to_dtype, to_shape


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Field:
    """The shape and dtype of one array in a transition.

    Parameters
    ----------
    shape : tuple of int
        ``()`` for a scalar.
    dtype : dtype
        What batches come back as.
    store : dtype, optional
        A narrower dtype to keep the values in, such as float16 for float32 or uint8 for int64.
        Floats are rounded to it, and a value that it cannot hold is refused.

    Examples
    --------
    >>> Field((17,), "float32", store="float16")
    Field((17,), 'float32', store='float16')
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    store: np.dtype[Any]

    def __init__(
        self, shape: int | Sequence[int], dtype: DTypeLike, store: DTypeLike | None = None
    ) -> None:
        wide = to_dtype("dtype", dtype)
        narrow = wide if store is None else to_dtype("store", store)
        if narrow != wide and not can_widen(narrow, wide):
            raise ValueError(
                f"cannot store {wide} as {narrow}: store must be a narrower dtype that widens "
                "exactly to an integer of 16 bits or more, float32 or float64"
            )
        vars(self).update(shape=to_shape("shape", shape), dtype=wide, store=narrow)

    def __repr__(self) -> str:
        store = "" if self.store == self.dtype else f", store={self.store.name!r}"
        return f"Field({self.shape}, {self.dtype.name!r}{store})"
