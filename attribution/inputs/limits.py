"""The most that one call takes. docs/reference/limits.md lists them. Nothing here imports torch."""

PROMPT_CHARACTERS = 1_000_000
PROMPT_MEGABYTES = 5  # of its file, which holds that many characters in any encoding
PROMPTS = 1_000_000  # in a list, and lines in a file
TARGETS = 100_000
STEPS = 1_000  # of integrated gradients
LEADING_HEADS = 50  # that a task gives an account of
SIZES = 1_000  # on its faithfulness curve
LAYERS = 1_000  # that are named for training
EDITS = 1_000
SCALES = 10_000
CONTROLS = 1_000
STEERED_RUNS = 200_000  # scales x (1 + controls)


def check_limit(n: int, most: int, what: str) -> None:
    if n > most:
        raise ValueError(f"there are more than {most:,} {what}, which is the limit: give fewer")


def check_prompt_length(n_characters: int) -> None:
    if n_characters > PROMPT_CHARACTERS:
        raise ValueError(
            f"the prompt has more than {PROMPT_CHARACTERS:,} characters, which is the limit: shorten it"
        )


def check_sweep(n_scales: int, n_controls: int) -> None:
    check_limit(n_scales, SCALES, "scales")
    check_limit(n_controls, CONTROLS, "controls")
    check_limit(n_scales * (1 + n_controls), STEERED_RUNS, "steered runs, of scales times controls")
