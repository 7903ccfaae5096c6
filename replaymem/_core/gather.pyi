from typing import Any, final

import numpy as np
from numpy.typing import NDArray

MAX_THREADS: int

@final
class Gather: ...

def take(source: NDArray[Any], index: NDArray[np.uint32], out: NDArray[Any]) -> None: ...
def resize_pool(threads: int) -> int: ...
