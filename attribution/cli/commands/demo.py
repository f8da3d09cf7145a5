"""The `demo` command."""

from pathlib import Path

import click

import attribution
from attribution.cli import options
from attribution.cli.output import heading, say
from attribution.cli.reports import dictionary_reports, explanation_reports, steering_reports
from attribution.inputs import defaults


@click.command()
@click.argument("prompt", default=defaults.DEMO_PROMPT)
@click.option("--model", default=defaults.DEMO_MODEL, help="A Hugging Face name or a folder.")
@click.option(
    "--out", type=options.PATH, help="Where dictionaries and graph go. By default the cache folder."
)
@options.revision
@options.device
def demo(prompt: str, model: str, out: Path | None, revision: str | None, device: str | None) -> None:
    """Run the whole job on PROMPT. The first run trains dictionaries, which then serve for any prompt."""
    result = attribution.demo(model, out, prompt=prompt, revision=revision, device=device)
    graph = result.graph
    say(f"1. Dictionaries ({'just trained' if result.trained else 'trained earlier'})", "bold")
    dictionary_reports.quality(result.manifest)
    heading("2. The explanation")
    explanation_reports.explanation(graph, graph.explain(), result.graph_path, details=False)
    heading("3. The test: steer the key features that draw those heads")
    if graph.sweeps:
        steering_reports.sweep(graph, graph.sweeps[0])
    else:
        say(f"There is nothing to steer: {result.not_steered}")
    explanation_reports.next_steps(graph, result.graph_path)
    heading("See it in a browser")
    say(str(result.page_path))
