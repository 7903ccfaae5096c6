"""`RunningStats`: the mean and variance of everything seen."""

from __future__ import annotations

import functools
import io
import os
import secrets
from collections.abc import Sequence
from operator import setitem
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.moments import Moments
from .._files.archive import ArchiveReader, ArchiveWriter
from .._files.versions import STATISTICS
from .._os.atomic import replace_atomically
from .._util.coerce import to_real, to_reals, to_shape
from .._util.interrupts import holding, run_together
from .._util.pickling import PickledByContents
from . import exchange, process
from .arithmetic import Bounds, standardize, summarize, to_bounds

_Self = TypeVar("_Self", bound="RunningStats")

# A deviation of up to this share of the mean is arithmetic's, and not the data's.
_ROUNDING_64, _ROUNDING_32 = 32 * 2.0**-52, 2.0**-23
_LEAST_DEVIATION = 1e-12  # around a mean of 0, rounding has no scale to be told by


class _Tally:
    """The totals, and who contributed what to them. Hold the process's lock to use it.

    A share is all that one object has seen in one process, and only grows. So of two versions of
    a share the larger is the newer, and exchanging them twice changes nothing.
    """

    def __init__(self, total: Moments, shares: dict[str, Moments]) -> None:
        self.total, self.shares = total, shares
        self._own, self._process = "", object()

    def add(self, moments: Moments) -> None:
        if self._process is not process.token:
            self._own, self._process = secrets.token_hex(16), process.token
        total, own = self.total.merged(moments), self.shares.get(self._own)
        if moments.count:
            own = moments if own is None else own.merged(moments)
            run_together((setitem, self.shares, self._own, own), (setattr, self, "total", total))

    def learn(self, news: dict[str, Moments]) -> None:
        shares = dict(self.shares)
        for key, share in news.items():
            if key not in shares or share.count > shares[key].count:
                shares[key] = share
        # In one order, so that workers with the same shares agree to the last bit.
        ordered = [shares[key] for key in sorted(shares)]
        self.total = functools.reduce(Moments.merged, ordered, Moments(self.total.shape))
        self.shares = shares


