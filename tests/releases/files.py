"""python files.py REPORT write|read FOLDER: stores one of everything, or reads it and uses it.

Every release runs this, so what the first one lacked is under `HAS_EPISODES`.
"""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import pickle
import sys
import types
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import replaymem as rm
from replaymem import Field, prefs, training
from replaymem.cli import main
from replaymem.compat.shared_running_stats import NumpySharedRunningStats

HAS_EPISODES = hasattr(rm, "Mixture")
NESTED = {"image": Field((4, 20, 20), "uint8"), "rest": (Field(3, "float32", "float16"),)}
EVERYTHING = {"frame_stack": {"image": 4}, "alpha": 0.6, "compress": True, "num_envs": 3}
EVERYTHING["extras"] = {"cost": Field(2, "float64")}
# Each has its capacity, obs, options, and how many steps every environment takes.
BUFFERS = {
    "empty": (5, Field((), "int8"), {}, 0),
    "plain": (50, Field(3, "float32"), {}, 30),
    "wrapped": (50, Field(3, "float32"), {"alpha": 1, "num_envs": 2}, 70),
    "last axis": (40, Field((9, 9, 6), "uint8"), {"frame_stack": 2, "stack_axis": -1}, 60),
    "everything": (100, NESTED, EVERYTHING, 60),
    # Its rows, its tree and its frames each reach past a huge page.
    "large": (600_000, Field((2, 6000), "uint8"), {"frame_stack": 2, "alpha": 0.5}, 900),
}
if HAS_EPISODES:
    LIMITED = EVERYTHING | {"summed": ["cost"], "limit": rm.RateLimit(2, slack=1e6)}
    BUFFERS["limited"] = (100, NESTED, LIMITED, 60)


def each_field(function, fields):
    if isinstance(fields, Field):
        return function(fields)
    if isinstance(fields, dict):
        return {key: each_field(function, part) for key, part in fields.items()}
    return tuple(each_field(function, part) for part in fields)


def value_at(fields, time):
    """Along its first axis, each value is the one before it shifted by a step."""

    def value(field):
        rows = np.arange(field.shape[0] if field.shape else 1) + time
        values = rows[:, None] * 7 + np.arange(np.prod(field.shape[1:], dtype=int)) // 50
        return (values % 100).reshape(field.shape).astype(field.dtype)

    return each_field(value, fields)


def play(buffer, times):
    fields = buffer.fields
    for time, env in itertools.product(times, range(buffer.num_envs)):
        now = time + 17 * env
        obs, next_obs = (value_at(fields["obs"], now + step) for step in range(2))
        action, extras = (value_at(fields[name], now) for name in ["action", "extras"])
        buffer.add(obs, action, now / 4, next_obs, now % 13 == 0, now % 19 == 0, env, extras)
    if buffer.alpha is not None and len(buffer):
        buffer.update_priorities(ids := buffer.ids()[::3], np.arange(len(ids)) % 5)
    return buffer


def build(name, kind=rm.ReplayBuffer, **place):
    capacity, obs, options, steps = BUFFERS[name]
    return play(kind(capacity, obs, Field((), "int64"), seed=1, **options, **place), range(steps))


