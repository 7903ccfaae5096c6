import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from replaymem import ReplayBuffer, datasets
from replaymem._os import limits
from replaymem.cli import main
from replaymem.datasets import lerobot, steps
from replaymem.datasets.filling import Job
from replaymem.datasets.readers import video
from replaymem.datasets.readers.lerobot_meta import Meta

from ..support.helpers import assert_identical
from . import lerobot_layout as layout
from .layouts import expected, loaded, play
from .lerobot_layout import CAMERA, STATE, picture, write_lerobot, write_parquet, write_video

EPISODES = play([9, 1, 12, 5, 3], [1, 0, 0, 1, 0])
BOUNDS = np.cumsum([0, 9, 1, 12, 5, 3])
ROWS, VIDEO = "data/chunk-000/file-000.parquet", f"videos/{CAMERA}/chunk-000/file-000.mp4"
LISTING = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture(autouse=True)
def parquet(extra, monkeypatch, one_arrow_child):
    monkeypatch.setattr(steps, "_BLOCK_ROWS", 4)
    monkeypatch.setenv("SVT_LOG", "0")
    extra("av")
    return extra("pyarrow.parquet")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def root(path):
    return write_lerobot(path, EPISODES, camera="libx264")


@pytest.fixture
def rewrite(parquet):
    def change(file, **changes):
        rows = parquet.read_table(file).to_pydict()
        write_parquet(file, rows | {key: how(rows.get(key)) for key, how in changes.items()})

    return change


@pytest.fixture
def decoded(monkeypatch):
    """The time of each frame that comes out of a decoder."""
    times, checked = [], video.Video._checked

    def noted(self, frames):
        return (times.append(frame.time) or frame for frame in checked(self, frames))

    monkeypatch.setattr(video.Video, "_checked", noted)
    return times


def declare(root, **changes):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= changes.pop("features", {})
    (root / "meta/info.json").write_text(json.dumps(info | changes))


def whole(root, **options):
    buffer = datasets.load(root, last="repeat", **options)
    return buffer.take(buffer.ids())


def plain_frames(root):
    import av

    frames = []
    for file in sorted(root.glob("videos/**/*.mp4")):
        with av.open(str(file)) as opened:
            frames += [frame.to_ndarray(format="rgb24") for frame in opened.decode(video=0)]
    return np.stack(frames)


def refused(root, cause, **options):
    with pytest.raises(ValueError, match=cause):
        whole(root, **options)


@pytest.mark.parametrize("camera", ["libsvtav1", "libx264", "png"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_row_gets_its_own_frame_and_task(version, camera, path):
    write_lerobot(path, EPISODES, version, camera)
    drawn = np.stack([picture(row) for row in range(30)])
    frames = drawn if camera == "png" else plain_frames(path)
    assert abs(frames.astype(int) - drawn).mean(axis=(1, 2, 3)).max() < 9
    rows = whole(path)
    assert_identical(rows.obs[CAMERA], frames)
    following = np.arange(1, 31) - np.isin(np.arange(1, 31), BOUNDS)
    assert_identical(rows.next_obs[CAMERA], frames[following])
    assert_identical(rows.obs[STATE], np.concatenate([each.obs[:-1] for each in EPISODES]))
    assert rows.extras["index"].tolist() == list(range(30))
    assert rows.extras["task"][8:11].tolist() == ["pick it up", "=posez-le là", "pick it up"]
    for number in range(5):  # each but the first of a video begins at a seam
        alone = whole(path, episodes=[number]).obs[CAMERA]
        assert_identical(alone, frames[BOUNDS[number] : BOUNDS[number + 1]])


def test_no_step_bootstraps_from_a_made_up_state_unless_the_caller_says(path, caplog):
    write_lerobot(path, EPISODES)
    assert loaded(datasets.load(path), STATE) == expected(EPISODES, False, "drop")
    assert "were dropped: 3; for imitation, last='repeat'" in caplog.text
    assert loaded(datasets.load(path, last="repeat"), STATE) == expected(EPISODES, False, "repeat")


@pytest.mark.parametrize(("flags", "rows"), [([], 30), (["--last=drop"], 27)])
def test_convert_to_lerobot_keeps_every_row(flags, rows, path, tmp_path):
    write_lerobot(path, EPISODES)
    assert main(["convert", str(path), f"lerobot:{tmp_path / 'out'}", *flags]) == 0
    assert len(whole(tmp_path / "out").ids) == rows


def test_a_steps_episode_is_found_without_decoding(root, decoded):
    job = Job("", print)
    found = [lerobot.episode_with(Meta(root), job, step) for step in [8, 9, 19, 20, 26, 27]]
    assert (found, decoded) == ([(0, 0), (2, 9), (2, 9), (3, 20), (4, 25), None], [])


def test_done_in_the_middle_goes_on_and_is_no_end_where_it_marks_a_truncation(path):
    flags = {"next.done": np.arange(4) > 1, "next.truncated": np.arange(4) > 2}
    write_lerobot(path, play([4], [0]), change=lambda rows: rows | flags)
    buffer = datasets.load(path, last="repeat")
    rows = buffer.take(buffer.ids())
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 0, 1, 0], [0, 0, 0, 1])
    assert buffer.episodes().length.tolist() == [4]


