"""A buffer's options as checked plain data.

Checkpoints and mapped files hold a spec in their manifests.
"""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .._files.versions import HISTORY_TERMS, JPEG, TEXT
from .._util.coerce import to_count, to_flag, to_real
from ..limit import RateLimit
from . import description

Spec = dict[str, Any]

MAX_CAPACITY = 1_000_000_000  # the engine's links have 30 bits
_MAX_ENVS = 1 << 20


class _Keep:
    def __repr__(self) -> str:
        return "AS_SAVED"


KEEP: Any = _Keep()  # the default of an option for which None has a meaning


def draw_up(
    capacity: Any,
    obs: Any,
    action: Any,
    extras: Any = None,
    num_envs: Any = 1,
    frame_stack: Any = 1,
    stack_axis: Any = 0,
    alpha: Any = None,
    compress: Any = False,
    summed: Any = (),
    limit: Any = None,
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
    options = {"capacity": capacity, "num_envs": num_envs, "alpha": alpha, "compress": compress}
    return check_options(options | {"limit": limit}) | {
        "fields": fields,
        "summed": _check_summed(summed, fields["extras"]),
        "past_envs": 0,
    }


def check_options(options: Mapping[str, Any]) -> Spec:
    """Any of those that can be changed as a checkpoint is loaded."""
    checks: dict[str, Callable[[Any], Any]] = {
        "capacity": lambda value: to_count("capacity", value, 1, MAX_CAPACITY),
        "num_envs": lambda value: to_count("num_envs", value, 1, _MAX_ENVS),
        "alpha": lambda value: None if value is None else to_real("alpha", value),
        "compress": lambda value: to_flag("compress", value),
        "limit": _check_limit,
    }
    return {name: checks[name](value) for name, value in options.items()}


def check_changes(**options: Any) -> Spec:
    """Those of `load` that were given. None keeps an option, unless it turns that one off."""
    return check_options(
        {
            name: value
            for name, value in options.items()
            if value is not KEEP and (value is not None or name in ["alpha", "limit"])
        }
    )


def changed(spec: Spec, changes: Spec) -> Spec:
    """Rows keep their environments, even if fewer go on adding."""
    past_envs = max(spec["num_envs"], spec["past_envs"])
    fewer = changes.get("num_envs", spec["num_envs"]) < past_envs
    return spec | changes | {"past_envs": past_envs if fewer else 0}


def _check_limit(limit: Any) -> dict[str, Any] | None:
    if not isinstance(limit, RateLimit | None):
        raise TypeError(f"limit must be a RateLimit, got {reprlib.repr(limit)}")
    return None if limit is None else dataclasses.asdict(limit)


def _check_summed(summed: Any, extras: description.Description) -> list[str]:
    if isinstance(summed, str) or not isinstance(summed, Iterable | None):
        raise TypeError(f"summed must be a list of names of extras, got {reprlib.repr(summed)}")
    names, known = [] if summed is None else list(summed), extras["dict"]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"summed names {reprlib.repr(name)}, but the extras are {list(known)}")
        for path, leaf in description.leaves(f"extras[{name!r}]", known[name]):
            if description.is_text(leaf) or np.dtype(leaf["dtype"]).kind != "f":
                raise ValueError(f"summed names {path}, which is {leaf['dtype']} and not a float")
    return [name for name in known if name in names]


def arguments(spec: Spec) -> dict[str, Any]:
    """The arguments of `ReplayBuffer` that give this spec."""
    obs, frame_stack, stack_axis = description.unpack(spec["fields"]["obs"])
    return {
        "obs": obs,
        "frame_stack": frame_stack,
        "stack_axis": stack_axis,
        "compress": spec.get("compress", False),
        "summed": spec.get("summed", ()),
        "limit": None if spec.get("limit") is None else RateLimit(**spec["limit"]),
        **{name: description.unpack(spec["fields"][name])[0] for name in ["action", "extras"]},
        **{name: spec[name] for name in ["capacity", "num_envs", "alpha"]},
    }


def to_manifest(spec: Spec) -> dict[str, Any]:
    """With what it `needs`, if an older release would misread it."""
    has_terms = any("terms" in leaf for _, leaf in description.leaves("obs", spec["fields"]["obs"]))
    extras = description.leaves("extras", spec["fields"]["extras"])
    has_text = any(description.is_text(leaf) for _, leaf in extras)
    has_jpeg = bool(description.jpeg_leaves(spec["fields"]["obs"]))
    needs = [HISTORY_TERMS] * has_terms + [TEXT] * has_text + [JPEG] * has_jpeg
    return spec | ({"needs": needs} if needs else {})


def from_manifest(manifest: dict[str, Any]) -> tuple[Spec, np.random.SeedSequence]:
    """What a file says, checked as a caller's arguments would be."""
    state = manifest["random_state"]
    seed = np.random.SeedSequence(state["entropy"], spawn_key=state["spawn_key"])
    past_envs = to_count("past_envs", manifest.get("past_envs", 0), most=_MAX_ENVS)
    return draw_up(**arguments(manifest)) | {"past_envs": past_envs}, seed
