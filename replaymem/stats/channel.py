"""Intel Coach's protocol: each batch is published, pickled, and every worker applies it."""

from __future__ import annotations

import abc
import io
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

from .._files import old_pickle
from .._util.liveness import is_running
from .server import address_of, library, patience, reaching

_log = logging.getLogger("replaymem.stats")
_POLL_SECONDS = 0.05
# Redis drops a subscriber that falls 32 MB behind, so publishers pause after this much.
BURST_BYTES = 1 << 20


class Backend:
    """What `pubsub` holds: the parameters given, and the client made from them."""

    def __init__(self, params: Any, timeout: float) -> None:
        self.params, self.timeout = params, timeout
        self.burst = 0
        self.redis_connection = library().Redis(
            params.redis_address,
            params.redis_port,
            socket_keepalive=True,
            health_check_interval=timeout,
            **patience(timeout),
        )


class SharedRunningStats(abc.ABC):
    """The base of statistics that workers share by publishing each batch.

    Parameters
    ----------
    name : str
        Workers with the same name share a channel.
    pubsub_params : object with `redis_address` and `redis_port`, optional
        Without it, everything stays in this process.
    timeout : float
        How many seconds to wait for the server before raising `ConnectionError`.
    trusted : bool
        Let a message name, and so run, anything.
    """

    def __init__(
        self,
        name: str = "",
        pubsub_params: Any = None,
        *,
        timeout: float = 10.0,
        trusted: bool = False,
    ) -> None:
        self.name, self.channel = name, f"channel-srs-{name}"
        self.pubsub = None if pubsub_params is None else Backend(pubsub_params, timeout)
        self.subscriber: SharedRunningStatsSubscribe | None = None
        if self.pubsub is not None:
            self.subscriber = SharedRunningStatsSubscribe(self, trusted=trusted)
            self.subscriber.start()

    def push(self, x: Any) -> None:
        """Count a batch. When shared it is published, and counted once it comes back."""
        if self.pubsub is None:
            self.push_val(x)
            return
        message = io.BytesIO()
        old_pickle.dump(x, message, {})
        client, deadline = self.pubsub.redis_connection, time.monotonic() + self.pubsub.timeout
        while True:
            try:
                self._await_subscriber(deadline)
                with reaching(client):
                    if client.publish(self.channel, message.getvalue()):
                        break
                raise ConnectionError(f"nobody is subscribed at {address_of(client)}")
            except ConnectionError:
                if time.monotonic() + _POLL_SECONDS >= deadline:
                    raise
                time.sleep(_POLL_SECONDS)
        self.pubsub.burst += message.tell()
        if self.pubsub.burst >= BURST_BYTES and self.subscriber is not None:
            self.pubsub.burst = 0
            self.subscriber.catch_up()

    def _await_subscriber(self, deadline: float) -> None:
        """Redis keeps no message for later, so one published now would be lost to this worker."""
        subscriber = self.subscriber
        if subscriber is None or self.pubsub is None:
            raise ValueError(f"the statistics {self.name!r} are closed")
        if not is_running(subscriber):  # threads do not survive a fork
            self.subscriber = SharedRunningStatsSubscribe(self, trusted=subscriber.trusted)
            self.subscriber.start()
        elif not subscriber.connected.wait(deadline - time.monotonic()):
            raise ConnectionError(f"lost Redis at {address_of(self.pubsub.redis_connection)}")

    def close(self) -> None:
        """Stop listening and disconnect. The statistics can still be read."""
        subscriber, self.subscriber = self.subscriber, None
        if subscriber is not None and self.pubsub is not None:
            subscriber.close()
            self.pubsub.redis_connection.close()

    @abc.abstractmethod
    def set_params(self, shape: Sequence[int] = [1], clip_values: Any = None) -> None:
        """Start afresh, for samples of this shape."""

    @abc.abstractmethod
    def push_val(self, x: Any) -> None:
        """Add a batch of samples to this object alone."""

    @property
    @abc.abstractmethod
    def n(self) -> Any:
        """How many samples it has seen."""

    @property
    @abc.abstractmethod
    def mean(self) -> Any:
        """The mean of the samples."""

    @property
    @abc.abstractmethod
    def var(self) -> Any:
        """The variance of the samples."""

    @property
    @abc.abstractmethod
    def std(self) -> Any:
        """The square root of `var`."""

    @property
    @abc.abstractmethod
    def shape(self) -> Any:
        """The shape of one sample."""

    @abc.abstractmethod
    def normalize(self, batch: Any) -> Any:
        """The batch, less the mean and divided by `std`."""

    @abc.abstractmethod
    def set_session(self, sess: Any) -> None:
        """Take the session of a framework that needs one."""

    @abc.abstractmethod
    def save_state_to_checkpoint(self, checkpoint_dir: Any, checkpoint_prefix: Any) -> None:
        """Write the statistics to a file in the folder."""

    @abc.abstractmethod
    def restore_state_from_checkpoint(self, checkpoint_dir: Any, checkpoint_prefix: Any) -> None:
        """Read what `save_state_to_checkpoint` wrote."""


