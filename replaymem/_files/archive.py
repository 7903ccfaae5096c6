"""The container of checkpoints and other files: a plain zip of `.npy` arrays and a JSON manifest.

The zip's comment, which ends the file, is a checksum of every byte of it. Arrays are written
and read in pieces, so neither direction needs much memory.
"""

from __future__ import annotations

import contextlib
import json
import math
import operator
import os
import struct
import zipfile
from collections.abc import Iterable
from typing import Any, BinaryIO, Protocol, TypeVar

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray
from zlib_ng import zlib_ng

from .._os.atomic import start_writeback
from .identify import ForeignFileError, foreign, identify_file
from .versions import CHECKPOINT, INCREMENTAL, PREFERENCES, STATISTICS, Format

_Reader = TypeVar("_Reader", bound="ArchiveReader")
Form = tuple[DTypeLike, tuple[int, ...]]

_NOUNS = {kind.name: kind.noun for kind in [CHECKPOINT, INCREMENTAL, PREFERENCES, STATISTICS]}
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 16 << 20
_BLANK_CHECKSUM = b"0" * 32  # stands in for the checksum while that is worked out
_PIECE_BYTES = 1 << 19  # hashed while it is still in cache
_WRITEBACK_BYTES = 8 << 20
_SIZES_FOLLOW = 0x08  # the zip flag that announces a data descriptor
SIZES, _SMALL_SIZES = struct.Struct("<4sLQQ"), struct.Struct("<4sLLL")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field

# What parsing arbitrary bytes as a zip, JSON, an array header and a manifest can raise.
_SYMPTOMS = (
    ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError,
    struct.error, zipfile.BadZipFile,
)  # fmt: skip


class DamagedFileError(ValueError):
    """As against a sound file of another kind, or of a newer release."""


