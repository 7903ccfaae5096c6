"""Which parts of the package may use which, in Python and in Cython."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import replaymem

PACKAGE = Path(replaymem.__file__).parent
LAYERS = [
    ["_util"], ["_os", "batches"], ["_core.values"], ["_core.store"], ["_core.read"],
    ["_core.arrays", "_core.moments", "_core.returns", "_core.api", "_core.export"],
    ["_files", "fields", "limit", "threads"], ["_options", "formats"], ["blocks", "_finals"],
    ["protocol"], ["checkpoint", "compose"], ["_buffer"], ["buffer"], ["memory", "mixture"],
    ["datasets", "device", "remote"], ["prefs", "stats", "training"], ["integrations"],
    ["compat", "cli"], ["__main__"],
]  # fmt: skip
ENGINE = ("_core.values", "_core.store", "_core.read", "_core.api", "_core.export")
HOST_BUFFER = ("_core", "_buffer", "buffer", "memory", "fields", "threads")  # one package, here
STAGES = {
    "choose": ["_core.read.choose"],
    "expand": ["_core.read.expand"],
    "gather": [
        f"_core.read.{name}"
        for name in [
            "frames",
            "scalars",
            "sums",
            "gather",
            "plans",
            "unpack",
            "fetch_texts",
            "fetch_jpegs",
        ]
    ],
}
DECLARING = ["protocol", "blocks"]  # the underscore members of their classes are open to all
NOT_OURS = {"_fields", "_make", "_asdict", "_Unpickler"}  # the standard library's
# Attributes of a stored pickle and of a multiprocessing queue, which only share a name with ours.
STORED = {("datasets.readers.sb3_pickle", "_buffer"), ("prefs.receiver", "_closed")}
IMPORT = re.compile(r"^ *from (\.+[\w.]*) c?import (?:\(([^)]*)\)|([^#\n]*))", re.MULTILINE)


@pytest.fixture(scope="module")
def texts():
    """By module, without the package's name. A .pxd and its .pyx are one."""
    found = {}
    for path in PACKAGE.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd"):
            name = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
            found[name] = found.get(name, "") + path.read_text(encoding="utf-8")
    return found


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def package_of(module):
    return "the host buffer" if within(module, *HOST_BUFFER) else module.partition(".")[0]


def imported(texts):
    """The importer, the module, and the name that it takes, which is empty for the whole."""
    for importer, text in texts.items():
        package = f"replaymem.{importer}".rpartition(".")[0]
        for relative, *listed in IMPORT.findall(text):
            base = importlib.util.resolve_name(relative, package).partition(".")[2]
            for name in (part.split()[0] for part in "".join(listed).split(",") if part.strip()):
                whole = f"{base}.{name}".lstrip(".")
                is_module = whole in texts or f"{whole}.__init__" in texts
                yield (importer, whole, "") if is_module else (importer, base, name)


def edges(texts):
    """The package's own faces, and the stubs that only a type checker imports, are left out."""
    return {
        (importer.removesuffix(".__init__"), module)
        for importer, module, _ in imported(texts)
        if module and "_tensor_batches" not in module and importer != "__init__"
    }


def layer(module):
    (number,) = [number for number, names in enumerate(LAYERS) if within(module, *names)]
    return number


def backward_imports(texts):
    return [(a, b) for a, b in edges(texts) if layer(a) < layer(b)]


def imports_of_the_engine(texts):
    return [
        (a, b)
        for a, b in edges(texts)
        if within(b, *ENGINE, "_buffer") and not within(a, *HOST_BUFFER)
    ]


def imports_between_stages(texts):
    stage = {module: name for name, modules in STAGES.items() for module in modules}
    return [
        (a, b)
        for a, b in edges(texts)
        if len({stage[m] for m in stage for each in (a, b) if within(each, m)}) > 1
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(text):
    """Its functions, its attributes and those of its classes."""
    return set(re.findall(r"(?:def |self\.|cls\.|^ *|cdef [\w\[\]* ]+ )(_\w+)", text, re.MULTILINE))


def foreign_privates(texts):
    """Each use of a private name that only another package of ours defines."""
    owners = {}
    for module, text in texts.items():
        for name in defined_in(text):
            owners.setdefault(name, set()).add(package_of(module))
    declared = {
        name for module in DECLARING for name in re.findall(r"def (_\w+)\(\s*self", texts[module])
    }
    for importer, module, name in imported(texts):
        parts = [*module.split(".")[1:], name]  # a top-level `_package` is ours, and not users'
        if package_of(importer) != package_of(module) and any(map(is_private, parts)):
            yield importer, f"{module}.{name}"
    for module, text in texts.items():
        for name in set(attributes_used(module, text)) - declared - NOT_OURS:
            if (
                is_private(name)
                and (module, name) not in STORED
                and package_of(module) not in owners.get(name, [package_of(module)])
            ):
                yield module, name


def attributes_used(module, text):
    for node in [] if within(module, "_core", "_util.interrupts") else ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            yield from (arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant))


RULES = [backward_imports, imports_of_the_engine, imports_between_stages, foreign_privates]


@pytest.mark.parametrize("rule", RULES)
def test_the_package_keeps_the_rule(texts, rule):
    assert sorted(rule(texts)) == []


@pytest.mark.parametrize(
    ("rule", "module", "line"),
    [
        (backward_imports, "checkpoint.reading", "from ..buffer import ReplayBuffer"),
        (backward_imports, "datasets.sources", "from ..integrations import minari"),
        (backward_imports, "_core.store.ring", "from ..read.gather cimport Gather"),
        (imports_of_the_engine, "cli.inspect", "from .._buffer import building"),
        (imports_of_the_engine, "compose.mixture", "from .._core.store.engine import Engine"),
        (imports_between_stages, "_core.read.expand.windows", "from ..gather cimport Gather"),
        (imports_between_stages, "_core.read.frames", "from .choose.by_id cimport by_id"),
        (imports_between_stages, "_core.read.choose.uniform", "from ..expand.goals cimport Goals"),
        (foreign_privates, "compose.mixture", "buffer._engine"),
        (foreign_privates, "integrations.cleanrl", "getattr(buffer, '_hold')"),
        (foreign_privates, "cli.inspect", "from ..checkpoint.reading import _find_starts"),
        (foreign_privates, "cli.inspect", "from ..integrations._prefetch import prefetch"),
    ],
)
def test_and_a_line_that_breaks_it_is_found(texts, rule, module, line):
    (fault,) = rule(texts | {module: f"{texts[module]}\n{line}\n"})
    assert fault[0] == module


def test_no_modules_import_one_another(texts):
    graph = graphlib.TopologicalSorter()
    for importer, module in edges(texts):
        graph.add(importer, module)
    assert len(list(graph.static_order())) > 200  # it raises on a cycle


def test_each_part_of_a_read_is_in_a_stage(texts):
    staged = [module for modules in STAGES.values() for module in modules]
    reading = [module for module in texts if within(module, "_core.read")]
    assert [module for module in reading if not within(module, *staged)] == ["_core.read.__init__"]


def test_only_os_reads_proc(texts):
    readers = [module for module, text in texts.items() if re.search(r"""["']/proc\b""", text)]
    assert {package_of(module) for module in readers} == {"_os"}


def test_the_core_includes_no_file_and_has_few_extensions():
    assert not list(PACKAGE.rglob("*.pxi"))
    assert 0 < len(list(PACKAGE.rglob("*.pyx"))) <= 20
