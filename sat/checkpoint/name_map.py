"""One table that turns Hugging Face's tensor names and layouts into ours, and back."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sat.checkpoint.source import LazyTensor, TensorSource


@dataclass(frozen=True)
class Rename:
    """The same tensor under the name `theirs`."""

    theirs: str

    def to_ours(self, tensor: LazyTensor) -> LazyTensor:
        return tensor

    def to_theirs(self, tensor: LazyTensor) -> LazyTensor:
        return tensor


class Transpose(Rename):
    """A weight stored as [in, out]. A bias under the same rule stays as it is."""

    def to_ours(self, tensor: LazyTensor) -> LazyTensor:
        return tensor.transposed()

    def to_theirs(self, tensor: LazyTensor) -> LazyTensor:
        return tensor.transposed()


@dataclass(frozen=True)
class Rule:
    """In both names `{i}` stands for a layer's number, and `{p}` for weight or bias."""

    ours: str
    operation: Rename


@dataclass(frozen=True)
class NameMap:
    rules: Sequence[Rule]
    #: What a checkpoint of the bare backbone leaves off its names.
    prefix: str = ""
    #: Their tensors that hold no weights, such as stored causal masks.
    ignored: Sequence[str] = ()

    def to_ours(self, tensors: TensorSource) -> dict[str, LazyTensor]:
        """A name that no rule covers is kept, so that the loader reports it."""
        result: dict[str, LazyTensor] = {}
        for name, tensor in tensors.items():
            spellings = [name] if self.prefix + name in tensors else [name, self.prefix + name]
            if any(_match(pattern, spelling) is not None for pattern in self.ignored for spelling in spellings):
                continue
            matches = ((rule, _match(rule.operation.theirs, spelling)) for rule in self.rules for spelling in spellings)
            rule, slots = next(((rule, slots) for rule, slots in matches if slots is not None), (None, {}))
            if rule is None:
                result[name] = tensor
            else:
                result[rule.ours.format(**slots)] = rule.operation.to_ours(tensor)
        return result

    def to_theirs(self, tensors: TensorSource) -> tuple[dict[str, LazyTensor], list[str]]:
        """Their tensors, and those of our names that no rule covers."""
        result, uncovered = {}, []
        for name, tensor in tensors.items():
            found = self.rule_for(name)
            if found is None:
                uncovered.append(name)
            else:
                result[found[1]] = found[0].to_theirs(tensor)
        return result, uncovered

    def their_name(self, ours: str) -> str | None:
        found = self.rule_for(ours)
        return found[1] if found else None

    def rule_for(self, ours: str) -> tuple[Rename, str] | None:
        for rule in self.rules:
            if (slots := _match(rule.ours, ours)) is not None:
                return rule.operation, rule.operation.theirs.format(**slots)
        return None


def _match(pattern: str, name: str) -> dict[str, str] | None:
    match = _compiled(pattern).fullmatch(name)
    return match.groupdict() if match else None


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\{i\}", r"(?P<i>\d+)").replace(r"\{p\}", "(?P<p>weight|bias)"))
