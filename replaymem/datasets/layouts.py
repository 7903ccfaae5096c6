"""How other projects lay their steps out. Each function gives a file's tables, in order."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._util.nested import map_arrays
from .readers.arrow_table import ArrowFile
from .readers.columns import LazyArray, holds_rows, in_natural_order, nest, open_npz, row_bytes
from .readers.hdf5 import HDF5File
from .table import Table, flags_from, on_the_last_step, part_of, row_shapes, take

Columns = dict[str, Any]

D4RL_NAMES = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
BY_HAND = "replaymem.datasets.from_arrays takes arrays that you read yourself"
_DREAMER_FLAGS = ["is_first", "is_last"]
_OTHER_NAMES = {
    "reward": ["reward", "rewards", "rew", "rews"],
    "terminated": ["terminal", "terminals", "terminated", "terminations", "done", "dones"],
    "truncated": ["timeout", "timeouts", "truncated", "truncations", "truncates"],
    "next_obs": ["next_obs", "next_observation", "next_observations", "next_state", "next_states"],
}


def by_other_names(table: Table, *parts: str) -> Table:
    """Each of these parts that it lacks is the column that has a usual name for it, if one has."""
    extras, found = dict(table.extras), {}
    for part in (part for part in parts if getattr(table, part) is None):
        names = [
            name
            for name in _OTHER_NAMES[part]
            if (column := take(dict(extras), name)) is not None and _fits(table, part, name, column)
        ]
        if len(names) > 1:
            raise ValueError(f"{table.name} has {names}, and only one can be {part}; {BY_HAND}")
        if names:  # a column of one number a step is cheap, and stays an extra too
            found[part] = take(extras if part == "next_obs" else dict(extras), names[0])
    return dataclasses.replace(table, extras=extras, **found) if found else table


def _fits(table: Table, part: str, name: str, column: Any) -> bool:
    if part != "next_obs":
        return (
            not isinstance(column, dict) and holds_rows(column) and column.shape[1:] in [(), (1,)]
        )
    follows_an_extra = take(dict(table.extras), name.removeprefix("next_")) is not None
    return not follows_an_extra and row_shapes(column) == row_shapes(table.obs)


def require(name: object, columns: Columns, *needed: str) -> None:
    for wanted in needed:
        if not any(f"{path}/".startswith(f"{wanted}/") for path in columns):
            raise ValueError(f"{name} has no array {wanted!r}, only {sorted(columns)[:20]}")


def d4rl(name: str, columns: Columns) -> Table:
    require(name, columns, "observations", "actions", "terminals")
    rest = {path: array for path, array in columns.items() if not path.startswith("metadata/")}
    obs, action, reward, terminals, timeouts, next_obs = (take(rest, key) for key in D4RL_NAMES)
    table = Table(name, obs, action, reward, terminals, timeouts, next_obs, rest)
    table = by_other_names(table, *_OTHER_NAMES)
    table.marks_ends_alike = table.truncated is None
    table.may_hide_resets = table.truncated is None and table.next_obs is None
    return table


def has_masks(columns: Columns) -> bool:
    """Those of OGBench's single tasks, which are 0 on each step that solves its task."""
    return "masks" in columns and holds_rows(columns["masks"]) and len(columns["masks"].shape) == 1


def ogbench(name: str, columns: Columns) -> Iterator[Table]:
    """Its `terminals` end a rollout, which is never more than a time limit."""
    require(name, columns, "observations", "actions", "terminals")
    rest = dict(columns)
    obs, action, reward, finals = (take(rest, key) for key in D4RL_NAMES[:4])
    next_obs, valid = take(rest, "next_observations"), rest.pop("valids", None)
    if is_compact := next_obs is None and valid is not None and holds_rows(valid):
        finals = flags_from(len(valid), lambda rows: valid[rows] == 0)
    solved = None
    if has_masks(columns):
        solved = flags_from(len(columns["masks"]), lambda rows: columns["masks"][rows] == 0)
    table = Table(name, obs, action, reward, solved, finals, next_obs, rest, goes_on=solved)
    table.has_dummy_ends = is_compact or (next_obs is None and solved is None)
    yield by_other_names(table, "reward")


def imitation(name: str, columns: Columns) -> Iterator[Table]:
    require(name, columns, "obs", "acts", "terminal", "indices")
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
        table = Table(
            f"episode {number} of {name}",
            part_of(obs, start + number, stop + number + 1),
            part_of(action, start, stop),
            part_of(reward, start, stop),
            on_the_last_step(stop - start, terminal[number : number + 1].any()),
            extras=part_of(by_step, start, stop) | unfit,
            marks_ends_alike=True,
        )
        yield by_other_names(table, "reward")


