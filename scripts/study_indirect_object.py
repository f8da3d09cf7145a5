"""The indirect object: are the top heads the published ones, and why does a name mover prefer one name?

The circuit is GPT-2 small's, from "Interpretability in the Wild" (Wang et al., 2022). A head's effect on a
prompt is on the difference between the two names' logits. It is summed over its queries and keys, without
the sink and self-attention.
"""

import random
from collections import defaultdict

from sally import GPT2
from studies import Study, position_of, print_attention, show

import attribution
import graphs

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
SWAPPED = TEMPLATES[0].format("John", "Mary", "John")


def preference(tracer: attribution.Tracer, graph: graphs.Graph, head: str) -> graphs.TermMatrix:
    """Why the head puts Mary above the first John."""
    print()
    show(
        graph,
        matrix := tracer.qk(graph, head, -1, position_of(graph, "Mary"), versus=position_of(graph, "John")),
    )
    for term in (*matrix.terms(4, marginal="key"), *matrix.terms(2, marginal="query")):
        if own := term.key or term.query:
            holder = {"key": "on Mary", "rivals": "on John", "both": "on both", None: "on the query"}[
                term.held_by
            ]
            print(f"    {term.value:+.2f}  {own.name} {own.label}, {holder}")
    return matrix


def main() -> None:
    study = Study("indirect-object", __doc__, GPT2)
    answer, swapped = (study.answer(prompt, ["Mary"]) for prompt in (PROMPT, SWAPPED))
    tracer = study.load(focus=PROMPT)
    graph = tracer.trace(PROMPT, target=answer, against=" John")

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
    print(f"The right name wins on {correct} of {N_PROMPTS} prompts")
    classes = {head: name for name, heads in PUBLISHED.items() for head in heads.split()}
    rankings = {
        "the size of their mean effect": {head: abs(sum(own)) for head, own in effects.items()},
        "the mean size of their effect": {head: sum(map(abs, own)) for head, own in effects.items()},
    }
    for title, sizes in rankings.items():
        top = sorted(sizes, key=sizes.__getitem__, reverse=True)[:10]
        print(f"\nBy {title}, {sum(head in classes for head in top)} of the top 10 heads are published:")
        for head in top:
            print(f"  {head:6}{sum(effects[head]):+.2f}  {classes.get(head, '')}")

    mary = position_of(graph, "Mary")
    mover = tracer.together(graph, query=-1, key=mary, top=1).heads[0].head
    matrix = preference(tracer, graph, mover)
    preference(tracer, tracer.trace(SWAPPED, target=swapped, against=" John"), mover)
    keys = [
        own.key.name
        for own in matrix.terms(4, marginal="key")
        if own.key and own.value > 0 and own.held_by != "both"
    ]
    sweep = study.steer(
        f"Those key features in {mover}", graph, keys, side="key", heads=mover, freeze_others=True
    )
    print_attention(sweep, matrix.query)
    study.finish(graph, matrix)


if __name__ == "__main__":
    main()
