"""Copies a buffer's episodes into another, whose fields are laid out for Stable-Baselines3."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.nested import map_arrays
from ...buffer import ReplayBuffer
from ...compose.epochs import rows_a_chunk
from ...fields import Field
from ...protocol import BasicReplay, pause

Scaling = Callable[[NDArray[Any]], NDArray[Any]]


def copy_episodes(source: BasicReplay, target: ReplayBuffer, scale: Scaling) -> None:
    """Whole or not at all. They become episodes of the target's first environment."""
    if source is target:
        raise ValueError("a buffer cannot be preloaded from itself")
    with pause(source):
        if (count := len(source)) > target.capacity:
            raise ValueError(f"{count:,} steps do not fit in a buffer of {target.capacity:,}")
        if count:
            _copy(source, ReplayBuffer(1, **target.fields), scale)  # refuses all that it would
            target.end_episode(0)
            _copy(source, target, scale)


def _copy(source: BasicReplay, target: ReplayBuffer, scale: Scaling) -> None:
    where, fields = source.locate(ids := source.ids()), target.fields
    order = np.lexsort([where.step, where.episode])
    ids, is_last = ids[order], where.after[order] == 0
    chunk = rows_a_chunk(source.fields)
    for first in range(0, len(ids), chunk):
        steps, last = source.take(ids[first : first + chunk]), is_last[first : first + chunk]
        columns = (
            _fitted("obs", steps.obs, fields["obs"]),
            scale(_fitted("action", steps.action, fields["action"])),
            steps.reward,
            _fitted("obs", steps.next_obs, fields["obs"]),
            steps.terminated,
            steps.truncated,
            steps.terminated & ~last,
            _fitted("extras", steps.extras, fields["extras"]),
        )
        for start, stop in itertools.pairwise([0, *np.flatnonzero(last[:-1]) + 1, len(last)]):
            *rows, goes_on, extras = map_arrays(operator.itemgetter(slice(start, stop)), columns)
            target.extend(*rows, extras=extras, goes_on=goes_on)
            if last[stop - 1]:
                target.end_episode(0)


def _fitted(name: str, rows: Any, field: Any) -> Any:
    """Only the keys that have fields. An image's channels come first, as a model moves them."""
    if isinstance(field, Field) and isinstance(rows, np.ndarray):
        shape = rows.shape[1:]
        is_image = len(shape) == 3 and field.dtype == np.uint8
        if shape != field.shape and is_image and (shape[2], *shape[:2]) == field.shape:
            return rows.transpose(0, 3, 1, 2)
        is_flattened = len(field.shape) <= 1 and np.prod(shape) == np.prod(field.shape)
        if shape == field.shape or is_flattened:
            return rows.reshape(len(rows), *field.shape)
    elif isinstance(field, dict) and isinstance(rows, dict) and field.keys() <= rows.keys():
        return {key: _fitted(f"{name}[{key!r}]", rows[key], part) for key, part in field.items()}
    given = map_arrays(lambda array: list(array.shape[1:]), rows)
    wanted = map_arrays(lambda part: list(part.shape), field)
    raise ValueError(f"the source's {name} has shape {given}, and this buffer's {wanted}")
