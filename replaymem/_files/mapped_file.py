"""A file that holds a live ring: a preface with a JSON manifest, and then the engine's region."""

from __future__ import annotations

import contextlib
import json
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from .._os import limits
from .._util.interrupts import Descriptor
from .versions import DIRECTORY, LATE_INDEX

_MAGIC = b"replaymem ring\n" + sys.byteorder[:1].encode()
_PREFACE = struct.Struct("<16sIIQ")  # the magic, the version, and the manifest's size and checksum
_MAX_MANIFEST_BYTES = 16 << 20
_ALIGNMENT = 1 << 21  # a huge page
_SYMPTOMS = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError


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
    version: int
    offset: int  # where the preface ends

    def __init__(self, descriptor: Descriptor, path: Path | None) -> None:
        self._owned, self.descriptor, self.path = descriptor, descriptor.fileno(), path
        self.is_new = self.in_use = False

    def write_preface(self, manifest: dict[str, Any], region_bytes: int) -> None:
        """Start a new file, which is sparse for so many bytes after the preface."""
        text = json.dumps(manifest).encode()
        if len(text) > _MAX_MANIFEST_BYTES:
            raise ValueError(f"the fields' names pass the limit of {_MAX_MANIFEST_BYTES:,} bytes")
        self.is_new = True
        self._set(manifest, DIRECTORY.version, len(text))
        size = self.offset + region_bytes
        try:
            os.ftruncate(self.descriptor, size)
        except OSError as error:
            outcome = f"the rows of this capacity need a file of {size:,} bytes"
            raise limits.shortage(error.errno or 0, self.path, outcome) from None
        with os.fdopen(self.descriptor, "wb", closefd=False) as file:
            checksum = xxhash.xxh3_64_intdigest(text)
            file.write(_PREFACE.pack(_MAGIC, self.version, len(text), checksum) + text)

    def read_preface(self) -> None:
        preface = os.pread(self.descriptor, _PREFACE.size, 0).ljust(_PREFACE.size, b"\0")
        magic, version, size, checksum = _PREFACE.unpack(preface)
        if magic != _MAGIC:
            raise ValueError("it does not start as a buffer's file does")
        DIRECTORY.check("it", version)
        text = os.pread(self.descriptor, min(size, _MAX_MANIFEST_BYTES), _PREFACE.size)
        if xxhash.xxh3_64_intdigest(text) != checksum:
            raise ValueError("its manifest's checksum does not match")
        self._set(json.loads(text), version, size)
        DIRECTORY.check("it", version, self.manifest.get("needs", ()))

    def _set(self, manifest: dict[str, Any], version: int, size: int) -> None:
        self.manifest, self.version = manifest, version
        self.offset = -(-(_PREFACE.size + size) // _ALIGNMENT) * _ALIGNMENT

    @property
    def index_may_lag(self) -> bool:
        """Only if no release that would trust a stale index can open the file."""
        return LATE_INDEX in self.manifest.get("needs", ())

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Reports what bad contents raise inside the block as a fault of this file."""
        try:
            yield
        except _SYMPTOMS as error:
            raise ValueError(f"cannot open {self.path or 'the shared buffer'}: {error}") from error
