import errno
import multiprocessing
import os
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

from ..support.helpers import pairs, run_python, scalar_buffer, walk

pytestmark = pytest.mark.linux
fcntl = pytest.importorskip("fcntl")
ROOT = Path(__file__).parents[2]


def crash(*arguments, script="crashes"):
    command = [sys.executable, "-m", f"tests.{script}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "options", ["shared", "shared compress", "shared text", "directory text jpeg"]
)
def test_kills_at_random_moments_harm_no_row(options):
    result = crash(os.environ.get("KILLS", "100"), *options.split())
    assert result.returncode == 0, result.stderr


@pytest.mark.unsanitized
@pytest.mark.slow
def test_without_recovery_the_same_kills_do_harm():
    result = crash("1000", "compress", "no-repair")
    assert "AssertionError" in result.stderr or result.returncode < 0


@pytest.mark.parametrize("options", ["shared text", "directory"])
def test_kills_in_updates_pauses_and_waits_tear_no_row_and_hang_nobody(options):
    result = crash(os.environ.get("KILLS", "40"), *options.split(), script="update_crashes")
    assert result.returncode == 0, result.stderr


@pytest.mark.unsanitized
@pytest.mark.slow
def test_without_recovery_those_kills_tear_rows():
    assert "a row is torn" in crash("1000", "no-repair", script="update_crashes").stderr


@pytest.mark.parametrize("place", ["shared", "directory"])
def test_kills_in_the_adds_of_many_environments_harm_no_row(place):
    result = crash(os.environ.get("KILLS", "40"), place, script="vector_crashes")
    assert result.returncode == 0, result.stderr


def _add_and_sample(buffer, env):
    buffer = ReplayBuffer.attach(buffer) if isinstance(buffer, str) else buffer
    walk(buffer, range(100 * env, 100 * env + 4), env=env)
    return tuple(buffer.sample(20).ids)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_other_processes_use_the_very_buffer(start):
    buffer = scalar_buffer(num_envs=3, shared=True)
    with multiprocessing.get_context(start).Pool(2) as pool:
        drawn = pool.starmap(_add_and_sample, [(buffer, 0), (buffer.handle(), 1), (buffer, 2)])
    assert len(set(drawn)) == 3
    assert sorted(pairs(buffer)) == [(n, n + 1) for e in (0, 100, 200) for n in range(e, e + 3)]


def test_each_attachment_has_its_own_stream_from_the_seed():
    def streams():
        buffer = scalar_buffer(shared=True)
        walk(buffer, range(16))
        all_three = [buffer, *map(ReplayBuffer.attach, [buffer.handle()] * 2)]
        return [tuple(each.sample(20).ids) for each in all_three]

    assert streams() == streams()
    assert len(set(streams())) == 3


def test_a_plain_pickle_is_a_private_copy():
    buffer = scalar_buffer(shared=True)
    walk(buffer, range(3))
    copy = pickle.loads(pickle.dumps(buffer))
    buffer.clear()
    assert (copy.shared, len(copy)) == (False, 2)
    with pytest.raises(ValueError, match="build it with shared=True"):
        copy.handle()


OWNER = """
    import sys, numpy as np, replaymem as rm
    fields = rm.Field((1 << 20,), "uint8"), rm.Field((), "int64")
    buffer = rm.ReplayBuffer(300, *fields, shared=True, directory=sys.argv[1] or None)
    for step in range(200):
        buffer.add(np.full(1 << 20, step, "u1"), step, 0, np.full(1 << 20, step + 1, "u1"), False)
    with buffer.paused():
        print(buffer.handle(), flush=True)
        input()
"""


def start_owner(directory=""):
    command = [sys.executable, "-c", textwrap.dedent(OWNER), directory]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_the_memory_outlives_its_owner_and_goes_with_the_last_process():
    with start_owner() as owner:
        handle = owner.stdout.readline().strip()
        survivor = ReplayBuffer.attach(handle)
        owner.kill()
    name, maps = handle.rsplit(":")[-1], Path("/proc/self/maps")
    with survivor, ReplayBuffer.attach(handle) as late:
        assert (len(late), name in maps.read_text()) == (200, True)
        late.clear()  # the owner died with writes paused
    assert name not in maps.read_text()  # with no mapping and no descriptor, the system frees it
    with pytest.raises(FileNotFoundError, match="is gone"):
        ReplayBuffer.attach(handle)


