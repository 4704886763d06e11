"""Keeping a local server local: other sites' pages must not read the corpus or write to the run."""

import re
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse

from prism.errors import arguments_spelled

MOST_REQUEST_BYTES = 8_000_000
# Any port, so that an SSH tunnel works. A name that a stranger points at loopback does not.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _refusal(scope: Any) -> tuple[int, str] | None:
    headers = Headers(scope=scope)
    host, length = headers.get("host", ""), headers.get("content-length", "0")
    if not _LOOPBACK.fullmatch(host):
        return (
            403,
            "this server answers only as localhost. Open it there, or through an SSH tunnel.",
        )
    is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if headers.get("origin", f"http://{host}") != f"http://{host}" or (
        is_foreign and scope["path"] != "/"
    ):
        return 403, "this request came from another site's page. Use the explorer's own."
    if "transfer-encoding" in headers or not length.isdigit() or int(length) > MOST_REQUEST_BYTES:
        return 413, f"a request may have {MOST_REQUEST_BYTES:,} bytes, and must state its length."
    return None


def as_field(name: str, value: object) -> str:
    """The page turns this into the name of its own control."""
    return f'the field "{name}"'


class Guards:
    """ASGI middleware."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = _refusal(scope) if scope["type"] == "http" else None
        app = JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app
        with arguments_spelled(as_field):
            await app(scope, receive, send_with_headers)
