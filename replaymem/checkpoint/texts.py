"""A block has its rows' texts as objects. A file has each once, and a number for each row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._files.archive import ArchiveReader, ArchiveWriter
from .._options.description import is_text
from ..blocks import Block
from .members import row_leaves


def _members(spec: dict[str, Any]) -> list[str]:
    return [f"column_{number}" for number, leaf in enumerate(row_leaves(spec)) if is_text(leaf)]


class Numbering:
    """Numbers texts in the order that it meets them."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self._members, self._numbers = _members(spec), dict[str, int]()

    def numbered(self, block: Block) -> Block:
        known, block = self._numbers, dict(block)
        for name in self._members:
            numbers = [known.setdefault(text, len(known)) for text in block[name].tolist()]
            block[name] = np.array(numbers, np.uint32)
        return block

    def write(self, writer: ArchiveWriter) -> dict[str, Any]:
        """Add them to the file. Returns what its manifest must say."""
        if not self._members:
            return {}
        encoded = [text.encode(errors="surrogatepass") for text in self._numbers]
        sizes = np.array(list(map(len, encoded)), np.uint32)
        joined = np.frombuffer(b"".join(encoded), np.uint8)
        writer.add("text_sizes", np.uint32, sizes.shape, [sizes])
        writer.add("text_bytes", np.uint8, joined.shape, [joined])
        return {"texts": len(sizes)}


def with_texts(
    reader: ArchiveReader, spec: dict[str, Any], blocks: Iterator[Block]
) -> Iterator[Block]:
    """The reverse of `Numbering`, for blocks whose columns are bytes."""
    if not (members := _members(spec)):
        return blocks
    sizes = reader.array("text_sizes", np.uint32, (reader.manifest["texts"],)).tolist()
    joined = reader.array("text_bytes", np.uint8, (sum(sizes),)).data
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    texts = np.array([str(joined[a:b], "utf-8", "surrogatepass") for a, b in spans], object)

    def look_up(block: Block) -> Block:
        for name in members:
            if (numbers := block[name].view(np.uint32)).max() >= len(texts):
                raise ValueError(f"{name} names a text that it does not have")
            block[name] = texts[numbers]
        return block

    return map(look_up, blocks)
