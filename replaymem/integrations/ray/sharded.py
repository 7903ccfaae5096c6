"""`ShardedBuffer`: several buffers that behave as one."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._buffer import spec
from ..._util.coerce import to_count, to_indexes, to_real, to_seed, to_stored
from ..._util.interrupts import holding
from ..._util.nested import map_arrays
from ...batches import Sequences, Transitions
from ...buffer import Fields, ReplayBuffer
from . import checkpoints
from .cluster import Cluster, shard_seeds

_MAX_SHARDS = 1024


class _Writer(threading.local):
    """Numbers one thread's adds, so that a shard knows one that Ray sends again."""

    def __init__(self) -> None:
        self.rename()

    def rename(self) -> None:
        self.name, self.serial = secrets.token_hex(8), 0


_writer = _Writer()
os.register_at_fork(after_in_child=_writer.rename)


class ShardedBuffer:
    """A `ReplayBuffer` spread over Ray actors. Pass it to tasks and actors as any argument.

    Environment `e` writes to shard ``e % shards``, and episodes go to each in turn. A shard that
    is lost comes back from the last `save`, or empty; sampling goes on from the others meanwhile.

    Parameters
    ----------
    shards : int
        Each holds an equal part of `capacity`.
    actor_options : dict, optional
        Ray's options for the actors, such as ``{"memory": 8e9}``.
    **options
        Those of `ReplayBuffer`, but for `shared` and `directory`.
    """

    def __init__(
        self,
        capacity: int,
        obs: Fields,
        action: Fields,
        *,
        shards: int = 2,
        actor_options: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if local := [name for name in ["shared", "directory"] if options.get(name)]:
            raise ValueError(
                f"{local[0]}= is for one machine, and a ShardedBuffer does not take it"
            )
        shards = to_count("shards", shards, 1, _MAX_SHARDS)
        self._spec = ReplayBuffer(1, obs, action, **options)._spec
        self._spec["capacity"] = to_count("capacity", capacity, shards)
        sequence = to_seed(seed)
        self._prepare(np.random.default_rng(sequence.spawn(1)[0]))
        self._cluster = Cluster(self._spec, shards, sequence, actor_options)

    def _prepare(self, stream: np.random.Generator) -> None:
        # A buffer of one row refuses here whatever a shard would, before any shard has changed.
        arguments = spec.arguments(self._spec | {"capacity": 1, "compress": False})
        self._checker, self._stream = ReplayBuffer(**arguments), stream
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
        self._prepare(np.random.default_rng())  # copies must not draw alike

    @property
    def capacity(self) -> int:
        """How many transitions all the shards hold when full."""
        return int(self._spec["capacity"])

    @property
    def shards(self) -> int:
        """How many shards it has."""
        return self._cluster.count

    @property
    def num_envs(self) -> int:
        """How many environments add steps to it."""
        return self._checker.num_envs

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if it samples uniformly."""
        return self._checker.alpha

    @property
    def fields(self) -> dict[str, Any]:
        """The fields that it was built with, under the keys obs, action and extras."""
        return self._checker.fields

    def _add(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> None:
        if method != "add_episode" and self.num_envs < self.shards:
            message = f"num_envs={self.num_envs} leaves some of the {self.shards} shards empty"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        _writer.serial += 1
        stamp = _writer.name, _writer.serial, method
        self._cluster.call("add", {shard: (*stamp, step) for shard, step in calls.items()})

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        env: int = 0,
        extras: Any = None,
    ) -> None:
        """As `ReplayBuffer.add`. It costs a round trip, so prefer the other two."""
        step = obs, action, reward, next_obs, terminated, truncated
        self._checker.add(*step, env, extras)
        local_env, shard = divmod(operator.index(env), self.shards)
        self._add("add", {shard: (*step, local_env, extras)})

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        envs: Any = None,
        extras: Any = None,
    ) -> None:
        """As `ReplayBuffer.add_vector`."""
        self._checker.add_vector(obs, action, reward, next_obs, terminated, truncated, envs, extras)
        named = np.arange(self.num_envs) if envs is None else to_indexes("envs", envs)
        (local_envs, shards), fields = np.divmod(named, self.shards), self.fields
        shapes = (
            fields["obs"],
            fields["action"],
            None,
            fields["obs"],
            None,
            None,
            None,
            fields["extras"],
        )
        step = obs, action, reward, next_obs, terminated, truncated, local_envs, extras
        calls = {
            shard: map_arrays(
                lambda _, rows, own=shards == shard: np.asarray(rows)[own], shapes, step
            )
            for shard in np.unique(shards).tolist()
        }
        self._add("add_vector", calls)

    def add_episode(
        self, obs: Any, action: Any, reward: Any, terminated: Any = True, extras: Any = None
    ) -> None:
        """As `ReplayBuffer.add_episode`."""
        self._episodes += 1
        episode = obs, action, reward, terminated, extras
        self._add("add_episode", {self._episodes % self.shards: episode})

    def end_episode(self, env: int | None = None) -> None:
        """As `ReplayBuffer.end_episode`."""
        self._checker.end_episode(env)
        if env is None:
            self._cluster.call_all("end_episode", None)
        else:
            local_env, shard = divmod(operator.index(env), self.shards)
            self._cluster.call("end_episode", {shard: (local_env,)})

    def sample(
        self, batch_size: int, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Transitions:
        """As `ReplayBuffer.sample`, with the distribution and weights of one buffer."""
        self._checker.get([], n_step, gamma)
        batch: Transitions = self._draw("sample", batch_size, 1, beta, n_step=n_step, gamma=gamma)
        return batch

    def sample_sequences(
        self, batch_size: int, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences:
        """As `ReplayBuffer.sample_sequences`. Without `pad`, each shard scans its rows."""
        length = to_count("length", length, 1, 2**31 - 1)
        whole = 1 if pad else length
        batch: Sequences = self._draw(
            "sample_sequences", batch_size, whole, beta, length=length, pad=pad
        )
        return batch

    def _draw(self, method: str, size: int, whole: int, beta: float, **options: Any) -> Any:
        # Two threads that sent a shard the same stream would get the same rows.
        with holding(self._drawing) if self._own_streams else contextlib.nullcontext():
            return self._draw_by_mass(method, size, whole, beta, options)

    def _draw_by_mass(
        self, method: str, size: int, whole: int, beta: float, options: dict[str, Any]
    ) -> Any:
        """Each row's shard is drawn by the shards' masses, and then the row within it."""
        size, beta = to_count("batch_size", size, 0, 2**31 - 1), to_real("beta", beta)
        everyone = dict.fromkeys(range(self.shards), (whole,))
        while True:
            found = self._cluster.call_living("mass", everyone)
            if not any(mass for mass, _ in found.values()):
                found = self._cluster.call("mass", everyone)
            masses = np.array([mass for mass, _ in found.values()])
            if not masses.any():
                raise ValueError(_nothing_to_draw(sum(rows for _, rows in found.values()), whole))
            shards = self._stream.choice(list(found), size, p=masses / masses.sum())
            counts = enumerate(np.bincount(shards).tolist())
            wanted = {shard: count for shard, count in counts if count}
            calls = {
                shard: (method, count, options, self._own_streams.get(shard))
                for shard, count in (wanted or {max(found, key=found.__getitem__): 0}).items()
            }
            parts = self._cluster.call_living("draw", calls)
            if all(parts.get(shard) for shard in calls):
                break
        self._own_streams |= {shard: part.stream for shard, part in parts.items() if part.stream}
        batch = _merged([part.batch for part in parts.values()], shards)
        drawn = _in_order(shards, *(part.masses for part in parts.values()))
        batch.weight = ((drawn.min(initial=np.inf) / drawn) ** beta).astype(np.float32)
        return batch

    def _split(self, ids: NDArray[np.int64], *others: NDArray[Any]) -> dict[int, tuple[Any, ...]]:
        return {
            shard: tuple(array[ids % self.shards == shard] for array in (ids, *others))
            for shard in range(self.shards)
        }

    def ids(self) -> NDArray[np.int64]:
        """The live ids: each shard's in turn, oldest first. They are not consecutive."""
        spans = self._cluster.call_all("span")
        return np.concatenate([np.arange(start, stop, self.shards) for start, stop in spans])

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """As `ReplayBuffer.get`."""
        wanted = to_indexes("ids", ids)
        if wanted.ndim != 1:
            raise ValueError(f"ids has shape {wanted.shape}, expected (count,)")
        calls = {shard: (*own, n_step, gamma) for shard, own in self._split(wanted).items()}
        parts = self._cluster.call("get", calls)
        batch: Transitions = _merged(list(parts.values()), wanted % self.shards)
        return batch

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """As `ReplayBuffer.update_priorities`. Those for a shard that is down are dropped."""
        named = to_indexes("ids", ids)
        values = to_stored("priorities", priorities, named.shape, np.dtype(np.float64))
        self._check_priorities(named, values)
        calls = self._split(named, values)
        spans = self._cluster.call_living("span", dict.fromkeys(calls, ()))
        for shard, (_, stop) in spans.items():
            if len(unknown := calls[shard][0][(calls[shard][0] < 0) | (calls[shard][0] >= stop)]):
                raise ValueError(f"ids holds {unknown[0]}, which was never issued")
        ceilings = self._cluster.call_living("update", {shard: calls[shard] for shard in spans})
        top = max(ceilings.values(), default=None)
        lower = {shard: top for shard, ceiling in ceilings.items() if top and ceiling < top}
        self._cluster.call_living("raise_ceiling", lower)

    def _check_priorities(self, ids: NDArray[Any], values: NDArray[Any]) -> None:
        if (bad := ~(np.isfinite(values) & (values >= 0))).any():
            raise ValueError(
                f"priorities must be finite and not negative, got {values[bad][0]} "
                f"for id {ids[bad][0]}"
            )
        if not len(self._checker):
            zeros = map_arrays(lambda field: np.zeros(field.shape, field.dtype), self.fields)
            self._checker.add(
                zeros["obs"], zeros["action"], 0, zeros["obs"], True, extras=zeros["extras"]
            )
        self._checker.update_priorities(np.zeros(values.shape, np.int64), values)

    def relabel(self, fn: Callable[[Transitions], ArrayLike]) -> None:
        """As `ReplayBuffer.relabel`. The rows come here for `fn` to see."""
        changes, reach = {}, self._checker._rows_a_chunk() * self.shards
        for shard, (first, stop) in enumerate(self._cluster.call_all("span")):
            rewards = np.zeros((stop - first) // self.shards, np.float32)
            for start in range(first, stop, reach):
                chunk = {shard: (start, min(start + reach, stop))}
                batch = self._cluster.call("live_between", chunk)[shard]
                if len(places := (batch.ids - first) // self.shards):
                    rewards[places] = self._checker._check_rewards(fn(batch), len(places))
            changes[shard] = first, rewards
        self._cluster.call("set_rewards", changes)

    def stats(self) -> dict[str, Any]:
        """As `ReplayBuffer.stats`, over all shards, and with how many `restarts` they have had."""
        parts = self._cluster.call_all("stats")
        return {
            key: (max if key == "max_priority" else sum)(part[key] for part in parts)
            for key in parts[0]
        }

    def __len__(self) -> int:
        return int(self.stats()["size"])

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
        cls, path: str | os.PathLike[str], *, actor_options: Mapping[str, Any] | None = None
    ) -> ShardedBuffer:
        """Start new shards from what `save` wrote."""
        folder, buffer = Path(path).absolute(), cls.__new__(cls)
        manifest = checkpoints.read_manifest(folder)
        try:
            buffer._spec = manifest["blueprint"]
            buffer._prepare(np.random.default_rng())
            buffer._stream.bit_generator.state = manifest["stream"]
            buffer._own_streams = dict(enumerate(manifest.get("own_streams", [])))
        except (LookupError, OverflowError, TypeError) as error:
            raise ValueError(f"the manifest in {folder} is damaged: {error!r}") from error
        shards, seed = len(manifest["files"]), np.random.SeedSequence()
        buffer._cluster = Cluster(buffer._spec, shards, seed, actor_options, folder)
        return buffer

    def close(self) -> None:
        """Stop the shards, for every copy of this object."""
        self._cluster.stop()

    def __enter__(self) -> ShardedBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _nothing_to_draw(rows: int, length: int) -> str:
    if not rows:
        return "cannot sample from an empty buffer"
    if length == 1:
        return "cannot sample: every row has priority 0"
    return f"no episode in the buffer has {length} consecutive steps to draw; try pad=True"


def _in_order(shards: NDArray[Any], *parts: NDArray[Any]) -> NDArray[Any]:
    """Put each shard's rows at the places that were drawn for it."""
    out = np.empty((len(shards), *parts[0].shape[1:]), parts[0].dtype)
    places, start = np.argsort(shards, kind="stable"), 0
    for part in parts:
        out[places[start : start + len(part)]] = part
        start += len(part)
    return out


def _merged(batches: list[Any], shards: NDArray[Any]) -> Any:
    names = [field.name for field in dataclasses.fields(batches[0])]
    nested = [tuple(getattr(batch, name) for name in names) for batch in batches]
    return type(batches[0])(*map_arrays(lambda *parts: _in_order(shards, *parts), *nested))
