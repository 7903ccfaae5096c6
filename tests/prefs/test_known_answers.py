"""Gold, attention checks, named clips and splits by clip."""

import csv

import numpy as np
import pytest

from replaymem.cli import main
from replaymem.prefs import Study, aggregate

from ..support.studies import clip, frames, make_study


@pytest.mark.parametrize("method", ["mace", "dawid-skene"])
def test_a_few_known_answers_overrule_a_majority_that_misread_the_question(method):
    rng = np.random.default_rng(0)
    truth, query = rng.integers(2, size=300), np.arange(300).repeat(7)
    worker = np.concatenate([rng.permutation(10)[:7] for _ in truth])
    is_right = (rng.random(len(query)) < 0.9) == (worker < 4)
    votes = query, worker, np.where(is_right, truth[query], 1 - truth[query])
    assert np.mean(aggregate(*votes, method).labels == truth) < 0.3
    found = aggregate(*votes, method, gold={**dict(enumerate(truth[:20])), 999: 1})
    assert np.mean(found.labels == truth) > 0.85
    assert found.soft_labels[:20].tolist() == truth[:20].tolist()
    assert found.reliability[:4].min() > 0.75 > 0.4 > found.reliability[4:].max()


@pytest.mark.parametrize("method", ["mace", "dawid-skene", "majority"])
def test_gold_checks_lone_votes_and_empty_gold_changes_nothing(method):
    votes = list("abcdef"), [0, 1] * 3, [1, 1, 0, 0, 1, 0]
    found = aggregate(*votes, method, gold={"a": 1, "b": 0, "c": 0, "d": 1})
    assert found.reliability[0] > found.reliability[1]
    np.testing.assert_equal(aggregate(*votes, method, gold={}), aggregate(*votes, method))
    for gold, cause in [({1: "left"}, "1, 0.5 or 0"), ({"1": 1}, "queries are numbers")]:
        with pytest.raises(ValueError, match=cause):
            aggregate([1], [1], [1], method, gold=gold)


def test_a_studys_checks_are_its_gold_and_score_its_workers(tmp_path, capsys):
    study = make_study(tmp_path / "study", clips=11)
    study.add_queries([["c11", "c2"], ["c3", "c4"], ["c1", "c2"]], [0, "tie", np.nan])
    (number,) = study.add_queries([["c11", "c2"]], ["left"])
    assert sorted(study.gold().items()) == [(number, 0), (number + 1, 0.5)]
    for bad, cause in [([1, 1], "different answers"), (["skip", 1], "an answer"), ([1], "2 pairs")]:
        with pytest.raises(ValueError, match=cause):
            study.add_queries([["c5", "c6"], ["c6", "c5"]], bad)
    for worker, choice in [("ann", "left"), ("bo", "right"), ("cy", "right"), ("di", "skip")]:
        study.add_vote("c11", "c2", choice, worker)
    assert study.aggregate().labels.tolist() == [0]

    assert main(["aggregate", str(study.path), "--workers"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["checks_passed"] + row["checks"] for row in rows] == ["11", "01", "01", "01"]
    assert rows[0]["reliability"] > rows[1]["reliability"]
    assert main(["aggregate", str(study.path)]) == 0
    assert "c2,c11,right,0.0,0.0,1.0" in capsys.readouterr().out
    assert main(["aggregate", str(study.path), "--scores"]) == 0
    assert capsys.readouterr().out.split()[1].startswith("c11,")
    assert study.export_pairs(tmp_path / "batch", unvoted=True) == 55


def test_names_are_the_ids_of_calls_tables_and_exports(tmp_path):
    study, names = Study(tmp_path / "study"), ["../Expert 1.mp4", "c4", 77]
    assert study.add_clips(map(clip, range(3)), map(frames, range(3)), names).tolist() == list(
        map(str, names)
    )
    assert study.add_clips([clip(4)]).tolist() == ["c5"]
    assert (study.clip("c4")["reward"][0], study.clip(77)["reward"][0]) == (1, 2)
    study.add_queries([[names[0], "c4"]])
    (tmp_path / "votes").write_text("winner,loser\n77.0,../expert 1.MP4\n")
    assert [study.import_votes(tmp_path / "votes") for _ in range(2)] == [1, 0]
    _, left, right = study.queries()
    assert (left if study.votes().label[0] else right)[1] == "77"

    study.export_pairs(tmp_path / "batch")
    rows = list(csv.DictReader((tmp_path / "batch/pairs.csv").read_text().splitlines()))
    files = {row[side]: row[f"{side}_clip"] for row in rows for side in ["left", "right"]}
    assert files == {name: f"clips/c{n}.gif" for n, name in enumerate(map(str, names), 1)}
    for bad in [["x", "C4"], ["x", "X"], ["x", "c5"], ["x", " "], ["x", "#N/A"], ["x"], "xy"]:
        with pytest.raises(ValueError, match="name"):
            study.add_clips([clip(1), clip(2)], names=bad)
    with pytest.raises(ValueError, match="no clip 'c1'"):
        study.clip("c1")
    assert len(study.clip_ids()) == 4


def test_a_split_by_clip_has_no_clip_on_both_sides_as_the_study_grows(tmp_path):
    def split(clips):
        study = make_study(tmp_path / str(clips), clips)
        study.simulate()
        return study.pref_dbs(0.2, split_by="clip")

    (train, held_out), (later_train, later_held_out) = split(30), split(90)
    assert not set(later_train.segments) & set(later_held_out.segments)
    assert set(train.segments) < set(later_train.segments)
    assert set(held_out.segments) < set(later_held_out.segments)
    assert 0.08 < len(later_held_out) / (len(later_train) + len(later_held_out)) < 0.35


def test_anonymous_votes_count_alike_and_are_known_again_by_their_content(tmp_path):
    def imported(*rows):
        (tmp_path / "votes").write_text("\n".join(["left,right,choice", *rows]))
        return study.import_votes(tmp_path / "votes")

    study = make_study(tmp_path / "study")
    rows = (
        ["c1,c2,left"] * 6 + ["c1,c2,right"] * 4 + ["c1,c3,left", "c2,c3,left", "c3,c4,left"] * 10
    )
    assert [imported(*rows), imported(*rows[::-1])] == [40, 0]
    assert study.aggregate().soft_labels[0] == 0.6
    assert [imported(*rows, "c1,c3,left"), imported("c1,c3,left", "c4,c1,tie")] == [1, 2]
    study.add_vote("c1", "c4", "tie", "ann")
    assert study.aggregate().labels[0] == 1
