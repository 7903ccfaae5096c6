"""Images that are stored as JPEG. The state machine and the kills have such fields too."""

import collections
import copy
import json
import os
import pickle
import sys
import threading
import types
import warnings
import zipfile

import gymnasium
import numpy as np
import pytest
import simplejpeg

import replaymem as rm
from replaymem import Field, Jpeg, ReplayBuffer
from replaymem._core.export import contents
from replaymem.cli import main

from ..support.jpeg import picture, through_jpeg

SHAPE, ACTION = (48, 40, 3), Field((), "int64")
PLACES = [{}, pytest.param({"shared": True}, marks=pytest.mark.linux)]


def image(shape=SHAPE, quality=90):
    return Field(shape, "uint8", Jpeg(quality))


def film(count, shape=SHAPE):
    return np.stack([picture(shape, number) for number in range(count)])


def seen(frames, quality=90):
    return np.stack([through_jpeg(frame, quality) for frame in frames])


def holding(frames, capacity=20, **options):
    buffer = ReplayBuffer(capacity, image(frames.shape[1:]), ACTION, **options)
    buffer.add_episode(frames, np.arange(len(frames) - 1), np.zeros(len(frames) - 1))
    return buffer


def states_in(buffer):
    rows = buffer.take(np.sort(buffer.ids()))
    return np.concatenate([rows.obs, rows.next_obs[-1:]])


@pytest.fixture
def calls(monkeypatch):
    """The threads that have called each of the library's functions, an entry a call."""
    threads = collections.defaultdict(list)
    for name in ["encode", "decode"]:
        real = getattr(simplejpeg, f"{name}_jpeg")

        def counted(*arguments, name=name, real=real, **options):
            threads[name].append(threading.current_thread())
            return real(*arguments, **options)

        monkeypatch.setattr(simplejpeg, f"{name}_jpeg", counted)
    return threads


@pytest.fixture
def three_threads():
    before = rm.set_threads(3)
    yield
    rm.set_threads(before)


@pytest.mark.parametrize(("depth", "axis"), [(1, 0), (2, 0), (4, -1), (3, -1)])
@pytest.mark.parametrize(
    "shape", [(41, 50), (1, 41, 50), (41, 50, 1), (41, 50, 3), (3, 41, 50), (1, 3, 41, 50)]
)
def test_every_layout_gives_what_the_library_does_and_encodes_a_frame_once(
    shape, depth, axis, calls
):
    frames = film(depth + 6, shape)
    decoded = seen(frames)
    assert 0 < np.abs(decoded - frames.astype(int)).mean() < 12
    given, wanted = (
        np.stack([np.concatenate(each[n : n + depth], axis) for n in range(7)])
        for each in [frames, decoded]
    )
    calls.clear()
    buffer = ReplayBuffer(9, image(given.shape[1:]), ACTION, frame_stack=depth, stack_axis=axis)
    buffer.add(given[0], 0, 0, given[1], False)
    buffer.add_vector(given[1:2], [0], [0], given[2:3], [False], [False])
    buffer.extend(given[2:5], [0] * 3, [0] * 3, given[3:6], [False] * 3)
    buffer.add(given[5], 0, 0, given[6], True)
    assert len(calls["encode"]) == buffer._engine.usage()[1]["frames_0"] == len(frames)
    assert buffer.locate(buffer.ids()).step.tolist() == list(range(6))
    assert np.array_equal(states_in(buffer), wanted)
    assert len(calls["decode"]) == len(frames)
    out = buffer.sample(5)
    obs = out.obs
    assert buffer.sample(5, out=out).obs is obs
    assert np.array_equal(obs, wanted[out.ids])


def test_only_the_fields_that_are_asked_for_are_decoded(calls):
    frames = film(4)
    buffer = ReplayBuffer(9, {"a": image(), "b": image()}, ACTION)
    buffer.add_episode({"a": frames, "b": frames[::-1]}, [0] * 3, [0] * 3)
    buffer.take([0, 1], ["action"])
    assert not calls["decode"]
    batch = buffer.take([0, 1, 0, 1], [("obs", "b")])
    assert len(calls["decode"]) == 2
    assert np.array_equal(batch.obs["b"], seen(frames[[3, 2, 3, 2]]))


