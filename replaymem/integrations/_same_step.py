"""Reads the steps of environments that reset within them. Tensors stay on their device."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.coerce import to_numbers
from .._util.nested import map_arrays

_FINAL_OBS = "final_obs", "final_observation"  # the second is ManiSkill's
_FINALS = {f"{mask}{key}" for key in (*_FINAL_OBS, "final_info") for mask in ("", "_")}


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def copied(value: Any) -> Any:
    """A tensor stays on its device."""
    return value.detach().clone() if is_tensor(value) else np.asarray(value).copy()


def reset_mask(options: Any, count: int) -> Any:
    """Which environments the options of a reset name, in Gymnasium's or ManiSkill's way."""
    if "env_idx" in (options := options or {}):
        mask = np.zeros(count, bool)
        mask[to_numbers("env_idx", options["env_idx"])] = True
        return mask
    return options.get("reset_mask")


def outcome(info: dict[str, Any], reward: Any, *flags: Any) -> tuple[Any, ...]:
    """The reward, the two flags, and which environments were reset."""
    terminated, truncated = map(_as_flags, flags)
    was_reset = terminated | truncated
    for key in _FINAL_OBS:
        if f"_{key}" in info:  # a wrapper may have cleared a flag, but the episode is still over
            was_reset = _as_flags(info[f"_{key}"])
            truncated = truncated | (was_reset & ~terminated)
    return reward.float() if is_tensor(reward) else reward, terminated, truncated, was_reset


def _as_flags(value: Any) -> Any:
    return value.bool() if is_tensor(value) else np.asarray(value, bool)


def final_obs(env: Any, info: dict[str, Any], obs: Any, fields: Any) -> Any:
    """A batch like `obs`, or None if the environment gave none."""
    final = next((info[key] for key in _FINAL_OBS if key in info), None)
    if final is None:
        return None if _resets_itself(env) else obs
    if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
        return final
    # Gymnasium lists whole observations, with None for the environments that went on.
    batch = map_arrays(lambda _, part: to_numbers("obs", part).copy(), fields, obs)
    for place, last in enumerate(final):
        if last is not None:
            map_arrays(lambda rows, row, n=place: rows.__setitem__(n, row), batch, last)
    return batch


def _resets_itself(env: Any) -> bool:
    """ManiSkill declares the same-step mode even with ``auto_reset=False``."""
    while not hasattr(env, "auto_reset") and hasattr(env, "env"):
        env = env.env
    return bool(getattr(env, "auto_reset", True))


def before_resets(info: dict[str, Any], was_reset: Any) -> dict[str, Any]:
    """Where an environment reset within the step, its row of `info` is of the reset."""
    return _merged(info, info["final_info"], was_reset) if "final_info" in info else info


def _merged(info: dict[str, Any], final: dict[str, Any], was_reset: Any) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key in (info | final).keys() - _FINALS:
        own, last = info.get(key), final.get(key)
        if own is None or last is None:  # an outer wrapper's key is not among the final ones
            merged[key] = last if own is None else own
        elif isinstance(own, dict):
            merged[key] = _merged(own, last, was_reset)
        elif is_tensor(own):
            merged[key] = last.where(was_reset.reshape(-1, *[1] * (own.ndim - 1)), own)
        else:
            rows = to_numbers("the mask", was_reset).reshape(-1, *[1] * (np.ndim(own) - 1))
            merged[key] = np.where(rows, last, own)
    return merged
