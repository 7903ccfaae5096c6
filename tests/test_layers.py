import ast
import graphlib
import importlib.util
from pathlib import Path

import replaymem

PACKAGE = Path(replaymem.__file__).parent
LEVELS = {"_core": 0, "formats": 1, "prefs": 3, "stats": 3, "training": 3, "integrations": 4}
LEVELS |= {"compat": 5, "cli": 5, "__main__": 6}
FACES = 2


def imports():
    """For each module of the package, the others that it imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                named = (f"{base}.{alias.name}" for alias in node.names)
                graph[name.removesuffix(".__init__")] |= {n if n in graph else base for n in named}
    del graph["replaymem"]
    return {name: others - {"replaymem"} for name, others in graph.items()}


def level(module):
    return LEVELS.get(module.split(".")[1], FACES)


def test_imports_run_one_way():
    graph = imports()
    assert "replaymem._checkpoint" in graph["replaymem.buffer"]
    assert [(a, b) for a, others in graph.items() for b in others if level(a) < level(b)] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
