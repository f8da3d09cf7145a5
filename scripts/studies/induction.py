"""Induction on "Aunt Sally": the features that draw the heads, and the head that wrote the key's feature."""

from scripts.prompts import GPT2, SALLY
from scripts.studies.common import Study, activation_size, favouring, position_of, print_attention, show

# A feature for "name of an aunt" is on the last word of the first two, and not of the others.
PROBES = ("Aunt Sally", "Aunt Martha", "Aunt because", "Aunt in", "Uncle Henry", "little Sally")


def main() -> None:
    study = Study("induction", __doc__, GPT2)
    answer = study.answer(SALLY, ["Sally"])
    tracer = study.load(focus=SALLY)
    graph = tracer.trace(SALLY, target=answer)
    run, name, roles = tracer.run(graph), position_of(graph, "Sally"), graph.provenance.head_roles
    heads = [row.head for row in tracer.together(graph, query=-1, key=name).heads]
    matrices = {head: run.qk(head, -1, name, versus="rest") for head in heads[:5]}
    for matrix in matrices.values():
        show(graph, matrix)

    inducting = [matrix for head, matrix in matrices.items() if "induction" in roles.get(head, [])] or list(
        matrices.values()
    )
    matrix = max(inducting, key=lambda matrix: favouring(matrix)[0][2])
    feature = favouring(matrix)[0][1]
    print(f"\nThe size of {feature.name} on the last word of:")
    for words in PROBES:
        probe = tracer.run(SALLY.partition("Aunt")[0] + words)
        print(f"  {words:14}{activation_size(probe, feature.name, len(probe.token_ids) - 1):6.1f}")
    print(f"\nWhat wrote {feature.name} {feature.label}:")
    origin = run.trace(target=feature.name)
    writers = [writer for writer in origin.loadings() if writer.query == name][:3]
    for writer in writers:
        print(f"importance {writer.importance:.0f}", end=" for ")
        show(origin, run.qk(writer.head, writer.query, writer.key, versus="rest"))

    for count in (1, len(writers)):
        outputs = [f"{writer.head}@{name}" for writer in writers[:count]]
        watched = [matrix.head for matrix in inducting]
        title = f"The output of {', '.join(outputs)}"
        print_attention(
            study.steer(title, graph, outputs, heads=watched, query=-1, key=name), len(graph.tokens) - 1
        )
    for frozen in (True, False):
        title = f"That feature and its counterparts, with the others {'frozen' if frozen else 'free'}"
        study.steer(
            title, graph, feature.name, side="key", query=-1, key=name, follow=True, freeze_others=frozen
        )
    for frozen in (True, False):
        title = f"Two features a layer, with the others {'frozen' if frozen else 'free'}"
        study.steer(title, graph, "auto", side="key", freeze_others=frozen)
    study.finish(graph, matrix)


if __name__ == "__main__":
    main()
