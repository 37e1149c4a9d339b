"""Documents of token ids that lie end to end in a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sat.data_utils.samples import counted, position_in
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.mapped import Mapped


class Documents(ABC):
    """`len(docs)` documents, of which `docs[i]` is a read-only 1-D array of ids."""

    #: The file that the user knows, which need not be the one that holds `tokens`.
    path: Path
    tokens: Mapped
    #: A number for each token: whether it is trained on or, in a pair of texts, which of them it belongs to.
    marks: Mapped | None = None
    #: What the file adds to each id.
    shift = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def edges(self, start: int, stop: int) -> np.ndarray:
        """Where in `tokens` each document from `start` to `stop` begins, and then where the last one ends."""

    @abstractmethod
    def digest(self, cache: Cache) -> str:
        """Of the content."""

    def place(self, index: int) -> str:
        """A document's file and place in it, for a message."""
        return f"{self.path}, document {index} (counting from 0)"

    def __getitem__(self, index: int) -> np.ndarray:
        index = position_in(len(self), index)
        start, stop = self.edges(index, index + 1)
        ids: np.ndarray = self.tokens[start:stop]
        return ids - self.shift if self.shift else ids

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'document')} in {self.path}>"
