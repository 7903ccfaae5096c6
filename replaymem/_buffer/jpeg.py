"""Encodes the frames of a JPEG field before the engine stores them, and decodes a batch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from .._core.arrays import move_planes
from .._core.read.gather import join_stacks
from .._core.store.layout import DIGEST_BYTES
from .._options.description import Description, frame_shape
from .._util.optional import needs
from .._util.picking import StoredState
from ..threads import in_parallel

Pixels = NDArray[np.uint8]

_BYTES_A_THREAD = 1 << 19  # of pixels; fewer are done by the time that a thread has started


class JpegCodec:
    """A stored frame is a digest of its pixels, and then a JPEG or, if fewer bytes, the pixels."""

    def __init__(self, name: str, leaf: Description) -> None:
        with needs(f"Storing {name} as JPEG", "simplejpeg"):
            import simplejpeg

        shape = frame_shape(leaf)
        sides = [side for side in shape if side != 1]
        self._library, self._name, self._quality = simplejpeg, name, leaf["quality"]
        self._depth, self._size = leaf["frame_stack"], math.prod(shape)
        self._unit = shape[-1] if leaf["stack_axis"] else 0  # of a stack on the last axis
        self._has_planes = len(sides) == 3 and sides[2] != 3
        self._sides = tuple(sides[self._has_planes :][:2])
        self._colours, self._sampling = ("RGB", "420") if len(sides) == 3 else ("GRAY", "Gray")
        # By environment, its last next state, with which its next step most likely starts.
        self._last: dict[int, list[bytes]] = {}

    def is_stored(self, value: Any) -> bool:
        """Whether it is what `fill` puts in an array of objects."""
        is_objects = isinstance(value, np.ndarray) and value.dtype == object
        return is_objects and value.size > 0 and all(type(s) is StoredState for s in value.flat)

    def encode(self, arrays: Sequence[NDArray[Any]], envs: Sequence[int]) -> list[bytes]:
        """The frames of all the arrays. Equal ones are one object, and are encoded once.

        The last array ends with a state for each of `envs`.
        """
        if any(array.dtype == object for array in arrays):
            given = [frame for array in arrays for state in array for frame in state.frames]
            return list(map({frame: frame for frame in given}.__getitem__, given))
        pixels = [frame for array in arrays for frame in array.reshape(-1, self._size)]
        digests = list(map(xxh3_128_digest, pixels))
        known = {frame[:DIGEST_BYTES]: frame for env in envs for frame in self._last.get(env, ())}
        new = [
            pair for pair in dict(zip(digests, pixels, strict=True)).items() if pair[0] not in known
        ]

        def encode_one(digest: bytes, frame: Pixels) -> None:
            known[digest] = digest + self._encode(frame)

        in_parallel(encode_one, new, self._threads_for(len(new)))
        frames = [known[digest] for digest in digests]
        for env, stop in zip(reversed(envs), range(len(frames), 0, -self._depth), strict=False):
            self._last[env] = frames[stop - self._depth : stop]
        return frames

    def fill(self, arrays: Sequence[tuple[NDArray[Any], list[bytes]]]) -> None:
        """Each array from its frames. Those that are one object are decoded once."""
        places: dict[int, tuple[bytes, list[Pixels]]] = {}
        joins = []
        for array, frames in arrays:
            if array.dtype == object:
                starts = range(0, len(frames), self._depth)
                array.flat[:] = [StoredState(frames[n : n + self._depth]) for n in starts]
                continue
            whole = np.empty_like(array) if self._unit else np.asarray(array)
            if self._unit:
                joins.append(functools.partial(join_stacks, array, whole))
            for frame, place in zip(frames, whole.reshape(-1, self._size), strict=True):
                places.setdefault(id(frame), (frame, []))[1].append(place)
        in_parallel(self._decode_into, places.values(), self._threads_for(len(places)))
        for join in joins:
            join(self._depth, self._unit, self._size)

    def _threads_for(self, frames: int) -> int:
        return min(frames, frames * self._size // _BYTES_A_THREAD)

    def _encode(self, frame: Pixels) -> bytes:
        image = frame
        if self._has_planes:
            move_planes(image := np.empty_like(frame), frame, False)
        image = image.reshape(*self._sides, -1)
        jpeg: bytes = self._library.encode_jpeg(image, self._quality, self._colours, self._sampling)
        return jpeg if len(jpeg) < self._size else frame.tobytes()

    def _decode_into(self, frame: bytes, places: list[Pixels]) -> None:
        stored, first = memoryview(frame)[DIGEST_BYTES:], places[0]
        if len(stored) == self._size:
            first[:] = np.frombuffer(stored, np.uint8)
        elif self._has_planes:
            self._decode(stored, image := np.empty_like(first))
            move_planes(first, image, True)
        else:
            self._decode(stored, first)
        for place in places[1:]:
            place[:] = first

    def _decode(self, jpeg: memoryview, out: Pixels) -> None:
        try:
            if not jpeg:
                raise ValueError("it is empty")
            if (sides := self._library.decode_jpeg_header(jpeg)[:2]) != self._sides:
                raise ValueError(f"its sides are {sides}, and not {self._sides}")
            self._library.decode_jpeg(jpeg, self._colours, buffer=out)
        except (ValueError, LookupError) as error:
            raise ValueError(f"a JPEG frame of {self._name} is damaged: {error}") from None
