"""The command that shows, searches and labels features and neurons."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import attribution
import graphs
from attribution.cli import options
from attribution.cli.output import print_json, say
from attribution.cli.reports import dictionary_reports
from attribution.inputs import defaults
from graphs.graph import data_of
from graphs.schema.kinds import TOKEN_DIRECTIONS
from graphs.schema.names import NodeName
from graphs.schema.ranking import largest

# In place of DICTIONARIES, it is the first name.
_NAME = re.compile(r"L\d+:(\w+|(on|after|says).+)(@-?\d+)?", re.DOTALL)


@click.command()
@click.argument("dictionaries", required=False)
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--search", metavar="TEXT", help="List features by their tokens, or by your labels.")
@options.top(20, "features")
@click.option("--label", metavar="TEXT", help='Give the named features this label. "" removes it.')
@click.option(
    "--import",
    "imported",
    type=options.PATH,
    help="Set the labels in a JSON or CSV file, or in Neuronpedia's.",
)
@click.option("--fetch", is_flag=True, help="Put Neuronpedia's labels on a graph's features, in its file.")
@click.option("--neuronpedia", metavar="URL", default=defaults.NEURONPEDIA, help="Where --fetch asks.")
@click.option(
    "--scan",
    is_flag=True,
    help="Find examples for published SAEs, or for a model's neurons. The options below are for this.",
)
@options.corpus
@click.option("--tokens", type=int, default=defaults.SCAN_TOKENS, help="How many tokens to scan.")
@click.option(
    "--model", help="The model whose neurons to show, or where the dictionaries' model has moved to."
)
@options.revision
@options.token_features
@options.device
@options.as_json
def features(
    dictionaries: str | None,
    names: tuple[str, ...],
    search: str | None,
    top: int,
    label: str | None,
    imported: Path | None,
    fetch: bool,
    neuronpedia: str,
    scan: bool,
    model: str | None,
    revision: str | None,
    token_features: bool,
    device: str | None,
    as_json: bool,
    **text: Any,
) -> None:
    """Show the features or neurons NAME, such as L5:f732, L5:onc12 or L2:n1331. Without names, list some.

    DICTIONARIES is a folder or a sae_lens release, or a graph's file for what it carries. For a model's
    neurons, leave it out and give --model.
    """
    if dictionaries is not None and _NAME.fullmatch(dictionaries):
        names = (dictionaries, *names)
        dictionaries = None
    if dictionaries is None and model is None:
        raise click.UsageError("give dictionaries or a graph, or for neurons a --model")
    if names and search is not None:
        raise click.UsageError("give either names or --search")
    if label is not None and not names:
        raise click.UsageError("--label needs the names of the features to label")
    if not scan and (text["text"] or text["dataset"]):
        raise click.UsageError("--text and --dataset say what to scan: add --scan")
    is_graph = dictionaries is not None and Path(dictionaries).is_file()
    if fetch:
        if not is_graph or names or scan or search is not None or imported is not None:
            raise click.UsageError("--fetch labels a graph: give the graph's file, and nothing else")
        _fetch(Path(str(dictionaries)), neuronpedia, as_json)
        return
    if dictionaries is not None and is_graph:
        if not names or scan or label is not None or imported is not None:
            raise click.UsageError(
                "a graph only shows features by name: search, scan and label in its dictionaries, or for "
                "neurons, give --model in place of the graph"
            )
        graph = graphs.load(dictionaries)
        found = [graph.feature(part) for name in names for part in _parts(graph, name)]
    else:
        if scan or token_features or dictionaries is None:
            tracer = attribution.Tracer.load(
                dictionaries, model=model, revision=revision, device=device, token_features=token_features
            )
            if scan:
                tracer.scan_features(**text)
            source = tracer.features
        else:
            source = attribution.Features.load(dictionaries)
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


def _fetch(path: Path, url: str, as_json: bool) -> None:
    before = options.one_prompt(graphs.load(path))
    graph = attribution.fetch_labels(before, url)
    graph.save(path)
    pairs = zip(before.nodes(), graph.nodes(), strict=True)
    changed = {new.name: new.label for old, new in pairs if new.label != old.label}
    if as_json:
        print_json(changed)
    else:
        say(f"{len(changed):,} nodes have new labels, in {path}. Graphs traced from now on carry them too.")


def _parts(graph: graphs.Graph, name: str) -> list[str]:
    """A token's direction, such as `L5:on@6`, stands for its own part and its classes, the largest first."""
    whole = NodeName.match(name)
    if whole is None or whole.kind not in TOKEN_DIRECTIONS:
        return [name]
    whole = replace(whole, position=whole.position % len(graph.tokens))
    data = data_of(graph)
    matrices = (graph.qk(*triple) for triple in graph.stored_qk())
    components = [
        *map(data.component, largest(data.nodes.effect, None)),
        *(part for matrix in matrices for part in (*matrix.queries, *matrix.keys)),
    ]
    sizes = {part.name: part.activation for part in components if part.node.whole == whole}
    return sorted(sizes, key=sizes.__getitem__, reverse=True) or [name]


def _confirm(labels: dict[str, str], changed: int, as_json: bool) -> None:
    if as_json:
        print_json(labels)
    else:
        say(f"Labels saved: {changed:,}, of {len(labels):,} in all. Graphs traced from now on carry them.")
