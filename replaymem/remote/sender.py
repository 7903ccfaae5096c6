"""Empties an outbox into a server, from a thread that runs only while it has steps to send."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import threading
import time
import warnings
from collections.abc import Callable

from .._options import spec
from .._options.description import fields_of
from .._util.liveness import has_main_ended
from .._util.nested import leaves, paths_of
from .channel import Channel, RestartedError
from .outbox import Outbox
from .receiver import Standing

_log = logging.getLogger("replaymem.remote")

_GATHERING = 0.01  # seconds for which steps collect, so that an actor seldom has to give way
_LINGERING = 100  # such waits with nothing to send, after which the thread ends
_RETRY = 0.5
_SPOOL_PATIENCE = 3.0  # with a server that takes nothing at the end; the steps are safe anyway
_BRIEF_PATIENCE = 0.5  # the same, if no step waits
_THREAD = "replaymem-send"


class _StoppedError(Exception):
    pass


class Sender:
    """Whoever adds must call `attend` before and after, whenever `needs_attention` is set."""

    def __init__(
        self, outbox: Outbox, channel: Channel, timeout: float, spool: contextlib.ExitStack | None
    ) -> None:
        """`spool` holds the claim on the outbox's folder, if it has one."""
        self.outbox, self._channel, self._is_spooled = outbox, channel, spool is not None
        self._claim = spool or contextlib.ExitStack()
        self._patience = min(timeout, _SPOOL_PATIENCE) if spool else timeout
        self.add, self.needs_attention = outbox.buffer.add, True
        self.refusal: Exception | None = None  # which every add raises, until it is cleared
        self._gaps: list[range] = []  # of ids that the server lacks for good
        self._endings = self._told_endings = 0
        self._life, self._turn, self._next, self._resumes = 0, 0, 0, False
        self._trouble: str | None = None
        self._contested: set[int] = set()
        self._progressed = time.monotonic()
        self._is_closing = self._is_stopped = self._is_borrowing = self._has_given_up = False
        self._running = threading.Lock()
        # Ctrl-C cannot break these queues, as it can an Event.
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters: set[queue.SimpleQueue[None]] = set()

    @property
    def unsent(self) -> int:
        return self.outbox.head - self.outbox.held

    @property
    def lost(self) -> int:
        return sum(map(len, self._gaps))

    def note_ending(self) -> None:
        self._endings += 1
        self._start()

    def attend(self, has_added: bool) -> None:
        if self._is_closing:
            raise ValueError("the buffer is closed")
        if has_added:
            self._start()
        else:
            self._check_refusal()

    def _check_refusal(self) -> None:
        if self.refusal is not None:
            raise type(self.refusal)(*self.refusal.args)

    def wait_for_room(self, steps: int) -> None:
        outbox, capacity = self.outbox, self.outbox.buffer.capacity
        if steps > capacity:
            raise ValueError(
                f"{steps:,} steps at once are more than may wait to be sent; connect with a "
                f"backlog above {capacity:,}"
            ) from None
        self._wait_until(lambda: outbox.head + steps - capacity <= outbox.held)

    def flush(self, timeout: float | None) -> None:
        head = self.outbox.head
        self._endings += head > 0  # always ask, since the server may have gone back meanwhile
        endings = self._endings
        self._wait_until(
            lambda: self._told_endings >= endings and self.outbox.held >= head,
            math.inf if timeout is None else time.monotonic() + timeout,
        )

    def finish(self) -> None:
        """Send what is left, for as long as that gets anywhere."""
        try:
            self._is_closing = self.needs_attention = True
            self.flush(None)
        except (RuntimeError, TimeoutError, ValueError):
            if self.unsent and not self._is_spooled:
                raise
        finally:
            self._is_stopped = True
            self._nudges.put(None)
            with self._running, self._claim:
                self._channel.close()
                self.outbox.buffer.close()

    def _wait_until(self, is_done: Callable[[], bool], deadline: float = math.inf) -> None:
        began, woken = time.monotonic(), queue.SimpleQueue[None]()
        try:
            self._waiters.add(woken)
            while not is_done():
                self._check_refusal()
                if time.monotonic() > deadline or (self._is_closing and self._has_stalled(began)):
                    cause = self._trouble or "the server has not taken them"
                    if not self.unsent:
                        raise TimeoutError(self._trouble or "the server has not answered")
                    raise TimeoutError(f"{self.unsent:,} steps are not stored: {cause}")
                self._start()
                self._nudges.put(None)
                with contextlib.suppress(queue.Empty):
                    woken.get(timeout=0.1)
        finally:
            self._waiters.discard(woken)

    def _has_stalled(self, since: float = -math.inf) -> bool:
        waited = time.monotonic() - max(since, self._progressed)
        return waited > (self._patience if self.unsent else _BRIEF_PATIENCE)

    def _start(self) -> None:
        if self._is_stopped or self._running.locked():
            return
        if not self._has_given_up:
            self._progressed = time.monotonic()
        if not _is_exiting():
            # No daemon, so that Python sends the last steps before it exits.
            with contextlib.suppress(RuntimeError):  # it has no thread to spare
                threading.Thread(target=self._run, name=_THREAD, daemon=False).start()
                return
        self._run(is_borrowing=True)

    def _has_work(self) -> bool:
        return not self._is_stopped and (self.unsent > 0 or self._told_endings < self._endings)

    def _run(self, is_borrowing: bool = False) -> None:
        """It takes the lock itself, so that no Ctrl-C can leave that held with no thread."""
        while self._running.acquire(blocking=False):
            try:
                self._is_borrowing = is_borrowing  # the caller's thread
                self._send_until_idle()
            except _StoppedError:
                return
            finally:
                self.needs_attention = True
                self._running.release()
            # A step that was added just before that flag was set started no thread.
            with contextlib.suppress(ValueError):  # it is closed
                if self._has_work():
                    continue
            return

    def _send_until_idle(self) -> None:
        idle, last = 0, math.inf
        while idle < _LINGERING:
            self.needs_attention = self._is_closing or self.refusal is not None
            if last == math.inf and _is_exiting():  # a daemon thread may never stop adding
                last = self.outbox.head
            if not self._has_work():
                if self._is_stopped or self._is_borrowing or last < math.inf:
                    return
                idle, self._progressed = idle + 1, time.monotonic()
                self._rest(_GATHERING)
                continue
            idle = 0
            try:
                is_behind = self._send()
            except RestartedError:
                self._life = 0
            except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
                self._note_trouble(error)
            else:
                if self.outbox.held >= last:
                    raise _StoppedError
                self._rest(0 if is_behind else _GATHERING)

    def _rest(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._nudges.get(timeout=seconds)

    def _check_stopped(self) -> None:
        if self._is_stopped:
            raise _StoppedError
        if (self._is_borrowing or _is_exiting()) and self._has_stalled():
            if self.unsent and not (self._is_spooled or self._has_given_up):
                _log.error("%d steps are lost, since no server took them before exit", self.unsent)
            self._has_given_up = self.unsent > 0
            raise _StoppedError

    def _note_trouble(self, error: Exception) -> None:
        if str(error) != self._trouble:
            _log.warning("Steps wait to be sent: %s", error)
        self._trouble, self._life = str(error), 0
        if isinstance(error, TypeError | ValueError):  # which no wait is likely to mend
            self.refusal, self.needs_attention = error, True
        self._wake_waiters()
        for _ in range(round(_RETRY / _GATHERING)):
            self._check_stopped()
            time.sleep(_GATHERING)

    def _wake_waiters(self) -> None:
        for waiter in list(self._waiters):
            waiter.put(None)

    def _send(self) -> bool:
        """One parcel. Says whether the next must follow at once."""
        if not self._life:
            self._greet()
        outbox, endings, turn = self.outbox, self._endings, self._turn
        parcel = outbox.parcel(self._next, self._resumes, turn)
        reply = self._channel.call(self._life, "add", *parcel, meanwhile=self._check_stopped)
        standing = Standing(*reply)
        # The original of a copied spool may have gone further in that turn.
        stored, received = self._own(turn, standing.stored), self._own(turn, standing.received)
        if received > self._next or stored > outbox.held:
            self._progressed, self._has_given_up = time.monotonic(), False
        outbox.hold_from(stored)
        self._next, self._resumes = received, standing.resumes
        is_behind = parcel.open_envs is None or stored != parcel.stop
        if not is_behind and turn + 1 < len(outbox.names):
            self._turn, self._resumes, is_behind = turn + 1, False, True
        self._told_endings = self._told_endings if is_behind else endings
        self._trouble = self.refusal = None
        self._wake_waiters()
        if new := set(standing.contested) - self._contested:
            self._contested |= new
            warnings.warn(
                f"another actor also adds to env={min(new)}, which cuts the episodes of both "
                "short; give each actor env numbers of its own",
                RuntimeWarning,
                stacklevel=1,
            )
        return is_behind

    def _greet(self) -> None:
        """Find out where this server stands, which after a restart may be further back."""
        outbox, held = self.outbox, self.outbox.held
        life, options, turn, stored = self._channel.call(
            0, "greet", [name for _, name in outbox.names], meanwhile=self._check_stopped
        )
        check_alike(outbox.spec, options)
        first = 0 if turn is None else self._own(turn, stored)
        outbox.hold_from(held if stored is None else first)
        earlier, kept = self.lost, [gap for gap in self._gaps if gap.stop <= first]
        self._gaps = [*filter(None, [*kept, range(first, outbox.held)])]
        if self.lost > earlier:
            _log.warning("The server lacks %d steps that an earlier one had stored", self.lost)
        self._turn = max(turn or 0, sum(start < outbox.held for start, _ in outbox.names[1:]))
        self._life, self._next, self._resumes = life, outbox.held, False

    def _own(self, turn: int, id: int) -> int:
        if (id := self.outbox.within(turn, id)) > self.outbox.head:
            raise ValueError(
                "the server has steps that this actor never added, so it is a copy of a running "
                "one; connect anew"
            )
        return id


def _is_exiting() -> bool:
    """Whether Python waits for nothing but senders."""
    return has_main_ended() and not any(
        thread.is_alive() and not thread.daemon and thread.name != _THREAD
        for thread in threading.enumerate()
    )


def check_alike(ours: spec.Spec, theirs: spec.Spec) -> None:
    mine, served = _list_fields(ours), _list_fields(theirs)
    for name in mine | served:
        if mine.get(name) != served.get(name):
            raise ValueError(
                f"this actor's {name} is {mine.get(name, 'absent')}, and the served buffer's is "
                f"{served.get(name, 'absent')}; connect anew, and give a spool a new folder"
            )
    if ours["fields"] != theirs["fields"] or list(mine) != list(served):
        raise ValueError(
            "this actor's fields differ from the served buffer's in their order or in frame_stack; "
            "connect anew, and give a spool a new folder"
        )
    if ours["num_envs"] > theirs["num_envs"]:
        raise ValueError(
            f"this actor has num_envs={ours['num_envs']}, and the served buffer only "
            f"{theirs['num_envs']}"
        )


def _list_fields(options: spec.Spec) -> dict[str, str]:
    fields = {name: fields_of(part) for name, part in options["fields"].items()}
    names = (root + "".join(f"[{key!r}]" for key in keys) for root, *keys in paths_of(fields))
    return dict(zip(names, map(repr, leaves(fields)), strict=True))
