"""Moves transitions between a buffer and a Minari dataset, without loss."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .._options.spaces import check_shapes, spaces_of
from .._os.folders import create_folder_atomically
from .._util.nested import leaves, map_arrays
from .._util.optional import needs
from .._util.tensors import is_text
from ..batches import Transitions
from ..blocks import spec_of
from ..buffer import ReplayBuffer
from ..datasets.filling import Job
from ..datasets.minari import STACKS, open_dataset, read_minari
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

    A truncated step does end it. Where episodes differ in dtype, the buffer's is wide enough for
    all, and an integer that it would round is refused. Images may be JPEG or raw, even in an old
    dataset that does not say which.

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
    dataset = open_dataset(dataset)
    buffer = read_minari(dataset, Job(dataset.id, messages.append, capacity), infos, **options)
    for message in messages:
        warnings.warn(message, UserWarning, stacklevel=2)
    return buffer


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
    metadata[STACKS] = spec_of(buffer)["fields"]["obs"]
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
    if any(map(is_text, leaves((info, next_info)))):
        return False
    forms = map_arrays(lambda array: Field(array.shape[1:], array.dtype), (info, next_info))
    return forms[0] == forms[1] and all(
        leaves(map_arrays(lambda a, b: a[1:].tobytes() == b[:-1].tobytes(), info, next_info))
    )


def _joined(before: Any, after: Any) -> Any:
    """The first step's row, and then what follows each step."""

    def join(first: NDArray[Any], rest: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([first[:1], rest])

    return map_arrays(join, before, after)
