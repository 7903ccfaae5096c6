"""A state machine that gives a `DeviceBuffer` and a host buffer the same steps, and compares."""

import copy
import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from replaymem import Field, History, ReplayBuffer, Rollout
from replaymem._util.nested import map_arrays

from ..support.helpers import assert_identical
from ..support.machines import only_if

ACTION = Field((2,), "int64", store="int8")
EXTRAS = {"cost": Field((2,), "float32"), "marks": (Field((), "bool"), Field((0,), "uint8"))}
LAYOUTS = [  # each key's field, frame_stack and stack_axis
    {"x": (Field((3,), "float32"), 1, 0)},
    {"x": (Field((), "float32", store="float16"), 1, 0), "y": (Field((2,), "uint16"), 1, 0)},
    {"x": (Field((6,), "float32"), History(3), 0), "y": (Field((1,), "complex128"), 1, 0)},
    {"x": (Field((9,), "float64"), History(3, [2, 1]), 0), "y": (Field((2, 2), "uint8"), 2, 0)},
    {"x": (Field((2, 4), "int32", store="int16"), 2, -1)},
]
GAMMA, BETA, ALPHA = 0.9, 0.7, 0.5
seeds, chances = st.integers(0, 2**16), st.sampled_from([0, 0, 0.1, 0.5, 1])


@dataclasses.dataclass(eq=False)
class Row:
    host_id: int
    id: int
    starts: bool
    jumps: dict  # by key, whether next_obs is no shift of obs


def on_host(value):
    return map_arrays(lambda tensor: None if tensor is None else tensor.numpy(force=True), value)


def assert_same(ours, theirs, but=("ids", "weight")):
    ours, theirs = ours.as_dict(), theirs.as_dict()
    for name in ours.keys() - set(but):
        map_arrays(assert_identical_or_none, on_host(ours[name]), theirs[name])


def assert_identical_or_none(ours, theirs):
    if ours is not None or theirs is not None:
        assert_identical(ours, theirs)


def shifted(state, fresh, stack, axis):
    """Without its oldest frame, and with the newest of `fresh`."""
    if isinstance(stack, History) and stack.terms:
        cuts = np.cumsum([stack.length * size for size in stack.terms])[:-1]
        terms = zip(np.split(state, cuts), np.split(fresh, cuts), strict=True)
        return np.concatenate([shifted(*pair, stack.length, 0) for pair in terms])
    if (depth := getattr(stack, "length", stack)) == 1:
        return fresh
    old, new = (np.split(each, depth, axis) for each in (state, fresh))
    return np.concatenate([*old[1:], new[-1]], axis)


