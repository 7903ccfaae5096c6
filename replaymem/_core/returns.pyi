import numpy as np
from numpy.typing import ArrayLike, NDArray

def discounted_returns(
    rewards: ArrayLike, gamma: float, done: ArrayLike | None = None, last_value: ArrayLike = 0.0
) -> NDArray[np.float64]: ...
