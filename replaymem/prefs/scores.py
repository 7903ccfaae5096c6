"""Bradley-Terry scores of clips, from votes on pairs of them."""

from __future__ import annotations

import collections
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.coerce import to_real
from .comparisons import to_soft_labels
from .names import number_values

Floats = NDArray[np.float64]

_QUICK_TO_INVERT, _MOST_TO_INVERT = 1000, 4000  # clips; exact errors need a dense matrix's inverse
_ERROR_PRECISION, _LEAST_DRAWS = 0.01, 32  # of errors that are found by sampling
_SAMPLING_ROUNDS = 20_000  # of conjugate gradients, in all
_ROUNDS, _TOLERANCE = 200, 1e-9
_LEAST_PENALTY = 1e-12  # a smaller one is lost in rounding
_WORKER_PRIOR = 4.0  # the precision of the belief that a worker is as sharp as the crowd


class ClipScores(NamedTuple):
    """What `score_clips` finds, with an entry for each clip.

    Attributes
    ----------
    clips
        The distinct values given, sorted.
    scores
        Their mean is 0. A clip beats another with the chance ``1 / (1 + exp(other - own))``.
    errors
        The standard error of each score's difference from that mean. Above 1,000 clips they are
        found to about 1%. Above 4,000, one that the votes link too thinly for that is NaN.
    """

    clips: NDArray[Any]
    scores: NDArray[np.float64]
    errors: NDArray[np.float64]


def score_clips(
    left: ArrayLike,
    right: ArrayLike,
    label: ArrayLike,
    *,
    worker: ArrayLike | None = None,
    penalty: float = 1.0,
) -> ClipScores:
    """Give each clip a score under the Bradley-Terry model, from votes given one to a row.

    The scores minimise the votes' cross-entropy plus the penalty, which is twice the `alpha` of
    choix's `opt_pairwise`. With `worker`, each gets a factor that multiplies the gaps in their
    votes. The factors have a mean of 1, and are fitted along with the scores. If no chain of votes
    links two groups of clips, you get a warning. The same votes always give the same errors.

    Parameters
    ----------
    left, right : array_like
        The clips, as numbers or strings.
    label : array_like
        The probability that left is better: 0.5 is a tie, and NaN is skipped.
    worker : array_like, optional
        With it, each worker's votes count for as much as they follow the scores, so a careless
        worker's count for next to nothing.
    penalty : float
        Half of it times the sum of the squared scores is added to the loss. That keeps an unbeaten
        clip's score finite. With 0, votes that leave a score undetermined are refused.

    Examples
    --------
    >>> found = score_clips(["a", "a", "a"], ["b", "b", "b"], [1, 1, 0], penalty=0)
    >>> found.clips.tolist(), np.exp(found.scores[0] - found.scores[1]).round(3).item()
    (['a', 'b'], 2.0)
    """
    labels, penalty = to_soft_labels("label", label), to_real("penalty", penalty)
    if 0 < penalty < _LEAST_PENALTY:
        raise ValueError(f"penalty must be 0, or at least {_LEAST_PENALTY}, got {penalty}")
    for name, side in [("left", left), ("right", right)]:
        number_values(name, side, len(labels))
    both = [*np.asarray(left, object).tolist(), *np.asarray(right, object).tolist()]
    clips, places = number_values("the clips", both, 2 * len(labels))
    first, second = places.reshape(2, -1)
    if len(same := np.flatnonzero(first == second)):
        raise ValueError(f"row {same[0]} compares {both[same[0]]!r} with itself")
    if not (kept := ~np.isnan(labels)).any():
        raise ValueError("there is no vote to score the clips by")
    votes = _Votes(first[kept], second[kept], labels[kept], len(clips), penalty)
    _check_links(votes, clips.tolist())
    scores = votes.fit(np.zeros(len(clips)))
    if worker is not None:
        scores = _fit_with_workers(
            votes, number_values("worker", worker, len(labels))[1][kept], scores
        )
    return ClipScores(clips, scores, votes.errors(scores))


