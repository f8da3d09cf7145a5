"""Induction on "Aunt Sally": the features that draw the heads, and the head that wrote the key's feature."""

import timing
from studies import Study, favouring, position_of, show


def main() -> None:
    study = Study("induction", __doc__)
    tracer = study.load(timing.MODEL, focus=timing.PROMPT)
    graph = study.trace(timing.PROMPT, ["Sally"])
    run, name, roles = tracer.run(graph), position_of(graph, "Sally"), graph.provenance.head_roles
    heads = [own.head for own in tracer.together(graph, query=-1, key=name).heads]
    matrices = {head: run.qk(head, -1, name, versus="rest") for head in heads[:5]}
    for matrix in matrices.values():
        show(graph, matrix)

    inducting = [own for head, own in matrices.items() if "induction" in roles.get(head, [])] or list(
        matrices.values()
    )
    matrix = max(inducting, key=lambda own: favouring(own)[0][2])
    feature = favouring(matrix)[0][1]
    print(f"\nWhat wrote {feature.name} {feature.label}:")
    origin = run.trace(target=feature.name)
    writers = [own for own in origin.loadings() if own.query == name][:3]
    for own in writers:
        print(f"importance {own.importance:.0f}", end=" for ")
        show(origin, run.qk(own.head, own.query, own.key, versus="rest"))

    study.steer(f"The output of {writers[0].head} at the name", graph, f"{writers[0].head}@{name}")
    for frozen in (True, False):
        title = f"That feature and its counterparts, with the others {'frozen' if frozen else 'free'}"
        study.steer(
            title, graph, feature.name, side="key", edge=(name, -1), follow=True, freeze_others=frozen
        )
    for frozen in (True, False):
        title = f"Two features a layer, with the others {'frozen' if frozen else 'free'}"
        study.steer(title, graph, "auto", side="key", freeze_others=frozen)
    study.finish(graph, matrix)


if __name__ == "__main__":
    main()
