"""A `PrefDB` on disk: the pickle-free format, and the old module's gzipped pickle."""

from __future__ import annotations

import collections
import gzip
import io
import numbers
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._files import old_pickle
from .._files.archive import ArchiveReader, ArchiveWriter
from .._files.identify import ForeignFileError, open_file
from .._files.versions import PREFERENCES
from .._os.atomic import replace_atomically
from . import values
from .segments import OLD_CLASSES, OLD_NAMES, OldCompressedDict, OldPrefDB, read_old


class Contents(NamedTuple):
    maxlen: float
    prefs: list[tuple[int, int, Any]]
    blobs: dict[int, bytes]


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    with replace_atomically(path) as file:
        (_write_old if os.fspath(path).endswith(".pkl.gz") else _write_new)(file, contents)


def read(path: str | os.PathLike[str], trusted: bool) -> Contents:
    with open_file(path, "a preference database") as file:
        if file.peek(2).startswith(b"\x1f\x8b"):
            with old_pickle.reading(Path(path)):
                return _read_old(gzip.GzipFile(fileobj=file), trusted)
        with ArchiveReader(file, os.fspath(path), PREFERENCES) as reader:
            contents = _read_new(reader)
    if not any(map(old_pickle.is_deflated, contents.blobs.values())):
        return contents
    # Format 1 can hold the replaced module's segments, if it was saved from that module's pickle.
    with old_pickle.reading(path):
        return _rekeyed(contents, trusted)


def _write_new(file: BinaryIO, contents: Contents) -> None:
    try:
        header = values.pack([contents.maxlen, [pref for _, _, pref in contents.prefs]])
        blobs = [header] + [
            values.pack(values.unpack_anything(blob)) if values.is_pickled(blob) else blob
            for blob in contents.blobs.values()
        ]
    except values.NotPlainError as error:
        raise ValueError(
            f"cannot save {error}: this format holds arrays, scalars, strings and plain "
            "containers of them. A name that ends in .pkl.gz gets a pickle instead"
        ) from None
    writer = ArchiveWriter(file, PREFERENCES)
    for name, array in {
        "pairs": np.array([pref[:2] for pref in contents.prefs], np.int64).reshape(-1, 2),
        "keys": np.array(list(contents.blobs), np.int64),
        "sizes": np.array(list(map(len, blobs)), np.int64),
    }.items():
        writer.add(name, np.int64, array.shape, [array])
    chunks = (np.frombuffer(blob, np.uint8) for blob in blobs)
    writer.add("values", np.uint8, (sum(map(len, blobs)),), chunks)
    writer.finish({"preferences": len(contents.prefs), "segments": len(contents.blobs)})


def _read_new(reader: ArchiveReader) -> Contents:
    count = reader.manifest["segments"]
    pairs = reader.array("pairs", np.int64, (reader.manifest["preferences"], 2)).tolist()
    keys = reader.array("keys", np.int64, (count,)).tolist()
    sizes = reader.array("sizes", np.int64, (count + 1,)).tolist()
    if min(sizes) < 0:
        raise ValueError("a size is negative")
    reader.check_as_read(joined := reader.member("values", np.uint8, (sum(sizes),)))
    header, *blobs = (joined.read(size).tobytes() for size in sizes)
    if any(map(values.is_pickled, blobs)):
        raise ValueError("it holds a pickle, which this format never does")
    maxlen, prefs = values.unpack(header)
    entries = [(*pair, pref) for pair, pref in zip(pairs, prefs, strict=True)]
    return _checked(maxlen, entries, dict(zip(keys, blobs, strict=True)))


def _checked(maxlen: Any, prefs: list[Any], blobs: dict[int, bytes]) -> Contents:
    if not (isinstance(maxlen, numbers.Real) and float(maxlen) >= 0):
        raise ValueError("its maxlen is not a count")
    if not all(key1 in blobs and key2 in blobs for key1, key2, _ in prefs):
        raise ValueError("a preference refers to a segment that is not there")
    return Contents(maxlen, prefs, blobs)  # type: ignore[arg-type]


def _write_old(file: BinaryIO, contents: Contents) -> None:
    def old_blob(blob: bytes) -> bytes:
        pickled = io.BytesIO()
        names = OLD_NAMES if values.is_pickled(blob) else {}  # plain data needs no old module
        old_pickle.dump(values.unpack_anything(blob), pickled, names)
        return zlib.compress(pickled.getbuffer())

    database, segments = OldPrefDB(), OldCompressedDict()
    vars(segments)["store"] = {key: old_blob(blob) for key, blob in contents.blobs.items()}
    vars(database).update(
        segments=segments,
        seg_refs=dict(collections.Counter(key for pref in contents.prefs for key in pref[:2])),
        prefs=contents.prefs,
        maxlen=contents.maxlen,
    )
    with gzip.GzipFile("", "wb", 1, file, mtime=0) as zipped:  # the segments are already small
        old_pickle.dump(database, zipped, OLD_NAMES)


def _read_old(file: gzip.GzipFile, trusted: bool) -> Contents:
    database = old_pickle.load(file, OLD_CLASSES, trusted)
    if type(database) is not OldPrefDB:
        raise ForeignFileError(f"it holds a pickled {type(database).__name__}, and no PrefDB")
    attributes = vars(database)
    contents = Contents(attributes["maxlen"], attributes["prefs"], attributes["segments"].store)
    return _rekeyed(contents, trusted, all_old=True)


def _rekeyed(old: Contents, trusted: bool, all_old: bool = False) -> Contents:
    """The old keys came from a hash that differs by process, so every segment gets a new one."""
    keys: dict[Any, int] = {}
    blobs: dict[int, bytes] = {}
    for old_key, blob in old.blobs.items():
        is_old = all_old or old_pickle.is_deflated(blob)
        segment = read_old(blob, trusted) if is_old else values.unpack(blob)
        keys[old_key] = values.content_key(segment)
        blobs.setdefault(keys[old_key], values.pack_anything(segment))
    prefs = [(keys.get(key1), keys.get(key2), pref) for key1, key2, pref in old.prefs]
    return _checked(old.maxlen, prefs, blobs)
