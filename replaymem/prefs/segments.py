"""Segments of experience, and a mapping that keeps them compressed."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

from ..formats.values import content_key, pack_anything, unpack_anything


class Segment:
    """Consecutive `frames` with their `rewards`, and a `hash` once it is finalised."""

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.rewards: list[Any] = []
        self.hash: Any = None

    def append(self, frame: Any, reward: Any) -> None:
        self.frames.append(frame)
        self.rewards.append(reward)

    def finalise(self, seg_id: Any = None) -> None:
        """Set `hash` to the id, or to an integer from the frames that any process would get."""
        self.hash = content_key(self.frames) if seg_id is None else seg_id

    def __len__(self) -> int:
        return len(self.frames)


class CompressedDict(MutableMapping[Any, Any]):
    """A mapping that keeps any picklable value compressed in `store`, and returns fresh copies."""

    def __init__(self) -> None:
        self.store: dict[Any, bytes] = {}

    def __getitem__(self, key: Any) -> Any:
        return unpack_anything(self.store[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.store[key] = pack_anything(value)

    def __delitem__(self, key: Any) -> None:
        del self.store[key]

    def __contains__(self, key: object) -> bool:
        return key in self.store

    def __iter__(self) -> Iterator[Any]:
        return iter(self.store)

    def __len__(self) -> int:
        return len(self.store)


Segment.__module__ = CompressedDict.__module__ = "replaymem.prefs"  # for pickles
