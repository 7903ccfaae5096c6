from typing import Any, final

from .column import Column

@final
class Schema:
    def __new__(
        cls, name: str, content: Column | dict[Any, Schema] | tuple[Schema, ...]
    ) -> Schema: ...
    def columns(self) -> list[Column]: ...