def test_a_directory_reopens_after_a_kill_but_not_after_a_power_cut(tmp_path):
    with start_owner(tmp_path) as owner:
        owner.stdout.readline()
        owner.kill()
    boot = (tmp_path / "in-use").read_bytes()
    (tmp_path / "in-use").write_text("earlier boot")
    with pytest.raises(ValueError, match="went down"):
        ReplayBuffer.open(tmp_path)
    (tmp_path / "in-use").write_bytes(boot)
    with ReplayBuffer.open(tmp_path) as buffer, ReplayBuffer.open(tmp_path) as other:
        assert buffer.get(buffer.ids()).next_obs[:, -1].tolist() == list(range(1, 201))
        other.close()
        assert (tmp_path / "in-use").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["ring"]


def test_a_directory_is_not_shared_between_containers(tmp_path):
    with scalar_buffer(directory=tmp_path):
        marker = tmp_path / "in-use"
        marker.write_text(marker.read_text().replace("pid:[", "pid:[9"))
        with pytest.raises(ValueError, match="PID namespace"):
            ReplayBuffer.open(tmp_path)


def test_a_handle_does_not_lead_to_a_later_buffer(tmp_path):
    handle = scalar_buffer(directory=tmp_path).handle()
    (tmp_path / "ring").unlink()
    with scalar_buffer(directory=tmp_path), pytest.raises(FileNotFoundError, match="holds another"):
        ReplayBuffer.attach(handle)


def _filled():
    buffer = scalar_buffer(shared=True)
    walk(buffer, range(3))
    return buffer


def test_a_buffer_survives_being_dropped_by_its_sender():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [len(pool.apply_async(_filled).get(60)) for _ in range(8)] == [2] * 8


@pytest.mark.parametrize("compress", [False, True])
def test_a_repair_does_not_disturb_readers_outside_the_lock(compress):
    frames = np.random.default_rng(0).integers(4, size=(20_002, 300), dtype=np.uint8)
    obs, stop = np.stack([frames[:-1], frames[1:]], axis=1), threading.Event()
    fields = Field((2, 300), "uint8"), Field((), "int64")
    buffer = ReplayBuffer(20_000, *fields, frame_stack=2, compress=compress, shared=True)
    buffer.add_episode(obs, range(20_000), np.zeros(20_000))

    def repair():
        while not stop.wait(0.0005):
            buffer._engine.rebuild()

    repairer = threading.Thread(target=repair)
    repairer.start()
    try:
        for _ in range(6):
            for each in [buffer, pickle.loads(pickle.dumps(buffer))]:
                batch = each.sample(20_000)
                assert np.array_equal(batch.obs, obs[batch.action])
    finally:
        stop.set()
        repairer.join()


@pytest.mark.parametrize("compress", [False, True])
def test_a_long_episode_allocates_about_what_it_takes(compress):
    fields = Field((4, 84, 84), "uint8"), Field((), "int64")
    buffer = ReplayBuffer(50_000, *fields, frame_stack=4, compress=compress, shared=True)
    buffer.add_episode(np.zeros((4001, 4, 84, 84), np.uint8), range(4000), np.zeros(4000))
    allocated = 512 * os.fstat(buffer._engine.file.descriptor).st_blocks
    assert allocated < 1.3 * buffer.nbytes + (8 << 20)


def test_a_directorys_buffer_is_never_replaced(tmp_path):
    with scalar_buffer(directory=tmp_path / "a") as buffer:
        walk(buffer, range(3))
        with pytest.raises(ValueError, match="lives in"):
            buffer.save(tmp_path / "a/ring")
        buffer.save(tmp_path / "saved")
    with pytest.raises(FileExistsError, match=r"ReplayBuffer\.open"):
        ReplayBuffer.load(tmp_path / "saved", directory=tmp_path / "a")
    assert pairs(ReplayBuffer.open(tmp_path / "a")) == [(0, 1), (1, 2)]

    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match="checksum"):
        ReplayBuffer.load(tmp_path / "saved", directory=tmp_path / "b")
    with pytest.raises(FileNotFoundError, match="holds no buffer"):
        ReplayBuffer.open(tmp_path / "b")


