"""The one file of the folder that is ever replaced. It has the manifest, and names the pieces."""

from __future__ import annotations

import contextlib
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..._files.archive import ArchiveReader, ArchiveWriter
from ..._files.identify import INDEX
from ..._files.versions import CHECKPOINT, INCREMENTAL
from ..._os.atomic import replace_atomically
from ..._os.locks import locked_by_name
from ..._util.coerce import to_count

PIECE_FILE = re.compile(r"[0-9a-f]{32}\.piece")


class Piece(NamedTuple):
    stop: int  # the id after its last row, which only the next save needs
    size: int  # of its file
    checksum: str

    @property
    def name(self) -> str:
        return f"{self.checksum}.piece"


class Listed(NamedTuple):
    """A member of the checkpoint."""

    dtype: str
    shape: tuple[int, ...]
    pieces: list[Piece]


class Index(NamedTuple):
    manifest: dict[str, Any]
    members: dict[str, Listed]

    def pieces(self) -> set[Piece]:
        """An empty one has no file, and is left out."""
        return {piece for member in self.members.values() for piece in member.pieces if piece.size}


def locked(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """On a file, since NFS keeps a folder's lock to one machine."""
    return locked_by_name(folder / ".replaymem-lock", 0o666)


def read(folder: Path) -> Index:
    file = io.BytesIO((folder / INDEX).read_bytes())  # so that a failing disk is not called damage
    with ArchiveReader(file, str(folder / INDEX), INCREMENTAL) as reader:
        manifest = dict(reader.manifest["checkpoint"])
        members = {name: _listed(**listed) for name, listed in reader.manifest["members"].items()}
    CHECKPOINT.check(str(folder), manifest.get("version"), manifest.get("needs", ()))
    return Index(manifest, members)


def _listed(dtype: Any, shape: Any, pieces: Any) -> Listed:
    checked = [
        Piece(to_count("an id", stop), to_count("a size", size), checksum)
        for stop, size, checksum in pieces
    ]
    if not all(PIECE_FILE.fullmatch(piece.checksum + ".piece") for piece in checked):
        raise ValueError("a piece has an impossible name")
    return Listed(dtype, tuple(shape), checked)


def replace(folder: Path, index: Index) -> None:
    manifest = {"version": CHECKPOINT.version} | index.manifest
    members = {name: member._asdict() for name, member in index.members.items()}
    with replace_atomically(folder / INDEX) as file:
        ArchiveWriter(file, INCREMENTAL).finish({"checkpoint": manifest, "members": members})
