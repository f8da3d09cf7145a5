"""One HTML file with the viewer and a graph in it. Its policy forbids any request but to its server."""

import base64
import hashlib
import html
import json
import zlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from graphs.schema.tables import GraphData
from graphs.schema.tokens import printable
from graphs.viewer.page_data import graph_document

_ASSETS = files("graphs.viewer") / "assets"
_STYLES = ("style.css", "frame.css", "panels.css", "task.css", "answer.css")
_LOADER = "loader.js"
_TITLE = 60  # characters


def _modules() -> dict[str, str]:
    """Each module's source by its name. They are loaded from data URLs, where only bare names resolve."""
    paths = sorted(
        (file for file in _ASSETS.iterdir() if file.name.endswith(".js")), key=lambda file: file.name
    )
    return {
        f"qktrace/{path.name}": path.read_text(encoding="utf-8").replace('from "./', 'from "qktrace/')
        for path in paths
        if path.name != _LOADER
    }


def page(data: GraphData, server: Mapping[str, Any] | None = None) -> str:
    """`server` tells a served page which graph it is, and what it may ask for."""
    document = graph_document(data)
    return _html(
        document,
        printable("".join(document["typed"][0][data.extent.first_position :]))[-_TITLE:],
        server,
    )


def start_page(server: Mapping[str, Any]) -> str:
    """A live server's page with no graph, where a prompt is typed."""
    return _html({}, "a new prompt", server)


def error_page(message: str) -> str:
    """For a person who asked a server for a page that it cannot give."""
    text = html.escape(
        printable(message[:1].upper() + message[1:] if message.split()[0].isalpha() else message)
    )
    return f'<!doctype html><html lang="en"><meta charset="utf-8"><title>qktrace</title><p>{text}.</p></html>'


def _html(content: Mapping[str, Any], title: str, server: Mapping[str, Any] | None) -> str:
    bundle = {"modules": _modules(), "source": {**content, "server": server}}
    deflated = zlib.compress(json.dumps(bundle, separators=(",", ":"), allow_nan=False).encode())
    nonce = hashlib.sha256(deflated).hexdigest()[:32]  # no text in the graph can foresee it
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; "
        f"base-uri 'none'; form-action 'none'; connect-src {'self' if server else 'none'!r}"
    )
    styles = "".join((_ASSETS / name).read_text(encoding="utf-8") for name in _STYLES)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="referrer" content="no-referrer">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>qktrace: {html.escape(title)}</title>
<style nonce="{nonce}">{styles}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="text/plain" id="bundle">{base64.b64encode(deflated).decode()}</script>
<script nonce="{nonce}">{(_ASSETS / _LOADER).read_text(encoding="utf-8")}</script>
</body>
</html>
"""


def inline(data: GraphData) -> str:
    """For a notebook, whose own styles and scripts the frame keeps apart."""
    style = "width: 100%; height: 760px; border: 1px solid #ccc; resize: vertical"
    return f'<iframe title="Attribution graph" style="{style}" srcdoc="{html.escape(page(data))}"></iframe>'
