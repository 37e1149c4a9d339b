"""Sample responses, before and after, as a Markdown table."""

import re
from typing import Any

from sat.rlhf.experience import Experience

_HEADING = "| Prompt | Before | Reward | After | Reward |\n|---|---|---|---|---|\n"


def samples_table(before: Experience, after: Experience, step: int) -> str:
    rows = [
        f"| {_cell(prompt)} | {_cell(old)} | {first:.2f} | {_cell(new)} | {last:.2f} |\n"
        for prompt, old, first, new, last in zip(
            after.prompts, before.texts, before["score"].tolist(), after.texts, after["score"].tolist(), strict=True
        )
    ]
    return (
        f"The reference, and the policy after round {step}, with the same random numbers.\n\n{_HEADING}{''.join(rows)}"
    )


def _cell(content: Any) -> str:
    """Whatever a model writes stays text, in a browser and on a terminal."""
    text = (
        content
        if isinstance(content, str)
        else " ".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in content)
    )
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.strip())
    return re.sub(r"[\\`*_\[\]<>&|~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
