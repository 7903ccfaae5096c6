"""The host chooses a batch's rows and works out its numbers, and the device gathers the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._util.coerce import to_count
from ..._util.errors import WouldWaitError
from ..._util.nested import leaves, tuple_like
from ...batches import Listing, Steps, Transitions
from ...buffer import ReplayBuffer
from .mirror import Mirror
from .parcels import Form, Parcel, arrays_of, nester, send_copies

_INDEX = np.dtype(np.int32)
_NUMBERS = ["float32", "bool", "bool", "float32", "float32", "int64", "int32"]  # of `Transitions`
_SCALARS = ["reward", "terminated", "truncated"]
_MOST_ROWS = 2**31 - 1


class Resident:
    def __init__(self, buffer: ReplayBuffer, device: Any) -> None:
        self._buffer, self._device, self._fields = buffer, device, buffer.fields
        self.mirror = Mirror(buffer, device)
        self._nest = {name: nester(nested) for name, nested in self._fields.items()}
        self._is_limited = buffer.limit is not None
        self._parcel = functools.lru_cache(32)(self._plan)
        with buffer.paused():
            self.mirror.catch_up()

    def _in_step(self, count: int, draw: Callable[..., Any], *arguments: Any) -> Any:
        """Call `draw` while the mirror is what the buffer is. A rate limit is awaited outside.

        Pauses take turns, so no other thread is using the mirror.
        """
        deadline: Any = 0.0
        while True:
            while self._is_limited and count and (kept := self._buffer._wait_to_draw(deadline)):
                deadline = kept
            try:
                with self._buffer.paused():
                    self.mirror.move_to_current_stream()
                    self.mirror.catch_up()
                    return draw(count, *arguments)
            except WouldWaitError:  # another drew first; in a caller's own pause, waiting raises
                pass

    def _plan(self, count: int, sums: bool) -> tuple[Parcel, list[int]]:
        columns = leaves((self._fields["action"], self._fields["extras"]))
        summed = list(self.mirror.follower.summed) if sums else []
        forms: list[Form] = [((count,), np.dtype(name)) for name in _NUMBERS]
        forms.append(((count,), _INDEX))
        forms += [((2 * count * frames.depth,), _INDEX) for frames in self.mirror.frames]
        forms += [((count, *columns[n].shape), columns[n].dtype) for n in summed]
        return Parcel(forms, self._device), summed

    def sample(self, batch_size: int, n_step: int, gamma: float, beta: float) -> Transitions:
        count = to_count("batch_size", batch_size, most=_MOST_ROWS)
        batch: Transitions = self._in_step(
            count, self._sample, to_count("n_step", n_step, 1), gamma, beta
        )
        return batch

    def _sample(self, count: int, n_step: int, gamma: float, beta: float) -> Transitions:
        mirror, (parcel, summed) = self.mirror, self._parcel(count, n_step > 1)
        block, arrays = parcel.open()
        reward, terminated, truncated, discount, weight, ids, steps, positions, *rest = arrays
        fields = len(mirror.frames)
        sums: Any = dict(zip(summed, rest[fields:], strict=True))
        numbers = terminated, truncated, discount, weight, ids
        listing = Listing(rest[:fields], positions, reward, None, *numbers, sums, steps)
        self._buffer.sample(count, n_step, gamma, beta, listing)

        sent = parcel.send(block)
        reward, terminated, truncated, discount, weight, ids, steps, positions, *rest = sent
        both = [
            frames.gather(slots).unsafe_split_with_sizes((count, count))
            for frames, slots in zip(mirror.frames, rest, strict=False)
        ]
        obs, next_obs = (self._nest["obs"](iter([pair[n] for pair in both])) for n in (0, 1))
        sums = dict(zip(summed, rest[fields:], strict=True))
        columns = (
            sums[n] if n in sums else column.gather(positions)
            for n, column in enumerate(mirror.columns)
        )
        action, extras = self._nest["action"](columns), self._nest["extras"](columns)
        numbers = terminated, truncated, discount, weight, ids
        return Transitions(obs, action, reward, next_obs, *numbers, extras, steps)

    def sample_windows(self, batch_size: int, length: int, fields: Any, **options: Any) -> Steps:
        count, picks = to_count("batch_size", batch_size), self.mirror.follower.picked(fields)
        steps: Steps = self._in_step(count, self._sample_windows, length, picks, options)
        return steps

    def _sample_windows(self, count: int, length: int, picks: Any, options: Any) -> Steps:
        mirror, scalars = self.mirror, [name for name in _SCALARS if picks[name]]
        drawn = self._buffer.sample_windows(count, length, fields=scalars, **options)
        positions, shape = (
            (drawn.ids.ravel() % self._buffer.capacity).astype(_INDEX),
            drawn.ids.shape,
        )
        slots = [mirror.follower.slots(field, positions) for field in range(len(mirror.frames))]
        flat = [side.ravel() for both in slots for side in both]
        sent = iter(send_copies([*arrays_of(drawn), positions, *flat], self._device))
        steps: Steps = drawn.map(lambda _: next(sent))
        at, *indexes = sent
        actions = len(leaves(self._fields["action"]))
        for name, copies, index in [
            ("obs", mirror.frames, indexes[::2]),
            ("next_obs", mirror.frames, indexes[1::2]),
            ("action", mirror.columns[:actions], [at] * actions),
            ("extras", mirror.columns[actions:], [at] * (len(mirror.columns) - actions)),
        ]:
            wanted = [True] * len(copies) if picks[name] is True else picks[name]
            parts = zip(copies, index, wanted, strict=False)
            tensors = (
                copy.gather(i).unflatten(0, shape) if is_wanted else None
                for copy, i, is_wanted in parts
            )
            if picks[name]:
                nested = self._nest[name.removeprefix("next_")](tensors)
                setattr(steps, name, nested if all(wanted) else _without_gaps(nested))
        return steps


def _without_gaps(nested: Any) -> Any:
    """What was not asked for is absent from a dict, and None in a tuple."""
    if not isinstance(nested, dict | tuple):
        return nested
    if all(leaf is None for leaf in leaves(nested)):
        return None
    if isinstance(nested, tuple):
        return tuple_like(nested, map(_without_gaps, nested))
    return {key: kept for key, part in nested.items() if (kept := _without_gaps(part)) is not None}
