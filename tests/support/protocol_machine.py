"""One state machine for every `Replay`. But for adding, it calls only what the protocol has."""

import copy
import dataclasses
import itertools
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from replaymem import Field, ReplayBuffer, hindsight

from .helpers import assert_identical
from .machines import only_if

NUMBER = Field((), "float32")
FIELDS = {"at": NUMBER, "goal": NUMBER}, Field((), "int64")
OPTIONS = {"extras": {"cost": NUMBER, "note": NUMBER}, "summed": ["cost"], "seed": 0}
CAPACITY, ALPHA, GAMMA, BETA = 7, 0.5, 0.5, 0.7
NEVER_ISSUED = 10**6

picks = st.lists(st.integers(0, 99), max_size=4)
sizes, reaches = st.integers(0, 9), st.integers(1, 4)
offset_lists = st.lists(st.integers(-4, 4), min_size=1, max_size=3)
fives = st.sampled_from([5, 5, (2, 5)])


class Lane(NamedTuple):
    """An environment that adds to `writer`. Its rows lie in the ring numbered `ring`."""

    writer: Any
    env: int
    ring: int = 0


class Subject(NamedTuple):
    replay: Any
    lanes: list[Lane]
    is_mixed: bool = False  # each ring then has its own share, weights and largest priority
    on_device: bool = False  # each lane then has CAPACITY rows, and priorities are float32


@dataclasses.dataclass(eq=False)
class Row:
    """Its action numbers it among all rows. It leads from the state `at` to the next number."""

    lane: Lane
    action: int
    at: int
    terminated: bool
    truncated: bool
    priority: float
    reward: float
    cost: float
    id: int = -1
    episode: int = -1
    step: int = 0


def column(rows, name, dtype):
    return np.vectorize(lambda row: getattr(row, name), [dtype])(np.array(rows, object))


def as_step(row, is_final, arrived, is_valid):
    """What a window with final steps has at one place."""
    own = [-1, row.at + 1, 0, 0] if is_final else [row.id, row.at, row.action, row.cost]
    arriving = [arrived.reward, arrived.terminated, arrived.truncated] if arrived else [0, 0, 0]
    return [*own, *arriving, not arrived, is_valid]


def each_batch(batches, shape):
    """There are none if the draw was refused."""
    if batches is None:
        return []
    assert batches.weight.shape == np.empty(shape).shape
    return [batches.map(itemgetter(at)) for at in np.ndindex(batches.weight.shape[:-1])]


