"""`History`: a flat vector of the last observations, of which each step is stored once."""

import json
import pickle
import zipfile

import numpy as np
import pytest

from replaymem import Field, History, ReplayBuffer, datasets
from replaymem._files import mapped_file, versions
from replaymem._options import description
from replaymem.cli import main

ACTION, NINE = Field((), "int64"), Field((9,), "float32")
TERMS = History(3, [2, 1])
# Step t has the terms (t, 10 + t) and (20 + t), and a reset fills the history with its first.
EPISODE = [
    [0, 10, 0, 10, 0, 10, 20, 20, 20],
    [0, 10, 0, 10, 1, 11, 20, 20, 21],
    [0, 10, 1, 11, 2, 12, 20, 21, 22],
    [1, 11, 2, 12, 3, 13, 21, 22, 23],
    [1, 2, 3, 4, 5, 6, 7, 8, 9],  # no shift
]


def one_episode(**options):
    buffer = ReplayBuffer(9, NINE, ACTION, **{"frame_stack": TERMS} | options)
    buffer.add_episode(EPISODE, range(4), range(4))
    return buffer


def assert_holds_the_episode(buffer):
    batch = buffer.get(buffer.ids())
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == (EPISODE[:-1], EPISODE[1:])
    assert buffer._engine.usage()[1]["frames_0"] == 9


def test_a_history_is_a_frozen_value():
    history = History(3, iter([2, 1]))
    assert history == History(3, (2, 1)) == pickle.loads(pickle.dumps(history)) != History(3)
    assert len({history, History(3, [2, 1])}) == 1
    assert [repr(history), repr(History(3))] == ["History(3, terms=[2, 1])", "History(3)"]
    with pytest.raises(AttributeError):
        history.length = 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "length must be at least 1"),
        ((1025,), "length must be at most 1,024"),
        ((2.0,), "length must be an integer"),
        ((3, 2), "terms must be a list"),
        ((3, {1, 2}), "terms must be a list"),
        ((3, []), "at least one size"),
        ((3, [2, 0]), "each of terms must be at least 1"),
        ((3, [2, 1.5]), "each of terms must be an integer"),
    ],
)
def test_a_bad_history_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        History(*arguments)


@pytest.mark.parametrize(
    ("shape", "history", "message"),
    [
        ((12,), History(3, [2, 1]), r"need \(9,\); terms that sum to 4 or a length of 4 would fit"),
        ((10,), History(3, [2, 1]), r"has shape \(10,\), but 3 steps .* need \(9,\)$"),
        ((10,), History(3), "needs a multiple of 3"),
        ((3, 3), History(3, [2, 1]), "flat vector; .* use frame_stack=3"),
    ],
)
def test_a_field_that_is_no_such_history_is_told_what_would_fit(shape, history, message):
    with pytest.raises(ValueError, match=rf"^obs\['a'\] .*{message}"):
        ReplayBuffer(9, {"a": Field(shape, "float32")}, ACTION, frame_stack={"a": history})


@pytest.mark.parametrize(
    ("history", "plainest"),
    [
        (History(3, [2, 1]), History(3, [2, 1])),
        (History(3, [3]), 3),
        (History(3), 3),
        (History(1, [4, 5]), 1),
    ],
)
def test_terms_are_described_only_where_they_change_the_order(history, plainest):
    field = Field((9,), "float32")
    leaf = description.describe("obs", field, history, -1)
    assert description.unpack(leaf) == (field, plainest, 0)


def test_a_checkpoint_holds_each_steps_terms_side_by_side(tmp_path):
    assert_holds_the_episode(buffer := one_episode())
    buffer.save(tmp_path / "saved.npz")
    with np.load(tmp_path / "saved.npz") as saved:
        steps = [[t, 10 + t, 20 + t] for t in [0, 0, 0, 1, 2, 3]]
        assert saved["frames_0"].tolist() == [*steps, [1, 2, 7], [3, 4, 8], [5, 6, 9]]
        assert saved["shifted_0"].tolist() == [True, True, True, False]


