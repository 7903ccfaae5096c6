"""Flat files under other names, and tables of steps."""

import csv
import json

import numpy as np
import pytest

from replaymem import datasets
from replaymem.cli import main
from replaymem.datasets import jumps
from replaymem.datasets.readers import csv_table

from . import other_layouts as other
from .layouts import expected, flat, loaded, play, write_hdf5, write_npz
from .other_layouts import renamed, table_rows, write_csv
from .test_bad_files import refused


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(csv_table, "_BATCH_CELLS", 14)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def unflagged(episodes):
    arrays = renamed(episodes, finals=False)
    return {name: arrays[name] for name in ["states", "acts", "rews"]}


MARKS = [
    {"episode_starts": [1, 0, 0, 1, 1, 0, 0, 0, 1, 1, 0]},
    {"episode_starts": [0, 3, 4, 8, 9]},
    {"episode_ends": np.bool_([0, 0, 1, 1, 0, 0, 0, 1, 1, 0, 1])},
    {"episode_ends": [3.0, 4, 8, 9, 11]},
    {"traj_lengths": [3, 1, 4, 1, 2]},
    {"episode_id": [7, 7, 7, 2, 5, 5, 5, 5, 1, 0, 0]},
    {"timesteps": [1, 2, 3, 1, 1, 2, 3, 4, 1, 1, 2]},
    {"t": [0, 0.1, 0.22, 0, 0, 0.1, 0.2, 0.33, 0, 0, 0.1]},
    {"episode": [0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 1], "step": [0, 1, 2, 0, 0, 1, 2, 3, 0, 0, 1]},
]


@pytest.mark.parametrize("marks", MARKS, ids=lambda marks: " ".join(marks))
def test_every_way_to_mark_episodes(marks, path, caplog):
    arrays = unflagged(play()) | marks
    assert loaded(datasets.load(write_npz(path, arrays))) == expected(
        play(terminated=[0] * 5), False
    )
    assert "where episodes end and not why" in caplog.text
    arrays["terminated"] = flat(play())["terminals"]
    assert loaded(datasets.load(write_npz(path, arrays))) == expected(play(), False)


def test_a_time_limit_says_why_marked_episodes_ended(path):
    write_hdf5(path, unflagged(play()) | {"episode_ends": [3, 4, 8, 9, 11]})
    for limit, ends in [(4, [1, 1, 0, 1, 1]), (None, [1] * 5)]:
        buffer = datasets.load(path, time_limit=limit)
        assert loaded(buffer) == expected(play(terminated=ends), False)


def test_dones_mark_both_kinds_of_end(path):
    for limit in [50, 7]:
        episodes = play([limit, 3, limit, limit], [0, 1, 0, 0])
        arrays = renamed(episodes, finals=False)
        del arrays["truncated"]
        write_npz(path, arrays)
        if limit == 7:
            refused(path, "marks a time limit as it does a real end.*time_limit=7")
        options = {"time_limit": 7} if limit == 7 else {}
        assert loaded(datasets.load(path, **options)) == expected(episodes, False)
    arrays["terminated"] = flat(episodes)["terminals"]
    assert loaded(datasets.load(write_npz(path, arrays))) == expected(episodes, False)


