"""The preference workloads, and `PrefDB` against zlib and pickle."""

from __future__ import annotations

import gzip
import importlib.util
import pickle
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaymem import PrefBuffer, PrefDB
from replaymem.prefs import Crowd, draw_pairs, teach

from ..timing import Row, race

GAMES = ["Pong", "Breakout", "Seaquest"]
SEGMENT_STEPS = 25


def atari_segment(game: str) -> list[np.ndarray]:
    """25 stacks of 84x84x4 from random play in the real emulator."""
    import ale_py
    import gymnasium
    from PIL import Image

    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale")
    env.reset(seed=0)
    env.action_space.seed(0)
    screens = [env.step(env.action_space.sample())[0] for _ in range(100 + SEGMENT_STEPS + 3)]
    frames = [Image.fromarray(s).resize((84, 84), Image.Resampling.BOX) for s in screens[100:]]
    return [np.stack(frames[n : n + 4], axis=-1) for n in range(SEGMENT_STEPS)]


def full_pref_buffer(preferences: int = 3000) -> PrefBuffer:
    """Atari-sized segments, each a different moving dot; what they show does not matter here."""
    buffer = PrefBuffer(PrefDB(0.8 * preferences), PrefDB(0.2 * preferences))
    segments = np.zeros((2, SEGMENT_STEPS, 84, 84, 4), np.uint8)
    for number in range(preferences):
        segments.reshape(2, -1)[:, number] = [1, 2]
        database = buffer.val_db if number % 5 == 0 else buffer.train_db
        database.append(list(segments[0]), list(segments[1]), (1.0, 0.0))
    return buffer


def million_labels() -> None:
    rewards = np.random.default_rng(0).normal(size=(10_000, SEGMENT_STEPS))
    pairs = draw_pairs(len(rewards), 200_000, seed=0)
    truth = teach(rewards[pairs[:, 0]], rewards[pairs[:, 1]])
    Crowd.from_beta(7, 3, workers=2000, quota=500, seed=0).vote(truth, 5, seed=0)


def write_full_size_log(folder: Path, rows: int = 1_000_000) -> None:
    """A log file of a million blank 84x84 frames: 7 GB once unzipped."""
    folder.mkdir(exist_ok=True)
    columns = {
        "$store$_action": np.zeros(rows, np.int32),
        "$store$_reward": np.zeros(rows, np.float32),
        "$store$_terminal": (np.arange(rows) % 1000 == 999).astype(np.uint8),
        "add_count": np.array(rows - 1),
    }
    for name, values in columns.items():
        with gzip.open(folder / f"{name}_ckpt.0.gz", "wb") as file:
            np.save(file, values)
    path = folder / "$store$_observation_ckpt.0.gz"
    with gzip.open(path, "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 84, 84)}
        np.lib.format.write_array_header_1_0(file, header)
    with path.open("ab") as file:
        file.write(gzip.compress(bytes(1000 * 84 * 84)) * (rows // 1000))


def _compare(game: str) -> Iterator[Row]:
    segment, database = atari_segment(game), PrefDB(1)

    def store() -> None:
        database.append(segment, 0, (1.0, 0.0))
        database.del_first()

    def store_plainly() -> Any:
        return hash(np.array(segment).tobytes()), zlib.compress(pickle.dumps(segment))

    yield from race(f"`PrefDB`: store a {game} segment", store, {"zlib, pickle": store_plainly})
    database.append(segment, 0, (1.0, 0.0))
    key, blob = database.prefs[0][0], store_plainly()[1]
    yield from race(
        f"`PrefDB`: fetch a {game} segment",
        lambda: database.segments[key],
        {"zlib, pickle": lambda: pickle.loads(zlib.decompress(blob))},
    )
    size = len(database.segments.store[key])
    yield Row(f"`PrefDB`: size of a {game} segment", size, "zlib, pickle", len(blob), "B")


def compare() -> Iterator[Row]:
    if not importlib.util.find_spec("ale_py"):
        print("real frames need the emulator: pip install ale-py Pillow", file=sys.stderr)
        return
    for game in GAMES:
        yield from _compare(game)