def _sigmoid(values: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -values))


class _Votes:
    """Each sees the gap between its two scores multiplied by its `sharpness`."""

    def __init__(self, left: Any, right: Any, label: Floats, clips: int, penalty: float) -> None:
        self.left, self.right, self.label = left, right, label
        self.clips, self.penalty, self.sharpness = clips, penalty, np.ones(len(label))

    def gaps(self, scores: Floats) -> Any:
        return scores[self.left] - scores[self.right]

    def _by_clip(self, values: Floats, sign: int = -1) -> Any:
        sides = (np.bincount(side, values, self.clips) for side in [self.left, self.right])
        return next(sides) + sign * next(sides)

    def _loss(self, scores: Floats) -> float:
        gaps = self.sharpness * self.gaps(scores)
        fit = (np.logaddexp(0, gaps) - self.label * gaps).sum()
        return float(fit + self.penalty / 2 * scores @ scores)

    def _curvature(self, scores: Floats) -> Any:
        gaps = self.sharpness * self.gaps(scores)
        return self.sharpness**2 * _sigmoid(gaps) * _sigmoid(-gaps)

    def fit(self, scores: Floats) -> Floats:
        """Newton's method, whose steps are halved until they do no harm."""
        for _ in range(_ROUNDS):
            misses = _sigmoid(self.sharpness * self.gaps(scores)) - self.label
            slope = self._by_clip(self.sharpness * misses) + self.penalty * scores
            step, _ = self._solve(self._curvature(scores), slope, 1e-8, 2 * self.clips)
            loss = self._loss(scores)
            while self._loss(scores - step) > loss + 1e-12 * abs(loss) and abs(step).max() > 0:
                step /= 2
            scores = scores - step
            if abs(step).max() < _TOLERANCE:
                break
        return np.asarray(scores - scores.mean())

    def _solve(
        self, curvature: Floats, slope: Floats, tolerance: float, rounds: int
    ) -> tuple[Floats, int]:
        """Conjugate gradients, which need no matrix of clips by clips. Also the rounds left."""
        diagonal = self._by_clip(curvature, 1) + self.penalty + 1e-300
        step, rest = np.zeros(self.clips), slope - slope.mean()
        direction = rest / diagonal
        size = start = rest @ direction
        while rounds and size > tolerance * start + 1e-28:
            rounds -= 1
            image = self._by_clip(curvature * self.gaps(direction)) + self.penalty * direction
            length = size / (direction @ image)
            step, rest = step + length * direction, rest - length * image
            size, before = rest @ (rest / diagonal), size
            direction = rest / diagonal + size / before * direction
        return np.asarray(step - step.mean()), rounds

    def errors(self, scores: Floats) -> Floats:
        count, curvature = self.clips, self._curvature(scores)
        diagonal = self._by_clip(curvature, 1) + self.penalty
        if count > _QUICK_TO_INVERT:
            sampled = self._sampled_errors(curvature, diagonal)
            if count > _MOST_TO_INVERT or not np.isnan(sampled).any():
                return sampled
        links = np.bincount(self.left * count + self.right, curvature, count**2).reshape(count, -1)
        # No vote fixes the mean. Adding 1 / count throughout does, and its share is then taken off.
        inverse = np.linalg.inv(np.diag(diagonal) - links - links.T + 1 / count)
        return np.asarray(np.sqrt(inverse.diagonal() - 1 / (count * (1 + self.penalty))))

    def _sampled_errors(self, curvature: Floats, diagonal: Floats) -> Floats:
        """From draws of the scores' misses. NaN where the rounds that are allowed do not suffice.

        The variance that a score would have if the others were known has a formula. So only the
        rest, which it takes on from the clips that it met, is sampled.
        """
        count, generator = self.clips, np.random.default_rng(0)
        own = (diagonal * (1 - 2 / count) + self.penalty / count) / diagonal**2
        squares, errors, rounds = np.zeros(count), np.full(count, np.nan), _SAMPLING_ROUNDS
        for draws in itertools.count(1):
            noise = self._by_clip(np.sqrt(curvature) * generator.standard_normal(len(curvature)))
            noise += self.penalty**0.5 * generator.standard_normal(count)
            misses, rounds = self._solve(curvature, noise, 1e-16, rounds - 1)
            if not rounds:
                break
            squares += (misses - (noise - noise.mean()) / diagonal) ** 2
            variances = own + squares / draws
            is_precise = squares / draws < _ERROR_PRECISION * (2 * draws) ** 0.5 * variances
            errors = np.where(is_precise & (draws >= _LEAST_DRAWS), np.sqrt(variances), np.nan)
            if not np.isnan(errors).any():
                break
        return errors


