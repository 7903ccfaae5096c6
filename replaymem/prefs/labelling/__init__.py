"""The labelling page. It needs the `label` extra."""

from .server import serve

__all__ = ["serve"]
