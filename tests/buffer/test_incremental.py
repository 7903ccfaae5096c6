"""Incremental saves, against whole ones. The state machine runs them with every option."""

import errno
import io
import itertools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from replaymem import Field, RateLimit, ReplayBuffer, Text, datasets
from replaymem._files.archive import ArchiveWriter
from replaymem._files.versions import INCREMENTAL
from replaymem._os import atomic
from replaymem.checkpoint.incremental import index, priorities, reading
from replaymem.cli import main

from ..support.helpers import assert_identical
from ..support.saves import held_save, pieces_of_a_few_rows, started

INDEX = "replaymem.index"


class Run:
    """Compressed stacks with texts and priorities, from environments that take uneven turns."""

    def __init__(self, capacity=24, seed=0, width=64, **options):
        fields = Field((3, width), "uint8"), Field((), "int64")
        extras = {"note": Text(), "value": Field((), "float32")}
        options = {"num_envs": 3, "frame_stack": 3, "alpha": 0.6, "compress": True} | options
        self.buffer = ReplayBuffer(capacity, *fields, extras=extras, seed=seed, **options)
        self.rng = np.random.default_rng(seed)
        self.states = self.rng.integers(0, 256, (3, 3, width), np.uint8)

    def add(self, count):
        for env, draw in self.rng.integers([3, 1 << 30], size=(count, 2)).tolist():
            state, noise = self.states[env], self.rng.integers(0, 256, self.states.shape[2])
            following = np.vstack([state[1:], np.where(noise < 64, noise, state[2])])
            extras = {"note": f"note {draw}" * (draw % 4), "value": draw}
            self.buffer.add(state, draw, draw % 7, following, draw % 29 == 0, False, env, extras)
            self.states[env] = following
        return self.buffer

    def learn(self):
        ids = self.buffer.ids()
        self.buffer.update_priorities(ids, self.rng.random(len(ids), np.float32))


def whole(buffer):
    """The bytes of a checkpoint of what a whole checkpoint gives."""
    return pickle.loads(pickle.dumps(buffer))._capture()


def held(folder, **changes):
    return ReplayBuffer.load(folder, **changes)._capture()


def files(folder):
    return {(p.name, p.stat().st_mtime_ns): p.stat().st_size for p in folder.iterdir()}


def save(buffer, folder):
    """Returns how many bytes it wrote."""
    before = files(folder) if folder.exists() else {}
    buffer.save(folder, incremental=True)
    assert held(folder) == whole(buffer)
    return sum(size for file, size in files(folder).items() if file not in before)


def assert_is_tidy(folder):
    assert {p.name for p in folder.iterdir()} == {p.name for p in index.read(folder).pieces()} | {
        INDEX
    }


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saves"


@pytest.fixture
def run(folder):
    """It has been saved there, and has changed in every way since."""
    with pieces_of_a_few_rows():
        save((run := Run()).add(30), folder)
        run.add(7).update(run.buffer.ids()[5:6], reward=[3], extras={"note": ["new"]})
        run.learn()
        yield run


def test_format_1_still_opens(data):
    loaded = ReplayBuffer.load(data / "incremental_format_1")
    assert loaded._capture() == held(data / "incremental_whole.npz")
    assert loaded.ids().tolist() == list(range(13, 37))
    assert loaded.take([18]).extras["note"].tolist() == ["new"]


@pytest.mark.parametrize("compress", [False, True])
def test_each_kind_of_change_writes_little(compress, folder, tmp_path):
    run = Run(8000, width=1500 if compress else 600, compress=compress)
    size = save(run.add(9000), folder)
    assert save(run.buffer, folder) == (folder / INDEX).stat().st_size
    run.add(160)
    run.learn()
    assert save(run.buffer, folder) < 0.08 * size
    run.buffer.relabel(lambda batch: batch.reward + 1)
    run.buffer.update([4000], extras={"note": ["other"], "value": [1]})
    assert save(run.buffer, folder) < 0.03 * size
    moved = shutil.copytree(folder, tmp_path / "moved")
    run.buffer = ReplayBuffer.load(moved, capacity=8100, alpha=0.7)
    assert save(run.add(160), moved) < 0.08 * size
    run.buffer.clear()
    save(run.buffer, moved)
    assert os.listdir(moved) == [INDEX]  # noqa: PTH208


