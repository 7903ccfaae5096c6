"""The Bradley-Terry loss of a batch of preferences, in PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .._util.nested import leaves, map_arrays
from ..prefs import PrefBatch


def preference_loss(reward_fn: Callable[..., Any], batch: PrefBatch | Any) -> Any:
    """The mean cross-entropy between the labels and the Bradley-Terry model of the clips' returns.

    Padding adds nothing to a return, and a clip's final observation is not taken for a step.

    Parameters
    ----------
    reward_fn : callable
        ``reward_fn(obs, action)`` gets tensors that lead with ``(B, T)``, and gives each step's
        reward, as ``(B, T)`` or ``(B, T, 1)``. An ensemble puts its own axis first. A function of
        three arguments also gets `next_obs`, and one of a single argument gets the whole clips.
    batch : PrefBatch
        Of tensors, or of arrays, which go to the device of `reward_fn` if that is a module.
    """
    import torch

    if not isinstance(batch, PrefBatch):
        raise TypeError(f"batch must be a PrefBatch, got {type(batch).__name__}")
    is_module = isinstance(reward_fn, torch.nn.Module)
    model: Any = reward_fn
    tensors: Any = batch
    if not torch.is_tensor(batch.label):
        tensors = batch.torch(
            next((p.device for p in model.parameters()), None) if is_module else None
        )
    count = _count_arguments(model.forward if is_module else model)

    def returns(clips: Any, mask: Any) -> Any:
        rewards = reward_fn(*_arguments(_steps(clips, mask.shape[1]), count))
        if rewards.shape[-3:] == (*mask.shape, 1):
            rewards = rewards[..., 0]
        if rewards.shape[-2:] != mask.shape:
            raise ValueError(
                f"reward_fn gave the shape {tuple(rewards.shape)}, and a reward for each step has "
                f"{tuple(mask.shape)}"
            )
        return torch.where(mask, rewards, 0).sum(-1)

    gaps = returns(tensors.left, tensors.left_mask) - returns(tensors.right, tensors.right_mask)
    labels = tensors.label.to(gaps.dtype).expand_as(gaps)
    return torch.nn.functional.binary_cross_entropy_with_logits(gaps, labels)


def _count_arguments(function: Callable[..., Any]) -> int:
    given = inspect.signature(function).parameters.values()
    return sum(
        (p.default is p.empty or p.name in ("action", "next_obs"))
        and p.kind <= p.POSITIONAL_OR_KEYWORD
        for p in given
    )


def _steps(clips: Any, length: int) -> Any:
    """Every array with a row for each step, and `next_obs` where a final observation gives it."""
    steps = map_arrays(lambda array: array[:, :length] if array.ndim > 1 else array, clips)
    obs = clips.get("obs") if isinstance(clips, dict) else None
    if obs is not None and all(array.shape[1:2] == (length + 1,) for array in leaves(obs)):
        steps.setdefault("next_obs", map_arrays(lambda array: array[:, 1:], obs))
    return steps


def _arguments(steps: Any, count: int) -> list[Any]:
    if count <= 1:
        return [steps]
    held = steps if isinstance(steps, dict) else {}
    names = ["observation" if "observation" in held else "obs", "action", "next_obs"][:count]
    if missing := [name for name in names if name not in held]:
        raise ValueError(f"reward_fn takes {count} arguments, but the clips have no {missing[0]!r}")
    return [held[name] for name in names]
