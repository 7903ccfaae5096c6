"""The old crowd functions, and the commands that write the same files."""

import bz2
import collections
import itertools
import json
import pickle
import shutil

import gin
import numpy as np
import pytest

from replaymem import ReplayBuffer
from replaymem.cli import main
from replaymem.compat import sampling_utils as utils
from replaymem.prefs import load_dqn_replay
from replaymem.prefs.pipeline import read_pbz2

from ..support.helpers import assert_frequencies

FEATURES = {"label_better": 1, "label_equal": 0.5, "label_worse": 0}


@pytest.fixture
def folder(data, tmp_path):
    return shutil.copytree(data / "crowd", tmp_path / "crowd")


def parts(folder):
    return [read_pbz2(folder / f"synthetic_preference_{n}.pbz2", False) for n in range(1, 11)]


def records(terminal):
    rows = np.arange(len(terminal))
    return {"observation": rows[:, None], "action": rows, "reward": rows / 2, "terminal": terminal}


def test_the_originals_files_open(folder):
    assert sum(map(len, read_pbz2(folder / "clips.pbz2", False).values())) == 12
    assert sum(map(len, parts(folder))) == 60


def test_listing_and_loading_logs(data, tmp_path):
    logs = shutil.copytree(data / "dqn_replay/Toy/1/replay_logs", tmp_path / "logs")
    for name in ["README", "notes.3.txt", *[f"$store$_observation_ckpt.{n}.gz" for n in (10, 51)]]:
        (logs / name).touch()
    assert utils.enumerate_files(logs) == (["0", "1", "10", "2"], 4)
    loaded = utils.load_logs(logs, "2")
    assert loaded["observation"][[0, 8, 19], 0, 0].tolist() == [29, 20, 28]
    assert np.flatnonzero(loaded["terminal"]).tolist() == [0, 7, 9]


@pytest.mark.parametrize(
    ("terminal", "starts"),
    [([0, 1], {0: 1}), ([0, 0, 1], {0: 1, 1: 1}), ([1, 0, 2, 0, 0, 1, 0, 0], {1: 2, 3: 1, 4: 1})],
)
def test_an_episode_and_then_a_start_are_drawn_uniformly(terminal, starts):
    np.random.seed(0)
    source = records(np.array(terminal))
    clips = utils.draw_clips_from_records(source, 4000, 2)
    assert_frequencies([clip["start_ind"] for clip in clips], starts)
    rows = slice(clips[0]["start_ind"], clips[0]["end_ind"])
    for name in ["observation", "action", "reward"]:
        np.testing.assert_equal(clips[0][name], source[name][rows])
        assert not np.shares_memory(clips[0][name], source[name])


@pytest.mark.parametrize(("terminal", "longest"), [([0, 1, 1, 0, 0, 0], 2), ([0, 0, 0], 0)])
def test_no_episode_is_long_enough(terminal, longest):
    with pytest.raises(ValueError, match=f"the longest has {longest}"):
        utils.draw_clips_from_records(records(terminal), 1, 3)


@pytest.mark.parametrize(("suffixes", "counts"), [("0, 2", {"0": 2, "2": 3}), ("1,1", {"1": 5})])
def test_sample_clips_writes_a_plain_pickle(data, tmp_path, suffixes, counts):
    utils.sample_clips(str(data / "dqn_replay"), "1", "Toy", 5, 3, tmp_path / "a/b", suffixes)
    clips = pickle.loads(bz2.decompress((tmp_path / "a/b/clips.pbz2").read_bytes()))
    assert {suffix: len(group) for suffix, group in clips.items()} == counts


def test_the_generators():
    first = utils.get_reliability_generator([0.1, 0.2], 2)
    assert list(itertools.islice(first, 6)) == [(0.1, 0)] * 2 + [(0.2, 1)] * 4
    second = utils.get_reliability_generator2([0.1, 0.2, 0.3], 2)
    assert sorted(itertools.islice(second, 6)) == sorted([(0.1, 0), (0.2, 1), (0.3, 2)] * 2)
    with pytest.raises(ValueError, match="quota of 2"):
        next(second)


