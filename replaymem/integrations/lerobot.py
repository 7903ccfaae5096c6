"""A PyTorch dataset that gives LeRobot's items from a buffer. It does not need LeRobot."""

from __future__ import annotations

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import move_planes
from .._files.identify import listed
from .._util.coerce import brief, to_finite, to_flag, to_indexes, to_real
from .._util.nested import leaves, paths_of
from .._util.optional import needs
from ..buffer import ReplayBuffer
from ..datasets.choosing import chosen_episodes, to_keys
from ..datasets.filling import Job
from ..datasets.lerobot import is_depth, read_lerobot
from ..datasets.readers.lerobot_meta import Meta
from ..fields import Field
from ._lerobot.cache import cached
from ._lerobot.metadata import Metadata

with needs("This integration", "torch"):
    import torch
    from torch.utils.data import Dataset

    from ._lerobot.items import split

__all__ = ["LeRobotDataset"]

_Path = str | os.PathLike[str]
# LeRobot's options for downloads, for its decoder, and for depths.
_IDLE_OPTIONS = {
    "revision", "token", "repo_type", "storage_options", "download_videos", "force_cache_sync",
    "video_backend", "video_decoder_cache_size", "depth_output_unit",
}  # fmt: skip


class LeRobotDataset(Dataset):
    """Stands in for LeRobot's class of this name, for training on a folder of version 2 or 3.

    Every frame is decoded once, into a buffer. Items have LeRobot's keys, shapes and dtypes, and
    `meta` has what its trainer, samplers and policies ask for. A ``DataLoader`` reads each batch at
    once, and on Linux its workers share the one buffer. Depth maps are left out, with a warning.

    Parameters
    ----------
    repo_id, root : path
        The folder, as either. With both, `repo_id` is only a name, since nothing is downloaded.
    episodes : list of int, optional
    delta_timestamps : dict, optional
        For some keys, the seconds from each row at which to read them. They are clamped to the
        episode, and ``KEY_is_pad`` says which were.
    image_transforms : callable, optional
        Applied to each camera of each item.
    tolerance_s : float
        How far a delta may be from a whole number of steps.
    return_uint8 : bool
        Give a video's frames as they are, and not as floats from 0 to 1.
    store, resize, keys : optional
        As for `datasets.load`. By default, all frames are kept exactly, at their full size.
    cache : path, optional
        Keep the buffer in this folder, and not in memory. It is built again only if the dataset's
        files or these options change, and by only one of the processes that ask. Linux only.
    **idle
        LeRobot's options for downloading and decoding, which have no effect.
    """

    def __init__(
        self,
        repo_id: _Path | None = None,
        root: _Path | None = None,
        *,
        episodes: Iterable[int] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        subfolder: str | None = None,
        store: Any = None,
        resize: tuple[int, int] | None = None,
        keys: Iterable[str] | None = None,
        cache: _Path | None = None,
        **idle: Any,
    ) -> None:
        if unknown := idle.keys() - _IDLE_OPTIONS:
            raise TypeError(f"LeRobotDataset has no option {min(unknown)!r}")
        if (place := repo_id if root is None else root) is None or not Path(place).is_dir():
            raise FileNotFoundError(
                f"there is no folder {place}; nothing is downloaded, so pass the dataset's as root="
            )
        self.root, self.repo_id = Path(place, subfolder or ""), os.fspath(repo_id or place)
        meta = Meta(self.root)
        chosen = chosen_episodes(str(self.root), episodes, meta.episodes)
        self.episodes = None if episodes is None else chosen
        self.delta_timestamps = delta_timestamps
        self._deltas = _to_steps(delta_timestamps, meta, to_real("tolerance_s", tolerance_s))
        self._is_uint8 = to_flag("return_uint8", return_uint8)
        self.set_image_transforms(image_transforms)

        options = {"episodes": self.episodes, "store": store, "resize": resize}
        self._rows = _load(self.root, options | {"keys": keys and to_keys(keys)}, cache)
        self._bounds = np.cumsum([0, *(meta.episodes[number].length for number in chosen)])
        self._paths, fields = _features(self._rows, meta)
        if lacking := self._deltas.keys() - fields.keys():
            raise ValueError(f"delta_timestamps names {min(lacking)!r}, which was left out")
        self.meta = Metadata(meta, self.repo_id, fields)
        self.fps, self.features = self.meta.fps, self.meta.features
        self.num_frames, self.num_episodes = len(self._rows), len(chosen)

    @functools.cached_property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        """With `episodes`, the item for each of their rows' numbers in the whole dataset."""
        if self.episodes is None:
            return None
        starts, stops = (self.meta.episodes[f"dataset_{end}_index"] for end in ["from", "to"])
        rows = (row for number in self.episodes for row in range(starts[number], stops[number]))
        return {row: item for item, row in enumerate(rows)}

    def set_image_transforms(self, image_transforms: Callable[[Any], Any] | None) -> None:
        """Replace the transform of the cameras."""
        if image_transforms is not None and not callable(image_transforms):
            raise TypeError(f"image_transforms must be callable, got {brief(image_transforms)}")
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        """Remove the transform of the cameras."""
        self.image_transforms = None

    def __len__(self) -> int:
        return self.num_frames

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(self.__getitems__([operator.index(index)])[0])

    def __getitems__(self, indexes: Sequence[int]) -> Sequence[dict[str, Any]]:
        rows = to_indexes("indexes", indexes)
        if len(outside := rows[(rows < -len(self)) | (rows >= len(self))]):
            raise IndexError(f"there is no item {outside[0]} among {len(self):,}")
        items = split(self._batch(rows % len(self)), len(rows))
        if (transform := self.image_transforms) is not None:
            for item in items:
                item.update({key: transform(item[key]) for key in self.meta.camera_keys})
        return items

    def _batch(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        """The rows never change, so this needs no pause, at which workers would take turns."""
        batch = self._read(rows, [key for key in self._paths if key not in self._deltas])
        episodes = self._bounds.searchsorted(rows, "right")[:, None]
        for key, deltas in self._deltas.items():
            wanted = rows[:, None] + deltas
            reached = wanted.clip(self._bounds[episodes - 1], self._bounds[episodes] - 1)
            is_single = len(deltas) == 1 and key in self.meta.video_keys  # LeRobot drops its axis
            batch |= self._read(reached[:, 0] if is_single else reached, [key])
            batch[f"{key}_is_pad"] = torch.from_numpy(reached != wanted)
        return batch

    def _read(self, ids: NDArray[np.int64], keys: list[str]) -> dict[str, Any]:
        steps, found = self._rows.take(ids, [self._paths[key] for key in keys]), {}
        for key in keys:
            name, *path = self._paths[key]
            found[key] = self._given(
                key, functools.reduce(operator.getitem, path, getattr(steps, name))
            )
        return found

    def _given(self, key: str, array: NDArray[Any]) -> Any:
        if array.dtype.hasobject:
            return array.tolist()
        if key not in self.meta.camera_keys:
            dtype = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
            return torch.from_numpy(array.astype(dtype, copy=False))
        frames = torch.from_numpy(_channels_first(array))
        if self._is_uint8 and key in self.meta.video_keys:
            return frames
        return frames.float().div_(255) if array.dtype == np.uint8 else frames.float()

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {self.num_frames:,} frames in {self.num_episodes:,} episodes "
            f"of {self.root}>"
        )


