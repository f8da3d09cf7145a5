"""Three tasks whose circuits are published. Are the leading heads the published ones, and are they enough?

indirect-object  GPT-2 small, from "Interpretability in the Wild" (Wang et al., 2022).
greater-than     GPT-2 small, from "How does GPT-2 compute greater-than?" (Hanna et al., 2023). The metric is
                 the probability of the later years less that of the others.
agreement        Pythia-70m, from "Sparse Feature Circuits" (Marks et al., 2024). With --dictionaries it also
                 shows how many features are enough, with the errors and without.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attribution
import graphs
from scripts import prompts
from scripts.studies.common import HOME, print_outcome, study_parser


def run_task(options: argparse.Namespace, model: str, rows: Sequence[Any], **asked: Any) -> graphs.Task:
    """Writes the task's file and its page. A finished task is not run again."""
    source = options.model or (None if options.dictionaries else model)
    tracer = attribution.Tracer.load(
        options.dictionaries, model=source, device=options.device, dtype=options.dtype, bos=True
    )
    out = options.out or HOME / options.task
    task = tracer.task(options.prompts or rows, out / "task.h5", **asked)
    print_outcome(task, out / "task.html")
    return task


def print_accounts(task: graphs.Task, published: Mapping[str, str]) -> None:
    print(f"{sum(row.head in published for row in task.heads[:10])} of the top 10 heads are published:")
    for account in task.accounts:
        print(
            f"\n{account.head} {account.effect:+.2f}, patched {account.patched:+.2f}",
            published.get(account.head, ""),
        )
        print(*(f"    {sentence}" for sentence in account.in_short), sep="\n")
    top = next(point for point in task.faithfulness if point.heads == len(published))
    print(
        f"\nFaithfulness: the top {top.heads} heads {top.value:.2f}, and the published ones {task.kept:.2f}"
    )


def indirect_object(options: argparse.Namespace) -> None:
    circuit = prompts.INDIRECT_OBJECT_CIRCUIT
    print_accounts(run_task(options, prompts.GPT2, prompts.indirect_object(), keep=list(circuit)), circuit)


def greater_than(options: argparse.Namespace) -> None:
    circuit = prompts.GREATER_THAN_CIRCUIT
    asked = {"metric": "probability", "keep": circuit, "sizes": [0, 1, 2, 4, 7, 10, 16]}
    task = run_task(options, prompts.GPT2, prompts.greater_than(), **asked)
    print_accounts(task, dict.fromkeys(circuit, "published"))


def agreement(options: argparse.Namespace) -> None:
    task = run_task(options, "EleutherAI/pythia-70m-deduped", prompts.agreement())
    for row in task.features[:10]:
        print(f"{row.effect:+.2f}  {row.name} {row.label}")
    for kept in task.faithfulness:
        print(f"{kept.heads:5} heads     {kept.value:.2f}")
    for point in task.feature_faithfulness:
        print(f"{point.features:5} features  {point.value:.2f} with the errors, {point.alone:.2f} alone")


def main() -> None:
    studies = {"indirect-object": indirect_object, "greater-than": greater_than, "agreement": agreement}
    parser = study_parser("", __doc__, "none")
    parser.set_defaults(out=None)
    parser.add_argument("task", choices=studies)
    parser.add_argument("--prompts", type=Path, help="a task's file, in place of the study's own prompts")
    options = parser.parse_args()
    studies[options.task](options)


if __name__ == "__main__":
    main()
