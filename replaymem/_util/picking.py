"""Reads the `fields` argument, which lists the parts of a step to copy."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

Path = tuple[Any, ...]
Picks = Literal[True] | list[bool]  # a whole field, or an entry for each leaf; empty for none

NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "extras")
_EVERYTHING: dict[str, Picks] = dict.fromkeys(NAMES, True)


class AsStored(NamedTuple):
    """A last entry of `fields`: `take` gives these JPEG fields undecoded, for `_add_copies`."""

    names: list[str]


class StoredState:
    """A state's frames as one buffer stores them, on their way to another."""

    def __init__(self, frames: list[bytes]) -> None:
        self.frames = frames


def pick(fields: Any, paths: Mapping[str, list[Path]]) -> dict[str, Picks]:
    """What to copy under each name. `paths` has the leaves of obs, action and extras."""
    if fields is None:
        return _EVERYTHING
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list such as ['obs'], got {reprlib.repr(fields)}")
    picks: dict[str, Picks] = {name: [] for name in NAMES}
    under: dict[str, dict[Path, list[int]]] = {}
    for entry in fields:
        name, *keys = entry if isinstance(entry, tuple | list) and entry else [entry]
        if not isinstance(name, str) or name not in NAMES:
            raise ValueError(
                f"fields holds {reprlib.repr(entry)}; each entry must be one of {list(NAMES)}, or "
                f"a path such as {_path_to(name, paths)}"
            )
        if not keys:
            picks[name] = True
            continue
        leaves = paths.get(name.removeprefix("next_"), [()])
        if name not in under:
            under[name] = _by_prefix(leaves)
        if not all(isinstance(key, str | int) for key in keys) or tuple(keys) not in under[name]:
            has = f"it has {reprlib.repr(leaves)}" if any(leaves) else "it has no parts"
            raise ValueError(f"{name} has nothing at {reprlib.repr(tuple(keys))}; {has}")
        if (earlier := picks[name]) is not True:
            picked = picks[name] = earlier or [False] * len(leaves)
            for number in under[name][tuple(keys)]:
                picked[number] = True
    return picks


def _path_to(key: Any, paths: Mapping[str, list[Path]]) -> Path:
    """The path that was probably meant by a bare key, or else an example."""
    meant = (
        (name, key)
        for name, leaves in paths.items()
        if isinstance(key, str) and (key,) in _by_prefix(leaves)
    )
    return next(meant, ("obs", "pixels"))


def _by_prefix(leaves: list[Path]) -> dict[Path, list[int]]:
    """The numbers of the leaves under each path."""
    found: dict[Path, list[int]] = {}
    for number, leaf in enumerate(leaves):
        for length in range(1, len(leaf) + 1):
            found.setdefault(leaf[:length], []).append(number)
    return found
