"""A table of steps in CSV, parquet or Arrow, whose rows may include each episode's final state."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from .._files import identify
from ..buffer import ReplayBuffer
from . import roles as naming
from .bounds import Flags
from .filling import Job
from .flat import Flat, fill_flat, joined
from .readers.arrow_table import ArrowFile
from .readers.columns import LazyArray, holds_rows, row_bytes
from .readers.csv_table import open_csv
from .readers.sheet import Sheet

_IDS = ("episode", "env")
_NEEDLESS = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # pandas' index
_BLOCK_BYTES = 1 << 20
_UNFIT = np.empty(0)


def read_csv(
    path: Path, kind: identify.Kind | None, job: Job, columns: Any = None, **options: Any
) -> ReplayBuffer:
    mapping = naming.checked(columns)

    def score(names: list[str]) -> tuple[int, int]:
        known = naming.count_known(names, mapping)
        return known, 0 if known > 1 else sum(map(bool, names))

    with open_csv(path, score) as file:
        is_other = kind is not identify.STEPS and not mapping
        if is_other and kind and kind.advice and naming.count_known(file.names(), {}) < 2:
            raise identify.foreign(path, kind, "a table of steps")
        flat = _read(file, f"{path} is a text file, with a header", mapping)
        return fill_flat(job, str(path), flat, **options)


def read_arrow(file: ArrowFile, job: Job, columns: Any = None, **options: Any) -> ReplayBuffer:
    flat = _read(file, f"{file.path} is a table", naming.checked(columns))
    return fill_flat(job, str(file.path), flat, **options)


def _read(file: Any, noun: str, mapping: naming.Roles) -> Flat:
    name, names = str(file.path), list(dict.fromkeys(file.names()))
    roles = naming.find_roles(name, names, mapping, is_table=True)
    naming.require(noun, names, roles, "obs", "action")
    sheet = file.sheet()
    for role, column in _pairs(roles):
        is_id = roles[role] == [column] and role in _IDS and sheet.columns[column].dtype.kind == "U"
        if column in sheet.faults and not is_id:
            raise ValueError(f"{name} needs numbers in {column!r}, and has {sheet.faults[column]}")
    if not len(sheet.columns[roles["action"][0]]):
        raise ValueError(f"{name} has a header, and no rows")
    is_final = np.logical_and.reduce([_lacking(sheet, column, True) for column in roles["action"]])
    _refuse_gaps(name, sheet, roles, is_final)
    vectors = naming.vectors_in(names)
    parts = {
        role: sheet.columns[found[0]]
        if len(found) == 1
        and (role not in ("obs", "next_obs", "action") or found not in vectors.values())
        else joined(f"{role} of {name}", [sheet.columns[column] for column in found])
        for role, found in roles.items()
    }
    used = {column for role in roles.keys() - {*_IDS, "step"} for column in roles[role]}
    others = [column for column in names if column not in used and not _NEEDLESS.fullmatch(column)]
    return Flat(parts, _extras(sheet, others, is_final), sheet.place, is_final)


def _pairs(roles: naming.Roles) -> list[tuple[str, str]]:
    return [(role, column) for role, columns in roles.items() for column in columns]


def _lacking(sheet: Sheet, name: str, or_nan: bool = False) -> Flags:
    """The cells that are empty. NumPy writes those as NaN, which in a state may be a value."""
    column = sheet.columns[name]
    gaps = sheet.gaps[name][:].copy() if name in sheet.gaps else np.zeros(len(column), bool)
    if or_nan and column.dtype.kind == "f":
        step = max(_BLOCK_BYTES // row_bytes(column), 1)
        for start in range(0, len(column), step):
            values = column[start : start + step]
            gaps[start : start + step] |= np.isnan(values).reshape(len(values), -1).all(axis=1)
    return gaps


def _refuse_gaps(name: str, sheet: Sheet, roles: naming.Roles, is_final: Flags) -> None:
    for role, column in _pairs(roles):
        is_needed = ~is_final | (role in ("obs", *_IDS))
        gaps = _lacking(sheet, column, role not in ("obs", "next_obs", "action"))
        for row in np.flatnonzero(gaps & is_needed)[:1].tolist():
            unread = f", or pass columns={{{role!r}: None}} (--column {role}=) to leave it unread"
            raise ValueError(
                f"{sheet.place(row)} of {name} has nothing for {column!r}; fill that in"
                + unread * (role not in ("obs", "action"))
            )
        if role == "reward" and (is_final & ~gaps).any():
            pays = (sheet.columns[column][:].reshape(len(gaps), -1) != 0).any(axis=1)
            for row in np.flatnonzero(is_final & ~gaps & pays)[:1].tolist():
                raise ValueError(
                    f"{sheet.place(row)} of {name} has a reward and no action; a row holds a "
                    "state, the action that was taken in it, and the reward which that earned"
                )
        if role not in ("obs", "action", "next_obs", *_IDS) and (gaps & is_final).any():
            sheet.columns[column] = _without_nan(sheet.columns[column])


def _without_nan(column: LazyArray) -> LazyArray:
    def read(start: int, stop: int) -> Any:
        values = column[start:stop]
        return np.where(np.isnan(values), 0, values)

    return LazyArray(column.shape, column.dtype, read)


def _extras(sheet: Sheet, names: list[str], is_final: Flags) -> dict[str, Any]:
    """A column that some step lacks is left out, with a warning."""

    def whole(name: str) -> Any:
        column = sheet.columns[name]
        lacks = holds_rows(column) and (_lacking(sheet, name) & ~is_final).any()
        return _UNFIT if lacks else column

    extras = {name: whole(name) for name in names}
    for stem, parts in naming.vectors_in(names).items():
        are_numbers = all(holds_rows(extras[part]) and extras[part] is not _UNFIT for part in parts)
        if len(parts) > 1 and stem not in extras and are_numbers:
            extras[stem] = joined(stem, [extras.pop(part) for part in parts])
    return extras
