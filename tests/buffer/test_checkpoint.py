import errno
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer, ReplayMemory
from replaymem._files.archive import ArchiveWriter
from replaymem._files.versions import CHECKPOINT
from replaymem._os import atomic
from replaymem.cli import main

from ..support.helpers import pairs, run_python, scalar_buffer, walk


def sample_buffer():
    """Every feature of the format, past the wrap. tests/data holds its checkpoints."""
    buffer = ReplayBuffer(
        6,
        {"stack": Field((2, 2), "float32", "float16"), "count": (Field((), "int64"),)},
        Field((), "int64", "uint8"),
        extras={"value": Field(1, "float64")},
        num_envs=2,
        frame_stack={"stack": 2},
        stack_axis=-1,
        alpha=0.5,
        seed=7,
    )

    def obs(number):
        return {"stack": [[number, number + 1]] * 2, "count": (number,)}

    for step in range(4):
        for env, number in enumerate([step, 100 + 10 * step]):
            following = obs(number + 1 + 9 * env)
            flags = (env, step) == (0, 1), (env, step) == (1, 2)
            buffer.add(obs(number), step, number, following, *flags, env, {"value": [step / 2]})
    buffer.update_priorities([0, 3, 4], [9, 4, 0])
    return buffer


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "buffer.npz"
    sample_buffer().save(path)
    return path


def assert_is_the_sample(buffer):
    batch = buffer.get(buffer.ids(), n_step=2, gamma=1)
    assert batch.ids.tolist() == [2, 3, 4, 5, 6, 7]
    assert batch.obs["count"][0].tolist() == [1, 110, 2, 120, 3, 130]
    assert batch.next_obs["stack"][:, 1].tolist() == [[n, n + 1] for n in [2, 130, 4, 130, 4, 140]]
    assert batch.reward.tolist() == [1, 230, 5, 120, 3, 130]
    assert batch.discount.tolist() == [0, 1, 1, 1, 1, 1]
    assert batch.truncated.tolist() == [False, True, False, True, False, False]
    assert (2 * batch.extras["value"][:, 0]).tolist() == batch.action.tolist() == [1, 1, 2, 2, 3, 3]
    assert (buffer.stats()["stale_updates"], buffer.stats()["max_priority"]) == (1, 4)
    assert buffer.sample(50).ids.tolist() == sample_buffer().sample(50).ids.tolist()


def test_format_1_still_opens(data):
    buffer = ReplayBuffer.load(data / "checkpoint_format_1.npz")
    for each in [buffer, pickle.loads(pickle.dumps(buffer))]:
        where = each.locate(each.ids())
        assert where.env.tolist() == [-1] * 6
        assert where.episode.tolist() == [2, 3, 4, 3, 4, 7]
        assert where.step.tolist() == [0, 0, 0, 1, 1, 0]
        assert each.walk(each.ids(), 9, across=True)[0].tolist() == [2, 5, 6, 5, 6, 7]
        assert each.walk(each.ids(), -9, across=True)[0].tolist() == [2, 3, 4, 3, 4, 7]
        assert_is_the_sample(each)


def test_format_2_still_opens(data):
    buffer = ReplayBuffer.load(data / "checkpoint_format_2.npz")
    where = buffer.locate(buffer.ids())
    assert where.env.tolist() == [0, 1, 0, 1, 0, 1]
    assert where.episode.tolist() == [0, 1, 4, 1, 4, 7]
    assert where.step.tolist() == [1, 1, 0, 2, 1, 0]
    assert_is_the_sample(buffer)


def test_format_1_cannot_have_more_episodes_at_once_than_environments(path):
    buffer = scalar_buffer(num_envs=3)
    for step in range(2):
        buffer.add_vector([step] * 3, [0] * 3, [0] * 3, [step + 1] * 3, [False] * 3, [False] * 3)
    buffer.save(path)
    forge(path, lambda manifest, arrays: manifest.update(version=1, num_envs=1))
    with pytest.raises(ValueError, match="more episodes overlap"):
        ReplayBuffer.load(path)


