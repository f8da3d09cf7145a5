"""What a steering sweep edited, in words."""

from graphs.schema.sweeps import AppliedEdit, Sweep
from graphs.wording.labels import described


def edit_in_words(edit: AppliedEdit) -> str:
    if edit.side == "output":
        return f"Scaling the output of head {edit.node}" + (
            f" to {edit.value:g} at scale 0" if edit.value else ""
        )
    if edit.kind is None:
        return f"Setting the {edit.side} of head {edit.node} to the twin's at scale 0"
    what = described(edit.node, edit.label, edit.kind)
    where = (
        "in the residual stream"
        if edit.side == "residual"
        else f"on the {edit.side} side of {', '.join(edit.heads)}"
    )
    action = {
        "scale": f"Scaling {what}" + (f" to {edit.value:g} times at scale 0" if edit.value else ""),
        "set": f"Setting {what} to {edit.value:.3g} at scale 0",
        "twin": f"Setting {what} to the twin's at scale 0",
        "add": f"Adding {edit.value:.3g} at scale 0 to {what}",
    }[edit.mode]
    followed = (
        f" (followed from {edit.counterpart_of}, cosine {edit.cosine:.2f})" if edit.counterpart_of else ""
    )
    return f"{action} {where}{followed}"


def edits_in_words(sweep: Sweep) -> str:
    """As a title, with the first edit alone."""
    first, *others = sweep.edits
    more = f", and {len(others):,} more edit{'s' * (len(others) > 1)}" * bool(others)
    return edit_in_words(first) + more + ", with other heads frozen" * sweep.freeze_others
