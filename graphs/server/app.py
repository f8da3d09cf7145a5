"""The viewer's server, on loopback. With an engine it also answers what needs the model."""

import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any, Literal, Protocol

import uvicorn
from fastapi import FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from graphs.graph import Graph, data_of
from graphs.io.page_edits import Patch, apply_edits, left_out
from graphs.qk.sources import Whose
from graphs.schema.features import FeatureTable
from graphs.schema.sweeps import Side, Sweep
from graphs.schema.tables import identity
from graphs.schema.terms import TermMatrix
from graphs.server.graph_files import GraphFiles, ReplacedError
from graphs.viewer.components import ComponentTable
from graphs.viewer.page import error_page, page, start_page
from graphs.viewer.page_data import annotations_document, features_document, matrix_document

MOST_BYTES = 2**21
_OWN_HOSTS = ("127.0.0.1", "localhost")  # with any port, which an ssh tunnel may change
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}

Named = Annotated[str | None, Header(alias="X-Qktrace-Graph")]  # the identity of the graph that is meant


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Tracing(_Asked):
    prompt: str
    target: str | None = None
    against: str | None = None
    counterfactual: str | None = None
    chat: bool = False


class Terms(_Asked):
    head: str
    query: int
    key: int
    versus: int | Literal["rest"] | None = None
    basis: Literal["features", "writes", "sources"] | None = None
    of: Whose = "prompt"


class Expanding(_Asked):
    node: str


class Variant(_Asked):
    position: int  # whose substitutes are wanted
    changes: Annotated[dict[int, int | str], Field(max_length=200)]  # by position, a token's id or its text


class Steering(_Asked):
    edits: Annotated[list[str], Field(max_length=200)]
    side: Side
    heads: str = "auto"
    scales: Annotated[list[float], Field(max_length=101)]
    freeze_others: bool = False
    follow: bool = False


class Engine(Protocol):
    @property
    def model_name(self) -> str: ...

    @property
    def adds_bos(self) -> bool: ...

    def tokens(self, asked: Tracing) -> dict[str, Any]:
        """The tokens of the prompt and of any twin, and what is wrong or doubtful about the request."""

    def trace(self, asked: Tracing, watch: Callable[[float], object]) -> Graph:
        """With the tests of `why`. `watch` is told the share of them that is done, and may raise."""

    def variant(self, graph: Graph, asked: Variant) -> dict[str, Any]:
        """What a tested graph's heads and prediction do on the changed prompt."""

    def router(self, graph: Graph, asked: Expanding) -> dict[str, Any]: ...

    def terms(self, graph: Graph, asked: Terms) -> tuple[TermMatrix, FeatureTable, dict[int, bytes]]:
        """With its features' descriptions, and their tokens' spellings."""

    def expand(self, graph: Graph, asked: Expanding) -> Graph: ...

    def steer(self, graph: Graph, asked: Steering) -> tuple[Sweep, list[str]]:
        """With any warnings."""


class _Progress:
    """Of the prompt that is being traced and tested."""

    def __init__(self) -> None:
        self.done = 0.0
        self.is_cancelled = False

    def __call__(self, done: float) -> None:
        self.done = done
        if self.is_cancelled:
            raise HTTPException(409, "it was cancelled")


def _refusal(request: Request, status: int, message: str) -> Response:
    message = message.encode(errors="backslashreplace").decode()
    if "text/html" in request.headers.get("accept", ""):  # the browser asks, and not a page's script
        return HTMLResponse(error_page(message), status)
    return JSONResponse({"error": message}, status)


class _Guard:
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


