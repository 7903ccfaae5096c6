"""Buffers that answer as one: what `Mixture`, `ShardedBuffer` and `RemoteBuffer` have in common.

Row `r` of member `n` has the id ``r * count + n``. A subclass says how to reach the members, and
how to share a draw out among them.
"""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._finals import NO_ROW
from .._util.batching import Arrays, in_shape
from .._util.coerce import (
    to_batch_shape,
    to_count,
    to_flag,
    to_id_list,
    to_indexes,
    to_numbers,
    to_stored,
    to_walks,
)
from .._util.nested import map_arrays, match_fields
from .._util.tensors import place
from ..batches import BatchSize, Chunks, Episodes, Locations, Sequences, Steps, Transitions
from ..fields import Field
from ..protocol import BasicReplay, Hooks, Ids
from . import chunks
from .hindsight import draw_goals
from .replay import Replay

Calls = Mapping[int, tuple[Ids, dict[str, Any]]]  # for each member, its own ids and the keywords

_MOST = 2**31 - 1
_REWARD = Field((), "float32")


class Need(NamedTuple):
    """Which rows a draw is among, in the words of `sample_ids`."""

    after: int = 0
    across: bool = False
    newest: int | None = None


@dataclasses.dataclass(slots=True, eq=False)
class Anchors(Arrays[Any]):
    """What `sample_ids` gives, as a batch."""

    ids: NDArray[np.int64]
    weight: NDArray[np.float32]


