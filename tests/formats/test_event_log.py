import gzip
import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image

from replaymem import ReplayMemory
from replaymem.formats.event_log import read_episodes

from ..support.helpers import assert_identical, run_python

POSES, PIXELS = (2, 2, 7), (4, 5, 3, 2, 3)


def field(number, payload):
    """A length-delimited protobuf field, written without the schema under test."""
    length, prefix = len(payload), bytearray([number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes([*prefix, length]) + payload


def record(state, steps=1, padding=b""):
    step = field(1, struct.pack("<f", 1)) + field(2, state) + b"\x1d" + struct.pack("<f", 2)
    episode = field(1, field(2, state)) + field(1, step) * steps + padding
    return struct.pack("<i", len(episode)) + episode


def packed_poses(length=7):
    pose = np.arange(length, dtype="<f4").tobytes()
    return field(1, pose) + field(2, pose)


def render(image, height=2, width=3):
    png = io.BytesIO()
    image.save(png, "PNG")
    return field(3, bytes([8, height, 16, width]) + field(3, png.getvalue()))


def load(path, shape=POSES, action_dim=2, size=50, **options):
    memory = ReplayMemory(size, shape, action_dim, **options)
    memory.reset_from_event_log(path)
    return memory


@pytest.fixture
def log(tmp_path):
    return tmp_path / "events.log"


@pytest.mark.parametrize("name", ["lowdim.log", "lowdim.log.gz"])
def test_poses(data, log, name, capsys):
    log.write_bytes((data / "event_log" / name).read_bytes())  # so the name says nothing
    memory = load(log)
    expected = np.load(data / "event_log/lowdim_expected.npz")
    assert_identical(memory.state[:15], expected["states"].astype(np.float32).astype(np.float16))
    assert_identical(memory.action[:12], expected["actions"].astype(np.float32))
    assert np.flatnonzero(memory.terminal_mask[:12] == 0).tolist() == [2, 6, 11]
    assert "3 episodes (15 events)" in capsys.readouterr().err


def test_pixels(data):
    path = data / "event_log/pixels.log"
    expected = np.load(data / "event_log/pixels_expected.npz")["states"]
    assert_identical(load(path, PIXELS).state[:3], expected.astype(np.float16))
    raw = load(path, PIXELS, dtype="uint8").state[:3]
    assert_identical(raw, np.rint(expected * 255).astype(np.uint8))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_any_kind_of_png(log, mode):
    log.write_bytes(record(render(Image.new("RGB", (3, 2), (51, 51, 51)).convert(mode))))
    (episode,) = read_episodes(log)
    assert_identical(episode.states, np.full((2, 2, 3, 3, 1, 1), 0.2, np.float32))


def test_packed_floats_and_a_discrete_action(log):
    log.write_bytes(record(packed_poses()))
    batch = load(log, (1, 2, 7), 1).batch()
    assert batch.state_2.tolist() == [[list(range(7))] * 2]
    assert (batch.action.tolist(), batch.reward.tolist()) == ([1], [2])


def test_it_appends_and_stops_once_full(data):
    memory = load(data / "event_log/lowdim.log", size=16)
    memory.reset_from_event_log(data / "event_log/lowdim.log")
    assert (memory.stats[">add_episode"], memory.stats[">add"]) == (5, 19)


def test_a_reset_only_episode_is_skipped(data):
    path = data / "event_log/reset_only.log"
    assert [len(episode.rewards) for episode in read_episodes(path)] == [2, 2]


def test_a_log_cut_anywhere_keeps_its_whole_episodes(data, log):
    whole = (data / "event_log/lowdim.log").read_bytes()
    starts = [0]
    while starts[-1] < len(whole):
        starts.append(starts[-1] + 4 + struct.unpack_from("<i", whole, starts[-1])[0])
    for cut in sorted(set(range(len(whole))) - set(starts)):
        log.write_bytes(whole[:cut])
        kept = sum(start < cut for start in starts[1:])
        memory = ReplayMemory(50, POSES, 2)
        with pytest.raises(ValueError, match=f"byte {starts[kept]}: the log is cut short"):
            memory.reset_from_event_log(log)
        assert memory.size() == [0, 3, 7][kept]


@pytest.mark.parametrize("name", ["lowdim.log.gz", "lowdim.log", "pixels.log"])
def test_a_flipped_byte_raises_nothing_but_value_error(data, log, name):
    whole = (data / "event_log" / name).read_bytes()
    refused = 0
    for place in range(0, len(whole), 3):
        log.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            list(read_episodes(log))
        except ValueError:
            refused += 1
    assert refused > 100


def test_gzip_members_may_be_concatenated(log):
    log.write_bytes(gzip.compress(record(packed_poses())) * 2)
    assert len(list(read_episodes(log))) == 2


def test_a_plain_log_that_starts_like_gzip(log):
    spare = 0x088B1F + 4 - len(record(packed_poses()))
    log.write_bytes(record(packed_poses(), padding=field(9, bytes(spare - 4))))
    assert log.read_bytes()[:3] == gzip.compress(b"")[:3]
    assert len(list(read_episodes(log))) == 1


def test_a_gzipped_log_that_starts_like_a_plain_one(log):
    log.write_bytes(gzip.compress(record(packed_poses()), mtime=0x0A))
    assert len(list(read_episodes(log))) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (struct.pack("<i", -1), "not an event log"),
        (b"episode,reward\n1,2\n", "not an event log"),
        (record(packed_poses(6)), "event 0: a pose has 6 values"),
        (record(render(Image.new("RGB", (9, 9)))), "a render is 9 by 9, expected 2 by 3"),
        (record(field(3, b"\x08\x02\x10\x03" + field(3, b"junk"))), "not a whole PNG"),
        (record(field(3, b"\x08\xff\x3f\x10\xff\x3f"), steps=9), "limit of 1,073,741,824 values"),
    ],
    ids=["negative length", "text", "short pose", "wrong size", "no png", "absurd size"],
)
def test_bad_content(log, content, message):
    log.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_episodes(log))


def test_a_log_of_other_shapes_is_refused(data):
    with pytest.raises(ValueError, match=r"shape \(2, 2, 7\), expected \(3, 2, 2, 7\)"):
        load(data / "event_log/lowdim.log", (3, 2, 2, 7))
    with pytest.raises(ValueError, match=r"byte 0: step 0: action has shape \(2,\)"):
        load(data / "event_log/lowdim.log", action_dim=3)


def test_a_missing_extra_gives_the_install_command(data, monkeypatch):
    monkeypatch.delitem(sys.modules, "replaymem.formats.event_log")
    monkeypatch.setitem(sys.modules, "PIL.PngImagePlugin", None)
    with pytest.raises(ImportError, match="pip install protobuf Pillow"):
        load(data / "event_log/lowdim.log")


def test_a_protobuf_that_would_crash_is_refused():
    source = """
        import google.protobuf
        google.protobuf.__version__ = "4.24.4"
        try:
            import replaymem.formats.event_log
        except ImportError as error:
            print(error)
    """
    assert "pip install 'protobuf>=4.25'" in run_python(source)
