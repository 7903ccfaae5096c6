"""What the writer and the reader of checkpoints agree on."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._files.archive import Form
from .._options import description
from .._options.spec import to_manifest
from ..blocks import Export

EPISODES: dict[str, Any] = {
    "episode_first": np.int64,
    "episode_step": np.int64,
    "episode_track": np.uint32,
    "episode_break": np.bool_,
}


def manifest_of(export: Export) -> dict[str, Any]:
    state = {"counters": export.counters, "random_state": export.random_state}
    return to_manifest(export.spec) | state


def forms_of(export: Export) -> dict[str, Form]:
    """Each member's dtype and shape, in the file's order."""
    rows, lengths = export.counters["head"] - export.first, export.lengths
    forms, episodes = row_forms(export.spec, rows), lengths["episode_first"]
    forms |= {name: (dtype, (episodes,)) for name, dtype in EPISODES.items()}
    for field, leaf in enumerate(leaves(export.spec, "obs")):
        frames = lengths[f"frames_{field}"]
        if leaf["frame_stack"] > 1:
            forms[f"shifted_{field}"] = np.bool_, (rows,)
        if f"packed_{field}" not in lengths:
            forms[f"frames_{field}"] = leaf["store"], (frames, *description.frame_shape(leaf))
            continue
        forms[f"bases_{field}"] = np.uint8, (episodes,)
        forms[f"sizes_{field}"] = np.uint32, (frames,)
        forms[f"ages_{field}"] = np.uint8, (frames,)
        forms[f"packed_{field}"] = np.uint8, (lengths[f"packed_{field}"],)
    return forms


def row_forms(spec: dict[str, Any], rows: int) -> dict[str, Form]:
    """The dtype and shape of the members that come before the episodes, in the file's order."""
    forms: dict[str, Form] = {"reward": (np.float32, (rows,))}
    for number, leaf in enumerate(row_leaves(spec)):
        store = np.uint32 if description.is_text(leaf) else leaf["store"]
        forms[f"column_{number}"] = store, (rows, *leaf["shape"])
    if spec["alpha"] is not None:
        forms["mass"] = forms["priority"] = np.float64, (rows,)
    forms["next"] = np.uint32, (rows,)
    forms["terminated"] = forms["truncated"] = np.bool_, (rows,)
    return forms


def row_leaves(spec: dict[str, Any]) -> list[description.Description]:
    """Those of the columns."""
    return leaves(spec, "action") + leaves(spec, "extras")


def leaves(spec: dict[str, Any], name: str) -> list[description.Description]:
    return [leaf for _, leaf in description.leaves(name, spec["fields"][name])]
