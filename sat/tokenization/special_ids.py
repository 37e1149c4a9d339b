"""The special tokens that a tokenizer puts around a text, for code that has to add them by itself."""

from typing import Any


class SpecialIds:
    """The ids before a text and after it, such as BERT's [CLS] and [SEP]. `backend` is a `tokenizers.Tokenizer`."""

    def __init__(self, backend: Any) -> None:
        probe = backend.encode("a")
        from_text = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.prefix_ids: list[int] = probe.ids[: from_text[0]] if from_text else []
        self.suffix_ids: list[int] = probe.ids[from_text[-1] + 1 :] if from_text else []

    def with_prefix(self, ids: list[int]) -> list[int]:
        """Put the start tokens before a text's ids, unless it has them, as text from most chat templates does."""
        return ids if ids[: len(self.prefix_ids)] == self.prefix_ids else self.prefix_ids + ids
