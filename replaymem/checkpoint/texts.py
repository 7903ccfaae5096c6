"""A block has its rows' texts as objects. A file has each once, and a number for each row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._files.archive import ArchiveReader
from .._options.description import is_text
from ..blocks import Block
from .members import row_leaves


def _members(spec: dict[str, Any]) -> list[str]:
    return [f"column_{number}" for number, leaf in enumerate(row_leaves(spec)) if is_text(leaf)]


def has_texts(spec: dict[str, Any]) -> bool:
    return bool(_members(spec))


class Numbering(dict[str, int]):
    """Numbers texts in the order that it meets them.

    Given those of an `earlier` save, it keeps their numbers. There an empty text marks a free
    number, but for 0, which is the empty text's own.
    """

    def __init__(self, spec: dict[str, Any], earlier: list[str] | None = None) -> None:
        known = [] if earlier is None else ["", *earlier[1:]]
        self._members = _members(spec)
        self._earlier = {text: number for number, text in enumerate(known) if text or not number}
        free = [number for number, text in enumerate(known) if number and not text]
        self._free = itertools.chain(free, itertools.count(len(known)))

    def __missing__(self, text: str) -> int:
        self[text] = self._earlier[text] if text in self._earlier else next(self._free)
        return self[text]

    def numbered(self, block: Block) -> Block:
        block = dict(block)
        for name in self._members:
            block[name] = np.array([self[text] for text in block[name].tolist()], np.uint32)
        return block

    def arrays(self) -> Block:
        """The two members that hold the texts which it has met."""
        encoded = [b""] * (max(self.values(), default=-1) + 1)
        for text, number in self.items():
            encoded[number] = text.encode(errors="surrogatepass")
        sizes = np.array(list(map(len, encoded)), np.uint32)
        return {"text_sizes": sizes, "text_bytes": np.frombuffer(b"".join(encoded), np.uint8)}


def read_texts(reader: ArchiveReader) -> list[str]:
    sizes = reader.array("text_sizes", np.uint32, (reader.manifest["texts"],)).tolist()
    joined = reader.array("text_bytes", np.uint8, (sum(sizes),)).data
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [str(joined[start:stop], "utf-8", "surrogatepass") for start, stop in spans]


def with_texts(
    reader: ArchiveReader, spec: dict[str, Any], blocks: Iterator[Block]
) -> Iterator[Block]:
    """The reverse of `Numbering`, for blocks whose columns are bytes."""
    if not (members := _members(spec)):
        return blocks
    texts = np.array(read_texts(reader), object)

    def look_up(block: Block) -> Block:
        for name in members:
            if (numbers := block[name].view(np.uint32)).max() >= len(texts):
                raise ValueError(f"{name} names a text that it does not have")
            block[name] = texts[numbers]
        return block

    return map(look_up, blocks)