def test_frames_that_differ_only_in_what_jpeg_loses_are_still_different():
    flat = np.full(SHAPE, 100, np.uint8)
    nearly = flat.copy()
    nearly[0, 0, 0] += 1
    assert np.array_equal(*seen([flat, nearly]))
    buffer = ReplayBuffer(9, image(), ACTION)
    for obs in [flat, nearly, flat]:
        buffer.add(obs, 0, 0, flat, False)
    assert buffer.locate(buffer.ids()).episode.tolist() == [0, 1, 1]


@pytest.mark.linux
def test_another_handle_goes_on_with_an_episode_and_a_reopened_directory_is_whole(tmp_path):
    frames = film(4)
    with ReplayBuffer(9, image(), ACTION, directory=tmp_path) as buffer:
        with ReplayBuffer.attach(buffer.handle()) as other:
            for step, writer in enumerate([buffer, other, buffer]):
                writer.add(frames[step], 0, 0, frames[step + 1], False)
        handle = buffer.handle()
    with ReplayBuffer.attach(handle) as buffer:
        assert buffer.locate(buffer.ids()).step.tolist() == [0, 1, 2]
        assert np.array_equal(states_in(buffer), seen(frames))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("shape", [(2, 2), (64, 64), (3, 16, 16), (90, 90, 3)])
def test_noise_is_stored_and_is_exact_where_jpeg_would_be_larger(shape, place):
    frames = np.random.default_rng(0).integers(0, 2, (41, *shape), np.uint8) * 255
    with ReplayBuffer(30, image(shape, 100), ACTION, **place) as buffer:
        buffer.extend(frames[:-1], [0] * 40, [0] * 40, frames[1:], [False] * 40)
        found = states_in(pickle.loads(pickle.dumps(buffer)))
    assert np.array_equal(found, seen(frames[10:], 100))
    assert np.array_equal(found, frames[10:]) == (shape != (90, 90, 3))


