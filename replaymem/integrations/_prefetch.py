"""Draws batches in a background thread."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._util.coerce import to_batch_shape, to_count, to_flag
from .._util.pytrees import load_torch
from .._util.tensors import is_text
from .._util.waiting import while_waiting
from ..batches import BatchSize
from ..compose import chunks
from ..compose.replay import Replay
from ..protocol import BasicReplay, hooks


def prefetch(
    buffer: BasicReplay,
    batch_size: BatchSize,
    *,
    count: int | None = None,
    ahead: int = 2,
    device: Any = None,
    windows: bool = False,
    **options: Any,
) -> Generator[Any, None, None]:
    """Iterate over batches that a thread draws while the caller works on earlier ones.

    The thread starts with the first batch, and stops when the iterator is closed or dropped.
    An error in drawing a batch is raised in that batch's place. A buffer on a device needs no
    thread, and gets none.

    Parameters
    ----------
    count : int, optional
        How many batches. The default has no end.
    ahead : int
        How many to keep ready. Each reflects the rows and priorities of that many batches ago.
    device : optional
        Give PyTorch tensors on this device.
    windows : bool
        Give the `Steps` of `ReplayBuffer.sample_windows`, which then takes the options.
    **options
        Passed to `ReplayBuffer.sample`, or with ``length=`` to `ReplayBuffer.sample_sequences`, or
        with ``offsets=`` to `ReplayBuffer.sample_at`.
    """
    if "out" in options:
        raise TypeError("out= cannot be prefetched: the next batch would overwrite the one in use")
    method = "sample_sequences" if "length" in options else "sample"
    if to_flag("windows", windows):
        method = "sample_windows"
        to_count("length", options.get("length"), 1)
    elif "offsets" in options:
        method = "sample_at"
        chunks.plan(options["offsets"])
    is_lacking = method == "sample_at" and not hasattr(buffer, method)
    sample = functools.partial(chunks.sample_at, buffer) if is_lacking else getattr(buffer, method)
    known = inspect.signature(getattr(Replay, method)).parameters.keys() - {"self", "batch_size"}
    to_batch_shape("batch_size", batch_size)
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{unknown[0]} is not one of the options {', '.join(sorted(known))}")
    if isinstance(options.get("fields"), Iterator):
        raise TypeError("fields must be a list: an iterator would serve only the first batch")

    total = None if count is None else to_count("count", count)
    ahead = to_count("ahead", ahead, 1, 1024)
    if (own := hooks(buffer)._device()) is not None:
        # The device already works ahead, and a thread could come between a compiled add's writes.
        turns, device = (
            itertools.islice(itertools.count(), total),
            own if device is None else device,
        )
        return (sample(batch_size, **options).torch(device) for _ in turns)
    if device is None:
        return _in_background(lambda: sample(batch_size, **options), total, ahead)
    device = this_threads(device)
    batches = _in_background(lambda: sample(batch_size, **options).torch(device), total, ahead)
    return _for_current_stream(batches, device) if device.type == "cuda" else batches


def this_threads(device: Any) -> Any:
    """The card that a name such as "cuda" means here. Each thread has its own current one."""
    return load_torch("device=").empty(0, device=device).device


def _for_current_stream(
    batches: Generator[Any, None, None], device: Any
) -> Generator[Any, None, None]:
    """Otherwise a batch's memory could go to the next one while the caller's stream reads it."""
    current_stream = load_torch("device=").cuda.current_stream
    with contextlib.closing(batches):
        for batch in batches:
            stream = current_stream(device)
            batch.map(lambda a, stream=stream: is_text(a) or a.record_stream(stream))
            yield batch


def _in_background(
    draw: Callable[[], Any], count: int | None, ahead: int
) -> Generator[Any, None, None]:
    # An executor refuses work once it is shut down or Python is exiting. Either must end a wait.
    probe = ThreadPoolExecutor(1, "replaymem-prefetch")
    stay_wanted = functools.partial(probe.submit, int)
    thread = ThreadPoolExecutor(1, "replaymem-prefetch", lambda: while_waiting.set(stay_wanted))
    pending: deque[Future[Any]] = deque()
    try:
        for _ in itertools.islice(itertools.count(), count):
            pending.append(thread.submit(draw))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may run this in that very thread.
        thread.shutdown(wait=False, cancel_futures=True)
        probe.shutdown(wait=False)
