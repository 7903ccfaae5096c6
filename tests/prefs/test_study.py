import csv
import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import PureWindowsPath

import numpy as np
import pytest
from PIL import Image

from replaymem import Field, PrefDB, ReplayBuffer, ReplayMemory, Segment, Sequences
from replaymem.cli import main
from replaymem.prefs import Crowd, Study, values
from replaymem.prefs.study import study_file

from ..support.helpers import assert_identical
from ..support.studies import clip, frames, make_study


@pytest.fixture
def study(tmp_path):
    return make_study(tmp_path / f"a study #%41{'?' * (os.name == 'posix')}.db")


def test_clips_and_votes_come_back(study):
    assert study.add_queries([("C2", "c1"), ("c1", "c3")]).tolist() == [1, 2]
    for choice in ["left", "tie", "skip"]:
        study.add_vote("c2", "c1", choice, " ann ")
    again = Study(study.path)
    assert_identical(again.clip("c3")["obs"], clip(3)["obs"])
    assert_identical(again.frames("c3"), frames(3))
    votes = again.votes()
    assert_identical(votes.label, [0, 0.5, np.nan])
    assert (set(votes.worker), set(votes.query), votes.swapped.all()) == ({"ann"}, {1}, True)
    assert not votes.simulated.any()
    assert [path.name for path in study.path.parent.iterdir()] == [study.path.name]


def test_image_observations_stand_in_for_frames(study):
    stacks = np.random.default_rng(0).integers(256, size=(3, 4, 20, 20), dtype=np.uint8)
    segment = Segment()
    for stack in stacks:
        segment.append(stack.transpose(1, 2, 0), 0)
    *images, plain = study.add_clips([{"obs": {"pixels": stacks}}, segment, clip(0)])
    for name in images:
        assert_identical(study.frames(name), stacks[:, -1])
    assert study.frames(plain) is None
    colour = stacks[:, :3].transpose(0, 2, 3, 1)
    opaque = np.concatenate([colour, np.full((3, 20, 20, 1), 255, np.uint8)], axis=3)
    for name in study.add_clips([{"obs": (np.zeros(3), opaque)}, stacks[:, None, :3]]):
        assert_identical(study.frames(name), colour)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.add_clips([clip(1), clip(2)], [frames(1)]), "one entry for each clip"),
        (lambda s: s.add_clips([clip(1)], [frames(1) / 255]), "must be uint8"),
        (lambda s: s.add_clips([clip(1), object()]), "cannot store a builtins.object"),
        (lambda s: s.add_queries([("c1", "c5"), ("c1", "c9")]), "no clip 'c9'"),
        (lambda s: s.add_queries([(0, 1)]), "no clip '0'"),
        (lambda s: s.add_queries([("c1", "C1")]), "with itself"),
        (lambda s: s.add_vote("c1", "c5", 1, "ann"), "choice must be one of"),
        (lambda s: s.add_vote("c1", "c5", "left", ""), "worker's name"),
        (lambda s: s.add_vote("c1", "c5", "left", "simulated oracle"), "both a simulated"),
    ],
)
def test_a_refused_call_changes_nothing(study, call, message):
    study.add_clips([clip(5)])
    study.simulate()
    before = study.path.read_bytes()
    with pytest.raises((TypeError, ValueError), match=message):
        call(study)
    assert study.path.read_bytes() == before


def test_other_files_are_refused_and_left_alone(study, tmp_path):
    (tmp_path / "text").write_text("left,right\n" * 99)
    with closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE t (x)")
    with closing(sqlite3.connect(study.path)) as db:
        db.execute("PRAGMA user_version = 3")
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        with pytest.raises(ValueError, match=r"not a study|newer replaymem"):
            Study(path)
        assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError):
        Study(tmp_path / "missing", create=False)


def test_simulated_votes_are_marked_and_not_repeated(study):
    assert [study.simulate(), study.simulate()] == [6, 0]
    assert study.simulate(Crowd([1, 1, 1]), 2, seed=0) == 12
    assert study.simulate(teacher="skip", threshold=9) == 6
    study.add_vote("c1", "c2", "left", "ann")
    votes = study.votes()
    assert votes.simulated.tolist() == [True] * 24 + [False]
    assert (votes.label[:18] == 0).all()
    assert votes.query[np.isnan(votes.label)].tolist() == [1]
    assert study.aggregate(simulated=False).labels.tolist() == [1]


