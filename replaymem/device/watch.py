"""Warns of what a `DeviceBuffer` could not refuse, without making its calls wait.

A compiled or captured loop runs none of our Python. So a thread looks at the counts.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .rings import CURSORS, HEAD, LEFT_OUT, SILENT_RESETS

_SECONDS, _LONGEST_JOIN = 2.0, 5.0
_TRIAL_STEPS, _MOST_BROKEN = 100, 0.9  # as for a host buffer
_ADDS_BETWEEN_LOOKS = 1000


class Watch:
    """`counts` are the rings', and `refused` counts the priorities that were not set."""

    def __init__(self, counts: Any, refused: Any) -> None:
        self._tensors, self._adds = (counts[:CURSORS], refused), 0
        self._warned: set[str] = set()
        self.has_values = type(counts) is torch.Tensor and not counts.is_meta
        self._has_thread = self.has_values and counts.device.type in ("cpu", "cuda")
        if self._has_thread:
            (stop := threading.Lock()).acquire()  # an Event is not safe in a finalizer
            arguments = weakref.ref(self), _looker(self._tensors), stop
            thread = threading.Thread(None, _keep_watch, "replaymem-watch", arguments, daemon=True)
            thread.start()
            weakref.finalize(self, _end_watch, thread, stop)

    def note_add(self) -> None:
        """Other devices may not be used from a second thread, so there a rare add waits."""
        self._adds += 1
        if self.has_values and not self._has_thread and not self._adds % _ADDS_BETWEEN_LOOKS:
            self.look()

    def look(self) -> None:
        self.warn(*(tensor.cpu().numpy() for tensor in self._tensors))

    def warn(self, counts: Any, refused: Any) -> None:
        added, breaks, left_out = (counts[row].sum() for row in (HEAD, SILENT_RESETS, LEFT_OUT))
        if left_out:
            self._once(
                "left_out",
                f"a DeviceBuffer has left out {left_out:,} steps and ended their episodes, for a "
                "reward that is not finite, a value that overflows its store, a bad priority, or "
                "an entry of envs that is repeated or out of range",
            )
        if refused:
            self._once(
                "refused_priorities",
                f"a DeviceBuffer has skipped {int(refused):,} priorities that were negative, not "
                "finite or too large, or whose ids it never issued",
            )
        if counts[HEAD].max() >= _TRIAL_STEPS and breaks > _MOST_BROKEN * added:
            self._once(
                "silent_resets",
                f"in {100 * breaks // added}% of a DeviceBuffer's adds, obs was not the last "
                "next_obs. Each such step is an episode of its own, so n-step sums and windows "
                "stop there, and fewer rows fit. Add observations before any noise or moving "
                "normalisation, and copy them if the simulator reuses its tensors",
            )

    def _once(self, count: str, message: str) -> None:
        if count not in self._warned:
            self._warned.add(count)
            warnings.warn(
                f"{message}. stats()[{count!r}] counts them", RuntimeWarning, stacklevel=1
            )


def _looker(tensors: tuple[Any, ...]) -> Callable[[], list[Any]]:
    """A function that gives recent values, and makes no call that a graph's capture forbids."""
    if tensors[0].is_cpu:
        views = [tensor.numpy() for tensor in tensors]
        return lambda: [view.copy() for view in views]
    with torch.inference_mode(False):
        pinned = [torch.zeros_like(tensor, device="cpu").pin_memory() for tensor in tensors]
    stream = torch.cuda.Stream(tensors[0].device, priority=-1)  # not from the pool of captures
    stream.wait_stream(torch.cuda.current_stream(stream.device))

    def look() -> list[Any]:
        last = [copy.numpy().copy() for copy in pinned]
        torch.cuda.set_stream(stream)  # for good: going back would touch the first card
        for copy, tensor in zip(pinned, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        return last

    return look


def _keep_watch(
    reference: weakref.ref[Watch], look: Callable[[], list[Any]], stop: threading.Lock
) -> None:
    while not stop.acquire(timeout=_SECONDS):
        if (watch := reference()) is not None:
            watch.warn(*look())
            del watch


def _end_watch(thread: threading.Thread, stop: threading.Lock) -> None:
    """A thread that dropped a tensor while Python was exiting would abort the process."""
    stop.release()
    if thread is not threading.current_thread():
        thread.join(_LONGEST_JOIN)
