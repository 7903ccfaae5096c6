"""Fills a buffer from the files that other projects write, or from arrays, and exports one."""

from .loading import from_arrays, load
from .saving import save

__all__ = ["from_arrays", "load", "save"]
