"""python -m tests.releases TREE...: compares the working tree with releases that are built there.

Each release writes every kind of file. It and the working tree then read their own copies, and go
on using what they read. All that the release finds, the working tree must find too, unless the
changelog lists the call as changed. Nothing can excuse a change to what was stored.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ray_sandbox

from .compare import differences, interface_breaks, unlisted

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def run(tree, script, *arguments):
    """What a script reports when `replaymem` is the one in that tree."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = ray_sandbox.command(*map(str, [HERE / script, report, *arguments]))
        subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}, check=True)
        package, found = json.loads(report.read_text())
    assert Path(package) == tree / "replaymem", f"{package} was imported in place of {tree}"
    return found


def faults(release):
    with tempfile.TemporaryDirectory() as folder:
        written, used = Path(folder, "written"), Path(folder, "used")
        run(release, "files.py", "write", written)
        readings = []
        for tree in [release, ROOT]:  # at one path, since some pickles hold it
            subprocess.run(["cp", "-a", "--sparse=always", written, used], check=True)
            readings.append(run(tree, "files.py", "read", used))
            used.rename(Path(folder, f"used {len(readings)}"))
    interfaces = [run(tree, "interface.py") for tree in [release, ROOT]]
    print(f"{release.name}: {len(readings[0])} stored things, {len(interfaces[0])} public names")
    breaks = [*differences(*readings), *interface_breaks(*interfaces)]
    logs = [tree / "CHANGELOG.md" for tree in [ROOT, release]]
    texts = [log.read_text(encoding="utf-8") for log in logs if log.exists()]
    return [f"{release.name}: {message}" for message in unlisted(breaks, *texts)]


if __name__ == "__main__":
    found = [fault for tree in sys.argv[1:] for fault in faults(Path(tree).resolve())]
    sys.exit("\n".join(found) or None)