def make_app(files: GraphFiles, engine: Engine | None, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    busy = threading.Lock()
    progress = _Progress()
    app.middleware("http")(_Guard(token))
    for kind in (ValueError, OSError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explained)

    def live_engine() -> Engine:
        if engine is None:
            raise ValueError("that needs the model: run `qktrace view` with --live")
        return engine

    def served(graph: int | None) -> dict[str, Any]:
        names = [path.name.encode(errors="replace").decode() for path in files.paths]
        adds_bos = engine is not None and engine.adds_bos
        return {"graph": graph, "files": names, "live": engine is not None, "addsBos": adds_bos}

    @contextmanager
    def model() -> Iterator[Engine]:
        with busy:
            yield live_engine()

    @app.get("/", response_class=HTMLResponse)
    def show(graph: int = 0) -> str:
        return page(data_of(files.get(graph)), served(graph))

    @app.get("/new", response_class=HTMLResponse)
    def start() -> str:
        return start_page(served(None) | {"model": live_engine().model_name})

    @app.post("/api/tokens")
    def tokens(asked: Tracing) -> dict[str, Any]:
        return live_engine().tokens(asked)

    @app.get("/api/graphs/{number}")
    def state(number: int, named: Named = None) -> dict[str, Any]:
        unsaved = files.retry(number, named)
        graph = files.get(number, named)
        counts = {"sweeps": len(graph.sweeps), "unsaved_sweeps": unsaved}
        return {
            "work": annotations_document(data_of(graph)),
            "revisions": graph.provenance.revisions,
            **counts,
        }

    @app.patch("/api/graphs/{number}/annotations")
    def save(number: int, asked: Patch, named: Named = None) -> dict[str, Any]:
        problems: list[str] = []

        def edited(graph: Graph) -> Graph:
            data, problems[:] = apply_edits(data_of(graph), asked.edits())
            return Graph(data)

        graph = files.change(number, named, edited)
        if problems:
            raise HTTPException(422, f"not saved whole: {left_out(problems)}")
        return annotations_document(data_of(graph))

    @app.post("/api/graphs")
    def trace(asked: Tracing) -> dict[str, int]:
        with model() as live:
            progress.done, progress.is_cancelled = 0.0, False
            return {"graph": files.add(live.trace(asked, progress))}

    @app.api_route("/api/progress", methods=["GET", "DELETE"])
    def watch(request: Request) -> dict[str, float]:
        progress.is_cancelled |= request.method == "DELETE"
        return {"done": progress.done}

    @app.post("/api/graphs/{number}/variants")
    def variant(number: int, asked: Variant, named: Named = None) -> dict[str, Any]:
        with model() as live:
            return live.variant(files.get(number, named), asked)

    @app.post("/api/graphs/{number}/routers")
    def router(number: int, asked: Expanding, named: Named = None) -> dict[str, Any]:
        with model() as live:
            return live.router(files.get(number, named), asked)

    @app.post("/api/graphs/{number}/terms")
    def terms(number: int, asked: Terms, named: Named = None) -> dict[str, Any]:
        with model() as live:
            graph = files.get(number, named)
            matrix, table, spellings = live.terms(graph, asked)
        components = ComponentTable(data_of(graph))
        document = matrix_document(matrix, components)
        return {
            "matrix": document,
            "components": components.document(),
            "features": features_document(table, spellings),
        }

    @app.post("/api/graphs/{number}/expansions")
    def expand(number: int, asked: Expanding, named: Named = None) -> dict[str, Any]:
        with model() as live:
            before = {node.name for node in files.get(number, named).nodes()}
            after = files.change(number, named, lambda graph: live.expand(graph, asked)).nodes()
        return {"nodes": len(after), "added": [node.name for node in after if node.name not in before]}

    @app.post("/api/graphs/{number}/sweeps")
    def steer(number: int, asked: Steering, named: Named = None) -> dict[str, Any]:
        with model() as live:
            graph = files.get(number, named)
            sweep, warnings = live.steer(graph, asked)
        try:
            files.add_sweep(number, identity(graph.provenance), sweep)
        except OSError as error:
            warnings.append(f"the sweep was not saved, and will be tried again: {error}")
        return {"sweep": asdict(sweep), "warnings": warnings}

    return app


def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return _refusal(request, 400, f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}")
    if isinstance(error, HTTPException):
        return _refusal(request, error.status_code, error.detail)
    return _refusal(request, 409 if isinstance(error, ReplacedError) else 400, str(error))


class Server:
    """It listens from the moment that it is made, so a browser can be sent to `url` before `run`."""

    def __init__(self, files: GraphFiles, engine: Engine | None, port: int) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise OSError(
                f"port {port} cannot be used ({error.strerror}): choose another, or 0 for any"
            ) from error
        token = secrets.token_urlsafe(24)
        first = "" if files.folder is None else "new"
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/{first}?token={token}"
        config = uvicorn.Config(
            make_app(files, engine, token), log_level="warning", ws="none", proxy_headers=False
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True
