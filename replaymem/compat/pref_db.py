"""Replaces the `pref_db` module of learning-from-human-preferences."""

from ..prefs import CompressedDict, PrefBuffer, PrefDB, Segment

__all__ = ["CompressedDict", "PrefBuffer", "PrefDB", "Segment"]
