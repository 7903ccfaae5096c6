"""Migrates a directory's file from format 1, which recorded no layout. This is that layout.

The new file is written beside the old one, which is only read, and then takes its name.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.export import contents, restore
from ..._core.store.engine import Engine
from ..._core.store.layout import Layout, Packing
from ..._files.mapped_file import MappedFile
from ..._options import spec
from ..._os.atomic import sync_path
from ..._util.interrupts import Descriptor
from .. import building
from . import mapping

_HEADER = struct.Struct("=136x5q2d")  # after two locks and the number of pauses
_COUNTERS = (
    "attachments", "head", "tail", "stale_updates", "silent_resets", "max_priority", "max_mass"
)  # fmt: skip
_FREE_LIST = struct.Struct("=I16x")  # only its high-water mark matters
_PAGE, _HUGE_PAGE = 1 << 16, 1 << 21
_PIECE_BYTES = 1 << 26


def migrate(old: MappedFile, path: Path, unfinished: Path) -> None:
    """No process may have it open. Wherever this stops, `path` holds one whole buffer."""
    options, seed = spec.from_manifest(old.manifest)
    layout = building.lay_out(options, _packing(building.lay_out(options)))
    ring = _OldRing(old, layout)
    unfinished.unlink(missing_ok=True)
    _check_room(path, layout.placement.first_extent + ring.used_bytes)
    try:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        new = MappedFile(Descriptor(os.open, unfinished, flags, 0o600), path)
        ring.copy_to(mapping.start(new, options, layout, seed, old.manifest.get("token", "")))
        status = os.fstat(old.descriptor)
        for owner in [(-1, status.st_gid), (status.st_uid, -1)]:
            with contextlib.suppress(OSError):
                os.fchown(new.descriptor, *owner)
        with contextlib.suppress(OSError):  # not every file system has permissions
            os.fchmod(new.descriptor, stat.S_IMODE(status.st_mode))
        os.fsync(new.descriptor)
        unfinished.replace(path)
        sync_path(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def _check_room(path: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(path.parent).free):
        cause = (
            f"Migrating this buffer from format 1 needs about {needed:,} bytes beside it, and the "
            f"disk has {free:,} free; it is unchanged"
        )
        raise OSError(errno.ENOSPC, cause, str(path))


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _packing(layout: Layout) -> Packing:
    end, offsets = 8 + 8 * len(layout.obs_columns), []
    for column in layout.row_columns:
        offsets.append(_rounded(end, min(column.store.itemsize, 4)))
        end = offsets[-1] + column.frame_bytes
    chunk_bytes = [
        max(64, 1 << (column.frame_bytes // 64).bit_length())
        if layout.compress and 256 <= column.frame_bytes < 0x7E000000
        else 0
        for column in layout.obs_columns
    ]
    return Packing(_rounded(end, 4), offsets, chunk_bytes)


def _section_sizes(layout: Layout) -> dict[str, int]:
    pools = {}  # the slots that each reserved, and their size
    for field, column in enumerate(layout.obs_columns):
        size = 8 if layout.packing.chunk_bytes[field] else column.frame_bytes
        pools[f"frames_{field}"] = (2 * layout.capacity + 1) * column.depth, size
    for field, column in enumerate(layout.obs_columns):
        if size := layout.packing.chunk_bytes[field]:
            count = pools[f"frames_{field}"][0] * -(-column.frame_bytes // size)
            pools[f"chunks_{field}"] = min(count, 2**31 - 1), size
    widths = [layout.capacity] if layout.prioritized else []
    while widths and widths[-1] > 1:
        widths.append(-(-widths[-1] // 8))
    sizes = {
        "header": _HEADER.size + len(pools) * _FREE_LIST.size,
        "open_ids": 8 * layout.env_count,
        "rows": layout.capacity * layout.packing.record_bytes,
        "tree": sum(8 * _rounded(width, 8) for width in widths),
    }
    for name, (count, size) in pools.items():
        sizes |= {f"{name}_links": 4 * count, name: size * count}
    return sizes


class _OldRing:
    def __init__(self, file: MappedFile, layout: Layout) -> None:
        self._file, self._starts, end = file, {}, 0
        sizes = _section_sizes(layout)
        for name, size in sizes.items():
            unit = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else _PAGE
            self._starts[name] = file.offset + _rounded(end, unit)
            end = _rounded(end, unit) + _rounded(size, unit)
        if file.size() != file.offset + end:
            raise ValueError(f"it should be {file.offset + end:,} bytes long")
        header = self._read("header", np.empty(sizes["header"], np.uint8)).tobytes()
        self._counters = dict(zip(_COUNTERS, _HEADER.unpack_from(header), strict=True))
        marks = _FREE_LIST.iter_unpack(header[_HEADER.size :])
        names = [name for name in sizes if f"{name}_links" in sizes]
        self._used = {name: mark for name, (mark,) in zip(names, marks, strict=True)}
        if any(4 * used > sizes[f"{name}_links"] for name, used in self._used.items()):
            raise ValueError("it claims more frames than it has room for")
        self.used_bytes = sum(self._used.get(p.name, 0) * (p.slot_bytes + 4) for p in layout.pools)

    def _read(self, section: str, array: NDArray[Any], start: int = 0) -> NDArray[Any]:
        """By system calls, so that a failing disk gives an error and no signal."""
        from tqdm import tqdm

        rest, start = array.reshape(-1).view(np.uint8), self._starts[section] + start
        with tqdm(
            desc="Migrating", total=len(rest), unit="B", unit_scale=True, delay=2, disable=None
        ) as progress:
            while len(rest):
                count = os.preadv(self._file.descriptor, [rest[:_PIECE_BYTES].data], start)
                if count == 0:
                    raise ValueError("it is cut short")
                rest, start = rest[count:], start + count
                progress.update(count)
        return array

    def copy_to(self, engine: Engine) -> None:
        """Slots keep their numbers. The rest is worked out anew, as after a kill."""
        tail, head, capacity = (
            self._counters["tail"],
            self._counters["head"],
            engine.layout.capacity,
        )
        restore.restore_ids(engine, tail, head)
        by_position = {"rows": contents.records(engine)}
        if engine.layout.prioritized:
            by_position["tree"] = contents.masses(engine)  # type: ignore[assignment]
        start, stop = tail % capacity, tail % capacity + head - tail
        for section, view in by_position.items():
            self._read(section, view[start:stop], start * view.strides[0])
            self._read(section, view[: max(stop - capacity, 0)])
        for name, used in self._used.items():
            restore.restore_slots(engine, name, used)
            links, slots = contents.pool_bytes(engine, name)
            self._read(f"{name}_links", links)
            self._read(name, slots)
        restore.restore_counters(engine, self._counters | {"known_from": head})
        open_ids = self._read("open_ids", np.empty(engine.layout.env_count, np.int64))
        restore.index_rows(engine, open_ids.tolist())
        engine.rebuild()
