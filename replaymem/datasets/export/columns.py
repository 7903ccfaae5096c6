"""Gives each field of a buffer its name and its form in a LeRobot dataset."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._files.identify import listed
from ..._util.nested import leaves, paths_of
from ...batches import Steps
from ...fields import Field, Text
from ..choosing import to_keys

_STATE = "observation.state"
_PLACES = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_OUTCOMES = ("next.reward", "next.done", "next.truncated")
_STATE_NAMES = ("state", "agent_pos", "qpos")
_CAMERA_GROUPS = re.compile(r"^(observations?\.)?((images|pixels)\.)?")
# LeRobot, or a load, would take an extra of such a name for something else.
_MISLEADING = re.compile(
    r"action|observation|(obs|state)(\.|$)|(task|language_events|language_persistent)$|$"
)
_LEAST_SIDE, _MOST_AXES = 16, 5


class Block(NamedTuple):
    """Some steps, and the columns that say where they lie in the dataset."""

    steps: Steps
    places: dict[str, NDArray[Any]]


class Column(NamedTuple):
    """`kind` is LeRobot's dtype. The rows of a camera are height, width and channels."""

    kind: str
    shape: tuple[int, ...]
    read: Callable[[Block], NDArray[Any]]

    @property
    def is_camera(self) -> bool:
        return self.kind in ("video", "image")


class _Leaf(NamedTuple):
    part: str
    path: tuple[Any, ...]
    field: Field

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)).replace("/", ".")

    def read(self, block: Block) -> Any:
        return functools.reduce(operator.getitem, self.path, getattr(block.steps, self.part))

    def column(self) -> Column:
        kind = "string" if isinstance(self.field, Text) else self.field.dtype.name
        return Column(kind, self.field.shape or (1,), self.read)

    def fits(self) -> bool:
        shape, dtype = self.field.shape, self.field.dtype
        is_real = dtype.kind in "biuf" and dtype.itemsize <= 8
        return (is_real or isinstance(self.field, Text)) and all(shape) and len(shape) <= _MOST_AXES


class Columns(dict[str, Column]):
    """What they cannot keep goes to `say`."""

    def __init__(
        self, fields: dict[str, Any], videos: bool, state: Any, say: Callable[[str], None]
    ) -> None:
        obs, action, extras = (_leaves(fields, part) for part in ["obs", "action", "extras"])
        for leaf in obs + action:
            if not leaf.fits():
                raise ValueError(f"LeRobot has no place for {leaf.field}, which is in {leaf.part}")
        self._add_obs(obs, videos, state, say)
        for leaf in action:
            is_named = leaf.name.startswith("action.")
            name = leaf.name if is_named else f"action.{leaf.name}".rstrip(".")
            self._add(name, leaf.column())
        self["next.reward"] = Column("float32", (1,), lambda block: block.steps.reward)
        self["next.done"] = Column("bool", (1,), lambda b: b.steps.terminated | b.steps.truncated)
        self["next.truncated"] = Column(
            "bool", (1,), lambda b: b.steps.truncated > b.steps.terminated
        )
        self.has_tasks = isinstance(fields["extras"].get("task"), Text)
        self._add_extras(extras, say)
        self.update({key: _place(key) for key in _PLACES})

    def _add(self, name: str, column: Column) -> None:
        # A camera's name is also a folder's, and some systems ignore case.
        if name in self or (column.is_camera and name.lower() in map(str.lower, self)):
            raise ValueError(f"two fields would both be named {name!r}; rename one of them")
        self[name] = column

    def _add_obs(
        self, obs: list[_Leaf], videos: bool, state: Any, say: Callable[[str], None]
    ) -> None:
        numbers = [leaf for leaf in obs if _camera(leaf, videos) is None]
        main = _main_state(numbers) if state is None else None
        for leaf in obs:
            if (camera := _camera(leaf, videos)) is not None:
                self._add(_camera_name(leaf.name), camera)
            elif leaf is main:
                self._add(_STATE, leaf.column())
            else:
                name = f"observation.{leaf.name.removeprefix('observation.')}".rstrip(".")
                self._add(name, leaf.column())
        if state is not None:
            self._add(_STATE, _joined(numbers, to_keys(state)))
        elif numbers and main is None:
            say(
                f"it has no {_STATE}, which LeRobot's policies read; state= (or --state) joins "
                f"some of {listed([leaf.name for leaf in numbers], 20)} into one"
            )
        for leaf in numbers:
            if sum(side >= _LEAST_SIDE for side in leaf.field.shape) > 1:
                say(
                    f"{leaf.name or 'obs'} is no single image of uint8, so it is written as numbers"
                )

    def _add_extras(self, extras: list[_Leaf], say: Callable[[str], None]) -> None:
        is_from_lerobot = {leaf.name for leaf in extras} >= set(_PLACES)
        for leaf in extras:
            is_ours = leaf.name in _PLACES + _OUTCOMES
            if (is_ours and is_from_lerobot) or (leaf.path == ("task",) and self.has_tasks):
                continue
            if not leaf.fits():
                say(f"the extra {leaf.name!r} is left out: LeRobot has no place for {leaf.field}")
            elif is_ours or (_MISLEADING.match(leaf.name) and not is_from_lerobot):
                self._add(name := f"extras.{leaf.name}", leaf.column())
                say(f"the extra {leaf.name!r} is named {name!r}, since its name has a meaning")
            else:
                self._add(leaf.name, leaf.column())