def test_a_stored_checkpoint_opens_and_is_described(data, capsys):
    assert_holds_the_episode(ReplayBuffer.load(data / "history_format_2.npz"))
    main(["inspect", str(data / "history_format_2.npz")])
    assert "a history of 3 steps of the terms [2, 1]" in capsys.readouterr().out


def test_only_a_checkpoint_with_terms_needs_them(tmp_path):
    for history, needs in [(TERMS, ["history_terms"]), (History(3), None)]:
        one_episode(frame_stack=history).save(tmp_path / "saved.npz")
        with zipfile.ZipFile(tmp_path / "saved.npz") as saved:
            assert json.loads(saved.read("manifest.json")).get("needs") == needs


@pytest.mark.linux
def test_a_release_without_terms_refuses_the_directory(tmp_path, monkeypatch):
    one_episode(directory=tmp_path).close()
    with ReplayBuffer.open(tmp_path) as buffer:
        assert_holds_the_episode(buffer)
    monkeypatch.setattr(mapped_file, "DIRECTORY", versions.DIRECTORY._replace(features=frozenset()))
    with pytest.raises(ValueError, match="needs history_terms"):
        ReplayBuffer.open(tmp_path)


def test_a_dataset_takes_a_history(tmp_path):
    columns = {"observations": EPISODE[:-1], "next_observations": EPISODE[1:]}
    columns |= {"actions": range(4), "rewards": range(4), "terminals": [False] * 3 + [True]}
    np.savez(tmp_path / "steps.npz", **columns)
    assert_holds_the_episode(datasets.load(tmp_path / "steps.npz", frame_stack=TERMS))


def test_a_large_batch_is_joined_on_every_thread():
    terms, frames = [3, 3, 29, 1], np.random.default_rng(0).random((600, 36), np.float32)
    steps = frames[np.arange(591)[:, None] + np.arange(10)]
    obs = np.hstack([term.reshape(591, -1) for term in np.split(steps, [3, 6, 35], 2)])
    buffer = ReplayBuffer(590, Field((360,), "float32"), ACTION, frame_stack=History(10, terms))
    buffer.add_episode(obs, range(590), range(590))
    batch = buffer.sample((4, 700))
    assert (batch.obs == obs[batch.ids]).all()
    assert (batch.next_obs == obs[batch.ids + 1]).all()
    assert buffer.nbytes < obs.nbytes / 7


def run_envs(buffer, steps):
    """Whose histories lie as `TERMS` says. Every third step ends their episodes."""
    rng, zeros = np.random.default_rng(0), np.zeros(buffer.num_envs, int)
    for step in range(steps):
        if step % 3 == 0:
            frames = rng.random((buffer.num_envs, 1, 3)).repeat(3, 1)
        both = frames, np.hstack([frames[:, 1:], rng.random((buffer.num_envs, 1, 3))])
        obs, next_obs = (np.hstack([f[..., :2].reshape(-1, 6), f[..., 2]]) for f in both)
        buffer.add_vector(obs, zeros, zeros, next_obs, zeros + (step % 3 == 2), zeros)
        frames = both[1]


@pytest.mark.parametrize("num_envs", [50, 1000])
@pytest.mark.parametrize("wrong", [History(3), History(3, [1, 2])])
def test_a_history_that_never_shifts_is_warned_of_once(num_envs, wrong):
    run_envs(ReplayBuffer(9999, NINE, ACTION, num_envs=num_envs, frame_stack=TERMS), 24)
    buffer = ReplayBuffer(99_999, NINE, ACTION, num_envs=num_envs, frame_stack=wrong)
    with pytest.warns(RuntimeWarning, match="next_obs is hardly ever obs shifted") as caught:
        run_envs(buffer, 24)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(buffer) == 24 * num_envs
