from typing import Any

import numpy as np
from numpy.typing import NDArray

def take(source: NDArray[Any], index: NDArray[np.uint32], out: NDArray[Any]) -> None: ...
def copy_rows(source: NDArray[Any], out: NDArray[Any]) -> None: ...
