"""The `demo` command."""

from pathlib import Path

import click

import attribution
from attribution import defaults
from attribution.cli import options
from attribution.cli.output import heading, say
from attribution.cli.reports import dictionary_reports, explanation_reports, steering_reports


@click.command()
@click.option("--model", default=defaults.DEMO_MODEL, help="A Hugging Face name or a folder.")
@click.option(
    "--out", type=options.PATH, help="Where dictionaries and graph go. By default the cache folder."
)
@options.device
def demo(model: str, out: Path | None, device: str | None) -> None:
    """Run the whole job on one prompt. The first run trains dictionaries."""
    result = attribution.demo(model, out, device=device)
    graph = result.graph
    say(f"1. Dictionaries ({'just trained' if result.trained else 'trained earlier'})", "bold")
    dictionary_reports.quality(result.manifest)
    heading("2. The explanation")
    explanation_reports.explanation(graph, graph.explain())
    heading("3. The test: steer the key features that draw those heads")
    steering_reports.sweep(graph, graph.sweeps[0])
    explanation_reports.next_steps(graph, result.graph_path)
    heading("See it in a browser")
    say(str(result.page_path))
