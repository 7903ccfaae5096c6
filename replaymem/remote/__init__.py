"""A buffer that other machines add to and draw from."""

from .client import RemoteBuffer, connect
from .server import Server, serve

__all__ = ["RemoteBuffer", "Server", "connect", "serve"]
