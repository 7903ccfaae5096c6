"""Tells which format a file or a folder is in, and hands it to that format's reader."""

from __future__ import annotations

import contextlib
import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._files import identify
from .._util.coerce import to_flag
from ..buffer import ReplayBuffer
from . import layouts, minari, robots, step_table
from .dqn_replay import read_dqn_replay
from .filling import Job, fill, fill_from_flat
from .flat import read_flat
from .lerobot import read_lerobot
from .readers import sb3_pickle
from .readers.arrow_table import hugging_face_files, open_arrow
from .readers.columns import holds_rows, open_npz
from .readers.folder import Folder
from .readers.hdf5 import HDF5File, open_hdf5
from .sb3 import sb3

MINARI_PREFIX = "minari:"
NOUNS = {
    "aloha": "a recording of ALOHA or ACT",
    "checkpoint": "a checkpoint",
    "d4rl": "a D4RL file",
    "dqn-replay": "DQN Replay logs",
    "episodes": "a folder of episodes",
    "event-log": "an event log",
    "flat": "a flat file of steps",
    "imitation": "a file of imitation's trajectories",
    "lerobot": "a LeRobot dataset",
    "maniskill": "a ManiSkill file",
    "minari": "a Minari dataset",
    "ogbench": "an OGBench file",
    "robomimic": "a robomimic file",
    "sb3": "a Stable-Baselines3 buffer",
    "table": "a table of steps",
    "zarr": "a zarr store of diffusion_policy or UMI",
}
_BY_NAMES = {"flat", "table", "zarr"}
ONLY_FOR = {
    "suffixes": {"dqn-replay"},
    "mask": {"robomimic"},
    "shift_obs": {"robomimic"},
    "actions": {"sb3"},
    "columns": _BY_NAMES,
    "missing_chunks": {"zarr"},
    "after_terminal": {"d4rl"} | _BY_NAMES,
    "time_limit": {"d4rl", "dqn-replay", "event-log", "imitation", "sb3"} | _BY_NAMES,
    "tolerance": {"d4rl", "ogbench", "robomimic", "sb3"} | _BY_NAMES,
    "infos": NOUNS.keys() - {"checkpoint", "dqn-replay", "event-log"},
    "store": NOUNS.keys() - {"checkpoint", "dqn-replay"},
    "resize": NOUNS.keys() - {"checkpoint", "dqn-replay"},
    "keys": NOUNS.keys() - {"checkpoint", "dqn-replay", "event-log"},
    "episodes": NOUNS.keys() - {"checkpoint", "dqn-replay", "sb3"},
    "frame_stack": NOUNS.keys() - {"checkpoint"},
}
_WANTED = "a dataset in a known layout"
_OGBENCH_NAMES = {"observations", "actions", "terminals", "qpos", "qvel", "button_states", "valids"}
_TIANSHOU = identify.Kind("a replay buffer of Tianshou", identify.TIANSHOU)
_LIBERO_ATTRIBUTES = {"problem_info", "bddl_file_name"}


class Source(NamedTuple):
    format: str
    read: Callable[..., ReplayBuffer]
    """Called with a `Job` and the options."""


@contextlib.contextmanager
def open_source(source: Any, format: str | None) -> Iterator[Source]:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path, got {type(source).__name__}; {layouts.BY_HAND}")
    if format not in [None, *NOUNS]:
        raise ValueError(f"format must be one of {', '.join(NOUNS)}, got {format!r}")
    with contextlib.ExitStack() as opened:
        readers = _readers(os.fspath(source), format, opened)
        if format is not None and format not in readers:
            raise ValueError(f"{source} cannot be {NOUNS[format]}; it fits {' or '.join(readers)}")
        if format is None and len(readers) > 1:
            choices = " or ".join(f"format={name!r}" for name in readers)
            raise ValueError(f"{source} fits more than one format: pass {choices} (or --format)")
        chosen = format or next(iter(readers))
        yield Source(chosen, readers[chosen])


