"""The pauses of a copy, taken so that no two copies can wait for each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._util.waiting import writes_in_pause
from ..protocol import BasicReplay, hooks, parts_of, pause


def pause_for_copy(pauses: contextlib.ExitStack, source: BasicReplay, target: BasicReplay) -> bool:
    """Pause all that can be. Says whether the source then stands still while the target changes."""
    target.update([])  # of nothing, which is refused if the caller has paused it
    parts = parts_of(source)
    stands_still = all(hasattr(part, "paused") for part in parts)
    both = [(part, False) for part in parts] + [(target, True)] * stands_still
    for buffer, is_target in sorted(both, key=lambda pair: hooks(pair[0])._pause_order()):
        if is_target and is_paused_here(target):
            stands_still = False
        pauses.enter_context(pause(buffer))
    if stands_still:
        len(target)  # after a read, its rate limit raises rather than wait with the source paused
    return stands_still


def is_paused_here(buffer: BasicReplay) -> bool:
    """Unlike a comparison with the source, this sees through a second handle."""
    try:
        buffer.update([])
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def alone_in(target: BasicReplay) -> Iterator[None]:
    """For a block in which this thread writes, and no other."""
    token = writes_in_pause.set(True)
    try:
        with pause(target):
            yield
    finally:
        writes_in_pause.reset(token)
