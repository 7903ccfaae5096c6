"""`PrefDB`: preferences between segments, each segment stored once and compressed."""

from __future__ import annotations

import collections
import copy
import numbers
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Draws
from .._util.coerce import to_count
from .._util.interrupts import holding, run_together
from .._util.pickling import set_attributes
from . import database_files, database_lock
from .batches import PrefBatch, stack_preferences
from .comparisons import to_soft_labels
from .segments import CONTENT_KEYS, CompressedDict
from .values import content_key, pack_anything

Seed = int | np.random.Generator | None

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
        """Add a preference between two segments, dropping the oldest past `maxlen`.

        `pref` is a pair of weights such as ``(1.0, 0.0)``, or the probability that `s1` is better,
        and is kept as given. A step may be a dict or a tuple of arrays. A field may be a tuple of
        fields, or a single number. A segment counts as long as its shortest array.
        """
        maxlen = _checked_maxlen(self.maxlen)
        keys = content_key(s1), content_key(s2)
        store = self.segments.store
        if isinstance(pref, list | np.ndarray):  # the caller may fill it again
            pref = pref.copy()
        blobs = {
            key: store.get(key) or pack_anything(segment)
            for key, segment in {keys[1]: s2, keys[0]: s1}.items()
        }
        self._add([(*keys, pref)], blobs, maxlen)

    def extend(self, clips: Any, pairs: ArrayLike, labels: ArrayLike) -> int:
        """Add a preference for each pair whose label is not NaN, and return how many that is.

        `pairs` has the shape ``(count, 2)``, and holds places or keys in `clips`. A label is the
        probability that the first clip is better. If anything is refused, nothing is added.
        """
        maxlen, labels = _checked_maxlen(self.maxlen), to_soft_labels("labels", labels)
        listed = np.asarray(pairs, object)
        if listed.shape != (len(labels), 2) and (listed.size or len(labels)):
            raise ValueError(f"pairs must have shape ({len(labels)}, 2), got {listed.shape}")
        kept = ~np.isnan(labels)
        chosen, keys, blobs = listed[kept].tolist(), {}, dict[int, bytes]()
        for place in dict.fromkeys(place for pair in chosen for place in pair):
            keys[place] = key = content_key(clip := _clip_at(clips, place))
            blobs[key] = blobs.get(key) or self.segments.store.get(key) or pack_anything(clip)
        rows = zip(chosen, labels[kept].tolist(), strict=True)
        self._add([(keys[a], keys[b], (label, 1 - label)) for (a, b), label in rows], blobs, maxlen)
        return len(chosen)

    def _add(
        self, prefs: list[tuple[int, int, Any]], blobs: dict[int, bytes], maxlen: float
    ) -> None:
        keys = [key for pref in prefs for key in pref[:2]]
        with holding(database_lock.lock):
            try:
                self._apply((self.prefs.extend, prefs), keys, 1, blobs)
                self._trim(maxlen)
            except KeyboardInterrupt:
                self._trim(maxlen)
                raise
        database_lock.announce()

    def _trim(self, maxlen: float) -> None:
        while len(self.prefs) > maxlen:
            self.del_first()

    def _apply(
        self, change: tuple[Any, ...], keys: Iterable[int], uses: int, blobs: dict[int, bytes]
    ) -> None:
        """Change `prefs`, and the counts and segments with it, so that no Ctrl-C comes between."""
        counts: dict[int, int] = {}
        for key in keys:
            counts[key] = counts.get(key, self.seg_refs.get(key, 0)) + uses
        store, steps = self.segments.store, [change, (self.seg_refs.update, counts)]
        steps += [(store.setdefault, key, blob) for key, blob in blobs.items()]
        for key in [key for key, count in counts.items() if count <= 0]:
            steps += [(self.seg_refs.pop, key), (store.pop, key, None)]
        run_together(*steps)

    def _fill(self, prefs: list[tuple[int, int, Any]], blobs: Mapping[int, bytes]) -> None:
        """Set the contents of a database that no other thread has seen."""
        self.prefs = prefs
        self.seg_refs = dict(collections.Counter(key for pref in prefs for key in pref[:2]))
        self.segments.store = {key: blobs[key] for key in self.seg_refs}

    def del_first(self) -> None:
        """Drop the oldest preference."""
        self.del_pref(0)

    def del_pref(self, n: int) -> None:
        """Drop the preference at index `n`, and any segment that is no longer used."""
        with holding(database_lock.lock):
            if not -len(self.prefs) <= operator.index(n) < len(self.prefs):
                raise IndexError(
                    f"there is no preference {n}: the database holds {len(self.prefs)}"
                )
            self._apply((self.prefs.pop, operator.index(n)), self.prefs[n][:2], -1, {})

    def __len__(self) -> int:
        return len(self.prefs)

    def copy(self) -> PrefDB:
        """An independent snapshot. It is quick, since the compressed segments are shared."""
        with holding(database_lock.lock):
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
        with holding(database_lock.lock):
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
        database._fill(contents.prefs, contents.blobs)
        return database

    def __setstate__(self, state: Any) -> None:
        """The replaced module's pickle gets new keys, as in `load`."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        set_attributes(self, attributes | slots)
        if keys := getattr(attributes.get("segments"), "__dict__", {}).pop(CONTENT_KEYS, None):
            blobs = {keys[key]: blob for key, blob in self.segments.store.items()}
            self._fill([(keys[one], keys[other], pref) for one, other, pref in self.prefs], blobs)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} of {self.maxlen:,} preferences, "
            f"{len(self.segments):,} segments>"
        )


def _checked_maxlen(maxlen: Any) -> Any:
    if not isinstance(maxlen, numbers.Real):
        raise TypeError(f"maxlen must be a number, got {maxlen!r}")
    if not float(maxlen) >= 0:
        raise ValueError(f"maxlen must not be negative, got {maxlen}")
    return maxlen


def _clip_at(clips: Any, place: Any) -> Any:
    if isinstance(clips, Mapping):
        if place not in clips:
            raise ValueError(f"pairs holds {place!r}, which is no key of clips")
        return clips[place]
    return clips[to_count("a place in pairs", place, most=len(clips) - 1)]


def _copy_pref(pref: Any) -> Any:
    flat = type(pref) is list and _IMMUTABLE.issuperset(map(type, pref))
    return pref.copy() if flat else copy.deepcopy(pref)
