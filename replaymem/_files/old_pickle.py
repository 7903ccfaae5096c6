"""Reads the pickles that the replaced modules wrote, without running anything they name.

Allowing NumPy's own constructors would not be enough: they trust their arguments, and bad ones
crash the interpreter. So arrays and dtypes are built here, from checked parts.
"""

from __future__ import annotations

import collections
import contextlib
import io
import math
import pickle
import re
import struct
import sys
import tokenize
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from . import identify

MAX_BYTES = 16 << 30
MAX_VALUE_BYTES = 1 << 30
MAX_INSTRUCTIONS = 100_000_000
MAX_NESTING = 64
_MAX_KEY_PARTS = 1000
_MAX_LINE = 1 << 20
_MAX_REUSE = 64  # how many times over the parts of a pickle may be referred to, on average
_DTYPE_CODE = re.compile(r"[biufcOSU]\d{1,7}")
_HOW_TO_TRUST = (
    "; pass trusted=True or --trusted only if you would run a program from the same source"
)

_SYMPTOMS = (
    ArithmeticError, AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError,
    ValueError, pickle.UnpicklingError, struct.error, zlib.error,
    SyntaxError, tokenize.TokenError,  # from the header of an .npy file
)  # fmt: skip


class StandIn:
    """Stands in for an instance of an old class: just its attributes."""


class _NotAllowedError(Exception):
    pass


@contextlib.contextmanager
def reading(name: object, can_trust: bool = True) -> Iterator[None]:
    """Report whatever a bad file causes inside the block as a `ValueError` that names it."""
    try:
        yield
    except _NotAllowedError as error:
        advice = _HOW_TO_TRUST * can_trust
        raise ValueError(f"{name} names {error}, which is not allowed{advice}") from None
    except identify.ForeignFileError as error:
        raise identify.ForeignFileError(f"{name} is not the file expected: {error}") from None
    except _SYMPTOMS as error:
        kind = identify.identify(name) if isinstance(name, Path) else None
        if kind and kind.is_certain and kind not in (identify.PICKLE, identify.NPY):
            raise identify.foreign(name, kind, "the file expected") from None
        cause = "it is cut short" if isinstance(error, EOFError) else error
        raise ValueError(f"{name} is damaged, or is not the file expected: {cause}") from error


def load(file: Any, classes: Mapping[str, type], trusted: bool) -> Any:
    """Unpickle a stream, inside `reading`. `classes` maps "module.Name" to stand-ins."""
    if trusted:
        value = _TrustingUnpickler(file, classes).load()
    else:
        unpickler = CheckingUnpickler(file, classes)
        value = unpickler.load()
        _check_expansion(value, set(classes.values()), unpickler.source.instructions)
    file.read(1)  # a compressed stream checks its checksum only on reaching its end
    return value


def is_deflated(blob: bytes) -> bool:
    """Whether it is one whole zlib stream. Its checksum rules out any other bytes."""
    try:
        return blob[:1] == b"x" and bool(inflate(blob, False))
    except (EOFError, zlib.error):
        return False
    except ValueError:  # it is, and a large one
        return True


