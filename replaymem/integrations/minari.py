"""Moves transitions between a buffer and a Minari dataset, without loss."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .._options import description
from .._options.spaces import check_shapes, fields_of, spaces_of, stack_axes
from .._os.atomic import create_folder_atomically
from .._util.coerce import to_count
from .._util.nested import leaves, map_arrays
from .._util.optional import needs
from ..batches import Transitions
from ..buffer import ReplayBuffer
from ..datasets.readers.columns import (
    can_be_kept,
    check_room,
    nest,
    paths_in,
    why_left_out,
    widen_exactly,
    within_the_limits,
)
from ..fields import Field

with needs("Minari datasets", "minari[hdf5]", "Pillow"):
    import gymnasium
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces
    from minari.storage import get_dataset_path

__all__ = ["export_dataset", "import_dataset"]

_STACKS = "replaymem_frame_stacks"
_SYMPTOMS = AssertionError, AttributeError, LookupError, OSError, TypeError, ValueError
_CREDITS = {
    "algorithm_name", "author", "author_email", "code_permalink", "description", "eval_env_spec",
    "num_episodes_average_score", "ref_max_score", "ref_min_score", "requirements",
}  # fmt: skip


def import_dataset(
    dataset: Any, *, capacity: int | None = None, infos: bool = True, **options: Any
) -> ReplayBuffer:
    """A buffer that holds a dataset's episodes, in the dtypes that they were written in.

    Rewards that are not float32 are also kept whole, as ``extras["exact_reward"]``. Text is left
    out with a warning, and so are infos that lack one shape for every step. A terminated step in
    mid-episode does not end its episode.

    Parameters
    ----------
    dataset : MinariDataset, str or path
        A dataset, the id of a local one, or its folder. Nothing is downloaded.
    capacity : int, optional
        The default holds every step.
    infos : bool
        Keep the infos. Those with a row for each observation become ``extras["info"]`` and
        ``extras["next_info"]``, and those with a row for each step become extras of their own.
    **options
        Passed on to `ReplayBuffer`: `frame_stack` and `alpha`, say.
    """
    messages: list[str] = []
    buffer = fill(ReplayBuffer, dataset, capacity, infos, messages.append, options)
    for message in messages:
        warnings.warn(message, UserWarning, stacklevel=2)
    return buffer


class UnstorableError(TypeError):
    pass


def fill(
    build: Callable[..., ReplayBuffer],
    dataset: Any,
    capacity: int | None,
    infos: bool,
    warn: Callable[[str], None],
    options: dict[str, Any],
) -> ReplayBuffer:
    dataset = open_dataset(dataset)
    total = int(dataset.total_steps)
    for name in ["observation_space", "action_space"]:
        _check_space(name, getattr(dataset, name))
    left_out: set[str] = set()
    fields: dict[str, Any] = {}
    for episode, arrays in _read(dataset, infos, "Reading", left_out):
        if not fields:
            fields = _first_fields(arrays)
            options = _with_stacks(fields, dataset.storage.metadata, options)
            if build is ReplayBuffer:  # any other keeps no rows
                rows = total if capacity is None else min(total, to_count("capacity", capacity, 1))
                check_room(dataset.id, rows, fields["obs"], fields["action"], options)
        with _naming(dataset, episode):
            fields = _widened(fields, arrays, left_out)
    if not fields:
        raise ValueError(f"{dataset.id} holds no step")
    if left_out:
        warn(f"{dataset.id}: {why_left_out(left_out)}")
    if fields["reward"].dtype != np.float32:
        fields["extras"]["exact_reward"] = fields["reward"]
    parts = total if capacity is None else capacity, fields["obs"], fields["action"]
    buffer = build(*parts, extras=nest(fields["extras"].items()), **options)
    for episode, arrays in _read(dataset, infos, "Importing", left_out):
        with _naming(dataset, episode):
            _add(buffer, episode, arrays, fields)
    if (read := buffer.stats()["added"]) != total:
        raise ValueError(f"{dataset.id} gave {read:,} steps, and declares {total:,}")
    return buffer


def _check_space(name: str, space: Any, is_part: bool = False) -> None:
    """Text is left out where it is a part, and refused where there is nothing else."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)
        for key, part in parts:
            _check_space(f"{name}[{key!r}]", part, True)
    elif not (is_part and space.dtype is not None and space.dtype.kind == "U"):
        try:
            fields_of(name, space)
        except TypeError as error:
            raise UnstorableError(str(error)) from None


