"""The `replaymem` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import convert, crowd, inspect, show, votes

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="replaymem", description="Tools for replay memories.")
    parser.add_argument("--version", action="version", version=f"replaymem {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    inspect.register(commands)
    show.register(commands)
    convert.register(commands)
    votes.register(commands)
    crowd.register(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ImportError, MemoryError, OSError, ValueError) as error:
        print(f"replaymem: {error}", file=sys.stderr)
        return 1
    return 0
