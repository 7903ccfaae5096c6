"""How other projects lay their steps out. Each function gives a file's tables, in order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..formats.columns import holds_rows, open_npz
from ..formats.hdf5 import HDF5File
from ._table import Table, flags_from, nest, on_the_last_step, part_of, take

Columns = dict[str, Any]

D4RL_NAMES = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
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
        if all(path.startswith("initial_state/") for path in rest):  # it took no step
            continue
        _require(name, rest, "actions", observed)
        rest = {path: a for path, a in rest.items() if not path.startswith("initial_state/")}
        keys = [observed, "actions", "rewards", f"next_{observed}"]
        obs, action, reward, next_obs = (take(rest, key) for key in keys)
        table = Table(name, obs, action, reward, rest.get("dones"), None, next_obs, rest)
        if table.terminated is not None:
            table.terminated = on_the_last_step(table.rows, table.terminated[-1:].any())
        yield table


def episode_files(folder: Path) -> list[Path]:
    """Hidden files are macOS's notes on the others."""
    names = (path.name for path in folder.glob("*.npz") if not path.name.startswith("."))
    return [folder / name for name in in_natural_order(names)]


def episodes(paths: list[Path]) -> Iterator[Table]:
    for path in paths:
        with open_npz(path) as columns:
            yield _episode(str(path), columns)


def _episode(name: str, columns: Columns) -> Table:
    """Each row holds what led to its observation, so the first is a dummy but for that."""
    _require(name, columns, "action")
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
