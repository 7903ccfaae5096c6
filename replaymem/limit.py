"""`RateLimit`: keeps the rows that are drawn in step with those that are added."""

from __future__ import annotations

import dataclasses

from ._util.coerce import to_count, to_real


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """Makes a buffer's adds and draws wait for each other, across threads and processes.

    The *balance* is ``(rows added - min_size) * samples_per_add - rows or windows drawn``. A draw
    waits until `min_size` rows have been added and the balance is at least ``-slack``. An add waits
    only while that many have been added and the balance is above `slack`. A call that may start
    runs whole, so both sides never wait at once.

    A refused draw does not count. A waiting call holds no lock, and raises `ValueError` if its own
    process closes the buffer. An add that waits for a pause or a save is not timed. In a pause, a
    first draw that would have to wait raises `RuntimeError` after another read, or while its thread
    pauses another buffer too. Checkpoints and directories keep the limit and its counts, and
    `clear` starts them anew.

    Parameters
    ----------
    samples_per_add : float
        The replay ratio: how many rows or windows are drawn for each row that is added.
    min_size : int
    slack : float
        How far either side may run ahead, in rows drawn. With none, they take turns.
    timeout : float, optional
        A call that has waited so many seconds raises `TimeoutError`, and has changed nothing.

    Examples
    --------
    >>> RateLimit(8, min_size=1000, slack=2048)
    RateLimit(samples_per_add=8.0, min_size=1000, slack=2048.0, timeout=None)
    """

    samples_per_add: float
    min_size: int = 1
    slack: float = 0
    timeout: float | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            samples_per_add=to_real("samples_per_add", self.samples_per_add),
            min_size=to_count("min_size", self.min_size, 0, 2**62),
            slack=to_real("slack", self.slack),
            timeout=None if self.timeout is None else to_real("timeout", self.timeout),
        )
        if self.samples_per_add == 0:
            raise ValueError("samples_per_add must be above 0")