def use_buffer(buffer):
    """What it holds and draws, and again after more steps."""
    seen = {"options": [buffer.capacity, buffer.num_envs, buffer.alpha, repr(buffer.fields)]}
    for stage in ["as stored", "after more steps"]:
        stats = {key: value for key, value in buffer.stats().items() if key != "nbytes"}
        seen[stage] = [stats, buffer.get(buffer.ids()), buffer.get(buffer.ids(), 4, 0.9)]
        if len(buffer):
            seen[stage] += [buffer.sample(40, 3), buffer.sample_sequences(9, 4)]
            seen[stage] += [buffer.sample_sequences(9, 30, pad=True)]
        if len(buffer) and HAS_EPISODES:  # nothing random, so that every release draws alike
            ids = buffer.ids()
            walks = [buffer.walk(ids, -5, across=across) for across in [False, True]]
            seen[f"episodes {stage}"] = [buffer.locate(ids), buffer.take(ids), walks]
        steps = max(stats["added"] // buffer.num_envs, 1)
        play(buffer, range(steps, steps + 25))
    return seen


def memory():
    np.random.seed(0)
    built = rm.ReplayMemory(20, (2,), 1)
    for first, steps in enumerate([5, 1, 1, 9, 2, 7, 1]):
        built.add_episode([first, 0], [(n, first, [first, n + 1]) for n in range(steps)])
    return built


def use_memory(loaded):
    loaded.add_episode([9, 9], [(1, 2, [3, 4])] * 3)
    batches = loaded.batch(idxs=range(20)), loaded.batch(9), loaded.buffer.sample(9, 2)
    return batches, loaded.current_stats(), loaded.state_free_slots, loaded.state_1_idx


def segment(number):
    built = rm.Segment()
    for step in range(3):
        built.append(np.full((2, 2), number + step, np.uint8), step)
    built.finalise()
    return built


def database(make=lambda number: {"obs": np.arange(4.0) + number, "note": "é"}):
    built = rm.PrefDB(4.0)
    for number in range(6):
        built.append(make(number), make(number + 1), (1.0, 0.0) if number % 2 else 0.25)
    return built


def use_database(loaded):
    loaded.append(*(loaded.segments[key] for key in loaded.prefs[-1][:2]), 1)
    return loaded.maxlen, loaded.prefs, loaded.seg_refs, loaded.segments


def study(path):
    built, numbers = prefs.Study(path), range(6)
    clips = [{"obs": np.arange(5.0) + n, "reward": np.full(4, n)} for n in numbers]
    ids = built.add_clips(clips, [np.full((4, 8, 8), n, np.uint8) for n in numbers])
    built.add_queries(ids[prefs.draw_pairs(6, 12, seed=0)])
    built.simulate(prefs.Crowd([0.9, 0.7, 0.6]), 2, seed=0)
    built.add_vote("c2", "c1", "skip", "Zoë")
    path.with_suffix(".csv").write_text("left,right,choice,worker\nc4,c3,left,a\nc1,c2,tie,b\n")
    built.import_votes(path.with_suffix(".csv"))
    return built


def use_study(loaded):
    seen = [loaded.votes(), [(loaded.clip(id), loaded.frames(id)) for id in loaded.clip_ids()]]
    seen += [loaded.import_votes(loaded.path.with_suffix(".csv"))]
    loaded.add_vote("c6", "c5", "left", "Zoë")
    databases = [(db.prefs, db.segments) for db in loaded.pref_dbs(0.3, "dawid-skene")]
    return {
        "stored": [*seen, loaded.queries(), loaded.votes()._replace(time=None)],
        "result of aggregate": loaded.aggregate("dawid-skene"),
        "result of pref_dbs": databases,
    }


def statistics():
    built = rm.RunningStats((2,))
    built.update([[1, 1e9], [2, 1e9 + 4]])
    return built


def use_statistics(loaded):
    loaded.update([[7, 1e9]])
    return loaded.count, loaded.mean, loaded.var, loaded.normalize([0, 1e9])


def coach_statistics():
    built = NumpySharedRunningStats("name")
    built.set_params([2], (-3, 3))
    built.push(np.arange(6).reshape(3, 2))
    return built


def use_coach_statistics(loaded):
    loaded.push([[4, 4]])
    return loaded.n, loaded.mean, loaded.std, loaded.normalize([0, 99])


def self_play(path):
    built = training.Storage(path, 9, -1)
    for step in range(3):
        built.on_action_planned(step, [1, step], None)
        move = types.SimpleNamespace(state=np.full(2, step), reward=step, is_terminal=step == 2)
        built.on_step_taken(step, move, None)
    return built


def sb3_buffer():
    from gymnasium import spaces

    from replaymem.integrations.sb3 import ReplayBuffer

    built = ReplayBuffer(12, spaces.Box(0, 99, (2,)), spaces.Discrete(2), "cpu", 2, n_steps=2)
    for step in range(8):
        obs = np.full((2, 2), step)
        built.add(obs, obs + 1, np.ones(2), np.ones(2), np.array([step == 3, False]), [{}, {}])
    return built


def use_sb3_buffer(loaded):
    loaded.add(np.ones((2, 2)), np.ones((2, 2)), np.ones(2), np.ones(2), np.zeros(2), [{}, {}])
    return loaded.pos, loaded.full, loaded.sample(20)


def cleanrl_buffer():
    from gymnasium import spaces

    from replaymem.integrations.cleanrl import ReplayBuffer

    built = ReplayBuffer(12, spaces.Box(0, 99, (2,)), spaces.Discrete(2), "cpu", 2)
    use_sb3_buffer(built)
    return built


def use_torchrl_buffer(loaded):
    import torch
    from tensordict import TensorDict

    steps, done = torch.arange(5.0)[:, None], torch.arange(5)[:, None] == 4
    following = {"observation": steps + 1, "reward": steps, "done": done, "terminated": done}
    loaded.extend(TensorDict({"observation": steps, "action": -steps, "next": following}, [5]))
    return loaded.sample().to_dict()


def torchrl_buffer():
    from replaymem.integrations.torchrl import ReplayBuffer

    use_torchrl_buffer(built := ReplayBuffer(8, batch_size=9, alpha=0.5, n_step=2, seed=0))
    return built


def episode_objects():
    buffer = build("everything")
    mixture = rm.Mixture([buffer, build("everything")], [1, 3])
    return [mixture, buffer.sample_windows(2, 2), buffer.locate([99]), rm.RateLimit(2)]


def recorder():
    import gymnasium

    from replaymem.integrations.gymnasium import Record

    env = gymnasium.make("CartPole-v1").unwrapped
    built = Record(env, rm.ReplayBuffer.for_env(env, 9))
    built.reset(seed=0)
    built.step(0)
    return built


def use_recorder(loaded):
    loaded.step(1)
    return loaded.buffer.get(loaded.buffer.ids())


def dataset():
    from replaymem.integrations.torch import ReplayDataset

    return ReplayDataset(build("plain"), 4, count=2)


def plain_objects():
    """Of the public classes whose attributes say it all."""
    buffer, crowd = build("everything"), prefs.Crowd([0.9, 0.5], quota=9)
    votes, tracker = crowd.vote([1, 0.5, 0], 2, seed=0), training.ReturnTracker()
    tracker.on_step_taken(0, types.SimpleNamespace(reward=2), None)
    numbers = database(lambda number: [number, 1])
    return [
        *[NESTED, buffer.sample(3), buffer.sample_sequences(2, 2), memory().batch(2), segment(1)],
        *[numbers.segments, numbers.sample(2, seed=0), crowd, votes, tracker],
        *[prefs.aggregate(*votes), self_play("examples"), self_play("").sample(2, seed=0)],
    ]


def pickles():
    """For each: how to build it, and how to use it once loaded."""
    later = {
        "cleanrl buffer": (cleanrl_buffer, use_sb3_buffer),
        "torchrl buffer": (torchrl_buffer, use_torchrl_buffer),
        "episode objects": (episode_objects, lambda loaded: [loaded[0].sample(8), *loaded[1:]]),
    }
    return {
        **(later if HAS_EPISODES else {}),
        **{f"{name} buffer": (lambda name=name: build(name), use_buffer) for name in BUFFERS},
        "shared buffer": (lambda: build("everything", shared=True), use_buffer),
        "memory": (memory, use_memory),
        "database": (database, use_database),
        "database of segments": (lambda: database(segment), use_database),
        "statistics": (statistics, use_statistics),
        "coach statistics": (coach_statistics, use_coach_statistics),
        "sb3 buffer": (sb3_buffer, use_sb3_buffer),
        "recorder": (recorder, use_recorder),
        "dataset": (dataset, list),
        "plain objects": (plain_objects, list),
    }


def sharded_kind():
    from replaymem.integrations.ray import ShardedBuffer

    return ShardedBuffer


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(map(str, arguments))) == 0
    return printed.getvalue()


