"""The buffer with TorchRL's methods."""

from __future__ import annotations

import inspect
import itertools
import operator
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._options.description import refuse_text
from ..._options.spaces import narrowed, stack_axes
from ..._util.coerce import to_count, to_real, to_stored
from ..._util.nested import map_arrays
from ..._util.optional import needs
from ...buffer import ReplayBuffer as _Buffer
from ...fields import Field, Jpeg
from .tensordicts import (
    Rows,
    apart_in_time,
    check_for_sums,
    fitted,
    put_together,
    refuse_summed,
    take_apart,
)

with needs("This buffer", "torchrl"):
    import torch

    from .discounts import follow_samples

follow_samples()

_LANES = 1024


class ReplayBuffer:
    """Use this in place of a `TensorDictReplayBuffer` or a `TensorDictPrioritizedReplayBuffer`.

    It takes the batches of a collector, and stores each observation once. Its fields come from the
    first batch. A sample has the same entries, and ``"index"``; with priorities it also has
    ``"priority_weight"``, and with `n_step` above 1 ``"steps_to_next_obs"``.

    A step is truncated if it is "done" but not "terminated". With `n_step`, a flat batch is refused
    if its steps mostly do not follow one another, or if it has more open trajectories than
    `num_envs`.

    Parameters
    ----------
    capacity : int or replaymem.ReplayBuffer
        How many steps it holds; or a buffer to use, such as a dataset's. An observation
        that is no dict is then called ``"observation"``.
    batch_size : int, optional
        For `sample` without one, and for iterating.
    n_step, gamma, beta
        As for `replaymem.ReplayBuffer.sample`. With `n_step` above 1, a loss that has another
        gamma refuses the samples.
    eps : float
        What is added to each priority.
    priority_key : key
        Where a loss leaves the priorities.
    device : optional
        Where samples go.
    transform : callable, optional
        See `append_transform`.
    **options
        Those of `replaymem.ReplayBuffer`, such as `alpha`, `compress` and
        ``frame_stack={"pixels": 4}``, and `store` as in `for_env`. `num_envs` is how many
        trajectories are followed at once: by default twice the first batch's, and at least 1,024.

    Attributes
    ----------
    buffer : replaymem.ReplayBuffer or None
        What holds the steps, once there are some.
    """

    def __init__(
        self,
        capacity: int | _Buffer,
        *,
        batch_size: int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        eps: float = 1e-8,
        priority_key: Any = "td_error",
        device: Any = "cpu",
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self.buffer = capacity if isinstance(capacity, _Buffer) else None
        if self.buffer is not None and options:
            raise TypeError(f"a buffer that exists already takes no options, got {list(options)}")
        if self.buffer is not None:
            refuse_text("the buffer for TorchRL", self.buffer.fields["extras"])
        if unknown := options.keys() - {"store", *inspect.signature(_Buffer.__init__).parameters}:
            raise TypeError(f"this buffer has no option {min(unknown)!r}")
        size = capacity.capacity if isinstance(capacity, _Buffer) else capacity
        self.storage = SimpleNamespace(
            max_size=to_count("capacity", size, 1), device=torch.device(device)
        )
        self.batch_size = None if batch_size is None else to_count("batch_size", batch_size, 1)
        self.n_step, self.gamma = to_count("n_step", n_step, 1), to_real("gamma", gamma, 1)
        self.beta, self.eps = to_real("beta", beta), to_real("eps", eps)
        self.priority_key = priority_key
        self.transforms = [] if transform is None else [transform]
        self._options, self._counted_from = options, 0
        self._lanes: dict[int, int] = {}  # each open trajectory's `env`, the stalest first
        self._writing = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_writing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _writing=threading.Lock())

    def __len__(self) -> int:
        return 0 if self.buffer is None else len(self.buffer)

    @property
    def write_count(self) -> int:
        """How many steps it has been given."""
        return (0 if self.buffer is None else self.buffer.stats()["added"]) - self._counted_from

    def append_transform(self, transform: Callable[[Any], Any]) -> ReplayBuffer:
        """Call it on each sample. Its `inv`, if it has one, is called on what is added."""
        self.transforms.append(transform)
        return self

    def add(self, data: Any) -> Any:
        """Add one step, or one of each of a batch of environments, and return the indexes."""
        ids = self.extend(data.unsqueeze(-1))
        return ids.reshape(data.batch_size) if len(ids) == data.numel() else ids

    def extend(self, data: Any) -> Any:
        """Add a batch whose last axis is time, flattened or not, and return the steps' indexes."""
        for transform in reversed(self.transforms):
            data = transform.inv(data) if hasattr(transform, "inv") else data
            if data is None:  # it holds steps back until it has enough
                return torch.empty(0, dtype=torch.int64)
        rows, trajectories, priority, _ = parts = take_apart(data, self.priority_key)
        if self.n_step > 1:
            check_for_sums(data, parts)
        if not np.isfinite(rows.reward.astype(np.float32)).all():
            raise ValueError("a reward is not finite")
        ended = rows.terminated | rows.truncated
        starts = np.flatnonzero(np.append(True, ended[:-1] | (np.diff(trajectories) != 0)))
        ids = np.empty(len(ended), np.int64)
        with self._writing:
            going = len(set(trajectories.tolist()) - set(trajectories[ended].tolist()))
            buffer = self._buffer_for(rows, going)
            _check_values(rows := fitted(rows, buffer.fields), buffer)
            is_used = priority is not None and buffer.alpha is not None
            priorities = self._priorities(priority, len(ids)) if is_used else None
            for start, stop in itertools.pairwise([*starts, len(ids)] if len(ids) else []):
                *steps, extras = map_arrays(operator.itemgetter(slice(start, stop)), tuple(rows))
                own: dict[str, Any] = {
                    "env": self._lane(buffer, int(trajectories[start])),
                    "priority": None if priorities is None else priorities[start:stop],
                }
                ids[start:stop] = buffer.extend(*steps, extras=extras, **own)
                if ended[stop - 1]:
                    del self._lanes[int(trajectories[start])]
        return torch.from_numpy(ids)

    def _buffer_for(self, rows: Rows, trajectories: int) -> _Buffer:
        given = {"obs": rows.obs, "action": rows.action, "extras": rows.extras}
        fields = map_arrays(lambda array: Field(array.shape[1:], array.dtype), given)
        options: dict[str, Any] = {"num_envs": max(2 * trajectories, _LANES)} | self._options
        lanes = options["num_envs"] if self.buffer is None else self.buffer.num_envs
        if self.n_step > 1 and trajectories > lanes:
            raise ValueError(
                f"n_step needs num_envs={trajectories} to follow this batch's trajectories, and "
                f"the buffer has {lanes}"
            )
        if self.buffer is None:
            fields["obs"] = narrowed(fields["obs"], options.pop("store", None))
            options.setdefault("stack_axis", stack_axes(fields["obs"], options.get("frame_stack")))
            self.buffer = _Buffer(self.storage.max_size, **fields, **options)
        return self.buffer

    def _lane(self, buffer: _Buffer, trajectory: int) -> int:
        if (lane := self._lanes.pop(trajectory, None)) is None:
            if len(self._lanes) == buffer.num_envs:
                del self._lanes[next(iter(self._lanes))]
            used = set(self._lanes.values())
            lane = next(env for env in itertools.count() if env not in used)
            buffer.end_episode(lane)
        self._lanes[trajectory] = lane
        return lane

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Draw a tensordict. With `return_info`, also a dict of its indexes and weights."""
        count = self.batch_size if batch_size is None else batch_size
        if count is None:
            raise RuntimeError("there is no batch_size: give one here, or to the buffer")
        if self.buffer is None or not len(self.buffer):
            raise RuntimeError("cannot sample from an empty buffer")
        with self._writing:
            batch = self.buffer.sample(count, self.n_step, self.gamma, self.beta)
            if self.n_step > 1:
                refuse_summed(batch.extras)
            if self.n_step > 1 and "next" in batch.extras:  # those belong to a window's last step
                last, _ = self.buffer.walk(batch.ids, batch.steps - 1)
                batch.extras |= self.buffer.take(last, [("extras", "next")]).extras
        steps = put_together(batch, self.gamma if self.n_step > 1 else None)
        if self.buffer.alpha is not None:
            steps["priority_weight"] = torch.from_numpy(batch.weight)
        steps = apart_in_time(steps).to(self.storage.device)
        info = {key: steps[key] for key in ["index", "priority_weight"] if key in steps}
        for transform in self.transforms:
            steps = transform(steps)
        return (steps, info) if return_info else steps

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def update_priority(self, index: Any, priority: Any) -> None:
        """Of several numbers for one row, the largest counts. Without `alpha`, it does nothing."""
        if self.buffer is not None and self.buffer.alpha is not None:
            ids = torch.as_tensor(index).numpy(force=True).reshape(-1)
            self.buffer.update_priorities(ids, self._priorities(priority, len(ids)))

    def update_tensordict_priority(self, data: Any) -> None:
        """Take the priorities that a loss has left in a sample, if it has left any."""
        if (priority := data.get(self.priority_key, None)) is not None:
            self.update_priority(data["index"], priority)

    def _priorities(self, given: Any, count: int) -> NDArray[Any]:
        values = torch.as_tensor(given).double().numpy(force=True)
        values = np.full(count, values) if values.ndim == 0 else values
        if len(values) != count or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"priorities must be finite and not negative, for {count:,} rows")
        return np.asarray(values.max(axis=tuple(range(1, values.ndim))) + self.eps)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every row, and by default count writes from 0 again."""
        with self._writing:
            if self.buffer is not None:
                self.buffer.clear()
            self._counted_from += self.write_count if empty_write_count else 0

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint as a tensor of bytes, which `torch.load` reads with `weights_only`."""
        state: dict[str, Any] = {"counted_from": self._counted_from}
        state["transforms"] = self._stateful_transforms().state_dict()
        if self.buffer is not None:
            with tempfile.TemporaryDirectory() as folder:
                self.buffer.save(path := Path(folder, "buffer"))
                state["checkpoint"] = torch.from_numpy(np.fromfile(path, np.uint8))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Hold what `state_dict` gave instead, in private memory. Open episodes are closed."""
        loaded, counted_from = None, int(state_dict["counted_from"])
        if "checkpoint" in state_dict:
            with tempfile.TemporaryDirectory() as folder:
                state_dict["checkpoint"].numpy(force=True).tofile(path := Path(folder, "buffer"))
                loaded = _Buffer.load(path, capacity=self.storage.max_size)
        self._stateful_transforms().load_state_dict(state_dict["transforms"])
        with self._writing:
            self.buffer, self._counted_from, self._lanes = loaded, counted_from, {}

    def _stateful_transforms(self) -> Any:
        return torch.nn.ModuleList(t for t in self.transforms if isinstance(t, torch.nn.Module))


def _check_values(rows: Rows, buffer: _Buffer) -> None:
    """Trajectories are added one by one. Wrong keys fail the first, but a value may fail any."""

    def check(field: Field, array: NDArray[Any]) -> None:
        store = field.dtype if isinstance(field.store, Jpeg) else field.store
        if array.dtype != store:
            to_stored("the batch", array, array.shape, store)

    fields = tuple(buffer.fields[name] for name in ["obs", "obs", "action", "extras"])
    given = rows.obs, rows.next_obs, rows.action, rows.extras
    if map_arrays(lambda _: None, fields) == map_arrays(lambda _: None, given):
        map_arrays(check, fields, given)
