from typing import Any, final

from numpy.typing import NDArray

from ..store.engine import Engine

LARGEST_MASS: float

@final
class Appender:
    def __new__(
        cls,
        engine: Engine,
        tail: int,
        first: int,
        head: int,
        recodes: bool,
        saved_alpha: float | None,
        largest_priority: float,
    ) -> Appender: ...
    @property
    def terminates_in_mid_episode(self) -> bool: ...
    def append(self, block: dict[str, NDArray[Any]]) -> None: ...
    def finish(self) -> None: ...
