"""Checks and converts the values that come in, and allocates those that go out."""
