"""How much of attention do dictionaries explain on prompts that they never saw, and can it be read?

    python -m scripts.benchmarks.explanations PLAIN_DICTIONARIES DICTIONARIES_WITH_TOKEN_FEATURES

The dictionaries are for GPT-2 small. Plain ones are also measured with token features fitted to their errors.
docs/benchmarks.md defines each figure.
"""

import argparse
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import graphs
from attribution import Run, Tracer
from graphs import Component, Graph, TermMatrix
from scripts.prompts import GPT2

INDUCTION_HEADS = ("5.1", "5.5", "6.9")
STEERED_HEADS = tuple(f"{layer}.{head}" for layer in range(5, 12) for head in range(12))
COPYING_LAYERS = range(6, 13)
SCALES = (0.0, -1.0)
LEADING_HEADS = 3
TOP_TERMS = 5
SORTS = {"feature": "learned features", "on_class": "classes", "after_class": "classes"}
UNTESTED = "tokens and positions"  # their labels are true by construction

# None of these prompts played a part in training dictionaries or in tuning them.
# Each ends on a token that came once before, so that an induction head looks at the token after that.
REPEATS = {
    "names": (
        "The award went to Professor Hammond. After the dinner we all thanked Professor",
        "Our ship was led by Captain Reyes, and nobody on board trusted Captain",
        "She hired Detective Novak in June. By August she had fired Detective",
        "They interviewed Olivia Chandler on Monday, and the next day they called Olivia",
        "The letter was signed by Bishop Keller, but it was not written by Bishop",
        "We met Coach Dawson at the gym. Everyone on the team likes Coach",
    ),
    "common words": (
        "He painted a purple ladder, and later he sold the purple",
        "The shop sells frozen mushrooms, but I never buy frozen",
        "They found a wooden helmet in the cave. The museum now has the wooden",
        "My password is lemon carpet. Please do not forget it: lemon",
        "The band is called Silent Harbor, and tonight we are going to see Silent",
        "She ordered spicy noodles for lunch, because she always orders spicy",
    ),
    "numbers": (
        "The code for the door is 47 83. I repeat, the code is 47",
        "Please go to gate 62 tomorrow. Your flight leaves from gate",
        "We are staying in room 318, so send the bags up to room",
        "The winning numbers were 19 74 and the ticket in my hand said 19",
        "Take bus 91 to the station, and then come home again on bus",
        "The answer is on page 256 of the manual. Open it at page",
    ),
    "code": (
        "import numpy as onp\nimport os\n# we always import numpy as",
        "for widget in toolbox: print(name)\nfor widget in",
        "let total_price = 0; console.log(total_",
        "def parse_header(line): pass\nresult = parse_",
        "SELECT salary FROM staff; SELECT age FROM",
        "config.timeout = 30\nprint(config.",
    ),
}

# Each prompt, with the next token that is explained and the token that it is set against, if any.
OTHERS = {
    "indirect objects": (
        ("After Laura and Kevin left the office, Kevin handed the keys to", " Laura", " Kevin"),
        ("When Brian and Emma got to the park, Brian threw the ball to", " Emma", " Brian"),
        ("While Nancy and Victor were cooking, Nancy passed the salt to", " Victor", " Nancy"),
        ("Then Oscar and Helen went to the library, and Helen lent a book to", " Oscar", " Helen"),
        ("As Rachel and Simon walked home, Simon offered his coat to", " Rachel", " Simon"),
        ("Once Derek and Julia reached the hotel, Derek gave the map to", " Julia", " Derek"),
    ),
    "greater-than": (
        ("The siege lasted from the year 1643 to the year 16", "44", "42"),
        ("The famine lasted from the year 1561 to the year 15", "62", "60"),
        ("The dynasty lasted from the year 1327 to the year 13", "28", "26"),
        ("The voyage lasted from the year 1768 to the year 17", "69", "67"),
        ("The feud lasted from the year 1452 to the year 14", "53", "51"),
        ("The truce lasted from the year 1236 to the year 12", "37", "35"),
    ),
    "agreement": (
        ("The pilots near the old hangar", " are", " is"),
        ("The painting behind the heavy curtains", " is", " are"),
        ("The farmers who own the tractor", " have", " has"),
        ("The bridge over the two rivers", " was", " were"),
        ("The letters from my youngest cousin", " were", " was"),
        ("The teacher of the noisy children", " has", " have"),
    ),
    "plain facts": (
        ("The Colosseum is in the city of", " Rome", None),
        ("The official language of Brazil is", " Portuguese", None),
        ("Serena Williams is famous for playing", " tennis", None),
        ("The PlayStation is made by", " Sony", None),
        ("Moscow is the capital of", " Russia", None),
        ("The day after Wednesday is", " Thursday", None),
    ),
}


