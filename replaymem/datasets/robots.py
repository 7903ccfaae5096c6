"""The demonstrations of diffusion_policy and UMI, ManiSkill, and ALOHA and ACT."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._files.identify import ALOHA_FILE, listed
from ..buffer import ReplayBuffer
from . import roles as naming
from .cameras import as_cameras
from .choosing import chosen_episodes, chosen_keys, to_keys
from .filling import Job, fill, progress
from .flat import fill_flat, joined, of_arrays
from .layouts import by_other_names, require
from .readers.columns import holds_rows, in_natural_order, nest
from .readers.folder import Folder
from .readers.hdf5 import HDF5File, open_hdf5
from .readers.images import Images, pictures
from .readers.zarr_store import ZarrStore, open_zarr
from .table import Table, flags_from, part_of, take

_ENDS = "meta/episode_ends"
_ZARR_ROLES = {"action", "reward", "terminated", "truncated", "done"}
_UMI_ACTION = ["eef_pos", "eef_rot_axis_angle", "gripper_width"]
_TRAJECTORY = re.compile(r"traj_\d+")
_IMAGE_STARTS = b"\xff\xd8\xff", b"\x89PNG"
_SMALLEST_SIDE = 16


def read_zarr(
    path: Path, job: Job, columns: Any = None, missing_chunks: str = "refuse", **options: Any
) -> ReplayBuffer:
    if missing_chunks not in ("refuse", "fill"):
        raise ValueError(f"missing_chunks must be 'refuse' or 'fill', got {missing_chunks!r}")
    with open_zarr(path, missing_chunks == "fill") as store:
        arrays = {name.removeprefix("data/"): array for name, array in store.columns.items()}
        if (ends := arrays.pop(_ENDS, None)) is None or not arrays:
            raise ValueError(
                f"{path} is a zarr store with no {_ENDS if ends is None else 'data'}, and those of "
                f"diffusion_policy have data/KEY and {_ENDS}; if it is one, copy all of it again"
            )
        mapping = naming.checked(columns)
        unread: naming.Roles = {role: [] for role in naming.USUAL_NAMES.keys() - _ZARR_ROLES}
        roles = naming.find_roles(str(path), _names(arrays), unread | mapping, is_table=False)
        pose = [] if "action" in roles else _umi_pose(arrays)
        if not pose:
            naming.require(f"{path} is a zarr store", _names(arrays), roles, "action")
        _prepare(store, arrays, job, options)
        flat = of_arrays(str(path), arrays, roles)
        if pose:
            flat.parts["action"] = joined(f"the action of {path}", [arrays[key] for key in pose])
            job.repairs.choices.append(
                f"it has no action, so that is each row's own {listed(pose)}, as in UMI's loader"
            )
        if "obs" not in roles:
            seen = [key for key, array in flat.extras.items() if holds_rows(array)]
            flat.parts["obs"] = nest((key, flat.extras.pop(key)) for key in seen)
        flat.parts["episode_ends"], flat.is_demonstration = ends, True
        return fill_flat(job, str(path), flat, **options)


def _names(arrays: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys([*(path.partition("/")[0] for path in arrays), *arrays]))


def _umi_pose(arrays: dict[str, Any]) -> list[str]:
    robots = itertools.takewhile(lambda n: f"robot{n}_eef_pos" in arrays, itertools.count())
    return [key for n in robots for part in _UMI_ACTION if (key := f"robot{n}_{part}") in arrays]


def _prepare(store: ZarrStore, arrays: dict[str, Any], job: Job, options: dict[str, Any]) -> None:
    """Refuse a partial download at once, and take float images as uint8 where that is exact."""
    wanted = [key for key, array in arrays.items() if holds_rows(array)]
    if options.get("keys") is not None:
        wanted, _ = chosen_keys(job.name, to_keys(options["keys"]), wanted, arrays)
    for key in wanted if options.get("episodes") is None else []:
        store.check_chunks(f"data/{key}")
    for key in wanted:
        shape, name = arrays[key].shape[1:], f"data/{key}"
        is_image = len(shape) == 3 and sorted(shape)[1] >= _SMALLEST_SIDE and 3 in shape[::2]
        if not is_image or arrays[key].dtype.kind != "f":
            continue
        with progress(f"Checking {key}", len(arrays[key])) as bar:
            for start, stop in store.bands(name):
                if not store.fits_uint8(name, start, stop):
                    break
                bar.update(stop - start)
            else:
                arrays[key] = store.as_uint8(name)
                job.repairs.choices.append(f"{key} has only whole values to 255, so it is uint8")


def trajectories(file: HDF5File) -> list[str]:
    return in_natural_order(filter(_TRAJECTORY.fullmatch, file.names("/")))


def read_maniskill(file: HDF5File, job: Job, **options: Any) -> ReplayBuffer:
    names, observed = trajectories(file), "obs"
    first = file.columns(names[0])
    if take(dict(first), "obs") is None and take(dict(first), "env_states") is not None:
        job.warn(f"{job.name} has no obs, so its env_states serve as the observations")
        observed = "env_states"
    return fill(job, lambda: (_trajectory(file, name, observed) for name in names), **options)


def _trajectory(file: HDF5File, group: str, observed: str) -> Table:
    """It is one episode, though its flags stay set once the task is solved or the time is up."""
    rest, name = file.columns(group), f"{group} of {file.path}"
    require(name, rest, observed, "actions")
    keys = [observed, "actions", "rewards", "terminated", "truncated"]
    table = Table(name, *(take(rest, key) for key in keys))
    if (late := table.truncated) is not None:
        last = table.rows - 1
        table.truncated = flags_from(
            table.rows, lambda rows: late[rows].ravel() * [n == last for n in range(last + 1)[rows]]
        )
    table.extras = {  # a state goes with the step that starts from it
        path: part_of(array, 0, -1) if array.shape[:1] == (table.rows + 1,) else array
        for path, array in rest.items()
    }
    table.goes_on = table.terminated
    return as_cameras(table)


def is_aloha(file: HDF5File) -> bool:
    return "action" in file.names("/") and "qpos" in file.names("observations")


def read_aloha(path: Path, job: Job, episodes: Any = None, **options: Any) -> ReplayBuffer:
    """An episode's number is the one in its file's name."""
    if path.is_dir():
        folder = Folder(path)
        found = [m for name in folder.names(".") if (m := ALOHA_FILE.fullmatch(name))]
        names = {int(match[1]): match[0] for match in found}
        if not found or len(names) < len(found):
            raise ValueError(f"{path} needs one file episode_N.hdf5 for each N that it has")
        numbers = chosen_episodes(job.name, episodes, names)
        paths = [folder.file(names[n], "leave it out with episodes=") for n in numbers]
    else:
        paths = [path] * len(chosen_episodes(job.name, episodes, [0]))
    with open_hdf5(paths[0]) as first:

        def tables() -> Iterator[Table]:
            return (_aloha_episode(first.another(each), job) for each in paths)

        return fill(job, tables, **options)


def _aloha_episode(file: HDF5File, job: Job) -> Table:
    rest, name = file.columns("/"), str(file.path)
    require(name, rest, "observations", "action")
    rest.pop("compress_len", None)  # a JPEG shows where it ends
    for path, array in rest.items():
        if path.startswith("observations/") and _is_encoded(file, path, array):
            rest[path] = _as_recorded(file, path, len(array))
            note = "its compressed images have their channels in the order that OpenCV was given"
            job.repairs.choices += [] if note in job.repairs.choices else [note]
    table = Table(name, take(rest, "observations"), take(rest, "action"), extras=rest)
    table = by_other_names(table, "reward", "terminated", "truncated")
    table.goes_on = table.terminated
    return as_cameras(table)


def _is_encoded(file: HDF5File, path: str, array: Any) -> bool:
    is_bytes = array.dtype == "u1" and len(array.shape) == 2
    if not (is_bytes or (array.dtype.hasobject and len(array.shape) == 1)) or not len(array):
        return False
    if is_bytes and path.startswith("observations/images/"):
        return True
    with contextlib.suppress(ValueError):  # it holds something other than bytes
        return file.row_as_bytes(path, 0).startswith(_IMAGE_STARTS)
    return False


def _as_recorded(file: HDF5File, path: str, rows: int) -> Images:
    """The recorder hands RGB to OpenCV, which takes it for BGR, so its JPEGs look wrong."""

    def encoded(start: int, stop: int) -> Iterator[bytes]:
        return map(functools.partial(file.row_as_bytes, path), range(start, stop))

    shown = pictures(f"{path} of {file.path}", rows, encoded)
    return Images(shown.shape, encoded, lambda item: shown.decode(item)[..., ::-1], shown.dtype)
