"""Long runs, large buffers and interruptions."""

import os

import numpy as np
import pytest

from replaymem import Field, ReplayBuffer

from ..support.helpers import run_python

pytestmark = pytest.mark.linux


def test_memory_stays_flat_and_no_reference_leaks():
    assert run_python("from tests.endurance import main; main(1_000_000)").startswith("1,000,000")


@pytest.mark.slow
def test_a_buffer_of_more_than_4_gb():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 10 << 30:
        pytest.skip("it needs more RAM")
    frame, rows = np.zeros(1 << 20, np.int8), 4200
    with ReplayBuffer(rows, Field(1 << 17, "int64"), Field((), "int64")) as buffer:
        for step in range(rows + 50):
            obs = frame.view(np.int64) + step
            buffer.add(obs, step, 0, obs + 1, False)
        assert buffer.nbytes > 1 << 32
        for ids in np.split(buffer.ids(), 100):
            batch = buffer.get(ids)
            assert (batch.next_obs[:, [0, -1]] == ids[:, None] + 1).all()


@pytest.mark.parametrize("shared", [False, True])
def test_ctrl_c_in_any_long_call_leaves_the_buffer_and_its_file_whole(tmp_path, shared):
    source = f"""
        import signal, sys, numpy as np, replaymem as rm

        fields = rm.Field((4000,), "int32"), rm.Field((), "int64")
        buffer = rm.ReplayBuffer(1000, *fields, shared={shared})
        episode = np.arange(501, dtype="i4").repeat(4000).reshape(501, -1), range(500), np.ones(500)
        buffer.add_episode(*episode)
        buffer.save(sys.argv[1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        calls = [
            lambda: buffer.add_episode(*episode),
            lambda: buffer.sample(1000),
            lambda: buffer.save(sys.argv[1]),
            lambda: rm.ReplayBuffer.load(sys.argv[1]),
            lambda: buffer.relabel(lambda rows: rows.reward + 1),
        ]
        for turn in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0003 * (turn + 1))
                while True:
                    calls[turn % len(calls)]()
            except KeyboardInterrupt:
                pass
            for each in [buffer, rm.ReplayBuffer.load(sys.argv[1])]:
                rows = each.get(each.ids())
                assert (rows.next_obs[:, -1] == rows.action + 1).all() and len(each) % 500 == 0
                assert len(set(rows.reward[:500])) == 1
        buffer.clear()
    """
    run_python(source, tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_ctrl_c_ends_a_wait_for_another_process():
    source = """
        import os, signal, replaymem as rm

        buffer = rm.ReplayBuffer(9, rm.Field((), "int8"), rm.Field((), "int8"), shared=True)
        with buffer.paused():
            if os.fork() == 0:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.2)
                    buffer.add(0, 0, 0, 0, False)
                except KeyboardInterrupt:
                    print("interrupted", flush=True)
                os._exit(0)
            os.wait()
        print(len(buffer))
    """
    assert run_python(source) == "interrupted\n0\n"
