"""The options that take a part of any layout, or change its images."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from replaymem import Jpeg, datasets
from replaymem.datasets import filling, steps
from replaymem.datasets.readers.images import Images

from . import layouts
from .layouts import expected, flat, loaded, play, write_npz
from .writers import WITHOUT_FINALS, WRITERS


@pytest.fixture(autouse=True)
def _tiny_blocks(monkeypatch):
    monkeypatch.setattr(steps, "_BLOCK_ROWS", 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source"


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, "u1")


def test_episodes_are_numbered_in_the_order_of_the_file(any_layout, path):
    WRITERS[any_layout](path, play())
    if any_layout.startswith("sb3"):
        with pytest.raises(ValueError, match="episodes does not apply"):
            datasets.load(path, episodes=[0])
        return
    buffer = datasets.load(path, last="repeat", episodes=np.array([4, 0, 2, 0]))
    wanted = expected(play()[::2], any_layout not in WITHOUT_FINALS, "repeat")
    assert (loaded(buffer, "joints"), buffer.capacity) == (wanted, 9)


@pytest.mark.parametrize("capacity", range(1, 9))
def test_the_frames_of_evicted_rows_are_not_decoded(capacity):
    frames, decoded = noise(11, 16, 16, 3), []
    images = Images(frames.shape, range, lambda row: decoded.append(row) or frames[row])
    rows = flat(play())
    options = {"terminated": rows["terminals"], "truncated": rows["timeouts"], "capacity": capacity}
    plain, lazy = (datasets.from_arrays(a, rows["actions"], **options) for a in [frames, images])
    assert loaded(lazy) == loaded(plain)
    assert sorted(decoded) == list(range(8 - capacity, 11))


def test_chosen_episodes_end_as_they_do_in_the_whole_file(path):
    episodes = play([50, 2, 50, 50], [0, 1, 0, 0])
    arrays = flat(episodes, finals=False) | {"row": np.arange(152)}
    arrays["terminals"] |= arrays.pop("timeouts")
    buffer = datasets.load(write_npz(path, arrays), episodes=[1, 2])
    assert loaded(buffer) == expected(episodes[1:3], finals=False)
    assert buffer.take(buffer.ids()).extras["row"].tolist() == list(range(50, 101))

    episodes = play(terminated=[0] * 5)
    write_npz(path, layouts.ogbench(episodes))
    assert loaded(datasets.load(path, episodes=[2])) == loaded(datasets.load(path))[4:8]

    options = {"obs": [0, 1, 2, 3, 4], "action": [0] * 4, "terminated": [0, 1, 0, 0]}
    assert datasets.from_arrays(**options, episodes=[1]).take([0, 1]).next_obs.tolist() == [3, 4]
    assert datasets.from_arrays(**options, episodes=[0]).take([0, 1]).next_obs.tolist() == [1, 1]


def test_keys_choose_among_observations_and_among_extras():
    column = np.arange(3)
    obs = {"arm": column, "eyes": {"left": column + 1, "right": column + 2}}

    def kept(*keys):
        extras = {"a": column, "b": {"c": column}}
        fields = datasets.from_arrays(
            obs, column, None, None, None, obs, extras=extras, keys=keys
        ).fields
        return [list(fields["obs"]), list(fields["obs"].get("eyes", [])), list(fields["extras"])]

    assert kept("eyes") == [["eyes"], ["left", "right"], ["a", "b"]]
    assert kept("eyes/right", "arm", "action") == [["arm", "eyes"], ["right"], ["a", "b"]]
    assert kept("b") == [["arm", "eyes"], ["left", "right"], ["b"]]
    with pytest.raises(
        ValueError, match="no key 'eye', only 'arm', 'eyes/left', 'eyes/right', 'a'"
    ):
        kept("eye")


@pytest.mark.parametrize("words", [np.array(["là"] * 11), np.array(["là".encode()] * 11)])
def test_a_files_text_is_kept_if_it_is_named(words, path):
    write_npz(path, flat(play()) | {"words": words})
    with pytest.warns(UserWarning, match="to keep the text of 'words', name it in keys="):
        assert not datasets.load(path).fields["extras"]
    assert datasets.load(path, keys="words", episodes=[2]).take([3]).extras["words"][0] == "là"


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((40, 60, 3), 1), ((40, 60), 1), ((40, 60, 4), 1), ((9, 40, 60), 2), ((2, 40, 60, 3), 2)],
)
def test_images_are_resized_as_pillow_does(shape, axis):
    frames, others = noise(6, *shape), {"ram": noise(6, 4, 128), "map": np.ones((6, 40, 60))}
    buffer = datasets.from_arrays({"eye": frames} | others, [0] * 5, resize=(10, 20))
    planes = np.moveaxis(frames, [axis, axis + 1], [-2, -1])
    small = [
        Image.fromarray(p).resize((20, 10), Image.BILINEAR) for p in planes.reshape(-1, 40, 60)
    ]
    wanted = np.moveaxis(
        np.reshape(small, (*planes.shape[:-2], 10, 20)), [-2, -1], [axis, axis + 1]
    )
    rows, wanted = buffer.take(buffer.ids()), {"eye": wanted} | others
    np.testing.assert_equal(rows.obs, {key: array[:-1] for key, array in wanted.items()})
    np.testing.assert_equal(rows.next_obs, {key: array[1:] for key, array in wanted.items()})


def test_resizing_averages_stripes_and_keeps_episodes_whole():
    stripes = np.uint8(np.arange(96) % 2 * 250 + np.arange(5)[:, None, None]).repeat(96, 1)
    buffer = datasets.from_arrays(stripes[:-1], [0] * 4, next_obs=stripes[1:], resize=(32, 32))
    assert abs(buffer.take([0]).obs[:, :, 1:-1] - 125.0).max() < 15
    assert buffer.episodes().length.tolist() == [4]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"episodes": [5]}, ValueError, "has no episode 5; it has 5, from 0 to 4"),
        ({"episodes": []}, ValueError, "at least one episode"),
        ({"episodes": [-1]}, ValueError, "each of episodes"),
        ({"episodes": 3}, TypeError, "episodes must be a list"),
        ({"keys": []}, TypeError, "keys must be a list"),
        ({"resize": 224}, TypeError, r"resize must be \(height, width\)"),
        ({"resize": (0, 9)}, ValueError, "each side of resize"),
    ],
)
def test_a_bad_option_is_named(options, error, cause, path):
    with pytest.raises(error, match=cause):
        datasets.load(write_npz(path, flat(play())), **options)


@pytest.mark.parametrize("options", [{"resize": (9, 9)}, {"store": Jpeg()}])
def test_an_option_for_images_warns_where_there_are_none(options):
    with pytest.warns(UserWarning, match="has no images of uint8"):
        datasets.from_arrays(np.ones((2, 20, 20, 3)), [0], **options)


@pytest.mark.parametrize(("module", "is_shown"), [("ipykernel.iostream", True), ("_io", False)])
def test_progress_shows_in_a_notebook_and_not_in_a_log(module, is_shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("Stream", (io.StringIO,), {"__module__": module})())
    with filling.progress("Loading") as bar:
        assert bar.disable != is_shown
