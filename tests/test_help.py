"""What `help()` and an editor show of the public names."""

import dataclasses
import inspect
import typing
from importlib import import_module

import pytest

import replaymem
from docs.write_api import MODULES, _members

HEAVY = ("sb3", "minari", "torch", "ray", "cleanrl", "torchrl", "rsl_rl", "lerobot")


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
    for package in ["stable_baselines3", "minari", "ray", "torchrl", "rsl_rl"]:
        extra(package)
    assert list(faults(path)) == []


def test_the_methods_that_every_step_calls_are_compiled():
    buffer, memory = replaymem.ReplayBuffer, replaymem.ReplayMemory
    for method in [buffer.add, buffer.sample, memory.add_episode, memory.batch]:
        assert not inspect.isfunction(method)


def test_batch_fields_have_real_types():
    for kind in [replaymem.Transitions, replaymem.Sequences, replaymem.prefs.PrefBatch]:
        hints = typing.get_type_hints(kind)
        assert [f.name for f in dataclasses.fields(kind) if hints[f.name] is typing.Any] == []
