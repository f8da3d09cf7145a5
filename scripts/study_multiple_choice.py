"""Multiple choice: do "correct" keys attract and "wrong" ones inhibit, and do they move the answer?

By default it trains a small model on sequences such as "q3 A a7 B a2 C a9 answer B", in which each question
has one right answer. The letters come in any order, or the model learns to answer by position.
"""

import random

from studies import Study, position_of, show
from toy_training import small_neox, trained

import attribution

LETTERS, FACTS = "ABC", 16
WORDS = [*(f"{kind}{i}" for kind in "qa" for i in range(FACTS)), *LETTERS, "answer"]
PAPER = (
    "Human: In what year did World War II end?\n\n(A) 1776\n\n(B) 1945\n\n(C) 1865\n\nAssistant: Answer: ("
)


def question(generator: random.Random) -> list[str]:
    options, right = generator.sample(range(FACTS), len(LETTERS)), generator.randrange(len(LETTERS))
    letters = generator.sample(LETTERS, len(LETTERS))
    listed = (
        word for letter, option in zip(letters, options, strict=True) for word in (letter, f"a{option}")
    )
    return [f"q{options[right]}", *listed, "answer", letters[right]]


def generality(tracer: attribution.Tracer, names: list[str]) -> None:
    """A feature for "correct" is on the right option of any question, and on no wrong one."""
    generator, shares = random.Random(1), {name: [0.0, 0.0] for name in names}
    for words in (question(generator) for _ in range(100)):
        run = tracer.run(" ".join(words[:-1]))
        for name in names:
            active = run.components(int(name[1 : name.index(":")]))
            for i, letter in enumerate(words[1:-2:2]):
                is_wrong = letter != words[-1]
                shares[name][is_wrong] += (f"{name.partition('@')[0]}@{3 + 2 * i}" in active) / (
                    200 if is_wrong else 100
                )
    for name, (right, wrong) in shares.items():
        print(
            f"  over 100 questions, {name.partition('@')[0]} is on {right:.0%} of right options and "
            f"{wrong:.0%} of wrong ones"
        )


def main() -> None:
    study = Study("multiple-choice", __doc__, has_synthetic_version=True)
    if study.options.paper:
        tracer, prompt, options = study.load(None, focus=PAPER), PAPER, ["1776", "1945", "1865"]
    else:
        model = trained("multiple-choice-model", small_neox(WORDS, 10), WORDS, question, 2500, rate=3e-3)
        tracer, prompt, options = (
            study.load(model, tokens=40_000, k=8),
            "q3 A a7 B a3 C a9 answer",
            ["a7", "a3", "a9"],
        )
    graph = study.trace(prompt, ["B"])
    run, (wrong, right, _) = tracer.run(graph), (position_of(graph, option) for option in options)
    heads = [
        own.head for own in tracer.together(graph, query=-1, key=right, top=4).heads if own.attention > 0.3
    ]
    attracting, inhibiting = dict[str, float](), dict[str, float]()
    for head in heads:
        show(graph, matrix := run.qk(head, -1, right, versus=wrong))
        for own in matrix.terms(marginal="key", features_only=True):
            if (
                own.key
                and own.key.kind == "feature"
                and own.value > 0.1 * (matrix.gap or 0)
                and own.held_by != "both"
            ):
                (attracting if own.held_by == "key" else inhibiting)[own.key.name] = own.key.activation
                kind = "attracts to the right option" if own.held_by == "key" else "inhibits the wrong option"
                print(f"    {own.key.name} {kind} by {own.value:.1f}")
    if not attracting:
        raise SystemExit("No feature of the right option draws a head there: the claim does not hold")
    if not study.options.paper:
        generality(tracer, [*attracting, *inhibiting])

    def moved(features: dict[str, float], to: int) -> list[attribution.Edit]:
        return [
            attribution.Edit(f"{name.partition('@')[0]}@{to}", "set", value)
            for name, value in features.items()
        ]

    steering = {"side": "key", "heads": heads}
    study.steer("Taking the attracting features off B", graph, list(attracting), **steering)
    study.steer("Moving them to A", graph, [*attracting, *moved(attracting, wrong)], **steering)
    if inhibiting:
        study.steer(
            "Moving the inhibiting features from A to B",
            graph,
            [*inhibiting, *moved(inhibiting, right)],
            **steering,
        )
    study.finish(graph, run.qk(heads[0], -1, right, versus=wrong))


if __name__ == "__main__":
    main()
