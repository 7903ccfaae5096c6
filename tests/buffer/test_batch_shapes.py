"""A batch size that is a shape. The protocol's state machine checks what each batch holds."""

import numpy as np
import pytest

from replaymem import Mixture, RateLimit, ReplayBuffer, Transitions, hindsight
from replaymem.integrations import prefetch

from ..support.buffer_model import as_bytes
from ..test_protocol import GOALS, OnDefaults, compiled, filled, plain

DRAWS = {
    "sample": lambda of, size: of.sample(size, 3),
    "windows": lambda of, size: of.sample_windows(size, 3, before=1, pad=True),
    "sequences": lambda of, size: of.sample_sequences(size, 3, pad=True),
}
ALL_DRAWS = DRAWS | {"hindsight": lambda of, size: hindsight(of, size, np.subtract, **GOALS)}


def prioritized(kind=ReplayBuffer, **options):
    buffer = filled(compiled(kind, **options))
    buffer.update_priorities(buffer.ids(), [1, 2, 3, 4, 5, 6])
    return buffer


SUBJECTS = {
    "engine": prioritized,
    "defaults": lambda **options: prioritized(OnDefaults, **options),
    "mixture": lambda **options: Mixture([prioritized(**options), filled(plain())], [7, 3]),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_batches_are_those_that_as_many_calls_would_give(subject, draw):
    together, twin = draw(SUBJECTS[subject](), (2, 3, 4)), SUBJECTS[subject]()
    for at in np.ndindex(2, 3):
        batch = together.map(lambda array, at=at: array[at])
        assert as_bytes(batch.as_dict()) == as_bytes(draw(twin, 4).as_dict())


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("draw", ALL_DRAWS.values(), ids=ALL_DRAWS)
def test_a_shape_may_be_empty_or_a_list(subject, draw):
    buffer = SUBJECTS[subject]()
    for shape in [(0, 4), (4, 0), (0,), [2, np.int64(3)], (1,) * 6]:
        batch = draw(buffer, shape)
        assert batch.weight.shape == batch.obs["at"].shape[: len(shape)] == tuple(shape)


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("draw", ALL_DRAWS.values(), ids=ALL_DRAWS)
def test_a_rate_limit_waits_once_and_counts_every_row(subject, draw):
    buffer = SUBJECTS[subject](limit=RateLimit(1, min_size=6, timeout=0))
    limited, share = (buffer.buffers[0], 0.7) if subject == "mixture" else (buffer, 1)
    draw(buffer, (8, 10))
    with pytest.raises(TimeoutError):
        draw(buffer, (8, 10))
    assert limited.stats()["drawn"] == 80 * share


@pytest.mark.parametrize("subject", SUBJECTS)
def test_batches_that_fail_are_not_counted(subject):
    buffer = SUBJECTS[subject](limit=RateLimit(1, min_size=6, timeout=0))
    with pytest.raises(ZeroDivisionError):
        hindsight(buffer, (8, 10), lambda *_: 1 / 0, **GOALS)
    assert getattr(buffer, "buffers", [buffer])[0].stats()["drawn"] == 0


def test_out_is_filled_only_if_it_has_the_shape():
    buffer, twin = prioritized(), prioritized()
    for draw in [ReplayBuffer.sample, lambda of, size, **out: of.sample_windows(size, 2, **out)]:
        out, _ = draw(buffer, (2, 3)), draw(twin, (2, 3))
        ids = out.ids
        assert draw(buffer, (2, 3), out=out).ids is ids
        assert as_bytes(out.as_dict()) == as_bytes(draw(twin, (2, 3)).as_dict())
        with pytest.raises(ValueError, match=r"^out: .* of shape \(3, 2"):
            draw(buffer, (3, 2), out=out)


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((), "must have 1 to 6 lengths"),
        ((1,) * 7, "must have 1 to 6 lengths"),
        ((2, -1), "must be at least 0"),
        ((2, 2.0), "must be an integer"),
        ((2**16, 2**16), "must be at most 2,147,483,647 rows"),
        ((0, 2**70), "must be at most 2,147,483,647 rows"),
    ],
)
def test_a_bad_shape_is_refused(subject, shape, message):
    for draw in [*ALL_DRAWS.values(), prefetch]:
        with pytest.raises((TypeError, ValueError), match=f"batch_size {message}"):
            draw(SUBJECTS[subject](), shape)


def test_ids_are_drawn_and_updated_in_a_shape():
    for buffer in [prioritized(), Mixture([prioritized()])]:
        ids, weight = buffer.sample_ids((50, 2))
        assert weight.max(1).tolist() == [1] * 50 != weight.min(1).tolist()
        buffer.update_priorities(ids, ids + 0.5)
        assert (buffer.priorities(ids) == ids + 0.5).all()


def test_several_batches_of_runs_are_no_clips():
    with pytest.raises(TypeError, match="clips come from one batch"):
        prioritized().sample_sequences((2, 3), 2)[0]


def test_the_loaders_take_a_shape(extra):
    dataset = extra("replaymem.integrations.torch").ReplayDataset(prioritized(), (2, 3), count=1)
    for (batch,) in [dataset, prefetch(prioritized(), (2, 3), count=1)]:
        assert isinstance(batch, Transitions)
        assert batch.ids.tolist() == prioritized().sample((2, 3)).ids.tolist()
