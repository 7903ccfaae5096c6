"""What `replaymem inspect` says of every file that is not a checkpoint."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

import numpy as np

from .._files import identify, old_pickle
from .._files.archive import format_of
from .._files.versions import PREFERENCES, STATISTICS
from ..prefs import PrefDB, Study, pipeline
from ..prefs.batches import as_label
from ..prefs.study import contents
from ..stats import RunningStats


def examine(path: Path, trusted: bool) -> dict[str, Any] | None:
    """A report, or None if the file is of no such kind."""
    known = identify.identify(path)
    if path.is_dir() or (known and (known.tag or known.advice == identify.UNPACK_IT)):
        return None
    with path.open("rb") as file:
        magic = file.read(3)
        if known is identify.SQLITE:
            report = _of_study(Study(path, create=False))
        elif magic == b"BZh":
            report = _of_pipeline_file(path, trusted)
        elif (kind := format_of(file)) == STATISTICS.name:
            stats = RunningStats.load(path)
            report = {"kind": "running statistics", "shape": stats.shape, "samples": stats.count}
        elif magic.startswith(b"\x1f\x8b") or kind == PREFERENCES.name:
            report = _of_database(PrefDB.load(path, trusted=trusted))
        else:
            return None
    return {"file": str(path), "integrity": "ok", "bytes": path.stat().st_size, **report}


def _tally(prefs: list[Any]) -> dict[str, int]:
    def side(pref: Any) -> str:
        try:
            label = as_label(pref)
        except ValueError:
            return "other"
        return "left" if label > 0.5 else "right" if label < 0.5 else "tie"

    return {"left": 0, "tie": 0, "right": 0} | collections.Counter(map(side, prefs))


def _of_study(study: Study) -> dict[str, Any]:
    contents.check_integrity(study.path)
    votes = study.votes()
    skipped = np.isnan(votes.label)
    return {
        "kind": "study",
        "clips": len(study.clip_ids()),
        "queries": len(study.queries().query),
        "workers": len(set(votes.worker)),
        "votes": len(skipped),
        "simulated": int(votes.simulated.sum()),
        "labels": _tally(list(votes.label[~skipped])) | {"skip": int(skipped.sum())},
    }


def _of_database(database: PrefDB) -> dict[str, Any]:
    return {
        "kind": "preference database",
        "preferences": len(database),
        "maxlen": float(database.maxlen) if np.isfinite(float(database.maxlen)) else None,
        "segments": len(database.segments),
        "labels": _tally([pref for _, _, pref in database.prefs]),
    }


def _is_of_the_pipeline(held: Any) -> bool:
    if isinstance(held, dict):
        return all(isinstance(clips, list) and _are_dicts(clips) for clips in held.values())
    return isinstance(held, list | np.ndarray) and _are_dicts(held)


def _are_dicts(values: Any) -> bool:
    return all(isinstance(value, dict) for value in values)


def _of_pipeline_file(path: Path, trusted: bool) -> dict[str, Any]:
    held = pipeline.read_pbz2(path, trusted)
    with old_pickle.reading(path):
        if not _is_of_the_pipeline(held):
            raise identify.ForeignFileError(
                f"it holds a pickled {type(held).__name__}, and neither clips nor votes"
            )
        if isinstance(held, dict):
            lengths = [len(clip["reward"]) for clips in held.values() for clip in clips]
            return {"kind": "clips", "clips": len(lengths), "steps": sum(lengths)}
        return {
            "kind": "simulated votes",
            "preferences": len(held),
            "pairs": len({(int(vote["clip_id1"]), int(vote["clip_id2"])) for vote in held}),
            "workers": len({int(vote["worker_id"]) for vote in held}),
            "labels": _tally([vote["label"] for vote in held]),
        }
