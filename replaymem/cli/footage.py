"""One episode's numbers and pictures, read a part at a time from a buffer that may be in use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._options import description
from .._util.nested import leaves, paths_of
from ..batches import Steps
from ..blocks import spec_of
from ..buffer import ReplayBuffer
from ..fields import Field

_PART_BYTES = 1 << 27  # an episode that fits is read at one instant
_MOST_POINTS = 2000  # more than a picture has pixels across
_MOST_NUMBERS = 1024  # of a field that is plotted
_SMALLEST_SIDE = 16
_STILLS = 29
_USUAL_RANGES = (0, 1), (-0.5, 0.5), (-1, 1)


class Part(NamedTuple):
    """An array of a step, with its entry in the buffer's description."""

    name: str
    path: tuple[Any, ...]
    leaf: description.Description

    @property
    def shape(self) -> list[int]:
        return list(description.frame_shape(self.leaf))

    @property
    def is_camera(self) -> bool:
        sides = sorted(self.shape)[-2:]
        return self.path[0] == "obs" and len(sides) == 2 and sides[0] >= _SMALLEST_SIDE

    def newest(self, steps: Steps, root: str | None = None) -> NDArray[Any]:
        """Of a stack or a history, only the last frame."""
        array = getattr(steps, root or self.path[0])
        for key in self.path[1:]:
            array = array[key]
        depth = self.leaf["frame_stack"]
        if terms := self.leaf.get("terms"):
            spans = zip(depth * np.cumsum(terms), terms, strict=True)
            array = np.concatenate([array[:, end - size : end] for end, size in spans], 1)
        elif depth > 1:
            array = np.split(array, depth, self.leaf["stack_axis"] or 1)[-1]
        return np.abs(array) if array.dtype.kind == "c" else np.asarray(array)