def _leaves(fields: dict[str, Any], part: str) -> list[_Leaf]:
    pairs = zip(paths_of(fields[part]), leaves(fields[part]), strict=True)
    return [_Leaf(part, path, field) for path, field in pairs]


def _place(key: str) -> Column:
    return Column("float32" if key == "timestamp" else "int64", (1,), lambda b: b.places[key])


def _camera(leaf: _Leaf, videos: bool) -> Column | None:
    shape = leaf.field.shape + (1,) * (len(leaf.field.shape) == 2)
    if leaf.field.dtype != np.uint8 or len(shape) != 3:
        return None
    axis = int(np.argmin(shape))
    sides = shape[:axis] + shape[axis + 1 :]
    if axis == 1 or shape[axis] not in (1, 3) or min(sides) < _LEAST_SIDE:
        return None
    kind = "video" if videos and shape[axis] == 3 else "image"  # a video would turn grey to colour
    return Column(
        kind,
        (*sides, shape[axis]),
        lambda block: np.moveaxis(leaf.read(block).reshape(-1, *shape), axis + 1, -1),
    )


def _camera_name(name: str) -> str:
    name = re.sub(r"[^\w.-]|\.$", "_", name)
    if name.startswith("observation."):
        return name
    if name in ("", "image", "pixels"):
        return "observation.image"
    return f"observation.images.{_CAMERA_GROUPS.sub('', name)}"


def _main_state(numbers: list[_Leaf]) -> _Leaf | None:
    by_name = {leaf.name: leaf for leaf in numbers}
    if named := [by_name[name] for name in [_STATE, *_STATE_NAMES] if name in by_name]:
        return named[0]
    is_plain = len(numbers) == 1 and not numbers[0].name.startswith("observation.")
    return numbers[0] if is_plain else None


def _joined(numbers: list[_Leaf], keys: list[str]) -> Column:
    by_name = {leaf.name: leaf for leaf in numbers}
    names = [key.replace("/", ".") for key in keys]
    if unknown := [name for name in names if name not in by_name]:
        raise ValueError(f"state names {unknown[0]!r}, and obs has {listed(list(by_name), 40)}")
    parts = [by_name[name] for name in names]

    def read(block: Block) -> NDArray[Any]:
        arrays = [leaf.read(block).reshape(len(block.steps), -1) for leaf in parts]
        return np.concatenate(arrays, 1, dtype=np.float32)

    return Column("float32", (sum(math.prod(leaf.field.shape) for leaf in parts),), read)
