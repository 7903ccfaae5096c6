import subprocess
from pathlib import Path

import pytest

from benchmarks import ray_sandbox

from ..support.helpers import run_python


def test_on_a_real_ray(extra, unavailable):
    extra("ray")
    if not ray_sandbox.is_available():
        unavailable("Ray is started only in a network namespace, and this system allows none")
    command = ray_sandbox.command(
        "-m", "pytest", "-q", "--tb=short", "tests/integrations/ray_cases.py"
    )
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ray_is_started_nowhere_else():
    with pytest.raises(RuntimeError, match="only under"), ray_sandbox.local_ray():
        pass


def test_a_forked_writer_numbers_its_adds_apart(extra):
    extra("ray")
    source = """
        import os
        from replaymem.integrations.ray.adding import _writer
        name = _writer.name
        if os.fork() == 0:
            os._exit(_writer.name != name)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(source) == "1\n"