class RunningStats(PickledByContents):
    """The mean and variance of each element of a stream of samples, in float64.

    Any thread may call any method, and a refused call changes nothing.

    Parameters
    ----------
    shape : int or tuple of int
        The shape of one sample.

    Examples
    --------
    >>> stats = RunningStats(shape=(2,))
    >>> stats.update([[1e9, 0], [1e9 + 2, 200]])
    >>> stats.count, stats.std.tolist()
    (2, [1.0, 100.0])
    >>> stats.normalize([1e9, 900], clip=5).tolist()
    [-1.0, 5.0]
    """

    def __init__(self, shape: int | Sequence[int] = ()) -> None:
        self._tally = _Tally(Moments(to_shape("shape", shape)), {})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._tally.total.shape

    @property
    def count(self) -> int:
        """How many samples it has seen."""
        return int(self._tally.total.count)

    @property
    def mean(self) -> NDArray[np.float64]:
        """The mean of the samples, with the shape of one."""
        return self._tally.total.mean

    @property
    def var(self) -> NDArray[np.float64]:
        """The population variance. Like the mean, it is 0 before the first sample."""
        return _variance(self._tally.total)

    @property
    def std(self) -> NDArray[np.float64]:
        """The square root of `var`."""
        return np.asarray(np.sqrt(self.var))

    def update(self, batch: ArrayLike) -> None:
        """Count an array of shape ``(n, *shape)``, of any real dtype. NaN is refused."""
        moments = summarize(batch, self.shape)
        with holding(process.lock):
            self._tally.add(moments)

    def merge(self, other: RunningStats) -> None:
        """Count all the samples that `other` has counted, as if they were new."""
        if not isinstance(other, RunningStats):
            raise TypeError(f"other must be a RunningStats, got {type(other).__name__}")
        with holding(process.lock):
            self._tally.add(other._tally.total)

    def normalize(
        self, x: ArrayLike, clip: float | Bounds | None = None, *, epsilon: float = 0.0
    ) -> NDArray[np.float64]:
        """``(x - mean) / sqrt(var + epsilon)`` for a sample, or for any array of them.

        Without `epsilon`, an element is only shifted if its deviation is below 1e-12, or is no more
        than the rounding of its mean: in float32 if `x` is float32, and otherwise in float64.
        `clip` is a limit on the magnitude, or a pair ``(low, high)`` of which either may be None.
        """
        values, total = to_reals("x", x), self._tally.total
        if values.shape[max(values.ndim - len(total.shape), 0) :] != total.shape:
            raise ValueError(f"x has shape {values.shape}, which does not end with {total.shape}")
        mean, variance = total.mean, _variance(total)
        rounding = _ROUNDING_32 if values.dtype == np.float32 else _ROUNDING_64
        deviation = np.sqrt(variance)
        varied = (deviation > rounding * abs(mean)) & (deviation >= _LEAST_DEVIATION)
        scale = np.sqrt(np.where(varied, variance, 0) + to_real("epsilon", epsilon))
        return standardize(values, mean, np.where(scale > 0, scale, 1), to_bounds("clip", clip))

    def sync(self, server: Any, name: str = "default", *, timeout: float = 5.0) -> None:
        """Send what is new here to Redis, and take in what every other worker has sent.

        Nothing is counted twice, even across a retry, a fork, or a worker restarted from a saved
        file. If the server has lost its data, the workers put it back.

        A share's count never falls, so of two versions the one with more samples is the newer. A
        copy, a fork or a loaded file starts a new share when it is first updated.

        Parameters
        ----------
        server : str, redis.Redis or redis.RedisCluster
            A URL such as ``"redis://127.0.0.1:6379"``, or a client, which keeps its connection
            and its own time-outs.
        name : str
            Which statistics on that server.
        timeout : float
            How many seconds to wait for each reply from a URL.

        Raises
        ------
        ConnectionError
            If the server cannot be reached. The next sync makes up for it.
        """
        with holding(process.lock):
            shares = dict(self._tally.shares)
        news = exchange.trade(server, name, self.shape, shares, timeout)
        with holding(process.lock):
            self._tally.learn(news)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checksummed file, atomically."""
        with replace_atomically(path) as file:
            self._write(file)

    @classmethod
    def load(cls: type[_Self], path: str | os.PathLike[str]) -> _Self:
        """Read what `save` wrote. A damaged file raises `ValueError`."""
        stats = cls.__new__(cls)
        with Path(path).open("rb") as file:
            stats._read(file, os.fspath(path))
        return stats

    def _write(self, file: BinaryIO) -> None:
        with holding(process.lock):
            keys, rows = list(self._tally.shares), [self._tally.total, *self._tally.shares.values()]
        writer = ArchiveWriter(file, STATISTICS)
        for name, shape in [("count", ()), ("mean", self.shape), ("m2", self.shape)]:
            values = (np.asarray(getattr(row, name)) for row in rows)
            writer.add(name, np.float64, (len(rows), *shape), values)
        writer.finish({"shape": self.shape, "shares": keys})

    def _read(self, file: BinaryIO, name: str) -> None:
        with ArchiveReader(file, name, STATISTICS) as reader:
            shape, keys = to_shape("shape", reader.manifest["shape"]), reader.manifest["shares"]
            counts = reader.array("count", np.float64, (len(keys) + 1,))
            means, m2s = (
                reader.array(n, np.float64, (len(counts), *shape)) for n in ["mean", "m2"]
            )
            total, *shares = (Moments(shape, *row) for row in zip(counts, means, m2s, strict=True))
            tally = _Tally(total, dict(zip(map(str, keys), shares, strict=True)))
        self._tally = tally

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_tally"]  # a copy must not write to the original's share
        return state

    def _capture(self) -> bytes:
        file = io.BytesIO()
        self._write(file)
        return file.getvalue()

    def _restore(self, contents: Any) -> None:
        self._read(io.BytesIO(contents), "the pickled statistics")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.count:,} samples of shape {self.shape}>"


def _variance(moments: Moments) -> NDArray[np.float64]:
    return np.asarray(moments.m2 / max(moments.count, 1))
