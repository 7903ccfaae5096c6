"""The engine that a spec describes."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.store.engine import Engine
from .._core.store.layout import Layout, Packing, Placement
from .._core.values.columns import Column, Schema
from .._options import description
from .._options.spec import Spec
from .._util.nested import tuple_like
from ..fields import History, Jpeg
from .fitting import warn_unless_histories_shift
from .jpeg import JpegCodec

_ROOTS = ("obs", "action", "extras")


def spec_of(engine: Engine) -> Spec:
    return {
        "capacity": engine.layout.capacity,
        "num_envs": max(engine.layout.env_count, 1),
        "alpha": engine.alpha,
        "compress": engine.layout.compress,
        "limit": engine.limit,
        "fields": engine.description,
        "summed": list(engine.layout.summed),
        "past_envs": engine.layout.past_envs,
    }


def lay_out(
    spec: Spec, packing: Packing | None = None, placement: Placement | None = None
) -> Layout:
    jpegs = description.jpeg_leaves(spec["fields"]["obs"])
    codecs = {name: JpegCodec(name, leaf) for name, leaf in jpegs.items()}
    return Layout(
        spec["capacity"],
        *(_schema(root, *description.unpack(spec["fields"][root]), codecs) for root in _ROOTS),
        env_count=spec["num_envs"],
        past_envs=spec["past_envs"],
        summed=spec["summed"],
        prioritized=spec["alpha"] is not None,
        compress=spec["compress"],
        packing=packing,
        placement=placement,
    )


def build(spec: Spec, layout: Layout, seed: np.random.SeedSequence, file: Any = None) -> Engine:
    engine = Engine(layout, seed, spec["alpha"], file, spec["limit"])
    engine.description = spec["fields"]
    engine.check_stacks = warn_unless_histories_shift
    return engine


def _schema(name: str, fields: Any, depth: Any, axis: Any, codecs: dict[str, JpegCodec]) -> Schema:
    if not isinstance(fields, dict | tuple):
        if fields.store.name == "bfloat16":
            raise ValueError(f"{name} is stored as bfloat16, which only a DeviceBuffer can do")
        depth, terms = (depth.length, depth.terms) if isinstance(depth, History) else (depth, None)
        store, codec = (
            (None, codecs[name]) if isinstance(fields.store, Jpeg) else (fields.store, None)
        )
        column = Column(name, fields.shape, fields.dtype, store, depth, axis == -1, terms, codec)
        return Schema(name, column)
    parts = {
        key: _schema(f"{name}[{key!r}]", fields[key], depth[key], axis[key], codecs)
        for key in depth
    }
    return Schema(name, parts if isinstance(fields, dict) else tuple_like(fields, parts.values()))
