"""`connect`: a served buffer, as a `Replay` that can also add."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._options import description, spec
from .._os.forks import at_fork
from .._util.coerce import to_count, to_real, to_seed
from .._util.liveness import is_running
from ..batches import Episodes, Transitions
from ..compose import epochs
from ..compose.joined import Calls, Need, renumbered
from ..protocol import Ids
from . import wire
from .adding import RemoteAdding
from .channel import Channel, RestartedError
from .outbox import Outbox
from .sender import Sender, check_alike
from .spool import claim, has_outbox, reopen, write_names
from .tickets import Ticket

_LIFE_SHIFT, _LIVES = 40, 1 << 14
_BACKLOG_BYTES, _FEWEST_WAITING, _MOST_WAITING = 1 << 29, 2000, 100_000
_JPEG_RATIO = 10

_clients: weakref.WeakSet[RemoteBuffer] = weakref.WeakSet()


def connect(
    ticket: str,
    spool: str | os.PathLike[str] | None = None,
    *,
    backlog: int | None = None,
    timeout: float = 60.0,
) -> RemoteBuffer:
    """Reach the buffer that `serve` offers.

    Parameters
    ----------
    ticket : str
        The server's.
    spool : path, optional
        A folder in which unsent steps outlive this process. The next to connect with it sends
        them, and need not wait for the server. Linux only.
    backlog : int, optional
        How many steps may wait to be sent, and so the most that one call can add. The default is
        100,000, or down to 2,000 if they would take over 512 MiB. A spool keeps its first.
    timeout : float
        The seconds for which this call, a read or `close` waits for a server that is out of reach.
        Adds wait for as long as it takes.
    """
    backlog = None if backlog is None else to_count("backlog", backlog, 1, spec.MAX_CAPACITY)
    folder = None if spool is None else Path(spool)
    return RemoteBuffer(Ticket.parse(ticket), folder, backlog, to_real("timeout", timeout))


class RemoteBuffer(RemoteAdding):
    """What `connect` returns. Any thread may use it, and a copy of it connects by itself.

    Its reads see the steps that the server has stored, so `flush` first to see your own.
    """

    def __init__(
        self, ticket: Ticket, spool: Path | None, backlog: int | None, timeout: float
    ) -> None:
        self._ticket, self._timeout, self._has_spool = ticket, timeout, spool is not None
        self._life = 0
        self._first_ids: dict[int, int] = {}  # by life
        self._channels: list[Channel] | None = []
        with contextlib.ExitStack() as undo:
            if spool is not None:
                claim(spool, undo)
            if spool is not None and has_outbox(spool):
                outbox = reopen(spool)
                self._spec = outbox.spec
            else:
                self._greet()
                outbox = Outbox.like(self._spec, _backlog_for(self._spec, backlog), spool)
            if spool is not None:
                write_names(spool, outbox)
            self._begin(outbox, undo.pop_all() if self._has_spool else None)
        if self._has_spool:
            self._sender.note_ending()  # of whatever the last process was doing

    def _begin(self, outbox: Outbox, spool: contextlib.ExitStack | None = None) -> None:
        self._sender = Sender(outbox, self._new_channel(), self._timeout, spool)
        self._latest: tuple[int, bytes | None] = 0, None
        self._fetch: tuple[threading.Thread, float] | None = None
        _clients.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """The ticket is among it."""
        names = ["_ticket", "_timeout", "_has_spool", "_life", "_first_ids", "_spec"]
        return {name: vars(self)[name] for name in names} | {"outbox": self._sender.outbox.spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        own = vars(self).pop("outbox")
        self._channels = []
        self._begin(Outbox.like(own, own["capacity"]))
        if self._has_spool:
            self._sender.refusal = RuntimeError(
                "a spool serves only the process that connected; connect here, with another folder"
            )

    def _new_channel(self) -> Channel:
        return Channel(self._ticket, self._timeout)

    def _idle_channels(self) -> list[Channel]:
        if (channels := self._channels) is None:
            raise ValueError("the buffer is closed")
        return channels

    def _send(self, life: int, method: str, *arguments: Any) -> Any:
        channels = self._idle_channels()
        try:
            channel = channels.pop()
        except IndexError:
            channel = self._new_channel()
        try:
            return channel.call(life, method, *arguments, meanwhile=self._idle_channels)
        finally:
            channels.append(channel)

    def _greet(self) -> None:
        life, options, *_ = self._send(0, "greet", [])
        if hasattr(self, "_spec"):
            check_alike(self._spec | {"num_envs": 1}, options)
        firsts = self._first_ids
        first = (life % _LIVES + 1) << _LIFE_SHIFT if firsts else 0  # as in every copy
        while first in firsts.values():
            first += 1 << _LIFE_SHIFT
        self._first_ids = {life: first} | firsts
        self._spec, self._life = options, life

    def _call(self, ask: Callable[[int], tuple[Any, ...]]) -> tuple[Any, int]:
        """`ask` makes the request from the first id of the server's life, which is returned too.

        A restarted learner may give old ids to other rows, so each server's rows have their own.
        """
        while True:
            life = self._life
            first = self._first_ids.get(life, 0)
            try:
                return self._send(life, *ask(first)), first
            except RestartedError:
                self._greet()

    def _tell(self, method: str, *arguments: Any) -> Any:
        return self._call(lambda _: (method, *arguments))[0]

    @property
    def capacity(self) -> int:
        """That of the served buffer."""
        return int(self._tell("stats")["capacity"])

    @property
    def num_envs(self) -> int:
        """How many environments add steps to it, from all actors."""
        return self._sender.outbox.buffer.num_envs

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if it samples uniformly."""
        alpha: float | None = self._spec["alpha"]
        return alpha

    @property
    def summed(self) -> tuple[str, ...]:
        """The names of the extras that n-step windows sum."""
        return tuple(self._spec["summed"])

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of the served buffer, under the keys obs, action and extras."""
        return {name: description.fields_of(part) for name, part in self._spec["fields"].items()}

    @property
    def unsent(self) -> int:
        """How many of its steps the server has yet to store."""
        return self._sender.unsent

    @property
    def lost(self) -> int:
        """How many of its steps a restarted server lacks, and could not be sent again."""
        return self._sender.lost

    def latest(self, wait: float | None = None) -> bytes | None:
        """The newest bytes that a server has published, or None if none has.

        It gives the same object until there are newer ones. Fetching them goes on in the
        background, and it waits only until `wait` seconds after that began. The default is one
        second, or the client's `timeout` until a server has answered it.
        """
        usual = 1.0 if self._latest[0] else self._timeout
        wait = usual if wait is None else to_real("wait", wait)
        self._idle_channels()  # refused if it is closed
        if self._fetch is None or not is_running(self._fetch[0]):
            thread = threading.Thread(target=self._refresh, name="replaymem-fetch", daemon=True)
            thread.start()
            self._fetch = thread, time.monotonic()
        thread, began = self._fetch
        thread.join(max(began + wait - time.monotonic(), 0))
        return self._latest[1]

    def _refresh(self) -> None:
        while self._channels is not None:
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                known, data = self._latest
                version, data = self._send(0, "latest", known) or (known or -1, data)
                self._latest = version, data
                return
            time.sleep(1)

    _count = 1

    def _ask(self, method: str, calls: Calls) -> dict[int, Any]:
        ((ids, options),) = calls.values()
        is_change = method in ["update", "update_priorities", "_rehearse"]
        if not is_change and _are_foreign(ids, self._first_ids.get(self._life, 0)).any():
            self._greet()  # a copy may have met the next server first
        reply, first = self._call(
            lambda first: ("ask", method, _own(ids, first, is_change), options)
        )
        return {0: renumbered(reply, 1, first) if first else reply}

    def _prioritize(self, method: str, calls: Calls) -> None:
        self._ask(method, calls)

    def _draw(
        self, method: str, shape: tuple[int, ...], need: Need, options: dict[str, Any]
    ) -> Any:
        batch, first = self._call(lambda _: ("draw", method, shape, options))
        return renumbered(batch, 1, first) if first else batch

    def _span(self) -> tuple[int, int]:
        stats, first = self._call(lambda _: ("stats",))
        return first + stats["evicted"], first + stats["added"]

    def ids(self) -> NDArray[np.int64]:
        """The ids of the live rows. They are the served buffer's, until a server restarts."""
        return np.arange(*self._span())

    def _are_live(self, ids: Ids) -> NDArray[np.bool_]:
        oldest, stop = self._span()
        return (oldest <= ids) & (ids < stop)

    def _list_episodes(self) -> Episodes:
        table, first = self._call(lambda _: ("episodes",))
        episodes: Episodes = renumbered(table, 1, first)
        return episodes

    def stats(self) -> dict[str, Any]:
        """As `ReplayBuffer.stats`."""
        return dict(self._tell("stats"))

    def __len__(self) -> int:
        return int(self._tell("stats")["size"])

    def seed(self, seed: int | None) -> None:
        """Restart the served buffer's random stream, from which all its clients draw."""
        to_seed(seed)
        self._tell("seed", seed)

    def relabel(self, fn: Callable[[Transitions], ArrayLike]) -> None:
        """As `ReplayBuffer.relabel`. The rows come here for `fn` to see."""
        epochs.relabel(self, fn)

    def _draws_by_priority(self) -> bool:
        return True

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self._tell("entropy"))

    def _has_learnt_rewards(self) -> bool:
        return bool(self._tell("relabelled"))

    def _facts(self) -> dict[str, str] | None:
        if self._channels is None:
            return None
        return {"server": self._ticket.address, "unsent": f"{self.unsent:,}"}

    def __repr__(self) -> str:
        return f"<RemoteBuffer: {'closed' if self._channels is None else self._ticket.address}>"

    def close(self) -> None:
        """Send the remaining steps, and disconnect. Python does the first as it exits, too.

        Without a spool, it raises `TimeoutError` if they stay unsent for `timeout` seconds.
        """
        channels, self._channels = self._channels, None
        if channels is None:
            return
        while channels:
            channels.pop().close()
        self._sender.finish()

    def __enter__(self) -> RemoteBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _are_foreign(ids: Ids, first: int) -> NDArray[np.bool_]:
    return np.asarray((ids >= 0) & (ids >> _LIFE_SHIFT != first >> _LIFE_SHIFT))


