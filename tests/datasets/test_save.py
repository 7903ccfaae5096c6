"""The export to LeRobot's format. `tests/integrations/lerobot_cases.py` has LeRobot read it."""

import json
import subprocess
import sys

import numpy as np
import pytest

import replaymem as rm
from replaymem import Field
from replaymem.cli import main
from replaymem.datasets.export import files, lerobot, statistics

from ..support.plain_replay import PlainReplay
from ..support.robots import CAMERA, FPS, LENGTHS, STATE, demonstrations, numbers_in

VECTOR, IMAGE = Field(2, "float32"), Field((16, 20, 3), "uint8")


@pytest.fixture(autouse=True)
def parquet(extra, one_arrow_child):
    extra("av"), extra("PIL")
    return extra("pyarrow.parquet")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def load_all(path, **options):
    return rm.datasets.load(path, last="repeat", **options)


def rows_of(buffer):
    return buffer.take(buffer.ids())


def meta(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text())


def filled(obs, action=VECTOR, extras=None, rows=3):
    random = np.random.default_rng(0)

    def made(fields):
        if isinstance(fields, dict):
            return {key: made(part) for key, part in fields.items()}
        if isinstance(fields, tuple):
            return tuple(map(made, fields))
        if isinstance(fields, rm.Text):
            return "=text"
        return random.integers(0, 100, fields.shape).astype(fields.dtype)

    buffer = rm.ReplayBuffer(rows, obs, action, extras=extras)
    states = [made(obs) for _ in range(rows + 1)]
    for n in range(rows):
        values = states[n], made(action), 0.0, states[n + 1], n == rows - 1
        buffer.add(*values, extras=extras and made(extras))
    return buffer


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("videos", [True, False])
def test_a_load_gives_the_rows_back(out, videos, in_pieces, monkeypatch):
    if in_pieces:
        for name, value in [("DATA_MB", 0), ("_GROUP_BYTES", 300), ("FILES_A_FOLDER", 3)]:
            monkeypatch.setattr(files, name, value)
        monkeypatch.setattr(lerobot, "_BLOCK_BYTES", 20_000)
        monkeypatch.setattr(lerobot, "_EPISODES_AT_ONCE", 3)
    rm.datasets.save(buffer := demonstrations(), out, fps=FPS, videos=videos)
    loaded = load_all(out)
    ours, back = rows_of(buffer), rows_of(loaded)
    for name in ["obs", "next_obs"]:
        given, found = getattr(ours, name), getattr(back, name)
        np.testing.assert_array_equal(found[STATE], given[STATE], strict=True)
        np.testing.assert_array_equal(numbers_in(found[CAMERA]), given[STATE][:, 0])
        assert np.abs(found[CAMERA].astype(int) - given[CAMERA]).mean() <= 4 * videos
    for name in ["action", "reward", "terminated", "truncated"]:
        np.testing.assert_array_equal(getattr(back, name), getattr(ours, name), strict=True)
    for name, values in ours.extras.items():
        np.testing.assert_array_equal(back.extras[name], values, strict=True)
    assert loaded.episodes().length.tolist() == LENGTHS
    assert back.extras["index"].tolist() == list(range(sum(LENGTHS)))
    assert len(list(out.glob("data/*/*"))) == (4 if in_pieces else 1)
    assert (out / "data/chunk-001").exists() == in_pieces


def test_videos_go_on_in_further_files(out, monkeypatch):
    monkeypatch.setattr(files, "VIDEO_MB", 0)
    rm.datasets.save(demonstrations([30, 20, 10]), out, fps=29.97)
    assert len(list(out.glob("videos/*/*/*.mp4"))) > 1
    assert meta(out)["fps"] == 29.97
    assert numbers_in(rows_of(load_all(out)).obs[CAMERA]).tolist() == list(range(60))


