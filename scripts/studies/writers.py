"""With no dictionaries, do the heads that steer two known circuits of GPT-2 small come out on top?

Induction heads should find their key by what previous-token head 4.11 wrote there. Name mover 9.9's query
should be led by the S-inhibition heads (Wang et al., 2022). Heads are ranked by their marginals in a
contrast. The leading one is then scaled on that side alone, and the attention is set beside what its
marginals predict.
"""

import argparse
from typing import Literal

import numpy as np

import attribution
import graphs
from scripts.prompts import GPT2, INDIRECT_OBJECT_HEADS, NAMES, SALLY, TEMPLATES
from scripts.studies.common import position_of

Side = Literal["query", "key"]

INDUCTION_HEADS = ("5.1", "5.5", "6.9", "7.2", "7.10")
REPEATS = {  # each prompt, and the token that it should copy
    SALLY: "Sally",
    "The letter was signed by Doctor Miller. Nobody in town had heard of Doctor": "Miller",
    "We sailed with Captain Morris that summer. The crew all admired Captain": "Morris",
    "The password is purple walrus. Please do not forget it: purple": " wal",
    "They camped beside Lake Orion for a week. Every morning they swam in Lake": "Orion",
}
NAME_MOVER = "9.9"
SCALES = (0.0, -1.0, 2.0)
SHOWN = 3


def head_of(component: graphs.Component) -> str:
    return component.name.partition("@")[0].removeprefix("L").replace(":h", ".")


def ranked_heads(matrix: graphs.TermMatrix, side: Side) -> list[tuple[graphs.Component, float]]:
    """The heads on one side of a contrast, from the one that most favours the key."""
    components = matrix.queries if side == "query" else matrix.keys
    marginals = zip(components, matrix.marginal(side).tolist(), strict=True)
    return sorted((pair for pair in marginals if pair[0].kind == "head"), key=lambda pair: -pair[1])


def steer(
    tracer: attribution.Tracer, graph: graphs.Graph, matrix: graphs.TermMatrix, side: Side, node: str
) -> str:
    """Scales the writer, and reports the largest gap between the attention and its prediction."""
    run = tracer.run(graph)
    marginals = np.zeros(matrix.query + 1)
    for key in range(matrix.query + 1) if side == "query" else [matrix.key]:
        terms = run.qk(matrix.head, matrix.query, key).terms(marginal=side)
        marginals[key] = next(term.value for term in terms if getattr(term, side).name == node)
    sweep = tracer.steer(
        graph,
        node,
        side=side,
        heads=matrix.head,
        query=matrix.query,
        key=matrix.key,
        scales=SCALES,
        controls=0,
    )
    measured = []
    predicted = []
    for steered in sweep.runs:
        weights = np.exp(matrix.score_row + (steered.scale - 1) * marginals)
        predicted.append(weights[matrix.key] / weights.sum())
        changes = {(change.query, change.key): change.after for change in steered.attention}
        measured.append(changes[matrix.query, matrix.key])
    after = " ".join(f"{attention:.3f}" for attention in measured)
    error = np.abs(np.subtract(measured, predicted)).max()
    return f"attention {matrix.attention:.3f} -> {after}, off by {error:.0e}"


def report(
    tracer: attribution.Tracer,
    graph: graphs.Graph,
    matrix: graphs.TermMatrix,
    side: Side,
    expected: list[str],
) -> int:
    """Prints one contrast's leading heads, and returns the best rank among the expected ones."""
    ranked = ranked_heads(matrix, side)
    rank, writer = next((i, c) for i, (c, _) in enumerate(ranked, 1) if head_of(c) in expected)
    leaders = ", ".join(f"{head_of(component)} {value:+.2f}" for component, value in ranked[:SHOWN])
    steered = steer(tracer, graph, matrix, side, writer.name)
    print(f"  {matrix.head}: {leaders}; scaling {head_of(writer)}: {steered}")
    return rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    tracer = attribution.Tracer.load(model=GPT2, device=parser.parse_args().device)
    print(f"Each leading writer is scaled by {', '.join(f'{scale:g}' for scale in SCALES)}.\n")

    ranks = []
    for prompt, copied in REPEATS.items():
        print(prompt)
        graph = tracer.trace(prompt, max_nodes=200)
        for head in INDUCTION_HEADS:
            matrix = tracer.qk(graph, head, -1, position_of(graph, copied), versus="rest")
            ranks.append(report(tracer, graph, matrix, "key", ["4.11"]))
    print(f"4.11 leads the key side in {ranks.count(1)} of {len(ranks)} contrasts; its ranks are {ranks}\n")

    ranks = []
    names = NAMES.split()[: 2 * len(TEMPLATES)]
    for template, answer, subject in zip(TEMPLATES, names[::2], names[1::2], strict=True):
        print(prompt := template.format(answer, subject, subject))
        graph = tracer.trace(prompt, target=f" {answer}", against=f" {subject}", max_nodes=200)
        matrix = tracer.qk(
            graph, NAME_MOVER, -1, position_of(graph, answer), versus=position_of(graph, subject)
        )
        ranks.append(report(tracer, graph, matrix, "query", INDIRECT_OBJECT_HEADS["S-inhibition"].split()))
    print(f"The best S-inhibition head's ranks on the query side are {ranks}")


if __name__ == "__main__":
    main()
