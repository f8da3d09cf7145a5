"""Why Granite's router sends "bank" to one expert after "river", and what turns it away.

python -m scripts.studies.routing
"""

import attribution

PROMPT = "She sat on the river bank"
EXPERT = "L5:e29@5"
OTHER_PROMPTS = (
    "They walked along the muddy bank",
    "The boat drifted to the far bank",
    "She sat by the river",
    "He swam across the lake",
    "She sat in the savings bank",
    "He works for the central bank",
    "She sat on the wooden bench",
)


def main() -> None:
    tracer = attribution.Tracer.load(model="ibm-granite/granite-3.1-1b-a400m-instruct")
    graph = tracer.trace(PROMPT, target=EXPERT)
    run = tracer.run(graph)
    by_source, by_writer = (run.router(EXPERT, basis=basis) for basis in ("sources", "writes"))
    print(f"{EXPERT} has the weight {by_source.weights[by_source.expert]:.2f}")
    print(f"It leads expert {by_source.rival} by {by_source.margin:.2f}")
    print(by_source.terms.to_pandas().round(2), by_writer.terms.to_pandas().head(12).round(2), sep="\n")

    def steer(*names: str) -> None:
        (steered,) = tracer.steer(graph, list(names), side="residual", scales=[0], controls=8).runs
        print(" ".join(names), steered.routing, flush=True)

    for position in range(1, 5):
        steer(f"L0:token@{position}")
    heads = [term for term in by_writer.terms if "river" in term.label and term.value > 0]
    for count in (3, 6, 12):
        print(f"These heads' terms add up to {sum(term.value for term in heads[:count]):.2f}")
        steer(*(term.name for term in heads[:count]))

    for prompt in OTHER_PROMPTS:
        weights = tracer.run(prompt).tensor("router_weights", by_source.layer)
        print(f"{float(weights[-1, by_source.expert]):.2f}  {prompt}")


if __name__ == "__main__":
    main()