def test_a_view_is_numbered_afresh_and_odd_sizes_stay(out):
    buffer = demonstrations(size=(17, 47))
    rm.datasets.save(buffer.view(buffer.episodes().id[[1, 3]]), out, fps=FPS)
    back = rows_of(load_all(out))
    assert back.obs[CAMERA].shape == (6, 17, 47, 3)
    assert numbers_in(back.obs[CAMERA]).tolist() == [7, 20, 21, 22, 23, 24]
    assert back.extras["episode_index"].tolist() == [0, 1, 1, 1, 1, 1]
    assert (set(back.extras["task_index"]), set(back.extras["task"])) == ({0}, {"stack ✓"})


def test_a_mixture_of_buffers_of_jpeg(out, tmp_path):
    rm.datasets.save(demonstrations(), source := tmp_path / "source", fps=FPS)
    parts = [load_all(source, episodes=[n], store=rm.Jpeg()) for n in [0, 3]]
    rm.datasets.save(rm.Mixture(parts), out, like=source)
    back = rows_of(load_all(out))
    assert numbers_in(back.obs[CAMERA]).tolist() == [*range(7), *range(20, 25)]


def test_any_replay_with_interleaved_environments(out, caplog):
    buffer = PlainReplay(7, VECTOR, Field((), "int64"))
    for step in range(4):
        for env in range(2):
            buffer.add([step, env], step, 1.0, [step + 1, env], step == 3 and env == 1, env=env)
    rm.datasets.save(buffer, out, fps=5, task="walk")
    back = rows_of(load_all(out))
    assert back.obs[STATE].tolist() == [[1, 0], [2, 0], [3, 0], [0, 1], [1, 1], [2, 1], [3, 1]]
    assert back.extras["task"].tolist() == ["walk"] * 7
    assert (back.truncated.argmax(), back.terminated.argmax()) == (2, 6)
    for said in ["2 of 2 episodes lose the obs", "1 of 2 episodes have not", "have lost their"]:
        assert said in caplog.text


def test_a_terminal_in_mid_episode_stays_there(out, caplog):
    flags = {"terminated": [0, 1, 0, 1], "truncated": [0, 0, 0, 1], "after_terminal": "continue"}
    buffer = rm.datasets.from_arrays(np.arange(5.0), [0, 1, 2, 3], **flags, alpha=0.5)
    rm.datasets.save(buffer, out, fps=5)
    assert "both terminated and truncated" in caplog.text
    assert "priorities" in caplog.text
    loaded = load_all(out)
    assert rows_of(loaded).terminated.tolist() == [False, True, False, True]
    assert loaded.episodes().length.tolist() == [4]


def test_it_says_nothing_if_it_keeps_everything(out, caplog):
    rm.datasets.save(demonstrations(), out, fps=FPS, videos=False)
    assert not caplog.text


@pytest.mark.parametrize(
    ("obs", "names"),
    [
        (VECTOR, [STATE]),
        (IMAGE, ["observation.image"]),
        ({"pixels": IMAGE, "joints": VECTOR}, ["observation.image", STATE]),
        (
            {"images": {"top": IMAGE}, "qvel": VECTOR, "qpos": VECTOR},
            [CAMERA, "observation.qvel", STATE],
        ),
        ({"../a b": IMAGE}, ["observation.images....a_b"]),
        ({"observation.environment_state": VECTOR}, ["observation.environment_state"]),
        ((VECTOR, IMAGE), [STATE, "observation.images.1"]),
    ],
)
def test_plain_fields_get_lerobots_names(out, obs, names):
    rm.datasets.save(filled(obs), out, fps=FPS, videos=False)
    assert sorted(load_all(out).fields["obs"]) == sorted(names)


