"""`LeRobotDataset` against plain readings. `lerobot_cases.py` holds it to LeRobot itself."""

import json
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaymem as rm

from ..support.robots import CAMERA, FPS, LENGTHS, STATE, demonstrations, frame, numbers_in

DELTAS = {"action": [0, 0.1, 0.2, 0.3], CAMERA: [-0.1, 0], "next.done": [0.1]}
EPISODE_OF = np.repeat(range(len(LENGTHS)), LENGTHS)


@pytest.fixture(autouse=True)
def torch(extra, one_arrow_child):
    extra("av"), extra("pyarrow"), extra("PIL")
    return extra("torch")


@pytest.fixture
def module(extra):
    return extra("replaymem.integrations.lerobot")


@pytest.fixture
def root(tmp_path, extra):
    rm.datasets.save(demonstrations(), tmp_path / "robot", fps=FPS)
    return tmp_path / "robot"


@pytest.fixture
def loads(module, monkeypatch):
    """Lists the times that the folder's rows were read."""
    calls, read = [], module.read_lerobot
    monkeypatch.setattr(module, "read_lerobot", lambda *a, **k: calls.append(a) or read(*a, **k))
    return calls


def shown(frames):
    return numbers_in(frames.movedim(-3, -1)).tolist()


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for key, value in wanted.items():
        np.testing.assert_array_equal(np.asarray(found[key]), np.asarray(value), strict=True)


@pytest.mark.parametrize("episodes", [None, [3, 1]])
def test_deltas_are_clamped_to_the_episode(module, root, episodes):
    dataset = module.LeRobotDataset(
        root, episodes=episodes, delta_timestamps=DELTAS, return_uint8=True
    )
    rows = [row for row, episode in enumerate(EPISODE_OF) if episode in (episodes or range(4))]
    assert (len(dataset), dataset.num_episodes) == (len(rows), len(episodes or LENGTHS))
    for item, row in zip(dataset, rows, strict=True):
        own = np.flatnonzero(EPISODE_OF[row] == EPISODE_OF).tolist()
        for key, found in [
            ("action", item["action"][:, 0].tolist()),
            (CAMERA, shown(item[CAMERA])),
        ]:
            wanted = [row + round(delta * FPS) for delta in DELTAS[key]]
            assert found == [min(max(each, own[0]), own[-1]) for each in wanted]
            assert item[f"{key}_is_pad"].tolist() == [each not in own for each in wanted]
        assert item["next.done"].tolist() == [row + 1 >= own[-1]]
        assert (item["index"], item[STATE][0], item["grip"]) == (row, row, -row)
        assert item["task"] == ["pick", "stack ✓"][EPISODE_OF[row] % 2]
    assert dataset[-1]["index"] == 24
    assert dataset.absolute_to_relative_idx == (episodes and dict(map(reversed, enumerate(rows))))


def test_dtypes_and_shapes_are_lerobots(module, root, tmp_path, torch):
    item = module.LeRobotDataset("a/name", root, delta_timestamps={CAMERA: [0.1]}, revision="v3")[3]
    assert (item["grip"].dtype, item["grip"].shape) == (torch.int64, ())
    assert (item[CAMERA].dtype, item[CAMERA].shape) == (torch.float32, (3, 32, 48))
    assert shown(item[CAMERA] * 255) == 4
    rm.datasets.save(demonstrations(), tmp_path / "png", fps=FPS, videos=False)
    options = {"delta_timestamps": {CAMERA: [0.1]}, "return_uint8": True}
    image = module.LeRobotDataset(tmp_path / "png", **options)[3][CAMERA]
    assert image.is_contiguous()
    assert torch.equal(image, torch.from_numpy(frame(4)).movedim(-1, 0)[None] / 255)


def test_meta_follows_the_options(module, root):
    dataset = module.LeRobotDataset(root, episodes=[2], resize=(16, 24), return_uint8=True)
    meta = dataset.meta
    assert (meta.features[CAMERA]["shape"], dataset[0][CAMERA].shape) == ((16, 24, 3), (3, 16, 24))
    assert (meta.fps, meta.camera_keys, meta.total_frames) == (FPS, [CAMERA], 25)
    assert meta.episodes["dataset_from_index"] == [0, 7, 8, 20]
    assert (meta.episodes[3]["dataset_to_index"], meta.episodes[3]["tasks"]) == (25, ["stack ✓"])
    assert (meta.stats["action"]["max"].tolist(), meta.stats[CAMERA]["std"].shape) == (
        [24, 3],
        (3, 1, 1),
    )
    blind = module.LeRobotDataset(root, keys=[STATE])
    assert CAMERA not in [*blind[0], *blind.features, *blind.meta.camera_keys]


