"""A viewer's server on a thread of the test."""

import threading
from contextlib import contextmanager

from attribution.live import LiveEngine
from graphs.server.app import Server
from graphs.server.shelf import Shelf


@contextmanager
def serving(paths, tracer=None, port=0, folder=None):
    shelf = Shelf(paths if isinstance(paths, list) else [paths], folder)
    if tracer is not None:
        shelf.list_earlier()
    server = Server(shelf, tracer and LiveEngine(tracer), port)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()
