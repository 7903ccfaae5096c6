"""Values in the containers and dtypes that other libraries give."""

import collections
import pickle
import sys

import numpy as np
import pytest

from replaymem import Field, Mixture, PrefDB, ReplayBuffer, ReplayMemory, RunningStats, Transitions

from ..support.helpers import run_python

NUMBER = Field((), "float32")
State = collections.namedtuple("State", ["position", "speed"])


def of_states():
    buffer = ReplayBuffer(9, {"arm": State(NUMBER, NUMBER)}, NUMBER)
    buffer.add({"arm": State(1, 2)}, 0, 0, {"arm": (3, 4)}, False)
    return buffer


def test_a_named_tuple_comes_back_as_itself(tmp_path):
    (buffer := of_states()).save(tmp_path / "saved")
    batch = buffer.sample(1)
    for each in [
        batch,
        batch.map(np.copy),
        Transitions.concatenate([batch]),
        ReplayBuffer.load(tmp_path / "saved").sample(1),
        Mixture([buffer, of_states()]).get([1]),
        buffer.sample_windows(1, 1, fields=[("obs", "arm", 1)]),
    ]:
        assert type(each.obs["arm"]) is State
        assert each.obs["arm"].speed == 2
    assert buffer.fields["obs"]["arm"].speed == NUMBER


def test_its_names_outlive_its_class(tmp_path):
    of_states().save(tmp_path / "saved")
    source = f"""
        import pickle, sys, replaymem as rm
        copy = pickle.loads(pickle.dumps(rm.ReplayBuffer.load(sys.argv[1])))
        batch = pickle.loads(pickle.dumps(copy.sample(1)))
        print(batch.obs["arm"].speed, "{__name__}" in sys.modules)
        copy.save(sys.argv[1])
    """
    assert run_python(source, tmp_path / "saved") == "[2.] False\n"
    assert type(ReplayBuffer.load(tmp_path / "saved").sample(1).obs["arm"]) is State


def test_batches_pickle_though_its_class_cannot():
    local = collections.namedtuple("Local", ["speed"])
    buffer = ReplayBuffer(9, local(NUMBER), NUMBER)
    buffer.add(local(1), 0, 0, local(2), False)
    obs = pickle.loads(pickle.dumps(buffer.sample(1))).obs
    assert (isinstance(obs, local), obs.speed) == (True, 1)


def test_one_with_other_names_is_refused():
    swapped = {"arm": collections.namedtuple("State", ["speed", "position"])(2, 1)}
    with pytest.raises(ValueError, match=r"names \('speed', 'position'\), expected \('position'"):
        of_states().add(swapped, 0, 0, swapped, False)


def test_its_clips_can_be_saved_as_preferences(tmp_path):
    clips, database = of_states().sample_sequences(2, 1), PrefDB(1)
    database.append(clips[0], clips[1], 1)
    database.save(tmp_path / "saved")
    (segment,) = PrefDB.load(tmp_path / "saved").segments.values()
    assert segment["obs"]["arm"][1].tolist() == [2, 4]


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_floats_that_numpy_lacks_are_widened(extra, library, dtype):
    module = extra(library)
    values = module.asarray([0.5, -96.0, 3.0], dtype=getattr(module, dtype))
    buffer, memory = ReplayBuffer(9, NUMBER, NUMBER, alpha=1), ReplayMemory(9, (3,), 1)
    buffer.add_episode(values, [values[0], values[1]], values[:2], priority=values[2])
    buffer.update_priorities([0], values[:1])
    memory.add_episode(values, [(values[0], values[1], values)])
    (stats := RunningStats()).update(values[::2])
    batch = buffer.get([0, 1])
    assert batch.obs.tolist() == batch.action.tolist() == batch.reward.tolist() == [0.5, -96]
    assert memory.batch().state_2.tolist() == [0.5, -96, 3]
    assert (buffer.stats()["max_priority"], stats.mean) == (3, 1.75)


