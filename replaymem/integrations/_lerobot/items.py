"""Items that are views of one batch, so that a loader need not copy them to join them again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils import collate  # where `default_collate` says to register


class Item(dict[str, Any]):
    """`source` has, for each key, the whole batch and its parts."""

    __slots__ = ("source",)
    source: dict[str, tuple[Any, Sequence[Any]]]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def split(batch: dict[str, Any], count: int) -> list[Item]:
    """Of tensors, and of lists of texts."""
    source = {k: (v, v if isinstance(v, list) else v.unbind()) for k, v in batch.items()}
    items = [Item({key: parts[n] for key, (_, parts) in source.items()}) for n in range(count)]
    for item in items:
        item.source = source
    return items


def _collate(items: Sequence[Item], **_: Any) -> dict[str, Any]:
    """A transform or a `collate_fn` may have replaced values, or dropped or mixed items."""
    batch, source = {}, getattr(items[0], "source", {})
    for key in items[0]:
        values, (whole, parts) = [item[key] for item in items], source.get(key, (None, ()))
        is_untouched = list(map(id, values)) == list(map(id, parts))
        batch[key] = whole if is_untouched else default_collate(values)
    return batch


collate.default_collate_fn_map[Item] = _collate
