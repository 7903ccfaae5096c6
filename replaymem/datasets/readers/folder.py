"""The files of a dataset's folder, none of which may lead out of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..._files import identify
from .columns import in_natural_order

_AGAIN = "download it again"


class Folder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root)
        real = self.root.resolve()
        self._places = [real]
        for parent in real.parents:  # in Hugging Face's cache, a snapshot's files are links
            if parent.name == "snapshots" and parent.parent.name.startswith("datasets--"):
                self._places += [parent.parent / "blobs", parent.parent.parent / "blobs"]

    def has(self, name: str) -> bool:
        return os.path.lexists(self._inside(name))

    def names(self, name: str) -> list[str]:
        """What a folder within it holds, if there is one, without hidden files."""
        path = self._inside(name)
        found = os.listdir(path) if os.path.isdir(path) else []  # noqa: PTH112, PTH208
        return in_natural_order(each for each in found if not each.startswith("."))

    def file(self, name: str, advice: str = "") -> Path:
        """Refuse one that is missing or holds no data. `advice` is one more way around that."""
        path, advice = self._inside(name), f", or {advice}" if advice else ""
        if not os.path.exists(path):  # noqa: PTH110, which would raise for too long a name
            raise ValueError(f"{path} is missing{self._instead(name)}; download it{advice}")
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        with path.open("rb") as file:
            head = file.read(32)
        if not head:
            raise ValueError(f"{path} is empty; {_AGAIN}{advice}")
        if (kind := identify.of_head(head)) and kind.noun.endswith(("pointer", "web page")):
            raise ValueError(f"{path} is {kind.noun}; {kind.advice}{advice}")
        return path

    def _inside(self, name: str) -> Path:
        relative = Path(name)
        if relative.anchor or ".." in relative.parts or "\0" in name:
            raise ValueError(f"{self.root} names the file {name!r}, which is outside that folder")
        real = Path(os.path.realpath(path := self.root / relative))
        if not any(map(real.is_relative_to, self._places)):
            raise ValueError(
                f"{path} leads out of {self.root}, to {real}; if you trust it, put the file "
                "itself in place of the link"
            )
        return path

    def _instead(self, name: str) -> str:
        """A missing folder may be there under another name."""
        for missing in reversed(Path(name).parents):
            if not self.has(str(missing)) and (others := self.names(str(missing.parent))):
                return (
                    f", as is the folder {missing.name!r} beside {identify.listed(others)} (if it "
                    "is one of those, rename it)"
                )
        return ""


@contextlib.contextmanager
def damaged(name: object, *symptoms: type[BaseException]) -> Iterator[None]:
    """Turn a library's errors into one that names the file."""
    try:
        yield
    except symptoms as error:
        raise ValueError(f"{name} is cut short or damaged ({error}); {_AGAIN}") from error