class Joined(Hooks, Replay):
    @property
    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def _ask(self, method: str, calls: Calls) -> dict[int, Any]:
        """Call a method that takes ids, or `_rehearse`, of each member that is named."""

    @abstractmethod
    def _prioritize(self, method: str, calls: Calls) -> None:
        """The same for `update_priorities` and its rehearsal, which may pass some members by."""

    @abstractmethod
    def _draw(
        self, method: str, shape: tuple[int, ...], need: Need, options: dict[str, Any]
    ) -> Any:
        """The batches of this shape, end to end, from what `draw` gives for the members."""

    def _draw_shaped(
        self, method: str, size: BatchSize, need: Need, options: dict[str, Any]
    ) -> Any:
        shape = to_batch_shape("count" if method == "sample_ids" else "batch_size", size)
        return in_shape(self._draw(method, shape, need, options), shape)

    def _named(self, number: int, reply: Any) -> Any:
        return renumbered(reply, self._count, number)

    def sample(
        self, batch_size: BatchSize, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Transitions:
        """As `ReplayBuffer.sample`."""
        options = {"n_step": n_step, "gamma": gamma, "beta": beta}
        batch: Transitions = self._draw_shaped("sample", batch_size, Need(), options)
        return batch

    def sample_sequences(
        self, batch_size: BatchSize, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences:
        """As `ReplayBuffer.sample_sequences`."""
        after = to_count("length", length, 1, _MOST) - 1
        need, options = Need(0 if pad else after), {"length": length, "pad": pad, "beta": beta}
        batch: Sequences = self._draw_shaped("sample_sequences", batch_size, need, options)
        return batch

    def sample_windows(
        self,
        batch_size: BatchSize,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        finals: bool = False,
        fields: Iterable[Any] | None = None,
        beta: float = 0.4,
    ) -> Steps:
        """As `ReplayBuffer.sample_windows`."""
        after = to_count("length", length, 1, _MOST) - 1
        need = Need(0 if to_flag("pad", pad) else after, to_flag("across", across))
        options = {"length": length, "before": before, "across": across, "pad": pad}
        options |= {"fields": _listed(fields), "beta": beta}  # type: ignore[dict-item]
        if to_flag("finals", finals):
            return self._sample_with_finals(batch_size, options | {"finals": True})
        batch: Steps = self._draw_shaped("sample_windows", batch_size, need, options)
        return batch

    def _sample_with_finals(self, size: BatchSize, options: dict[str, Any]) -> Steps:
        """Each member draws its part."""
        batch: Steps = self._draw_shaped("sample_windows", size, Need(), options)
        return batch

    def sample_at(
        self, batch_size: BatchSize, offsets: chunks.Offsets, *, after: int = 0, beta: float = 0.4
    ) -> Chunks:
        """As `ReplayBuffer.sample_at`."""
        chunks.plan(offsets)
        need = Need(to_count("after", after, 0, _MOST))
        options = {"offsets": dict(offsets), "after": after, "beta": beta}
        batch: Chunks = self._draw_shaped("sample_at", batch_size, need, options)
        return batch

    def take_at(self, ids: Any, offsets: chunks.Offsets) -> Chunks:
        """As `ReplayBuffer.take_at`."""
        chunks.plan(offsets)
        batch: Chunks = self._read("take_at", to_indexes("ids", ids), {}, offsets=dict(offsets))
        return batch

    def sample_ids(
        self,
        count: BatchSize,
        *,
        after: int = 0,
        across: bool = False,
        newest: int | None = None,
        beta: float = 0.4,
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """As `ReplayBuffer.sample_ids`."""
        need = Need(
            to_count("after", after, 0, _MOST),
            to_flag("across", across),
            None if newest is None else to_count("newest", newest, 1),
        )
        drawn = self._draw_shaped("sample_ids", count, need, need._asdict() | {"beta": beta})
        return drawn.ids, drawn.weight

    def _sample_goals(self, batch_size: BatchSize, **options: Any) -> Any:
        return self._draw("goals", to_batch_shape("batch_size", batch_size), Need(), options)

    def _split(self, ids: Ids, values: dict[str, Any], **options: Any) -> Calls:
        """Each member's ids and `values`, and all the `options`. Some member is always named."""
        rows, members = np.divmod(ids.ravel(), self._count)

        def part(array: Any, own: NDArray[np.bool_]) -> Any:
            if array is None:
                return None
            return array.reshape(len(rows), *array.shape[ids.ndim :])[own]

        calls = {}
        for number in np.unique(members).tolist() or [0]:
            own = members == number
            calls[number] = rows[own], map_arrays(lambda a, o=own: part(a, o), values) | options
        return calls

    def _split_change(self, ids: Ids, values: dict[str, Any]) -> Calls:
        """As `_split`, without the entries whose id is -1."""
        if ids.min(initial=0) < NO_ROW:  # which a member might get as -1
            raise ValueError(f"ids holds {ids.min()}, which was never issued")
        if (real := ids != NO_ROW).all():
            return self._split(ids, values)
        return self._split(ids[real], map_arrays(lambda a: None if a is None else a[real], values))

    def _read(self, method: str, ids: Ids, values: dict[str, Any], **options: Any) -> Any:
        replies = self._ask(method, self._split(ids, values, **options))
        return merge([self._named(n, replies[n]) for n in sorted(replies)], ids % self._count)

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """As `ReplayBuffer.get`."""
        batch: Transitions = self._read("get", to_id_list(ids), {}, n_step=n_step, gamma=gamma)
        return batch

    def take(
        self, ids: ArrayLike, fields: Iterable[Any] | None = None, *, mask: ArrayLike | None = None
    ) -> Steps:
        """As `ReplayBuffer.take`."""
        steps: Steps = self._read("take", to_indexes("ids", ids), {}, fields=_listed(fields))
        if mask is not None:
            flags = to_stored("mask", mask, tuple(steps.ids.shape), np.dtype(bool))
            steps.mask = place(flags, self._device()) & steps.mask
        return steps

    def locate(self, ids: ArrayLike) -> Locations:
        """As `ReplayBuffer.locate`."""
        where: Locations = self._read("locate", to_indexes("ids", ids), {})
        return where

    def walk(
        self, ids: ArrayLike, offsets: ArrayLike, *, across: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """As `ReplayBuffer.walk`. A walk stays in the buffer that it starts in."""
        starts, moves = to_walks(ids, offsets)
        rows, valid = self._read("walk", starts, {"offsets": moves}, across=across)
        return rows, valid

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """As `ReplayBuffer.priorities`."""
        found: NDArray[np.float64] = self._read("priorities", to_indexes("ids", ids), {})
        return found

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """As `ReplayBuffer.update`."""
        named = to_indexes("ids", ids)
        fields, convert = self.fields | {"reward": _REWARD}, partial(_to_array, named.shape)
        values = {
            name: None if value is None else match_fields(name, fields[name], value, convert, True)
            for name, value in [("reward", reward), ("extras", extras)]
        }
        calls = self._split_change(named, values)
        if self._count > 1:
            self._ask("_rehearse", calls)
        return sum(self._ask("update", calls).values())

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """As `ReplayBuffer.update_priorities`."""
        named = to_indexes("ids", ids)
        values = to_stored("priorities", priorities, named.shape, np.dtype(np.float64))
        if (bad := ~(np.isfinite(values) & (values >= 0))).any():
            raise ValueError(
                f"priorities must be finite and not negative, got {values[bad][0]} "
                f"for id {named[bad][0]}"
            )
        calls = self._split_change(named, {"priorities": values})
        if self._count > 1:
            self._prioritize("_rehearse", calls)
        self._prioritize("update_priorities", calls)

    def _rehearse(self, ids: Ids, **values: Any) -> None:
        ask = self._prioritize if "priorities" in values else self._ask
        ask("_rehearse", self._split_change(ids, values))


def draw(member: BasicReplay, method: str, size: BatchSize, options: dict[str, Any]) -> Any:
    """One member's part of a draw, as a batch."""
    if method == "goals":
        return draw_goals(member, size, **options)
    if method == "sample_at" and not hasattr(member, method):
        return chunks.sample_at(member, size, **options)
    drawn = getattr(member, method)(size, **options)
    return Anchors(*drawn) if method == "sample_ids" else drawn


def renumbered(reply: Any, stride: int, first: int) -> Any:
    """What a read or a draw gave, with ``id * stride + first`` in place of each id."""

    def renumber(ids: Any) -> Any:
        return (ids * stride + first) | (ids >> 63)  # -1, which names no row, stays -1

    if isinstance(reply, tuple):  # a walk
        return renumber(reply[0]), reply[1]
    if isinstance(reply, Locations):
        reply.episode = renumber(reply.episode)
    elif isinstance(reply, Episodes):
        reply.id, reply.oldest = reply.id * stride + first, reply.oldest * stride + first
    elif isinstance(reply, Arrays):
        reply.ids = renumber(reply.ids)  # type: ignore[attr-defined]
    return reply


def total_stats(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the counts that every member keeps."""
    return {
        key: (max if key == "max_priority" else sum)(part[key] for part in parts)
        for key in parts[0]
        if all(key in part for part in parts)
    }


def merge(replies: list[Any], members: NDArray[Any]) -> Any:
    """Put each member's rows at the places where `members` has its number.

    The replies are batches, tuples or arrays, in the order of those numbers.
    """
    places = np.argsort(members, axis=None, kind="stable")

    def in_order(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        shape, start = (len(places), *parts[0].shape[1:]), 0
        is_numpy = isinstance(parts[0], np.ndarray)
        out = np.empty(shape, parts[0].dtype) if is_numpy else parts[0].new_empty(shape)
        for part in parts:
            out[places[start : start + len(part)]] = part
            start += len(part)
        return out.reshape((*np.shape(members), *out.shape[1:]))

    if isinstance(replies[0], Arrays):
        return type(replies[0])(**map_arrays(in_order, *(batch.as_dict() for batch in replies)))
    return map_arrays(in_order, *replies)


def _listed(fields: Any) -> Any:
    """An iterator would serve only the first member."""
    return list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else fields


def _to_array(leading: tuple[int, ...], name: str, field: Field, value: Any) -> Any:
    shape = (*leading, *field.shape)
    if field.dtype.kind in "iuO":  # NumPy alone would round some lists of large integers
        return to_stored(name, value, shape, field.dtype)
    if (array := to_numbers(name, value)).shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    return array