@dataclass
class Tally:
    # By kind of prompt; by sort of feature, with `None` for no test; and by figure, with one for each case.
    matrices: dict[str, list[TermMatrix]] = field(default_factory=lambda: defaultdict(list))
    passed: dict[str, dict[str, bool | None]] = field(default_factory=lambda: defaultdict(dict))
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


def carriers(graph: graphs.Graph) -> list[tuple[str, int, int]]:
    """The heads that carry most into the last position, each with its key of most importance."""
    found: dict[str, tuple[str, int, int]] = {}
    for row in graph.loadings():
        if row.query == graph.provenance.position:
            found.setdefault(row.head, (row.head, row.query, row.key))
    return list(found.values())[:LEADING_HEADS]


@cache
def leading_heads() -> dict[str, list[tuple[str, int, int]]]:
    """By prompt. They come from graphs with no dictionaries, so that every column has the same cases."""
    tracer = Tracer.load(model=GPT2)
    found = {}
    for prompt, target, against in (case for cases in OTHERS.values() for case in cases):
        found[prompt] = carriers(tracer.trace(prompt, target=target, against=against))
    return found


def top_pairs(matrix: TermMatrix) -> list[tuple[Component, Component]]:
    """The largest terms that have no bias."""
    pairs = ((term.query, term.key) for term in matrix.terms(100) if term.query and term.key)
    return [(query, key) for query, key in pairs if "bias" not in (query.kind, key.kind)][:TOP_TERMS]


def add_matrix(tally: Tally, tracer: Tracer, kind: str, matrix: TermMatrix) -> None:
    """A key that trails the others has no lead to explain."""
    if matrix.gap is None or matrix.gap <= 0:
        return
    tally.matrices[kind].append(matrix)
    for component in (component for pair in top_pairs(matrix) for component in pair):
        if component.kind in SORTS:
            test = tracer.features.get(component.name).test
            tally.passed[SORTS[component.kind]][component.identity] = None if test is None else test.passed
        elif component.is_token_feature:
            tally.passed[UNTESTED][component.identity] = True


def add_graph(tally: Tally, graph: Graph) -> None:
    tally.figures["influence in errors"].append(graph.scores.error)
    tally.figures["influence in pruned nodes"].append(graph.scores.pruned)
    tally.figures["influence in embeddings"].append(graph.scores.replacement)


def add_says(tally: Tally, run: Run, repeated: int) -> None:
    """At a repeat's last position, in each layer after the first induction heads."""
    last = len(run.token_ids) - 1
    for layer in COPYING_LAYERS:
        parts = run.components(layer)
        error = parts[f"L{layer}:error@{last}"]
        said = [name for name in parts if ":says" in name and name.endswith(f"@{last}")]
        taken = sum(float(parts[name].square().sum()) for name in said)
        is_right = f"L{layer}:says{repeated}@{last}" in said
        tally.figures["says: names the repeated token"].append(is_right)
        tally.figures["says: names another token"].append(bool(said) and not is_right)
        tally.figures["says: squared error taken"].append(taken / (taken + float(error.square().sum())))


