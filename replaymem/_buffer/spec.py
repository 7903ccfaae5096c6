"""A buffer's options as checked plain data, and the engine that they describe.

Checkpoints and mapped files hold a spec in their manifests.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.store.engine import Engine
from .._core.store.layout import MAX_CAPACITY, Layout, Packing, Placement
from .._util.coerce import to_count, to_flag, to_real
from . import description

Spec = dict[str, Any]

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
) -> Spec:
    if not isinstance(extras, Mapping | None):
        raise TypeError(f"extras must be a dict of fields, got {extras!r}")
    fields = {
        "obs": description.describe("obs", obs, frame_stack, stack_axis),
        "action": description.describe("action", action),
        "extras": description.describe("extras", extras or {}),
    }
    if not any(description.leaves("obs", fields["obs"])):
        raise ValueError(f"obs must hold at least one Field, got {obs!r}")
    return {
        "capacity": to_count("capacity", capacity, 1, MAX_CAPACITY),
        "num_envs": to_count("num_envs", num_envs, 1, _MAX_ENVS),
        "alpha": None if alpha is None else to_real("alpha", alpha),
        "compress": to_flag("compress", compress),
        "fields": fields,
    }


def arguments(spec: Spec) -> dict[str, Any]:
    """The arguments of `ReplayBuffer` that give this spec."""
    obs, frame_stack, stack_axis = description.unpack(spec["fields"]["obs"])
    return {
        "obs": obs,
        "frame_stack": frame_stack,
        "stack_axis": stack_axis,
        "compress": spec.get("compress", False),
        **{name: description.unpack(spec["fields"][name])[0] for name in ["action", "extras"]},
        **{name: spec[name] for name in ["capacity", "num_envs", "alpha"]},
    }


def from_manifest(manifest: dict[str, Any]) -> tuple[Spec, np.random.SeedSequence]:
    """What a file says, checked as a caller's arguments would be."""
    state = manifest["random_state"]
    seed = np.random.SeedSequence(state["entropy"], spawn_key=state["spawn_key"])
    return draw_up(**arguments(manifest)), seed


def of_engine(engine: Engine) -> Spec:
    return {
        "capacity": engine.layout.capacity,
        "num_envs": max(engine.layout.env_count, 1),
        "alpha": engine.alpha,
        "compress": engine.layout.compress,
        "fields": engine.description,
    }


def lay_out(
    spec: Spec, packing: Packing | None = None, placement: Placement | None = None
) -> Layout:
    return Layout(
        spec["capacity"],
        *(description.build_schema(root, spec["fields"][root]) for root in _ROOTS),
        env_count=spec["num_envs"],
        prioritized=spec["alpha"] is not None,
        compress=spec["compress"],
        packing=packing,
        placement=placement,
    )


def build(spec: Spec, layout: Layout, seed: np.random.SeedSequence, file: Any = None) -> Engine:
    engine = Engine(layout, seed, spec["alpha"], file)
    engine.description = spec["fields"]
    return engine
