"""`update`, `extend`, `priority=` and `summed=`, beyond what the state machine covers."""

import pickle
import threading

import numpy as np
import pytest

from replaymem import Field, Replay, ReplayBuffer

from ..support.helpers import assert_identical, scalar_buffer, walk

EXTRAS = {"cost": Field((), "float32"), "state": (Field((2,), "uint8"), Field((), "int8"))}


def built(**options):
    buffer = scalar_buffer(3, extras=EXTRAS, **options)
    extras = {"cost": [1, 2, 3, 4], "state": (np.ones((4, 2)), [1] * 4)}
    buffer.add_episode(range(5), range(4), range(4), extras=extras)
    return buffer


def test_an_update_writes_only_what_it_names_and_the_last_entry_wins():
    buffer = built()
    assert buffer.update([[0, 1], [2, 1]], extras={"state": (None, [[5, 6], [7, 8]])}) == 3
    assert buffer.update(3, reward=-1) == 1
    steps = buffer.take([1, 2, 3]).map(np.ndarray.tolist)
    assert steps.extras == {"cost": [2, 3, 4], "state": ([[1, 1]] * 3, [8, 7, 1])}
    assert (steps.reward, buffer.stats()["stale_updates"]) == ([1, 2, -1], 1)


STEPS = {"obs": [0, 1], "action": [0, 1], "reward": [0, 1], "next_obs": [1, 2]}
STEPS |= {"terminated": [0, 0], "extras": {"cost": [1, 2], "state": (np.ones((2, 2)), [1, 2])}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.update([1, 4], reward=[9, 9]), "4, which was never issued"),
        (lambda b: b.update([-1, 1, -2], reward=[9, 9, 9]), "-2, which was never issued"),
        (lambda b: b.update([1, 2], reward=9), r"reward has shape \(\), expected \(2,\)"),
        (lambda b: b.update([[1, 2]], reward=[[9, np.nan]]), "finite, got nan at index 0, 1"),
        (lambda b: b.update([1], reward=[9], extras={"costs": [1]}), "unknown key 'costs'"),
        (lambda b: b.update([1], extras={"cost": None}), "must be"),
        (lambda b: b.update([1], extras={"state": ([[1, 300]], None)}), "uint8 cannot hold"),
        (lambda b: b.update([1], extras=[1]), "must be a dict"),
        (lambda b: b.extend(**STEPS | {"reward": 0}), r"expected \(steps,\)"),
        (lambda b: b.extend(**STEPS | {"next_obs": [1]}), "next_obs has shape"),
        (lambda b: b.extend(**STEPS | {"terminated": True}), "terminated has shape"),
        (lambda b: b.extend(**STEPS, env=1), "env must be at most 0"),
        (lambda b: b.extend(**STEPS, priority=[1, -1]), "not negative, got -1.0 at index 1"),
        (lambda b: b.extend(**STEPS, priority=[1]), "priority has shape"),
        (lambda b: b.extend(**STEPS, priority=1e300), "to the power alpha"),
        (lambda b: b.add(0, 0, 0, 0, False, priority=[1]), "priority has shape"),
        (lambda b: b.add(0, 0, 0, 0, False, priority=np.nan), "priority must be finite"),
        (lambda b: b.add_episode([0, 1], [0], [0], priority="high"), "priority must be numbers"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(call, message):
    buffer = built(alpha=1)
    before = pickle.dumps(buffer)
    with pytest.raises(ValueError, match=message):
        call(buffer)
    assert pickle.dumps(buffer) == before


def test_a_priority_needs_alpha_and_no_step_is_no_error():
    with pytest.raises(ValueError, match="build it with alpha="):
        scalar_buffer().add(0, 0, 0, 0, False, priority=1)
    assert_identical(scalar_buffer().extend([], [], [], [], []), np.zeros(0, np.int64))


@pytest.mark.parametrize(
    ("summed", "message"),
    [("cost", "a list of names"), (["costs"], "the extras are"), (["state"], "not a float")],
)
def test_only_float_extras_can_be_summed(summed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        built(summed=summed)


def test_a_sum_that_its_dtype_cannot_hold_is_refused():
    buffer = scalar_buffer(extras={"cost": Field((), "float16")}, summed=["cost"])
    buffer.add_episode([0, 1, 2], [0, 0], [0, 0], extras={"cost": [60_000, 60_000]})
    with pytest.raises(ValueError, match=r"sum of extras\['cost'\] is too large for float16"):
        buffer.get([0, 1], n_step=2)
    with pytest.raises(ValueError, match="sum of an extra is too large for float16"):
        Replay.get(buffer, [0, 1], n_step=2)
    assert buffer.get([0], n_step=2, gamma=0).extras["cost"] == [60_000]


def test_summed_extras_follow_the_reward_and_are_stored_as_they_came():
    buffer = pickle.loads(pickle.dumps(built(summed=["cost"])))
    batch = buffer.get([1, 2, 3], n_step=2, gamma=0.5)
    assert (batch.extras["cost"].tolist(), batch.steps.tolist()) == ([3.5, 5, 4], [2, 2, 1])
    assert buffer.take([1, 2, 3]).extras["cost"].tolist() == [2, 3, 4]
    assert buffer.summed == ("cost",)


@pytest.mark.linux
def test_extending_a_directory_takes_no_more_of_the_disk_than_adding(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2004, 9999), np.uint8)
    obs = np.lib.stride_tricks.sliding_window_view(frames, 4, 0).swapaxes(1, 2)
    fields, zeros = (Field((4, 9999), "uint8"), Field((), "int8")), np.zeros(2000)
    with ReplayBuffer(9999, *fields, frame_stack=4, directory=tmp_path) as buffer:
        buffer.extend(obs[:-1], zeros, zeros, obs[1:], zeros)
        assert_identical(buffer.take(1999).next_obs, obs[-1])
    assert (tmp_path / "ring").stat().st_blocks * 512 < 1.6 * frames.nbytes


@pytest.mark.linux
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("length", [7, 6000])
def test_nor_does_a_run_that_laps_the_ring(tmp_path, compress, length):
    frames = np.random.default_rng(0).integers(0, 256, (6004, 7056), np.uint8)
    obs = np.lib.stride_tricks.sliding_window_view(frames, 4, 0).swapaxes(1, 2)
    fields, zeros = (Field((4, 7056), "uint8"), Field((), "int8")), np.zeros(6000)
    steps, taken = (obs[:-1], zeros, zeros, obs[1:], np.arange(6000) % length == 1), []
    for folder in [tmp_path / "add", tmp_path / "extend"]:
        options = {"frame_stack": 4, "compress": compress, "directory": folder}
        with ReplayBuffer(2000, *fields, **options) as buffer:
            for _ in range(1 if compress else 2):  # the second time, it is full at the start
                if folder.name == "extend":
                    buffer.extend(*steps)
                for step in zip(*steps, strict=True) if folder.name == "add" else []:
                    buffer.add(*step)
            assert_identical(buffer.take(buffer.ids()[::99]).obs, obs[4000:-1:99])
        taken.append((folder / "ring").stat().st_blocks)
    assert taken[1] < 1.3 * taken[0]


@pytest.mark.parametrize("read", ["sample", "sample_sequences", "sample_windows"])
def test_a_reader_outside_the_lock_never_sees_half_an_update(read):
    wide = Field((20_000,), "int32")
    buffer = scalar_buffer(16, extras={"a": wide, "b": wide})
    zeros = np.zeros((16, 20_000), np.int32)
    buffer.add_episode(range(17), range(16), np.zeros(16), extras={"a": zeros, "b": zeros})
    stop = threading.Event()

    def write():
        while not stop.is_set():
            values = zeros + buffer.take(0, ["reward"]).reward.astype(np.int32) + 1
            buffer.update(range(16), reward=values[:, 0], extras={"a": values, "b": values})

    (writer := threading.Thread(target=write)).start()
    try:
        seen = set()
        while len(seen) < 150:
            batch = getattr(buffer, read)(16, 1)
            ends = [batch.extras[key][..., end] for key in "ab" for end in [0, -1]]
            assert (np.stack(ends) == batch.reward).all()
            seen.add(batch.reward.max())
    finally:
        stop.set()
        writer.join()


def test_an_update_waits_for_a_pause_to_end():
    buffer = scalar_buffer()
    walk(buffer, [0, 1])
    writer = threading.Thread(target=lambda: buffer.update([0], reward=[5]))
    with buffer.paused():
        writer.start()
        writer.join(0.1)
        assert buffer.take(0).reward == 0
    writer.join()
    assert buffer.take(0).reward == 5
