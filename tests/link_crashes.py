"""Actors and a learner on hosts of their own, with partitions and kills of either side.

`python -m tests.link_crashes EVENTS directory|checkpoint` says how the learner keeps its rows. Each
host is a network namespace, and so is the router between them, which reaches nothing else.
"""

import collections
import ctypes
import itertools
import logging
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

import replaymem as rm
from benchmarks import ray_sandbox
from replaymem.remote.tickets import Ticket

ACTORS, MOST_LIVES, BACKLOG = 3, 1000, 600
NEW_NETWORK = 0x40000000
NUMBERS = rm.Field((3,), "int64")  # an actor, its life, and how many steps that had added


def new_buffer(**place):
    options = {"frame_stack": 2, "compress": True, "num_envs": 2 * ACTORS}
    extras = {"previous": rm.Field((), "int64"), "step": rm.Field((), "int64")}
    return rm.ReplayBuffer(
        3_000_000, rm.Field((2, 300), "uint8"), NUMBERS, extras=extras, **options | place
    )


def states(steps):
    """They repeat, so that a wrong join would often fit."""
    stacks = np.zeros((len(steps), 2, 300), np.uint8)
    stacks[..., 7] = (np.asarray(steps)[:, None] + [0, 1]) % 2
    return stacks


def act(ticket, folder, actor, life, taken):
    rng, remote = random.Random(life), rm.connect(ticket, folder / f"spool{actor}", backlog=BACKLOG)
    count, previous, steps = 0, [-1, -1], [0, 0]
    while not (folder / "enough").exists():
        if rng.random() < 0.02:
            counts = count + np.arange(length := rng.randint(1, 40))
            actions = [[actor, life, n] for n in counts]
            extras = {"previous": [-1, *counts[:-1]], "step": np.arange(length)}
            remote.add_episode(states(range(length + 1)), actions, counts * 0, extras=extras)
        else:
            env, ends, length = rng.randrange(2), rng.random() < 0.01, 1
            obs, next_obs = states([steps[env], steps[env] + 1])
            extras = {"previous": previous[env], "step": steps[env]}
            remote.add(obs, [actor, life, count], 0, next_obs, ends, False, 2 * actor + env, extras)
            previous[env], steps[env] = (-1, 0) if ends else (count, steps[env] + 1)
        taken[actor, life] = count = count + length
        time.sleep(0.002)
    remote.flush()


def learn(ticket, folder, saves):
    """With `saves` it starts from its checkpoint, and the directory only shows what died."""
    home, saved = folder / "learner", folder / "saved"
    if (home / "ring").exists():
        buffer = rm.ReplayBuffer.open(home)
    elif saves and (folder / "has saved").exists():
        buffer = rm.ReplayBuffer.load(saved, directory=home)
    else:
        buffer = new_buffer(directory=home)
    with rm.serve(buffer, ticket=ticket):
        while True:
            time.sleep(random.uniform(0, 1))
            if saves:
                buffer.save(saved, incremental=True)
                (folder / "has saved").touch()


class Host:
    def __init__(self, number):
        self.address, self.process = f"10.9.{number}.2", None
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1
        )
        self._holder.stdout.readline()
        inside, gate = f"nsenter --net=/proc/{self._holder.pid}/ns/net ip", f"10.9.{number}.1"
        for command in [
            f"ip link add to{number} type veth peer name out netns {self._holder.pid}",
            f"ip address add {gate}/24 dev to{number}",
            f"ip link set to{number} up",
            f"{inside} address add {self.address}/24 dev out",
            f"{inside} link set out up",
            f"{inside} route add default via {gate}",
        ]:
            subprocess.run(command.split(), check=True)
        self.is_cut_off = False

    def toggle(self):
        """Packets for it vanish, and its own still leave."""
        self.is_cut_off = not self.is_cut_off
        change = "add" if self.is_cut_off else "delete"
        subprocess.run(["ip", "route", change, "blackhole", self.address], check=True)

    def start(self, work, *arguments):
        if process := os.fork():
            self.process = process
            return
        try:
            network = os.open(f"/proc/{self._holder.pid}/ns/net", os.O_RDONLY)
            assert ctypes.CDLL(None).setns(network, NEW_NETWORK) == 0
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def wait(self):
        process, self.process = self.process, None
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])

    def kill(self):
        os.kill(self.process, signal.SIGKILL)
        assert self.wait() == -signal.SIGKILL


