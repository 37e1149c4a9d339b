"""Reads the fields by which a data set says that a message or a record is not to be learnt, such as `weight: 0`."""

from sat.errors import InputError, listing
from sat.tokenization.messages import Message

#: The fields by which tools say whether a message is learnt, each with the value that means that it is.
_MARKS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("masked", "mask"), False),
}
_PARTIAL_MARKS = ("train_detail", "training_detail")
_SPELLED_MARKS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


def split_mark(message: Message, index: int) -> tuple[Message, bool]:
    """Return a message without its marks for training, and whether it is learnt."""
    what, is_answer = f"message {index}", message["role"] == "assistant"
    for name in _PARTIAL_MARKS:
        if message.get(name):
            raise InputError(f"{what} has {name!r}, but a message is learnt whole or not at all. Use 'weight' 0 or 1.")
    marks = {name: mark_value(name, message[name], what) == _MARKS[name] for name in message if name in _MARKS}
    if len(set(marks.values())) > 1:
        raise InputError(f"{what} has marks that disagree: {listing(marks)}. Keep one.")
    if any(marks.values()) and not is_answer:
        raise InputError(
            f"{what} is marked to be learnt, by {listing(marks)}, but its role is {message['role']!r}. Only the "
            "assistant's messages can be. Remove the mark."
        )
    return {name: value for name, value in message.items() if name not in _MARKS}, is_answer and all(marks.values())


def mark_value(name: str, value: object, what: str) -> bool:
    """Return the 0 or 1 in the field `name` as a bool. A table's cell spells it as text, and an empty one means 1."""
    if isinstance(value, str):
        value = _SPELLED_MARKS.get(value.strip().lower() or "1", value)
    if value not in (0, 1):
        raise InputError(f"{name!r} of {what} is {value!r:.40}. Use 1 or 0: an answer is learnt in full or not at all.")
    return bool(value)