def inflate(blob: bytes, trusted: bool) -> io.BytesIO:
    """The contents of a nested zlib stream."""
    stream = zlib.decompressobj()
    data = stream.decompress(blob, 0 if trusted else MAX_VALUE_BYTES // 4)
    if stream.unconsumed_tail:
        raise ValueError(f"a segment expands past the limit of {MAX_VALUE_BYTES // 4:,} bytes")
    if not stream.eof:
        raise EOFError
    return io.BytesIO(data)


def dump(value: Any, file: Any, names: Mapping[type, str]) -> None:
    """Pickle for the old programs: with NumPy 1's module names, and classes renamed.

    The C pickler cannot rename, so the names are written first and it refers back to them.
    """
    paths: dict[Any, str] = {
        np.empty(0).__reduce__()[0]: "numpy.core.multiarray._reconstruct",
        np.float32().__reduce__()[0]: "numpy.core.multiarray.scalar",
        **names,
    }
    file.write(pickle.PROTO + b"\x04")
    for path in paths.values():
        line = "{}\n{}\n".format(*path.rsplit(".", 1))
        file.write(pickle.GLOBAL + line.encode() + pickle.MEMOIZE + pickle.POP)
    pickler = pickle.Pickler(file, protocol=4)
    pickler.memo = {id(named): (index, named) for index, named in enumerate(paths)}
    pickler.dump(value)


class _TrustingUnpickler(pickle.Unpickler):
    def __init__(self, file: Any, classes: Mapping[str, type]) -> None:
        super().__init__(file, encoding="latin1")
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # for numpy.core
            return self._classes.get(f"{module}.{name}") or super().find_class(module, name)


class _MeteredSource:
    def __init__(self, file: Any) -> None:
        self._file, self._total, self.instructions = file, 0, 0

    def read(self, size: int) -> bytes:
        self._total += size
        if not 0 <= size <= MAX_VALUE_BYTES or self._total > MAX_BYTES:
            raise ValueError(
                f"it expands past the limits of {MAX_VALUE_BYTES:,} bytes a value "
                f"and {MAX_BYTES:,} in all"
            )
        data: bytes = self._file.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def readline(self) -> bytes:
        line: bytes = self._file.readline(_MAX_LINE)
        self._total += len(line)
        if not line.endswith(b"\n"):
            raise ValueError(f"a line is cut short, or passes the limit of {_MAX_LINE:,} bytes")
        return line


def _checked_keys(keys: Iterable[Any]) -> list[Any]:
    """Hashing a deep or much-shared tuple would overflow the stack, or never end."""
    keys = list(keys)
    for key in keys:
        pending, parts = [key], 0
        while pending:
            part = pending.pop()
            if isinstance(part, tuple | frozenset):
                parts += len(part) + 1
                if parts > _MAX_KEY_PARTS:
                    raise ValueError(f"a key passes the limit of {_MAX_KEY_PARTS} parts")
                pending += part
    return keys


def _encode(text: str, encoding: str) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise _NotAllowedError("an encoding other than latin1")
    return str.encode(text, "latin1")


def _as_bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError("bytes were expected")
    return _encode(data, encoding) if isinstance(data, str) else bytes(data)


def _listed(items: Any) -> Any:
    if not isinstance(items, list | tuple):
        raise TypeError("a list was expected")
    return items


def _check_text(array: Any) -> None:
    if array.dtype.kind == "U":
        codes = np.frombuffer(array.tobytes(), array.dtype.str[0] + "u4")
        if codes.max(initial=0) > sys.maxunicode:
            raise ValueError("an array of text holds a character that does not exist")


def _ordered_dict(items: Any = ()) -> Any:
    _checked_keys(key for key, _ in _listed(items))
    return collections.OrderedDict(items)


_BUILTINS: dict[str, Callable[..., Any]] = {
    "set": lambda items=(): set(_checked_keys(_listed(items))),
    "frozenset": lambda items=(): frozenset(_checked_keys(_listed(items))),
    "bytes": _as_bytes,
    "bytearray": lambda *arguments: bytearray(_as_bytes(*arguments)),
    "complex": lambda real, imaginary: complex(real, imaginary),
    "object": lambda: None,  # only ever an argument of copyreg._reconstructor
}


class CheckingUnpickler(pickle._Unpickler):
    """The pure-Python unpickler, since only it lets each instruction be checked."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: Any, classes: Mapping[str, type]) -> None:
        self.source = _MeteredSource(file)
        super().__init__(self.source, encoding="latin1")
        self._classes = classes
        self._unfinished: dict[int, Any] = {}  # arrays and dtypes that await their state
        self._allowed: dict[str, Any] = {
            **classes,
            **{f"{m}.{n}": f for m in ["builtins", "__builtin__"] for n, f in _BUILTINS.items()},
            "collections.deque": lambda items=(), most=None: collections.deque(
                _listed(items), most
            ),
            "collections.OrderedDict": _ordered_dict,
            "_codecs.encode": _encode,
            "copy_reg._reconstructor": self._new_instance,
            "copyreg._reconstructor": self._new_instance,
            "numpy.dtype": self._new_dtype,
            "numpy.ndarray": None,  # only ever an argument of _reconstruct
        }
        for core in ["numpy.core", "numpy._core"]:
            self._allowed[f"{core}.multiarray._reconstruct"] = self._new_array
            self._allowed[f"{core}.multiarray.scalar"] = self._scalar
            self._allowed[f"{core}.numeric._frombuffer"] = self._from_buffer

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            raise _NotAllowedError(f"{module}.{name}")
        return self._allowed[f"{module}.{name}"]

    def _new_instance(self, kind: Any, base: Any, state: Any) -> Any:
        if kind not in self._classes.values():
            raise TypeError("a class was expected")
        return object.__new__(kind)

    def _new_dtype(self, code: Any, *unused: Any) -> Any:
        if not (isinstance(code, str) and _DTYPE_CODE.fullmatch(code)):
            raise _NotAllowedError(f"the dtype {code[:20] if isinstance(code, str) else None}")
        dtype = np.dtype(code[0] if code[0] == "O" else code, copy=True)
        return self._unfinished.setdefault(id(dtype), dtype)

    def _new_array(self, *unused: Any) -> Any:
        array = np.empty(0, np.int8)
        return self._unfinished.setdefault(id(array), array)

    def _finished(self, dtype: Any) -> np.dtype[Any]:
        if not isinstance(dtype, np.dtype) or id(dtype) in self._unfinished:
            raise TypeError("a dtype was expected")
        return dtype

    def _scalar(self, dtype: Any, data: Any) -> Any:
        if self._finished(dtype).itemsize == 0:
            return dtype.type()
        return self._from_buffer(data, dtype, (), "C")[()]

    def _from_buffer(self, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
        values = np.frombuffer(_as_bytes(data), self._finished(dtype))
        _check_text(values)
        if axes is not None:
            return values.reshape(shape).transpose(axes).copy()
        return values.reshape(shape, order=order).copy(order)

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) in self._classes.values():
            vars(target).update({str.__str__(name): value for name, value in state.items()})
        elif isinstance(target, collections.OrderedDict) and not state:
            return
        elif self._unfinished.pop(id(target), None) is None:
            raise TypeError(f"it sets the state of a {type(target).__name__}")
        elif isinstance(target, np.dtype):
            ordered = target.newbyteorder(">" if state[1] == ">" else "<")
            target.__setstate__(ordered.__reduce__()[2])  # type: ignore[attr-defined]
        else:
            self._fill_array(target, *state)

    def _fill_array(
        self, array: Any, version: Any, shape: Any, dtype: Any, fortran: Any, data: Any
    ) -> None:
        if len(shape) > 32 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError("an array has an impossible shape")
        count = math.prod(shape)
        if self._finished(dtype).hasobject:
            data, expected = list(_listed(data)), count
        else:
            data, expected = _as_bytes(data), count * dtype.itemsize
        if len(data) != expected or dtype.itemsize == 0:
            raise ValueError("an array's data does not match its shape")
        array.__setstate__((1, tuple(shape), dtype, bool(fortran), data))
        _check_text(array)

    def _read_bytearray(self) -> None:
        # The standard one allocates what the file claims before reading it.
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _read_bytearray


def guard(load_one: Callable[[Any], None], keys: slice | None = None) -> Callable[[Any], None]:
    def guarded(unpickler: CheckingUnpickler) -> None:
        unpickler.source.instructions += 1
        if unpickler.source.instructions > MAX_INSTRUCTIONS:
            raise ValueError(f"it passes the limit of {MAX_INSTRUCTIONS:,} instructions")
        if keys is not None:
            _checked_keys(unpickler.stack[keys])
        load_one(unpickler)

    return guarded


# Where on the stack the instructions that hash have their keys.
_KEYS = {
    pickle.SETITEM[0]: slice(-2, -1),
    pickle.SETITEMS[0]: slice(None, None, 2),
    pickle.DICT[0]: slice(None, None, 2),
    pickle.ADDITEMS[0]: slice(None),
    pickle.FROZENSET[0]: slice(None),
}
CheckingUnpickler.dispatch = {
    code: guard(load_one, _KEYS.get(code)) for code, load_one in CheckingUnpickler.dispatch.items()
}


def _check_expansion(root: Any, classes: set[type], instructions: int) -> None:
    """Refuse what would take for ever to walk: loops, deep nesting, or endless reuse."""
    sizes: dict[int, int] = {}

    def size(value: Any, depth: int) -> int:
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            parts: Iterable[Any] = value
        elif isinstance(value, dict):
            parts = value.values()
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            parts = value.flat
        elif type(value) in classes:
            parts = vars(value).values()
        else:
            return 1
        if depth > MAX_NESTING:
            raise ValueError(f"it passes the limit of {MAX_NESTING} levels of nesting")
        if id(value) not in sizes:
            sizes[id(value)] = 1 + sum(size(part, depth + 1) for part in parts)
        return sizes[id(value)]

    if size(root, 0) > _MAX_REUSE * instructions + 1_000_000:
        raise ValueError(f"it expands past the limit of {_MAX_REUSE} times its size, by reuse")
