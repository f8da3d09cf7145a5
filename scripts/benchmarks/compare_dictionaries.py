"""Dictionaries side by side: their reconstruction, and the graph that each gives one prompt.

    python -m scripts.benchmarks.compare_dictionaries DICTIONARIES [DICTIONARIES ...] [--prompt TEXT]

A path runs from an embedding, through features, to a logit. Its weight is its influence: the product of
its edges' shares of their targets' input. The graphs are unpruned.
"""

import argparse
import statistics
from collections import Counter, defaultdict

import attribution
import graphs
from scripts.prompts import SALLY


def path_lengths(graph: graphs.Graph) -> dict[int, float]:
    """The share of the paths' weight at each number of edges."""
    nodes = {node.name: node for node in graph.nodes() if node.kind not in ("bias", "sink")}
    incoming = defaultdict(list)
    for edge in graph.edges():
        if edge.source in nodes and nodes[edge.target].kind != "error":
            incoming[edge.target].append((edge.source, abs(edge.weight)))
    arriving: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for target in graph.targets:
        arriving[f"logit:{target.token_id}"][0] = target.probability
    for name in sorted(incoming, key=lambda name: -nodes[name].layer):
        total = sum(size for _, size in incoming[name])
        for source, size in incoming[name]:
            for length, weight in arriving[name].items():
                arriving[source][length + 1] += weight * size / total
    ends: dict[int, float] = defaultdict(float)
    for name in (name for name, node in nodes.items() if node.kind in ("token", "position")):
        for length, weight in arriving[name].items():
            ends[length] += weight
    return {length: ends[length] / sum(ends.values()) for length in sorted(ends)}


def report(source: str, prompt: str) -> None:
    tracer = attribution.Tracer.load(source)
    evaluation, graph = tracer.evaluate(), tracer.trace(prompt, max_nodes=None)
    lengths, made = path_lengths(graph), graph.provenance
    print(f"{source}: {made.dictionaries_kind}, on {evaluation.tokens:,} tokens of {evaluation.text}")
    for name, form in (
        ("variance_explained", ".3f"),
        ("loss_recovered", ".3f"),
        ("l0", ".0f"),
        ("dead", ".3f"),
    ):
        values = [getattr(layer, name) for layer in evaluation.layers]
        print(
            f"  {name:20}",
            *(f"{value:6{form}}" for value in values),
            f"  mean {statistics.mean(values):{form}}",
        )
    kinds = Counter(node.kind for node in graph.nodes())
    print(f"  graph: {kinds['feature']:,} feature nodes, {graph.info().edges:,} edges")
    print(f"  replacement {graph.scores.replacement:.3f}, completeness {graph.scores.completeness:.3f}")
    print(f"  edges in a path: mean {sum(n * share for n, share in lengths.items()):.2f};", end=" ")
    print(*(f"{n}: {share:.0%}" for n, share in lengths.items()), sep=", ")
    if made.added_to_older:
        print("  added to older features, in no edge:", *(f"{share:.0%}" for share in made.added_to_older))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dictionaries", nargs="+")
    parser.add_argument("--prompt", default=SALLY)
    options = parser.parse_args()
    for source in options.dictionaries:
        report(source, options.prompt)


if __name__ == "__main__":
    main()