def test_every_form_of_field_is_exact(out, caplog):
    obs = {
        "first": Field((3, 16, 20), "uint8"),
        "grey": Field((16, 20), "uint8"),
        "stack": Field((4, 16, 16), "uint8"),
        "state": Field((2, 1, 3), "float64"),
    }
    extras = {name: Field(2, name) for name in ["bool", "uint64", "int8", "float16", "complex64"]}
    extras |= {"info": {"note": rm.Text()}, "index": VECTOR, "action_noise": VECTOR}
    buffer = filled(obs, {"arm": VECTOR, "grip": Field((), "bool")}, extras)
    rm.datasets.save(buffer, out, fps=FPS, videos=False)
    ours, back = rows_of(buffer), rows_of(load_all(out))
    pairs = [
        (back.obs["observation.images.first"], np.moveaxis(ours.obs["first"], 1, -1)),
        (back.obs["observation.images.grey"], ours.obs["grey"][..., None]),
        (back.obs["observation.stack"], ours.obs["stack"]),
        (back.obs[STATE], ours.obs["state"]),
        (back.extras["info.note"], ours.extras["info"]["note"]),
        *((back.action[f"action.{key}"], values) for key, values in ours.action.items()),
        *((back.extras[key], ours.extras[key]) for key in ["bool", "uint64", "int8", "float16"]),
        *((back.extras[f"extras.{key}"], ours.extras[key]) for key in ["index", "action_noise"]),
    ]
    for found, given in pairs:
        np.testing.assert_array_equal(found, given, strict=True)
    for said in ["'complex64' is left out", "stack is no single image", "named 'extras.index'"]:
        assert said in caplog.text


def test_state_joins_keys(out, tmp_path, caplog):
    buffer = filled({"pos": VECTOR, "hand": {"open": Field((), "bool")}, "object": VECTOR})
    rm.datasets.save(buffer, tmp_path / "without", fps=FPS)
    assert "has no observation.state" in caplog.text
    rm.datasets.save(buffer, out, fps=FPS, state=["hand/open", "pos"])
    obs = rows_of(buffer).obs
    joined = np.c_[obs["hand"]["open"], obs["pos"]]
    np.testing.assert_array_equal(rows_of(load_all(out)).obs[STATE], joined)


def test_statistics_are_numpys(out, parquet, monkeypatch):
    monkeypatch.setattr(lerobot, "_BLOCK_BYTES", 20_000)
    rm.datasets.save(buffer := demonstrations(), out, fps=FPS)
    rows, stats = rows_of(buffer), meta(out, "stats")
    third = parquet.read_table(out / "meta/episodes/chunk-000/file-000.parquet").to_pylist()[2]
    assert third["tasks"] == ["pick"]
    assert parquet.read_metadata(out / "data/chunk-000/file-000.parquet").num_row_groups == 4
    measures = {name: getattr(np, name) for name in ["min", "max", "mean", "std"]}
    measures["q90"] = lambda values, axis: np.quantile(values, 0.9, axis)
    for name, measure in measures.items():
        np.testing.assert_allclose(stats["action"][name], measure(rows.action, 0), 1e-6)
        np.testing.assert_allclose(
            third[f"stats/action/{name}"], measure(rows.action[8:20], 0), 1e-6
        )
        pixels = measure(rows.obs[CAMERA] / 255, (0, 1, 2))
        found = np.asarray(stats[CAMERA][name])
        assert (found.shape, found.dtype) == ((3, 1, 1), pixels.dtype)
        np.testing.assert_allclose(found, pixels[:, None, None])
    assert (stats[CAMERA]["count"], third["stats/action/count"]) == ([25], [12])