def test_stray_keys_find_their_places(path):
    def stray(rows):
        count, action = len(rows["index"]), rows.pop("action")
        rows |= {"state": rows.pop(STATE), "action.arm": action.repeat(2, 1), "action.hand": action}
        rows["reward"] = rows.pop("next.reward")
        grid = [[[1, 2, 3], [4, 5, 6]]] * count
        return rows | {"observation.grid": grid, "observation.words": ["go"] * count}

    rows = whole(write_lerobot(path, EPISODES, camera="png", change=stray))
    assert sorted(rows.obs) == ["observation.grid", CAMERA, "state"]
    assert rows.obs["observation.grid"][29].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert {key: a.shape for key, a in rows.action.items()} == {
        "action.arm": (30, 2),
        "action.hand": (30, 1),
    }
    assert_identical(rows.reward[:9], EPISODES[0].reward)
    assert rows.extras["observation.words"][0] == "go"


def test_depths_keep_their_dtype_and_size(path):
    depth = np.uint16(np.arange(400).reshape(20, 20) * 150)
    write_lerobot(
        path, play([2], [0]), change=lambda rows: rows | {"depth": [layout.png(depth)] * 2}
    )
    declare(path, features={"depth": {"dtype": "image"}})
    assert_identical(whole(path).obs["depth"][1], depth[..., None])
    declare(path, features={"far": {"dtype": "video", "info": {"video.is_depth_map": True}}})
    with pytest.warns(UserWarning, match="left out 'far', a video of depths"):
        assert list(whole(path).obs) == [STATE, "depth"]


def test_a_frame_is_the_one_at_its_timestamp(root, rewrite):
    stamps = [0, 0.04, 0.2, 0.26, 0.5, 0.5, 0.6, 0.7, 0.8]
    rewrite(root / ROWS, timestamp=lambda old: stamps + old[9:])
    assert_identical(whole(root).obs[CAMERA][:9], plain_frames(root)[[0, 0, 2, 3, 5, 5, 6, 7, 8]])
    rewrite(root / ROWS, timestamp=lambda old: [*old[:8], 0.9, *old[9:]])
    refused(root, r"episode 0 .* a row at 0.900 s, and in .*file-000.mp4 the next episode begins")
    rewrite(root / ROWS, timestamp=lambda old: [0.1, 0, *old[2:]])
    refused(root, "timestamps of episode 0 .* do not rise")


def test_a_video_may_be_faster_than_its_rows(path, rewrite):
    write_lerobot(path, play([3], [0]), camera="libx264")
    write_video(path / VIDEO, [picture(row) for row in range(18)], "libsvtav1")
    rewrite(path / ROWS, timestamp=lambda old: [0.1, 0.9, 1.7])
    declare(path, fps=1.25)
    assert_identical(whole(path).obs[CAMERA], plain_frames(path)[1::8])


def test_an_extra_that_some_files_lack_is_left_out(root, rewrite):
    rewrite(root / ROWS, grade=lambda _: [1] * 22)
    with pytest.warns(UserWarning, match="left out 'grade'"):
        assert len(whole(root).ids) == 30


