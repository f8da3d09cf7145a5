"""Agreement across a prepositional phrase: how many features are enough, with the errors and without?

The task is that of "Sparse Feature Circuits" (Marks et al., 2024). Give --dictionaries, or there is only the
curve for heads.
"""

from studies import run_task
from task_prompts import agreement

if __name__ == "__main__":
    task = run_task("agreement", __doc__, "EleutherAI/pythia-70m-deduped", agreement())
    for row in task.features[:10]:
        print(f"{row.effect:+.2f}  {row.name} {row.label}")
    for kept in task.faithfulness:
        print(f"{kept.heads:5} heads     {kept.value:.2f}")
    for point in task.feature_faithfulness:
        print(f"{point.features:5} features  {point.value:.2f} with the errors, {point.alone:.2f} alone")
