"""Every implementation of `Replay` means the same by it, and whatever takes one takes them all."""

import contextlib
import itertools

import numpy as np
import pytest

from replaymem import Mixture, PrefDB, Replay, ReplayBuffer, hindsight
from replaymem.integrations import prefetch

from .support.buffer_model import as_bytes
from .support.helpers import assert_frequencies, scalar_buffer, walk
from .support.plain_replay import PlainReplay
from .support.protocol_machine import (
    ALPHA,
    CAPACITY,
    FIELDS,
    OPTIONS,
    Lane,
    Subject,
    check_protocol,
)

GOALS = {"terminated_fn": None, "goal": "goal", "achieved": "at"}


class OnDefaults(ReplayBuffer):
    """The protocol's own draws, over the engine's ids."""

    get, sample = Replay.get, Replay.sample
    sample_windows, sample_sequences = Replay.sample_windows, Replay.sample_sequences


class Unrelated:
    """It has the members, and inherits from nothing."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)


def compiled(kind=ReplayBuffer, **options):
    return kind(CAPACITY, *FIELDS, num_envs=2, **OPTIONS | {"alpha": ALPHA} | options)


def plain():
    return PlainReplay(CAPACITY, *FIELDS, **OPTIONS)


def alone(buffer):
    return Subject(buffer, [Lane(buffer, env) for env in range(2)])


def mixed(*buffers):
    lanes = [Lane(buffer, env, ring) for ring, buffer in enumerate(buffers) for env in range(2)]
    return Subject(Mixture(buffers), lanes, is_mixed=True)


def viewed(subject):
    """Without an older episode of each environment, which walks through resets would reach."""
    for lane in subject.lanes:
        state = {"at": -9, "goal": -9}
        lane.writer.add(state, -9, 0, state, True, False, lane.env, {"cost": 0, "note": 0})
    return subject._replace(replay=subject.replay.view(without=subject.replay.episodes().id))


SUBJECTS = {  # and ShardedBuffer, in ray_cases.py
    "private": lambda: alone(compiled()),
    "uniform": lambda: alone(compiled(alpha=None)),
    "defaults": lambda: alone(compiled(OnDefaults)),
    "plain": lambda: alone(plain()),
    "mixture": lambda: mixed(compiled(), compiled()),
    "mixture with a plain one": lambda: mixed(compiled(), plain()),
    "view": lambda: viewed(alone(compiled())),
    "view of a plain one": lambda: viewed(alone(plain())),
    "view of a mixture": lambda: viewed(mixed(compiled(), compiled(alpha=None))),
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_it_keeps_to_the_protocol(name):
    check_protocol(SUBJECTS[name])


@pytest.mark.linux
@pytest.mark.parametrize("place", ["shared", "directory"])
def test_so_does_a_buffer_in_any_place(place, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    with contextlib.ExitStack() as opened:

        def build():
            options = {place: next(folders) if place == "directory" else True}
            return alone(opened.enter_context(compiled(**options)))

        check_protocol(build)


def filled(buffer):
    """One episode, whose row n leads from n to n + 1."""
    for at in range(6):
        obs, next_obs = ({"at": at + step, "goal": -1} for step in range(2))
        buffer.add(obs, at, at / 3, next_obs, at == 5, extras={"cost": at / 7, "note": 0})
    return buffer


@pytest.fixture(params=["subclass", "unrelated"])
def own(request):
    return filled(plain()) if request.param == "subclass" else Unrelated(filled(plain()))


@pytest.mark.parametrize(
    "draw",
    [
        lambda buffer: buffer.sample(99, 4, 0.9),
        lambda buffer: buffer.sample(0, 10**9),
        lambda buffer: buffer.sample_windows(99, 3, before=1, pad=True),
        lambda buffer: buffer.sample_sequences(99, 3, pad=True),
    ],
)
def test_the_defaults_draw_the_very_batches_that_the_engine_does(draw):
    ours, engines = (draw(filled(compiled(kind))) for kind in [OnDefaults, ReplayBuffer])
    assert as_bytes(ours.as_dict()) == as_bytes(engines.as_dict())


def test_a_default_sum_stops_at_a_terminal_step_in_mid_episode():
    buffer = scalar_buffer()
    buffer.add_episode(range(5), [0] * 4, [1, 2, 4, 8], terminated=[False, True, False, False])
    ours, engines = (kind.get(buffer, range(4), 3) for kind in [Replay, ReplayBuffer])
    assert as_bytes(ours.as_dict()) == as_bytes(engines.as_dict())


def test_a_default_draw_is_one_pause():
    class Meddling(OnDefaults):
        def sample_ids(self, count, **options):
            self.clear()

    for draw in [lambda of: of.sample(1), lambda of: of.sample_windows(1, 1)]:
        with pytest.raises(RuntimeError, match="pause"):
            draw(filled(compiled(Meddling)))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_takes_a_class_of_ones_own(own, strategy):
    np.random.seed(0)
    batch, chances = hindsight(own, 3000, np.subtract, strategy=strategy, **GOALS), {}
    for row in range(6):
        goals = range(1, 7)[{"future": row, "final": -1, "episode": 0}[strategy] :]
        chances |= {10 * row + goal: 0.8 / len(goals) for goal in goals} | {10 * row - 1: 0.2}
    assert_frequencies(10 * batch.action + batch.obs["goal"].astype(int), chances)
    assert len(hindsight(own, 0, np.subtract, **GOALS)) == 0
    for bad in [{"strategy": "random"}, {"share": 2}]:
        with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
            hindsight(own, 1, np.subtract, **GOALS | bad)


def test_hindsight_follows_a_rule_of_ones_own():
    class Oldest(OnDefaults):
        def sample_ids(self, count, **options):
            return np.zeros(count, np.int64), np.ones(count, np.float32)

    assert set(hindsight(filled(compiled(Oldest)), 99, np.subtract, **GOALS).ids) == {0}


def test_a_mixture_takes_one_and_other_mixtures(own):
    inner = Mixture([filled(compiled()), own])
    mix = Mixture([inner, filled(compiled())], [2, 1])
    batch = mix.sample(9, n_step=2)
    assert (batch.ids % 4).tolist()[:6] == [0, 0, 0, 2, 2, 2]
    assert (batch.next_obs["at"] == np.minimum(batch.action + 2, 6)).all()
    mix.update_priorities([0, 1, 2], [5, 6, 7])
    with pytest.raises(ValueError, match="never issued"):
        mix.update_priorities([1, 400], [8, 8])
    assert mix.priorities([0, 1, 2]).tolist() == [5, 6, 1]
    assert (len(mix), mix.stats(), mix.alpha) == (18, {"size": 18}, ALPHA)


DRAWS = [
    ("sample", {"n_step": 2}),
    ("sample_sequences", {"length": 2}),
    ("sample_windows", {"length": 2, "before": 1, "fields": ["action", "reward"]}),
]


def three_batches(method, options):
    twin = filled(plain())
    return [as_bytes(getattr(twin, method)(4, **options).as_dict()) for _ in range(3)]


def on_host(batches):
    return [as_bytes(batch.map(np.asarray).as_dict()) for batch in batches]


@pytest.mark.parametrize(("method", "options"), DRAWS)
def test_prefetch_takes_one(own, method, options):
    batches = prefetch(own, 4, count=3, windows=method == "sample_windows", **options)
    assert on_host(batches) == three_batches(method, options)


@pytest.mark.parametrize(("method", "options"), DRAWS)
def test_the_staged_sampler_takes_one(extra, staging, own, method, options):
    torch = extra("torch")
    sampler = extra("replaymem.integrations.torch").DeviceSampler(own, "cpu")
    batches = [getattr(sampler, method)(4, **options) for _ in range(3)]
    assert torch.is_tensor(batches[-1].action)
    assert on_host(batches) == three_batches(method, options)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*fork:DeprecationWarning")
def test_a_loaders_workers_take_one_and_give_windows(extra, own):
    torch = extra("torch")
    kind = extra("replaymem.integrations.torch").ReplayDataset
    dataset = kind(own, 30, count=4, windows=True, length=2)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    batches = list(torch.utils.data.DataLoader(dataset, None, **workers))
    assert len({str(batch.ids.tolist()) for batch in batches}) == 4
    assert all((batch.ids[:, 1] == batch.action[:, 0] + 1).all() for batch in batches)


def test_what_is_no_replay_is_refused_by_what_it_lacks():
    class Half(Replay):
        def ids(self):
            return np.arange(0)

    with pytest.raises(TypeError, match=r"abstract.*sample_ids"):
        Half()
    with pytest.raises(TypeError, match="got list, which has no fields"):
        hindsight([], 1, np.subtract, **GOALS)
    with pytest.raises(TypeError, match="length must be an integer"):
        prefetch(plain(), 1, windows=True)
    with pytest.raises(TypeError, match="fields must be a list"):
        prefetch(plain(), 1, windows=True, length=1, fields=iter(["obs"]))


def test_windows_are_the_same_clips_as_sequences():
    runs = filled(compiled()).sample_sequences(9, 3, pad=True)
    windows = filled(compiled()).sample_windows(9, 3, pad=True)
    assert list(map(as_bytes, windows)) == list(map(as_bytes, runs))
    database = PrefDB(9)
    database.append(windows[0], windows[-1], (1, 0))
    assert len(database) == 1


def test_a_windows_history_is_part_of_its_clip_and_a_reset_is_not():
    buffer = scalar_buffer()
    walk(buffer, [0, 1, 2], truncated=True)
    walk(buffer, [7, 8])
    clips = buffer.sample_windows(99, 1, before=1)
    assert {tuple(clip["obs"]) for clip in clips} == {(0, 1), (0, 1, 2), (7, 8)}
    for steps, message in [
        (buffer.sample_windows(1, 3, across=True), "runs across a reset"),
        (buffer.sample_windows(1, 1, fields=["obs", "action", "reward"]), "a clip needs"),
        (buffer.take([0]), "only windows are clips"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            steps[0]
