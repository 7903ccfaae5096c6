"""What `help()` and an editor show of the public names."""

import ast
import dataclasses
import inspect
import typing
from importlib import import_module
from pathlib import Path

import pytest

import replaymem
from docs.write_api import MODULES, _members

HEAVY = ("sb3", "minari", "torch", "ray", "cleanrl", "torchrl")


def public_things(path):
    module = import_module(path)
    for name in module.__all__:
        if callable(thing := getattr(module, name)):
            yield name, thing
        for member, part in _members(thing).items() if inspect.isclass(thing) else []:
            if inspect.isdatadescriptor(part) or callable(getattr(thing, member)):
                yield f"{name}.{member}", getattr(thing, member)


def faults(path):
    for name, thing in public_things(path):
        if not thing.__doc__:
            yield f"{name} has no docstring"
        if inspect.isroutine(thing):
            signature = inspect.signature(thing)
            types = [p.annotation for p in signature.parameters.values() if p.name != "self"]
            if signature.empty in [*types, signature.return_annotation]:
                yield f"{name} lacks a type"
        elif inspect.isclass(thing) and f"class {thing.__name__}" not in inspect.getsource(thing):
            yield f"{name} has no source"


@pytest.mark.parametrize("path", [path for path in MODULES if not path.endswith(HEAVY)])
def test_every_public_call_has_a_docstring_and_types(path):
    assert list(faults(path)) == []


@pytest.mark.parametrize("path", [path for path in MODULES if path.endswith(HEAVY)])
def test_those_of_the_heavy_integrations_have_too(extra, path):
    for package in ["stable_baselines3", "minari", "ray", "torchrl"]:
        extra(package)
    assert list(faults(path)) == []


@pytest.mark.parametrize("name", ["buffer", "memory"])
def test_a_stub_says_what_its_compiled_method_says(name):
    module = import_module(f"replaymem._core.api.{name}")
    stub = ast.parse(Path(module.__file__).with_name(f"{name}.pyi").read_text(encoding="utf-8"))
    methods = [
        (getattr(getattr(module, kind.name), node.name), node)
        for kind in stub.body
        if isinstance(kind, ast.ClassDef)
        for node in kind.body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    ]
    assert len(methods) >= 4
    for method, node in methods:
        assert ast.get_docstring(node) == inspect.cleandoc(method.__doc__)
        written = {a.arg: a.annotation for a in [*node.args.args[1:], *node.args.kwonlyargs]}
        for key, text in getattr(method, "__annotations__", {}).items():
            expected = node.returns if key == "return" else written[key]
            assert ast.unparse(ast.parse(text)) == ast.unparse(expected)


def test_batch_fields_have_real_types():
    for kind in [replaymem.Transitions, replaymem.Sequences, replaymem.prefs.PrefBatch]:
        hints = typing.get_type_hints(kind)
        assert [f.name for f in dataclasses.fields(kind) if hints[f.name] is typing.Any] == []
