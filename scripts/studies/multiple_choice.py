"""Multiple choice: which heads look at the right option, what marks it, and does the answer follow that?"""

from dataclasses import dataclass, replace
from statistics import fmean

import attribution
import graphs
from scripts.studies.common import position_of
from scripts.studies.paper_prompts import (
    LETTERS,
    QUESTIONS,
    Row,
    multiple_choice,
    multiple_choice_text,
    training_questions,
)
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

HEADS = 3
FEATURES = 4  # for each head
CHOOSING = 6  # other questions, on which the features are chosen
STEERED = 4  # prompts
LEAST_ATTENTION = 0.3


@dataclass(frozen=True)
class Question:
    graph: graphs.Graph
    run: attribution.Run
    ends: dict[str, int]  # by letter: the last token of its option
    right: str
    moved: str  # a wrong letter, which is right in the twin

    @classmethod
    def of(cls, tracer: attribution.Tracer, row: Row, options: list[str]) -> "Question":
        prompt = str(row["prompt"])
        graph = tracer.trace(prompt, target=str(row["target"]), against=str(row["against"]), max_nodes=200)
        lines = {
            letter: line
            for letter in LETTERS
            for option in options
            if (line := f"({letter}) {option}") in prompt
        }
        ends = {letter: position_of(graph, line) for letter, line in lines.items()}
        return cls(graph, tracer.run(graph.token_ids), ends, str(row["target"]), str(row["against"]))

    def activation(self, head: str, unit: str, position: int) -> float:
        keys = self.run.qk(head, -1, position).keys
        return next((key.activation for key in keys if key.name == f"{unit}@{position}"), 0.0)

    def place(self, head: str) -> int:
        """0 if the head looks most at the right option's last token, and 1 if at the token after it."""
        end = self.ends[self.right]
        return int(self.run.qk(head, -1, end + 1).attention_row[end : end + 2].argmax())

    def contrast(self, head: str) -> graphs.TermMatrix:
        place = self.place(head)
        return self.run.qk(head, -1, self.ends[self.right] + place, versus=self.ends[self.moved] + place)

    def has(self, head: str, unit: str, letter: str) -> bool:
        return any(self.activation(head, unit, self.ends[letter] + place) for place in (0, 1))


def marks(
    tracer: attribution.Tracer, choosing: list[Question], questions: list[Question], head: str
) -> list[str]:
    """The key-side features that most favour the right option. It prints how they do on `questions`."""
    matrices = [question.contrast(head) for question in questions]
    marginals = mean_marginals(matrices, "key")
    error = next(value for unit, value in marginals.items() if unit.endswith("error"))
    gap = fmean(matrix.gap or 0.0 for matrix in matrices)
    print(
        f"\n{head} scores the right option {gap:+.1f} above a wrong one; the key's error gives {error:+.1f}"
    )
    units = learned(mean_marginals([question.contrast(head) for question in choosing], "key"))[:FEATURES]
    for unit in units:
        right = sum(question.has(head, unit, question.right) for question in questions)
        wrong = sum(q.has(head, unit, letter) for q in questions for letter in LETTERS if letter != q.right)
        counts = (
            f"on {right} of {len(questions)} right options and {wrong} of {2 * len(questions)} wrong ones"
        )
        print(f"  key   {marginals.get(unit, 0.0):+.2f} {unit} {tracer.features.get(unit).label}; {counts}")
    for unit, value in list(mean_marginals(matrices, "query").items())[:3]:
        print(f"  query {value:+.2f} {unit} {tracer.features.get(unit).label if ':f' in unit else ''}")
    return units


def exchanging(question: Question, units: dict[str, list[str]], keys_only: bool) -> list[attribution.Edit]:
    """Gives the right option the wrong one's activations of each head's features, and the other way round.

    That is done in those heads' keys alone, or in the stream, where all that comes later reads it.
    """
    edits = {}
    ends = question.ends[question.right], question.ends[question.moved]
    for head, unit, place in ((h, unit, place) for h in units for unit in units[h] for place in (0, 1)):
        activations = [question.activation(head, unit, end + place) for end in ends]
        readers = [other for other in units if layer_of(other) == layer_of(head)]
        for end, value in zip(ends, reversed(activations), strict=True) if any(activations) else ():
            name = f"{unit}@{end + place}"
            edit = attribution.Edit(name, "set", value, side="residual")
            edits[name] = replace(edit, side="key", heads=readers) if keys_only else edit
    return list(edits.values())


def main() -> None:
    study = TaskStudy("multiple-choice", __doc__)
    rows = multiple_choice()
    task = study.task(study.tracer(), "task", rows, leading=10)
    heads = looking_at(task, ["option", "option+1"], LEAST_ATTENTION)[:HEADS]
    print(f"To the right option: {heads}. To its letter: {looking_at(task, ['letter'], LEAST_ATTENTION)}")
    if not heads:
        raise SystemExit("No leading head looks at the right option: the claim does not hold")

    tracer = study.with_dictionaries(heads, multiple_choice_text(), 192)
    choosing, questions = (
        [
            Question.of(tracer, row, options)
            for row, (_, *options) in zip(multiple_choice(some), some, strict=True)
        ]
        for some in (training_questions()[::4][:CHOOSING], QUESTIONS)
    )
    units = {head: marks(tracer, choosing, questions, head) for head in heads}
    moved = ", ".join(question.moved for question in questions[:STEERED])
    saved = []
    for keys_only in (True, False):
        edited = [
            (question.graph, exchanging(question, units, keys_only)) for question in questions[:STEERED]
        ]
        sweeps = [
            tracer.steer(graph, edits, heads=heads, scales=SCALES, controls=CONTROLS)
            for graph, edits in edited
            if edits
        ]
        where = "keys" if keys_only else "stream"
        print_sweeps(
            f"Exchanging them with option {moved} in the {where}; the logit is less that one's", sweeps
        )
        saved += sweeps[:1] if edited[0][1] else []
    study.save("features", questions[0].graph, saved)


if __name__ == "__main__":
    main()
