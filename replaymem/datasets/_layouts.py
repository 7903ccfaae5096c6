"""How other projects lay their steps out. Each function gives a file's tables, in order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._util.nested import map_arrays
from ..formats.columns import Column, holds_rows, open_npz, row_bytes
from ..formats.hdf5 import HDF5File
from ._table import Table, flags_from, nest, on_the_last_step, part_of, row_shapes, take

Columns = dict[str, Any]

D4RL_NAMES = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
BY_HAND = "replaymem.datasets.from_arrays takes arrays that you read yourself"
_DREAMER_FLAGS = ["is_first", "is_last"]


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With demo_10 after demo_9."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(32), name), name))


def _require(name: object, columns: Columns, *needed: str) -> None:
    for wanted in needed:
        if not any(f"{path}/".startswith(f"{wanted}/") for path in columns):
            raise ValueError(f"{name} has no array {wanted!r}, only {sorted(columns)[:20]}")


def d4rl(name: str, columns: Columns) -> Iterator[Table]:
    _require(name, columns, "observations", "actions", "terminals")
    rest = {path: array for path, array in columns.items() if not path.startswith("metadata/")}
    obs, action, reward, terminals, timeouts, next_obs = (take(rest, key) for key in D4RL_NAMES)
    yield Table(name, obs, action, reward, terminals, timeouts, next_obs, rest)


def ogbench(name: str, columns: Columns) -> Iterator[Table]:
    _require(name, columns, "observations", "actions", "terminals")
    rest = dict(columns)
    obs, action, reward, finals = (take(rest, key) for key in D4RL_NAMES[:4])
    if (valid := rest.pop("valids", None)) is not None and holds_rows(valid):
        finals = flags_from(len(valid), lambda rows: valid[rows] == 0)  # its compact form
    yield Table(name, obs, action, reward, truncated=finals, extras=rest, has_dummy_ends=True)


def imitation(name: str, columns: Columns) -> Iterator[Table]:
    _require(name, columns, "obs", "acts", "terminal", "indices")
    rest = {path: array for path, array in columns.items() if path != "infos"}
    keys = ["obs", "acts", "rews", "terminal", "indices"]
    obs, action, reward, terminal, splits = parts = [rest.pop(key, None) for key in keys]
    for key, part in zip(keys, parts, strict=True):
        if not (key == "rews" if part is None else holds_rows(part)):
            raise ValueError(f"{name} has no rows of numbers for {key}")
    steps, episodes = len(action), len(terminal)
    wanted = [steps + episodes, steps, steps, episodes, episodes - 1]
    for key, part, rows in zip(keys, parts, wanted, strict=True):
        if part is not None and len(part) != rows:
            raise ValueError(
                f"{name} has {steps:,} actions in {episodes:,} episodes, so {key} needs {rows:,} "
                f"rows, and has {len(part):,}"
            )
    if len(terminal.shape) > 1 or len(splits.shape) > 1:
        raise ValueError(f"{name} needs one number an episode in terminal and in indices")
    bounds = np.concatenate([[0], splits[:], [steps]])
    if bounds.dtype.kind == "c" or not (np.diff(bounds) >= 0).all() or (bounds % 1).any():
        raise ValueError(f"the indices of {name} must be whole, and rise from 0 to {steps:,}")
    by_step = {path: a for path, a in rest.items() if a.shape[:1] == (steps,)}
    unfit = dict.fromkeys(rest.keys() - by_step.keys(), np.empty(0))
    for number, (start, stop) in enumerate(itertools.pairwise(map(int, bounds))):
        yield Table(
            f"episode {number} of {name}",
            part_of(obs, start + number, stop + number + 1),
            part_of(action, start, stop),
            part_of(reward, start, stop),
            on_the_last_step(stop - start, terminal[number : number + 1].any()),
            extras=part_of(by_step, start, stop) | unfit,
        )


def robomimic_demos(file: HDF5File, mask: str | None) -> list[str]:
    demos = file.names("data")
    if mask is None:
        return in_natural_order(demos)
    if mask not in (masks := file.names("mask")):
        raise ValueError(f"{file.path} has no mask {mask!r}, only {masks}")
    chosen = set(file.texts(f"mask/{mask}"))
    if missing := sorted(chosen - set(demos)):
        raise ValueError(f"the mask {mask!r} of {file.path} names {missing[0]!r}, which is missing")
    return in_natural_order(chosen)


def robomimic(file: HDF5File, demos: list[str], observed: str) -> Iterator[Table]:
    """A demonstration is one episode, though its `dones` stay true from its success on."""
    for demo in demos:
        rest, name = file.columns(f"data/{demo}"), f"{demo} of {file.path}"
        initial = take(rest, "initial_state")
        if not rest and demo.startswith("demo_") and (initial or not file.is_array(f"data/{demo}")):
            continue  # it took no step
        _require(name, rest, "actions", observed)
        keys = [observed, "actions", "rewards", f"next_{observed}"]
        obs, action, reward, next_obs = (take(rest, key) for key in keys)
        if observed == "states" and initial is not None:  # Isaac Lab notes a state after its step
            if row_shapes(initial) != row_shapes(obs):
                raise ValueError(f"the initial_state of {name} has other arrays than its states")
            obs = map_arrays(_preceded, obs, initial)
        table = Table(name, obs, action, reward, rest.get("dones"), None, next_obs, rest)
        if table.terminated is not None:
            table.terminated = on_the_last_step(table.rows, table.terminated[-1:].any())
        yield table


def _preceded(rest: Any, first: Any) -> Column:
    def read(start: int, stop: int) -> Any:
        return np.concatenate([first[start:1], rest[max(start - 1, 0) : stop - 1]])

    return Column([len(rest) + 1, *rest.shape[1:]], np.result_type(rest.dtype, first.dtype), read)


def episode_files(folder: Path) -> list[Path]:
    """Hidden files are macOS's notes on the others."""
    names = (path.name for path in folder.glob("*.npz") if not path.name.startswith("."))
    return [folder / name for name in in_natural_order(names)]


