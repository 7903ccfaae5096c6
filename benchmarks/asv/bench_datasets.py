"""asv benchmarks of loading other projects' files. Each load starts its child process."""

from __future__ import annotations

import logging
from pathlib import Path

import replaymem as rm

from ..workloads.cameras import SMALL, film, recording
from ..workloads.datasets import write_d4rl


class Loads:
    def setup_cache(self) -> None:
        write_d4rl(Path("d4rl.hdf5"))
        rm.datasets.save(recording(film(200, (480, 640))), "robot", fps=30)

    def setup(self) -> None:
        logging.disable()

    def time_d4rl(self) -> None:
        rm.datasets.load("d4rl.hdf5")

    def time_lerobot_as_small_jpeg(self) -> None:
        rm.datasets.load("robot", store=rm.Jpeg(90), resize=SMALL)
