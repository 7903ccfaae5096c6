import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import replaymem
from replaymem.cli import main
from replaymem.formats.event_log import read_episodes

from ..support.helpers import assert_identical, scalar_buffer, walk


@pytest.fixture
def path(tmp_path):
    buffer = scalar_buffer(num_envs=2)
    walk(buffer, range(3), [1, 2])
    walk(buffer, range(2), [50], env=1, truncated=True)
    walk(buffer, range(2, 6), [3, 4, 5], terminated=True)
    walk(buffer, range(3), [-1, -1], env=1)
    buffer.save(tmp_path / "run $1$.npz")
    return tmp_path / "run $1$.npz"


def test_the_installed_command_tells_its_version():
    command = Path(sysconfig.get_path("scripts"), "replaymem")
    printed = subprocess.check_output([command, "--version"], text=True)
    assert printed == f"replaymem {replaymem.__version__}\n"


def test_inspect_follows_interleaved_episodes(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    counts = [
        report[name] for name in ["rows", "episodes", "terminated", "truncated", "unfinished"]
    ]
    assert counts == [8, 3, 1, 1, 1]
    assert report["returns"] == {"min": 15, "mean": 32.5, "max": 50}
    assert report["lengths"]["max"] == 5
    assert report["bytes_per_transition"] == round(path.stat().st_size / 8, 1)
    assert (report["integrity"], report["fields"]["action"]["dtype"]) == ("ok", "int64")


def test_an_episode_that_lost_its_start_has_no_return(tmp_path, capsys):
    buffer = scalar_buffer(5, num_envs=2)
    walk(buffer, range(4), [1, 1, 1])
    walk(buffer, range(3), [5, 5], env=1, terminated=True)
    walk(buffer, range(3, 5), [1], terminated=True)
    buffer.save(tmp_path / "run.npz")
    assert main(["inspect", str(tmp_path / "run.npz"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["terminated"], report["returns"]) == (2, {"min": 10, "mean": 10, "max": 10})


@pytest.mark.skipif(sys.platform != "linux", reason="directories need Linux")
def test_inspect_reads_a_buffers_directory_as_it_does_its_checkpoint(path, tmp_path, capsys):
    def report(source):
        assert main(["inspect", str(source), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return {key: found[key] for key in found if not key.startswith(("bytes", "f", "kind"))}

    with replaymem.ReplayBuffer.load(path, directory=tmp_path / "ring"):
        assert report(tmp_path / "ring") == report(path)
    assert main(["inspect", str(tmp_path / "ring")]) == 0
    assert "(directory format " in capsys.readouterr().out


def test_inspect_as_text(data, capsys):
    assert main(["inspect", str(data / "checkpoint_format_1.npz")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "obs['stack'] float32 (2, 2), stored as float16, 2 frames on axis -1" in lines
    assert "episodes 4: 1 terminated, 1 truncated, 2 unfinished" in lines


@pytest.mark.parametrize("episodes", [0, 100])
def test_plot(path, episodes):
    buffer = scalar_buffer(1000)
    for number in range(episodes):
        buffer.add_episode(np.zeros(3), [0, 0], [number, 1])
    buffer.save(path)
    assert main(["inspect", str(path), "--plot"]) == 0
    with Image.open(f"{path}.png") as image:
        assert len(image.getcolors(1 << 24)) > 10


def test_the_plot_never_replaces_the_checkpoint(path, capsys):
    assert main(["inspect", str(path), "--plot", str(path)]) == 1
    assert "would overwrite" in capsys.readouterr().err


def test_damage_in_the_states_is_reported(path, capsys):
    whole = bytearray(path.read_bytes())
    whole[whole.index(b"frames_0.npy") + 170] ^= 1
    path.write_bytes(whole)
    assert main(["inspect", str(path), "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["integrity"] == "failed"
    assert "checksum does not match" in printed.err


def test_a_missing_file_is_one_line(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "none")]) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("name", ["lowdim.log", "lowdim.log.gz", "pixels.log"])
def test_an_event_log_converts_to_a_checkpoint(data, tmp_path, name):
    log, target = data / "event_log" / name, tmp_path / "out.npz"
    assert main(["convert", str(log), str(target)]) == 0
    buffer, logged = replaymem.ReplayBuffer.load(target), list(read_episodes(log, raw_pixels=True))
    batch = buffer.get(buffer.ids())
    assert_identical(batch.next_obs, np.concatenate([episode.states[1:] for episode in logged]))
    assert batch.terminated.sum() == len(logged)


def test_convert_replaces_nothing_unasked(path, data, capsys):
    before, log = path.read_bytes(), str(data / "event_log/lowdim.log")
    assert main(["convert", log, str(path)]) == 1
    assert main(["convert", log, str(path), "--force", "--suffixes", "1"]) == 1
    assert main(["convert", __file__, str(path), "--force"]) == 1
    errors = capsys.readouterr().err
    assert "pass --force" in errors
    assert "--suffixes does not apply to an event log" in errors
    assert path.read_bytes() == before
