"""Seeded prompts of any length, put together from the sentences of an example file."""

import random
import re
from pathlib import Path

_PROSE = Path(__file__).parents[2] / "examples/data/prose.txt"
_SENTENCES = re.split(r"(?<=\.)\s+", _PROSE.read_text("utf-8").strip())
_SUBJECTS = ("a river", "a baker", "an old bridge", "a market", "a night train", "a library", "a storm", "a farmer")


def passage(generator: random.Random, words: int) -> str:
    """Return sentences in a random order, cut to this many words."""
    found: list[str] = []
    while len(found) < words:
        found += generator.choice(_SENTENCES).split()
    return " ".join(found[:words])


def story_chat(generator: random.Random, words: int) -> list[dict[str, str]]:
    """Return a chat that asks for a long answer, after a passage of this many words.

    Its system message starts with a random number, so that a cache of prompts finds next to nothing to reuse.
    """
    system = f"{generator.randrange(10**5, 10**6)} is your number. You are a storyteller."
    question = f"{passage(generator, words)}\n\nNow write a long story about {generator.choice(_SUBJECTS)}."
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]
