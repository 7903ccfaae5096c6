"""What a buffer looks like when it is printed, and in a notebook. Nothing here reads a row."""

from __future__ import annotations

import html
from typing import Any

from .._util.nested import leaves, paths_of
from ..protocol import BasicReplay, Hooks, hooks

_MOST_FIELDS = 24


def as_text(buffer: BasicReplay) -> str:
    if not (lines := _lines(buffer)):
        return repr(buffer)
    width = max(len(label) for label, _ in lines)
    return "\n".join([type(buffer).__name__, *(f"  {a:<{width}}  {b}" for a, b in lines)])


def as_html(buffer: BasicReplay) -> str:
    if not (lines := _lines(buffer)):
        return f"<code>{html.escape(repr(buffer))}</code>"
    rows = "".join(f"<tr>{_cell('th', a)}{_cell('td', b)}</tr>" for a, b in lines)
    return f"<table><tr>{_cell('th', type(buffer).__name__)}<th></th></tr>{rows}</table>"


def _cell(tag: str, text: str) -> str:
    """Notebooks look for mathematics between dollar signs, but not in code."""
    return f'<{tag} style="text-align: left"><code>{html.escape(text)}</code></{tag}>'


def _lines(buffer: BasicReplay) -> list[tuple[str, str]]:
    """There are none once it is closed."""
    if (facts := hooks(buffer)._facts()) is None:
        return []
    if not isinstance(buffer, Hooks):
        facts = {"transitions": f"{len(buffer):,}"}
    fields = [
        (name + "".join(f"[{key!r}]" for key in path), repr(field))
        for name, part in buffer.fields.items()
        for path, field in zip(paths_of(part), leaves(part), strict=True)
    ]
    if (more := len(fields) - _MOST_FIELDS) > 1:
        fields[_MOST_FIELDS:] = [("...", f"and {more} more fields")]
    options = {"alpha": buffer.alpha, "summed": list(buffer.summed) or None}
    given: list[tuple[str, Any]] = [*facts.items(), *options.items(), *fields]
    return [(label, str(value)) for label, value in given if value is not None]


def in_brief(buffer: BasicReplay) -> str:
    """For the summary of a mixture or a view."""
    size = (hooks(buffer)._facts() or {}).get("transitions")
    return f"a {type(buffer).__name__}" + (f" (transitions: {size})" if size else "")


def in_bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:,.{power and 1}f} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}"