def npy_header(dtype: DTypeLike, shape: tuple[int, ...]) -> bytes:
    """Spelled out, so that the bytes do not depend on the release of NumPy."""
    text = repr({"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def zip_entry(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.flag_bits = _SIZES_FOLLOW
    return member


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class _Zip(zipfile.ZipFile):
    """Without a finalizer in Python, which would swallow Ctrl-C or write to an abandoned file."""

    __del__ = tuple  # type: ignore[assignment]


class _HashingSink:
    """The file being written. It cannot seek, so each byte passes once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.hash = file, xxhash.xxh3_128()
        self._written = self.handed_over = 0

    def write(self, data: bytes | memoryview) -> int:
        self.file.write(data)
        return self.note(data)

    def note(self, data: bytes | memoryview) -> int:
        """These bytes are the file's next."""
        self.hash.update(data)
        self._written += len(data)
        if self._written - self.handed_over >= _WRITEBACK_BYTES:
            self._start_writeback()
        return len(data)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        self.file.flush()

    def _start_writeback(self) -> None:
        start, self.handed_over = self.handed_over, self._written
        with contextlib.suppress(OSError):  # it may lie in memory
            start_writeback(self.file.fileno(), start, self._written - start)


class ArchiveWriter:
    """Writes an archive to an empty file: any number of arrays, and then the manifest."""

    def __init__(self, file: BinaryIO, kind: Format) -> None:
        self.sink, self._kind = _HashingSink(file), kind
        self._members: list[zipfile.ZipInfo] = []

    def add(
        self, name: str, dtype: DTypeLike, shape: tuple[int, ...], chunks: Iterable[NDArray[Any]]
    ) -> None:
        """Write an array that arrives as consecutive chunks of its rows."""
        pieces = (_bytes_of(np.ascontiguousarray(chunk, dtype)) for chunk in chunks)
        self.frame(f"{name}.npy", npy_header(dtype, shape), map(self._written, pieces))

    def _written(self, piece: memoryview) -> memoryview:
        self.sink.write(piece)
        return piece

    def frame(self, name: str, start: bytes, rest: Iterable[memoryview]) -> None:
        """Write a member, whose `rest` gives each piece once that has passed the sink.

        Not through ZipFile, whose writer complains as it is dropped if Ctrl-C met it half built.
        """
        member, is_array = zip_entry(name), name != _MANIFEST
        member.header_offset, member.external_attr = self.sink.tell(), 0o600 << 16
        self.sink.write(member.FileHeader(is_array) + start)
        size, crc = len(start), zlib_ng.crc32(start)  # zlib's own would take longer than the disk
        for piece in rest:
            size, crc = size + len(piece), zlib_ng.crc32(piece, crc)
        member.file_size = member.compress_size = size
        member.CRC = crc
        self.sink.write((SIZES if is_array else _SMALL_SIZES).pack(b"PK\x07\x08", crc, size, size))
        self._members.append(member)

    def finish(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({"format": self._kind.name, "version": self._kind.version, **manifest})
        if len(text) > _MAX_MANIFEST_BYTES:
            raise ValueError(f"the fields' names pass the limit of {_MAX_MANIFEST_BYTES:,} bytes")
        self.frame(_MANIFEST, text.encode(), ())
        directory = _Zip(self.sink, "w")  # type: ignore[call-overload]
        directory.filelist, directory.comment = self._members, _BLANK_CHECKSUM
        directory.close()
        self.sink.file.seek(-len(_BLANK_CHECKSUM), os.SEEK_END)
        self.sink.file.write(self.sink.hash.hexdigest().encode())


class _Source(Protocol):
    def read_at(self, position: int, out: memoryview) -> None: ...


class Member:
    """An array in an archive, to be read a few entries of its first axis at a time."""

    def __init__(self, reader: _Source, start: int, form: Form) -> None:
        self._reader, self.position, (self._dtype, self._shape) = reader, start, form
        self._room = np.empty(0, np.uint8)

    def __len__(self) -> int:
        """In bytes."""
        return np.dtype(self._dtype).itemsize * math.prod(self._shape)

    def read(self, count: int) -> NDArray[Any]:
        return self._fill(np.empty((count, *self._shape[1:]), self._dtype))

    def read_bytes(self, count: int) -> NDArray[np.uint8]:
        """Good until the next call, since fresh pages would cost more than filling them."""
        size = count * np.dtype(self._dtype).itemsize * math.prod(self._shape[1:])
        if size > len(self._room):
            self._room = np.empty(size, np.uint8)
        return self._fill(self._room[:size])

    def _fill(self, values: NDArray[Any]) -> NDArray[Any]:
        self._reader.read_at(self.position, _bytes_of(values))
        self.position += values.nbytes
        return values


class ArchiveReader:
    """Reads an archive, as a context manager.

    The checksum is compared as the block ends, so nothing read may be used before then. An
    error that bad contents raise inside the block is reported as damage too.
    """

    manifest: dict[str, Any]

    def __init__(self, file: BinaryIO, name: str, kind: Format) -> None:
        self._file, self._name, self._kind = file, name, kind
        self._hash = xxhash.xxh3_128()
        self.size = file.seek(0, os.SEEK_END)
        self._hashed = 0  # how many of the first bytes

    def __enter__(self: _Reader) -> _Reader:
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
        self._file.seek(self._start_of(member))
        if zlib_ng.crc32(text := self._file.read(member.file_size)) != member.CRC:
            raise ValueError("its manifest's checksum does not match")
        return json.loads(text)

    def _start_of(self, entry: zipfile.ZipInfo) -> int:
        self._file.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        return int(entry.header_offset + _LOCAL_HEADER.size + sum(lengths))

    def has(self, name: str) -> bool:
        return f"{name}.npy" in self._members

    def member(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> Member:
        """An array, which must have this dtype and shape."""
        if not self.has(name):
            raise ValueError(f"it has no {name}")
        entry, header = self._members[f"{name}.npy"], npy_header(dtype, shape)
        size = np.dtype(dtype).itemsize * math.prod(map(operator.index, shape))
        if not (0 <= size <= entry.file_size and 0 <= entry.header_offset <= self.size - size):
            raise ValueError(f"{name} is too small for {np.dtype(dtype)} of shape {shape}")
        self._file.seek(start := self._start_of(entry))
        if self._file.read(len(header)) != header:
            raise ValueError(f"{name} is not {np.dtype(dtype)} of shape {shape}")
        return Member(self, start + len(header), (dtype, shape))

    def array(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
        return self.member(name, dtype, shape).read(shape[0])

    def check_as_read(self, member: Member) -> None:
        """Spare one large member a second reading, for the checksum."""
        self._hash_up_to(member.position)

    def read_at(self, position: int, out: memoryview) -> None:
        self._file.seek(position)
        for start in range(0, len(out), _PIECE_BYTES):
            piece = out[start : start + _PIECE_BYTES]
            if self._file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise EOFError("it is cut short")
            if position + start == self._hashed:
                self._hash.update(piece)
                self._hashed += len(piece)

    def _hash_up_to(self, position: int) -> None:
        room = memoryview(bytearray(min(max(position - self._hashed, 0), _PIECE_BYTES)))
        while self._hashed < position:
            self.read_at(self._hashed, room[: position - self._hashed])

    def _check(self) -> None:
        self._hash_up_to(end := self.size - len(_BLANK_CHECKSUM))
        self._hash.update(_BLANK_CHECKSUM)
        self._file.seek(end)
        if self._file.read() != self._hash.hexdigest().encode():
            raise ValueError("its checksum does not match")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            try:
                self._check()
            except _SYMPTOMS as mismatch:
                error = mismatch
        if isinstance(error, _SYMPTOMS):
            raise self._damage(error) from error

    def _damage(self, error: BaseException) -> ValueError:
        cause = f"its manifest lacks {error}" if isinstance(error, KeyError) else error
        return DamagedFileError(f"{self._name} is damaged, or is not a {self._kind.noun}: {cause}")


def format_of(file: BinaryIO) -> str | None:
    """Which kind of file its manifest says this is, or None if that cannot be read."""
    try:
        return str(ArchiveReader(file, "", CHECKPOINT)._read_directory()["format"])
    except (*_SYMPTOMS, OSError):
        return None
