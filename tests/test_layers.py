"""Which parts of the package may use which, in Python and in Cython."""

import graphlib
import importlib.util
import re
from pathlib import Path

import replaymem

PACKAGE = Path(replaymem.__file__).parent
LAYERS = [
    ["_util"], ["_os", "batches"], ["_core.values"], ["_core.store"], ["_core.read"],
    ["_core.arrays", "_core.moments", "_core.returns", "_core.api", "_core.export"],
    ["formats", "fields", "limit", "threads"], ["_buffer"], ["buffer"],
    ["memory", "mixture", "goals"],
    ["prefs", "stats", "training"], ["integrations"], ["datasets"], ["compat", "cli"], ["__main__"],
]  # fmt: skip
ENGINE = ("_core.values", "_core.store", "_core.read", "_core.api", "_core.export")
ITS_USERS = ("_core", "_buffer", "buffer", "memory", "fields", "threads")
STAGES = ["_core.read.choose", "_core.read.expand", "_core.read.frames"]
IMPORT = re.compile(r"^ *from (\.+[\w.]*) c?import (?:\(([^)]*)\)|(.*))", re.MULTILINE)
INCLUDE = re.compile(r'^include "(\w+)\.pxi"', re.MULTILINE)


def sources():
    """Each module's text. A .pxd and its .pyx are one module, and a .pxi is another."""
    found = {}
    for path in PACKAGE.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd", ".pxi"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            name += "_included" * (path.suffix == ".pxi")
            found[name] = found.get(name, "") + path.read_text(encoding="utf-8")
    return found


def imports():
    """For each module of the package, the others that it imports, without the package's name."""
    texts = sources()
    graph = {name.removesuffix(".__init__"): set() for name in texts}
    for name, text in texts.items():
        package, used = name.rpartition(".")[0], graph[name.removesuffix(".__init__")]
        used |= {f"{package}.{part}_included" for part in INCLUDE.findall(text)}
        for relative, *listed in IMPORT.findall(text):
            base = importlib.util.resolve_name(relative, package)
            named = (
                f"{base}.{part.split()[0]}" for part in "".join(listed).split(",") if part.strip()
            )
            used |= {module if module in graph else base for module in named}
    return {
        name.partition(".")[2]: {other.partition(".")[2] for other in others - {"replaymem"}}
        for name, others in graph.items()
        if name not in ("replaymem", "replaymem._core")
    }


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def edges():
    """The stubs that only a type checker imports are left out."""
    graph = imports()
    return [(a, b) for a, others in graph.items() for b in others if "_tensor_batches" not in b]


def layer(module):
    (number,) = [number for number, names in enumerate(LAYERS) if within(module, *names)]
    return number


def test_imports_run_one_way():
    assert ("buffer", "_buffer.checkpoint") in edges()
    assert ("_core.api.reading", "_core.read.choose.uniform") in edges()
    assert [(a, b) for a, b in edges() if layer(a) < layer(b)] == []
    graphlib.TopologicalSorter(imports()).prepare()  # raises on a cycle


def test_only_the_buffers_own_modules_touch_the_engine():
    assert [(a, b) for a, b in edges() if within(b, *ENGINE) and not within(a, *ITS_USERS)] == []
    touching = [name for name, text in sources().items() if re.search(r"\._engine\b", text)]
    assert "replaymem.buffer" in touching
    assert [name for name in touching if not within(name.partition(".")[2], *ITS_USERS)] == []


def test_the_stages_of_a_read_do_not_know_one_another():
    for stage in STAGES:
        others = [other for other in STAGES if other != stage]
        assert [(a, b) for a, b in edges() if within(a, stage) and within(b, *others)] == []


def test_there_are_few_extensions():
    assert 0 < len(list(PACKAGE.rglob("*.pyx"))) <= 10
