import numpy as np
from numpy.typing import NDArray

def empty_bytes(size: int) -> NDArray[np.uint8]: ...
