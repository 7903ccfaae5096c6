"""Opens a checkpoint, whether it is a file or a folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .._files.identify import INDEX, open_file
from .incremental import FolderReader, index
from .reading import Reader


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Reader]:
    folder = Path(path)
    with contextlib.ExitStack() as held:
        if not (folder / INDEX).is_file():
            file = held.enter_context(open_file(path, "a checkpoint"))
            yield held.enter_context(Reader(file, os.fspath(path)))
            return
        # It may be read-only. Without the lock, a save can make this fail, but never misread.
        with contextlib.suppress(OSError):
            held.enter_context(index.locked(folder))
        yield held.enter_context(FolderReader(folder, index.read(folder)))
