import io
import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

from replaymem import datasets
from replaymem.cli import main

from . import other_layouts as other
from .layouts import expected, loaded, play, write_hdf5
from .test_bad_files import Touches, refused


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def zarr(extra):
    return extra("zarr")


def every(source, **options):
    buffer = datasets.load(source, last="repeat", **options)
    return buffer.take(buffer.ids())


def frames(count=6):
    """Smooth, so that JPEG keeps them, and with no two channels alike."""
    ramp = np.arange(16)[:, None, None] + np.arange(24)[:, None]
    return np.uint8([np.add(ramp, [200, 100, n]) for n in range(count)])


def test_zarr_keeps_the_rules_for_final_states(zarr, path):
    assert loaded(datasets.load(other.diffusion_policy(path, play()))) == expected(play(), False)


def test_float_images_become_uint8_only_if_every_value_fits(zarr, path):
    arrays = {name: frames().astype("f4") for name in ["whole", "half", "large"]}
    arrays["half"][-1, -1, -1, -1], arrays["large"][-1, 0, 0, 0] = 0.5, 256
    steps = every(other.write_zarr(path, arrays | {"action": np.ones((6, 2))}, [2, 6], rows=1))
    assert {name: str(array.dtype) for name, array in steps.obs.items()} == {
        "whole": "uint8", "half": "float32", "large": "float32"
    }  # fmt: skip
    assert all((steps.obs[name] == array).all() for name, array in arrays.items())
    assert np.flatnonzero(steps.truncated).tolist() == [1, 5]


def test_umi_has_jpeg_xl_and_poses_for_actions(zarr, extra, path, caplog):
    codecs = extra("imagecodecs.numcodecs")
    codecs.register_codecs(["imagecodecs_jpegxl"], verbose=False)
    parts = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1}
    rng = np.random.default_rng(0)
    poses = {f"robot{n}_{k}": rng.random((6, w), "f4") for n in [0, 1] for k, w in parts.items()}
    jpeg_xl = {"camera0_rgb": codecs.Jpegxl(lossless=True)}
    other.write_zarr(path, poses | {"camera0_rgb": frames()}, [6], rows=1, codecs=jpeg_xl)
    unset = "effort distance decodingspeed photometric planar usecontainer index keeporientation"
    umi = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": False, "numthreads": 1}
    described(path / "data/camera0_rgb/.zarray", compressor=umi | dict.fromkeys(unset.split()))
    steps = every(shutil.make_archive(path, "zip", path.parent, path.name))  # within a folder
    assert (steps.obs["camera0_rgb"] == frames()).all()
    assert (steps.action == np.hstack(list(poses.values()))).all()
    assert steps.obs.keys() == {*poses, "camera0_rgb"}
    assert "as in UMI's loader" in caplog.text
    (path / "data/camera0_rgb/3.0.0.0").write_bytes(b"\xff\x0a" + bytes(300))
    refused(path, "the chunk data/camera0_rgb/3.0.0.0 is damaged")


def test_any_other_action_is_mapped(zarr, path):
    other.write_zarr(path, {"at": np.eye(3), "push": np.arange(3)}, [3])
    refused(path, "no usual name for action.*columns=")
    steps = every(path, columns={"action": "push"})
    assert (steps.action.tolist(), list(steps.obs)) == ([0, 1, 2], ["at"])


@pytest.mark.parametrize(("version", "chunk"), [(2, "2.0"), (3, "c/2/0")])
def test_a_missing_chunk_is_filled_only_on_request(version, chunk, zarr, path):
    if int(zarr.__version__[0]) < version:
        pytest.skip("zarr 2 cannot write it")
    other.diffusion_policy(path, play(), version=version)
    (path / "data/joints" / chunk).unlink()
    refused(path, f"the chunk data/joints/{chunk} is missing; download.*missing_chunks='fill'")
    assert loaded(datasets.load(path, episodes=[0])) == expected(play()[:1], False)
    refused(path, "is missing", episodes=[4])
    joints = every(path, missing_chunks="fill").obs["joints"]
    assert joints[:8].all()
    assert not joints[8:].any()


