"""Finds the action that was executed, when a wrapper has replaced the policy's with a person's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_HIL_SERL = "intervene_action"
_LEROBOT = "teleop_action", "action_intervention"  # the second is that of its older releases


def may_intervene(info: Mapping[str, Any]) -> bool:
    """Whether a step's info, of one environment or of a vector, is worth a closer look."""
    if _HIL_SERL in info or "is_intervention" in info:
        return True
    final = info.get("final_info")
    return isinstance(final, Mapping) and may_intervene(final)


def intervention(info: Mapping[str, Any]) -> Any:
    """The action that replaced one environment's, or None."""
    if info.get(_HIL_SERL) is not None:
        return info[_HIL_SERL] if info.get("intervene_flag", True) else None
    if info.get("is_intervention", False):
        return next((info[key] for key in _LEROBOT if info.get(key) is not None), None)
    return None


def intervention_at(infos: Mapping[str, Any], row: int) -> Any:
    """The same, from a vector environment's info."""
    keys = _HIL_SERL, "intervene_flag", "is_intervention", *_LEROBOT
    final = infos.get("final_info")  # there is the step's own, if the environment has since reset
    layers = [infos, final] if isinstance(final, Mapping) else [infos]
    return intervention(
        {key: _row(layer[key], row) for layer in layers for key in keys if _has(layer, key, row)}
    )


def _has(infos: Mapping[str, Any], key: str, row: int) -> bool:
    return infos.get(key) is not None and (f"_{key}" not in infos or bool(infos[f"_{key}"][row]))


def _row(values: Any, row: int) -> Any:
    if isinstance(values, Mapping):
        masks = {f"_{key}" for key in values}
        return {key: _row(part, row) for key, part in values.items() if key not in masks}
    return tuple(_row(part, row) for part in values) if isinstance(values, tuple) else values[row]


def replaced(actions: Any, row: int, action: Any) -> Any:
    """A copy of an array of actions with one replaced, widened so that the buffer judges it."""
    actions, action = np.asarray(actions), np.asarray(action)
    if action.shape != actions.shape[1:]:
        raise ValueError(
            f"the intervention in info has shape {action.shape}, and actions {actions.shape[1:]}"
        )
    actions = actions.astype(np.result_type(actions, action))
    actions[row] = action
    return actions
