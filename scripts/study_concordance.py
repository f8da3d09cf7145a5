"""Concordance: do some heads fire on a match and others on a mismatch, why, and does a swap flip the answer?

It trains nothing. The colour and the thing are tokens, and so token features describe them.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from paper_prompts import THINGS, concordance, yes_or_no
from studies import position_of
from task_studies import CONTROLS, TaskStudy, layer_of, print_sweeps

import attribution
import graphs

LEAST_DIFFERENCE = 0.1  # in mean attention, between true statements and false ones
HEADS = 6  # of each kind


@dataclass(frozen=True)
class Statement:
    graph: graphs.Graph  # of the true statement, against the false one
    thing: int
    colour: int

    def token_term(self, matrix: graphs.TermMatrix) -> float:
        """The colour's own token against the thing's."""
        (row,), (column,) = (
            [i for i, c in enumerate(side) if c.kind == "on_token"] or [-1]
            for side in (matrix.queries, matrix.keys)
        )
        return 0.0 if -1 in (row, column) else float(matrix.values[row, column])

    def swapping_tokens(self, heads: list[str]) -> list[attribution.Edit]:
        """Takes the true colour's token feature out of the heads' queries, and puts in the false one's."""
        tokens = self.graph.token_ids[self.colour], self.graph.provenance.counterfactual[self.colour]
        return [
            attribution.Edit(
                f"L{layer}:on{token}@{self.colour}",
                "twin",
                side="query",
                heads=[h for h in heads if layer_of(h) == layer],
            )
            for layer in sorted(set(map(layer_of, heads)))
            for token in tokens
        ]

    def swapping_queries(self, heads: list[str]) -> list[attribution.Edit]:
        return [attribution.Edit(f"{head}@{self.colour}", "twin", side="query") for head in heads]


def telling_heads(statements: list[Statement]) -> dict[str, list[str]]:
    """Those whose attention from the colour to the thing differs most between true and false statements."""
    differences: dict[str, float] = defaultdict(float)
    for statement in statements:
        for look in statement.graph.heads():
            if (look.query, look.key) == (statement.colour, statement.thing):
                differences[look.head] += (look.attention - (look.twin_attention or 0.0)) / len(statements)
    ranked = sorted(differences, key=lambda head: -abs(differences[head]))
    return {
        kind: [head for head in ranked if sign * differences[head] >= LEAST_DIFFERENCE][:HEADS]
        for kind, sign in (("match", 1), ("mismatch", -1))
    }


def describe(
    study: TaskStudy,
    tracer: attribution.Tracer,
    task: graphs.Task,
    statements: list[Statement],
    heads: dict[str, list[str]],
) -> None:
    circuits = attribution.Circuits.load(study.options.model, **study.loading)
    effects = {row.head: row.effect for row in task.heads}
    runs = [
        [tracer.run(ids) for ids in (s.graph.token_ids, s.graph.provenance.counterfactual)]
        for s in statements
    ]
    print(
        "\nfires on  head   effect   attention if true, false  prompts that agree"
        "  score's change  by the tokens' term  QK positivity"
    )
    for head, kind in {head: kind for kind, some in heads.items() for head in some}.items():
        pairs = [
            [run.qk(head, s.colour, s.thing) for run in both]
            for s, both in zip(statements, runs, strict=True)
        ]
        true, false = (fmean(matrix.attention for matrix in side) for side in zip(*pairs, strict=True))
        agreeing = sum((a.attention > b.attention) == (kind == "match") for a, b in pairs)
        change = fmean((a.sink_gap or 0.0) - (b.sink_gap or 0.0) for a, b in pairs)
        by_tokens = fmean(
            s.token_term(a) - s.token_term(b) for s, (a, b) in zip(statements, pairs, strict=True)
        )
        positivity = circuits.qk(head, distance=statements[0].colour - statements[0].thing).positivity()
        print(
            f"{kind:10}{head:6}{effects[head]:+7.2f}{true:20.2f}{false:7.2f}{agreeing:20}{change:+16.2f}{by_tokens:+21.2f}{positivity:+15.2f}"
        )


def main() -> None:
    study = TaskStudy("concordance", __doc__)
    rows = concordance()
    task = study.task(study.tracer(), "task", rows, leading=10)
    tracer = study.tracer(study.options.dictionaries, token_features=True)
    statements = []
    for row, (thing, colour, _) in zip(rows, THINGS, strict=True):
        twin = str(row["counterfactual"])
        graph = tracer.trace(
            str(row["prompt"]),
            target="Yes",
            against="No",
            counterfactual=twin,
            estimate="gradient",
            max_nodes=200,
        )
        statements.append(Statement(graph, position_of(graph, thing), position_of(graph, f"is {colour}")))
    heads = telling_heads(statements)
    if not (every := [*heads["match"], *heads["mismatch"]]):
        raise SystemExit("No head's attention tells true statements from false ones: the claim does not hold")
    describe(study, tracer, task, statements, heads)

    first = []
    for title, edits in (
        ("the colour's token feature", Statement.swapping_tokens),
        ("the whole query", Statement.swapping_queries),
    ):
        sweeps = [
            tracer.steer(s.graph, edits(s, every), heads=every, scales=[0, -2], controls=CONTROLS)
            for s in statements[:4]
        ]
        print_sweeps(f"Swapping {title} for the false statement's", sweeps)
        first.append(sweeps[0])
    study.save("features", statements[0].graph, first)
    for claim in ("18+5=23", "18+6=23"):
        answer = tracer.trace(yes_or_no(claim), max_nodes=20).predictions[0]
        print(f"{claim}? {answer.token} {answer.probability:.2f}")


if __name__ == "__main__":
    main()
