"""Commands that make a graph with the model, add to it, or check it."""

import shlex
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import click

import attribution
import graphs
from attribution.cli import options, questions
from attribution.cli.commands.editing import changed, report_change
from attribution.cli.commands.reading import show_info
from attribution.cli.output import heading, print_json, say
from attribution.cli.reports import edge_reports, verification_reports
from attribution.inputs import defaults
from attribution.inputs.targets import Reading
from graphs.graph import data_of
from graphs.io.store import check_destination
from graphs.schema.lookup import Lookup


@click.command()
@questions.prompt
@options.sources
@click.option("--out", type=options.PATH, required=True, help="Such as sally.h5; with --prompts, a folder.")
@click.option(
    "--prompts",
    type=options.PATH,
    help="A file with a prompt on each line, or a table in CSV, TSV, JSON or JSON Lines.",
)
@options.twin_column
@options.estimate
@questions.target
@click.option(
    "--max-nodes", type=options.NumberOr("all"), default=defaults.MAX_NODES, help="The node budget."
)
@click.option(
    "--reading",
    type=click.Choice(get_args(Reading)),
    help="What a node's edges add up to.  [default: effect; with dictionaries and no twin, decoder]",
)
@click.option("--overwrite", is_flag=True, help="With --prompts, trace again what is already in the folder.")
@options.placement
@options.dtype
@options.memory
@options.as_json
def trace(
    prompts: Path | None,
    twin_column: str | None,
    out: Path,
    max_nodes: int | str,
    overwrite: bool,
    as_json: bool,
    **rest: Any,
) -> None:
    """Build the attribution graph of PROMPT's next token, or of another target.

    With --prompts, one graph is saved for each line. The same command resumes a run that was stopped, and
    under torchrun the processes share the lines.
    """
    sources = [prompts, *(rest[name] for name in questions.PROMPT_SOURCES)]
    if sum(source is not None for source in sources) != 1:
        raise click.UsageError("give one of a PROMPT, --prompt-file, --token-ids and --prompts")
    options.check_sources(rest)
    settings = {name: rest.pop(name) for name in ("reading", "estimate", "steps")}
    settings |= {
        **questions.take_target(rest),
        "max_nodes": max_nodes if isinstance(max_nodes, int) else None,
    }
    if prompts is not None:
        if rest.pop("counterfactual") is not None:
            raise click.UsageError(
                "each of --prompts has its own twin: put it in a column named counterfactual"
            )
        settings |= {**questions.take_chat(rest), "overwrite": overwrite, "twin_column": twin_column}
        loading = {name: value for name, value in rest.items() if name not in questions.PROMPT_SOURCES}
        _trace_many(prompts, out, as_json, loading, settings)
        return
    if twin_column is not None:
        raise click.UsageError(
            "--twin-column names a column of --prompts: for one prompt, give --counterfactual"
        )
    check_destination(out)
    settings |= questions.take_prompt(rest)
    tracer = attribution.Tracer.load(**rest)
    with warnings.catch_warnings():
        if not as_json:
            warnings.simplefilter("ignore", UserWarning)  # the report below lists them
        graph = tracer.trace(**settings)
    graph.save(out)
    show_info(graph, as_json)
    if not as_json:
        say()
        say(f"Saved as {out}. Next: qktrace explain {shlex.quote(str(out))}")
    provenance = graph.provenance
    if graph.scores.error > graph.scores.replacement and not (
        provenance.token_features or provenance.sublayers
    ):
        click.echo("\nMore of this graph ends in errors than in embeddings. Try --token-features.", err=True)


def _trace_many(
    prompts: Path, out: Path, as_json: bool, loading: dict[str, Any], settings: dict[str, Any]
) -> None:
    options.check_prompts(prompts)
    results = attribution.Tracer.load(**loading).trace_prompts(prompts, out, **settings)
    if not options.is_leader():
        return
    counts = Counter(result.status for result in results)
    failed = [r for r in results if r.status == "failed"]
    if as_json:
        print_json([{**vars(result), "path": str(result.path)} for result in results])
    else:
        say(f"{out}: {counts['traced']:,} traced, {counts['reused']:,} reused, {len(failed):,} failed")
        if warned := [result for result in results if result.warnings]:
            say(f"{len(warned):,} have warnings, such as {warned[0].path}: {warned[0].warnings[0]}")
    if failed:
        raise ValueError(
            f"{len(failed):,} of the {len(results):,} prompts in {prompts} could not be traced. Mend them "
            f"and run the same command again. The first is on line {failed[0].line}: {failed[0].error}"
        )


@click.command()
@options.graph_file
@click.argument("nodes", metavar="NODE...", nargs=-1, required=True)
@click.option(
    "--top", type=click.IntRange(min=1), default=defaults.EXPAND_INPUTS, help="Inputs to add to each."
)
@options.new_graph
@options.reloading
@options.as_json
def expand(
    path: Path, nodes: tuple[str, ...], top: int, out: Path | None, as_json: bool, **loading: Any
) -> None:
    """Add a node's strongest missing inputs to a graph, and list its strongest inputs.

    NODE is any node with inputs. It need not be in the graph: it may be from a term matrix. A whole head or
    MLP, such as L4:h11@6 or L2:mlp@6, is opened into its keys or neurons of most effect.
    """
    graph = options.one_prompt(graphs.load(path))
    check_destination(out)
    tracer = attribution.Tracer.for_graph(graph, **loading)
    expanded = changed(path, out, lambda now: tracer.expand(now, nodes, top=top))
    before = {node.name for node in graph.nodes()}
    added = [node.name for node in expanded.nodes() if node.name not in before]
    lookup = Lookup(data_of(expanded))
    strongest = (lookup.names[lookup.rows(name)[0]] for name in nodes)  # of a sum's parts
    inputs = {name: expanded.edges(target=name, top=top) for name in strongest}

    def report() -> None:
        say(f"Added {len(added):,} nodes and {expanded.info().edges - graph.info().edges:,} edges")
        for name in (name for name in nodes if name not in lookup.row_of and len(lookup.rows(name)) > 1):
            heading(f"The parts of {name}")
            edge_reports.nodes(expanded, [lookup.names[row] for row in lookup.rows(name)])
        for name, edges in inputs.items():
            heading(edge_reports.account(expanded, name))
            edge_reports.edges(expanded, edges, None)

    report_change(out, {"added": added, "inputs": inputs} if as_json else None, report)


@click.command()
@options.graph_file
@click.option(
    "--ablations",
    type=click.IntRange(min=0),
    default=defaults.ABLATIONS,
    help="In each draw. 0 checks only sums.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides the draws.")
@options.reloading
@options.as_json
@click.pass_context
def verify(
    ctx: click.Context, /, path: Path, ablations: int, seed: int, as_json: bool, **loading: Any
) -> None:
    """Check a graph against the real model: its sums, and how well it predicts ablations.

    It exits with status 1 if a sum does not hold.
    """
    graph = options.one_prompt(graphs.load(path))
    result = attribution.Tracer.for_graph(graph, **loading).verify(graph, ablations=ablations, seed=seed)
    if as_json:
        print_json(result)
    else:
        verification_reports.verification(result, bool(graph.twin_tokens))
    ctx.exit(0 if result.passed else 1)
