from typing import Any, final

from numpy.typing import NDArray

MAX_THREADS: int

@final
class Gather: ...

def join_stacks(
    out: NDArray[Any], frames: NDArray[Any], depth: int, unit: int, size: int
) -> None: ...
def resize_pool(threads: int) -> int: ...
