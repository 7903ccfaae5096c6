"""Imports packages that only some features need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(purpose: str, *packages: str) -> Iterator[None]:
    """Wrap imports, so that a missing package's error says how to install it."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {' and '.join(packages)}: pip install {' '.join(packages)}"
        ) from error