def test_a_crowd_of_another_size_does_not_vote_again_under_one_name(tmp_path):
    study = make_study(tmp_path / "study", clips=12)
    counts = [study.simulate(Crowd([0.8] * workers), 3, seed=0) for workers in [20, 5, 30]]
    assert counts == [3 * 66, 0, 0]
    skipping = [study.simulate(Crowd([1]), teacher="skip", name="shy") for _ in range(2)]
    assert skipping == [66, 0]
    poor = study.add_clips([clip(0.001), clip(0.002)])
    study.add_queries([poor])
    assert study.simulate(Crowd([1]), teacher="skip", name="shy") == 0


def test_simulated_votes_count_only_where_there_is_no_real_one(study, capsys):
    def printed(*flags):
        assert main(["aggregate", str(study.path), *flags]) == 0
        return capsys.readouterr().out.splitlines()[1:]

    for worker in ["ann", "bo"]:
        study.add_vote("c1", "c2", "left", worker)
    real = printed("--workers")
    study.simulate(Crowd([1, 1, 1]), 3)
    study.add_vote("c1", "c3", "skip", "cy")
    for method in ["mace", "dawid-skene", "majority"]:
        found = study.aggregate(method)
        assert found.labels.tolist() == [1, 0, 0, 0, 0, 0]
    apart = [study.aggregate(simulated=kind).reliability for kind in [False, True]]
    assert_identical(study.aggregate().reliability, np.concatenate(apart))
    assert study.pref_dbs(0)[0].prefs[0][2][0] > 0.5
    assert [row.split(",")[2::4] for row in printed()[:2]] == [["left", "2"], ["right", "3"]]
    assert printed("--workers")[:2] == real
    assert [row.split(",")[3] for row in printed("--workers")[3:]] == ["1.0"] * 3
    assert {row.split(",")[0]: row.split(",")[3] for row in printed("--scores")}["c1"] == "8"


def test_a_learnt_reward_is_not_taken_for_the_truth(tmp_path):
    study, marked = Study(tmp_path / "study"), np.dtype("f4", metadata={"relabelled": True})
    clips = [
        {"reward": np.full(4, -n, marked), "extras": {"truth": np.full(4, n)}} for n in range(2)
    ]
    study.add_queries([study.add_clips(clips)])
    with pytest.raises(ValueError, match=r"c1 was cut after relabel.*pass reward="):
        study.simulate()
    with pytest.raises(ValueError, match="c1 has no 'true'"):
        study.simulate(reward="true")
    study.simulate(reward="truth")
    study.simulate(reward="reward", name="the model")
    assert study.votes().label.tolist() == [0, 1]


def test_clips_that_are_cut_after_relabel_are_known_by_it(tmp_path):
    buffer = ReplayBuffer(50, Field((), "float32"), Field((), "int64"), seed=0)
    buffer.add_episode(np.arange(51), np.zeros(50), np.arange(50))
    study, before = Study(tmp_path / "study"), buffer.sample_sequences(2, 5)
    study.add_queries([study.add_clips(before)])
    assert study.simulate() == 1
    buffer.relabel(lambda rows: -rows.reward)
    buffer.save(tmp_path / "saved")
    loaded = ReplayBuffer.load(tmp_path / "saved").sample_sequences(2, 5)
    assert values.is_relabelled(Sequences.concatenate([before, loaded]).reward)
    windows = buffer.sample_windows(2, 5)
    assert values.is_relabelled(windows.reward)
    assert buffer.sample_windows(2, 5, out=windows).reward is windows.reward
    assert main(["clips", str(tmp_path / "saved"), str(tmp_path), "--count=2", "--length=5"]) == 1
    study.add_queries([study.add_clips(buffer.sample_sequences(2, 5))])
    with pytest.raises(ValueError, match="pass reward="):
        study.simulate()


