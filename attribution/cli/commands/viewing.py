"""Commands that show a graph, or hand it to other tools."""

import contextlib
import os
import signal
import threading
import warnings
import webbrowser
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import attribution
import graphs
from attribution.cli import options
from attribution.cli.commands.editing import changed, report_change
from attribution.cli.output import print_json, say
from graphs.schema.tokens import printable

if TYPE_CHECKING:
    from graphs.server.app import Server
    from graphs.server.graph_files import GraphFiles


@click.command()
@click.argument("paths", metavar="[GRAPH]...", nargs=-1, type=options.PATH)
@click.option("--live", is_flag=True, help="Load the model, to test, trace, compute terms and steer.")
@click.option("--model", help="With no GRAPH, the model to trace. Otherwise where the graph's has moved to.")
@click.option("--dictionaries", metavar="DIR|RELEASE", help="The same for dictionaries.")
@options.revision
@options.template_kwargs
@options.token_features
@options.dtype
@click.option(
    "--out",
    type=options.PATH,
    help="With no GRAPH, the folder for new graphs.  [default: in your data folder]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="On 127.0.0.1. 0 takes any that is free.  [default: the same as last time, if it is free]",
)
@click.option("--browser/--no-browser", default=True, help="Open the page.")
@options.placement
@options.memory
def view(
    paths: tuple[Path, ...], live: bool, out: Path | None, port: int | None, browser: bool, **loading: Any
) -> None:
    """Open graphs in a browser, or with --model alone, a page to type prompts in.

    Pins, groups, notes and all that the model computes are saved in the graphs' files.
    """
    from graphs.server.app import Server
    from graphs.server.graph_files import GraphFiles

    if paths and (out or loading["token_features"] or loading["dtype"] != "float32"):
        raise click.UsageError("a GRAPH has its own settings: leave out --out, --token-features and --dtype")
    if not (paths or loading["model"] or loading["dictionaries"]):
        raise click.UsageError("give a GRAPH to look at, or a --model such as distilbert/distilgpt2 to trace")
    if out is not None and out.exists() and not out.is_dir():
        raise click.UsageError(f"--out is {out}, which is a file: give a folder")
    files = GraphFiles(paths)
    engine = None
    if live or not paths:
        from attribution.cli.live import LiveEngine

        tracer = options.tracer_for(files.get(0), loading) if paths else attribution.Tracer.load(**loading)
        engine = LiveEngine(tracer)
        if not paths:
            files.folder = out or engine.folder
            click.echo(f"New graphs are saved in {files.folder}", err=True)
        files.list_earlier()
    server = Server(files, engine, port)
    url = server.url + "&ask=why" * live  # which a graph that has its tests, or a task, passes over
    _serve(server, files, url, browser)


def _serve(server: "Server", files: "GraphFiles", url: str, browser: bool) -> None:
    """Until Ctrl-C, a kill or the loss of the terminal, and then until the work in hand is saved."""
    with contextlib.ExitStack() as ending:
        hangup = getattr(signal, "SIGHUP", signal.SIGTERM)  # Windows has none, and nohup has it ignored
        hangups = [] if signal.getsignal(hangup) == signal.SIG_IGN else [hangup]
        for number in {signal.SIGINT, signal.SIGTERM, *hangups}:
            ending.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        serving = ThreadPoolExecutor(1).submit(server.run)
        ending.callback(server.stop)
        with contextlib.suppress(KeyboardInterrupt):
            say(f"Open {url}")
            click.echo("Ctrl-C stops the server.", err=True)
            if browser:  # a browser that runs in the terminal would block
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            serving.result()
        server.stop()
        with contextlib.suppress(KeyboardInterrupt):
            if wait([serving], timeout=1).not_done:
                with contextlib.suppress(OSError):
                    click.echo("Saving the work in hand once it is done. Ctrl-C again abandons it.", err=True)
                serving.result()
        for message in files.close():
            click.echo(f"warning: {printable(message)}", err=True)
    if not serving.done():
        os._exit(130)  # Python would wait for the model's thread


@click.command()
@options.graph_file
@click.option(
    "--format",
    "format_",
    type=click.Choice(["html", "neuronpedia", "graphml", "csv", "mib"]),
    help="csv writes the edges, and the terms beside them.  [default: by the name]",
)
@click.option("--out", type=options.PATH, required=True, help="Such as sally.html.")
@click.option("--model-id", help="Neuronpedia's, such as gemma-2-2b.  [default: by the graph]")
@click.option("--source-set", help="Neuronpedia's, such as gemmascope-res-16k.  [default: the dictionaries']")
@click.option(
    "--overwrite", is_flag=True, help="Replace files that qktrace did not write, or that were changed."
)
@options.as_json
def export(
    path: Path, format_: str | None, out: Path, overwrite: bool, as_json: bool, **ids: str | None
) -> None:
    """Write a graph as a page that needs no network, or for Neuronpedia, graph tools or a spreadsheet.

    For a task, csv writes its tables, graphml its mean graph, and mib its ranked edges as MIB's circuit track
    reads them. Neuronpedia gets its example prompt.
    """
    written = graphs.load(path).export(out, format_, overwrite=overwrite, **ids)
    if as_json:
        print_json(list(map(str, written)))
    for file in () if as_json else written:
        say(f"Wrote {file} ({max(file.stat().st_size / 1e6, 0.001):.3g} MB)")


@click.command()
@options.graph_file
@click.argument("annotations", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--overwrite", is_flag=True, help="Drop the graph's own pins, groups, names and notes first.")
@options.new_graph
def annotate(path: Path, annotations: Path, overwrite: bool, out: Path | None) -> None:
    """Add the pins, groups, names and notes that were downloaded from a page to a graph.

    What was changed or removed on the page is changed here too. A note that was changed in both places
    keeps both texts.
    """
    from graphs.graph import data_of
    from graphs.io.page_edits import Download, left_out

    download = Download.parse(annotations.read_bytes(), str(annotations))

    def annotated(graph: graphs.Graph) -> graphs.Graph:
        data, problems = download.onto(data_of(graph), overwrite)
        if problems:
            warnings.warn(f"{annotations} is not loaded whole: {left_out(problems)}", stacklevel=1)
        return graphs.Graph(data)

    changed(path, out, annotated)
    counts = ", ".join(
        f"{len(getattr(download, what))} {what}" for what in ("pinned", "supernodes", "labels", "notes")
    )
    report_change(out, None, lambda: say(counts))
