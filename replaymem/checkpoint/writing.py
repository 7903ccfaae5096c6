"""Streams a whole export into a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from .._files.archive import Form
from .._files.versions import CHECKPOINT
from .._options.description import frame_shape
from .._options.spec import to_manifest
from ..blocks import Export
from .members import EPISODES, leaves, row_forms
from .scattering import ScatteringWriter
from .texts import Numbering


def write(file: BinaryIO, export: Export, report: Callable[[], object] = tuple) -> None:
    """`report` is called as the work goes on, and stops it by raising."""
    writer, texts = ScatteringWriter(file, CHECKPOINT), Numbering(export.spec)
    blocks = ((report(), texts.numbered(block))[1] for block in export.added)
    writer.add_together(_forms(export), blocks)
    state = {"counters": export.counters, "random_state": export.random_state}
    writer.finish(to_manifest(export.spec) | state | texts.write(writer))


def _forms(export: Export) -> dict[str, Form]:
    """Each member's dtype and shape, in the file's order."""
    rows, lengths = export.counters["head"] - export.first, export.lengths
    forms, episodes = row_forms(export.spec, rows), lengths["episode_first"]
    forms |= {name: (dtype, (episodes,)) for name, dtype in EPISODES.items()}
    for field, leaf in enumerate(leaves(export.spec, "obs")):
        frames = lengths[f"frames_{field}"]
        if leaf["frame_stack"] > 1:
            forms[f"shifted_{field}"] = np.bool_, (rows,)
        if f"packed_{field}" not in lengths:
            forms[f"frames_{field}"] = leaf["store"], (frames, *frame_shape(leaf))
            continue
        forms[f"bases_{field}"] = np.uint8, (episodes,)
        forms[f"sizes_{field}"] = np.uint32, (frames,)
        forms[f"ages_{field}"] = np.uint8, (frames,)
        forms[f"packed_{field}"] = np.uint8, (lengths[f"packed_{field}"],)
    return forms
