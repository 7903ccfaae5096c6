"""Runs the labelling page."""

from __future__ import annotations

import errno
import logging
import os
import re
import secrets
import socket

from ..._util.coerce import to_count, to_real
from ..._util.optional import needs
from ..study import Study, contents
from .desk import Desk

with needs("The labelling page", "flask", "waitress", "Pillow"):
    import PIL  # noqa: F401  (better missed now than at the first clip)
    import waitress.server

    from .app import create_app
    from .guard import is_loopback


def serve(
    study: Study | str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    token: str | None = None,
    votes_per_pair: int | None = None,
    instructions: str = "Which clip shows the better behaviour?",
    fps: float = 15,
) -> None:
    """Print the page's address, and serve it until Ctrl-C.

    A second link, for the researcher alone, also shows each worker's score on the attention checks.

    A pair is reserved for the labeller who has it on screen, until 20 seconds after their page
    closes or falls idle. It falls idle after 20 seconds without input, plus the time to play the
    clips twice. An undo puts its pair back on screen, and is refused if that cannot be given out
    again.

    If the study is replaced, or the `instructions` change, an open page asks to be reloaded, and
    its vote is not stored. A pair with a clip that has no frames or is damaged is passed over, and
    logged to ``replaymem``. A clip of over four million pixels is sent as JPEG of quality 90, and
    any other without loss. Up to 128 MiB of encoded clips are kept. On loopback, requests that name
    another host or come from another origin are refused.

    Parameters
    ----------
    port : int
        0 takes any free one.
    token : str, optional
        The secret in the page's link. A `host` other than loopback gets one if none is given.
    votes_per_pair : int, optional
        Take so many answers on each pair, and no more. By default everyone sees every pair.
    """
    if not 0.1 <= to_real("fps", fps) <= 240:
        raise ValueError(f"fps must be from 0.1 to 240, got {fps}")
    study = study if isinstance(study, Study) else Study(study, create=False)
    token = choose_token(host, token)
    wanted = (
        None if votes_per_pair is None else to_count("votes_per_pair", votes_per_pair, 1, 2**31)
    )
    desk = Desk(study, wanted, instructions)
    if not contents.any_has_frames(study.path) and len(study.clip_ids()):
        raise ValueError(f"no clip in {study.path} is images; pass frames= to add_clips")
    settings, review = {"instructions": instructions, "fps": float(fps)}, secrets.token_urlsafe(24)
    app = create_app(study, desk, token, settings, review)

    with _listen(host, to_count("port", port, most=65535)) as listener:
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        address = f"{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"
        link = f"http://{address}/" + (f"?token={token}" if token else "")
        lines = f"Label at {link} (Ctrl-C stops)\nFor you alone: {link}#review={review}\n"
        print(lines, end="", flush=True)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a short queue is no fault
        waitress.server.create_server(
            app, sockets=[listener], threads=8, max_request_body_size=1 << 20
        ).run()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        is_of_the_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        advice = "choose another with --port, or 0 for any" if is_of_the_port else "check --host"
        raise OSError(
            error.errno, f"cannot listen on port {port} of {host}: {error.strerror}; {advice}"
        ) from None


def choose_token(host: str, token: str | None) -> str | None:
    if token is None:
        return None if is_loopback(host) else secrets.token_urlsafe(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,200}", token):
        raise ValueError("a token must be 16 to 200 letters, digits, hyphens or underscores")
    return token
