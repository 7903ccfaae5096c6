"""The comparison with a release must be able to fail."""

import inspect

import numpy as np
import pytest

from .releases.compare import differences, interface_breaks, unlisted
from .releases.files import digest
from .releases.interface import parameters
from .support.helpers import scalar_buffer, walk


def released(a, b=1, *, c=2):
    pass


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda a, b=1, d=0, c=2, **more: None, None),
        (lambda a=0, b=1, *, c=2: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, d=0, b=1, *, c=2: None, "b is passed in another way"),
        (lambda a, *, b=1, c=2: None, "b is passed in another way"),
        (lambda a, b=3, *, c=2: None, "b had the default 1, and has 3"),
        (lambda a, b=1, *, c=2, d: None, "d is newly required"),
    ],
)
def test_a_call_may_only_gain_options(later, fault):
    found = interface_breaks({"f": parameters(released), "g": None}, {"f": parameters(later)})
    assert unlisted(found, "") == [f"f: {fault}"] * bool(fault) + ["g is gone"]


def test_a_call_must_stay_one():
    (fault,) = interface_breaks({"f": parameters(released)}, {"f": parameters(inspect)})
    assert fault.message == "f can no longer be called"


@pytest.mark.parametrize(
    ("changelog", "left"),
    [
        ("- `draw` needs\n  `size=`.\n- `total()` is exact.", 1),
        ("- `draw` is faster.\n- `size=` is needed.\n- `total()` is exact.", 2),
        ("- draw needs size.\n\n`total()` is exact.", 3),
        ("- `redraw(size=)`\n- `rows`, `it` and `total` have changed.", 2),
    ],
)
def test_one_new_entry_must_name_all_of_a_break_and_none_excuses_lost_data(changelog, left):
    breaks = [
        *interface_breaks({"rm.draw": []}, {"rm.draw": parameters(lambda *, size: None)}),
        *differences({"rows": 1, "result of total": 1}, {"rows": 2, "result of total": 2}),
    ]
    assert len(unlisted(breaks, changelog)) == left
    assert len(unlisted(breaks, changelog, released=changelog)) == 3


def test_one_changed_bit_or_a_lost_row_is_a_difference():
    def reading(last, steps=3, **more):
        buffer = scalar_buffer()
        walk(buffer, [*range(steps), last])
        return digest({"rows": buffer.get(buffer.ids()), **more})

    assert not list(differences(reading(9), reading(9, added=1)))
    (fault,) = differences(reading(9), reading(np.nextafter(*np.float32([9, 10]))))
    assert fault.message.startswith("it['rows']['next_obs'] was")
    assert list(differences(reading(9), reading(9, steps=2)))
    assert list(differences(reading(9, added=1), reading(9)))