def imitation_in_arrow(first: ArrowFile, paths: list[Path]) -> Iterator[Table]:
    """A row holds a trajectory, so its lists, end to end, are the arrays of an .npz file."""
    for file in map(first.another, paths):
        names = file.names()
        require(file.path, dict.fromkeys(names), "obs", "acts", "terminal")
        lists = {key: file.lists(key) for key in ["acts", "obs", "rews"] if key in names}
        steps = lists["acts"][1]
        for key, (_, lengths) in lists.items():
            for row in np.flatnonzero(lengths != steps + (key == "obs"))[:1]:
                raise ValueError(
                    f"episode {row} of {file.path} has {steps[row]:,} actions, and "
                    f"{lengths[row]:,} rows of {key}"
                )
        columns: Columns = {key: items for key, (items, _) in lists.items()}
        columns |= {"terminal": file.column("terminal"), "indices": np.cumsum(steps[:-1])}
        yield from imitation(str(file.path), columns) if len(steps) else []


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


def robomimic(file: HDF5File, demos: list[str], observed: str, shift: bool) -> Iterator[Table]:
    """A demonstration is one episode, though its `dones` stay true from its success on."""
    for demo in demos:
        rest, name = file.columns(f"data/{demo}"), f"{demo} of {file.path}"
        initial = take(rest, "initial_state")
        if not rest and demo.startswith("demo_") and (initial or not file.is_array(f"data/{demo}")):
            continue  # it took no step
        require(name, rest, "actions", observed)
        keys = [observed, "actions", "rewards", f"next_{observed}"]
        obs, action, reward, next_obs = (take(rest, key) for key in keys)
        if observed == "states" and initial is not None:  # Isaac Lab notes a state after its step
            if row_shapes(initial) != row_shapes(obs):
                raise ValueError(f"the initial_state of {name} has other arrays than its states")
            obs = map_arrays(_preceded, obs, initial)
        table = Table(name, obs, action, reward, rest.get("dones"), None, next_obs, rest)
        table = by_other_names(table, *_OTHER_NAMES)
        if (success := file.attributes(f"data/{demo}").get("success")) is not None:
            table.extras.setdefault("success", np.broadcast_to(success, table.rows))
        table = _shifted(table) if shift else table
        table.goes_on = table.terminated
        yield table


def _shifted(table: Table) -> Table:
    """Each row's observation followed its action, so the first action has none before it."""
    if table.next_obs is not None or table.has_final_obs:
        raise ValueError(f"{table.name} has the state after its last step, so it needs no shift")
    parts = table.action, table.reward, table.terminated, table.truncated
    action, reward, terminated, truncated = part_of(parts, 1)
    extras = part_of(table.extras, 1)
    if "robot_states" in extras:  # LIBERO notes it with `obs`
        extras["robot_states"] = part_of(table.extras["robot_states"], 0, -1)
    return Table(table.name, table.obs, action, reward, terminated, truncated, extras=extras)


def _preceded(rest: Any, first: Any) -> LazyArray:
    def read(start: int, stop: int) -> Any:
        return np.concatenate([first[start:1], rest[max(start - 1, 0) : stop - 1]])

    return LazyArray(
        [len(rest) + 1, *rest.shape[1:]], np.result_type(rest.dtype, first.dtype), read
    )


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


def _small(columns: Columns, key: str) -> Any:
    """A column of one number a step, whole. It is empty if there is no such column."""
    is_small = key in columns and holds_rows(columns[key]) and row_bytes(columns[key]) <= 8
    return columns[key][:] if is_small else np.empty(0)


def _refuse_several_episodes(name: str, columns: Columns) -> None:
    if "stepid" in columns:
        raise ValueError(f"{name} is a chunk of DreamerV3's stream, and no episode; {BY_HAND}")
    inner_bounds = {"is_first": 1, "is_last": 1, "step_type": 0}
    if not inner_bounds.keys() & columns.keys():  # then nothing shows that a terminal is no reset
        inner_bounds = {"is_terminal": 1, "discount": 0}
    for key, mark in inner_bounds.items():
        if (
            _small(columns, key)[1 : None if key in ("is_first", "step_type") else -1] == mark
        ).any():
            raise ValueError(f"by its {key}, {name} holds more than one episode; {BY_HAND}")


def _observed(columns: Columns) -> list[str]:
    if {"image", "done"} <= columns.keys():  # Crafter's recorder, which adds every key of `info`
        return ["image"]
    others = {name for names in _OTHER_NAMES.values() for name in names}
    return [
        path
        for path, array in columns.items()
        if holds_rows(array) and path not in others and not path.startswith(("log_", "logprob"))
    ]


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
        obs = nest([(path, rest.pop(path)) for path in _observed(rest)])
    table = Table(name, obs, action, reward, discount if terminal is None else terminal)
    if not table.has_final_obs and table.rows:
        raise ValueError(f"{name} needs as many observations as actions")
    if terminal is None and discount is not None:
        table.terminated = flags_from(table.rows, lambda rows: discount[rows].ravel() == 0)
    table.extras, table.goes_on = part_of(rest, 1), table.terminated
    if discount is not None:
        values = _small(columns, "discount")[1:]
        table.extras["discount"] = discount
        table.needless = ["discount"] if ((values == 0) | (values == 1)).all() else []
    return by_other_names(table, "reward")


def event_log(path: Path) -> Iterator[Table]:
    from ..formats.event_log import read_episodes

    for states, actions, rewards, origin in read_episodes(path, raw_pixels=True):
        ends = on_the_last_step(len(rewards), True)
        yield Table(origin, states, actions, rewards, ends, marks_ends_alike=True)
