"""Terminals that are no reset, and time limits that a file does not mark as such."""

import json

import numpy as np
import pytest

from replaymem import datasets
from replaymem.cli import main
from replaymem.datasets import steps as stepping

from ..support.helpers import ids_by_episode
from . import layouts
from .layouts import expected, flat, loaded, play, write_hdf5, write_npz, write_sb3

MAZE = {
    "observations": np.float32([0, 1, 2, 3, 4, 5, 106, 107]),
    "actions": np.zeros(8),
    "rewards": np.float32([0, 0, 1, 1, 1, 0, 0, 0]),
    "terminals": np.array([0, 0, 1, 1, 1, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 0, 0, 1, 0, 1], bool),
}


@pytest.fixture(autouse=True, params=[3, 1000], ids=["tiny blocks", "one block"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(stepping, "_BLOCK_ROWS", request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def column(buffer, name):
    return getattr(buffer.take(buffer.ids()), name).tolist()


def lengths(buffer):
    return list(map(len, ids_by_episode(buffer)))


def inspected(capsys, *arguments):
    capsys.readouterr()
    assert main(["inspect", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_of_terminals_between_timeouts_is_one_episode(path, caplog, capsys):
    for buffer in [datasets.load(write_npz(path, MAZE)), datasets.from_arrays(*MAZE.values())]:
        assert (column(buffer, "next_obs"), lengths(buffer)) == ([1, 2, 3, 4, 5, 107], [5, 1])
        sums = buffer.get(buffer.ids(), n_step=9, gamma=0.5)
        assert sums.reward.tolist() == [0.25, 0.5, 1, 1, 1, 0]
        assert sums.discount.tolist() == [0, 0, 0, 0, 0, 0.5]
    assert (
        caplog.text.count("2 of 3 terminal rows are followed by another, so a terminal does") == 2
    )
    assert main(["convert", str(path), f"{path}.npz"]) == 0
    assert "a terminal does not end its episode" in capsys.readouterr().out
    for report in [inspected(capsys, path), inspected(capsys, f"{path}.npz")]:
        assert (report["episodes"], report["returns"]) == (2, {"min": 0, "mean": 1.5, "max": 3})


def test_an_option_says_whether_a_terminal_is_a_reset(path, caplog, capsys):
    reset = datasets.from_arrays(*MAZE.values(), after_terminal="reset")
    assert column(reset, "next_obs") == [1, 2, 2, 3, 4, 107]
    assert inspected(capsys, write_npz(path, MAZE), "--after-terminal", "reset")["episodes"] == 4
    write_npz(path, MAZE | {"terminals": [0, 1, 1, 0, 0, 0, 0, 0]})
    assert lengths(datasets.load(path)) == [2, 1, 2, 1]
    assert "1 of 2 terminal rows are followed by another, so a terminal ends" in caplog.text
    assert lengths(datasets.load(path, after_terminal="continue")) == [5, 1]


def test_terminals_are_resets_where_nothing_timed_out(path):
    buffer = datasets.load(write_npz(path, MAZE | {"timeouts": np.zeros(8)}))
    assert lengths(buffer) == [3, 1, 1, 2]


def test_a_differing_next_observation_ends_an_episode_and_an_equal_one_proves_nothing(path):
    arrays = MAZE | {"next_observations": MAZE["observations"] + 1}
    hopper = arrays | {"terminals": [0, 0, 1, 0, 0, 0, 0, 0]}
    assert lengths(datasets.load(write_npz(path, hopper))) == [3, 3, 2]
    arrays["next_observations"][3] = 50
    buffer = datasets.load(write_npz(path, arrays))
    assert (lengths(buffer), column(buffer, "truncated")[3]) == ([4, 2, 2], False)


@pytest.mark.parametrize("finals", [False, True])
def test_a_demonstration_goes_on_past_its_dones(finals, path, capsys):
    (episode,) = episodes = play([4], [0])
    arrays = layouts.robomimic(episodes, finals) | {"data/demo_0/dones": [0, 1, 1, 0]}
    buffer = datasets.load(write_hdf5(path, arrays))
    assert buffer.get(buffer.ids(), gamma=1).discount.tolist() == [1, 0, 0, 1][: 3 + finals]
    assert (
        buffer.take(buffer.ids()).next_obs["joints"].tolist()
        == episode.obs[1 : 4 + finals].tolist()
    )
    assert (lengths(buffer), inspected(capsys, path)["episodes"]) == ([3 + finals], 1)


def test_an_episode_file_that_marks_its_start_goes_on_past_a_terminal(path):
    more = {"is_first": [1, 0, 0, 0], "is_terminal": [0, 1, 0, 0]}
    buffer = datasets.load(write_npz(path, layouts.drq(play([3], [0])[0]) | more))
    assert (column(buffer, "terminated"), lengths(buffer)) == ([1, 0, 0], [3])


@pytest.mark.parametrize(
    "form",
    [
        {"observations": [0, 1, 2], "next_observations": [1, 2, 3], "terminals": [0, 0, 1]},
        {"observations": [0, 1, 2, 3], "valids": [1, 1, 1, 0], "terminals": [0, 0, 1, 1]},
    ],
)
def test_ogbenchs_masks_are_its_terminals(form, path):
    masks = np.float32([1, 0, 1, 0][: len(form["terminals"])])
    arrays = form | {"actions": masks, "rewards": -masks, "masks": masks}
    buffer = datasets.load(write_npz(path, arrays))
    assert (column(buffer, "terminated"), column(buffer, "truncated")) == ([0, 1, 0], [0, 0, 1])
    assert (column(buffer, "next_obs"), lengths(buffer)) == ([1, 2, 3], [3])


def without_timeouts(episodes, finals=True):
    return {name: array for name, array in flat(episodes, finals).items() if name != "timeouts"}


ALIKE = {
    "imitation": lambda path, played: write_npz(path, layouts.imitation(played)),
    "sb3": lambda path, played: write_sb3(path, played, handle_timeout_termination=False),
    "old sb3": lambda path, played: write_sb3(path, played, timeouts=None),
    "d4rl": lambda path, played: write_npz(path, without_timeouts(played)),
}


@pytest.mark.parametrize("layout", ALIKE)
def test_three_longest_episodes_of_a_round_length_met_the_time_limit(layout, path, caplog, capsys):
    sizes = [7, 50, 50, 49, 50]
    buffer = datasets.load(ALIKE[layout](path, play(sizes, [1] * 5)))
    assert loaded(buffer) == expected(play(sizes, [1, 0, 0, 1, 0]))
    assert "3 episodes share the greatest length, so 50 steps is the time limit" in caplog.text
    assert inspected(capsys, path)["truncated"] == 3
    assert inspected(capsys, path, "--time-limit", "none")["truncated"] == 0
    assert loaded(datasets.load(path, time_limit=51)) == expected(play(sizes, [1] * 5))

    two = play([50, 7, 50], [1] * 3)
    assert loaded(datasets.load(ALIKE[layout](path, two))) == expected(two)
    assert loaded(datasets.load(path, time_limit=50)) == expected(play([50, 7, 50], [0, 1, 0]))


@pytest.mark.parametrize("layout", ALIKE)
def test_any_other_tie_needs_the_time_limit_named(layout, path):
    episodes = play([4, 4, 2, 4], [1] * 4)
    with pytest.raises(ValueError, match=r"3 episodes share .* time_limit=4 .* time_limit=None"):
        datasets.load(ALIKE[layout](path, episodes))
    assert loaded(datasets.load(path, time_limit=None)) == expected(episodes)
    assert loaded(datasets.load(path, time_limit=4)) == expected(play([4, 4, 2, 4], [0, 0, 1, 0]))
    with pytest.raises(ValueError, match="an episode of 4 steps, and time_limit is 3"):
        datasets.load(path, time_limit=3)


def test_a_file_that_marks_its_timeouts_is_believed(path):
    episodes = play([50] * 3, [1] * 3)
    for write in [layouts.WRITERS["d4rl npz"], write_sb3]:
        assert loaded(datasets.load(write(path, episodes))) == expected(episodes)


def test_resets_that_leave_no_trace_need_the_time_limit_named(path):
    episodes = play([4, 4, 2, 4, 3, 1], [0, 0, 1, 0, 1, 0])
    arrays = without_timeouts(episodes, finals=False)
    with pytest.raises(ValueError, match=r"neither timeouts nor next_observations.*time_limit=N"):
        datasets.load(write_npz(path, arrays))
    for buffer in [
        datasets.load(path, time_limit=4),
        datasets.from_arrays(*arrays.values(), time_limit=4),
    ]:
        assert (loaded(buffer), buffer.capacity) == (expected(episodes, finals=False), 14)
    assert lengths(datasets.load(path, time_limit=None)) == [10, 7]


def test_a_time_limit_cuts_rollouts_whose_terminals_are_no_resets():
    options = {"after_terminal": "continue", "time_limit": 3}
    buffer = datasets.from_arrays(range(7), [0] * 6, terminated=[0, 1, 1, 1, 0, 0], **options)
    assert (column(buffer, "terminated"), lengths(buffer)) == ([0, 1, 1, 1, 0, 0], [3, 3])


@pytest.mark.parametrize(
    ("sizes", "first", "dropped"), [([9, 50, 50, 50], 9, False), ([9, 50, 50, 50, 20], 8, True)]
)
def test_an_episode_that_lost_its_start_is_not_taken_for_terminated(
    sizes, first, dropped, path, caplog
):
    rows = flat(play(sizes, [1] * len(sizes)))
    rows["dones"] = rows.pop("terminals")
    ring = {name: np.roll(array, 5, axis=0)[:, None] for name, array in rows.items()}
    buffer = datasets.load(write_sb3(path, play(), pos=5, handle_timeout_termination=False, **ring))
    assert (lengths(buffer), buffer.capacity) == ([first, *sizes[1:]], len(buffer))
    assert loaded(buffer)[first - 1][4:] == [False, True]
    assert ("episodes that lost their start" in caplog.text) == dropped
