import contextlib
import functools
import os
import shutil
import subprocess
import sys
import textwrap
import threading
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from replaymem._core.values.columns import use_vector_kernels

from .support.redis_server import RedisServer

_COMMON = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", derandomize=True, max_examples=150, **_COMMON)
settings.register_profile("soak", max_examples=500, stateful_step_count=150, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--no-missing-extras", action="store_true", help="fail instead of skipping")
    parser.addoption("--only-extras", action="store_true", help="run just what could be skipped")
    parser.addoption("--lerobot-folder", action="append", help="for lerobot_cases.py")


def pytest_runtest_setup(item):
    for system, is_here in [("linux", sys.platform == "linux"), ("posix", os.name == "posix")]:
        if item.get_closest_marker(system) and not is_here:
            pytest.skip(f"it needs {system}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Elsewhere, a test ends where it asks for a shared buffer or a directory and is refused."""
    try:
        return (yield)
    except NotImplementedError as refusal:
        if sys.platform != "linux" and "needs Linux" in str(refusal):
            pytest.skip(str(refusal))
        raise


def pytest_collection_modifyitems(config, items):
    if config.option.only_extras:
        items[:] = [item for item in items if {"extra", "unavailable"} & set(item.fixturenames)]


@pytest.fixture
def extra(request):
    """Imports a heavy optional package, or skips the test if that is allowed."""
    if request.config.option.no_missing_extras:
        return import_module
    return functools.partial(pytest.importorskip, exc_type=ImportError)  # as our integrations raise


@pytest.fixture(scope="session")
def data():
    return Path(__file__).parent / "data"


@pytest.fixture(params=["vector", "portable"])
def kernels(request):
    """Runs a test on each set of kernels."""
    wanted = request.param == "vector"
    if use_vector_kernels(wanted) != wanted:
        pytest.skip("this processor has no vector float16 conversion")
    yield
    use_vector_kernels(True)


@pytest.fixture
def unavailable(request):
    """Skips the test for a reason, or fails it if no test may be skipped."""
    return pytest.fail if request.config.option.no_missing_extras else pytest.skip


@pytest.fixture
def program(unavailable):
    """Finds an installed program, by any of its names."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        return path or unavailable(f"{names[0]} is not installed")

    return find


@pytest.fixture
def redis_server(program, tmp_path):
    program("redis-server")
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@pytest.fixture
def in_private_mounts(program):
    """Runs a script that may mount file systems, and returns what it printed."""
    unshare = [program("unshare"), "--mount", *(["--map-root-user"] * (os.geteuid() != 0))]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mounts")

    def run(source, *arguments):
        command = [*unshare, sys.executable, "-c", textwrap.dedent(source), *arguments]
        return subprocess.check_output(command, text=True)

    return run


@pytest.fixture
def staging(extra, monkeypatch):
    """A `DeviceSampler` on the CPU stages its batches, as one on a GPU does."""
    extra("torch")
    module = "replaymem.integrations._device"
    monkeypatch.setattr(extra(f"{module}.sampler"), "stager_for", extra(f"{module}.staged").Stager)


@pytest.fixture(scope="session")
def _arrow_children():
    with contextlib.ExitStack() as opened:
        yield opened, []


@pytest.fixture
def one_arrow_child(_arrow_children, monkeypatch):
    """Loads of LeRobot's folders share a process, whose start takes longer than they do."""
    from replaymem.datasets.readers import child, lerobot_meta

    opened, started = _arrow_children
    owner = os.getpid(), threading.get_ident()

    @contextlib.contextmanager
    def lent(program):
        if not started or started[-1].poll() is not None:
            started.append(opened.enter_context(child.start_child(program)))
        try:
            yield started[-1]
        finally:
            with contextlib.suppress(ValueError):  # it lets go of its file to open another
                child.ChildFile(Path(), "", started[-1])._ask("names")

    def start(program):
        is_owner = (os.getpid(), threading.get_ident()) == owner  # others would mix up its answers
        return (lent if is_owner else child.start_child)(program)

    monkeypatch.setattr(lerobot_meta, "start_child", start)