def test_an_episode_may_end_at_its_last_frame(root, rewrite):
    rewrite(root / LISTING, **{f"videos/{CAMERA}/to_timestamp": lambda old: np.subtract(old, 0.1)})
    assert_identical(whole(root).obs[CAMERA], plain_frames(root))


@pytest.mark.parametrize(("colorspace", "red"), [(6, 249), (1, 255)], ids=["BT.601", "BT.709"])
def test_a_videos_colour_space_is_heeded(colorspace, red, path):
    write_lerobot(path, play([2], [0]), camera="libx264")
    planes = np.uint8([150] * 64 + [100] * 16 + [186] * 16)[:, None].repeat(84, 1)
    write_video(path / VIDEO, [planes] * 2, height=64, colorspace=colorspace)
    green = {6: 120, 1: 131}[colorspace]
    assert abs(whole(path).obs[CAMERA][..., :2].astype(int) - [red, green]).max() <= 3


@pytest.mark.parametrize("size", [(21, 37), (64, 96), (70, 50)])
def test_a_video_is_resized_nearly_as_pillow_does(size, root):
    wanted = [Image.fromarray(f).resize(size[::-1], Image.BILINEAR) for f in plain_frames(root)]
    misses = abs(whole(root, resize=size).obs[CAMERA] - np.array(wanted, int))
    assert (misses.mean() < 0.5, misses.max() < 8) == (True, True)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_inherits_no_garbage_that_would_hang_it(root):
    gc.disable()
    try:
        datasets.load(root, resize=(32, 32))
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            gc.collect()
            os._exit(0)
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0


def test_only_wanted_frames_are_decoded_and_each_once(path, decoded, capsys):
    write_lerobot(path, EPISODES, "v2.1", "libx264")
    for options, count in [({}, 30), ({"episodes": [3, 0]}, 14), ({"keys": [STATE]}, 0)]:
        decoded.clear()
        whole(path, **options)
        assert len(decoded) == count
    assert_identical(whole(path, capacity=4).obs[CAMERA], plain_frames(path)[-4:])
    assert len(decoded) <= 8  # four, and those since their key frame
    decoded.clear()
    assert main(["inspect", str(path), "--resize", "20x30"]) == 0
    said = capsys.readouterr().out
    assert ("uint8 (20, 30, 3)" in said, "not decoded" in said, len(decoded)) == (True, True, 0)


def test_an_episode_in_the_middle_of_a_video_is_decoded_alone(path, decoded):
    write_lerobot(path, play([10, 6, 10], [0] * 3), camera="libsvtav1")
    whole(path, episodes=[1])
    assert decoded == pytest.approx(np.arange(10, 16) / 10)


def test_frames_that_cannot_fit_are_refused_at_once(root, decoded, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: (400_000, "the machine has"))
    (root / "data/chunk-000/file-001.parquet").unlink()  # it is not even looked for
    with pytest.raises(MemoryError, match=r"Jpeg.*resize=.*keys= and episodes="):
        datasets.load(root)
    assert not decoded
    assert len(whole(root, episodes=[0, 1]).ids) == 10


def test_an_interrupted_load_leaves_nothing(root, tmp_path, monkeypatch):
    def interrupted(frame, size):
        if frame.time > 1.5:
            raise KeyboardInterrupt
        return video.to_rgb(frame, size)

    monkeypatch.setattr(lerobot, "to_rgb", interrupted)
    before = threading.enumerate()
    with pytest.raises(KeyboardInterrupt):
        datasets.load(root, directory=tmp_path / "ring")
    assert {each.name for each in threading.enumerate() if each not in before} <= {"tqdm_monitor"}
    assert not list((tmp_path / "ring").iterdir())