@pytest.mark.parametrize("where", ["requires grad", "elsewhere", "cuda", "mps"])
def test_tensors_are_taken_from_any_device(extra, where):
    torch = extra("torch")

    class Elsewhere(torch.Tensor):
        def numpy(self, *, force=False):
            if not force:
                raise TypeError("can't convert this device's tensor to numpy")
            return self.as_subclass(torch.Tensor).numpy()

        def __array__(self, *arguments, **options):
            return self.numpy()

    if where in ("cuda", "mps") and not getattr(torch, where).is_available():
        pytest.skip(f"there is no {where} device")

    def put(values):
        tensor = torch.tensor(values, device=where if where in ("cuda", "mps") else "cpu")
        if where == "elsewhere":
            return tensor.as_subclass(Elsewhere)
        return tensor.requires_grad_(tensor.is_floating_point())

    buffer = ReplayBuffer(9, NUMBER, NUMBER, extras={"x": NUMBER}, num_envs=2, alpha=1)
    one, two, no = put(1.0), put([2.0, 3.0]), put([False, False])
    buffer.add(one, one, one, one, no[0], no[0], put(1), {"x": one}, priority=one)
    buffer.add_vector(two, [one, one], two, two, no, no, put([1, 0]), {"x": two}, priority=two)
    buffer.extend(two, two, two, two, no, no, extras={"x": two}, priority=one, goes_on=no)
    buffer.add_episode(put([4.0, 5, 6]), two, two, no, {"x": two}, priority=two)
    for each in [buffer, Mixture([buffer])]:
        each.update(put([0, 1]), reward=two * 4, extras={"x": two})
        each.update_priorities(put([0, 1]), two.bfloat16() * 2)
        assert each.priorities(put([0, 1, 2])).tolist() == [4, 6, 3]
        assert each.get(put([0, 1, 2])).reward.tolist() == [8, 12, 3]
        assert each.take(put([5, 6]), mask=no).next_obs.tolist() == [5, 6]
        assert each.walk(put([5]), put([1]))[0].tolist() == [6]
    buffer.relabel(lambda batch: put(batch.obs.tolist()))
    assert buffer.get(buffer.ids()).reward.tolist() == [1, 2, 3, 2, 3, 4, 5]
    (memory := ReplayMemory(9, (2,), 2)).add_episode(two, [(two, one, two * 2)])
    assert memory.batch().state_2.tolist() == [4, 6]
    with pytest.raises(ValueError, match=r"^reward must be an array of numbers, got .*meta"):
        buffer.update([0], reward=torch.ones(1, device="meta"))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_tensordict_is_a_mapping(extra, mixed):
    torch, TensorDict = extra("torch"), extra("tensordict").TensorDict
    fields = {"arm": {"speed": NUMBER}, "goal": NUMBER}
    buffer = ReplayBuffer(999, fields, NUMBER, extras=fields, num_envs=500)
    rows, zeros = torch.arange(500.0), np.zeros(500)
    obs = TensorDict({"arm": {"speed": rows}, "goal": -rows}, [500])
    buffer.add_vector(obs, zeros, zeros, obs + 1, zeros, zeros, extras=obs)
    buffer.add(obs[7], 0, 0, obs[8], False, extras=obs[9])
    (Mixture([buffer]) if mixed else buffer).update([3, 4], extras=obs[:2].select("goal"))
    batch = buffer.get([4, 500])
    assert batch.next_obs["arm"]["speed"].tolist() == [5, 8]
    assert batch.extras["goal"].tolist() == [-1, -9]
    with pytest.raises(ValueError, match=r"^obs lacks the key 'arm'; expected \['arm', 'goal'\]$"):
        buffer.add_vector(obs.select("goal"), zeros, zeros, obs, zeros, zeros, extras=obs)
    with pytest.raises(ValueError, match=r"^action must be numbers, got a mapping of \['arm', 'go"):
        buffer.add_vector(obs, obs, zeros, obs, zeros, zeros, extras=obs)


class Talkative:
    def __array__(self, *arguments, **options):
        raise TypeError("no " * 9999)


MANY = {f"key {n} " * 9: NUMBER for n in range(250)}


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.add({str(n) * 999: 0 for n in range(999)}, 0, 0, {}, False),
        lambda buffer: buffer.add(0, 0, 0, 0, False),
        lambda buffer: buffer.add({}, 0, Talkative(), {}, False),
        lambda buffer: buffer.add_vector({}, 0, 0, {}, 0, 0, envs=range(900)),
        lambda buffer: buffer.add_vector({}, 0, 0, {}, 0, 0, envs=[0] * 900),
        lambda buffer: Mixture([buffer, of_states()]),
        lambda buffer: ReplayBuffer(9, MANY, NUMBER, frame_stack=dict.fromkeys(range(999), 1)),
        lambda buffer: ReplayBuffer(9, Field((), "x" * 9999), NUMBER),
    ],
)
def test_a_message_is_short_however_large_the_value(call):
    with pytest.raises((TypeError, ValueError)) as refusal:
        call(ReplayBuffer(9, MANY, NUMBER, num_envs=900))
    assert len(str(refusal.value)) < 600


def test_picking_fields_takes_work_in_proportion_to_their_number():
    def lines_run(count):
        keys, lines = list(MANY)[:count], []
        buffer = ReplayBuffer(9, dict.fromkeys(keys, NUMBER), NUMBER)
        paths = [("obs", key) for key in keys]
        sys.settrace(trace := lambda *_: lines.append(1) or trace)
        try:
            assert list(buffer.take([], paths).obs) == keys
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(250) < 6 * lines_run(50)
