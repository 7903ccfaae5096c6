"""The program that `child` starts. It answers each line of JSON with one, and then any raw rows.

Neither it nor the readers that it runs import the package, so that it starts quickly.
"""

from __future__ import annotations

import faulthandler
import gc
import importlib
import json
import signal
import sys
from typing import Any

_PATIENCE = 10  # seconds of the processor's time, so that a slow disk or a busy machine is no hang


def _note_progress() -> None:
    """End this process, unless it is called again in time."""
    if sys.platform == "win32":  # which has no timer of the processor's time
        faulthandler.dump_traceback_later(6 * _PATIENCE, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE)


def _serve(program: Any) -> None:
    reader, opened, out = None, None, sys.stdout.buffer
    for line in sys.stdin.buffer:
        opening, method, *arguments = json.loads(line)
        _note_progress()
        try:
            if opening != opened:
                reader = opened = None  # so that two are never held at once
                reader, opened = program.Reader(_note_progress, *opening), opening
            outcome, answer = "done", getattr(reader, method)(*arguments)
        except ModuleNotFoundError as error:
            outcome, answer = "missing", str(error.name).partition(".")[0]
        except Exception as error:
            outcome, answer = "failed", str(error) or repr(error)
        faulthandler.cancel_dump_traceback_later()  # the parent may take its time
        if not gc.isenabled():  # the imports are over
            gc.freeze()
            gc.enable()
        has_rows = isinstance(answer, memoryview)
        out.write(json.dumps([outcome, len(answer) if has_rows else answer]).encode() + b"\n")
        out.write(answer if has_rows else b"")
        out.flush()


if __name__ == "__main__":
    gc.disable()
    # Arrow would import it if it could, which takes twice as long as the rest of the start.
    sys.modules["pandas"] = None  # type: ignore[assignment]
    _serve(importlib.import_module(sys.argv[1]))
