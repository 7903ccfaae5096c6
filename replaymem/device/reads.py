"""The members of `Replay` that draw and read, as a `DeviceBuffer` has them."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import torch

from .._options import description
from .._options.spec import Spec
from .._os.forks import at_fork
from .._util.coerce import to_batch_shape, to_count, to_flag, to_seed
from .._util.errors import NothingToDrawError
from .._util.nested import map_arrays, paths_of
from .._util.picking import pick
from ..batches import Locations, Sequences
from ..protocol import BasicReplay
from . import choosing, fitting, walking
from .columns import FLAG, concatenate
from .compiling import is_traced, keep_in_place
from .gathering import Gatherer
from .inputs import to_device, to_integers, to_rate, to_tensor
from .rings import HEAD, TAIL, Rings, Rows
from .stream import Stream
from .watch import Watch

if TYPE_CHECKING:
    from .._tensor_batches import TensorSequences, TensorSteps, TensorTransitions

STALE, REFUSED = range(2)  # the counts of updates
_FARTHEST = 2**31 - 1

_buffers: weakref.WeakSet[Reads] = weakref.WeakSet()


def _count_fork() -> None:
    for buffer in list(_buffers):
        buffer._stream.forks += 1


def _go_on_in_child() -> None:
    """The thread that held a lock is gone, and whatever it was adding left no wrong row."""
    for buffer in list(_buffers):
        buffer._lock = threading.RLock()
        if buffer._on.type == "cpu" and buffer._watch.has_values:  # no other survives a fork
            buffer._stream.branch_off()


at_fork(before=_count_fork, after_in_child=_go_on_in_child)


class Reads:
    def _build(self, spec: Spec, device: Any, seed: Any, slots: list[int] | None = None) -> None:
        description.refuse_text("a DeviceBuffer", description.fields_of(spec["fields"]["extras"]))
        description.refuse_jpeg("a DeviceBuffer", spec["fields"]["obs"])
        start, envs, earlier = to_seed(seed), spec["num_envs"], set(vars(self))
        if spec["capacity"] < envs:
            raise ValueError(f"capacity must be at least num_envs, which is {envs:,}")
        self._spec = spec | {"capacity": spec["capacity"] // envs * envs}
        self._on = to_device(device)
        self._rings: Rings = fitting.allocate(self._spec, self._on, slots)
        with torch.inference_mode(False):
            self._stream = Stream(self._on)
            self._updates = torch.zeros(2, dtype=torch.int64, device=self._on)
        self._stream.start(start)
        keep_in_place(*self._rings.tensors(), self._stream.state, self._updates)
        fields = {name: description.fields_of(part) for name, part in spec["fields"].items()}
        self._gatherer = Gatherer(self._rings, fields, tuple(spec["summed"]))
        self._paths = {name: paths_of(part) for name, part in fields.items()}
        self._watch = Watch(self._rings.counts, self._updates[REFUSED])
        self._lock, self._has_added, self._is_relabelled = threading.RLock(), False, False
        self._built = {"_built", *vars(self)} - earlier  # any other attributes are a subclass's
        _buffers.add(self)

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """For a ``with`` block in which no other thread's uncompiled call comes between."""
        return contextlib.nullcontext() if is_traced() else self._lock

    def _can_wait(self) -> bool:
        if is_traced() or not self._watch.has_values:
            return False
        return not (self._on.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def __len__(self) -> int:
        with self.paused():
            self._watch.look()
            return int((self._rings.counts[HEAD] - self._rings.counts[TAIL]).sum())

    def seed(self, seed: int | None) -> None:
        """Restart its random stream, which is the same on every device."""
        with self.paused():
            self._stream.start(to_seed(seed))

    def ids(self) -> Any:
        """The ids of the live rows, oldest first. They are never reused, and not consecutive."""
        with self.paused():
            return torch.from_numpy(choosing.live_ids(self._rings)).to(self._on)

    def _draw(
        self, size: Any, beta: Any, after: int = 0, across: bool = False, newest: int | None = None
    ) -> tuple[Rows, Any]:
        rings, shape = self._rings, to_batch_shape("batch_size", size)
        beta, count = to_rate("beta", beta, math.inf, self._on), math.prod(shape)
        if not self._has_added:
            raise NothingToDrawError("cannot sample from an empty buffer")
        if newest is not None:
            newest = min(max(to_count("newest", newest, 1) // rings.envs, 1), rings.length)
        if not after and (newest is None or rings.tree is None):
            drawn = choosing.draw(rings, self._stream, count, newest)
        elif self._can_wait():
            drawn = choosing.draw_among(rings, self._stream, count, after, across, newest)
        else:
            raise RuntimeError(
                "this draw must wait for the device to find its rows, so it cannot be compiled or "
                "captured; draw windows with pad=True, and without newest="
            )
        rows = Rows(drawn.env.view(shape), drawn.number.view(shape), drawn.live.view(shape))
        return rows, choosing.weigh(rings, rows, beta)

    def _find(self, ids: Any, check: bool = True) -> Rows:
        ids = to_integers("ids", ids, self._on)
        rows = self._rings.find(ids)
        if check and self._can_wait() and (dead := ~rows.live & (ids != -1)).any():
            self._refuse(ids[dead][0])
        return rows

    def _refuse(self, id: Any) -> None:
        fate = "has been evicted" if self._were_issued(id) else "was never issued"
        raise ValueError(f"ids holds {int(id)}, which {fate}")

    def _were_issued(self, ids: Any) -> Any:
        rings = self._rings
        return (ids >= 0) & (ids // rings.envs < rings.counts[HEAD][ids % rings.envs])

    def sample(
        self, batch_size: Any, n_step: int = 1, gamma: Any = 0.99, beta: Any = 0.4
    ) -> TensorTransitions:
        """As `ReplayBuffer.sample`. `gamma` and `beta` may be tensors, which a graph reads anew.

        A draw before the first add is refused. One that finds no row later gives zeros, with the
        id -1 and the weight 0.
        """
        n_step, gamma = to_count("n_step", n_step, 1), to_rate("gamma", gamma, 1, self._on)
        with self.paused():
            batch = self._gatherer.transitions(*self._draw(batch_size, beta), n_step, gamma)
        return cast("TensorTransitions", batch)

    def get(
        self, ids: Any, n_step: int = 1, gamma: Any = 0.99, *, check: bool = True
    ) -> TensorTransitions:
        """As `ReplayBuffer.get`. `check` is as for `take`."""
        n_step, gamma = to_count("n_step", n_step, 1), to_rate("gamma", gamma, 1, self._on)
        with self.paused():
            rows = self._find(ids, check)
            batch = self._gatherer.transitions(rows, rows.live.float(), n_step, gamma)
        return cast("TensorTransitions", batch)

    def take(
        self, ids: Any, fields: Iterable[Any] | None = None, *, mask: Any = None, check: bool = True
    ) -> TensorSteps:
        """As `ReplayBuffer.take`.

        To refuse an id that is not live, it must wait for the device. Without `check`, or when
        compiled or captured, such a row is zeros instead, with the id -1 and the weight 0.
        """
        picks = pick(fields, self._paths)
        with self.paused():
            rows = self._find(ids, check)
            shape = tuple(rows.live.shape)
            mask = rows.live if mask is None else to_tensor("mask", FLAG, mask, shape, self._on)
            return cast("TensorSteps", self._gatherer.steps(rows, picks, mask, rows.live.float()))

    def sample_ids(
        self,
        count: Any,
        *,
        after: int = 0,
        across: bool = False,
        newest: int | None = None,
        beta: Any = 0.4,
    ) -> tuple[Any, Any]:
        """As `ReplayBuffer.sample_ids`. Each environment has an equal part of the `newest`."""
        after, across = to_count("after", after, 0, _FARTHEST), to_flag("across", across)
        with self.paused():
            rows, weight = self._draw(count, beta, after, across, newest)
            self._rings.fence.after(drawn := (self._rings.ids_of(rows), weight))
            return drawn

    def _draw_windows(
        self, size: Any, length: int, before: int, across: bool, pad: bool, beta: Any
    ) -> tuple[Rows, Any, Any]:
        length, across = to_count("length", length, 1, _FARTHEST), to_flag("across", across)
        before, after = to_count("before", before), 0 if to_flag("pad", pad) else length - 1
        starts, weight = self._draw(size, beta, after, across)
        return *walking.window(self._rings, starts, before, length, across), weight

    def sample_windows(
        self,
        batch_size: Any,
        length: int,
        *,
        before: int = 0,
        across: bool = False,
        pad: bool = False,
        finals: bool = False,
        fields: Iterable[Any] | None = None,
        beta: Any = 0.4,
    ) -> TensorSteps:
        """As `ReplayBuffer.sample_windows`. Only with `pad` and no `finals` does it never wait."""
        if to_flag("finals", finals):
            options = {"before": before, "across": across, "pad": pad, "beta": beta}
            draw: Any = BasicReplay.sample_windows
            steps = draw(self, batch_size, length, finals=True, fields=fields, **options)
            return cast("TensorSteps", steps)
        picks = pick(fields, self._paths)
        with self.paused():
            rows, valid, weight = self._draw_windows(batch_size, length, before, across, pad, beta)
            return cast("TensorSteps", self._gatherer.steps(rows, picks, valid, weight))

    def sample_sequences(
        self, batch_size: Any, length: int, pad: bool = False, beta: Any = 0.4
    ) -> TensorSequences:
        """As `ReplayBuffer.sample_sequences`. With `pad`, it reads nothing back."""
        every = pick(None, self._paths)
        with self.paused():
            rows, valid, weight = self._draw_windows(batch_size, length, 0, False, bool(pad), beta)
            starts = Rows(rows.env[..., :1], rows.number[..., :1], valid[..., :1])
            head = self._gatherer.steps(starts, pick(["obs"], self._paths), starts.live, weight)
            rows = Rows(rows.env, rows.number, valid)
            steps = self._gatherer.steps(rows, {**every, "obs": []}, valid, weight)
        obs = map_arrays(
            lambda *parts: concatenate(list(parts), valid.ndim - 1), head.obs, steps.next_obs
        )
        columns = steps.action, steps.reward, steps.terminated, steps.truncated
        batch = Sequences(obs, *columns, valid, weight, head.ids[..., 0], steps.extras)
        return cast("TensorSequences", batch)

    def walk(
        self, ids: Any, offsets: Any, *, across: bool = False, check: bool = True
    ) -> tuple[Any, Any]:
        """As `ReplayBuffer.walk`. `check` is as for `take`."""
        rings, across = self._rings, to_flag("across", across)
        moves = to_integers("offsets", offsets, self._on)
        with self.paused():
            rows = self._find(ids, check)
            pairs = zip(rows.live.shape[::-1], moves.shape[::-1], strict=False)
            if any(one != other and 1 not in (one, other) for one, other in pairs):
                raise ValueError(
                    f"ids of shape {tuple(rows.live.shape)} and offsets of shape "
                    f"{tuple(moves.shape)} cannot be broadcast together"
                )
            reach = (
                walking.rows_before(rings, rows, across),
                walking.rows_after(rings, rows, across),
            )
            reached, valid = walking.move(rows, moves, *reach)
            rings.fence.after(found := (rings.ids_of(reached), valid))
            return found

    def locate(self, ids: Any) -> Locations:
        """As `ReplayBuffer.locate`."""
        with self.paused():
            where = walking.locate(self._rings, self._find(ids))
            self._rings.fence.after(where.as_dict())
            return where

    def priorities(self, ids: Any) -> Any:
        """The priorities of rows as they were set, as float32. Without `alpha`, all 1."""
        with self.paused():
            rings, rows = self._rings, self._find(ids)
            if rings.tree is None:
                return rows.live.float()
            rings.fence.after(found := rings.tree.priorities[rings.record_index(rows)])
            return found
