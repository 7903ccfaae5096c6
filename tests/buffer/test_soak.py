"""`ReplayBuffer` against a plain list, over the cross product of its options."""

import dataclasses
import itertools
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from replaymem import Field, History, Jpeg, ReplayBuffer, Text
from replaymem._core.store.layout import OLDEST_AGE
from replaymem._options import spec
from replaymem.blocks import spec_of

from ..support.buffer_model import (
    ListBuffer,
    as_bytes,
    leaves,
    made_up,
    map_leaves,
    padding_like,
    stack,
)
from ..support.jpeg import picture, through_jpeg
from ..support.machines import only_if
from ..support.saves import held_save, pieces_of_a_few_rows
from .episode_rules import EpisodeRules, betas

DTYPES = [
    ("float32", None), ("float32", "float16"), ("float64", "float16"), ("float64", "float32"),
    ("uint8", None), ("float32", "uint8"), ("int64", "int16"), ("float16", None), ("bool", None),
    ("complex64", None),
]  # fmt: skip


class Key:
    """One observation array: its field, its stacking, and how to make up values."""

    def __init__(self, frame_shape, dtypes, depth, axis):
        self.frame_shape, self.depth, self.axis = frame_shape, depth, axis
        self.frame_stack = depth
        shape = list(frame_shape)
        shape[axis] *= depth
        self.field = Field(shape, *dtypes)

    def join(self, frames):
        return np.concatenate(frames, self.axis)

    def split(self, obs):
        return np.split(obs, self.depth, self.axis)

    def decoded(self, obs):
        return obs

    def frame(self, rng):
        values = rng.integers(0, 2 if self.field.store.kind == "b" else 256, self.frame_shape)
        if self.field.store.kind == "f":
            values = values + rng.random(self.frame_shape)
        if values.size > 50 and rng.random() < 0.6:  # so that frames compress, to any size
            values.flat[rng.integers(values.size) :] = 0
        return values.astype(self.field.dtype)

    def first(self, rng, padding):
        frame = self.frame(rng)
        pads = {"zeros": np.zeros_like, "repeat": np.copy, "any": lambda _: self.frame(rng)}
        frames = [pads[padding](frame) for _ in range(self.depth - 1)]
        return self.join([*frames, frame])

    def shifted(self, obs, rng):
        frames = self.split(obs)
        frame = self.frame(rng)
        if frame.size > 50 and rng.random() < 0.9:  # so that it is stored as a delta, of any size
            frame = np.where(rng.random(frame.shape) < rng.random() ** 4, frame, frames[-1])
        return self.join([*frames[1:], frame])


class HistoryKey(Key):
    """A flat vector that lies term by term."""

    def __init__(self, terms, dtypes, depth):
        super().__init__((sum(terms),), dtypes, depth, 0)
        self.frame_stack, self.ends = History(depth, terms), np.cumsum(terms)[:-1]

    def join(self, frames):
        return np.concatenate([term.ravel() for term in np.split(np.array(frames), self.ends, 1)])

    def split(self, obs):
        terms = np.split(obs, self.ends * self.depth)
        return list(np.hstack([term.reshape(self.depth, -1) for term in terms]))


class JpegKey(Key):
    """Some of its frames differ by less than JPEG keeps, and some are noise."""

    def __init__(self, frame_shape, quality, depth, axis):
        super().__init__(frame_shape, ("uint8", Jpeg(quality)), depth, axis)

    def decoded(self, obs):
        return self.join([through_jpeg(f, self.field.store.quality) for f in self.split(obs)])

    def frame(self, rng):
        if rng.random() < 0.2:
            return rng.integers(0, 256, self.frame_shape, np.uint8)
        frame = picture(self.frame_shape, rng.integers(4))
        frame.flat[0] += rng.random() < 0.5
        return frame


