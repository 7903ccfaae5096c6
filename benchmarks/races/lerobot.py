"""Batches through a DataLoader, against LeRobot's: python -m benchmarks.races.lerobot FOLDER.

A sample is one frame of each camera, in uint8, and 50 actions. Times are of the CPU, on one thread.
It needs LeRobot, so `make bench-lerobot` runs it apart from the other races.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import replaymem as rm

from ..timing import ROUNDS, Row, keep_freed_memory
from ..workloads.cameras import SMALL

BATCH_SIZE, ACTIONS = 32, 50


def _batches(dataset: Any) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, drop_last=len(dataset) >= BATCH_SIZE)
    while True:
        yield from loader


def _milliseconds_a_sample(datasets: list[Any]) -> list[float]:
    sources = [_batches(dataset) for dataset in datasets]
    times: list[list[float]] = [[] for _ in sources]
    for _ in range(ROUNDS + 1):
        for batches, own in zip(sources, times, strict=True):
            started = time.process_time()
            samples = sum(len(next(batches)["index"]) for _ in range(2))
            own.append(1000 * (time.process_time() - started) / samples)
    return [statistics.median(own[1:]) for own in times]


def compare(folder: Path) -> Iterator[Row]:
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch
    from lerobot import datasets as theirs
    from torchvision.transforms.v2 import Resize

    from replaymem.integrations.lerobot import LeRobotDataset

    torch.set_num_threads(1)
    rm.set_threads(1)
    fps = theirs.LeRobotDatasetMetadata(name := "local/folder", folder).fps
    chunk = {"action": [step / fps for step in range(ACTIONS)]}
    options = {"root": folder, "delta_timestamps": chunk, "return_uint8": True}
    for title, size in [("full size", None), ("224x224", SMALL)]:
        ours = LeRobotDataset(name, **options, store=rm.Jpeg(), resize=size)
        rival = theirs.LeRobotDataset(name, **options, image_transforms=size and Resize(size))
        times = _milliseconds_a_sample([ours, rival])
        rival_name = "LeRobot, resizing each sample" if size else "LeRobot"
        yield Row(
            f"A sample in batches of 32, JPEG at {title}", times[0], rival_name, times[1], "ms"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a LeRobot dataset of version 3, with videos")
    keep_freed_memory()
    for row in compare(parser.parse_args().folder.resolve(strict=True)):
        print(row.line(), flush=True)