class Camera:
    """Turns a part's frames into RGB. Some of them decide how, for the whole episode."""

    def __init__(self, part: Part, stills: Steps, final: Steps) -> None:
        some = np.concatenate([part.newest(stills), part.newest(final, "next_obs")])
        self.part, frames = part, _channels_last(some)
        is_rgba = frames.shape[-1] == 4 and (frames[..., 3] == 255).all()
        is_colour = frames.shape[-1] % 3 == 0
        self._channels = slice(3) if is_rgba else slice(-3 if is_colour else -1, None)
        shown = frames[..., self._channels]
        finite = shown[np.isfinite(shown)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        usual = [*_USUAL_RANGES, *[(0, 255)] * is_colour]
        fitting = [(least, most) for least, most in usual if least <= low and high <= most]
        self._range = (0, 255) if frames.dtype == np.uint8 else (*fitting, (low, high))[0]

    def frames(self, steps: Steps, root: str = "obs") -> Iterator[NDArray[np.uint8]]:
        low, high = self._range
        for frame in _channels_last(self.part.newest(steps, root))[..., self._channels]:
            if frame.dtype != np.uint8:
                levels = (frame.astype(float).clip(low, high) - low) * (255 / (high - low or 1))
                frame = np.nan_to_num(levels).round().astype(np.uint8)
            yield np.broadcast_to(frame, (*frame.shape[:2], 3))


def _channels_last(frames: NDArray[Any]) -> NDArray[Any]:
    """Of any further axes, such as a stack that the buffer was not told of, the last entry."""
    while frames.ndim > 4:
        frames = frames[..., 0] if frames.shape[-1] == 1 else frames[:, -1]
    if frames.ndim == 3:
        return frames[..., None]
    return np.moveaxis(frames, 1, -1) if frames.shape[1] < min(frames.shape[2:]) else frames


class Curves(NamedTuple):
    """A part's numbers, with a row for each stretch of steps and a column for each number."""

    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    gaps: NDArray[np.int64]
    """How many of a stretch's values are not finite."""


def no_such_episode(id: int) -> ValueError:
    return ValueError(f"there is no episode {id}; `replaymem inspect --episodes` lists their ids")


class Footage:
    def __init__(self, buffer: ReplayBuffer, id: int, for_video: bool, skipped: int = 0) -> None:
        """`id` is the source's, whose first `skipped` rows the buffer lacks."""
        self._buffer, described = buffer, spec_of(buffer)["fields"]
        parts = [Part("reward", ("reward",), description.describe("reward", Field((), "float32")))]
        for root in ["action", "obs"]:
            named = description.leaves(root, described[root])
            for (name, leaf), path in zip(named, paths_of(buffer.fields[root]), strict=True):
                parts.append(Part(name, (root, *path), leaf))
        cameras = [part for part in parts if part.is_camera and 0 not in part.shape]
        if for_video and not cameras:
            raise ValueError("no observation is an image, so there is nothing to film")
        others = [part for part in parts if not part.is_camera and 0 not in part.shape]
        self.plotted = [part for part in others if math.prod(part.shape) <= _MOST_NUMBERS]
        self.left_out = [part.name for part in others if part not in self.plotted]
        read = cameras if for_video else self.plotted
        self._paths = [part.path for part in read]
        with buffer.paused():
            episodes = buffer.episodes()
            episodes.id = episodes.id + skipped
            if id not in episodes.id:
                raise no_such_episode(id)
            self.episode = episodes.map(lambda column: column[episodes.id == id])
            self.first_step = int(buffer.locate(self.episode.oldest).step[0])
            self._rows = buffer.walk(self.episode.oldest, np.arange(self.episode.length[0]))[0]
            self.length = len(self._rows)
            self.stretch = math.ceil(self.length / _MOST_POINTS)
            row_bytes = sum(array.nbytes for array in self._arrays(self._rows[:1]))
            whole = 1 if for_video else self.stretch
            self._part_rows = max(_PART_BYTES // (row_bytes * whole), 1) * whole
            self._first_part = buffer.take(self._rows[: self._part_rows], self._paths)
            self.still_steps = np.linspace(0, self.length - 1, min(self.length, _STILLS), dtype=int)
            self.stills = buffer.take(self._rows[self.still_steps], [of.path for of in cameras])
            finals = [("next_obs", *part.path[1:]) for part in cameras]
            self.final = buffer.take(self._rows[-1:], finals)
        self.cameras = [Camera(part, self.stills, self.final) for part in cameras]

    def _arrays(self, rows: NDArray[np.int64]) -> list[NDArray[Any]]:
        steps = self._buffer.take(rows, self._paths)
        return [a for a in leaves((steps.obs, steps.action, steps.reward)) if a is not None]

    def parts(self) -> Iterator[Steps]:
        """Writers are not held up between them."""
        yield self._first_part
        for start in range(self._part_rows, self.length, self._part_rows):
            try:
                steps = self._buffer.take(self._rows[start : start + self._part_rows], self._paths)
            except ValueError as error:
                raise ValueError("the episode was evicted while it was being read") from error
            yield steps

    def frames(self) -> Iterator[tuple[NDArray[np.uint8], ...]]:
        """What the cameras saw before each step, and after the last."""
        for steps in self.parts():
            yield from zip(*(camera.frames(steps) for camera in self.cameras), strict=True)
        yield tuple(next(camera.frames(self.final, "next_obs")) for camera in self.cameras)

    def curves(self) -> list[Curves]:
        """For each part that is plotted. Extremes are kept, so that no spike is lost."""
        found = [
            [self._reduce(part.newest(steps)) for part in self.plotted] for steps in self.parts()
        ]
        return [
            Curves(*map(np.concatenate, zip(*pieces, strict=True)))
            for pieces in zip(*found, strict=True)
        ]

    def _reduce(self, array: NDArray[Any]) -> Curves:
        values = array.reshape(len(array), -1).astype(float)
        values[is_gap := ~np.isfinite(values)] = np.nan
        starts = np.arange(0, len(values), self.stretch)
        lows, highs = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        return Curves(lows, highs, np.add.reduceat(is_gap.sum(1), starts))
