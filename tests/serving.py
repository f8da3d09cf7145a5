"""A viewer's server on a thread of the test."""

import threading
import warnings
from contextlib import contextmanager

from attribution.cli.live import LiveEngine
from graphs.server.app import Server
from graphs.server.graph_files import GraphFiles


@contextmanager
def serving(paths, tracer=None, port=0, folder=None):
    files = GraphFiles(paths if isinstance(paths, list) else [paths], folder)
    if tracer is not None:
        files.list_earlier()
    server = Server(files, tracer and LiveEngine(tracer), port)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()
        for message in files.close():
            warnings.warn(message, stacklevel=1)