def test_a_camera_may_be_declared_channels_first_or_as_depths(module, tmp_path):
    rm.datasets.save(demonstrations(), root := tmp_path / "png", fps=FPS, videos=False)
    info = json.loads((path := root / "meta/info.json").read_text())
    info["features"][CAMERA] |= {"shape": [3, 32, 48], "names": ["channels", "height", "width"]}
    path.write_text(json.dumps(info))
    assert module.LeRobotDataset(root, resize=(16, 24)).meta.shapes[CAMERA] == (3, 16, 24)
    info["features"][CAMERA]["info"] = {"is_depth_map": True}
    path.write_text(json.dumps(info))
    with pytest.warns(UserWarning, match="of depths"):
        assert CAMERA not in module.LeRobotDataset(root)[0]


def test_version_2_with_a_missing_episode(module, tmp_path, extra):
    arrow, parquet = extra("pyarrow"), extra("pyarrow.parquet")
    (tmp_path / "meta").mkdir()
    features = {key: {"dtype": "float64", "shape": [1]} for key in ["state", "actions"]}
    info = {"codebase_version": "v2.1", "fps": 5, "chunks_size": 9, "features": features}
    lines = {"tasks": [{"task_index": 0, "task": "go"}], "episodes": [], "episodes_stats": []}
    for number, values in {0: [1.0, 2.0], 2: [4.0, 8.0, 16.0]}.items():
        columns = {"state": values, "actions": values, "task_index": [0] * len(values)}
        parquet.write_table(arrow.table(columns), tmp_path / f"{number}.parquet")
        own = {name: [getattr(np, name)(values)] for name in ["min", "max", "mean", "std"]}
        lines["episodes"].append({"episode_index": number, "length": len(values)})
        lines["episodes_stats"].append({"stats": {"actions": own | {"count": [len(values)]}}})
    (tmp_path / "meta/info.json").write_text(
        json.dumps(info | {"data_path": "{episode_index}.parquet"})
    )
    for name, records in lines.items():
        (tmp_path / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    dataset = module.LeRobotDataset(
        tmp_path, episodes=[2], delta_timestamps={"actions": [-0.2, 0.2]}
    )
    assert (dataset[0]["actions"].tolist(), dataset[0]["task"]) == ([4, 8], "go")
    assert dataset.meta.episodes["dataset_from_index"] == [0, 2, 2]
    assert dataset.absolute_to_relative_idx == {2: 0, 3: 1, 4: 2}
    for name in ["min", "max", "mean", "std"]:
        assert dataset.meta.stats["actions"][name] == pytest.approx(
            [getattr(np, name)([1, 2, 4, 8, 16])]
        )


def test_a_batch_is_not_joined_again_unless_it_was_changed(module, root, torch):
    dataset, collate = (
        module.LeRobotDataset(root, delta_timestamps=DELTAS),
        torch.utils.data.default_collate,
    )
    items, singles = dataset.__getitems__([9, 0, 24]), [dataset[n] for n in [9, 0, 24]]
    assert_same(collate(items), collate(singles))
    assert collate(items)[CAMERA].data_ptr() == items[0][CAMERA].data_ptr()
    for change in [slice(None, None, -1), slice(2)]:
        assert_same(collate(items[change]), collate(singles[change]))
    for each in [items, singles]:
        each[1]["action"], each[2]["task"] = each[1]["action"] + 1, "other"
    assert_same(collate(items), collate(singles))
    assert type(pickle.loads(pickle.dumps(items[0]))) is dict


def test_each_item_is_transformed_alone(module, root, torch):
    counts = iter(range(9))
    dataset = module.LeRobotDataset(
        root, image_transforms=lambda x: x[:, :2, :2] * 0 + next(counts)
    )
    batch = next(iter(torch.utils.data.DataLoader(dataset, 3)))
    assert batch[CAMERA].flatten(1).tolist() == [[n] * 12 for n in range(3)]
    dataset.clear_image_transforms()
    assert dataset[0][CAMERA].shape == (3, 32, 48)


def with_handle(items):
    from torch.utils.data import default_collate, get_worker_info

    return default_collate(items), get_worker_info().dataset._rows.handle()


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:This process.*multi-threaded", "ignore:This DataLoader will")
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_share_the_buffer(module, root, tmp_path, torch, start, is_cached):
    cache = tmp_path / "cache" if is_cached else None
    dataset = module.LeRobotDataset(root, delta_timestamps=DELTAS, store=rm.Jpeg(), cache=cache)
    options = {"num_workers": 2, "multiprocessing_context": start, "collate_fn": with_handle}
    loaders = [torch.utils.data.DataLoader(dataset, 8, **each) for each in [options, {}]]
    for (batch, handle), wanted in zip(*loaders, strict=True):
        assert_same(batch, wanted)
        assert handle.split(":")[-1] == dataset._rows.handle().split(":")[-1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"delta_timestamps": {"action": [0.05]}}, ValueError, "multiples of 1/10 s"),
        ({"delta_timestamps": {"action": []}}, ValueError, "multiples of 1/10 s"),
        ({"delta_timestamps": {"actions": [0]}}, ValueError, "names 'actions'"),
        ({"delta_timestamps": {CAMERA: [0]}, "keys": [STATE]}, ValueError, "left out"),
        ({"episodes": [4]}, ValueError, "no episode 4"),
        ({"image_transforms": 3}, TypeError, "callable"),
        ({"return_unit8": True}, TypeError, "no option 'return_unit8'"),
        ({"root": "lerobot/pusht"}, FileNotFoundError, "nothing is downloaded"),
    ],
)
def test_refusals(module, root, options, error, message):
    with pytest.raises(error, match=message):
        module.LeRobotDataset(**{"root": root} | options)


