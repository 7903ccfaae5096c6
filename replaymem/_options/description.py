"""Turns nested fields into a description of plain data, and back.

A description is what a checkpoint's manifest holds: ``{"dict": {...}}``, ``{"tuple": [...]}``
or a leaf with the keys shape, dtype, store, frame_stack and stack_axis. A named tuple's also has
the key ``"named"``. A leaf whose history lies term by term also has ``"terms"``, and its frame is
one step's terms side by side. The dtype and store of a `Text` are ``"text"``. The store of a
`Jpeg` is ``"jpeg"``, and its leaf also has ``"quality"``.
"""

from __future__ import annotations

import functools
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from .._util import named_tuples
from .._util.coerce import brief, to_count
from ..fields import MAX_FRAME_STACK, Field, History, Jpeg, Text

Description = dict[str, Any]

_MAX_NESTING = 16
_TEXT = "text"
_LONGEST_SIDE = 65500  # of a JPEG

_field = functools.lru_cache(maxsize=1024)(Field)


def describe(
    name: str, fields: Any, frame_stack: Any = 1, stack_axis: Any = 0, nesting: int = 0
) -> Description:
    """Check nested fields and their stacking, and describe them."""
    if isinstance(fields, Text):
        if not name.startswith("extras"):
            raise ValueError(f"{name} is a Text, and only extras can hold text")
        return _describe_leaf(name, fields, 1, 0) | {"dtype": _TEXT, "store": _TEXT}
    if isinstance(fields, Field):
        return _describe_leaf(name, fields, frame_stack, stack_axis)
    if nesting == _MAX_NESTING:
        raise ValueError(f"{name} is nested too deeply: the limit is {_MAX_NESTING} levels")
    if isinstance(fields, tuple):
        children: dict[Any, Any] = dict(enumerate(fields))
    elif isinstance(fields, Mapping) and all(isinstance(key, str) for key in fields):
        children = dict(fields)
    else:
        raise TypeError(
            f"{name} must be a Field(shape, dtype), or a tuple or a dict of them with string keys, "
            f"got {reprlib.repr(fields)}"
        )
    depths = _by_key("frame_stack", frame_stack, name, children, default=1)
    axes = _by_key("stack_axis", stack_axis, name, children, default=0)
    parts = {
        key: describe(f"{name}[{key!r}]", child, depths[key], axes[key], nesting + 1)
        for key, child in children.items()
    }
    if not isinstance(fields, tuple):
        return {"dict": parts}
    named = {"named": named_tuples.note(type(fields))} if hasattr(fields, "_fields") else {}
    return {"tuple": list(parts.values()), **named}


def _by_key(
    option: str, value: Any, name: str, children: dict[Any, Any], default: int
) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(children, value)
    if unknown := [key for key in value if key not in children]:
        has = brief(list(children))
        raise ValueError(f"{option} names {brief(unknown)}, but {name} has the keys {has}")
    return {key: value.get(key, default) for key in children}


def _describe_leaf(name: str, field: Field, frame_stack: Any, stack_axis: Any) -> Description:
    terms: tuple[int, ...] = ()
    for option, value in [("frame_stack", frame_stack), ("stack_axis", stack_axis)]:
        if isinstance(value, Mapping):
            raise TypeError(
                f"{option} has the keys {brief(list(value))}, but {name} is one array; "
                "give its setting without a dict"
            )
    if isinstance(frame_stack, History):
        _check_history(name, field.shape, frame_stack)
        frame_stack, terms = frame_stack.length, frame_stack.terms or ()
    depth = to_count(f"frame_stack of {name}", frame_stack, 1, MAX_FRAME_STACK)
    axis = to_count(f"stack_axis of {name}", stack_axis, -len(field.shape) - 1)
    if depth > 1:
        if not field.shape:
            raise ValueError(f"{name} is a scalar, so it cannot be a stack of {depth} frames")
        if axis not in (0, -1, len(field.shape) - 1, -len(field.shape)):
            raise ValueError(f"stack_axis of {name} must be its first or last axis, got {axis}")
        if field.shape[axis] % depth:
            raise ValueError(
                f"{name} has shape {field.shape}, and the length of axis {axis} is not "
                f"a multiple of frame_stack={depth}"
            )
        height, *rest = field.shape
        if axis == 0 and len(rest) == 2 and rest[1] in (depth, 3 * depth) and height > 4 * depth:
            warnings.warn(
                f"{name} of shape {field.shape} looks stacked on its last axis; without "
                f"stack_axis=-1 it would take {depth} times the memory",
                RuntimeWarning,
                stacklevel=1,
            )
    leaf = {
        "shape": list(field.shape),
        "dtype": field.dtype.name,
        "store": field.store.name,
        "frame_stack": depth,
        "stack_axis": -1 if depth > 1 and axis % len(field.shape) else 0,
        **({"terms": list(terms)} if depth > 1 and len(terms) > 1 else {}),
    }
    if isinstance(field.store, Jpeg):
        _check_image(name, frame_shape(leaf))
        leaf["quality"] = field.store.quality
    return leaf