@pytest.mark.parametrize(
    ("asked", "each", "written"), [(9, 1, 9), (19, 1, 19), (100, 3, 99), (300, 2, 300)]
)
def test_preferences_and_their_features(folder, asked, each, written):
    utils.generate_synthetic_workers(0, 0, 10, folder)
    utils.generate_synthetic_preferences(asked, folder, each, -(-written // 10))
    utils.generate_features(folder, each)
    clips = [clip for group in read_pbz2(folder / "clips.pbz2", False).values() for clip in group]
    sizes = [len(part) // each for part in parts(folder)]
    assert (sum(sizes) * each, max(sizes) - min(sizes) <= 1) == (written, True)
    votes = np.concatenate(parts(folder))
    assert max(collections.Counter(vote["worker_id"] for vote in votes).values()) <= -(
        -written // 10
    )
    for query in votes.reshape(-1, each):
        workers = [vote["worker_id"] for vote in query]
        assert len(set(workers)) == each
        for vote in query:
            assert vote["clip_id1"] != vote["clip_id2"]
            for name, side in itertools.product(["observation", "action", "reward"], "12"):
                np.testing.assert_equal(vote[name + side], clips[vote["clip_id" + side]][name])
            assert vote["label"] == (1 + np.sign(vote["reward1"].sum() - vote["reward2"].sum())) / 2
            for feature, label in FEATURES.items():
                assert vote[feature] == (workers if label == vote["label"] else [-1] * each)


def test_the_global_seed_repeats_the_whole_pipeline(data, tmp_path):
    def run(seed):
        np.random.seed(seed)
        utils.sample_clips(data / "dqn_replay", 1, "Toy", 12, 3, tmp_path)
        utils.generate_synthetic_workers(7, 3, 10, tmp_path)
        utils.generate_synthetic_preferences(60, tmp_path, 3, 6)
        return [path.read_bytes() for path in sorted(tmp_path.iterdir())]

    assert run(1) == run(1) != run(2)


def test_refusals_leave_the_files_alone(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for kind in [AssertionError, ValueError]:
        with pytest.raises(kind, match="quotas add up to 50"):
            utils.generate_synthetic_preferences(60, folder, 3, 5)
    with pytest.raises(ValueError, match="does not hold 2 consecutive labels"):
        utils.generate_features(folder, 2)
    last = folder / "synthetic_preference_10.pbz2"
    before[last] = before[last][:-20]
    last.write_bytes(before[last])
    with pytest.raises(ValueError, match=r"preference_10\.pbz2 is damaged"):
        utils.generate_features(folder, 1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_one_clip_makes_no_pair(data, folder):
    utils.sample_clips(data / "dqn_replay", 1, "Toy", 1, 3, folder)
    with pytest.raises(ValueError, match="at least 2 clips, got 1"):
        utils.generate_synthetic_preferences(3, folder, 1, 9)


def test_gin_configures_the_functions(tmp_path):
    gin.parse_config("generate_synthetic_workers.n_workers = 4")
    try:
        utils.generate_synthetic_workers(2, 2, preference_path=tmp_path)
    finally:
        gin.clear_config()
    assert np.load(tmp_path / "synthetic_workers.npy").shape == (4,)


def inspect(path, capsys):
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("source", ["dqn_replay/Toy/1/replay_logs", "checkpoint_format_1.npz"])
def test_the_commands(data, tmp_path, capsys, source):
    out = str(tmp_path / "study")
    for command in [
        ["clips", str(data / source), out, "--count", "8", "--length", "2", "--seed", "0"],
        ["workers", out, "--count", "5"],
        ["preferences", out, "--count", "60", "--per-query", "3", "--quota", "12"],
        ["features", out, "--per-query", "3"],
    ]:
        assert main(command) == 0
    assert inspect(f"{out}/clips.pbz2", capsys)["steps"] == 16
    report = inspect(f"{out}/synthetic_preference_1.pbz2", capsys)
    assert report["preferences"] == sum(report["labels"].values()) == 6
    if source.endswith(".npz"):
        clip = read_pbz2(tmp_path / "study/clips.pbz2", False)["0"][0]
        first = ReplayBuffer.load(data / source).get([clip["start_ind"]])
        np.testing.assert_equal(
            clip["observation"]["stack"], [first.obs["stack"][0], first.next_obs["stack"][0]]
        )


@pytest.mark.parametrize("name", ["train.pkl.gz", "format_1.npz"])
def test_inspect_reads_preference_databases(data, capsys, name):
    report = inspect(data / "pref_db" / name, capsys)
    assert (report["segments"], report["labels"]) == (3, {"left": 1, "tie": 1, "right": 0})
    assert main(["inspect", str(data / "pref_db" / name)]) == 0
    assert "1 left, 1 tie, 0 right" in capsys.readouterr().out


def test_a_divisor_of_the_labels_a_query_is_refused(folder):
    utils.generate_synthetic_workers(0, 0, 10, folder)
    utils.generate_synthetic_preferences(60, folder, 3, 10)
    with pytest.raises(ValueError, match="3 labels a query, and not 1"):
        utils.generate_features(folder, 1)
    assert "label_equal" not in parts(folder)[0][0]


def test_a_logged_episode_that_meets_the_time_limit_is_truncated(data):
    buffer = load_dqn_replay(data / "dqn_replay/Toy/1/replay_logs", time_limit=10)
    rows = buffer.get(buffer.ids())
    assert rows.obs[rows.terminated, 0, 0].tolist() == [5, 21, 29, 33]
    assert rows.next_obs[rows.truncated, 0, 0].tolist() == [15]
