"""How SmolLM2-360M finds the thing that is in a box: by the box's name, or by its order in the list?

python -m scripts.studies.binding
"""

import random
from typing import Any

import attribution
from scripts.prompts import Row

THINGS = "apple key book cup hat pen coin ring map ball watch shoe knife bell lamp clock"
QUESTION = "asked,asked+1,last"  # the places of "A has the"


def text(things: list[str], boxes: list[str], asked: str) -> str:
    facts = ", the ".join(f"{thing} is in box {box}" for thing, box in zip(things, boxes, strict=True))
    return f"The {facts}. Box {asked} has the"


def rows(change: str, n: int = 64) -> list[Row]:
    """A twin's question differs from its prompt's in one way alone: its `box`, `order` or `thing`."""
    generator = random.Random(0)
    found: list[Row] = []
    for _ in range(n):
        things, boxes = generator.sample(THINGS.split(), 3), generator.sample("BCDEFGHJKLMNPRST", 3)
        right, wrong = generator.sample(range(3), 2)
        swap = [{right: wrong, wrong: right}.get(i, i) for i in range(3)]
        other_things, other_boxes = [things[i] for i in swap], [boxes[i] for i in swap]
        twins = {
            "box": text(things, other_boxes, boxes[wrong]),
            "order": text(other_things, other_boxes, boxes[right]),
            "thing": text(other_things, boxes, boxes[right]),
        }
        answers = {"target": f" {things[right]}", "against": f" {things[wrong]}"}
        roles = {"right": things[right], "wrong": things[wrong], "asked": [boxes[right], 2]}
        found.append(
            {
                "prompt": text(things, boxes, boxes[right]),
                "counterfactual": twins[change],
                **answers,
                "roles": roles,
            }
        )
    return found


def main() -> None:
    tracer = attribution.Tracer.load(model="HuggingFaceTB/SmolLM2-360M")

    def show(title: str, change: str, source: str | attribution.Direction, **asked: Any) -> None:
        found = tracer.patch(rows(change), source, **asked)
        print(f"{title:50}{change:7}{found.effect:+.2f} +- {found.standard_error:.2f}", flush=True)

    whole = tracer.patch(rows("thing"), "L32:stream")
    print(f"Right on {sum(row.metric > 0 for row in whole.prompts)} of 64, and the gap is {whole.gap:.2f}")

    # What does the question hold, layer by layer, and which heads turn the box into its order?
    for change in ("box", "order", "thing"):
        for layer in (14, 17, 18, 21, 24, 28):
            show(f"the question's stream in layer {layer}", change, f"L{layer}:stream", at=QUESTION)
        show("heads 17.7 and 17.8 at the asked box", change, "17.7,17.8", at="asked")

    # Which heads bring the order to the last token, and which ones' queries then read it?
    for side in (None, "query"):
        sweep = tracer.patch(rows("order", 16), each="heads", side=side, at="last")
        print(side or "output", sweep.leading(8).to_pandas()[["name", "effect", "standard_error"]], sep="\n")

    # Through which subspace?
    own = tracer.subspace(rows("order"), "24.10", query="last", key="right", versus="wrong")
    print(own.lead, own.attention, own.query_swapped, own.ranks.to_pandas().round(2).T, sep="\n")
    line = attribution.Direction(own.query_directions.vector[:2], layer=24)
    for change in ("box", "order", "thing"):
        show("the query of 24.10", change, "24.10", side="query", at="last")
        show("two directions of it", change, line, receiver="24.10", side="query", at="last")
        show("those two, for every later reader", change, line, at="last")


if __name__ == "__main__":
    main()