def write(folder):
    for name in BUFFERS:
        with build(name, directory=folder / f"{name} directory") as buffer:
            buffer.save(folder / f"{name}.npz")
    for name, (make, _) in pickles().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make()))
    with build("everything", sharded_kind()) as sharded:
        sharded.save(folder / "sharded")
    memory().buffer.save(folder / "memory.npz")
    database().save(folder / "database.npz")
    database(segment).save(folder / "database.pkl.gz")
    kept = study(folder / "study.db")
    (folder / "study.pickle").write_bytes(pickle.dumps([kept, kept.queries(), kept.votes()]))
    statistics().save(folder / "statistics.npz")
    coach_statistics().save_state_to_checkpoint(folder, "3_Step-1.ckpt.obs")
    self_play(folder / "examples").store()
    command("clips", folder / "plain.npz", folder / "crowd", "--count", 9, "--length", 2)
    command("workers", folder / "crowd", "--count", 4)
    command("preferences", folder / "crowd", "--count", 20, "--per-query", 2)


def read(folder):
    for name in [name for name in BUFFERS if (folder / f"{name}.npz").exists()]:
        yield f"{name} checkpoint", use_buffer(rm.ReplayBuffer.load(folder / f"{name}.npz"))
        report = json.loads(command("inspect", folder / f"{name}.npz", "--json"))
        summaries = {key: report.pop(key, None) for key in ["returns", "lengths"]}
        yield f"{name} report", report | {"result of inspect": summaries}
        for turn in ["", " again"]:
            with rm.ReplayBuffer.open(folder / f"{name} directory") as buffer:
                yield f"{name} directory{turn}", use_buffer(buffer)
    for name, (_, use) in pickles().items():
        np.random.seed(0)
        if (path := folder / f"{name}.pickle").exists():
            yield f"{name} pickle", use(pickle.loads(path.read_bytes()))
    with sharded_kind().load(folder / "sharded") as sharded:
        yield "sharded checkpoint", use_buffer(sharded)
    yield "memory checkpoint", use_buffer(rm.ReplayBuffer.load(folder / "memory.npz"))
    for name in ["database.npz", "database.pkl.gz"]:
        yield name, use_database(rm.PrefDB.load(folder / name))
    yield "study", use_study(prefs.Study(folder / "study.db"))
    yield "study pickle", pickle.loads((folder / "study.pickle").read_bytes())
    yield "statistics", use_statistics(rm.RunningStats.load(folder / "statistics.npz"))
    coach, storage = NumpySharedRunningStats("name"), training.Storage(folder / "examples", 9, -1)
    coach.restore_state_from_checkpoint(folder, "obs")
    storage.load()
    yield from [("coach statistics", use_coach_statistics(coach)), ("self-play", storage.big_bag)]
    command("features", folder / "crowd", "--per-query", 2)
    for path in sorted((folder / "crowd").glob("*.pbz2")):
        yield path.name, json.loads(command("inspect", path, "--json")) | {"bytes": None}


def digest(value):
    """As JSON. Sequences and objects become dicts, so that they may gain parts."""
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return f"{array.dtype.str} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    if isinstance(value, Field | Path | str | int | float | None):
        return repr(value)
    if isinstance(value, Mapping):
        parts = {**value, "<keys>": len(value) if all(type(key) is int for key in value) else None}
    elif isinstance(value, list | tuple | deque):
        parts = {**dict(enumerate(value)), "<length>": len(value)}
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        parts = {name: part for name, part in vars(value).items() if not name.startswith("_")}
    return {"<type>": type(value).__name__} | {
        str(key): digest(part) for key, part in parts.items()
    }


if __name__ == "__main__":
    from benchmarks.ray_sandbox import local_ray

    report, task, folder = sys.argv[1:]
    with local_ray():
        named = {"write": write, "read": read}[task](Path(folder)) or []
        found = {name: digest(value) for name, value in named}
    Path(report).write_text(json.dumps([str(Path(rm.__file__).parent), found]))
