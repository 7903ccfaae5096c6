"""`Mixture`: exact counts, its own ids, and changes that are made whole or not at all."""

import pickle

import numpy as np
import pytest

from replaymem import Field, Mixture, ReplayBuffer, ReplayMemory

from ..support.helpers import assert_frequencies, assert_identical, scalar_buffer, walk


def members(*sizes, **options):
    """Member n has the states from 100 n up."""
    buffers = [scalar_buffer(**options) for _ in sizes]
    for number, size in enumerate(sizes):
        walk(buffers[number], range(100 * number, 100 * number + size + 1))
    return buffers


@pytest.mark.parametrize(
    ("sizes", "shares", "batch_size", "counts"),
    [
        ([3, 3], None, 5, [3, 2]),
        ([3, 3, 3], [0.1, 0.2, 0.7], 10, [1, 2, 7]),
        ([3, 3, 3], [0.15, 0.25, 0.6], 10, [2, 2, 6]),
        ([3, 3, 3], [0.25, 0.15, 0.6], 10, [3, 1, 6]),
        ([3, 3, 3], [1, 3, 5], 4, [1, 1, 2]),
        ([3, 0, 3], [0.1, 0.6, 0.3], 8, [2, 0, 6]),
        ([3, 3], [0, 1], 4, [0, 4]),
        ([3, 0], [1e-300, 1], 4, [4, 0]),
        ([0, 3], None, 0, [0, 0]),
    ],
)
def test_the_first_counts_follow_the_largest_remainder_in_the_members_order(
    sizes, shares, batch_size, counts
):
    mix, order = Mixture(members(*sizes), shares), np.repeat(range(len(sizes)), counts)
    batch = mix.sample(batch_size)
    windows = Mixture(mix.buffers, shares).sample_windows(batch_size, 2, fields=iter(["obs"]))
    assert_identical(mix.split(batch.ids)[0], order)
    assert (batch.obs == 100 * order + mix.split(batch.ids)[1]).all()
    assert (windows.obs == 100 * order[:, None] + mix.split(windows.ids)[1]).all()


@pytest.mark.parametrize("shares", [[0.01, 0.99], [0.001, 0.009, 0.24, 0.75], [1, 1, 1]])
@pytest.mark.parametrize("reassigned", [False, True])
def test_fractions_of_a_row_carry_over(shares, reassigned):
    mix, counts = Mixture(members(*[3] * len(shares)), shares), []
    for _ in range(1000):
        counts.append(np.bincount(mix.split(mix.sample(32).ids)[0], minlength=len(shares)))
        if reassigned:
            mix.shares = shares
    exact = 32 * np.divide(shares, sum(shares))
    assert (abs(counts - exact) < 1).all()  # so a share that divides the batch is exact in each
    assert (abs(np.cumsum(counts - exact, axis=0)) <= 1).all()


def test_a_seed_decides_its_draws_and_gives_a_rare_member_its_chance_at_once():
    mix = Mixture(members(9, 9), [0.01, 0.99])

    def first_batch(seed):
        mix.seed(seed)
        return mix.sample(10).obs

    assert first_batch(0).tolist() == first_batch(0).tolist() != first_batch(1).tolist()
    assert_frequencies([first_batch(seed)[0] < 100 for seed in range(2000)], {True: 1, False: 9})


def test_rows_and_weights_are_each_members_own():
    (demonstrations,), (_, online) = members(2), members(0, 3, alpha=1)
    mix = Mixture([demonstrations, online], [0.5, 0.5])
    mix.update_priorities([0, 1, 3, 5], [99, 1, 2, 5])
    mix.shares = [1, 3]
    batch = mix.sample(40_000, beta=1)
    assert_frequencies(batch.obs, {0: 4, 1: 4, 100: 3, 101: 6, 102: 15})
    weights = dict(zip(batch.obs.tolist(), batch.weight.tolist(), strict=True))
    assert weights == pytest.approx({0: 1, 1: 1, 100: 1, 101: 0.5, 102: 0.2})
    assert pickle.loads(pickle.dumps(mix)).shares == mix.shares == (1, 3)


