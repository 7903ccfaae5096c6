"""Writes api.md from the docstrings of every public name: `make api`."""

import inspect
import re
from importlib import import_module
from pathlib import Path

INTEGRATIONS = [
    "gymnasium",
    "sb3",
    "cleanrl",
    "torchrl",
    "rsl_rl",
    "minari",
    "torch",
    "lerobot",
    "ray",
]
MODULES = [
    "replaymem",
    "replaymem.datasets",
    "replaymem.remote",
    "replaymem.prefs",
    "replaymem.prefs.labelling",
    "replaymem.integrations",
    *(f"replaymem.integrations.{name}" for name in INTEGRATIONS),
    "replaymem.stats",
    "replaymem.training",
    "replaymem.formats.event_log",
    "replaymem.compat.sampling_utils",
    "replaymem.compat.common_utils",
]


def _arguments(function):
    """Without annotations, which the type stubs give."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def _prose(thing):
    """A docstring as Markdown: its sections become lists, and its examples a block."""
    summary, *sections = re.split(r"\n\n(\w+)\n-+\n", inspect.cleandoc(thing.__doc__ or ""))
    parts = [summary]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body}\n```")
            continue
        entries = (entry.partition("\n") for entry in re.split(r"\n(?=\S)", body))
        lines = [f"- `{head}` {' '.join(rest.split())}".rstrip() for head, _, rest in entries]
        parts.append(f"{title}:\n\n" + "\n".join(lines))
    return "\n\n".join(parts)


def _members(kind):
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("replaymem"):
            found |= {name: part for name, part in vars(base).items() if not name.startswith("_")}
    fields = {*getattr(kind, "_fields", ()), *getattr(kind, "__slots__", ())}
    return {name: part for name, part in sorted(found.items()) if name not in fields}


def _entry(name, thing):
    if not inspect.isclass(thing):
        yield f"### `{name}`\n\n`{name}{_arguments(thing)}`\n\n{_prose(thing)}"
        return
    built = "" if hasattr(thing, "_fields") else f"`{name}{_arguments(thing.__init__)}`\n\n"
    yield f"### `{name}`\n\n{built}{_prose(thing)}"
    for member, part in _members(thing).items():
        if inspect.isdatadescriptor(part):
            yield f"**`.{member}`** {_prose(part)}"
        elif callable(method := getattr(thing, member)):
            yield f"**`.{member}{_arguments(method)}`** {_prose(method)}"


def page():
    parts, seen = (
        ["# API reference", "Every public name. `make api` writes this from the docstrings."],
        [],
    )
    for path in MODULES:
        module = import_module(path)
        parts.append(f"## `{path}`")
        for name in module.__all__:
            if not (inspect.ismodule(thing := getattr(module, name)) or thing in seen):
                parts += _entry(name, thing)
                seen.append(thing)
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