class SharedRunningStatsSubscribe(threading.Thread):
    """Applies each batch on a channel to its statistics, and reconnects when it must.

    It is subscribed once built. `applied` and `rejected` count messages, and `connected` is an
    event.
    """

    def __init__(self, shared_running_stats: SharedRunningStats, *, trusted: bool = False) -> None:
        super().__init__(name=shared_running_stats.channel, daemon=True)
        if shared_running_stats.pubsub is None:
            raise ValueError("these statistics have no pubsub_params, so no channel to listen to")
        self.shared_running_stats, self.trusted = shared_running_stats, trusted
        self.channel, self._backend = shared_running_stats.channel, shared_running_stats.pubsub
        self.applied = self.rejected = 0
        self.connected, self._closing = threading.Event(), threading.Event()
        self._idle = threading.Event()
        self.pubsub = self._backend.redis_connection.pubsub()
        self._subscribe()

    def _subscribe(self) -> None:
        client = self._backend.redis_connection
        try:
            with reaching(client):
                self.pubsub.subscribe(self.channel)
                if self.pubsub.get_message(timeout=self._backend.timeout) is None:
                    raise ConnectionError(f"Redis at {address_of(client)} does not answer")
        except ConnectionError:
            self.pubsub.close()
            raise
        self.connected.set()

    def catch_up(self) -> None:
        """Wait, up to the time-out, until no message is waiting."""
        self._idle.clear()
        self._idle.wait(self._backend.timeout)

    def run(self) -> None:
        """Apply each message that arrives, until it is closed."""
        busy = False
        while not self._closing.is_set():
            try:
                if not self.connected.is_set():
                    self._subscribe()
                with reaching(self._backend.redis_connection):
                    message = self.pubsub.get_message(timeout=0 if busy else _POLL_SECONDS)
            except ConnectionError as error:
                if self.connected.is_set():
                    _log.warning(
                        "%s: %s; batches are missed until it reconnects", self.channel, error
                    )
                self.connected.clear()
                self.pubsub.close()
                self._closing.wait(_POLL_SECONDS)
                continue
            busy = message is not None
            if not busy:
                self._idle.set()
            elif message["type"] == "message":
                self._apply(message["data"])

    def _apply(self, message: bytes) -> None:
        try:
            with old_pickle.reading("the message"):
                batch = old_pickle.load(io.BytesIO(message), {}, self.trusted)
            self.shared_running_stats.push_val(batch)
            self.applied += 1
        except Exception as error:  # a subclass's push_val may raise anything
            _log.warning("%s: skipped a message: %s", self.channel, error)
            self.rejected += 1

    def close(self) -> None:
        """Stop, and wait until the thread has."""
        self._closing.set()
        if is_running(self) and self is not threading.current_thread():
            self.join()
        self.pubsub.close()
