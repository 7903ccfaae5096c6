"""The half of `hdf5` that runs in the child."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

_MAX_NESTING = 16
_MAX_NAMES = 10_000_000
_MAX_BAND_BYTES = 256 << 20


class Reader:
    def __init__(self, note_progress: Callable[[], None], path: str, most_bytes: int) -> None:
        import h5py

        def find_external(name: str, link: Any) -> str | None:
            note_progress()
            return name if isinstance(link, h5py.ExternalLink) else None

        try:
            self._h5py, self._file, self._most_bytes = h5py, h5py.File(path, "r"), most_bytes
        except OSError as error:
            if error.errno:  # such as a lock that its writer holds
                raise
            raise ValueError(f"it is cut short or damaged ({error}); download it again") from error
        if name := self._file.visititems_links(find_external):
            raise ValueError(f"{name} is a link to another file, and those are not followed")

    def names(self, group: str) -> list[str]:
        found = self._file[group] if group in self._file else None  # noqa: SIM401
        return list(map(str, found)) if isinstance(found, self._h5py.Group) else []

    def is_array(self, name: str) -> bool:
        return isinstance(self._file[name], self._h5py.Dataset)

    def attributes(self, group: str) -> dict[str, Any]:
        held = self._file[group].attrs

        def number(name: str) -> Any:
            form = held.get_id(name)
            is_number = form.shape in [(), (1,)] and form.dtype.char in "?bBhHiIlLqQefd"
            return held[name].item() if is_number else None

        return {str(name): number(name) for name in held}

    def texts(self, name: str) -> list[str]:
        array = self._checked(self._file[name])
        if array.size > _MAX_NAMES or array.nbytes > self._most_bytes:
            raise ValueError(f"{name} claims {array.size:,} names, which is too many")
        return list(array.asstr()[:].flat) if array.size else []

    def arrays(self, group: str, most: int) -> list[Any]:
        found = []
        for count, (name, array) in enumerate(self._walk(self._file[group], ())):
            if count == most:
                raise ValueError(f"{group} passes the limit of {most:,} arrays and groups")
            if isinstance(array, self._h5py.Dataset):
                found.append([name, self._offset(self._checked(array)), *self._form(array)])
        return found

    def _offset(self, array: Any) -> int | None:
        """Where its bytes begin, if they lie in one piece and just as NumPy would hold them."""
        offset: int | None = array.id.get_offset()
        is_plain = (
            offset is not None
            and array.dtype.kind in "biufc"
            and array.id.get_storage_size() == array.nbytes
            and array.id.get_type() == self._h5py.h5t.py_create(array.dtype)
        )
        return offset if is_plain else None

    def _form(self, array: Any) -> tuple[Any, str, int]:
        """Its shape and dtype, and the rows to read at once so that no chunk is unpacked twice."""
        shape, grain = array.shape or (), array.chunks[0] if array.chunks else 1
        fitting = _MAX_BAND_BYTES // (array.dtype.itemsize * math.prod(shape[1:]) or 1)
        code = array.dtype.str if array.dtype.kind in "biufc" else "O"
        return shape, code, max(min(grain, fitting), 1)

    def _walk(self, group: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if len(path) > _MAX_NESTING:
            raise ValueError(f"its groups pass the limit of {_MAX_NESTING} levels")
        for name in group if isinstance(group, self._h5py.Group) else []:
            yield "/".join([*path, name]), (part := group[name])
            yield from self._walk(part, (*path, name))

    def _checked(self, array: Any) -> Any:
        if array.external or array.is_virtual:
            raise ValueError(f"{array.name} lies in other files, and those are not read")
        if array.chunks and math.prod(array.chunks) * array.dtype.itemsize > self._most_bytes:
            raise ValueError(f"{array.name} claims chunks of {array.chunks}, which are too large")
        return array

    def rows(self, name: str, start: int, stop: int) -> memoryview:
        return memoryview(self._file[name][start:stop].reshape(-1).view("u1"))

    def row_as_bytes(self, name: str, row: int) -> memoryview:
        if (array := self._file[name]).dtype.itemsize > self._most_bytes:
            raise ValueError(f"{name} claims rows of {array.dtype.itemsize:,} bytes")
        value = array[row]
        return memoryview(value if isinstance(value, bytes) else value.tobytes())
