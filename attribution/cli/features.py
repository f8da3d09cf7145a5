"""The command that shows, searches and labels features."""

from pathlib import Path
from typing import Any

import click

import attribution
import graphs
from attribution import defaults
from attribution.cli import dictionary_reports, options
from attribution.cli.output import print_json, say


@click.command()
@click.argument("dictionaries")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--search", metavar="TEXT", help="List features by their tokens, or by your labels.")
@options.top(20, "features")
@click.option("--label", metavar="TEXT", help='Give the named features this label. "" removes it.')
@click.option("--import", "imported", type=options.PATH, help="Set the labels in a JSON or CSV file.")
@click.option(
    "--scan", is_flag=True, help="Find examples for published SAEs. The options below are for this."
)
@options.corpus
@click.option("--tokens", type=int, default=defaults.SCAN_TOKENS, help="How many tokens to scan.")
@options.moved_model
@options.device
@options.as_json
def features(
    dictionaries: str,
    names: tuple[str, ...],
    search: str | None,
    top: int,
    label: str | None,
    imported: Path | None,
    scan: bool,
    model: str | None,
    device: str | None,
    as_json: bool,
    **text: Any,
) -> None:
    """Show the features NAME, such as L5:f732, with their examples. Without names, list some.

    DICTIONARIES is a folder or a sae_lens release, or a graph's file for the features that it carries.
    """
    if names and search is not None:
        raise click.UsageError("give either names or --search")
    if label is not None and not names:
        raise click.UsageError("--label needs the names of the features to label")
    if not scan and (text["text"] or text["dataset"]):
        raise click.UsageError("--text and --dataset say what to scan: add --scan")
    if Path(dictionaries).is_file():
        if not names or scan or label is not None or imported is not None:
            raise click.UsageError(
                "a graph only shows features by name: search and label in its dictionaries"
            )
        found = list(map(graphs.load(dictionaries).feature, names))
    else:
        if scan:
            tracer = attribution.Tracer.load(dictionaries, model=model, device=device)
            tracer.scan_features(**text)
        source = tracer.features if scan else attribution.Features.load(dictionaries)
        if imported is not None or label is not None:
            count = 0 if imported is None else source.import_labels(imported)
            source.set_labels({} if label is None else dict.fromkeys(names, label))
            _confirm(source.labels(), count + (label is not None) * len(names), as_json)
            return
        found = list(map(source.get, names)) if names else source.search(search or "", top)
    if as_json:
        print_json(found)
    elif names:
        dictionary_reports.feature_cards(found)
    else:
        dictionary_reports.feature_list(found)


def _confirm(labels: dict[str, str], changed: int, as_json: bool) -> None:
    if as_json:
        print_json(labels)
    else:
        say(f"Labels saved: {changed:,}, of {len(labels):,} in all. Graphs traced from now on carry them.")
