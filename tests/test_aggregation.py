import numpy as np
import pytest

from benchmarks.aggregation_workloads import BUSY, SPARSE, accuracies, simulate
from replaymem.prefs import aggregate


@pytest.mark.parametrize("setting", BUSY, ids=str)
def test_it_comes_close_to_an_oracle_that_knows_the_workers(setting):
    right = accuracies(setting)
    assert right["ours"] >= right["the oracle"] - (0.03 if setting.ties else 0.015)


@pytest.mark.parametrize("setting", SPARSE, ids=str)
def test_it_keeps_up_with_majority_when_workers_vote_little(setting):
    right = accuracies(setting)
    assert right["ours"] >= right["majority"] - 0.01


def test_reliabilities_are_recovered():
    _, crowd, votes = simulate(BUSY[3], 0)
    assert abs(aggregate(*votes).reliability - crowd.reliability).mean() < 0.05


def test_a_guesser_who_never_ties_is_ignored():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=500)
    columns = [np.where(rng.random(500) < r, truth, 1 - truth) for r in [0.95, 0.9, 0.5, 0.5, 0.5]]
    found = aggregate(np.tile(np.arange(500), 5), np.arange(5).repeat(500), np.concatenate(columns))
    assert np.mean(found.labels == truth) > 0.92


@pytest.mark.parametrize("method", ["dawid-skene", "majority"])
def test_order_names_and_sides_do_not_matter(method):
    query, worker, label = simulate(BUSY[4], 1)[2]
    rng = np.random.default_rng(0)
    order, flipped = rng.permutation(len(query)), rng.random(1000) < 0.5
    mirrored = np.where(flipped[query], 1 - label, label)
    names = np.array([f"w{n:02}" for n in worker], object)
    found = aggregate(query[order], names[order], mirrored[order], method)
    plain = aggregate(query, worker, label, method)
    expected = np.where(flipped[:, None], plain.probabilities[:, ::-1], plain.probabilities)
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-9)
    np.testing.assert_allclose(found.reliability, plain.reliability, atol=1e-9)


def test_majority_gives_the_shares_in_sorted_order():
    found = aggregate(["b", "a", "b", "b", "b"], range(5), [1, 0, 1, 0.5, 0], "majority")
    assert found.probabilities.tolist() == [[0, 0, 1], [0.5, 0.25, 0.25]]
    assert found.soft_labels.tolist() == [0, 0.625]


def test_an_even_split_is_a_tie():
    assert aggregate([0, 0], [0, 1], [1, 0]).labels.tolist() == [0.5]


def test_lone_votes_stand_as_given():
    labels = [1, 0] * 45 + [0.5] * 10
    assert aggregate(range(100), [0] * 100, labels).soft_labels.tolist() == labels
    assert aggregate([], [], []).probabilities.shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [0], [2]), "row 0 holds 2"),
        (([0], [0], [np.nan]), "row 0 holds nan"),
        (([0, 1], [0], [1]), "query has shape"),
        (([0], [None], [1]), "worker has a missing value"),
        (([np.nan], [0], [1]), "query has a missing value"),
        (([0], [0], [1], "mean"), "method must be"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        aggregate(*arguments)
