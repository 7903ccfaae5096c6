"""Every layout's writer, for the tests that all of them take."""

import pytest

from . import layouts, lerobot_layout, other_layouts

WRITERS = layouts.WRITERS | other_layouts.OTHER_WRITERS
WRITERS["lerobot"] = lerobot_layout.write_lerobot
WITHOUT_FINALS = {"zarr", "aloha", "lerobot"}
_NEEDS = {
    "lerobot": "pyarrow",
    "zarr": "zarr",
    "imitation arrow": "pyarrow",
    "table parquet": "pyarrow",
}


@pytest.fixture(params=WRITERS)
def any_layout(request, extra):
    if request.param in _NEEDS:
        extra(_NEEDS[request.param])
    return request.param
