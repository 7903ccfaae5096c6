from typing import final

import numpy as np
from numpy.typing import ArrayLike, NDArray

@final
class Draws:
    def __new__(cls, seed: int | np.random.Generator | None = None) -> Draws: ...
    @property
    def generator(self) -> np.random.Generator: ...
    def below(self, bounds: ArrayLike, size: int | None = None) -> NDArray[np.int64]: ...
