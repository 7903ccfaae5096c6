"""Adds the pieces that a folder lacks, replaces its index, and removes the rest."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from ..._files import identify
from ..._files.archive import DamagedFileError, Form
from ..._os.atomic import start_writeback, sync_path
from ...blocks import Export, Exporting
from ..members import forms_of, manifest_of
from ..texts import Numbering, has_texts, read_texts
from . import cutting, index, priorities
from .index import Index, Listed, Piece
from .reading import FolderReader, read_piece


def write(buffer: Exporting, path: str, report: Callable[[], object]) -> None:
    """`report` is called once the instant is fixed and as work goes on, and stops it by raising."""
    folder = Path(path).absolute()
    _prepare(folder)
    # The lock comes first, so that no add waits for it, and the newest save comes last.
    with index.locked(folder):
        try:
            save = _Save(folder, _sweep(folder), report)
            later = buffer._export(save.cut, pauses=False)
            save.sync()
            index.replace(folder, later)
        finally:
            with contextlib.suppress(OSError):  # the next save tries again
                _sweep(folder)


def _prepare(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "An incremental save needs a folder", str(folder))
    if (kind := identify.identify(folder)) is identify.FOLDER:
        with contextlib.suppress(PermissionError):  # one may have a folder in a closed one
            sync_path(folder.parent)
    elif kind is not identify.INCREMENTAL:  # it would no longer be known for what it is
        cause = f"It looks like {kind and kind.noun}; give an incremental save a folder of its own"
        raise FileExistsError(errno.EEXIST, cause, str(folder))


def _sweep(folder: Path) -> Index:
    """Remove the pieces that the index does not name, and return it."""
    try:
        current = index.read(folder)
    except (FileNotFoundError, DamagedFileError):
        current = Index({}, {})
    names = set(filter(index.PIECE_FILE.fullmatch, os.listdir(folder)))  # noqa: PTH208
    if unwanted := names - {piece.name for piece in current.pieces()}:
        sync_path(folder)  # or a power cut could bring back an index that needs them
    for name in unwanted:
        with contextlib.suppress(OSError):  # on Windows, a virus scanner may have it open
            (folder / name).unlink()
    return current


class _Save:
    def __init__(self, folder: Path, earlier: Index, report: Callable[[], object]) -> None:
        self._folder, self._earlier, self._report = folder, earlier, report
        self._written: list[Path] = []
        self._held = {piece.checksum for piece in earlier.pieces() if self._is_intact(piece)}
        self._texts: list[str] = []
        if "texts" in earlier.manifest:
            only_texts = {n: m for n, m in earlier.members.items() if n.startswith("text_")}
            reader = FolderReader(folder, earlier._replace(members=only_texts))
            with contextlib.suppress(DamagedFileError), reader:
                self._texts = read_texts(reader)

    @functools.cached_property
    def _saved_at(self) -> int:
        return (self._folder / identify.INDEX).stat().st_mtime_ns

    def _is_intact(self, piece: Piece) -> bool:
        """It is read only if something has touched it since the last save."""
        try:
            status = (self._folder / piece.name).stat()
        except FileNotFoundError:
            return False
        if status.st_size != piece.size:
            return False
        return status.st_mtime_ns <= self._saved_at or bool(read_piece(self._folder, piece))

    def cut(self, export: Export) -> Index:
        self._report()
        forms, texts = forms_of(export), Numbering(export.spec, self._texts)
        ids = export.first, export.counters["head"]
        cutters = self._cutters(forms, *ids, export.spec["capacity"])
        blocks = (priorities.abridged(block, export.spec["alpha"]) for block in export.added)
        for span in cutting.spans(export, map(texts.numbered, blocks)):
            self._report()
            for name, cutter in cutters.items():
                cutter.feed(span.block[name], span.stop, functools.partial(span.count_before, name))
        manifest = manifest_of(export)
        if has_texts(export.spec):
            arrays = texts.arrays()
            manifest["texts"] = count = len(sizes := arrays["text_sizes"])
            text_forms: dict[str, Form] = {n: (a.dtype, a.shape) for n, a in arrays.items()}
            forms, cutters = (
                forms | text_forms,
                cutters | self._cutters(text_forms, 0, count, count),
            )
            ends = np.cumsum(sizes, dtype=np.int64)
            cutters["text_sizes"].feed(sizes, count, lambda number: number)
            cutters["text_bytes"].feed(arrays["text_bytes"], count, lambda number: ends[number - 1])
        members = {}
        for name, (dtype, shape) in forms.items():
            if cutters[name].size != _size_of(forms[name]):
                raise RuntimeError("the arrays to write are not of the sizes that were announced")
            members[name] = Listed(np.dtype(dtype).str, shape, cutters[name].pieces)
        return Index(manifest, members)

    def _cutters(
        self, forms: dict[str, Form], first: int, stop: int, capacity: int
    ) -> dict[str, cutting.Cutter]:
        total, cutters = sum(map(_size_of, forms.values())), {}
        for name, form in forms.items():
            step = cutting.rows_a_piece(name, _size_of(form), total, stop - first, capacity)
            earlier = self._earlier.members[name].pieces if name in self._earlier.members else []
            keep = functools.partial(self._keep, name)
            cutters[name] = cutting.Cutter(cutting.plan(first, stop, step, earlier), keep)
        return cutters

    def _keep(self, name: str, stop: int, values: memoryview) -> Piece:
        """Straight under its name, since no piece is trusted until an index names it."""
        contents = priorities.packed(values) if name in priorities.MEMBERS else values
        piece = Piece(stop, len(contents), xxhash.xxh3_128_hexdigest(contents))
        if contents and piece.checksum not in self._held:
            path = self._folder / piece.name
            path.unlink(missing_ok=True)  # a damaged one
            try:
                with path.open("xb") as file:
                    file.write(contents)
                    file.flush()
                    start_writeback(file.fileno(), 0, 0)
            except OSError as error:
                error.filename = str(path)
                raise
            self._held.add(piece.checksum)
            self._written.append(path)
        return piece

    def sync(self) -> None:
        for path in [*self._written, self._folder]:
            sync_path(path)
            self._report()


def _size_of(form: Form) -> int:
    return np.dtype(form[0]).itemsize * math.prod(form[1])