class ProtocolMachine(RuleBasedStateMachine):
    def __init__(self, subject):
        super().__init__()
        self.replay, self.lanes, self.is_mixed, self.on_device = subject
        self.issued, self.live, self.largest = [], [], {}
        self.views, self.hidden = [], []  # the second has the live rows that a view leaves out
        self.replay.seed(0)

    def group(self, lane):
        return lane.ring if self.is_mixed else 0

    def line(self, row, across=False):
        same = (other for other in self.live + self.hidden if other.lane is row.lane)
        runs = itertools.groupby(sorted(same, key=attrgetter("action")), self.hidden.__contains__)
        run = next(rows for rows in (list(rows) for _, rows in runs) if row in rows)
        return [other for other in run if across or other.episode == row.episode]

    def reach(self, row, offset, across=False):
        line = self.line(row, across)
        place = line.index(row) + offset
        return line[min(max(place, 0), len(line) - 1)], 0 <= place < len(line)

    def picked(self, numbers, rows):
        chosen = [rows[number % len(rows)] for number in numbers]
        return chosen, column(chosen, "id", np.int64)

    def named(self, ids):
        by_id = {row.id: row for row in self.live}
        return [by_id[id] for id in ids.tolist()]

    @rule(lane=st.integers(0, 9), ends=st.lists(st.integers(0, 7), min_size=1, max_size=5))
    def add(self, lane, ends):
        lane = self.lanes[lane % len(self.lanes)]
        for end in ends:
            number, priority = len(self.issued), self.largest.get(self.group(lane), 1)
            row = Row(lane, number, 100 * number, end == 6, end == 7, priority, number, -number)
            last = next((other for other in self.live[::-1] if other.lane is lane), None)
            if goes_on := last and not (last.terminated or last.truncated):
                row.at, row.step = last.at + 1, last.step + 1
            obs, next_obs = ({"at": row.at + step, "goal": -1} for step in range(2))
            flags, extras = (row.terminated, row.truncated), {"cost": row.cost, "note": number}
            lane.writer.add(obs, number, row.reward, next_obs, *flags, lane.env, extras)
            (row.id,) = set(self.replay.ids().tolist()) - {other.id for other in self.issued}
            row.episode = last.episode if goes_on else row.id
            self.issued.append(row)
            self.live.append(row)
            ring = [r for r in self.live if r.lane.ring == lane.ring]
            for evicted in (self.line(row, across=True) if self.on_device else ring)[:-CAPACITY]:
                self.live.remove(evicted)

    @invariant()
    def it_holds_the_live_rows(self):
        ids = self.replay.ids()
        assert sorted(ids.tolist()) == sorted(row.id for row in self.live)
        assert len(self.replay) == self.replay.stats()["size"] == len(ids)
        self.check_steps(self.replay.take(ids), self.named(ids))
        assert_identical(self.replay.priorities(ids), column(self.named(ids), "priority", float))

    def check_steps(self, steps, rows):
        self.check_starts(steps, rows)
        self.check_ends(steps, rows)
        assert_identical(steps.reward, column(rows, "reward", np.float32))
        assert_identical(steps.extras["cost"], column(rows, "cost", np.float32))
        assert_identical(steps.first, column(rows, "step", int) == 0)

    def check_starts(self, batch, rows):
        assert_identical(batch.ids, column(rows, "id", np.int64))
        assert_identical(batch.obs["at"], column(rows, "at", np.float32))
        assert_identical(batch.action, column(rows, "action", np.int64))
        assert_identical(batch.extras["note"], column(rows, "action", np.float32))

    def check_ends(self, batch, rows):
        assert_identical(batch.next_obs["at"], column(rows, "at", np.float32) + 1)
        assert_identical(batch.terminated, column(rows, "terminated", bool))
        assert_identical(batch.truncated, column(rows, "truncated", bool))

    def check_transitions(self, batch, rows, n_step):
        lines = [self.line(row) for row in rows]
        windows = [line[line.index(row) :][:n_step] for row, line in zip(rows, lines, strict=True)]
        self.check_starts(batch, rows)
        self.check_ends(batch, [window[-1] for window in windows])
        for found, name in [(batch.reward, "reward"), (batch.extras["cost"], "cost")]:
            sums = [column(w, name, float) @ GAMMA ** np.arange(len(w)) for w in windows]
            assert_identical(found, np.float32(sums))
        assert_identical(batch.steps, np.int32([len(window) for window in windows]))
        discounts = [0 if window[-1].terminated else GAMMA ** len(window) for window in windows]
        assert_identical(batch.discount, np.float32(discounts))

    def check_draw(self, ids, weight, size, after=0, across=False):
        rows = self.named(ids)
        assert len(rows) == size
        assert all(self.reach(row, after, across)[1] for row in rows)
        expected = []
        for row in rows:
            alike = [other for other in rows if self.group(other.lane) == self.group(row.lane)]
            expected.append((min(other.priority for other in alike) / row.priority) ** ALPHA)
        assert weight.dtype == np.float32
        np.testing.assert_allclose(weight, np.power(expected, BETA), rtol=1e-6)
        return rows

    def drawn(self, draw, after, across=False):
        """None if it is rightly refused. A mixture refuses when a member that it asks does."""
        able = {self.group(row.lane) for row in self.live if self.reach(row, after, across)[1]}
        try:
            batch = draw()
        except ValueError:
            assert not able or able != {self.group(row.lane) for row in self.live}
            return None
        assert able
        return batch

    @only_if(lambda self: self.live)
    @rule(numbers=picks, n_step=reaches)
    def get(self, numbers, n_step):
        rows, ids = self.picked(numbers, self.live)
        self.check_transitions(batch := self.replay.get(ids, n_step, GAMMA), rows, n_step)
        assert_identical(batch.weight, np.ones(len(rows), np.float32))

    @only_if(lambda self: self.live)
    @rule(numbers=picks, across=st.booleans())
    def locate_and_walk(self, numbers, across):
        rows, ids = self.picked(numbers, self.live)
        where, lines = self.replay.locate(ids), [self.line(row) for row in rows]
        assert where.env.tolist() == [row.lane.env for row in rows]
        assert_identical(where.episode, column(rows, "episode", np.int64))
        assert_identical(where.step, column(rows, "step", np.int64))
        assert where.before.tolist() == list(map(list.index, lines, rows))
        assert (where.before + where.after + 1).tolist() == list(map(len, lines))
        assert where.open.tolist() == [not (e.terminated or e.truncated) for *_, e in lines]
        reached, valid = self.replay.walk(ids[:, None], range(-3, 4), across=across)
        expected = [[self.reach(row, offset, across) for offset in range(-3, 4)] for row in rows]
        assert reached.tolist() == [[row.id for row, _ in walk] for walk in expected]
        assert valid.tolist() == [[is_valid for _, is_valid in walk] for walk in expected]
        some = self.replay.take(reached, [("obs", "at")], mask=valid)
        assert (list(some.obs), some.action, some.mask.tolist()) == (["at"], None, valid.tolist())

    @rule(size=sizes, n_step=reaches)
    def sample(self, size, n_step):
        batch = self.drawn(lambda: self.replay.sample(size + 1, n_step, GAMMA, BETA), 0)
        if batch is not None:
            self.check_transitions(
                batch, self.check_draw(batch.ids, batch.weight, size + 1), n_step
            )

    @rule(shape=st.sampled_from([(3,), (1, 2), (3, 5), (2, 2, 3)]), n_step=reaches)
    def sample_several_batches(self, shape, n_step):
        batches = self.drawn(lambda: self.replay.sample(shape, n_step, GAMMA, BETA), 0)
        for batch in each_batch(batches, shape):
            rows = self.check_draw(batch.ids, batch.weight, shape[-1])
            self.check_transitions(batch, rows, n_step)

    @rule(size=reaches, after=st.integers(0, 3), across=st.booleans())
    def sample_ids_twice_from_one_seed(self, size, after, across):
        def draw():
            self.replay.seed(size)
            return self.replay.sample_ids(size, after=after, across=across, beta=BETA)

        if drawn := self.drawn(draw, after, across):
            self.check_draw(*drawn, size, after, across)
            assert_identical(draw()[0], drawn[0])

    @rule(
        size=fives,
        length=reaches,
        before=st.integers(0, 2),
        across=st.booleans(),
        pad=st.booleans(),
    )
    def sample_windows(self, size, length, before, across, pad):
        options = {"before": before, "across": across, "pad": pad, "beta": BETA}
        after, offsets = 0 if pad else length - 1, range(-before, length)
        drawn = self.drawn(
            lambda: self.replay.sample_windows(size, length, **options), after, across
        )
        for steps in each_batch(drawn, size):
            rows = self.check_draw(steps.ids[:, before], steps.weight, 5, after, across)
            windows = [[self.reach(row, offset, across) for offset in offsets] for row in rows]
            self.check_steps(steps, [[row for row, _ in window] for window in windows])
            assert steps.mask.tolist() == [[valid for _, valid in window] for window in windows]

    def steps_with_finals(self, row, across):
        """Of each step: its row, whether it is the final one after that, and what arrived."""
        steps, line = [], self.line(row, across)
        for earlier, own in zip([None, *line], line, strict=False):
            if own.step == 0 or earlier:
                steps.append((own, False, earlier if own.step else None))
            if own.terminated or own.truncated:
                steps.append((own, True, own))
        return steps

    @rule(
        size=fives,
        length=reaches,
        before=st.integers(0, 2),
        across=st.booleans(),
        pad=st.booleans(),
    )
    def sample_windows_with_finals(self, size, length, before, across, pad):
        windows = {}  # by the observation that they start with
        for row in self.live:
            steps = self.steps_with_finals(row, across)
            for start in range(len(steps) - (0 if pad else length - 1)):
                places = range(start - before, start + length)
                window = [
                    (*steps[min(max(n, 0), len(steps) - 1)], 0 <= n < len(steps)) for n in places
                ]
                windows[steps[start][0].at + steps[start][1]] = window
        able = {self.group(window[0][0].lane) for window in windows.values()}
        options = {"before": before, "across": across, "pad": pad, "beta": BETA}
        try:
            drawn = self.replay.sample_windows(size, length, finals=True, **options)
        except ValueError as error:
            assert "evicted" not in str(error)  # noqa: PT017
            assert not able or able != {self.group(row.lane) for row in self.live}
            return
        for batch in each_batch(drawn, size):
            expected = [windows[at] for at in batch.obs["at"][:, before].tolist()]
            starts = column([window[before][0] for window in expected], "id", np.int64)
            self.check_draw(starts, batch.weight, 5)
            columns = batch.ids, batch.obs["at"], batch.action, batch.extras["cost"]
            columns += batch.reward, batch.terminated, batch.truncated, batch.first, batch.mask
            assert np.stack(columns, 2).tolist() == [[as_step(*s) for s in w] for w in expected]

    @rule(size=fives, near=offset_lists, far=offset_lists, after=st.integers(0, 2))
    def sample_at(self, size, near, far, after):
        offsets = {("obs", "at"): near, ("obs", "goal"): far, "action": far, "reward": near}
        drawn = self.drawn(
            lambda: self.replay.sample_at(size, offsets, after=after, beta=BETA), after
        )
        for chunks in each_batch(drawn, size):
            self.check_chunks(chunks, self.check_draw(chunks.ids, chunks.weight, 5, after), offsets)

    @only_if(lambda self: self.live)
    @rule(numbers=picks, near=offset_lists, far=offset_lists)
    def take_at(self, numbers, near, far):
        rows, ids = self.picked(numbers, self.live)
        offsets = {("obs", "at"): near, "action": far, "reward": far}
        self.check_chunks(chunks := self.replay.take_at(ids, offsets), rows, offsets)
        assert_identical(chunks.ids, ids)
        assert_identical(chunks.weight, np.ones(len(rows), np.float32))

    def check_chunks(self, chunks, rows, offsets):
        assert (chunks.masks.keys(), chunks.next_obs) == (offsets.keys(), None)
        for key, name, found in [
            (("obs", "at"), "at", chunks.obs["at"]),
            ("action", "action", chunks.action),
            ("reward", "reward", chunks.reward),
        ]:
            reached = [[self.reach(row, offset) for offset in offsets[key]] for row in rows]
            assert found.tolist() == [[getattr(row, name) for row, _ in each] for each in reached]
            assert chunks.masks[key].tolist() == [[valid for _, valid in each] for each in reached]

    @rule(size=fives, length=reaches, pad=st.booleans())
    def sample_sequences(self, size, length, pad):
        after = 0 if pad else length - 1
        drawn = self.drawn(lambda: self.replay.sample_sequences(size, length, pad, BETA), after)
        for runs in each_batch(drawn, size):
            self.check_sequences(runs, length, after)

    def check_sequences(self, runs, length, after):
        for index, row in enumerate(self.check_draw(runs.ids, runs.weight, 5, after)):
            line = self.line(row)
            run = line[line.index(row) :][:length]
            zeros = [0] * (length - len(run))
            assert runs.obs["at"][index].tolist() == [*range(row.at, run[-1].at + 2), *zeros]
            assert runs.mask[index].tolist() == [True] * len(run) + zeros
            for name in ["action", "reward", "terminated", "truncated"]:
                assert (
                    getattr(runs, name)[index].tolist() == [getattr(r, name) for r in run] + zeros
                )
            assert runs.extras["cost"][index].tolist() == [r.cost for r in run] + zeros

    @only_if(lambda self: self.live)
    @rule(
        size=st.sampled_from([8, (3, 8)]), strategy=st.sampled_from(["future", "final", "episode"])
    )
    def give_new_goals(self, size, strategy):
        options = {"strategy": strategy, "share": 0.5, "goal": "goal", "achieved": "at"}
        drawn = hindsight(self.replay, size, np.subtract, terminated_fn=None, beta=BETA, **options)
        for batch in each_batch(drawn, size):
            self.check_goals(batch, strategy)

    def check_goals(self, batch, strategy):
        rows, goals = self.check_draw(batch.ids, batch.weight, 8), batch.obs["goal"].tolist()
        rings = {row.lane.ring for row in rows}
        assert abs(goals.count(-1) - 4) < len(rings)  # each rounds its own count
        for row, goal, reward in zip(rows, goals, batch.reward.tolist(), strict=True):
            line = self.line(row)
            sources = line[{"future": line.index(row), "final": -1, "episode": 0}[strategy] :]
            assert goal in [-1, *(source.at + 1 for source in sources)]
            assert reward == (row.reward if goal < 0 else row.at + 1 - goal)

    @only_if(lambda self: self.live)
    @rule(numbers=picks)
    def update(self, numbers):
        rows, ids = self.picked(numbers, self.issued)
        values = np.arange(len(rows)) + 0.25
        live = self.replay.update(ids, reward=values, extras={"cost": 2 * values})
        assert live == sum(row in self.live for row in rows)
        for row, value in zip(rows, values.tolist(), strict=True):
            row.reward, row.cost = value, 2 * value

    @only_if(lambda self: self.live)
    @rule(numbers=picks)
    def update_priorities(self, numbers):
        (rows, ids), values = self.picked(numbers, self.issued), np.add(numbers, 0.3)
        values = values.astype(np.float32) if self.on_device else values
        if self.replay.alpha is None:
            with pytest.raises(ValueError, match=r"priorities|alpha"):
                self.replay.update_priorities(ids, values)
            return
        self.replay.update_priorities(ids, values)
        changes = list(zip(rows, values.tolist(), strict=True))
        # On a device, a value that a later one replaces never becomes the largest.
        for row, value in dict(changes).items() if self.on_device else changes:
            if row in self.live and row.lane.writer.alpha is not None:
                row.priority, group = value, self.group(row.lane)
                self.largest[group] = max(self.largest.get(group, 1), value)

    @only_if(lambda self: self.live)
    @rule(number=st.integers(0, 99))
    def update_beside_the_id_of_a_final_step(self, number):
        (row,), _ = self.picked([number], self.live)
        ids, stale = [[-1, row.id], [-1, -1]], self.replay.stats().get("stale_updates")
        assert self.replay.update(ids, reward=[[1, 2], [3, 4]]) == 1
        row.reward = 2
        if self.replay.alpha is not None:
            self.replay.update_priorities(ids, [[999, row.priority], [999, 999]])
        assert self.replay.stats().get("stale_updates") == stale
        with pytest.raises(ValueError, match="never issued"):
            self.replay.update([row.id, -1, -2], reward=[5, 6, 7])

    @only_if(lambda self: self.live)
    @rule(numbers=picks, odd=st.booleans())
    def refuse_bad_ids_and_change_nothing(self, numbers, odd):
        ids = [*self.picked(numbers, self.live)[1].tolist(), NEVER_ISSUED + odd]
        with pytest.raises(ValueError, match="never issued"):
            self.replay.update(ids, reward=[-9] * len(ids))
        with pytest.raises(ValueError, match=r"never issued|priorities|alpha"):
            self.replay.update_priorities(ids, [999] * len(ids))
        gone = [row.id for row in self.issued if row not in self.live][-1:] or ids
        for read in ["take", "get", "locate", "priorities"]:
            with pytest.raises(ValueError, match="ids holds"):
                getattr(self.replay, read)(gone)

    def lines(self):
        """Those of the episodes, by their ids."""
        return {row.episode: self.line(row) for row in sorted(self.live, key=attrgetter("episode"))}

    @rule()
    def list_episodes(self):
        table, lines = self.replay.episodes(), self.lines()
        expected = []
        for id, line in lines.items():
            flags, returns = (line[-1].terminated, line[-1].truncated), sum(r.reward for r in line)
            start = id, line[0].lane.env, line[0].id, len(line), returns
            expected.append((*start, *flags, not any(flags), line[0].step == 0))
            self.check_steps(self.replay.episode(id), line)
        assert list(zip(*table.as_dict().values(), strict=True)) == expected
        for id in [row.id for row in self.issued if row.id not in lines][-3:]:
            with pytest.raises(ValueError, match=f"there is no episode {id}"):
                self.replay.episode(id)

    @only_if(lambda self: self.live)
    @rule(numbers=picks, kind=st.sampled_from(["episodes", "weighted", "without"]))
    def make_a_view(self, numbers, kind):
        ids = sorted({row.episode for row in self.picked([*numbers[1:], -1], self.live)[0]})
        options = {"without": ids} if kind == "without" else {"episodes": ids}
        options |= {"weights": np.arange(len(ids)) + 1} if kind == "weighted" else {}
        self.views.append((self.replay.view(**options), ids, kind == "without"))

    @only_if(lambda self: self.views)
    @rule(number=st.integers(0, 99), numbers=picks, length=reaches, across=st.booleans())
    def look_through_a_view(self, number, numbers, length, across):
        """It may have been made long ago. It must keep the rules, over its own rows."""
        inner, (view, ids, excludes) = copy.copy(self), self.views[number % len(self.views)]
        inner.replay, inner.hidden = view, [r for r in self.live if (r.episode in ids) == excludes]
        inner.live = [row for row in self.live if row not in inner.hidden]
        inner.it_holds_the_live_rows()
        assert bool(len(view)) == bool(view) == bool(inner.live)
        inner.list_episodes()
        inner.sample(4, length)
        inner.sample_windows(5, length, 2, across, pad=number % 2 == 0)
        inner.sample_windows_with_finals(5, length, 1, across, pad=number % 2 == 0)
        inner.sample_ids_twice_from_one_seed(3, length - 1, across)
        if inner.live:
            inner.locate_and_walk(numbers, across)
            inner.update_beside_the_id_of_a_final_step(number)
        for row in inner.hidden[:1]:
            ids = [*(row.id for row in inner.live), row.id]
            for call in [view.take, view.get, lambda ids: view.update(ids, reward=ids)]:
                with pytest.raises(ValueError, match="not in the view"):
                    call(ids)

    @rule(size=reaches, world=st.integers(1, 3))
    def pass_over_an_epoch(self, size, world):
        options = {"n_step": 2, "gamma": GAMMA, "seed": size, "world": world}
        ranks = [list(self.replay.epoch(size, rank=rank, **options)) for rank in range(world)]
        assert len(set(map(len, ranks))) == 1
        batches = [batch.map(np.asarray) for batch in itertools.chain(*ranks)]
        for batch in batches:
            self.check_transitions(batch, self.named(batch.ids), 2)
        assert {id for batch in batches for id in batch.ids} == {row.id for row in self.live}

    @only_if(lambda self: self.live)
    @rule()
    def describe_and_copy(self):
        states, found = column(self.live, "at", float), self.replay.describe(("obs", "at"))
        assert [found.count, found.mean, found.max, found.q01] == pytest.approx(
            [len(states), states.mean(), states.max(), np.quantile(states, 0.01)]
        )
        target, lines = ReplayBuffer(99, *FIELDS, alpha=ALPHA, **OPTIONS), self.lines().values()
        rows = list(itertools.chain(*lines))
        assert target.extend_from(getattr(self.replay, "inner", self.replay)) == len(rows)
        assert target.episodes().length.tolist() == list(map(len, lines))
        self.check_ends(copied := target.take(target.ids()), rows)
        assert_identical(copied.extras["cost"], column(rows, "cost", np.float32))
        assert_identical(target.priorities(target.ids()), column(rows, "priority", float))


def check_protocol(build, examples=15):
    """`build` gives an empty `Subject`."""
    # No shrinking: over a network it would take minutes.
    seeded = settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate])
    run_state_machine_as_test(lambda: ProtocolMachine(build()), settings=seeded)
