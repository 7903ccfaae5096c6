"""Takes TorchRL's tensordicts apart into a buffer's fields, and puts batches together again."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._util.nested import leaves
from ..._util.optional import needs
from ...batches import Transitions

with needs("This buffer", "torchrl"):
    import torch
    from tensordict import TensorDict, is_non_tensor

Key = tuple[str, ...]

_FLAGS = ["done", "terminated", "truncated"]
STEPS = "steps_to_next_obs"
NEXT_STEPS, GAMMA = ("next", STEPS), ("next", "n_step_gamma")
_OF_A_SAMPLE = [("index",), ("priority_weight",), ("collector", "mask"), NEXT_STEPS, GAMMA]
_REWARD, _TRAJECTORY = ("next", "reward"), ("collector", "traj_ids")


class Rows(NamedTuple):
    """In the order of the arguments of `extend`, with an entry for each step."""

    obs: dict[str, Any]
    action: Any
    reward: NDArray[Any]
    next_obs: dict[str, Any]
    terminated: NDArray[Any]
    truncated: NDArray[Any]
    extras: dict[str, Any]


class Parts(NamedTuple):
    rows: Rows
    trajectories: NDArray[Any]
    priority: NDArray[Any] | None
    has_one_reward: bool


def take_apart(data: Any, priority_key: Any) -> Parts:
    """An entry that is both at the root and under "next" is observed. The rest are extras."""
    if not isinstance(getattr(data, "batch_size", None), torch.Size) or not data.batch_size:
        raise TypeError(f"data must be a tensordict with a batch of steps, got {data!r:.200}")
    count, length = data.numel(), data.batch_size[-1]
    arrays = _arrays(data.reshape(-1))
    # Without their ids, each row of the batch is a trajectory.
    trajectories = arrays.get(_TRAJECTORY, -1 - np.arange(count) // length).reshape(count)
    if (mask := arrays.get(("collector", "mask"))) is not None:
        trajectories = trajectories[mask := mask.reshape(count)]
        arrays = {key: array[mask] for key, array in arrays.items()}
    priority = arrays.pop(_path(priority_key), None)
    arrays = {key: array for key, array in arrays.items() if key not in _OF_A_SAMPLE}
    count = len(trajectories)
    terminated, truncated = _take_flags(arrays, count)
    observed = [
        key for key in arrays if ("next", *key) in arrays and key[-1] not in [*_FLAGS, "reward"]
    ]
    if not observed:
        raise ValueError('no entry is both at the root and under "next", so nothing is observed')
    obs = _nested({key: arrays.pop(key) for key in observed})
    next_obs = _nested({key: arrays.pop(("next", *key)) for key in observed})
    given = arrays.get(_REWARD, np.empty((count, 0)))
    has_one_reward = given.shape[1:] in [(), (1,)]
    if given.shape[1:] == (1,) and given.dtype == np.float32:  # any other stays an extra too
        del arrays[_REWARD]
    reward = given.reshape(count) if has_one_reward else np.zeros(count)
    action: Any = arrays.pop(("action",), {})
    has_others = any(key[0] == "next" and key[-1] == "reward" and key != _REWARD for key in arrays)
    rows = Rows(obs, action, reward, next_obs, terminated, truncated, _nested(arrays))
    return Parts(rows, trajectories, priority, has_one_reward and not has_others)


def check_for_sums(data: Any, parts: Parts) -> None:
    """Refuse a batch over which n-step sums would be wrong."""
    rows = parts.rows
    refuse_summed(rows.extras)
    if not parts.has_one_reward:
        raise ValueError('n_step needs one reward a step, in ("next", "reward"), and no other')
    if data.ndim > 1 or data.names == ["time"] or data.get(_TRAJECTORY, None) is not None:
        return
    going = ~(rows.terminated | rows.truncated)[:-1]
    jumps = np.zeros(len(going), bool)
    for obs, next_obs in zip(leaves(rows.obs), leaves(rows.next_obs), strict=True):
        jumps |= (obs[1:] != next_obs[:-1]).any(axis=tuple(range(1, obs.ndim)))
    if 2 * (jumps & going).sum() > going.sum():
        raise ValueError(
            "most steps of this batch do not start where the one before ended: if it is a step of "
            'each of several environments, pass it to add; if it is of one, name its axis "time"'
        )


def refuse_summed(extras: dict[str, Any]) -> None:
    if STEPS in extras:
        raise ValueError(
            f"steps that have {STEPS!r} are sums already: use either n_step or TorchRL's MultiStep"
        )


def _cannot_keep(key: Key, cause: str) -> ValueError:
    name = repr(key[0] if len(key) == 1 else key)
    return ValueError(
        f"{name} cannot be kept, since {cause}: exclude it from the batch, or give the buffer "
        f"transform=ExcludeTransform({name}, inverse=True)"
    )


def fitted(rows: Rows, fields: dict[str, Any]) -> Rows:
    """Without a collector's own entries if they have no field, and with a lone observation bare."""

    def held(extras: dict[str, Any], wanted: Any, path: Key = ()) -> dict[str, Any]:
        if lacking := extras.keys() - wanted.keys() - {"collector", *_FLAGS}:
            raise _cannot_keep((*path, min(lacking)), "the buffer was built without it")
        return {
            key: held(part, wanted[key], (*path, key))
            if isinstance(part, dict) and isinstance(wanted[key], dict)
            else part
            for key, part in extras.items()
            if key in wanted
        }

    if not isinstance(fields["obs"], dict) and list(rows.obs) == ["observation"]:
        rows = rows._replace(obs=rows.obs["observation"], next_obs=rows.next_obs["observation"])
    return rows._replace(extras=held(rows.extras, fields["extras"]))


