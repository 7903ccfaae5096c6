"""`ReplayBuffer` as a plain list of transitions, each with whole copies of its values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from replaymem import Field


def map_leaves(function, first, *rest):
    """Applies a function to the matching leaves of nested dicts and tuples."""
    if isinstance(first, dict):
        return {key: map_leaves(function, first[key], *[r[key] for r in rest]) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(first, *rest, strict=True))
    return function(first, *rest)


def leaves(nested):
    found = []
    map_leaves(found.append, nested)
    return found


def stack(values):
    return map_leaves(lambda *parts: np.stack(parts), *values)


def as_bytes(nested):
    return [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in map(np.asarray, leaves(nested))]


def as_stored(field: Field, value):
    return np.asarray(value).astype(field.store).astype(field.dtype)


@dataclass
class Step:
    id: int
    obs: Any
    action: Any
    reward: float
    next_obs: Any
    terminated: bool
    truncated: bool
    extras: Any
    priority: float
    following: "Step | None" = None


class ListBuffer:
    def __init__(self, capacity, fields):
        self.capacity, self.fields = capacity, fields
        self.steps, self.open_chains = [], {}
        self.next_id, self.stale_updates, self.max_priority = 0, 0, 1.0

    def add(self, obs, action, reward, next_obs, terminated, truncated, env, extras):
        obs, next_obs, action, extras = (
            map_leaves(as_stored, self.fields[name], value)
            for name, value in zip(
                ["obs", "obs", "action", "extras"], [obs, next_obs, action, extras], strict=True
            )
        )
        reward = float(np.float32(reward))
        step = Step(
            self.next_id, obs, action, reward, next_obs, terminated, truncated, extras,
            self.max_priority,
        )  # fmt: skip
        previous = self.open_chains.pop(env, None)
        if previous is not None and as_bytes(previous.next_obs) == as_bytes(obs):
            previous.following = step
        if not (terminated or truncated):
            self.open_chains[env] = step
        self.steps = [*self.steps, step][-self.capacity :]
        self.next_id += 1

    def end_episode(self, env):
        self.open_chains = {e: step for e, step in self.open_chains.items() if env not in (e, None)}

    def clear(self):
        self.steps, self.open_chains, self.max_priority = [], {}, 1.0

    def step(self, id):
        assert id >= self.steps[0].id
        return self.steps[id - self.steps[0].id]

    def window(self, id, length):
        window = [self.step(id)]
        while len(window) < length and window[-1].following:
            window.append(window[-1].following)
        return window

    def update_priorities(self, ids, priorities):
        for id, priority in zip(ids, priorities, strict=True):
            if self.steps and id >= self.steps[0].id:
                self.step(id).priority = priority
                self.max_priority = max(self.max_priority, priority)
            else:
                self.stale_updates += 1

    def weights(self, ids, alpha, beta):
        if alpha is None:
            return np.ones(len(ids))
        total = sum(step.priority**alpha for step in self.steps if step.priority)
        chances = np.array([self.step(id).priority ** alpha / total for id in ids])
        weights = (len(self.steps) * chances) ** -beta
        return weights / weights.max()