def _check_image(name: str, frame: tuple[int, ...]) -> None:
    if not name.startswith("obs"):
        raise ValueError(f"{name} is stored as JPEG, which only obs can be")
    sides = [side for side in frame if side != 1]
    is_image = len(sides) == 2 or (len(sides) == 3 and 3 in (sides[0], sides[2]))
    if not (is_image and 0 < min(sides) <= max(sides) <= _LONGEST_SIDE and prod(sides) < 1 << 30):
        raise ValueError(
            f"{name} has frames of shape {frame}, and a JPEG is (height, width), (height, width, "
            f"3) or (3, height, width), with sides of 2 to {_LONGEST_SIDE:,} and less than 1 GiB; "
            "give a stack its frame_stack, and each camera a field of its own"
        )


def _check_history(name: str, shape: tuple[int, ...], history: History) -> None:
    length, said = history.length, f"{name} has shape {shape}"
    if len(shape) != 1:
        raise ValueError(
            f"{said}, and a History is a flat vector; for frames that are stacked on an axis, "
            f"use frame_stack={length}"
        )
    step, rest = divmod(shape[0], length)
    if history.terms is not None and (given := sum(history.terms)) * length != shape[0]:
        fits = [] if rest else [f"terms that sum to {step}"]
        fits += [] if shape[0] % given else [f"a length of {shape[0] // given}"]
        raise ValueError(
            f"{said}, but {length} steps of terms that sum to {given} need ({length * given},)"
            + (f"; {' or '.join(fits)} would fit" if fits and shape[0] else "")
        )
    if rest:
        raise ValueError(f"{said}, but a History of {length} steps needs a multiple of {length}")


def unpack(description: Description) -> tuple[Any, Any, Any]:
    """The fields, frame_stack and stack_axis that `describe` turns into this description."""
    if "shape" in description:
        form = description["shape"], description["dtype"], _store(description)
        field = Text() if is_text(description) else Field(*form)
        stack = description["frame_stack"]
        if "terms" in description:
            stack = History(stack, description["terms"])
        return field, stack, description["stack_axis"]
    parts = {key: unpack(child) for key, child in _children(description).items()}
    fields, depths, axes = ({key: part[n] for key, part in parts.items()} for n in range(3))
    return _nest(description, fields), depths, axes


def fields_of(description: Description) -> Any:
    """The fields alone, of a description that has been checked. Samplers ask for every batch."""
    if "shape" in description:
        if is_text(description):
            return Text()
        return _field(tuple(description["shape"]), description["dtype"], _store(description))
    children = _children(description).items()
    return _nest(description, {key: fields_of(child) for key, child in children})


def _store(leaf: Description) -> Any:
    return Jpeg(leaf["quality"]) if is_jpeg(leaf) else leaf["store"]


def _nest(description: Description, parts: dict[Any, Any]) -> Any:
    if "named" in description:
        return named_tuples.find(description["named"])._make(parts.values())
    return tuple(parts.values()) if "tuple" in description else parts


def _children(description: Description) -> dict[Any, Description]:
    if "tuple" in description:
        return dict(enumerate(description["tuple"]))
    return dict(description["dict"])


def leaves(name: str, description: Description) -> Iterator[tuple[str, Description]]:
    """Each leaf with its name, in the engine's order."""
    if "shape" in description:
        yield name, description
    else:
        for key, child in _children(description).items():
            yield from leaves(f"{name}[{key!r}]", child)


def is_text(leaf: Description) -> bool:
    return bool(leaf["dtype"] == _TEXT)


def is_jpeg(leaf: Description) -> bool:
    return bool(leaf["store"] == Jpeg.name)


def jpeg_leaves(obs: Description) -> dict[str, Description]:
    return {name: leaf for name, leaf in leaves("obs", obs) if is_jpeg(leaf)}


def refuse_jpeg(holder: str, obs: Description) -> None:
    for name in jpeg_leaves(obs):
        raise ValueError(
            f"{name} is stored as JPEG, which {holder} cannot decode; use replaymem.ReplayBuffer"
        )


def refuse_text(holder: str, extras: Any) -> None:
    """For one whose batches are all tensors. `extras` are nested fields."""
    for name, leaf in leaves("extras", describe("extras", extras)):
        if is_text(leaf):
            raise ValueError(
                f"{name} is a Text, and {holder} holds only numbers; keep a number in its place, "
                "or use replaymem.ReplayBuffer"
            )


def frame_shape(leaf: Description) -> tuple[int, ...]:
    shape = list(leaf["shape"])
    if shape:
        shape[leaf["stack_axis"]] //= leaf["frame_stack"]
    return tuple(shape)
