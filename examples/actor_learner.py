"""Actors in other processes play CartPole into one buffer, while a learner fits values to it.

By default they share memory. With --link they connect as they would from other machines, and act
on the weights that the learner sends back. With --ray they run on a Ray cluster that is already
started. Needs gymnasium.
"""

import argparse
import multiprocessing
import time

import gymnasium
import numpy as np

import replaymem as rm
from replaymem.integrations.gymnasium import Record

ENVS_PER_ACTOR, GAMMA = 8, 0.9
FIELDS = rm.Field((4,), "float32"), rm.Field((), "int64")
PUSHES = np.array([[0, -0.2, 0, 0.3], [0, 0.2, 0, -0.3]])


def act(buffer, number, steps):
    """Each actor owns a run of the buffer's env numbers."""
    envs = gymnasium.make_vec("CartPole-v1", num_envs=ENVS_PER_ACTOR)
    envs = Record(envs, buffer, first_env=number * ENVS_PER_ACTOR)
    envs.reset(seed=number)
    for _ in range(steps):
        envs.step(envs.action_space.sample())


def act_remotely(ticket, number, steps):
    """Returns how many of the learner's weights it used."""
    rng, used = np.random.default_rng(number), set()
    with rm.connect(ticket) as remote:
        envs = gymnasium.make_vec("CartPole-v1", num_envs=ENVS_PER_ACTOR)
        envs = Record(envs, remote, first_env=number * ENVS_PER_ACTOR)
        obs, _ = envs.reset(seed=number)
        for step in range(steps):
            if step % 20 == 0:
                used.add(published := remote.latest())
            # Each push is judged by the value of the state that it roughly leads to.
            left, right = (features(obs + push) @ np.frombuffer(published) for push in PUSHES)
            explores = rng.random(len(obs)) < 0.2
            obs, *_ = envs.step(np.where(explores, rng.integers(2, size=len(obs)), right > left))
    return len(used)


def features(obs):
    scaled = np.column_stack([np.ones(len(obs)), obs / [1, 2, 0.2, 3]])
    return (scaled[:, :, None] * scaled[:, None, :]).reshape(len(obs), -1)


def learn(buffer, actors_are_busy, publish=None):
    """TD learning of the value of the actors' policy. Returns that of an upright pole."""
    weights, updates = np.zeros(25), 0
    while actors_are_busy() or updates < 300:
        if not len(buffer):
            if not actors_are_busy():
                raise RuntimeError("the actors added nothing")
            time.sleep(0.01)
            continue
        batch = buffer.sample(256, n_step=3, gamma=GAMMA)
        seen = features(batch.obs)
        errors = (
            batch.reward + batch.discount * (features(batch.next_obs) @ weights) - seen @ weights
        )
        weights += 0.3 * (batch.weight * errors) @ seen / batch.weight.sum()
        buffer.update_priorities(batch.ids, abs(errors) + 1e-3)
        updates += 1
        if publish:
            publish(weights.tobytes())
    print(f"{len(buffer):,} transitions, {updates:,} updates; upright is worth {weights[0]:.1f}")
    return weights[0]


def on_shared_memory(actors, steps):
    buffer = rm.ReplayBuffer(
        100_000, *FIELDS, num_envs=actors * ENVS_PER_ACTOR, alpha=0.6, shared=True
    )
    with multiprocessing.get_context("spawn").Pool(actors) as pool:
        playing = pool.starmap_async(act, [(buffer, number, steps) for number in range(actors)])
        value = learn(buffer, lambda: not playing.ready())
        playing.get()
    return value


def over_a_link(actors, steps):
    buffer = rm.ReplayBuffer(100_000, *FIELDS, num_envs=actors * ENVS_PER_ACTOR, alpha=0.6)
    with rm.serve(buffer) as server, multiprocessing.get_context("spawn").Pool(actors) as pool:
        server.publish(np.zeros(25).tobytes())
        jobs = [(server.ticket, number, steps) for number in range(actors)]
        playing = pool.starmap_async(act_remotely, jobs)
        learn(buffer, lambda: not playing.ready(), server.publish)
        used = playing.get()
    lengths = buffer.episodes().length
    first, last = lengths[:20].mean(), lengths[-40:-20].mean()
    print(f"The actors used {used} weights, and their episodes grew from {first} to {last} steps")
    return buffer, used


def on_ray(actors, steps):
    import ray

    from replaymem.integrations.ray import ShardedBuffer

    with ShardedBuffer(100_000, *FIELDS, num_envs=actors * ENVS_PER_ACTOR, alpha=0.6) as buffer:
        playing = [ray.remote(act).remote(buffer, number, steps) for number in range(actors)]
        value = learn(buffer, lambda: ray.wait(playing, num_returns=actors, timeout=0)[1])
        ray.get(playing)
    return value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5000, help="of each actor's environments")
    parser.add_argument("--ray", metavar="ADDRESS", nargs="?", const="auto", help="default: auto")
    parser.add_argument("--link", action="store_true")
    options = parser.parse_args()
    if options.ray:
        import ray

        ray.init(address=options.ray)
    run = on_ray if options.ray else over_a_link if options.link else on_shared_memory
    run(options.actors, options.steps)
