"""How often aggregation finds the true label of simulated votes, and how fast."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replaymem.prefs import Crowd, Votes, aggregate

from ..timing import Row


class Setting(NamedTuple):
    alpha: float
    beta: float
    votes: int
    ties: float = 0
    workers: int = 50
    queries: int = 1000

    def __str__(self) -> str:
        ties = f", {self.ties:.0%} ties" if self.ties else ""
        return f"Beta({self.alpha},{self.beta}), {self.workers} workers, {self.votes} votes{ties}"

    @property
    def prior(self) -> list[float]:
        return [(1 - self.ties) / 2, self.ties, (1 - self.ties) / 2]


SHAPES = [(7, 3), (2, 2)]
BUSY = [Setting(*shape, votes, ties) for ties in (0, 0.3) for shape in SHAPES for votes in (3, 5)]
SPARSE = [Setting(*shape, 3, ties, workers=600) for ties in (0, 0.3) for shape in SHAPES]
MILLION = Setting(7, 3, 5, workers=1000, queries=200_000)


def simulate(setting: Setting, seed: int) -> tuple[np.ndarray, Crowd, Votes]:
    rng = np.random.default_rng(seed)
    truth = rng.choice([1, 0.5, 0], setting.queries, p=setting.prior)
    quota = setting.queries * setting.votes // setting.workers
    crowd = Crowd.from_beta(setting.alpha, setting.beta, setting.workers, quota, seed=rng)
    return truth, crowd, crowd.vote(truth, setting.votes, seed=rng)


def oracle(setting: Setting, crowd: Crowd, votes: Votes) -> np.ndarray:
    """The likeliest labels, given the true reliabilities and how common each label is."""
    chances = np.tile(setting.prior, (setting.queries, 1))
    right = crowd.reliability[votes.worker][:, None]
    likelihood = np.where(votes.label[:, None] == [1, 0.5, 0], right, (1 - right) / 2)
    np.multiply.at(chances, votes.query, likelihood)
    return 1 - chances.argmax(axis=1) / 2


def _likeliest(method: str) -> Callable[[Setting, Crowd, Votes], Any]:
    """Of equals it takes the first, as the oracle does."""
    return lambda setting, crowd, votes: 1 - aggregate(*votes, method).probabilities.argmax(1) / 2


def _crowd_kit(name: str) -> Callable[[Setting, Crowd, Votes], Any]:
    import pandas as pd
    from crowdkit import aggregation

    def labels(setting: Setting, crowd: Crowd, votes: Votes) -> Any:
        table = pd.DataFrame({"task": votes.query, "worker": votes.worker, "label": votes.label})
        return getattr(aggregation, name)().fit_predict(table).sort_index().to_numpy()

    return labels


METHODS: dict[str, Callable[[Setting, Crowd, Votes], Any]] = {
    "ours": _likeliest("mace"),
    "dawid-skene": _likeliest("dawid-skene"),
    "the oracle": oracle,
    "majority": _likeliest("majority"),
}


def accuracies(setting: Setting, methods: dict[str, Any] = METHODS) -> dict[str, float]:
    """The mean over 20 seeds."""
    runs = [simulate(setting, seed) for seed in range(20)]
    return {
        name: float(np.mean([method(setting, *run[1:]) == run[0] for run in runs]))
        for name, method in methods.items()
    }


def compare() -> Iterator[Row]:
    methods = dict(METHODS)
    if importlib.util.find_spec("crowdkit"):
        methods |= {f"crowd-kit's {n}": _crowd_kit(n) for n in ["DawidSkene", "OneCoinDawidSkene"]}
    for setting in BUSY + SPARSE:
        errors = {name: 100 * (1 - right) for name, right in accuracies(setting, methods).items()}
        ours = errors.pop("ours")
        for name, theirs in errors.items():
            yield Row(f"Wrong labels: {setting}", ours, name, theirs, "%")

    run, seconds = simulate(MILLION, 0)[1:], {}
    for name in [name for name in methods if name not in ("the oracle", "majority")]:
        started = time.perf_counter()
        methods[name](MILLION, *run)
        seconds[name] = time.perf_counter() - started
    for name in seconds.keys() - {"ours"} or ["ours"]:
        yield Row("Aggregate a million votes", seconds["ours"], name, seconds[name], "s")
