"""Commands that make a graph with the model, add to it, or check it."""

import json
import re
import shlex
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

import attribution
import graphs
from attribution.cli import options
from attribution.cli.commands.editing import changed, report_change
from attribution.cli.commands.reading import show_info
from attribution.cli.output import heading, print_json, say
from attribution.cli.reports import graph_reports, verification_reports
from attribution.inputs import defaults, limits, targets
from attribution.inputs.targets import Direction, Reading, Target, score_if_given
from graphs.graph import data_of
from graphs.io.store import check_destination
from graphs.schema.lookup import Lookup

_PROMPT_OPTIONS = options.together(
    click.option(
        "--prompt-file", type=options.PATH, help="Read the prompt from a file, less one final newline."
    ),
    click.option("--token-ids", metavar="N,N,...", help="The prompt as token ids."),
    click.option(
        "--prompts",
        type=options.PATH,
        help="A file with a prompt on each line, or a table in CSV, TSV, JSON or JSON Lines.",
    ),
    *options.chat,
    click.option(
        "--counterfactual",
        metavar="TEXT",
        help="A twin with as many tokens. The graph then explains what differs between the two.",
    ),
    options.twin_column,
    options.estimate,
)
_TARGET_OPTIONS = options.together(
    click.option(
        "--target",
        metavar="TOKEN|NODE",
        multiple=True,
        help='A next token such as " Sally" or logit:25737, which repeats; a JSON list of them, or weights '
        'such as {"33": 1, "31": -1}; or a node such as L2:n1331@6 or L5:f732@6.  '
        "[default: the likeliest tokens]",
    ),
    options.metric,
    click.option("--position", type=int, help="Where logits or a direction are read.  [default: the last]"),
    click.option("--direction", type=options.PATH, help="Trace the vector in this .npy or .json file."),
    click.option("--layer", type=int, help="The residual layer that --direction is in."),
    click.option("--head", metavar="L.H", help="Trace this head's attention score, from --query to --key."),
    click.option("--query", type=int, help="The position that looks."),
    click.option("--key", type=int, help="The position that is looked at."),
    click.option("--versus", type=int, help="Subtract the score of the key at this position."),
)


def _read_vector(path: Path) -> Any:
    try:
        return (
            json.loads(path.read_bytes())
            if path.suffix.lower() == ".json"
            else np.load(path, mmap_mode="r", allow_pickle=False)
        )
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(
            f"{path} holds no direction ({error}): give one vector, saved by numpy.save or as a JSON list"
        ) from error


def _target(given: dict[str, Any]) -> Target:
    """Takes the options that make up the target out of `given`."""
    tokens, path, layer = (given.pop(name) for name in ("target", "direction", "layer"))
    score = score_if_given(*(given.pop(name) for name in ("head", "query", "key", "versus")))
    if (path is None) != (layer is None):
        raise click.UsageError("--direction and --layer go together: give both")
    if sum(map(bool, (tokens, path, score))) > 1:
        raise click.UsageError("give only one of --target, --direction and --head")
    return Direction(_read_vector(path), layer) if path else score or options.tokens_of(tokens)


def _token_ids(text: str) -> list[int]:
    try:
        return [int(token) for token in re.split(r"[,\s]+", text.strip().strip("[]").strip())]
    except ValueError:
        raise click.UsageError(f"--token-ids is {text!r}: give whole numbers, such as 464,3797") from None


@click.command()
@click.argument("prompt", required=False)
@options.sources
@click.option("--out", type=options.PATH, required=True, help="Such as sally.h5; with --prompts, a folder.")
@_PROMPT_OPTIONS
@_TARGET_OPTIONS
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
    prompt: str | None,
    prompt_file: Path | None,
    token_ids: str | None,
    prompts: Path | None,
    counterfactual: str | None,
    twin_column: str | None,
    chat: bool,
    system: str | None,
    prefill: str | None,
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
    if sum(source is not None for source in (prompt, prompt_file, token_ids, prompts)) != 1:
        raise click.UsageError("give one of a PROMPT, --prompt-file, --token-ids and --prompts")
    options.check_sources(rest)
    is_chat = chat or any(given is not None for given in (system, prefill, rest["chat_template_kwargs"]))
    if is_chat and token_ids is not None:
        raise click.UsageError("--token-ids are traced as they are: leave out the chat's options")
    settings = {name: rest.pop(name) for name in ("position", "reading", "metric", "estimate", "steps")}
    settings["against"] = options.tokens_of(rest.pop("against"))
    settings |= {"target": _target(rest), "max_nodes": max_nodes if isinstance(max_nodes, int) else None}
    if prompts is not None:
        if counterfactual is not None:
            raise click.UsageError(
                "each of --prompts has its own twin: put it in a column named counterfactual"
            )
        chatting = {"chat": is_chat, "system": system, "prefill": prefill}
        settings |= {**chatting, "overwrite": overwrite, "twin_column": twin_column}
        _trace_many(prompts, out, as_json, rest, settings)
        return
    if twin_column is not None:
        raise click.UsageError(
            "--twin-column names a column of --prompts: for one prompt, give --counterfactual"
        )
    check_destination(out)
    if prompt_file is not None:
        from attribution.inputs.prompt_files import read_prompt

        prompt = read_prompt(prompt_file)

    def as_prompt(text: str) -> Any:
        limits.check_prompt_length(len(text))
        return targets.chat(text, system, prefill) if is_chat else text

    given = as_prompt(prompt or "") if token_ids is None else _token_ids(token_ids)
    if counterfactual is not None:
        settings["counterfactual"] = as_prompt(counterfactual)
    tracer = attribution.Tracer.load(**rest)
    with warnings.catch_warnings():
        if not as_json:
            warnings.simplefilter("ignore", UserWarning)  # the report below lists them
        graph = tracer.trace(given, **settings)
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
            graph_reports.nodes(expanded, [lookup.names[row] for row in lookup.rows(name)])
        for name, edges in inputs.items():
            heading(graph_reports.account(expanded, name))
            graph_reports.edges(expanded, edges, None)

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