def described(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "chunk data/joints/0.0 is damaged or cut": lambda at: os.truncate(at / "0.0", 40),
    "0.0 is a Git LFS pointer": lambda at: (at / "0.0").write_text("version https://git-lfs.x"),
    "joints/.zarray is missing": lambda at: (at / ".zarray").unlink(),
    "joints/.zarray is damaged": lambda at: os.truncate(at / ".zarray", 30),
    "passes the limit": lambda at: described(at / ".zarray", chunks=[2**40, 2]),
    "episode_ends must .* rise": lambda at: described(
        at.parents[1] / "meta/episode_ends/.zarray", shape=[4]
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_to_a_store_is_named(cause, zarr, path):
    DAMAGE[cause](other.diffusion_policy(path, play()) / "data/joints")
    refused(path, cause)


def test_a_store_runs_no_code(zarr, path, tmp_path):
    payload, at = Touches(tmp_path / "ran"), path / "data/note"
    other.write_zarr(path, dict.fromkeys(["at", "action", "note"], np.ones(3)), [3])
    (at / "0").write_bytes(pickle.dumps(payload))
    described(at / ".zarray", compressor=None, filters=[{"id": "pickle"}])
    refused(path, "data/note needs the codec 'pickle'")
    described(at / ".zarray", dtype="|O")
    with pytest.warns(UserWarning, match="left out 'note'"):
        assert list(every(path).obs) == ["at"]
    assert not payload.path.exists()


@pytest.mark.posix
@pytest.mark.parametrize("name", ["data/joints/0.0", "data/joints", "meta"])
def test_a_store_reaches_no_other_file(name, zarr, path, tmp_path):
    (other.diffusion_policy(path, play()) / name).rename(tmp_path / "outside")
    (path / name).symlink_to(tmp_path / "outside")
    refused(path, f"{name} leads out of")


def test_a_maniskill_trajectory_is_one_episode_whatever_its_flags(tmp_path):
    arrays = other.maniskill(episodes := play([5], [1]))
    arrays |= {"traj_0/terminated": [0, 1, 0, 1, 1], "traj_0/truncated": [0, 0, 1, 1, 1]}
    arrays |= {"traj_0/env_states/cube": np.arange(6.0), "traj_0/success": [0, 1, 0, 1, 1]}
    write_hdf5(tmp_path / "trajectory.h5", arrays)
    (tmp_path / "trajectory.json").write_text("{}")
    buffer = datasets.load(tmp_path)
    steps = buffer.take(buffer.ids())
    assert buffer.episodes().length.tolist() == [5]
    assert (steps.next_obs["joints"] == episodes[0].obs[1:]).all()
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0, 1, 1], [0] * 4 + [1])
    assert steps.extras["env_states"]["cube"].tolist() == [0, 1, 2, 3, 4]

    del arrays["traj_0/obs/joints"]
    with pytest.warns(UserWarning, match="its env_states serve as the observations"):
        steps = every(write_hdf5(tmp_path / "states.h5", arrays))
    assert steps.next_obs["cube"].tolist() == [1, 2, 3, 4, 5]
    (tmp_path / "states.json").write_text("{}")
    refused(tmp_path, "pass one of 'states.h5', 'trajectory.h5'")


def as_opencv_does(frame):
    """It takes the first channel for blue."""
    Image.fromarray(frame[..., ::-1]).save(file := io.BytesIO(), "JPEG", quality=98)
    return file.getvalue()


def padded(jpegs):
    return np.array(jpegs).view("u1").reshape(len(jpegs), -1)


@pytest.mark.parametrize("form", ["padded", "strings", "of any length"])
def test_aloha_gives_the_same_colours_compressed_or_not(form, path):
    other.write_aloha(path, play([6], [0]), lambda _: {"observations/images/raw": frames()})
    jpegs = list(map(as_opencv_does, frames()))
    with h5py.File(path / "episode_0.hdf5", "a") as file:
        file["compress_len"] = np.float32([list(map(len, jpegs))])
        if form == "of any length":
            rows = file.create_dataset("observations/images/top", (6,), h5py.vlen_dtype("u1"))
            for row, jpeg in enumerate(jpegs):
                rows[row] = np.frombuffer(jpeg, "u1")
        else:
            file["observations/images/top"] = padded(jpegs) if form == "padded" else np.array(jpegs)
    images = every(path / "episode_0.hdf5").obs["images"]
    assert (images["raw"] == frames()).all()
    assert abs(images["top"].astype(int) - frames()).max() < 5


def test_aloha_has_the_colours_of_its_own_loader(extra, path):
    cv2 = extra("cv2")
    rows = padded([cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames()])
    other.write_aloha(path, play([6], [0]), lambda _: {"observations/images/top": rows})
    theirs = np.array([cv2.imdecode(row, 1) for row in rows], int)
    assert abs(every(path).obs["images"]["top"] - theirs).max() <= 1


