"""A clip's steps and frames as a study stores them. Every read checks them for damage."""

from __future__ import annotations

import sqlite3
from pathlib import Path
from typing import Any

from .. import values
from ..segments import Segment
from . import listing, pictures, records, study_file
from .adding import ClipRows


def to_rows(clip: Any, given_frames: Any) -> ClipRows:
    if isinstance(clip, Segment):
        clip = {"obs": clip.frames, "reward": clip.rewards}
    is_observed = given_frames is None
    shown = pictures.observed_frames(clip) if is_observed else pictures.checked_frames(given_frames)
    size = (None,) * 3 if shown is None else shown.shape[:3]
    try:
        packed = values.seal(values.pack(clip))
    except values.NotPlainError as error:
        raise TypeError(f"a study cannot store {error}") from None
    packed_frames = None if is_observed else values.seal(values.pack(shown))
    return (values.content_key(clip), *size), (packed_frames, packed)


def steps(path: Path, clip: int) -> Any:
    return values.unpack(study_file.read(path, packed_steps, clip))


def frames(path: Path, clip: int) -> pictures.Frames | None:
    packed = study_file.read(path, _packed, clip, "frames")
    if packed is None:
        return pictures.observed_frames(steps(path, clip))
    return pictures.checked_frames(values.unpack(packed))


def any_has_frames(path: Path) -> bool:
    return bool(study_file.select(path, "SELECT 1 FROM live_clips WHERE frames LIMIT 1"))


def check_integrity(path: Path) -> None:
    [(verdict,)] = study_file.select(path, "PRAGMA quick_check(1)")
    if verdict != "ok":
        raise ValueError(f"{path} is damaged: {verdict}")
    for clip in listing.clip_ids(path):
        for column in ["steps", "frames"]:
            study_file.read(path, _packed, clip, column)


def packed_steps(db: sqlite3.Connection, clip: int) -> Any:
    return _packed(db, clip, "steps")


def _packed(db: sqlite3.Connection, clip: int, column: str) -> bytes | None:
    row = db.execute(
        f"SELECT CAST(contents.{column} AS BLOB), content_key FROM contents "
        "JOIN live_clips ON clip = number WHERE clip = ?",
        [clip],
    ).fetchone()
    if row is None:
        raise ValueError(f"the study has no clip {records.clip_id(clip)!r}")
    stored, key = row
    if stored is None:
        return None
    try:
        if values.is_sealed(stored):
            return values.unseal(stored)
        # Earlier releases wrote no checksum, but the key is one of the steps.
        value = values.unpack(stored)
        if column == "steps" and values.content_key(value) != key:
            raise ValueError("they do not match their key")
    except ValueError as error:  # by its number, since labellers may see this and names may tell
        raise ValueError(f"the {column} of clip number {clip} are damaged: {error}") from None
    return bytes(stored)
