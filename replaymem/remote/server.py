"""`serve`: the socket that takes requests, and the threads that answer them."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import secrets
import socket as sockets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._os.forks import at_fork
from .._util.waiting import while_waiting
from ..buffer import ReplayBuffer
from ..compose.pausing import is_paused_here
from . import wire
from .answers import Answers, refusal
from .tickets import Ticket, as_number, split_address, zeromq

_GUARD = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether a client's key will do
_REPLIES = "inproc://replies"
_MOST_WAITING = 4096  # requests in a lane

_servers: set[Server] = set()


def serve(buffer: ReplayBuffer, address: str | None = None, *, ticket: str | None = None) -> Server:
    """Let whoever has the server's `ticket` add to a buffer and draw from it, over a network.

    It answers from threads of its own until it is closed, and can be used in a ``with`` block.

    Parameters
    ----------
    address : str, optional
        Where to listen. The default is ``"127.0.0.1:0"``, a free port that only this machine can
        reach. ``"0.0.0.0:5555"`` is that port on all its addresses.
    ticket : str, optional
        Take the place of the server that had this ticket, at its address unless another is given.
    """
    return Server(buffer, address, ticket)


class Server:
    """What `serve` returns.

    Attributes
    ----------
    ticket : str
        All that `connect` needs. It holds the keys, so keep it as you would a password.
    """

    def __init__(self, buffer: ReplayBuffer, address: str | None, ticket: str | None) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"only a ReplayBuffer can be served, got {type(buffer).__name__}")
        earlier = None if ticket is None else Ticket.parse(ticket)
        home = ("127.0.0.1", 0) if earlier is None else (earlier.home, earlier.port)
        host, port = home if address is None else split_address(address)
        self._ticket = earlier or Ticket.issue(host, port)
        self._answers = Answers(buffer, self._ticket.mark)
        self._context, self._is_closing = zeromq().Context(), False
        self._buffer, self._ending, self._context.linger = buffer, threading.Lock(), 0
        try:
            port = self._listen(host, port or home[1])
        except BaseException:
            self._context.destroy()
            raise
        self._ticket = earlier or self._ticket._replace(port=port)
        if earlier is None:
            buffer._mark_ledger(self._ticket.mark)
        self.ticket = str(self._ticket)
        # A rate limit makes adds and draws wait for each other, so neither may hold the other up.
        methods = ["add", "draw"] if buffer.limit else ["add"]
        self._lanes: dict[str, queue.SimpleQueue[Any]] = {m: queue.SimpleQueue() for m in methods}
        work = [(self._work, lane) for lane in self._lanes.values()] + [(self._take_requests,)]
        self._threads = [
            threading.Thread(target=run, args=rest, name="replaymem-serve", daemon=True)
            for run, *rest in work
        ]
        _servers.add(self)
        for thread in self._threads:
            thread.start()

    def _listen(self, host: str, port: int) -> int:
        zmq = zeromq()
        self._guard, self._replies = self._context.socket(zmq.REP), self._context.socket(zmq.PULL)
        self._guard.bind(_GUARD)
        self._replies.bind(_REPLIES)
        socket = self._socket = self._context.socket(zmq.ROUTER)
        self._more = int(zmq.SNDMORE)
        socket.curve_server, socket.curve_secretkey = True, self._ticket.key_pair(True)[1]
        socket.zap_domain, socket.maxmsgsize = b"replaymem", wire.MOST_REQUEST_BYTES + 1024
        socket.ipv6, socket.backlog = host.startswith("["), 1024
        socket.heartbeat_ivl, socket.heartbeat_timeout = 30_000, 600_000
        try:
            socket.bind(f"tcp://{as_number(host)}:{port}")
        except (OSError, zmq.ZMQError) as error:
            cause = f"Cannot listen on {host}:{port}: {str(error.strerror).partition(' (')[0]}"
            raise OSError(error.errno, cause) from None
        number, _, bound = socket.last_endpoint.decode().removeprefix("tcp://").rpartition(":")
        self._place = number.strip("[]"), int(bound)
        return int(bound)

    def publish(self, data: bytes) -> None:
        """Make these bytes what `latest` gives to every client, such as a policy's weights."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be bytes, got {type(data).__name__}")
        if len(data := bytes(data)) > wire.MOST_REPLY_BYTES:
            raise ValueError(f"{len(data):,} bytes pass the limit of {wire.MOST_REPLY_BYTES:,}")
        if self._is_closing:
            raise ValueError("the server is closed")
        self._answers.published = secrets.randbits(62) + 1, data

    def _take_requests(self) -> None:
        zmq, socket = zeromq(), self._socket
        poller, key = zmq.Poller(), zmq.utils.z85.decode(self._ticket.key_pair(False)[0])
        for each in [socket, self._guard, self._replies]:
            poller.register(each, zmq.POLLIN)
        with socket, self._guard, self._replies:
            while not self._is_closing:
                for ready, _ in poller.poll(50):
                    frames = ready.recv_multipart()
                    if ready is socket:
                        self._route(frames[0], frames[-1])
                    elif ready is self._replies:
                        self._reply(*frames)
                    else:
                        is_known = frames[5] == b"CURVE" and secrets.compare_digest(frames[6], key)
                        ready.send_multipart(
                            [*frames[:2], b"200" if is_known else b"400", *[b""] * 3]
                        )

    def _route(self, client: bytes, request: bytes) -> None:
        method, answer = self._answers.open(request)
        if (lane := self._lanes.get(method)) is None:
            self._reply(client, answer())
        elif lane.qsize() < _MOST_WAITING:
            lane.put((client, answer))
        else:
            self._reply(client, refusal(RuntimeError("the server is too busy")))

    def _reply(self, client: bytes, reply: bytes) -> None:
        if not self._is_closing:  # its client will ask the next server
            self._socket.send(client, self._more)
            self._socket.send(reply, copy=False)

    def _work(self, lane: queue.SimpleQueue[tuple[bytes, Callable[[], bytes]] | None]) -> None:
        zmq = zeromq()
        while_waiting.set(self._check_open)
        with self._context.socket(zmq.PUSH) as replies:
            replies.sndhwm = 0
            replies.connect(_REPLIES)
            for client, answer in iter(lane.get, None):
                reply = b"" if self._is_closing else answer()
                if not self._is_closing:
                    replies.send_multipart([client, reply], zmq.DONTWAIT, copy=False)

    def _check_open(self) -> None:
        if self._is_closing:
            raise RuntimeError("the server is closed")

    def close(self) -> None:
        """Stop serving. The buffer stays open, and the clients' steps wait for the next server."""
        if self not in _servers:
            return
        self._is_closing = True
        for lane in self._lanes.values():
            lane.put(None)
        with contextlib.suppress(ValueError):  # the buffer is closed, or cannot be written to
            if is_paused_here(self._buffer):  # a write may be waiting for this very thread
                threading.Thread(target=self._end, name="replaymem-serve", daemon=True).start()
                return
        self._end()

    def _end(self) -> None:
        for thread in self._threads:
            thread.join()
        with self._ending:
            self._context.term()
        _servers.discard(self)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Server: {'closed' if self._is_closing else self._ticket.address}>"


