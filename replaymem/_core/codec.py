"""Finds LZ4's own C functions, so that frames are compressed with no Python in between."""

from __future__ import annotations

import functools

from .optional import needs


@functools.cache
def lz4_functions() -> tuple[int, int]:
    """The addresses of the block compressor and of the decompressor that checks its bounds."""
    import ctypes
    import importlib

    with needs("compress=True", "lz4"):
        extension = importlib.import_module("lz4.block._block")
    try:
        library = ctypes.CDLL(extension.__file__)  # never unloaded
        found = library.LZ4_compress_default, library.LZ4_decompress_safe
    except (AttributeError, OSError) as error:
        raise ImportError(
            f"compress=True needs a build of lz4 that exports LZ4: {error}"
        ) from error
    compress, decompress = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found)
    return compress, decompress
