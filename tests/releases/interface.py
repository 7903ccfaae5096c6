"""python interface.py REPORT: every public name, argument, flag and route of `replaymem`."""

import argparse
import contextlib
import inspect
import json
import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import replaymem

SPECIAL = {"__len__", "__iter__", "__getitem__", "__setitem__", "__enter__", "__exit__"}


def parameters(thing):
    if not callable(thing):
        return None
    try:
        listed = inspect.signature(thing).parameters.values()
    except ValueError:  # a slot of a compiled class
        return []
    return [
        (p.name, p.kind.name, None if p.default is p.empty else repr(p.default)) for p in listed
    ]


def modules():
    """The public ones: those that the reference lists, and the drop-ins."""
    compat = import_module("replaymem.compat")
    drop_ins = [
        f"{compat.__name__}.{found.name}" for found in pkgutil.iter_modules(compat.__path__)
    ]
    return {*import_module("docs.write_api").MODULES, *drop_ins, "replaymem.cli"}


def names():
    for path in sorted(modules()):
        module = import_module(path)
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"{path}.{name}", parameters(thing.__init__ if inspect.isclass(thing) else thing)
            if hasattr(thing, "_fields"):  # callers unpack these, so they may not even grow
                yield f"{path}.{name}({', '.join(thing._fields)})", None
            bases = [
                b for b in getattr(thing, "__mro__", []) if b.__module__.startswith("replaymem")
            ]
            for member in {member for base in bases for member in vars(base)}:
                if member in SPECIAL or not member.startswith("_"):
                    yield f"{path}.{name}.{member}", parameters(getattr(thing, member))


def flags():
    """Each command, with its arguments as a call's parameters."""
    parsers = []

    def keep(parser, arguments):
        parsers.append(parser)
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", keep),
        contextlib.suppress(SystemExit),
    ):
        import_module("replaymem.cli").main([])
    commands = parsers[0]._subparsers._group_actions[0].choices
    for command, parser in commands.items():
        positional = [action for action in parser._actions if not action.option_strings]
        listed = [(a.dest, "POSITIONAL_ONLY", None if a.required else "") for a in positional]
        for action in parser._actions:
            value = None if action.default is argparse.SUPPRESS else action.default
            default = None if action.required else repr(value)
            for flag in action.option_strings:
                listed.append((flag.lstrip("-"), "KEYWORD_ONLY", default))
                for choice in action.choices or []:
                    yield f"replaymem {command} {flag} {choice}", None
        yield f"replaymem {command}", listed


def routes():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("waitress.server.create_server") as server,
        contextlib.redirect_stdout(None),
    ):
        serve = import_module("replaymem.prefs.labelling").serve
        serve(replaymem.prefs.Study(Path(folder, "study")), port=0)
    for rule in server.call_args.args[0].url_map.iter_rules():
        yield from ((f"{method} {rule.rule}", None) for method in rule.methods)


if __name__ == "__main__":
    found = dict([*names(), *flags(), *routes()])
    Path(sys.argv[1]).write_text(json.dumps([str(Path(replaymem.__file__).parent), found]))
