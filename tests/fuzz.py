"""Coverage-guided fuzzing of the readers: python -m tests.fuzz RUNS [TARGET ...].

A reader may refuse with a `ValueError`. Any other error, a crash, 10 seconds or 2 GB is a finding,
whose input is left in build/. Checksums and compression are redone, so that changes get past them.
"""

import bz2
import contextlib
import functools
import gzip
import io
import logging
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import xxhash

DATA = Path(__file__).parent / "data"
LOGS = DATA / "dqn_replay/Toy/1/replay_logs"
COLUMNS = [*sorted(LOGS.glob("$store$*.1.gz")), LOGS / "add_count_ckpt.1.gz"]
SEPARATOR = b"<next>"
# Of the runs, since each of these starts a process or syncs files.
SHARES = {"hdf5": 20, "arrow": 40, "lerobot": 40, "zarr": 50, "increments": 40}


def sealed(data):
    data = bytearray(data)
    with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
        entry = archive.getinfo("manifest.json")
        start = data.index(b"manifest.json", entry.header_offset) + len("manifest.json")
        crc = zipfile.crc32(data[start : start + entry.file_size])
        struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 16, crc)
    return data[:-32] + xxhash.xxh3_128_hexdigest(bytes(data[:-32]) + b"0" * 32).encode()


def checkpoint(data, path):
    path.write_bytes(sealed(data))
    _use_checkpoint(path)


def _use_checkpoint(path):
    import replaymem

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        replaymem.cli.main(["inspect", str(path)])
    buffer = replaymem.ReplayBuffer.load(path)
    buffer.get(buffer.ids(), n_step=3)
    buffer.locate(buffer.walk(buffer.ids(), [[-3], [3]], across=True)[0])
    buffer.sample_sequences(2, 2, pad=True)
    replaymem.ReplayBuffer.load(path, capacity=3, compress=True)


def increments(data, path):
    """The index's JSON and each piece that it names, between separators."""
    text, *pieces = data.split(SEPARATOR)
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for name, piece in zip(_pieces_named(text), pieces, strict=False):
        (path / f"{(checksum := xxhash.xxh3_128_hexdigest(piece))}.piece").write_bytes(piece)
        text = re.sub(rb'\d+, "%b"' % name, f'{len(piece)}, "{checksum}"'.encode(), text)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("manifest.json", text)
        archive.comment = b"0" * 32
    (path / "replaymem.index").write_bytes(sealed(file.getvalue()))
    with contextlib.suppress(ValueError):
        _use_checkpoint(path)
    _saved_increments().save(path, incremental=True)
    try:
        _use_checkpoint(path)
    except ValueError as error:
        raise AssertionError("a save must mend whatever it finds") from error


def _pieces_named(text):
    return dict.fromkeys(re.findall(rb'[1-9]\d*, "([0-9a-f]{32})"', text))


@functools.cache
def _saved_increments():
    import replaymem

    return replaymem.ReplayBuffer.load(DATA / "incremental_format_1")


def _increments_seed():
    folder = DATA / "incremental_format_1"
    with zipfile.ZipFile(folder / "replaymem.index") as archive:
        text = archive.read("manifest.json")
    pieces = [(folder / f"{name.decode()}.piece").read_bytes() for name in _pieces_named(text)]
    return SEPARATOR.join([text, *pieces])


def _served():
    """With every kind of field."""
    import replaymem as rm
    from replaymem.remote.answers import Answers

    obs = rm.Field((2, 16, 16), "uint8"), rm.Field((2,), "float32", "float16")
    options = {"extras": {"task": rm.Text()}, "num_envs": 2, "alpha": 1, "compress": True}
    buffer = rm.ReplayBuffer(9, obs, rm.Field((), "int64"), frame_stack={0: 2}, **options)
    answers = Answers(buffer)
    answers._life = 1
    return buffer, answers


def link(data, path):
    """Requests, of which each gets a reply. Whatever they store must be readable."""
    from replaymem.remote import wire

    buffer, answers = _served()
    for request in data.split(SEPARATOR):
        wire.decode(answers.open(request)[1]())
    buffer.get(buffer.ids(), n_step=3)
    buffer._engine.rebuild()
    wire.decode(data)  # as a client would


def _requests():
    import numpy as np

    from replaymem.remote import wire
    from replaymem.remote.outbox import Outbox

    outbox, adds = Outbox(_served()[0], 1), []
    frames, ids = (
        np.eye(16, dtype=np.uint8) * np.arange(5, dtype=np.uint8)[:, None, None],
        np.arange(2),
    )
    for n in range(3):
        states = [(frames[m : m + 2], [m, m]) for m in [n, n + 1]]
        outbox.buffer.add(states[0], n, n, states[1], False, extras={"task": "a"}, priority=2)
        adds.append(["add", *outbox.parcel(n, True)])
    reads = [
        ["draw", "sample_windows", (2, 2), {"length": 2, "fields": [("obs", 1)]}],
        ["draw", "sample_at", (2,), {"offsets": {("obs", 0): [0, 1]}}],
        ["ask", "walk", ids, {"offsets": ids, "across": True}],
        ["ask", "update", ids, {"extras": {"task": np.array(["b", "c"], object)}}],
    ]
    return [SEPARATOR.join(wire.encode([1, 1, *each]) for each in [*adds, read]) for read in reads]


