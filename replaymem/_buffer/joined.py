"""Several buffers that answer as one: what `Mixture` and `ShardedBuffer` have in common.

An id modulo the number of members is its member's number. A subclass says how to reach the members,
and how to share a draw out among them.
"""

from __future__ import annotations

import abc
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.coerce import brief, to_count, to_flag, to_indexes, to_numbers, to_stored, to_walks
from .._util.nested import map_arrays, tuple_like
from ..batches import Locations, Sequences, Steps, Transitions
from ..fields import Field
from .members import Ids

Calls = Mapping[int, Sequence[Any]]  # the arguments for each member that is called

_MOST = 2**31 - 1
_REWARD = Field((), "float32")


class Need(NamedTuple):
    """Which rows a draw is among, in the words of `sample_ids`."""

    after: int = 0
    across: bool = False
    newest: int | None = None


class Joined(abc.ABC):
    @property
    @abc.abstractmethod
    def fields(self) -> dict[str, Any]:
        """The fields of its transitions, under the keys obs, action and extras."""

    @property
    @abc.abstractmethod
    def _count(self) -> int: ...

    @abc.abstractmethod
    def _ask(self, method: str, calls: Calls) -> dict[int, Any]:
        """Call a method of each `Member` that is named, and return the replies in that order."""

    @abc.abstractmethod
    def _draw(self, method: str, size: int, need: Need, options: dict[str, Any]) -> Any:
        """One batch from the members' `draw`."""

    @abc.abstractmethod
    def _prioritize(self, calls: Calls, rehearses: bool) -> None:
        """Call the members' `update_priorities`."""

    def _is_empty(self) -> bool:
        return not self

    def _uncount(self, ids: Ids) -> None:  # noqa: B027
        """As `ReplayBuffer._uncount`, if its members can have rate limits."""

    def sample(
        self, batch_size: int, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Transitions:
        """As `ReplayBuffer.sample`."""
        options = {"n_step": n_step, "gamma": gamma, "beta": beta}
        batch: Transitions = self._draw("sample", _size(batch_size), Need(), options)
        return batch

    def sample_sequences(
        self, batch_size: int, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences:
        """As `ReplayBuffer.sample_sequences`."""
        after = to_count("length", length, 1, _MOST) - 1
        need, options = Need(0 if pad else after), {"length": length, "pad": pad, "beta": beta}
        batch: Sequences = self._draw("sample_sequences", _size(batch_size), need, options)
        return batch

    def sample_windows(
        self,
        batch_size: int,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        fields: Iterable[Any] | None = None,
        beta: float = 0.4,
    ) -> Steps:
        """As `ReplayBuffer.sample_windows`."""
        after = to_count("length", length, 1, _MOST) - 1
        need = Need(0 if to_flag("pad", pad) else after, to_flag("across", across))
        options = {"length": length, "before": before, "across": across, "pad": pad}
        options |= {"fields": _listed(fields), "beta": beta}  # type: ignore[dict-item]
        batch: Steps = self._draw("sample_windows", _size(batch_size), need, options)
        return batch

    def sample_ids(
        self,
        count: int,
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
        size = to_count("count", count, 0, _MOST)
        drawn = self._draw("sample_ids", size, need, need._asdict() | {"beta": beta})
        return drawn.ids, drawn.weight

    def _sample_goals(self, batch_size: int, **options: Any) -> Any:
        return self._draw("_sample_goals", _size(batch_size), Need(), options)

    def _split(self, ids: Ids, values: tuple[Any, ...] = (), *others: Any) -> Calls:
        """Each member's ids and values, and then `others`. Some member is always named."""
        flat = ids.ravel()
        members = flat % self._count

        def rows(array: Any, own: NDArray[np.bool_]) -> Any:
            if array is None:
                return None
            return array.reshape(len(flat), *array.shape[ids.ndim :])[own]

        calls = {}
        for number in np.unique(members).tolist() or [0]:
            own = members == number
            calls[number] = (flat[own], *map_arrays(lambda a, o=own: rows(a, o), values), *others)
        return calls

    def _read(self, method: str, ids: Ids, values: tuple[Any, ...], *others: Any) -> Any:
        replies = self._ask(method, self._split(ids, values, *others))
        return merge(list(replies.values()), ids % self._count)

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """As `ReplayBuffer.get`."""
        wanted = to_indexes("ids", ids)
        if wanted.ndim != 1:
            raise ValueError(f"ids has shape {wanted.shape}, expected (count,)")
        batch: Transitions = self._read("read", wanted, (), "get", n_step, gamma)
        return batch

    def take(
        self, ids: ArrayLike, fields: Iterable[Any] | None = None, *, mask: ArrayLike | None = None
    ) -> Steps:
        """As `ReplayBuffer.take`."""
        steps: Steps = self._read("read", to_indexes("ids", ids), (), "take", _listed(fields))
        if mask is not None:
            steps.mask = to_stored("mask", mask, steps.ids.shape, np.dtype(bool))
        return steps

    def locate(self, ids: ArrayLike) -> Locations:
        """As `ReplayBuffer.locate`."""
        where: Locations = self._read("locate", to_indexes("ids", ids), ())
        return where

    def walk(
        self, ids: ArrayLike, offsets: ArrayLike, *, across: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """As `ReplayBuffer.walk`. A walk stays in the buffer that it starts in."""
        starts, moves = to_walks(ids, offsets)
        rows, valid = self._read("walk", starts, (moves,), across)
        return rows, valid

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """As `ReplayBuffer.update`."""
        self._update(ids, reward, extras, rehearses=True)
        return self._update(ids, reward, extras, rehearses=False)

    def _update(self, ids: ArrayLike, reward: Any, extras: Any, rehearses: bool) -> int:
        named = to_indexes("ids", ids)
        values = (
            None if reward is None else _arrays("reward", _REWARD, reward, named.shape),
            _arrays("extras", self.fields["extras"], extras, named.shape),
        )
        return sum(self._ask("update", self._split(named, values, rehearses)).values())

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """As `ReplayBuffer.update_priorities`."""
        calls = self._priorities(ids, priorities)
        self._prioritize(calls, rehearses=True)
        self._prioritize(calls, rehearses=False)

    def _rehearse_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        self._prioritize(self._priorities(ids, priorities), rehearses=True)

    def _priorities(self, ids: ArrayLike, priorities: ArrayLike) -> Calls:
        named = to_indexes("ids", ids)
        values = to_stored("priorities", priorities, named.shape, np.dtype(np.float64))
        if (bad := ~(np.isfinite(values) & (values >= 0))).any():
            raise ValueError(
                f"priorities must be finite and not negative, got {values[bad][0]} "
                f"for id {named[bad][0]}"
            )
        return self._split(named, (values,))


def merge(replies: list[Any], members: NDArray[Any]) -> Any:
    """Put each member's rows at the places where `members` has its number.

    The replies are batches or tuples, in the order of those numbers.
    """
    places = np.argsort(members, axis=None, kind="stable")

    def in_order(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        out, start = np.empty((len(places), *parts[0].shape[1:]), parts[0].dtype), 0
        for part in parts:
            out[places[start : start + len(part)]] = part
            start += len(part)
        return out.reshape((*np.shape(members), *out.shape[1:]))

    if isinstance(replies[0], tuple):
        return map_arrays(in_order, *replies)
    return type(replies[0])(*map_arrays(in_order, *(batch._parts() for batch in replies)))


def _size(batch_size: int) -> int:
    return to_count("batch_size", batch_size, 0, _MOST)


def _listed(fields: Any) -> Any:
    """An iterator would serve only the first member."""
    return list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else fields


def _arrays(name: str, fields: Any, value: Any, leading: tuple[int, ...]) -> Any:
    """Some of the fields' values as arrays, in plain dicts and tuples."""
    if isinstance(fields, Field):
        shape = (*leading, *fields.shape)
        if fields.dtype.kind in "iu":  # NumPy alone would round some lists of large ones
            return to_stored(name, value, shape, fields.dtype)
        if (array := to_numbers(name, value)).shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
        return array
    if isinstance(fields, dict) and isinstance(value, Mapping):
        value = dict(value)  # by its keys: a TensorDict iterates over its rows
        if unknown := [key for key in value if key not in fields]:
            known = brief(list(fields))
            raise ValueError(f"{name} has the unknown key {brief(unknown[0])}; expected {known}")
        return {key: _arrays(f"{name}[{key!r}]", fields[key], value[key], leading) for key in value}
    if isinstance(fields, tuple) and isinstance(value, tuple | list) and len(value) == len(fields):
        parts = (
            None if part is None else _arrays(f"{name}[{index}]", fields[index], part, leading)
            for index, part in enumerate(value)
        )
        return tuple_like(value, parts)
    if value is None and name == "extras":
        return None
    form = f"a tuple of {len(fields)}" if isinstance(fields, tuple) else "a dict"
    raise ValueError(f"{name} must be {form}, got {reprlib.repr(value)}")
