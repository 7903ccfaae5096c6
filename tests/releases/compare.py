"""What a later version may change: it may add, and nothing else."""

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
OPTIONAL = ("VAR_POSITIONAL", "VAR_KEYWORD")

# Defaults that were changed on purpose, since the old one gave wrong results.
CORRECTED = {("method", "'dawid-skene'", "'mace'"), ("gamma", "0.99", "None")}


def differences(old, new, path="it"):
    """A dict may gain keys. All else must be equal."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, part in old.items():
            yield from differences(part, new.get(key, "<missing>"), f"{path}[{key!r}]")
    elif old != new:
        yield f"{path} was {str(old)[:200]}, and is {str(new)[:200]}"


def interface_breaks(old, new):
    """Each maps a name to its parameters as (name, kind, default), or to None if it has none."""
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif parameters is not None:
            yield from (f"{name}: {fault}" for fault in _call_breaks(parameters, new[name]))


def _call_breaks(old, new):
    if new is None:
        yield "it can no longer be called"
        return
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in places:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = places.pop(name)
        if kind in POSITIONAL and (new_place != place or new_kind not in (kind, POSITIONAL[1])):
            yield f"{name} is passed in another way"
        if default not in (None, new_default) and (name, default, new_default) not in CORRECTED:
            yield f"the default of {name} was {default}, and is {new_default}"
    for name, (_, kind, default) in places.items():
        if default is None and kind not in OPTIONAL:
            yield f"{name} is newly required"
