"""Tests against LeRobot itself, which needs Python 3.12 and FFmpeg: `make test-lerobot`.

They make a small dataset with LeRobot. `--lerobot-folder` adds a real one of version 3, and each
further use of that option names a copy of it in another version.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import lerobot.datasets as theirs
import numpy as np
import pytest
import torch
from lerobot.datasets import dataset_tools
from torch.utils.data import DataLoader

import replaymem as rm
from replaymem.integrations.lerobot import LeRobotDataset

from ..support.robots import CAMERA, FPS, LENGTHS, STATE, demonstrations, frame, numbers_in

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE, NAME = (64, 96), "local/robot"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """LeRobot's own recording, with every kind of feature, and all its episodes in one video."""
    axes, random = ["height", "width", "channels"], np.random.default_rng(0)
    numbers = {
        STATE: ("float32", (3,)),
        "action": ("float32", (2,)),
        "observation.touch": ("float64", (2, 3)),
        "next.reward": ("float32", (1,)),
        "next.done": ("bool", (1,)),
        "buttons": ("int32", (4,)),
    }
    features = {key: {"dtype": d, "shape": s, "names": None} for key, (d, s) in numbers.items()}
    features[CAMERA] = {"dtype": "video", "shape": (*SIZE, 3), "names": axes}
    features["observation.images.wrist"] = {"dtype": "image", "shape": (*SIZE, 3), "names": axes}
    features["note"] = {"dtype": "string", "shape": (1,), "names": None}
    root = tmp_path_factory.mktemp("recorded") / "robot"
    dataset, rows = theirs.LeRobotDataset.create(NAME, FPS, features, root=root), iter(range(99))
    for episode, length in enumerate([7, 2, 12, 5]):
        for _, row in zip(range(length), rows, strict=False):
            step = {key: (random.random(s) * 9 // 3).astype(d) for key, (d, s) in numbers.items()}
            step |= {CAMERA: frame(row, SIZE), "observation.images.wrist": frame(row + 1, SIZE)}
            dataset.add_frame(step | {"note": f"row {row}", "task": f"task {episode % 2}"})
        dataset.save_episode()
    dataset.finalize()
    assert len(list(root.glob("videos/*/*/*.mp4"))) == 1
    return root


@pytest.fixture
def folders(request):
    return request.config.option.lerobot_folder or pytest.skip("no --lerobot-folder is given")


def assert_same(ours, wanted):
    assert ours.keys() == wanted.keys()
    for key, value in wanted.items():
        if torch.is_tensor(value):
            torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=f"{key}: {{}}".format)
        else:
            assert (type(ours[key]), ours[key]) == (type(value), value)


def assert_same_items(root, *copies, **options):
    wanted = theirs.LeRobotDataset(NAME, root, **options)
    datasets = [LeRobotDataset(NAME, folder, **options) for folder in [root, *copies]]
    for *found, batch in zip(*(DataLoader(each, 8) for each in [*datasets, wanted]), strict=True):
        for ours in found:
            assert_same(ours, batch)
    for ours in datasets:
        assert_same(ours[len(ours) - 1], wanted[len(wanted) - 1])
        assert_same_meta(ours, wanted)


def assert_same_meta(ours, wanted):
    for name in ["num_frames", "num_episodes", "fps", "absolute_to_relative_idx", "repo_id"]:
        assert getattr(ours, name) == getattr(wanted, name)
    names = "camera_keys video_keys image_keys depth_keys shapes names robot_type total_frames"
    for name in [*names.split(), "total_episodes", "total_tasks", "has_language_columns"]:
        assert getattr(ours.meta, name) == getattr(wanted.meta, name)
    for name in ["dataset_from_index", "dataset_to_index", "length", "tasks"]:
        assert ours.meta.episodes[name] == list(wanted.meta.episodes[name])
    assert ours.meta.tasks.equals(wanted.meta.tasks)
    assert ours.meta.stats.keys() == wanted.meta.stats.keys()
    for key, stats in wanted.meta.stats.items():
        assert ours.meta.stats[key].keys() == stats.keys()
        for name, values in stats.items():
            np.testing.assert_allclose(ours.meta.stats[key][name], values, 1e-9, strict=True)


WINDOWS = {"action": [0, 0.1, 0.5], CAMERA: [-0.1, 0, 0.1], "observation.images.wrist": [-0.2, 0]}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delta_timestamps": WINDOWS, "return_uint8": True},
        {"delta_timestamps": WINDOWS | {"next.done": [0, 1], "observation.touch": [-0.1]}},
        {"delta_timestamps": dict.fromkeys(WINDOWS, (0.1,)), "episodes": [3, 1]},
        {"delta_timestamps": WINDOWS, "image_transforms": lambda image: image.flip(-1)[..., :9]},
    ],
)
def test_items_equal_lerobots(recorded, options):
    assert_same_items(recorded, **options)


@pytest.mark.parametrize("has_windows", [False, True])
def test_items_of_a_real_folder_equal_lerobots(folders, has_windows):
    meta = theirs.LeRobotDatasetMetadata(NAME, folders[0])
    deltas = {key: [-1 / meta.fps, 0, 1 / meta.fps] for key in meta.camera_keys}
    deltas["action"] = [step / meta.fps for step in range(50)]
    options = {"delta_timestamps": deltas, "return_uint8": True} if has_windows else {}
    assert_same_items(*folders, **options)


