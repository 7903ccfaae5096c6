"""Columns of encoded frames, which are decoded only when they are read."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._util.optional import needs
from .columns import LazyArray
from .folder import damaged

MAX_PIXELS = 1 << 26
_FORMATS = ["PNG", "JPEG", "TIFF", "WEBP"]  # Pillow hands some others to a program
_ONE_CHANNEL = {"L": np.uint8, "I;16": np.uint16, "I": np.int32, "F": np.float32}


class Images(LazyArray):
    """`encoded(start, stop)` gives an item for each row, and `decode` turns one into its frame.

    Only `decode` is called on other threads. If it `resizes`, it also takes a height and width.
    """

    def __init__(
        self,
        shape: Iterable[int],
        encoded: Callable[[int, int], Iterable[Any]],
        decode: Callable[..., NDArray[Any]],
        dtype: DTypeLike = np.uint8,
        resizes: bool = False,
    ) -> None:
        def read(start: int, stop: int) -> NDArray[Any]:
            return np.stack([decode(item) for item in encoded(start, stop)])

        super().__init__(shape, np.dtype(dtype), read)
        self.encoded, self.decode, self.resizes = encoded, decode, resizes

    def part(self, first: int, count: int) -> Images:
        def encoded(start: int, stop: int) -> Iterable[Any]:
            return self.encoded(first + start, first + stop)

        return Images((count, *self.shape[1:]), encoded, self.decode, self.dtype, self.resizes)


def pictures(name: str, rows: int, encoded: Callable[[int, int], Iterable[Any]]) -> Images:
    """For the bytes of image files. All have the size of the first, and colours come as RGB."""
    first = _opened(name, next(iter(encoded(0, 1))))
    mode = _mode_for(first)
    shape = (rows, first.height, first.width, 3 if mode == "RGB" else 1)
    decode = functools.partial(_decoded, name, first.size, mode)
    return Images(shape, encoded, decode, _ONE_CHANNEL.get(mode, np.uint8))


def _mode_for(image: Any) -> str:
    return str(image.mode) if image.mode in _ONE_CHANNEL else "RGB"


def _opened(name: str, data: Any) -> Any:
    with needs("Reading images", "Pillow"):
        from PIL import Image

    with damaged(name, OSError, SyntaxError, ValueError, Warning, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{name} has an image that passes the limit of {MAX_PIXELS:,} pixels")
    return image


def _decoded(name: str, size: tuple[int, int], mode: str, data: Any) -> NDArray[Any]:
    image = _opened(name, data)
    if (image.size, _mode_for(image)) != (size, mode):
        raise ValueError(
            f"{name} has a {image.width}x{image.height} {image.mode} image, and the first was "
            f"{size[0]}x{size[1]} {mode}"
        )
    with damaged(name, OSError, SyntaxError, ValueError, Warning):
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
