"""What a model took from its checkpoint, what it left there, and what it has besides."""

import re
from collections.abc import Iterable

from torch import nn

from sat.errors import listing
from sat.model.ownership import plain_path
from sat.model.pretrained.weights import Match, live_tensors
from sat.model.provenance import Origin


def origin_of(model: nn.Module, match: Match, prefix: str) -> Origin:
    stored = match.stored.shards[0]
    loaded = {plain_path(name) for name in live_tensors(model).keys() - set(match.missing)}
    unused = [key for key in stored if not key.startswith(prefix) or key in match.unexpected]
    return Origin(match.stored.place, frozenset(loaded), _in_short(unused, stored.keys() - set(unused)))


def describe_origin(model: nn.Module, origin: Origin) -> list[str]:
    names = list(dict.fromkeys(map(plain_path, live_tensors(model))))
    new, loaded = ([name for name in names if (name in origin.loaded) == wanted] for wanted in (False, True))
    parts = {"Not loaded": origin.unused, "New": _in_short(new, loaded)}
    return [
        f"Loaded {len(loaded)} tensors from {origin.place}: {listing(_in_short(loaded, ()), 6)}. "
        + " ".join(f"{label}: {listing(keys, 6) or 'nothing'}." for label, keys in parts.items())
    ]


def _in_short(names: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    """The shortest paths that cover `names` and none of `others`, with * for a layer's number."""

    def paths(name: str) -> list[str]:
        steps = name.split(".")
        return [".".join(steps[:end]) for end in range(1, len(steps) + 1)]

    taken = {"mixins", *(path for name in others for path in paths(name))}
    short = (next((path for path in paths(name) if path not in taken), name) for name in names)
    return tuple(dict.fromkeys(re.sub(r"\.\d+(?=\.)", ".*", path) for path in short))
