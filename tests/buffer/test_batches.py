"""What every kind of batch can do, in NumPy, PyTorch and JAX."""

import dataclasses
import pickle

import numpy as np
import pytest

from replaymem import Field, PrefDB, ReplayBuffer, Transitions
from replaymem.prefs import PrefBatch

from ..support.batches import arrays_of, every_kind
from ..support.buffer_model import as_bytes
from ..support.helpers import run_python, scalar_buffer, walk


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_mapping_and_concatenating_reach_every_array(extra, library):
    extra(library)
    for plain in every_kind()[1]:
        batch = plain if library == "numpy" else getattr(plain, library)()
        joined = type(batch).concatenate(iter([batch, batch.map(lambda array: array[:1])]))
        assert type(joined) is type(plain)
        for found, array in zip(arrays_of(joined), arrays_of(plain), strict=True):
            assert type(found).__module__.startswith(library)
            assert found.tolist() == [*array.tolist(), array[0].tolist()]


def test_preferences_of_different_lengths_are_padded():
    short, long = PrefDB(9), PrefDB(9)
    short.append([1], [2], 1)
    long.append([3, 4], [5, 6], 0)
    joined = PrefBatch.concatenate([short.sample(1), long.sample(1)])
    assert joined.left.tolist() == [[1, 0], [3, 4]]
    assert joined.right_mask.tolist() == [[True, False], [True, True]]


def test_unlike_batches_are_not_concatenated():
    buffer = every_kind()[0]
    steps = buffer.take([0])
    for batches, message in [
        ([], "at least one"),
        (steps, "must be a list of Steps"),
        ([steps, buffer.get([0])], "must all be Steps, got Transitions"),
        ([steps, buffer.take([0], ["action"])], "obs: some are None"),
        ([steps, buffer.take([[0]])], r"obs\['pair'\]\[0\]: some are numpy rows of shape"),
        ([buffer.take(0)], "has no axis"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            type(steps).concatenate(batches)


def test_transitions_from_before_they_had_steps_still_work():
    walk(buffer := scalar_buffer(), range(3))
    parts = dataclasses.astuple(buffer.sample(4))[:10]
    state = None, dict(zip(buffer.sample(1).as_dict(), parts, strict=False))
    (unpickled := Transitions.__new__(Transitions)).__setstate__(state)
    for old in [Transitions(*parts), unpickled]:
        assert (len(old), pickle.loads(pickle.dumps(old)).steps) == (4, None)
        assert buffer.sample(4, out=old).steps.tolist() == [1] * 4


def test_batches_are_pytrees_of_pytorch(extra):
    torch = extra("torch")
    for batch in every_kind()[1]:
        tensors = batch.torch()
        doubled = torch.utils._pytree.tree_map(lambda tensor: torch.cat([tensor] * 2), tensors)
        expected = type(batch).concatenate([batch] * 2)
        assert as_bytes(tuple(arrays_of(doubled))) == as_bytes(tuple(arrays_of(expected)))
    buffer = every_kind()[0]
    sums = torch.vmap(lambda row: row.reward.sum())(buffer.take([[0, 1]], ["reward"]).torch())
    assert sums.tolist() == [1]


def test_pytorch_skips_the_parts_of_a_tuple_that_were_left_out(extra):
    torch, field = extra("torch"), Field((), "int8")
    buffer = ReplayBuffer(9, {"pair": (field, field)}, field)
    buffer.add({"pair": (1, 2)}, 0, 0, {"pair": (3, 4)}, False)
    steps = torch.vmap(lambda row: row)(buffer.take([0], [("obs", "pair", 1)]).torch())
    assert (steps.obs["pair"][0], steps.obs["pair"][1].tolist()) == (None, [2])


def test_no_id_wraps_as_a_numpy_scalar_or_a_tensor(extra):
    jax, _ = extra("jax"), extra("torch")
    batch = every_kind()[0].get([0])
    batch.jax()
    batch.ids += 2**31
    for converted in [batch.map(lambda array: array[0]), batch.torch()]:
        with pytest.raises(OverflowError, match="which JAX would wrap"):
            jax.tree.map(jax.numpy.asarray, converted)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_importing_the_integration_is_enough(extra, library):
    extra(library)
    source = f"""
        import replaymem as rm, replaymem.integrations.{library}, {library}

        buffer = rm.ReplayBuffer(9, rm.Field((), "int8"), rm.Field((), "int8"))
        tree = {"torch.utils._pytree" if library == "torch" else "jax.tree_util"}
        print(len(tree.tree_leaves(buffer.take([], ["obs"]))))
    """
    assert run_python(source) == "5\n"


def test_batches_pass_through_jit_and_no_id_wraps(extra):
    jax = extra("jax")
    buffer, batches = every_kind()
    for batch in batches:
        passed = jax.jit(lambda tree: tree)(batch.jax("cpu"))
        assert [a.tolist() for a in arrays_of(passed)] == [a.tolist() for a in arrays_of(batch)]

    batch = buffer.get([0, 1])
    copied, batch.reward[:] = batch.jax(), 9
    assert copied.reward.tolist() == [0, 1]
    assert buffer.update(copied.ids, reward=copied.reward) == 2
    batch.ids += 2**31 - 1
    for convert in [Transitions.jax, jax.jit(lambda tree: tree), jax.device_put]:
        with pytest.raises(OverflowError, match="2147483648, which JAX would wrap to int32"):
            convert(batch)
        assert convert(dataclasses.replace(batch, ids=None)).reward.tolist() == [9, 9]
        with jax.enable_x64(True):
            assert np.asarray(convert(batch).ids).tolist() == [2**31 - 1, 2**31]


@pytest.mark.parametrize("loop", ["jit", "scan"])
def test_a_batch_cannot_be_frozen_into_a_traced_function(extra, loop):
    jax = extra("jax")
    walk(buffer := scalar_buffer(), range(9))

    def step(total, _=None):
        return total + buffer.sample(4).jax().obs.sum(), None

    with pytest.raises(RuntimeError, match=r"one batch for ever. Draw outside, and pass it in"):
        jax.jit(step)(0.0) if loop == "jit" else jax.lax.scan(step, 0.0, length=3)
    assert jax.jit(lambda batch: batch.jax().obs.sum())(buffer.get([2, 3])) == 5
    assert jax.grad(lambda scale: scale * buffer.get([2, 3]).jax().obs.sum())(1.0) == 5
