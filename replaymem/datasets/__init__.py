"""Fills a buffer from the files that other projects write, or from arrays."""

from .loading import from_arrays, load

__all__ = ["from_arrays", "load"]
