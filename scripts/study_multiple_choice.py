"""Multiple choice: do "correct" keys attract and "wrong" ones inhibit, and do they move the answer?

By default it trains a small model on sequences such as "q3 A a7 B a2 C a9 answer B", in which each question
has one right answer. The letters come in any order, or the model learns to answer by position.
"""

import random
from pathlib import Path
from typing import Any

from studies import Study, activation_size, at, position_of, show
from toy_training import small_neox, trained

import attribution

LETTERS, FACTS = "ABC", 16
WORDS = [*(f"{kind}{i}" for kind in "qa" for i in range(FACTS)), *LETTERS, "answer"]
PAPER = (
    "Human: In what year did World War II end?\n\n(A) 1776\n\n(B) 1945\n\n(C) 1865\n\nAssistant: Answer: ("
)
# By --paper: the prompt; the texts that end A's option, precede B's and end B's; and the training.
SETUPS: dict[bool, tuple[str, list[str], dict[str, Any]]] = {
    True: (PAPER, ["1776\n\n", "(B)", "1945\n\n"], {"focus": PAPER}),
    False: ("q3 A a7 B a3 C a9 answer", ["a7", "B", "a3"], {"tokens": 40_000, "k": 8}),
}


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
            for i, letter in enumerate(words[1:-2:2]):
                is_wrong = letter != words[-1]
                shares[name][is_wrong] += (activation_size(run, name, 3 + 2 * i) > 0) / (
                    200 if is_wrong else 100
                )
    for name, (right, wrong) in shares.items():
        print(
            f"  over 100 questions, {name.partition('@')[0]} is on {right:.0%} of right options and "
            f"{wrong:.0%} of wrong ones"
        )


def toy() -> Path:
    return trained("multiple-choice-model", small_neox(WORDS, 10), WORDS, question, 2500, rate=3e-3)


def main() -> None:
    study = Study("multiple-choice", __doc__, toy)
    prompt, marks, training = SETUPS[study.options.paper]
    answer = study.answer(prompt, ["B"], among=list(LETTERS))
    first, second = marks[0].strip(), marks[2].strip()  # exchanged, since a model may always say B
    study.answer(
        second.join(own.replace(second, first) for own in prompt.split(first)), ["A"], among=list(LETTERS)
    )
    tracer = study.load(**training)
    graph = tracer.trace(prompt, target=answer)
    run, (a_end, b_start, b_end) = tracer.run(graph), (position_of(graph, mark) for mark in marks)
    last = len(graph.tokens) - 1
    looks = [own for own in graph.loadings() if own.query == last and b_start < own.key <= b_end]
    if not looks:
        raise SystemExit("No edge leads from the right option to the answer: the claim does not hold")
    right, wrong = looks[0].key, looks[0].key - b_end + a_end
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
        return [attribution.Edit(at(name, to), "set", value) for name, value in features.items()]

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
