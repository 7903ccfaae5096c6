"""Finds where a flat file's episodes end, from its ids, step numbers, starts, ends or lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .readers.columns import holds_rows, row_bytes

Flags = NDArray[np.bool_]
_BLOCK_ROWS = 1 << 16
_SORT = "sort the rows by episode and step"


class Bounds:
    """Each method adds the ends that one column shows. `place` says what to call a row."""

    def __init__(self, name: str, rows: int, place: Callable[[int], str]) -> None:
        self._name, self._rows, self._place = name, rows, place
        self.is_last: Flags = np.zeros(rows, bool)
        self.are_marked = False
        """Whether the file says where each episode ends, by more than its flags."""
        self._restarts: Flags = np.zeros(rows, bool)

    def _numbers(self, role: str, column: Any) -> NDArray[Any]:
        is_plain = not isinstance(column, dict) and holds_rows(column) and column.dtype.kind != "c"
        if not is_plain or column.shape[1:] not in [(), (1,)]:
            raise ValueError(f"{self._name} needs one number a row for {role}")
        values: NDArray[Any] = column[:].ravel()
        is_whole = (
            values.dtype.kind != "f" or ((abs(values) < 2**62) & (values == values.round())).all()
        )
        return values.astype(np.int64 if is_whole else float)

    def add_list(self, role: str, column: Any) -> None:
        """Starts and ends may be a flag for each row, or the numbers of rows."""
        values, rows = self._numbers(role, column), self._rows
        self.are_marked = True
        if len(values) == rows and role != "episode_lengths" and np.isin(values, [0, 1]).all():
            flags = values == 1
            self.is_last |= flags if role == "episode_ends" else np.append(flags[1:], False)
            return
        stops = {
            "episode_starts": np.append(values[1:], rows),
            "episode_ends": values,
            "episode_lengths": np.cumsum(values),
        }[role]
        rises = len(values) and values.dtype.kind == "i" and (np.diff(stops, prepend=0) >= 0).all()
        if not rises or stops[-1] != rows or (role == "episode_starts" and values[0]):
            wanted = {
                "episode_starts": "be a flag for each, or rise from 0 and stay within them",
                "episode_ends": "be a flag for each, or rise to that number",
                "episode_lengths": "add up to that",
            }[role]
            shown = np.array2string(values, threshold=8)
            raise ValueError(
                f"{self._name} has {rows:,} rows, so {role} must {wanted}; it is {shown}"
            )
        self.is_last[stops[stops > 0] - 1] = True

    def add_changes(self, role: str, column: Any) -> None:
        is_plain = not isinstance(column, dict) and column.shape[:1] == (self._rows,)
        if not is_plain or not (column.dtype.kind == "U" or holds_rows(column)):
            raise ValueError(f"{self._name} needs a number or a name in each row for {role}")
        self.are_marked |= role == "episode"
        step = max(_BLOCK_ROWS // max(row_bytes(column) // 8, 1), 1)
        for start in range(0, self._rows - 1, step):
            ids = column[start : start + step + 1]
            changes = (ids[1:] != ids[:-1]).reshape(len(ids) - 1, -1).any(axis=1)
            self.is_last[start : start + len(changes)] |= changes

    def add_steps(self, column: Any, may_skip: bool, is_final: Flags, is_flagged: Flags) -> None:
        """Within an episode they rise, evenly if they are whole. The lowest begins an episode."""
        steps = self._numbers("step", column)
        if len(steps) != self._rows:
            raise ValueError(f"{self._name} needs one number a row for step")
        numbered = steps[~is_final]  # a final state may have no number
        if not len(numbered) or (numbered == numbered[0]).all():
            return
        self._restarts[1:] = (steps[1:] == numbered.min()) & ~is_final[1:]
        self.are_marked |= bool(self._restarts.any())
        self.is_last[:-1] |= self._restarts[1:]
        rises, within = np.diff(steps), ~(self.is_last | is_final | is_flagged)[:-1] & ~is_final[1:]
        wrong = within & ~(rises > 0)
        if steps.dtype.kind == "i" and not may_skip and not wrong.any() and within.any():
            wrong = within & (rises != rises[within].min())
        for row in np.flatnonzero(wrong)[:1].tolist():
            raise ValueError(
                f"{self._place(row + 1)} of {self._name} is step {steps[row + 1]}, and follows "
                f"step {steps[row]}, so rows are missing or out of order; {_SORT}, or pass "
                "columns={'step': None} (or --column step=) if that column does not count steps"
            )

    def refuse_returns(self, ids: dict[str, Any]) -> None:
        """Of an id that comes back, only step numbers can show that it begins a new episode."""
        seen, last = set(), None
        for row in [0, *(np.flatnonzero(self.is_last[:-1]) + 1).tolist()]:
            key = tuple(str(column[row : row + 1][0]) for column in ids.values())
            if key in seen and key != last and not self._restarts[row]:
                named = " and ".join(f"{role} {each}" for role, each in zip(ids, key, strict=True))
                raise ValueError(
                    f"{self._place(row)} of {self._name} goes back to {named}, after other rows; "
                    f"{_SORT}, with each environment's together, or give each episode its own id"
                )
            seen.add(last := key)
