"""Finds LZ4's own C functions, so that frames are compressed with no Python in between."""

from __future__ import annotations

import functools

from ..._util.optional import needs


@functools.cache
def lz4_functions() -> tuple[int, int, int]:
    """The addresses of the compressor and of the decompressor that checks its bounds, and the
    size of the compressor's state. The plain compressor would overflow a small stack with that.
    """
    import ctypes
    import importlib

    with needs("compress=True", "lz4"):
        extension = importlib.import_module("lz4.block._block")
    try:
        library = ctypes.CDLL(extension.__file__)  # never unloaded
        found = library.LZ4_compress_fast_extState, library.LZ4_decompress_safe
        state_bytes = library.LZ4_sizeofState()
    except (AttributeError, OSError) as error:
        raise ImportError(
            f"compress=True needs a build of lz4 that exports LZ4: {error}"
        ) from error
    compress, decompress = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found)
    return compress, decompress, state_bytes
