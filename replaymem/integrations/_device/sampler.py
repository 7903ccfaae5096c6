"""`DeviceSampler`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

from ..._util.coerce import to_batch_shape, to_flag
from ...batches import BatchSize
from ...buffer import ReplayBuffer
from ...compose import chunks
from ...compose.joined import draw
from ...device.inputs import to_device
from ...protocol import BasicReplay, check_replay, hooks
from .mirror import ADVICE
from .resident import Resident
from .staged import stager_for

if TYPE_CHECKING:
    from ..._tensor_batches import TensorChunks, TensorSequences, TensorSteps, TensorTransitions


class DeviceSampler:
    """Draws a buffer's own batches, as PyTorch tensors on a device.

    The buffer stays the truth: add to it, update it, save it and share it as ever. A batch is never
    overwritten, however long it is kept.

    A mirror takes a little more than the buffer's capacity in frames, and is built anew, larger, if
    short episodes outgrow it. After updates to the extras of more than 16,384 rows, it may be sent
    all rows' extras.

    Parameters
    ----------
    buffer : Replay
    device : str or torch.device
    resident : bool
        By default, each batch is gathered into pinned memory and sent in one asynchronous copy,
        which the CPU does without. With this, the device keeps a mirror of the buffer's states and
        columns, is sent only what has changed, and gathers there. That needs a `ReplayBuffer`
        without `compress`.

    Raises
    ------
    MemoryError
        If the mirror does not fit.
    """

    def __init__(self, buffer: BasicReplay, device: Any, *, resident: bool = False) -> None:
        check_replay("buffer", buffer)
        if (own := hooks(buffer)._device()) is not None:
            raise ValueError(f"this buffer's own batches are on {own} already; draw from it")
        self.buffer, self.device, self._resident = buffer, to_device(device), None
        self._stager = stager_for(self.device)
        if to_flag("resident", resident):
            if not isinstance(buffer, ReplayBuffer):
                raise ValueError(f"a {type(buffer).__name__} cannot be resident; {ADVICE}")
            self._resident = Resident(buffer, self.device)

    @property
    def nbytes(self) -> int:
        """The device's memory that the mirror takes, or 0 if there is none."""
        return 0 if self._resident is None else self._resident.mirror.nbytes

    def sample(
        self, batch_size: BatchSize, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> TensorTransitions:
        """As `ReplayBuffer.sample`."""
        arguments = batch_size, n_step, gamma, beta
        if self._resident is not None:
            return cast("TensorTransitions", self._resident.sample(*arguments))
        if self._stager is None:
            return self.buffer.sample(*arguments).torch()
        form = to_batch_shape("batch_size", batch_size)
        return cast("TensorTransitions", self._stager.draw(form, self.buffer.sample, *arguments))

    def sample_windows(
        self,
        batch_size: BatchSize,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        finals: bool = False,
        fields: Iterable[Any] | None = None,
        beta: float = 0.4,
    ) -> TensorSteps:
        """As `ReplayBuffer.sample_windows`. With `finals`, they are gathered on the host."""
        fields = list(fields) if isinstance(fields, Iterator) else fields
        options: dict[str, Any] = {"before": before, "across": across, "pad": pad, "beta": beta}
        sample = self.buffer.sample_windows
        if to_flag("finals", finals):
            steps = self._send(sample(batch_size, length, fields=fields, finals=True, **options))
        elif self._resident is not None:
            steps = self._resident.sample_windows(batch_size, length, fields, **options)
        elif self._stager is None:
            steps = sample(batch_size, length, fields=fields, **options).torch()
        else:
            form = repr([batch_size, length, before, fields])
            steps = self._stager.draw(form, sample, batch_size, length, fields=fields, **options)
        return cast("TensorSteps", steps)

    def sample_sequences(
        self, batch_size: BatchSize, length: int, pad: bool = False, beta: float = 0.4
    ) -> TensorSequences:
        """As `ReplayBuffer.sample_sequences`. They are gathered on the host, even with a mirror."""
        batch = self.buffer.sample_sequences(batch_size, length, pad, beta)
        return cast("TensorSequences", self._send(batch))

    def sample_at(
        self, batch_size: BatchSize, offsets: chunks.Offsets, *, after: int = 0, beta: float = 0.4
    ) -> TensorChunks:
        """As `ReplayBuffer.sample_at`. They are gathered on the host, even with a mirror."""
        options = {"offsets": offsets, "after": after, "beta": beta}
        batch = draw(self.buffer, "sample_at", batch_size, options)
        return cast("TensorChunks", self._send(batch))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`, with tensors on any device. It waits for those."""
        self.buffer.update_priorities(ids, priorities)

    def _send(self, batch: Any) -> Any:
        return batch.torch() if self._stager is None else self._stager.send(batch)
