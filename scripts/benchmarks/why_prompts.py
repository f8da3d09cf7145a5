"""48 prompts of 16 kinds, each with the twin that a researcher might write. `why` is never shown the twins.

A twin is given as a change to its prompt, and has as many tokens in each of the benchmark's models.
`why` was developed on the first eight kinds. The others were first run when its method was fixed.
"""

from typing import NamedTuple


class Case(NamedTuple):
    kind: str
    prompt: str
    twin: str
    name: str


# Each text has its changes in braces: the prompt's words, a bar, and the twin's.
DEVELOPED_ON = {
    "indirect objects": [
        "When Mary and John went to the store, {John|Mary} gave a drink to",
        "After Tom and Anna left the office, {Tom|Paul} handed the keys to",
        "While David and Sarah were cooking dinner, {Sarah|David} passed the salt to",
    ],
    "repeats": [
        "I always loved visiting Aunt {Sally|Helen}. Whenever I was feeling sad, Aunt",
        "The password is purple {tiger|window}. I repeat, the password is purple",
        "We hired Professor {Green|Baker} last year. Students really like Professor",
    ],
    "pronouns": [
        "So {Mary|David} is a really great friend, isn't",
        "The {king|queen} was tired after the long journey, so",
        "Yesterday my {sister|brother} went to the doctor because",
    ],
    "facts": [
        "The capital of {Japan|France} is the city of",
        "People who live in {Germany|Italy} usually speak",
        "Michael {Jordan|Owen} is famous for playing the sport of",
    ],
    "successors": [
        "If today is {Monday|Thursday}, then tomorrow is",
        "The shop closed in {March|August} and opened again one month later, in",
        "He counted them slowly: {two, three, four|five, six, seven},",
    ],
    "brackets": [
        "She opened the box{ (the|, the} red one from the attic",
        "The results were poor{ (see|, see} the appendix for details",
        'He turned around and said{ "I|: I} will never come back here again.',
    ],
    "code": [
        "for {item|name} in values:\n    print(",
        "import {math|time}\nx = 3\ny =",
        "def add(a, {b|c}):\n    return a +",
    ],
    "running text": [
        "It was raining heavily when she left the house, so she {opened|called} her",
        "The committee has not yet decided {whether|how} the plan should go ahead or",
        "The new law affects not {only|even} large companies,",
    ],
}
HELD_OUT = {
    "agreement": [
        "The {keys|key} to the old wooden cabinet",
        "I think that the {author|authors} of these popular books",
        "The {boys|boy} who lived near the station hurt",
    ],
    "acronyms": [
        "She works for the {National|Federal} Security Agency (",
        "They met at the World {Health|Trade} Organization (W",
        "He was made the Chief {Financial|Technology} Officer (C",
    ],
    "comparisons": [
        "The war lasted from the year 17{32|81} to the year 17",
        "An elephant is {bigger|smaller} than a mouse, so a mouse is",
        "The price {rose|fell} from 50 dollars to",
    ],
    "opposites": [
        "The opposite of {hot|big} is",
        "good : bad, fast : slow, {high|rich} :",
        "The water was not {clean|warm} at all. In fact it was very",
    ],
    "binding": [
        "Anna has a {dog|horse} and Peter has a cat. Anna likes to feed her",
        "The car is {red|green} and the house is blue. The color of the car is",
        "Tom lives in {Paris|Rome}. Bob lives in London. Tom lives in",
    ],
    "other languages": [
        "English: house, French: maison. English: {water|cat}, French:",
        "Ich wohne in {Berlin|Paris} und ich arbeite auch in",
        "Le chat est {noir|gris} et le chien est aussi",
    ],
    "lists": [
        "Choose one: ({a|1}) apples, (",
        "She bought {milk, bread|pens, paper}, and",
        "The {first|second} reason is cost. The",
    ],
    "negation": [
        "She could {neither|either} read the letter",
        "He {did|could} not go to the party, and neither",
        "You {have|had} never been to Spain before,",
    ],
}


def _side(text: str, side: int) -> str:
    before, rest = text.split("{", 1)
    choices, after = rest.split("}", 1)
    return before + choices.split("|")[side] + after


def cases(kinds: dict[str, list[str]]) -> list[Case]:
    return [
        Case(kind, _side(text, 0), _side(text, 1), f"{kind.replace(' ', '-')}-{number}")
        for kind, texts in kinds.items()
        for number, text in enumerate(texts, 1)
    ]
