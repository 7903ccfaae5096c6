"""Streams a whole export into a checkpoint.

It takes 4 MiB of rows at a time, and needs about 30 MiB, one row and the distinct texts in memory.
Reading ahead takes about 40 MiB more, and the engine's journal up to 64 MiB, which the buffer keeps
for the next save. The file is read back once for its checksums.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

from .._files.versions import CHECKPOINT
from ..blocks import Export
from .members import forms_of, manifest_of
from .scattering import ScatteringWriter
from .texts import Numbering, has_texts


def write(file: BinaryIO, export: Export, report: Callable[[], object] = tuple) -> None:
    """`report` is called as the work goes on, and stops it by raising."""
    writer, texts = ScatteringWriter(file, CHECKPOINT), Numbering(export.spec)
    blocks = ((report(), texts.numbered(block))[1] for block in export.added)
    writer.add_together(forms_of(export), blocks)
    manifest = manifest_of(export)
    if has_texts(export.spec):
        for name, array in (arrays := texts.arrays()).items():
            writer.add(name, array.dtype, array.shape, [array])
        manifest["texts"] = len(arrays["text_sizes"])
    writer.finish(manifest)