def event_log(data, path):
    from replaymem.formats.event_log import read_episodes

    path.write_bytes(data)
    list(read_episodes(path))


def dqn_replay(data, path):
    from replaymem import prefs

    if not path.exists():
        shutil.copytree(LOGS, path)
    column = COLUMNS[sum(data[:1]) % len(COLUMNS)]
    (path / column.name).write_bytes(gzip.compress(data[1:], 1))
    try:
        prefs.load_dqn_replay(path, frame_stack=2)
        prefs.sample_dqn_replay_clips(path, 3, 2, seed=0)
    finally:
        shutil.copy(column, path)


def old_pickle(data, path):
    import replaymem
    from replaymem.stats import srs

    readers = [
        (gzip.compress(data, 1), lambda: replaymem.PrefDB.load(path)),
        (data, lambda: srs.read(path, False)),
        (data, replaymem.training.Storage(path, 9, 1).load),
    ]
    for contents, read in readers:
        path.write_bytes(contents)
        with contextlib.suppress(ValueError):
            read()


def vote_table(data, path):
    import replaymem

    path.write_bytes(data)
    for flags in [[], ["--workers"], ["--scores"]]:
        out = io.TextIOWrapper(io.BytesIO())
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
            replaymem.cli.main(["aggregate", str(path), "--method", "majority", *flags])


def _load(path, **options):
    import replaymem

    with contextlib.suppress(MemoryError):
        buffer = replaymem.datasets.load(path, 50, **options)
        buffer.get(buffer.ids(), n_step=3)


def dataset(data, path):
    """A pickle, or the members of an .npz file with their names, between separators."""
    if data.startswith(b"\x80"):
        path.write_bytes(data)
    else:
        parts = data.split(SEPARATOR)
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in zip(parts[::2], parts[1::2], strict=False):
                archive.writestr(f"{repr(name[:99])[2:-1]}.npy", contents)
    _load(path, **({"actions": "env"} if data.startswith(b"\x80") else {}))


def hdf5(data, path):
    path.write_bytes(data)
    _load(path)


def step_table(data, path):
    path.write_bytes(data)
    _load(path)


def arrow(data, path):
    """A table of steps or imitation's trajectories, in parquet or Arrow."""
    path.write_bytes(data)
    _load(path)


def zarr(data, path):
    """The files of a store with their names, between separators."""
    parts = data.split(SEPARATOR)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in zip(parts[::2], parts[1::2], strict=False):
            archive.writestr(repr(name[:99])[2:-1] or "x", contents)
    _load(path)


def _other_seeds():
    import numpy as np
    from PIL import Image

    from .datasets import layouts
    from .datasets import other_layouts as other

    def files_of(folder):
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            yield from [path.relative_to(folder).as_posix().encode(), path.read_bytes()]

    def camera(episode):
        Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
        return {"observations/images/top": [np.frombuffer(file.getvalue(), "u1")] * 3}

    episodes = layouts.play([3, 1], [1, 0])
    with tempfile.TemporaryDirectory() as folder:
        at = Path(folder)
        paths = {name: write(at / name, episodes) for name, write in other.OTHER_WRITERS.items()}
        paths["aloha"] = min(other.write_aloha(at / "cameras", episodes[:1], camera).iterdir())
        paths["imitation arrow"] = min(paths["imitation arrow"].iterdir())
        data = {name: path.read_bytes() for name, path in paths.items()}
        stores = [other.diffusion_policy(at / str(n), episodes, version=n) for n in [2, 3]]
        zarrs = [SEPARATOR.join(files_of(store)) for store in stores]
    lists = b'Log\nt;obs;next_obs;action;reward;done;note\n0;[1 2];[2 3];1;0,5;0;"a\nb"\n'
    return {
        step_table: [data["table csv"], lists + b"1;[2 3];[3 4];0;1;True;\n"],
        arrow: [data["table parquet"], data["imitation arrow"]],
        zarr: zarrs,
        hdf5: [data["maniskill"], data["aloha"]],
    }


@functools.cache
def _lerobot_files():
    """Each file of some small datasets: their files, and its own name."""
    from .datasets import layouts, lerobot_layout

    found = []
    for form in [("v3.0", "libx264"), ("v2.1", "libx264"), ("v3.0", "png")]:
        with tempfile.TemporaryDirectory() as folder:
            lerobot_layout.write_lerobot(Path(folder), layouts.play([3, 2], [1, 0]), *form)
            paths = sorted(Path(folder).rglob("*.*[nlt4]"))
            files = {path.relative_to(folder): path.read_bytes() for path in paths}
        found += [(files, name) for name in files]
    return found


def lerobot(data, path):
    """Its first byte says which file the rest replaces."""
    files, replaced = _lerobot_files()[sum(data[:1]) % len(_lerobot_files())]
    shutil.rmtree(path, ignore_errors=True)
    for name, contents in (files | {replaced: data[1:]}).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(contents)
    _load(path)


