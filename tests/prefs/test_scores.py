import numpy as np
import pytest

from replaymem import PrefDB, prefs
from replaymem.prefs import pairs_from_ranking, pairs_from_ratings, score_clips, scores

from ..support.studies import clip


def simulated(clips=30, votes=900, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=clips)
    left, right = prefs.draw_pairs(clips, votes, replace=True, seed=rng).T
    label = prefs.teach(truth[left, None], truth[right, None], "noisy", seed=rng)
    return truth - truth.mean(), left, right, label


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("penalty", [0, 0.01, 1, 30])
def test_scores_agree_with_choix(extra, penalty):
    _, left, right, label = simulated()
    label[::7], label[::11] = 0.5, 0.75
    quarters = [  # choix takes whole wins, so each vote is four
        (a, b) if quarter < 4 * share else (b, a)
        for a, b, share in zip(left, right, label, strict=True)
        for quarter in range(4)
    ]
    theirs = extra("choix").opt_pairwise(30, quarters, alpha=2 * penalty, tol=1e-10)
    ours = score_clips(left, right, label, penalty=penalty).scores
    np.testing.assert_allclose(ours, theirs - theirs.mean(), atol=1e-6)


@pytest.mark.parametrize("worker", [None, np.arange(3000) // 5], ids=["alike", "five votes each"])
def test_errors_match_the_spread_over_repeated_studies(worker):
    misses = []
    for seed in range(15):
        truth, *votes = simulated(votes=3000, seed=seed)
        found = score_clips(*votes, worker=worker, penalty=0.1)
        misses += list((found.scores - truth) / found.errors)
    assert 0.9 < np.std(misses) < 1.1


@pytest.mark.filterwarnings("ignore:no chain of votes")
@pytest.mark.parametrize(("votes", "penalty"), [(150, 0.05), (300, 1), (2000, 0)])
def test_errors_of_many_clips_match_the_exact_ones(monkeypatch, votes, penalty):
    _, left, right, label = simulated(100, votes)
    exact = score_clips(left, right, 0.1 + 0.8 * label, penalty=penalty).errors
    monkeypatch.setattr(scores, "_QUICK_TO_INVERT", 0)
    monkeypatch.setattr(scores, "_MOST_TO_INVERT", 0)
    monkeypatch.setattr(scores, "_SAMPLING_ROUNDS", 10**6)
    monkeypatch.setattr(scores, "_ERROR_PRECISION", 0.02)
    sampled = score_clips(left, right, 0.1 + 0.8 * label, penalty=penalty).errors
    np.testing.assert_allclose(sampled, exact, rtol=0.07)
    assert np.mean(sampled / exact) == pytest.approx(1, abs=0.01)


def test_errors_that_sampling_cannot_find_are_exact_or_nan(monkeypatch):
    chain = np.arange(200), np.arange(1, 201), np.full(200, 0.5)
    exact = score_clips(*chain, penalty=0).errors
    monkeypatch.setattr(scores, "_QUICK_TO_INVERT", 0)
    monkeypatch.setattr(scores, "_SAMPLING_ROUNDS", 8000)
    np.testing.assert_array_equal(score_clips(*chain, penalty=0).errors, exact)
    monkeypatch.setattr(scores, "_MOST_TO_INVERT", 0)
    assert np.isnan(score_clips(*chain, penalty=0).errors).all()


def test_two_clips_have_the_textbook_values():
    found = score_clips(["b"] * 5, ["a"] * 5, [1, 1, 1, 0, np.nan], penalty=0)
    assert found.clips.tolist() == ["a", "b"]
    np.testing.assert_allclose(found.scores, np.log(3) * np.array([-0.5, 0.5]))
    np.testing.assert_allclose(found.errors, (4 * 0.75 * 0.25) ** -0.5 / 2)


def test_careless_workers_count_for_little():
    truth, left, right, label = simulated(votes=6000)
    worker = np.arange(6000) % 10
    label = np.where(worker < 3, 1, np.where(worker < 5, 1 - label, label))
    plain, weighed = (score_clips(left, right, label, worker=by).scores for by in [None, worker])
    assert np.corrcoef(truth, weighed)[0, 1] > 0.97 > np.corrcoef(truth, plain)[0, 1]


def test_an_unbeaten_clip_and_groups_that_never_met():
    chain = np.arange(300), np.arange(1, 301), np.ones(300)
    for penalty in [1, 1e-9]:
        found = score_clips(*chain, penalty=penalty)
        assert np.isfinite(found[1:]).all()
        assert found.scores.argmax() == 0
    with pytest.raises(ValueError, match=r"1 never beats 0.*penalty above 0"):
        score_clips(*chain, penalty=0)
    apart = ["a", "c"], ["b", "d"], [0.5, 0.7]
    with pytest.warns(UserWarning, match="no chain of votes compares 'a' with 'c'"):
        assert np.isfinite(score_clips(*apart)[1:]).all()
    with pytest.raises(ValueError, match="no chain of votes"):
        score_clips(*apart, penalty=0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: score_clips([1], [1], [1]), "with itself"),
        (lambda: score_clips([1], [2], [2]), "from 0 to 1"),
        (lambda: score_clips([1, 3], [2], [1]), "left has shape"),
        (lambda: score_clips([1], [2], [np.nan]), "no vote"),
        (lambda: pairs_from_ranking(["a", "b", "a"]), "'a' twice"),
        (lambda: pairs_from_ratings([[1, 2]]), "one finite number a clip"),
        (lambda: prefs.teach([[1]], [[2]], beta=2), "noisy teacher alone"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_rankings_and_ratings_give_their_order_back():
    pairs, labels = pairs_from_ranking(["c", "a", "b"])
    assert score_clips(*pairs.T, labels).scores.argsort().tolist() == [1, 0, 2]
    pairs, labels = pairs_from_ratings({"z": 0.4, "y": np.nan, "x": 0.3, "w": 1}, margin=0.1)
    assert (pairs.tolist(), labels.tolist()) == ([["z", "x"], ["z", "w"], ["x", "w"]], [0.5, 0, 0])


@pytest.mark.parametrize("beta", [0, 0.5, 3])
def test_the_noisy_teachers_rationality(beta):
    labels = prefs.teach(np.ones((20_000, 1)), np.zeros((20_000, 1)), "noisy", beta=beta, seed=0)
    assert labels.mean() == pytest.approx(1 / (1 + np.exp(-beta)), abs=0.015)


def test_extend_is_a_loop_of_append_that_skips_nan_and_refuses_whole():
    clips, pairs = list(map(clip, range(4))), [[0, 1], [2, 3], [1, 2], [0, 2], [2, 0]]
    labels, db, plain = [1, np.nan, 0.25, 0, 0.5], PrefDB(3), PrefDB(3)
    assert db.extend(clips, pairs, labels) == 4
    for (left, right), label in zip(pairs, labels, strict=True):
        if label == label:
            plain.append(clips[left], clips[right], (label, 1 - label))
    for bad in [([[0, 1], [0, 4]], [1, 1]), ([[0, -1]], [1]), ([[0, 1]], [2]), ([[0, 1]], [1, 1])]:
        with pytest.raises(ValueError, match=r"pairs|labels"):
            db.extend(clips, *bad)
    assert (db.prefs, db.seg_refs, db.segments.store) == (
        plain.prefs,
        plain.seg_refs,
        plain.segments.store,
    )
    assert db.extend({"a": clips[0], "b": clips[3]}, [["a", "b"]], [1]) + db.extend([], [], []) == 1


def test_the_loss_minds_masks_and_the_final_observation(extra):
    torch, loss = extra("torch"), extra("replaymem.integrations.torch").preference_loss
    db, weight = PrefDB(9), torch.tensor(0.3, requires_grad=True)
    db.extend([clip(1, steps=2), clip(2, steps=5), clip(3, steps=1)], [[0, 1], [2, 0]], [0.8, 0])
    batch = next(db.epoch(2, shuffle=False))
    gaps = 0.3 * np.array([2 - 10, 3 - 2]) + [2 - 5, 1 - 2]
    wanted = np.mean(np.logaddexp(0, gaps) - [0.8, 0] * gaps)
    for function in [
        lambda obs, action: weight * obs[..., 0] + action + 1,
        lambda obs, action, next_obs: torch.stack([weight * next_obs[..., :1] + 1] * 3),
        lambda clips: weight * clips["obs"][..., 0] + 1,
    ]:
        assert loss(function, batch).item() == pytest.approx(wanted, rel=1e-5)
    assert loss(function, batch.torch()).requires_grad
    with pytest.raises(ValueError, match=r"gave the shape \(2, 5, 2\)"):
        loss(lambda obs, action: obs, batch)
