"""What a server does for each request. It trusts none, and knows no socket."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from .._util.batching import Arrays, end_to_end
from .._util.coerce import to_batch_shape, to_count
from .._util.errors import NothingToDrawError
from .._util.nested import leaves
from ..buffer import ReplayBuffer
from ..compose.joined import draw
from . import wire
from .channel import ERRORS, RestartedError
from .outbox import Parcel
from .receiver import Receiver

_DRAWS = ["sample", "sample_ids", "sample_sequences", "sample_windows", "sample_at", "goals"]
_BY_ID = ["get", "take", "take_at", "locate", "walk", "priorities"]
_BY_ID += ["update", "update_priorities", "_rehearse"]
_NONE = np.empty(0, np.int64)
_BYTES_BESIDE_FIELDS = 64  # of a row: its ids, flags and the like
_TURN = 0.1  # seconds; under a rate limit, a long parcel would keep all writers without news


class Answers:
    def __init__(self, buffer: ReplayBuffer, mark: int = -1) -> None:
        """`mark` is in the ledger of the buffer for which the ticket was issued, and its saves."""
        self._mark = mark
        self._buffer, self._receiver = buffer, Receiver(buffer, turn=_TURN)
        self._life = secrets.randbits(62) + 1
        self._row_bytes = _bytes_a_row(buffer.take(_NONE))
        self.published: tuple[int, bytes] | None = None
        self._methods: dict[str, Callable[..., Any]] = {
            "add": lambda *parcel: list(self._receiver.receive(Parcel(*parcel))),
            "draw": self._draw,
            "ask": self._ask,
            "stats": buffer.stats,
            "episodes": buffer.episodes,
            "seed": buffer.seed,
            "entropy": lambda: buffer._generator().integers(1 << 63, size=2),
            "relabelled": buffer._has_learnt_rewards,
            "greet": self._greet,
            "latest": self._latest,
        }

    def open(self, packed: Any) -> tuple[str, Callable[[], bytes]]:
        """The request's method, and what carries it out and gives the reply."""
        try:
            version, life, method, *arguments = wire.decode(packed)
            if type(version) is not int or version != wire.VERSION:
                raise ValueError("the client and the server need the same release of replaymem")
            if type(method) is not str or method not in self._methods:
                raise ValueError("the message is malformed: it names no method")
            if method not in ["greet", "latest"] and life != self._life:
                raise RestartedError
        except Exception as error:
            reply = refusal(error)
            return "", lambda: reply
        return method, lambda: self._carry_out(method, arguments)

    def _carry_out(self, method: str, arguments: list[Any]) -> bytes:
        try:
            if self._buffer.closed:
                raise RuntimeError("the served buffer is closed")
            reply = wire.encode([None, self._methods[method](*arguments)])
            _check_size(len(reply) - 64)
        except Exception as error:
            return refusal(error)
        return reply

    def _greet(self, writers: list[int]) -> list[Any]:
        """Which is the last of these that has a receipt, and its next id."""
        for number, writer in reversed(list(enumerate(writers))):
            if receipt := self._buffer._receipt(to_count("the writer", writer, most=1 << 62)):
                return [self._life, self._receiver.spec, number, receipt[0]]
        # Any other buffer may have this writer's rows without knowing, as `extend_from` gives them.
        return [self._life, self._receiver.spec, None, self._buffer._receipt(self._mark) and 0]

    def _latest(self, known: int) -> list[Any] | None:
        published = self.published
        return None if published is None or published[0] == known else list(published)

    def _draw(self, method: str, size: Any, options: dict[str, Any]) -> Any:
        if method not in _DRAWS or "out" in options:
            raise ValueError("the message is malformed: it names no draw")
        shape = to_batch_shape("batch_size", size)
        steps = sum(to_count(name, options.get(name, 0)) for name in ["length", "before"]) or 1
        self._check_rows(method, math.prod(shape) * steps, options)
        batch = draw(self._buffer, method, shape if len(shape) > 1 else shape[0], options)
        return batch if method == "goals" else end_to_end(batch, shape)

    def _ask(self, method: str, ids: Any, options: dict[str, Any]) -> Any:
        if method not in _BY_ID or ids.ndim != 1:
            raise ValueError("the message is malformed: it names no read")
        if method == "walk" and options["offsets"].shape != ids.shape:
            raise ValueError("the message is malformed: each id needs one offset")
        self._check_rows(method, ids.size, options)
        return getattr(self._buffer, method)(ids, **options)

    def _check_rows(self, method: str, rows: int, options: dict[str, Any]) -> None:
        """Before the batch is made, which could take all the learner's memory."""
        size = self._row_bytes
        if method in ["sample_at", "take_at"]:
            size = _bytes_a_row(self._buffer.take_at(_NONE, options["offsets"]))
        elif method in ["sample_windows", "take"] and rows * size > wire.MOST_REPLY_BYTES:
            size = _bytes_a_row(self._buffer.take(_NONE, options.get("fields")))
        elif method not in ["sample", "sample_sequences", "goals", "get"]:
            size = _BYTES_BESIDE_FIELDS
        _check_size(rows * size)


def _bytes_a_row(empty: Arrays[Any]) -> int:
    arrays = [array for array in leaves(empty.as_dict()) if array is not None]
    return _BYTES_BESIDE_FIELDS + sum(a.itemsize * math.prod(a.shape[1:]) for a in arrays)


def _check_size(size: int) -> None:
    if size > wire.MOST_REPLY_BYTES:
        raise ValueError(
            f"a reply of {size:,} bytes passes the limit of {wire.MOST_REPLY_BYTES:,}; ask for "
            "fewer rows at a time"
        )


def refusal(error: Exception) -> bytes:
    if isinstance(error, RestartedError):
        return wire.encode(["Restarted", ""])
    known = [NothingToDrawError.__name__, *ERRORS]
    for kind in type(error).__mro__:
        if kind.__name__ in known:
            return wire.encode([kind.__name__, str(error)[:2000]])
    return wire.encode(["ValueError", f"the message is malformed: {error!r:.200}"])
