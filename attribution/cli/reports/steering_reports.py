"""A sweep as text for a person."""

from attribution.cli.output import heading, say, table
from attribution.cli.reports.graph_reports import listed
from graphs import Graph, Sweep
from graphs.schema.tokens import quote
from graphs.wording.numbers import chance, signed_or_dash
from graphs.wording.reasons import place
from graphs.wording.sweeps import edit_in_words

_ATTENTION_COLUMNS = 5


def sweep(graph: Graph, result: Sweep) -> None:
    for edit in result.edits:
        say(edit_in_words(edit))
    if result.freeze_others:
        but = f" but {', '.join(result.heads)}" if result.heads else ""
        say(f"All heads{but} keep their clean patterns")
    for kind, words in result.control_kinds.items():
        say(f'The control "{kind}" is the median of {len(result.runs[0].controls)} runs with {words}')
    others = [control.kind for control in result.runs[0].other_controls]
    if result.traced:
        _traced(result)
        if graph.outputs[0].kind not in ("logit", "metric", "query", "direction"):
            say("A node's value is what its incoming edges add up to. It is not its activation.")
        _routing(result)
        heading("The next token")
    target = quote(result.target.token)
    against = graph.against
    logit = "logit" if against is None else f"logit less {quote(against.token)}"
    table(
        [
            ">scale",
            f">p({target})",
            *(f">{kind}" for kind in ("random", *others)),
            f">{logit}",
            *(f">{kind}" for kind in ("random", *others)),
            "top predictions",
        ],
        [
            (
                f"{run.scale:g}",
                chance(run.probability),
                "-" if run.control is None else chance(run.control),
                *(chance(control.probability) for control in run.other_controls),
                f"{run.logit:+.2f}",
                "-" if run.control_logit is None else f"{run.control_logit:+.2f}",
                *(f"{control.logit:+.2f}" for control in run.other_controls),
                listed(run.top[:3]),
            )
            for run in result.runs
        ],
    )
    if result.runs[0].attention:
        _attention(graph, result)
    if result.runs[0].continuation:
        heading("Generated")
        table(
            [">scale", "text"],
            [(f"{r.scale:g}", r.continuation and quote(r.continuation.text)) for r in result.runs],
        )


def _traced(result: Sweep) -> None:
    heading(f"What the graph explains: {result.traced}")
    others = [f">{control.kind}" for control in result.runs[0].other_controls]
    values = [(run.value, run.control_value, *(c.value for c in run.other_controls)) for run in result.runs]
    table(
        [">scale", ">value", ">random", *others],
        [(f"{run.scale:g}", *map(signed_or_dash, row)) for run, row in zip(result.runs, values, strict=True)],
    )


def _routing(result: Sweep) -> None:
    if routings := [(run.scale, run.routing) for run in result.runs if run.routing]:
        heading("The router chooses it while its margin is above 0")
        rows = [
            (
                f"{scale:g}",
                *map(signed_or_dash, (own.margin, own.control_margin)),
                " ".join(map(str, own.chosen)),
            )
            for scale, own in routings
        ]
        table([">scale", ">margin", ">random", "chosen experts"], rows)


def _attention(graph: Graph, result: Sweep) -> None:
    tokens = graph.tokens
    edited = [run for run in result.runs if run.scale != 1] or result.runs
    shown = min(len(edited), _ATTENTION_COLUMNS)
    runs = [edited[round(i * (len(edited) - 1) / max(shown - 1, 1))] for i in range(shown)]
    heading("Attention" if shown == len(edited) else f"Attention at {shown} of the scales (--json has all)")
    table(
        ["head", "query", "key", ">before", *(f">scale {run.scale:g}" for run in runs)],
        [
            (
                changes[0].head,
                place(tokens, changes[0].query),
                place(tokens, changes[0].key),
                *(f"{value:.3f}" for value in (changes[0].before, *(change.after for change in changes))),
            )
            for changes in zip(*(run.attention for run in runs), strict=True)
        ],
    )
