"""The QK paper's three tasks as prompts with twins, and other text like them for dictionaries to train on.

Each task's first prompt is the paper's own. No training text has a question, or a word to turn into its
opposite, that a study asks about.
"""

import random
from collections.abc import Callable, Sequence
from itertools import permutations, product

Row = dict[str, object]
Encode = Callable[[str], list[int]]

LETTERS = "ABC"
# The right option stands first.
QUESTIONS = (
    ("In what year did World War II end?", "1945", "1776", "1865"),
    ("Which planet is nearest to the sun?", "Mercury", "Jupiter", "Saturn"),
    ("What do bees make?", "honey", "milk", "silk"),
    ("What is the capital of Italy?", "Rome", "Madrid", "Vienna"),
    ("Which animal has a trunk?", "elephant", "rabbit", "tiger"),
    ("Which metal is liquid?", "mercury", "copper", "iron"),
)
_TRAINING_QUESTIONS = """What is the capital of France?|Paris|Berlin|Lisbon
What is the capital of Japan?|Tokyo|Beijing|Cairo
What is the capital of Egypt?|Cairo|Athens|Paris
Which animal barks?|dog|horse|sheep
Which animal gives wool?|sheep|dog|duck
Which animal can fly?|eagle|horse|whale
What do cows drink?|water|oil|wine
What is wine made from?|grapes|wheat|beans
What is bread made from?|flour|grapes|sand
Which season is coldest?|winter|summer|spring
Which month comes after May?|June|March|October
Which day comes after Monday?|Tuesday|Friday|Sunday
How many legs has a spider?|eight|four|two
How many days has a week?|seven|five|ten
In what year did World War I begin?|1914|1812|1969
In what year did men land on the moon?|1969|1914|1492
In what year did Columbus reach America?|1492|1789|1066
Who wrote Hamlet?|Shakespeare|Dickens|Homer
Who found the theory of evolution?|Darwin|Newton|Einstein
Which language is spoken in Brazil?|Portuguese|German|Arabic
Which organ pumps blood?|heart|liver|brain
Which gas do we need to breathe?|oxygen|helium|methane
Which ocean is the largest?|Pacific|Atlantic|Arctic
What do we hear with?|ears|eyes|hands
Which tool drives a nail?|hammer|spoon|brush
What falls from clouds?|rain|sand|oil
Which of these is a fruit?|apple|carrot|onion
Which shape has three sides?|triangle|circle|square"""

# Each thing with its colour, and a colour that it does not have.
THINGS = (
    ("a banana", "yellow", "red"),
    ("grass", "green", "blue"),
    ("blood", "red", "green"),
    ("snow", "white", "yellow"),
    ("coal", "black", "white"),
    ("the sky", "blue", "green"),
)
# These play no part in finding the heads.
HELD_OUT_THINGS = (
    ("a lemon", "yellow", "blue"),
    ("a tomato", "red", "white"),
    ("milk", "white", "green"),
    ("a leaf", "green", "black"),
)

OPPOSITES = {
    "French": (
        'Le contraire de "{}" est "',
        "petit grand, chaud froid, bon mauvais, noir blanc, long court, riche pauvre, jour nuit, fort faible",
    ),
    "English": (
        'The opposite of "{}" is "',
        "small big, hot cold, good bad, black white, long short, rich poor, day night, strong weak",
    ),
}
# The first for each language asks for a word of like meaning, and is what the studies compare with.
OTHER_QUESTIONS = {
    "French": ('Un synonyme de "{}" est "', 'Le pluriel de "{}" est "', 'En anglais, "{}" se dit "'),
    "English": ('A synonym of "{}" is "', 'The plural of "{}" is "', 'In French, "{}" is "'),
}
_TRAINING_WORDS = {
    "French": "haut bas lourd plein vide jeune vieux rapide lent dur doux propre sale triste facile sec vrai "
    "faux ami maison chien livre ouvrir entrer monter avant beaucoup toujours guerre amour",
    "English": "high low heavy full empty young old fast slow hard soft clean dirty sad easy dry true false "
    "friend house dog book open enter rise before many always war love",
}


def chat(question: str, answer: str = "") -> str:
    """In SmolLM2's markup, with no system message."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"


def asked(question: str, options: tuple[str, ...]) -> str:
    listed = (f"({letter}) {option}" for letter, option in zip(LETTERS, options, strict=True))
    return chat("\n".join([question, *listed]), "Answer: (")


def arranged(options: list[str], place: int) -> tuple[str, ...]:
    """The options, with the right one at that place."""
    right, *wrong = options
    return (*wrong[:place], right, *wrong[place:])


def training_questions() -> list[tuple[str, ...]]:
    return [tuple(line.split("|")) for line in _TRAINING_QUESTIONS.splitlines()]


def multiple_choice(questions: Sequence[tuple[str, ...]] = QUESTIONS) -> list[Row]:
    """A twin has the right option under the next letter."""
    rows: list[Row] = []
    for i, (question, *options) in enumerate(questions):
        right = (i + 1) % len(LETTERS)
        moved = (right + 1) % len(LETTERS)
        rows.append(
            {
                "prompt": asked(question, arranged(options, right)),
                "counterfactual": asked(question, arranged(options, moved)),
                "target": LETTERS[right],
                "against": LETTERS[moved],
                "roles": {"option": options[0], "letter": f"\n({LETTERS[right]}"},
            }
        )
    return rows


def multiple_choice_text() -> list[str]:
    texts = []
    for question, *options in training_questions():
        texts += [asked(question, order) for order in permutations(options)]
    random.Random(0).shuffle(texts)
    return texts


def yes_or_no(statement: str) -> str:
    return chat(f"Answer with yes or no. {statement}?")


def concordance(things: Sequence[tuple[str, str, str]] = THINGS) -> list[Row]:
    """A twin names a colour that the thing does not have."""
    return [
        {
            "prompt": yes_or_no(f"The color of {thing} is {colour}"),
            "counterfactual": yes_or_no(f"The color of {thing} is {other}"),
            "target": "Yes",
            "against": "No",
            "roles": {"thing": thing, "colour": f"is {colour}"},
        }
        for thing, colour, other in things
    ]


def pairs_of(language: str) -> list[list[str]]:
    return [pair.split() for pair in OPPOSITES[language][1].split(", ")]


def opposites(language: str, encode: Encode) -> list[Row]:
    """A twin asks about another word of as many tokens. An answer is known by its first token."""
    template = OPPOSITES[language][0]
    pairs = pairs_of(language)
    rows: list[Row] = []
    for i, (word, opposite) in enumerate(pairs):
        others = pairs[i + 1 :] + pairs[:i]
        twins = (
            pair
            for pair in others + [pair[::-1] for pair in others]
            if len(encode(pair[0])) == len(encode(word))
        )
        if (twin := next(twins, None)) is not None:
            texts = {"prompt": template.format(word), "counterfactual": template.format(twin[0])}
            answers = {"target": encode(opposite)[0], "against": encode(twin[1])[0]}
            rows.append({**texts, **answers, "roles": {"word": f'"{word}'}})
    return rows


def opposites_text() -> list[str]:
    """Questions about words, each left open. Two in five ask for an opposite."""
    texts = []
    for language, words in _TRAINING_WORDS.items():
        templates = [OPPOSITES[language][0]] * 2 + list(OTHER_QUESTIONS[language])
        texts += [template.format(word) for template, word in product(templates, words.split())]
    random.Random(0).shuffle(texts)
    return [f"<|im_start|>{text}" for text in texts]
