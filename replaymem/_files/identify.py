"""Says what a file or a folder is, so that a sound one of another kind is not called damaged."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import errno
import gzip
import io
import os
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO, NamedTuple

UNPACK_IT = "unpack it first"
INDEX = "replaymem.index"  # in the folder of an incremental save
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_AFTER_USER_BLOCKS = 512, 1024, 2048
_HEAD_BYTES = 4096
_MOST_NAMES = 6
ALOHA_FILE = re.compile(r"episode_?(\d{1,18})\.(?:hdf5|h5)")


class Kind(NamedTuple):
    noun: str
    advice: str = ""
    is_certain: bool = True
    """False where the damage of a file of ours could look the same."""
    tag: str = ""
    """For a kind that `datasets.load` may be able to read."""


class ForeignFileError(ValueError):
    """The file is of another kind than the one that was asked for, and may well be sound."""


PICKLE = Kind("a Python pickle")
_CONVERTS = "`replaymem convert` turns it into a checkpoint"
EVENT_LOG = Kind("an event log", _CONVERTS, False, "event-log")
MINARI = Kind("a Minari dataset", _CONVERTS, tag="minari")
DQN_REPLAY = Kind("a folder of DQN Replay logs", _CONVERTS, tag="dqn-replay")
_SB3_BUFFER = Kind("a pickled replay buffer of Stable-Baselines3", _CONVERTS, tag="sb3")
_MAY_CONVERT = "if it holds transitions, `replaymem convert` may turn it into a checkpoint"
SQLITE = Kind("an SQLite database")
NPY = Kind("a NumPy .npy array")
BUFFER_DIRECTORY = Kind(
    "a buffer's directory", "ReplayBuffer.open resumes it, and can then save it"
)
FOLDER = Kind("a folder")
INCREMENTAL = Kind("an incremental checkpoint", "ReplayBuffer.load reads it", tag="checkpoint")
_TO_ARRAYS = "and pass the arrays to replaymem.datasets.from_arrays"
_FROM_RLDS = f"read it with tensorflow_datasets, {_TO_ARRAYS}"
TIANSHOU = (
    "open it with Tianshou, take b = buffer[buffer.sample_indices(0)], and pass b.obs, b.act, "
    "b.rew, b.terminated, b.truncated and b.obs_next to replaymem.datasets.from_arrays"
)
_ZARR = Kind("a zarr store", _MAY_CONVERT, tag="zarr")
_ARROW = Kind("an Arrow table", _MAY_CONVERT, tag="arrow")
_TFRECORD = Kind("a TFRecord file, as RLDS datasets have", _FROM_RLDS)
STEPS = Kind("a text file, which looks like a table of steps", _MAY_CONVERT, False, "text")
# By a word of its first line.
_TEXTS = {
    "winner|choice|worker": Kind(
        "a text file", "`replaymem aggregate` reads tables of votes", False, "text"
    ),
    "act|reward|obs|state|done|terminal": STEPS,
}

_BY_START = {
    b"version https://git-lfs": Kind("a Git LFS pointer", "fetch the file with `git lfs pull`"),
    b"/annex/objects/": Kind("a git-annex pointer", "fetch the file with `git annex get`"),
    _HDF5_MAGIC: Kind("an HDF5 file", _MAY_CONVERT, tag="hdf5"),
    b"\x93NUMPY": NPY,
    b"SQLite format 3\0": SQLITE,
    b"replaymem ring\n": Kind("a buffer's live file", "pass its folder to ReplayBuffer.open"),
    b"PAR1\x15": Kind("a Parquet table", _MAY_CONVERT, tag="arrow"),
    b"ARROW1\0": _ARROW,
    b"\xfd7zXZ\0": Kind("an xz archive", UNPACK_IT),
    b"\x28\xb5\x2f\xfd": Kind("a zstd archive", UNPACK_IT),
}
_PICKLES = {
    b"tianshou": Kind("a pickle of Tianshou's", TIANSHOU),
    b"replaymem.integrations.sb3": _SB3_BUFFER,
    b"replaymem": Kind("a pickle of a replaymem object", "pickle.load reads it"),
    b"ReplayBuffer": _SB3_BUFFER,
    b"stable_baselines3": Kind("a pickle of one of Stable-Baselines3's own objects"),
}
_ZIPS = {
    "policy.pth": Kind("a Stable-Baselines3 model"),
    "data.pkl": Kind("a PyTorch file"),
    "workbook.xml": Kind("an Excel workbook", "save a table of steps as CSV"),
}


def refuse_foreign(path: Path, wanted: str) -> None:
    """Raise if the path is known to be something else."""
    kind = identify(path)
    if kind is not None and kind.is_certain:
        raise foreign(path, kind, wanted)


def foreign(name: object, kind: Kind, wanted: str) -> ForeignFileError:
    advice = f"; {kind.advice}" if kind.advice else ""
    return ForeignFileError(f"{name} is {kind.noun}, and is not {wanted}{advice}")


def open_file(path: str | os.PathLike[str], wanted: str) -> io.BufferedReader:
    """Open it for reading. For a folder, the error says what that holds."""
    try:
        return Path(path).open("rb")
    except (IsADirectoryError, PermissionError):  # the second is how Windows refuses a folder
        if not Path(path).is_dir():
            raise
        cause = foreign("This", _of_folder(Path(path)), wanted)
        raise IsADirectoryError(errno.EISDIR, str(cause), os.fspath(path)) from None


def identify(path: Path) -> Kind | None:
    """None if it is in replaymem's own container, or of no known kind."""
    if path.is_dir():
        return _of_folder(path)
    if not path.is_file():  # reading a pipe would use it up
        return None
    with path.open("rb") as file:
        return identify_file(file)


