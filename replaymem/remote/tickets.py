"""A ticket: where a server listens, and the secret keys of both ends."""

from __future__ import annotations

import base64
import functools
import ipaddress
import re
import socket
from typing import Any, NamedTuple

import xxhash

from .._util.optional import needs

_ADDRESS = r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>[0-9]{1,5})"
_TICKET = rf"replaymem://{_ADDRESS}/(?P<keys>[A-Z2-7]{{103}})(?:/(?P<listens>any[46]))?"
_EVERYWHERE = {"any4": "0.0.0.0", "any6": "[::]"}


@functools.cache
def zeromq() -> Any:
    with needs("A remote buffer", "pyzmq", "msgpack"):
        import zmq
        import zmq.utils.z85
    if not zmq.has("curve"):
        raise ImportError("this pyzmq was built without encryption; install its wheel from PyPI")
    return zmq


class Ticket(NamedTuple):
    host: str  # as clients find it
    port: int
    keys: bytes
    listens: str | None = None  # on every address of this kind

    @classmethod
    def parse(cls, text: Any) -> Ticket:
        """Its errors never show the text, which may hold the keys."""
        if not isinstance(text, str):
            raise TypeError(f"ticket must be a server's ticket, got {type(text).__name__}")
        if not (found := re.fullmatch(_TICKET, text.strip())) or int(found["port"]) > 65535:
            raise ValueError("this is not a whole ticket; pass the string server.ticket")
        keys = base64.b32decode(found["keys"] + "=")
        return cls(found["host"], int(found["port"]), keys, found["listens"])

    @classmethod
    def issue(cls, host: str, port: int) -> Ticket:
        zmq = zeromq()
        keys = b"".join(zmq.utils.z85.decode(zmq.curve_keypair()[1]) for _ in range(2))
        listens = {address: kind for kind, address in _EVERYWHERE.items()}.get(host)
        return cls(socket.gethostname() if listens else host, port, keys, listens)

    def __str__(self) -> str:
        keys = base64.b32encode(self.keys).decode().rstrip("=")
        return f"replaymem://{self.address}/{keys}" + (f"/{self.listens}" if self.listens else "")

    def __repr__(self) -> str:
        return f"<a ticket for {self.address}>"

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def home(self) -> str:
        """The host on which its server listened."""
        return _EVERYWHERE.get(self.listens or "", self.host)

    @property
    def mark(self) -> int:
        """A name for it that may go into files."""
        return xxhash.xxh3_64_intdigest(self.key_pair(True)[0]) >> 3

    def key_pair(self, of_server: bool) -> tuple[bytes, bytes]:
        """The public and the secret key, in ZeroMQ's text."""
        secret = zeromq().utils.z85.encode(self.keys[:32] if of_server else self.keys[32:])
        return zeromq().curve_public(secret), secret


def split_address(address: Any) -> tuple[str, int]:
    found = re.fullmatch(_ADDRESS, address) if isinstance(address, str) else None
    if not found or int(found["port"]) > 65535:
        raise ValueError(f'address must be like "0.0.0.0:5555", with a port; got {address!r}')
    return found["host"], int(found["port"])


def as_number(host: str) -> str:
    """ZeroMQ listens on no name."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return socket.gethostbyname(host)
    return host
