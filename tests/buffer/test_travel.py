"""Buffers that reach another process, by any pickler and any way of starting it."""

import copy
import io
import multiprocessing
import os
import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv

from replaymem import ReplayBuffer, ReplayMemory
from replaymem.integrations.gymnasium import Record

from ..support.environments import Wanderer
from ..support.helpers import numbered_episode, run_python, scalar_buffer, walk

pytestmark = [
    pytest.mark.linux,
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        yield workers


def filled(**options):
    buffer = scalar_buffer(1000, **options)
    walk(buffer, range(1001))
    return buffer


def draw(buffer):
    return tuple(getattr(buffer, "buffer", buffer).sample(20).ids.tolist())


def unpickled(function, blob):
    return function(pickle.loads(blob))


def record(buffer):
    env = buffer if isinstance(buffer, Record) else Record(Wanderer(), buffer)
    env.reset(seed=0)
    env.step(0)
    return len(env.buffer)


def recorder(buffer, number):
    return Record(Wanderer(), buffer, first_env=number)


@pytest.mark.parametrize(
    ("start", "place"), [("fork", "shared"), ("forkserver", "shared"), ("spawn", "directory")]
)
def test_every_row_that_a_vectors_workers_record_arrives(start, place, tmp_path):
    options = {place: tmp_path if place == "directory" else True}
    with ReplayBuffer.for_env(Wanderer(), 99, num_envs=2, **options) as buffer:
        makers = [lambda n=n: recorder(buffer, n) for n in range(2)]
        envs = AsyncVectorEnv(makers, context=start, autoreset_mode="SameStep")
        envs.reset(seed=0)
        for _ in range(10):
            envs.step(np.zeros(2, int))
        envs.close()
        assert len(buffer) == 20


def test_every_row_that_sb3s_workers_record_arrives(extra):
    vector = extra("stable_baselines3.common.vec_env").SubprocVecEnv
    buffer = ReplayBuffer.for_env(Wanderer(), 99, shared=True)
    envs = vector([partial(recorder, buffer, 0)])
    envs.reset()
    for _ in range(10):
        envs.step(np.zeros(1, int))
    envs.close()
    assert len(buffer) == 10


def record_by_handle(handle):
    return record(ReplayBuffer.attach(handle))


def test_a_shared_buffer_in_a_cloudpickle_is_a_copy_that_is_refused_while_it_lasts(pool, tmp_path):
    buffer = ReplayBuffer.for_env(Wanderer(), 9, shared=True)
    record(buffer)
    (tmp_path / "sent").write_bytes(blob := cloudpickle.dumps(buffer))
    with pytest.raises(ValueError, match=r"private copy.*handle"):
        pool.apply(unpickled, (record, blob))
    source = """
        import pathlib, sys, pytest
        from tests.buffer.test_travel import record, unpickled

        with pytest.raises(ValueError, match="private copy"):  # in no child, as in a task of Ray's
            unpickled(record, pathlib.Path(sys.argv[1]).read_bytes())
    """
    run_python(source, tmp_path / "sent")
    assert [pool.apply(record_by_handle, [buffer.handle()]), len(buffer)] == [2, 2]
    assert len(pickle.loads(blob)) == 1
    buffer.close()
    assert [pool.apply(unpickled, (record, blob)) for _ in range(2)] == [2, 2]


class Subclass(ReplayBuffer):
    pass


def test_a_subclass_in_a_directory_is_sent_itself_and_its_copy_refused(pool, tmp_path):
    with Subclass.for_env(Wanderer(), 9, directory=tmp_path) as buffer:
        assert [pool.apply(record, [buffer]), len(buffer)] == [1, 1]
        with pytest.raises(ValueError, match="private copy"):
            record(copy.deepcopy(buffer))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("dumps", [None, pickle.dumps, cloudpickle.dumps])
def test_a_worker_cannot_record_into_a_private_copy(pool, dumps, wrapped):
    buffer = ReplayBuffer.for_env(Wanderer(), 9)
    sent = Record(Wanderer(), buffer) if wrapped else buffer
    call = (record, [sent]) if dumps is None else (unpickled, [record, dumps(sent)])
    with pytest.raises(ValueError, match="private copy"):
        pool.apply(*call)


def test_a_wrapper_that_was_built_before_a_fork_refuses_the_copy():
    env = Record(Wanderer(), ReplayBuffer.for_env(Wanderer(), 9))
    env.reset()
    if (child := os.fork()) == 0:
        try:
            env.step(0)
        except ValueError as error:
            os._exit("private copy" in str(error))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_shared_buffer_is_refused_unless_it_is_meant(clone):
    buffer = ReplayBuffer.for_env(Wanderer(), 9, shared=True)
    with pytest.raises(ValueError, match="private copy"):
        record(clone(buffer))
    assert record(copy.copy(clone(buffer))) == 1


def test_a_copy_is_accepted_once_its_original_is_closed():
    with ReplayBuffer.for_env(Wanderer(), 9, shared=True) as buffer:
        earlier = pickle.loads(pickle.dumps(buffer))
    assert record(earlier) == 1


def test_a_checkpoint_by_cloudpickle_is_a_snapshot(pool, tmp_path):
    buffer, file = filled(shared=True), io.BytesIO()
    cloudpickle.dump(buffer, file)
    (tmp_path / "kept").write_bytes(cloudpickle.dumps(buffer))
    expected = draw(buffer)
    buffer.clear()
    assert pool.apply(unpickled, (len, file.getvalue())) == 1000
    assert unpickled(draw, file.getvalue()) == expected
    source = """
        import pickle, sys
        buffer = pickle.load(open(sys.argv[1], "rb"))
        print(len(buffer), tuple(buffer.sample(20).ids.tolist()))
    """
    assert run_python(source, tmp_path / "kept") == f"1000 {expected}\n"


def test_a_checkpoint_that_interrupts_a_send_holds_its_rows():
    buffer, kept = filled(shared=True), []

    def signal_handler():
        kept.append(pickle.dumps(buffer))

    class Interrupted:
        def __reduce__(self):
            signal_handler()
            return int, ()

    ForkingPickler.dumps(Interrupted())
    buffer.close()
    assert len(pickle.loads(kept[0])) == 1000


def empty_buffer():
    return ReplayBuffer.for_env(Wanderer(), 9)


def test_recording_goes_on_in_a_resumed_buffer_and_in_a_workers_result(pool, tmp_path):
    buffer = pool.apply(empty_buffer)
    assert record(buffer) == 1
    assert record(pickle.loads(pickle.dumps(buffer))) == 2
    (tmp_path / "kept").write_bytes(pickle.dumps(buffer))
    source = """
        import pathlib, pickle, sys
        from tests.buffer.test_travel import record

        path = pathlib.Path(sys.argv[1])
        record(buffer := pickle.loads(path.read_bytes()))
        path.write_bytes(pickle.dumps(buffer))
    """
    run_python(source, tmp_path / "kept")
    assert pool.apply(unpickled, (record, (tmp_path / "kept").read_bytes())) == 3


def filled_memory():
    np.random.seed(0)
    memory = ReplayMemory(1000, (2,), 1)
    memory.add_episode(*numbered_episode(0, 1000))
    return memory


@pytest.mark.parametrize("build", [filled, filled_memory])
def test_copies_that_are_sent_draw_apart_and_repeatably(pool, build):
    def streams():
        buffer = build()
        return [*pool.map(draw, [buffer] * 3, chunksize=1), draw(buffer)]

    assert len(set(first := streams())) == 4
    assert streams() == first
    assert first[-1] == draw(build())


@pytest.mark.parametrize("build", [filled, filled_memory])
@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_one_pickle_gives_each_worker_another_stream_and_its_writer_the_same(pool, dumps, build):
    blob = dumps(buffer := build())
    assert len({pool.apply(unpickled, (draw, blob)) for _ in range(3)}) == 3
    assert unpickled(draw, blob) == draw(buffer)


def test_a_worker_resumes_an_earlier_runs_pickle_though_the_process_ids_agree(pool, monkeypatch):
    with monkeypatch.context() as earlier_run:
        earlier_run.setattr("replaymem._buffer.travel._program", lambda: -1)
        blob = pickle.dumps(buffer := filled())
    assert pool.apply(unpickled, (draw, blob)) == draw(buffer)


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"alpha": 1}])
def test_seed_restarts_the_stream_as_if_built_with_it(options):
    buffer = filled(**options)
    draw(buffer)
    buffer.seed(7)
    with pytest.raises(ValueError, match="seed must be at least 0"):
        buffer.seed(-1)
    assert draw(buffer) == draw(filled(**options, seed=7)) != draw(filled(**options))
