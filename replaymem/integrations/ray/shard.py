"""The actor that holds one shard. Ray runs its calls one at a time, and may run one twice."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._options import spec
from ..._util.errors import NothingToDrawError
from ..._util.nested import map_arrays
from ..._util.optional import needs
from ...batches import Locations
from ...buffer import ReplayBuffer
from ...compose.joined import draw, renumbered
from ...protocol import Ids
from ...remote import wire
from ...remote.outbox import Parcel
from ...remote.receiver import Receiver
from . import checkpoints

with needs("ShardedBuffer", "ray"):
    import ray

_log = logging.getLogger("replaymem.ray")

# A shard's own id is life << LIFE_SHIFT | row. A shard that comes back from a checkpoint numbers
# new rows as it did the lost ones, so each of its lives has ids of its own.
LIFE_SHIFT = 40  # leaves 2**23 for the shards times their lives
CHANGEABLE = ("capacity", "alpha", "num_envs", "compress")  # as a checkpoint is loaded
NAMESPACE = "replaymem"  # of the notebook's name


class Notebook:
    """The actor that remembers, for the shards, what they must know when they restart."""

    def __init__(self) -> None:
        self._notes: dict[str, dict[int | str, Any]] = {}  # by the buffer's name

    def write(self, name: str, key: int | str, note: Any) -> None:
        self._notes.setdefault(name, {})[key] = note

    def read(self, name: str) -> dict[int | str, Any]:
        return self._notes.get(name, {})

    def forget(self, name: str) -> None:
        self._notes.pop(name, None)


def lost(number: int) -> RuntimeError:
    return RuntimeError(
        f"shard {number} was lost, with all its changes since the last save: load a checkpoint, or "
        "set allow_loss=True to go on without them"
    )


class Added(NamedTuple):
    stored: int
    """The writer's own id of the first row that is not."""
    next_id: int
    """The buffer's, after the writer's last row."""
    ceiling: float | None
    """The priority that new rows get."""


class Drawn(NamedTuple):
    batch: Any
    masses: NDArray[np.float64]
    stream: dict[str, Any] | None
    """Where the caller's own stream now stands, if it brought one."""


