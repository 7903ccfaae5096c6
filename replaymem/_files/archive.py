"""The container of checkpoints and other files: a plain zip of `.npy` arrays and a JSON manifest.

The zip's comment, which ends the file, is a checksum of every byte of it. Arrays are written
and read in pieces, so neither direction needs much memory.
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import json
import math
import operator
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray
from zlib_ng import zlib_ng

from .._core.arrays import write_at
from .identify import ForeignFileError, foreign, identify_file
from .versions import CHECKPOINT, PREFERENCES, STATISTICS, Format

__all__: list[str] = []

Form = tuple[DTypeLike, tuple[int, ...]]

_NOUNS = {kind.name: kind.noun for kind in [CHECKPOINT, PREFERENCES, STATISTICS]}
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 16 << 20
_BLANK_CHECKSUM = b"0" * 32  # stands in for the checksum while that is worked out
_PIECE_BYTES = 1 << 19  # hashed while it is still in cache
_READ_BACK_BYTES = 1 << 24  # each piece has to win the GIL three times
_WRITEBACK_BYTES = 8 << 20
_SIZES_FOLLOW = 0x08  # the zip flag that announces a data descriptor
_SIZES_64, _SIZES_32 = struct.Struct("<4sLQQ"), struct.Struct("<4sLLL")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field

# What parsing arbitrary bytes as a zip, JSON, an array header and a manifest can raise.
_SYMPTOMS = (
    ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError,
    struct.error, zipfile.BadZipFile,
)  # fmt: skip


def _npy_header(dtype: DTypeLike, shape: tuple[int, ...]) -> bytes:
    """Spelled out, so that the bytes do not depend on the release of NumPy."""
    text = repr({"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _entry(name: str, offset: int) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.flag_bits, member.header_offset = _SIZES_FOLLOW, offset
    return member


class _Zip(zipfile.ZipFile):
    """Without a finalizer in Python, which would swallow Ctrl-C or write to an abandoned file."""

    __del__ = tuple  # type: ignore[assignment]


class _HashingSink:
    """The file being written. It cannot seek, so each byte passes once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.hash = file, xxhash.xxh3_128()
        self._written = self._handed_over = 0

    def write(self, data: bytes | memoryview) -> int:
        self.file.write(data)
        return self._pass(data)

    def read_back(self, size: int) -> Iterator[memoryview]:
        """Pass so many bytes that are in the file already."""
        room = memoryview(bytearray(min(size, _READ_BACK_BYTES)))
        while piece := room[:size]:
            if self.file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise OSError(errno.EIO, "What was written could not be read back")
            size -= self._pass(piece)
            yield piece

    def _pass(self, data: bytes | memoryview) -> int:
        self.hash.update(data)
        self._written += len(data)
        if self._written - self._handed_over >= _WRITEBACK_BYTES:
            self._start_writeback()
        return len(data)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        self.file.flush()

    def _start_writeback(self) -> None:
        """Let the disk work while we do, so that little is left for the final fsync."""
        start, self._handed_over = self._handed_over, self._written
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                descriptor = self.file.fileno()
                os.posix_fadvise(descriptor, start, self._written - start, os.POSIX_FADV_DONTNEED)


