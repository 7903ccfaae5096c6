"""Gathers a batch on the host, straight into the block that is then sent."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

from .parcels import Parcel, Pattern, arrays_of, send_copies

_MOST_FORMS = 32


class Stager:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._known: dict[Hashable, tuple[Pattern, Parcel] | None] = {}

    def draw(
        self, form: Hashable, sample: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        """`form` stands for all that decides the batch's shapes. Its first batch reveals those."""
        if known := self._known.get(form):
            pattern, parcel = known
            block, arrays = parcel.open()
            sample(*arguments, **options, out=pattern.holding(arrays))
            return pattern.holding(parcel.send(block, arrays))
        batch = sample(*arguments, **options)
        if form not in self._known:
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            pattern, can_fill = Pattern(batch), "out" in inspect.signature(sample).parameters
            self._known[form] = (pattern, Parcel(pattern.forms, self._device)) if can_fill else None
        return self.send(batch)

    def send(self, batch: Any) -> Any:
        return Pattern(batch).holding(send_copies(arrays_of(batch), self._device))


def stager_for(device: Any) -> Stager | None:
    """The CPU needs none, since its tensors can share a batch's memory."""
    return None if device.type == "cpu" else Stager(device)
