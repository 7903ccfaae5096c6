"""`Table`: consecutive steps as a file has them, which is what every layout is turned into."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from .._util.nested import leaves, map_arrays
from .readers.columns import LazyArray, holds_rows, holds_text, nest, rows_of


@dataclasses.dataclass
class Table:
    """Its arrays are only sliced, so they may lie in a file. Its end is an episode's end.

    Without `next_obs`, a step leads to the following row's `obs`, and `obs` may have a last row
    more, for the final state. The rows of several `envs` take turns.
    """

    name: str
    obs: Any
    action: Any
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    next_obs: Any = None
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """By their paths, with slashes. Those that have no numbers for each step are left out."""
    envs: int = 1
    needless: Collection[str] = ()
    """The extras that say nothing new here, and are kept only if another table needs them."""
    has_dummy_ends: bool = False
    """Whether a truncated row is no step, and is there only for its observation."""
    goes_on: Any = None
    """Flags for the steps that do not end their episode by being terminated."""
    keeps_flags: bool = False
    """Whether a last step that has no flag stays so, and is not truncated."""
    marks_ends_alike: bool = False
    """Whether a step that met a time limit may be marked as terminated."""
    may_hide_resets: bool = False
    """Whether a reset at a time limit would leave no trace."""
    is_headless: bool = False
    """Whether each environment's first episode may have lost its first steps."""
    unknown_ends: Any = ()
    """The rows that end an episode for a reason that is unknown, and are dropped."""

    def __post_init__(self) -> None:
        for name in ["obs", "action", "reward", "terminated", "truncated", "next_obs"]:
            if (part := getattr(self, name)) is None and name not in ("obs", "action"):
                continue
            for path, array in list(_named(name, part)) or [(name, None)]:
                if array is None or not holds_rows(array):
                    raise ValueError(f"{self.name} has no rows of numbers for {path}")
        self.rows = leaves(self.action)[0].shape[0]
        longer = self.rows + self.envs
        self.has_final_obs = self.next_obs is None and all(
            array.shape[0] == longer for array in leaves(self.obs)
        )
        self._check_shapes()

    def _check_shapes(self) -> None:
        for name in ["obs", "action", "next_obs"]:
            wanted = self.rows + self.envs * (name == "obs" and self.has_final_obs)
            for path, array in _named(name, getattr(self, name)):
                if array is not None and array.shape[0] != wanted:
                    raise ValueError(
                        f"{self.name} has {self.rows:,} actions, but {array.shape[0]:,} rows of "
                        f"{path} where {wanted:,} are needed"
                    )
        for name in ["reward", "terminated", "truncated"]:
            part = getattr(self, name)
            shape = getattr(part, "shape", "several arrays")
            if part is not None and shape not in [(self.rows,), (self.rows, 1)]:
                raise ValueError(
                    f"{self.name} has {self.rows:,} actions, so {name} needs the shape "
                    f"({self.rows},), and has {shape}"
                )
        if self.next_obs is not None and row_shapes(self.next_obs) != row_shapes(self.obs):
            raise ValueError(
                f"{self.name} has observations of shape {row_shapes(self.obs)}, and next ones of "
                f"shape {row_shapes(self.next_obs)}"
            )


Tables = Callable[[], Iterable[Table]]


def _named(name: str, nested: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(nested, dict | tuple):
        yield name, nested
        return
    for key, part in nested.items() if isinstance(nested, dict) else enumerate(nested):
        yield from _named(f"{name}[{key!r}]", part)


def row_shapes(nested: Any) -> Any:
    return map_arrays(lambda array: list(array.shape[1:]), nested)


def take(columns: dict[str, Any], name: str) -> Any:
    """Remove an array, or the numbers in the group of that name, which come nested. Else None."""
    if name in columns:
        return columns.pop(name)
    paths = [path for path in columns if path.startswith(f"{name}/") and holds_rows(columns[path])]
    return nest((path.removeprefix(f"{name}/"), columns.pop(path)) for path in paths) or None


def part_of(nested: Any, first: int, stop: int | None = None) -> Any:
    """Some of the rows of each array. One that has no rows of numbers or text stays as it is."""

    def part(array: Any) -> Any:
        if array is None or not (holds_rows(array) or holds_text(array)):
            return array
        count = len(range(array.shape[0])[first:stop])
        is_lazy = isinstance(array, LazyArray)
        return array.part(first, count) if is_lazy else rows_of(array, first, count)

    return map_arrays(part, nested)


def steps_of(table: Table, start: int, stop: int, obs_stop: int | None) -> Table:
    """Some of its rows. `obs_stop` lies one further if a final state follows them."""
    names = ["action", "reward", "terminated", "truncated", "next_obs", "goes_on"]
    parts = {name: part_of(getattr(table, name), start, stop) for name in names}
    parts["extras"] = {
        path: part_of(array, start, stop) if array.shape[:1] == (table.rows,) else np.empty(0)
        for path, array in table.extras.items()
    }
    return dataclasses.replace(table, obs=part_of(table.obs, start, obs_stop), **parts)


def flags_from(count: int, function: Callable[[Any], Any]) -> LazyArray:
    """Flags that are worked out from a slice of rows."""
    return LazyArray([count], np.dtype(bool), lambda start, stop: function(slice(start, stop)))


def on_the_last_step(count: int, flag: Any) -> LazyArray:
    return flags_from(count, lambda rows: (np.r_[rows] == count - 1) & bool(flag))