class ArchiveWriter:
    """Writes an archive to an empty file: any number of arrays, and then the manifest."""

    def __init__(self, file: BinaryIO, kind: Format) -> None:
        self._sink, self._kind = _HashingSink(file), kind
        self._members: list[zipfile.ZipInfo] = []

    def add(
        self, name: str, dtype: DTypeLike, shape: tuple[int, ...], chunks: Iterable[NDArray[Any]]
    ) -> None:
        """Write an array that arrives as consecutive chunks of its rows."""
        values = (_bytes_of(np.ascontiguousarray(chunk, dtype)) for chunk in chunks)
        pieces = itertools.chain([_npy_header(dtype, shape)], values)
        self._add_member(f"{name}.npy", pieces, zip64=True)

    def add_together(
        self, forms: Mapping[str, Form], blocks: Iterable[Mapping[str, NDArray[Any]]]
    ) -> None:
        """Write arrays of which each block brings the next bytes. The file must be readable.

        The values go straight to their places, and are read back afterwards for the checksums.
        """
        places, stops, sizes, end = {}, {}, {}, self._sink.tell()
        for name, (dtype, shape) in forms.items():
            sizes[name] = np.dtype(dtype).itemsize * math.prod(shape)
            end += len(_entry(f"{name}.npy", 0).FileHeader(True))
            places[name] = end + len(_npy_header(dtype, shape))
            stops[name] = places[name] + sizes[name]
            end = stops[name] + _SIZES_64.size
        for block in blocks:
            self._scatter(list(places.values()), [block[name] for name in places])
            places = {name: place + block[name].nbytes for name, place in places.items()}
        if places != stops:
            raise RuntimeError("the arrays to write are not of the sizes that were announced")
        self._sink.file.seek(self._sink.tell())
        for name, form in forms.items():
            self._add_member(f"{name}.npy", [_npy_header(*form)], True, sizes[name])

    def _scatter(self, offsets: list[int], arrays: list[NDArray[Any]]) -> None:
        file = self._sink.file
        if not isinstance(file, io.BytesIO):
            write_at(file.fileno(), offsets, arrays)
            return
        for offset, array in zip(offsets, arrays, strict=True):
            file.seek(offset)
            file.write(_bytes_of(array))

    def _add_member(self, name: str, pieces: Iterable[Any], zip64: bool, present: int = 0) -> None:
        """So many bytes are `present` in the file, after the place of the pieces.

        They all bypass ZipFile, whose CRC-32 alone would take longer than the disk.
        """
        member, crc, size = _entry(name, self._sink.tell()), 0, present
        self._sink.write(member.FileHeader(zip64))
        for piece in pieces:
            crc = zlib_ng.crc32(piece, crc)
            size += self._sink.write(piece)
        for piece in self._sink.read_back(present):
            crc = zlib_ng.crc32(piece, crc)
        self._sink.write((_SIZES_64 if zip64 else _SIZES_32).pack(b"PK\x07\x08", crc, size, size))
        member.CRC, member.file_size, member.compress_size = crc, size, size
        self._members.append(member)

    def finish(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({"format": self._kind.name, "version": self._kind.version, **manifest})
        if len(text) > _MAX_MANIFEST_BYTES:
            raise ValueError(f"the fields' names pass the limit of {_MAX_MANIFEST_BYTES:,} bytes")
        self._add_member(_MANIFEST, [text.encode()], zip64=False)
        archive = _Zip(self._sink, "w")  # type: ignore[call-overload]
        archive.comment = _BLANK_CHECKSUM
        archive.filelist += self._members
        archive.close()  # writes the directory; after an error it must not
        self._sink.file.seek(-len(_BLANK_CHECKSUM), os.SEEK_END)
        self._sink.file.write(self._sink.hash.hexdigest().encode())


class ArchiveReader:
    """Reads an archive front to back, as a context manager.

    The checksum is compared as the block ends, so nothing read may be used before then. An
    error that bad contents raise inside the block is reported as damage too.
    """

    manifest: dict[str, Any]

    def __init__(self, file: BinaryIO, name: str, kind: Format) -> None:
        self._file, self._name, self._kind = file, name, kind
        self._hash = xxhash.xxh3_128()
        self.size = file.seek(0, os.SEEK_END)
        self._position = 0

    def __enter__(self) -> ArchiveReader:
        try:
            manifest = self._read_directory()
        except (*_SYMPTOMS, OSError) as error:
            if (kind := identify_file(self._file)) is not None and kind.is_certain:
                raise foreign(self._name, kind, f"a {self._kind.noun}") from None
            raise self._damage(error) from error
        found = str(manifest.get("format")) if isinstance(manifest, dict) else ""
        if found != self._kind.name:
            but = f", but a {_NOUNS[found]}" if found in _NOUNS else ""
            raise ForeignFileError(f"{self._name} is not a replaymem {self._kind.noun}{but}")
        self._kind.check(self._name, manifest.get("version"), manifest.get("needs", ()))
        self.manifest = manifest
        self._file.seek(0)
        return self

    def _read_directory(self) -> Any:
        with _Zip(self._file) as archive:
            self._members = {member.filename: member for member in archive.infolist()}
            member = self._members.get(_MANIFEST)
            if member is None:
                raise ValueError("it has no manifest")
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it has been compressed")
            if max(member.file_size, member.compress_size) > _MAX_MANIFEST_BYTES:
                raise ValueError(f"its manifest passes the limit of {_MAX_MANIFEST_BYTES:,} bytes")
        # Not through ZipFile, whose reader complains as it is dropped if Ctrl-C met it half built.
        self._file.seek(member.header_offset)
        self._file.seek(sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
        if zlib_ng.crc32(text := self._file.read(member.file_size)) != member.CRC:
            raise ValueError("its manifest's checksum does not match")
        return json.loads(text)

    def has(self, name: str) -> bool:
        return f"{name}.npy" in self._members

    def require(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> zipfile.ZipInfo:
        """An array's entry, once it is known to have room for this dtype and shape."""
        member = self._members.get(f"{name}.npy")
        if member is None:
            raise ValueError(f"it has no {name}")
        size = np.dtype(dtype).itemsize * math.prod(map(operator.index, shape))
        if not 0 <= size <= member.file_size <= self.size - member.header_offset:
            raise ValueError(f"{name} is too small for {np.dtype(dtype)} of shape {shape}")
        return member

    def begin(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        """Move on to the values of an array, which must have this dtype and shape."""
        member, header = self.require(name, dtype, shape), _npy_header(dtype, shape)
        self._skip_to(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(self.read(np.uint8, (_LOCAL_HEADER.size,)).tobytes())
        self._skip_to(self._position + sum(lengths))
        if self.read(np.uint8, (len(header),)).tobytes() != header:
            raise ValueError(f"{name} is not {np.dtype(dtype)} of shape {shape}")

    def read_into(self, array: NDArray[Any]) -> None:
        """Fill a contiguous array with the next values."""
        whole = _bytes_of(array)
        for start in range(0, len(whole), _PIECE_BYTES):
            piece = whole[start : start + _PIECE_BYTES]
            if self._file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise EOFError("it is cut short")
            self._hash.update(piece)
        self._position += len(whole)

    def read(self, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
        values = np.empty(shape, dtype)
        self.read_into(values)
        return values

    def array(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
        self.begin(name, dtype, shape)
        return self.read(dtype, shape)

    def skip(self, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        self._skip_to(self._position + np.dtype(dtype).itemsize * math.prod(shape))

    def _skip_to(self, position: int) -> None:
        if position < self._position:
            raise ValueError("its members overlap, or are out of order")
        while self._position < position:
            self.read(np.uint8, (min(position - self._position, _PIECE_BYTES),))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            try:
                self._skip_to(self.size - len(_BLANK_CHECKSUM))
                self._hash.update(_BLANK_CHECKSUM)
                if self._file.read() != self._hash.hexdigest().encode():
                    raise ValueError("its checksum does not match")
            except _SYMPTOMS as mismatch:
                error = mismatch
        if isinstance(error, _SYMPTOMS):
            raise self._damage(error) from error

    def _damage(self, error: BaseException) -> ValueError:
        cause = f"its manifest lacks {error}" if isinstance(error, KeyError) else error
        return ValueError(f"{self._name} is damaged, or is not a {self._kind.noun}: {cause}")


def format_of(file: BinaryIO) -> str | None:
    """Which kind of file its manifest says this is, or None if that cannot be read."""
    try:
        return str(ArchiveReader(file, "", CHECKPOINT)._read_directory()["format"])
    except (*_SYMPTOMS, OSError):
        return None
