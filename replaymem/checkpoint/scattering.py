"""Writes several members of an archive at once, which `zipfile` cannot."""

from __future__ import annotations

import errno
import io
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from .._core.arrays import reserve, write_at
from .._files.archive import SIZES, ArchiveWriter, Form, npy_header, zip_entry
from .._os.atomic import start_writeback
from ..blocks import Block

_READ_BACK_BYTES = 1 << 23  # each piece has to win the GIL three times
_WRITEBACK_BYTES = 1 << 20


class ScatteringWriter(ArchiveWriter):
    def add_together(self, forms: Mapping[str, Form], blocks: Iterable[Block]) -> None:
        """The first arrays, of which each block brings the next bytes. The file must be readable.

        The values go straight to their places, and are read back afterwards for the checksums.
        """
        places, stops, sizes, end = {}, {}, {}, 0
        for name, (dtype, shape) in forms.items():
            sizes[name] = np.dtype(dtype).itemsize * math.prod(shape)
            headers = zip_entry(f"{name}.npy").FileHeader(True) + npy_header(dtype, shape)
            places[name] = end + len(headers)
            stops[name] = places[name] + sizes[name]
            end = stops[name] + SIZES.size
        if not isinstance(self.sink.file, io.BytesIO):
            reserve(self.sink.file.fileno(), end)
        handed_over = dict(places)
        for block in blocks:
            self._scatter(places, block)
            places = {name: place + block[name].nbytes for name, place in places.items()}
            self._hand_over(handed_over, places)
        if places != stops:
            raise RuntimeError("the arrays to write are not of the sizes that were announced")
        self.sink.file.seek(0)
        self.sink.handed_over = end
        room = np.empty(min(end, _READ_BACK_BYTES), np.uint8).data
        for name, form in forms.items():
            self.frame(f"{name}.npy", npy_header(*form), self._read_back(sizes[name], room))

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

    def _read_back(self, size: int, room: memoryview) -> Iterator[memoryview]:
        """So many bytes that are in place already."""
        while piece := room[:size]:
            if self.sink.file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise OSError(errno.EIO, "What was written could not be read back")
            size -= self.sink.note(piece)
            yield piece
