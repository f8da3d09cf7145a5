"""The indirect object: are the top heads the published ones, are they enough, and do they work as was said?

The circuit is GPT-2 small's, from "Interpretability in the Wild" (Wang et al., 2022).
"""

from sally import GPT2
from studies import print_accounts, run_task
from task_prompts import INDIRECT_OBJECT_CIRCUIT, indirect_object

if __name__ == "__main__":
    task = run_task("indirect-object", __doc__, GPT2, indirect_object(), keep=list(INDIRECT_OBJECT_CIRCUIT))
    print_accounts(task, INDIRECT_OBJECT_CIRCUIT)