def test_numpy_and_zipfile_open_it(path):
    with np.load(path) as arrays, zipfile.ZipFile(path) as archive:
        assert arrays["reward"].tolist() == [1, 110, 2, 120, 3, 130]
        assert arrays["next"].tolist() == [0, 2, 2, 0, 0, 0]
        assert json.loads(arrays["manifest.json"])["version"] == 2
        assert archive.testzip() is None


def test_restoring_twice_adds_nothing(path):
    buffer = scalar_buffer(500)
    walk(buffer, range(101))
    for _ in range(2):
        buffer.save(path)
        buffer = ReplayBuffer.load(path)
    assert pairs(buffer) == [(n, n + 1) for n in range(100)]


def test_open_episodes_are_closed_in_the_copy_alone(path):
    buffer = scalar_buffer()
    walk(buffer, [0, 1])
    buffer.save(path)
    for each, expected in [(ReplayBuffer.load(path), 1), (buffer, 2)]:
        walk(each, [1, 2])
        assert pairs(each, n_step=2)[0] == (0, expected)


def test_many_chunks_from_interleaved_envs():
    buffer = ReplayBuffer(90_000, Field(3, "int64"), Field(3, "int32"), num_envs=1000)
    for step in range(130):
        obs = (np.arange(1000) * 1000 + step)[:, None].repeat(3, 1)
        ends = (np.arange(1000) + step) % 17 == 0
        buffer.add_vector(obs, obs, obs[:, 0], obs + 1, ends, ends & False)
    loaded = pickle.loads(pickle.dumps(buffer))
    assert pickle.dumps(loaded.get(loaded.ids(), 3)) == pickle.dumps(buffer.get(buffer.ids(), 3))


