"""`ReplayBuffer` as a plain list of transitions, each with whole copies of its values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from replaymem import Field, Jpeg, Text

TEXTS = ["", "\0", "pick up the cup\0", "\ud83d\ude00 is not \U0001f600", "x" * 32, "x" * 33]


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
    return [
        (leaf.dtype, leaf.shape, leaf.tolist() if leaf.dtype == object else leaf.tobytes())
        for leaf in map(np.asarray, leaves(nested))
    ]


def as_stored(field: Field, value):
    if isinstance(field, Text):
        return np.array(value, object)
    if isinstance(field.store, Jpeg):
        return np.array(value, field.dtype)
    return np.asarray(value).astype(field.store).astype(field.dtype)


def made_up(field, rng, leading=()):
    """Small whole numbers; or texts, of which some recur and some never do."""
    numbers = (rng.random((*leading, *field.shape)) * 9).round()
    if not isinstance(field, Text):
        return numbers.astype(field.dtype)
    texts = [
        TEXTS[n] if n < len(TEXTS) else "é" * rng.integers(70) + str(rng.random())
        for n in map(int, np.ravel(numbers))
    ]
    return np.array(texts, object).reshape(leading)


def padding_like(array):
    return np.full_like(array, "" if np.asarray(array).dtype == object else 0)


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
    env: Any
    episode: int
    step: int = 0
    following: "Step | None" = None
    given: Any = None  # obs and next_obs, before JPEG lost anything


class ListBuffer:
    def __init__(self, capacity, fields, decoded=lambda obs: obs):
        self.capacity, self.fields, self.decoded = capacity, fields, decoded
        self.steps, self.open_episodes = [], {}
        self.next_id, self.stale_updates, self.max_priority = 0, 0, 1.0

    def add(
        self, obs, action, reward, next_obs, terminated, truncated, env, extras, priority=None,
        goes_on=False,
    ):  # fmt: skip
        obs, next_obs, action, extras = (
            map_leaves(as_stored, self.fields[name], value)
            for name, value in zip(
                ["obs", "obs", "action", "extras"], [obs, next_obs, action, extras], strict=True
            )
        )
        reward = float(np.float32(reward))
        priority = self.max_priority if priority is None else priority
        self.max_priority = max(self.max_priority, priority)
        step = Step(
            self.next_id, self.decoded(obs), action, reward, self.decoded(next_obs), terminated,
            truncated, extras, priority, env, self.next_id, given=(obs, next_obs),
        )  # fmt: skip
        previous = self.open_episodes.pop(env, None)
        if self.is_live(previous) and as_bytes(previous.given[1]) == as_bytes(obs):
            previous.following, step.episode, step.step = step, previous.episode, previous.step + 1
        if not ((terminated and not goes_on) or truncated):
            self.open_episodes[env] = step
        self.steps = [*self.steps, step][-self.capacity :]
        self.next_id += 1

    def end_episode(self, env):
        self.open_episodes = {
            e: step for e, step in self.open_episodes.items() if env not in (e, None)
        }

    def clear(self):
        self.steps, self.open_episodes, self.max_priority = [], {}, 1.0

    def step(self, id):
        assert id >= self.steps[0].id
        return self.steps[id - self.steps[0].id]

    def is_live(self, step):
        return step is not None and step.id >= self.steps[0].id

    def neighbours(self, id, across):
        """The live ids of its episode, or of its environment."""
        key = "env" if across else "episode"
        return [s.id for s in self.steps if getattr(s, key) == getattr(self.step(id), key)]

    def locate(self, id):
        step, ids = self.step(id), self.neighbours(id, False)
        is_open = any(last.id == ids[-1] for last in self.open_episodes.values())
        env = -1 if step.env == "episode" else step.env
        return env, step.episode, step.step, ids.index(id), ids[::-1].index(id), is_open

    def walk(self, id, offset, across):
        ids = self.neighbours(id, across)
        place = ids.index(id) + offset
        return ids[min(max(place, 0), len(ids) - 1)], 0 <= place < len(ids)

    def window(self, id, length):
        window = [self.step(id)]
        while len(window) < length and window[-1].following:
            window.append(window[-1].following)
        return window

    def n_steps(self, id, length):
        window = self.window(id, length)
        return window[: min((n + 1 for n, s in enumerate(window) if s.terminated), default=None)]

    def update_priorities(self, ids, priorities):
        for id, priority in zip(ids, priorities, strict=True):
            if self.steps and id >= self.steps[0].id:
                self.step(id).priority = priority
                self.max_priority = max(self.max_priority, priority)
            else:
                self.stale_updates += 1

    def update(self, ids, rewards, extras):
        """`extras` has some of the keys. Returns how many ids were live."""
        live = [n for n, id in enumerate(ids) if self.steps and id >= self.steps[0].id]
        for n in live:
            step = self.step(ids[n])
            if rewards is not None:
                step.reward = float(np.float32(rewards[n]))
            for key, values in extras.items():
                fields = self.fields["extras"][key]
                new = map_leaves(lambda field, rows, n=n: as_stored(field, rows[n]), fields, values)
                step.extras = step.extras | {key: new}
        self.stale_updates += len(ids) - len(live)
        return len(live)

    def anchors(self, after=0, across=False, newest=None):
        """The ids that `sample_ids` draws among."""
        steps = self.steps[-(newest or 0) :]
        return [step.id for step in steps if step.priority and self.walk(step.id, after, across)[1]]

    def change(self, capacity, alpha):
        """As loading with other options does."""
        self.capacity, self.steps = capacity, self.steps[-capacity:]
        if alpha is None:
            self.max_priority = 1.0
            for step in self.steps:
                step.priority = 1.0

    def weights(self, ids, alpha, beta):
        if alpha is None:
            return np.ones(len(ids))
        total = sum(step.priority**alpha for step in self.steps if step.priority)
        chances = np.array([self.step(id).priority ** alpha / total for id in ids])
        weights = (len(self.steps) * chances) ** -beta
        return weights / weights.max()
