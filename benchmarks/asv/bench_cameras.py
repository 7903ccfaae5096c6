"""asv benchmarks of frames that are stored as JPEG."""

from __future__ import annotations

import replaymem as rm

from ..workloads.cameras import SMALL, film, recording


class JpegFrames:
    def setup(self) -> None:
        self.frames = film(257, SMALL)
        self.buffer = recording(self.frames, rm.Jpeg())

    def time_store_256(self) -> None:
        recording(self.frames, rm.Jpeg())

    def time_sample_32(self) -> None:
        self.buffer.sample(32)