def episodes(paths: list[Path]) -> Iterator[Table]:
    for path in paths:
        with open_npz(path) as columns:
            yield _episode(str(path), columns)


def is_episode(names: Collection[str]) -> bool:
    has_ends = "discount" in names or "is_terminal" in names
    return "action" in names and has_ends and not any(n.startswith("next_") for n in names)


def _refuse_several_episodes(name: str, columns: Columns) -> None:
    """A row for each step is small, so these are read whole."""
    if "stepid" in columns:
        raise ValueError(f"{name} is a chunk of DreamerV3's stream, and no episode; {BY_HAND}")
    inner_bounds = {"is_first": 1, "is_last": 1, "is_terminal": 1, "discount": 0, "step_type": 0}
    for key, mark in inner_bounds.items():
        if key in columns and holds_rows(column := columns[key]) and row_bytes(column) <= 8:
            inner = column[:][1 : None if key in ("is_first", "step_type") else -1]
            if (inner == mark).any():
                raise ValueError(f"by its {key}, {name} holds more than one episode; {BY_HAND}")


def _episode(name: str, columns: Columns) -> Table:
    """Each row holds what led to its observation, so the first is a dummy but for that."""
    if not is_episode(columns):
        raise ValueError(
            f"{name} has {sorted(columns)[:20]}, and an episode of DrQ-v2, ExORL or DreamerV2 has "
            f"action, and discount or is_terminal, with no next observation; {BY_HAND}"
        )
    _refuse_several_episodes(name, columns)
    rest = {path: array for path, array in columns.items() if path not in _DREAMER_FLAGS}
    action, reward, terminal, discount = part_of(
        tuple(take(rest, key) for key in ["action", "reward", "is_terminal", "discount"]), 1
    )
    if (obs := take(rest, "observation")) is None:
        observed = [
            path
            for path, array in rest.items()
            if holds_rows(array) and not path.startswith(("log_", "logprob"))
        ]
        obs = nest((path, rest.pop(path)) for path in observed)
    table = Table(name, obs, action, reward, discount if terminal is None else terminal)
    if not table.has_final_obs and table.rows:
        raise ValueError(f"{name} needs as many observations as actions")
    if terminal is None and discount is not None:
        table.terminated = flags_from(table.rows, lambda rows: discount[rows].ravel() == 0)
    table.extras = part_of(rest, 1)
    return table


def event_log(path: Path) -> Iterator[Table]:
    from ..formats.event_log import read_episodes

    for states, actions, rewards, origin in read_episodes(path, raw_pixels=True):
        yield Table(origin, states, actions, rewards, on_the_last_step(len(rewards), True))