def _dataset_seeds():
    import numpy as np
    from gymnasium.spaces import Box

    from .datasets import layouts, other_layouts

    def joined(arrays):
        for name, array in arrays.items():
            np.save(file := io.BytesIO(), array)
            yield from [name.encode(), file.getvalue()]

    episodes = layouts.play()
    zipped = [layouts.flat(episodes, False), layouts.ogbench(episodes), layouts.drq(episodes[0])]
    zipped += [layouts.flat(episodes), layouts.imitation(episodes)]
    zipped.append(layouts.imitation(layouts.play([50, 50, 50, 2], [1] * 4, width=1)))
    zipped.append(layouts.ogbench(episodes) | {"masks": np.arange(16) % 3 > 0})
    marks = {"episode_id": np.arange(11) // 4, "t": np.arange(11) % 4, "episode_ends": [4, 8, 11]}
    zipped += [other_layouts.renamed(episodes), other_layouts.renamed(episodes, False) | marks]
    with tempfile.TemporaryDirectory() as folder:
        path, write = Path(folder, "seed"), layouts.WRITERS
        pickles = [write[name](path, episodes).read_bytes() for name in ["sb3", "sb3 protocol 4"]]
        pickles.append(write["sb3"](path, layouts.play(width=1500)).read_bytes())
        alike = {"handle_timeout_termination": False, "action_space": Box(-2, 2), "pos": 3}
        pickles.append(layouts.write_sb3(path, episodes, **alike).read_bytes())
        files = [write[name](path, episodes[:2]).read_bytes() for name in ["d4rl", "robomimic"]]
    found = _other_seeds()
    found[hdf5] += files
    return found | {dataset: [SEPARATOR.join(joined(each)) for each in zipped] + pickles}


def _workbook():
    import openpyxl

    book = openpyxl.Workbook()
    for row in [["left", "right", "choice"], [1, "b", "tie"]]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def seeds():
    table = 'Votes\nleft;right;choice;worker;note\nc1;c2;c2;Zoë;"a\nb"\n\nc2;c1;Tie;\'=b;\n'
    return _dataset_seeds() | {
        checkpoint: [path.read_bytes() for path in sorted(DATA.glob("*_format_?.npz"))],
        increments: [_increments_seed()],
        link: _requests(),
        lerobot: [bytes([n]) + files[name] for n, (files, name) in enumerate(_lerobot_files())],
        event_log: [path.read_bytes() for path in sorted(DATA.glob("event_log/*.log*"))],
        dqn_replay: [bytes([n]) + gzip.decompress(c.read_bytes()) for n, c in enumerate(COLUMNS)],
        old_pickle: [
            gzip.decompress((DATA / "pref_db/train.pkl.gz").read_bytes()),
            bz2.decompress((DATA / "crowd/clips.pbz2").read_bytes()),
            *(
                p.read_bytes()
                for name in ["running_stats", "storage"]
                for p in (DATA / name).iterdir()
            ),
        ],
        vote_table: [
            *(table.encode(encoding) for encoding in ["utf-8-sig", "utf-16", "cp1252"]),
            b'{"left": 11, "right": "b", "choice": 11, "worker": 1.5}\n' * 2,
            b"winner,loser,context\na,b,q\nb,c,q\nb,a,r\n",
            _workbook(),
        ],
    }


def fuzz(name, runs, folder):
    import atheris

    with atheris.instrument_imports(include=["replaymem"]):
        import replaymem.cli
        import replaymem.formats.event_log
        import replaymem.training  # noqa: F401

    # Only now, since making seeds imports modules, and those would give no coverage.
    target = next(each for each in seeds() if each.__name__ == name)

    def attempt(data):
        with contextlib.suppress(ValueError):
            target(data, folder / "input")

    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds()[target]):
        (folder / "corpus" / str(number)).write_bytes(seed)
    warnings.simplefilter("ignore")
    logging.disable()
    # A library in a child process gets 10 seconds before it is stopped.
    share = SHARES.get(target.__name__)
    runs, seconds = (int(runs) // share, 60) if share else (runs, 10)
    limits = [
        f"-runs={runs}",
        "-seed=1",
        f"-timeout={seconds}",
        "-rss_limit_mb=2048",
        "-verbosity=0",
    ]
    prefix = f"-artifact_prefix=build/{target.__name__}-"
    atheris.Setup([sys.argv[0], str(folder / "corpus"), prefix, *limits], attempt)
    atheris.Fuzz()


def main(runs, *names):
    if names[:1] == ("--in",):
        return fuzz(names[2], runs, Path(names[1]))
    Path("build").mkdir(exist_ok=True)
    failed = False
    for name in names or [target.__name__ for target in seeds()]:
        with tempfile.TemporaryDirectory() as folder:  # libFuzzer ends its own process
            command = [sys.executable, "-m", "tests.fuzz", runs, "--in", folder, name]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        failed |= result.returncode != 0
        report = result.stdout[-3000:] + result.stderr[-1000:]
        print(f"{name}: {report if result.returncode else 'no finding'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
