"""Errors that more than one layer raises."""


class ContractError(ValueError, AssertionError):
    """A bad argument that callers of the replaced modules catch as a failed assertion."""


class NothingToDrawError(ValueError):
    """A draw's arguments were good, but no row will do."""


class WouldWaitError(RuntimeError):
    """A rate limit would make a call wait, in a thread that has paused the other side."""


class OutboxFullError(Exception):
    """An add of as many steps as its argument would evict some that have not been sent."""
