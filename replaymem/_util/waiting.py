"""Lets a helper thread end its own wait for a rate limit, which no Ctrl-C would reach."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# It is called between sleeps, and ends the wait by raising.
while_waiting: ContextVar[Callable[[], object]] = ContextVar("while_waiting", default=tuple)