def test_aloha_numbers_episodes_by_their_files_and_names_a_bad_one(path):
    other.write_aloha(path, play())
    (path / "metadata.json").write_text("{}")  # which does not make it Minari's
    (path / "episode_1.hdf5").rename(path / "episode_10.hdf5")
    (path / "episode_3.hdf5").write_text("version https://git-lfs.github.com/spec/v1")
    refused(path, "episode_3.hdf5 is a Git LFS pointer")
    buffer = datasets.load(path, episodes=[10, 2], last="repeat")
    assert loaded(buffer) == expected([play()[2], play()[1]], False, "repeat")
    with h5py.File(path / "episode_0.hdf5", "a") as file:
        file["observations/images/top"] = np.ones((3, 99), "u1")
    refused(path, "images/top of .*episode_0.hdf5 is cut short or damaged", episodes=[0])


def test_convert_replaces_no_file_of_its_source(path, capsys):
    command = ["convert", str(other.write_aloha(path, play([3], [1]))), "--force"]
    assert main([*command, str(path / "episode_0.hdf5")]) == 1
    assert "would spoil the source" in capsys.readouterr().err
    assert [main([*command, str(path / "all.npz")]) for _ in range(2)] == [0, 0]


def test_imitation_in_several_files_and_in_parquet(extra, path, tmp_path):
    extra("pyarrow")
    parts = [other.trajectories(episodes) for episodes in [play()[:2], play()[2:]]]
    assert loaded(datasets.load(other.write_arrow_folder(path, *parts))) == expected(play())
    hub = other.write_parquet(tmp_path / "train", other.trajectories(play()))
    assert loaded(datasets.load(hub)) == expected(play())

    os.truncate(last := path / "data-00001-of-00002.arrow", last.stat().st_size - 8)
    refused(path, "00001-of-00002.arrow .* cut short")  # between two batches, as it might be
    last.unlink()
    refused(path, "00001-of-00002.arrow is missing")
    (path / "state.json").write_text('{"_data_files": [{"filename": "../train"}]}')
    refused(path, "outside that folder")


def test_arrow_runs_no_code_and_needs_each_episodes_final_state(extra, path, tmp_path):
    pa, payload = extra("pyarrow"), Touches(tmp_path / "ran")
    table = other.trajectories(play())
    marks = {"ARROW:extension:name": "arrow.py_extension_type"}
    marks["ARROW:extension:metadata"] = pickle.dumps(payload)
    schema = table.schema.set(0, table.schema.field(0).with_metadata(marks))
    other.write_arrow_folder(path, pa.table(table.columns, schema=schema))
    assert loaded(datasets.load(path)) == expected(play())
    assert not payload.path.exists()
    swapped = table.set_column(0, "obs", table["obs"].take([1, 0, 2, 3, 4]))
    refused(other.write_parquet(tmp_path / "train", swapped), "3 actions, and 2 rows of obs")


def test_what_is_not_read_is_named_with_a_way_on(path, tmp_path):
    refused(write_hdf5(path, {"_meta/obs": [1], "_meta/act": [1]}), "of Tianshou.*from_arrays")
    path.write_bytes(b"\x80\x04\x8c\x19tianshou.data.buffer.base\x8c\x0cReplayBuffer\x93.")
    refused(path, "pickle of Tianshou's.*from_arrays")
    (tmp_path / "1.0.0").mkdir()
    (tmp_path / "1.0.0/toy-train.tfrecord-00000-of-00001").touch()
    refused(tmp_path, "RLDS.*tensorflow_datasets.*from_arrays")


def test_the_commands_take_a_stores_options(zarr, path, tmp_path):
    other.write_zarr(path, {"top": frames(), "push": np.arange(6.0)}, [2, 6])
    (path / "data/push/1").unlink()
    flags = ["--column", "action=push", "--missing-chunks", "fill"]
    assert main(["show", str(path), "--episode", "1", "-o", str(tmp_path / "a.png"), *flags]) == 0
    assert main(["convert", str(path), str(tmp_path / "b.npz"), "--resize", "8x12", *flags]) == 0
    steps = every(tmp_path / "b.npz")
    assert (steps.obs["top"].shape, steps.action.tolist()) == ((4, 8, 12, 3), [0, 2, 3, 0])
