"""Prepares a model's tokens for a run: the config's new tokens and chat template, and the end of a chat's turn."""

import copy
import re
from collections.abc import Mapping

from sat.errors import ConfigError, warn
from sat.files import read_text, user_path
from sat.model import vocabulary
from sat.model.base_model import BaseModel
from sat.model.mixins import LoraMixin
from sat.resources import locate
from sat.tokenization import Tokenizer
from sat.tokenization.chat import ChatTemplate
from sat.tokenization.turn_end import end_of_turn_ids, sample_chats
from sat.training.config import TrainConfig

#: The name of the LoRA that holds only token rows, in a frozen model that has no other.
_ROWS_MIXIN = "tokens"
#: The usual shapes of special tokens, such as <|im_end|>, <|turn>, <end_of_turn> and [/INST].
_MARKER = re.compile(
    r"<[|｜][\w▁:/.-]+[|｜]?>|<[\w-]+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]+|AVAILABLE_TOOLS)\]"  # noqa: RUF001
)


def add_configured_tokens(model: BaseModel, config: TrainConfig) -> None:
    """Give the model the config's `chat_template`, `add_special_tokens` and `add_tokens`, as tokens to be learnt."""
    special, ordinary = list(config.add_special_tokens), list(config.add_tokens)
    if not (special or ordinary or config.chat_template):
        return
    if not isinstance(model.tokenizer, Tokenizer):
        raise ConfigError("add_tokens and chat_template need a tokenizer, and the model has none. Set tokenizer_type.")
    markers: dict[str, bool] = {}
    if config.chat_template is not None:
        template, source = _read_template(config.chat_template)
        tokenizer = copy.copy(model.tokenizer)  # forks share the old one
        tokenizer.chat_template = template
        vocabulary.set_tokenizer(model, tokenizer)
        markers = _markers_in_template(tokenizer, source)
    model.add_tokens([*(token for token in markers if markers[token]), *special], special=True)
    model.add_tokens([*(token for token in markers if not markers[token]), *ordinary])
    vocabulary.mark_as_new(model, model.tokenizer.convert_tokens_to_ids([*special, *ordinary]))


def _read_template(name: str) -> tuple[ChatTemplate, Tokenizer | None]:
    """Return the template in a .jinja file, or that of a model together with that model's tokenizer."""
    path = user_path(name)
    if "{%" in name or "{{" in name:
        raise ConfigError("chat_template names a model or a file. Put the template's text into a .jinja file.")
    if path.is_file():
        template = read_text(path).replace("\r\n", "\n")
        if "messages" not in template:
            raise ConfigError(f"chat_template is {name}, which never mentions messages. Name a Jinja chat template.")
        return template, None
    if path.suffix.lower() in (".jinja", ".jinja2", ".j2"):
        raise ConfigError(f"chat_template is {name}, but there is no such file.")
    source = Tokenizer.from_folder(locate(name, weights=False))
    if source is None or not source.chat_template:
        raise ConfigError(f"chat_template is {name!r}, which has no chat template. Name a chat model or a .jinja file.")
    return source.chat_template, source


def _markers_in_template(tokenizer: Tokenizer, source: Tokenizer | None) -> dict[str, bool]:
    """Map each token that the tokenizer's template writes to whether it is special.

    They are the added tokens of `source`, the template's own tokenizer. Without that, their shape must give them away.
    """
    template = tokenizer.chat_template or ""
    text = sample_chats(tokenizer) + "".join(template.values() if isinstance(template, Mapping) else [template])
    if source is None:
        return dict.fromkeys(_MARKER.findall(text), True)
    added = [token for _, token in sorted(source.backend.get_added_tokens_decoder().items())]
    return {token.content: token.special for token in added if token.content.strip() and token.content in text}


def learn_end_of_turn(model: BaseModel, *, trains_rows: bool) -> None:
    """Make a model that trains on chats stop at the end of its turn.

    A model that does not stop there yet is taken for a base model, which may never have seen the template's tokens.
    Their rows in the head are then alike, and a LoRA on the layers cannot tell them apart. So with `trains_rows`, the
    rows train with the LoRA.
    """
    ids = end_of_turn_ids(model.tokenizer)
    if trains_rows and ids and ids[0] not in vocabulary.end_tokens(model):
        added = model.tokenizer.backend.get_added_tokens_decoder()
        used = model.tokenizer.encode(sample_chats(model.tokenizer), add_special_tokens=False)
        markers = [token for token in used if token in added and added[token].content.strip()]
        vocabulary.mark_as_new(model, sorted({*ids, *markers} - set(vocabulary.end_tokens(model))))
    vocabulary.add_end_tokens(model, ids)


def unfreeze_new_tokens(model: BaseModel, config: TrainConfig) -> None:
    """See to it that new tokens are learnt even if an adapter other than LoRA has frozen the embeddings."""
    if not model.provenance.new_tokens:
        return
    frozen = [t for t in vocabulary.tables_of(model).values() if not getattr(t.weight, "requires_grad", False)]
    if not frozen:  # this run learns them like any other token, so a later LoRA need not
        model.provenance.new_tokens = []
    adds_tokens = config.add_tokens or config.add_special_tokens or config.chat_template
    if adds_tokens and not config.chooses_what_trains:  # the rows may be in an earlier LoRA, which is frozen now
        for table in frozen:
            for rows in table.token_rows:
                rows.requires_grad_(True)
    if all(table.token_rows and table.token_rows[0].weight.requires_grad for table in frozen):
        return
    adapters = [mixin for mixin in model.mixins.values() if getattr(mixin, "is_adapter", False) and not mixin.is_merged]
    if adapters and not (config.chooses_what_trains or any(isinstance(mixin, LoraMixin) for mixin in adapters)):
        model.add_mixin(_ROWS_MIXIN, LoraMixin(targets=[]))
    elif adds_tokens:
        warn("The new tokens' rows are frozen, so they cannot be learnt. Train a LoRA, or word_embeddings and lm_head.")