def identify_file(file: IO[bytes]) -> Kind | None:
    with contextlib.suppress(
        EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error
    ):
        file.seek(0)
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        if head.startswith(b"PK\x03\x04"):
            return _of_zip(file)
        if head.startswith(b"\x1f\x8b"):
            return _of_packed("gzip", gzip.GzipFile(fileobj=file).read(_HEAD_BYTES))
        if head.startswith(b"BZh"):
            return _of_packed("bzip2", bz2.BZ2File(file).read(_HEAD_BYTES))
        return of_head(head)
    return None


def of_head(head: bytes) -> Kind | None:
    """By a file's first bytes."""
    for start, kind in _BY_START.items():
        if head.startswith(start):
            return kind
    if any(head.startswith(_HDF5_MAGIC, start) for start in _AFTER_USER_BLOCKS):
        return _BY_START[_HDF5_MAGIC]
    if re.match(rb"(?s)\xff{4}...\0.\0{3}", head):  # a stream's mark, a length and an offset
        return _ARROW
    # A length, its checksum, and the tags of an example's features and of the first of them.
    if re.match(rb"(?s).{4}\0{4}.{4}\n[\x80-\xff]{0,4}[\x00-\x7f]\n", head):
        return _TFRECORD
    # A length below 256 MiB, the tag and length of an event, and the tag of its state.
    if re.match(rb"(?s)...[\x00-\x0f]\n[\x80-\xff]{0,4}[\x00-\x7f]\x12", head):
        return EVENT_LOG
    if re.match(rb"\x80[\x02-\x05]", head):
        return next((kind for name, kind in _PICKLES.items() if name in head[:200]), PICKLE)
    if head.startswith((b"ustar\0", b"ustar  \0"), 257):
        return Kind("a tar archive", UNPACK_IT)
    if re.match(rb"\s*<(!doctype html|html)", head, re.IGNORECASE):
        return Kind("a web page", "a download may have failed")
    if head[4:8] == b"ftyp" and head[:1] == b"\0":
        return Kind("a video")
    if re.match(rb"\([dl]p[01]\n|c[\w.]+\n\w+\n(p[01]\n|q\0)|[\]}]q\0", head):  # protocols 0 and 1
        return PICKLE
    if not head:
        return Kind("an empty file", "", False)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _of_text(head.decode("utf-16", "replace"))
    is_binary = re.search(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]", head)
    return None if is_binary else _of_text(head.decode(errors="replace"))


