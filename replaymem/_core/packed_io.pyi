import numpy as np
from numpy.typing import ArrayLike, NDArray

from .engine import Engine

def packed_sizes(engine: Engine, key: int, listed: ArrayLike) -> NDArray[np.uint32]: ...
def read_packed(engine: Engine, key: int, listed: ArrayLike) -> NDArray[np.uint8]: ...
def write_packed(
    engine: Engine, key: int, first_slot: int, sizes: ArrayLike, joined: ArrayLike
) -> None: ...