def test_so_are_those_cut_after_an_update_or_from_a_memorys_copy(tmp_path):
    memory = ReplayMemory(9, (), 1)
    memory.add_episode(0, [(0, 1, 1)] * 3)
    assert not values.is_relabelled(memory.buffer.sample_sequences(1, 2).reward)
    memory.buffer.update([0], reward=[5])
    clips = pickle.loads(pickle.dumps(memory)).buffer.sample_sequences(2, 2)
    assert values.is_relabelled(clips.reward)
    (database := PrefDB(1)).append(*clips, 1)
    for name in ["saved.npz", "saved.pkl.gz"]:
        database.save(tmp_path / name)
        assert PrefDB.load(tmp_path / name).prefs == database.prefs


def flip(study, column, bit):
    """Flips a bit of the first clip's frames or steps."""
    with closing(sqlite3.connect(study.path)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        blob = bytearray(db.execute(f"SELECT {column} FROM contents WHERE clip = 1").fetchone()[0])
        blob[bit // 8 % len(blob)] ^= 1 << bit % 8
        db.execute(f"UPDATE contents SET {column} = ? WHERE clip = 1", [bytes(blob)])


@pytest.mark.parametrize(
    ("column", "old"), [("frames", None), ("steps", None), ("steps", 1), ("steps", 2)]
)
def test_a_flipped_bit_never_gives_a_wrong_clip(study, data, tmp_path, column, old):
    if old:
        study = Study(shutil.copy(data / f"study_format_{old}.db", tmp_path))
    first = study.clip_ids()[0]
    read = study.frames if column == "frames" else study.clip
    right, found = values.content_key(read(first)), 0
    for bit in range(0, 1600, 11):
        flip(study, column, bit)
        try:
            assert values.content_key(read(first)) == right
        except ValueError as error:
            found += f"{column} of clip number 1 are damaged" in str(error)
        flip(study, column, bit)
    assert found > 100


def test_damage_is_found_by_inspect_and_before_training(study, capsys):
    study.simulate()
    flip(study, "steps", -200)
    with pytest.raises(ValueError, match="checksum"):
        study.pref_dbs()
    assert main(["inspect", str(study.path)]) == 1
    assert "checksum" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="only there does //tmp/a name a local file")
def test_sqlite_takes_the_address_of_a_windows_share(study):
    share = PureWindowsPath(f"/{study.path}")
    assert share.drive.startswith("\\\\")
    with closing(sqlite3.connect(study_file._uri(share), uri=True)) as db:
        assert db.execute("SELECT count(*) FROM clips").fetchone() == (4,)
    assert study_file._uri(PureWindowsPath(r"C:\a b\c")) == "file:///C:/a%20b/c?mode=rw"


def test_databases_have_soft_labels_and_a_lasting_split(tmp_path):
    study = make_study(tmp_path / "study", clips=15)
    study.simulate(Crowd([0.9] * 9), 3, seed=0)
    train, validation = study.pref_dbs(0.3)
    assert len(train) + len(validation) == 105
    assert 20 < len(validation) < 45
    batch = next(train.epoch(105))
    assert ((batch.label > 0) & (batch.label < 1)).all()
    truth = batch.left["reward"][:, 0] > batch.right["reward"][:, 0]
    assert np.mean((batch.label > 0.5) == truth) > 0.9

    twins = study.add_clips(map(clip, range(1, 16)))
    study.add_queries(twins[np.transpose(np.tril_indices(15, -1))])
    study.simulate()
    for before, after in zip([train, validation], study.pref_dbs(0.3), strict=True):
        assert {frozenset(p[:2]) for p in after.prefs} == {frozenset(p[:2]) for p in before.prefs}


def test_a_trainer_works_while_processes_vote(study):
    source = (
        "import sys, replaymem\n"
        "study = replaymem.prefs.Study(sys.argv[1])\n"
        "for _ in range(40): study.add_vote('c1', 'c2', 'left', sys.argv[2])"
    )
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(subprocess.check_call, [sys.executable, "-c", source, study.path, name])
            for name in "ab"
        ]
        while not all(run.done() for run in runs):
            study.add_queries([["c1", study.add_clips([clip(9)])[0]]])
            study.pref_dbs()
    assert [run.result() for run in runs] == [0, 0]
    assert len(study.votes().query) == 80


