"""Which requests the server answers. Any web page that the user has open can send some to a loopback port."""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse

MOST_BYTES = 2**21
_OWN_HOSTS = ("127.0.0.1", "localhost")  # with any port, which an ssh tunnel may change
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message.encode(errors="backslashreplace").decode()}, status)


class Guard:
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def __call__(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = self._refusal(request) or await answer(request)
        response.headers.update(_HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        headers = request.headers
        host = request.headers.get("host", "")
        name, _, port = host.partition(":")
        if name not in _OWN_HOSTS or (port and not port.isdecimal()):
            return refusal(403, "the Host is not this machine: open the address that `qktrace view` printed")
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return refusal(
                403, "the request comes from another site: use the page that `qktrace view` opened"
            )
        token = headers.get("x-qktrace-token") or request.query_params.get("token", "")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token):
            return refusal(
                403, "the token is missing or from an earlier run: open the address that was printed"
            )
        if "transfer-encoding" in headers:
            return refusal(411, "the request does not say how long it is: send a Content-Length")
        if int(headers.get("content-length", 0)) > MOST_BYTES:
            return refusal(413, f"the request is over {MOST_BYTES:,} bytes: send less")
        return None