def test_any_cut_or_flipped_byte_is_reported(path):
    whole = path.read_bytes()
    flips = [whole[:n] + bytes([whole[n] ^ 1 << n % 8]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in [*flips, *[whole[:n] for n in range(len(whole))], whole + b"\n", b"\n" + whole]:
        with pytest.raises(ValueError, match="damaged"):
            ReplayBuffer.__new__(ReplayBuffer)._restore(damaged)


def forge(path, change):
    """Rewrites a checkpoint with other contents and a valid checksum."""
    with np.load(path) as archive:
        arrays = dict(archive)
    manifest = json.loads(arrays.pop("manifest.json"))
    change(manifest, arrays)
    with path.open("wb") as file:
        writer = ArchiveWriter(file, CHECKPOINT)
        for name, array in arrays.items():
            writer.add(name, array.dtype, array.shape, [array])
        writer.finish(manifest)


def test_forging_alone_does_no_harm(path):
    forge(path, lambda manifest, arrays: None)
    assert_is_the_sample(ReplayBuffer.load(path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, a: m.update(version=3), "format 3.*upgrade"),
        (lambda m, a: m.update(needs=["holograms"]), "needs holograms.*upgrade"),
        (lambda m, a: m.update(format="other"), "not a replaymem checkpoint"),
        (lambda m, a: m.update(capacity=10**15), "capacity must be at most"),
        (lambda m, a: m.update(capacity=5), "6 rows, which is more than its capacity"),
        (lambda m, a: m.update(num_envs=10**12), "num_envs"),
        (lambda m, a: m.pop("fields"), "manifest lacks 'fields'"),
        (lambda m, a: m["counters"].update(head=10**12), "claims 999,999,999,998 rows"),
        (lambda m, a: m["counters"].update(tail=-1, head=5), "first id"),
        (lambda m, a: m["counters"].update(max_mass=float("nan")), "max_mass"),
        (lambda m, a: m["fields"]["action"].update(shape=[2**37]), "column_0 is too small"),
        (lambda m, a: m["fields"]["action"].update(shape=[10**9]), "column_0 is too small"),
        (lambda m, a: m["fields"]["action"].update(dtype="O"), "dtype"),
        (lambda m, a: m["fields"]["obs"]["dict"]["stack"].update(shape=[2**30, 2]), "too small"),
        (lambda m, a: m["random_state"].update(words=[0] * 4), "random state"),
        (lambda m, a: a["next"].put(5, 1), "row 5 links"),
        (lambda m, a: a["next"].put(0, 2**32 - 1), "row 0 links"),
        (lambda m, a: a["next"].put(0, 3), "row 1 links"),
        (lambda m, a: a["next"].put(1, 0), "episode_first is not int64"),
        (lambda m, a: a["shifted_0"].put(0, False), "frames_0 is not float16"),
        (lambda m, a: a["episode_first"].put(0, 2), "episodes do not fit"),
        (lambda m, a: a["episode_step"].put(0, -1), "episodes do not fit"),
        (lambda m, a: a["episode_step"].put(0, 2**62), "episodes do not fit"),
        (lambda m, a: a["episode_track"].put(0, 3), "episodes do not fit"),
        (lambda m, a: a["episode_track"].fill(1), "episodes do not fit"),
        (lambda m, a: m["counters"].update(known_from=9), "first known id"),
        (lambda m, a: a["mass"].put(1, np.nan), "priority"),
        (lambda m, a: a["mass"].put(1, -1), "priority"),
        (lambda m, a: a.update(reward=a["reward"].view(np.int32)), "reward is not float32"),
        (lambda m, a: a.pop("truncated"), "no truncated"),
    ],
)
def test_a_well_formed_file_with_impossible_contents_is_refused(path, change, message):
    forge(path, change)
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(path)


def test_inspect_checks_the_fields_as_loading_does(path, capsys):
    forge(path, lambda manifest, arrays: manifest["fields"]["action"].pop("frame_stack"))
    assert main(["inspect", str(path)]) == 1
    assert "manifest lacks 'frame_stack'" in capsys.readouterr().err


def test_other_files_are_not_checkpoints(path):
    arrays = io.BytesIO()
    np.savez(arrays, obs=np.zeros(3))
    for content in [b"", b"reward,obs\n", pickle.dumps([1]), arrays.getvalue()]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is not a checkpoint"):
            ReplayBuffer.load(path)


SAVER = """
import sys
import numpy as np
from replaymem import Field, ReplayBuffer

buffer = ReplayBuffer(400, Field(50_000, "uint8"), Field((), "int64"))
buffer.add_episode(np.full((401, 50_000), 9, np.uint8), np.zeros(400), np.zeros(400))
"""


def test_a_kill_during_a_save_leaves_one_checkpoint_whole(path):
    script = SAVER + "print(flush=True)\nwhile True: buffer.save(sys.argv[1])"
    for delay in [0, 0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16]:
        sample_buffer().save(path)
        with subprocess.Popen(
            [sys.executable, "-c", script, path], stdout=subprocess.PIPE
        ) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            assert saver.poll() is None
            saver.kill()
        assert saver.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
        loaded = ReplayBuffer.load(path)
        if len(loaded) == 400:
            assert (loaded.get(loaded.ids()).next_obs == 9).all()
        else:
            assert_is_the_sample(loaded)


FAILING_SAVE = """
try:
    buffer.save(sys.argv[1])
except OSError as error:
    buffer.add_episode(np.zeros((2, 50_000)), [0], [0])
    print(error.errno, error.filename)
"""


@pytest.mark.parametrize("setup", ["", "import os; vars(os).pop('O_TMPFILE', None)"])
@pytest.mark.posix
def test_a_failed_write_keeps_the_earlier_checkpoint(path, setup):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))"
    printed = run_python("\n".join([SAVER, setup, limit, FAILING_SAVE]), path)
    assert printed.split() == [str(errno.EFBIG), str(path)]
    assert list(path.parent.iterdir()) == [path]
    assert_is_the_sample(ReplayBuffer.load(path))


