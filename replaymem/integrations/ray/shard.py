"""The actor that holds one shard. Ray runs its calls one at a time, and may run one twice."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._buffer.members import Ids, Member
from ..._buffer.parts import Part
from ..._options import spec
from ..._util.errors import NothingToDrawError
from ..._util.nested import map_arrays
from ..._util.optional import needs
from ...batches import Locations, Transitions
from ...buffer import ReplayBuffer
from . import checkpoints

with needs("ShardedBuffer", "ray"):
    from ray.experimental import internal_kv

_log = logging.getLogger("replaymem.ray")

# An id is (life << LIFE_SHIFT | row) * shards + shard. A shard that comes back from a checkpoint
# numbers new rows as it did the lost ones, so each of its lives has ids of its own.
LIFE_SHIFT = 40  # leaves 2**23 for the shards times their lives
CHANGEABLE = ("capacity", "alpha", "num_envs", "compress")  # as a checkpoint is loaded


def remember(key: str, value: object) -> None:
    """In the cluster's own store, which outlives any actor."""
    internal_kv._internal_kv_put(key, str(value), namespace="replaymem")


def recall(key: str) -> str | None:
    value = internal_kv._internal_kv_get(key, namespace="replaymem")
    return None if value is None else str(value.decode())


def forget(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace="replaymem")


def lost(number: int) -> RuntimeError:
    return RuntimeError(
        f"shard {number} was lost, with all its changes since the last save: load a checkpoint, or "
        "set allow_loss=True to go on without them"
    )


Ceiling = tuple[float, float]  # the priority that new rows get, and its mass


class Added(NamedTuple):
    first_id: int
    """Of the rows of an `extend`."""
    ceiling: Ceiling | None
    """None unless the rows came with priorities."""


class Drawn(NamedTuple):
    batch: Any
    masses: NDArray[np.float64]
    stream: dict[str, Any] | None
    """Where the caller's own stream now stands, if it brought one."""


