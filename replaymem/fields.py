"""`Field` and `Text`, which describe a value of a transition, and ways to store and stack it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ._core.values.columns import can_widen
from ._util.coerce import brief, to_count, to_dtype, to_shape

MAX_FRAME_STACK = 1024


class _BFloat16(str):
    """Stands in for the dtype that NumPy lacks."""

    name, kind, itemsize = "bfloat16", "f", 2


@dataclasses.dataclass(frozen=True, init=False)
class Jpeg:
    """A value of `store` that keeps the images of `obs` as JPEG. It is lossy, and needs simplejpeg.

    A frame is uint8, and grey or RGB with its channels first or last.

    Parameters
    ----------
    quality : int
        From 1 to 100.

    Examples
    --------
    >>> Field((224, 224, 3), "uint8", store=Jpeg())
    Field((224, 224, 3), 'uint8', store=Jpeg(quality=90))
    """

    quality: int
    name: ClassVar[str] = "jpeg"  # as a dtype has one

    def __init__(self, quality: int = 90) -> None:
        vars(self).update(quality=to_count("quality", quality, 1, 100))


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Field:
    """The shape and dtype of one array in a transition.

    Parameters
    ----------
    shape : tuple of int
        ``()`` for a scalar.
    dtype : dtype
        What batches come back as.
    store : dtype or Jpeg, optional
        A narrower dtype to keep the values in, such as float16 for float32 or uint8 for int64.
        Floats are rounded to it, and a value that it cannot hold is refused. A `DeviceBuffer` can
        also keep float32 as ``"bfloat16"``. A `Jpeg` is for images.

    Examples
    --------
    >>> Field((17,), "float32", store="float16")
    Field((17,), 'float32', store='float16')
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    store: np.dtype[Any] | Jpeg

    def __init__(
        self, shape: int | Sequence[int], dtype: DTypeLike, store: DTypeLike | Jpeg | None = None
    ) -> None:
        wide = to_dtype("dtype", dtype)
        if store is Jpeg:
            raise TypeError("store must be an instance, such as Jpeg(), and not the class")
        if isinstance(store, Jpeg):
            if wide != np.uint8:
                raise ValueError(f"cannot store {wide} as JPEG, which is for images of uint8")
            narrow: Any = store
            widens = True
        elif str(store).removeprefix("torch.") == "bfloat16":
            narrow = _BFloat16("bfloat16")
            widens = wide == np.float32
        else:
            narrow = wide if store is None else to_dtype("store", store)
            widens = narrow == wide or can_widen(narrow, wide)
        if not widens:
            raise ValueError(
                f"cannot store {wide} as {narrow}: store must be a narrower dtype that widens "
                "exactly to an integer of 16 bits or more, float32 or float64"
            )
        vars(self).update(shape=to_shape("shape", shape), dtype=wide, store=narrow)

    def __repr__(self) -> str:
        kept = self.store if isinstance(self.store, Jpeg) else self.store.name
        store = "" if kept == self.dtype.name else f", store={kept!r}"
        return f"Field({self.shape}, {self.dtype.name!r}{store})"


class Text(Field):
    """A field of `str`, for extras. Each distinct text is stored once, however many rows have it.

    A batch has the texts in an array of objects. Where a call takes a value for each of several
    rows, one `str` serves them all. A text can have up to 1 MiB as UTF-8.

    Examples
    --------
    >>> Text()
    Text()
    """

    def __init__(self) -> None:
        vars(self).update(shape=(), dtype=np.dtype(object), store=np.dtype(object))

    def __repr__(self) -> str:
        return "Text()"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class History:
    """A value of `frame_stack` for a flat vector of the last `length` observations, oldest first.

    Parameters
    ----------
    length : int
    terms : list of int, optional
        How many numbers each term has in one step, if the vector holds all of one term's steps
        before the next term's, as Isaac Lab's and mjlab's do. Otherwise it holds whole steps.

    Examples
    --------
    With terms of two numbers and of one, this is ``a0 a0' a1 a1' a2 a2' b0 b1 b2``:

    >>> History(3, terms=[2, 1])
    History(3, terms=[2, 1])
    """

    length: int
    terms: tuple[int, ...] | None

    def __init__(self, length: int, terms: Iterable[int] | None = None) -> None:
        length = to_count("length", length, 1, MAX_FRAME_STACK)
        if terms is not None:
            if not np.iterable(terms) or isinstance(terms, str | Mapping | Set):
                raise TypeError(f"terms must be a list of the terms' sizes, got {brief(terms)}")
            if not (terms := tuple(to_count("each of terms", size, 1) for size in terms)):
                raise ValueError("terms must list at least one size, or be None")
        vars(self).update(length=length, terms=terms)

    def __repr__(self) -> str:
        terms = "" if self.terms is None else f", terms={list(self.terms)}"
        return f"History({self.length}{terms})"
