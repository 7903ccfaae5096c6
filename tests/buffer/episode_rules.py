"""The rules of `BufferMachine` for steps, windows, write-backs, goals and mixtures."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from replaymem import Mixture, ReplayBuffer, hindsight
from replaymem.blocks import spec_of

from ..support.buffer_model import as_bytes, leaves, made_up, map_leaves, padding_like, stack
from ..support.machines import only_if

NAMES = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"]
betas = st.sampled_from([0, 0.4, 1])
ages = st.lists(st.integers(0, 15), max_size=6)
choices = st.none() | st.lists(st.integers(0, 99), max_size=4)


def paths_in(nested, path):
    """That of the value itself, and of every part of it."""
    yield path
    if isinstance(nested, dict | tuple):
        for key, part in nested.items() if isinstance(nested, dict) else enumerate(nested):
            yield from paths_in(part, (*path, key))


def at(nested, path):
    return at(nested[path[0]], path[1:]) if path else nested


def keep_only(nested, path, wanted):
    if any(path[: len(each)] == each for each in wanted):
        return nested
    if not any(each[: len(path)] == path for each in wanted):
        return None
    if isinstance(nested, tuple):
        return tuple(keep_only(part, (*path, n), wanted) for n, part in enumerate(nested))
    parts = {key: keep_only(part, (*path, key), wanted) for key, part in nested.items()}
    return {key: part for key, part in parts.items() if part is not None}


def described(nested):
    return map_leaves(lambda leaf: leaf if leaf is None else as_bytes(leaf), nested)


def check_steps(model, steps, ids, wanted=None):
    """`ids` are the model's own, in the batch's shape."""
    rows = [model.step(id) for id in np.ravel(ids)]
    for name in NAMES:
        values = [
            np.float32(row.reward) if name == "reward" else getattr(row, name) for row in rows
        ]
        whole = map_leaves(lambda a: a.reshape((*np.shape(ids), *a.shape[1:])), stack(values))
        expected = whole if wanted is None else keep_only(whole, (name,), wanted)
        assert described(getattr(steps, name)) == described(expected), name
    assert steps.first.ravel().tolist() == [row.step == 0 for row in rows]


class EpisodeRules(RuleBasedStateMachine):
    def some_fields(self, numbers):
        fields = self.model.fields | {"next_obs": self.model.fields["obs"]}
        paths = [path for name in NAMES for path in paths_in(fields.get(name), (name,))]
        return None if numbers is None else [paths[number % len(paths)] for number in numbers]

    def check_weights(self, weight, ids, beta):
        np.testing.assert_allclose(weight, self.model.weights(ids, self.alpha, beta), 1e-5)

    @only_if(lambda self: self.model.steps)
    @rule(shape=st.sampled_from([(), (5,), (2, 3), (1, 2, 2)]), numbers=choices)
    def take(self, shape, numbers):
        ids, wanted = self.rng.choice(self.buffer.ids(), shape), self.some_fields(numbers)
        mask = np.asarray(self.rng.random(shape) < 0.5) if self.rng.random() < 0.5 else None
        fields = wanted and [p[0] if len(p) == 1 else p for p in wanted]
        steps = self.buffer.take(ids, fields, mask=mask)
        check_steps(self.model, steps, ids, wanted)
        mask = np.ones(shape, bool) if mask is None else mask
        plain = np.asarray(ids), mask, np.ones(shape, np.float32)
        assert as_bytes((steps.ids, steps.mask, steps.weight)) == as_bytes(plain)

    @rule(after=st.integers(0, 5), across=st.booleans(), newest=st.none() | st.integers(1, 20))
    def sample_ids(self, after, across, newest):
        options = {"after": after, "across": across, "newest": newest}
        if not (anchors := self.model.anchors(**options)):
            with pytest.raises(ValueError, match=r"cannot sample|no episode|no environment"):
                self.buffer.sample_ids(3, **options)
            return
        ids, weight = self.buffer.sample_ids(3000 if self.alpha is None else 40, **options, beta=1)
        assert set(ids) == set(anchors) if self.alpha is None else set(ids) <= set(anchors)
        self.check_weights(weight, ids, 1)

    @rule(
        shape=st.tuples(st.integers(1, 5), st.integers(0, 4), st.sampled_from([1, 2, 3, 5, 19])),
        across=st.booleans(),
        pad=st.booleans(),
        numbers=choices,
        beta=betas,
    )
    def sample_windows(self, shape, across, pad, numbers, beta):
        (size, before, length), wanted = shape, self.some_fields(numbers)
        options = {"before": before, "across": across, "pad": pad, "fields": wanted, "beta": beta}
        if not (anchors := self.model.anchors(0 if pad else length - 1, across)):
            with pytest.raises(ValueError, match=r"cannot sample|no episode|no environment"):
                self.buffer.sample_windows(size, length, **options)
            return
        steps = self.buffer.sample_windows(size, length, **options)
        if size % 2:
            ids, steps = steps.ids, self.buffer.sample_windows(size, length, **options, out=steps)
            assert steps.ids is ids
        drawn = steps.ids[:, before].tolist()
        assert set(drawn) <= set(anchors)
        walks = [
            [[*self.model.walk(id, n, across)] for n in range(-before, length)] for id in drawn
        ]
        assert np.stack([steps.ids, steps.mask], axis=-1).tolist() == walks
        check_steps(self.model, steps, steps.ids, wanted)
        self.check_weights(steps.weight, drawn, beta)

    def steps_with_finals(self, id, across):
        """Those of a row's episode or environment: the row that each goes with, and its values."""
        found, earlier = [], None
        for row in map(self.model.step, self.model.neighbours(id, across)):
            if row.step == 0 or earlier:
                last = earlier if row.step else None
                flags = [last.terminated, last.truncated] if last else [False, False]
                arriving = np.float32(last.reward if last else 0), *flags, not last
                found.append((row.id, (row.id, row.obs, row.action, row.extras, *arriving)))
            if self.model.locate(row.id)[-2:] == (0, False):
                blanks = map_leaves(padding_like, (row.action, row.extras))
                arriving = np.float32(row.reward), row.terminated, row.truncated, False
                found.append((row.id, (-1, row.next_obs, *blanks, *arriving)))
            earlier = row
        return found

    @rule(length=st.sampled_from([1, 2, 3, 5]), across=st.booleans())
    def sample_windows_with_finals(self, length, across):
        windows = []
        for id in self.model.anchors(0, across):
            rows, values = zip(*self.steps_with_finals(id, across) or [(-1, None)], strict=True)
            starts = [n for n in range(len(rows) - length + 1) if rows[n] == id]
            windows += [as_bytes(stack(values[n : n + length])) for n in starts]
        if not windows:
            with pytest.raises(ValueError, match=r"cannot sample|no episode|no environment"):
                self.buffer.sample_windows(3, length, across=across, finals=True)
            return
        steps = self.buffer.sample_windows(3, length, across=across, finals=True)
        own = steps.ids, steps.obs, steps.action, steps.extras
        columns = *own, steps.reward, steps.terminated, steps.truncated, steps.first
        for n in range(3):
            assert as_bytes(map_leaves(lambda array, n=n: array[n], columns)) in windows

    @only_if(lambda self: self.drawable())
    @rule(numbers=st.lists(st.integers(0, 99), min_size=1, max_size=4))
    def sample_at(self, numbers):
        paths = self.some_fields(numbers)
        apart = [p for p in paths if not any(p != q == p[: len(q)] for q in paths)]
        offsets = {path: self.rng.integers(-3, 4, self.rng.integers(1, 4)) for path in apart}
        chunks = self.buffer.sample_at(3, offsets)
        for (name, *keys), moves in offsets.items():
            walks = np.array([[self.model.walk(id, n, False) for n in moves] for id in chunks.ids])
            expected = at(getattr(self.buffer.take(walks[..., 0]), name), keys)
            assert as_bytes(at(getattr(chunks, name), keys)) == as_bytes(expected)
            assert chunks.masks[(name, *keys)].tolist() == walks[..., 1].tolist()

    @rule(size=st.integers(1, 9), shuffle=st.booleans(), adds=st.integers(0, 3))
    def epoch_while_adding(self, size, shuffle, adds):
        began, seen, sizes = {step.id for step in self.model.steps}, [], []
        for batch in self.buffer.epoch(size, shuffle=shuffle, n_step=2, gamma=0.5):
            self.check_transitions(batch, 2, 0.5)
            seen, sizes = seen + batch.ids.tolist(), [*sizes, len(batch)]
            self.add_while_the_others_stall(0, [{}] * adds)
        assert began & {step.id for step in self.model.steps} <= set(seen) <= began
        assert len(set(seen)) == len(seen)
        assert set(sizes[:-1]) <= {size}
        assert shuffle or seen == sorted(seen)

    def new_values(self, count, rewards, keys):
        def values(field):
            return made_up(field, self.rng, (count,))

        fields = self.model.fields["extras"]
        extras = {key: map_leaves(values, fields[key]) for key in keys if key in fields}
        return self.rng.normal(size=count) if rewards else None, extras

    @only_if(lambda self: self.model.next_id)
    @rule(ages=ages, rewards=st.booleans(), keys=st.sets(st.sampled_from(["log_prob", "hidden"])))
    def update(self, ages, rewards, keys):
        ids = [max(self.model.next_id - 1 - age, 0) for age in ages]
        reward, extras = self.new_values(len(ids), rewards, sorted(keys))
        written = self.buffer.update(ids, reward=reward, extras=extras)
        assert written == self.model.update(ids, reward, extras)

    @only_if(lambda self: self.model.steps)
    @rule(fault=st.sampled_from(["id", "reward", "key"]))
    def refused_update(self, fault):
        ids = [self.model.next_id - 1, self.model.next_id - (fault != "id")]
        reward, extras = self.new_values(2, True, ["log_prob"])
        reward[1] *= np.inf if fault == "reward" else 1
        with pytest.raises(ValueError, match=r"never issued|finite|unknown key"):
            self.buffer.update(
                ids, reward=reward, extras=extras | {"x": 1} if fault == "key" else extras
            )

    @only_if(lambda self: isinstance(self.keys, dict | tuple) and self.drawable())
    @rule(
        strategy=st.sampled_from(["future", "final", "episode"]),
        number=st.integers(0, 9),
        goals_end=st.booleans(),
    )
    def relabel_in_hindsight(self, strategy, number, goals_end):
        paths = list(paths_in(self.model.fields["obs"], ()))[1:]
        path, given = paths[number % len(paths)], []

        def reward_fn(achieved, goal):
            given.extend([achieved, goal])
            return np.full(len(leaves(goal)[0]), 99)

        def reaches(achieved, goal):
            both = list(zip(leaves(achieved), leaves(goal), strict=True))
            return np.all([(a == g).reshape(len(g), -1).all(axis=1) for a, g in both], axis=0)

        options = {"strategy": strategy, "share": 0.75, "goal": path, "achieved": path}
        options["terminated_fn"] = reaches if goals_end else None
        batch = hindsight(self.buffer, 8, reward_fn, **options)
        rows = np.flatnonzero(batch.reward == 99)
        assert len(rows) == 6
        self.check_transitions(batch.map(lambda array: np.delete(array, rows, 0)), 1, 0.99)
        picked = batch.map(lambda array: array[rows])
        achieved = stack([at(self.model.step(id).next_obs, path) for id in picked.ids])
        assert as_bytes(tuple(given)) == as_bytes((achieved, at(picked.obs, path)))
        assert as_bytes(at(picked.next_obs, path)) == as_bytes(given[1])
        stored = [self.model.step(id) for id in picked.ids]
        ends = np.array([step.terminated for step in stored])
        if goals_end:
            old_goals = stack([at(step.obs, path) for step in stored])
            ends = reaches(*given) | (ends & ~reaches(achieved, old_goals))
        assert as_bytes((picked.terminated, picked.discount)) == as_bytes(
            (ends, np.float32(0.99 * ~ends))
        )
        for n, id in enumerate(picked.ids):
            episode = self.model.neighbours(id, False)
            start = {"future": episode.index(id), "final": -1, "episode": 0}[strategy]
            goals = [as_bytes(at(self.model.step(each).next_obs, path)) for each in episode[start:]]
            assert as_bytes(map_leaves(lambda array, n=n: array[n], given[1])) in goals

    @only_if(lambda self: self.drawable())
    @rule(first=st.integers(0, 6))
    def mix_with_a_copy(self, first):
        twin = pickle.loads(pickle.dumps(self.buffer))
        models = [self.model, copy.copy(self.model)]
        models[1].steps = [copy.copy(step) for step in self.model.steps]
        mix = Mixture([self.buffer, twin], [first, 6 - first])
        for _ in range(2):
            steps = mix.sample_windows(6, 2, pad=True)
            members, ids = mix.split(steps.ids)
            assert members.tolist() == [[0, 0]] * first + [[1, 1]] * (6 - first)
            drawn = [(number, members[:, 0] == number) for number in np.unique(members)]
            for number, own in drawn:
                check_steps(models[number], steps.map(lambda a, own=own: a[own]), ids[own])
            reward, extras = self.new_values(6, True, ["hidden"])
            assert mix.update(steps.ids[:, 1], reward=reward, extras=extras) == 6
            for number, own in drawn:
                values = map_leaves(lambda array, own=own: array[own], (reward, extras))
                models[number].update(ids[own, 1], *values)

    @rule(
        changes=st.fixed_dictionaries(
            {},
            optional={
                "capacity": st.integers(1, 14) | st.just(70),
                "alpha": st.sampled_from([None, 0, 0.6, 1]),
                "num_envs": st.integers(1, 3),
                "compress": st.booleans(),
            },
        )
    )
    def load_with_other_options(self, changes):
        self.buffer.save(path := Path(self.folder.name, "buffer.npz"))
        self.buffer = ReplayBuffer.load(path, **self.new_place(), **changes)
        assert changes.items() <= spec_of(self.buffer).items()
        self.model.end_episode(None)
        self.model.change(self.buffer.capacity, self.buffer.alpha)
        self.alpha = self.buffer.alpha
        if self.drawable():
            self.sample(9, {"n_step": 1, "gamma": 1}, 1, False)
