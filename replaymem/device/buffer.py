"""`DeviceBuffer`."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from .. import checkpoint
from .._options import description, spec
from .._os.atomic import replace_atomically
from .._util.coerce import to_flag
from .._util.nested import leaves, match_fields
from .._util.tensors import to_host
from ..blocks import Export, Mark
from ..buffer import Fields, ReplayBuffer
from ..compose.replay import Derived
from ..compose.summaries import in_bytes
from ..protocol import Hooks, Ids
from . import exporting, fitting, importing
from .inputs import fields_like, to_bytes
from .reads import REFUSED, STALE
from .rings import EVICTED_EARLY, HEAD, LEFT_OUT, SILENT_RESETS, TAIL
from .writes import Writes

_Self = TypeVar("_Self", bound="DeviceBuffer")
_Result = TypeVar("_Result")


class DeviceBuffer(Writes, Derived, Hooks):
    """A buffer that lies wholly on one PyTorch device, and stores every state once.

    Its methods mean what `ReplayBuffer`'s do, and take and give tensors. `add_vector`, `sample` and
    `update_priorities` have static shapes and read nothing back, so they can be compiled whole and
    captured in a CUDA graph. It takes all its memory at once.

    Parameters
    ----------
    capacity : int
        Each environment has an equal share, so it is rounded down to a multiple of `num_envs`.
        With episodes of fewer than about 50 steps, it holds fewer rows.
    obs, action, extras
        As for `ReplayBuffer`. A field's `store` may also be ``"bfloat16"``.
    num_envs : int
    device : str or torch.device
    frame_stack, stack_axis, alpha, summed, seed
        As for `ReplayBuffer`.

    Raises
    ------
    MemoryError
        If it does not fit. The message gives a capacity that would.
    """

    def __init__(
        self,
        capacity: int,
        obs: Fields,
        action: Fields,
        extras: Mapping[str, Fields] | None = None,
        *,
        num_envs: int,
        device: Any,
        frame_stack: Any = 1,
        stack_axis: Any = 0,
        alpha: float | None = None,
        summed: Iterable[str] | None = None,
        seed: int | None = None,
    ) -> None:
        fields, stacks = (obs, action, extras), (frame_stack, stack_axis)
        options = spec.draw_up(capacity, *fields, num_envs, *stacks, alpha, summed=summed)
        self._build(options, device, seed)

    @classmethod
    def like(
        cls: type[_Self],
        obs: Any,
        action: Any,
        extras: Mapping[str, Any] | None = None,
        *,
        memory: str | int | None = None,
        capacity: int | None = None,
        store: Any = None,
        device: Any = None,
        frame_stack: Any = 1,
        stack_axis: Any = 0,
        alpha: float | None = None,
        summed: Iterable[str] | None = None,
        seed: int | None = None,
    ) -> _Self:
        """A buffer for steps like this one, whose tensors give the fields, `num_envs` and device.

        Parameters
        ----------
        obs, action, extras : tensors, or dicts and tuples of them
            Each has a row for every environment.
        memory : str or int, optional
            The most that it may take, such as ``"12GB"``, ``"500 MiB"`` or a number of bytes.
        capacity : int, optional
            The most rows that it may hold. One of the two limits must be given.
        store : str, optional
            Keep float observations as ``"float16"`` or ``"bfloat16"``.
        device, frame_stack, stack_axis, alpha, summed, seed
            As for `DeviceBuffer`.
        """
        if memory is None and capacity is None:
            raise TypeError("give memory=, such as '12GB', or capacity=")
        lengths: set[int] = set()
        fields = (
            fields_like("obs", obs, lengths, store),
            fields_like("action", action, lengths),
            fields_like("extras", {} if extras is None else extras, lengths),
        )
        if len(lengths) > 1:
            raise ValueError(f"every tensor must have a row for each environment, got {lengths}")
        options: Any = {"num_envs": max(lengths, default=1), "alpha": alpha, "summed": summed}
        options |= {"frame_stack": frame_stack, "stack_axis": stack_axis}
        most = spec.MAX_CAPACITY if capacity is None else capacity
        drawn_up = spec.draw_up(most, *fields, **options)
        if memory is not None:
            if not (fits := fitting.capacity_for(drawn_up, to_bytes(memory))):
                least = fitting.bytes_for(drawn_up, drawn_up["num_envs"])
                raise ValueError(f"memory is {memory!r}, and one step needs {least:,} bytes")
            most = min(most, fits)
        if device is None:
            device = leaves(match_fields("obs", fields[0], obs, lambda _, __, of: of.device))[0]
        return cls(most, *fields, device=device, seed=seed, **options)

    @property
    def device(self) -> Any:
        """Where it lies, as a `torch.device`."""
        return self._on

    @property
    def capacity(self) -> int:
        """How many transitions it holds at most."""
        return int(self._spec["capacity"])

    @property
    def num_envs(self) -> int:
        """How many environments add steps to it."""
        return int(self._rings.envs)

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if it samples uniformly."""
        return None if self._rings.tree is None else self._rings.tree.alpha

    @property
    def summed(self) -> tuple[str, ...]:
        """The names of the extras that n-step windows sum."""
        return tuple(self._spec["summed"])

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that it was built with, under the keys obs, action and extras."""
        return {name: description.fields_of(part) for name, part in self._spec["fields"].items()}

    @property
    def nbytes(self) -> int:
        """The device's memory that it takes, however full it is."""
        return self._rings.nbytes

    def stats(self) -> dict[str, Any]:
        """As `ReplayBuffer.stats`, with three more.

        `evicted_early` counts the rows that went before it was full, since short episodes had used
        up its frames. `left_out` and `refused_priorities` count what it could not store.
        """
        with self.paused():
            self._watch.look()
            counts, updates = self._rings.counts.cpu().numpy(), self._updates.tolist()
        added, evicted = int(counts[HEAD].sum()), int(counts[TAIL].sum())
        stats: dict[str, Any] = {
            "size": added - evicted,
            "capacity": self.capacity,
            "added": added,
            "evicted": evicted,
            "nbytes": self.nbytes,
            "silent_resets": int(counts[SILENT_RESETS].sum()),
            "stale_updates": updates[STALE],
            "evicted_early": int(counts[EVICTED_EARLY].sum()),
            "left_out": int(counts[LEFT_OUT].sum()),
        }
        if (tree := self._rings.tree) is not None:
            stats |= {"max_priority": float(tree.largest), "refused_priorities": updates[REFUSED]}
        return stats

    def __repr__(self) -> str:
        fields, size = self.fields, f"{len(self):,} of " if self._can_wait() else ""
        return (
            f"<{type(self).__name__} on {self._on}: {size}{self.capacity:,} transitions, "
            f"obs={fields['obs']}, action={fields['action']}, "
            f"num_envs={self.num_envs}, alpha={self.alpha}>"
        )

    def save(self, path: str | os.PathLike[str], *, wait: bool = True) -> Future[None] | None:
        """As `ReplayBuffer.save`, which can load it too. Without `wait`, the host holds a copy."""
        if not to_flag("wait", wait):
            copy: Any = self._export(_Copy)
            return checkpoint.save_in_background(copy, os.fspath(path))
        with replace_atomically(os.fspath(path)) as file:
            self._export(lambda export: checkpoint.write(file, export))
        return None

    @classmethod
    def load(
        cls: type[_Self],
        path: str | os.PathLike[str],
        device: Any,
        *,
        capacity: int | None = None,
        alpha: float | None = spec.KEEP,
        num_envs: int | None = None,
    ) -> _Self:
        """Read a checkpoint of either kind of buffer. It passes through the host's memory.

        Unless it is changed, a saved `DeviceBuffer` keeps its ids and draws what it would have.
        The options are as for `ReplayBuffer.load`, and rows are placed as by `from_buffer`.
        """
        changes = spec.check_changes(capacity=capacity, alpha=alpha, num_envs=num_envs)
        return cls.__new__(cls)._read(checkpoint.opened(path), device, changes)

    def _read(self: _Self, opened: Any, device: Any, changes: spec.Spec) -> _Self:
        with opened as reader:
            saved = reader.export()
            note = importing.check_note(saved.counters.get("device"))
            source = importing.on_host(saved, changes.get("capacity"))
        with source:
            return self._fill(source, saved.spec, device, changes, note)

    @classmethod
    def from_buffer(
        cls: type[_Self],
        source: ReplayBuffer,
        device: Any,
        *,
        capacity: int | None = None,
        num_envs: int | None = None,
    ) -> _Self:
        """Copy a host buffer, such as one from `datasets.load`, to a device. Open episodes end.

        Rows keep their environments. If they have none, or `num_envs` changes, whole episodes are
        dealt out evenly. The capacity grows if an environment's share is too small for its rows.
        One that is smaller than the source keeps the newest rows.
        """
        if not isinstance(source, ReplayBuffer):
            raise TypeError(f"source must be a ReplayBuffer, got {type(source).__name__}")
        changes = spec.check_changes(capacity=capacity, num_envs=num_envs)
        options, most = source._export(lambda export: export.spec), changes.get("capacity")
        if options["compress"] or len(source) > (most or source.capacity):
            source = source._export(lambda export: importing.on_host(export, most))
        return cls.__new__(cls)._fill(source, options, device, changes, {})

    def _fill(
        self: _Self, source: ReplayBuffer, saved: Any, device: Any, changes: Any, note: Any
    ) -> _Self:
        with source.paused():
            plan = importing.Plan(source, saved, changes, note)
            counters, state = source._export(lambda export: (export.counters, export.random_state))
            self._build(plan.spec, device, state["words"][0], plan.slots)
            source._export(lambda export: plan.fill(self._rings, export))
            self._has_added, self._is_relabelled = len(source) > 0, bool(counters["relabelled"])
        counts = self._rings.counts
        counts[SILENT_RESETS, 0] = counters["silent_resets"]
        self._updates[STALE] = counters["stale_updates"]
        if note:
            counts[LEFT_OUT, 0], counts[EVICTED_EARLY, 0], self._updates[REFUSED] = note["counts"]
            self._stream.state.copy_(counts.new_tensor(note["stream"]))
        return self

    def __getstate__(self) -> dict[str, Any]:
        file = io.BytesIO()
        self._export(lambda export: checkpoint.write(file, export))
        own = {name: value for name, value in vars(self).items() if name not in self._built}
        return {"checkpoint": file.getvalue(), "device": str(self._on), "attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        reader = checkpoint.Reader(io.BytesIO(state["checkpoint"]), "the pickled buffer")
        self._read(reader, state["device"], {})
        vars(self).update(state["attributes"])

    def _device(self) -> Any:
        return self._on

    def _draws_by_priority(self) -> bool:
        return type(self).sample_ids is Writes.sample_ids

    def _are_live(self, ids: Ids) -> Any:
        with self.paused():
            return to_host(self._find(ids, check=False).live)

    def _generator(self) -> np.random.Generator:
        with self.paused():
            return np.random.default_rng(self._stream.integers(2).tolist())

    def _has_learnt_rewards(self) -> bool:
        return self._is_relabelled

    def _facts(self) -> dict[str, str]:
        size = f"{len(self):,} of " if self._can_wait() else "up to "
        return {
            "transitions": f"{size}{self.capacity:,}",
            "memory": f"{in_bytes(self.nbytes)}, on {self._on}",
            "num_envs": f"{self.num_envs:,}",
        }

    def _export(
        self,
        use: Callable[[Export], _Result],
        since: Mark | None = None,
        *,
        pauses: bool = True,
        with_slots: bool = False,
        resumes: bool = True,
    ) -> _Result:
        if since is not None or with_slots:
            raise ValueError("a DeviceBuffer can only be exported whole")
        with self.paused():
            self._watch.look()
            stale, refused = self._updates.tolist()
            counters = {"stale_updates": stale, "refused": refused}
            counters["relabelled"] = int(self._is_relabelled)
            return use(exporting.export(self._rings, self._spec, self._stream, counters))


class _Copy:
    """An export whose blocks are all on the host."""

    def __init__(self, export: Export) -> None:
        self._whole = dataclasses.replace(export, added=iter(list(export.added)))

    def _export(self, use: Callable[[Export], _Result], *_: Any, **__: Any) -> _Result:
        return use(self._whole)