keys = st.builds(
    Key,
    st.sampled_from([(1,), (3,), (1, 5), (5, 1), (2, 3), (7, 10, 1), (1, 9, 40), (3, 30, 3)]),
    st.sampled_from(DTYPES),
    st.sampled_from([1, 1, 2, 3, 4]),
    st.sampled_from([0, -1]),
)
histories = st.builds(
    HistoryKey,
    st.sampled_from([[2, 1], [1, 1, 1], [3, 9, 5, 70], [7]]),
    st.sampled_from(DTYPES),
    st.sampled_from([1, 2, 3, 5]),
)
jpegs = st.builds(
    JpegKey,
    st.sampled_from([(26, 31), (1, 30, 27), (17, 21, 3), (3, 20, 19), (2, 3)]),
    st.sampled_from([30, 90]),
    st.sampled_from([1, 1, 2, 4]),
    st.sampled_from([0, -1]),
)
keys = st.sampled_from([keys] * 3 + [histories, jpegs]).flatmap(lambda kind: kind)
nested_keys = st.one_of(
    keys,
    st.fixed_dictionaries({"a": keys, "b": keys}),
    st.tuples(keys, st.fixed_dictionaries({"inner": keys})),
)
ACTIONS = [
    Field((), "int64"),
    Field((3,), "float32"),
    {"move": Field((2,), "float32", "float16"), "fire": Field((), "bool")},
]
EXTRAS = [
    {},
    {"log_prob": Field((), "float64"), "hidden": (Field((80,), "float32"),)},
    {"log_prob": Field((), "float32", "uint8"), "hidden": {"cell": Field((2, 3), "float16")}},
    {"log_prob": Field((), "float32"), "hidden": (Text(), {"n": Field((), "uint8"), "t": Text()})},
]
priorities = st.sampled_from([None, None, None, 0, 0.5, 7])
moves = st.fixed_dictionaries(
    {
        "ending": st.sampled_from(
            [(False, False)] * 6 + [(True, False), (False, True), (True, True)]
        ),
        "silent_reset": st.sampled_from([False] * 7 + [True]),
        "jump": st.sampled_from([False] * 4 + [True]),
        "priority": priorities,
    }
)
windows = st.fixed_dictionaries(
    {"n_step": st.sampled_from([1, 2, 3, 50]), "gamma": st.sampled_from([0, 0.5, 0.99, 1])}
)
PLACES = ["private", "shared", "directory"] if sys.platform == "linux" else ["private"]


def option_by_key(nested, name):
    if isinstance(nested, Key):
        return getattr(nested, name)
    items = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return {key: option_by_key(child, name) for key, child in items}


