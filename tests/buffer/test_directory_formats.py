"""Stored directories: each format opens, format 1 migrates whole, and damage is caught."""

import contextlib
import itertools
import json
import os
import pickle
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import xxhash

from replaymem import Field, ReplayBuffer
from replaymem._core.store import layout

from ..support.helpers import assert_identical, run_python, scalar_buffer, walk

pytestmark = pytest.mark.linux
fcntl = pytest.importorskip("fcntl")


@pytest.fixture
def unpack(data, tmp_path):
    def unpack(name):
        with tarfile.open(data / f"{name}.tar.xz") as archive:
            (tmp_path / "ring").write_bytes(archive.extractfile("ring").read())
        return tmp_path

    return unpack


def assert_is_the_sample(buffer):
    """13 steps in a ring of 8, compressed, stacked and prioritized."""
    rows, steps = buffer.get(buffer.ids(), n_step=2), np.arange(5, 13)
    assert_identical(rows.action, steps)
    image = rows.obs["image"]
    assert (image[..., :20] == steps[:, None, None] + [[0], [1]]).all()
    has_deltas = buffer.locate(5).env == 0  # in format 2, the rest of a frame never changes
    assert (image[..., 20:] == (np.arange(280) % 7 if has_deltas else image[..., :1])).all()
    assert rows.next_obs["step"].tolist() == [7, 8, 9, 10, 11, 12, 13, 13]
    assert set(buffer.sample(200).ids) == {5, 6, 7, 8, 9, 10, 11}


def version_of(folder):
    with (folder / "ring").open("rb") as file:
        return struct.unpack("<16xI", file.read(20))[0]


@pytest.mark.parametrize(("version", "env", "step"), [(1, -1, 0), (2, 0, 5)])
def test_every_format_opens(unpack, data, version, env, step):
    folder = unpack(f"directory_format_{version}")
    for opening in [lambda: ReplayBuffer.open(folder)] * 2 + [
        lambda: ReplayBuffer.load(data / f"compressed_format_{version}.npz")
    ]:
        with opening() as buffer:
            assert_is_the_sample(buffer)
            assert (buffer.locate(5).env, buffer.locate(5).step) == (env, step)
    assert (version_of(folder), [path.name for path in folder.iterdir()]) == (2, ["ring"])


def test_episodes_that_were_open_in_format_1_go_on(unpack):
    """Environment 0 has states 0 to 3 and has ended; 1 has 10 to 12, and 2 has 20 to 22."""
    folder = unpack("directory_envs_format_1")
    (folder / "ring").chmod(0o640)
    buffer = ReplayBuffer.open(folder)
    assert (folder / "ring").stat().st_mode & 0o777 == 0o640
    assert buffer.locate(range(7)).open.tolist() == [0, 1, 1, 0, 1, 1, 0]
    walk(buffer, [22, 23], env=2, terminated=True)
    walk(buffer, [30, 31], env=2)
    walk(buffer, [40, 41], env=0)
    for each in [buffer, pickle.loads(pickle.dumps(buffer))]:
        assert each.get([2], n_step=5).next_obs.tolist() == [23]
        assert each.locate([5, 7, 8, 9]).env.tolist() == [-1, 2, 2, 0]
        assert each.walk([7, 8, 9], -9, across=True)[0].tolist() == [2, 7, 9]
        assert each.walk([2, 6, 7], 9, across=True)[0].tolist() == [7, 6, 8]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_line_of_a_migration_leaves_one_buffer_whole(unpack):
    versions = set()
    for fatal in itertools.count(0, 3):
        folder, lines = unpack("directory_format_1"), itertools.count()
        before = (folder / "ring").read_bytes()

        def trace(frame, event, argument, lines=lines, fatal=fatal):
            if frame.f_code.co_name in ("migrate", "copy_to", "write_preface"):
                if next(lines) == fatal:
                    os._exit(9)
                return trace
            return None

        if (pid := os.fork()) == 0:
            with contextlib.suppress(BaseException):
                sys.settrace(trace)
                ReplayBuffer.open(folder).close()
            os._exit(0)
        killed = os.waitpid(pid, 0)[1]
        if killed:
            versions.add(version_of(folder))
        assert version_of(folder) == 2 or (folder / "ring").read_bytes() == before
        with ReplayBuffer.open(folder) as buffer:
            assert_is_the_sample(buffer)
        assert [path.name for path in folder.iterdir()] == ["ring"]
        if not killed:
            break
    assert versions == {1, 2}


@pytest.mark.parametrize("checks_room", [True, False])
def test_a_full_disk_leaves_format_1_as_it_was(unpack, in_private_mounts, checks_room):
    source = f"""
        import errno, os, pathlib, subprocess, sys, replaymem as rm
        if not {checks_room}:  # as if another process had filled the disk meanwhile
            rm._buffer.backing.format_1._check_room = lambda path, needed: None
        folder = pathlib.Path(sys.argv[1])
        whole = (folder / "ring").read_bytes()
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder])
        (folder / "ring").write_bytes(whole)
        status = os.statvfs(folder)
        (folder / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize))
        for refusals in range(999):
            try:
                buffer = rm.ReplayBuffer.open(folder)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
                assert ("from format 1 needs about" in str(error)) == {checks_room}
                assert (folder / "ring").read_bytes() == whole
                assert sorted(os.listdir(folder)) == ["filler", "ring"]
            os.truncate(folder / "filler", (folder / "filler").stat().st_size - 70_000)
        print(refusals > 9, buffer.get(buffer.ids()).action.tolist())
    """
    assert in_private_mounts(source, unpack("directory_format_1")) == f"True {[*range(5, 13)]}\n"


