"""Parallel terms on "Aunt Mary Sue": does one score rest on two independent feature pairs?

The pairs are a matrix's largest term, and the largest that shares neither feature with it. Independent pairs
have small cross terms: the first's query with the second's key, and the reverse.
"""

import timing
from studies import Study, favouring, position_of, show

PROMPT = "I always loved visiting Aunt Mary Sue. Whenever I was feeling sad, Aunt Mary"


def main() -> None:
    study = Study("parallel-terms", __doc__)
    tracer = study.load(timing.MODEL, focus=PROMPT)
    graph = study.trace(PROMPT, ["Sue"])
    run, name, found = tracer.run(graph), position_of(graph, "Sue"), []
    for own in tracer.together(graph, query=-1, key=name, top=5).heads:
        matrix = run.qk(own.head, -1, name, versus="rest")
        first, *others = favouring(matrix)
        second = next(term for term in others if term[0] != first[0] and term[1] != first[1])
        cells = (
            (matrix.queries.index(a[0]), matrix.keys.index(b[1]))
            for a, b in ((first, second), (second, first))
        )
        cross, factors = sum(abs(matrix.values[cell]) for cell in cells), matrix.factors(features_only=True)
        show(graph, matrix, top=1)
        print(
            f"    {second[2]:+.2f}  {second[0].name} {second[0].label}  x  {second[1].name} {second[1].label}"
        )
        print(
            f"    cross terms are {cross / (first[2] + second[2]):.0%} of these; effective rank "
            f"{factors.effective_rank:.1f}, with {factors.factors[0].share:.0%} in the first factor"
        )
        found.append((matrix, first[1].name, second[1].name))

    heads = [matrix.head for matrix, _, _ in found]
    firsts, seconds = (list({own[i]: None for own in found}) for i in (1, 2))
    for title, edits in (
        ("The first keys", firsts),
        ("The second keys", seconds),
        ("Both", firsts + seconds),
    ):
        study.steer(title, graph, edits, side="key", heads=heads, freeze_others=True)
    study.finish(graph, found[0][0])


if __name__ == "__main__":
    main()
