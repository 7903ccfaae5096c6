"""A file in D4RL's layout, with observations of 17 float32 and the next ones."""

from __future__ import annotations

from pathlib import Path

import numpy as np

ROWS = 1_000_000  # as in D4RL's usual files
_BLOCK, _EPISODE = 100_000, 1000


def write_d4rl(path: Path, rows: int = ROWS, compression: str | None = None) -> Path:
    import h5py

    rng = np.random.default_rng(0)
    states = rng.random((_BLOCK + 1, 17), np.float32)
    block = {"observations": states[:-1], "next_observations": states[1:]}
    block |= {"actions": states[1:, :6], "rewards": states[1:, 0]}
    block |= {
        "terminals": np.zeros(_BLOCK, bool),
        "timeouts": np.r_[1 : _BLOCK + 1] % _EPISODE == 0,
    }
    with h5py.File(path, "w") as file:
        for name, array in block.items():
            shape = rows, *array.shape[1:]
            column = file.create_dataset(name, shape, array.dtype, compression=compression)
            for start in range(0, rows, _BLOCK):
                column[start : start + _BLOCK] = array
    return path
