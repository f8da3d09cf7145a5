"""Concordance: do some heads fire on a match and others on a mismatch, why, and does a swap flip the answer?

It trains nothing. The colour and the thing are tokens, and so token features describe them.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from statistics import fmean

import attribution
import graphs
from scripts.studies.common import position_of
from scripts.studies.paper_prompts import HELD_OUT_THINGS, THINGS, concordance, yes_or_no
from scripts.studies.task_study import CONTROLS, SCALES, TaskStudy, layer_of, print_sweeps

LEAST_DIFFERENCE = 0.1  # in mean attention, between true statements and false ones
HEADS = 6  # of each kind
CHOOSING = 4  # statements, on which the heads are chosen


@dataclass(frozen=True)
class Statement:
    graph: graphs.Graph  # of a statement, against its twin
    thing: int
    colour: int

    @classmethod
    def of(cls, tracer: attribution.Tracer, thing: str, colour: str, other: str, answer: str) -> "Statement":
        """That the thing has the colour, to which the right answer is `answer`. The twin has the other."""
        (row,) = concordance([(thing, colour, other)])
        graph = tracer.trace(
            str(row["prompt"]),
            target=answer,
            against="No" if answer == "Yes" else "Yes",
            counterfactual=str(row["counterfactual"]),
            estimate="gradient",
            max_nodes=200,
        )
        return cls(graph, position_of(graph, thing), position_of(graph, f"is {colour}"))

    def token_term(self, matrix: graphs.TermMatrix) -> float:
        """The colour's own token against the thing's."""
        (row,), (column,) = (
            [i for i, c in enumerate(side) if c.kind == "on_token"] or [-1]
            for side in (matrix.queries, matrix.keys)
        )
        return 0.0 if -1 in (row, column) else float(matrix.values[row, column])

    def swapping_tokens(self, heads: list[str]) -> list[attribution.Edit]:
        """Takes the colour's token feature out of the heads' queries, and puts in that of the twin's."""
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
    heads = telling_heads([Statement.of(tracer, *thing, "Yes") for thing in THINGS[:CHOOSING]])
    if not (every := [*heads["match"], *heads["mismatch"]]):
        raise SystemExit("No head's attention tells true statements from false ones: the claim does not hold")
    true = [Statement.of(tracer, *thing, "Yes") for thing in HELD_OUT_THINGS]
    false = [Statement.of(tracer, thing, other, colour, "No") for thing, colour, other in HELD_OUT_THINGS]
    describe(study, tracer, task, true, heads)

    first = []
    swaps = {
        "the colour's token feature": Statement.swapping_tokens,
        "the whole query": Statement.swapping_queries,
    }
    for (title, edits), statements in product(swaps.items(), (true, false)):
        sweeps = [
            tracer.steer(s.graph, edits(s, every), heads=every, scales=SCALES, controls=CONTROLS)
            for s in statements
        ]
        print_sweeps(f"Swapping {title} in {'true' if statements is true else 'false'} statements", sweeps)
        first += sweeps[:1] if statements is true else []
    study.save("features", true[0].graph, first)
    # The paper finds the same heads in sums. That can be tested only if the model checks sums at all.
    for claim in ("18+5=23", "18+6=23"):
        answer = tracer.trace(yes_or_no(claim), max_nodes=20).predictions[0]
        print(f"{claim}? {answer.token} {answer.probability:.2f}")


if __name__ == "__main__":
    main()