def add_steering(tally: Tally, tracer: Tracer, graph: Graph, matrices: Sequence[TermMatrix]) -> None:
    """Scales the top key feature of heads 5.1 and 5.5, with any classes, in every head from layer 5 on."""
    marginals: dict[str, float] = defaultdict(float)
    for matrix in matrices:
        for term in matrix.terms(marginal="key", features_only=True):
            if term.key and term.held_by != "rivals":
                side, is_part, _ = term.key.kind.partition("_")
                is_direction = is_part and side in ("on", "after")
                marginals[f"L5:{side}@{matrix.key}" if is_direction else term.key.name] += term.value
    node = max(marginals, key=marginals.__getitem__)
    sweep = tracer.steer(graph, node, side="key", heads=STEERED_HEADS, follow=True, scales=SCALES)
    tally.figures["p(repeated token)"].append(sweep.target.probability)
    for run in sweep.runs:
        assert run.control is not None
        tally.figures[f"p at scale {run.scale:g}"].append(run.probability)
        tally.figures[f"p at scale {run.scale:g}, random control"].append(run.control)
        for control in run.other_controls:
            tally.figures[f"p at scale {run.scale:g}, {control.kind}"].append(control.probability)
        tally.figures[f"below every control at scale {run.scale:g}"].append(
            run.probability
            < min(run.controls + [p for kind in run.other_controls for p in kind.probabilities])
        )


def measure(tracer: Tracer) -> Tally:
    tally = Tally()
    for kind, prompts in REPEATS.items():
        for prompt in prompts:
            run = tracer.run(prompt)
            *earlier, last = run.token_ids
            key = max(i for i, token in enumerate(earlier) if token == last) + 1
            matrices = [run.qk(head, -1, key, versus="rest") for head in INDUCTION_HEADS]
            for matrix in matrices:
                add_matrix(tally, tracer, kind, matrix)
            graph = run.trace(target=earlier[key])
            add_graph(tally, graph)
            add_says(tally, run, earlier[key])
            add_steering(tally, tracer, graph, matrices[:2])
    for kind, cases in OTHERS.items():
        for prompt, target, against in cases:
            run = tracer.run(prompt)
            add_graph(tally, run.trace(target=target, against=against))
            for place in leading_heads()[prompt]:
                add_matrix(tally, tracer, kind, run.qk(*place, versus="rest"))
    return tally


def rows(tally: Tally) -> Iterator[tuple[str, str]]:
    groups = {
        "all repeats": REPEATS,
        **{k: [k] for k in REPEATS},
        "all others": OTHERS,
        **{k: [k] for k in OTHERS},
    }
    for title, kinds in groups.items():
        matrices = [matrix for kind in kinds for matrix in tally.matrices[kind]]
        gap = sum(matrix.gap or 0.0 for matrix in matrices)
        sums = [matrix.sums() for matrix in matrices]
        clean = sum(all(side.kind != "error" for side in top_pairs(matrix)[0]) for matrix in matrices)
        # By size, so that errors of both signs cannot cancel between cases.
        yield f"{title}: gap with no error", f"{1 - sum(abs(case['error']) for case in sums) / gap:.2f}"
        yield f"{title}: top term has no error", f"{clean} of {len(matrices)}"
    for sort in (UNTESTED, "classes", "learned features"):
        yield f"labels that pass: {sort}", share(list(tally.passed[sort].values()))
    tested = [passed for sort in ("classes", "learned features") for passed in tally.passed[sort].values()]
    yield "labels that pass: all that are tested", share(tested)
    yield "labels that pass: all", share([*tested, *tally.passed[UNTESTED].values()])
    for name, values in tally.figures.items():
        yield name, f"{statistics.mean(values):.3f} (n={len(values)})"


def share(passed: Sequence[bool | None]) -> str:
    if None in passed:
        return "not tested: scan first"
    return (
        f"{passed.count(True)} of {len(passed)} ({passed.count(True) / len(passed):.0%})" if passed else "-"
    )


def tracers(folders: Sequence[Path]) -> Iterator[tuple[str, Tracer]]:
    for folder in folders:
        tracer = Tracer.load(folder)
        yield folder.name, tracer
        manifest = None if tracer.dictionaries is None else tracer.dictionaries.manifest
        if manifest is None or manifest.token_features is None:
            yield f"{folder.name}, fitted", Tracer.load(folder, token_features=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dictionaries", type=Path, nargs="+")
    warnings.simplefilter("ignore", UserWarning)
    columns = {
        name: dict(rows(measure(tracer))) for name, tracer in tracers(parser.parse_args().dictionaries)
    }
    print(f"{'':48}", *(f"{name:>26}" for name in columns))
    for title in dict.fromkeys(title for column in reversed(columns.values()) for title in column):
        print(f"{title:48}", *(f"{column.get(title, '-'):>26}" for column in columns.values()))


if __name__ == "__main__":
    main()