class Shard:
    def __init__(
        self, notebook_name: str, name: str, number: int, count: int, options: spec.Spec, seed: int
    ) -> None:
        self._number, self._count = number, count
        self._buffer = ReplayBuffer(**spec.arguments(options), seed=seed)
        notebook = ray.get_actor(notebook_name, NAMESPACE)
        notes = ray.get(notebook.read.remote(name))
        last, checkpoint = notes.get(number), notes.get("checkpoint")
        self._life: int = 0 if last is None else last["life"] + 1
        self._restarts: int = 0 if last is None else last["restarts"] + 1
        self._stale = 0
        self._ceiling = 0.0  # the largest priority that another shard has seen
        if checkpoint is not None:
            try:
                folder, files = checkpoint
                self._restore(name, folder, files, options, resuming=last is None)
            except (OSError, ValueError):
                if last is None:
                    raise
                # A shard that could not start would stop the others from being saved.
                _log.exception("shard %d cannot read its checkpoint, and starts empty", number)
        note = {"life": self._life, "restarts": self._restarts}
        ray.get(notebook.write.remote(name, number, note))
        self._first_id = self._life << LIFE_SHIFT
        self._receiver = Receiver(self._buffer, joins_by_state=True)

    def _restore(
        self, name: str, folder: Path, files: list[str], options: spec.Spec, resuming: bool
    ) -> None:
        manifest = checkpoints.read_manifest(folder)
        if manifest["files"] != files and manifest.get("saved_by") != name:
            raise ValueError(f"another buffer has since been saved to {folder}")
        changes = {key: options[key] for key in CHANGEABLE}
        self._buffer = ReplayBuffer.load(folder / manifest["files"][self._number], **changes)
        saved = manifest["shards"][self._number]
        self._stale, self._ceiling = saved["stale"], saved.get("ceiling", 0.0)
        if resuming:
            self._life = saved["life"]

    def answer(self, allows_loss: bool, method: str, *arguments: Any) -> Any:
        """Every call comes through here, so that none is answered from what a loss has left."""
        if self._restarts and not allows_loss:
            raise lost(self._number)
        return getattr(self, method)(*arguments)

    def _named(self, ids: Any) -> Any:
        """As the whole buffer knows them."""
        return ids * self._count + self._number

    def _refuse(self, ids: Ids, bad: NDArray[np.bool_], fate: str) -> None:
        if bad.any():
            raise ValueError(f"ids holds {self._named(ids[bad][0])}, which {fate}")

    def span(self) -> tuple[int, int]:
        """The oldest live id, and the next."""
        stats = self._buffer.stats()
        return self._first_id + stats["evicted"], self._first_id + stats["added"]

    def read(self, method: str, ids: Ids, options: dict[str, Any]) -> Any:
        oldest, stop = self.span()
        self._refuse(ids, (ids < oldest) | (ids >= stop), "is gone or was never issued")
        reply = getattr(self._buffer, method)(ids - self._first_id, **options)
        if isinstance(reply, Locations):
            reply.env = np.where(reply.env < 0, -1, self._named(reply.env))
        return renumbered(reply, 1, self._first_id)

    def episodes(self) -> Any:
        table = self._buffer.episodes()
        table.env = np.where(table.env < 0, -1, self._named(table.env))
        return renumbered(table, 1, self._first_id)

    def change(self, method: str, ids: Ids, values: dict[str, Any]) -> Any:
        """An update or its rehearsal. The ids of an earlier life are as stale as evicted ones."""
        self._refuse(ids, (ids < 0) | (ids >= self.span()[1]), "was never issued")
        own = ids >= self._first_id
        values = map_arrays(lambda array: None if array is None else array[own], values)
        live = getattr(self._buffer, method)(ids[own] - self._first_id, **values)
        self._stale += 0 if method == "_rehearse" else int((~own).sum())
        return self.ceiling() if method == "update_priorities" else live

    def add(self, packed: list[bytes], previous: int) -> Added:
        for parcel in (Parcel(*wire.decode(each)) for each in packed):
            standing = self._receiver.receive(parcel, self.ceiling() or 0, previous)
        _, stop = self._buffer._receipt(parcel.writer) or (0, 0)
        return Added(standing.stored, self._named(self._first_id + stop), self.ceiling())

    def end_episode(self, env: int | None) -> None:
        self._buffer.end_episode(env)

    def ceiling(self) -> float | None:
        """The priority that new rows get, if they get one."""
        own = self._buffer.stats().get("max_priority")
        return None if own is None else max(float(own), self._ceiling)

    def raise_ceiling(self, priority: float) -> None:
        self._ceiling = max(self._ceiling, priority)

    def mass(self, after: int, across: bool, newest: int | None) -> tuple[float, int]:
        return self._buffer._mass(after, across, newest), len(self._buffer)

    def draw(self, method: str, size: int, options: Any, stream: Any) -> Drawn | None:
        """None if there is no longer anything to draw. `stream` is a seed, a state or None."""
        buffer = self._buffer
        usual = None if stream is None else buffer._swap_stream(stream)
        try:
            batch = draw(buffer, method, size, options)
        except NothingToDrawError:
            return None
        finally:
            stream = None if usual is None else buffer._swap_stream(usual)
        anchors = batch.ids[:, options["before"]] if batch.ids.ndim == 2 else batch.ids
        masses = np.maximum(buffer.priorities(anchors) ** (buffer.alpha or 0), sys.float_info.min)
        return Drawn(renumbered(batch, 1, self._first_id), masses, stream)

    def stats(self) -> dict[str, Any]:
        stats = self._buffer.stats() | {"restarts": self._restarts}
        stats["stale_updates"] += self._stale
        if "max_priority" in stats:
            stats["max_priority"] = self.ceiling()
        return stats

    def clear(self) -> None:
        self._buffer.clear()
        self._ceiling = 0.0

    def save(self, path: Path) -> dict[str, Any]:
        self._buffer.save(path)
        return {"stale": self._stale, "life": self._life, "ceiling": self._ceiling}