def _readers(source: str, format: str | None, opened: contextlib.ExitStack) -> dict[str, Any]:
    """One for each format that the source may be in. A format that is asked for gets a try."""
    path, bound = Path(source), functools.partial
    if source.startswith(MINARI_PREFIX) or format == "minari":
        return {"minari": bound(minari.read_untrusted, source.removeprefix(MINARI_PREFIX))}
    if not path.is_dir() and not path.is_file():
        path.stat()
        raise ValueError(f"{path} is not a regular file, and a dataset is read more than once")
    kind = identify.identify(path)
    tag = _tag_of_unknown(path) if kind is None else kind.tag
    if path.is_dir() and format in ("aloha", "episodes", "dqn-replay", "lerobot", "zarr"):
        tag = format
    if tag == "maniskill":
        path, tag = Folder(path).file(identify.maniskill_files(path)[0]), "hdf5"
    if tag == "hdf5":
        return _of_hdf5(opened.enter_context(open_hdf5(path)), format)
    if tag == "npz":
        columns = opened.enter_context(open_npz(path))
        found = {} if format == "flat" else _of_flat(path, columns, format, is_npz=True)
        return found or {"flat": bound(read_flat, str(path), "a NumPy .npz archive", columns)}
    if tag == "arrow":
        return _of_arrow(path, format, opened)
    if tag == "text" or (format == "table" and kind is None):
        return {"table": bound(step_table.read_csv, path, kind)}
    if tag == "sb3" or (format == "sb3" and kind is identify.PICKLE):
        attributes = sb3_pickle.read_attributes(opened.enter_context(path.open("rb")), path)
        return {"sb3": bound(_read_sb3, attributes)}
    simple = {
        "aloha": bound(robots.read_aloha, path),
        "checkpoint": bound(_read_checkpoint, path),
        "dqn-replay": bound(read_dqn_replay, path),
        "episodes": bound(_read_episodes, path),
        "event-log": _from_tables(layouts.event_log, path),
        "lerobot": bound(read_lerobot, path),
        "minari": bound(minari.read_untrusted, path),
        "zarr": bound(robots.read_zarr, path),
    }
    if tag in simple:
        return {tag: simple[tag]}
    assert kind is not None
    raise identify.foreign(path, kind, _WANTED)


def _tag_of_unknown(path: Path) -> str:
    """Which reader can best say what is wrong with it, if it is no checkpoint."""
    if path.suffix.lower() in (".csv", ".tsv"):  # with a control character in some cell
        return "text"
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return "event-log"
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is damaged: its zip archive is cut short; download or copy it again"
        )
    return "checkpoint"


def _from_tables(layout: Callable[..., Any], *arguments: Any) -> Callable[..., ReplayBuffer]:
    def read(job: Job, **options: Any) -> ReplayBuffer:
        return fill(job, functools.partial(layout, *arguments), **options)

    return read


def _of_flat(
    path: Path, columns: dict[str, Any], format: str | None, is_npz: bool
) -> dict[str, Any]:
    names = {name.partition("/")[0] for name in columns}
    readers = {
        "d4rl": functools.partial(_read_d4rl, str(path), columns),
        "ogbench": _from_tables(layouts.ogbench, str(path), columns),
        "imitation": _from_tables(layouts.imitation, str(path), columns),
    } | ({"episodes": functools.partial(_read_episodes, path)} if is_npz else {})
    fitting = [name for name in readers if name == format]
    if not fitting and {"observations", "actions", "terminals"} <= names:
        fitting = _d4rl_or_ogbench(names, columns, is_npz)
    if format is None and {"obs", "acts", "indices"} <= names:
        fitting.append("imitation")
    if format is None and is_npz and layouts.is_episode(names):
        fitting.append("episodes")
    return {name: readers[name] for name in fitting}


def _d4rl_or_ogbench(names: set[str], columns: dict[str, Any], is_npz: bool) -> list[str]:
    """They give their `terminals` different meanings, so a doubtful file fits both."""
    if "valids" in names and "next_observations" not in names:
        return ["ogbench"]
    if layouts.has_masks(columns) and "timeouts" not in names:
        return ["ogbench"]
    if not is_npz or names & {"rewards", "timeouts", "next_observations"}:
        return ["d4rl"]
    terminals = columns.get("terminals")
    is_closed = terminals is not None and holds_rows(terminals) and terminals[-1:].any()
    return ["ogbench"] if is_closed and names <= _OGBENCH_NAMES else ["ogbench", "d4rl"]


