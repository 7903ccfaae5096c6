from typing import final

import numpy as np
from numpy.typing import ArrayLike, NDArray

@final
class Moments:
    def __new__(
        cls,
        shape: tuple[int, ...],
        count: float = 0.0,
        mean: ArrayLike | None = None,
        m2: ArrayLike | None = None,
    ) -> Moments: ...
    @property
    def count(self) -> float: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def mean(self) -> NDArray[np.float64]: ...
    @property
    def m2(self) -> NDArray[np.float64]: ...
    @staticmethod
    def of(batch: ArrayLike) -> Moments: ...
    def merged(self, other: Moments) -> Moments: ...
