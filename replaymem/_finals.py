"""Windows in which an episode's final observation is a step of its own.

A row stands for its own step, and the last row of an episode that has ended also for the final
step. A step needs the row that arrived at it, so the oldest row of a partly evicted episode has no
step of its own. Rows are chosen on the host, wherever the buffer lies.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._util.batching import batch_sizes, in_shape
from ._util.errors import NothingToDrawError
from ._util.nested import map_arrays, paths_of
from ._util.picking import NAMES, pick
from ._util.tensors import padding_of, place, to_host
from .batches import Locations, Steps

NO_ROW = -1
_ARRIVING = ("reward", "terminated", "truncated")
_MOST_DRAWS = 1 << 17  # and the most rows that are looked at together

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Form(NamedTuple):
    """The checked options of `sample_windows`."""

    length: int
    before: int
    across: bool
    pad: bool
    beta: float


def draw(buffer: Any, hooks: Any, shape: tuple[int, ...], form: Form, fields: Any) -> Steps:
    """The caller pauses the buffer."""
    paths, drawn = _to_paths(buffer, fields), []
    try:
        for size in batch_sizes(shape):
            drawn.append(_draw_starts(buffer, hooks, size, form))
        ids, is_final, weight = map(np.concatenate, zip(*drawn, strict=True))
        steps = _read(buffer, _lay_out(buffer, ids, is_final, form), paths, hooks._device())
    except BaseException:
        for ids, _, _ in drawn:
            hooks._uncount(ids)
        raise
    steps.weight = place(weight, hooks._device())
    return in_shape(steps, shape)


def _to_paths(buffer: Any, fields: Any) -> list[tuple[Any, ...]]:
    if fields is None:
        return [(name,) for name in NAMES if name != "next_obs"]
    if isinstance(fields, Iterable) and not isinstance(fields, str):
        fields = list(fields)
    if pick(fields, {name: paths_of(part) for name, part in buffer.fields.items()})["next_obs"]:
        raise ValueError("with finals=True there is no next_obs: it is the following step's obs")
    return [(entry,) if isinstance(entry, str) else tuple(entry) for entry in fields]


def _draw_starts(buffer: Any, hooks: Any, size: int, form: Form) -> tuple[Ids, Flags, Any]:
    """Rows, whether each window starts on the final step after its row, and weights.

    It draws too many rows by the buffer's own rule, tosses a coin between the two steps of each,
    and keeps those that exist and start a window. So a step is as likely as its row. If those are
    rare it lists them, which a rule of the buffer's own does not allow.
    """
    steps = 1 if form.pad else form.length
    after = (steps - 1) // 2 if form.across else max(steps - 2, 0)  # the fewest rows that may do
    count = size and 3 * size + 64
    while True:
        try:
            drawn = buffer.sample_ids(count, after=after, across=form.across, beta=form.beta)
        except NothingToDrawError:
            if after and len(buffer):
                raise _no_window(steps, form.across) from None
            raise
        ids, weight = map(to_host, drawn)
        kept = ids[:0]
        try:
            # Of a buffer whose stream is out of reach, the draws themselves seed the coins.
            coins = hooks._generator() or np.random.default_rng(zlib.crc32(ids.tobytes()))
            is_final = coins.random(count) < 0.5
            distinct, which = np.unique(2 * ids + is_final, return_inverse=True)
            good = _start_windows(buffer, distinct // 2, distinct % 2 == 1, steps, form.across)
            found = np.flatnonzero(good[which] & (ids != NO_ROW))
            is_rare = len(found) < size and count >= min(len(buffer), _MOST_DRAWS)
            if is_rare and hooks._weights_of(kept) is not None:
                listed = _draw_from_list(buffer, hooks, coins, size, form)
                kept = ids[:size]  # which the rate limit takes for those
                return listed
            if len(found) >= size or (len(found) and count >= _MOST_DRAWS):
                chosen = coins.choice(found, size, replace=len(found) < size)
                kept, weight = ids[chosen], weight[chosen]
                return kept, is_final[chosen], weight / (weight.max(initial=0) or np.float32(1))
        finally:
            hooks._uncount(ids[len(kept) :])
        if count >= _MOST_DRAWS:
            raise _no_window(steps, form.across)
        count = min(16 * count, _MOST_DRAWS)


def _draw_from_list(
    buffer: Any, hooks: Any, generator: np.random.Generator, size: int, form: Form
) -> tuple[Ids, Flags, Any]:
    steps, every, found = 1 if form.pad else form.length, to_host(buffer.ids()), []
    for part in np.split(every, range(_MOST_DRAWS, len(every), _MOST_DRAWS)):
        ids, is_final = part.repeat(2), np.tile([False, True], len(part))
        good = _start_windows(buffer, ids, is_final, steps, form.across)
        found.append((ids[good], is_final[good]))
    ids, is_final = map(np.concatenate, zip(*found, strict=True))
    priorities = to_host(buffer.priorities(ids)).astype(np.float64)
    masses = np.where(priorities > 0, priorities ** (buffer.alpha or 0), 0)
    if not (chances := masses * hooks._weights_of(ids)).any():
        raise _no_window(steps, form.across)
    chosen = generator.choice(len(ids), size, p=chances / chances.sum())
    weight = (masses[chosen].min() / masses[chosen]) ** form.beta
    return ids[chosen], is_final[chosen], weight.astype(np.float32)


def _no_window(steps: int, across: bool) -> NothingToDrawError:
    if steps == 1:
        return NothingToDrawError("cannot sample: the buffer has no step to draw with finals=True")
    return NothingToDrawError(
        f"no {'environment' if across else 'episode'} in the buffer has {steps} consecutive steps "
        "to draw, with its final ones; ask for fewer, or draw windows with pad=True"
    )


def _steps_of(where: Locations) -> tuple[Flags, Flags]:
    """Whether each row has a step of its own, and whether a final one follows it."""
    return (where.before > 0) | (where.step == 0), (where.after == 0) & ~where.open


def _start_windows(buffer: Any, ids: Ids, is_final: Flags, steps: int, across: bool) -> Flags:
    """Whether each of these steps exists, and is the first of so many."""
    where = buffer.locate(ids).map(to_host)
    has_own, has_final = _steps_of(where)
    exists = np.where(is_final, has_final, has_own)
    reach = where.after + 1 + ~where.open - is_final
    short, rows, moves = np.arange(len(ids)), ids, where.after + 1
    while across and (goes_on := exists[short] & (reach[short] < steps)).any():  # by episodes
        rows, valid = map(to_host, buffer.walk(rows[goes_on], moves[goes_on], across=True))
        short, rows = short[goes_on][valid], rows[valid]
        where = buffer.locate(rows).map(to_host)
        moves = where.after + 1
        reach[short] += moves + ~where.open
    return np.asarray(exists & (reach >= steps))


class _Layout(NamedTuple):
    """An entry for each step of each window."""

    rows: Ids
    arrivals: Ids  # the row that led to the step; for a first step, its own
    is_first: Flags
    is_final: Flags
    mask: Flags


def _lay_out(buffer: Any, ids: Ids, is_final: Flags, form: Form) -> _Layout:
    """Give each row near a start two places, for its two steps, and close up the empty ones."""
    buffer.walk(ids[:0], 0)  # refused if it knows that its episodes are broken
    offsets = np.arange(-form.before - 1, form.length)
    rows, valid = map(to_host, buffer.walk(ids[:, None], offsets, across=form.across))
    where = buffer.locate(rows).map(to_host)
    exists = (np.stack(_steps_of(where), 2) & valid[..., None]).reshape(len(ids), 2 * len(offsets))
    windows, counts = np.arange(len(ids))[:, None], exists.cumsum(1)
    wanted = counts[windows, 2 * (form.before + 1) + is_final[:, None]] - 1 + offsets[1:]
    nearest = wanted.clip(0, counts[:, -1:] - 1)
    column, final = np.divmod(np.argsort(~exists, 1, kind="stable")[windows, nearest], 2)
    is_first = (where.step[windows, column] == 0) & (final == 0)
    arrivals = rows[windows, column - 1 + final + is_first]
    return _Layout(rows[windows, column], arrivals, is_first, final == 1, wanted == nearest)


def _read(buffer: Any, layout: _Layout, paths: list[tuple[Any, ...]], device: Any) -> Steps:
    is_first, is_final = place(layout.is_first, device), place(layout.is_final, device)

    def put(array: Any, at: Any, values: Any) -> None:
        if array is not None:
            array[at] = values

    def blank(array: Any) -> None:
        put(array, is_final, padding_of(array))

    own = [path for path in paths if path[0] not in _ARRIVING]
    steps: Steps = buffer.take(layout.rows, own, mask=place(layout.mask, device))
    if following := [("next_obs", *keys) for name, *keys in paths if name == "obs"]:
        last = buffer.take(layout.rows[layout.is_final], following).next_obs
        map_arrays(lambda array, values: put(array, is_final, values), steps.obs, last)
    map_arrays(blank, (steps.action, steps.extras))
    arriving = buffer.take(layout.arrivals, [path for path in paths if path[0] in _ARRIVING])
    for name in _ARRIVING:
        setattr(steps, name, getattr(arriving, name))
        put(getattr(steps, name), is_first, 0)
    steps.ids[is_final], steps.first = NO_ROW, is_first
    return steps