def _own(ids: Ids, first: int, is_change: bool) -> Ids:
    """The server's ids. Those of an earlier server are skipped by a change, as evicted ones are."""
    foreign, own = _are_foreign(ids, first), np.where(ids < 0, ids, ids - first) if first else ids
    if not foreign.any():
        return own
    if not is_change:
        raise ValueError(
            f"ids holds {ids[foreign][0]}, which is from before a restart or was never issued"
        )
    return np.where(foreign, -1, own)


def _backlog_for(options: spec.Spec, given: int | None) -> int:
    step = state = 0
    for root, part in options["fields"].items():
        for _, leaf in description.leaves(root, part):
            width = 1 if leaf["store"] in ["text", "jpeg"] else np.dtype(leaf["store"]).itemsize
            size = width * math.prod(leaf["shape"])
            step += size // leaf["frame_stack"] // (_JPEG_RATIO if description.is_jpeg(leaf) else 1)
            state += size
    if 4 * state > wire.MOST_REQUEST_BYTES:
        raise ValueError(f"a step of {state:,} bytes is too large to be sent")
    fitting = min(max(_BACKLOG_BYTES // (step or 1), _FEWEST_WAITING), _MOST_WAITING)
    return given or max(fitting, 4 * options["num_envs"])


def _start_anew_in_child() -> None:
    """The parent sends the steps that it has taken, and keeps its sockets and its spool."""
    for client in list(_clients):
        if client._channels is not None:
            client.__setstate__(client.__getstate__())


at_fork(after_in_child=_start_anew_in_child)
