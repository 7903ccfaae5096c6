"""Fills a buffer from a Minari dataset, whose files Minari itself reads."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._options import description
from .._options.spaces import fields_of
from .._util.optional import needs
from ..buffer import ReplayBuffer
from .filling import Job, fill
from .readers.columns import can_be_kept, paths_in
from .table import Table, part_of

STACKS = "replaymem_frame_stacks"
"""The key in a dataset's metadata under which an export notes how its frames were stacked."""
_SYMPTOMS = AssertionError, AttributeError, LookupError, OSError, TypeError, ValueError


def _minari() -> Any:
    with needs("Minari datasets", "minari[hdf5]", "Pillow"):
        import minari.storage
    return minari


def read_minari(dataset: Any, job: Job, infos: bool = True, **options: Any) -> ReplayBuffer:
    """`dataset` comes from `open_dataset`."""
    total, metadata = int(dataset.total_steps), dataset.storage.metadata
    for name in ["observation_space", "action_space"]:
        _check_space(name, getattr(dataset, name))
    if "frame_stack" not in options and STACKS in metadata:
        _, options["frame_stack"], options["stack_axis"] = description.unpack(metadata[STACKS])

    def tables() -> Iterator[Table]:
        for episode in filter(len, _episodes(dataset)):
            yield _table(f"episode {episode.id} of {dataset.id}", episode, infos)

    buffer = fill(job, tables, expected_rows=total, **options)
    if options.get("episodes") is None and (read := buffer.stats()["added"]) != total:
        raise ValueError(f"{dataset.id} gave {read:,} steps, and declares {total:,}")
    return buffer


def read_untrusted(source: Any, job: Job, **options: Any) -> ReplayBuffer:
    with _reading(folder := _folder_of(source)):
        declared = json.loads((folder / "metadata.json").read_bytes())
        has_spaces = declared.get("observation_space") and declared.get("action_space")
    if not has_spaces:
        raise ValueError(
            f"{job.name} does not declare its spaces, so Minari would run the code of the "
            "environment that it names; if you trust it, use integrations.minari.import_dataset"
        )
    return read_minari(open_dataset(folder), job, **options)


def _check_space(name: str, space: Any, is_part: bool = False) -> None:
    """Text is left out where it is a part, and refused where there is nothing else."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)
        for key, part in parts:
            _check_space(f"{name}[{key!r}]", part, True)
    elif not (is_part and space.dtype is not None and space.dtype.kind == "U"):
        try:
            fields_of(name, space)
        except TypeError as error:
            raise ValueError(str(error)) from None


def open_dataset(dataset: Any) -> Any:
    if not isinstance(dataset, _minari().MinariDataset):
        with _reading(folder := _folder_of(dataset)):
            dataset = _minari().MinariDataset(folder)
    return dataset if "jpeg_encoding" in dataset.storage.metadata else _raw_if_it_is(dataset)


def _raw_if_it_is(dataset: Any) -> Any:
    """Minari takes images for JPEG unless it is told otherwise, but its old releases wrote raw."""
    spaces = dataset.observation_space, dataset.action_space
    storage = type(dataset.storage)(dataset.storage.data_path, *spaces, jpeg_encoding=False)
    raw = _minari().MinariDataset(storage, dataset.episode_indices)
    with contextlib.suppress(*_SYMPTOMS):
        first = next(iter(raw), None)
        if first and all(map(_has_shapes, spaces, [first.observations, first.actions])):
            return raw
    return dataset


def _has_shapes(space: Any, rows: Any) -> bool:
    if isinstance(rows, dict | tuple):
        keys = rows if isinstance(rows, dict) else range(len(rows))
        return all(_has_shapes(space[key], rows[key]) for key in keys)
    return len(space.shape or ()) < 2 or np.shape(rows)[1:] == space.shape


def _folder_of(dataset: Any) -> Path:
    for folder in [Path(dataset), Path(dataset) / "data"]:
        if (folder / "metadata.json").is_file():
            return folder
    try:  # this creates Minari's folder
        by_id: Path = _minari().storage.get_dataset_path(str(dataset))
    except OSError as error:
        raise FileNotFoundError(
            f"there is no Minari dataset at {dataset}, and Minari's own folder is unusable: {error}"
        ) from None
    if not (by_id / "data/metadata.json").is_file():
        raise FileNotFoundError(f"there is no Minari dataset at {dataset} or {by_id}")
    return by_id / "data"


def _episodes(dataset: Any) -> Iterator[Any]:
    with _reading(dataset.storage.data_path):
        yield from dataset.iterate_episodes()


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except _SYMPTOMS as error:
        raise ValueError(f"Minari cannot read the dataset at {folder}: {error!r}") from error


def _table(name: str, episode: Any, infos: bool) -> Table:
    left_out: set[str] = set()
    states = _numbers("observations", episode.observations, left_out)
    action = _numbers("actions", episode.actions, left_out)
    extras = _extras(episode.infos or {} if infos else {}, len(episode), left_out)
    extras |= dict.fromkeys(left_out, np.empty(0))  # so that the warning names them
    extras["exact_reward"] = reward = episode.rewards.ravel()
    flags = np.ravel(episode.terminations), np.ravel(episode.truncations)
    table = Table(name, part_of(states, 0, -1), action, reward, *flags, part_of(states, 1), extras)
    table.needless = ["exact_reward"] if reward.dtype == np.float32 else []
    table.goes_on, table.keeps_flags = table.terminated, True
    return table


def _extras(infos: dict[str, Any], steps: int, left_out: set[str]) -> dict[str, Any]:
    """By their paths. An info with a row for each observation gives two."""
    given = dict(paths_in(infos))
    numbers = {p: a for p, a in given.items() if isinstance(a, np.ndarray) and can_be_kept(a)}
    by_obs = {path: array for path, array in numbers.items() if len(array) == steps + 1}
    taken = {"exact_reward", *(["info", "next_info"] if by_obs else [])}
    extras = {
        path: array
        for path, array in numbers.items()
        if len(array) == steps and path.partition("/")[0] not in taken
    }
    left_out |= {f"infos/{path}" for path in given.keys() - by_obs.keys() - extras.keys()}
    extras |= {f"info/{path}": array[:-1] for path, array in by_obs.items()}
    return extras | {f"next_info/{path}": array[1:] for path, array in by_obs.items()}


def _numbers(name: str, nested: Any, left_out: set[str]) -> Any:
    """Without the parts that are text, whose names are added to `left_out`."""
    if not isinstance(nested, dict | tuple):
        return np.asarray(nested)
    kept = {}
    for key, part in nested.items() if isinstance(nested, dict) else enumerate(nested):
        if isinstance(part, dict | tuple) or np.asarray(part).dtype.kind in "biufc":
            kept[key] = _numbers(f"{name}/{key}", part, left_out)
        else:
            left_out.add(f"{name}/{key}")
    return kept if isinstance(nested, dict) else tuple(kept.values())
