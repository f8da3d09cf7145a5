"""A verification as text for a person."""

from collections.abc import Sequence

from attribution.analysis.verification.results import Agreement, Verification
from attribution.cli.output import heading, say, table


def _agreements(first: str, second: str, rows: Sequence[Agreement]) -> None:
    def figures(row: Agreement) -> list[str]:
        values = row.spearman_of_sizes, row.spearman, row.pearson, row.slope
        return ["-" if value is None else f"{value:.2f}" for value in values]

    table(
        [first, second, ">count", ">Spearman of sizes", ">Spearman", ">Pearson", ">slope"],
        [(row.predictor, row.over, f"{row.count:,}", *figures(row)) for row in rows],
    )


def verification(result: Verification, has_twin: bool) -> None:
    say("The graph's sums against the model's own forward pass, and its numbers against a new trace", "bold")
    table(
        ["check", ">count", ">worst", ">limit", "result"],
        [
            (c.name, f"{c.count:,}", f"{c.worst:.1e}", f"{c.limit:.0e}", "holds" if c.passed else "FAILS")
            for c in result.sums
        ],
    )
    if result.nodes:
        how = "is given the twin's value in" if has_twin else "is taken out of"
        heading(f"Nodes: each {how} the real model, and the fall in the target is measured")
        _agreements("predicted by", "ablated", result.nodes)
        say("An effect is a slope, so it predicts the removal of large nodes poorly. That fails no check.")
    if result.edges:
        heading(
            "Edges: a source is taken out of the real input of a target's block, and the target is measured"
        )
        _agreements("reading", "the target's", result.edges)
        say("An edge holds attention fixed and the MLP linear, and the real block does neither.")
    if not result.passed:
        say()
        say("The graph does not describe this model: use the model as it was, or trace the prompt again.")
