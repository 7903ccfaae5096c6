"""Segments of experience, and a mapping that keeps them compressed."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

from .._files import old_pickle
from .._util.pickling import set_attributes
from .values import content_key, pack_anything, unpack_anything

CONTENT_KEYS = "_content_keys"
"""An attribute that unpickling leaves for a `PrefDB`: for each old key, its segment's new one."""


class Segment:
    """Consecutive `frames` with their `rewards`, and a `hash` once it is finalised."""

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.rewards: list[Any] = []
        self.hash: Any = None

    def append(self, frame: Any, reward: Any) -> None:
        """Add a step's frame and its reward."""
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

    def __setstate__(self, state: Any) -> None:
        """The replaced module's values are converted. Whoever unpickles this trusts them too."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        set_attributes(self, attributes | slots)
        if not any(map(old_pickle.is_deflated, self.store.values())):
            return
        keys, store = {}, {}
        for key, blob in self.store.items():
            value = read_old(blob, True) if old_pickle.is_deflated(blob) else unpack_anything(blob)
            keys[key], store[key] = content_key(value), pack_anything(value)
        vars(self).update({"store": store, CONTENT_KEYS: keys})


class OldPrefDB(old_pickle.StandIn):
    pass


class OldCompressedDict(old_pickle.StandIn):
    pass


OLD_NAMES: dict[type, str] = {
    OldPrefDB: "pref_db.PrefDB",
    OldCompressedDict: "pref_db.CompressedDict",
    Segment: "pref_db.Segment",
}
OLD_CLASSES = {
    package + name: kind for kind, name in OLD_NAMES.items() for package in ["", "drlhp."]
}


def read_old(blob: bytes, trusted: bool) -> Any:
    """A value as the replaced module stored it."""
    return old_pickle.load(old_pickle.inflate(blob, trusted), OLD_CLASSES, trusted)
