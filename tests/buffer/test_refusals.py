"""A refused call names the field, what came and what was expected, and changes nothing."""

import dataclasses
import pickle
import sys

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

from ..support.buffer_model import stack
from ..support.helpers import scalar_buffer, walk

STEP = {
    "obs": {"image": np.zeros((84, 84, 3), np.uint8), "pose": (np.zeros(2, np.float32),)},
    "action": 1,
    "reward": 1.0,
    "next_obs": {"image": np.zeros((84, 84, 3), np.uint8), "pose": (np.zeros(2, np.float32),)},
    "terminated": False,
    "truncated": False,
    "extras": {"value": 0.5},
}


def obs_with(**changes):
    return {**STEP["obs"], **changes}


def holding_itself():
    array = np.empty((), object)
    array[()] = array
    return array


def image_with(value):
    image = np.zeros((84, 84, 3), type(value))
    image[80, 3, 1] = value
    return obs_with(image=image)


@pytest.fixture
def buffer():
    """A buffer that the test must leave as it found it, with its chain still open."""
    buffer = ReplayBuffer(
        4,
        {"image": Field((84, 84, 3), "uint8"), "pose": (Field(2, "float32", "float16"),)},
        Field((), "int64"),
        extras={"value": Field((), "float32")},
        num_envs=2,
        alpha=2,
    )
    for _ in range(6):
        buffer.add(**STEP)
    before = pickle.dumps(buffer)
    yield buffer
    assert pickle.dumps(buffer) == before
    buffer.add(**STEP)
    assert buffer.get([5], n_step=2, gamma=1).reward == 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("obs", obs_with(image=np.zeros((3, 84, 84), np.uint8)),
         r"obs\['image'\] has shape \(3, 84, 84\), expected \(84, 84, 3\)"),
        ("obs", obs_with(image=0), r"has shape \(\), expected \(84, 84, 3\)"),
        ("obs", {"image": STEP["obs"]["image"]}, "obs lacks the key 'pose'"),
        ("obs", obs_with(depth=1), "obs has the unknown key 'depth'"),
        ("obs", obs_with(pose=np.zeros(2)), r"obs\['pose'\] must be a tuple of 1"),
        ("obs", None, "obs must be a dict with the keys"),
        ("next_obs", image_with(0.5), r"next_obs\['image'\] holds 0.5, which uint8 cannot hold"),
        ("next_obs", image_with(300), "holds 300, which uint8"),
        ("next_obs", image_with(-1), "holds -1, which uint8"),
        ("next_obs", obs_with(pose=(np.float32([0, 70000]),)), "holds 70000.0, which float16"),
        ("next_obs", obs_with(pose=([0, 70000],)), "holds 70000, which float16"),
        ("next_obs", obs_with(pose=([0, 1j],)), "holds 1j, which float16"),
        ("action", None, "action must be numbers, got None"),
        ("action", [1], r"action has shape \(1,\), expected \(\)"),
        ("action", 1.5, "action holds 1.5"),
        ("action", np.nan, "action holds nan"),
        ("action", 2**63, "action holds 9223372036854775808"),
        ("action", 2.0**63, "action holds"),
        ("action", -(2**63) - 1, "action holds"),
        ("action", "1", "action must be numbers"),
        ("reward", np.nan, "reward must be finite, got nan"),
        ("reward", -np.inf, "reward must be finite"),
        ("reward", 1e39, "reward holds 1e[+]39, which float32"),
        ("reward", np.ma.masked, "reward has masked values"),
        ("reward", holding_itself(), "reward must be"),
        ("reward", None, "reward must be numbers"),
        ("reward", np.ones(1), r"reward has shape \(1,\)"),
        ("terminated", 2, "terminated holds 2, which bool"),
        ("terminated", None, "terminated must be numbers"),
        ("truncated", {}, "truncated must be numbers"),
        ("extras", None, r"extras must be a dict with the keys \['value'\]"),
        ("extras", {"value": 1e39}, "float32 cannot hold"),
        ("env", 2, "env must be at most 1"),
        ("env", -1, "env must be at least 0"),
    ],
)  # fmt: skip
def test_bad_step(buffer, name, value, message):
    with pytest.raises(ValueError, match=message):
        buffer.add(**{**STEP, name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": [1, np.nan]}, "reward must be finite, got nan at index 1"),
        ({"truncated": False}, r"truncated has shape \(\), expected \(2,\)"),
        ({"envs": [0]}, r"expected \(1,\) .* envs=\[0\]"),
        ({"envs": [0, 2]}, "envs must be from 0 to 1"),
        ({"envs": [1, 1]}, "at most once"),
        ({"envs": [True, False]}, "envs must be integers"),
        ({"envs": 0}, "envs must be a list"),
    ],
)
def test_bad_vector_step(buffer, changes, message):
    with pytest.raises(ValueError, match=message):
        buffer.add_vector(**{**stack([STEP, STEP]), **changes})