def _of_hdf5(file: HDF5File, format: str | None) -> dict[str, Any]:
    readers, names = {}, file.names("/")
    if (demos := file.names("data")) and not file.is_array(f"data/{demos[0]}"):
        readers["robomimic"] = functools.partial(_read_robomimic, file)
    if "observations" in names or format in ("d4rl", "ogbench"):
        readers |= _of_flat(file.path, file.columns("/"), format, is_npz=False)
    if robots.trajectories(file):
        readers["maniskill"] = functools.partial(robots.read_maniskill, file)
    if format == "aloha" or robots.is_aloha(file):
        readers["aloha"] = functools.partial(robots.read_aloha, file.path)
    if readers and format != "flat":
        return readers
    if "_meta" in names:
        raise identify.foreign(file.path, _TIANSHOU, _WANTED)
    if "episode_0" in names:
        advice = "if it is Minari's, pass the dataset's folder"
        kind = identify.Kind(f"an HDF5 file of {identify.listed(names)}", advice)
        raise identify.foreign(file.path, kind, _WANTED)
    return {"flat": functools.partial(read_flat, str(file.path), "an HDF5 file", file.columns("/"))}


def _of_arrow(path: Path, format: str | None, opened: contextlib.ExitStack) -> dict[str, Any]:
    paths = hugging_face_files(path) if path.is_dir() else [path]
    first = opened.enter_context(open_arrow(paths[0]))
    if format != "table" and {"obs", "acts", "infos", "terminal"} <= set(first.names()):
        return {"imitation": _from_tables(layouts.imitation_in_arrow, first, paths)}
    if len(paths) > 1:
        raise ValueError(f"{path} has several Arrow files, and a table of steps is read from one")
    return {"table": functools.partial(step_table.read_arrow, first)}


def _read_d4rl(name: str, columns: dict[str, Any], job: Job, **options: Any) -> ReplayBuffer:
    return fill_from_flat(job, layouts.d4rl(name, columns), **options)


def _read_robomimic(
    file: HDF5File, job: Job, mask: str | None = None, shift_obs: bool | None = None, **options: Any
) -> ReplayBuffer:
    demos, observed = layouts.robomimic_demos(file, mask), "obs"
    parts = next((names for d in demos if "actions" in (names := file.names(f"data/{d}"))), [])
    if "obs" not in parts and "states" in parts:
        job.warn(f"{job.name} has no obs, so its simulator's states serve as the observations")
        observed = "states"
    if shift_obs is None:
        is_libero = bool(_LIBERO_ATTRIBUTES & file.attributes("data").keys())
        shift_obs = is_libero and observed == "obs" and "next_obs" not in parts
    if shift := to_flag("shift_obs", shift_obs):
        job.repairs.choices.append(
            "LIBERO records each observation after its action, so it is paired with the next row's "
            "action, and each demonstration's first is dropped; shift_obs=False (or "
            "--no-shift-obs) keeps the rows as they are"
        )
    return fill(job, lambda: layouts.robomimic(file, demos, observed, shift), **options)


def _read_episodes(path: Path, job: Job, **options: Any) -> ReplayBuffer:
    paths = layouts.episode_files(path) if path.is_dir() else [path]
    for first in paths[:1]:
        with open_npz(first) as columns:
            if "physics" in columns:
                job.warn(
                    f"{job.name} has physics, as ExORL's episodes do. Its rewards are those of the "
                    "collector's task; for another task, recompute them with `relabel`, as ExORL's "
                    "own loader does"
                )
    return fill(job, lambda: layouts.episodes(paths), **options)


def _read_sb3(
    attributes: dict[str, Any], job: Job, actions: str | None = None, **options: Any
) -> ReplayBuffer:
    return fill(job, sb3(job.name, attributes, actions), **options)


def _read_checkpoint(path: Path, job: Job, **options: Any) -> ReplayBuffer:
    options.pop("seed", None)  # `load` sees to it
    options["limit"] = None  # nobody adds to data, so its draws would wait for ever
    return ReplayBuffer.load(path, capacity=job.capacity, **options)
