"""The viewer's server, on loopback. With an engine it also answers what needs the model."""

import secrets
import socket
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Annotated, Any

import uvicorn
from fastapi import BackgroundTasks, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from graphs.graph import Graph, data_of
from graphs.io.page_edits import Patch, apply_edits, left_out
from graphs.io.term_merge import with_terms_of, with_tests_of
from graphs.schema.tables import GraphData, identity
from graphs.server.engine import Engine, OneNode, Steering, Sweeping, Terms, Tracing, Variant
from graphs.server.graph_files import Change, GraphFiles
from graphs.server.refusals import Guard, explained
from graphs.task import task_of
from graphs.viewer.components import ComponentTable
from graphs.viewer.figures import patching_drawing
from graphs.viewer.page import page, start_page
from graphs.viewer.page_data import annotations_document, features_document, matrix_document, sweep_document

_USUAL_PORTS = range(20_000, 30_000)

Named = Annotated[str | None, Header(alias="X-Qktrace-Graph")]  # the identity of the graph that is meant


class _Progress:
    """Of the prompt that is being traced and tested."""

    def __init__(self) -> None:
        self.done = 0.0
        self.is_cancelled = False

    def __call__(self, done: float) -> None:
        self.done = done
        if self.is_cancelled:
            raise HTTPException(409, "it was cancelled")


def _joining(join: Callable[[GraphData, GraphData], GraphData], other: GraphData) -> Change:
    return lambda graph: Graph(join(data_of(graph), other))


def make_app(files: GraphFiles, engine: Engine | None, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    busy = threading.Lock()
    jobs = defaultdict[str, _Progress](_Progress)  # by the name that a page gave each
    app.middleware("http")(Guard(token))
    for kind in (ValueError, OSError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, explained)

    def live_engine() -> Engine:
        if engine is None:
            raise ValueError("that needs the model: run `qktrace view` with --live")
        return engine

    def served(graph: int | None) -> dict[str, Any]:
        names = [path.name.encode(errors="replace").decode() for path in files.paths]
        adds_bos = engine is not None and engine.adds_bos
        menu = {"graph": graph, "files": names, "questions": list(map(files.question, range(len(names))))}
        return menu | {"live": engine is not None, "addsBos": adds_bos}

    @contextmanager
    def model() -> Iterator[Engine]:
        with busy:
            yield live_engine()

    @contextmanager
    def watching(job: str) -> Iterator[_Progress]:
        try:
            yield jobs[job]
        finally:
            jobs.pop(job, None)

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
    def trace(asked: Tracing, job: str = "") -> dict[str, int]:
        with watching(job) as progress, model() as live:
            return {"graph": files.add(live.trace(asked, progress))}

    @app.post("/api/graphs/{number}/tests")
    def test(number: int, job: str = "", named: Named = None) -> dict[str, int]:
        with watching(job) as progress, model() as live:
            if (graph := files.get(number, named)).why is None:
                files.keep(number, graph, _joining(with_tests_of, data_of(live.test(graph, progress))))
        return {"graph": number}

    @app.api_route("/api/progress", methods=["GET", "DELETE"])
    def watch(request: Request, job: str = "") -> dict[str, float]:
        progress = jobs.get(job, _Progress())
        progress.is_cancelled |= request.method == "DELETE"
        return {"done": progress.done}

    @app.post("/api/graphs/{number}/variants")
    def variant(number: int, asked: Variant, named: Named = None) -> dict[str, Any]:
        with model() as live:
            return live.variant(files.get(number, named), asked)

    @app.post("/api/graphs/{number}/routers")
    def router(number: int, asked: OneNode, named: Named = None) -> dict[str, Any]:
        with model() as live:
            choice = live.router(graph := files.get(number, named), asked)
        files.keep(number, graph, _joining(with_terms_of, replace(data_of(graph), routers=[choice])))
        return asdict(choice)

    @app.post("/api/graphs/{number}/patchings")
    def patch(number: int, asked: Sweeping, named: Named = None) -> dict[str, Any]:
        with model() as live:
            found = live.patch(graph := files.get(number, named), asked)
        files.keep(number, graph, lambda own: task_of(own).with_patching(found).example)
        return patching_drawing(found)

    def keep_terms(number: int, graph: Graph, asked: Terms) -> None:
        # They have been shown. If they cannot be worked out once more, the file is only without them.
        with model() as live, suppress(ValueError, OSError):
            graph = files.get(number, identity(graph.provenance))
            if (more := data_of(live.with_terms(graph, asked))) is not data_of(graph):
                files.keep(number, graph, _joining(with_terms_of, more))

    @app.post("/api/graphs/{number}/terms")
    def terms(number: int, asked: Terms, later: BackgroundTasks, named: Named = None) -> dict[str, Any]:
        with model() as live:
            graph = files.get(number, named)
            matrix, table, spellings = live.terms(graph, asked)
        later.add_task(keep_terms, number, graph, asked)
        components = ComponentTable(data_of(graph))
        document = matrix_document(matrix, components)
        return {
            "matrix": document,
            "components": components.document(),
            "features": features_document(table, spellings),
        }

    @app.post("/api/graphs/{number}/expansions")
    def expand(number: int, asked: OneNode, named: Named = None) -> dict[str, Any]:
        with model() as live:
            before = {node.name for node in files.get(number, named).nodes()}
            after = files.change(number, named, lambda graph: live.expand(graph, asked)).nodes()
        return {"nodes": len(after), "added": [node.name for node in after if node.name not in before]}

    @app.post("/api/graphs/{number}/sweeps")
    def steer(number: int, asked: Steering, named: Named = None) -> dict[str, Any]:
        with model() as live:
            graph = files.get(number, named)
            sweep, warnings = live.steer(graph, asked)
        if problem := files.keep(number, graph, lambda own: own.with_sweep(sweep)):
            warnings.append(f"the sweep was not saved, and will be tried again: {problem}")
        return {"sweep": sweep_document(sweep), "warnings": warnings}

    return app


class Server:
    """It listens from the moment that it is made, so a browser can be sent to `url` before `run`."""

    def __init__(self, files: GraphFiles, engine: Engine | None, port: int | None) -> None:
        """With no `port` it takes the same one for the same files, if that is free.

        A browser keeps what a page could not save by its port, and so finds it again after a restart.
        """
        name = bytes((files.folder or files.paths[0]).resolve())
        usual = _USUAL_PORTS[zlib.crc32(name) % len(_USUAL_PORTS)]
        try:
            self._socket = socket.create_server(("127.0.0.1", usual if port is None else port))
        except OSError as error:
            if port is not None:
                raise OSError(
                    f"port {port} cannot be used ({error.strerror}): choose another, or 0 for any"
                ) from error
            self._socket = socket.create_server(("127.0.0.1", 0))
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
