"""A `Replay` as a user might write one: lists and loops, and public members only."""

import numpy as np

from replaymem import Field, Locations, Replay, Steps

NAMES = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"]


class PlainReplay(Replay):
    """It draws uniformly. Its fields are single ones, or dicts of them."""

    def __init__(self, capacity, obs, action, extras=None, summed=(), seed=0):
        self.fields = {"obs": obs, "action": action, "extras": extras or {}}
        self.capacity, self.summed, self.rows, self.added = capacity, tuple(summed), {}, 0
        self.seed(seed)

    def seed(self, seed):
        self.stream = np.random.default_rng(seed)

    def add(self, obs, action, reward, next_obs, terminated, truncated=False, env=0, extras=None):
        values = obs, action, reward, next_obs, terminated, truncated, extras or {}
        row = dict(zip(NAMES, values, strict=True), env=env, episode=self.added, step=0)
        last = next((row for row in reversed(self.rows.values()) if row["env"] == env), None)
        if last and not (last["terminated"] or last["truncated"]):
            row |= {"episode": last["episode"], "step": last["step"] + 1}
        self.rows[self.added] = row
        self.rows.pop(self.added - self.capacity, None)
        self.added += 1

    def ids(self):
        return np.array(list(self.rows), np.int64)

    def row(self, id):
        if id not in self.rows:
            raise ValueError(f"ids holds {id}, which is not live")
        return self.rows[id]

    def line(self, id, across=False):
        key = "env" if across else "episode"
        wanted = self.row(id)[key]
        return [other for other, row in self.rows.items() if row[key] == wanted]

    def sample_ids(self, count, *, after=0, across=False, newest=None, beta=0.4):
        among = list(self.rows)[-(newest or self.capacity) :]
        among = [id for id in among if id in self.line(id, across)[: -after or None]]
        if not among:
            raise ValueError("there is no such row to draw")
        return self.stream.choice(among, count), np.ones(count, np.float32)

    def locate(self, ids):
        def place(id):
            row, line = self.row(id), self.line(id)
            last, before = self.rows[line[-1]], line.index(id)
            is_open = not (last["terminated"] or last["truncated"])
            return row["env"], row["episode"], row["step"], before, len(line) - 1 - before, is_open

        *numbers, is_open = np.vectorize(place, [np.int64] * 5 + [bool])(ids)
        return Locations(*numbers, is_open)

    def walk(self, ids, offsets, *, across=False):
        def step(id, offset):
            line = self.line(id, across)
            place = line.index(id) + offset
            return line[min(max(place, 0), len(line) - 1)], 0 <= place < len(line)

        return np.vectorize(step, [np.int64, bool])(ids, offsets)

    def take(self, ids, fields=None, *, mask=None):
        ids, flag = np.array(ids, np.int64), Field((), "bool")
        rows = [self.row(id) for id in ids.ravel().tolist()]
        paths = [(p,) if isinstance(p, str) else p for p in (NAMES if fields is None else fields)]

        def column(path, field, values):
            if not any(path[: len(other)] == other[: len(path)] for other in paths):
                return None
            if isinstance(field, Field):
                return np.array(values, field.dtype).reshape(ids.shape + field.shape)
            parts = {k: column((*path, k), field[k], [v[k] for v in values]) for k in field}
            return {key: part for key, part in parts.items() if part is not None}

        kinds = self.fields | {"next_obs": self.fields["obs"], "reward": Field((), "float32")}
        return Steps(
            *(
                column((name,), kinds.get(name, flag), [row[name] for row in rows])
                for name in NAMES
            ),
            ids=ids,
            first=np.array([row["step"] == 0 for row in rows], bool).reshape(ids.shape),
            mask=np.ones(ids.shape, bool) if mask is None else np.array(mask),
            weight=np.ones(ids.shape, np.float32),
        )

    def update(self, ids, *, reward=None, extras=None):
        ids = np.ravel(ids).tolist()
        if not all(-1 <= id < self.added for id in ids):
            raise ValueError("ids holds one that was never issued")
        for index, id in enumerate(ids):
            if row := self.rows.get(id):
                row["reward"] = row["reward"] if reward is None else np.ravel(reward)[index]
                given = {key: np.ravel(values)[index] for key, values in (extras or {}).items()}
                row["extras"] = row["extras"] | given
        return sum(id in self.rows for id in ids)
