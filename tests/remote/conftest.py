import contextlib

import pytest

import replaymem as rm


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def link(stack):
    def open_link(buffer, **options):
        server = stack.enter_context(rm.serve(buffer))
        return server, stack.enter_context(rm.connect(server.ticket, **options))

    return open_link
