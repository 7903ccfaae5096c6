"""What the state machines share."""

from hypothesis.stateful import precondition


def only_if(condition):
    """A named `precondition`. Old releases of Hypothesis parse a lambda's source at every step."""
    condition.__name__ = "condition"
    return precondition(condition)
