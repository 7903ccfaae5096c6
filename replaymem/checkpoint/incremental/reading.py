"""Joins the pieces, so that a folder reads as a checkpoint's file does."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from ..._files.archive import Member
from ..._files.versions import CHECKPOINT
from ...blocks import Export
from ..reading import Reader
from . import priorities
from .index import Index, Piece


class FolderReader(Reader):
    def __init__(self, folder: Path, index: Index) -> None:
        self._folder, self._index, self._name, self._kind = folder, index, str(folder), CHECKPOINT
        self.manifest, self._unchecked = index.manifest, index.pieces()
        self.size = sum(piece.size for member in index.members.values() for piece in member.pieces)

    def __enter__(self) -> FolderReader:
        for piece in self._unchecked:
            path = self._folder / piece.name
            if not path.is_file() or path.stat().st_size != piece.size:
                raise self._damage(ValueError(f"{piece.name} is missing, or has another size"))
        return self

    def export(self) -> Export:
        export = super().export()
        export.added = (priorities.restored(block, export.spec["alpha"]) for block in export.added)
        return export

    def has(self, name: str) -> bool:
        return name in self._index.members

    def member(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> Member:
        if not self.has(name):
            raise ValueError(f"it has no {name}")
        *form, pieces = self._index.members[name]
        contents = (self._read(piece) for piece in pieces if piece.size)
        if is_packed := name in priorities.MEMBERS:
            contents = (priorities.unpacked(each) for each in contents)
        member = Member(_Joined(contents), 0, (dtype, shape))
        has_its_size = is_packed or len(member) == sum(piece.size for piece in pieces)
        if form != [np.dtype(dtype).str, shape] or not has_its_size:
            raise ValueError(f"{name} is not {np.dtype(dtype)} of shape {shape}")
        return member

    def check_as_read(self, member: Member) -> None:
        """They all are."""

    def _check(self) -> None:
        for piece in sorted(self._unchecked):
            self._read(piece)

    def _read(self, piece: Piece) -> memoryview:
        if (contents := read_piece(self._folder, piece)) is None:
            raise ValueError(f"the checksum of {piece.name} does not match")
        self._unchecked.discard(piece)
        return memoryview(contents)


def read_piece(folder: Path, piece: Piece) -> bytes | None:
    """None if it is damaged."""
    contents = (folder / piece.name).read_bytes()
    return contents if xxhash.xxh3_128_hexdigest(contents) == piece.checksum else None


class _Joined:
    """A member's bytes, which are read in order."""

    def __init__(self, pieces: Iterator[memoryview]) -> None:
        self._pieces, self._left = pieces, memoryview(b"")

    def read_at(self, position: int, out: memoryview) -> None:
        while out:
            self._left = self._left or next(self._pieces, self._left)
            if not (size := min(len(out), len(self._left))):
                raise EOFError("it is cut short")
            out[:size] = self._left[:size]
            out, self._left = out[size:], self._left[size:]
