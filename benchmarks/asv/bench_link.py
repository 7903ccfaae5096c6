"""A buffer that this process serves to itself."""

from __future__ import annotations

import replaymem as rm

from ..workloads.buffer import WORKLOADS, adder, full_buffer

SMALL = WORKLOADS["small"]._replace(capacity=50_000)


class Link:
    def setup(self) -> None:
        self.server = rm.serve(full_buffer(SMALL))
        self.remote = rm.connect(self.server.ticket)
        self.add = adder(self.remote.add, SMALL, lambda *step: step)

    def teardown(self) -> None:
        self.remote.close()
        self.server.close()

    def time_add(self) -> None:
        self.add()

    def time_sample(self) -> None:
        self.remote.sample(256)