class Shard(Member):
    def __init__(self, name: str, number: int, count: int, options: spec.Spec, seed: int) -> None:
        super().__init__(ReplayBuffer(**spec.arguments(options), seed=seed), number, count)
        last_life = recall(f"{name}/life/{number}")
        self._life = 0 if last_life is None else int(last_life) + 1
        self._applied: dict[str, int] = {}  # each writer's last add
        self._extended: dict[str, int] = {}  # the first id that its last `extend` gave
        self._stale = 0
        self._restarts = (
            0 if last_life is None else int(recall(f"{name}/restarts/{number}") or 0) + 1
        )
        if (noted := recall(f"{name}/checkpoint")) is not None:
            try:
                folder, files = json.loads(noted)
                self._restore(name, folder, files, resuming=last_life is None)
            except (OSError, ValueError):
                if last_life is None:
                    raise
                # A shard that could not start would stop the others from being saved.
                _log.exception("shard %d cannot read its checkpoint, and starts empty", number)
        remember(f"{name}/life/{number}", self._life)
        remember(f"{name}/restarts/{number}", self._restarts)
        self._part, self._first_row = Part(self._buffer), self._life << LIFE_SHIFT

    def _restore(self, name: str, folder: str, files: list[str], resuming: bool) -> None:
        manifest = checkpoints.read_manifest(Path(folder))
        if manifest["files"] != files and manifest.get("saved_by") != name:
            raise ValueError(f"another buffer has since been saved to {folder}")
        options = {key: self._buffer._spec[key] for key in CHANGEABLE}
        self._buffer = ReplayBuffer.load(Path(folder, manifest["files"][self._number]), **options)
        saved = manifest["shards"][self._number]
        self._applied, self._stale = saved["applied"], saved["stale"]
        self._extended = saved.get("extended", {})
        if resuming:
            self._life = saved["life"]

    def answer(self, allows_loss: bool, method: str, *arguments: Any) -> Any:
        """Every call comes through here, so that none is answered from what a loss has left."""
        if self._restarts and not allows_loss:
            raise lost(self._number)
        return getattr(self, method)(*arguments)

    def _refuse(self, ids: Ids, bad: NDArray[np.bool_], fate: str) -> None:
        if bad.any():
            raise ValueError(f"ids holds {ids[bad][0]}, which {fate}")

    def _live_rows(self, ids: Ids) -> Ids:
        oldest, stop = self.span()
        self._refuse(ids, (ids < oldest) | (ids >= stop), "is gone or was never issued")
        return self._rows(ids)

    def _of_this_life(self, ids: Ids, values: tuple[Any, ...], rehearses: bool) -> tuple[Any, ...]:
        """For an update. The ids of an earlier life are as stale as evicted ones."""
        self._refuse(ids, (ids < 0) | (ids >= self.span()[1]), "was never issued")
        own = self._rows(ids) >= 0
        self._stale += 0 if rehearses else int((~own).sum())
        return *map_arrays(lambda a: None if a is None else a[own], (ids, *values)), rehearses

    def add(self, writer: str, serial: int, method: str, arguments: Any, options: Any) -> Added:
        if serial > self._applied.get(writer, 0):
            if method == "extend":
                self._extended[writer] = self.span()[1]
            getattr(self._buffer, method)(*arguments, **options)
            self._applied[writer] = serial
        ceiling = None if options["priority"] is None else self._part.ceiling()
        return Added(self._extended.get(writer, 0), ceiling)

    def mass(self, after: int, across: bool, newest: int | None) -> tuple[float, int]:
        return self._part.mass(after, across, newest), len(self._buffer)

    def end_episode(self, env: int | None) -> None:
        self._buffer.end_episode(env)

    def draw_with(self, method: str, size: int, options: Any, stream: Any) -> Drawn | None:
        """None if there is no longer anything to draw. `stream` is a seed, a state or None."""
        usual = None if stream is None else self._part.stream
        if isinstance(stream, int):
            self._buffer.seed(stream)
        elif stream is not None:
            self._part.stream = stream
        try:
            batch = self.draw(method, size, options)
        except NothingToDrawError:
            return None
        finally:
            if usual is not None:
                stream = self._part.stream
                self._part.stream = usual
        anchors = batch.ids[:, options["before"]] if batch.ids.ndim == 2 else batch.ids
        return Drawn(batch, self._part.masses(self._rows(anchors)), stream)

    def span(self) -> tuple[int, int]:
        """The oldest live id, and the next."""
        stats = self._buffer.stats()
        return self._named(stats["evicted"]), self._named(stats["added"])

    def locate(self, ids: Ids) -> Locations:
        where = super().locate(ids)
        where.env = np.where(where.env < 0, -1, where.env * self._count + self._number)
        return where

    def update(self, ids: Ids, reward: Any, extras: Any, rehearses: bool) -> int:
        return super().update(*self._of_this_life(ids, (reward, extras), rehearses))

    def update_priorities(self, ids: Ids, priorities: NDArray[Any], rehearses: bool) -> Ceiling:
        super().update_priorities(*self._of_this_life(ids, (priorities,), rehearses))
        return self._part.ceiling()

    def raise_ceiling(self, priority: float, mass: float) -> None:
        self._part.raise_ceiling(priority, mass)

    def live_between(self, start: int, stop: int) -> Transitions:
        """The rows that are still here, of those from one id up to another."""
        ids = np.arange(min(max(start, self.span()[0]), stop), stop, self._count)
        batch: Transitions = self.read(ids, "get")
        return batch

    def set_rewards(self, first: int, rewards: NDArray[np.float32]) -> None:
        if (row := int(self._rows(np.array(first)))) < 0:
            raise RuntimeError(f"shard {self._number} restarted during relabel; run it again")
        self._buffer._set_rewards(row, rewards)

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = self._buffer.stats()
        return stats | {
            "stale_updates": stats["stale_updates"] + self._stale,
            "restarts": self._restarts,
        }

    def clear(self) -> None:
        self._buffer.clear()

    def save(self, path: Path) -> dict[str, Any]:
        self._buffer.save(path)
        writers: dict[str, Any] = {"applied": self._applied, "extended": self._extended}
        return writers | {"stale": self._stale, "life": self._life}
