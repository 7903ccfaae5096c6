"""The page's routes."""

from __future__ import annotations

import hmac
import html
from typing import Any

import flask
from werkzeug.exceptions import HTTPException

from ..._util.coerce import to_count
from ..reports import check_scores, worker_report
from ..study import Study, listing, records
from .desk import Desk, StalePageError
from .guard import protect
from .sheets import Sheets

_HELD_PAIRS = 3  # the one on screen, and two that are loading
_MAX_REQUEST_BYTES = 1 << 16
_REFUSAL_PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><title>Label clips</title>'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    "<h1>This page cannot be shown</h1><p>{}</p></html>"
)


def create_app(
    study: Study, desk: Desk, token: str | None, settings: dict[str, Any], review: str | None = None
) -> flask.Flask:
    """`review` is the researcher's secret, without which nothing that is sent depends on `gold`."""
    app, sheets = flask.Flask(__name__), Sheets(study)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
    protect(app, token)

    def asked() -> tuple[str, dict[str, Any]]:
        body = flask.request.get_json()  # refuses the content types that a form can send
        if not isinstance(body, dict):
            raise ValueError("the request must be a JSON object")
        desk.identity(body.get("study"))
        return desk.known_as(records.worker_name(body.get("worker"))), body

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/sheets/<clip_id>")
    def clip(clip_id: str) -> flask.Response:
        given = flask.request.args.get
        version = desk.identity(given("study")) + desk.stamp(clip_id, given("stamp"))
        found = sheets.get(version, clip_id)
        if found is None:
            flask.abort(404, f"clip {clip_id} has no frames")
        return flask.Response(found[0], mimetype=found[1])

    @app.get("/api/settings")
    def describe() -> dict[str, Any]:
        return settings | {"study": desk.identity()}

    @app.post("/api/next")
    def offer() -> dict[str, Any]:
        worker, body = asked()
        held = [_query(number) for number in body.get("held", [])][:_HELD_PAIRS]
        standing = set(map(_query, body.get("standing", [])))
        return desk.offer(worker, held, _HELD_PAIRS - len(held), _unplayable(body), standing)

    @app.post("/api/vote")
    def vote() -> dict[str, Any]:
        worker, body = asked()
        left, right, choice, page, stamps = map(
            body.get, ["left", "right", "choice", "study", "stamps"]
        )
        return desk.vote(worker, left, right, choice, page, stamps, _turn(body))

    @app.post("/api/undo")
    def undo() -> dict[str, Any]:
        worker, body = asked()
        query = _query(body.get("query"))
        return desk.undo(worker, query, body.get("study"), _turn(body), _unplayable(body))

    @app.get("/api/workers")
    def workers() -> dict[str, Any]:
        given = flask.request.headers.get("Review", "").encode(errors="replace")
        if given and not (review and hmac.compare_digest(given, review.encode())):
            flask.abort(403, "this researcher's link is out of date; the server printed a new one")
        return {"workers": _worker_rows(study, study.gold() if given else {})}

    for kind in [HTTPException, OSError, RecursionError, TypeError, ValueError]:
        app.register_error_handler(kind, _explain)
    return app


def _worker_rows(study: Study, gold: dict[int, float]) -> list[dict[str, Any]]:
    votes = listing.votes(study.path).cast
    simulated = {votes.names[place] for place in set(votes.worker[votes.simulated].tolist())}
    scores = check_scores(votes, gold)
    return [
        row._asdict()
        | {"simulated": row.worker in simulated}
        | (scores[row.worker]._asdict() if gold else {})
        for row in sorted(worker_report(votes, gold=gold), key=lambda row: row.worker in simulated)
    ]


def _query(number: Any) -> int:
    return to_count("a query", number, most=2**62)


def _turn(body: dict[str, Any]) -> int | None:
    return to_count("a turn", body["turn"], most=2**31) if "turn" in body else None


def _unplayable(body: dict[str, Any]) -> set[int]:
    return set(map(records.numbered, body.get("unplayable", [])))


def _explain(error: Exception) -> tuple[Any, int]:
    if isinstance(error, HTTPException):
        cause, code = str(error.description), error.code or 500
    else:
        is_stale = isinstance(error, StalePageError)
        cause, code = str(error), 409 if is_stale else 503 if isinstance(error, OSError) else 400
    if "text/html" in flask.request.headers.get("Accept", ""):  # a person opened this address
        sentence = f"{cause[:1].upper()}{cause[1:]}".rstrip(".") + "."
        return _REFUSAL_PAGE.format(html.escape(sentence)), code
    return {"error": cause}, code
