import gzip
import itertools
import shutil

import numpy as np
import pytest

from replaymem import datasets
from replaymem.prefs import load_dqn_replay, sample_dqn_replay_clips

EPISODES = [range(1, 6), range(6, 16), range(16, 22), range(22, 30), range(30, 34)]


@pytest.fixture
def toy(data, tmp_path):
    return shutil.copytree(data / "dqn_replay/Toy/1/replay_logs", tmp_path / "logs")


def write_logs(folder, lengths, capacity, skips_laps=False):
    """Logs as the dataset's ring wrote them: whenever one row short of a lap, and at the end.

    With `skips_laps` it is as the real writer, which looks only after a step and not after
    padding, and gives the last file's count modulo the capacity. Returns the steps logged.
    """
    rows, number = [], 0
    for length in lengths:
        rows += [(0, 0)] * 3 + [(number + n + 1, n == length - 1) for n in range(length)]
        number += length
    ring, suffixes, logged = np.zeros((capacity, 2), np.uint8), itertools.count(), set()

    def log(count, stated):
        frames, terminal = ring.T
        columns = {"observation": frames[:, None, None], "action": frames % 2, "terminal": terminal}
        files = {f"$store$_{name}": values for name, values in columns.items()}
        files |= {"$store$_reward": np.zeros(capacity, np.float32), "add_count": stated}
        suffix = next(suffixes)
        for name, values in files.items():
            with gzip.open(folder / f"{name}_ckpt.{suffix}.gz", "wb") as file:
                np.save(file, values)
        logged.update(step for step, _ in rows[max(count - count % capacity - 1, 0) : count])

    for count, row in enumerate(rows, 1):
        ring[(count - 1) % capacity] = row[0] % 256, row[1]
        if count % capacity == capacity - 1 and (row[0] or not skips_laps):
            log(count, count)
    if skips_laps or count % capacity != capacity - 1:
        log(count, count % capacity if skips_laps else count)
    return logged - {0}


def steps(buffer):
    batch = buffer.get(buffer.ids())
    return batch.obs.reshape(len(buffer), -1)[:, -1].tolist(), batch


def test_the_toy_log_comes_back_in_order_in_five_episodes(toy):
    buffer = load_dqn_replay(toy)
    numbers, batch = steps(buffer)
    assert numbers == list(range(1, 34))
    assert batch.next_obs[:, 0, 0].tolist() == [n for e in EPISODES for n in [*e[1:], 0]]
    assert batch.action.tolist() == [n % 3 for n in numbers]
    assert batch.reward.tolist() == [n % 2 for n in numbers]
    whole = buffer.get([episode[0] - 1 for episode in EPISODES], n_step=99, gamma=1)
    assert whole.terminated.all()
    assert whole.reward.tolist() == [sum(n % 2 for n in episode) for episode in EPISODES]


def test_stacks_are_padded_with_zeros_and_cross_files(toy):
    buffer = load_dqn_replay(toy, frame_stack=4, alpha=0.5)
    batch = buffer.get([5, 14])
    assert batch.obs[:, :, 0, 0].tolist() == [[0, 0, 0, 6], [12, 13, 14, 15]]
    assert batch.next_obs[:, :, 0, 0].tolist() == [[0, 0, 6, 7], [13, 14, 15, 0]]


def test_nothing_is_joined_over_a_missing_file(toy):
    for path in toy.glob("*.1.gz"):
        path.unlink()
    numbers, batch = steps(load_dqn_replay(toy))
    assert numbers == [*range(1, 13), *range(28, 34)]
    assert (np.flatnonzero(batch.truncated).tolist(), batch.next_obs[11, 0, 0]) == ([11], 13)


@pytest.mark.parametrize("capacity", range(6, 18))
def test_padding_may_straddle_files_in_any_way(tmp_path, capacity):
    write_logs(tmp_path, [4, 1, 7, 2, 20, 3, 5], capacity)
    numbers, batch = steps(load_dqn_replay(tmp_path))
    assert numbers == list(range(1, 43))
    assert (np.flatnonzero(batch.terminated) + 1).tolist() == [4, 5, 12, 14, 34, 37, 42]
    for suffix in range(len(list(tmp_path.glob("add_count*"))) - 1):
        for path in tmp_path.glob(f"*.{suffix}.gz"):
            path.unlink()
        numbers, _ = steps(load_dqn_replay(tmp_path))
        assert numbers == list(range(max(numbers[0], 1), 43))


