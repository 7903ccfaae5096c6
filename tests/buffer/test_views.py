"""Views: their distribution, their refusals, and their life beside writers."""

import multiprocessing
import pickle
import threading

import numpy as np
import pytest

from replaymem import Field, Mixture, RateLimit, ReplayBuffer, hindsight

from ..support.helpers import assert_frequencies, scalar_buffer, walk
from ..test_protocol import GOALS, Unrelated, compiled, filled, plain

NUMBER, DRAWS = Field((), "float32"), 20_000


class NoEngine(ReplayBuffer):
    """It leaves a view's draws to the protocol, as a device and shards do."""

    def _sample_among(self, *arguments):
        return None


class OwnRule(ReplayBuffer):
    def sample_ids(self, count, **options):
        return super().sample_ids(count, **options)


def busy(kind=ReplayBuffer, alpha=None, rows=400):
    """Past the wrap, with three environments at their own paces, and some episodes open."""
    buffer = kind(rows, NUMBER, NUMBER, num_envs=3, alpha=alpha, seed=0)
    rng = np.random.default_rng(0)
    for env in rng.choice(3, rows + 50, p=[0.5, 0.3, 0.2]).tolist():
        buffer.add(0, 0, 0, 0, rng.random() < 0.12, env=env)
    if alpha is not None:
        buffer.update_priorities(buffer.ids(), rng.choice([0, 1, 4, 9], rows))
    return buffer


def chances_of(buffer, weights, after=0, across=False, newest=None):
    """Row by row. `weights` has an entry for each episode of the view."""
    ids = buffer.ids()
    episode = dict(zip(ids.tolist(), buffer.locate(ids).episode.tolist(), strict=True))
    chances = {}
    for id in [id for id in episode if episode[id] in weights][-(newest or 0) :]:
        rows, valid = buffer.walk(id, range(after + 1), across=across)
        if valid.all() and all(episode[row] in weights for row in rows.tolist()):
            chances[id] = weights[episode[id]] * buffer.priorities(id) ** (buffer.alpha or 0)
    return chances


CHOICES = {
    "a few": lambda ids: {"episodes": [*ids[:2], *ids[-4:]]},
    "weighted": lambda ids: {"episodes": ids[::-1], "weights": np.arange(len(ids)) % 4},
    "very uneven": lambda ids: {"episodes": ids[:8], "weights": [1] * 7 + [12]},
    "all but some": lambda ids: {"without": ids[::5]},
    "hardly any left": lambda ids: {"without": ids[:-4]},
}