def test_a_terminal_within_a_marked_episode_goes_on(path):
    write_npz(path, unflagged(play([4], [1])) | {"episode": [0, 0, 0, 1], "terminal": [0, 1, 1, 1]})
    assert datasets.load(path).episodes().length.tolist() == [3, 1]
    assert datasets.load(path, after_terminal="reset").episodes().length.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({}, "nothing in .* mark where an episode ends.*columns=.*time_limit=N"),
        ({"episode_ends": [2, 3, 7, 8, 10]}, "has 11 rows, so episode_ends must"),
        ({"episode_starts": [3, 4, 8, 9]}, "episode_starts must"),
        ({"episode_lengths": [3, 7.5, 0.5]}, "episode_lengths must add up"),
        ({"episode": np.arange(11) % 2}, "row 2 of .* goes back to episode 0.*sort"),
        ({"env_id": np.arange(11) % 2, "done": [0] * 11}, "goes back to env 0"),
        ({"step": [0, 1, 2, 0, 0, 1, 3, 4, 0, 0, 1]}, "row 6 of .* is step 3, and follows step 1"),
        ({"step": [2, 1, 0] * 3 + [2, 1]}, "is step 1, and follows step 2"),
        ({"obs": np.ones((11, 2))}, "'states' and 'obs', and only one can be obs.*columns="),
        ({"dones": [2] * 11}, "only 0 and 1 have a meaning"),
        ({"episode_starts": np.array([{}] * 11)}, "needs one number a row for episode_starts"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(more, cause, path):
    refused(write_npz(path, unflagged(play()) | more), cause)


def test_stacked_episodes_do_not_pass_for_steps(path):
    write_npz(path, {"obs": np.ones((5, 9, 2)), "actions": np.ones((5, 9, 1))})
    refused(path, "its rows may be episodes or steps", time_limit=None)


def test_arrays_are_mapped_and_joined(path):
    rows = flat(play())
    arrays = {"x": rows["observations"][:, 0], "arm/y": rows["observations"][:, 1:]}
    arrays |= {"u": rows["actions"], "r": rows["rewards"], "fell": rows["terminals"]}
    write_npz(path, arrays | {"timeouts": rows["timeouts"]})
    refused(path, r"archive of 'x', 'arm', 'u'.*columns=\{'obs': 'x', 'action': 'arm'\}")
    mapping = {"obs": ["x", "arm/y"], "action": "u", "reward": "r", "terminated": "fell"}
    assert loaded(datasets.load(path, columns=mapping)) == expected(play(), False)
    refused(path, "has no column 'v', only 'x'", columns=mapping | {"action": "v"})
    refused(path, "the keys of columns are obs, .* and not 'state'", columns={"state": "x"})


def changed(change):
    """For the cells below the header."""
    return lambda rows: [rows[0], *([change(cell) for cell in row] for row in rows[1:])]


SAVINGS = {
    "semicolons and decimal commas": (
        changed(lambda cell: str(cell).replace(".", ",") if type(cell) is float else cell),
        {"delimiter": ";"},
    ),
    "tabs in UTF-16": (list, {"delimiter": "\t", "encoding": "utf-16"}),
    "quoted, with a BOM": (list, {"quoting": csv.QUOTE_ALL, "encoding": "utf-8-sig"}),
    "a title": (lambda rows: [["Reward, by episode: Zoë"], [], *rows], {"encoding": "cp1252"}),
    "blank rows": (lambda rows: [*rows[:3], [], [""] * 6, *rows[3:], [" "]], {}),
    "joined files": (lambda rows: [*rows[:5], rows[0], *rows[5:]], {}),
    "pandas' index": (lambda rows: [[n - 1 if n else "", *r] for n, r in enumerate(rows)], {}),
    "columns in reverse": (lambda rows: [row[::-1] for row in rows], {}),
    "other spellings": (
        lambda rows: [["Episode ID", "State[0]", "State[1]", " ACT 1", "Rew", "Done"], *rows[1:]],
        {},
    ),
    "NaN for nothing": (changed(lambda cell: "nan" if cell is None else cell), {}),
    "NA for nothing": (changed(lambda cell: "NA" if cell is None else cell), {}),
    "short rows": (lambda rows: [[c for c in row if c is not None] for row in rows], {}),
    "flags as numbers": (changed(lambda cell: float(cell) if type(cell) is bool else cell), {}),
    "spaces": (changed(lambda cell: "" if cell is None else f" {cell} "), {}),
    "lists": (
        lambda rows: (
            [["episode", "obs", *rows[0][3:]]]
            + [[row[0], f"[{row[1]}\n {row[2]}]", *row[3:]] for row in rows[1:]]
        ),
        {},
    ),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_table_reads_the_same_however_it_was_saved(saving, path):
    change, options = SAVINGS[saving]
    write_csv(path, change(list(table_rows(play()))), **options)
    assert loaded(datasets.load(path)) == expected(play())


@pytest.mark.parametrize(
    ("line", "place", "cell", "cause"),
    [
        (9, 1, "0.3x", "needs numbers in 'obs_0', and has '0.3x' in line 9"),
        (9, 1, "1_0", "has '1_0' in line 9"),
        (9, 1, "(1.5)", r"has '\(1.5\)' in line 9"),
        (9, 1, "[1, 2]", "count of numbers, in line 9"),
        (9, 1, "1,234", "line 9 of .* '1,234' may mark decimals or thousands, and line 2 has"),
        (9, 2, "", "line 9 of .* has nothing for 'obs_1'"),
        (9, 4, "nan", "line 9 of .* has nothing for 'reward'"),
        (9, 4, "inf", "reward.*inf"),
        (9, 0, "0", "line 9 of .* goes back to episode 0"),
        (5, 4, "1", "line 5 of .* has a reward and no action"),
        (1, 2, "obs_2", "numbers of 'obs_0', 'obs_2' .* skip or repeat"),
        (1, 2, "obs_0", "two columns are named 'obs_0'"),
        (1, 3, "push", r"header of .*columns=\{'action': 'push'\} \(or --column action='push'\)"),
    ],
)
def test_a_doubtful_cell_is_named_with_its_line(line, place, cell, cause, path):
    rows = list(table_rows(play()))
    rows[line - 1][place] = cell
    refused(write_csv(path, rows), cause)


def test_a_control_character_in_a_note_does_no_harm(tmp_path):
    (path := tmp_path / "steps.csv").write_text("obs,action,done,note\n1,1,1,a\x01b\n")
    assert loaded(datasets.load(path, infos=False)) == [[1, 1, 0, 1, True, False]]


def test_rows_that_would_be_lost_or_shifted_are_refused(path):
    rows = list(table_rows(play(terminated=[1] * 5)))
    refused(write_csv(path, [rows[1], *rows]), "line 1 of .* stands above the header")
    refused(write_csv(path, [*rows, [4] * 7]), "line 18 of .* 7 cells, and the header 6")
    refused(write_csv(path, rows[:1]), "a header, and no rows")
    for table in [rows, [row[1:] for row in rows]]:  # with ids, and with flags alone
        table[8][-3:] = [None] * 3
        refused(write_csv(path, table), "line 9 of .* has no action, and only the last row")
    path.write_text('obs,action,done,note\n1,1,0,"a\n2,1,0,b\n3,1,1,c"\n')
    refused(path, "line 2 of .* a quote is left open")


def test_final_states_need_no_ids_and_some_may_be_missing(path):
    rows = [row[1:] for row in table_rows(play(terminated=[1] * 5))]
    rows[3][-1], rows[4][-1] = False, True  # the flag is on the state that was terminal
    wanted = expected(play(terminated=[1] * 5))
    wanted[-1][3] = wanted[-1][0]
    assert loaded(datasets.load(write_csv(path, rows[:-1]))) == wanted


def test_other_columns_are_extras_and_text_is_kept_on_request(path):
    path.write_text(
        "x,y,next_x,next_y,push,episode,at,q1,q2,note,rare\n"
        "0,0,1,1,5,a,9007199254740993,1,2.5,=up,\n1,1,2,2,6,a,2,3,4,down,1\n7,7,8,8,5,b,3,5,6,,\n"
    )
    with pytest.warns(UserWarning, match="left out 'episode', 'note', 'rare'"):
        buffer = datasets.load(path, columns={"obs": "x+y", "action": "pu*"})
    steps = buffer.take(buffer.ids())
    assert (steps.next_obs[:, 1].tolist(), steps.truncated.tolist()) == ([1, 2, 8], [0, 1, 1])
    assert (steps.extras["at"][0], steps.extras["q"][0].tolist()) == (2**53 + 1, [1, 2.5])
    buffer = datasets.load(path, columns={"obs": "x+y", "action": "push"}, keys=["note"])
    assert list(buffer.take(buffer.ids()).extras["note"]) == ["=up", "down", ""]


def test_parquet_may_have_nulls_structs_and_names(extra, path):
    pa = extra("pyarrow")
    episode, x, y, action, reward, ended = zip(*list(table_rows(play()))[1:], strict=True)
    columns = {
        "episode": pa.array([f"run {n}" for n in episode]).dictionary_encode(),
        "at": [{"x": one, "y": two} for one, two in zip(x, y, strict=True)],
        "action": pa.array([a and [a] for a in action], pa.list_(pa.float32())),
        "reward": reward,
        "terminated": ended,
        "blob": [b"\x80"] * len(x),
    }
    other.write_parquet(path, columns, row_group_size=3)
    with pytest.warns(UserWarning, match="left out 'blob', 'episode'"):
        buffer = datasets.load(path, columns={"obs": "at.*"})
    assert loaded(buffer) == expected(play())
    assert buffer.take([0]).action.dtype == np.float32
    refused(path, "numbers in 'blob', and has values of the type binary", columns={"obs": "blob"})
    other.write_parquet(path, {"obs": [[1], [1, 2]], "action": [1, 1]})
    refused(path, "needs numbers in 'obs', and has lists of several lengths")


def test_the_commands_take_a_mapping(path, tmp_path, capsys):
    rows = list(table_rows(play()))
    write_csv(path, [["run", "x", "y", "u", "r", "fell"], *rows[1:]])
    pairs = ["episode=run", "obs=x+y", "action=u", "reward=r", "terminated=fell"]
    flags = [f"--column={pair}" for pair in pairs]
    assert main(["convert", str(path), str(tmp_path / "a.npz"), *flags]) == 0
    assert datasets.load(tmp_path / "a.npz").episodes().length.tolist() == [3, 1, 4, 1, 2]
    assert main(["inspect", str(tmp_path / "a.npz"), flags[0]]) == 1
    assert "--column does not apply to a checkpoint" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["inspect", str(path), "--column", "obs"])


def drifts(count):
    """Episodes of 40 steps that start near 0, and drift off with some noise."""
    return np.cumsum(np.random.default_rng(0).normal(1, 0.3, (count, 40, 4)), axis=1)


def found_jumps(path, obs, capsys, lost=()):
    ends = [40 * (n + 1) for n in range(len(obs)) if n not in lost]
    obs = obs.reshape(-1, 4)
    write_npz(path, {"obs": obs, "acts": np.ones(len(obs)), "episode_ends": ends})
    assert main(["inspect", str(path), "--json"]) == 0
    out, err = capsys.readouterr()
    found = [(jump["episode"], jump["step"]) for jump in json.loads(out)["jumps"]]
    assert ("jump as a reset does" in err) == bool(found)
    return found


@pytest.mark.parametrize("window", [100, 4096])
def test_inspect_warns_of_a_reset_that_is_not_marked(window, path, capsys, monkeypatch):
    monkeypatch.setattr(jumps, "_WINDOW", window)
    monkeypatch.setattr(datasets.steps, "_BLOCK_ROWS", 50)
    assert found_jumps(path, drifts(9), capsys) == []
    assert found_jumps(path, drifts(9), capsys, [1, 2, 6]) == [(1, 39), (1, 79), (4, 39)]


def test_but_not_of_a_switch_a_change_of_sign_a_rush_or_an_impact(path, capsys):
    obs = drifts(9)
    obs[1, 20:, 0] -= 20
    obs[2, 20:] *= -1
    obs[3, 30:] -= np.minimum(np.arange(1, 11), 3)[:, None] * 11
    obs[4, 20:, :2] -= 20
    assert found_jumps(path, obs, capsys) == []


def test_an_image_is_not_joined_into_a_vector(tmp_path):
    rgb, pose = np.arange(4, dtype="u1").repeat(768).reshape(4, 16, 16, 3), np.eye(4)
    arrays = {"rgb": rgb[:3], "pose": pose[:3], "rgb2": rgb[1:], "pose2": pose[1:]}
    np.savez(tmp_path / "a.npz", **arrays, actions=[0, 1, 0], terminated=[0, 0, 1])
    buffer = datasets.load(
        tmp_path / "a.npz", columns={"obs": "rgb+pose", "next_obs": "rgb2+pose2"}
    )
    rows = buffer.take(buffer.ids())
    np.testing.assert_equal(rows.obs, {"rgb": rgb[:3], "pose": pose[:3]})
    np.testing.assert_equal(rows.next_obs, {"rgb": rgb[1:], "pose": pose[1:]})


def test_a_header_that_only_hints_at_steps_is_shown_a_mapping(tmp_path):
    (tmp_path / "a.csv").write_text("Previous State,Move\n1,2\n")
    with pytest.raises(ValueError, match=r"columns=\{'obs': 'Previous State', 'action': 'Move'"):
        datasets.load(tmp_path / "a.csv")


def test_odd_arrow_columns_are_left_out(extra, tmp_path):
    arrow, parquet = extra("pyarrow"), extra("pyarrow.parquet")
    obs = arrow.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], arrow.list_(arrow.float32(), 2))
    pairs = arrow.array([[("a", 1)]] * 3, arrow.map_(arrow.string(), arrow.int8()))
    table = {"obs": obs, "action": [[7, 8], [9, 10], None], "pairs": pairs, "void": [None] * 3}
    parquet.write_table(arrow.table(table), tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="left out 'pairs', 'void'"):
        buffer = datasets.load(tmp_path / "a.parquet")
    rows = buffer.take(buffer.ids())
    assert (rows.action.tolist(), rows.next_obs.tolist()) == ([[7, 8], [9, 10]], [[2, 3], [4, 5]])
