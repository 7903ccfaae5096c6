"""Writes several members of an archive at once, which `zipfile` cannot."""

from __future__ import annotations

import errno
import io
import math
import struct
import zipfile
from collections.abc import Iterable, Mapping

import numpy as np
from zlib_ng import zlib_ng

from .._core.arrays import write_at
from .._files.archive import ArchiveWriter, Form, npy_header
from .._os.atomic import start_writeback
from ..blocks import Block

_READ_BACK_BYTES = 1 << 24  # each piece has to win the GIL three times
_WRITEBACK_BYTES = 4 << 20
_SIZES_FOLLOW = 0x08  # the zip flag that announces a data descriptor
_SIZES = struct.Struct("<4sLQQ")


class ScatteringWriter(ArchiveWriter):
    def add_together(self, forms: Mapping[str, Form], blocks: Iterable[Block]) -> None:
        """The first arrays, of which each block brings the next bytes. The file must be readable.

        The values go straight to their places, and are read back afterwards for the checksums.
        """
        places, stops, sizes, end = {}, {}, {}, 0
        for name, (dtype, shape) in forms.items():
            sizes[name] = np.dtype(dtype).itemsize * math.prod(shape)
            places[name] = end + len(_entry(name, 0).FileHeader(True) + npy_header(dtype, shape))
            stops[name] = places[name] + sizes[name]
            end = stops[name] + _SIZES.size
        handed_over = dict(places)
        for block in blocks:
            self._scatter(places, block)
            places = {name: place + block[name].nbytes for name, place in places.items()}
            self._hand_over(handed_over, places)
        if places != stops:
            raise RuntimeError("the arrays to write are not of the sizes that were announced")
        self.sink.file.seek(0)
        self.sink.handed_over = end
        members = [self._frame(name, npy_header(*forms[name]), sizes[name]) for name in forms]
        self.zip.filelist += members

    def _scatter(self, places: dict[str, int], block: Block) -> None:
        if not isinstance(file := self.sink.file, io.BytesIO):
            write_at(file.fileno(), list(places.values()), [block[name] for name in places])
            return
        for name, place in places.items():
            file.seek(place)
            file.write(block[name].data)

    def _hand_over(self, starts: dict[str, int], places: dict[str, int]) -> None:
        """Only what is new, since pages that are on the disk would leave the cache."""
        for name, start in starts.items():
            if (size := places[name] - start) >= _WRITEBACK_BYTES:
                if not isinstance(file := self.sink.file, io.BytesIO):
                    start_writeback(file.fileno(), start, size)
                starts[name] += size

    def _frame(self, name: str, header: bytes, size: int) -> zipfile.ZipInfo:
        """Write what lies on each side of so many bytes that are in place already."""
        sink, room = self.sink, memoryview(bytearray(min(size, _READ_BACK_BYTES)))
        member = _entry(name, sink.tell())
        member.file_size = member.compress_size = len(header) + size
        sink.write(_entry(name, 0).FileHeader(True) + header)
        crc = zlib_ng.crc32(header)  # zlib's own would take longer than the disk
        while piece := room[:size]:
            if sink.file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise OSError(errno.EIO, "What was written could not be read back")
            size -= sink.note(piece)
            crc = zlib_ng.crc32(piece, crc)
        member.CRC = crc
        sink.write(_SIZES.pack(b"PK\x07\x08", crc, member.file_size, member.file_size))
        return member


def _entry(name: str, offset: int) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(f"{name}.npy")
    member.flag_bits, member.header_offset = _SIZES_FOLLOW, offset
    return member
