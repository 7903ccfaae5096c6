# Only Cython can call the rest of it: see adding.pxd.
from typing import Any

from ...batches import Steps
from ..store.engine import Engine

def add_copies(
    engine: Engine, steps: Steps, priority: Any, previous: int, rehearses: bool
) -> int: ...
