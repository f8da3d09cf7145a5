"""The layouts in which other projects publish their tasks, as rows with our columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from attribution.inputs.targets import parsed
from dictionaries.tables import Row, column_name

PROMPT_COLUMNS = ("prompt", "text", "token_ids", "messages")
# Each by its column of prompts. An empty name is for a column that is passed over in silence.
LAYOUTS = {
    "clean": {  # auto-circuit and EAP-IG
        "clean": "prompt",
        "corrupt": "counterfactual",
        "corrupted": "counterfactual",
        "answers": "target",
        "wrong_answers": "against",
    },
    "clean_prefix": {  # feature-circuits
        "clean_prefix": "prompt",
        "patch_prefix": "counterfactual",
        "clean_answer": "target",
        "patch_answer": "against",
        "case": "",
    },
}
# EAP-IG's token ids. They count only in pairs, because its greater-than task has a year as `correct_idx`.
_ID_COLUMNS = (
    ("correct_idx", "incorrect_idx"),
    ("clean_answer_idx", "corrupted_answer_idx"),
    ("answers_idx", "corrupted_answers_idx"),
    ("country_idx", "corrupted_country_idx"),
)


def in_our_columns(row: Row, twin_column: str | None) -> Row:
    """`twin_column` names the column of twins, and an empty name says that none is wanted."""
    columns = [column_name(name) for name, _ in row.cells]
    ours = {"twin": "counterfactual", "counterfactual": "counterfactual"}
    if not any(name in PROMPT_COLUMNS for name in columns):
        ours |= next((names for column, names in LAYOUTS.items() if column in columns), {})
    for right, wrong in _ID_COLUMNS:
        if right in columns and wrong in columns:
            ours |= {right: "target_id", wrong: "against_id"}
    twins = [name for name in columns if name.endswith("_counterfactual")]  # MIB has several
    if twin_column is None and len(twins) == 1 and "counterfactual" not in map(ours.get, columns):
        twin_column = twins[0]
    if twin_column is not None:
        twins += [name for name, meaning in ours.items() if meaning == "counterfactual"]
        ours |= dict.fromkeys(twins, "") | {column_name(twin_column): "counterfactual"} | {"": ""}
    elif twins and "counterfactual" not in map(ours.get, columns):
        raise ValueError(f"the rows have the twins {', '.join(twins)}: name one (--twin-column)")
    row = replace(row, cells=[(ours.get(column_name(name), name), value) for name, value in row.cells])
    try:
        return _with_nested_twin(row)
    except (LookupError, OverflowError, TypeError, ValueError):
        return replace(row, problem="its twin is a record, but not with a prompt and answers as MIB's are")


def _with_nested_twin(row: Row) -> Row:
    """In MIB a twin is a record like the row itself, and each has its own answer."""
    record = {name: value for name, value in row.cells if value is not None}
    twin = record.get("counterfactual")
    if row.is_text and str(twin).startswith("{") and ("choices" in record or "label" in record):
        twin, record["choices"] = parsed(str(twin)), parsed(record.get("choices", "null"))
    if not isinstance(twin, Mapping):
        return row
    found = {"counterfactual": twin["prompt"]}
    if not row.filled("target|target_id|weights"):
        choices = record.get("choices")
        if choices is None or isinstance(choices, Mapping):
            found |= {"target": _answer(record), "against": _answer(twin)}
        else:  # the indirect object: two names, of which the twin may have neither
            names = [f" {name}" for name in choices]
            found |= {"target": names.pop(int(record["answerKey"])), "against": names}
    used = (*found, "choices", "answerKey", "label", "metadata", "template")
    return replace(row, cells=[*(cell for cell in row.cells if cell[0] not in used), *found.items()])


def _answer(record: Mapping[str, Any]) -> list[str]:
    """The letter of a multiple choice, or the result of a sum."""
    choices = record.get("choices")
    return [str(record["label"] if choices is None else choices["label"][int(record["answerKey"])])]
