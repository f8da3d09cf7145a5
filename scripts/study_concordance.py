"""Concordance: do separate heads fire on a match and on a mismatch, and do the same heads check sums?

By default it trains a small model on "a wild banana is yellow ? yes" and "18 + 5 = 23 ? yes", true half of
the time. A thing's colour depends on both of its words, so that the check cannot be made on the embeddings.
"""

import random
from itertools import product
from pathlib import Path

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


def toy() -> Path:
    return trained("concordance-model", small_neox(WORDS, 8), WORDS, statement, 3000, rate=3e-3)


def main() -> None:
    study = Study("concordance", __doc__, toy)
    if paper := study.options.paper:
        claims = [f"The color of a banana is {own}" for own in ("yellow", "red")] + ["18+5=23", "18+6=23"]
        prompts, subject = list(map(PAPER.format, claims)), ("color", "banana")
    else:
        prompts = [f"a wild banana is {own} ?" for own in ("yellow", "red")] + [
            f"18 + {n} = 23 ?" for n in (5, 6)
        ]
        subject = ("wild", "banana")
    answers = [
        study.answer(own, [word], ["yes", "no"]) for own, word in zip(prompts, ["yes", "no"] * 2, strict=True)
    ]
    tracer = study.load(focus=prompts) if paper else study.load(tokens=40_000, k=8)
    true, false, true_sum = (tracer.trace(prompts[i], target=answers[i]) for i in range(3))
    if len(true.tokens) != len(false.tokens):
        raise SystemExit("The two colours take different numbers of tokens: choose others in this script")
    start, end, colour = (position_of(true, word) for word in (*subject, "yellow"))
    operands = slice(position_of(true_sum, "1"), position_of(true_sum, "5") + 1)
    shift = position_of(true_sum, "23") - colour

    circuits, found = attribution.Circuits.load(study.model, tokenizer=study.tokenizer), []
    runs, made = [tracer.run(true), tracer.run(false)], true.provenance
    print("\nEvery head whose attention to the subject's words tells true from false")
    print("head  query  key  if true, if false  QK positivity  to the operands if true, if false")
    for head in (f"{layer}.{number}" for layer, number in product(range(made.n_layers), range(made.n_heads))):
        patterns = [circuits.pattern(prompt, head) for prompt in prompts[:2]]
        gaps = (patterns[0] - patterns[1])[:, start : end + 1]
        query = int(gaps.sum(1).abs().argmax())
        if gaps[query].sum().abs() >= DIFFERENCE:
            key = start + int(gaps[query].abs().argmax())
            facts = [own[query, start : end + 1].sum() for own in patterns]
            sums = [circuits.pattern(prompt, head)[query + shift, operands].sum() for prompt in prompts[2:]]
            positivity = circuits.qk(head, distance=query - key).positivity()
            print(
                f"{head:6}{query:5}{key:5}{facts[0]:9.2f}{facts[1]:10.2f}{positivity:+15.2f}{sums[0]:25.2f}{sums[1]:10.2f}"
            )
            found.append([run.qk(head, query, key) for run in runs])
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
