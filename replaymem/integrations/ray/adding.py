"""The methods of `ShardedBuffer` that add rows, each exactly once."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.coerce import to_count, to_indexes, to_numbers, to_texts
from ..._util.nested import map_arrays
from ...batches import Steps
from ...blocks import NO_ROW
from ...buffer import ReplayBuffer
from ...compose.joined import Joined
from ...fields import Text
from .cluster import Cluster
from .outboxes import Outboxes, pack
from .shard import LIFE_SHIFT, Added


class ShardedAdding(Joined):
    _cluster: Cluster
    _checker: ReplayBuffer  # of one row; it refuses what a shard would, before any has changed
    _outboxes: Outboxes
    _episodes: int  # decides which shard gets the next whole one

    def _add(
        self, method: str, calls: Mapping[int, tuple[Any, Any]], previous: int = NO_ROW
    ) -> dict[int, Added]:
        """Each call has its positional arguments, and then its keywords."""
        if method not in ["add_episode", "_add_copies"] and self._checker.num_envs < self._count:
            raise ValueError(
                f"each environment writes to one shard, so num_envs={self._checker.num_envs} would "
                f"fill only part of {self._count} shards: use fewer shards, or add_episode"
            )
        filled = {shard: self._outboxes.fill(shard, method, *call) for shard, call in calls.items()}
        added: dict[int, Added] = {}
        resumes = True
        while filled:  # again, for a shard that lacks the frames which these rows go on from
            parcels = {shard: (pack(box, resumes), previous) for shard, box in filled.items()}
            added |= self._cluster.call("add", parcels)
            for shard in [n for n, box in filled.items() if added[n].stored == box.head]:
                self._outboxes.put_back(shard, filled.pop(shard))
            resumes = False
        given = (shard for shard, (_, options) in calls.items() if options["priority"] is not None)
        self._level_ceilings({shard: added[shard].ceiling for shard in given})
        return added

    def _level_ceilings(self, ceilings: Mapping[int, float | None]) -> None:
        """Tell the other shards of the largest priority that these have seen."""
        if top := max(filter(None, ceilings.values()), default=None):
            lower = [shard for shard in range(self._count) if ceilings.get(shard) != top]
            self._cluster.call_living("raise_ceiling", dict.fromkeys(lower, (top,)))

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
        *,
        priority: Any = None,
    ) -> None:
        """As `ReplayBuffer.add`. It costs a round trip, so prefer the others."""
        step = obs, action, reward, next_obs, terminated, truncated
        self._checker.end_episode(to_count("env", env))
        local_env, shard = divmod(operator.index(env), self._count)
        self._add("add", {shard: ((*step, local_env, extras), {"priority": priority})})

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
        *,
        priority: Any = None,
    ) -> None:
        """As `ReplayBuffer.add_vector`."""
        step = obs, action, reward, next_obs, terminated, truncated
        self._checker.add_vector(*step, envs, extras, priority=priority)
        named = np.arange(self._checker.num_envs) if envs is None else to_indexes("envs", envs)
        (local_envs, shards), fields = np.divmod(named, self._count), self.fields
        shapes = fields["obs"], fields["action"], None, fields["obs"], None, None, None
        priority = None if priority is None else to_numbers("priority", priority)

        def as_array(field: Any, rows: Any) -> Any:
            if isinstance(field, Text):
                return to_texts("a step", rows, named.shape)
            return to_numbers("a step", rows)

        arrays = map_arrays(as_array, (*shapes, fields["extras"]), (*step, local_envs, extras))
        calls = {}
        for shard in np.unique(shards).tolist():
            own = shards == shard
            arguments = map_arrays(operator.itemgetter(own), arrays)
            given = None if priority is None else np.broadcast_to(priority, own.shape)[own]
            calls[shard] = arguments, {"priority": given}
        self._add("add_vector", calls)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        env: int = 0,
        extras: Any = None,
        priority: Any = None,
        goes_on: Any = None,
    ) -> NDArray[np.int64]:
        """As `ReplayBuffer.extend`."""
        self._checker.end_episode(to_count("env", env))
        local_env, shard = divmod(operator.index(env), self._count)
        steps = obs, action, reward, next_obs, terminated, truncated
        options = {"env": local_env, "extras": extras, "priority": priority, "goes_on": goes_on}
        stop = self._add("extend", {shard: (steps, options)})[shard].next_id
        return stop + self._count * np.arange(-len(reward), 0, dtype=np.int64)

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        terminated: Any = True,
        extras: Any = None,
        *,
        priority: Any = None,
    ) -> None:
        """As `ReplayBuffer.add_episode`."""
        self._episodes += 1
        episode = obs, action, reward, terminated, extras
        self._add("add_episode", {self._episodes % self._count: (episode, {"priority": priority})})

    def _takes_copies(self) -> bool:
        return True

    def _jpeg_leaves(self) -> dict[str, Any]:
        return self._checker._jpeg_leaves()

    def _add_copies(
        self, steps: Steps, priority: Any, previous: int, rehearses: bool = False
    ) -> int:
        """The episodes go to each shard in turn."""
        if rehearses:
            return self._checker._add_copies(steps, priority, previous, True)
        for start, stop in itertools.pairwise(np.union1d([0, len(steps)], steps.first.nonzero())):
            rows = operator.itemgetter(slice(start, stop))
            row, shard = divmod(previous, self._count)
            if steps.first[start]:
                self._episodes += 1
                row, shard = -1, self._episodes % self._count
            options = {"priority": None if priority is None else rows(priority), "previous": NO_ROW}
            call, row = ((steps.map(rows),), options), row if row < 0 else row % (1 << LIFE_SHIFT)
            previous = self._add("_add_copies", {shard: call}, row)[shard].next_id - self._count
        return previous

    def end_episode(self, env: int | None = None) -> None:
        """As `ReplayBuffer.end_episode`."""
        self._checker.end_episode(env)
        if env is None:
            self._cluster.call_all("end_episode", None)
        else:
            local_env, shard = divmod(operator.index(env), self._count)
            self._cluster.call("end_episode", {shard: (local_env,)})
