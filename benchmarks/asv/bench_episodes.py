"""asv benchmarks of windows, goals and walks."""

from __future__ import annotations

from ..workloads import episodes


class _Timed:
    """For a subclass whose `setup` makes `call`."""

    def time_call(self, *params: object) -> None:
        self.call()


class AgedPriorities(_Timed):
    params = ([False, True], [False, True])
    param_names = ("aged", "in a training loop")

    def setup(self, is_aged: bool, learns: bool) -> None:
        self.call = episodes.aged("sample_windows", is_aged, learns)
        self.call()


class RareWindows(_Timed):
    params = ([20_000, 2_000_000],)
    param_names = ("rows",)

    def setup(self, rows: int) -> None:
        self.call = episodes.rare("sample_windows", rows)
        self.call()


class PixelWindows(_Timed):
    def setup(self) -> None:
        self.call = episodes.pixel_windows(episodes.pixel_buffer(), with_next=True)


class FinalSteps(_Timed):
    def setup(self) -> None:
        self.call = episodes.windows_with_finals(episodes.pixel_buffer())


class ActionChunks(_Timed):
    def setup(self) -> None:
        self.call = episodes.chunks(episodes.chunk_buffer())


class Hindsight(_Timed):
    def setup(self) -> None:
        self.call = episodes.goals()


class Walk(_Timed):
    params = ([1, 1000],)
    param_names = ("offset",)

    def setup(self, offset: int) -> None:
        self.call = episodes.walks(episodes.uneven_buffer(), offset)


class ListEpisodes(_Timed):
    def setup(self) -> None:
        self.call = episodes.many_episodes().episodes


class SampleFromAView(_Timed):
    params = (episodes.VIEWS,)
    param_names = ("of",)

    def setup(self, which: str) -> None:
        self.call = episodes.viewed(episodes.many_episodes(), which)
