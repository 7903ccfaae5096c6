"""A client's connection: one request at a time, sent again after each break."""

from __future__ import annotations

import builtins
import os
import time
from collections.abc import Callable
from typing import Any

from .._util.errors import NothingToDrawError
from .._util.waiting import while_waiting
from . import wire
from .tickets import Ticket, zeromq

ERRORS = ["MemoryError", "TimeoutError", "OSError", "TypeError", "ValueError", "RuntimeError"]

_TICK = 0.1  # seconds
_REFUSALS = 5  # of the handshake in a row, which a server that is merely restarting does not make


class RestartedError(Exception):
    """Another server has the ticket now, and did not carry the request out."""


class Channel:
    """For one thread at a time. `timeout` is how long a silent connection is trusted."""

    def __init__(self, ticket: Ticket, timeout: float) -> None:
        self._ticket, self._timeout = ticket, timeout
        self._sockets: list[Any] = []
        self._pid = os.getpid()
        self._is_connected, self._refusals, self._is_known = False, 0, False

    def call(
        self, life: int, method: str, *arguments: Any, meanwhile: Callable[[], object] = tuple
    ) -> Any:
        """Raises `TimeoutError` once the server has been out of reach for the timeout."""
        request = wire.encode([wire.VERSION, life, method, *arguments])
        self._is_known = life != 0  # the ticket has worked, so whatever hangs up is an outage
        if len(request) > wire.MOST_REQUEST_BYTES:
            raise ValueError(
                f"a request of {len(request):,} bytes passes the limit of "
                f"{wire.MOST_REQUEST_BYTES:,}"
            )
        try:
            kind, result = wire.decode(self._exchange(request, meanwhile))
        except BaseException as error:
            self.close()  # or its reply would answer the next request
            if isinstance(error, zeromq().ZMQError):
                raise OSError(error.errno, f"Cannot connect: {error.strerror}") from None
            raise
        if kind is None:
            return result
        known = {"Restarted": RestartedError, "NothingToDrawError": NothingToDrawError}
        raise (getattr(builtins, kind) if kind in ERRORS else known[kind])(result)

    def _exchange(self, request: bytes, meanwhile: Callable[[], object]) -> Any:
        patience, is_sent, self._refusals = self._timeout, False, 0
        while True:
            if not self._sockets:
                self._open()
            try:
                if not is_sent:
                    self._sockets[0].send(request)
                    is_sent = True
                return self._sockets[0].recv(copy=False).buffer
            except zeromq().Again:
                is_sent &= self._is_unbroken()
            meanwhile()
            while_waiting.get()()
            patience -= 0 if is_sent and self._is_connected else _TICK
            if patience < 0:
                raise TimeoutError(
                    f"no server at {self._ticket.address} has answered for {self._timeout:g} s"
                )
            if not is_sent:
                self.close()

    def _is_unbroken(self) -> bool:
        while self._sockets[1].poll(0):
            event = int.from_bytes(self._sockets[1].recv_multipart()[0][:2], "little")
            if event == zeromq().EVENT_HANDSHAKE_SUCCEEDED:
                self._is_connected, self._refusals = True, 0
                continue
            self._refusals += not self._is_connected
            if self._refusals == _REFUSALS and not self._is_known:
                raise PermissionError(
                    f"what listens at {self._ticket.address} refuses this ticket, or is a tunnel "
                    "to no server"
                )
            return False
        return True

    def _open(self) -> None:
        zmq, ticket = zeromq(), self._ticket
        socket = zmq.Context.instance().socket(zmq.DEALER)
        self._sockets, socket.linger = [socket], 0
        socket.curve_serverkey = ticket.key_pair(True)[0]
        socket.curve_publickey, socket.curve_secretkey = ticket.key_pair(False)
        socket.ipv6, socket.maxmsgsize = ticket.host.startswith("["), 2 * wire.MOST_REPLY_BYTES
        socket.rcvtimeo = socket.sndtimeo = int(1000 * _TICK)
        socket.connect_timeout = 3000  # or the system would try ever more seldom
        socket.heartbeat_ivl = 2000
        socket.heartbeat_timeout = int(1000 * min(max(self._timeout, 5), 3600))
        self._sockets.append(monitor := socket.context.socket(zmq.PAIR))
        monitor.rcvhwm = 0  # were it full, every socket of this process would stand still
        name = f"inproc://{time.time_ns()}{id(self)}"
        socket.monitor(name, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        monitor.connect(name)
        socket.connect(f"tcp://{ticket.address}")

    def close(self) -> None:
        sockets, self._sockets, self._is_connected = self._sockets, [], False
        if self._pid != os.getpid():  # they are its parent's
            return
        if len(sockets) == 2:  # ZeroMQ would wait for ever to report to a monitor that is gone
            sockets[0].monitor(None, 0)
        for socket in sockets:
            socket.close(0)

    def __del__(self) -> None:
        self.close()