def test_its_ids_serve_every_read():
    mix = Mixture(members(2, 20))
    ids = np.array([[9, 0], [2, 39]])
    assert mix.take(ids).obs.tolist() == [[104, 0], [1, 119]]
    assert mix.take(ids, mask=ids > 2).mask.tolist() == [[True, False], [False, True]]
    assert mix.take(9).obs.shape == ()
    assert mix.get(ids[1], n_step=2).next_obs.tolist() == [2, 120]
    assert mix.locate(ids).episode.tolist() == [[1, 0], [0, 1]]
    assert [part.tolist() for part in mix.walk(ids, 1)] == [[[11, 2], [2, 39]], [[1, 1], [0, 0]]]
    assert set(mix.sample_ids(99, newest=1)[0]) == {2, 39}
    assert mix.update([1, 9, 0], reward=[5, 6, 7]) == 2
    assert mix.take([9, 0]).reward.tolist() == [6, 7]
    with pytest.raises(ValueError, match=r"0, which has been evicted.*in member 1.*whose own ids"):
        mix.take([1])


def uniform_like(mix):
    return ReplayBuffer(9, **mix.fields)


@pytest.mark.parametrize(
    "call",
    [
        lambda mix: mix.update([0, 99], reward=[1, 1]),
        lambda mix: mix.update([0, 1], reward=[1, np.inf]),
        lambda mix: mix.update([0, 1], reward=[1]),
        lambda mix: mix.update([0, 1], extras={"cost": [1, 1e9]}),
        lambda mix: mix.update([0, 1], extras={"costs": [1, 1]}),
        lambda mix: mix.update_priorities([0, 99], [1, 1]),
        lambda mix: mix.update_priorities([0, 1], [2, 1e300]),
        lambda mix: Mixture([mix.buffers[0], uniform_like(mix)]).update_priorities([0, 1], [2, 2]),
        lambda mix: mix.sample(4, n_step=0),
        lambda mix: mix.sample_windows(4, 1, fields=["none"]),
        lambda mix: setattr(mix, "shares", [0, 0]),
        lambda mix: setattr(mix, "shares", [1, -1]),
        lambda mix: setattr(mix, "shares", [1]),
    ],
)
def test_what_one_member_refuses_changes_none(call):
    stores = [None, "float16"]
    buffers = [scalar_buffer(alpha=1, extras={"cost": Field((), "float32", s)}) for s in stores]
    for buffer in buffers:
        buffer.add(0, 0, 0, 0, False, extras={"cost": 0})
    before = pickle.dumps(mix := Mixture(buffers))
    with pytest.raises(ValueError, match=r"ids|reward|extras|priorities|n_step|fields|shares"):
        call(mix)
    assert pickle.dumps(mix) == before


def test_members_must_be_alike_and_have_something_to_draw():
    extras = {"cost": Field((), "float32")}
    for buffers, message in [
        ([], "at least one"),
        ([ReplayMemory(9, (2,), 1)], "got ReplayMemory"),
        ([scalar_buffer(), ReplayBuffer(9, *[Field((), "int64")] * 2)], r"obs is 'float32\[\]"),
        ([scalar_buffer(extras=extras, summed=s) for s in [[], ["cost"]]], "summed is"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Mixture(buffers)
    with pytest.raises(ValueError, match="every member that has a share is empty"):
        Mixture(members(0, 3), [1, 0]).sample(1)
    with pytest.raises(ValueError, match=r"has 2 consecutive steps.*in member 1"):
        Mixture(members(3, 1)).sample_windows(2, 2)
    with pytest.raises(ValueError, match="no member of the mixture has priorities"):
        Mixture(members(3)).update_priorities([0], [1])
