import gzip
import io
import os
import pickle
import signal
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from replaymem import RateLimit, datasets
from replaymem.cli import main
from replaymem.datasets.readers.hdf5 import open_hdf5

from . import layouts
from .layouts import flat, play, write_hdf5, write_npz, write_sb3
from .writers import WRITERS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def refused(path, cause, **options):
    with pytest.raises(ValueError, match=cause):
        datasets.load(path, **options)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_file_runs_code(path, tmp_path):
    payload = Touches(tmp_path / "ran")
    refused(write_sb3(path, play(), more=payload), r"names \w+.mkdir, which is not allowed$")
    path.write_bytes(pickle.dumps(payload))
    refused(path, "not allowed", format="sb3")
    refused(write_npz(path, flat(play()) | {"actions": [payload] * 11}), "no rows of numbers")
    assert (
        len(datasets.load(write_npz(path, layouts.imitation(play()) | {"infos": [payload]}))) == 11
    )
    assert not payload.path.exists()


@pytest.mark.parametrize("share", [0.1, 0.5, 0.97])
def test_a_cut_file_is_refused(any_layout, share, path):
    WRITERS[any_layout](path, play([40, 2], [1, 0], width=700))
    file = min(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    refused(path, "(is|or) damaged" + ".*; download" * ("sb3" not in any_layout))


@pytest.mark.parametrize("layout", [flat, lambda episodes: layouts.drq(episodes[0])])
@pytest.mark.parametrize("name", ["observation", "reward"])
def test_a_changed_value_fails_its_checksum_and_leaves_no_directory(layout, name, path, tmp_path):
    whole = bytearray(write_npz(path, layout(play([9000], [1]))).read_bytes())
    whole[whole.index(name.encode()) + 20_000] ^= 1
    path.write_bytes(whole)
    refused(path, "is damaged: Bad CRC", directory=tmp_path / "ring")
    assert not list((tmp_path / "ring").iterdir())


@pytest.mark.parametrize(
    ("layout", "name", "value", "cause"),
    [
        (flat, "rewards", np.ones(10), r"reward needs the shape \(11,\)"),
        (flat, "next_observations", np.ones((12, 2)), "12 rows of next_obs"),
        pytest.param(
            flat,
            "actions",
            np.ones(11, np.longdouble),
            "long double|float128",
            marks=pytest.mark.skipif(np.longdouble().nbytes == 8, reason="it is a double here"),
        ),
        (layouts.imitation, "indices", [3, 2, 8, 9], "must be whole, and rise"),
        (layouts.imitation, "indices", [3, 4, 8, np.nan], "must be whole, and rise"),
        (layouts.imitation, "obs", np.ones((11, 2)), "obs needs 16 rows, and has 11"),
    ],
)
def test_arrays_that_disagree_are_named(layout, name, value, cause, path):
    refused(write_npz(path, layout(play()) | {name: value}), cause)


def test_episodes_that_disagree_are_named(path, tmp_path):
    episodes = play([2], [1]) + play([2], [1], width=3)
    refused(write_hdf5(path, layouts.robomimic(episodes)), r"demo_1 of .* \[3\].* first had")
    refused(layouts.write_folder(tmp_path / "folder", episodes), r"_1_2.npz has observations")
    arrays = layouts.robomimic(play([1, 1], [1, 1]))
    arrays |= {"data/demo_0/id": [2**60 + 1], "data/demo_1/id": [0.5]}
    refused(write_hdf5(path, arrays), "demo_0 of .* 1152921504606846977 is int64")
    refused(write_sb3(path, play(), pos=11), "its pos is 11, in 11 rows")
    refused(write_sb3(path, play(), dones=None), r"lacks \['dones'\]")


def test_claimed_sizes_are_refused_at_once(path):
    with h5py.File(write_hdf5(path, flat(play())), "a") as file:
        file.create_dataset("infos/huge", (10**12, 99), "f4", chunks=(9, 9))
    refused(path, "claims 396,000,000,000,[0-9]+ bytes")
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(write_npz(path, flat(play())), "a") as archive:
        archive.writestr("huge.npy", header.getvalue())
    refused(path, r"'huge' of .* needs 4,000,000,000,128 bytes")


@pytest.mark.parametrize("trick", ["link", "storage", "virtual", "loop"])
def test_an_hdf5_file_reaches_no_other_file(trick, path, tmp_path):
    other = write_hdf5(tmp_path / "other", {"x": np.ones(11)})
    with h5py.File(write_hdf5(path, flat(play())), "a") as file:
        if trick == "link":
            file["x"] = h5py.ExternalLink(other, "x")
        elif trick == "storage":
            file.create_dataset("x", (11,), "u1", external=[(str(other), 0, 11)])
        elif trick == "virtual":
            layout = h5py.VirtualLayout((11,), "f8")
            layout[:] = h5py.VirtualSource(other, "x", (11,))
            file.create_virtual_dataset("x", layout)
        else:
            file["x"] = file["/"]
    refused(path, "16 levels" if trick == "loop" else "other file")


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGPROF"] if os.name == "posix" else ["SIGTERM"])
def test_the_end_of_the_hdf5_library_is_an_error(fate, path):
    with open_hdf5(write_hdf5(path, flat(play()), compression="gzip")) as file:
        column = file.columns("/")["rewards"]
        file._child.send_signal(getattr(signal, fate))
        file._child.wait()
        with pytest.raises(ValueError, match="crashed or hung"):
            column[:1]


def test_bad_arguments_are_named(path, tmp_path):
    refused(write_npz(path, flat(play())), "format must be one of", format="rlds")
    refused(path, "mask does not apply to a D4RL file", mask="train")
    refused(path, "a rate limit would make the load wait", limit=RateLimit(1))
    refused(write_npz(path, {"states": [1]}), "archive of 'states'.*columns=")
    if os.name == "posix":
        os.mkfifo(tmp_path / "pipe")
        refused(tmp_path / "pipe", "not a regular file")
    with pytest.raises(FileNotFoundError):
        datasets.load(tmp_path / "none")
    with pytest.raises(TypeError, match="from_arrays"):
        datasets.load(flat(play()))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"is_first": [1, 0, 1, 0]}, "by its is_first, .* more than one episode"),
        ({"is_last": [0, 1, 0, 1]}, "by its is_last"),
        ({"step_type": [0, 2, 0, 2]}, "by its step_type"),
        ({"discount": [1, 0, 1, 1]}, "by its discount"),
        ({"stepid": np.ones((4, 20))}, "DreamerV3"),
        ({"next_observation": np.ones((4, 2))}, "with no next observation"),
    ],
)
def test_a_file_that_is_not_one_shifted_episode_is_refused(more, cause, path):
    refused(layouts.write_folder(path, play([3], [1]), lambda e: layouts.drq(e) | more), cause)


