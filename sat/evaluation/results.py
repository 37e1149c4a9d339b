"""The results of an evaluation. Each carries the method and the counts that make its figure comparable with others."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.data_utils.samples import counted
from sat.errors import printable


@dataclass(frozen=True, kw_only=True)
class Result:
    """The base class of evaluation results. `str(result)` is what `sat eval` prints."""

    metric: ClassVar[str]
    #: How the file was read, if there was one.
    reading: str | None = None
    #: Whether `limit` left some of the data out.
    partial: bool

    @property
    def method(self) -> str:
        """One line that says how the figure was computed."""
        raise NotImplementedError

    def as_dict(self) -> dict[str, Any]:
        """Return the metric, the method and every field, as `sat eval --json` prints them."""
        return {"metric": self.metric, "method": self.method, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        tally = self._counted()
        if self.partial:
            tally += "; the limit left out the rest"
        lines = {"metric": self.metric, "reading": self.reading, "method": self.method, "counted": tally}
        lines |= self._figures()
        return printable("\n".join(f"{name:<12}{text}" for name, text in lines.items() if text))

    def _counted(self) -> str:
        raise NotImplementedError

    def _figures(self) -> dict[str, str]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PerplexityResult(Result):
    """A language model's perplexity, with the windows and the token counts behind it."""

    metric = "perplexity"
    perplexity: float
    #: The mean cross-entropy of the scored tokens, in nats.
    loss: float
    scored_tokens: int
    #: The total length of the documents that were scored, in full or in part.
    tokens: int
    documents: int
    windows: int
    window: int
    stride: int

    @property
    def method(self) -> str:
        return f"exp of the mean loss per token; window {self.window}, stride {self.stride}; each document on its own"

    def _counted(self) -> str:
        where = f"{counted(self.windows, 'window')} of {counted(self.documents, 'document')}"
        return f"{self.scored_tokens:,} of {self.tokens:,} tokens scored, in {where}"

    def _figures(self) -> dict[str, str]:
        return {"loss": f"{self.loss:.4f}", "perplexity": f"{self.perplexity:.2f}"}


@dataclass(frozen=True, kw_only=True)
class LambadaResult(Result):
    """A language model's accuracy on the last words of passages, and its perplexity per last word."""

    metric = "lambada"
    accuracy: float
    perplexity: float
    correct: int
    passages: int
    #: The number of passages whose start was dropped to fit the window.
    truncated: int
    window: int

    @property
    def method(self) -> str:
        return "right if every token of the last word is the first choice; perplexity per last word"

    def _counted(self) -> str:
        cut = f"; {self.truncated:,} cut to the last {self.window} tokens" if self.truncated else ""
        return f"{self.correct:,} of {counted(self.passages, 'passage')} right{cut}"

    def _figures(self) -> dict[str, str]:
        return {"accuracy": f"{self.accuracy:.4f}", "perplexity": f"{self.perplexity:.2f}"}


@dataclass(frozen=True, kw_only=True)
class AccuracyResult(Result):
    """A classifier's accuracy: `correct` of `samples` were given their labelled class."""

    metric = "accuracy"
    accuracy: float
    correct: int
    samples: int

    @property
    def method(self) -> str:
        return "right if the label's class has the highest score"

    def _counted(self) -> str:
        return f"{self.correct:,} of {counted(self.samples, 'sample')} right"

    def _figures(self) -> dict[str, str]:
        return {"accuracy": f"{self.accuracy:.4f}"}
