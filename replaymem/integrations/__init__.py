"""Adapters for other libraries. Each submodule is imported on first use, and needs its library.

`gymnasium` records environments. `sb3`, `cleanrl`, `torchrl` and `rsl_rl` replace those projects'
buffers. `minari` trades datasets, `torch` and `lerobot` feed a `DataLoader`, `jax` makes batches
pytrees, and `ray` shards a buffer over machines.
"""

from importlib import import_module
from types import ModuleType

from ._prefetch import prefetch

__all__ = ["prefetch"]


def __getattr__(name: str) -> ModuleType:
    if name in {
        "cleanrl",
        "gymnasium",
        "jax",
        "lerobot",
        "minari",
        "ray",
        "rsl_rl",
        "sb3",
        "torch",
        "torchrl",
    }:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
