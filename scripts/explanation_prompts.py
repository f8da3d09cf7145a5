"""The prompts of benchmark_explanations.py. None played a part in training dictionaries or in tuning them."""

# Each ends on a token that came once before, so that an induction head looks at the token after that.
REPEATS = {
    "names": (
        "The award went to Professor Hammond. After the dinner we all thanked Professor",
        "Our ship was led by Captain Reyes, and nobody on board trusted Captain",
        "She hired Detective Novak in June. By August she had fired Detective",
        "They interviewed Olivia Chandler on Monday, and the next day they called Olivia",
        "The letter was signed by Bishop Keller, but it was not written by Bishop",
        "We met Coach Dawson at the gym. Everyone on the team likes Coach",
    ),
    "common words": (
        "He painted a purple ladder, and later he sold the purple",
        "The shop sells frozen mushrooms, but I never buy frozen",
        "They found a wooden helmet in the cave. The museum now has the wooden",
        "My password is lemon carpet. Please do not forget it: lemon",
        "The band is called Silent Harbor, and tonight we are going to see Silent",
        "She ordered spicy noodles for lunch, because she always orders spicy",
    ),
    "numbers": (
        "The code for the door is 47 83. I repeat, the code is 47",
        "Please go to gate 62 tomorrow. Your flight leaves from gate",
        "We are staying in room 318, so send the bags up to room",
        "The winning numbers were 19 74 and the ticket in my hand said 19",
        "Take bus 91 to the station, and then come home again on bus",
        "The answer is on page 256 of the manual. Open it at page",
    ),
    "code": (
        "import numpy as onp\nimport os\n# we always import numpy as",
        "for widget in toolbox: print(name)\nfor widget in",
        "let total_price = 0; console.log(total_",
        "def parse_header(line): pass\nresult = parse_",
        "SELECT salary FROM staff; SELECT age FROM",
        "config.timeout = 30\nprint(config.",
    ),
}

# Each prompt, with the next token that is explained and the token that it is set against, if any.
OTHERS = {
    "indirect objects": (
        ("After Laura and Kevin left the office, Kevin handed the keys to", " Laura", " Kevin"),
        ("When Brian and Emma got to the park, Brian threw the ball to", " Emma", " Brian"),
        ("While Nancy and Victor were cooking, Nancy passed the salt to", " Victor", " Nancy"),
        ("Then Oscar and Helen went to the library, and Helen lent a book to", " Oscar", " Helen"),
        ("As Rachel and Simon walked home, Simon offered his coat to", " Rachel", " Simon"),
        ("Once Derek and Julia reached the hotel, Derek gave the map to", " Julia", " Derek"),
    ),
    "greater-than": (
        ("The siege lasted from the year 1643 to the year 16", "44", "42"),
        ("The famine lasted from the year 1561 to the year 15", "62", "60"),
        ("The dynasty lasted from the year 1327 to the year 13", "28", "26"),
        ("The voyage lasted from the year 1768 to the year 17", "69", "67"),
        ("The feud lasted from the year 1452 to the year 14", "53", "51"),
        ("The truce lasted from the year 1236 to the year 12", "37", "35"),
    ),
    "agreement": (
        ("The pilots near the old hangar", " are", " is"),
        ("The painting behind the heavy curtains", " is", " are"),
        ("The farmers who own the tractor", " have", " has"),
        ("The bridge over the two rivers", " was", " were"),
        ("The letters from my youngest cousin", " were", " was"),
        ("The teacher of the noisy children", " has", " have"),
    ),
    "plain facts": (
        ("The Colosseum is in the city of", " Rome", None),
        ("The official language of Brazil is", " Portuguese", None),
        ("Serena Williams is famous for playing", " tennis", None),
        ("The PlayStation is made by", " Sony", None),
        ("Moscow is the capital of", " Russia", None),
        ("The day after Wednesday is", " Thursday", None),
    ),
}
