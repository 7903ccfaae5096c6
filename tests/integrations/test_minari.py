import json

import gymnasium
import numpy as np
import pytest

import replaymem
from replaymem import Field, ReplayBuffer
from replaymem._util.nested import map_arrays
from replaymem.cli import main
from replaymem.integrations.gymnasium import Record
from replaymem.prefs import load_dqn_replay

from ..support.environments import Wanderer
from ..support.helpers import assert_identical, ids_by_episode, scalar_buffer, walk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
STEP = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"]


@pytest.fixture(autouse=True)
def minari(extra, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return extra("minari")


@pytest.fixture
def ours():
    return replaymem.integrations.minari


def episodes(buffer):
    batches = map(buffer.get, ids_by_episode(buffer))
    return tuple({name: getattr(batch, name) for name in STEP} for batch in batches)


def assert_same(actual, expected):
    map_arrays(assert_identical, actual, expected)
    map_arrays(assert_identical, expected, actual)


def collect(minari, env, name, **options):
    env = minari.DataCollector(env, record_infos=True, **options)
    env.reset(seed=0)
    for step in range(40):
        if any(env.step(step % 2)[2:4]):
            env.reset(seed=step)
    dataset = env.create_dataset(name)
    env.close()
    return dataset


def contents(dataset):
    names = ["observations", "actions", "rewards", "terminations", "truncations", "infos"]
    return tuple({name: getattr(episode, name) for name in names} for episode in dataset)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_collected_dataset_survives_the_round_trip(minari, ours, data_format):
    env = gymnasium.wrappers.TimeLimit(Wanderer(nested=True, reuse=False), 5)
    original = collect(minari, env, "wander-v0", data_format=data_format)
    buffer = ours.import_dataset("wander-v0")
    assert len(buffer) == 40
    batch = buffer.get(buffer.ids())
    assert (batch.extras["next_info"]["steps"] == batch.next_obs["pair"][0]).all()
    ours.export_dataset(buffer, "copies/wander-v1", env=original, author="a test")
    copy = minari.load_dataset("copies/wander-v1")
    assert copy.observation_space == original.observation_space
    assert_same(contents(copy), contents(original))


def test_a_buffer_survives_the_round_trip(ours):
    frames = np.random.default_rng(0).integers(256, size=(40, 32, 32), dtype=np.uint8)
    obs, extras = Field((32, 32, 3), "uint8"), {"log_prob": Field((), "float32")}
    buffer = ReplayBuffer(
        25, obs, Field((2,), "float64"), extras=extras, num_envs=2, frame_stack=3, stack_axis=-1
    )
    for step in range(30):
        states = [frames[n : n + 3].transpose(1, 2, 0) for n in (step // 2, step // 2 + 1)]
        flags = step in (9, 14), step in (14, 21)
        buffer.add(states[0], [step, 0.1], step, states[1], *flags, step % 2, {"log_prob": -step})
    loaded = ours.import_dataset(ours.export_dataset(buffer, "images-v0"))
    assert_same(episodes(loaded), episodes(buffer))
    assert loaded.nbytes == buffer.nbytes


def test_the_environment_comes_back_with_relabelled_rewards(minari, ours):
    env = gymnasium.make("CartPole-v1")
    buffer = ours.import_dataset(collect(minari, env, "pole-v0"))
    buffer.relabel(lambda batch: batch.reward * 2)
    exported = ours.export_dataset(buffer, "pole-v1", env=Record(env, ReplayBuffer.for_env(env, 1)))
    assert exported.recover_environment().spec.id == "CartPole-v1"
    assert {reward for episode in exported for reward in episode.rewards} == {2}


def test_a_failed_export_leaves_nothing(ours, tmp_path):
    buffer = scalar_buffer()
    walk(buffer, range(3))
    with pytest.raises(TypeError):
        ours.export_dataset(buffer, "a-v0", root=tmp_path / "root", description=object())
    assert not list(tmp_path.iterdir())
    ours.export_dataset(buffer, "a-v0")
    with pytest.raises(FileExistsError):
        ours.export_dataset(buffer, "a-v0")
    with pytest.raises(ValueError, match="like 'name-v0'"):
        ours.export_dataset(buffer, "../a")
    with pytest.raises(FileNotFoundError, match="no Minari dataset at b-v0"):
        ours.import_dataset("b-v0")


def test_a_cut_dataset_is_refused(ours):
    buffer = scalar_buffer()
    walk(buffer, range(3))
    file = ours.export_dataset(buffer, "a-v0").storage.data_path / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(ValueError, match="Minari cannot read"):
        ours.import_dataset("a-v0")


def test_logs_convert_through_minari_to_a_checkpoint(data, tmp_path, capsys):
    logs, target = data / "dqn_replay/Toy/1/replay_logs", tmp_path / "toy.npz"
    root = ["--root", str(tmp_path / "root")]
    assert main(["convert", str(logs), "minari:toy-v0", "--frame-stack", "4", *root]) == 0
    assert main(["convert", "minari:toy-v0", "minari:toy-v1", *root]) == 0
    assert main(["convert", str(tmp_path / "root/toy-v1"), str(target)]) == 0
    assert "wrote 33 transitions from a Minari dataset" in capsys.readouterr().out
    assert_same(episodes(ReplayBuffer.load(target)), episodes(load_dqn_replay(logs, frame_stack=4)))


def test_dtypes_and_credits_carry_over(minari, ours):
    def episode(rewards, cost):
        flags = {"terminations": [False, True], "truncations": [False, False]}
        steps = {"observations": [0, 1, 2], "actions": [0, 1], "rewards": rewards, **flags}
        return minari.data_collector.EpisodeBuffer(**steps, infos={"cost": np.full(3, cost)})

    space = gymnasium.spaces.Discrete(3)
    spaces = {"observation_space": space, "action_space": space, "author": "a test"}
    original = minari.create_dataset_from_buffers(
        "a-v0", [episode([1, 2**40 + 1], 0), episode([0, 0], 0.5)], **spaces
    )
    copy = ours.export_dataset(ours.import_dataset(original), "a-v1", env=original)
    assert_identical(copy[0].rewards, original[0].rewards)
    assert [each.infos["cost"][0] for each in copy] == [0, 0.5]
    assert copy.storage.metadata["author"] == {"a test"}


def test_text_is_left_out_with_a_warning(minari, capsys):
    spaces = gymnasium.spaces
    steps = {"observations": {"at": [0, 1, 2], "mission": ["go"] * 3}, "actions": [0, 1]}
    steps |= {"rewards": [0, 1], "terminations": [False, True], "truncations": [False, False]}
    infos = {"cost": np.arange(3), "words": np.array([b"a"] * 3)}
    minari.create_dataset_from_buffers(
        "text-v0",
        [minari.data_collector.EpisodeBuffer(**steps, infos=infos)],
        observation_space=spaces.Dict(at=spaces.Discrete(3), mission=spaces.Text(9)),
        action_space=spaces.Discrete(2),
    )
    with pytest.warns(UserWarning, match="left out 'infos/words', 'observations/mission'"):
        batch = replaymem.datasets.load("minari:text-v0").take([0, 1])
    assert map_arrays(np.ndarray.tolist, batch.next_obs) == {"at": [1, 2]}
    assert map_arrays(np.ndarray.tolist, batch.extras["next_info"]) == {"cost": [1, 2]}
    assert main(["inspect", "minari:text-v0"]) == 0
    assert "1 terminated" in capsys.readouterr().out


def test_a_dataset_that_would_have_its_environment_run_is_refused(minari):
    folder = collect(minari, gymnasium.make("CartPole-v1"), "pole-v0").storage.data_path
    declared = json.loads((folder / "metadata.json").read_text())
    del declared["action_space"]
    (folder / "metadata.json").write_text(json.dumps(declared))
    with pytest.raises(ValueError, match="would run the code"):
        replaymem.datasets.load(folder.parent)


def write(minari, *changes, space=None, **options):
    """A dataset with an episode of three steps for each dict of changes."""
    steps = {"observations": np.arange(4), "actions": [0, 1, 0], "rewards": np.float32([0, 1, 1])}
    steps |= {"terminations": [False] * 3, "truncations": [False, False, True], "infos": {}}
    played = [minari.data_collector.EpisodeBuffer(**steps | each) for each in changes]
    four = gymnasium.spaces.Discrete(4)
    spaces = {"observation_space": space or four, "action_space": four}
    return minari.create_dataset_from_buffers("a-v0", played, **spaces, **options)


def test_a_terminal_in_mid_episode_survives_the_round_trip(minari, ours, capsys):
    solved = {"terminations": [False, True, True], "truncations": [False] * 3}
    original = write(minari, solved, {"terminations": [True, False, False]})
    buffer = ours.import_dataset(original)
    assert list(map(len, ids_by_episode(buffer))) == [3, 3]
    assert buffer.get(buffer.ids(), gamma=1).discount.tolist() == [1, 0, 0, 0, 1, 1]
    assert_same(contents(ours.export_dataset(buffer, "a-v1", env=original)), contents(original))
    assert main(["inspect", "minari:a-v1"]) == 0
    assert "2: 1 terminated, 1 truncated" in capsys.readouterr().out


def test_infos_that_no_field_holds_are_left_out(minari, ours):
    kept = {"cost": np.arange(3), "more": {"at": np.arange(4)}}
    first = {"contacts": np.ones((3, 1)), "short": np.ones(2), "once": np.ones(3)}
    dataset = write(
        minari, {"infos": kept | first}, {"infos": kept | {"contacts": np.ones((3, 2))}}
    )
    with pytest.warns(UserWarning, match="left out 'contacts', 'infos/short', 'once', since"):
        extras = ours.import_dataset(dataset).take([5]).extras
    wanted = {"cost": [2], "info": {"more": {"at": [2]}}, "next_info": {"more": {"at": [3]}}}
    assert map_arrays(np.ndarray.tolist, extras) == wanted


def test_infos_that_do_not_follow_one_another_are_not_joined(ours):
    field = {"at": Field((), "int64")}
    buffer = scalar_buffer(extras={"info": field, "next_info": field})
    extras = {"info": {"at": [1, 2]}, "next_info": {"at": [3, 4]}}
    buffer.add_episode(np.arange(3), [0, 0], [0, 0], extras=extras)
    assert_same(
        episodes(ours.import_dataset(ours.export_dataset(buffer, "a-v0"))), episodes(buffer)
    )


def test_integers_that_a_wider_dtype_would_round_are_refused(minari, ours):
    dataset = write(minari, *({"infos": {"id": np.full(3, n)}} for n in [2**60 + 1, 0.5]))
    with pytest.raises(ValueError, match="episode 0 of a-v0: 1152921504606846977 is int64"):
        ours.import_dataset(dataset)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_images_load_though_nothing_says_how_they_are_encoded(minari, ours, data_format, jpeg):
    frames = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    options = {"data_format": data_format, "jpeg_encoding": jpeg}
    space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    dataset = write(minari, {"observations": frames}, space=space, **options)
    stored, file = dataset[0].observations, dataset.storage.data_path / "metadata.json"
    declared = json.loads(file.read_text())
    del declared["jpeg_encoding"]
    file.write_text(json.dumps(declared))
    for buffer in [
        replaymem.datasets.load(file.parent),
        ours.import_dataset(minari.load_dataset("a-v0")),
    ]:
        assert_identical(buffer.take([0, 1, 2]).next_obs, stored[1:])


def test_a_folder_opens_without_a_usable_home(minari, ours, tmp_path, monkeypatch):
    folder = write(minari, {}).storage.data_path.parent
    (tmp_path / "file").touch()
    monkeypatch.delenv("MINARI_DATASETS_PATH")
    for name in ["HOME", "USERPROFILE"]:
        monkeypatch.setenv(name, str(tmp_path / "file"))
    assert len(replaymem.datasets.load(folder)) == len(ours.import_dataset(folder)) == 3
    assert main(["convert", str(folder), "minari:copy-v0", "--root", str(tmp_path)]) == 0
    with pytest.raises(FileNotFoundError, match="no Minari dataset at b-v0, and Minari's own"):
        ours.import_dataset("b-v0")


def test_a_dataset_that_cannot_fit_is_refused_at_its_first_episode(minari, ours):
    write(minari, {}).storage.update_metadata({"total_steps": 10**15})
    with pytest.raises(MemoryError, match=r"a-v0 needs at least 16,000,000.0 GB"):
        ours.import_dataset("a-v0")
