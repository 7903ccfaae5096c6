"""Notes a named tuple's class as plain data, and finds the class again without running any code."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any

_known: dict[tuple[str, ...], Any] = {}


def note(kind: Any) -> list[str]:
    """Its module, its name, and its fields' names."""
    if not hasattr(kind, "_noted"):
        _known[noted := (kind.__module__, kind.__qualname__, *kind._fields)] = kind
        return list(noted)
    return list(kind._noted)


def find(noted: list[str]) -> Any:
    """The class itself if a pickle could name it, and otherwise one that stands in for it."""
    module, name, *fields = key = tuple(noted)
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == tuple(fields):
        return found
    return _stand_in(key, _known.get(key))


@functools.cache
def _stand_in(noted: tuple[str, ...], local: Any) -> Any:
    name = noted[1].rpartition(".")[2]
    base = local or collections.namedtuple(name, noted[2:], rename=True)
    members = {"_noted": noted, "__reduce__": lambda self: (_remake, (noted, tuple(self)))}
    return type(name, (base,), members)


def _remake(noted: list[str], parts: tuple[Any, ...]) -> Any:
    return find(noted)._make(parts)