def test_convert_takes_the_options(root, tmp_path):
    flags = [
        "--episodes",
        "0,2-3",
        "--keys",
        f"{CAMERA},task",
        "--resize",
        "16x24",
        "--last=repeat",
    ]
    assert main(["convert", str(root), str(tmp_path / "out.npz"), *flags]) == 0
    saved = ReplayBuffer.load(tmp_path / "out.npz")
    wanted = whole(root, episodes=[0, 2, 3], keys=[CAMERA, "task"], resize=(16, 24))
    np.testing.assert_equal(saved.take(saved.ids()).obs, wanted.obs)
    assert (len(saved), list(saved.fields["extras"])) == (26, ["task"])


DAMAGE = {
    "missing": (lambda file: file.unlink(), "is missing; download it"),
    "empty": (lambda file: file.write_bytes(b""), "is empty; download it again"),
    "cut": (lambda file: os.truncate(file, file.stat().st_size - 9), "is cut short.*download it"),
    "pointer": (
        lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "is a Git LFS pointer; fetch the file with `git lfs pull`",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["meta/info.json", "meta/tasks.parquet", LISTING, ROWS, VIDEO])
def test_a_bad_file_is_named_before_any_frame_is_decoded(name, damage, root, decoded):
    spoil, cause = DAMAGE[damage]
    spoil(root / name)
    refused(root, f"{(root / name).name} (as a .*: it )?{cause}")
    assert not decoded
    if name in (ROWS, VIDEO):
        refused(root, "It holds episodes 0 to 2" if damage != "cut" else cause)
        assert len(whole(root, episodes=[3, 4]).ids) == 8


def test_this_process_never_parses_parquet(root):
    """pyarrow 21 overflows its stack on this schema, and later releases refuse it."""
    groups = b"\x35\0\x18\x01g\x15\x02\0" * 131_070
    footer = b"\x15\x02\x19\xfc\x80\x80\x08\x48\x01r\x15\x02\0" + groups
    footer += b"\x15\x02\x25\0\x18\x01x\0\x16\0\x19\x0c\0"
    (root / "data/chunk-000/file-001.parquet").write_bytes(
        b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"
    )
    program = (
        "import sys, replaymem\n"
        "sys.modules['pyarrow'] = None\n"
        "print(len(replaymem.datasets.load(sys.argv[1], episodes=[0])))\n"
        "replaymem.datasets.load(sys.argv[1])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, root], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout.split()) == (1, ["9"])
    assert re.search(r"ValueError: cannot read .*file-001.parquet .*; download", done.stderr)


def test_cells_that_hold_no_numbers_are_left_out(path):
    def odd(rows):
        count = len(rows["index"])
        return rows | {"events": [[]] * count, "said": [[{"role": "user"}]] * count}

    with pytest.warns(UserWarning, match="left out 'events', 'said'"):
        assert len(whole(write_lerobot(path, EPISODES, change=odd)).ids) == 30


def test_a_camera_with_no_files_can_be_left_out(root):
    declare(root, features={"wrist": {"dtype": "video"}})
    refused(root, "declares 'wrist', and episode 0 .* has no video of it; leave that camera out")
    np.testing.assert_equal(whole(root, keys=[CAMERA, "action"]).obs, {CAMERA: plain_frames(root)})
    (root / "videos").rename(root / "video")
    refused(root, "as is the folder 'videos' beside 'data', 'meta', 'video'", keys=CAMERA)


def test_a_video_that_does_not_fit_its_rows_is_refused(root):
    write_video(root / VIDEO, [picture(row) for row in range(21)])
    refused(root, r"episode 2 .*file-000.mp4 has no frame at 2.100 s \(the nearest is at 2.000")
    write_video(root / VIDEO, [picture(row)[:32] for row in range(22)])
    refused(root, r"has frames of shape \(\d\d, 96, 3\), and others")


def test_a_container_that_is_not_the_declared_one_loads(root):
    write_video(root / VIDEO, [picture(row) for row in range(22)], format="matroska")
    assert_identical(whole(root, episodes=[2]).obs[CAMERA], plain_frames(root)[10:22])


def test_rows_are_found_though_meta_names_the_wrong_file(root, rewrite):
    rewrite(root / LISTING, **{"data/file_index": lambda old: [0] * 5})
    assert whole(root).extras["index"].tolist() == list(range(30))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        (
            LISTING,
            {"length": lambda old: [8, *old[1:]]},
            "9 rows of episode 0, and meta declares 8",
        ),
        (LISTING, {"length": lambda old: [-1, *old[1:]]}, "has -1 for length"),
        (LISTING, {"episode_index": lambda old: [0] * 5}, "describes episode 0 a second time"),
        (ROWS, {"episode_index": lambda old: [2, *old[1:]]}, "mixes the rows of its episodes"),
        (ROWS, {STATE: lambda old: [*old[:5], [1.0], *old[6:]]}, "has lists of several lengths"),
        (ROWS, {"index": lambda old: [*old[:5], None, *old[6:]]}, "'index' .* has missing values"),
        (ROWS, {"task_index": lambda old: [7] * len(old)}, "has the task_index 7, which"),
    ],
)
def test_files_that_disagree_are_refused(file, changes, cause, root, rewrite):
    rewrite(root / file, **changes)
    refused(root, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"codebase_version": "v1.6"}, "only LeRobot's v2 and v3"),
        ({"fps": "fast"}, "has 'fast' for fps"),
        ({"features": {"x": []}}, "the feature 'x' of .* has no dtype"),
        ({"features": {"x": {"dtype": "image"}}}, "has no column 'x'; leave it out with keys="),
        ({"data_path": "../source/" + ROWS}, "which is outside that folder"),
        ({"video_path": "/{video_key}.mp4"}, "which is outside that folder"),
        ({"data_path": "{file_index.__class__}"}, "may use only chunk_index, file_index"),
        ({"data_path": "{file_index:0999999999d}"}, "may use only"),
        ({"data_path": "data"}, "is not a regular file"),
    ],
)
def test_a_bad_declaration_is_refused(changes, cause, root):
    declare(root, **changes)
    refused(root, cause)