def test_many_small_saves_do_not_pile_up(folder):
    run, counts = Run(600, width=1000), []
    for _ in range(150):
        run.add(int(run.rng.integers(25))).save(folder, incremental=True)
        assert sum(files(folder).values()) < 1.1 * len(run.buffer._capture())
        counts.append(len(files(folder)))
    assert held(folder) == whole(run.buffer)
    shutil.rmtree(folder)
    save(run.buffer, folder)
    assert max(counts) < 2 * len(files(folder))
    assert index.read(folder).manifest["texts"] <= 600


def test_the_numbers_of_evicted_texts_are_used_again(run, folder):
    for _ in range(12):
        save(run.add(11), folder)
    assert index.read(folder).manifest["texts"] <= 24 + 11 + 1


def test_buffers_that_parted_ways_share_a_folder(run, folder):
    twin = Run(seed=1)
    twin.buffer = ReplayBuffer.load(folder)
    assert twin.add(7).ids().tolist() == run.buffer.ids().tolist()
    other = ReplayBuffer(5, Field((), "float32"), Field((), "int64"))
    for buffer in [run.buffer, twin.buffer, other, run.buffer]:
        save(buffer, folder)
        assert_is_tidy(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"capacity": 9, "compress": False},
        {"capacity": 50, "alpha": 0.3, "num_envs": 1},
        {"alpha": None, "limit": RateLimit(2, 5)},
    ],
)
def test_options_change_as_they_do_for_a_file(changes, run, folder, tmp_path):
    save(run.buffer, folder)
    run.buffer.save(tmp_path / "whole.npz")
    assert held(folder, **changes) == held(tmp_path / "whole.npz", **changes)


@pytest.mark.parametrize("alpha", [0, 0.6, 1, 3])
@pytest.mark.parametrize("drift", [-8, 0, 8])
def test_masses_are_exact_even_where_powers_round_otherwise(alpha, drift):
    values = np.random.default_rng(0).lognormal(0, 30, 999)
    values[:5] = 0, np.nan, 1, 1e-320, 2
    masses = np.where(values > 0, np.maximum(values**alpha, sys.float_info.min), 0)
    masses[[1, 4]] = 7  # as an older release, or a writer that died, may leave them
    short = priorities.abridged({"mass": masses, "priority": values}, alpha)
    assert np.count_nonzero(short["mass"].view(np.int64) > 32) < 5
    power = priorities._power_bits
    with mock.patch.object(priorities, "_power_bits", lambda *given: power(*given) + drift):
        assert_identical(priorities.restored(short, alpha)["mass"], masses)


def test_writers_go_on_and_the_instant_holds(run, folder):
    before = whole(run.buffer)
    with held_save(run.buffer, folder, incremental=True) as go_on:
        run.learn()
        run.buffer.relabel(lambda batch: -batch.reward)
        go_on()
        run.add(30)
    assert held(folder) == before


def test_a_save_waits_for_a_load(run, folder):
    before, read, savers = held(folder), reading.read_piece, []

    def read_beside_a_save(*arguments):
        if not savers:
            savers.append(started(run.buffer.save, folder, incremental=True))
            savers[0].join(0.3)
        return read(*arguments)

    with mock.patch.object(reading, "read_piece", read_beside_a_save):
        assert held(folder) == before
    savers[0].join()
    assert held(folder) == whole(run.buffer)


def test_savers_and_loaders_at_once(run, folder):
    buffers = [run.buffer, Run(seed=1).add(37), Run(seed=2).add(37)]
    sound = set(map(whole, buffers))

    def work(buffer):
        for _ in range(6):
            buffer.save(folder, incremental=True)
            assert held(folder) in sound

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, buffers))
    assert_is_tidy(folder)


def test_a_folder_that_cannot_be_locked_loads(run, folder):
    before = held(folder)
    with mock.patch.object(index, "locked", side_effect=OSError(errno.EROFS, "Read-only")):
        assert held(folder) == before


