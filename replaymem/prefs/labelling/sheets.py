"""Each clip's frames as one image, encoded once."""

from __future__ import annotations

import collections
import logging
import threading

from ..study import Study, contents, pictures, records

_KEPT_BYTES = 128 << 20
_LOSSLESS_PIXELS = 4 << 20  # above this, a PNG takes a noticeable time to make and to send


class Sheets:
    def __init__(self, study: Study) -> None:
        self._study, self._bytes = study, 0
        self._kept: collections.OrderedDict[object, tuple[bytes, str]] = collections.OrderedDict()
        self._encoding = threading.Lock()  # one at a time, since a large clip takes much memory

    def get(self, version: str, clip_id: str) -> tuple[bytes, str] | None:
        """The image and its type, or None if the clip has no frames."""
        key = version, records.numbered(clip_id)
        if found := self._kept.get(key):
            return found
        with self._encoding:
            if not (found := self._kept.get(key)) and (found := self._encode(key[1])):
                self._kept[key], self._bytes = found, self._bytes + len(found[0])
                while self._bytes > _KEPT_BYTES:
                    self._bytes -= len(self._kept.popitem(last=False)[1][0])
        return found

    def _encode(self, clip: int) -> tuple[bytes, str] | None:
        try:
            frames = contents.frames(self._study.path, clip)
        except ValueError as error:
            logging.getLogger("replaymem").error("Clip number %s cannot be shown: %s", clip, error)
            raise
        if frames is None:
            return None
        is_small = frames.shape[0] * frames.shape[1] * frames.shape[2] <= _LOSSLESS_PIXELS
        kind = "png" if is_small else "jpeg"
        return pictures.sheet(frames, kind), f"image/{kind}"
