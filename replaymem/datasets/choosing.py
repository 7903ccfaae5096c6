"""Takes the episodes and the keys that a load asks for out of its tables."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._files.identify import listed
from .._util.coerce import brief, to_count
from .._util.nested import paths_of
from .endings import last_rows
from .readers.columns import holds_text, texts_in
from .table import Table, Tables, steps_of


def chosen_episodes(name: str, episodes: Any, available: Collection[int]) -> list[int]:
    """In rising order. None stands for all."""
    if episodes is None:
        return sorted(available)
    if not np.iterable(episodes) or isinstance(episodes, str | bytes | Mapping):
        raise TypeError(f"episodes must be a list of episodes' numbers, got {brief(episodes)}")
    chosen = set()
    for each in episodes:
        if (number := to_count("each of episodes", each, 0)) not in available:
            span = f", from {min(available)} to {max(available)}" if available else ""
            raise ValueError(f"{name} has no episode {number}; it has {len(available):,}{span}")
        chosen.add(number)
    if not chosen:
        raise ValueError("episodes must name at least one episode")
    return sorted(chosen)


def with_episodes(
    name: str, tables: Tables, episodes: Any, fields: Any, tolerance: float | None
) -> Tables:
    """A table for each chosen episode. They are numbered from 0, in the order of their rows."""
    stops = [last_rows(table, fields, tolerance) + 1 for table in tables()]
    chosen = set(chosen_episodes(name, episodes, range(sum(map(len, stops)))))

    def parts() -> Iterator[Table]:
        numbers = itertools.count()
        for table, bounds in zip(tables(), stops, strict=True):
            for start, stop in itertools.pairwise([0, *bounds.tolist()]):
                if (number := next(numbers)) in chosen:
                    yield table if len(bounds) == 1 else _part(table, number, start, stop)

    return parts


def _part(table: Table, number: int, start: int, stop: int) -> Table:
    part = steps_of(table, start, stop, None if stop == table.rows else stop)
    return dataclasses.replace(part, name=f"episode {number} of {table.name}")


def to_keys(keys: Any) -> list[str]:
    given = [keys] if isinstance(keys, str) else list(keys) if np.iterable(keys) else []
    if not given or not all(isinstance(key, str) for key in given):
        raise TypeError(f"keys must be a list of one or more names, got {brief(keys)}")
    return given


def chosen_keys(name: str, keys: list[str], *groups: Collection[str]) -> list[list[str]]:
    """Of each group of paths, those that `keys` names, or all if it names none of them."""
    every = list(itertools.chain(*groups))
    for key in keys:
        if key != "action" and not _named([key], every):
            raise ValueError(f"{name} has no key {key!r}, only {listed(every, 40)}")
    return [_named(keys, paths) or list(paths) for paths in groups]


def _named(keys: list[str], paths: Iterable[str]) -> list[str]:
    return [path for path in paths if any(f"{path}/".startswith(f"{key}/") for key in keys)]


def with_keys(table: Table, keys: list[str]) -> Table:
    paths = {"/".join(map(str, path)): path for path in paths_of(table.obs) if path}
    observed, others = chosen_keys(table.name, keys, paths, table.extras)
    kept = [paths[name] for name in observed] or [()]
    named = _named(keys, others)
    extras = {p: _as_text(table.extras[p]) if p in named else table.extras[p] for p in others}
    next_obs = None if table.next_obs is None else _pruned(table.next_obs, kept)
    return dataclasses.replace(
        table, obs=_pruned(table.obs, kept), next_obs=next_obs, extras=extras
    )


def _pruned(nested: Any, paths: list[tuple[Any, ...]]) -> Any:
    if () in paths:
        return nested
    parts = {
        key: _pruned(nested[key], [path[1:] for path in paths if path[0] == key])
        for key in dict.fromkeys(path[0] for path in paths)
    }
    return parts if isinstance(nested, dict) else tuple(parts.values())


def _as_text(array: Any) -> Any:
    """A column of NumPy's strings is kept only if it is asked for, since `add` then needs it."""
    return texts_in(array) if holds_text(array) else array