def _channels_first(frames: NDArray[Any]) -> NDArray[Any]:
    """In place, a frame at a time: fresh pages would cost more than the copy."""
    *leading, height, width, channels = frames.shape
    flat = frames.reshape(-1, height * width * channels)
    planes = np.empty(flat.shape[1], flat.dtype)
    for frame in flat:
        if channels == 3 and flat.dtype == np.uint8:
            move_planes(planes, frame, True)
        else:
            planes[:] = frame.reshape(-1, channels).T.ravel()
        frame[:] = planes
    return flat.reshape(*leading, channels, height, width)


def _to_steps(delta_timestamps: Any, meta: Meta, tolerance: float) -> dict[str, NDArray[np.int64]]:
    if not isinstance(delta_timestamps, Mapping | None):
        raise TypeError(f"delta_timestamps must be a dict, got {brief(delta_timestamps)}")
    deltas = {}
    for key, given in (delta_timestamps or {}).items():
        if meta.dtypes.get(key, "string") == "string":
            keys = [key for key, dtype in meta.dtypes.items() if dtype != "string"]
            raise ValueError(f"delta_timestamps names {brief(key)}, and not {listed(keys, 40)}")
        steps = to_finite(name := f"delta_timestamps[{key!r}]", given) * meta.fps
        if (
            steps.ndim != 1
            or not len(steps)
            or abs(steps - steps.round()).max() > tolerance * meta.fps
        ):
            raise ValueError(f"{name} must list multiples of 1/{meta.fps} s, got {brief(given)}")
        deltas[key] = steps.round().clip(-(2**40), 2**40).astype(np.int64)
    return deltas


def _load(root: Path, options: dict[str, Any], cache: _Path | None) -> ReplayBuffer:
    """Row `n` of the buffer is item `n`."""
    messages: list[str] = []

    def load(**place: Any) -> ReplayBuffer:
        return read_lerobot(
            root, Job(str(root), messages.append, last="repeat"), **options, **place
        )

    if cache is None:
        buffer = load(shared=sys.platform == "linux")
    elif sys.platform != "linux":
        raise NotImplementedError("cache= needs Linux, as a buffer's directory does")
    else:
        buffer = cached(Path(cache).expanduser(), root, options, lambda to: load(directory=to))
    for message in messages:
        warnings.warn(message, UserWarning, stacklevel=3)
    return buffer


def _features(buffer: ReplayBuffer, meta: Meta) -> tuple[dict[str, Any], dict[str, Field]]:
    """Where each of LeRobot's keys lies in the buffer, and its field."""
    action = "action" if "action" in meta.features or "actions" not in meta.features else "actions"
    paths, fields = {}, {}
    for name, part in buffer.fields.items():
        for path, field in zip(paths_of(part), leaves(part), strict=True):
            key = "/".join(path) or action
            if key in meta.cameras and is_depth(meta.features[key]):
                warnings.warn(f"{meta.folder.root}: left out {key!r}, of depths", stacklevel=3)
            else:
                paths[key], fields[key] = (name, *path), field
    return paths, fields
