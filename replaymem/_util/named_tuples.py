"""Notes a named tuple's class as plain data, and finds the class again without running any code."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any

_known: dict[tuple[str, ...], Any] = {}


def note(kind: Any) -> list[str]:
    """Its module, its name, and its fields' names."""
    noted = getattr(kind, "_noted", (kind.__module__, kind.__qualname__, *kind._fields))
    _known[noted] = kind
    return list(noted)


def find(noted: list[str]) -> Any:
    """The class itself if this program has it, and otherwise one with the same names."""
    module, name, *fields = key = tuple(noted)
    found = _known.get(key) or getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    return found if is_tuple and getattr(found, "_fields", 0) == tuple(fields) else _stand_in(key)


@functools.cache
def _stand_in(noted: tuple[str, ...]) -> Any:
    name = noted[1].rpartition(".")[2]
    base = collections.namedtuple(name, noted[2:], rename=True)  # type: ignore[misc]
    members = {"_noted": noted, "__reduce__": lambda self: (_remake, (noted, tuple(self)))}
    return type(name, (base,), members)


def _remake(noted: list[str], parts: tuple[Any, ...]) -> Any:
    return find(noted)._make(parts)
