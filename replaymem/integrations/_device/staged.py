"""Gathers a batch on the host, straight into the block that is then sent."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from .parcels import Parcel, Pattern, arrays_of, send_copies

_MOST_FORMS = 32


class Stager:
    def __init__(self, device: Any, can_fill: bool) -> None:
        self._device, self._can_fill = device, can_fill
        self._known: dict[Hashable, tuple[Pattern, Parcel]] = {}

    def draw(
        self, form: Hashable, sample: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        """`form` stands for all that decides the batch's shapes. Its first batch reveals those."""
        if known := self._known.get(form):
            pattern, parcel = known
            block, arrays = parcel.open()
            sample(*arguments, **options, out=pattern.holding(arrays))
            return pattern.holding(parcel.send(block))
        batch = sample(*arguments, **options)
        pattern = Pattern(batch)
        if len(self._known) >= _MOST_FORMS:
            self._known.clear()
        if self._can_fill:
            self._known[form] = pattern, Parcel(pattern.forms, self._device)
        return pattern.holding(send_copies(arrays_of(batch), self._device))
