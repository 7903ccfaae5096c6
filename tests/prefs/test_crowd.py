"""Simulated workers and teachers, and choosing what to ask them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaymem.prefs import Crowd, choose_pairs, draw_pairs, teach

from ..support.helpers import assert_frequencies


@given(
    st.integers(1, 12), st.integers(0, 30), st.integers(1, 6), st.integers(0, 3), st.integers(0, 99)
)
def test_quotas_and_distinct_workers_always_hold(workers, queries, each, spare, seed):
    quota = -(-queries * each // workers) + spare
    votes = Crowd(np.ones(workers), quota).vote(np.ones(queries), each, seed=seed)
    assert votes.query.tolist() == np.arange(queries).repeat(each).tolist()
    assert np.bincount(votes.worker, minlength=workers).max() <= quota
    if workers >= each:
        assert all(len(set(team)) == each for team in votes.worker.reshape(-1, each).tolist())


def test_uneven_quotas_that_add_up_exactly():
    votes = Crowd(np.ones(4), [5, 1, 0, 4]).vote(np.ones(5), 2, seed=0)
    assert np.bincount(votes.worker).tolist() == [5, 1, 0, 4]
    assert (votes.worker[::2] != votes.worker[1::2]).all()


def test_every_team_is_about_as_likely():
    votes = Crowd(np.ones(6), 3000).vote(np.ones(6000), 3, seed=0)
    teams = (1 << votes.worker).reshape(-1, 3).sum(axis=1)
    possible = [sum(1 << w for w in team) for team in itertools.combinations(range(6), 3)]
    assert_frequencies(teams, dict.fromkeys(possible, 1))


@pytest.mark.parametrize("truth", [0, 0.5, 1])
def test_error_rates_match_reliabilities(truth):
    reliability = [0, 0.3, 0.9, 1]
    votes = Crowd(reliability).vote(np.full(20_000, truth), 2, seed=0)
    for worker, chance in enumerate(reliability):
        expected = {**dict.fromkeys([0, 0.5, 1], (1 - chance) / 2), truth: chance}
        assert_frequencies(votes.label[votes.worker == worker], expected)


def test_beta_workers_and_skipped_queries():
    crowd = Crowd.from_beta(7, 3, 5000, seed=0)
    assert crowd.reliability.mean() == pytest.approx(0.7, abs=0.01)
    assert Crowd.from_beta(0, 0, 2).reliability.tolist() == [1, 1]
    votes = [crowd.vote([1, np.nan, 0], 2, seed=seed) for seed in [1, 1, 2]]
    assert votes[0].query.tolist() == [0, 0, 2, 2]
    assert votes[0].worker.tolist() == votes[1].worker.tolist() != votes[2].worker.tolist()


@pytest.mark.parametrize(
    ("teacher", "options", "expected"),
    [
        ("oracle", {}, [1, 0, 0.5, 1]),
        ("myopic", {}, [0, 0, 0, 1]),
        ("skip", {"threshold": 1.5}, [1, 0, np.nan, np.nan]),
        ("skip", {}, [1, 0, 0.5, np.nan]),
        ("equal", {"threshold": 1}, [0.5, 0, 0.5, 0.5]),
        ("equal", {}, [1, 0, 0.5, 0.5]),
    ],
)
def test_teachers_with_no_chance_in_them(teacher, options, expected):
    left = [[10, 0], [0, 1], [1, 0], [0, 0.1]]
    right = [[0, 9.5], [0, 5], [0, 1], [0, 0]]
    np.testing.assert_equal(teach(left, right, teacher, **options), expected)


@pytest.mark.parametrize(("teacher", "chance"), [("noisy", 1 / (1 + np.exp(-1))), ("mistake", 0.9)])
def test_teachers_who_err(teacher, chance):
    labels = teach(np.ones((50_000, 1)), np.zeros((50_000, 1)), teacher, seed=0)
    assert_frequencies(labels, {1: chance, 0: 1 - chance})


def test_returns_are_summed_in_float64():
    assert teach(np.float32([[1e8, 1]]), np.float32([[1e8, 0]])) == 1


@pytest.mark.parametrize("clips", [2, 3, 6, 7])
def test_pairs_are_distinct_and_uniform(clips):
    every = list(itertools.combinations(range(clips), 2))
    assert sorted(tuple(sorted(p)) for p in draw_pairs(clips, len(every)).tolist()) == every
    rng = np.random.default_rng(0)
    expected = {a * clips + b: 1 for a, b in itertools.permutations(range(clips), 2)}
    singly = np.concatenate([draw_pairs(clips, 1, seed=rng) for _ in range(2000)])
    for pairs in [singly, draw_pairs(clips, 20_000, replace=True, seed=0)]:
        assert_frequencies(pairs @ [clips, 1], expected)


@pytest.mark.parametrize("method", ["disagreement", "entropy"])
def test_the_chosen_pairs_score_highest(method):
    returns = np.random.default_rng(0).normal(size=(4, 9))

    def score(pair):
        chances = 1 / (1 + np.exp(returns[:, pair[1]] - returns[:, pair[0]]))
        mean = chances.mean()
        entropy = -mean * np.log(mean) - (1 - mean) * np.log(1 - mean)
        return chances.std() if method == "disagreement" else entropy

    best = sorted(itertools.combinations(range(9), 2), key=score, reverse=True)[:5]
    assert [tuple(sorted(pair)) for pair in choose_pairs(returns, 5, method).tolist()] == best


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Crowd([0.5, 1.5]), "from 0 to 1"),
        (lambda: Crowd([1, 1], [1, 2, 3]), "quota"),
        (lambda: Crowd.from_beta(0, 1, 5), "both"),
        (lambda: Crowd([1, 1], 2).vote([1] * 5), "5 votes are needed, and the quotas add up to 4"),
        (lambda: Crowd([1]).vote([2]), "labels"),
        (lambda: teach([[1]], [[1]], "wise"), "teacher must be one of"),
        (lambda: teach([[1]], [[np.nan]]), "right must be finite"),
        (lambda: teach([[1]], [[1], [2]]), "right has 2"),
        (lambda: draw_pairs(1, 1), "at least 2 clips, got 1"),
        (lambda: choose_pairs([[1, 2, 3]] * 2, 4), "only 3 pairs"),
        (lambda: choose_pairs([1, 2, 3], 1), "at least 2 models"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_skipping_needs_a_threshold_when_returns_are_negative():
    with pytest.raises(ValueError, match="needs a threshold"):
        teach([[-1.0]], [[-2.0]], "skip")


@pytest.mark.parametrize(
    "call",
    [
        lambda: Crowd([1j]),
        lambda: Crowd([1]).vote([1j]),
        lambda: teach([[1j]], [[0]]),
        lambda: choose_pairs([[1j, 0], [0, 1]], 1),
    ],
)
def test_complex_numbers_are_refused(call):
    with pytest.raises(ValueError, match="must be real numbers"):
        call()
