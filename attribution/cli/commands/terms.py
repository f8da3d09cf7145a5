"""Commands about one query's scores."""

from pathlib import Path
from typing import Any, Literal, get_args

import click

import graphs
from attribution.cli import figures, options, questions
from attribution.cli.output import print_json, say
from attribution.cli.reports import task_reports, term_reports
from attribution.inputs.targets import Direction
from graphs.qk.sources import Whose, side_bases, whose_terms
from graphs.schema.tasks import LeadingHead
from graphs.schema.terms import Versus

_MOSTLY_BIAS = 0.8
_FACTS = (
    "head",
    "query",
    "key",
    "score",
    "soft_cap",
    "capped_score",
    "attention",
    "sink_gap",
    "versus",
    "gap",
    "change",
    "twin_attention",
)


@click.command()
@options.graph_file
@click.option("--head", metavar="L.H", help="The head, such as 5.10.")
@click.option(
    "--expert", metavar="NAME", help="In place of a score: the choice of an expert, such as L4:e12@6."
)
@click.option("--query", type=int, help="The position that looks.")
@click.option("--key", type=int, help="The position that is looked at.")
@click.option(
    "--versus",
    type=options.NumberOr("rest"),
    help="Subtract the terms of a rival key or expert, or of the rest.",
)
@options.basis
@questions.direction("Split both sides along this direction or subspace")
@click.option("--key-direction", type=options.PATH, help="Split the key along this one instead.")
@click.option(
    "--of",
    type=click.Choice(get_args(Whose)),
    help="In a graph with a twin: whose terms to show.  [default: the difference]",
)
@click.option(
    "--neurons", type=click.IntRange(min=0), default=0, help="Take this many neurons out of each side's MLPs."
)
@click.option("--marginal", type=click.Choice(["query", "key"]), help="List one side, summed over the other.")
@click.option("--features-only", is_flag=True, help="Leave out the terms with a bias, an error or the sink.")
@click.option("--factors", is_flag=True, help="Sum the matrix up in a few query group x key group products.")
@click.option("--by-distance", is_flag=True, help="In a rotary model, show the terms at other distances.")
@click.option("--farthest", type=int, help="The last distance.  [default: 32, or the key's if that is more]")
@options.top(15, "terms")
@figures.option
@options.reloading
@options.as_json
def qk(
    path: Path,
    head: str | None,
    expert: str | None,
    query: int | None,
    key: int | None,
    versus: Versus,
    basis: Any,
    key_direction: Path | None,
    of: Whose | None,
    neurons: int,
    marginal: Literal["query", "key"] | None,
    features_only: bool,
    factors: bool,
    by_distance: bool,
    farthest: int | None,
    top: int,
    plot: Path | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Expand one attention score into query x key terms.

    Terms that the file does not hold are computed from the model, and any dictionaries, that it names.
    For a task, --head alone lists the pairs that recur among its prompts. In a mixture of experts, --expert
    gives the terms of why the router chose that one over another, or did not.
    """
    if by_distance and (marginal or neurons):
        raise click.UsageError("--by-distance moves one key's own terms: leave out --marginal and --neurons")
    direction = questions.take_direction(loading)
    if key_direction and not direction:
        raise click.UsageError("--key-direction is for when --direction is the query's: give that too")
    graph = graphs.load(path)
    if expert is not None:
        others = (head, of, neurons, marginal, features_only, factors, by_distance, plot, direction)
        if any(others) or (query, key) != (None, None) or isinstance(versus, str):
            raise click.UsageError("--expert takes only --basis, --top, and --versus with an expert's number")
        run = options.tracer_for(options.one_prompt(graph), loading).run(graph)
        choice = run.router(expert, versus=versus, basis=basis)
        if as_json:
            print_json(choice)
        else:
            term_reports.router(graph, choice, top)
        return
    if head is None:
        raise click.UsageError("give --head, or in a mixture of experts --expert")
    if query is None and key is None and (task := options.task_in(graph)) is not None:
        if any((versus is not None, of, neurons, marginal, factors, by_distance, plot, direction)):
            raise click.UsageError(
                "a task's recurring pairs take only --basis and --top: give --query and --key too"
            )
        _recurring(options.account_of(task, head, loading), task, basis, top, as_json)
        return
    if query is None or key is None:
        raise click.UsageError(
            "give --query and --key: the position that looks, and the one that is looked at"
        )
    options.one_prompt(graph)
    if direction is None:
        side_bases(basis, graph.provenance.basis)  # which refuses a wrong one before the model loads
    else:
        basis = _along(direction, key_direction, basis)
    whose_terms(of, bool(graph.twin_tokens))
    if by_distance and of not in (None, "prompt"):
        raise click.UsageError("--by-distance moves the prompt's own terms: leave out --of")
    more: dict[str, Any] = {}
    if by_distance:
        run = options.tracer_for(graph, loading).run(graph)
        matrix = run.qk(head, query, key, versus=versus, basis=basis, of="prompt")
        more["by_distance"] = run.qk_by_distance(
            head,
            query,
            key,
            top=top,
            farthest=farthest,
            features_only=features_only,
            basis=basis,
            versus=versus,
        )
    elif neurons or direction:
        tracer = options.tracer_for(graph, loading)
        matrix = tracer.qk(graph, head, query, key, versus=versus, basis=basis, neurons=neurons, of=of)
    else:
        matrix = options.stored_or_computed(
            "qk", graph, loading, head, query, key, versus=versus, basis=basis, of=of
        )
    if factors:
        more["factors"] = matrix.factors(features_only=features_only)
    terms = matrix.terms(top, marginal=marginal, features_only=features_only)
    remainder = float(matrix.values.sum()) - sum(term.value for term in terms)
    if as_json:
        document = {fact: getattr(matrix, fact) for fact in _FACTS} | {"shares": matrix.shares()}
        print_json({**document, "terms": list(map(_term_document, terms)), "remainder": remainder, **more})
    else:
        term_reports.summary(graph, matrix, of == "twin")
        say()
        if by_distance:
            term_reports.distances(more["by_distance"], versus is not None)
        else:
            term_reports.terms(terms, remainder, marginal, matrix.change is not None)
        if factors:
            term_reports.factors(more["factors"])
        if versus is None and not by_distance and matrix.shares()["bias"] > _MOSTLY_BIAS:
            say()
            say("Softmax ignores what all keys share, which is most of this: --versus rest takes it away.")
    if plot is not None:
        figures.save(graphs.plot_terms(matrix), plot)


def _along(direction: Direction, for_key: Path | None, basis: str | None) -> tuple[Direction | str, ...]:
    """With a basis such as `writes,direction`, only one side is split along it."""
    given = direction, Direction(questions.read_vector(for_key), direction.layer) if for_key else direction
    words = (basis or "direction").replace(" ", "").split(",")
    if "direction" not in words or len(words) > 2:
        raise click.UsageError("with --direction, a basis says which side has it, as in direction,writes")
    return tuple(
        own if word == "direction" else word for own, word in zip(given, (words[0], words[-1]), strict=True)
    )


def _recurring(account: LeadingHead, task: graphs.Task, basis: str | None, top: int, as_json: bool) -> None:
    head = account.head
    wanted = set(side_bases(basis, task.example.provenance.basis))
    if not account.terms:
        raise ValueError(f"head {head} has no other key to choose from {account.query}, and so has no pairs")
    if (terms := next((terms for terms in account.terms if {terms.basis} == wanted), None)) is None:
        raise ValueError("a task's pairs have both sides in one basis: choose features or writes")
    if as_json:
        where = {"head": account.head, "query": account.query, "key": account.key}
        print_json(where | vars(terms) | {"pairs": terms.pairs[:top]})
    else:
        task_reports.pairs(task, account, terms, top)


def _term_document(term: graphs.Term) -> dict[str, Any]:
    sides = {"query": term.query, "key": term.key}
    return (
        vars(term)
        | {side: component and component.name for side, component in sides.items()}
        | {f"{side}_label": component and component.label for side, component in sides.items()}
    )


@click.command()
@options.graph_file
@options.head
@click.option("--query", type=int, required=True, help="The position that looks.")
@click.option("--key", type=int, help="The key that wins.  [default: the one with most attention]")
@options.basis
@options.top(8, "rivals and terms")
@options.reloading
@options.as_json
def rivals(
    path: Path,
    head: str,
    query: int,
    key: int | None,
    basis: str | None,
    top: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Show why a head did not look elsewhere: its other keys, and the terms that hold them down."""
    graph = options.one_prompt(graphs.load(path))
    found = options.tracer_for(graph, loading).rivals(graph, head, query, key, top=top, basis=basis)
    if as_json:
        print_json(found)
    else:
        term_reports.competition(graph, found)
