"""A sound file of another kind is named, and never called damaged."""

import bz2
import gzip
import io
import json
import pickle
import shutil
import sqlite3
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pytest

from replaymem import PrefDB, ReplayBuffer, RunningStats
from replaymem.cli import main
from replaymem.formats.event_log import read_episodes
from replaymem.prefs import Study, load_dqn_replay
from replaymem.training import Storage

from ..support.helpers import scalar_buffer

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(file, name):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "text")


def hdf5(file):
    with h5py.File(file, "w") as opened:
        opened["x"] = [1]


NPY = written(lambda file: np.save(file, [1]))
# One example with the feature steps/reward. Its checksums are left as zeros.
EXAMPLE = b"\n\x1a\n\x18\n\x0csteps/reward\x12\x08\x12\x06\n\x04\0\0\x80?"
TFRECORD = len(EXAMPLE).to_bytes(8, "little") + bytes(4) + EXAMPLE + bytes(4)
FILES = {
    "a TFRecord file, as RLDS": TFRECORD,
    "an HDF5 file of 'x'": written(hdf5),
    "a NumPy .npz archive of 'obs', 'y'": written(lambda file: np.savez(file, obs=[1], y=[2])),
    "a NumPy .npz archive of 'x'": written(lambda file: np.savez_compressed(file, x=[1])),
    "a NumPy .npy array": NPY,
    "a NumPy .npy array, packed with gzip": gzip.compress(NPY),
    "a Git LFS pointer": POINTER,
    "a Python pickle": pickle.dumps({"a": 1}),
    "a pickle of a replaymem object": pickle.dumps(scalar_buffer()),
    "a Stable-Baselines3 model": written(lambda file: zipped(file, "policy.pth")),
    "a zip archive": written(lambda file: zipped(file, "notes.txt")),
    "a text file": b"left,right,choice,worker\n",
    "is a text file": "left,right\n".encode("utf-16"),
    "is a Python pickle": pickle.dumps({"a": 1}, 0),
    "a video": b"\0\0\0\x18ftypmp42" + bytes(99),
    "a web page": b"<!DOCTYPE html><title>Not found</title>",
    "an empty file": b"",
    "pickle": gzip.compress(pickle.dumps([1])),
    "pickle,": bz2.compress(pickle.dumps([1])),
}


def complaint(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    message = capsys.readouterr().err
    assert "damaged" not in message
    assert "Errno" not in message
    return message


@pytest.mark.parametrize("noun", FILES)
def test_the_commands_say_what_a_file_is(noun, tmp_path, capsys):
    (path := tmp_path / "file").write_bytes(FILES[noun])
    assert noun.rstrip(",") in complaint(capsys, "inspect", path)
    assert noun in complaint(capsys, "convert", path, tmp_path / "out")
    main(["inspect", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["integrity"] == "unchecked"


def test_the_commands_name_this_packages_other_files_and_folders(data, tmp_path, capsys):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE t (x)")
    for path, noun in {
        tmp_path / "other.db": "another SQLite database",
        tmp_path: "a folder",
        data / "sharded_format_1": "a sharded checkpoint",
    }.items():
        assert noun in complaint(capsys, "inspect", path)
    for name, noun in {
        "study_format_1.db": "an SQLite database",
        "stats_format_1.npz": "but a statistics file",
        "pref_db/format_1.npz": "but a preference database",
    }.items():
        assert noun in complaint(capsys, "convert", data / name, tmp_path / "out")


def test_only_a_table_of_votes_is_pointed_to_aggregate(tmp_path, capsys):
    for header, advice in [("left,right,winner", "aggregate"), ("obs_0,push,reward", "--column")]:
        (tmp_path / "table.csv").write_text(f"{header}\n0,1,1\n")
        message = complaint(capsys, "inspect", tmp_path / "table.csv")
        assert [word for word in ["aggregate", "--column"] if word in message] == [advice]


def test_an_rlds_folder_is_named(tmp_path, capsys):
    (tmp_path / "toy-train.tfrecord-00000-of-00001").write_bytes(TFRECORD)
    assert "RLDS dataset" in complaint(capsys, "inspect", tmp_path)


READERS = [ReplayBuffer.load, PrefDB.load, RunningStats.load, Study]
READERS += [lambda path: Storage(path, 9, 1).load(), lambda path: list(read_episodes(path))]


@pytest.mark.parametrize("read", READERS)
def test_every_reader_names_a_pointer(read, tmp_path):
    (tmp_path / "file").write_bytes(POINTER)
    with pytest.raises(ValueError, match=r"is a Git LFS pointer.*git lfs pull"):
        read(tmp_path / "file")


def test_a_pointer_is_named_among_logs_and_as_votes(data, tmp_path, capsys):
    logs = shutil.copytree(data / "dqn_replay/Toy/1/replay_logs", tmp_path / "logs")
    (pointer := logs / "$store$_reward_ckpt.1.gz").write_bytes(POINTER)
    with pytest.raises(ValueError, match="is a Git LFS pointer"):
        load_dqn_replay(logs)
    assert "Git LFS pointer" in complaint(capsys, "aggregate", pointer)


def test_a_cut_checkpoint_is_still_damaged(data, tmp_path, capsys):
    (tmp_path / "cut").write_bytes((data / "checkpoint_format_1.npz").read_bytes()[:-99])
    assert main(["inspect", str(tmp_path / "cut")]) == 1
    assert "is damaged" in capsys.readouterr().err
