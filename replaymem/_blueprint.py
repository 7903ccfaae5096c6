"""A buffer's options as checked plain data, and the storage that they describe.

Checkpoints and mapped files hold a blueprint in their manifests.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _layout
from ._core.coerce import to_count, to_flag, to_real
from ._core.engine import MAX_CAPACITY, Engine
from ._core.storage import Storage

Blueprint = dict[str, Any]

_MAX_ENVS = 1 << 20
_ROOTS = ("obs", "action", "extras")


def draw_up(
    capacity: Any,
    obs: Any,
    action: Any,
    extras: Any,
    num_envs: Any,
    frame_stack: Any,
    stack_axis: Any,
    alpha: Any,
    compress: Any,
) -> Blueprint:
    if not isinstance(extras, Mapping | None):
        raise TypeError(f"extras must be a dict of fields, got {extras!r}")
    fields = {
        "obs": _layout.describe("obs", obs, frame_stack, stack_axis),
        "action": _layout.describe("action", action),
        "extras": _layout.describe("extras", extras or {}),
    }
    if not any(_layout.leaves("obs", fields["obs"])):
        raise ValueError(f"obs must hold at least one Field, got {obs!r}")
    return {
        "capacity": to_count("capacity", capacity, 1, MAX_CAPACITY),
        "num_envs": to_count("num_envs", num_envs, 1, _MAX_ENVS),
        "alpha": None if alpha is None else to_real("alpha", alpha),
        "compress": to_flag("compress", compress),
        "fields": fields,
    }


def arguments(blueprint: Blueprint) -> dict[str, Any]:
    """The arguments of `ReplayBuffer` that give this blueprint."""
    obs, frame_stack, stack_axis = _layout.unpack(blueprint["fields"]["obs"])
    return {
        "obs": obs,
        "frame_stack": frame_stack,
        "stack_axis": stack_axis,
        "compress": blueprint.get("compress", False),
        **{name: _layout.unpack(blueprint["fields"][name])[0] for name in ["action", "extras"]},
        **{name: blueprint[name] for name in ["capacity", "num_envs", "alpha"]},
    }


def from_manifest(manifest: dict[str, Any]) -> tuple[Blueprint, np.random.SeedSequence]:
    """What a file says, checked as a caller's arguments would be."""
    state = manifest["random_state"]
    seed = np.random.SeedSequence(state["entropy"], spawn_key=state["spawn_key"])
    return draw_up(**arguments(manifest)), seed


def of_storage(storage: Storage) -> Blueprint:
    engine = storage.engine
    return {
        "capacity": engine.capacity,
        "num_envs": max(engine.lanes, 1),
        "alpha": engine.alpha,
        "compress": engine.compressed,
        "fields": storage.layout,
    }


def build(blueprint: Blueprint, seed: np.random.SeedSequence, file: Any = None) -> Storage:
    obs, action, extras = (_layout.build_schema(root, blueprint["fields"][root]) for root in _ROOTS)
    engine = Engine(
        blueprint["capacity"],
        obs.columns(),
        action.columns() + extras.columns(),
        seed,
        lanes=blueprint["num_envs"],
        alpha=blueprint["alpha"],
        compress=blueprint["compress"],
        file=file,
    )
    return Storage(engine, obs, action, extras, blueprint["fields"])
