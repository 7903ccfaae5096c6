from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, TypedDict, final, type_check_only

from numpy.random import SeedSequence

from .column import Column

MAX_CAPACITY: int

@type_check_only
class _Counters(TypedDict):
    head: int
    tail: int
    stale_updates: int
    silent_resets: int
    max_priority: float
    max_mass: float

@final
class Engine:
    repairs: bool
    def __new__(
        cls,
        capacity: int,
        keys: Iterable[Column],
        columns: Iterable[Column],
        seed: SeedSequence,
        lanes: int = 0,
        alpha: float | None = None,
        eager: int = 0,
        masked: bool = False,
        compress: bool = False,
        file: Any = None,
    ) -> Engine: ...
    @property
    def keys(self) -> tuple[Column, ...]: ...
    @property
    def columns(self) -> tuple[Column, ...]: ...
    @property
    def alpha(self) -> float | None: ...
    @property
    def capacity(self) -> int: ...
    @property
    def lanes(self) -> int: ...
    @property
    def masked(self) -> bool: ...
    @property
    def eager(self) -> int: ...
    @property
    def random_state(self) -> dict[str, Any]: ...
    @property
    def file(self) -> Any: ...
    @property
    def compressed(self) -> bool: ...
    @property
    def inherited(self) -> bool: ...
    @property
    def packed(self) -> list[bool]: ...
    @property
    def nbytes(self) -> int: ...
    def rebuild(self) -> None: ...
    def start_stream(self, seed: SeedSequence) -> None: ...
    def paused(self) -> AbstractContextManager[None]: ...
    def counters(self) -> _Counters: ...
    def usage(self) -> tuple[int, list[int]]: ...
    def bytes_for(self, rows: int, frames: Iterable[int]) -> int: ...
