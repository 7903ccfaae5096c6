from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...batches import BatchSize, Locations, Sequences, Steps, Transitions, WithGoals
from ..store.engine import Engine

def get(engine: Engine, ids: Any, n_step: int, gamma: float) -> Transitions: ...
def sample_goals(
    engine: Engine,
    batch_size: BatchSize,
    strategy: str,
    share: float,
    achieved: Any,
    gamma: float,
    beta: float,
) -> WithGoals: ...
def take(engine: Engine, ids: Any, fields: Any, mask: Any) -> Steps: ...
def sample_windows(
    engine: Engine,
    batch_size: BatchSize,
    length: int,
    before: int,
    across: bool,
    pad: bool,
    fields: Any,
    beta: float,
    out: Any,
) -> Steps: ...
def sample_sequences(
    engine: Engine, batch_size: BatchSize, length: int, pad: bool, beta: float
) -> Sequences: ...
def sample_ids(
    engine: Engine, count: BatchSize, after: int, across: bool, newest: Any, beta: float
) -> tuple[NDArray[Any], NDArray[Any]]: ...
def locate(engine: Engine, ids: Any) -> Locations: ...
def walk(
    engine: Engine, ids: Any, offsets: Any, across: bool
) -> tuple[NDArray[Any], NDArray[Any]]: ...
def priorities(engine: Engine, ids: Any) -> NDArray[np.float64]: ...
