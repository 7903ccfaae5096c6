"""`History`: a flat vector of the last observations, of which each step is stored once."""

import pickle

import pytest

from replaymem import Field, History, ReplayBuffer
from replaymem._options import description

ACTION = Field((), "int64")


def test_a_history_is_a_frozen_value():
    history = History(3, iter([2, 1]))
    assert history == History(3, (2, 1)) == pickle.loads(pickle.dumps(history)) != History(3)
    assert len({history, History(3, [2, 1])}) == 1
    assert [repr(history), repr(History(3))] == ["History(3, terms=[2, 1])", "History(3)"]
    with pytest.raises(AttributeError):
        history.length = 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "length must be at least 1"),
        ((1025,), "length must be at most 1,024"),
        ((2.0,), "length must be an integer"),
        ((3, 2), "terms must be a list"),
        ((3, {1, 2}), "terms must be a list"),
        ((3, []), "at least one size"),
        ((3, [2, 0]), "each of terms must be at least 1"),
        ((3, [2, 1.5]), "each of terms must be an integer"),
    ],
)
def test_a_bad_history_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        History(*arguments)


@pytest.mark.parametrize(
    ("shape", "history", "message"),
    [
        ((12,), History(3, [2, 1]), r"need \(9,\); terms that sum to 4 or a length of 4 would fit"),
        ((10,), History(3, [2, 1]), r"has shape \(10,\), but 3 steps .* need \(9,\)$"),
        ((10,), History(3), "needs a multiple of 3"),
        ((3, 3), History(3, [2, 1]), "flat vector; .* use frame_stack=3"),
    ],
)
def test_a_field_that_is_no_such_history_is_told_what_would_fit(shape, history, message):
    with pytest.raises(ValueError, match=rf"^obs\['a'\] .*{message}"):
        ReplayBuffer(9, {"a": Field(shape, "float32")}, ACTION, frame_stack={"a": history})


@pytest.mark.parametrize(
    ("history", "plainest"),
    [
        (History(3, [2, 1]), History(3, [2, 1])),
        (History(3, [3]), 3),
        (History(3), 3),
        (History(1, [4, 5]), 1),
    ],
)
def test_terms_are_described_only_where_they_change_the_order(history, plainest):
    field = Field((9,), "float32")
    leaf = description.describe("obs", field, history, -1)
    assert description.unpack(leaf) == (field, plainest, 0)