def test_what_is_declared_and_absent_is_warned_of(root):
    declare(root, total_episodes=6, features={"effort": {"dtype": "float32"}})
    with pytest.warns(UserWarning, match="declares") as caught:
        assert len(whole(root).ids) == 30
    assert ["6 episodes" in str(caught[0].message), "'effort'" in str(caught[1].message)] == [1, 1]


def test_a_video_cannot_stand_for_another_file(root, tmp_path):
    shutil.move(root / VIDEO, tmp_path / "other.mp4")
    for playlist in ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXTINF:9,\n{}\n"]:
        (root / VIDEO).write_text(playlist.format(tmp_path / "other.mp4"))
        refused(root, "file-000.mp4 is no MP4 or Matroska video")


def test_an_image_may_lie_in_a_file_of_the_folder_only(path, rewrite):
    write_lerobot(path, play([2], [0]), camera="png")
    (path / "one.png").write_bytes(layout.png(picture(7))["bytes"])
    rewrite(path / ROWS, **{CAMERA: lambda old: [old[0], {"bytes": None, "path": "one.png"}]})
    assert_identical(whole(path).obs[CAMERA][1], picture(7))
    for image, cause in [
        ({"path": str(path / "one.png")}, "outside that folder"),
        ({"bytes": b"%!PS-Adobe-3.0 EPSF-3.0"}, "is cut short or damaged"),
        (layout.png(picture(0)[:8]), "has a 96x8 RGB image, and the first was 96x64"),
    ]:
        rewrite(path / ROWS, **{CAMERA: lambda old, image=image: [old[0], image]})
        refused(path, cause)


@pytest.mark.posix
def test_links_are_followed_only_within_hugging_faces_cache(root, tmp_path):
    wanted, cache = whole(root), tmp_path / "hub/datasets--someone--picking"
    (cache / "blobs").mkdir(parents=True)
    for number, file in enumerate([each for each in root.rglob("*") if each.is_file()]):
        link = cache / "snapshots/abc" / file.relative_to(root)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(file.rename(cache / f"blobs/{number}"), link.parent))
    np.testing.assert_equal(whole(cache / "snapshots/abc").obs, wanted.obs)
    (cache / "blobs").rename(tmp_path / "elsewhere")
    (cache / "blobs").symlink_to(tmp_path / "elsewhere")
    refused(cache / "snapshots/abc", "info.json leads out of")
