"""Batches and a loss for PyTorch. Importing this also makes every kind of batch a pytree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._util.optional import needs
from .._util.pytrees import load_torch
from ..buffer import ReplayBuffer
from ._preference_loss import preference_loss
from ._prefetch import prefetch

with needs("This integration", "torch"):
    from torch.utils.data import IterableDataset, get_worker_info

    from ._device.sampler import DeviceSampler

__all__ = ["DeviceSampler", "ReplayDataset", "preference_loss"]

load_torch("ReplayDataset")


class ReplayDataset(IterableDataset):
    """Prefetched batches of tensors, for a ``DataLoader(dataset, batch_size=None)``.

    It takes the arguments of `prefetch`. A loader's workers split `count` between them, and draw
    from streams of their own. Unless the buffer is shared, each sees a copy from when it started.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int,
        *,
        count: int | None = None,
        device: Any = "cpu",
        **options: Any,
    ) -> None:
        self.buffer, self.batch_size, self.count = buffer, batch_size, count
        self._options = {"device": device, **options}
        prefetch(buffer, batch_size, count=count, **self._options)  # refuses bad arguments now

    def __iter__(self) -> Iterator[Any]:
        count, worker = self.count, get_worker_info()
        if worker is not None:
            if count is not None:
                count = len(range(worker.id, count, worker.num_workers))
            if not getattr(self, "_in_worker", False):
                self.buffer.seed(worker.seed)  # so that `torch.manual_seed` decides
                self._in_worker = True
        return prefetch(self.buffer, self.batch_size, count=count, **self._options)

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("a ReplayDataset with no count has no end")
        return self.count
