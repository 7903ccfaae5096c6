"""The actor that holds one shard. Ray runs its calls one at a time, and may run one twice."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._buffer import spec
from ..._buffer.parts import Part
from ..._util.optional import needs
from ...batches import Transitions
from ...buffer import ReplayBuffer
from . import checkpoints

with needs("ShardedBuffer", "ray"):
    from ray.experimental import internal_kv

_log = logging.getLogger("replaymem.ray")

# An id is (life << LIFE_SHIFT | row) * shards + shard. A shard that comes back from a checkpoint
# numbers new rows as it did the lost ones, so each of its lives has ids of its own.
LIFE_SHIFT = 40  # leaves 2**23 for the shards times their lives


def remember(key: str, value: object) -> None:
    """In the cluster's own store, which outlives any actor."""
    internal_kv._internal_kv_put(key, str(value), namespace="replaymem")


def recall(key: str) -> str | None:
    value = internal_kv._internal_kv_get(key, namespace="replaymem")
    return None if value is None else str(value.decode())


def forget(prefix: str) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace="replaymem")


class Drawn(NamedTuple):
    batch: Any
    masses: NDArray[np.float64]
    stream: dict[str, Any] | None
    """Where the caller's own stream now stands, if it brought one."""


class Shard:
    def __init__(self, name: str, number: int, count: int, options: spec.Spec, seed: int) -> None:
        self._number, self._count = number, count
        last_life = recall(f"{name}/life/{number}")
        self._life = 0 if last_life is None else int(last_life) + 1
        self._applied: dict[str, int] = {}  # each writer's last add
        self._stale = 0
        self._restarts = (
            0 if last_life is None else int(recall(f"{name}/restarts/{number}") or 0) + 1
        )
        self._buffer = ReplayBuffer(**spec.arguments(options), seed=seed)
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
        self._part = Part(self._buffer)

    def _restore(self, name: str, folder: str, files: list[str], resuming: bool) -> None:
        manifest = checkpoints.read_manifest(Path(folder))
        if manifest["files"] != files and manifest.get("saved_by") != name:
            raise ValueError(f"another buffer has since been saved to {folder}")
        self._buffer = ReplayBuffer.load(Path(folder, manifest["files"][self._number]))
        saved = manifest["shards"][self._number]
        self._applied, self._stale = saved["applied"], saved["stale"]
        if resuming:
            self._life = saved["life"]

    def _named(self, rows: Any) -> Any:
        return ((self._life << LIFE_SHIFT) + rows) * self._count + self._number

    def _rows(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Negative for the ids of an earlier life."""
        return ids // self._count - (self._life << LIFE_SHIFT)

    def add(self, writer: str, serial: int, method: str, arguments: tuple[Any, ...]) -> None:
        if serial > self._applied.get(writer, 0):
            getattr(self._buffer, method)(*arguments)
            self._applied[writer] = serial

    def mass(self, length: int) -> tuple[float, int]:
        return self._part.mass(length), len(self._buffer)

    def end_episode(self, env: int | None) -> None:
        self._buffer.end_episode(env)

    def draw(self, method: str, count: int, options: dict[str, Any], stream: Any) -> Drawn | None:
        """None if there is no longer anything to draw. `stream` is a seed, a state or None."""
        usual = None if stream is None else self._part.stream
        if isinstance(stream, int):
            self._buffer.seed(stream)
        elif stream is not None:
            self._part.stream = stream
        try:
            batch = getattr(self._buffer, method)(count, **options)
        except ValueError:  # the caller has checked the options
            return None
        finally:
            if usual is not None:
                stream = self._part.stream
                self._part.stream = usual
        masses = self._part.masses(batch.ids)
        batch.ids = self._named(batch.ids)
        return Drawn(batch, masses, stream)

    def span(self) -> tuple[int, int]:
        """The oldest live id, and the next."""
        stats = self._buffer.stats()
        return self._named(stats["evicted"]), self._named(stats["added"])

    def get(self, ids: NDArray[np.int64], n_step: int, gamma: float) -> Transitions:
        oldest, stop = self.span()
        if len(absent := ids[(ids < oldest) | (ids >= stop)]):
            raise ValueError(f"ids holds {absent[0]}, which is gone or was never issued")
        batch = self._buffer.get(self._rows(ids), n_step, gamma)
        batch.ids = ids
        return batch

    def update(self, ids: NDArray[np.int64], priorities: NDArray[Any]) -> tuple[float, float]:
        """Returns the largest priority, and its mass."""
        rows = self._rows(ids)
        self._buffer.update_priorities(rows[rows >= 0], priorities[rows >= 0])
        self._stale += int((rows < 0).sum())
        return self._part.ceiling()

    def raise_ceiling(self, priority: float, mass: float) -> None:
        self._part.raise_ceiling(priority, mass)

    def live_between(self, start: int, stop: int) -> Transitions:
        """The rows that are still here, of those from one id up to another."""
        return self.get(
            np.arange(min(max(start, self.span()[0]), stop), stop, self._count), 1, 0.99
        )

    def set_rewards(self, first: int, rewards: NDArray[np.float32]) -> None:
        if (row := int(self._rows(np.array(first)))) < 0:
            raise RuntimeError(f"shard {self._number} restarted during relabel; run it again")
        self._buffer._set_rewards(row, rewards)

    def stats(self) -> dict[str, Any]:
        stats = self._buffer.stats()
        return stats | {
            "stale_updates": stats["stale_updates"] + self._stale,
            "restarts": self._restarts,
        }

    def clear(self) -> None:
        self._buffer.clear()

    def save(self, path: Path) -> dict[str, Any]:
        self._buffer.save(path)
        return {"applied": self._applied, "stale": self._stale, "life": self._life}
