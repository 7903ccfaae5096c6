"""Buffers under the limits that clusters and containers set."""

import pytest

from replaymem import Field, ReplayBuffer
from replaymem._os import limits

from ..support.helpers import run_python

pytestmark = pytest.mark.linux

UNDER_A_LIMIT = """
    import resource, sys, warnings, numpy as np, replaymem as rm
    kind, place, compress, megabytes = sys.argv[1:]
    frames = np.random.default_rng(0).integers(256, size=(504, 84, 84), dtype="u1")
    obs = np.stack([frames[n : n + 501] for n in range(4)], axis=1)
    rm.set_threads(1)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    limit = (int(megabytes) << 20) + (used if kind == "RLIMIT_AS" else 0)
    resource.setrlimit(getattr(resource, kind), (limit, resource.RLIM_INFINITY))
    warnings.simplefilter("ignore")
    buffer = rm.ReplayBuffer(
        1_000_000, rm.Field((4, 84, 84), "uint8"), rm.Field((), "int64"), frame_stack=4,
        compress=compress == "True", shared=place == "shared",
        directory=None if place in ("private", "shared") else place,
    )
    try:
        while True:
            before = len(buffer)
            if before % 1000 < 500:
                buffer.add_episode(obs, range(500), np.zeros(500))
            else:
                buffer.add(obs[before % 500], before % 500, 0, obs[before % 500 + 1], False)
    except (MemoryError, OSError) as error:
        resource.setrlimit(getattr(resource, kind), (resource.RLIM_INFINITY,) * 2)
        assert len(buffer) == before
        print(buffer.nbytes >> 20, error)
    buffer.add_episode(obs, range(500), np.zeros(500))
    batch = buffer.get(buffer.ids()[::37])
    assert (batch.obs == obs[batch.action]).all()
    assert (batch.next_obs == obs[batch.action + 1]).all()
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("kind", "flag", "place"),
    [("RLIMIT_AS", "-v", place) for place in ["private", "shared", "directory"]]
    + [("RLIMIT_FSIZE", "-f", place) for place in ["shared", "directory"]],
)
def test_a_buffer_fills_until_it_truly_has_no_room(tmp_path, kind, flag, place, compress):
    printed = run_python(
        UNDER_A_LIMIT, kind, tmp_path if place == "directory" else place, compress, 250
    )
    assert int(printed.split()[0]) > 170
    assert f"ulimit {flag} is" in printed
    assert "nothing was added" in printed


@pytest.mark.unsanitized
def test_a_process_that_cannot_map_what_others_added_says_so_and_recovers():
    source = """
        import os, resource, numpy as np, replaymem as rm
        rm.set_threads(1)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20), resource.RLIM_INFINITY))
        buffer = rm.ReplayBuffer(90, rm.Field(1 << 20, "uint8"), rm.Field((), "int64"), shared=True)
        if os.fork() == 0:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            buffer.add_episode(np.full((91, 1 << 20), 7, "u1"), range(90), range(90))
            os._exit(0)
        os.wait()
        try:
            buffer.sample(1)
        except MemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        print(buffer.get([89]).next_obs.min())
    """
    refusal, value = run_python(source).splitlines()
    assert ("ulimit -v is" in refusal, value) == (True, "7")


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/jobs/7", {"jobs/memory.max": "2000000000\n", "jobs/7/memory.max": "max\n"}),
        ("0::/outside/the/container", {"memory.max": "2000000000\n"}),
        ("5:cpu:/a\n4:memory:/a:b", {"memory/a:b/memory.limit_in_bytes": "2000000000\n"}),
    ],
)
def test_the_warning_on_memory_reads_control_groups(monkeypatch, tmp_path, listing, files):
    for name, text in (files | {"listing": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_PROCESS_GROUPS", tmp_path / "listing")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    ReplayBuffer(1900, Field(10**6, "uint8"), Field((), "int64"))
    with pytest.warns(RuntimeWarning, match="2.5 GB when full, and its control group allows 2.0"):
        ReplayBuffer(2500, Field(10**6, "uint8"), Field((), "int64"))
