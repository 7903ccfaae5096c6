"""An episode's cameras as a video."""

from __future__ import annotations

import math
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._os.atomic import replace_atomically
from .._util.optional import needs
from .footage import Footage

_LEAST_SIDE = 256  # a smaller camera is enlarged by a whole factor, which keeps it sharp
_MOST_IN_A_ROW = 3


def write_video(footage: Footage, fps: float, path: Path) -> None:
    with needs("A video", "av"):
        import av

    try:
        with replace_atomically(path) as file, av.open(file, "w", format="mp4") as container:
            rate = Fraction(fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"})
            for number, frames in enumerate(footage.frames()):
                picture = _side_by_side(frames)
                if number == 0:
                    stream.height, stream.width = picture.shape[:2]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(f"cannot write the video {path}: {error}") from error


def _side_by_side(frames: tuple[NDArray[np.uint8], ...]) -> NDArray[np.uint8]:
    """In a grid whose sides are even, as players need."""
    side = max(_LEAST_SIDE, *(max(frame.shape[:2]) for frame in frames))
    factors = [round(side / max(frame.shape[:2])) for frame in frames]
    tiles = [f.repeat(n, 0).repeat(n, 1) for f, n in zip(frames, factors, strict=True)]
    height, width = (max(tile.shape[axis] + 1 for tile in tiles) // 2 * 2 for axis in range(2))
    columns = len(tiles) if len(tiles) <= _MOST_IN_A_ROW else math.ceil(math.sqrt(len(tiles)))
    grid = np.zeros((math.ceil(len(tiles) / columns) * height, columns * width, 3), np.uint8)
    for number, tile in enumerate(tiles):
        top = number // columns * height + (height - tile.shape[0]) // 2
        left = number % columns * width + (width - tile.shape[1]) // 2
        grid[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return grid