def test_a_full_disk_keeps_the_earlier_checkpoint(path, tmp_path_factory):
    """On a real 1 MB file system, mounted where only the child process sees it."""
    disk = tmp_path_factory.mktemp("disk")
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a small file system here")
    script = (
        f"{SAVER}\nimport shutil; shutil.copy(sys.argv[2], sys.argv[1])\n{FAILING_SAVE}"
        "shutil.copy(sys.argv[1], sys.argv[2])"
    )
    printed = subprocess.check_output([*mounted, sys.executable, "-c", script, disk / "b", path])
    assert int(printed.split()[0]) == errno.ENOSPC
    assert_is_the_sample(ReplayBuffer.load(path))


def test_syncing_a_file_opens_it_as_binary(path, monkeypatch):
    """In text mode, Windows cuts off a final 0x1A. Elsewhere another flag stands in."""
    path.write_bytes(b"ends with \x1a")
    flag, opened, real_open = getattr(os, "O_BINARY", None) or os.O_NOCTTY, [], os.open
    monkeypatch.setattr(atomic, "_BINARY", flag)
    monkeypatch.setattr(os, "open", lambda at, flags: opened.append(flags) or real_open(at, flags))
    atomic.sync_path(path)
    assert (path.read_bytes(), opened[0] & flag) == (b"ends with \x1a", flag)


def test_a_save_over_a_file_that_is_being_read_leaves_one_checkpoint_whole(path):
    """Windows refuses the save, and other systems let the reader keep the earlier file."""
    earlier = path.read_bytes()
    with path.open("rb") as reader:
        if sys.platform == "win32":
            with pytest.raises(PermissionError, match="another program may have it open"):
                scalar_buffer().save(path)
            assert path.read_bytes() == earlier
        else:
            scalar_buffer().save(path)
            assert len(ReplayBuffer.load(path)) == 0
        assert reader.read() == earlier
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix
@pytest.mark.parametrize("can", [True, False])
def test_on_macos_a_save_asks_the_drive_to_flush(can, path, monkeypatch):
    import fcntl

    calls = []

    def flush_drive(descriptor, command):
        calls.append(command)
        if not can:
            raise OSError(errno.ENOTSUP, "not on this file system")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", flush_drive)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    monkeypatch.setattr(sys, "platform", "darwin")
    scalar_buffer().save(path)
    assert calls == ([51] if can else [51, "fsync"]) * 2  # the file, and then its folder


@pytest.mark.posix
def test_saving_follows_links_and_keeps_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    path.chmod(0o640)
    scalar_buffer().save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert len(ReplayBuffer.load(path)) == 0


@pytest.mark.posix
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [(".", "regular"), ("pipe", "regular"), ("missing/file", "No such")]:
        with pytest.raises(OSError, match=message):
            scalar_buffer().save(tmp_path / name)


def test_later_rows_leave_the_cuts_of_earlier_ones(path):
    memory = ReplayMemory(20, (), 1)
    memory.add_episode(0, [(0, 1, step) for step in range(4)])
    memory.terminal_mask[1] = 0
    memory.buffer.save(path)
    leader, follower = ReplayBuffer.load(path), ReplayBuffer.load(path)
    mark = leader._export(lambda export: export.mark)
    leader.add(7, [0], 0, 8, True)
    leader._export(follower._import, mark)
    runs = follower.sample_sequences(100, 3, pad=True)
    assert {tuple(mask) for mask in runs.mask[runs.ids == 1]} == {(True, False, False)}


def test_an_empty_buffer_whose_states_have_no_bytes_comes_back():
    buffer = ReplayBuffer(5, Field(0, "uint8"), Field((), "int64"))
    assert pickle.loads(pickle.dumps(buffer)).stats() == buffer.stats()
