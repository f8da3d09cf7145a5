"""The prompts that benchmarks and case studies share: one of induction, and three published tasks with twins.

The tasks are made from templates, and each of their words is one token of GPT-2.
"""

import random

Row = dict[str, object]

GPT2 = "openai-community/gpt2"
SALLY = "I always loved visiting Aunt Sally. Whenever I was feeling sad, Aunt"

# Of GPT-2 small, by Wang et al. (2022) and by Hanna et al. (2023).
INDIRECT_OBJECT_HEADS = {
    "name mover": "9.9 9.6 10.0",
    "backup name mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "negative name mover": "10.7 11.10",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}
INDIRECT_OBJECT_CIRCUIT = {
    head: name for name, heads in INDIRECT_OBJECT_HEADS.items() for head in heads.split()
}
GREATER_THAN_CIRCUIT = ["5.1", "5.5", "6.9", "7.10", "8.8", "8.11", "9.1"]

TEMPLATES = (
    "When {} and {} went to the store, {} gave a drink to",
    "After {} and {} left the office, {} handed the keys to",
    "While {} and {} were working in the garden, {} passed a shovel to",
    "Then, {} and {} had a long argument, and afterwards {} said to",
    "Friends {} and {} found a ring at the station. {} gave it to",
)
NAMES = "Mary John Alice Tom Sarah David Laura James Emma Paul Anna Mark Kate Peter Rachel Adam Lisa Kevin"
_EVENTS = "war reign project siege journey strike treaty drought voyage dispute"
_SUBJECTS = "boy girl teacher doctor farmer author pilot officer student driver"
_OBJECTS = "car house table door window tree truck desk"


def indirect_object(n: int = 200, flipped: bool = False) -> list[Row]:
    """A twin has three other names, so that nothing in it says which is wanted, or repeats the other one."""
    generator = random.Random(0)
    rows: list[Row] = []
    for i in range(n):
        wanted, subject, *others = generator.sample(NAMES.split(), 5)
        pair = (wanted, subject) if i % 2 else (subject, wanted)
        template = TEMPLATES[i % len(TEMPLATES)]
        others = [*pair, wanted] if flipped else others
        texts = {"prompt": template.format(*pair, subject), "counterfactual": template.format(*others)}
        roles = {"object": wanted, "subject": [subject, 1], "repeat": [subject, 2]}
        rows.append({**texts, "target": f" {wanted}", "against": f" {subject}", "roles": roles})
    return rows


def greater_than(n: int = 100) -> list[Row]:
    """A twin starts in the year 01, after which every year is right."""
    generator = random.Random(0)
    years = [f"{year:02}" for year in range(100)]
    rows: list[Row] = []
    for _ in range(n):
        event = generator.choice(_EVENTS.split())
        century = generator.randint(11, 15)
        year = generator.choice(
            [year for year in range(11, 99) if year % 10]
        )  # a round year may be one token
        prompt, twin = (
            f"The {event} lasted from the year {century}{start:02} to the year {century}"
            for start in (year, 1)
        )
        sets = {"target": years[year + 1 :], "against": years[: year + 1]}
        rows.append({"prompt": prompt, "counterfactual": twin, **sets, "roles": {"year": f"{century}{year}"}})
    return rows


def agreement(n: int = 200) -> list[Row]:
    """A twin's subject has the other number."""
    generator = random.Random(0)
    rows: list[Row] = []
    for i in range(n):
        subject = generator.choice(_SUBJECTS.split())
        rest = f"{generator.choice(['near', 'behind', 'beside'])} the {generator.choice(_OBJECTS.split())}"
        rest += generator.choice(["", "s"])
        verbs = generator.choice([(" is", " are"), (" has", " have"), (" does", " do")])
        (prompt, target), (twin, against) = [
            (f"The {subject}{s} {rest}", verb) for s, verb in zip(("", "s"), verbs, strict=True)
        ][:: (-1) ** i]
        rows.append(
            {
                "prompt": prompt,
                "counterfactual": twin,
                "target": target,
                "against": against,
                "roles": {"subject": 2},
            }
        )
    return rows
