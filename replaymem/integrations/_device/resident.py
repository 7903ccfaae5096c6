"""The host chooses a batch's rows and works out its numbers, and the device gathers the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._util.batching import in_shape
from ..._util.coerce import to_batch_shape, to_count, to_real
from ..._util.errors import WouldWaitError
from ..._util.nested import leaves, map_arrays, paths_of
from ...batches import BatchSize, Steps, Transitions
from ...fields import Text
from ...protocol import BasicReplay
from .mirror import Mirror
from .parcels import arrays_of, send_copies

_SCALARS = ["reward", "terminated", "truncated"]
_MOST_STEPS = (1 << 31) - 1  # that the engine takes


class _Numbers:
    """A buffer as `Replay.get` sees it, with a row's id in place of each of its states."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self.walk, self.summed = buffer, buffer.walk, buffer.summed

    def __len__(self) -> int:
        return len(self._buffer)

    def take(self, ids: Any, fields: list[Any]) -> Steps:
        on_host = [field for field in fields if field in _SCALARS or isinstance(field, tuple)]
        steps: Steps = self._buffer.take(ids, on_host)
        steps.obs, steps.next_obs, steps.extras = ids, ids, steps.extras or {}
        return steps


class _Texts:
    """Stands for the copy of a field of text, which only the host has."""

    def __init__(self, buffer: Any, path: tuple[Any, ...]) -> None:
        self._buffer, self._path = buffer, path

    def take(self, ids: Any) -> Any:
        found = leaves(self._buffer.take(ids, [self._path]).extras)
        return next(array for array in found if array is not None)


class Resident:
    def __init__(self, buffer: Any, device: Any) -> None:
        self._buffer, self._device, self._numbers = buffer, device, _Numbers(buffer)
        self.mirror, fields = Mirror(buffer, device), buffer.fields
        copies = iter(self.mirror.frames + self.mirror.columns)
        each = (
            _Texts(buffer, path) if isinstance(field, Text) else next(copies)
            for path, field in zip(paths_of(fields), leaves(fields), strict=True)
        )
        self._copies = map_arrays(lambda _: next(each), fields)
        self._copies["next_obs"] = self._copies["obs"]
        self._field_of = {copy: field for field, copy in enumerate(self.mirror.frames)}
        self.mirror.catch_up()

    def _in_step(self, shape: tuple[int, ...], draw: Callable[[], Any]) -> Any:
        """Call `draw` while the mirror is what the buffer is. A rate limit is awaited outside.

        Pauses take turns, so no other thread is using the mirror.
        """
        deadline: Any = 0.0
        while True:
            while all(shape) and (kept := self._buffer._wait_to_draw(deadline)):
                deadline = kept
            try:
                with self._buffer.paused():
                    self.mirror.catch_up()
                    return draw()
            except WouldWaitError:  # another drew first; in a caller's own pause, waiting raises
                pass

    def sample(self, batch_size: BatchSize, n_step: int, gamma: float, beta: float) -> Transitions:
        def draw() -> Any:
            ids, weight = self._buffer.sample_ids(batch_size, beta=beta)
            ids, weight = ids.ravel(), weight.ravel()
            batch = BasicReplay.get(self._numbers, ids, n_step, gamma)  # type: ignore[arg-type]
            batch.weight, last, sums = weight, batch.next_obs, list(batch.extras)
            batch.obs = batch.next_obs = None
            wanted = dict(self._copies)
            wanted["extras"] = {k: c for k, c in wanted["extras"].items() if k not in sums}
            return self._complete(batch, wanted, ids, last)

        shape = to_batch_shape("batch_size", batch_size)
        n_step, gamma = to_count("n_step", n_step, 1, _MOST_STEPS), to_real("gamma", gamma, 1)
        batch: Transitions = self._in_step(shape, draw)
        batch.extras = {key: batch.extras[key] for key in self._copies["extras"]}
        return in_shape(batch, shape)

    def sample_windows(
        self, batch_size: BatchSize, length: int, fields: Any, **options: Any
    ) -> Steps:
        def draw() -> Any:
            form = self._buffer.take([], fields).as_dict()
            wanted = {name: map_arrays(copy_for, form[name], every[name]) for name in every}
            scalars = [name for name in _SCALARS if form[name] is not None]
            steps = self._buffer.sample_windows(batch_size, length, fields=scalars, **options)
            return self._complete(steps, wanted, steps.ids, steps.ids)

        def copy_for(array: Any, copy: Any) -> Any:
            return None if array is None else copy

        shape, every = to_batch_shape("batch_size", batch_size), self._copies
        steps: Steps = self._in_step(shape, draw)
        return steps

    def _complete(self, batch: Any, wanted: dict[str, Any], ids: Any, last_ids: Any) -> Any:
        """Send a batch, and gather into it the fields whose copies are `wanted`."""
        mirror, positions = self.mirror, self.mirror.positions(ids)
        slots = mirror.slots(positions, False) + mirror.slots(mirror.positions(last_ids), True)
        sent = iter(send_copies([*arrays_of(batch), positions[:, None], *slots], self._device))
        batch = batch.map(lambda _: next(sent))
        at, *indexes = sent

        def gather(copy: Any, first_index: int) -> Any:
            if copy is None:
                return None
            if isinstance(copy, _Texts):
                return copy.take(ids)
            field = self._field_of.get(copy)
            values = copy.gather(at if field is None else indexes[first_index + field])
            return values.unflatten(0, ids.shape) if ids.ndim > 1 else values

        for name, copies in wanted.items():
            first_index = len(mirror.frames) * (name == "next_obs")
            values = map_arrays(lambda copy, first=first_index: gather(copy, first), copies)
            held = getattr(batch, name)  # any sums
            setattr(batch, name, values if held is None else values | held)
        return batch