class DeviceMachine(RuleBasedStateMachine):
    """The host buffer is so large that it evicts nothing. `lines` are what the device must hold."""

    def __init__(self, torch, kind, device, folder):
        super().__init__()
        self.torch, self.kind, self.device, self.path = torch, kind, device, folder / "saved.npz"

    @initialize(
        layout=st.sampled_from(LAYOUTS),
        envs=st.integers(1, 3),
        length=st.sampled_from([1, 2, 5, 12]),
        alpha=st.sampled_from([None, ALPHA]),
    )
    def build(self, layout, envs, length, alpha):
        self.layout, self.envs, self.length = layout, envs, length
        obs, stacks, axes = ({key: part[n] for key, part in layout.items()} for n in range(3))
        options = {"extras": EXTRAS, "num_envs": envs, "frame_stack": stacks, "stack_axis": axes}
        options |= {"alpha": alpha, "summed": ["cost"], "seed": 0}
        self.ours = self.kind(envs * length, obs, ACTION, device=self.device, **options)
        self.host = ReplayBuffer(10_000, obs, ACTION, **options)
        self.random, self.lines, self.issued = (
            np.random.default_rng(0),
            [[] for _ in range(envs)],
            [],
        )
        self.states = [self.fresh(obs) for _ in range(envs)]
        self.start_rollouts()

    def start_rollouts(self):
        obs = self.stacked(self.states)
        self.rollouts = Rollout(self.ours, self.sent(obs)), Rollout(self.host, obs)

    def fresh(self, fields):
        def values(field):
            return np.asarray(self.random.integers(0, 100, field.shape)).astype(field.dtype)

        return map_arrays(values, fields)

    def following(self, state, jumps):
        new = self.fresh(self.host.fields["obs"])
        for key, (_, stack, axis) in self.layout.items():
            if self.random.random() >= jumps:
                new[key] = shifted(state[key], new[key], stack, axis)
        return new

    def stacked(self, values):
        return map_arrays(lambda *rows: np.stack(rows), *values)

    def sent(self, value):
        return map_arrays(lambda array: self.torch.tensor(array, device=self.device), value)

    def others(self, count, ends):
        """An action, a reward, the two flags and the extras of so many environments."""
        action, extras = (
            self.stacked([self.fresh(fields) for _ in range(count)]) for fields in (ACTION, EXTRAS)
        )
        flags = self.random.random((2, count)) < ends * 0.7
        return action, self.random.normal(size=count).astype(np.float32), *flags, extras

    def note_new_rows(self, first):
        """Each ring keeps as many of its newest rows as it has room for, and no more."""
        ids = self.host.ids()
        ids = ids[ids >= first]
        where, steps = self.host.locate(ids), self.host.take(ids)
        fresh = set(self.ours.ids().tolist()) - {row.id for row in self.issued}
        assert len(fresh) == len(ids)
        by_env = {int(self.ours.locate([id]).env): id for id in fresh}
        for index, env in enumerate(where.env.tolist()):
            jumps = {}
            for key, (_, stack, axis) in self.layout.items():
                obs, next_obs = steps.obs[key][index], steps.next_obs[key][index]
                jumps[key] = (shifted(obs, next_obs, stack, axis) != next_obs).any()
            self.issued.append(Row(int(ids[index]), by_env[env], steps.first[index], jumps))
            line = self.lines[env]
            line.append(self.issued[-1])
            while not self.fits(line):
                line.pop(0)

    def fits(self, line):
        rings = self.ours._rings
        for key, column in zip(self.layout, rings.frames, strict=True):
            episodes = 1 + sum(row.starts for row in line[1:])
            frames = sum(column.depth if row.jumps[key] else 1 for row in line)
            if frames + episodes * column.depth > rings.reels[column.reel].slots:
                return False
        return len(line) <= self.length

    @rule(seed=seeds, count=st.integers(1, 6), ends=chances, jumps=chances, mishaps=chances)
    def add(self, seed, count, ends, jumps, mishaps):
        """A mishap is a silent reset, a skipped step, a bad reward or a value that overflows."""
        self.random = random = np.random.default_rng(seed)
        for _ in range(count):
            envs = random.permutation(self.envs)[: random.integers(1, self.envs + 1)]
            envs = np.arange(self.envs) if (of_all := seed % 3) else envs
            mishap = random.integers(1, 5, len(envs)) * (random.random(len(envs)) < mishaps / 2)
            for env in envs[mishap == 1]:
                self.states[env] = self.fresh(self.host.fields["obs"])
            obs = self.stacked([self.states[env] for env in envs])
            for env in envs:
                self.states[env] = self.following(self.states[env], jumps)
            action, reward, terminated, truncated, extras = self.others(len(envs), ends)
            reward[mishap == 3], action[mishap == 4, 0] = np.nan, 300
            next_obs = self.stacked([self.states[env] for env in envs])
            values = obs, action, reward, next_obs, terminated, truncated, envs, extras
            priority = random.integers(0, 5, len(envs)) / np.float32(2)
            options = (
                {"priority": priority.astype(np.float32)} if self.ours.alpha and seed % 2 else {}
            )
            first, sent = self.host.stats()["added"], list(self.sent(values))
            sent[6] = None if of_all else sent[6]
            self.ours.add_vector(*sent, skip=self.sent(mishap == 2), **self.sent(options))
            kept, options = map_arrays(lambda a, kept=mishap < 2: a[kept], (values, options))
            self.host.add_vector(*kept, **options)
            for env in envs[mishap >= 2]:
                self.host.end_episode(env)
            self.note_new_rows(first)
        self.rollouts = None

    @rule(seed=seeds, count=st.integers(1, 6), ends=chances, has_finals=st.booleans())
    def roll_out(self, seed, count, ends, has_finals):
        self.random = np.random.default_rng(seed)
        if self.rollouts is None:
            self.start_rollouts()
        for _ in range(count):
            action, reward, terminated, truncated, extras = self.others(self.envs, ends)
            finals = [self.following(state, 0) for state in self.states]
            self.states = [
                self.fresh(self.host.fields["obs"]) if ended else final
                for final, ended in zip(finals, terminated | truncated, strict=True)
            ]
            values = action, reward, self.stacked(self.states), terminated, truncated
            options = {"extras": extras} | (
                {"final_obs": self.stacked(finals)} if has_finals else {}
            )
            first = self.host.stats()["added"]
            self.rollouts[0].step(*self.sent(values), **self.sent(options))
            self.rollouts[1].step(*values, **options)
            self.note_new_rows(first)

    @rule(env=st.none() | st.integers(0, 2))
    def end_episode(self, env):
        for buffer in self.ours, self.host:
            buffer.end_episode(env and env % self.envs)

    @rule(really=st.integers(0, 3))
    def clear(self, really):
        for buffer in (self.ours, self.host) if really == 3 else ():
            buffer.clear()
            self.lines = [[] for _ in self.lines]

    @property
    def live(self):
        return list(itertools.chain(*self.lines))

    def ids_of(self, rows):
        return self.sent(np.int64([row.id for row in rows])), np.int64([r.host_id for r in rows])

    def for_host(self, ids):
        by_id = {row.id: row.host_id for row in self.live}
        return np.vectorize(by_id.__getitem__, [np.int64])(on_host(ids))

    def host_walk(self, ids, offsets, across=False):
        """The host's walk, stopped at the oldest row that the device holds."""
        ranks = {row.host_id: rank for line in self.lines for rank, row in enumerate(line)}
        stopped = np.maximum(offsets, -np.vectorize(ranks.__getitem__, [np.int64])(ids))
        rows, valid = self.host.walk(ids, stopped, across=across)
        return rows, valid & (stopped == offsets)

    def has_episodes(self):
        """The host refuses to read episodes once nearly all adds are silent resets."""
        return self.host.stats()["silent_resets"] < 90

    @invariant()
    def it_holds_just_those_rows(self):
        ids, host_ids = self.ids_of(self.live)
        assert sorted(self.ours.ids().tolist()) == sorted(ids.tolist())
        assert_same(self.ours.take(ids), self.host.take(host_ids))
        assert_identical(
            on_host(self.ours.priorities(ids)), np.float32(self.host.priorities(host_ids))
        )
        ours, theirs = self.ours.stats(), self.host.stats()
        assert ours["size"] == len(self.ours) == len(ids)
        for name in ["added", "silent_resets", "max_priority"]:
            assert ours.get(name) == theirs.get(name)

    @only_if(lambda self: self.live and self.has_episodes())
    @rule(n_step=st.integers(1, 6), across=st.booleans())
    def read(self, n_step, across):
        ids, host_ids = self.ids_of(self.live)
        assert_same(self.ours.get(ids, n_step, GAMMA), self.host.get(host_ids, n_step, GAMMA))
        fields = [("obs", "x"), "reward", ("extras", "marks", 0)]
        assert_same(self.ours.take(ids, fields), self.host.take(host_ids, fields))
        where = self.ours.locate(ids)
        assert_same(where, self.host.locate(host_ids), but=["episode", "before"])
        firsts = {row.host_id: row.id for row in self.issued}
        assert where.episode.tolist() == [firsts[id] for id in self.host.locate(host_ids).episode]
        offsets = np.arange(-14, 15)
        rows, valid = self.ours.walk(ids[:, None], offsets, across=across)
        expected = self.host_walk(host_ids[:, None], offsets, across)
        map_arrays(assert_identical, (self.for_host(rows), on_host(valid)), expected)
        _, valid = self.host_walk(host_ids[:, None], offsets[:14])
        assert where.before.tolist() == valid.sum(1).tolist()

    def drawable(self, after=0, across=False):
        _, ids = self.ids_of(self.live)
        return ids[self.host.walk(ids, after, across=across)[1] & (self.host.priorities(ids) > 0)]

    def check_draw(self, ids, weight, after=0, across=False):
        ids = self.for_host(ids)
        assert np.isin(ids, self.drawable(after, across)).all()
        masses = self.host.priorities(ids) ** ALPHA
        expected = (masses.min(-1, keepdims=True) / masses) ** BETA
        np.testing.assert_allclose(on_host(weight), expected, rtol=1e-5)
        return ids

    @only_if(lambda self: self.issued and self.has_episodes())
    @rule(n_step=st.integers(1, 4))
    def sample(self, n_step):
        try:
            batch = self.ours.sample((3, 200), n_step, GAMMA, BETA)
        except ValueError:
            assert not self.live  # and it was loaded since
            return
        if not len(self.drawable()):
            assert (batch.ids == -1).all()
            assert not any(part.any() for part in [batch.weight, batch.obs["x"], batch.discount])
            return
        ids = self.check_draw(batch.ids, batch.weight).ravel()
        assert_same(batch.map(lambda t: t.flatten(0, 1)), self.host.get(ids, n_step, GAMMA))

    @only_if(lambda self: self.has_episodes() and len(self.drawable()))
    @rule(
        length=st.integers(1, 4), before=st.integers(0, 2), across=st.booleans(), pad=st.booleans()
    )
    def sample_windows(self, length, before, across, pad):
        options = {"before": before, "across": across, "pad": pad, "beta": BETA}
        if not len(self.drawable(after := 0 if pad else length - 1, across)):
            with pytest.raises(ValueError, match="consecutive steps"):
                self.ours.sample_windows(9, length, **options)
            return
        steps = self.ours.sample_windows(9, length, **options)
        ids = self.check_draw(steps.ids[:, before], steps.weight, after, across)
        rows, valid = self.host_walk(ids[:, None], np.arange(-before, length), across)
        assert_same(steps, self.host.take(rows, mask=valid))

    @only_if(lambda self: self.live)
    @rule(seed=seeds)
    def update(self, seed):
        self.random = np.random.default_rng(seed)
        rows = self.random.choice(self.live + self.issued[-9:], 6).tolist()
        (ids, host_ids), is_live = self.ids_of(rows), np.array([row in self.live for row in rows])
        _, reward, _, _, extras = self.others(6, 0)
        values = {"reward": reward, "extras": {"cost": extras["cost"]}}
        assert self.ours.update(ids, **self.sent(values)) == is_live.sum()
        self.host.update(host_ids[is_live], **map_arrays(lambda array: array[is_live], values))
        if self.ours.alpha is not None:
            priorities = np.float32(self.random.integers(0, 9, 6) / 4)
            self.ours.update_priorities(ids, self.sent(priorities))
            # Of an id's entries, only the last counts towards the largest priority.
            last = dict(zip(host_ids[is_live].tolist(), priorities[is_live], strict=True))
            self.host.update_priorities(list(last), list(last.values()))

    @only_if(lambda self: self.has_episodes())
    @rule(how=st.sampled_from(["wait", "background", "copy"]))
    def save_and_load(self, how):
        """It goes on as the buffer that was loaded."""
        saving = self.ours.save(self.path, wait=how != "background")
        assert saving is None or saving.result() is None
        self.check_copy(on_the_host := ReplayBuffer.load(self.path))
        on_the_host.save(other := self.path.with_name("host.npz"))
        self.check_copy(self.kind.load(other, self.device))
        loaded = (
            copy.deepcopy(self.ours) if how == "copy" else self.kind.load(self.path, self.device)
        )
        assert loaded.stats() == self.ours.stats()
        if self.live:
            assert loaded.sample(9).ids.tolist() == self.ours.sample(9).ids.tolist()
        self.ours, self.rollouts = loaded, None
        self.host.end_episode()

    def check_copy(self, copy):
        """Its ids are its own, so rows are matched by their places in their environments."""

        def by_env(buffer):
            ids = np.int64(buffer.ids().tolist())
            ids = ids[np.argsort(buffer.locate(ids).env.tolist(), kind="stable")]
            reads = buffer.get(ids, 3, GAMMA), buffer.take(ids), buffer.locate(ids)
            return *reads, buffer.priorities(ids).tolist()

        *ours, priorities = by_env(self.ours)
        *theirs, their_priorities = by_env(copy)
        assert priorities == their_priorities
        for one, other in zip(ours, theirs, strict=True):
            other = other if isinstance(copy, ReplayBuffer) else other.map(on_host)
            assert_same(one, other, but=["ids", "episode", "open"])


@pytest.mark.filterwarnings("ignore:.*a DeviceBuffer", "ignore:the capacity grows")
@pytest.mark.parametrize("examples", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_it_gives_what_a_host_buffer_does(torch, kind, device, tmp_path, examples):
    seeded = settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate])
    run_state_machine_as_test(lambda: DeviceMachine(torch, kind, device, tmp_path), settings=seeded)