def test_format_1_is_not_migrated_while_an_older_release_has_it_open(unpack):
    folder = unpack("directory_format_1")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    (folder / "in-use").write_text(f"{boot} {Path('/proc/self/ns/pid').readlink()}")
    with (folder / "in-use").open() as marker:
        fcntl.flock(marker, fcntl.LOCK_SH)
        for force in [False, True]:
            with pytest.raises(ValueError, match="an older release of replaymem has it open"):
                ReplayBuffer.open(folder, force=force)
        assert version_of(folder) == 1
    assert_is_the_sample(ReplayBuffer.open(folder))


def test_a_stored_layout_outlives_the_choices_that_planned_it(unpack, monkeypatch):
    monkeypatch.setattr(layout, "_EXTENTS_A_POOL", 99_999)
    monkeypatch.setattr(layout.Layout, "_pack", None)
    assert_is_the_sample(ReplayBuffer.open(unpack("directory_format_2")))


def rewrite_manifest(folder, change):
    preface = struct.Struct("<16sIIQ")
    with (folder / "ring").open("r+b") as file:
        magic, version, size, _ = preface.unpack(file.read(preface.size))
        manifest = json.loads(file.read(size))
        change(manifest)
        text = json.dumps(manifest).encode()
        file.seek(0)
        version = manifest.get("version", version)
        file.write(preface.pack(magic, version, len(text), xxhash.xxh3_64_intdigest(text)) + text)


def test_a_later_release_may_add_what_this_one_need_not_know(unpack):
    def add(manifest):
        manifest["notes"], manifest["placement"]["pools"]["later"] = "any", 40

    rewrite_manifest(folder := unpack("directory_format_2"), add)
    assert_is_the_sample(ReplayBuffer.open(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "format 3.*upgrade"),
        (lambda m: m.update(needs=["holograms"]), "needs holograms.*upgrade"),
        (lambda m: m.update(capacity=9), "size of its rows"),
        (lambda m: m["packing"].update(record_bytes=4), "size of a record"),
        (lambda m: m["packing"].update(column_offsets=[0]), "offset of action"),
        (lambda m: m["packing"].update(chunk_bytes=[64, 64]), "size of a chunk"),
        (lambda m: m["placement"]["sections"].update(rows=[0, 9999]), "overlap"),
        (lambda m: m["placement"]["sections"].pop("places"), "places"),
        (lambda m: m["placement"]["pools"].update(nodes=0), "overlap"),
        (lambda m: m["placement"]["pools"].update(nodes=999), "size of its free_lists"),
        (lambda m: m["placement"].update(first_extent=0), "overlap"),
        (lambda m: m["placement"].update(first_extent=1 << 40), "bytes long"),
    ],
)
def test_a_manifest_that_cannot_be_right_is_refused(unpack, change, message):
    rewrite_manifest(folder := unpack("directory_format_2"), change)
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.open(folder)


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_directory_is_refused_or_safe_to_use(unpack, version):
    source = """
        import os, sys, pathlib, numpy as np, replaymem as rm
        os.fsync = lambda descriptor: None
        ring = pathlib.Path(sys.argv[1], "ring")
        whole, rng, refused = np.fromfile(ring, "u1"), np.random.default_rng(0), 0
        places = np.flatnonzero(whole)
        for turn in range(400):
            ring.unlink()
            ring.touch()
            os.truncate(ring, len(whole))
            damaged = np.memmap(ring)
            damaged[places] = whole[places]
            damaged[rng.choice(places) + rng.integers(4)] = rng.integers(256)
            del damaged
            os.truncate(ring, len(whole) - (turn % 50 == 0))
            try:
                with rm.ReplayBuffer.open(ring.parent) as buffer:
                    for step in range(12):
                        obs = {"image": np.full((2, 300), step), "step": step}
                        buffer.add(obs, 0, 0, obs, False)
                        ids = buffer.sample_sequences(9, 3, pad=True).ids
                        buffer.locate(buffer.walk(ids, [[-5], [5]], across=True)[0])
            except ValueError:
                refused += 1
        print(refused)
    """
    assert 100 < int(run_python(source, unpack(f"directory_format_{version}"))) < 400


def test_stray_mass_in_a_damaged_tree_draws_no_dead_row(tmp_path):
    with scalar_buffer(5000, alpha=1, directory=tmp_path) as buffer:
        walk(buffer, range(3))
        start = (1 << 21) + buffer._engine.layout.placement.sections["tree"][0]
    np.memmap(tmp_path / "ring", np.float64, offset=start, shape=5000)[[70, 71]] = 1e9, 5e8
    with ReplayBuffer.open(tmp_path) as buffer:
        walk(buffer, range(66))
        assert set(buffer.sample(2000).ids) == set(range(67))


@pytest.mark.unsanitized
def test_opening_a_nearly_empty_directory_touches_little(tmp_path):
    fields = Field((), "int8"), Field((), "int8")
    with ReplayBuffer(5_000_000, *fields, alpha=1, directory=tmp_path) as buffer:
        walk(buffer, range(3))
    source = """
        import re, sys, pathlib, replaymem as rm
        buffer = rm.ReplayBuffer.open(sys.argv[1])
        mappings = re.split(r"\\n(?=\\w+-)", pathlib.Path("/proc/self/smaps").read_text())
        ours = [text for text in mappings if sys.argv[1] in text]
        print(sum(int(n) for text in ours for n in re.findall(r"Rss: +(\\d+)", text)), len(buffer))
    """
    kilobytes, rows = map(int, run_python(source, tmp_path).split())
    assert (rows, 0 < kilobytes < 15_000) == (2, True)  # the tree alone has 45,000
