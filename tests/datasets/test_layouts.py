import json

import numpy as np
import pytest

from replaymem import ReplayBuffer, datasets
from replaymem.cli import main
from replaymem.datasets import _steps
from replaymem.prefs import load_dqn_replay

from ..support.helpers import assert_identical, ids_by_episode, run_python
from . import layouts
from .layouts import WRITERS, expected, flat, loaded, play, write_hdf5, write_npz


@pytest.fixture(autouse=True, params=[2, 1000], ids=["tiny blocks", "one block"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(_steps, "_BLOCK_ROWS", request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def lengths(buffer):
    return list(map(len, ids_by_episode(buffer)))


@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_steps_that_were_played(layout, path, capsys):
    episodes = play([3, 1, 40, 1, 2, *[2] * 7], [1, 0, 0, 1, 0, *[1] * 7], width=700)
    buffer = datasets.load(WRITERS[layout](path, episodes))
    assert loaded(buffer, "joints") == expected(episodes)
    assert (buffer.capacity, lengths(buffer)[:5]) == (61, [3, 1, 40, 1, 2])

    assert main(["convert", str(path), f"{path}.npz", "--capacity", "5", "--compress"]) == 0
    assert "the first 56 did not fit" in capsys.readouterr().out
    assert loaded(datasets.load(f"{path}.npz"), "joints") == expected(episodes)[-5:]

    assert main(["inspect", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    counts = [report[name] for name in ["format", "rows", "terminated", "truncated"]]
    assert counts == [layout.split()[0], 61, 9, 3]
    assert report["returns"]["max"] == pytest.approx(episodes[2].reward.sum())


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
    del arrays["next_observations"]
    with pytest.warns(UserWarning, match="neither timeouts nor next_observations"):
        datasets.load(write_hdf5(path, arrays))


def test_next_observations_that_are_off_by_an_ulp_are_named_and_can_be_joined(path):
    arrays = flat(play())
    arrays["next_observations"] = np.nextafter(arrays["next_observations"], np.float32(2))
    del arrays["timeouts"]
    with pytest.warns(UserWarning, match="6 next observations differ.*tolerance=1e-07"):
        cut = datasets.load(write_hdf5(path, arrays))
    assert lengths(cut) == [1] * 11
    assert_identical(cut.take(cut.ids()).next_obs, arrays["next_observations"])
    assert lengths(datasets.load(path, tolerance=1e-7)) == [3, 1, 4, 1, 2]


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
    assert loaded(buffer, "joints") == expected(episodes[::2])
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
