"""The comparison with a release must be able to fail."""

import inspect

import numpy as np
import pytest

from .releases.compare import differences, interface_breaks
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
        (lambda a, b=3, *, c=2: None, "the default of b was 1, and is 3"),
        (lambda a, b=1, *, c=2, d: None, "d is newly required"),
        (inspect, "it can no longer be called"),
    ],
)
def test_a_call_may_only_gain_options(later, fault):
    found = interface_breaks({"f": parameters(released), "g": None}, {"f": parameters(later)})
    assert list(found) == [f"f: {fault}"] * bool(fault) + ["g is gone"]


def test_one_changed_bit_or_a_lost_row_is_a_difference():
    def reading(last, steps=3, **more):
        buffer = scalar_buffer()
        walk(buffer, [*range(steps), last])
        return digest({"rows": buffer.get(buffer.ids()), **more})

    assert not list(differences(reading(9), reading(9, added=1)))
    (fault,) = differences(reading(9), reading(np.nextafter(*np.float32([9, 10]))))
    assert fault.startswith("it['rows']['next_obs'] was")
    assert list(differences(reading(9), reading(9, steps=2)))
    assert list(differences(reading(9, added=1), reading(9)))
