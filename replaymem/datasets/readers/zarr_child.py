"""The half of `zarr_store` that runs in the child.

The library is given an array only once its codecs are known to run no code, and a chunk only once
it is known to be there: it takes a missing one for fill values, and Blosc reads on past a cut.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_ENDS = "meta/episode_ends"
_DESCRIPTIONS = {"zarr.json": 3, ".zarray": 2}
_CODECS = {
    "blosc", "zstd", "zlib", "gzip", "bz2", "lzma", "lz4", "delta", "shuffle", "quantize",
    "fixedscaleoffset", "bitround", "packbits", "bytes", "transpose", "crc32c", "sharding_indexed",
}  # fmt: skip
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ["jpegxl", "jpeg2k", "jpeg", "png", "webp"]}
_NUMBERS = re.compile(r"[<>|][biufc]\d\d?|bool|(u?int|float|complex)\d{1,3}")
_MAX_DESCRIPTION_BYTES = 16 << 20
_MAX_CHUNK_BYTES = 4 << 30
_MAX_BAND_BYTES = 256 << 20
_POINTER_BYTES = 200
_AGAIN = "download it again"


class _Form(NamedTuple):
    version: int
    shape: list[int]
    chunks: list[int]
    dtype: np.dtype[Any]
    codecs: list[str]
    """From the outermost in."""
    prefix: list[str]
    separator: str


class Reader:
    def __init__(self, note_progress: Callable[[], None], path: str, fills: bool) -> None:
        import zarr

        self._zarr, self._note_progress, self._fills = zarr, note_progress, fills
        self._is_old = zarr.__version__.startswith("2.")
        self._forms: dict[str, _Form] = {}
        self._arrays: dict[str, Any] = {}
        self._path, self._top = Path(path), ""
        if self._path.is_dir():
            self._zip = None
            local = zarr.storage.DirectoryStore if self._is_old else zarr.storage.LocalStore
            self._store = local(path)
        else:
            self._zip, self._store = zipfile.ZipFile(path), zarr.storage.ZipStore(path, mode="r")
            tops = (name.partition(f"{_ENDS}/") for name in self._zip.namelist())
            self._top = min((top for top, found, _ in tops if found), key=len, default="")

    def arrays(self, most: int) -> list[Any]:
        """Each one's name, shape and dtype, and the rows to read at once."""
        found = []
        for name, description in sorted(self._described(most).items()):
            if (form := self._form(name, description)) is None:
                continue
            if form.dtype.hasobject or not form.shape:
                found.append([name, form.shape, "O", 1])
                continue
            self._forms[name] = form
            size = form.dtype.itemsize * math.prod(form.shape[1:]) or 1
            grain = max(min(form.chunks[0], _MAX_BAND_BYTES // size), 1)
            found.append([name, form.shape, form.dtype.str, grain])
        return found

    def _described(self, most: int) -> dict[str, str]:
        """For each array or group, the name of the file that describes it."""
        found: dict[str, str] = {}
        folders = set()
        for key in self._keys():
            name, _, file = key.rpartition("/")
            is_wanted = (name.startswith("data/") or name == _ENDS) and "/." not in name
            if is_wanted and file in _DESCRIPTIONS and found.get(name) != "zarr.json":
                found[name] = file
            elif is_wanted and re.fullmatch(r"[\d.]+", file):
                folders.add(re.sub(r"(/c)?(/\d+)*$", "", name))
            if len(found) > most:
                raise ValueError(f"it passes the limit of {most:,} arrays")
        for name in sorted(folders):
            if not any(f"{name}/".startswith(f"{other}/") for other in found) and not any(
                other.startswith(f"{name}/") for other in found
            ):
                raise ValueError(f"{name}/.zarray is missing; copy the hidden files too")
        return found

    def _keys(self) -> Iterator[str]:
        if self._zip is not None:
            names = self._zip.namelist()
            yield from (key.removeprefix(self._top) for key in names if key.startswith(self._top))
            return
        for folder, inner, files in itertools.chain(
            *(os.walk(self._path / name) for name in ["data", "meta"])
        ):
            self._note_progress()
            name = Path(folder).relative_to(self._path).as_posix()
            if ".zarray" in files:
                inner[:], files = [], [file for file in files if file in _DESCRIPTIONS]
            yield from (f"{name}/{file}" for file in files)

    def _form(self, name: str, file: str) -> _Form | None:
        """None for a group."""
        text = self._start(key := f"{name}/{file}", _MAX_DESCRIPTION_BYTES)
        _refuse_pointer(key, text)
        try:
            form = _parsed(json.loads(text), _DESCRIPTIONS[file])
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{key} is damaged ({error!r}); {_AGAIN}") from error
        if form is None or form.dtype.hasobject:
            return form
        if unknown := sorted(set(form.codecs) - _CODECS - _IMAGE_CODECS):
            raise ValueError(
                f"{name} needs the codec {unknown[0]!r}, which is not among those known to be "
                "safe; write it again with Blosc or zstd"
            )
        sizes = math.prod(form.chunks), math.prod(form.shape[1:])
        if max(sizes) * form.dtype.itemsize > _MAX_CHUNK_BYTES:
            raise ValueError(
                f"a row or chunk of {name} passes the limit of {_MAX_CHUNK_BYTES:,} bytes"
            )
        return form

    def _size(self, key: str) -> int | None:
        try:
            if self._zip is None:
                return (self._path / key).stat().st_size
            return self._zip.getinfo(self._top + key).file_size
        except (FileNotFoundError, KeyError):
            return None

    def _start(self, key: str, count: int) -> bytes:
        opened = (
            (self._path / key).open("rb") if self._zip is None else self._zip.open(self._top + key)
        )
        with opened as file:
            return file.read(count)

    def _chunks(self, name: str, start: int, stop: int) -> Iterator[tuple[str, tuple[slice, ...]]]:
        """The key and the place of each that holds some of these rows."""
        form = self._forms[name]
        counts = [-(-size // step) for size, step in zip(form.shape, form.chunks, strict=True)]
        for band in range(start // form.chunks[0], -(-stop // form.chunks[0])):
            for number in range(math.prod(counts[1:])):
                index = [band, *map(int, np.unravel_index(number, counts[1:] or 1))][: len(counts)]
                key = form.separator.join([*form.prefix, *map(str, index)])
                steps = zip(index, form.chunks, strict=True)
                yield f"{name}/{key}", tuple(slice(n * size, (n + 1) * size) for n, size in steps)

    def check(self, name: str, start: int, stop: int) -> None:
        is_blosc = self._forms[name].codecs[:1] == ["blosc"]
        for key, _ in self._chunks(name, start, stop):
            if (size := self._size(key)) is None and self._fills:
                continue
            if size is None:
                raise ValueError(
                    f"the chunk {key} is missing; {_AGAIN}. If the store is whole, and its writer "
                    "left out chunks that hold only the fill value, as zarr 3 does, pass "
                    "missing_chunks='fill' (or --missing-chunks fill)"
                )
            self._note_progress()
            if size > 2 * _MAX_CHUNK_BYTES:
                raise ValueError(f"the chunk {key} claims {size:,} bytes")
            head = self._start(key, 32) if is_blosc or size < _POINTER_BYTES else b""
            _refuse_pointer(key, head)
            if not size or (is_blosc and int.from_bytes(head[12:16], "little") != max(size, 16)):
                raise ValueError(f"the chunk {key} is damaged or cut short; {_AGAIN}")

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            form = self._forms[name]
            if self._is_old and form.version == 3:
                raise ValueError("it is in zarr's format 3, which needs Python 3.11 and zarr 3")
            for codec in _IMAGE_CODECS.intersection(form.codecs):
                import imagecodecs.numcodecs

                imagecodecs.numcodecs.register_codecs([codec], verbose=False)
            version = {} if self._is_old else {"zarr_format": form.version}
            self._arrays[name] = self._zarr.open_array(
                store=self._store, mode="r", path=self._top + name, **version
            )
        return self._arrays[name]

    def _read(self, name: str, start: int, stop: int) -> Any:
        array = self._array(name)
        try:
            return np.ascontiguousarray(array[start:stop], self._forms[name].dtype)
        except Exception:
            for key, place in self._chunks(name, start, stop):
                try:
                    array[place]
                except Exception as error:
                    raise ValueError(f"the chunk {key} is damaged ({error}); {_AGAIN}") from error
            raise

    def rows(self, name: str, start: int, stop: int) -> memoryview:
        self.check(name, start, stop)
        return memoryview(self._read(name, start, stop).reshape(-1).view("u1"))

    def rows_as_uint8(self, name: str, start: int, stop: int) -> memoryview:
        self.check(name, start, stop)
        return memoryview(self._read(name, start, stop).reshape(-1).astype("u1"))

    def fits_uint8(self, name: str, start: int, stop: int) -> bool:
        """Rows that cannot be read have no say, since they are refused if they are wanted."""
        try:
            self.check(name, start, stop)
        except ValueError:
            return True
        values = self._read(name, start, stop)
        return bool((values.astype("u1") == values).all())


def _refuse_pointer(key: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{key} is a Git LFS pointer; fetch the file with `git lfs pull`")


def _parsed(about: dict[str, Any], version: int) -> _Form | None:
    if version == 2:
        code, chunks, prefix = about["dtype"], about["chunks"], []
        codecs = [each["id"] for each in [about["compressor"], *(about["filters"] or [])] if each]
        separator = about.get("dimension_separator") or "."
    elif about["node_type"] == "group":
        return None
    else:
        code, chunks = about["data_type"], about["chunk_grid"]["configuration"]["chunk_shape"]
        codecs, keys = list(_named_codecs(about["codecs"])), about["chunk_key_encoding"]
        prefix = ["c"] if keys["name"] == "default" else []
        separator = keys.get("configuration", {}).get("separator", "/" if prefix else ".")
    shape = about["shape"]
    if not all(type(size) is int and 0 <= size < 1 << 62 for size in [*shape, *chunks]):
        raise ValueError("a size is no whole number")
    if len(shape) != len(chunks) or 0 in chunks or separator not in (".", "/"):
        raise ValueError("its chunks do not fit its shape")
    dtype = np.dtype(code if isinstance(code, str) and _NUMBERS.fullmatch(code) else object)
    return _Form(version, shape, chunks, dtype, list(map(str, codecs)), prefix, separator)


def _named_codecs(codecs: list[Any]) -> Iterator[str]:
    for codec in reversed(codecs):
        yield codec["name"].removeprefix("numcodecs.")
        settings = codec.get("configuration", {})
        if "id" in settings:  # it would take the place of the name
            yield settings["id"]
        yield from _named_codecs(settings.get("codecs", []) + settings.get("index_codecs", []))