@pytest.mark.parametrize(
    ("obs_rows", "reward", "message"),
    [
        (2, [1, 1], r"expected \(3, 84, 84, 3\)"),
        (3, [1, np.inf], "reward must be finite"),
        (1, [], "at least one step"),
        (3, 1, "reward has shape"),
    ],
)
def test_bad_episode(buffer, obs_rows, reward, message):
    with pytest.raises(ValueError, match=message):
        buffer.add_episode(
            stack([STEP["obs"]] * obs_rows), [0, 0], reward, extras={"value": [0, 0]}
        )


@pytest.mark.parametrize(
    ("ids", "priorities", "message"),
    [
        ([3, 4, 5], [2, np.nan, 2], "got nan for id 4"),
        ([3, 4, 5], np.float32([2, 2, -1]), "got -1.0 for id 5"),
        ([3, 0], [2, np.inf], "got inf for id 0"),
        ([3, 4], [2, 1e200], "to the power alpha"),
        ([0, 3, 6], [2, 2, 2], "6, which was never issued"),
        ([-2], [2], "never issued"),
        ([3, 4], np.ones((2, 1)), r"priorities has shape \(2, 1\), expected \(2,\)"),
        ([3.0], [2], "ids must be integers"),
        ([3], None, "priorities must be numbers"),
    ],
)
def test_bad_priorities(buffer, ids, priorities, message):
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(ids, priorities)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.get([2, 6]), ValueError, r"6, which was never issued.*range\(2, 6\)"),
        (lambda b: b.get([1]), ValueError, "1, which has been evicted"),
        (lambda b: b.get(3), ValueError, "ids has shape"),
        (lambda b: b.sample(-1), ValueError, "batch_size"),
        (lambda b: b.sample(2**40), ValueError, "batch_size"),
        (lambda b: b.sample(2.0), TypeError, "batch_size"),
        (lambda b: b.sample(2, n_step=0), ValueError, "n_step"),
        (lambda b: b.sample(2, gamma=1.01), ValueError, "gamma must be from 0 to 1"),
        (lambda b: b.sample(2, gamma=np.nan), ValueError, "gamma"),
        (lambda b: b.sample(2, gamma=None), TypeError, "gamma"),
        (lambda b: b.sample(2, beta=np.inf), ValueError, "beta"),
        (lambda b: b.sample(2, out={}), TypeError, "out must be a Transitions"),
        (lambda b: b.sample(3, out=b.get([2, 3])), ValueError, r"shape \(3, 84, 84, 3\)"),
        (lambda b: b.sample_sequences(2, 0), ValueError, "length"),
        (lambda b: b.sample_sequences(2, 2**30), ValueError, "no episode"),
        (lambda b: b.sample_sequences(2**30, 2**30, True), (MemoryError, ValueError), "big|alloc"),
        (lambda b: b.relabel(lambda batch: batch.reward * np.nan), ValueError, "finite"),
        (lambda b: b.relabel(lambda batch: 0), ValueError, r"expected \(4,\)"),
    ],
)
def test_bad_read(buffer, call, error, message):
    with pytest.raises(error, match=message):
        call(buffer)


@pytest.mark.parametrize(
    "reward",
    [None, np.zeros(2), np.zeros(4, np.float32)[::2], np.broadcast_to(np.float32(0), 2),
     np.frombuffer(bytes(8), np.float32), np.zeros(2, ">f4")],
)  # fmt: skip
def test_out_must_fit(buffer, reward):
    with pytest.raises(ValueError, match="out: reward must be a writable, contiguous float32"):
        buffer.sample(2, out=dataclasses.replace(buffer.get([2, 3]), reward=reward))


def test_the_arrays_of_out_must_be_apart(buffer):
    batch = buffer.get([2, 3])
    with pytest.raises(ValueError, match="share memory"):
        buffer.sample(2, out=dataclasses.replace(batch, next_obs=batch.obs))


@pytest.mark.parametrize("meddling", ["reward", "action"])
def test_an_argument_that_resizes_another(meddling):
    buffer = ReplayBuffer(4, Field(10**6, "uint8"), Field((), "float32"))
    obs = np.ones(10**6, np.uint8)

    class Meddler:
        def __array__(self, dtype=None, copy=None):
            obs.resize(1, refcheck=False)
            return np.array(1.0)

    step = {"action": np.array(0, np.float32), "reward": 0, meddling: Meddler()}
    with pytest.raises(ValueError, match=r"^obs"):
        buffer.add(obs, next_obs=obs.copy(), terminated=False, **step)


