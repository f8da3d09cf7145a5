"""The text that token features are calibrated on when there is no corpus.

Saved graphs are reloaded with the token features that it gives, so it must never change.
"""

SENTENCES = (
    "The council voted on Tuesday to keep the old library open for another two years.",
    "I didn't think much of it at first, but after a week I was using it every day.",
    "In 1984 the company moved to Chicago, where it built a second factory.",
    '"We have to be careful," she said. "Nobody knows how deep the water is."',
    "To install the update, open the settings menu and choose your device from the list.",
    "Prices rose by 3.5 percent in March, according to figures that were released last night.\n",
    "He scored twice in the second half, and the home team won its fourth game of the season.",
    "What would you do if you had a whole summer with nothing to worry about?",
    "These cells (which are found mainly in the liver) break down fat and store the energy.",
    "Mix the flour with a little salt, add the eggs, and leave it to rest for 20 minutes.",
    "Police said that a man was taken to hospital after the crash near the bridge.\n",
    "Her first novel tells the story of a family that leaves Ireland during the war.",
    "If the function returns an error, the file is closed and no data is written.",
    "There are many reasons why people move to large cities, and work is only one of them.",
    "Thanks for reading! Let us know what you think in the comments below.\n",
    "The President is expected to meet with leaders from Europe and Japan next month.",
    "It was already dark when they reached the village, so Peter knocked on the nearest door.",
    "A new study suggests that children who sleep well do better at school.",
    "The album has twelve songs, most of which were recorded live in London.",
    "You can also pay by card, though some small shops will only take cash.\n",
    "Under the law, a court may order the owner to repair or replace the goods.",
    "My brother and I used to spend hours playing this game when we were kids.",
    "The river flows north through the mountains before it turns toward the sea.",
    "Step 2: check that all of the parts are in the box, then read the instructions.",
)
