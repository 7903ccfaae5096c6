import json

import h5py
import numpy as np
import pytest

from replaymem import RateLimit, ReplayBuffer, datasets
from replaymem.cli import main
from replaymem.datasets import steps as stepping
from replaymem.prefs import load_dqn_replay

from ..support.commands import assert_listed
from ..support.helpers import assert_identical, ids_by_episode, run_python, scalar_buffer, walk
from . import layouts
from .layouts import expected, flat, loaded, play, write_hdf5, write_npz
from .writers import WITHOUT_FINALS, WRITERS


@pytest.fixture(autouse=True, params=[2, 1000], ids=["tiny blocks", "one block"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(stepping, "_BLOCK_ROWS", request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def lengths(buffer):
    return list(map(len, ids_by_episode(buffer)))


def test_every_layout_gives_the_steps_that_were_played(any_layout, path, capsys):
    episodes = play([3, 1, 40, 1, 2, *[2] * 7], [1, 0, 0, 1, 0, *[1] * 7], width=700)
    steps, flags = expected(episodes, any_layout not in WITHOUT_FINALS, "repeat"), []
    if any_layout in WITHOUT_FINALS:
        flags = ["--last", "repeat"]
    buffer = datasets.load(WRITERS[any_layout](path, episodes), last="repeat" if flags else "drop")
    assert loaded(buffer, "joints") == steps
    assert (buffer.capacity, lengths(buffer)[:5]) == (61, [3, 1, 40, 1, 2])

    assert main(["convert", str(path), f"{path}.npz", "--capacity", "5", "--compress", *flags]) == 0
    assert "the first 56 did not fit" in capsys.readouterr().out
    assert loaded(datasets.load(f"{path}.npz"), "joints") == steps[-5:]

    assert main(["inspect", str(path), "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    counts = [report[name] for name in ["format", "rows", "terminated", "truncated"]]
    assert counts == [any_layout.split()[0], 61, 9, 3]
    assert report["returns"]["max"] == pytest.approx(episodes[2].reward.sum())
    assert_listed(path, buffer, capsys, *flags)


@pytest.mark.parametrize("last", ["drop", "repeat"])
@pytest.mark.parametrize("layout", [flat, layouts.robomimic])
def test_missing_final_states_are_made_up_for_and_reported(layout, last, path, caplog, capsys):
    write_hdf5(path, layout(play(), finals=False))
    buffer = datasets.load(path, last=last)
    assert loaded(buffer, "joints") == expected(play(), False, last)
    assert buffer.capacity == len(buffer)
    assert main(["convert", str(path), f"{path}.npz", "--last", last]) == 0
    fate = "were dropped" if last == "drop" else "repeat their observation"
    for said in [caplog.text, capsys.readouterr().out]:
        assert f"truncated steps that had no final state, and {fate}: 3" in said
        assert "terminated steps that had no final state, and repeat their observation: 2" in said


def test_a_change_of_state_with_no_flag_is_a_truncation(path):
    arrays = flat(play())
    del arrays["timeouts"]
    assert loaded(datasets.load(write_hdf5(path, arrays))) == expected(play())


@pytest.mark.parametrize(
    "rounded",
    [lambda obs: np.nextafter(obs, np.float32(2)), lambda obs: obs * np.float64([1 + 1e-9])],
)
def test_next_observations_that_are_rounded_differently_are_joined(rounded, path, caplog):
    arrays = flat(play())
    arrays["next_observations"] = rounded(arrays["next_observations"])
    del arrays["timeouts"]
    assert lengths(datasets.load(write_npz(path, arrays))) == [3, 1, 4, 1, 2]
    assert "were set to the following row's: 6" in caplog.text
    cut = datasets.load(path, tolerance=0)
    assert lengths(cut) == [1] * 11
    assert_identical(cut.take(cut.ids()).next_obs, arrays["next_observations"])


def test_a_near_miss_that_may_be_a_reset_needs_a_tolerance():
    obs, next_obs = [[1e7, 0.5], [1e7, 3.0]], [[1e7, 1.0], [1e7, 4.0]]
    with pytest.raises(ValueError, match=r"1 next observations differ.*tolerance=4 .*tolerance=0"):
        datasets.from_arrays(obs, [0, 0], next_obs=next_obs)
    for tolerance, wanted in [(4, [2]), (0, [1, 1])]:
        buffer = datasets.from_arrays(obs, [0, 0], next_obs=next_obs, tolerance=tolerance)
        assert lengths(buffer) == wanted


VARIANTS = {
    "rewards in a column": lambda name, array: array[:, None] if array.ndim == 1 else array,
    "flags as floats": lambda name, array: array.astype("f4"),
    "big-endian": lambda name, array: array.astype(array.dtype.newbyteorder(">")),
    "stored by column": lambda name, array: np.asfortranarray(array),
    "wider next states": lambda name, array: array.astype(float) if "next" in name else array,
}


@pytest.mark.parametrize("write", [write_hdf5, write_npz])
@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants_give_the_same_steps(variant, write, path):
    arrays = {name: VARIANTS[variant](name, array) for name, array in flat(play()).items()}
    assert loaded(datasets.load(write(path, arrays))) == expected(play())


@pytest.mark.parametrize("write", [write_hdf5, write_npz])
def test_further_numbers_become_extras_and_text_is_left_out(write, path):
    arrays = flat(play(), finals=False)
    arrays["observations/at"] = arrays.pop("observations")
    arrays |= {"observations/task": np.array([b"go"] * 11), "infos/row": np.arange(11)}
    arrays |= {"short": np.arange(3), "metadata/weights": np.ones(11)}
    with pytest.warns(UserWarning, match="left out 'observations/task', 'short', since"):
        buffer = datasets.load(write(path, arrays))
    extras = buffer.take(buffer.ids()).extras
    assert list(extras) == ["infos"]
    assert extras["infos"]["row"].tolist() == [0, 1, 2, 4, 5, 6, 8, 9]
    assert loaded(buffer, "at") == expected(play(), finals=False)


def test_extras_that_a_buffer_has_no_room_for_are_left_out(path):
    arrays = flat(play()) | {f"infos/x{n}": np.full(11, n) for n in range(300)} | {"z": np.ones(11)}
    with pytest.warns(UserWarning, match="left out 'infos/x254', .* and more, since"):
        buffer = datasets.load(write_npz(path, arrays))
    extras = buffer.take([0]).extras
    assert (len(extras["infos"]), extras["infos"]["x253"], extras["z"]) == (254, 253, 1)
    assert loaded(buffer) == expected(play())


@pytest.mark.skipif(np.longdouble().nbytes == 8, reason="it is a double here")
@pytest.mark.parametrize("write", [write_hdf5, write_npz])
def test_an_extra_of_long_double_is_left_out(write, path):
    with pytest.warns(UserWarning, match="left out 'infos/time', since"):
        buffer = datasets.load(write(path, flat(play()) | {"infos/time": np.ones(11, "g")}))
    assert loaded(buffer) == expected(play())


def test_columns_under_other_usual_names_are_used(path):
    names = {"rewards": "rews", "timeouts": "truncations", "next_observations": "next_obs"}
    arrays = {names.get(name, name): array for name, array in flat(play()).items()}
    buffer = datasets.load(write_hdf5(path, arrays))
    assert loaded(buffer) == expected(play())
    assert sorted(buffer.fields["extras"]) == ["rews", "truncations"]
    arrays = layouts.robomimic(play(), finals=False)
    arrays |= {
        f"data/demo_{n}/{key}": e.obs[1:]
        for n, e in enumerate(play())
        for key in ["states", "next_states"]
    }
    arrays = {
        name.replace("dones", "done").removesuffix("/joints"): a for name, a in arrays.items()
    }
    assert loaded(datasets.load(write_hdf5(path, arrays))) == expected(play(), finals=False)


@pytest.mark.parametrize("compact", [False, True])
def test_ogbenchs_terminals_mark_final_states(compact, path, caplog):
    episodes = play(terminated=[0] * 5)
    arrays = layouts.ogbench(episodes) | {"qpos": np.arange(16)}
    if compact:
        arrays["valids"] = 1.0 - arrays["terminals"]
        arrays["terminals"] |= np.roll(arrays["terminals"], -1)
    for episode in episodes:
        episode.reward[:] = 0
    buffer = datasets.load(write_npz(path, arrays), last="repeat")
    assert loaded(buffer) == expected(episodes)
    assert buffer.take(buffer.ids()).extras["qpos"][:5].tolist() == [0, 1, 2, 4, 6]
    assert not caplog.text


def test_a_file_that_fits_two_formats_needs_one_named(path):
    arrays = {name: array[:-1] for name, array in layouts.ogbench(play()).items()}
    with pytest.raises(ValueError, match="format='ogbench' or format='d4rl'"):
        datasets.load(write_npz(path, arrays))
    assert len(datasets.load(path, format="ogbench")) == 10
    with pytest.raises(ValueError, match="cannot be a robomimic file"):
        datasets.load(write_hdf5(path, flat(play())), format="robomimic")


def test_a_single_trajectory_of_imitation_has_empty_indices_of_floats(path):
    episodes = play([3], [0])
    assert loaded(datasets.load(write_npz(path, layouts.imitation(episodes)))) == expected(episodes)


def test_a_demonstration_stays_whole_though_its_dones_stay_true(path):
    episodes = play([5, 2, 3], [1, 1, 0])
    arrays = layouts.robomimic(episodes) | {"mask/train": np.array([b"demo_2", b"demo_0"])}
    arrays["data/demo_0/dones"] = np.array([0, 0, 1, 1, 1])
    buffer = datasets.load(write_hdf5(path, arrays), mask="train")
    steps = expected(episodes[::2])
    steps[2][4] = steps[3][4] = True
    assert (loaded(buffer, "joints"), lengths(buffer)) == (steps, [5, 3])
    assert buffer.take(buffer.ids()).extras["dones"].tolist() == [0, 0, 1, 1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match=r"no mask 'valid', only \['train'\]"):
        datasets.load(path, mask="valid")


def test_isaac_lab_has_only_actions_observations_and_states(path):
    episodes, arrays = play([3, 2], [0, 0]), {"data/demo_2/initial_state/robot": np.ones((1, 2))}
    for n, episode in enumerate(episodes):
        episode.reward[:] = 0
        arrays[f"data/demo_{n}/actions"] = episode.action
        arrays[f"data/demo_{n}/obs"] = arrays[f"data/demo_{n}/states/robot/at"] = episode.obs[:-1]
        arrays[f"data/demo_{n}/initial_state/robot/at"] = episode.obs[:1]
    buffer = datasets.load(write_hdf5(path, arrays), last="repeat")
    steps = buffer.take(buffer.ids())
    assert loaded(buffer) == expected(episodes, False, "repeat")
    assert_identical(steps.extras["states"]["robot"]["at"], steps.obs)


def test_isaac_labs_states_follow_their_steps(path):
    (episode,) = episodes = play([5], [0])
    arrays = {"actions": episode.action, "rewards": episode.reward}
    arrays |= {"initial_state/joints": episode.obs[:1], "states/joints": episode.obs[1:]}
    write_hdf5(path, {f"data/demo_0/{name}": array for name, array in arrays.items()})
    with pytest.warns(UserWarning, match="has no obs"):
        assert loaded(datasets.load(path), "joints") == expected(episodes)


def test_isaac_labs_success_is_an_extra(path):
    with h5py.File(write_hdf5(path, layouts.robomimic(play([2, 1], [0, 0]))), "a") as file:
        file["data/demo_0"].attrs.update(success=True, model_file="<xml>", start=np.ones(3))
        file["data/demo_1"].attrs["success"] = False
    assert_identical(
        datasets.load(path).take([0, 1, 2]).extras["success"], np.array([1, 1, 0], bool)
    )


@pytest.mark.parametrize("attribute", ["problem_info", "bddl_file_name"])
def test_liberos_observations_follow_their_actions(attribute, path):
    before, after = [0, 1, 11, 111], [1, 11, 111, 1111]
    demo = {"actions": [1, 10, 100, 1000], "rewards": [0, 0, 0, 1], "dones": [0, 0, 0, 1]}
    demo |= {"obs/x": after, "states": before, "robot_states": after}
    with h5py.File(write_hdf5(path, {f"data/demo_0/{k}": a for k, a in demo.items()}), "a") as file:
        file["data"].attrs[attribute] = "text"
    buffer = datasets.load(path)
    steps = [[1, 10, 0, 11, 0, 0], [11, 100, 0, 111, 0, 0], [111, 1000, 1, 1111, 1, 0]]
    assert loaded(buffer, "x") == steps
    extras = buffer.take(buffer.ids()).extras
    assert extras["states"].tolist() == extras["robot_states"].tolist() == [1, 11, 111]
    assert main(["convert", str(path), f"{path}.npz", "--no-shift-obs"]) == 0
    assert loaded(datasets.load(f"{path}.npz"), "x")[0] == [1, 1, 0, 11, 0, 0]
    with h5py.File(path, "a") as file:
        del file["data/demo_0/obs"]
    with pytest.warns(UserWarning, match="has no obs"):
        assert loaded(datasets.load(path))[0] == [0, 1, 0, 1, 0, 0]


def test_raw_robosuite_is_observed_by_its_states(path):
    arrays = layouts.robomimic(play(), finals=False)
    write_hdf5(path, {name.replace("obs/joints", "states"): a for name, a in arrays.items()})
    with pytest.warns(UserWarning, match="has no obs"):
        assert loaded(datasets.load(path)) == expected(play(), finals=False)


def test_an_extra_that_changes_shape_between_episodes_is_left_out(path):
    arrays = layouts.robomimic(play([2, 2], [1, 1]))
    arrays |= {"data/demo_0/states": np.ones((2, 3)), "data/demo_1/states": np.ones((2, 4))}
    with pytest.warns(UserWarning, match="left out 'states'"):
        assert list(datasets.load(write_hdf5(path, arrays)).fields["extras"]) == ["dones"]
    assert datasets.load(path, infos=False).fields["extras"] == {}


def test_dreamers_episodes_observe_every_other_key(path):
    def dreamer(episode):
        arrays = layouts.drq(episode)
        ends = arrays.pop("discount").ravel() == 0
        arrays |= {"image": arrays.pop("observation"), "log_step": np.arange(len(ends))}
        return arrays | {
            "is_terminal": ends,
            "is_first": arrays["log_step"] == 0,
            "speed": arrays["reward"],
        }

    (layouts.write_folder(path, play(), dreamer) / "._note.npz").write_bytes(b"\0\5")
    (path / "metadata.json").write_text("{}")
    buffer = datasets.load(path)
    assert loaded(buffer, "image") == expected(play())
    assert sorted(buffer.fields["obs"]) == ["image", "speed"]
    assert buffer.take([0, 1, 2, 3]).extras["log_step"].tolist() == [1, 2, 3, 1]
    assert loaded(datasets.load(max(path.glob("*.npz"))), "image") == expected(play()[-1:])


def test_a_discount_that_is_no_flag_is_kept(path):
    folder = layouts.write_folder(path, play([2], [1]))
    assert datasets.load(folder).fields["extras"] == {}
    write_npz(folder / "3.npz", layouts.drq(play([2], [0])[0]) | {"discount": [[1], [0.5], [1]]})
    steps = datasets.load(folder).take(range(4))
    assert steps.extras["discount"].ravel().tolist() == [0.5, 1, 1, 0]
    assert steps.terminated.tolist() == [0, 0, 0, 1]


def test_crafter_observes_only_its_image(path):
    arrays = {"image": [5, 6, 7], "action": [0, 1, 2], "reward": [0, 0, 1], "done": [0, 0, 1]}
    arrays |= {"discount": [0, 1, 0], "player_pos": [0, 32, 33], "achievement_wake_up": [0, 0, 1]}
    buffer = datasets.load(write_npz(path, arrays))
    assert loaded(buffer, "image") == [[5, 1, 0, 6, 0, 0], [6, 2, 1, 7, 1, 0]]
    assert list(buffer.fields["obs"]) == ["image"]
    extras = {name: array.tolist() for name, array in buffer.take([0, 1]).extras.items()}
    assert extras == {"done": [0, 1], "player_pos": [32, 33], "achievement_wake_up": [0, 1]}


def test_exorls_rewards_are_said_to_be_the_collectors(path):
    layouts.write_folder(path, play(), lambda e: layouts.drq(e) | {"physics": e.obs})
    with pytest.warns(UserWarning, match="rewards are those of the collector's task"):
        assert loaded(datasets.load(path)) == expected(play())


def test_a_checkpoint_that_is_read_as_data_has_no_rate_limit(path, tmp_path):
    buffer = scalar_buffer(limit=RateLimit(1, min_size=9, timeout=0))
    walk(buffer, range(4), [1, 2, 3], terminated=True)
    buffer.save(path)
    assert len(datasets.load(path).sample(64)) == 64
    assert main(["clips", str(path), str(tmp_path / "crowd"), "--count", "9", "--length", "2"]) == 0
    assert main(["convert", str(path), f"{path}.npz"]) == 0
    assert ReplayBuffer.load(f"{path}.npz").limit is None


def test_the_older_readers_come_through_load(data, capsys):
    logs = data / "dqn_replay/Toy/1/replay_logs"
    options = {"frame_stack": 2, "suffixes": [0, 1]}
    assert loaded(datasets.load(logs, **options)) == loaded(load_dqn_replay(logs, **options))
    saved = data / "checkpoint_format_1.npz"
    assert (
        datasets.load(saved, 3, seed=1).ids().tolist()
        == ReplayBuffer.load(saved).ids()[-3:].tolist()
    )
    for source in [logs, data / "event_log/lowdim.log.gz"]:
        assert main(["inspect", str(source), "--json"]) == 0
        report, buffer = json.loads(capsys.readouterr().out), datasets.load(source)
        assert (report["rows"], report["lengths"]["max"]) == (len(buffer), max(lengths(buffer)))
        assert_listed(source, buffer, capsys)


def test_options_reach_the_buffer(path, tmp_path):
    options = {"alpha": 0.5, "store": "float16", "seed": 4, "frame_stack": 2}
    write_npz(path, flat(play()))
    with datasets.load(path, 99, directory=tmp_path / "ring", **options) as buffer:
        assert (buffer.capacity, buffer.alpha, buffer.fields["obs"].store) == (99, 0.5, "float16")
        assert_identical(buffer.sample(9).ids, datasets.load(path, 99, **options).sample(9).ids)
    assert len(ReplayBuffer.open(tmp_path / "ring")) == 11
    with pytest.raises(FileExistsError):
        datasets.load(path, directory=tmp_path / "ring")


def test_a_slow_load_shows_its_progress_on_a_terminal(path):
    script = """
        import io, itertools, sys, tqdm.std, replaymem
        tqdm.std.time = itertools.count().__next__
        sys.stderr = terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
        replaymem.datasets.load(sys.argv[1])
        print(terminal.getvalue())
    """
    assert "Loading: 100%" in run_python(script, write_npz(path, flat(play())))
