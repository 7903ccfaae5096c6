"""Reads the `fields` argument, which lists the parts of a step to copy."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

Path = tuple[Any, ...]
Picks = Literal[True] | list[bool]  # a whole field, or an entry for each leaf; empty for none

NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "extras")
_EVERYTHING: dict[str, Picks] = dict.fromkeys(NAMES, True)


def pick(fields: Any, paths: Mapping[str, list[Path]]) -> dict[str, Picks]:
    """What to copy under each name. `paths` has the leaves of obs, action and extras."""
    if fields is None:
        return _EVERYTHING
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list such as ['obs'], got {reprlib.repr(fields)}")
    picks: dict[str, Picks] = {name: [] for name in NAMES}
    for entry in fields:
        name, *keys = entry if isinstance(entry, tuple | list) and entry else [entry]
        if not isinstance(name, str) or name not in NAMES:
            raise ValueError(
                f"fields holds {reprlib.repr(entry)}; each entry must be one of {list(NAMES)}, or "
                "a path such as ('obs', 'pixels')"
            )
        if not keys:
            picks[name] = True
            continue
        under = leaves_under(name, tuple(keys), paths.get(name.removeprefix("next_"), [()]))
        if (earlier := picks[name]) is not True:
            picks[name] = [a or b for a, b in zip(under, earlier or under, strict=True)]
    return picks


def leaves_under(name: str, keys: Path, leaves: list[Path]) -> list[bool]:
    """Which leaves of the field `name` lie under a path, of which there must be one."""
    is_plain = all(isinstance(key, str | int) for key in keys)
    under = [is_plain and leaf[: len(keys)] == keys for leaf in leaves]
    if not any(under):
        has = f"it has {reprlib.repr(leaves)}" if any(leaves) else "it has no parts"
        raise ValueError(f"{name} has nothing at {reprlib.repr(keys)}; {has}")
    return under
