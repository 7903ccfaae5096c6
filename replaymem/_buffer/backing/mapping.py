"""Puts a new ring in a file, or takes up the one that a file's manifest describes."""

from __future__ import annotations

import numpy as np

from ..._core.store.engine import Engine
from ..._core.store.layout import Layout, Packing, Placement
from ..._files.mapped_file import MappedFile
from ..._files.versions import LATE_INDEX
from ..._options import spec
from .. import building


def start(
    file: MappedFile, options: spec.Spec, layout: Layout, seed: np.random.SeedSequence, token: str
) -> Engine:
    """`token` tells this buffer from any that is later put in its place."""
    state = {"entropy": seed.entropy, "spawn_key": list(seed.spawn_key)}
    manifest = (
        spec.to_manifest(options) | layout.describe() | {"random_state": state, "token": token}
    )
    if layout.has_plain_states:
        manifest["needs"] = [*manifest.get("needs", ()), LATE_INDEX]
    file.write_preface(manifest, layout.placement.first_extent)
    return building.build(options, layout, seed, file)


def adopt(file: MappedFile) -> Engine:
    with file.naming_faults():
        file.read_preface()
        if file.version == 1:
            raise ValueError(
                "an older release of replaymem has it open, and the two cannot share a buffer; "
                "close it there first"
            )
        options, seed = spec.from_manifest(file.manifest)
        stored = Packing(**file.manifest["packing"]), Placement(**file.manifest["placement"])
        layout = building.lay_out(options, *stored)
        if file.size() < (least := file.offset + layout.placement.first_extent):
            raise ValueError(f"it should be at least {least:,} bytes long")
        return building.build(options, layout, seed, file)