def test_a_stack_on_the_wrong_axis_warns():
    with pytest.warns(RuntimeWarning, match="stack_axis=-1"):
        ReplayBuffer(4, Field((84, 84, 4), "uint8"), Field((), "int8"), frame_stack=4)


def test_sampling_from_nothing_leaves_the_stream_alone():
    buffer = scalar_buffer(alpha=1)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    walk(buffer, range(3))
    before = pickle.dumps(buffer)
    with pytest.raises(ValueError, match=r"no episode .* 3 consecutive steps"):
        buffer.sample_sequences(1, 3)
    assert pickle.dumps(buffer) == before
    buffer.update_priorities([0, 1], [0, 0])
    with pytest.raises(ValueError, match="priority 0"):
        buffer.sample(1)


def test_options_that_are_off_say_so():
    buffer = scalar_buffer()
    with pytest.raises(ValueError, match="alpha="):
        buffer.update_priorities([], [])
    with pytest.raises(ValueError, match="extras has the unknown key 'value'"):
        buffer.add(np.array(0, np.float32), np.array(0), 0, 1, False, extras={"value": 1})


def test_a_large_integer_is_never_rounded_through_a_float():
    buffer = ReplayBuffer(2, Field(2, "int64"), Field((), "uint64"))
    buffer.add(np.array([1, 2], object), 2**64 - 1, 0, [2**62 + 1, 1.0], False)
    batch = buffer.get([0])
    assert (batch.next_obs.tolist(), batch.action.tolist()) == ([[2**62 + 1, 1]], [2**64 - 1])


def looped():
    fields = {}
    fields["again"] = fields
    return fields


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity"),
        ({"capacity": 1e6}, TypeError, "capacity must be an integer"),
        ({"capacity": 10**9, "frame_stack": 2}, ValueError, "frames at this capacity"),
        ({"obs": (4, 6)}, TypeError, r"obs\[0\] must be a Field"),
        ({"obs": {1: Field((), "int8")}}, TypeError, "string keys"),
        ({"obs": {}}, ValueError, "at least one Field"),
        ({"obs": looped()}, ValueError, "nested too deeply"),
        ({"obs": (Field((), "int8"),) * 257}, ValueError, "256"),
        ({"extras": Field((), "int8")}, TypeError, "extras must be a dict"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"frame_stack": 3}, ValueError, "not a multiple of frame_stack=3"),
        ({"frame_stack": 2, "stack_axis": 1}, ValueError, "first or last axis"),
        ({"frame_stack": 2, "obs": Field((), "int8")}, ValueError, "is a scalar"),
        ({"frame_stack": {"b": 2}, "obs": {"a": Field(2, "int8")}}, ValueError, r"names \['b'\]"),
        ({"frame_stack": {"b": 2}}, TypeError, r"keys \[.b.\], but obs is one array"),
        ({"stack_axis": {"b": 0}}, TypeError, "stack_axis has the keys"),
        ({"alpha": -1}, ValueError, "alpha"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_construction(changes, error, message):
    arguments = {"capacity": 4, "obs": Field((4, 6, 2), "uint8"), "action": Field((), "int8")}
    with pytest.raises(error, match=message):
        ReplayBuffer(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (((), object), TypeError),
        (((), "U3"), TypeError),
        (((), None), TypeError),
        (((-1,), "int8"), ValueError),
        (((), "int32", "float16"), ValueError),
        (((), "float32", "int32"), ValueError),
        (((), "uint16", "int8"), ValueError),
    ],
)
def test_bad_field(arguments, error):
    with pytest.raises(error, match=r"dtype|shape"):
        Field(*arguments)


def test_other_systems_refuse_sharing_by_name(monkeypatch, tmp_path):
    if sys.platform == "linux":
        monkeypatch.setattr(sys, "platform", "darwin")
    for feature, call in {
        "shared=True": lambda: scalar_buffer(shared=True),
        "directory=": lambda: scalar_buffer(directory=tmp_path / "new"),
        "ReplayBuffer.open": lambda: ReplayBuffer.open(tmp_path),
        "ReplayBuffer.attach": lambda: ReplayBuffer.attach("handle"),
    }.items():
        with pytest.raises(NotImplementedError, match=f"{feature} needs Linux: on {sys.platform}"):
            call()
    assert not list(tmp_path.iterdir())
