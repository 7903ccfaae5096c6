"""Shortens blocks."""

from __future__ import annotations

import numpy as np

from .._options import description, spec
from ..blocks import Block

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
    episodes = int(starts.searchsorted(rows))
    lengths = {
        name: episodes if name.startswith(("episode_", "bases_")) else len(member) // every * rows
        for name, member in block.items()
    }
    for number, (_, leaf) in enumerate(description.leaves("obs", options["fields"]["obs"])):
        depth = leaf["frame_stack"]
        counts = np.where(block.get(f"shifted_{number}", np.zeros(every)), 1, depth)
        bases = depth + np.asarray(block.get(f"bases_{number}", 0), np.int64)
        counts[starts] += np.where(block["episode_resumes"], 0, bases)
        frames = int(counts[:rows].sum())
        if (name := f"frames_{number}") in block:
            lengths[name] = len(block[name]) // int(counts.sum()) * frames
        else:
            lengths[f"sizes_{number}"] = lengths[f"ages_{number}"] = frames
            lengths[f"packed_{number}"] = int(block[f"sizes_{number}"][:frames].sum())
    return {name: member[: lengths[name]] for name, member in block.items()}
