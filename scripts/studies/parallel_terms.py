"""Parallel terms on "Aunt Mary Sue": does one score rest on two independent feature pairs?

The pairs are a matrix's largest term, and the largest that shares neither feature with it. Independent pairs
have small cross terms: the first's query with the second's key, and the reverse. The control is the prompt
with one name, which should need only one pair.
"""

import attribution
import graphs
from scripts.prompts import GPT2, SALLY
from scripts.studies.common import Study, favouring, position_of, show

PROMPT = "I always loved visiting Aunt Mary Sue. Whenever I was feeling sad, Aunt Mary"


def pairs(
    tracer: attribution.Tracer, graph: graphs.Graph, word: str
) -> list[tuple[graphs.TermMatrix, str, str]]:
    """For each leading head, its matrix and the key features of its two pairs."""
    print(f"\nLooking at {word}:")
    run, name, found = tracer.run(graph), position_of(graph, word), []
    for row in tracer.together(graph, query=-1, key=name, top=5).heads:
        matrix = run.qk(row.head, -1, name, versus="rest")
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
    return found


def main() -> None:
    study = Study("parallel-terms", __doc__, GPT2)
    sue, sally = study.answer(PROMPT, ["Sue"]), study.answer(SALLY, ["Sally"])
    tracer = study.load(focus=[PROMPT, SALLY])
    found = pairs(tracer, graph := tracer.trace(PROMPT, target=sue), "Sue")
    pairs(tracer, tracer.trace(SALLY, target=sally), "Sally")

    heads = [matrix.head for matrix, _, _ in found]
    firsts, seconds = (list({row[i]: None for row in found}) for i in (1, 2))
    for title, edits in (
        ("The first keys", firsts),
        ("The second keys", seconds),
        ("Both", firsts + seconds),
    ):
        study.steer(title, graph, edits, side="key", heads=heads, freeze_others=True)
    study.finish(graph, found[0][0])


if __name__ == "__main__":
    main()
