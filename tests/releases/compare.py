"""What a later version may change: it may add, and break only what the changelog lists."""

import re
from typing import NamedTuple

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
OPTIONAL = ("VAR_POSITIONAL", "VAR_KEYWORD")
RESULT_OF = "result of "  # starts the key of what a call works out, as against what was stored


class Break(NamedTuple):
    message: str
    names: frozenset | None  # that one entry of the changelog must have; None if none can excuse it


def unlisted(breaks, changelog, released=""):
    """Only the entries that the release's own changelog lacks count."""
    entries = [
        set(re.findall(r"\w+(?:-\w+)*", " ".join(re.findall(r"`([^`]*)`", entry))))
        for entry in _entries(changelog) - _entries(released)
    ]
    return [
        message
        for message, names in breaks
        if names is None or not any(names <= entry for entry in entries)
    ]


def _entries(changelog):
    return {" ".join(entry.split()) for entry in re.findall(r"^- .*(?:\n  .*)*", changelog, re.M)}


def differences(old, new, path="it", names=None):
    """A dict may gain keys. All else must be equal."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, part in old.items():
            call = _names(key.removeprefix(RESULT_OF)) if key.startswith(RESULT_OF) else names
            yield from differences(part, new.get(key, "<missing>"), f"{path}[{key!r}]", call)
    elif old != new:
        yield Break(f"{path} was {str(old)[:200]}, and is {str(new)[:200]}", names)


def interface_breaks(old, new):
    """Each maps a name to its parameters as (name, kind, default), or to None if it has none."""
    for name, parameters in old.items():
        if name not in new:
            yield Break(f"{name} is gone", _names(name))
        elif parameters is not None and new[name] is None:
            yield Break(f"{name} can no longer be called", _names(name))
        elif parameters is not None:
            for parameter, fault in _call_breaks(parameters, new[name]):
                yield Break(f"{name}: {parameter} {fault}", _names(name) | {parameter})


def _names(subject):
    """Without its module. A class's constructor goes by the class, and a member by its own name."""
    return frozenset(re.findall(r"\w+(?:-\w+)*", subject.rpartition(".")[2])) - {"replaymem"}


def _call_breaks(old, new):
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in places:
            yield name, "is gone"
            continue
        new_place, new_kind, new_default = places.pop(name)
        if kind in POSITIONAL and (new_place != place or new_kind not in (kind, POSITIONAL[1])):
            yield name, "is passed in another way"
        if default not in (None, new_default):
            yield name, f"had the default {default}, and has {new_default}"
    for name, (_, kind, default) in places.items():
        if default is None and kind not in OPTIONAL:
            yield name, "is newly required"
