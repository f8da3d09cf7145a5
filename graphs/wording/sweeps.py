"""What a steering sweep edited, in words."""

from graphs.schema.sweeps import AppliedEdit, Sweep
from graphs.wording.numbers import some

_NAMED = 3
_VERBS = {"scale": "Scaling", "set": "Setting", "add": "Adding to", "twin": "Taking from the twin"}


def edits_in_words(sweep: Sweep) -> str:
    def named(edit: AppliedEdit) -> str:
        is_whole = edit.mode == "twin" or (edit.mode == "scale" and not edit.value)
        return f"{edit.node}{'' if is_whole else f'={edit.value:.3g} at scale 0'} ({edit.label})"

    what = some(list(map(named, sweep.edits)), _NAMED)
    where = " and ".join(dict.fromkeys(edit.side for edit in sweep.edits))
    if where not in ("residual", "output"):
        where += f" of {some(sweep.heads, _NAMED)}"
    frozen = ", with other heads frozen" * sweep.freeze_others
    verb, *others = {_VERBS[edit.mode] for edit in sweep.edits}
    return f"{'Editing' if others else verb} {what} in the {where}{frozen}"
