"""The frames that show a clip to a labeller."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.optional import needs

Frames = NDArray[np.uint8]

_MAX_PIXELS = 1 << 27  # of a whole clip, which a browser holds as one image
_MAX_SIDE = 4096
_SMALLEST_IMAGE = 16


def checked_frames(frames: Any) -> Frames:
    array = np.asarray(frames)
    colours = array.shape[3:] if array.ndim >= 3 else None
    if array.dtype != np.uint8 or colours not in [(), (1,), (3,), (4,)] or not array.size:
        raise ValueError(
            "a clip's frames must be uint8 of shape (steps, height, width), or with 3 or 4 "
            f"channels last; got {array.dtype} of shape {array.shape}"
        )
    if math.prod(array.shape[:3]) > _MAX_PIXELS or max(array.shape[1:3]) > _MAX_SIDE:
        raise ValueError(
            f"frames of shape {array.shape} pass the limits of {_MAX_SIDE:,} pixels a side, "
            f"and {_MAX_PIXELS:,} a clip"
        )
    return array[..., 0] if colours == (1,) else array[..., :3] if colours else array


def observed_frames(clip: Any) -> Frames | None:
    """A clip's own observations, if they are images. Of a stack, the newest frame."""
    if isinstance(clip, Mapping):
        seen = clip.get("obs", clip.get("observation", clip))
        parts = seen.values() if isinstance(seen, Mapping) else seen
        found = map(observed_frames, parts if isinstance(seen, Mapping | tuple) else [seen])
        return next((frames for frames in found if frames is not None), None)
    try:
        array = np.asarray(clip)
        array = array[:, -1] if array.ndim == 5 else array  # stacks of colour frames
        if array.ndim == 4:
            array = np.moveaxis(array, 1, -1) if array.shape[1] < array.shape[3] else array
            if not (array.shape[3] == 4 and (array[..., 3] == 255).all()):  # opaque RGBA
                is_colour = array.shape[3] % 3 == 0 and not _is_grey_stack(array)
                array = array[..., -3:] if is_colour else array[..., -1]
        frames = checked_frames(array)
    except (IndexError, ValueError):
        return None
    return frames if min(frames.shape[1:3]) >= _SMALLEST_IMAGE else None


def _is_grey_stack(array: NDArray[Any]) -> bool:
    """Whether most steps' channels are those of the step before, moved along by one."""
    older, newer = array[..., :-1], array[..., 1:]
    varied = (older[1:] != newer[1:]).any(axis=(1, 2, 3))  # equal channels look the same either way
    return any(
        2 * (varied & (one[1:] == other[:-1]).all(axis=(1, 2, 3))).sum() > varied.sum()
        for one, other in [(older, newer), (newer, older)]
    )


def _pillow() -> Any:
    with needs("Showing clips", "Pillow"):
        from PIL import Image
    return Image


def sheet(frames: Frames, kind: str = "png") -> bytes:
    """One PNG or JPEG of all the frames, in rows that make it roughly square."""
    count, height, width = frames.shape[:3]
    columns = min(count, math.ceil(math.sqrt(count * height / width)))
    size = columns * width, math.ceil(count / columns) * height
    image, file = _pillow().new("L" if frames.ndim == 3 else "RGB", size), io.BytesIO()
    for number, frame in enumerate(map(_pillow().fromarray, frames)):
        image.paste(frame, (number % columns * width, number // columns * height))
    image.save(file, kind, compress_level=1, quality=90, subsampling=0)
    return file.getvalue()


def animation(frames: Frames, fps: float) -> bytes:
    first, *rest = map(_pillow().fromarray, frames)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return file.getvalue()