def _close_all() -> None:
    for server in list(_servers):
        server.close()


def _leave_to_parent() -> None:
    """A child would keep the port from the next server, and the clients from noticing the end."""
    places = {server._place for server in _servers}
    for server in _servers:
        server._is_closing = True
    _servers.clear()
    if not places:
        return
    usual = sockets.getdefaulttimeout()
    sockets.setdefaulttimeout(None)  # or to look at a socket would change it
    with Path(os.devnull).open("rb") as null:
        for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
            with contextlib.suppress(OSError):  # it is no socket
                if places & _places_of(descriptor):
                    os.dup2(null.fileno(), descriptor, inheritable=False)
    sockets.setdefaulttimeout(usual)


def _places_of(descriptor: int) -> set[tuple[str, int]]:
    """Where a server may listen, if this is one of its sockets."""
    found = sockets.socket(fileno=descriptor)
    try:
        anywhere = {sockets.AF_INET: "0.0.0.0", sockets.AF_INET6: "::"}.get(found.family)
        if anywhere is None or found.type != sockets.SOCK_STREAM:
            return set()
        host, port, *_ = found.getsockname()
        return {(host, port), (anywhere, port)}
    finally:
        found.detach()


atexit.register(_close_all)
at_fork(after_in_child=_leave_to_parent)
