from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike

@final
class Column:
    def __new__(
        cls,
        name: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        store: DTypeLike | None = None,
        depth: int = 1,
        stack_last: bool = False,
        terms: tuple[int, ...] | None = None,
    ) -> Column: ...
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def store(self) -> np.dtype[Any]: ...
    @property
    def depth(self) -> int: ...
    @property
    def frame_bytes(self) -> int: ...

@final
class Schema:
    def __new__(
        cls, name: str, content: Column | dict[str, Schema] | tuple[Schema, ...]
    ) -> Schema: ...
    def columns(self) -> list[Column]: ...
    def paths(self) -> list[tuple[str | int, ...]]: ...

def can_widen(stored: np.dtype[Any], wide: np.dtype[Any]) -> bool: ...
def use_vector_kernels(wanted: bool) -> bool: ...