def names(buffer, ids):
    return buffer.take(ids, ["action"]).action @ [1 << 50, 1 << 30, 1]


def check(buffer, taken, died):
    """Returns how many steps died with a learner and were not sent again."""
    steps, own = buffer.take(ids := buffer.ids()), names(buffer, ids)
    for actor in range(ACTORS):
        assert (np.diff(own[own >> 50 == actor]) > 0).all(), "a step is doubled or out of order"
    assert (steps.obs == states(steps.extras["step"])).all()
    assert (steps.next_obs == states(steps.extras["step"] + 1)).all()
    before, is_joined = buffer.walk(ids, -1)
    due = own - steps.action[:, 2] + steps.extras["previous"]
    assert (own[before] == due)[is_joined].all(), "an episode is joined across a gap"
    assert is_joined.mean() > 0.5
    added = [(a << 50) + (b << 30) + np.arange(n) for (a, b), n in np.ndenumerate(taken) if n]
    missing = set(np.setdiff1d(np.concatenate(added), own).tolist())
    assert missing <= died, f"{len(missing - died)} steps are lost"
    return len(missing)


def run(events, saves, folder, learner, actors):
    rng, ticket = random.Random(0), str(Ticket.issue(learner.address, 5555))
    taken = np.frombuffer(mmap.mmap(-1, 8 * ACTORS * MOST_LIVES), np.int64).reshape(ACTORS, -1)
    lives, died, done = [itertools.count() for _ in actors], set(), collections.Counter()

    def start_actor(number):
        actors[number].start(act, ticket, folder, number, next(lives[number]), taken)

    learner.start(learn, ticket, folder, saves)
    for number in range(ACTORS):
        start_actor(number)
    while not taken[:, 0].all():
        time.sleep(0.05)
    hosts = [learner, *actors]
    for event in rng.choices(["partition", "actor's kill", "learner's kill"], [2, 3, 1], k=events):
        time.sleep(rng.uniform(0, 0.3))
        done[event] += 1
        for host in hosts:
            if host.is_cut_off and rng.random() < 0.6:
                host.toggle()
        if event == "partition":
            rng.choice([host for host in hosts if not host.is_cut_off] or hosts).toggle()
        elif event == "actor's kill":
            actors[number := rng.randrange(ACTORS)].kill()
            start_actor(number)
        else:
            learner.kill()
            if saves and (folder / "learner/ring").exists():
                with rm.ReplayBuffer.open(folder / "learner") as dead:
                    has_saved = (folder / "has saved").exists()
                    first = len(rm.ReplayBuffer.load(folder / "saved")) if has_saved else 0
                    died |= set(names(dead, dead.ids()[first:]).tolist())
                shutil.rmtree(folder / "learner")
            learner.start(learn, ticket, folder, saves)
    for host in hosts:
        if host.is_cut_off:
            host.toggle()
    (folder / "enough").touch()
    assert [actor.wait() for actor in actors] == [0] * ACTORS
    learner.kill()
    with rm.ReplayBuffer.open(folder / "learner") as buffer:
        gone = check(buffer, taken, died)
        print(f"{dict(done)}: {len(buffer):,} steps are right; {len(died):,} died with a learner, "
              f"of which {gone:,} could not be sent again")  # fmt: skip


def main(events, keeps):
    if not ray_sandbox.is_inside():
        sys.exit(subprocess.call(ray_sandbox.command("-m", "tests.link_crashes", events, keeps)))
    logging.disable()
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    learner, *actors = hosts = [Host(number) for number in range(ACTORS + 1)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(int(events), keeps == "checkpoint", Path(folder), learner, actors)
        finally:
            for host in hosts:
                if host.process:
                    os.kill(host.process, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
