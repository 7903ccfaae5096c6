"""Pickling for the two faces, whose contents live in an engine and not in attributes."""

from __future__ import annotations

import copyreg
from typing import Any

CONTENTS = "_replaymem_state"


class PickledByContents:
    """Keeps a subclass's attributes, and never calls its `__init__`, which it may have changed."""

    __slots__ = ()

    def _capture(self) -> Any:
        raise NotImplementedError

    def _restore(self, captured: Any) -> None:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._reduced({})

    def _reduced(self, notes: dict[str, Any]) -> tuple[Any, ...]:
        state = self.__getstate__()
        if isinstance(state, dict) and CONTENTS in state:  # a subclass may keep its own way
            state = state | notes
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def _attributes(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        for name in copyreg._slotnames(type(self)):  # type: ignore[attr-defined]
            if hasattr(self, name):
                attributes[name] = getattr(self, name)
        return attributes

    def __getstate__(self) -> dict[str, Any]:
        return {**self._attributes(), CONTENTS: self._capture()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        self._restore(attributes.pop(CONTENTS, None))
        set_attributes(self, attributes)


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