@pytest.mark.parametrize(("unvoted", "count"), [(0, 6), (1, 4)])
def test_any_truth_value_chooses_the_unvoted_pairs(study, tmp_path, unvoted, count):
    study.add_vote("c1", "c2", "tie", "Ann")
    study.add_vote("c3", "c4", "tie", "Ann")
    assert study.export_pairs(tmp_path / "out", unvoted=unvoted) == count


def test_pairs_go_out_and_votes_come_back_once(study, tmp_path, capsys):
    study.add_queries([["c1", study.add_clips([clip(5)])[0]]])
    study.add_vote("c1", "c2", "tie", "Ann")
    folder = tmp_path / "out"
    assert main(["export-pairs", str(study.path), str(folder), "--unvoted"]) == 0
    with Image.open(folder / "clips/c3.gif") as gif:
        assert (gif.n_frames, gif.convert("RGB").getpixel((0, 0))) == (6, (3, 0, 0))
    with np.load(folder / "clips/c5.npz") as arrays:
        assert sorted(arrays) == ["clip.action", "clip.obs"]

    header, *rows = csv.reader((folder / "pairs.csv").read_text().splitlines())
    filled = [header, *([*row[:4], max(row[:2]), "ANN"] for row in rows)]
    table = tmp_path / "votes.csv"
    table.write_text("\n".join(map(",".join, [*filled, ["c1", "c77", "", "", "tie", "bo"]])))
    with pytest.raises(ValueError, match="line 8: the study has no clip 'c77'"):
        study.import_votes(table)
    table.write_text("\n".join(map(",".join, filled)))
    assert [study.import_votes(table), study.import_votes(table)] == [6, 0]
    assert study.votes().label.tolist() == [0.5] + [0] * 6
    assert set(study.votes().worker) == {"Ann"}
    capsys.readouterr()
    assert main(["aggregate", str(study.path)]) == 0
    assert capsys.readouterr().out.splitlines()[1] == "c1,c2,tie,0.0,1.0,0.0,1,0"


def test_format_1_opens(data, tmp_path, capsys):
    study = Study(shutil.copy(data / "study_format_1.db", tmp_path))
    assert_identical(study.frames("c2"), frames(2))
    assert_identical(study.votes().label, [0, 0, 0, np.nan])
    assert main(["inspect", str(study.path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[name] for name in ["clips", "queries", "votes", "simulated"]] == [3, 3, 4, 3]


def test_a_worker_respelled_by_a_spreadsheet_is_the_same_worker(study, tmp_path):
    study.add_vote("c1", "c2", "left", "Ann Lee")
    study.add_vote("c1", "c2", "left", "7")
    study.add_vote("c1", "c3", "left", "Ann\xa0Lee")
    rows = "c1,c2,left,Ann\xa0Lee\nc1,c2,left,7.0\nc1,c3,left,7.0"
    (tmp_path / "votes").write_text(f"left,right,choice,worker\n{rows}", encoding="utf-8")
    assert study.import_votes(tmp_path / "votes") == 1
    assert study.votes().worker.tolist() == ["Ann Lee", "7"] * 2


def test_a_table_whose_numbers_lost_their_zeros_is_not_imported_again(study, tmp_path):
    for name in ["007", "7"]:
        (tmp_path / name).write_text(f"left,right,choice,worker\nc1,c2,left,{name}")
    assert [study.import_votes(tmp_path / "007") for _ in range(2)] == [1, 0]
    with pytest.raises(ValueError, match="line 2: '7' may be the number '007' in the study"):
        study.import_votes(tmp_path / "7")
    assert study.import_votes(tmp_path / "7", case_sensitive=True) == 1


def test_simulated_workers_whose_stored_names_have_odd_spaces_do_not_vote_again(study):
    study.simulate(name="my sim")
    with closing(sqlite3.connect(study.path)) as db, db:
        db.execute("UPDATE votes SET worker = 'my  sim'")
    assert study.simulate(name="my  sim") == 0
