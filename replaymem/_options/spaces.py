"""Works out a buffer's arguments from Gymnasium's spaces and environments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._util.coerce import to_dtype
from .._util.nested import map_arrays
from .._util.optional import needs
from ..fields import Field, Jpeg

_SMALLEST_IMAGE = 16


def fields_of(name: str, space: Any) -> Any:
    """The nested fields that hold a space's values."""
    with needs("Reading an environment's spaces", "gymnasium"):
        from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: fields_of(f"{name}[{key!r}]", part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(fields_of(f"{name}[{n}]", part) for n, part in enumerate(space))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Field(space.shape or (), np.dtype(space.dtype))
    raise TypeError(
        f"{name} is a {type(space).__name__} space, which cannot be stored: use Box, Discrete, "
        "MultiDiscrete or MultiBinary, or a Dict or Tuple of them"
    )


def spaces_of(env: Any) -> dict[str, Any]:
    """The spaces of one environment, even of a vector, under the keys obs and action."""
    found = {}
    for name, attribute in [("obs", "observation_space"), ("action", "action_space")]:
        found[name] = getattr(env, f"single_{attribute}", getattr(env, attribute, None))
        if found[name] is None:
            raise TypeError(f"env must be a Gymnasium environment, and {env!r} has no {attribute}")
    return found


def fields_of_env(env: Any) -> dict[str, Any]:
    return {name: fields_of(name, space) for name, space in spaces_of(env).items()}


def check_shapes(env: Any, fields: Mapping[str, Any]) -> None:
    for name, own in fields_of_env(env).items():
        given, held = (map_arrays(lambda f: list(f.shape), part) for part in [own, fields[name]])
        if given != held:
            raise ValueError(f"the env's {name} has shape {given}, and the buffer's {held}")


def narrowed(obs: Any, store: DTypeLike | Jpeg | None) -> Any:
    """The fields, with those that hold wider floats, or else images, stored as `store`."""
    if store is None:
        return obs
    if isinstance(store, Jpeg):
        return map_arrays(lambda f: Field(f.shape, f.dtype, store) if _is_image(f) else f, obs)
    narrow = to_dtype("store", store)
    if narrow.kind != "f":
        raise ValueError(f"store must be float16, float32 or a Jpeg, got {narrow}")

    def narrow_one(field: Field) -> Field:
        wider = field.dtype.kind == "f" and field.dtype.itemsize > narrow.itemsize
        return Field(field.shape, field.dtype, narrow) if wider else field

    return map_arrays(narrow_one, obs)


def _is_image(field: Field) -> bool:
    """A small grid more likely holds symbols, which must stay exact."""
    return field.dtype == np.uint8 and sum(side >= _SMALLEST_IMAGE for side in field.shape) >= 2


def stack_axes(obs: Any, frame_stack: Any) -> Any:
    """The axis that each field is most likely stacked on. A wrong guess only costs memory."""
    return by_key(obs, frame_stack, lambda field, depth: _likely_axis(field.shape, depth) or 0)


def stack_depths(obs: Any, env: Any) -> Any:
    """How many frames the environment stacks in each field."""
    return by_key(
        obs,
        _declared_depth(env),
        lambda field, depth: 1 if _likely_axis(field.shape, depth) is None else depth,
    )


def by_key(obs: Any, depth: Any, choose: Callable[[Field, Any], int]) -> Any:
    """What `choose` gives for each field and its own part of a `frame_stack`."""
    if isinstance(obs, Field):
        return choose(obs, depth)
    return {
        key: by_key(part, depth.get(key, 1) if isinstance(depth, Mapping) else depth, choose)
        for key, part in (obs.items() if isinstance(obs, dict) else enumerate(obs))
    }


def _likely_axis(shape: tuple[int, ...], depth: Any) -> int | None:
    if not shape or not isinstance(depth, int | np.integer) or depth < 1:
        return None
    axes = [axis for axis in (0, -1) if shape[axis] % depth == 0]
    # Frames get an axis of their own, or join an image's channels, or else the last axis.
    for axis in axes:
        if shape[axis] == depth:
            return axis
    if len(shape) >= 3:
        return min(axes, key=shape.__getitem__, default=None)
    return axes[-1] if axes else None


def is_envpool(env: Any) -> bool:
    return hasattr(type(getattr(env, "unwrapped", env)), "all_env_ids")


def _declared_depth(env: Any) -> int:
    with contextlib.suppress(AttributeError):
        return int(env.stacked_obs.n_stack)  # Stable-Baselines3's VecFrameStack
    inner = getattr(env, "unwrapped", env)
    if is_envpool(inner):
        return int(inner.config.get("stack_num", inner.config.get("frame_stack", 1)))
    if type(inner).__name__ == "AtariVectorEnv":
        return int(inner.single_observation_space.shape[0])
    # Asking a worker process for an attribute that it lacks would shut it down.
    stacked = _ask(env, "has_wrapper_attr", "stack_size")
    return int(_ask(env, "get_wrapper_attr", "stack_size")) if stacked else 1


def _ask(env: Any, method: str, argument: str) -> Any:
    """Call a method of an environment, or of a vector's first. None if there is no way to."""
    inner = getattr(env, "unwrapped", env)
    for relay in ["env_method", "call"]:  # Stable-Baselines3's, and Gymnasium's
        if hasattr(inner, relay) and hasattr(inner, "num_envs"):
            return getattr(inner, relay)(method, argument)[0]
    return getattr(env, method)(argument) if hasattr(env, method) else None
