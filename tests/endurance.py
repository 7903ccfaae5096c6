"""Many steps through every kind of call, with flat memory and no leaked reference.

Run as `python -m tests.endurance STEPS`. Linux only.
"""

import contextlib
import gc
import pickle
import sys

import numpy as np

from benchmarks.workloads.buffer import resident_bytes
from replaymem import Field, ReplayBuffer, ReplayMemory

ROUND_STEPS, ENVS, CAPACITY = 1000, 4, 3000


class Exercise:
    def __init__(self):
        obs = {"image": Field((2, 300), "uint8"), "joints": Field((3,), "float32", "float16")}
        action = Field((), "int64")
        self.plain = ReplayBuffer(CAPACITY, Field((2,), "float32"), action)
        self.rich = ReplayBuffer(
            CAPACITY,
            obs,
            action,
            num_envs=ENVS,
            frame_stack={"image": 2},
            alpha=0.6,
            compress=True,
            shared=True,
        )
        self.memory = ReplayMemory(CAPACITY, (2,), 1)
        self.states = list(np.arange(801, dtype=np.float32).repeat(2).reshape(-1, 2))
        self.episode = [(0, 1.0, state) for state in self.states[1:101]]
        frames = np.arange(27)[:, None, None, None] + np.zeros((ENVS, 2, 300)) + [[0], [1]]
        self.stacks = [{"image": frame, "joints": np.zeros((ENVS, 3))} for frame in frames]
        self.flags, self.numbers = np.zeros(ENVS, bool), np.arange(ENVS)
        self.watched = [
            *self.states,
            *self.stacks,
            self.flags,
            self.numbers,
            self.episode,
            self.rich,
        ]

    def round(self, number):
        for step in range(800):
            self.plain.add(self.states[step], step, 1.0, self.states[step + 1], step % 97 == 0)
        self.memory.add_episode(self.states[0], self.episode)
        for step in range(25):
            obs, next_obs = self.stacks[step : step + 2]
            self.rich.add_vector(obs, self.numbers, self.numbers, next_obs, self.flags, self.flags)

        batch = self.plain.sample(32)
        assert (batch.next_obs[:, 0] == batch.action + 1).all()
        old = self.memory.batch(32)
        assert (old.state_2 == old.state_1 + 1).all()
        batch = self.rich.sample(16, n_step=3)
        assert (batch.obs["image"][:, 1] == batch.obs["image"][:, 0] + 1).all()
        self.rich.update_priorities(batch.ids, batch.reward + 1)
        self.rich.sample_sequences(2, 5)
        with contextlib.suppress(ValueError):
            self.plain.add(self.states[0], 0, np.nan, self.states[1], False)
        with contextlib.suppress(ValueError):
            self.rich.add(self.stacks[0], 0, 0, self.stacks[1], False)
        if number % 50 == 0:
            pickle.loads(pickle.dumps((self.rich, self.memory)))
            ReplayBuffer.attach(self.rich.handle()).relabel(lambda rows: rows.reward)

    def footprint(self):
        gc.collect()
        # Python's cache of attribute lookups keeps up to 4,096 names alive.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        references = sum(map(sys.getrefcount, self.watched))
        return resident_bytes(), sys.getallocatedblocks(), references


def main(steps):
    exercise, rounds = Exercise(), int(steps) // ROUND_STEPS
    for number in range(400):
        exercise.round(number)
    before = exercise.footprint()
    for number in range(rounds):
        exercise.round(number)
    resident, objects, references = np.subtract(exercise.footprint(), before)
    print(f"{rounds * ROUND_STEPS:,} steps: {resident:+,} bytes, {objects:+,} objects")
    assert (references, objects < 500, resident < 8 << 20) == (0, True, True)


if __name__ == "__main__":
    main(*sys.argv[1:])