def test_columns_with_other_names_are_not_silently_misread(path):
    arrays = flat(play(terminated=[1] * 5), finals=False)
    arrays["reward"], timeouts = arrays.pop("rewards"), arrays.pop("timeouts")
    refused(write_npz(path, arrays), "fits more than one format")
    twice = arrays | {"timeouts": timeouts, "rew": arrays["reward"]}
    refused(write_hdf5(path, twice), r"has \['reward', 'rew'\], and only one can be reward")
    refused(write_hdf5(path, {"data/action": [1], "data/state": [1]}), "HDF5 file of 'data'")
    arrays = layouts.robomimic(play([3], [1]), finals=False) | {"data/demo_0/obs/K": np.eye(4)}
    refused(write_hdf5(path, arrays), r"4 rows of obs\['K'\]")


def test_the_commands_spare_their_source_and_run_no_packed_pickle(path, tmp_path, capsys):
    folder, before = (
        layouts.write_folder(tmp_path / "folder", play()),
        write_sb3(path, play()).read_bytes(),
    )
    for source, target in [(path, path), (folder, folder / "out.npz")]:
        assert main(["convert", str(source), str(target), "--force"]) == 1
        assert "would spoil the source" in capsys.readouterr().err
    assert path.read_bytes() == before
    path.write_bytes(gzip.compress(before))
    assert main(["inspect", str(path), "--trusted"]) == 1
    assert "packed with gzip" in capsys.readouterr().err