@pytest.mark.parametrize("kind", [ReplayBuffer, NoEngine, OwnRule])
@pytest.mark.parametrize("alpha", [None, 0.5])
@pytest.mark.parametrize("choice", CHOICES)
def test_draws_have_the_right_distribution_and_weights(kind, alpha, choice):
    buffer = busy(kind, alpha)
    every = buffer.episodes().id.tolist()
    options = CHOICES[choice](every)
    own = options.get("episodes") or [id for id in every if id not in options["without"]]
    weights = dict(zip(own, options.get("weights", [1] * len(own)), strict=True))
    view = buffer.view(**options)
    for need in [{}, {"after": 2}, {"after": 3, "across": True}, {"after": 1, "newest": 15}]:
        chances = chances_of(buffer, weights, **need)
        ids, weight = view.sample_ids((DRAWS // 50, 50), beta=0.8, **need)
        assert_frequencies(ids.ravel(), chances)
        masses = buffer.priorities(ids) ** (alpha or 0)
        np.testing.assert_allclose(weight, (masses.min(1, keepdims=True) / masses) ** 0.8, 1e-5)


@pytest.mark.parametrize("kind", [ReplayBuffer, NoEngine])
@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("weights", [[1, 2, 3], [1, 1, 30]])
def test_so_do_small_draws_from_many_rows_which_are_made_by_rejection(kind, alpha, weights):
    buffer = kind(8000, NUMBER, NUMBER, alpha=alpha, seed=0)
    for priority in [1, 2, 1, 3] * 2:
        given = {"priority": priority} if alpha else {}
        buffer.add_episode(np.zeros(1001), np.zeros(1000), np.zeros(1000), **given)
    view = buffer.view([0, 1000, 3000], weights=weights)
    ids = np.concatenate([view.sample_ids(2, after=500)[0] for _ in range(1000)])
    masses = np.multiply(weights, [1, 2, 3] if alpha else 1)
    assert_frequencies(ids // 500, dict(zip([0, 2, 6], masses, strict=True)))


def test_a_view_follows_a_rule_of_ones_own():
    class Even(ReplayBuffer):
        def sample_ids(self, count, **options):
            ids, weight = super().sample_ids(count, **options)
            return ids - ids % 2, weight

    buffer = Even(9, NUMBER, NUMBER, seed=0)
    for steps in [3, 4]:
        buffer.add_episode([0] * (steps + 1), [0] * steps, [0] * steps)
    assert_frequencies(buffer.view([3]).sample(999).ids, {4: 2, 6: 1})


def test_a_view_of_a_mixture_keeps_its_shares_and_its_ids():
    mix = Mixture([busy(), Unrelated(busy(rows=99))], [3, 1])
    table = mix.episodes()
    view = mix.view(table.id[::3])
    batch = view.sample(400)
    assert np.bincount(mix.split(batch.ids)[0]).tolist() == [300, 100]
    assert set(mix.locate(batch.ids).episode) <= set(table.id[::3])
    assert set(mix.split(mix.view(table.id[table.id % 2 == 1]).sample(8).ids)[0]) == {1}


def test_a_walk_through_resets_stops_before_an_episode_outside_the_view():
    buffer = scalar_buffer()
    for _ in range(7):
        walk(buffer, range(3), terminated=True)
    view = buffer.view(without=[2, 10])
    rows, valid = view.walk(6, [-(2**63), -3, -2, 3, 4, 2**63 - 1], across=True)
    assert (rows.tolist(), valid.tolist()) == ([4, 4, 4, 9, 9, 9], [0, 0, 1, 1, 0, 0])
    windows = view.sample_windows(99, 5, before=1, across=True).ids.tolist()
    assert set(map(tuple, windows)) == {(4, 4, 5, 6, 7, 8), (4, 5, 6, 7, 8, 9)}


def test_a_view_of_a_view_has_what_both_have_and_their_weights_multiply():
    buffer = scalar_buffer()
    for _ in range(4):
        walk(buffer, [0, 1], terminated=True)
    outer = buffer.view([0, 1, 2], weights=[1, 2, 3])
    assert_frequencies(outer.view([1, 2], weights=[3, 1]).sample(DRAWS).ids, {1: 6, 2: 3})
    assert_frequencies(outer.view(without=[1]).sample(DRAWS).ids, {0: 1, 2: 3})
    assert buffer.view(without=[0]).view(without=[2]).ids().tolist() == [1, 3]
    with pytest.raises(ValueError, match="there is no episode 3"):
        outer.view([3])


def test_it_follows_growth_eviction_and_priorities_until_it_is_empty():
    buffer = scalar_buffer(4, alpha=1)
    walk(buffer, [0, 1, 2])
    view, others = buffer.view([0]), buffer.view(without=[0])
    assert (bool(view), bool(others)) == (True, False)
    walk(buffer, range(2, 7), terminated=True)
    walk(buffer, [8, 9])
    assert (view.ids().tolist(), others.ids().tolist()) == ([3, 4, 5], [6])
    view.update_priorities([0, 3, 4], [7, 0, 3])
    assert_frequencies(view.sample(999).ids, {4: 3, 5: 1})
    with pytest.raises(ValueError, match="ids holds 6, whose episode 6 is not in the view"):
        view.update_priorities([4, 6], [9, 9])
    assert buffer.priorities([4, 6]).tolist() == [3, 1]
    walk(buffer, range(9, 13))
    assert (len(view), bool(view), len(view.episodes()), list(view.epoch(1))) == (0, False, 0, [])
    with pytest.raises(ValueError, match="empty view"):
        view.sample(1)
    assert Mixture([view, others]).sample(4).obs.min() >= 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": []}, "would be empty"),
        ({"episodes": [1]}, "there is no episode 1"),
        ({"without": [0, -1]}, "there is no episode -1"),
        ({"episodes": [True, False]}, "must be integers"),
        ({"episodes": [[0]]}, "has shape"),
        ({"episodes": [0], "without": [2]}, "not both"),
        ({"without": [0], "weights": [1]}, "weights needs episodes"),
        ({"episodes": [0, 2], "weights": [1]}, "weights has shape"),
        ({"episodes": [0, 2], "weights": [1, -1]}, "negative"),
        ({"episodes": [0, 2], "weights": [0, 0]}, "not all 0"),
        ({"episodes": [0, 2], "weights": [1, np.inf]}, "finite"),
        ({"episodes": [0, 0], "weights": [1, 2]}, "twice"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    buffer = scalar_buffer()
    for _ in range(2):
        walk(buffer, range(3), terminated=True)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.view(**options)


def test_a_holdout_shares_the_episodes_out():
    buffer = busy()
    every = buffer.episodes().id.tolist()
    rest, held = (view.episodes().id.tolist() for view in buffer.holdout(0.25, seed=1))
    assert (sorted(rest + held), len(held)) == (every, round(len(every) / 4))
    assert buffer.holdout(0.25, seed=1)[1].episodes().id.tolist() == held
    assert buffer.holdout(0.25, seed=2)[1].episodes().id.tolist() != held
    assert len({str(busy().holdout(0.5)[1].ids()) for _ in range(2)}) == 1
    assert [len(buffer.holdout(share)[n].episodes()) for n, share in enumerate([0.999, 1e-9])] == [
        1,
        1,
    ]
    training, _ = buffer.holdout(0.5)
    buffer.add_episode([1, 2], [0], [0])
    assert training.ids()[-1] == buffer.ids()[-1]
    for source, fraction in [(buffer, 0), (buffer, 1), (buffer, 2), (scalar_buffer(), 0.5)]:
        with pytest.raises(ValueError, match=r"fraction must|at least 2 episodes"):
            source.holdout(fraction)


@pytest.mark.parametrize("build", [compiled, plain])
def test_its_seed_decides_its_draws_and_goals_and_a_pickle_resumes_them(build):
    view = filled(filled(build())).view([6])

    def draws(of):
        goals = hindsight(of, 30, np.subtract, **GOALS)
        return goals.ids.tolist(), goals.reward.tolist(), of.sample_ids(9, newest=3)[0].tolist()

    view.seed(1)
    twin, first = pickle.loads(pickle.dumps(view)), draws(view)
    assert draws(twin) == first != draws(view)
    view.seed(1)
    assert draws(view) == first


DRAWS_OF_FIVE = [
    lambda view: view.sample(5),
    lambda view: view.sample_ids(5, newest=3),
    lambda view: view.sample_windows(5, 2, across=True),
    lambda view: view.sample_windows(5, 2, finals=True),
    lambda view: view.sample_at(5, {"action": [0, 1]}),
    lambda view: hindsight(view, 5, np.subtract, **GOALS),
    lambda view: Mixture([view]).sample(5),
]


@pytest.mark.parametrize("draw", DRAWS_OF_FIVE)
def test_a_rate_limit_counts_what_a_view_gives_and_makes_it_wait(draw):
    buffer = compiled(limit=RateLimit(1, min_size=12, timeout=0.01))
    view = filled(filled(buffer)).view([6])
    with pytest.raises(ValueError, match="no episode in the view has 2 consecutive steps"):
        buffer.view([0]).sample_windows(5, 2)
    draw(view)
    assert buffer.stats()["drawn"] == 5
    with pytest.raises(TimeoutError):
        draw(view)


@pytest.mark.parametrize("excludes", [False, True])
def test_no_read_fails_or_strays_beside_a_writer(excludes):
    """Each environment has one endless episode, and its number is its action."""
    buffer, stop = scalar_buffer(6, num_envs=2), threading.Event()

    def step():
        buffer.add_vector([0, 0], [0, 1], [0, 0], [0, 0], [False] * 2, [False] * 2)

    def write():
        while not stop.is_set():
            step()

    class Slow(ReplayBuffer):
        def get(self, *arguments):
            stop.wait(1e-4)  # so that the rows that were drawn are gone by then
            return super().get(*arguments)

    for _ in range(3):
        step()
    buffer.__class__ = Slow
    view = buffer.view(without=[0]) if excludes else buffer.view([1])
    (writer := threading.Thread(target=write)).start()
    try:
        for _ in range(10):
            assert view.sample(8).action.all()
            assert view.sample_windows(8, 2, before=2, across=True).action.all()
            assert len(view) == len(view.ids()) == len(view.episode(1)) == 3
            view.update(view.ids(), reward=[1, 1, 1])
    finally:
        stop.set()
        writer.join()


def add_through(view):
    walk(view.buffer, [1, 2, 3], terminated=True)
    walk(view.buffer, [7, 8])
    view.update([2], reward=[len(view)])


@pytest.mark.linux
def test_another_process_gets_a_view_of_the_very_buffer_if_that_is_shared():
    with scalar_buffer(shared=True) as buffer:
        walk(buffer, [0, 1])
        view = buffer.view([0])
        child = multiprocessing.get_context("spawn").Process(target=add_through, args=[view])
        child.start()
        child.join()
        assert view.take(view.ids()).reward.tolist() == [0, 0, 3]
        assert set(view.sample(99).obs) == {0, 1, 2}


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*fork:DeprecationWarning")
def test_loaders_and_the_staged_sampler_take_a_view(extra, staging):
    torch, ours = extra("torch"), extra("replaymem.integrations.torch")
    view = (buffer := busy()).holdout(0.5)[1]
    own, sampler = set(view.ids()), ours.DeviceSampler(view, "cpu")
    assert {id for _ in range(2) for id in sampler.sample(99).ids.tolist()} <= own
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(ours.ReplayDataset(view, 30), None, **workers))
    one, other = (next(batches).ids.tolist() for _ in range(2))
    assert one != other
    assert {*one, *other} <= own
    buffer.add(0, 0, 0, 0, True)
    with pytest.raises(RuntimeError, match="the buffer has changed"):
        [next(batches) for _ in range(99)]
