"""Greater-than: are the top heads the published ones, and why do they look at the year?

The heads are GPT-2 small's, from "How does GPT-2 compute greater-than?" (Hanna et al., 2023). The metric is
the probability of the later years less that of the others.
"""

from sally import GPT2
from studies import print_accounts, run_task
from task_prompts import GREATER_THAN_CIRCUIT, greater_than

if __name__ == "__main__":
    options = {"metric": "probability", "keep": GREATER_THAN_CIRCUIT, "sizes": [0, 1, 2, 4, 7, 10, 16]}
    task = run_task("greater-than", __doc__, GPT2, greater_than(), **options)
    print_accounts(task, dict.fromkeys(GREATER_THAN_CIRCUIT, "published"))
