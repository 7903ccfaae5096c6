"""`PrefDB`: preferences between segments, each segment stored once and compressed."""

from __future__ import annotations

import copy
import numbers
import operator
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.coerce import to_count
from .._core.indexes import Draws
from ..formats.values import content_key, pack_anything
from . import database_files
from .batches import PrefBatch, stack_preferences
from .segments import CompressedDict

Seed = int | np.random.Generator | None

# One of each for all databases, which so stay plain objects that pickle and copy.
changed = threading.Condition()
"""Held while any database changes, and notified after each append."""
os.register_at_fork(
    before=changed.acquire, after_in_parent=changed.release, after_in_child=changed.release
)

_IMMUTABLE = frozenset([int, float, bool, str, type(None)])


class PrefDB:
    """The newest `maxlen` preferences. Any thread may call any method.

    Attributes
    ----------
    prefs : list of (key1, key2, pref)
        Oldest first. ``(1.0, 0.0)`` means that the first segment is better, ``(0.5, 0.5)`` a tie.
    segments : CompressedDict
        Each key's segment, in the type first stored.
    seg_refs : dict
        How many times `prefs` uses each key.

    Examples
    --------
    >>> db = PrefDB(maxlen=100)
    >>> db.append([[1, 1], [2, 2], [3, 3]], [[4, 4], [5, 5]], (1.0, 0.0))
    >>> batch = db.sample(4)
    >>> batch.right.shape, batch.label.tolist(), batch.right_mask[0].tolist()
    ((4, 3, 2), [1.0, 1.0, 1.0, 1.0], [True, True, False])
    """

    def __init__(self, maxlen: float) -> None:
        self.maxlen = _checked_maxlen(maxlen)
        self.prefs: list[tuple[int, int, Any]] = []
        self.segments = CompressedDict()
        self.seg_refs: dict[int, int] = {}

    def append(self, s1: Any, s2: Any, pref: Any) -> None:
        """Add a preference between two segments, dropping the oldest past `maxlen`."""
        maxlen = _checked_maxlen(self.maxlen)
        keys = content_key(s1), content_key(s2)
        store = self.segments.store
        if isinstance(pref, list | np.ndarray):  # the caller may fill it again
            pref = pref.copy()
        blobs = {
            key: store.get(key) or pack_anything(segment)
            for key, segment in {keys[1]: s2, keys[0]: s1}.items()
        }
        with changed:
            self._record(*keys, pref, blobs)
            while len(self.prefs) > maxlen:
                self.del_first()
            changed.notify_all()

    def _record(self, key1: int, key2: int, pref: Any, blobs: dict[int, bytes]) -> None:
        for key in (key1, key2):
            self.segments.store.setdefault(key, blobs[key])
            self.seg_refs[key] = self.seg_refs.get(key, 0) + 1
        self.prefs.append((key1, key2, pref))

    def del_first(self) -> None:
        """Drop the oldest preference."""
        self.del_pref(0)

    def del_pref(self, n: int) -> None:
        """Drop the preference at index `n`, and any segment that is no longer used."""
        with changed:
            if not -len(self.prefs) <= operator.index(n) < len(self.prefs):
                raise IndexError(
                    f"there is no preference {n}: the database holds {len(self.prefs)}"
                )
            for key in self.prefs.pop(n)[:2]:
                self.seg_refs[key] -= 1
                if not self.seg_refs[key]:
                    del self.seg_refs[key], self.segments[key]

    def __len__(self) -> int:
        return len(self.prefs)

    def copy(self) -> PrefDB:
        """An independent snapshot. It is quick, since the compressed segments are shared."""
        with changed:
            clone = copy.copy(self)
            clone.segments = CompressedDict()
            clone.segments.store, clone.seg_refs = self.segments.store.copy(), self.seg_refs.copy()
            prefs = self.prefs.copy()
        clone.prefs = [
            entry
            if _IMMUTABLE.issuperset(map(type, entry[2] if type(entry[2]) is tuple else entry))
            else (entry[0], entry[1], _copy_pref(entry[2]))
            for entry in prefs
        ]
        return clone

    def sample(self, batch_size: int, *, seed: Seed = None) -> PrefBatch:
        """Draw preferences uniformly, with replacement, as stacked arrays.

        Without a `seed` (an integer or a NumPy generator) it follows `np.random.seed`.
        """
        batch_size = to_count("batch_size", batch_size, 1)
        with changed:
            if not self.prefs:
                raise ValueError("cannot sample from an empty PrefDB")
            prefs = [self.prefs[n] for n in Draws(seed).below(len(self.prefs), batch_size).tolist()]
            blobs = {key: self.segments.store[key] for pref in prefs for key in pref[:2]}
        return stack_preferences(prefs, blobs)

    def epoch(
        self, batch_size: int, *, shuffle: bool = True, seed: Seed = None
    ) -> Iterator[PrefBatch]:
        """Batches that cover each present preference once. The last may be smaller."""
        batch_size = to_count("batch_size", batch_size, 1)
        snapshot = self.copy()
        prefs, blobs = snapshot.prefs, snapshot.segments.store
        if shuffle:
            prefs = [prefs[n] for n in Draws(seed).generator.permutation(len(prefs)).tolist()]
        starts = range(0, len(prefs), batch_size)
        return (stack_preferences(prefs[start : start + batch_size], blobs) for start in starts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it atomically: as the old module did for a `.pkl.gz` name, else with no pickle."""
        snapshot = self.copy()
        contents = database_files.Contents(self.maxlen, snapshot.prefs, snapshot.segments.store)
        database_files.write(path, contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, trusted: bool = False) -> PrefDB:
        """Read either kind of file. Unless `trusted`, an old one may name only plain data."""
        contents = database_files.read(path, trusted)
        database = cls.__new__(cls)
        PrefDB.__init__(database, contents.maxlen)
        for entry in contents.prefs:
            database._record(*entry, contents.blobs)
        return database

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} of {self.maxlen:,} preferences, "
            f"{len(self.segments):,} segments>"
        )


PrefDB.__module__ = "replaymem.prefs"  # for pickles


def _checked_maxlen(maxlen: Any) -> Any:
    if not isinstance(maxlen, numbers.Real):
        raise TypeError(f"maxlen must be a number, got {maxlen!r}")
    if not float(maxlen) >= 0:
        raise ValueError(f"maxlen must not be negative, got {maxlen}")
    return maxlen


def _copy_pref(pref: Any) -> Any:
    flat = type(pref) is list and _IMMUTABLE.issuperset(map(type, pref))
    return pref.copy() if flat else copy.deepcopy(pref)
