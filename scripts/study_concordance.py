"""Concordance: do separate heads fire on a match and on a mismatch, and do the same heads check sums?

By default it trains a small model on "a wild banana is yellow ? yes" and "18 + 5 = 23 ? yes", true half of
the time. A thing's colour depends on both of its words, so that the check cannot be made on the embeddings.
"""

import random

from studies import Study, position_of, show
from toy_training import small_neox, trained

import attribution
import graphs

KINDS, FRUITS = ["wild", "ripe", "dried", "young"], ["banana", "apple", "plum", "lime", "fig", "pear"]
COLOURS = ["yellow", "red", "green", "blue"]
COLOUR = {
    (kind, fruit): COLOURS[(i + j) % len(COLOURS)]
    for i, kind in enumerate(KINDS)
    for j, fruit in enumerate(FRUITS)
}
WORDS = [*KINDS, *FRUITS, *COLOURS, *map(str, range(1, 30)), "a", "is", "+", "=", "?", "yes", "no"]
PAPER = "Human: Answer with yes or no. {}?\n\nAssistant:"
DIFFERENCE = 0.2  # in attention, from which a head tells the two prompts apart


def statement(generator: random.Random) -> list[str]:
    if generator.random() < 0.5:
        thing = generator.choice(list(COLOUR))
        words, truth, others = ["a", *thing, "is"], COLOUR[thing], COLOURS
    else:
        a, b = generator.randrange(15, 20), generator.randrange(3, 9)
        words, truth, others = (
            [str(a), "+", str(b), "="],
            str(a + b),
            [str(a + other) for other in range(3, 9)],
        )
    said = truth if generator.random() < 0.5 else generator.choice([own for own in others if own != truth])
    return [*words, said, "?", "yes" if said == truth else "no"]


def swap(first: graphs.TermMatrix, second: graphs.TermMatrix) -> list[attribution.Edit]:
    """Takes out the two strongest query features that only the first has, and puts in the second's."""
    edits = []
    for own, other in ((first, second), (second, first)):
        ranked = (
            term.query for term in own.terms(marginal="query") if term.query and term.query.kind == "feature"
        )
        for feature in [new for new in ranked if new.name not in {old.name for old in other.queries}][:2]:
            edits.append(attribution.Edit(feature.name, "set", 0 if own is first else feature.activation))
    return edits


def main() -> None:
    study = Study("concordance", __doc__, has_synthetic_version=True)
    if study.options.paper:
        facts = [PAPER.format(f"The color of a banana is {colour}") for colour in ("yellow", "red")]
        sums = [PAPER.format(f"18+{n}=23") for n in (5, 6)]
        tracer = study.load(None, focus=[*facts, *sums])
    else:
        facts, sums = (
            [f"a wild banana is {own} ?" for own in ("yellow", "red")],
            [f"18 + {n} = 23 ?" for n in (5, 6)],
        )
        tracer = study.load(
            trained("concordance-model", small_neox(WORDS, 8), WORDS, statement, 3000, rate=3e-3),
            tokens=40_000,
            k=8,
        )
    true, false, true_sum, false_sum = (
        study.trace(prompt, [answer])
        for prompt, answer in zip([*facts, *sums], ["yes", "no"] * 2, strict=True)
    )
    runs, thing = (
        [tracer.run(graph) for graph in (true, false, true_sum, false_sum)],
        position_of(true, "banana"),
    )
    shift = position_of(true_sum, "23") - position_of(true, "yellow")
    circuits, found = attribution.Circuits.load(true.provenance.model, device=study.options.device), []
    print("\nhead  query  attention if true, if false  QK positivity  in the sum if true, if false")
    for own in (own for own in tracer.compare(true, false, top=60).heads if own.key == thing):
        matrices = [run.qk(own.head, own.query, thing) for run in runs[:2]]
        if abs(matrices[0].attention - matrices[1].attention) >= DIFFERENCE:
            in_sums = (
                run.qk(own.head, own.query + shift, position_of(true_sum, "5")).attention for run in runs[2:]
            )
            positivity = circuits.qk(own.head, distance=own.query - thing).positivity()
            print(
                f"{own.head:6}{own.query:5}{matrices[0].attention:19.2f}{matrices[1].attention:10.2f}{positivity:+15.2f}{next(in_sums):20.2f}{next(in_sums):10.2f}"
            )
            found.append(matrices)
    if not (found := [pair for pair in found if swap(*pair)]):
        raise SystemExit("No head tells the prompts apart by its query features: the claim does not hold")
    for first, second in found:
        show(*((true, first) if first.attention > second.attention else (false, second)))

    edits = list({edit.node: edit for pair in found for edit in swap(*pair)}.values())
    study.steer(
        "Swapping the query features", true, edits, side="query", heads=[own.head for own, _ in found]
    )
    study.finish(true, found[0][0])


if __name__ == "__main__":
    main()