def test_a_row_takes_little_more_than_its_jpeg():
    frames = film(41, (224, 224, 3))
    sizes = [len(simplejpeg.encode_jpeg(frame, 90, "RGB", "420")) for frame in frames]
    assert sum(sizes) < holding(frames, 40).nbytes < 1.04 * sum(sizes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ReplayBuffer(1_000_000, image((480, 640, 3)), ACTION)  # 920 GB, if it were not compressed


@pytest.mark.parametrize("changes", [{}, {"capacity": 3}, {"compress": True, "alpha": 0.5}])
def test_files_and_copies_neither_decode_nor_encode(changes, tmp_path, calls):
    frames = film(30, (300, 300, 3))  # so that the dropped rows span several blocks
    stacks = np.concatenate([frames[:-1], frames[1:]], -1)
    wanted = np.concatenate([(decoded := seen(frames))[:-1], decoded[1:]], -1)
    buffer = holding(stacks, 28, frame_stack=2, stack_axis=-1)
    calls.clear()
    buffer.save(tmp_path / "saved.npz")
    loaded = ReplayBuffer.load(tmp_path / "saved.npz", **changes)
    copied = copy.deepcopy(pickle.loads(pickle.dumps(loaded)))
    assert not calls
    assert np.array_equal(states_in(copied), wanted[-len(copied) - 1 :])


@pytest.mark.parametrize(
    "wrap",
    [lambda b: b, lambda b: b.view(b.episodes().id), lambda b: rm.Mixture([b, holding(film(2))])],
    ids=["buffer", "view", "mixture"],
)
def test_extend_from_an_equal_field_neither_decodes_nor_encodes(wrap, calls):
    source = wrap(holding(frames := film(9)))
    target = ReplayBuffer(20, image(), ACTION)
    calls.clear()
    target.extend_from(source)
    assert not calls
    longest = target.view([target.episodes().id[target.episodes().length.argmax()]])
    assert np.array_equal(states_in(longest), seen(frames))


def test_extend_from_other_fields_goes_by_their_pixels(calls):
    frames = film(4)
    obs = {"same": image(), "plain": Field(SHAPE, "uint8"), "other": image(), "back": image()}
    source = ReplayBuffer(9, obs, ACTION)
    source.add_episode(dict.fromkeys(obs, frames), [0] * 3, [0] * 3)
    obs |= {"plain": image(), "other": image(quality=50), "back": Field(SHAPE, "uint8")}
    target = ReplayBuffer(9, obs, ACTION)
    calls.clear()
    target.extend_from(source)
    assert len(calls["encode"]) == 2 * 4
    for key, found in target.take(target.ids()).next_obs.items():
        once = seen(frames[1:])
        assert np.array_equal(found, seen(once, 50) if key == "other" else once), key
    assert len(target.episodes()) == 1


def test_extend_from_decodes_frames_that_are_stacked_otherwise():
    frames = film(4, (3, 40, 40))
    target = ReplayBuffer(9, image((3, 40, 40)), ACTION, frame_stack=3)
    target.extend_from(holding(frames))
    assert np.array_equal(states_in(target), [seen(stack) for stack in seen(frames)])


def test_hindsight_takes_images_for_goals():
    frames = film(5)
    buffer = ReplayBuffer(9, {"achieved_goal": image(), "desired_goal": image()}, ACTION)
    obs = {"achieved_goal": frames, "desired_goal": frames[[0] * 5]}
    buffer.add_episode(obs, [0] * 4, [0] * 4)
    options = {"terminated_fn": None, "strategy": "final", "share": 1}
    batch = rm.hindsight(buffer, 6, lambda achieved, _: np.zeros(len(achieved)), **options)
    assert (batch.obs["desired_goal"] == seen(frames[-1:])).all()


@pytest.mark.usefixtures("three_threads")
def test_large_calls_use_threads_that_end_with_them_but_not_in_a_loaders_worker(monkeypatch):
    frames, threads, barrier = film(13, (224, 224, 3)), set(), None
    wanted, running = seen(frames), threading.active_count()
    for name in ["encode_jpeg", "decode_jpeg"]:

        def meeting(*arguments, real=getattr(simplejpeg, name), **options):  # noqa: B008
            if threading.current_thread() not in threads:
                threads.add(threading.current_thread())
                barrier.wait(60)
            return real(*arguments, **options)

        monkeypatch.setattr(simplejpeg, name, meeting)
    barrier = threading.Barrier(3)
    buffer = holding(frames)
    threads.clear()
    assert np.array_equal(states_in(buffer), wanted)
    assert (len(threads), threading.active_count()) == (3, running)
    in_a_worker = types.SimpleNamespace(get_worker_info=object)
    monkeypatch.setitem(sys.modules, "torch.utils.data", in_a_worker)
    monkeypatch.setattr(threading, "Thread", None)
    barrier = threading.Barrier(1)
    assert np.array_equal(states_in(buffer), wanted)


@pytest.mark.posix
@pytest.mark.usefixtures("three_threads")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_decodes():
    wanted = states_in(buffer := holding(film(13, (224, 224, 3))))
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(states_in(buffer), wanted) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def jpeg_of(shape):
    return simplejpeg.encode_jpeg(np.zeros(shape, np.uint8), colorspace="RGB")


HUGE = jpeg_of(SHAPE).replace(b"\x08\x00\x30\x00\x28", b"\x08\xff\xdc\xff\xdc")


@pytest.mark.parametrize(
    "stored",
    [
        jpeg_of((40, 48, 3)),
        jpeg_of((8, 8, 3)),
        jpeg_of((64, 64, 3)),
        HUGE,
        jpeg_of(SHAPE)[:-20],
        b"x",
    ],
    ids=["turned", "smaller", "larger", "huge", "cut", "other"],
)
def test_a_damaged_frame_is_named_when_it_is_read(stored):
    def spoil(export):
        (block,) = export.added
        whole = block["packed_0"][: -int(block["sizes_0"][-1])].tobytes() + bytes(16) + stored
        block["sizes_0"][-1] = 16 + len(stored)
        export.added = iter([block | {"packed_0": np.frombuffer(whole, np.uint8)}])
        damaged._import(export)

    damaged = ReplayBuffer(20, image(), ACTION)
    holding(frames := film(3))._export(spoil)
    assert np.array_equal(damaged.take([0]).next_obs, seen(frames[1:2]))
    with pytest.raises(ValueError, match="a JPEG frame of obs is damaged"):
        damaged.take([1])


@pytest.mark.parametrize(("member", "value"), [("sizes_0", 16), ("sizes_0", 5777), ("ages_0", 1)])
def test_an_impossible_frame_is_refused_as_it_is_loaded(member, value):
    def spoil(export):
        (block,) = export.added
        block[member][1] = value
        export.added = iter([block])
        ReplayBuffer(20, image(), ACTION)._import(export)

    with pytest.raises(ValueError, match="impossible size or age"):
        holding(film(9))._export(spoil)


@pytest.mark.usefixtures("three_threads")
def test_damage_that_any_thread_meets_is_raised():
    buffer = holding(film(13, (224, 224, 3)))
    contents.pool_bytes(buffer._engine, "chunks_0")[1][-60_000:] = 0xFF
    with pytest.raises(ValueError, match="a JPEG frame of obs is damaged"):
        states_in(buffer)


def test_a_stored_checkpoint_opens_and_needs_jpeg(data, capsys, tmp_path):
    path = data / "jpeg_format_2.npz"
    buffer = ReplayBuffer.load(path)
    assert buffer.fields["obs"] == image((32, 32, 3), 80)
    ramps = [np.indices((32, 32, 3)).sum(0) * n for n in [1, 2, 3]]
    assert np.abs(states_in(buffer) - np.array(ramps)).max() < 8
    buffer.save(tmp_path / "saved.npz")
    with zipfile.ZipFile(tmp_path / "saved.npz") as saved:
        assert json.loads(saved.read("manifest.json"))["needs"] == ["jpeg"]
    main(["inspect", str(path)])
    assert "stored as jpeg of quality 80" in capsys.readouterr().out


def test_for_env_stores_only_images_so():
    box = gymnasium.spaces.Box
    spaces = {"camera": box(0, 255, SHAPE, np.uint8), "grid": box(0, 9, (7, 7, 3), np.uint8)}
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Dict(spaces | {"depth": box(0, 1, (48, 40))})
    env.action_space = gymnasium.spaces.Discrete(2)
    obs = ReplayBuffer.for_env(env, 9, store=Jpeg(70)).fields["obs"]
    stores = {key: field.store for key, field in obs.items()}
    assert stores == {"camera": Jpeg(70), "grid": np.uint8, "depth": np.float32}


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Jpeg(0), "quality must be"),
        (lambda: Jpeg(101), "quality must be"),
        (lambda: Field(SHAPE, "float32", Jpeg()), "cannot store float32 as JPEG"),
        (lambda: ReplayBuffer(9, image((4, 84, 84)), ACTION), "give a stack its frame_stack"),
        (lambda: ReplayBuffer(9, image((84, 84, 4)), ACTION), "obs has frames of shape"),
        (lambda: ReplayBuffer(9, image((84,)), ACTION), "obs has frames of shape"),
        (lambda: ReplayBuffer(9, image((0, 84)), ACTION), "obs has frames of shape"),
        (lambda: ReplayBuffer(9, image((70_000, 8)), ACTION), "obs has frames of shape"),
        (lambda: ReplayBuffer(9, ACTION, image()), "action is stored as JPEG, which only obs"),
        (lambda: ReplayBuffer(9, ACTION, ACTION, extras={"obs": image()}), "extras.*only obs"),
        (lambda: holding(film(2)).add(film(1), 0, 0, film(1), False), "obs has shape"),
    ],
)
def test_what_cannot_be_a_jpeg_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match="Storing obs as JPEG needs simplejpeg: pip install"):
        ReplayBuffer(9, image(), ACTION)