def _path(key: str | Key) -> Key:
    return key if isinstance(key, tuple) else (key,)


def _arrays(steps: Any) -> dict[Key, NDArray[Any]]:
    arrays = {}
    for key, value in steps.items(include_nested=True):
        if is_non_tensor(value):
            raise _cannot_keep(_path(key), "it is no tensor")
        if torch.is_tensor(value):
            wide = value.float() if value.dtype == torch.bfloat16 else value
            arrays[_path(key)] = wide.numpy(force=True)
    return arrays


def _take_flags(arrays: dict[Key, Any], count: int) -> tuple[Any, Any]:
    flags = {name: arrays.pop(("next", name)) for name in _FLAGS if ("next", name) in arrays}
    if not flags.keys() & {"done", "terminated"} or any(f.size != count for f in flags.values()):
        raise ValueError('each step needs one flag in ("next", "done") or ("next", "terminated")')
    flags = {name: flag.reshape(count) != 0 for name, flag in flags.items()}
    never = np.zeros(count, bool)
    done = flags.get("done", flags.get("truncated", never))
    terminated = flags.get("terminated", done & ~flags.get("truncated", never))
    # Trainers write over "truncated" as they flatten a batch, and leave "done" as it was.
    return terminated, done & ~terminated


def _nested(arrays: dict[Key, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for (*groups, last), array in sorted(arrays.items()):
        parent = nested
        for group in groups:
            parent = parent.setdefault(group, {})
        parent[last] = array
    return nested


def put_together(batch: Transitions, gamma: float | None) -> Any:
    """If rewards were summed, with `gamma`, the sums replace any reward among the extras."""

    def of(part: Any, name: str = "") -> Any:
        return TensorDict(_as_dicts(part if isinstance(part, dict) else {name: part}), [len(batch)])

    ended = batch.terminated | batch.truncated
    flags = zip(_FLAGS, [ended, batch.terminated, batch.truncated], strict=True)
    outcome = {"reward": batch.reward[:, None]} | {name: flag[:, None] for name, flag in flags}
    has_action = not isinstance(batch.action, dict) or batch.action
    steps = of(batch.obs, "observation").update(of({"action": batch.action} if has_action else {}))
    steps["next"] = of(batch.next_obs, "observation").update(of(outcome))
    steps.update(of(batch.extras))
    if gamma is not None:
        steps[_REWARD] = torch.from_numpy(outcome["reward"])
        steps[STEPS] = torch.from_numpy(batch.steps[:, None].astype(np.int64))
        steps[GAMMA] = torch.full((len(batch), 1), gamma, dtype=torch.float32)
    if STEPS in steps:
        steps[NEXT_STEPS] = steps[STEPS]
    steps["index"] = torch.from_numpy(batch.ids)
    return steps


def apart_in_time(steps: Any) -> Any:
    """A loss runs a recurrent network along the last axis, so each step gets one of its own."""
    names = (_path(key)[-1] for key in steps.keys(True, True))
    return steps.unsqueeze(-1) if any("recurrent_state" in name for name in names) else steps


def _as_dicts(nested: Any) -> Any:
    """Of tensors. A tensordict has no tuples, so their places become keys."""
    if isinstance(nested, np.ndarray):
        return torch.from_numpy(nested)
    items = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return {str(key): _as_dicts(part) for key, part in items}
