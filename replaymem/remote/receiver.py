"""The receiving half of adding exactly once, which a server and a Ray shard share."""

from __future__ import annotations

import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._util.coerce import to_count
from .._util.picking import NAMES, AsStored
from ..blocks import BREAK, NEWEST, NO_ROW, Arrivals, spec_of
from ..buffer import ReplayBuffer
from ..compose.copying import runs_of
from ..compose.epochs import rows_a_chunk
from ..compose.pausing import alone_in
from ..protocol import Ids
from .inbox import Inbox
from .outbox import Parcel

_WHOLE_EPISODES = -1  # in place of an environment
_MOST_WRITERS, _MOST_RINGS = 8192, 512
_SILENCE = 60.0  # seconds, after which a writer's ring is given up


class Standing(NamedTuple):
    """The answer to a parcel, in its writer's ids."""

    stored: int
    received: int
    """Where the next parcel must begin."""
    resumes: bool
    """Whether that may leave out the frames that earlier ones brought."""
    contested: list[int]
    """Environments whose episodes another writer has come into."""


class Receiver:
    """For one thread. A row goes on only from its own writer's row before it, with none lost.

    With `joins_by_state` it goes on from anyone's, if the states fit, as a local add does.
    """

    def __init__(
        self, buffer: ReplayBuffer, joins_by_state: bool = False, turn: float = math.inf
    ) -> None:
        """After `turn` seconds with one parcel, it leaves the rest until its writer asks again."""
        buffer._receipt(1)  # refused if it has no ledger
        self._turn = turn
        self._buffer, self._joins_by_state, self.spec = buffer, joins_by_state, spec_of(buffer)
        jpegs = list(buffer._jpeg_leaves())
        self._fields: list[Any] = [*NAMES, AsStored(jpegs)] if jpegs else list(NAMES)
        self._part = self._run = rows_a_chunk(buffer.fields)
        if (limit := buffer.limit) is not None:  # which lets a whole call through
            self._run = int(min(self._part, limit.slack / limit.samples_per_add)) or 1
        self._inboxes: OrderedDict[int, Inbox] = OrderedDict()  # the longest silent first
        self._with_rings: OrderedDict[int, Inbox] = OrderedDict()
        self._last_writers: dict[int, int] = {}  # by environment

    def receive(
        self, parcel: Parcel, priority: float = math.inf, previous: int = NO_ROW
    ) -> Standing:
        """Rows with no priority get `priority`. The oldest held goes on from the id `previous`."""
        inbox, resumes, contested = self._inbox_for(parcel), True, set[int]()
        if parcel.first == inbox.head and parcel.block is not None:
            resumes = inbox.unpack(parcel, parcel.block, self.spec, self._part)
        for run in self._runs_in(inbox):
            with alone_in(self._buffer) if len(run) > self._part else contextlib.nullcontext():
                for start in range(0, len(run), self._part):
                    arrivals = self._read(parcel.writer, inbox, run[start : start + self._part])
                    arrivals.priorities[arrivals.priorities == math.inf] = priority
                    if previous != NO_ROW and arrivals.first == parcel.held:
                        arrivals.follows[0] = previous
                    contested |= self._store(inbox, arrivals)
            if time.monotonic() - inbox.heard >= self._turn:
                break
        if parcel.open_envs is not None and parcel.stop == inbox.stored:
            self._close_others(inbox, {_WHOLE_EPISODES, *parcel.open_envs.tolist()})
        return Standing(inbox.stored, inbox.head, resumes, sorted(contested))

    def _inbox_for(self, parcel: Parcel) -> Inbox:
        writer = to_count("the writer", parcel.writer, 1, (1 << 62) - 1)
        held = to_count("the first id", parcel.held, most=1 << 61)
        stored = max(held, (self._buffer._receipt(writer) or [0])[0])
        inbox = self._inboxes.pop(writer, None)
        if inbox is None or inbox.stored < stored:  # after a gap, nothing goes on
            inbox = Inbox(stored)
        self._with_rings.pop(writer, None)
        self._forget_the_silent(now := time.monotonic())
        self._inboxes[writer] = self._with_rings[writer] = inbox
        inbox.heard = now
        return inbox

    def _forget_the_silent(self, now: float) -> None:
        if len(self._inboxes) == _MOST_WRITERS:
            self._inboxes.popitem(last=False)
        while self._with_rings:
            oldest = next(iter(self._with_rings.values()))
            is_spare = len(self._with_rings) >= _MOST_RINGS and not len(oldest.notes)
            if not (is_spare or now - oldest.heard > _SILENCE):
                break
            self._with_rings.popitem(last=False)[1].empty()

    def _runs_in(self, inbox: Inbox) -> Iterable[Ids]:
        """The rows that can be stored now. No other may come into a whole episode."""
        if inbox.ring is None or not len(inbox.notes):
            return []
        where = inbox.ring.locate(ids := np.arange(inbox.stored, inbox.head))
        starts = (where.env != _WHOLE_EPISODES) | (where.before == 0)
        starts[0] = True
        places = np.flatnonzero(starts)
        if where.env[-1] == _WHOLE_EPISODES and not inbox.notes["ends"][-1]:
            ids, places = ids[: places[-1]], places[:-1]
        return runs_of(ids, places, self._run)

    def _read(self, writer: int, inbox: Inbox, ids: Ids) -> Arrivals:
        ring: Any = inbox.ring
        steps, envs = ring.take(ids, self._fields), ring.locate(ids).env
        notes, follows = inbox.notes[: len(ids)], np.where(steps.first, NO_ROW, NEWEST)
        ends, is_free = notes["ends"].copy(), (envs != _WHOLE_EPISODES) & self._joins_by_state
        distinct, places = np.unique(envs, return_index=True)
        kept = [inbox.newest.get(env, (0, NO_ROW))[1] for env in distinct.tolist()]
        follows[places] = np.where(steps.first[places], NO_ROW, kept)
        follows[notes["breaks"]] = BREAK
        follows[is_free] = NEWEST
        ends[is_free] &= (steps.terminated | steps.truncated)[is_free]
        return Arrivals(writer, inbox.stored, steps, envs, follows, ends, notes["priority"].copy())

    def _store(self, inbox: Inbox, arrivals: Arrivals) -> set[int]:
        """Returns the environments in which it met another writer's rows."""
        writer, envs = arrivals.writer, arrivals.envs
        first = self._buffer._add_arrivals(arrivals)
        going_on = envs[(arrivals.follows >= 0) & (envs != _WHOLE_EPISODES)].tolist()
        contested = {env for env in going_on if self._last_writers[env] != writer}
        lasts = dict(zip(envs.tolist(), range(len(envs)), strict=True))
        inbox.newest |= {env: (arrivals.first + n, first + n) for env, n in lasts.items()}
        self._last_writers |= dict.fromkeys(lasts, writer)
        inbox.move_on(len(envs))
        return contested

    def _close_others(self, inbox: Inbox, open_envs: set[int]) -> None:
        ended = {env: inbox.newest.pop(env)[1] for env in inbox.newest.keys() - open_envs}
        if ended and not self._joins_by_state:
            self._buffer._end_episodes_at(ended)
        if inbox.newest.keys() == {_WHOLE_EPISODES} and inbox.ring and len(inbox.ring) > self._part:
            inbox.empty()  # a long episode's memory
