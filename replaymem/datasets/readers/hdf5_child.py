"""The program that `hdf5` starts. It answers each line of JSON with one, and then any raw rows."""

from __future__ import annotations

import faulthandler
import json
import math
import signal
import sys
from collections.abc import Iterator
from typing import Any

_PATIENCE = 10  # seconds of the processor's time, so that a slow disk or a busy machine is no hang
_MAX_NESTING = 16
_MAX_NAMES = 10_000_000
_MAX_BAND_BYTES = 256 << 20


def _note_progress() -> None:
    """End this process, unless it is called again in time."""
    if sys.platform == "win32":  # which has no timer of the processor's time
        faulthandler.dump_traceback_later(6 * _PATIENCE, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE)


class _Reader:
    def __init__(self) -> None:
        import h5py

        self._h5py = h5py

    def open(self, path: str, most_bytes: int) -> None:
        def find_external(name: str, link: Any) -> str | None:
            _note_progress()
            return name if isinstance(link, self._h5py.ExternalLink) else None

        self._file, self._most_bytes = self._h5py.File(path, "r"), most_bytes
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
                found.append([name, *self._form(self._checked(array))])
        return found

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


def _serve() -> None:
    reader, out = _Reader(), sys.stdout.buffer
    for line in sys.stdin.buffer:
        method, *arguments = json.loads(line)
        _note_progress()
        try:
            succeeded, answer = True, getattr(reader, method)(*arguments)
        except Exception as error:
            succeeded, answer = False, str(error) or repr(error)
        faulthandler.cancel_dump_traceback_later()  # the parent may take its time
        has_rows = isinstance(answer, memoryview)
        out.write(json.dumps([succeeded, len(answer) if has_rows else answer]).encode() + b"\n")
        out.write(answer if has_rows else b"")
        out.flush()


if __name__ == "__main__":
    _serve()