def _of_text(start: str) -> Kind:
    header = start.partition("\n")[0].lower()
    fitting = (kind for words, kind in _TEXTS.items() if re.search(f"(?<![a-z])({words})", header))
    return next(fitting, Kind("a text file", "", False, "text"))


def _of_packed(packing: str, head: bytes) -> Kind | None:
    inner = of_head(head)
    if inner is None or inner is EVENT_LOG:
        return inner
    advice = UNPACK_IT if inner.tag else ""
    return Kind(f"{inner.noun}, packed with {packing}", advice, inner is not PICKLE)


def _of_zip(file: IO[bytes]) -> Kind | None:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if "manifest.json" in names or re.fullmatch(rb"[0-9a-f]{32}", archive.comment):
            return None
    if known := next(filter(None, (_ZIPS.get(name.rpartition("/")[2]) for name in names)), None):
        return known
    if any(name.endswith((".zarray", ".zgroup", "zarr.json")) for name in names):
        return _ZARR
    if not all(name.endswith(".npy") for name in names):
        return Kind("a zip archive")
    arrays = listed([name.removesuffix(".npy") for name in names])
    return Kind(f"a NumPy .npz archive of {arrays}", _MAY_CONVERT, tag="npz")


def listed(names: list[str], most: int = _MOST_NAMES) -> str:
    some = ", ".join(ascii(name[:60]) for name in names[:most]) or "nothing"
    return some + " and more" * (len(names) > most)


def _of_folder(folder: Path) -> Kind:
    names = set(os.listdir(folder))  # noqa: PTH208
    if INDEX in names:
        return INCREMENTAL
    has_arrays = any(name.endswith(".npz") and not name.startswith(".") for name in names)
    if names & {".zgroup", "zarr.json"} or os.path.lexists(folder / "meta/episode_ends"):
        return _ZARR
    if any(map(ALOHA_FILE.fullmatch, names)) and not any(folder.glob("episode*.npz")):
        return Kind("a folder of episodes in HDF5", _MAY_CONVERT, tag="aloha")
    if ("metadata.json" in names and not has_arrays) or (folder / "data/metadata.json").is_file():
        return MINARI
    if {"snapshots", "blobs"} <= names:
        return Kind("a repository in Hugging Face's cache", "pass one of the folders in snapshots")
    if any(os.path.lexists(folder / "meta" / n) for n in ["info.json", "episodes", "tasks.jsonl"]):
        return Kind("a LeRobot dataset", _CONVERTS, tag="lerobot")
    if any(name.startswith("$store$_") for name in names):
        return DQN_REPLAY
    if (folder / "ring").is_file():
        return BUFFER_DIRECTORY
    if {"state.json", "dataset_info.json"} <= names or "data-00000-of-00001.arrow" in names:
        return Kind("a folder of Arrow files", _MAY_CONVERT, tag="arrow")
    if any(".tfrecord" in name for name in names) or any(folder.glob("*.*.*/*.tfrecord*")):
        return Kind("a folder of TFRecord files, as an RLDS dataset is", _FROM_RLDS)
    if "manifest.json" in names and any(name.startswith("shard-") for name in names):
        return Kind("a sharded checkpoint", "each of its shard files is a checkpoint")
    if has_arrays:
        return Kind("a folder of .npz files", _MAY_CONVERT, tag="episodes")
    if recorded := sorted(maniskill_files(folder)):
        advice = _MAY_CONVERT if len(recorded) == 1 else f"pass one of {listed(recorded)}"
        return Kind("a folder of ManiSkill's files", advice, tag="maniskill" * (len(recorded) == 1))
    return FOLDER


def maniskill_files(folder: Path) -> list[str]:
    """Each has a description beside it."""
    return [path.name for path in folder.glob("[!.]*.h5") if path.with_suffix(".json").exists()]
