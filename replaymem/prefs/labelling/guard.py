"""Decides which requests the page answers."""

from __future__ import annotations

import hmac
import ipaddress
from typing import Any
from urllib.parse import urlsplit

import flask

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def protect(app: flask.Flask, token: str | None) -> None:
    """Without a token only loopback names are answered, so no outside name can be pointed here."""

    @app.before_request
    def check() -> Any:
        request = flask.request
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            flask.abort(403, "requests from other origins are refused")
        site = request.headers.get("Sec-Fetch-Site", "none")
        if site not in ("none", "same-origin") and request.path != "/":
            flask.abort(403, "requests from other sites are refused")
        if token is not None:
            return _check_token(token)
        if not is_loopback(_split_host(request.host)[0]):
            flask.abort(403, "this page answers only as localhost, unless it is given a token")
        return None

    @app.after_request
    def mark(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response


def _split_host(host: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(f"//{host}")
        return parts.hostname, parts.port
    except ValueError:
        return None, None


def _check_token(token: str) -> Any:
    """The link's token becomes a cookie, and leaves the address bar."""
    request = flask.request
    cookie = f"replaymem-{_split_host(request.host)[1]}"  # browsers share cookies between ports
    given = request.args.get("token") or request.cookies.get(cookie, "")
    if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        flask.abort(403, "this page needs the link with its token, which the server printed")
    if "token" not in request.args:
        return None
    response = flask.redirect("./")
    response.set_cookie(cookie, token, httponly=True, samesite="Lax")
    return response