@pytest.mark.parametrize("capacity", range(7, 64))
def test_an_episode_ends_where_a_lap_was_not_logged(tmp_path, capacity):
    lengths = [14, 9, 21, 6, 13, 8, 17, 5]
    logged, ends = write_logs(tmp_path, lengths, capacity, True), set(np.cumsum(lengths))
    numbers, batch = steps(load_dqn_replay(tmp_path))
    assert numbers == [n for n in sorted(logged) if n + 1 in logged or n in ends]
    assert batch.next_obs.reshape(-1).tolist() == [0 if n in ends else n + 1 for n in numbers]
    cut_off = [n not in ends and n + 1 not in numbers for n in numbers]
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == (
        [n in ends for n in numbers],
        cut_off,
    )


def test_an_episode_of_27000_steps_met_the_time_limit(tmp_path, caplog):
    write_logs(tmp_path, [5, 27_000, 5], 20_000)
    for suffixes in [None, [1]]:
        _, batch = steps(datasets.load(tmp_path, suffixes=suffixes))
        assert (batch.terminated[-6:].tolist(), batch.truncated[-6]) == ([0, 0, 0, 0, 0, 1], True)
        assert batch.next_obs[-6, 0, 0] == 27_005 % 256
    assert "1 episodes met the time limit of 27,000 steps" in caplog.text


@pytest.mark.parametrize("capacity", range(7, 18))
def test_a_time_limit_is_found_across_files_and_its_frame_is_never_made_up(tmp_path, capacity):
    write_logs(tmp_path, [4, 9, 1, 9, 3], capacity)
    numbers, batch = steps(datasets.load(tmp_path, time_limit=9, frame_stack=2))
    assert numbers == [n for n in range(1, 27) if n not in (13, 23)]
    assert batch.next_obs[batch.truncated, :, 0, 0].tolist() == [[12, 13], [22, 23]]
    assert batch.obs[batch.terminated, :, 0, 0].tolist() == [[3, 4], [0, 14], [25, 26]]
    numbers, batch = steps(datasets.load(tmp_path, time_limit=9, last="repeat"))
    assert (len(numbers), batch.next_obs[batch.truncated, 0, 0].tolist()) == (26, [13, 23])
    assert steps(datasets.load(tmp_path, time_limit=None))[1].terminated.sum() == 5


def test_clips_hold_no_padding_and_no_leftovers(toy):
    clips = sample_dqn_replay_clips(toy, 3001, 3, seed=0)
    assert {suffix: len(group) for suffix, group in clips.items()} == {
        "0": 1000,
        "1": 1000,
        "2": 1001,
    }
    firsts = {(s, c["start_ind"], c["observation"][0, 0, 0]) for s in clips for c in clips[s]}
    assert firsts == {
        *[("0", 3 + n, 1 + n) for n in range(3)],
        *[("1", 4 + n, 16 + n) for n in range(4)],
        *[("2", 4 + n, 30 + n) for n in range(2)],
    }
    for clip in clips["1"]:
        numbers = clip["observation"][:, 1, 1]
        assert (np.diff(numbers) == 1).all()
        assert ((clip["action"] == numbers % 3) & (clip["reward"] == numbers % 2)).all()


def test_rows_are_found_across_chunks(toy, monkeypatch):
    expected = sample_dqn_replay_clips(toy, 30, 3, seed=0)
    monkeypatch.setattr("replaymem.datasets.readers.dqn_replay._CHUNK_BYTES", 9)
    np.testing.assert_equal(sample_dqn_replay_clips(toy, 30, 3, seed=0), expected)
    assert steps(load_dqn_replay(toy))[0] == list(range(1, 34))


@pytest.mark.parametrize("column", ["observation", "terminal"])
def test_damage_names_the_file(toy, column):
    path = toy / f"$store$_{column}_ckpt.1.gz"
    whole = path.read_bytes()
    huge = gzip.decompress(whole).replace(b"(20,", b"(2000000000000,").replace(b" " * 11, b"", 1)
    unclosed = gzip.decompress(whole).replace(b"{", b"\xff", 1)
    wide = gzip.decompress(whole).replace(b"(20,", b"(90000000,99999,").replace(b" " * 12, b"", 1)
    headers = map(gzip.compress, [huge, unclosed, wide])
    for damaged in [whole[:-9], whole[:-6] + b"xx" + whole[-4:], b"text", *headers]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{column}_ckpt.1.gz is damaged"):
            load_dqn_replay(toy)
