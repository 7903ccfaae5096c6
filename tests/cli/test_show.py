"""`replaymem show`, and `replaymem inspect --episodes`."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from replaymem import Field, History, ReplayBuffer, datasets
from replaymem.cli import footage, main

from ..support.commands import assert_listed
from ..support.helpers import scalar_buffer, walk

NUMBER = Field((), "float32")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def draw(monkeypatch):
    """Runs the command, and gives its figure's title, and its panels by the start of theirs."""
    figures, save = [], Figure.savefig

    def noting(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    def run(*arguments):
        assert main(["show", *map(str, arguments)]) == 0
        titles = [axes.get_title("left").split(":")[0] for axes in figures[-1].axes]
        return figures[-1].texts[0].get_text(), dict(zip(titles, figures[-1].axes, strict=True))

    monkeypatch.setattr(Figure, "savefig", noting)
    return run


@pytest.fixture
def source():
    buffer = scalar_buffer(7, num_envs=2)
    walk(buffer, range(3), [1, 2])
    walk(buffer, range(2), [50], env=1, truncated=True)
    walk(buffer, range(2, 6), [3, 4, 5], terminated=True)
    walk(buffer, range(3), [-1, -0.5], env=1)
    buffer.save("run $^$.npz")
    return "run $^$.npz"


def saved(obs, **options):
    """A checkpoint of one episode with these observations."""
    steps = len(next(iter(obs.values())) if isinstance(obs, dict) else obs) - 1
    datasets.from_arrays(obs, np.arange(steps), **options).save("one.npz")
    return "one.npz"


def test_the_table(source, capsys):
    assert main(["inspect", source, "--episodes"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "id  env  length  return  end",
        " 0    0       4      14  terminated, start evicted",
        " 2    1       1      50  truncated",
        " 6    1       2    -1.5  unfinished",
    ]


def test_the_csv_is_the_table_of_the_loaded_buffer(source, data, capsys):
    scalar_buffer().save("empty.npz")
    assert main(["inspect", "empty.npz", "--episodes", "--csv"]) == 0
    assert capsys.readouterr().out.count("\n") == 1
    for path in [source, *data.glob("checkpoint_format_*.npz")]:
        assert_listed(path, ReplayBuffer.load(path), capsys)


def test_the_picture_of_all_episodes(source, draw):
    title, panels = draw(source)
    assert title == "run $^$.npz: 3 episodes, 7 steps"
    points = {line.get_label(): line.get_xydata().tolist() for line in panels["return"].lines}
    assert points == {"truncated": [[2, 50]], "partial": [[0, 14], [6, -1.5]]}
    with Image.open(f"{source}.png") as image:
        assert len(image.getcolors(1 << 24)) > 10


def test_the_picture_of_an_episode_counts_the_steps_that_were_evicted(source, draw):
    title, panels = draw(source, "--episode", 0)
    assert title.endswith("episode 0: 4 steps, return 14, terminated")
    assert list(panels) == ["reward", "action", "obs"]
    assert panels["reward"].lines[0].get_xydata()[::2].tolist() == [[1, 2], [2, 3], [3, 4], [4, 5]]
    assert Path(f"{source}-episode-0.png").exists()


def test_a_huge_episode_keeps_its_spikes_and_gaps(draw, monkeypatch):
    monkeypatch.setattr(footage, "_PART_BYTES", 100_000)
    obs = {"a $^$": np.zeros(50_002), "wide": np.zeros((50_002, 12), np.float32)}
    obs["a $^$"][[31_337, 40_001, 40_002]] = 7, np.nan, np.inf
    obs["wide"][:, 5], obs["wide"][:, 6] = np.arange(50_002), np.nan
    _, panels = draw(saved(obs), "--episode", 0, "-o", "huge.png")
    curve, gaps = panels["obs['a $^$']; 2 not finite (red)"].lines
    steps, values = curve.get_data()
    assert len(steps) <= 4000
    assert (values.max(), steps[values.argmax()]) == (7, pytest.approx(31_337, abs=26))
    assert gaps.get_xdata() == pytest.approx([40_001], abs=26)
    levels = panels["obs['wide']"].images[0].get_array()
    np.testing.assert_allclose(levels[5], np.linspace(0, 1, levels.shape[1]), atol=0.01)
    assert levels.mask.all(1).tolist() == [row == 6 for row in range(12)]


def test_a_history_shows_its_newest_step_and_what_is_too_large_is_named(draw):
    obs = {"past": Field((6,), "int8"), "cloud": Field((2000, 3), "int8")}
    buffer = ReplayBuffer(9, obs, NUMBER, frame_stack={"past": History(2, [2, 1])})
    past = [[0, 0, 1, 2, 0, 3], [1, 2, 4, 5, 3, 6]]
    buffer.add_episode({"past": past, "cloud": np.zeros((2, 2000, 3))}, [0], [0])
    buffer.save("one.npz")
    axes = draw("one.npz", "--episode", 0)[1]["obs['past']"]
    assert [line.get_ydata()[0] for line in axes.lines] == [1, 2, 3]
    assert "too large to draw: obs['cloud']" in axes.get_xlabel()


def test_of_a_lerobot_dataset_only_the_episode_is_read(extra, draw, capsys):
    arrow, parquet, lengths = extra("pyarrow"), extra("pyarrow.parquet"), {0: 3, 4: 2}
    Path("robot/meta").mkdir(parents=True)
    features = {key: {"dtype": "float32", "shape": [1]} for key in ["action", "observation.state"]}
    info = {"codebase_version": "v2.1", "fps": 5, "chunks_size": 9, "features": features}
    info["data_path"] = "episode_{episode_index:06d}.parquet"
    Path("robot/meta/info.json").write_text(json.dumps(info))
    Path("robot/meta/tasks.jsonl").write_text("")
    listed = [json.dumps({"episode_index": n, "length": rows}) for n, rows in lengths.items()]
    Path("robot/meta/episodes.jsonl").write_text("\n".join(listed))
    for number, rows in lengths.items():
        table = arrow.table(dict.fromkeys(features, np.arange(rows, dtype="f4") + number))
        parquet.write_table(table, f"robot/episode_{number:06d}.parquet")
    assert_listed("robot", datasets.load("robot"), capsys)
    title, panels = draw("robot", "--episode", 2)
    assert "episode 2: 1 step" in title
    assert panels["action"].lines[0].get_ydata()[0] == 4
    assert [main(["show", "robot", "--episode", id]) for id in "13"] == [1, 1]
    Path("robot/episode_000000.parquet").unlink()
    title, panels = draw("robot", "--episode", 3, "--last=repeat")
    assert "episode 3: 2 steps" in title
    assert panels["action"].lines[0].get_ydata()[::2].tolist() == [4, 5]


def film(steps=4):
    """Frames of odd sides, whose top left corner gets redder."""
    frames = np.zeros((steps, 33, 47, 3), np.uint8)
    frames[:, 16:] = 0, 0, 255
    frames[:, :16, :24, 0] = np.linspace(0, 255, steps).round()[:, None, None]
    return frames


def stacked(frames, axis, join=np.stack):
    return join([np.concatenate([frames[:1], frames[:-1]]), frames], axis)


RGB = film()
RED, FIRST = RGB[..., 0], RGB.transpose(0, 3, 1, 2)
COLOURED = {
    "channels last": (RGB, {}),
    "channels first": (FIRST, {}),
    "opaque": (np.concatenate([RGB, np.full_like(RGB[..., :1], 255)], 3), {}),
    "floats to 1": (RGB / 255, {}),
    "floats about 0": (RGB / 127.5 - 1, {}),
    "floats to 255": (RGB.astype(np.float32), {}),
    "a stack": (stacked(RGB, 1), {"frame_stack": 2}),
    "a stack last": (stacked(RGB, 4), {"frame_stack": 2, "stack_axis": -1}),
    "an undeclared stack": (stacked(RGB, 1), {}),
    "joined channels": (stacked(FIRST, 1, np.concatenate), {"frame_stack": 2}),
}
GREY = {
    "grey": (RED, {}),
    "one channel": (RED[..., None], {}),
    "depth with holes": (np.where(RGB[..., 2], np.nan, RED / 50 + 2), {}),
    "a grey stack": (stacked(RED, 1), {"frame_stack": 2}),
    "three greys": (np.stack([0 * RED, RED // 2, RED], 3), {"frame_stack": 3, "stack_axis": -1}),
}


@pytest.mark.parametrize("name", COLOURED | GREY)
def test_every_kind_of_camera_gives_the_same_frames(name):
    obs, options = (COLOURED | GREY)[name]
    buffer = datasets.from_arrays(obs, np.arange(3), **options)
    frames = [frame for (frame,) in footage.Footage(buffer, 0, for_video=True).frames()]
    expected = RGB if name in COLOURED else RED[..., None].repeat(3, 3)
    assert np.array(frames).tolist() == expected.tolist()


def test_a_picture_has_stills_of_each_camera(draw):
    strip = draw(saved({"eye": RGB}), "--episode", 0)[1]["obs['eye']"].images[0].get_array()
    assert strip[0, 5::49, 0].tolist() == [0, 85, 170]


def test_a_video_has_every_frame_of_every_camera(extra, monkeypatch):
    av, frames = extra("av"), film(10)
    monkeypatch.setattr(footage, "_PART_BYTES", 20_000)
    source = saved({"left": frames, "right": frames[::-1, ..., 0]})
    assert main(["show", source, "--episode", "0", "-o", "it's: $1.mp4", "--fps", "12.5"]) == 0
    with Path("it's: $1.mp4").open("rb") as file, av.open(file) as video:
        assert video.streams.video[0].average_rate == 12.5
        shown = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert shown.shape == (10, 166, 2 * 236, 3)
    np.testing.assert_allclose(shown[:, 40, 40], frames[:, 0, 0], atol=8)
    np.testing.assert_allclose(shown[:, 40, 276, 1], frames[::-1, 0, 0, 0], atol=8)


@pytest.mark.linux
def test_a_directory_is_shown_while_another_writes_to_it(draw, capsys):
    def write():
        while not stop.wait(0.002):
            walk(buffer, range(9), range(8), terminated=True)

    stop = threading.Event()
    with scalar_buffer(2_000_000, directory="ring") as buffer:
        walk(buffer, range(9), range(8), terminated=True)
        (writer := threading.Thread(target=write)).start()
        try:
            assert main(["inspect", "ring", "--episodes", "--csv"]) == 0
            *ended, _ = (line.split(",") for line in capsys.readouterr().out.splitlines()[1:])
            assert all(cells[3:6] == ["8", "28.0", "True"] for cells in ended)
            assert "8 steps, return 28" in draw("ring", "--episode", 0)[0]
        finally:
            stop.set()
            writer.join()
        assert buffer.stats()["silent_resets"] == 0
        assert main(["show", "ring", "-o", "ring/ring"]) == 1
        assert "would overwrite the source" in capsys.readouterr().err


@pytest.mark.linux
def test_a_video_holds_no_writer_up_and_an_eviction_leaves_the_old_one(extra, monkeypatch, capsys):
    def evicting(camera, *arguments):
        buffer.clear()  # which would wait for ever, or raise, in a pause
        return frames(camera, *arguments)

    extra("av")
    frames, target = footage.Camera.frames, Path("old.mp4")
    monkeypatch.setattr(footage, "_PART_BYTES", 1)
    monkeypatch.setattr(footage.Camera, "frames", evicting)
    target.write_bytes(b"old")
    with datasets.from_arrays(RGB, np.arange(3), directory="ring") as buffer:
        assert main(["show", "ring", "--episode", "0", "-o", "old.mp4"]) == 1
    assert "evicted while it was being read" in capsys.readouterr().err
    assert (target.read_bytes(), len(list(Path().iterdir()))) == (b"old", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show --episode 1", "there is no episode 1"),
        (f"show --episode {10**30}", "there is no episode"),
        ("show -o all.mp4", "choose it with --episode"),
        ("show --episode 0 -o one.mp4", "nothing to film"),
        ("show --episode 0 -o one.mp4 --fps nan", "--fps must be"),
        ("show -o notes.txt", "no kind of picture"),
        ("show -o missing/all.png", "there is no folder missing"),
        ("show -o run.png", "would overwrite the source"),
        ("inspect --csv", "for the table of --episodes"),
    ],
)
def test_refusals_write_nothing(source, capsys, arguments, message):
    before = Path(source).rename("run.png").read_bytes()
    assert main([*arguments.split(), "run.png"]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in Path().iterdir()] == [before]
