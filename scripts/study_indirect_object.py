"""The indirect object: are the top heads the published ones, and why does a name mover prefer one name?

The circuit is GPT-2 small's, from "Interpretability in the Wild" (Wang et al., 2022). A head's size on a
prompt is that of its summed effect on the difference between the two names' logits.
"""

import random
from collections import defaultdict

import timing
from studies import Study, position_of, show

PUBLISHED = {
    "name mover": "9.9 9.6 10.0",
    "backup name mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "negative name mover": "10.7 11.10",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}
TEMPLATES = (
    "When {} and {} went to the store, {} gave a drink to",
    "After {} and {} left the office, {} handed the keys to",
    "While {} and {} were working in the garden, {} passed a shovel to",
    "Then, {} and {} had a long argument, and afterwards {} said to",
    "Friends {} and {} found a ring at the station. {} gave it to",
)
NAMES = ["Mary", "John", "Alice", "Tom", "Sarah", "David", "Laura", "James", "Emma", "Paul"]
PROMPT, N_PROMPTS = TEMPLATES[0].format("Mary", "John", "John"), 20


def main() -> None:
    study = Study("indirect-object", __doc__)
    tracer = study.load(timing.MODEL, focus=PROMPT)
    graph = study.trace(PROMPT, ["Mary"], against=" John")

    generator, effects, correct = (
        random.Random(0),
        defaultdict[str, list[float]](lambda: [0.0] * N_PROMPTS),
        0,
    )
    for i in range(N_PROMPTS):
        names = generator.sample(NAMES, 2)
        subject, other = names[i % 2], names[1 - i % 2]
        prompt = TEMPLATES[i % len(TEMPLATES)].format(*names, subject)
        own = tracer.trace(prompt, target=f" {other}", against=f" {subject}", max_nodes=20)
        correct += own.outputs[0].value > 0
        for row in own.heads():
            effects[row.head][i] += row.effect / N_PROMPTS
    top = sorted(effects, key=lambda head: -sum(map(abs, effects[head])))[:10]
    classes = {head: name for name, heads in PUBLISHED.items() for head in heads.split()}
    print(
        f"The right name wins on {correct} of {N_PROMPTS} prompts. {sum(head in classes for head in top)} "
        "of the top 10 heads are published:"
    )
    for head in top:
        print(f"  {head:6}{sum(effects[head]):+.2f}  {classes.get(head, '')}")

    run, mary, john = tracer.run(graph), position_of(graph, "Mary"), position_of(graph, "John")
    movers = [
        own.head
        for own in graph.heads()
        if own.key == mary and own.effect > 0 and own.query == len(graph.tokens) - 1
    ][:3]
    matrices = [run.qk(head, -1, mary, versus=john) for head in movers]
    print()
    for matrix in matrices:
        show(graph, matrix, top=0)
        for term in matrix.terms(4):
            sides = "  x  ".join(f"{side.name} {side.label}" for side in (term.query, term.key) if side)
            print(f"    {term.value:+.2f}  {sides}  (held by {term.held_by})")
    for side in ("query", "key"):
        study.steer(
            f"Their {side} features",
            graph,
            "auto",
            side=side,
            heads=movers,
            edge=(mary, -1),
            freeze_others=True,
        )
    study.finish(graph, matrices[0])


if __name__ == "__main__":
    main()
