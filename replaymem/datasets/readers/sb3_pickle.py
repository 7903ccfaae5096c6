"""Reads the attributes of a pickled Stable-Baselines3 buffer, and leaves its arrays in the file."""

from __future__ import annotations

import functools
import math
import pickle
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from ..._files import old_pickle
from ..._util.pickling import CONTENTS
from .columns import LazyArray, in_stream

_INERT_MODULES = (
    "stable_baselines3.", "gymnasium.spaces.", "gym.spaces.", "gym.utils.seeding.", "numpy.random.",
    "replaymem.",
)  # fmt: skip
_LARGE_BYTES = 64 << 10  # Python writes these outside its frames


class _Inert:
    """Stands in for a buffer, a space, a device or a random generator, or for what makes one."""

    def __init__(self, *unused: Any, **unused_options: Any) -> None:
        pass


class _Span(NamedTuple):
    offset: int
    size: int


class _Unpickler(old_pickle.CheckingUnpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(old_pickle.CheckingUnpickler.dispatch)
    _unframer: Any

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, {"torch.device": _Inert})
        self._file, self._path = file, path

    def find_class(self, module: str, name: str) -> Any:
        is_inert = f"{module}.".startswith(_INERT_MODULES) or name.endswith("ReplayBuffer")
        return _Inert if is_inert else super().find_class(module, name)

    def _read_bytes(self, width: int) -> None:
        size, frame = int.from_bytes(self.read(width), "little"), self._unframer.current_frame
        if size < _LARGE_BYTES or frame is not None:
            self.stack.append(self.read(size))
            return
        self.stack.append(span := _Span(self._file.tell(), size))
        if sum(span) > self._path.stat().st_size:
            raise EOFError
        self._file.seek(sum(span))

    def _column(self, span: _Span, dtype: Any, shape: Any, by_column: bool) -> LazyArray:
        are_lengths = all(type(length) is int and length > 0 for length in shape)
        if not are_lengths or math.prod(shape) * self._finished(dtype).itemsize != span.size:
            raise ValueError("an array's data does not match its shape")
        return in_stream(str(self._path), self._file, span.offset, tuple(shape), dtype, by_column)

    def _from_buffer(self, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
        if isinstance(data, _Span) and axes is None:
            return self._column(data, dtype, shape, order == "F")
        return super()._from_buffer(data, dtype, shape, order, axes)

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, _Inert) and not isinstance(state, dict):
            self.stack.pop()
        elif isinstance(target, np.ndarray) and isinstance(state[-1], _Span):
            _, shape, dtype, by_column, span = state
            self.stack[-2:] = [self._column(span, dtype, shape, bool(by_column))]
        else:
            super()._build()

    dispatch[pickle.BUILD[0]] = old_pickle.guard(_build)
    dispatch[pickle.READONLY_BUFFER[0]] = old_pickle.guard(lambda unpickler: None)


for _code, _width in [(pickle.BINBYTES, 4), (pickle.BINBYTES8, 8), (pickle.BYTEARRAY8, 8)]:
    _reader = functools.partial(_Unpickler._read_bytes, width=_width)
    _Unpickler.dispatch[_code[0]] = old_pickle.guard(_reader)


def read_attributes(file: IO[bytes], path: Path) -> dict[str, Any]:
    """Large arrays come as columns, which need the file to stay open."""
    with old_pickle.reading(str(path), can_trust=False):
        found = _Unpickler(file, path).load()
        if not isinstance(found, _Inert):
            raise ValueError(f"it holds a {type(found).__name__}, and no replay buffer")
        inner: Any = getattr(found, "_buffer", None)  # that of replaymem's own class
        if isinstance(checkpoint := getattr(inner, CONTENTS, b""), _Span):
            file.seek(checkpoint.offset)
            setattr(inner, CONTENTS, file.read(checkpoint.size))
        elif not isinstance(checkpoint, bytes):
            raise ValueError("its buffer holds no checkpoint")
    return vars(found)
