import tracemalloc

import numpy as np
import pytest

from benchmarks.workloads.aggregation import BUSY, SPARSE, accuracies, simulate
from replaymem.cli import main
from replaymem.prefs import aggregate

from ..support.studies import make_study


@pytest.mark.parametrize("setting", BUSY, ids=str)
def test_it_comes_close_to_an_oracle_that_knows_the_workers(setting):
    right = accuracies(setting)
    assert right["dawid-skene"] >= right["the oracle"] - (0.03 if setting.ties else 0.015)
    # Beta(2, 2) has workers who are worse than chance, and only Dawid-Skene reverses their votes.
    least = right["the oracle"] - 0.015 if setting.alpha == 7 else right["majority"] + 0.05
    assert right["ours"] >= least


@pytest.mark.parametrize("setting", SPARSE, ids=str)
def test_it_keeps_up_with_majority_when_workers_vote_little(setting):
    right = accuracies(setting)
    assert min(right["ours"], right["dawid-skene"]) >= right["majority"] - 0.01


@pytest.mark.parametrize(("method", "setting"), [("mace", BUSY[1]), ("dawid-skene", BUSY[3])])
def test_reliabilities_are_recovered(method, setting):
    _, crowd, votes = simulate(setting, 0)
    assert abs(aggregate(*votes, method).reliability - crowd.reliability).mean() < 0.05


def test_a_guesser_who_never_ties_is_ignored():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=500)
    columns = [np.where(rng.random(500) < r, truth, 1 - truth) for r in [0.95, 0.9, 0.5, 0.5, 0.5]]
    found = aggregate(np.tile(np.arange(500), 5), np.arange(5).repeat(500), np.concatenate(columns))
    assert np.mean(found.labels == truth) > 0.92


@pytest.mark.parametrize("method", ["mace", "dawid-skene", "majority"])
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


def panel(columns):
    """Votes from a column of labels for each worker."""
    workers, queries = np.shape(columns)
    return (
        np.tile(np.arange(queries), workers),
        np.arange(workers).repeat(queries),
        np.ravel(columns),
    )


def honest(truth, rng, right=0.75, workers=3):
    return [np.where(rng.random(len(truth)) < right, truth, 1 - truth) for _ in range(workers)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lazy", [2, 4])
@pytest.mark.parametrize("habit", [1, 0.5, 0])
def test_workers_who_always_say_the_same_count_for_nothing_and_rank_last(habit, lazy, seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(2, size=500)
    columns = honest(truth, rng)
    found = aggregate(*panel(columns + [np.full(500, habit)] * lazy))
    assert np.mean(found.labels == np.median(columns, axis=0)) > 0.99
    assert found.reliability[3:].max() < 0.6 < found.reliability[:3].min()


def test_a_habit_is_of_the_sides_as_they_were_shown(tmp_path, capsys):
    """Once each pair is put in its own order, two who always say left agree like experts."""
    study, rng = make_study(tmp_path / "study", clips=30), np.random.default_rng(0)
    shown = rng.permuted(np.transpose(np.triu_indices(30, 1)) + 1, axis=1)
    columns = honest(shown[:, 0] > shown[:, 1], rng) + [np.ones(len(shown))] * 2
    rows = [
        f"c{shown[query, 0]},c{shown[query, 1]},{'left' if label else 'right'},w{worker}\n"
        for query, worker, label in zip(*panel(columns), strict=True)
    ]
    (tmp_path / "votes").write_text("left,right,choice,worker\n" + "".join(rows))
    study.import_votes(tmp_path / "votes")
    assert np.mean(study.aggregate().labels == 0) > 0.8  # each query lists the worse clip first
    for source in ["votes", "study"]:
        main(["aggregate", str(tmp_path / source)])
        assert capsys.readouterr().out.count(",right,") > 0.8 * len(shown)


def test_a_table_may_list_the_better_clip_first():
    found = aggregate(*panel(honest(np.ones(500), np.random.default_rng(0), right=0.8)))
    assert np.mean(found.labels) > 0.88
    assert np.mean(found.soft_labels) > 0.75


@pytest.mark.parametrize("share_left", [1, 0.98])
def test_a_guesser_does_not_take_over_where_the_better_clip_comes_first(share_left):
    def accuracy(seed):
        rng = np.random.default_rng(seed)
        truth = 1 * (rng.random(500) < share_left)
        columns = honest(truth, rng, 0.95, workers=2) + honest(truth, rng, 0.5, workers=1)
        return np.mean(aggregate(*panel(columns)).labels == truth)

    assert np.mean(list(map(accuracy, range(5)))) > 0.93


def test_many_lazy_workers_who_each_vote_little_do_not_take_over():
    rng, query = np.random.default_rng(0), np.arange(500).repeat(5)
    truth, worker = rng.integers(2, size=500), rng.integers(250, size=2500)
    label = np.where(worker < 100, 1, honest(truth[query], rng, 0.8, workers=1)[0])
    ours, majority = (aggregate(query, worker, label, m).labels for m in ["mace", "majority"])
    assert np.mean(ours == truth) > np.mean(majority == truth) + 0.05


def test_ordinary_names_stay_numpy_strings():
    names = ["bo", "al", "cy", "a-much-longer-name@example.com"]
    assert aggregate([0] * 4, names, [1] * 4).workers.dtype.kind == "U"


def test_mistakes_that_a_crowd_shares_do_not_make_it_sure():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=1000)
    (seems,) = honest(truth, rng, right=0.72, workers=1)
    votes = panel(honest(seems, rng, right=0.88, workers=5))
    ours, shares = aggregate(*votes).soft_labels, aggregate(*votes, "majority").soft_labels
    assert np.mean((ours - truth) ** 2) <= np.mean((shares - truth) ** 2)
    assert abs(ours - 0.5).max() < 0.49


@pytest.mark.parametrize("voters", [[0], [0, 1], [9]])
@pytest.mark.parametrize(("usual", "rare"), [([0, 1], 0.5), ([1], 0), ([0.5], 1)])
def test_an_answer_that_nobody_disputes_stands_however_rare(usual, rare, voters):
    truth = np.random.default_rng(0).choice(usual, 300)
    lone = [300] * len(voters), voters, [rare] * len(voters)
    found = aggregate(*map(np.append, panel([truth] * 3), lone))
    assert found.probabilities[-1].argmax() == 2 - 2 * rare
    assert found.labels.tolist() == [*truth, rare]


def test_one_long_name_does_not_widen_the_rest(tmp_path, capsys):
    def peak(first_name):
        names = [first_name, *(f"w{n % 999}" for n in range(1, 5000))]
        rows = "".join(f"c1,c{2 + n % 3},left,{name}\n" for n, name in enumerate(names))
        (path := tmp_path / "votes").write_text("left,right,choice,worker\n" + rows)
        study = make_study(tmp_path / str(len(first_name)))
        study.import_votes(path)
        tracemalloc.start()
        assert first_name in aggregate(names[::-1], names, np.ones(5000)).workers
        assert study.votes().worker[0] == first_name in study.aggregate().workers
        assert main(["aggregate", str(path), "--workers"]) == 0
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak("w" * 1000) < 1.5 * peak("w")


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