@pytest.mark.parametrize(
    ("videos", "size", "fps"), [(True, SIZE, FPS), (True, (33, 47), 29.97), (False, SIZE, FPS)]
)
def test_lerobot_opens_an_export(tmp_path, videos, size, fps):
    buffer = demonstrations(size=size)
    rm.datasets.save(buffer, root := tmp_path / "out", fps=fps, videos=videos)
    rows, dataset = buffer.take(buffer.ids()), theirs.LeRobotDataset(NAME, root)
    (batch,) = DataLoader(dataset, len(buffer))
    assert numbers_in(batch[CAMERA].movedim(1, -1) * 255).tolist() == list(range(len(buffer)))
    assert batch["task"] == rows.extras["task"].tolist()
    for key, values in [
        ("action", rows.action),
        (STATE, rows.obs[STATE]),
        ("next.reward", rows.reward),
    ]:
        np.testing.assert_array_equal(batch[key], values)
    assert_same_items(root, delta_timestamps={"action": [0, 1 / fps], CAMERA: [-1 / fps, 0]})


def test_lerobot_opens_every_form_of_field(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"grey": (16, 20), "stack": (4, 16, 16), "cloud": (5, 3), "state": ()}
    obs = {key: random.integers(0, 255, (5, *shape), np.uint8) for key, shape in shapes.items()}
    extras = {name: np.ones((4, 2), name) for name in ["bool", "uint64", "float16", "float64"]}
    buffer = rm.datasets.from_arrays(obs, [0, 1, 2, 3], extras=extras | {"note": "=1"})
    rm.datasets.save(buffer, tmp_path / "out", fps=FPS)
    assert_same_items(tmp_path / "out")


def test_lerobots_tools_edit_an_export(tmp_path):
    rm.datasets.save(demonstrations(size=SIZE), tmp_path / "out", fps=FPS)
    dataset = theirs.LeRobotDataset(NAME, tmp_path / "out")
    rest = dataset_tools.delete_episodes(dataset, [0, 1], tmp_path / "rest", NAME)
    assert list(rest.meta.episodes["length"]) == LENGTHS[2:]
    assert rest.meta.stats["action"]["min"].tolist() == [8, 2]
    assert numbers_in(rest[0][CAMERA].movedim(0, -1) * 255) == 8


def test_a_real_folder_survives_an_export(folders, tmp_path):
    every_row = rm.datasets.load(folders[0], last="repeat")
    rm.datasets.save(every_row, tmp_path / "out", like=folders[0])
    before, after = (theirs.LeRobotDataset(NAME, root) for root in [folders[0], tmp_path / "out"])
    for n in range(0, len(before), 7):
        given, found = before[n], after[n]
        for key in before.meta.camera_keys:
            assert (given.pop(key) - found.pop(key)).square().mean() < 10**-3.5
        assert_same({key: found[key] for key in given}, given)
    for key in [STATE, "action", *before.meta.camera_keys]:
        for name in ["mean", "std"]:
            np.testing.assert_allclose(
                *(d.meta.stats[key][name] for d in [before, after]), atol=0.02
            )


TRAIN = """
import json, sys, torch
import lerobot.datasets.factory
from lerobot.scripts import lerobot_train
{line}
update, losses = lerobot_train.update_policy, []
def noting(*arguments, **options):
    result = update(*arguments, **options)
    losses.append(result[0].loss.val)
    return result
lerobot_train.update_policy = noting
lerobot_train.main()
print(json.dumps(losses))
"""
OURS = (
    "import replaymem.integrations.lerobot as ours; "
    "lerobot.datasets.factory.LeRobotDataset = ours.LeRobotDataset"
)


def losses_of(root, folder, line=""):
    """Of LeRobot's own trainer, on a small ACT."""
    policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "chunk_size": 4}
    policy |= {"n_action_steps": 4, "dim_model": 32, "dim_feedforward": 64, "n_heads": 2}
    policy |= {"n_encoder_layers": 1, "n_vae_encoder_layers": 1, "optimizer_lr": 1e-3}
    flags = {f"policy.{name}": value for name, value in policy.items()}
    flags |= {"policy.pretrained_backbone_weights": "null", "save_checkpoint": "false"}
    flags |= {"dataset.repo_id": NAME, "dataset.root": root, "dataset.episodes": [0, 2, 3]}
    flags |= {"steps": 12, "batch_size": 4, "num_workers": 1, "output_dir": folder}
    command = [sys.executable, "-c", TRAIN.format(line=line)]
    command += [f"--{name}={value}" for name, value in flags.items()]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=900, cwd=Path(__file__).parents[2]
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_act_learns_from_an_export_and_takes_the_same_steps_on_our_dataset(tmp_path):
    rm.datasets.save(demonstrations(size=SIZE), root := tmp_path / "out", fps=FPS)
    wanted = losses_of(root, tmp_path / "theirs")
    assert len(wanted) == 12
    assert wanted[-1] < wanted[0] / 2
    # Their class is taken away, so that only ours can have served.
    line = f"{OURS}; lerobot.datasets.LeRobotDataset.__init__ = None"
    assert losses_of(root, tmp_path / "ours", line) == wanted
