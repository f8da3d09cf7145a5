"""Which requests the server refuses, and how it says why."""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from graphs.server.graph_files import ReplacedError
from graphs.viewer.page import error_page

MOST_BYTES = 2**21
_OWN_HOSTS = ("127.0.0.1", "localhost")  # with any port, which an ssh tunnel may change
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}


def _refusal(request: Request, status: int, message: str) -> Response:
    message = message.encode(errors="backslashreplace").decode()
    if "text/html" in request.headers.get("accept", ""):  # the browser asks, and not a page's script
        return HTMLResponse(error_page(message), status)
    return JSONResponse({"error": message}, status)


class Guard:
    """Which requests are answered. Any web page that the user has open can send some to a loopback port."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def __call__(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = self._check(request) or await answer(request)
        response.headers.update(_HEADERS)
        return response

    def _check(self, request: Request) -> Response | None:
        headers = request.headers
        host = request.headers.get("host", "")
        name, _, port = host.partition(":")
        if name not in _OWN_HOSTS or (port and not port.isdecimal()):
            return _refusal(
                request, 403, "the Host is not this machine: open the address that `qktrace view` printed"
            )
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return _refusal(
                request, 403, "the request comes from another site: use the page that `qktrace view` opened"
            )
        token = headers.get("x-qktrace-token") or request.query_params.get("token", "")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token):
            return _refusal(
                request, 403, "the token is missing or from an earlier run: open the address that was printed"
            )
        if "transfer-encoding" in headers:
            return _refusal(request, 411, "the request does not say how long it is: send a Content-Length")
        if int(headers.get("content-length", 0)) > MOST_BYTES:
            return _refusal(request, 413, f"the request is over {MOST_BYTES:,} bytes: send less")
        return None


def explained(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return _refusal(request, 400, f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}")
    if isinstance(error, HTTPException):
        return _refusal(request, error.status_code, error.detail)
    if not isinstance(error, ValueError | OSError):
        return _refusal(request, 500, "the server failed, and its terminal says why")
    return _refusal(request, 409 if isinstance(error, ReplacedError) else 400, str(error))
