"""Who may use the explorer: whoever has its token, on loopback, and not from another site."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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


def as_field(name: str, value: object) -> str:
    """The page turns this into the name of its own control."""
    return f'the field "{name}"'


class Guards:
    """ASGI middleware. It stands before every route, so that none can be left open."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        refusal = self._refusal(request)
        headers = dict(_HEADERS)
        if refusal is None and self._is_token(request.query_params.get("token", "")):
            cookie = f"{_cookie_name(request)}={self._token}"
            headers["Set-Cookie"] = f"{cookie}; Path=/; HttpOnly; SameSite=Lax"

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(headers)
            await send(message)

        with arguments_spelled(as_field):
            await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> JSONResponse | None:
        headers = request.headers
        host = headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return _error(403, "this server answers only as localhost. Use an SSH tunnel.")
        is_other_origin = headers.get("origin", f"http://{host}") != f"http://{host}"
        is_other_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        # A link on another site may lead to the page itself.
        if is_other_origin or (is_other_site and request.scope["path"] != "/"):
            return _error(403, "this request came from another site. Use the explorer's own page.")
        if not self._is_logged_in(request):
            refusal = _error(
                401,
                "the explorer's token is missing or out of date. Open the whole address that prism "
                'explore printed, or send its token as "Authorization: Bearer TOKEN".',
            )
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or int(length) > MOST_REQUEST_BYTES:
            message = f"a request may have {MOST_REQUEST_BYTES:,} bytes, and must state its length."
            return _error(413, message)
        return None

    def _is_logged_in(self, request: HTTPConnection) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        return (
            (scheme.lower() == "bearer" and self._is_token(bearer))
            or self._is_token(request.query_params.get("token", ""))
            or self._is_token(request.cookies.get(_cookie_name(request), ""))
        )

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(), self._token.encode())


def _cookie_name(request: HTTPConnection) -> str:
    """A host's ports share their cookies. This is the browser's port, which may be a tunnel's."""
    return f"prism-{request.headers['host'].rpartition(':')[2].strip(']')}"


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)
