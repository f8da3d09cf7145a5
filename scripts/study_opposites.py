"""Opposites: which features draw the heads to the word, and what does the model say without them?"""

from studies import Study, position_of, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = 'The opposite of "small" is "'


def main() -> None:
    study = Study("opposites", __doc__, MODEL)
    answer = study.answer(PROMPT, ["big", "large"])
    tracer = study.load(focus=PROMPT, tokens=30_000, width=1152, context=48)
    graph = tracer.trace(PROMPT, target=answer)
    run, word = tracer.run(graph), position_of(graph, "small")
    heads = tracer.together(graph, query=-1, key=word, top=5).heads
    matrices = [run.qk(own.head, -1, word, versus="rest") for own in heads]
    for matrix in matrices:
        show(graph, matrix)
    for side in ("query", "key"):
        study.steer(
            f"Two {side} features a layer", graph, "auto", side=side, query=-1, key=word, freeze_others=True
        )
    study.finish(graph, matrices[0])


if __name__ == "__main__":
    main()
