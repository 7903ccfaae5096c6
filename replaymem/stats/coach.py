"""`NumpySharedRunningStats`: `RunningStats`' arithmetic, from Intel Coach's starting values."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.moments import Moments
from .._util.coerce import to_real, to_reals, to_shape
from .._util.interrupts import holding
from .._util.pickling import set_attributes
from . import process, srs
from .arithmetic import Bounds, standardize, summarize, to_bounds
from .channel import BURST_BYTES, SharedRunningStats


class _OldAttribute:
    """Reads what the replaced class kept under this name. A subclass may keep its own there."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, stats: NumpySharedRunningStats | None, owner: type) -> Any:
        if stats is None:
            return self
        if self._name in ("_count", "_shape"):
            return stats.n if self._name == "_count" else stats.shape
        moments = stats._current()
        return srs.state_of(moments, np.sqrt(stats._variance(moments)))[self._name]


class NumpySharedRunningStats(SharedRunningStats):
    """Statistics that start from a count of `epsilon`, and whose variance is at least that.

    The variance divides by ``max(n - 1, 1)``. Models trained with Coach depend on these numbers.
    """

    _count, _mean, _std, _sum, _sum_squares, _shape = (_OldAttribute() for _ in range(6))

    def __init__(
        self,
        name: str,
        epsilon: float = 1e-2,
        pubsub_params: Any = None,
        *,
        timeout: float = 10.0,
        trusted: bool = False,
    ) -> None:
        # The subscriber starts at once, so the attributes come first.
        self.epsilon = to_real("epsilon", epsilon)
        self.clip_values: Bounds | None = None
        self.checkpoint_file_extension = "srs"
        self._moments: Moments | None = None
        super().__init__(name, pubsub_params, timeout=timeout, trusted=trusted)

    def set_params(self, shape: Sequence[int] = [1], clip_values: Any = None) -> None:
        """Start afresh, for samples of this shape."""
        lengths = to_shape("shape", shape)
        if clip_values is not None and operator.length_hint(clip_values) != 2:
            raise ValueError(f"clip_values must be a pair (low, high), got {clip_values!r}")
        to_bounds("clip_values", clip_values)
        start = Moments(lengths, self.epsilon, np.zeros(lengths), np.full(lengths, self.epsilon))
        with holding(process.lock):
            self._moments, self.clip_values = start, clip_values

    def __setstate__(self, state: Any) -> None:
        """Takes the replaced class's pickles too."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        attributes = dict(attributes)
        if "_moments" not in attributes:
            old = {name: attributes.pop(name, None) for name in [*srs.NAMES, "_shape"]}
            moments = None if old["_mean"] is None else srs.moments_of(old)
            missing = {"subscriber": None, "clip_values": None, "checkpoint_file_extension": "srs"}
            attributes = missing | attributes | {"_moments": moments}
        set_attributes(self, attributes | slots)

    def _current(self) -> Moments:
        if self._moments is None:
            raise _NotReadyError("call set_params or restore_state_from_checkpoint first")
        return self._moments

    def push(self, x: ArrayLike) -> None:
        """Add a batch of samples: through the channel if there is one, or else directly."""
        if self.pubsub is None:
            super().push(x)
            return
        batch = to_reals("the batch", x)  # a bad one is its sender's error, not every receiver's
        summarize(batch, batch.shape[1:] if self._moments is None else self.shape)
        for part in np.array_split(batch, max(min(batch.nbytes // BURST_BYTES, len(batch)), 1)):
            super().push(part)

    def push_val(self, samples: ArrayLike) -> None:
        """Add a batch of samples to this object alone."""
        added = summarize(samples, self.shape)
        with holding(process.lock):
            self._moments = self._current().merged(added)

    @property
    def n(self) -> float:
        """How many samples it has seen, plus `epsilon`."""
        return self.epsilon if self._moments is None else self._moments.count

    @property
    def mean(self) -> NDArray[np.float64]:
        """The mean of the samples."""
        return self._current().mean

    @property
    def var(self) -> NDArray[np.float64]:
        """The variance of the samples, which is at least `epsilon`."""
        return self._variance(self._current())

    @property
    def std(self) -> NDArray[np.float64]:
        """The square root of `var`."""
        return np.sqrt(self.var)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._current().shape

    def _variance(self, moments: Moments) -> NDArray[np.float64]:
        return np.maximum(moments.m2 / max(moments.count - 1, 1), self.epsilon)

    def normalize(self, batch: ArrayLike) -> NDArray[np.float64]:
        """Subtract the mean, divide by `std`, and clip to `clip_values`."""
        moments = self._current()
        scale = np.sqrt(self._variance(moments)) + 1e-15
        return standardize(to_reals("the batch", batch), moments.mean, scale, self.clip_values)

    def set_session(self, sess: Any) -> None:
        """There is no session to set."""

    def save_state_to_checkpoint(
        self, checkpoint_dir: str | os.PathLike[str], checkpoint_prefix: object
    ) -> None:
        """Write the statistics to a file in the folder, named after the prefix."""
        moments = self._current()
        path = Path(checkpoint_dir, f"{checkpoint_prefix}.{self.checkpoint_file_extension}")
        srs.write(path, moments, np.sqrt(self._variance(moments)))

    def restore_state_from_checkpoint(
        self,
        checkpoint_dir: str | os.PathLike[str],
        checkpoint_prefix: object,
        *,
        trusted: bool = False,
    ) -> None:
        """Read the newest file whose name has the prefix among its dot-separated parts."""
        folder, extension = Path(checkpoint_dir), self.checkpoint_file_extension
        moments = srs.read(srs.find(folder, str(checkpoint_prefix), extension), trusted)
        with holding(process.lock):
            self._moments = moments


class _NotReadyError(ValueError, AttributeError):
    """An `AttributeError` too, so that `hasattr` and debuggers can look at a new object."""
