"""What an evaluation measured, with the method and the counts that make a figure comparable."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.data_utils.samples import counted


@dataclass(frozen=True, kw_only=True)
class Result:
    metric: ClassVar[str]
    #: How the file was read, if there was one.
    reading: str | None = None
    #: Whether `limit` left some of the data out.
    partial: bool

    @property
    def method(self) -> str:
        raise NotImplementedError

    def as_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "method": self.method, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        tally = self._counted() + ("; the limit left out the rest" if self.partial else "")
        lines = {"metric": self.metric, "reading": self.reading, "method": self.method, "counted": tally}
        return "\n".join(f"{name:<12}{text}" for name, text in (lines | self._figures()).items() if text)

    def _counted(self) -> str:
        raise NotImplementedError

    def _figures(self) -> dict[str, str]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PerplexityResult(Result):
    metric = "perplexity"
    perplexity: float
    #: The mean over the scored tokens, in nats.
    loss: float
    scored_tokens: int
    #: The tokens of the documents that were reached.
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
    metric = "lambada"
    accuracy: float
    perplexity: float
    correct: int
    passages: int
    #: Passages that lost their start to the window.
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