def _read(
    dataset: Any, infos: bool, task: str, left_out: set[str]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    episodes = tqdm(_episodes(dataset), task, dataset.total_episodes, unit="episode", disable=None)
    for episode in filter(len, episodes):
        with _naming(dataset, episode):
            arrays = _arrays(episode, infos, left_out)
        yield episode, arrays


@contextlib.contextmanager
def _naming(dataset: Any, episode: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"episode {episode.id} of {dataset.id}: {error}") from error


def _first_fields(arrays: dict[str, Any]) -> dict[str, Any]:
    extras = arrays["extras"]
    fitting = within_the_limits(extras, len(leaves(arrays["action"])) + 1)  # and the exact reward
    kept = {path: array for path, array in extras.items() if path in fitting}
    fields: dict[str, Any] = _fields(arrays | {"extras": kept})
    return fields


def _widened(fields: dict[str, Any], arrays: dict[str, Any], left_out: set[str]) -> dict[str, Any]:
    """To hold this episode too. A reward that is 0 throughout one is written as integers."""
    own = _fields(arrays)
    for name in ["obs", "action"]:
        given, first = (map_arrays(lambda field: field.shape, each[name]) for each in [own, fields])
        if given != first:
            raise ValueError(f"it has {name} of shape {given}, and the first had {first}")
    common = {
        path: field
        for path, field in fields["extras"].items()
        if path in own["extras"] and own["extras"][path].shape == field.shape
    }
    left_out |= (fields["extras"].keys() | own["extras"].keys()) - common.keys()
    widened: dict[str, Any] = map_arrays(
        lambda one, other: Field(one.shape, np.result_type(one.dtype, other.dtype)),
        fields | {"extras": common},
        own,
    )
    return widened


def open_dataset(dataset: Any) -> Any:
    if not isinstance(dataset, minari.MinariDataset):
        with _reading(folder := folder_of(dataset)):
            dataset = minari.MinariDataset(folder)
    return dataset if "jpeg_encoding" in dataset.storage.metadata else _raw_if_it_is(dataset)


def _raw_if_it_is(dataset: Any) -> Any:
    """Minari takes images for JPEG unless it is told otherwise, but its old releases wrote raw."""
    spaces = dataset.observation_space, dataset.action_space
    storage = type(dataset.storage)(dataset.storage.data_path, *spaces, jpeg_encoding=False)
    raw = minari.MinariDataset(storage, dataset.episode_indices)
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


def folder_of(dataset: Any) -> Path:
    for folder in [Path(dataset), Path(dataset) / "data"]:
        if (folder / "metadata.json").is_file():
            return folder
    try:
        by_id: Path = get_dataset_path(str(dataset))  # which creates Minari's folder
    except OSError as error:
        raise FileNotFoundError(
            f"there is no Minari dataset at {dataset}, and Minari's own folder is unusable: {error}"
        ) from None
    if not (by_id / "data/metadata.json").is_file():
        raise FileNotFoundError(f"there is no Minari dataset at {dataset} or {by_id}")
    return by_id / "data"


def declares_spaces(folder: Path) -> bool:
    with _reading(folder):
        declared = json.loads((folder / "metadata.json").read_bytes())
        return bool(declared.get("observation_space") and declared.get("action_space"))


def _episodes(dataset: Any) -> Iterator[Any]:
    with _reading(dataset.storage.data_path):
        yield from dataset.iterate_episodes()


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except _SYMPTOMS as error:
        raise ValueError(f"Minari cannot read the dataset at {folder}: {error!r}") from error


def _arrays(episode: Any, infos: bool, left_out: set[str]) -> dict[str, Any]:
    return {
        "obs": _numbers("observations", episode.observations, left_out),
        "action": _numbers("actions", episode.actions, left_out),
        "reward": episode.rewards.reshape(len(episode)),
        "extras": _extras(episode.infos or {} if infos else {}, len(episode), left_out),
    }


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


def _fields(arrays: Any) -> Any:
    return map_arrays(lambda array: Field(array.shape[1:], array.dtype), arrays)


def _with_stacks(
    fields: dict[str, Any], metadata: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    options = dict(options)
    if "frame_stack" not in options and _STACKS in metadata:
        _, options["frame_stack"], options["stack_axis"] = description.unpack(metadata[_STACKS])
    options.setdefault("stack_axis", stack_axes(fields["obs"], options.get("frame_stack")))
    return options


def _add(buffer: ReplayBuffer, episode: Any, arrays: dict[str, Any], fields: Any) -> None:
    arrays["extras"]["exact_reward"] = arrays["reward"]
    arrays = map_arrays(lambda field, array: widen_exactly(array, field.dtype), fields, arrays)
    terminated, truncated = (
        np.reshape(part, len(episode)) for part in [episode.terminations, episode.truncations]
    )
    obs, next_obs = (
        map_arrays(operator.itemgetter(rows), arrays["obs"]) for rows in [np.s_[:-1], np.s_[1:]]
    )
    goes_on = np.logical_and(terminated, np.logical_not(truncated))
    goes_on[-1] = False
    steps = obs, arrays["action"], arrays["reward"], next_obs, terminated, truncated
    buffer.extend(*steps, extras=nest(arrays["extras"].items()), goes_on=goes_on)
    buffer.end_episode()


def export_dataset(
    buffer: ReplayBuffer,
    dataset_id: str,
    *,
    env: Any = None,
    root: str | os.PathLike[str] | None = None,
    **metadata: Any,
) -> Any:
    """Write a buffer's episodes as a new HDF5 dataset, whole or not at all, and return it.

    Images are not turned into JPEG. Extras become infos, and an unfinished episode has neither
    flag. Other threads' changes to the buffer wait.

    Parameters
    ----------
    dataset_id : str
        Such as ``"cartpole/random-v0"``.
    env : gymnasium.Env or MinariDataset, optional
        Gives the spaces, a single environment's spec, and a dataset's credits.
        Without it, spaces are unbounded boxes.
    root : path, optional
        The folder of datasets. The default is Minari's own.
    **metadata
        Such as `author`, `description` and `algorithm_name`.
    """
    parsed = DATASET_ID_RE.fullmatch(dataset_id)
    if not (parsed and parsed["version"]):
        raise ValueError(f"a dataset's id is like 'name-v0' or 'group/name-v0', got {dataset_id!r}")
    if not len(buffer):
        raise ValueError("the buffer is empty, so there is nothing to export")
    spaces = _spaces_for(buffer, env)
    _check_keys(buffer.fields)
    for key in {"author", "author_email"} & metadata.keys():
        metadata[key] = {metadata[key]} if isinstance(metadata[key], str) else set(metadata[key])
    metadata |= {"dataset_id": dataset_id, "minari_version": minari.__version__}
    metadata[_STACKS] = buffer._spec["fields"]["obs"]
    spec = getattr(env, "spec", None)
    if isinstance(env, minari.MinariDataset):
        inherited = env.storage.metadata
        spec, metadata = (
            env.env_spec,
            {k: inherited[k] for k in _CREDITS & inherited.keys()} | metadata,
        )
    elif hasattr(getattr(env, "unwrapped", None), "single_action_space"):
        spec = None  # a vector's spec cannot make one environment

    target = get_dataset_path(dataset_id) if root is None else Path(root) / dataset_id
    with create_folder_atomically(target) as folder, buffer.paused():
        storage = MinariStorage.new(folder / "data", *spaces, spec, jpeg_encoding=False)
        storage.update_metadata(metadata)
        episodes = tqdm(_ids_by_episode(buffer), desc="Exporting", unit="episode", disable=None)
        storage.update_episodes(_episode(buffer.get(ids)) for ids in episodes)
    if root is None and parsed["namespace"] and parsed["namespace"] not in list_local_namespaces():
        create_namespace(parsed["namespace"])
    return minari.MinariDataset(target / "data")


def _ids_by_episode(buffer: ReplayBuffer) -> list[NDArray[np.int64]]:
    ids = buffer.ids()
    oldest = ids[buffer.locate(ids).before == 0]
    lengths = buffer.locate(oldest).after + 1
    return [buffer.walk(id, np.arange(n))[0] for id, n in zip(oldest, lengths, strict=True)]


def _spaces_for(buffer: ReplayBuffer, env: Any) -> list[Any]:
    fields = buffer.fields
    if env is None:
        return [_box(fields["obs"]), _box(fields["action"])]
    check_shapes(env, fields)
    return list(spaces_of(env).values())


def _box(fields: Any) -> Any:
    if isinstance(fields, dict):
        return gymnasium.spaces.Dict({key: _box(part) for key, part in fields.items()})
    if isinstance(fields, tuple):
        return gymnasium.spaces.Tuple(map(_box, fields))
    dtype = fields.dtype
    if dtype.kind == "c":
        raise ValueError(f"Minari has no space for {dtype}")
    bounds = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(dtype.kind)
    low, high = bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return gymnasium.spaces.Box(
        np.full(fields.shape, low, dtype), np.full(fields.shape, high, dtype), dtype=dtype
    )


def _check_keys(fields: Any) -> None:
    if isinstance(fields, dict) and (bad := [k for k in fields if "/" in k or k in ("", ".")]):
        raise ValueError(f"HDF5 cannot hold the key {bad[0]!r}")
    if not isinstance(fields, Field):
        for part in fields.values() if isinstance(fields, dict) else fields:
            _check_keys(part)


def _episode(steps: Transitions) -> Any:
    infos, rewards = dict(steps.extras), steps.reward
    if "exact_reward" in infos:  # it stands wherever `relabel` has not replaced it
        exact = infos.pop("exact_reward")
        kept = exact.astype(np.float32) == rewards
        rewards = exact if kept.all() else np.where(kept, exact, rewards)
    if _are_joinable(infos.get("info"), infos.get("next_info")):
        infos |= _joined(infos.pop("info"), infos.pop("next_info"))
    return EpisodeBuffer(
        observations=_joined(steps.obs, steps.next_obs),
        actions=steps.action,
        rewards=rewards,
        terminations=steps.terminated,
        truncations=steps.truncated,
        infos=infos,
    )


def _are_joinable(info: Any, next_info: Any) -> bool:
    """Whether each step's `info` is the `next_info` of the one before, so that none is lost."""
    if not (isinstance(info, dict) and isinstance(next_info, dict)):
        return False
    return _fields(info) == _fields(next_info) and all(
        leaves(map_arrays(lambda a, b: a[1:].tobytes() == b[:-1].tobytes(), info, next_info))
    )


def _joined(before: Any, after: Any) -> Any:
    """The first step's row, and then what follows each step."""

    def join(first: NDArray[Any], rest: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([first[:1], rest])

    return map_arrays(join, before, after)
