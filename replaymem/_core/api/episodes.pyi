import numpy as np
from numpy.typing import NDArray

from ...batches import Episodes
from ..store.engine import Engine

def list_episodes(engine: Engine) -> Episodes: ...
def sample_among(
    engine: Engine,
    shape: tuple[int, ...],
    listed: NDArray[np.int64],
    excludes: bool,
    weights: NDArray[np.float64] | None,
    after: int,
    beta: float,
) -> tuple[NDArray[np.int64], NDArray[np.float32]] | None: ...
