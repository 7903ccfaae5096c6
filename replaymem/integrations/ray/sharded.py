"""`ShardedBuffer`: several buffers that behave as one."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._options import spec
from ..._util.apportion import apportion
from ..._util.batching import batch_sizes
from ..._util.coerce import to_count, to_flag, to_real, to_seed
from ..._util.errors import NothingToDrawError
from ..._util.interrupts import holding
from ...batches import BatchSize, Episodes, Steps, Transitions, WithGoals
from ...buffer import Fields, ReplayBuffer
from ...compose import epochs
from ...compose.episodes import undisturbed
from ...compose.joined import Calls, Need, merge, total_stats
from ...protocol import BasicReplay, importance_weights
from . import checkpoints
from .adding import ShardedAdding
from .cluster import Cluster, shard_seeds
from .outboxes import Outboxes

_MAX_SHARDS = 1024


class ShardedBuffer(ShardedAdding):
    """A `ReplayBuffer` spread over Ray actors. Pass it to tasks and actors as any argument.

    Environment `e` writes to shard ``e % shards``, and episodes go to each in turn. Draws have
    the distribution and weights of one buffer. Once a shard is lost, calls that need it raise
    `RuntimeError`.

    Shards have no common order, so `newest` is divided among them in proportion to the rows that
    each has received, and a walk across the episodes of `add_episode` stays in its shard. A process
    that builds such buffers starts one more actor on its own node, which holds no rows and tells a
    restarted shard its last checkpoint.

    Parameters
    ----------
    shards : int
        Each holds an equal part of `capacity`.
    allow_loss : bool
        Go on when a shard is lost. It comes back from the last `save`, or empty. Meanwhile the
        others are sampled, and its priorities are not updated.
    actor_options : dict, optional
        Ray's options for the actors, such as ``{"memory": 8e9}``.
    **options
        Those of `ReplayBuffer`, but for `shared`, `directory` and `limit`.
    """

    def __init__(
        self,
        capacity: int,
        obs: Fields,
        action: Fields,
        *,
        shards: int = 2,
        allow_loss: bool = False,
        actor_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if local := [name for name in ["shared", "directory", "limit"] if options.pop(name, None)]:
            raise ValueError(
                f"{local[0]}= is for one machine, and a ShardedBuffer does not take it"
            )
        shards = to_count("shards", shards, 1, _MAX_SHARDS)
        allow_loss = to_flag("allow_loss", allow_loss)
        self._spec = spec.draw_up(1, obs, action, **options)
        self._spec["capacity"] = to_count("capacity", capacity, shards)
        sequence = to_seed(seed)
        self._prepare(shards, np.random.default_rng(sequence.spawn(1)[0]))
        self._cluster = Cluster(self._spec, shards, sequence, actor_options)
        self.allow_loss = allow_loss

    def _prepare(self, shards: int, stream: np.random.Generator) -> None:
        arguments = spec.arguments(self._spec | {"capacity": 1, "compress": False})
        self._checker, self._stream = ReplayBuffer(**arguments), stream
        self._outboxes = Outboxes(self._spec | {"num_envs": -(-self._spec["num_envs"] // shards)})
        self._episodes = int(stream.integers(_MAX_SHARDS))
        self._own_streams: dict[int, Any] = {}  # by shard; empty while the shards' own are used
        self._drawing = threading.Lock()

    def seed(self, seed: int | None) -> None:
        """As `ReplayBuffer.seed`. Other copies of this object keep their streams."""
        sequence = to_seed(seed)
        self._stream = np.random.default_rng(sequence.spawn(1)[0])
        self._stream.integers(_MAX_SHARDS)  # as `_prepare` draws, so that a seed means one thing
        self._own_streams = dict(enumerate(shard_seeds(sequence, self.shards)))

    def __getstate__(self) -> dict[str, Any]:
        return {"_blueprint": self._spec, "_cluster": self._cluster}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._spec = vars(self).pop("_blueprint")  # as pickles and manifests call it
        self._prepare(self.shards, np.random.default_rng())  # copies must not draw alike

    @property
    def capacity(self) -> int:
        """How many transitions all the shards hold when full."""
        return int(self._spec["capacity"])

    @property
    def shards(self) -> int:
        """How many shards it has."""
        return self._cluster.count

    @property
    def allow_loss(self) -> bool:
        """Whether it goes on when a shard is lost. Set it here, and later copies have it too."""
        return self._cluster.allows_loss

    @allow_loss.setter
    def allow_loss(self, allowed: bool) -> None:
        self._cluster.allows_loss = to_flag("allow_loss", allowed)

    @property
    def num_envs(self) -> int:
        """How many environments add steps to it."""
        return self._checker.num_envs

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if it samples uniformly."""
        return self._checker.alpha

    @property
    def summed(self) -> tuple[str, ...]:
        """The names of the extras that n-step windows sum."""
        return self._checker.summed

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that it was built with, under the keys obs, action and extras."""
        return self._checker.fields

    @property
    def _count(self) -> int:
        return self._cluster.count

    def _ask(self, method: str, calls: Calls) -> dict[int, Any]:
        kind = "change" if method in ["update", "_rehearse"] else "read"
        return self._cluster.call(kind, {shard: (method, *call) for shard, call in calls.items()})

    def _prioritize(self, method: str, calls: Calls) -> None:
        self._checker.update_priorities([], [])  # refused without priorities
        own = {shard: (method, *call) for shard, call in calls.items()}
        self._level_ceilings(self._cluster.call_living("change", own))

    def _draw(
        self, method: str, shape: tuple[int, ...], need: Need, options: dict[str, Any]
    ) -> Any:
        if method == "goals" and len(shape) > 1:  # a shard picks its share of all that it draws
            batches = [self._draw(method, (size,), need, options) for size in batch_sizes(shape)]
            return WithGoals.concatenate(batches)
        # Two threads that sent a shard the same stream would get the same rows.
        with holding(self._drawing) if self._own_streams else contextlib.nullcontext():
            before = self._stream.bit_generator.state
            try:
                return self._draw_by_mass(method, shape, self._share_out(need), options)
            except (TypeError, ValueError):  # a shard has refused the options
                self._stream.bit_generator.state = before
                raise

    def _sample_with_finals(self, size: BatchSize, options: dict[str, Any]) -> Steps:
        """From here, since no shard knows the mass of its final steps. Shards cannot be paused."""
        return undisturbed(self, lambda: BasicReplay.sample_windows(self, size, **options))

    def _share_out(self, need: Need) -> dict[int, Need]:
        """The shards' rows have no common order, so each takes its part of `newest` as it fills."""
        if need.newest is not None:
            stats = self._cluster.call_all("stats")
            if need.newest < sum(part["size"] for part in stats):
                parts, _ = apportion(need.newest, [part["added"] for part in stats])
                return {shard: need._replace(newest=rows) for shard, rows in enumerate(parts)}
        return dict.fromkeys(range(self.shards), need._replace(newest=None))

    def _draw_by_mass(
        self, method: str, shape: tuple[int, ...], needs: dict[int, Need], options: dict[str, Any]
    ) -> Any:
        """Each row's shard is drawn by the shards' masses, and then the row within it."""
        beta = to_real("beta", options["beta"])
        while True:
            found = self._cluster.call_living("mass", needs)
            if not any(mass for mass, _ in found.values()):
                found = self._cluster.call("mass", needs)
            masses = np.array([mass for mass, _ in found.values()])
            if not masses.any():
                raise _nothing_to_draw(sum(rows for _, rows in found.values()), needs[0])
            shards = self._stream.choice(list(found), math.prod(shape), p=masses / masses.sum())
            counts = enumerate(np.bincount(shards).tolist())
            wanted = {shard: count for shard, count in counts if count}
            calls = {}
            for shard, count in (wanted or {max(found, key=found.__getitem__): 0}).items():
                own = options | {"newest": needs[shard].newest} if "newest" in options else options
                calls[shard] = method, count, own, self._own_streams.get(shard)
            parts = self._cluster.call_living("draw", calls)
            if all(parts.get(shard) for shard in calls):
                break
        self._own_streams |= {shard: part.stream for shard, part in parts.items() if part.stream}
        batch = merge([self._named(shard, part.batch) for shard, part in parts.items()], shards)
        drawn = merge([part.masses for part in parts.values()], shards)
        batch.weight = importance_weights(drawn.reshape(shape), beta).ravel()
        return batch

    def ids(self) -> NDArray[np.int64]:
        """The live ids: each shard's in turn, oldest first. They are not consecutive."""
        spans = enumerate(self._cluster.call_all("span"))
        return np.concatenate([np.arange(*span) * self.shards + shard for shard, span in spans])

    def _are_live(self, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        oldest = np.array([start for start, _ in self._cluster.call_all("span")])
        return np.asarray(ids // self.shards >= oldest[ids % self.shards])

    def _list_episodes(self) -> Episodes:
        tables = enumerate(self._cluster.call_all("episodes"))
        return Episodes.concatenate([self._named(shard, table) for shard, table in tables])

    def _draws_by_priority(self) -> bool:
        return True

    def _generator(self) -> np.random.Generator:
        return self._stream

    def _facts(self) -> dict[str, str] | None:
        if self._cluster.is_stopped:
            return None
        size = f"up to {self.capacity:,}, in {self.shards:,} shards"
        return {"transitions": size, "num_envs": f"{self.num_envs:,}"}

    def __repr__(self) -> str:
        """It asks no shard, so that it never waits."""
        facts = self._facts()
        size = (
            "closed" if facts is None else f"{self.capacity:,} transitions in {self.shards} shards"
        )
        return f"<{type(self).__name__}: {size}>"

    def relabel(self, fn: Callable[[Transitions], ArrayLike]) -> None:
        """As `ReplayBuffer.relabel`. The rows come here for `fn` to see."""
        restarts = self.stats()["restarts"]
        epochs.relabel(self, fn)
        if self.stats()["restarts"] != restarts:  # its rows came back with their old rewards
            raise RuntimeError("a shard restarted during relabel; run it again")

    def stats(self) -> dict[str, Any]:
        """As `ReplayBuffer.stats`, over all shards, and with how many `restarts` they have had."""
        calls = dict.fromkeys(range(self.shards), ())
        return total_stats(list(self._cluster.call("stats", calls, anyway=True).values()))

    def __len__(self) -> int:
        return sum(part["size"] for part in self._cluster.call_all("stats"))

    @property
    def nbytes(self) -> int:
        """The memory that the live transitions take, over all shards."""
        return int(self.stats()["nbytes"])

    def clear(self) -> None:
        """Drop every row of every shard."""
        self._cluster.call_all("clear")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically, as a folder that every node can reach."""

        def save_shards(files: list[Path]) -> dict[str, Any]:
            saved = self._cluster.call("save", {shard: (file,) for shard, file in enumerate(files)})
            stream = self._stream.bit_generator.state
            return {
                "shards": list(saved.values()),
                "blueprint": self._spec,
                "stream": stream,
                "own_streams": list(self._own_streams.values()),
                "saved_by": self._cluster.name,
            }

        folder = Path(path).absolute()
        checkpoints.write(folder, self.shards, save_shards)
        self._cluster.restore_from(folder)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_loss: bool = False,
        actor_options: Mapping[str, Any] | None = None,
        capacity: int | None = None,
        alpha: float | None = spec.KEEP,
        num_envs: int | None = None,
        compress: bool | None = None,
    ) -> ShardedBuffer:
        """Start new shards from what `save` wrote. Options change as in `ReplayBuffer.load`."""
        changes = spec.check_changes(alpha=alpha, num_envs=num_envs, compress=compress)
        allow_loss = to_flag("allow_loss", allow_loss)
        folder, buffer = Path(path).absolute(), cls.__new__(cls)
        manifest = checkpoints.read_manifest(folder)
        if capacity is not None:
            changes["capacity"] = to_count("capacity", capacity, len(manifest["files"]))
        try:
            buffer._spec = manifest["blueprint"] | changes
            buffer._prepare(len(manifest["files"]), np.random.default_rng())
            buffer._stream.bit_generator.state = manifest["stream"]
            buffer._own_streams = dict(enumerate(manifest.get("own_streams", [])))
        except (LookupError, OverflowError, TypeError) as error:
            raise ValueError(f"the manifest in {folder} is damaged: {error!r}") from error
        shards, seed = len(manifest["files"]), np.random.SeedSequence()
        buffer._cluster = Cluster(buffer._spec, shards, seed, actor_options, folder)
        buffer.allow_loss = allow_loss
        return buffer

    def close(self) -> None:
        """Stop the shards, for every copy of this object."""
        self._cluster.stop()

    def __enter__(self) -> ShardedBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _nothing_to_draw(rows: int, need: Need) -> NothingToDrawError:
    if not rows:
        return NothingToDrawError("cannot sample from an empty buffer")
    if not need.after:
        return NothingToDrawError("cannot sample: every row has priority 0, of those to draw among")
    return NothingToDrawError(
        f"no {'environment' if need.across else 'episode'} in the buffer has {need.after + 1} "
        "consecutive steps to draw; ask for fewer, or draw windows with pad=True"
    )
