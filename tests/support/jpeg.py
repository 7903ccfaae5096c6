"""What JPEG does to a frame, by the library alone, and images to try it on."""

import numpy as np
import simplejpeg


def through_jpeg(frame, quality):
    """A frame that JPEG does not shrink stays exact."""
    image = np.squeeze(frame)
    planes = image.ndim == 3 and image.shape[2] != 3
    colours, sampling = ("RGB", "420") if image.ndim == 3 else ("GRAY", "Gray")
    image = np.ascontiguousarray(np.moveaxis(image, 0, 2) if planes else np.atleast_3d(image))
    encoded = simplejpeg.encode_jpeg(image, quality, colours, sampling)
    if len(encoded) >= frame.size:
        return frame.copy()
    decoded = simplejpeg.decode_jpeg(encoded, colours)
    return (np.moveaxis(decoded, 2, 0) if planes else decoded).reshape(frame.shape)


def picture(shape, number):
    """Slopes under some noise, so that it shrinks, to a size that varies, and loses a little."""
    rng = np.random.default_rng(number)
    slopes = np.tensordot(rng.random(len(shape)) * 2, np.indices(shape), 1)
    return (slopes % 200 + rng.integers(0, rng.integers(4, 50), shape)).astype(np.uint8)
