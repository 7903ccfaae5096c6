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


def test_a_forked_writer_has_a_name_of_its_own(extra):
    extra("ray")
    source = """
        import os
        import replaymem as rm
        from replaymem.integrations.ray.outboxes import Outboxes
        outboxes = Outboxes(rm.blocks.spec_of(rm.ReplayBuffer(9, *[rm.Field((), "int64")] * 2)))
        outboxes.put_back(0, first := outboxes.fill(0, "end_episode", (), {}))
        is_child = os.fork() == 0
        is_same = outboxes.fill(0, "end_episode", (), {}).writer == first.writer
        if is_child:
            os._exit(is_same)
        print(is_same, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(source) == "True 0\n"
