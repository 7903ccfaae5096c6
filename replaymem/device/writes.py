"""The methods of a `DeviceBuffer` that add and change rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._util.coerce import to_id_list
from .._util.nested import leaves, match_fields
from . import adding
from .columns import FLAG, NUMBER, Column
from .compiling import is_traced, keep_in_place
from .inputs import to_integers, to_priorities, to_tensor
from .reads import STALE, Reads
from .rings import HEAD, NEXT_STEP, REWARD, TAIL, Rows
from .tree import Tree


class Writes(Reads):
    def _tensors(self, name: str, value: Any, leading: tuple[int, ...]) -> Any:
        """Checked, and nested as the fields of that name are."""
        columns = {"reward": NUMBER, "next_obs": self._gatherer.columns["obs"]}
        columns |= {"final_obs": columns["next_obs"], **self._gatherer.columns}

        def convert(name: str, column: Column, part: Any) -> Any:
            return to_tensor(name, column, part, leading, self._on)

        given = {} if value is None and name == "extras" else value
        return match_fields(name, columns.get(name, FLAG), given, convert)

    def _lasting(self, value: Any) -> Any:
        with torch.inference_mode(False):
            keep_in_place(copy := torch.as_tensor(value, device=self._on).clone())
        return copy

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        envs: Any = None,
        extras: Mapping[str, Any] | None = None,
        *,
        priority: Any = None,
        skip: Any = None,
    ) -> Any:
        """Add one step of each environment, or of those numbered in `envs`.

        A step whose reward is not finite, or whose value overflows its `store`, is left out and
        ends its episode. So is one where the flag `skip` is set, though that brings no warning.

        Returns
        -------
        int64 tensor
            For each of the buffer's environments, the id of its new row, or -1.

        Raises
        ------
        ValueError
            If a tensor has the wrong shape, dtype or device. The buffer is unchanged.
        """
        rings, chosen = self._rings, None if envs is None else self._to_envs("envs", envs, True)
        rows = (rings.envs if chosen is None else len(chosen),)
        values = self._tensors("action", action, rows), self._tensors("extras", extras, rows)
        reward = self._tensors("reward", reward, rows)
        if skip is None:
            skip = torch.zeros(rows, dtype=torch.bool, device=self._on)
        step = adding.Step(
            obs=leaves(self._tensors("obs", obs, rows)),
            next_obs=leaves(self._tensors("next_obs", next_obs, rows)),
            values=leaves(values),
            reward=reward,
            terminated=self._tensors("terminated", terminated, rows),
            truncated=self._tensors("truncated", truncated, rows),
            priority=None if priority is None else self._to_priority(priority, rows),
            skip=self._tensors("skip", skip, rows),
        )
        if not rows[0]:
            return torch.full((rings.envs,), -1, device=self._on)
        with self.paused():
            self._has_added = True
            if not is_traced():
                self._watch.note_add()
            return adding.add(rings, step, chosen)

    def _to_envs(self, name: str, envs: Any, distinct: bool) -> Any:
        """Numbers from the host are checked here."""
        if not torch.is_tensor(envs):
            envs = to_id_list(envs)
            if len(wrong := envs[(envs < 0) | (envs >= self._rings.envs)]):
                raise ValueError(f"{name} holds {wrong[0]}, but num_envs is {self._rings.envs}")
            if distinct and len(np.unique(envs)) < len(envs):
                raise ValueError(f"{name} names an environment twice")
        if (chosen := to_integers(name, envs, self._on)).ndim != 1:
            raise ValueError(f"{name} has shape {tuple(chosen.shape)}, expected (count,)")
        return chosen

    def _tree(self) -> Tree:
        if self._rings.tree is None:
            raise ValueError("the buffer has no priorities; build it with alpha=")
        return self._rings.tree

    def _to_priority(self, priority: Any, rows: tuple[int]) -> Any:
        tree = self._tree()
        if isinstance(priority, int | float):
            if not 0 <= priority <= tree.most:
                raise ValueError(f"priority must be from 0 to {tree.most:g}, got {priority}")
            priority = torch.full((), priority and max(priority, 2e-38), device=self._on).float()
        shape = rows if getattr(priority, "ndim", 1) else ()
        return to_priorities("priority", priority, shape, self._on).expand(rows)

    def end_episode(self, env: Any = None) -> None:
        """End the open episode of the environment numbered `env`, or of every one.

        `env` may also be several numbers, or a tensor with a flag for each environment.
        """
        rings = self._rings
        if env is None:
            ends = torch.ones(rings.envs, dtype=torch.bool, device=self._on)
        elif torch.is_tensor(env) and env.dtype == torch.bool:
            ends = self._tensors("env", env, (rings.envs,))
        else:
            listed = env.reshape(-1) if torch.is_tensor(env) else np.atleast_1d(env)
            chosen = self._to_envs("env", listed, False)
            places = torch.where((chosen >= 0) & (chosen < rings.envs), chosen, rings.envs)
            ends = chosen.new_zeros(rings.envs + 1, dtype=torch.bool).index_fill(0, places, True)[
                :-1
            ]
        with self.paused():
            rings.counts[NEXT_STEP] *= ~ends

    def clear(self) -> None:
        """Drop every row, and forget the largest priority. Ids are still never reused."""
        with self.paused():
            self.end_episode()
            self._rings.counts[TAIL] = self._rings.counts[HEAD]
            if (tree := self._rings.tree) is not None:
                for tensor in tree.tensors():
                    tensor.fill_(tensor is tree.largest)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`, but it skips the id -1.

        With tensors, a bad priority is skipped, counted and warned of. Others are refused.
        """
        tree, named = self._tree(), to_integers("ids", ids, self._on)
        values = to_priorities("priorities", priorities, tuple(named.shape), self._on).flatten()
        with self.paused():
            if not (torch.is_tensor(ids) and torch.is_tensor(priorities)):
                self._rehearse(named, priorities=values.view(named.shape))
            if not len(named := named.flatten()):
                return
            is_sound = self._rings.fence.before(self._were_issued(named) & ~tree.refuses(values))
            rows, order = self._last_of_each(torch.where(is_sound, named, -1))
            stale = (is_sound & ~self._rings.find(named).live).sum()
            self._updates += torch.stack([stale, (~is_sound & (named != -1)).sum()])
            leaves = self._rings.record_index(rows, to_write=True)
            self._rings.fence.after(tree.set(leaves, torch.where(rows.live, values[order], 0)))

    def _last_of_each(self, ids: Any) -> tuple[Rows, Any]:
        """The rows in another order, and that order. Of a repeated id, only the last is live."""
        ids, order = ids.sort(stable=True)
        is_last = torch.cat([ids[:-1] != ids[1:], ids.new_ones(1, dtype=torch.bool)])
        return self._rings.find(torch.where(is_last, ids, -1)), order

    def _rehearse(self, ids: Any, **values: Any) -> Any:
        """Returns each column that would be written, and its entries."""
        named = to_integers("ids", ids, self._on)
        if (unknown := ~self._were_issued(named) & (named != -1)).any():
            self._refuse(named[unknown][0])
        shape, writes = tuple(named.shape), []
        if "priorities" in values:
            tree = self._tree()
            given = to_priorities("priorities", values["priorities"], shape, self._on)
            if len(bad := given[tree.refuses(given)]):
                raise ValueError(f"priorities must be from 0 to {tree.most:g}, got {float(bad[0])}")

        def note(name: str, column: Column, value: Any) -> None:
            value = to_tensor(name, column, value, shape, self._on)
            stored, lost = column.narrow(value.reshape(named.numel(), *column.shape))
            if column is NUMBER and not stored.isfinite().all():
                raise ValueError(
                    f"reward must be finite, got {float(stored[~stored.isfinite()][0])}"
                )
            if lost is not None and lost.any():
                raise ValueError(f"{name} holds a value that {column.store} cannot hold")
            writes.append((column, column.split(stored)[:, 0]))

        if values.get("reward") is not None:
            note("reward", NUMBER, values["reward"])
        if values.get("extras") is not None:
            match_fields("extras", self._gatherer.columns["extras"], values["extras"], note, True)
        return writes

    def update(
        self, ids: Any, *, reward: Any = None, extras: Mapping[str, Any] | None = None
    ) -> int:
        """As `ReplayBuffer.update`, but it skips the id -1. It waits, to refuse a bad value."""
        rings, named = self._rings, to_integers("ids", ids, self._on)
        with self.paused():
            writes = self._rehearse(named, reward=reward, extras=extras)
            if not len(named := named.flatten()):
                return 0
            rows, order = self._last_of_each(named)
            for column, entries in writes:
                if column is NUMBER:
                    bits = entries[order, 0].view(torch.int32)
                    rings.records[rings.record_index(rows, to_write=True), REWARD] = bits
                    self._is_relabelled = True
                else:
                    column.entries[rings.column_index(rows, to_write=True)] = entries[order]
            live = rings.find(named).live
            self._updates[STALE] += (~live & (named != -1)).sum()
            return int(live.sum())
