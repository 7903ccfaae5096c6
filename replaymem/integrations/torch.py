"""Batches and a loss for PyTorch. Importing this also makes every kind of batch a pytree."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._os.forks import at_fork
from .._util.coerce import to_count, to_indexes
from .._util.optional import needs
from .._util.pytrees import load_torch
from .._util.tensors import to_host
from ..batches import BatchSize, Chunks
from ..compose import chunks
from ..compose.episodes import is_about_ids
from ..limit import RateLimit
from ..protocol import BasicReplay, Ids, check_replay, hooks, parts_of, pause
from ._preference_loss import preference_loss
from ._prefetch import prefetch, this_threads

with needs("This integration", "torch"):
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info
    from torch.utils.data._utils import collate  # where `default_collate` says to register

    from ..device.buffer import DeviceBuffer
    from ._device.sampler import DeviceSampler

__all__ = ["ChunkDataset", "DeviceBuffer", "DeviceSampler", "ReplayDataset", "preference_loss"]

load_torch("ReplayDataset")

_datasets: set[weakref.ref[_Watching]] = set()


class _Watching:
    """A dataset that can tell, in a worker, whether its copy of the buffer has gone stale."""

    buffer: BasicReplay
    # For each private buffer, its count of writes in shared memory, and that when it was copied.
    _tallies: tuple[tuple[Any, int], ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._watch()

    def _watch(self) -> None:
        _datasets.add(weakref.ref(self, _datasets.discard))

    def _note_copy(self) -> None:
        tallies = [hooks(part)._count_writes(_new_tally) for part in parts_of(self.buffer)]
        self._tallies = tuple((each.base, int(each[0])) for each in tallies if each is not None)

    def _unless_stale(self, batch: Any) -> Any:
        if any(int(tally) != copied_at for tally, copied_at in self._tallies):
            raise RuntimeError(
                "the buffer has changed, and this worker draws from an older copy of it; build "
                "the buffer with shared=True, or use num_workers=0"
            )
        return batch


class ReplayDataset(_Watching, IterableDataset):
    """Prefetched batches of tensors, for a ``DataLoader(dataset, batch_size=None)``.

    It takes the arguments of `prefetch`. A loader's workers split `count` between them, and draw
    from streams of their own. Unless the buffer is shared, each has a copy from when it started,
    and raises `RuntimeError` if a `ReplayBuffer` in the original changes.
    """

    def __init__(
        self,
        buffer: BasicReplay,
        batch_size: BatchSize,
        *,
        count: int | None = None,
        device: Any = "cpu",
        **options: Any,
    ) -> None:
        self.buffer, self.batch_size, self.count = buffer, batch_size, count
        self._options = {"device": device, **options}
        prefetch(buffer, batch_size, count=count, **options)  # refuses bad arguments now
        self._watch()

    def __iter__(self) -> Iterator[Any]:
        count, worker = self.count, get_worker_info()
        if worker is None:
            return prefetch(self.buffer, self.batch_size, count=count, **self._options)
        if hooks(self.buffer)._device() is not None:
            raise ValueError("a worker cannot follow a buffer on a device; use num_workers=0")
        if any(map(_has_private_limit, parts_of(self.buffer))):
            raise ValueError(
                "a worker's copy of a buffer can never keep to its rate limit; build the buffer "
                "with shared=True, or use num_workers=0"
            )
        if count is not None:
            count = len(range(worker.id, count, worker.num_workers))
        if not getattr(self, "_in_worker", False):
            self.buffer.seed(worker.seed)  # so that `torch.manual_seed` decides
            self._in_worker = True
        batches = prefetch(self.buffer, self.batch_size, count=count, **self._options)
        return map(self._unless_stale, batches)

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("a ReplayDataset with no count has no end")
        return self.count

    def __getstate__(self) -> dict[str, Any]:
        self._note_copy()
        device = self._options["device"]
        options = self._options | {"device": None if device is None else this_threads(device)}
        return vars(self) | {"_options": options}


class ChunkDataset(_Watching, Dataset):
    """A map-style dataset over `ReplayBuffer.take_at`, which gives `Chunks` of tensors.

    A ``DataLoader`` reads each batch in one call, and needs no `collate_fn`. Entry `n` is always
    the row ``dataset.ids[n]``, of those that were live when the dataset was built. Reading one that
    has since been evicted raises `ValueError`. Unless the buffer is shared, each of a loader's
    workers has a copy from when it started, and raises `RuntimeError` if a `ReplayBuffer` in the
    original changes.

    Parameters
    ----------
    buffer : Replay
    offsets : dict
        As for `ReplayBuffer.sample_at`.
    after : int
        Have only the rows that so many live steps follow in their episode.
    """

    def __init__(self, buffer: BasicReplay, offsets: chunks.Offsets, *, after: int = 0) -> None:
        check_replay("buffer", buffer)
        after = to_count("after", after)
        self.buffer = buffer
        self.offsets = {k: read.moves.tolist() for read in chunks.plan(offsets) for k in read.keys}
        self._read(np.arange(0))  # refuses bad paths now
        with pause(buffer):
            ids = to_host(buffer.ids())
            self.ids: Ids = ids[to_host(buffer.walk(ids, after)[1])] if after else ids
        self._watch()

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indexes: Sequence[int]) -> Sequence[Any]:
        if (is_worker := get_worker_info() is not None) and hooks(self.buffer)._device():
            raise ValueError("a worker cannot follow a buffer on a device; use num_workers=0")
        ids = self.ids[to_indexes("indexes", indexes)]
        try:
            batch = self._read(ids)
        except ValueError as error:
            if not is_about_ids(error):
                raise
            raise ValueError(
                f"the buffer has lost rows of this dataset; build another: {error}"
            ) from error
        return _Items(self._unless_stale(batch) if is_worker else batch)

    def _read(self, ids: Ids) -> Any:
        own = getattr(self.buffer, "take_at", functools.partial(chunks.take_at, self.buffer))
        return own(ids, self.offsets).torch(hooks(self.buffer)._device() or "cpu")

    def __getstate__(self) -> dict[str, Any]:
        self._note_copy()
        return dict(vars(self))


class _Items(Sequence[Any]):
    """A batch, as the list of items that a `collate_fn` expects."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Items(self.batch.map(operator.itemgetter(index)))
        return self.batch.map(operator.itemgetter(index))


def _collate(items: Sequence[Any], **_: Any) -> Any:
    """Single items come from such datasets as a `ConcatDataset`."""
    if isinstance(items, _Items):
        return items.batch
    return Chunks.concatenate(item.map(operator.itemgetter(None)) for item in items)


def _has_private_limit(buffer: Any) -> bool:
    return isinstance(getattr(buffer, "limit", None), RateLimit) and not buffer.shared


def _new_tally() -> Any:
    """An array whose `base` is a tensor in shared memory, which PyTorch can send to a worker."""
    return torch.zeros(1, dtype=torch.int64, device="cpu").share_memory_().numpy()


def _before_fork() -> None:
    for reference in list(_datasets):
        if (dataset := reference()) is not None and get_worker_info() is None:
            dataset._note_copy()


at_fork(before=_before_fork)
collate.default_collate_fn_map[Chunks] = _collate