def faulty_save(buffer, folder, turn, fault):
    """Calls `fault` at that one of the save's calls to the file system. Returns whether it did."""
    calls, real_open = itertools.count(), Path.open

    def counted(call):
        return lambda *a, **options: fault() if next(calls) == turn else call(*a, **options)

    class Torn(io.FileIO):
        def write(self, data):
            first = super().write(data[: len(data) // 2])
            return first + counted(super().write)(data[first:])

    def open_torn(path, mode="r", *rest, **options):
        return counted(Torn)(path, mode) if "x" in mode else real_open(path, mode, *rest, **options)

    names = ["open", "fsync", "link", "replace"]
    remover = Path if sys.version_info < (3, 11) else os  # where pathlib has its own os.unlink
    with (
        mock.patch.object(remover, "unlink", counted(remover.unlink)),
        mock.patch.multiple(os, **{name: counted(getattr(os, name)) for name in names}),
        mock.patch.object(Path, "open", open_torn),
        mock.patch.object(ArchiveWriter, "finish", counted(ArchiveWriter.finish)),
    ):
        buffer.save(folder, incremental=True)
    return next(calls) > turn


def killed_save(buffer, folder, turn):
    if not (pid := os.fork()):
        try:
            faulty_save(buffer, folder, turn, lambda: os.kill(os.getpid(), signal.SIGKILL))
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(pid, 0)[1]
    assert status in [0, signal.SIGKILL]
    return status != 0


def failed_save(buffer, folder, turn):
    try:
        fault = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
        return faulty_save(buffer, folder, turn, fault)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        return True


@pytest.mark.posix
@pytest.mark.parametrize("stopped_save", [killed_save, failed_save])
def test_a_save_that_stops_anywhere_leaves_itself_or_the_one_before(stopped_save, run, folder):
    def rows(buffer):
        buffer.seed(0)  # a fork has a stream of its own
        return buffer._capture()

    old, new = rows(ReplayBuffer.load(folder)), rows(pickle.loads(pickle.dumps(run.buffer)))
    copy, found = folder.with_name("copy"), []
    with mock.patch.object(os, "fsync"):  # which only a power cut would miss
        for turn in itertools.count():
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(folder, copy)
            if not stopped_save(run.buffer, copy, turn):
                break
            found.append([old, new].index(rows(ReplayBuffer.load(copy))))
            if turn % 10 == 0:
                save(run.buffer, copy)
                assert {*copy.glob("*.piece")} == {copy / p.name for p in index.read(copy).pieces()}
    assert min(found.count(0), found.count(1)) > 10


@pytest.mark.posix
def test_a_power_cut_finds_everything_synced_in_order(run, folder):
    old, events = {path.name for path in folder.glob("*.piece")}, []

    def noted(call, event):
        return lambda first, *a, **k: (call(first, *a, **k), events.append(event(first)))

    with (
        mock.patch.object(atomic, "_flush", noted(atomic._flush, lambda fd: os.fstat(fd).st_ino)),
        mock.patch.object(os, "replace", noted(os.replace, lambda _: "commit")),
        mock.patch.object(Path, "unlink", noted(Path.unlink, lambda path: path.name)),
    ):
        run.buffer.save(folder, incremental=True)
    commit, of_folder = events.index("commit"), folder.stat().st_ino
    new = {path.stat().st_ino for path in folder.glob("*.piece") if path.name not in old}
    assert new
    assert set(events[commit - 2 - len(new) : commit - 2]) == new
    synced = [of_folder, (folder / INDEX).stat().st_ino, "commit", of_folder]
    assert events[commit - 2 : commit + 2] == synced
    assert not old & set(events[:commit])


FILLING = """
import pathlib, shutil, sys
from tests.buffer.test_incremental import Run, assert_is_tidy, held, save
folder, run = pathlib.Path(sys.argv[1], "saves"), Run(100, width=2000)
save(run.add(100), folder)
before, filler = held(folder), folder.with_name("filler")
run.add(50)
for free in range(0, 1 << 20, 8192):
    filler.write_bytes(b"")
    filler.write_bytes(bytes(shutil.disk_usage(folder).free - free))
    try:
        save(run.buffer, folder)
        break
    except OSError as error:
        print(error.errno)
        assert held(folder) == before
        assert_is_tidy(folder)
"""


def test_a_full_disk_keeps_the_earlier_save(tmp_path):
    """On a real 1 MB file system, mounted where only the child process sees it."""
    mount = 'mount -t tmpfs -o size=1m none "$0" && "$@"'
    mounted = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a small file system here")
    command, root = [*mounted, sys.executable, "-c", FILLING, tmp_path], Path(__file__).parents[2]
    errors = subprocess.check_output(command, cwd=root).split()
    assert len(errors) > 5
    assert set(map(int, errors)) == {errno.ENOSPC}


def flip(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # the clock may not have ticked


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
def test_damage_to_any_file_is_found_and_the_next_save_mends_it(harm, run, folder, capsys):
    save(run.buffer, folder)
    for name in sorted(path.name for path in folder.iterdir()):
        if not (path := folder / name).exists():
            continue
        harm(path)
        with pytest.raises((ValueError, IsADirectoryError), match=r"damaged|is not a checkpoint"):
            ReplayBuffer.load(folder)
        assert main(["inspect", str(folder)]) != 0
        with mock.patch.object(os, "fsync"):
            save(run.buffer, folder)


def forge(folder, change):
    with zipfile.ZipFile(folder / INDEX) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    change(manifest)
    with (folder / INDEX).open("wb") as file:
        ArchiveWriter(file, INCREMENTAL).finish(manifest)


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["members"]["reward"]["pieces"].pop(),
        lambda index: index["members"]["mass"]["pieces"].pop(),
        lambda index: index["members"]["mass"].update(pieces=index["members"]["next"]["pieces"]),
        lambda index: index["members"]["reward"].update(dtype="<i4"),
        lambda index: index["members"]["reward"]["pieces"].append([99, 0, "../other"]),
        lambda index: index["members"].pop("priority"),
        lambda index: index["checkpoint"].update(texts=10**15),
    ],
)
def test_an_impossible_index_is_refused(change, run, folder):
    forge(folder, change)
    with pytest.raises(ValueError, match="is damaged"):
        ReplayBuffer.load(folder)
    save(run.buffer, folder)


@pytest.mark.parametrize(
    "change", [lambda i: i.update(version=2), lambda i: i["checkpoint"].update(needs=["more"])]
)
def test_a_newer_release_s_folder_is_left_alone(change, run, folder):
    forge(folder, change)
    before = files(folder)
    for call in [ReplayBuffer.load, lambda path: run.buffer.save(path, incremental=True)]:
        with pytest.raises(ValueError, match="upgrade replaymem"):
            call(folder)
    assert files(folder) == before


def test_other_things_come_to_no_harm(folder, tmp_path):
    buffer, others = Run().add(9), ["notes.txt", "0.piece", "manifest.json"]
    folder.mkdir()
    for name in others:
        (folder / name).write_text(name)
    save(buffer, folder)
    assert [(folder / name).read_text() for name in others] == others
    buffer.save(file := tmp_path / "whole.npz")
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        buffer.save(file, incremental=True)
    with pytest.raises(FileExistsError, match="a folder of its own"):
        buffer.save(tmp_path, incremental=True)
    with pytest.raises(FileNotFoundError):
        buffer.save(tmp_path / "no/such", incremental=True)
    with pytest.raises(OSError, match="Not a regular file"):
        buffer.save(folder)
    with pytest.raises(TypeError, match="incremental"):
        buffer.save(folder, incremental="yes")
    assert held(folder) == held(file)


def test_the_commands_and_datasets_read_it(run, folder, tmp_path, capsys):
    save(run.buffer, folder)
    assert datasets.load(folder)._capture() == held(folder)
    file = tmp_path / "whole.npz"
    assert main(["convert", str(folder), str(file)]) == 0
    assert file.read_bytes() == held(folder)
    reports = []
    for path in [folder, file]:
        capsys.readouterr()
        assert main(["inspect", "--json", str(path)]) == 0
        own = dict.fromkeys(["file", "bytes", "bytes_per_transition"])
        reports.append(json.loads(capsys.readouterr().out) | own)
    assert reports[0] == reports[1]
    assert main(["convert", "--force", str(folder), str(folder / INDEX)]) != 0
    pytest.importorskip("matplotlib")
    episode = str(run.buffer.episodes().id[-1])
    for flags in [[], ["--episode", episode]]:
        assert main(["show", str(folder), "-o", str(tmp_path / "picture.png"), *flags]) == 0
