"""A file that holds a live ring: a preface with a JSON manifest, and then the engine's region."""

from __future__ import annotations

import functools
import json
import os
import struct
import sys
from pathlib import Path
from typing import Any

import xxhash

from .._core.interrupts import Cleanup

__all__: list[str] = []

_VERSION = 1
_MAGIC = b"replaymem ring\n" + sys.byteorder[:1].encode()
_PREFACE = struct.Struct("<16sIIQ")  # the magic, the version, and the manifest's size and checksum
_MAX_MANIFEST_BYTES = 16 << 20
_ALIGNMENT = 1 << 21  # a huge page


class MappedFile:
    """Owns a descriptor, and tells an engine how to map it.

    Attributes
    ----------
    path : Path or None
        None for shared memory.
    is_new, in_use : bool
        Whether it is still to be set up, and whether other processes have it set up and open.
    """

    manifest: dict[str, Any]
    offset: int

    def __init__(self, descriptor: int, path: Path | None) -> None:
        self.descriptor, self.path = descriptor, path
        self.is_new = self.in_use = False
        self._closer = Cleanup(functools.partial(os.close, descriptor))

    def write_preface(self, manifest: dict[str, Any]) -> None:
        text = json.dumps(manifest).encode()
        if len(text) > _MAX_MANIFEST_BYTES:
            raise ValueError(f"the fields' names pass the limit of {_MAX_MANIFEST_BYTES:,} bytes")
        with os.fdopen(self.descriptor, "wb", closefd=False) as file:
            file.write(_PREFACE.pack(_MAGIC, _VERSION, len(text), xxhash.xxh3_64_intdigest(text)))
            file.write(text)
        self.is_new = True
        self._set(manifest, len(text))

    def read_preface(self) -> None:
        preface = os.pread(self.descriptor, _PREFACE.size, 0).ljust(_PREFACE.size, b"\0")
        magic, version, size, checksum = _PREFACE.unpack(preface)
        if magic != _MAGIC:
            raise ValueError("it does not start as a buffer's file does")
        if version != _VERSION:
            raise ValueError(f"it is of format {version}, and this release reads {_VERSION}")
        text = os.pread(self.descriptor, min(size, _MAX_MANIFEST_BYTES), _PREFACE.size)
        if xxhash.xxh3_64_intdigest(text) != checksum:
            raise ValueError("its manifest's checksum does not match")
        self._set(json.loads(text), size)

    def _set(self, manifest: dict[str, Any], size: int) -> None:
        self.manifest, self.offset = manifest, -(-(_PREFACE.size + size) // _ALIGNMENT) * _ALIGNMENT

    def fit(self, size: int) -> None:
        """Give a new file its sparse length, or check an old one's: a read past it is SIGBUS."""
        if self.is_new:
            try:
                os.ftruncate(self.descriptor, self.offset + size)
            except OSError as error:
                cause = f"{error.strerror}: this capacity needs a sparse file of {size:,} bytes"
                raise OSError(error.errno, cause, str(self.path or "shared memory")) from None
        elif os.fstat(self.descriptor).st_size != self.offset + size:
            raise ValueError(f"it should be {self.offset + size:,} bytes long")
