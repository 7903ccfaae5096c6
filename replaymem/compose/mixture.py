"""`Mixture`: batches that take a fixed share of their rows from each of several buffers."""

from __future__ import annotations

import contextlib
import math
import reprlib
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.apportion import apportion
from .._util.batching import batch_sizes
from .._util.coerce import brief, to_finite, to_indexes, to_seed
from .._util.errors import NothingToDrawError
from .._util.nested import map_arrays
from .._util.tensors import join, to_host
from ..batches import Episodes
from ..protocol import BasicReplay, Hooks, Ids, are_live, check_replay, hooks, pause
from .chunks import take_at
from .episodes import list_episodes
from .joined import Calls, Joined, Need, draw, total_stats
from .replay import Replay, View
from .selection import Selection
from .summaries import in_brief

_FINEST_SHARE = 10**9  # shares are read as fractions, so that 0.15 and 0.25 of 10 tie as written
_NO_PAUSE = contextlib.nullcontext()


class Mixture(Joined):
    """Draws a fixed share of every batch from each of several buffers with the same fields.

    The counts follow the shares, and the rows lie in the members' order. Fractions of a row carry
    over to later batches. An empty member's share goes to the others. Weights are each member's
    own. Add to the members themselves. A mixture of `DeviceBuffer`s gives tensors.

    A mixture has ids of its own, which its methods take. `update_priorities` skips the members that
    have no priorities.

    `newest` counts within each member. A member's rate limit counts the rows drawn from it, and
    makes the whole draw wait. If all members are empty and one has a limit, a draw waits until any
    has rows. If one refuses a draw, no limit counts it, but the random streams of those before it
    have moved on. There is no `paused`, and no `out`.

    Parameters
    ----------
    buffers : list of Replay
    shares : list of float, optional
        They need not sum to 1. The default is equal shares.

    Examples
    --------
    >>> from replaymem import Field, ReplayBuffer
    >>> demos, online = (ReplayBuffer(9, Field((), "int8"), Field((), "int8")) for _ in range(2))
    >>> demos.add(1, 0, 0.0, 1, True)
    >>> online.add(2, 0, 0.0, 2, True)
    >>> Mixture([demos, online], shares=[0.25, 0.75]).sample(4).obs.tolist()
    [1, 2, 2, 2]
    """

    _owed: tuple[float, ...] = ()  # the fractions of a row that each member is behind its share

    def __init__(self, buffers: Iterable[BasicReplay], shares: ArrayLike | None = None) -> None:
        if not isinstance(buffers, Iterable):
            raise TypeError(f"buffers must be a list of buffers, got {type(buffers).__name__}")
        self._buffers = tuple(buffers)
        _check_alike(self._buffers)
        self.shares = np.ones(self._count) if shares is None else shares

    @property
    def buffers(self) -> tuple[Any, ...]:
        """The members."""
        return self._buffers

    @property
    def shares(self) -> tuple[float, ...]:
        """Each member's share of a batch. It can be assigned."""
        return self._shares[0]

    @shares.setter
    def shares(self, shares: ArrayLike) -> None:
        values = to_finite("shares", shares)
        if values.shape != (self._count,) or values.min() < 0 or not values.any():
            raise ValueError(
                f"shares must be {self._count} numbers, none negative and not all 0, "
                f"got {reprlib.repr(shares)}"
            )
        exact = [Fraction(share) for share in (values / values.max()).tolist()]
        plain = [share.limit_denominator(_FINEST_SHARE) or share for share in exact]
        unit = math.lcm(*(share.denominator for share in plain))
        self._shares = tuple(values.tolist()), [int(share * unit) for share in plain]

    @property
    def fields(self) -> dict[str, Any]:
        """The first member's fields, under the keys obs, action and extras."""
        return self._buffers[0].fields

    @property
    def alpha(self) -> float | None:
        """That of the first member that has priorities, or None."""
        return next((of.alpha for of in self._buffers if of.alpha is not None), None)

    @property
    def summed(self) -> tuple[str, ...]:
        """The names of the extras that n-step windows sum."""
        return self._buffers[0].summed

    @property
    def _count(self) -> int:
        return len(self._buffers)

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    def ids(self) -> NDArray[np.int64]:
        """The live ids: each member's in turn."""
        parts = [of.ids() * self._count + n for n, of in enumerate(self._buffers)]
        ids: NDArray[np.int64] = join("ids", parts)
        return ids

    def stats(self) -> dict[str, Any]:
        """As `ReplayBuffer.stats`, over all members, of the counts that every one keeps."""
        return total_stats([buffer.stats() for buffer in self._buffers])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._buffers)}, shares={list(self.shares)})"

    def seed(self, seed: int | None) -> None:
        """Restart each member's random stream, from a seed of its own that follows from `seed`."""
        generator = np.random.default_rng(to_seed(seed))
        for buffer in self._buffers:
            buffer.seed(int(generator.integers(2**63)))
        # From a random point, or a loader's short-lived workers would never reach a rare member.
        owed = generator.random(self._count) - 0.5
        owed[np.argmax(self.shares)] -= owed.sum()
        self._owed = tuple(owed.tolist())

    def split(self, ids: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each of the mixture's ids, the number of its member and that member's own id."""
        named = to_indexes("ids", ids)
        if named.min(initial=0) < 0:
            raise ValueError(f"ids holds {named.min()}, which was never issued")
        return named % self._count, named // self._count

    def _narrowed(self, selection: Selection) -> Replay:
        """A mixture of views keeps the shares, and has the same ids."""
        views = []
        for number, member in enumerate(self._buffers):
            own = selection.of_member(number, self._count)
            views.append(
                member._narrowed(own) if isinstance(member, Mixture | View) else View(member, own)
            )
        return Mixture(views, self.shares)

    def _list_episodes(self) -> Episodes:
        tables = map(list_episodes, self._buffers)
        return Episodes.concatenate([self._named(n, table) for n, table in enumerate(tables)])

    def _are_live(self, ids: Ids) -> NDArray[np.bool_]:
        rows, members = np.divmod(ids, self._count)
        live = np.zeros(ids.shape, bool)
        for number, member in enumerate(self._buffers):
            live[members == number] = are_live(member, rows[members == number])
        return live

    def _generator(self) -> np.random.Generator | None:
        return next(filter(None, (hooks(of)._generator() for of in self._buffers)), None)

    def _made_of(self) -> tuple[Any, ...]:
        return self._buffers

    def _facts(self) -> dict[str, str] | None:
        if any(hooks(member)._facts() is None for member in self._buffers):
            return None
        shares = np.divide(self.shares, sum(self.shares))
        return {
            f"member {number}": f"{shares[number]:.1%} from {in_brief(member)}"
            for number, member in enumerate(self._buffers)
        }

    def _device(self) -> Any:
        return hooks(self._buffers[0])._device()

    def _ask(self, method: str, calls: Calls) -> dict[int, Any]:
        replies = {}
        # A member that cannot rehearse a change goes first, so that its refusal changes no other.
        for number in sorted(calls, key=lambda n: isinstance(self._buffers[n], Hooks)):
            buffer, (ids, options) = self._buffers[number], calls[number]
            try:
                if method == "_rehearse" and not isinstance(buffer, Hooks):
                    buffer.update(ids)  # of nothing, which at least checks the ids
                elif method == "take_at":  # which a member need not have
                    replies[number] = take_at(buffer, ids, **options)
                else:
                    replies[number] = getattr(buffer, method)(ids, **options)
            except ValueError as error:
                raise _in_member(number, error) from error
        return replies

    def _draw(
        self, method: str, shape: tuple[int, ...], need: Need, options: dict[str, Any]
    ) -> Any:
        weights = self._weights_once_filled(waits=all(shape))
        owed = self._owed
        wanted: dict[int, dict[int, int]] = {}  # how many rows, by member and then by batch
        for batch, size in enumerate(batch_sizes(shape)):
            rows, owed = apportion(size, weights, owed)
            for number, count in enumerate(rows):
                if count:
                    wanted.setdefault(number, {})[batch] = count
        parts: dict[tuple[int, int], Any] = {}
        try:
            for number, counts in (wanted or {weights.index(max(weights)): {0: 0}}).items():
                member = self._buffers[number]
                # In one pause, several draws wait for a rate limit only once.
                with pause(member) if len(counts) > 1 else _NO_PAUSE:
                    for batch, count in counts.items():
                        drawn = draw(member, method, count, options)
                        parts[batch, number] = self._named(number, drawn)
        except BaseException as error:
            for part in parts.values():
                self._uncount(part.ids)
            if isinstance(error, ValueError):
                raise _in_member(number, error) from error
            raise
        self._owed = owed
        first, *others = (parts[place] for place in sorted(parts))
        return type(first).concatenate([first, *others]) if others else first

    def _weights_once_filled(self, waits: bool) -> list[int]:
        """The shares of the members that have rows. If none has, a rate limit waits for some."""
        members = list(zip(self._shares[1], self._buffers, strict=True))
        deadline: float | None = 0 if waits else None
        while not any(weights := [share and share * bool(of) for share, of in members]):
            if deadline is None:
                raise NothingToDrawError("cannot sample: every member that has a share is empty")
            deadline = self._wait_to_draw(deadline)
        return weights

    def _wait_to_draw(self, deadline: float) -> float | None:
        """Sleep on the first member whose limit holds draws back. None if there is no such one."""
        for share, buffer in zip(self._shares[1], self._buffers, strict=True):
            if share and (kept := hooks(buffer)._wait_to_draw(deadline)):
                return kept
        return None

    def _uncount(self, ids: Ids) -> None:
        draws = to_host(ids) if ids.ndim == 1 else to_host(ids).max(1)  # a window counts once
        for number, (own, _) in self._split_change(draws, {}).items():
            hooks(self._buffers[number])._uncount(own)

    def _prioritize(self, method: str, calls: Calls) -> None:
        if self.alpha is None:
            raise ValueError("no member of the mixture has priorities; build one with alpha=")
        own = {n: call for n, call in calls.items() if self._buffers[n].alpha is not None}
        if method == "_rehearse":  # an update of nothing checks the others' ids
            own = {n: (ids, {}) for n, (ids, _) in calls.items()} | own
        self._ask(method, own)


def _in_member(number: int, error: ValueError) -> ValueError:
    own = ", whose own ids these are" if str(error).startswith("ids holds") else ""
    return ValueError(f"{error} (in member {number} of the mixture{own})")


def _check_alike(buffers: tuple[BasicReplay, ...]) -> None:
    if not buffers:
        raise ValueError("a mixture needs at least one buffer")
    forms = []
    for buffer in buffers:
        check_replay("each of buffers", buffer)
        shapes = map_arrays(lambda field: f"{field.dtype}{list(field.shape)}", buffer.fields)
        forms.append(shapes | {"summed": sorted(buffer.summed)})
    if len(places := {str(hooks(of)._device() or "the host") for of in buffers}) > 1:
        raise ValueError(
            f"the members must lie in one place, but they are on {' and '.join(sorted(places))}; "
            "DeviceBuffer.from_buffer copies a host buffer to a device"
        )
    for number, form in enumerate(forms):
        for name, first in forms[0].items():
            if form[name] != first:
                raise ValueError(
                    f"the members must have the same fields, but {name} is {brief(first)} in "
                    f"member 0 and {brief(form[name])} in member {number}"
                )