@pytest.mark.parametrize("compress", [False, True])
def test_a_full_disk_is_an_error_and_the_buffer_stays_whole(in_private_mounts, tmp_path, compress):
    source = f"""
        import errno, subprocess, sys, numpy as np, replaymem as rm
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", sys.argv[1]])
        fields = rm.Field((20_000,), "uint8"), rm.Field((), "int64")
        buffer = rm.ReplayBuffer(9999, *fields, compress={compress}, directory=sys.argv[1] + "/a")
        frames = np.random.default_rng(0).integers(256, size=(999, 20_000), dtype="u1")
        try:
            for step in range(998):
                buffer.add(frames[step], step, 0, frames[step + 1], False)
        except OSError as error:
            assert error.errno == errno.ENOSPC and len(buffer) == step > 100
        assert (buffer.get(buffer.ids()).next_obs == frames[1 : step + 1]).all()
        try:
            rm.ReplayBuffer(10**6, *fields, directory=sys.argv[1] + "/b")
        except OSError as error:
            print(error.errno == errno.ENOSPC)
    """
    assert in_private_mounts(source, tmp_path) == "True\n"


def test_rows_that_cannot_fit_in_ram_are_refused_before_they_are_allocated():
    with pytest.raises(MemoryError, match="needs at least"):
        ReplayBuffer(10**8, Field((), "int8"), Field((50_000,), "int8"), shared=True)


def test_sharing_needs_no_memfd_create_in_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer = _filled()
    assert len(ReplayBuffer.attach(buffer.handle())) == 2


def test_a_directory_opens_again_under_the_lock_rule_of_nfs(monkeypatch, tmp_path):
    def flock(descriptor, how, real=fcntl.flock):
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if how & fcntl.LOCK_EX and is_file and read_only:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    with scalar_buffer(directory=tmp_path) as buffer, ReplayBuffer.open(tmp_path):
        walk(buffer, range(3))
    assert [path.name for path in tmp_path.iterdir()] == ["ring"]
    assert pairs(ReplayBuffer.open(tmp_path)) == [(0, 1), (1, 2)]


def test_a_directory_that_cannot_be_synced_says_so_as_it_closes(monkeypatch, tmp_path):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    buffer, dropped = (scalar_buffer(directory=tmp_path / name) for name in ["closed", "dropped"])
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="Input/output error; it was not closed cleanly"):
        buffer.close()
    with pytest.warns(RuntimeWarning, match="not closed cleanly"):
        del dropped
    assert (tmp_path / "closed/in-use").exists()


def test_ctrl_c_gets_through_the_sync_of_a_closing_directory(monkeypatch, tmp_path):
    buffer = scalar_buffer(directory=tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        buffer.close()


def test_another_user_can_open_a_directory_whose_ring_they_may_write():
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    source = """
        import os, sys, replaymem as rm
        rm.ReplayBuffer(1, *[rm.Field((), "int8")] * 2)  # imports, while they can be read
        os.setuid(54321)
        print(len(rm.ReplayBuffer.open(sys.argv[1])))
    """
    with tempfile.TemporaryDirectory() as folder, scalar_buffer(directory=folder) as buffer:
        walk(buffer, range(3))
        Path(folder).chmod(0o777)
        Path(folder, "ring").chmod(0o666)
        assert run_python(source, folder) == "2\n"


def test_a_buffer_that_is_out_of_reach_is_not_called_gone():
    if os.geteuid() != 0:
        pytest.skip("only root can take another group")
    source = """
        import os, sys, replaymem as rm
        os.setgid(54321)
        os.setuid(54321)
        try:
            rm.ReplayBuffer.attach(sys.argv[1])
        except PermissionError as error:
            print(error)
    """
    with _filled() as buffer:
        assert "needs the same user and group" in run_python(source, buffer.handle())