def test_damaged_statistics_are_named_and_missing_ones_are_none(module, root):
    (root / "meta/stats.json").write_text("[1]")
    with pytest.raises(ValueError, match=r"stats\.json is cut short or damaged"):
        module.LeRobotDataset(root)
    (root / "meta/stats.json").unlink()
    assert module.LeRobotDataset(root).meta.stats is None


@pytest.mark.linux
class TestCache:
    def test_it_is_read_again_only_for_other_options(self, module, root, loads):
        variants = [
            {},
            {"episodes": [2]},
            {"resize": (16, 16)},
            {"keys": [STATE]},
            {"store": rm.Jpeg(90)},
            {"store": rm.Jpeg(10)},
        ]
        for options in variants * 2:
            dataset = module.LeRobotDataset(root, cache=root, **options)  # even inside the folder
            assert_same(dataset[3], module.LeRobotDataset(root, **options)[3])
        assert len(loads) == 3 * len(variants)
        module.LeRobotDataset(root, cache=root, delta_timestamps=DELTAS, return_uint8=True)
        assert len(loads) == 3 * len(variants)

    def test_a_changed_file_is_noticed_though_it_keeps_its_size_and_date(
        self, module, root, tmp_path
    ):
        cache, tasks = tmp_path / "cache", root / "meta/tasks.parquet"
        old, before = module.LeRobotDataset(root, cache=cache), tasks.stat()
        tasks.write_bytes(tasks.read_bytes().replace(b"pick", b"drop"))
        os.utime(tasks, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert module.LeRobotDataset(root, cache=cache)[0]["task"] == "drop"
        assert (old[0]["task"], len(list(cache.iterdir()))) == ("pick", 2)  # it is in use
        del old
        module.LeRobotDataset(root, cache=cache)
        assert len(list(cache.iterdir())) == 1

    @pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
    def test_a_load_that_is_stopped_or_outrun_leaves_nothing(
        self, module, root, tmp_path, monkeypatch, error
    ):
        read = module.read_lerobot

        def disturbed(*arguments, **options):
            buffer = read(*arguments, **options)
            (root / "meta/stats.json").unlink()
            if error is KeyboardInterrupt:
                raise error
            return buffer

        monkeypatch.setattr(module, "read_lerobot", disturbed)
        with pytest.raises(error):
            module.LeRobotDataset(root, cache=tmp_path / "cache")
        assert not list(tmp_path.glob("cache/*"))

    @pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
    def test_a_killed_load_is_done_again(self, module, root, tmp_path):
        cache, read = tmp_path / "cache", module.read_lerobot
        if not (child := os.fork()):
            try:
                module.read_lerobot = lambda *a, **k: [
                    read(*a, **k | {"keys": [STATE]}),
                    os._exit(9),
                ]
                module.LeRobotDataset(root, cache=cache)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        assert shown(module.LeRobotDataset(root, cache=cache)[9][CAMERA] * 255) == 9
        assert len(list(cache.iterdir())) == 1

    def test_ranks_that_start_together_load_once(self, module, root, tmp_path, loads):
        gate = threading.Barrier(3)

        def rank(_):
            gate.wait()
            return module.LeRobotDataset(root, cache=tmp_path / "cache")[24]["index"]

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(rank, range(3))) == [24] * 3
        assert len(loads) == 1

    def test_it_survives_a_machine_that_went_down(self, module, root, tmp_path, loads):
        dataset = module.LeRobotDataset(root, cache=tmp_path / "cache")
        shutil.copytree(tmp_path / "cache", tmp_path / "after")
        next(tmp_path.glob("after/*/in-use")).write_text("another-boot 1")
        assert_same(module.LeRobotDataset(root, cache=tmp_path / "after")[5], dataset[5])
        assert len(loads) == 1