def _fit_with_workers(votes: _Votes, by: NDArray[Any], scores: Floats) -> Floats:
    """The workers' sharpness and the scores, in turns. The mean vote keeps a sharpness of 1."""
    sharpness = np.ones(by.max() + 1)
    for _ in range(_ROUNDS // 5):
        gaps = votes.gaps(scores)
        misses = _sigmoid(sharpness[by] * gaps) - votes.label
        slope = np.bincount(by, misses * gaps) + _WORKER_PRIOR * (sharpness - 1)
        step = slope / (np.bincount(by, gaps**2) / 4 + _WORKER_PRIOR)  # the most that it can curve
        before, sharpness = sharpness, np.maximum(sharpness - step, 0.01)
        sharpness /= sharpness[by].mean()
        votes.sharpness = sharpness[by]
        scores = votes.fit(scores)
        if abs(sharpness - before).max() < 1e-3:
            break
    # A vote is left out of its own worker's record, or it would vouch for itself.
    gaps = votes.gaps(scores)
    chances = _sigmoid(votes.sharpness * gaps)
    told = chances * (1 - chances) * gaps**2
    by_the_rest = np.bincount(by, told)[by] - told + _WORKER_PRIOR
    apart = np.maximum(votes.sharpness + (chances - votes.label) * gaps / by_the_rest, 0.01)
    votes.sharpness = apart / apart.mean()
    return votes.fit(scores)


def _reached(sources: NDArray[Any], targets: NDArray[Any], clips: int) -> NDArray[np.bool_]:
    """The clips that the first leads to, by any number of these steps."""
    steps = collections.defaultdict(list)
    for code in np.unique(sources * clips + targets).tolist():
        steps[code // clips].append(code % clips)
    seen, pending = {0}, [0]
    while pending:
        pending += (fresh := set(steps[pending.pop()]) - seen)
        seen |= fresh
    return np.isin(np.arange(clips), list(seen))


def _check_links(votes: _Votes, clips: list[Any]) -> None:
    ones, others = np.append(votes.left, votes.right), np.append(votes.right, votes.left)
    if not (linked := _reached(ones, others, len(clips))).all():
        apart = (
            f"no chain of votes compares {clips[0]!r} with {clips[linked.argmin()]!r}, so the "
            "scores of their groups say nothing about which is better"
        )
        if not votes.penalty:
            raise ValueError(f"{apart}; score each group alone, or use a penalty above 0")
        warnings.warn(apart, UserWarning, stacklevel=3)
    if votes.penalty:
        return
    won = np.append(votes.label > 0, votes.label < 1)
    for fate, sources, targets in [("loses to", ones, others), ("beats", others, ones)]:
        if not (reached := _reached(sources[won], targets[won], len(clips))).all():
            raise ValueError(
                f"{clips[reached.argmin()]!r} never {fate} {clips[0]!r}, even by way of other "
                "clips, so their scores would be infinitely far apart; use a penalty above 0"
            )
