"""The page's routes."""

from __future__ import annotations

from typing import Any

import flask
from werkzeug.exceptions import HTTPException

from ..._core.coerce import to_count
from ..reports import worker_report
from ..study import Study, pictures, records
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
        return settings

    @app.post("/api/next")
    def offer() -> dict[str, Any]:
        worker, body = _request()
        held = [_query(number) for number in body.get("held", [])][:_HELD_PAIRS]
        return desk.offer(worker, held, _HELD_PAIRS - len(held))

    @app.post("/api/vote")
    def vote() -> dict[str, Any]:
        worker, body = _request()
        return desk.vote(worker, body.get("left"), body.get("right"), body.get("choice"))

    @app.post("/api/undo")
    def undo() -> dict[str, Any]:
        worker, body = _request()
        return desk.undo(worker, _query(body.get("query")))

    @app.get("/api/workers")
    def workers() -> dict[str, Any]:
        votes = study.votes()
        rows = []
        for simulated in (False, True):  # agreeing with simulated votes would give rewards away
            kept = votes.simulated == simulated
            report = worker_report(votes.query[kept], votes.worker[kept], votes.label[kept])
            rows += [row._asdict() | {"simulated": simulated} for row in report]
        return {"workers": rows}

    for kind in [HTTPException, OSError, RecursionError, TypeError, ValueError]:
        app.register_error_handler(kind, _explain)
    return app


def _request() -> tuple[str, dict[str, Any]]:
    body = flask.request.get_json()  # refuses the content types that another site's form can send
    if not isinstance(body, dict):
        raise ValueError("the request must be a JSON object")
    return records.worker_name(body.get("worker")), body


def _query(number: Any) -> int:
    return to_count("a query", number, most=2**62)


def _explain(error: Exception) -> tuple[dict[str, Any], int]:
    if isinstance(error, HTTPException):
        return {"error": error.description}, error.code or 500
    return {"error": str(error)}, 503 if isinstance(error, OSError) else 400