class BufferMachine(EpisodeRules):
    @initialize(
        capacity=st.one_of(st.integers(1, 12), st.just(70)),
        keys=nested_keys,
        action=st.sampled_from(ACTIONS),
        extras=st.sampled_from(EXTRAS),
        num_envs=st.integers(1, 3),
        alpha=st.sampled_from([None, None, 0, 0.6, 1]),
        padding=st.sampled_from(["zeros", "repeat", "any"]),
        seed=st.integers(0, 1000),
        compress=st.booleans(),
        place=st.sampled_from(PLACES),
        summed=st.sets(st.sampled_from(["log_prob", "hidden"])),
    )
    def build(
        self,
        capacity,
        keys,
        action,
        extras,
        num_envs,
        alpha,
        padding,
        seed,
        compress,
        place,
        summed,
    ):
        self.place, self.folder, self.moves = (
            place,
            tempfile.TemporaryDirectory(),
            itertools.count(),
        )
        fields = {
            "obs": map_leaves(lambda key: key.field, keys),
            "action": action,
            "extras": extras,
        }
        self.texts = {key for key, part in extras.items() if Text() in leaves(part)}
        summed = summed - self.texts
        self.buffer = ReplayBuffer(
            capacity,
            **fields,
            num_envs=num_envs,
            frame_stack=option_by_key(keys, "frame_stack"),
            stack_axis=option_by_key(keys, "axis"),
            alpha=alpha,
            seed=seed,
            compress=compress,
            summed=summed & extras.keys(),
            **self.new_place(),
        )
        self.model = ListBuffer(
            capacity, fields, lambda obs: map_leaves(lambda key, o: key.decoded(o), keys, obs)
        )
        self.keys, self.padding, self.alpha = keys, padding, alpha
        self.summed = summed & extras.keys()
        self.rng = np.random.default_rng(seed)
        self.current = {}

    def new_place(self):
        if self.place == "directory":
            return {"directory": Path(self.folder.name, str(next(self.moves)))}
        return {"shared": self.place == "shared"}

    def teardown(self):
        if hasattr(self, "folder"):
            self.buffer.close()
            self.folder.cleanup()

    def act(self, env, ending=(False, False), silent_reset=False, jump=False, priority=None):
        """One step of a made-up environment, as keyword arguments."""

        def first(key):
            return key.first(self.rng, self.padding)

        def following(key, obs):
            return first(key) if jump and self.rng.random() < 0.5 else key.shifted(obs, self.rng)

        def any_value(field):
            return made_up(field, self.rng)

        if silent_reset or env not in self.current:
            self.current[env] = map_leaves(first, self.keys)
        obs = self.current[env]
        next_obs = self.current[env] = map_leaves(following, self.keys, obs)
        if any(ending) and self.rng.random() < 0.7:  # else it goes on, as after a lost life
            del self.current[env]
        given = {} if priority is None or self.alpha is None else {"priority": priority}
        return given | {
            "obs": obs,
            "action": map_leaves(any_value, self.model.fields["action"]),
            "reward": self.rng.normal(),
            "next_obs": next_obs,
            "terminated": ending[0],
            "truncated": ending[1],
            "extras": map_leaves(any_value, self.model.fields["extras"]),
        }

    @rule(env=st.integers(0, 2), moves=st.lists(moves, min_size=1, max_size=14))
    def add_while_the_others_stall(self, env, moves):
        env %= self.buffer.num_envs
        for move in moves:
            step = self.act(env, **move)
            self.buffer.add(**step, env=env)
            self.model.add(**step, env=env)

    def alike(self, steps):
        """Either all have priorities, or none has."""
        if "priority" in steps[0]:
            return [{"priority": 3} | step for step in steps]
        return [{key: step[key] for key in steps[0]} for step in steps]

    @rule(env=st.integers(0, 2), moves=st.lists(moves, min_size=1, max_size=14), some=st.booleans())
    def extend(self, env, moves, some=False):
        env, first = env % self.buffer.num_envs, self.model.next_id
        steps = self.alike([self.act(env, **move) for move in moves])
        steps = [step | {"goes_on": self.rng.random() < 0.7} for step in steps] if some else steps
        ids = self.buffer.extend(**stack(steps), env=env)
        for step in steps:
            self.model.add(**step, env=env)
        assert ids.tolist() == list(range(first, self.model.next_id))

    @rule(order=st.permutations(range(3)), everyone=st.booleans(), moves=st.tuples(*[moves] * 3))
    def add_vector(self, order, everyone, moves):
        count = self.buffer.num_envs
        envs = range(count) if everyone else [env for env in order if env < count][:2]
        steps = self.alike([self.act(env, **moves[env]) for env in envs])
        self.buffer.add_vector(**stack(steps), envs=None if everyone else envs)
        for env, step in zip(envs, steps, strict=True):
            self.model.add(**step, env=env)

    @rule(
        length=st.integers(1, 16), terminated=st.booleans(), jump=st.booleans(), priority=priorities
    )
    def add_episode(self, length, terminated, jump, priority):
        steps = [self.act("episode", jump=jump, priority=priority) for _ in range(length)]
        if has_flags := self.rng.random() < 0.5:
            steps = [s | {"terminated": self.rng.random() < 0.3, "goes_on": True} for s in steps]
        steps[-1].update(terminated=terminated, truncated=not terminated)
        obs, rows = stack([steps[0]["obs"], *[step["next_obs"] for step in steps]]), stack(steps)
        self.buffer.add_episode(
            obs,
            rows["action"],
            rows["reward"],
            rows["terminated"] if has_flags else terminated,
            rows["extras"],
            priority=steps[0].get("priority"),
        )
        for step in steps:
            self.model.add(**step, env="episode")
        self.model.end_episode("episode")

    @rule(env=st.none() | st.integers(0, 2))
    def end_episode(self, env):
        env = None if env is None else env % self.buffer.num_envs
        self.buffer.end_episode(env)
        self.model.end_episode(env)

    @only_if(lambda self: self.drawable())
    @rule(seed=st.integers(0, 2**70))
    def seed(self, seed):
        drawn = []
        for _ in range(2):
            self.buffer.seed(seed)
            drawn.append(self.buffer.sample(9).ids.tolist())
        assert drawn[0] == drawn[1]

    @rule(
        name=st.sampled_from(["obs", "action", "reward", "next_obs", "terminated", "extras"]),
        bad=st.sampled_from([np.zeros((9, 9, 9, 9)), "text", {"wrong": 1}]),
    )
    def refused_add(self, name, bad):
        with pytest.raises(ValueError, match=f"^{name}"):
            self.buffer.add(**{**self.act("refused"), name: bad})

    def drawable(self, length=1):
        return [
            step.id
            for step in self.model.steps
            if step.priority and len(self.model.window(step.id, length)) == length
        ]

    def check_transitions(self, batch, n_step, gamma):
        chosen = [self.model.n_steps(id, n_step) for id in batch.ids]
        for name in ["obs", "action", "next_obs", "terminated", "truncated"]:
            end = 0 if name in ["obs", "action"] else -1
            expected = stack([getattr(window[end], name) for window in chosen])
            assert as_bytes(getattr(batch, name)) == as_bytes(expected), name

        def discounted(*values):
            total = sum(gamma**n * value.astype(np.float64) for n, value in enumerate(values))
            return np.asarray(total).astype(values[0].dtype)

        assert list(batch.extras) == list(self.model.fields["extras"])
        for key, found in batch.extras.items():
            if key in self.summed:
                sums = stack([map_leaves(discounted, *(s.extras[key] for s in w)) for w in chosen])
                for actual, expected in zip(leaves(found), leaves(sums), strict=True):
                    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                    np.testing.assert_allclose(
                        actual, expected, max(np.finfo(actual.dtype).eps, 1e-14)
                    )
            else:
                assert as_bytes(found) == as_bytes(stack([w[0].extras[key] for w in chosen]))
        assert as_bytes(batch.steps) == as_bytes(np.int32([len(window) for window in chosen]))
        rewards = [sum(gamma**n * step.reward for n, step in enumerate(w)) for w in chosen]
        discounts = [0 if window[-1].terminated else gamma ** len(window) for window in chosen]
        np.testing.assert_allclose(batch.reward, rewards, rtol=1e-6, atol=1e-12)
        np.testing.assert_allclose(batch.discount, discounts, rtol=1e-6)

    @rule(size=st.integers(1, 20), window=windows, beta=betas, reuse=st.booleans())
    def sample(self, size, window, beta, reuse):
        if not self.drawable():
            with pytest.raises(ValueError, match="cannot sample"):
                self.buffer.sample(size)
            return
        out = self.buffer.sample(size) if reuse else None
        batch = self.buffer.sample(size, **window, beta=beta, out=out)
        assert set(batch.ids) <= set(self.drawable())
        self.check_transitions(batch, **window)
        np.testing.assert_allclose(
            batch.weight, self.model.weights(batch.ids, self.alpha, beta), 1e-5
        )

    @rule(size=st.integers(1, 9), length=st.integers(1, 6), pad=st.booleans(), beta=betas)
    def sample_sequences(self, size, length, pad, beta):
        starts = self.drawable(1 if pad else length)
        if not starts:
            with pytest.raises(ValueError, match=r"cannot sample|no episode"):
                self.buffer.sample_sequences(size, length, pad)
            return
        clips = self.buffer.sample_sequences(size, length, pad, beta)
        assert set(clips.ids) <= set(starts)
        chosen = [self.model.window(id, length) for id in clips.ids]

        def padded(values, count):
            return stack(values + [map_leaves(padding_like, values[0])] * (count - len(values)))

        obs = [padded([w[0].obs, *[step.next_obs for step in w]], length + 1) for w in chosen]
        assert as_bytes(clips.obs) == as_bytes(stack(obs))
        for name in ["action", "extras", "terminated", "truncated"]:
            expected = stack([padded([getattr(s, name) for s in w], length) for w in chosen])
            assert as_bytes(getattr(clips, name)) == as_bytes(expected), name
        assert clips.reward.tolist() == [
            padded([s.reward for s in w], length).tolist() for w in chosen
        ]
        assert clips.mask.tolist() == [[n < len(w) for n in range(length)] for w in chosen]
        np.testing.assert_allclose(
            clips.weight, self.model.weights(clips.ids, self.alpha, beta), 1e-5
        )

    @only_if(lambda self: self.alpha is not None and self.model.next_id)
    @rule(
        changes=st.lists(
            st.tuples(st.integers(0, 15), st.sampled_from([0, 0, 1e-9, 0.5, 2.5, 1e9]))
        )
    )
    def update_priorities(self, changes):
        ids = [max(self.model.next_id - 1 - age, 0) for age, _ in changes]
        priorities = [priority for _, priority in changes]
        self.buffer.update_priorities(ids, priorities)
        self.model.update_priorities(ids, priorities)

    @only_if(lambda self: self.model.steps)
    @rule(
        offsets=st.lists(st.integers(-20, 20) | st.sampled_from([-(2**63), 2**63 - 1])),
        across=st.booleans(),
    )
    def walk(self, offsets, across):
        ids = self.buffer.ids()
        rows, valid = self.buffer.walk(ids[:, None], offsets, across=across)
        found = np.stack([rows, valid], axis=-1).tolist()
        assert found == [[[*self.model.walk(id, n, across)] for n in offsets] for id in ids]

    def pick_episodes(self):
        """The live steps of about half of them, by their ids."""
        ids = sorted({step.episode for step in self.model.steps})
        picked = [id for id in ids[:-1] if self.rng.random() < 0.5] + ids[-1:]
        return {id: [step for step in self.model.steps if step.episode == id] for id in picked}

    @only_if(lambda self: self.model.steps)
    @rule(window=windows, excludes=st.booleans())
    def sample_from_a_view(self, window, excludes):
        picked = self.pick_episodes()
        view = self.buffer.view(**{"without" if excludes else "episodes": list(picked)})
        rows = [step for step in self.model.steps if (step.episode in picked) != excludes]
        assert view.ids().tolist() == [step.id for step in rows]
        table = self.buffer.episodes()
        sums = [sum(step.reward for step in steps) for steps in picked.values()]
        assert table.returns[np.isin(table.id, list(picked))].tolist() == sums
        if not (drawable := {step.id for step in rows if step.priority}):
            with pytest.raises(ValueError, match="cannot sample"):
                view.sample(9)
            return
        batch = view.sample(9, **window, beta=1)
        assert set(batch.ids) <= drawable
        self.check_transitions(batch, **window)
        np.testing.assert_allclose(batch.weight, self.model.weights(batch.ids, self.alpha, 1), 1e-5)

    @only_if(lambda self: self.model.steps)
    @rule()
    def extend_from_a_view_of_itself(self):
        picked = self.pick_episodes()
        self.buffer.extend_from(self.buffer.view(list(picked)))
        for steps in picked.values():
            for s in steps:
                step = s.given[0], s.action, s.reward, s.given[1], s.terminated, s.truncated
                self.model.add(*step, "episode", s.extras, s.priority, goes_on=True)
            self.model.end_episode("episode")

    @rule()
    def a_pause_refuses_its_own_writes(self):
        with self.buffer.paused(), pytest.raises(RuntimeError, match="has paused it"):
            self.buffer.add(**self.act("refused"))

    @rule()
    def relabel(self):
        self.buffer.relabel(lambda batch: batch.ids - batch.reward.round())
        for step in self.model.steps:
            step.reward = float(step.id - round(step.reward))

    @rule(by_pickle=st.booleans())
    def save_and_load(self, by_pickle):
        if by_pickle:
            loaded = pickle.loads(pickle.dumps(self.buffer))
        else:
            self.buffer.save(Path(self.folder.name, "buffer.npz"))
            loaded = ReplayBuffer.load(Path(self.folder.name, "buffer.npz"), **self.new_place())
        assert (loaded.stats(), loaded.fields) == (self.buffer.stats(), self.model.fields)
        if self.drawable():
            assert loaded.sample(30).ids.tolist() == self.buffer.sample(30).ids.tolist()
        self.buffer = loaded
        self.model.end_episode(None)

    @rule(goes_on_from_it=st.booleans())
    def save_incrementally(self, goes_on_from_it):
        with pieces_of_a_few_rows():
            self.buffer.save(folder := Path(self.folder.name, "increments"), incremental=True)
        loaded = ReplayBuffer.load(folder, **self.new_place())
        assert loaded._capture() == pickle.loads(pickle.dumps(self.buffer))._capture()
        if goes_on_from_it:
            self.buffer = loaded
            self.model.end_episode(None)

    @rule(moves=st.lists(moves, max_size=14), clears=st.booleans(), incremental=st.booleans())
    def change_during_a_save(self, moves, clears, incremental):
        before, ids = pickle.loads(pickle.dumps(self.buffer)), self.buffer.ids()
        path = Path(self.folder.name, "increments" if incremental else "during.npz")
        with held_save(self.buffer, path, incremental) as go_on:
            for _ in range(2):
                self.relabel()
                self.overwrite_every_row(but=self.texts)  # an update of those waits for the save
                if self.alpha is not None and len(ids):
                    self.update_priorities([(age, self.rng.random()) for age in range(len(ids))])
            room = self.buffer.capacity - len(ids)
            self.add_while_the_others_stall(0, moves[:room])
            go_on()
            self.overwrite_every_row()
            self.add_while_the_others_stall(0, moves[room:])
            if clears:
                self.clear()
        assert pickle.dumps(ReplayBuffer.load(path)) == pickle.dumps(before)

    def overwrite_every_row(self, but=()):
        keys = [key for key in self.model.fields["extras"] if key not in but]
        ids = self.buffer.ids()
        extras = self.new_values(len(ids), False, keys)[1]
        assert self.buffer.update(ids, extras=extras) == self.model.update(ids, None, extras)

    @only_if(lambda self: self.buffer.shared)
    @rule(leave_first=st.booleans())
    def attach(self, leave_first):
        handle = self.buffer.handle()
        if leave_first and self.place == "directory":
            self.buffer.close()
        self.buffer = ReplayBuffer.attach(handle)

    @rule()
    def rebuilding_finds_the_same_slots_in_use(self):
        before = self.buffer.nbytes
        self.buffer._engine.rebuild()
        assert self.buffer.nbytes == before

    @only_if(lambda self: self.model.next_id % 4 == 3)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.model.clear()

    @invariant()
    def holds_what_the_list_holds(self):
        assert self.buffer.ids().tolist() == [step.id for step in self.model.steps]
        stats = self.buffer.stats()
        assert len(self.buffer) == stats["size"] == len(self.model.steps)
        assert stats["stale_updates"] == self.model.stale_updates
        assert stats.get("max_priority", 1) == self.model.max_priority
        priorities = [step.priority for step in self.model.steps]
        assert self.buffer.priorities(self.buffer.ids()).tolist() == priorities
        for n_step in [1, 4] if self.model.steps else []:
            self.check_transitions(self.buffer.get(self.buffer.ids(), n_step, 0.5), n_step, 0.5)

    @rule(skips=st.booleans())
    def bring_a_copy_up_to_date(self, skips):
        """By the blocks since its last mark. It may have fallen behind by more than a lap."""
        if getattr(self, "followed", None) is not self.buffer:
            options = spec.arguments(spec_of(self.buffer))
            options["num_envs"] = max(options["num_envs"], spec_of(self.buffer)["past_envs"])
            self.followed, self.follower, self.mark = self.buffer, ReplayBuffer(**options), None
        for _ in range(2):
            self.mark = self.buffer._export(
                lambda export: self.follower._import(export) or export.mark, self.mark
            )
            found, expected = (
                (each.take(ids := each.ids()).as_dict(), each.priorities(ids), each.walk(ids, 2))
                for each in [self.follower, self.buffer]
            )
            assert as_bytes(found) == as_bytes(expected)
            assert self.follower.stats() == self.buffer.stats()
            if self.drawable():
                assert self.follower.sample(9).ids.tolist() == self.buffer.sample(9).ids.tolist()
            self.add_while_the_others_stall(int(skips), [{}] * 3)

    @invariant()
    def knows_where_each_row_lies(self):
        where = self.buffer.locate(self.buffer.ids())
        found = zip(*(array.tolist() for array in dataclasses.astuple(where)), strict=True)
        assert list(found) == [self.model.locate(step.id) for step in self.model.steps]

    @invariant()
    def stores_each_frame_once(self):
        steps = self.model.steps
        starts = len(steps) - sum(step.following is not None for step in steps)
        where = self.buffer.locate(self.buffer.ids())
        cut = np.count_nonzero((where.before == 0) & (where.step > 0))
        for index, key in enumerate(leaves(self.keys)):
            expected = starts * key.depth
            for step in steps:
                old, new = (tuple(key.split(leaves(obs)[index])) for obs in step.given)
                expected += 1 if as_bytes(old[1:]) == as_bytes(new[:-1]) else key.depth
            used = self.buffer._engine.usage()[1]
            bases = OLDEST_AGE * cut * (f"chunks_{index}" in used)  # what live deltas still need
            assert expected <= used[f"frames_{index}"] <= expected + bases

    @invariant()
    def stores_each_text_once(self):
        values = [leaf for step in self.model.steps for leaf in leaves(step.extras)]
        texts = {leaf.item() for leaf in values if leaf.dtype == object}
        chunks = sum(-(-len(text.encode(errors="surrogatepass")) // 32) for text in texts)
        used = self.buffer._engine.usage()[1]
        assert (used.get("texts", 0), used.get("text_chunks", 0)) == (len(texts), chunks)


TestBufferMachine = pytest.mark.hypothesis(BufferMachine.TestCase)


@pytest.mark.parametrize(
    ("dtypes", "depth", "axis"), list(itertools.product(DTYPES, [1, 2, 3, 4], [0, -1, "terms"]))
)
def test_every_dtype_with_every_stacking(dtypes, depth, axis):
    """The machine's pairs of options are random; these must all be met."""
    for frame_shape, compress in [((6, 1), False), ((2, 37, 3), False), ((3, 37, 3), True)]:
        if axis == "terms":
            key = HistoryKey([*frame_shape, 17, 9, 5], dtypes, depth)
        else:
            key = Key(frame_shape, dtypes, depth, axis)
        go_through(key, compress)


@pytest.mark.parametrize(
    ("depth", "axis", "place"), list(itertools.product([1, 4], [0, -1], PLACES))
)
def test_jpeg_with_every_stacking_in_every_place(depth, axis, place):
    go_through(JpegKey((17, 21, 3), 80, depth, axis), False, place)


def go_through(key, compress, place="private"):
    machine = BufferMachine()
    machine.build(9, key, ACTIONS[2], EXTRAS[1], 2, 0.6, "zeros", 0, compress, place, set())
    for turn in range(4):
        machine.add_while_the_others_stall(turn, [{}, {"jump": True}, {}, {}])
        machine.sample_sequences(5, 3, pad=turn % 2, beta=1)
        machine.sample_windows((5, 2, 3), True, True, None, 1)
        if turn > 1 and compress:
            machine.save_incrementally(goes_on_from_it=False)
    machine.save_and_load(by_pickle=True)
    machine.load_with_other_options({"capacity": 6, "compress": key.depth % 2 == 0})
    machine.holds_what_the_list_holds()
    machine.stores_each_frame_once()
    machine.teardown()
