"""What a thread tells the engine about its waits, for a rate limit and for a pause."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# It is called between sleeps, and ends the wait by raising. No Ctrl-C would reach a helper thread.
while_waiting: ContextVar[Callable[[], object]] = ContextVar("while_waiting", default=tuple)
# Set by a write in several parts, whose own pause keeps other writers from coming between them.
writes_in_pause = ContextVar("writes_in_pause", default=False)
