"""Plays episodes, writes them as other projects would, and says what a load should give."""

import pickle
import sys
import types
from dataclasses import dataclass
from unittest import mock

import h5py
import numpy as np
from gymnasium import spaces

STEP = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]


@dataclass
class Episode:
    obs: np.ndarray  # with the final state
    action: np.ndarray
    reward: np.ndarray
    terminated: bool

    def flag(self, value):
        return (np.arange(len(self.action)) == len(self.action) - 1) & value


def play(lengths=(3, 1, 4, 1, 2), terminated=(1, 0, 0, 1, 0), width=2):
    rng = np.random.default_rng(0)
    return [
        Episode(
            rng.random((n + 1, width), "f4"), rng.random((n, 1), "f4"), rng.random(n, "f4"), end
        )
        for n, end in zip(lengths, map(bool, terminated), strict=True)
    ]


def expected(episodes, finals=True, last="drop"):
    """Each step as a list, by the plain loop. Without `finals`, the final states were lost."""
    steps = []
    for episode in episodes:
        obs, count = episode.obs.tolist(), len(episode.action)
        if not finals and last == "drop" and not episode.terminated:
            count -= 1
        elif not finals:
            obs[-1] = obs[-2]
        for n in range(count):
            ends = n == count - 1
            flags = ends and episode.terminated, ends and not episode.terminated
            steps.append(
                [obs[n], episode.action[n].tolist(), episode.reward[n], obs[n + 1], *flags]
            )
    return steps


def loaded(buffer, key=None, ids=None):
    steps = buffer.take(buffer.ids() if ids is None else ids)
    parts = (getattr(steps, name) for name in STEP)
    columns = [(_only(part, key) if isinstance(part, dict) else part).tolist() for part in parts]
    return list(map(list, zip(*columns, strict=True)))


def _only(parts, key):
    return parts[key] if len(parts) > 1 else next(iter(parts.values()))


def flat(episodes, finals=True):
    parts = {
        "observations": [episode.obs[:-1] for episode in episodes],
        "actions": [episode.action for episode in episodes],
        "rewards": [episode.reward for episode in episodes],
        "terminals": [episode.flag(episode.terminated) for episode in episodes],
        "timeouts": [episode.flag(not episode.terminated) for episode in episodes],
    }
    parts |= {"next_observations": [episode.obs[1:] for episode in episodes]} if finals else {}
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def write_npz(path, arrays, compressed=False):
    with path.open("wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **arrays)
    return path


def ogbench(episodes):
    return {
        "observations": np.concatenate([episode.obs for episode in episodes]),
        "actions": np.concatenate([[*episode.action, [9]] for episode in episodes], dtype="f4"),
        "terminals": np.concatenate([[False, *episode.flag(True)] for episode in episodes]),
    }


def imitation(episodes):
    rows = flat(episodes)
    return {
        "obs": np.concatenate([episode.obs for episode in episodes]),
        "acts": rows["actions"],
        "rews": rows["rewards"].astype(float),
        "infos": np.array([{}] * len(rows["rewards"])),
        "terminal": np.array([episode.terminated for episode in episodes]),
        "indices": np.cumsum([len(episode.action) for episode in episodes[:-1]]),
    }


def robomimic(episodes, finals=True):
    arrays = {}
    for number, episode in enumerate(episodes):
        demo = {"obs/joints": episode.obs[:-1], "actions": episode.action}
        demo |= {"rewards": episode.reward, "dones": episode.flag(episode.terminated).astype(int)}
        demo |= {"next_obs/joints": episode.obs[1:]} if finals else {}
        arrays |= {f"data/demo_{number}/{name}": array for name, array in demo.items()}
    return arrays


def drq(episode):
    return {
        "observation": episode.obs,
        "action": np.float32([[0], *episode.action]),
        "reward": np.float32([0, *episode.reward])[:, None],
        "discount": np.float32([1, *~episode.flag(episode.terminated)])[:, None],
    }


def write_folder(folder, episodes, layout=drq):
    folder.mkdir()
    for number, episode in enumerate(episodes):
        name = f"20260101T000000_{number}_{len(episode.action)}.npz"
        write_npz(folder / name, layout(episode), compressed=True)
    return folder


def write_sb3(path, episodes, protocol=5, **changes):
    """With no need of the library, whose real pickles `test_sb3_pickles` reads."""
    rows, module = flat(episodes), types.ModuleType("stable_baselines3")
    module.ReplayBuffer = type("ReplayBuffer", (), {"__module__": module.__name__})
    rows["dones"] = np.float32(rows.pop("terminals") | rows["timeouts"])
    space = spaces.Box(0, 1, (2,), seed=0)
    buffer = module.ReplayBuffer()
    vars(buffer).update({name: array[:, None].copy() for name, array in rows.items()})
    vars(buffer).update({"pos": 0, "full": True, "observation_space": space} | changes)
    with mock.patch.dict(sys.modules, {module.__name__: module}), path.open("wb") as file:
        pickle.dump(buffer, file, protocol)
    return path


WRITERS = {
    "d4rl": lambda path, episodes: write_hdf5(path, flat(episodes), compression="gzip"),
    "d4rl npz": lambda path, episodes: write_npz(path, flat(episodes)),
    "imitation": lambda path, episodes: write_npz(path, imitation(episodes), compressed=True),
    "robomimic": lambda path, episodes: write_hdf5(path, robomimic(episodes)),
    "episodes": write_folder,
    "sb3": write_sb3,
    "sb3 protocol 4": lambda path, episodes: write_sb3(path, episodes, 4),
}
