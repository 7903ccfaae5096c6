"""A made-up robot's camera, which pans over a scene of soft shapes."""

from __future__ import annotations

import numpy as np

import replaymem as rm

CAMERA, SMALL = "observation.images.top", (224, 224)


def film(count: int, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    rng = np.random.default_rng(0)
    rows, columns = np.ogrid[:height, : width + count]
    scene = np.full((height, width + count, 3), 128.0)
    for pace in np.geomspace(0.01, 0.7, 24):
        down, across = pace * rng.normal(size=2)
        scene += (
            np.sin(down * rows + across * columns)[..., None] * rng.normal(1, 0.3, 3) / pace**0.6
        )
    pixels = scene.clip(0, 255).astype(np.uint8)
    return np.stack([pixels[:, n : n + width] for n in range(count)])


def recording(frames: np.ndarray, store: rm.Jpeg | None = None) -> rm.ReplayBuffer:
    """One episode, with 26 numbers of state and of action."""
    joints = np.random.default_rng(0).random((len(frames), 26), np.float32)
    obs = {CAMERA: frames, "observation.state": joints}
    return rm.datasets.from_arrays(obs, joints[1:], store=store)