def test_quantiles_of_many_rows_are_drawn_from_them_all(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLE_NUMBERS", 2000)
    tally = statistics.Statistics(100_000, False, np.random.default_rng(0))
    for part in np.arange(100_000).reshape(50, -1):
        tally.add(part)
    assert tally.results()["q50"] == pytest.approx([50_000], rel=0.1)
    assert sum(map(len, tally._sample)) < 2500


@pytest.mark.parametrize(
    ("obs", "options", "error", "message"),
    [
        (VECTOR, {"fps": None}, ValueError, "needs fps"),
        (VECTOR, {"fps": 0}, ValueError, "fps must be above 0"),
        (VECTOR, {"format": "zarr"}, ValueError, "format must be 'lerobot'"),
        (VECTOR, {"task": 3}, TypeError, "task must be a str"),
        ({"a": VECTOR}, {"state": ["b"]}, ValueError, "state names 'b'"),
        (Field(2, "complex64"), {}, ValueError, "no place for"),
        ({"top": IMAGE, "images": {"Top": IMAGE}}, {}, ValueError, "both be named"),
    ],
)
def test_refusals_leave_nothing(out, obs, options, error, message):
    with pytest.raises(error, match=message):
        rm.datasets.save(filled(obs), out / "deeper", **{"fps": FPS} | options)
    assert not list(out.parent.iterdir())


def test_nothing_is_replaced_and_no_empty_dataset_made(out):
    with pytest.raises(ValueError, match="empty"):
        rm.datasets.save(rm.ReplayBuffer(1, VECTOR, VECTOR), out, fps=FPS)
    out.mkdir()
    with pytest.raises(FileExistsError):
        rm.datasets.save(filled(VECTOR), out, fps=FPS)
    assert list(out.parent.rglob("*")) == [out]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failure_halfway_leaves_nothing(out, error, monkeypatch):
    write, calls = files.Videos.write, iter(range(9))

    def fail(video, images):
        write(video, images)
        if next(calls) == 2:
            raise error

    monkeypatch.setattr(files.Videos, "write", fail)
    with pytest.raises(error):
        rm.datasets.save(buffer := demonstrations(), out, fps=FPS)
    assert not list(out.parent.iterdir())
    buffer.update([0], reward=[1.0])  # its pause has ended


@pytest.mark.posix
@pytest.mark.parametrize("videos", [True, False])
def test_a_full_disk_leaves_nothing(out, videos, extra):
    resource, buffer = extra("resource"), filled(Field((128, 128, 3), "uint8"), rows=40)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            rm.datasets.save(buffer, out, fps=FPS, videos=videos)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.parent.iterdir())


def test_the_next_export_removes_what_a_killed_one_left(out):
    script = f"""if True:
        import os, replaymem as rm
        rm.datasets.export.files.write_tasks = lambda *_: os._exit(9)
        rm.datasets.save(rm.datasets.from_arrays([0.0, 1.0], [0]), {str(out)!r}, fps=5)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 9
    assert list(out.parent.iterdir())
    assert not out.exists()
    rm.datasets.save(filled(VECTOR), out, fps=FPS)
    assert list(out.parent.iterdir()) == [out]


def test_convert_keeps_the_robot_of_a_lerobot_source(out, tmp_path, capsys):
    rm.datasets.save(demonstrations(), source := tmp_path / "source", fps=FPS)
    info = meta(source) | {"robot_type": "arm"}
    info["features"]["action"]["names"] = ["shoulder", "elbow"]
    (source / "meta/info.json").write_text(json.dumps(info))
    assert main(["convert", str(source), f"lerobot:{out}", "--episodes", "0,3"]) == 0
    assert "videos are lossy" in capsys.readouterr().out
    for key in ["features", "fps", "robot_type"]:
        assert meta(out)[key] == info[key]
    back = rows_of(load_all(out))
    assert numbers_in(back.obs[CAMERA]).tolist() == [*range(7), *range(20, 25)]
    assert back.extras["index"].tolist() == list(range(12))
    assert main(["convert", str(source), f"lerobot:{out}", "--force"]) == 1
    assert "will not be replaced" in capsys.readouterr().err


def test_convert_keeps_every_action_of_another_format(out, tmp_path, capsys):
    flags = {"terminals": [False] * 4, "timeouts": [False, True] * 2}
    np.savez(source := tmp_path / "a.npz", observations=np.eye(4), actions=range(4), **flags)
    assert main(["convert", str(source), f"lerobot:{out}"]) == 1
    assert "--fps" in capsys.readouterr().err
    assert main(["convert", str(source), str(out), "--fps", "5"]) == 1
    assert "lerobot:FOLDER" in capsys.readouterr().err
    assert main(["convert", str(source), f"lerobot:{out}", "--fps", "5", "--task", "go"]) == 0
    back = rows_of(load_all(out))
    assert (back.action.tolist(), set(back.extras["task"])) == ([0, 1, 2, 3], {"go"})
