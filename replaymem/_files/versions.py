"""The formats of replaymem's own files, each of which has a version of its own.

A change that every file would show takes a new version. One that only some files use, such as a
new option, takes a name in their manifests' list `needs`. So an older release still opens the files
that it can read whole, and refuses the others.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Format(NamedTuple):
    name: str  # as a manifest gives it
    noun: str
    version: int  # which is written; every earlier one is read
    features: frozenset[str] = frozenset()

    def check(self, subject: str, version: Any, needs: Any = ()) -> None:
        """Refuse a file that this release cannot read whole."""
        if type(version) is not int or not 1 <= version <= self.version:
            readable = "format 1" if self.version == 1 else f"formats 1 to {self.version}"
            raise ValueError(
                f"{subject} is a file of format {version!r}, and this release reads {readable}; "
                "upgrade replaymem"
            )
        listed = needs if isinstance(needs, list | tuple) else [needs]
        if unknown := sorted(set(map(str, listed)) - self.features):
            raise ValueError(
                f"{subject} needs {', '.join(unknown)}, which this release lacks; upgrade replaymem"
            )


HISTORY_TERMS, TEXT, JPEG = "history_terms", "text", "jpeg"
LATE_INDEX = "late_index"
_BUFFER_FEATURES = frozenset([HISTORY_TERMS, TEXT, JPEG])

CHECKPOINT = Format("replaymem.checkpoint", "checkpoint", 2, _BUFFER_FEATURES)
INCREMENTAL = Format("replaymem.incremental", "folder's index", 1)
DIRECTORY = Format("replaymem ring", "directory", 2, _BUFFER_FEATURES | {LATE_INDEX})
MEMORY_PICKLE = Format("replaymem.memory", "pickled ReplayMemory", 2)
PREFERENCES = Format("replaymem.prefs", "preference database", 1)
STATISTICS = Format("replaymem.stats", "statistics file", 1)
