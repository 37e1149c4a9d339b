"""Prompts that need no file: sentence openings to continue, and arithmetic problems with their answers."""

import itertools
import random
from typing import Any

from sat.data_utils.samples import check_share, share_range

# The openings are each of these subjects in each of these templates.
_SUBJECTS = """The movie, My neighbour, This book, Our hotel, The ending, Her speech, The new phone, That restaurant,
His first album, The weather, Monday morning, The train ride, Their plan, The coffee, My old job, The second season,
This game, The lecture, Our landlord, The sequel, Dinner, The city, Customer service, The main actor, My laptop,
The concert, This update, The meeting, Her latest novel, The flight, Last night, The soup, Our team, The report,
My brother, The museum, This product, The script, High school, The traffic, His advice, The beach, Their response,
The director, My first week, The garden, This software, The exam, Our trip, The music, Winter, The doctor,
The apartment, His behaviour, The interview, This story, The party, My commute, The election, Her performance,
The pizza, Our teacher, The festival, This camera, The wedding, My weekend, The documentary, Their new song,
The hospital, Breakfast, The final match, This course, The waiter, Our manager, The painting, My car, The play,
That summer, The library, His explanation"""
_OPENINGS = ("{}", "{} was", "{} is", "{} seemed", "{} made me", "{} has been", "{}, to be honest,", "{} turned out")

# A problem is one of these, about two numbers of which the first is the larger.
_PROBLEMS = {
    "+": ("What is {} + {}?", "What do you get if you add {} and {}?"),
    "-": ("What is {} - {}?", "What is left if you start with {} and take away {}?"),
}
_NUMBERS = range(1, 25)


def openings(share: tuple[float, float]) -> list[dict[str, Any]]:
    """Return records of short, neutral sentence openings. A `share` holds whole subjects."""
    subjects = [subject.strip() for subject in _SUBJECTS.split(",")]
    chosen = [subjects[i] for i in share_range(check_share(share), len(subjects))]
    return [{"prompt": opening.format(subject)} for subject in chosen for opening in _OPENINGS]


def arithmetic(share: tuple[float, float]) -> list[dict[str, Any]]:
    """Return records with a `question` and its `answer`. A `share` holds whole pairs of numbers, in every wording."""
    pairs = list(itertools.combinations(reversed(_NUMBERS), 2))
    random.Random(0).shuffle(pairs)
    return [
        {"question": problem.format(a, b), "answer": str(a + b if sign == "+" else a - b)}
        for a, b in (pairs[i] for i in share_range(check_share(share), len(pairs)))
        for sign, problems in _PROBLEMS.items()
        for problem in problems
    ]


#: The sources of prompts that are generated, by name.
GENERATED = {"generated": openings, "generated:arithmetic": arithmetic}
