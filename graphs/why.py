"""The result of `why`, which shows as its report."""

import html
from dataclasses import dataclass

from graphs.schema.why import Findings
from graphs.wording.why import report


@dataclass(frozen=True)
class Why(Findings):
    """Get one from `Tracer.why`. It prints as the command's report. Positions index `token_ids`."""

    def __str__(self) -> str:
        return "\n".join(report(self))

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(str(self))}</pre>'
