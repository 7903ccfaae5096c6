"""Shortens blocks."""

from __future__ import annotations

import numpy as np

from .._options import spec
from ..blocks import Block, count_entries, depths_of

_MOST_CHARACTERS = 1 << 25  # of up to four bytes each


def with_fewer_texts(block: Block, options: spec.Spec) -> Block:
    """Texts do not count towards a block's size, and could overfill a request."""
    columns = [column for column in block.values() if column.dtype == object]
    if sum(len(text) for column in columns for text in set(column)) <= _MOST_CHARACTERS:
        return block
    sizes = np.zeros(len(block["next"]), np.int64)
    for column in columns:
        firsts = {text: row for row, text in reversed(list(enumerate(column)))}
        sizes[list(firsts.values())] += list(map(len, firsts))
    return first_rows(block, int((sizes.cumsum() <= _MOST_CHARACTERS).sum()) or 1, options)


def first_rows(block: Block, rows: int, options: spec.Spec) -> Block:
    links, every = block["next"], len(block["next"])
    if rows >= every:
        return block
    starts = np.setdiff1d(np.arange(every), (np.arange(every) + links)[links > 0])
    first = rows, int(starts.searchsorted(rows)), depths_of(options)
    return {name: member[: count_entries(block, name, *first)] for name, member in block.items()}
