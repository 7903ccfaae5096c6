"""The page's routes."""

from __future__ import annotations

from typing import Any

import flask
from werkzeug.exceptions import HTTPException

from ..._util.coerce import to_count
from ...formats.values import content_key
from ..reports import worker_report
from ..study import Study, listing, pictures, records
from .desk import Desk
from .guard import protect

_HELD_PAIRS = 3  # the one on screen, and two that are loading
_MAX_REQUEST_BYTES = 1 << 16


def create_app(
    study: Study, desk: Desk, token: str | None, settings: dict[str, Any]
) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
    protect(app, token)
    # Another study may later be served at the same address, with the same clip ids.
    identity = f"{content_key(str(study.path.resolve())):x}-{study.path.stat().st_ino}"

    def asked() -> tuple[str, dict[str, Any]]:
        body = flask.request.get_json()  # refuses the content types that a form can send
        if not isinstance(body, dict):
            raise ValueError("the request must be a JSON object")
        if body.get("study", identity) != identity:
            flask.abort(409, "another study is now served here; reload the page")
        return desk.known_as(records.worker_name(body.get("worker"))), body

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/clips/<clip_id>.png")
    def clip(clip_id: str) -> flask.Response:
        frames = study.frames(clip_id)
        if frames is None:
            flask.abort(404, f"clip {clip_id} has no frames")
        return flask.Response(pictures.sheet(frames), mimetype="image/png")

    @app.get("/api/settings")
    def describe() -> dict[str, Any]:
        return settings | {"study": identity}

    @app.post("/api/next")
    def offer() -> dict[str, Any]:
        worker, body = asked()
        held = [_query(number) for number in body.get("held", [])][:_HELD_PAIRS]
        return desk.offer(worker, held, _HELD_PAIRS - len(held))

    @app.post("/api/vote")
    def vote() -> dict[str, Any]:
        worker, body = asked()
        return desk.vote(worker, body.get("left"), body.get("right"), body.get("choice"))

    @app.post("/api/undo")
    def undo() -> dict[str, Any]:
        worker, body = asked()
        return desk.undo(worker, _query(body.get("query")))

    @app.get("/api/workers")
    def workers() -> dict[str, Any]:
        votes, _, is_simulated = listing.votes(study.path)
        rows = []
        for simulated in (False, True):  # agreeing with simulated votes would give rewards away
            report = worker_report(votes.select(is_simulated == simulated))
            rows += [row._asdict() | {"simulated": simulated} for row in report]
        return {"workers": rows}

    for kind in [HTTPException, OSError, RecursionError, TypeError, ValueError]:
        app.register_error_handler(kind, _explain)
    return app


def _query(number: Any) -> int:
    return to_count("a query", number, most=2**62)


def _explain(error: Exception) -> tuple[dict[str, Any], int]:
    if isinstance(error, HTTPException):
        return {"error": error.description}, error.code or 500
    return {"error": str(error)}, 503 if isinstance(error, OSError) else 400
