"""Opposites, in French and in English: which heads fetch the word, why, and what is said without that?"""

from functools import partial
from statistics import fmean

from transformers import AutoTokenizer

import attribution
import graphs
from scripts.studies.common import activation_size, position_of
from scripts.studies.paper_prompts import OPPOSITES, OTHER_QUESTIONS, opposites, opposites_text, pairs_of
from scripts.studies.task_study import (
    CONTROLS,
    SCALES,
    TaskStudy,
    layer_of,
    learned,
    looking_at,
    mean_marginals,
    print_sweeps,
)

HEADS = 3  # for each language
FEATURES = 3  # on each side of each head
PROMPTS = 5
LEAST_ATTENTION = 0.2


def why(
    tracer: attribution.Tracer, language: str, heads: list[str], found: list[graphs.Graph]
) -> dict[str, set[str]]:
    """Prints each head's leading features, and returns them by side."""
    words = [word for word, _ in pairs_of(language)[:PROMPTS]]
    runs = [tracer.run(graph.token_ids) for graph in found]
    keys = [position_of(graph, f'"{word}') for graph, word in zip(found, words, strict=True)]
    others = [tracer.run(OTHER_QUESTIONS[language][0].format(word)) for word in words]
    chosen: dict[str, set[str]] = {"query": set(), "key": set()}
    for head in heads:
        matrices = [run.qk(head, -1, key, versus="rest") for run, key in zip(runs, keys, strict=True)]
        attention = fmean(matrix.attention for matrix in matrices)
        gap = fmean(matrix.gap or 0.0 for matrix in matrices)
        places = [
            len(other.token_ids) - len(run.token_ids) + key
            for other, run, key in zip(others, runs, keys, strict=True)
        ]
        for_synonym = fmean(
            other.qk(head, -1, key).attention for other, key in zip(others, places, strict=True)
        )
        print(f"\n{head} gives the word {attention:.2f}, or {for_synonym:.2f} for a synonym; gap {gap:+.1f}")
        for side in ("query", "key"):
            marginals = mean_marginals(matrices, side)
            error = next(value for unit, value in marginals.items() if unit.endswith("error"))
            print(f"  {side} side, whose error gives {error:+.1f}")
            for unit in learned(marginals)[:FEATURES]:
                chosen[side].add(unit)
                active = [
                    sum(
                        activation_size(run, unit, len(run.token_ids) - 1 if side == "query" else key) > 0
                        for run, key in zip(*both, strict=True)
                    )
                    for both in ((runs, keys), (others, places))
                ]
                label = tracer.features.get(unit).label
                print(
                    f"    {marginals[unit]:+.2f} {unit} {label}; on {active[0]}, or for synonyms {active[1]}"
                )
    return chosen


def main() -> None:
    study = TaskStudy("opposites", __doc__)
    encode = partial(AutoTokenizer.from_pretrained(study.options.model).encode, add_special_tokens=False)
    tracer = study.tracer()
    heads = {}
    for language in OPPOSITES:
        print(f"\n{language}")
        rows = opposites(language, encode)
        task = study.task(tracer, language.lower(), rows, leading=10)
        heads[language] = looking_at(task, ["word"], LEAST_ATTENTION)[:HEADS]
    if not all(heads.values()):
        raise SystemExit("In some language no leading head looks at the word: the claim does not hold")

    tracer = study.with_dictionaries([head for some in heads.values() for head in some], opposites_text(), 64)
    for language, (template, _) in OPPOSITES.items():
        print(f"\n{language}")
        words = [word for word, _ in pairs_of(language)[:PROMPTS]]
        found = [
            tracer.trace(template.format(word), target=encode(opposite)[0], max_nodes=200)
            for word, opposite in pairs_of(language)[:PROMPTS]
        ]
        print(
            *(
                f"{word}: {g.predictions[0].token!r} {g.predictions[0].probability:.2f}"
                for word, g in zip(words, found, strict=True)
            ),
            sep=", ",
        )
        # Many heads fetch the word, and the others would make up for an edit of three.
        layers = sorted(set(map(layer_of, heads[language])))
        every = [f"{layer}.{head}" for layer in layers for head in range(found[0].provenance.n_heads)]
        first = []
        for side, units in why(tracer, language, heads[language], found).items():
            sweeps = []
            for graph, word in zip(found, words, strict=True):
                position = -1 if side == "query" else position_of(graph, f'"{word}')
                run = tracer.run(graph.token_ids)
                active = [
                    unit for unit in sorted(units) if activation_size(run, unit, position % len(graph.tokens))
                ]
                edits = [attribution.Edit(f"{unit}@{position}", side=side) for unit in active]  # type: ignore[arg-type]
                if edits:
                    sweeps.append(tracer.steer(graph, edits, heads=every, scales=SCALES, controls=CONTROLS))
            print_sweeps(f"Scaling those {side} features in every head of their layers", sweeps)
            first += [sweep for sweep in sweeps if sweep.request == found[0].provenance.request]
        study.save(f"{language.lower()}-features", found[0], first)


if __name__ == "__main__":
    main()
