"""Plans where each part of a ring lies. A directory's manifest keeps the plan, so that a stored
buffer does not depend on the choices that a later release would make.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._util.coerce import to_count
from ..values.columns import Column, Schema

MAX_CAPACITY = 1_000_000_000  # a link has 30 bits
MAX_FIELDS = 256  # of observations, and as many others
PACKED_SIZES = range(256, 0x7E000000)  # smaller frames would gain nothing; LZ4 takes no larger
OLDEST_AGE = 15  # the most deltas that lead from a key frame to another frame
MAX_TEXT_BYTES = 1 << 20
DIGEST_BYTES = 16  # with which a JPEG frame begins
LINK_BYTES = 4  # each slot has one, beside its contents

# The sizes of the structs that a file holds. The engine checks them against its own.
SIZES = {"FreeList": 64, "Track": 32, "Place": 8, "Episode": 32, "Node": 64, "Row": 8, "Packed": 8}
SIZES |= {"Text": 24, "Receipt": 24}
HEADER_BYTES = 4096  # most of it is spare

_PAGE, _HUGE_PAGE = 1 << 16, 1 << 21
_MAX_SLOTS = 2**31 - 1
_PRIORITY_BYTES = 8
_TEXT_CHUNK_BYTES = 32
_TEXTS_A_CALL, _TEXT_BYTES_A_CALL = 1 << 24, 1 << 30  # that there is room for beyond the rows' own
_ROWS_A_NODE = 15  # it has 16, and a sixteenth as many nodes lie above
_NODES_A_TRACK = 16  # those that are partly filled, at both ends of every level
_SPARE_POOLS = 64  # for what later releases add to a stored buffer
_EXTENTS_A_POOL = 1024
_RECEIPTS = 8192  # remote writers that a ring remembers
_MASS_LOG_BITS = 10, 20  # its entries are about a 16th of the rows, within these powers of two
_REWRITE_LOG_BITS = 14  # the fewest, since one batch of windows writes thousands of rows back


class Packing(NamedTuple):
    """How the bytes of rows and of compressed frames are arranged."""

    record_bytes: int
    column_offsets: list[int]
    chunk_bytes: list[int]  # for each observation field; 0 unless it is compressed


class Pool(NamedTuple):
    """An array of equal slots, which grows as it is used."""

    name: str
    slot_bytes: int
    most: int  # slots that adds could ever need

    @property
    def reserved(self) -> int:
        return min(self.most, _MAX_SLOTS)


_JOURNAL = Pool("journal", 4096, 16384)  # 64 MiB, for what updates overwrite during a save


class Placement(NamedTuple):
    """Where the parts lie in a file, counted from the end of its preface."""

    sections: dict[str, list[int]]  # the offset and size of each that has a fixed size
    pools: dict[str, int]  # each one's number, in the tables of free lists and of extents
    first_extent: int


class Layout:
    """The parts of a ring of `capacity` rows, planned afresh or checked against a stored plan.

    With `masked`, each row keeps whether it terminated as a float32 that users may write to.
    `eager` slots are used before any freed one is. Rows may be of `past_envs` environments, if
    that is more than still add.
    """

    def __init__(
        self,
        capacity: int,
        obs: Schema,
        action: Schema,
        extras: Schema,
        *,
        env_count: int = 0,
        past_envs: int = 0,
        summed: Iterable[str] = (),
        prioritized: bool = False,
        compress: bool = False,
        masked: bool = False,
        eager: int = 0,
        packing: Packing | None = None,
        placement: Placement | None = None,
    ) -> None:
        if not 1 <= capacity <= MAX_CAPACITY:
            raise ValueError(f"the capacity must be from 1 to {MAX_CAPACITY:,}, got {capacity:,}")
        self.capacity, self.obs, self.action, self.extras = capacity, obs, action, extras
        self.env_count, self.prioritized, self.compress = env_count, prioritized, compress
        self.obs_columns = tuple(obs.columns())
        self.row_columns = (*action.columns(), *extras.columns())
        self.past_envs, self.track_count = past_envs, max(env_count, past_envs) + 1
        self.summed = tuple(summed)
        self.paths = {"obs": obs.paths(), "action": action.paths(), "extras": extras.paths()}
        self.summed_columns = tuple(
            index
            for index, path in enumerate(self.paths["extras"], len(self.paths["action"]))
            if path[0] in self.summed
        )
        self.text_columns = tuple(n for n, column in enumerate(self.row_columns) if column.is_text)
        if max(len(self.obs_columns), len(self.row_columns)) > MAX_FIELDS:
            raise ValueError(
                f"a buffer can have {MAX_FIELDS} observation fields at most, and as many others"
            )
        slots_end = SIZES["Row"] + 2 * LINK_BYTES * len(self.obs_columns)
        self.eager, self.mask_offset = eager, slots_end if masked else 0
        first_column = slots_end + 4 * masked
        self.packing = packing or self._pack(first_column)
        end = self._check_packing(first_column)
        # A record ends with its priority, unless it was laid out with no room for one.
        last = self.packing.record_bytes - _PRIORITY_BYTES
        self.priority_offset = last if prioritized and last >= end else 0
        self.has_plain_states = not any(self.packing.chunk_bytes) and {1} == {
            column.depth for column in self.obs_columns
        }
        self.pools = self._list_pools()
        self.placement = placement or self._place()
        for name in ["rewrite_log", "ledger"]:  # a ring can do without
            self.placement.sections.setdefault(name, [0, 0])
        self._check_placement()
        self.ledger_size = self.placement.sections["ledger"][1] // SIZES["Receipt"]
        self.mass_log_size, self.rewrite_log_size = (
            1 << min(self.placement.sections[name][1].bit_length(), 32) >> 3
            for name in ["mass_log", "rewrite_log"]
        )

    def _pack(self, end: int) -> Packing:
        offsets = []
        for column in self.row_columns:
            offsets.append(_rounded(end, min(column.store.itemsize, 4)))
            end = offsets[-1] + column.frame_bytes
        chunk_bytes = [
            _chunk_bytes(column.frame_bytes, self.capacity)
            if column.codec or (self.compress and column.frame_bytes in PACKED_SIZES)
            else 0
            for column in self.obs_columns
        ]
        return Packing(_rounded(end, 4) + _PRIORITY_BYTES * self.prioritized, offsets, chunk_bytes)

    def _check_packing(self, end: int) -> int:
        """Returns where the columns end."""
        record_bytes, offsets, chunk_bytes = self.packing
        for column, offset in zip(self.row_columns, offsets, strict=True):
            end = to_count(f"the offset of {column.name}", offset, end) + column.frame_bytes
        if to_count("the size of a record", record_bytes, end) % 4:
            raise ValueError("its records are not aligned")
        for column, size in zip(self.obs_columns, chunk_bytes, strict=True):
            most = column.frame_bytes if column.frame_bytes in PACKED_SIZES else 0
            least, most = (DIGEST_BYTES, max(most, 64)) if column.codec else (0, most)
            to_count(f"the size of a chunk of {column.name}", size, least, most)
        return end

    def _list_pools(self) -> list[Pool]:
        """In the engine's order: the index's two, frames, any chunks and texts, the journal."""
        rows = self.capacity + 1  # a row is begun before the one that it evicts is gone
        nodes = nodes_for(rows, self.track_count)
        frames, chunks = [], []
        for field, column in enumerate(self.obs_columns):
            most = max((2 * rows - 1) * column.depth, self.eager)  # if no state is shared
            if most > _MAX_SLOTS:
                raise ValueError(
                    f"{column.name} could need {most:,} frames at this capacity, "
                    f"and the limit is {_MAX_SLOTS:,}"
                )
            size = self.packing.chunk_bytes[field]
            if size:  # each track's oldest frame keeps those that it depends on
                most += OLDEST_AGE * min(self.track_count, rows)
            frames.append(
                Pool(f"frames_{field}", SIZES["Packed"] if size else column.frame_bytes, most)
            )
            if size:
                chunks.append(Pool(f"chunks_{field}", size, most * -(-_most_bytes(column) // size)))
        index = Pool("episodes", SIZES["Episode"], rows), Pool("nodes", SIZES["Node"], nodes)
        return [*index, *frames, *chunks, *self._list_text_pools(), _JOURNAL]

    def _list_text_pools(self) -> list[Pool]:
        """A write stores its texts before it releases any, so every row may have two."""
        if not (most := 2 * self.capacity * len(self.text_columns)):
            return []
        chunks = (most * MAX_TEXT_BYTES + _TEXT_BYTES_A_CALL) // _TEXT_CHUNK_BYTES
        return [
            Pool("texts", SIZES["Text"], most + _TEXTS_A_CALL),
            Pool("text_chunks", _TEXT_CHUNK_BYTES, chunks),
        ]

    def _fixed_sizes(self, pool_count: int) -> dict[str, int]:
        return {
            "header": HEADER_BYTES,
            "free_lists": pool_count * SIZES["FreeList"],
            "extents": pool_count * _EXTENTS_A_POOL * 8,
            "tracks": self.track_count * SIZES["Track"],
            "rows": self.capacity * self.packing.record_bytes,
            "places": self.capacity * SIZES["Place"],
            "tree": _tree_bytes(self.capacity) if self.prioritized else 0,
            "mass_log": 4 * self.prioritized,
            "rewrite_log": 0,
            "undo": self.packing.record_bytes,
            "ledger": 0,
        }

    def _place(self) -> Placement:
        sizes = self._fixed_sizes(len(self.pools))
        sizes["free_lists"] += _SPARE_POOLS * SIZES["FreeList"]
        sizes["ledger"] = _RECEIPTS * SIZES["Receipt"]
        fewest, most = _MASS_LOG_BITS
        sizes["mass_log"] <<= min(max(self.capacity.bit_length() - 4, fewest), most)
        if self.paths["extras"]:
            sizes["rewrite_log"] = 4 << min(
                max(self.capacity.bit_length() - 4, _REWRITE_LOG_BITS), most
            )
        sections, end = {}, 0
        for name, size in sizes.items():
            sections[name] = [_rounded(end, _page_of(size)), size]
            end = _end_of(*sections[name])
        numbers = {pool.name: number for number, pool in enumerate(self.pools)}
        return Placement(sections, numbers, _rounded(end, _HUGE_PAGE))

    def _check_placement(self) -> None:
        sections, numbers, first_extent = self.placement
        used = [to_count("a pool's number", numbers[pool.name]) for pool in self.pools]
        for name, least in (self._fixed_sizes(max(used) + 1) | {"extents": 8}).items():
            to_count(f"the size of its {name}", sections[name][1], least)
        spans = sorted(
            (to_count("a section's offset", start), _end_of(start, size))
            for start, size in [*sections.values(), [first_extent, 1]]
            if size
        )
        if (
            len(set(used)) < len(used)
            or any(start % _PAGE for start, _ in spans)
            or any(before[1] > after[0] for before, after in itertools.pairwise(spans))
            or spans[-1][0] != first_extent
        ):
            raise ValueError("its sections overlap")

    def describe(self) -> dict[str, Any]:
        """As plain data, for a manifest."""
        return {"packing": self.packing._asdict(), "placement": self.placement._asdict()}

    def bytes_for(self, rows: int, frames: Iterable[int] = ()) -> int:
        """The memory that so many rows take, with so many whole frames of each field."""
        total = rows * (self.packing.record_bytes + SIZES["Place"])
        total += rows * (SIZES["Node"] + LINK_BYTES) // _ROWS_A_NODE
        for count, column in zip(frames, self.obs_columns, strict=False):
            total += count * (column.frame_bytes + LINK_BYTES)
        return total + (rows * 8 * 8 // 7 if self.prioritized else 0)

    def bytes_in_use(self, rows: int, slots: dict[str, int]) -> int:
        """Nodes are counted with the rows, so that the same contents always give the same size."""
        return self.bytes_for(rows) + sum(
            slots[pool.name] * (pool.slot_bytes + LINK_BYTES)
            for pool in self.pools
            if pool.name != "nodes"
        )


def _most_bytes(column: Column) -> int:
    """Of a stored frame."""
    return column.frame_bytes + (DIGEST_BYTES if column.codec else 0)


def _chunk_bytes(frame_bytes: int, capacity: int) -> int:
    """Small, for deltas; but noise should pay little for links, and not run out of chunks."""
    wanted = max(127, frame_bytes >> 10, capacity * frame_bytes >> 30)
    return max(64, 1 << min(frame_bytes // 64, wanted).bit_length())


def nodes_for(rows: int, tracks: int) -> int:
    """The most nodes that so many rows take, however they lie on so many tracks."""
    return rows // _ROWS_A_NODE + (tracks + 1) * _NODES_A_TRACK


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _page_of(size: int) -> int:
    return _HUGE_PAGE if size >= 2 * _HUGE_PAGE else _PAGE


def _end_of(start: int, size: int) -> int:
    return start + _rounded(size, _page_of(size))


def _tree_bytes(width: int) -> int:
    return 8 * _rounded(width, 8) + (_tree_bytes(-(-width // 8)) if width > 1 else 0)
