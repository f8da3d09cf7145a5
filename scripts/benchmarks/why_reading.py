"""Can a reader predict from a report alone whether a changed prompt keeps a head's attention?

reports    Writes 30 of the reports that `why quality` kept into FOLDER, each as a text and a JSON document.
questions  Writes FOLDER/questions.md for the reader, and its true answers beside it.
score      Reads FOLDER/answers.json, which maps each question's id to "keeps" or "loses".
"""

import argparse
import json
import random
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from graphs import Why
from scripts.benchmarks.hooks import Hooked
from scripts.benchmarks.why import FOLDER, MODELS

REPORTS = 10  # for each model
EACH = 2  # questions with each answer, for a report


def reports(options: argparse.Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    for model in MODELS:
        kept = sorted((FOLDER / model.replace("/", "--")).glob("*.json"))
        for path in random.Random(model).sample(kept, REPORTS):
            found = TypeAdapter(Why).validate_python(json.loads(path.read_text())["why"])
            looks = [{"head": h.head, "query": h.query, "key": h.key} for h in found.heads if h.is_a_look]
            used = [token for tried in found.substitutions for token in (*tried.like, *tried.unlike)]
            document = {"model": model, "token_ids": found.token_ids, "heads": looks, "used": used}
            name = options.folder / f"{path.parent.name}-{path.stem}"
            Path(f"{name}.json").write_text(json.dumps(document))
            Path(f"{name}.txt").write_text(str(found))


def questions(options: argparse.Namespace) -> None:
    """They are about each report's first head that looks. Half of the changes keep half of its attention."""
    model_of = cache(Hooked)
    pages, truth = [], {}
    for number, path in enumerate(sorted(options.folder.glob("*.txt")), 1):
        document = json.loads(path.with_suffix(".json").read_text())
        if not document["heads"]:
            continue
        hooked, ids, look = model_of(document["model"]), document["token_ids"], document["heads"][0]
        draw = random.Random(path.name)
        changes = [
            (position, token)
            for position in range(look["query"] + 1)
            if ids[position] != hooked.model.config.eos_token_id
            for token in hooked.substitutes(ids[position], {*ids, *document["used"]}, draw)
        ]
        patterns = hooked.attention([ids, *([*ids[:p], token, *ids[p + 1 :]] for p, token in changes)])
        layer, head = map(int, look["head"].split("."))
        own, *after = patterns[:, layer, head, look["query"], look["key"]].tolist()
        keeps = {change: attention >= own / 2 for change, attention in zip(changes, after, strict=True)}
        sorts = [[change for change in changes if keeps[change] == answer] for answer in (True, False)]
        n = min(EACH, *map(len, sorts))
        asked = draw.sample([change for sort in sorts for change in draw.sample(sort, n)], 2 * n)
        texts = [json.dumps(hooked.texts[token]) for token in ids]
        lines = [f"## Case {number}", "```", path.read_text() if options.show else "(no report)", "```"]
        lines.append("Tokens: " + " ".join(f"{position}:{text}" for position, text in enumerate(texts)))
        lines.append(f"Head {look['head']} attends from {look['query']} to {look['key']} with {own:.2f}.")
        for letter, (position, token) in zip("abcd", asked, strict=False):
            truth[f"{number}{letter}"] = "keeps" if keeps[position, token] else "loses"
            new = json.dumps(hooked.texts[token])
            lines.append(f"- {number}{letter}: token {position} {texts[position]} becomes {new}")
        pages += ["\n".join(lines)] if asked else []
    task = "For each change, made alone: does the head keep at least half of that attention, or lose more?"
    (options.folder / "questions.md").write_text("\n\n".join([task, *pages]))
    (options.folder / "truth.key").write_text(json.dumps(truth))


def score(options: argparse.Namespace) -> None:
    truth, answers = (
        json.loads((options.folder / name).read_text()) for name in ("truth.key", "answers.json")
    )
    right = sum(answers.get(question) == answer for question, answer in truth.items())
    n_reports = len({question[:-1] for question in truth})
    print(f"{right} of {len(truth)} right ({right / len(truth):.0%}), on {n_reports} reports")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = {"reports": reports, "questions": questions, "score": score}
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--no-reports", dest="show", action="store_false", help="leave them out, as a control"
    )
    options = parser.parse_args()
    steps[options.step](options)


if __name__ == "__main__":
    main()
