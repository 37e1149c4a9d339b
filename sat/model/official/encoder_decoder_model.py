"""The generic encoder-decoder: an encoder, and a causal decoder with cross attention to the encoder's output."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.config import TransformerConfig, setting
from sat.errors import ConfigError, InputError
from sat.model.base_model import BaseModel
from sat.model.composite import CompositeConfig, CompositeModel
from sat.model.forward_loss import are_token_ids, leading_to
from sat.model.inputs import has_embedding_hook
from sat.model.loss import IGNORED, loss_terms, with_terms
from sat.model.official.blocks import HiddenStatesMixin
from sat.model.output import EncoderDecoderOutput, LabelledEncoderDecoderOutput, LabelledOutput, ModelOutput
from sat.model.stepper import EncoderDecoderStepper, Stepper
from sat.ops.mask_arguments import refuse_mask_as_positions
from sat.ops.masks import OMITTED

__all__ = ["EncoderDecoderConfig", "EncoderDecoderModel"]

#: Maps transformers' keywords to SwissArmyTransformer's. A call may use either.
_SAT_KEYWORDS = {
    "input_ids": "enc_input_ids",
    "attention_mask": "enc_attention_mask",
    "decoder_input_ids": "dec_input_ids",
    "decoder_attention_mask": "dec_attention_mask",
}
_DECODER_ONLY = ("cross_attention_mask", "kv_cache", "mems")
_NAMES = (*_SAT_KEYWORDS, *_SAT_KEYWORDS.values())


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(CompositeConfig):
    """The settings of an encoder-decoder. A `dec_` setting describes the decoder, and if None follows the encoder's."""

    _prefixes = ("dec_",)

    dec_num_layers: int | None = setting(None, "layers of the decoder", low=1)
    dec_hidden_size: int | None = setting(None, "width of the decoder", low=1)
    dec_num_attention_heads: int | None = setting(None, "heads of the decoder", low=1)
    dec_hidden_size_per_attention_head: int | None = setting(None, "head size of the decoder", low=1)
    dec_inner_hidden_size: int | None = setting(None, "width of the decoder's MLP", low=1)
    dec_vocab_size: int | None = setting(None, "vocabulary of the decoder", low=1)
    dec_max_sequence_length: int | None = setting(None, "context length of the decoder", low=0)
    dec_layernorm_order: Literal["pre", "post", "sandwich"] | None = setting(None, "where the decoder's norms stand")
    tie_word_embeddings: bool = setting(True, "the two sides share one word embedding table")
    decoder_start_token_id: int | None = setting(None, "the decoder's first token (default: bos, or else 0)", low=0)


class EncoderDecoderModel(CompositeModel):
    """A sequence-to-sequence model with the parts `encoder` and `decoder`, each built from `args` unless it is given.

    A given decoder keeps its own word embeddings, unless `tie_word_embeddings=True` is passed too.
    """

    cacheable = True
    config: EncoderDecoderConfig
    config_class = EncoderDecoderConfig
    parts: ClassVar[Mapping[str, str]] = {"encoder": "", "decoder": "dec_"}
    predicts_tokens = True

    def __init__(
        self,
        args: Any,
        encoder: BaseModel | None = None,
        decoder: BaseModel | None = None,
        params_dtype: torch.dtype = torch.float,
        **kwargs: Any,
    ) -> None:
        super().__init__(args, params_dtype, **kwargs)
        if encoder is None:
            encoder = BaseModel(self.part_args("encoder", untied_head=False), **self.part_options)
            encoder.add_mixin("final", HiddenStatesMixin())
        ties = kwargs.get("tie_word_embeddings", self.config.tie_word_embeddings and decoder is None)
        if decoder is None:
            decoder_args = self.part_args(
                "decoder", is_decoder=True, is_causal=True, cross_attn_hidden_size=encoder.config.hidden_size
            )
            decoder_args.cross_hidden_size_per_attention_head = (
                decoder_args.cross_hidden_size_per_attention_head or decoder_args.hidden_size_per_attention_head
            )
            decoder = BaseModel(decoder_args, **self.part_options)
        elif not decoder.config.is_decoder:
            raise ConfigError("The decoder has no cross attention. Build it with is_decoder=True.")
        self.encoder, self.decoder = encoder, decoder
        if ties:
            source, target = encoder.transformer.word_embeddings, decoder.transformer.word_embeddings
            if source.weight.shape != target.weight.shape:
                raise ConfigError("The two sides' word embeddings differ in size. Pass tie_word_embeddings=False.")
            target.weight = source.weight

    def encode(
        self,
        input_ids: Tensor,
        position_ids: Any = None,
        attention_mask: Any = None,
        *,
        heads_into: dict[str, Any] | None = None,
        **kw_args: Any,
    ) -> Tensor:
        """Run the encoder, and return its hidden states [batch, length, hidden]. Side heads go into `heads_into`."""
        if attention_mask is None and isinstance(input_ids, Tensor) and input_ids.dim() == 2:
            refuse_mask_as_positions(position_ids, input_ids.size(1))
        output = self.encoder(input_ids, position_ids, attention_mask, **kw_args)
        if heads_into is not None:
            heads_into.update(getattr(output, "heads", {}))
        return output[0]

    def decode(
        self,
        input_ids: Tensor,
        position_ids: Any = None,
        attention_mask: Any = None,
        encoder_outputs: Any = None,
        cross_attention_mask: Any = None,
        **kw_args: Any,
    ) -> ModelOutput:
        """Run the decoder over `encoder_outputs`. It is causal, unless `attention_mask` is a full pattern."""
        if encoder_outputs is None:
            raise InputError("decode needs encoder_outputs, which encode gives.")
        rows = [len(x) for x in (encoder_outputs, input_ids) if isinstance(x, Tensor) and x.dim() > 1 and len(x) != 1]
        if len(rows) == 2 and rows[0] != rows[1]:
            raise InputError(f"The encoder has {rows[0]} texts and the decoder {rows[1]}. Pass one for each source.")
        mask = attention_mask
        if mask is None:  # cross attention cannot separate packed documents, so `position_ids` never imply packing here
            mask = OMITTED if self.decoder.config.is_causal and position_ids is None else -1
        keywords = kw_args | {"encoder_outputs": encoder_outputs, "cross_attention_mask": cross_attention_mask}
        return self.decoder(input_ids, position_ids, mask, **keywords)

    def forward(  # type: ignore[override]
        self,
        enc_input_ids: Any = None,
        enc_position_ids: Any = None,
        dec_input_ids: Any = None,
        dec_position_ids: Any = None,
        **kw_args: Any,
    ) -> ModelOutput:
        """Run both parts, and return a list of the encoder's output, the logits, and the decoder's layers.

        That is SwissArmyTransformer's order. A call in transformers' style, with `decoder_input_ids` or with only
        `labels`, leaves the encoder's output out, so that `out[0]` is the logits. `out.logits` is right in both.

        The masks are `enc_attention_mask`, `dec_attention_mask` and `cross_attention_mask`, which by default follows
        the encoder's.
        """
        logits_first = "decoder_input_ids" in kw_args or "decoder_inputs_embeds" in kw_args
        given = self.on_device(_with_sat_names(kw_args))[0]
        if dec_input_ids is not None and "dec_input_ids" in given:
            raise InputError("The decoder's tokens were given twice. If one is a mask, pass it as attention_mask=mask.")
        source, target = given.pop("enc_input_ids", enc_input_ids), given.pop("dec_input_ids", dec_input_ids)
        labels = given.get("labels")
        if target is None and given.get("decoder_inputs_embeds") is None:
            if labels is None:
                raise InputError("Pass the decoder's tokens as decoder_input_ids=, or the answers as labels=.")
            target, logits_first = self._decoder_input(labels)[:, :-1], True
        mask = given.pop("dec_attention_mask", None)
        keywords, heads = self._run_encoder(source, enc_position_ids, given.pop("enc_attention_mask", None), given)
        if labels is not None:
            keywords["shift_labels"] = labels  # each answer's token belongs to the position that predicts it
        output = self.decode(target, dec_position_ids, mask, **keywords)
        items = output[:] if logits_first else [keywords["encoder_outputs"], *output[:]]
        joined = self._joined_heads(heads, output.heads)
        if not isinstance(output, LabelledOutput):
            return (ModelOutput if logits_first else EncoderDecoderOutput)(items, joined)
        terms = loss_terms(self.encoder) if given.get("encoder_outputs") is None else {}
        result = output.result
        if terms and isinstance(result, Tensor):
            result = with_terms(result, terms, heads)
            items[0] = leading_to(result, items[0])
        return (LabelledOutput if logits_first else LabelledEncoderDecoderOutput)(items, joined, result)

    def loss(self, input_ids: Any = None, labels: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:
        """Return the mean loss of the answers `labels` [batch, length], which are padded with -100."""
        terms = loss_terms(self.encoder) if kw_args.get("encoder_outputs") is None else {}
        return self._score(self.decoder.loss, input_ids, labels, with_heads, kw_args, terms)

    def log_probs(self, input_ids: Any = None, labels: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:
        """Return the log-probability [batch, length] of each token of the answers `labels`, and 0 where it is -100."""
        return self._score(self.decoder.log_probs, input_ids, labels, with_heads, kw_args, {})

    def _score(
        self,
        score: Any,
        input_ids: Tensor,
        labels: Any,
        with_heads: bool,
        kw_args: dict[str, Any],
        terms: dict[str, float],
    ) -> Any:
        """Encode the source, and call `score`, a method of the decoder. `terms` are the encoder's auxiliary losses."""
        fed = self._decoder_input(labels)
        given = _with_sat_names(kw_args)
        for key in kw_args:
            if _SAT_KEYWORDS.get(key, key) in ("dec_input_ids", "dec_position_ids", "dec_attention_mask"):
                raise InputError(f"The decoder's input is made from labels, padded with -100. Leave out {key}.")
        positions = given.pop("enc_position_ids", given.pop("position_ids", None))
        keywords, heads = self._run_encoder(input_ids, positions, given.pop("enc_attention_mask", None), given)
        result = score(fed, F.pad(labels, (1, 0), value=IGNORED), with_heads=with_heads, **keywords)
        if with_heads:
            return with_terms(result[0], terms, heads), self._joined_heads(heads, result[1])
        return with_terms(result, terms, heads)

    def _decoder_input(self, labels: Any) -> Tensor:
        """Return the decoder's input [batch, 1 + length] for teacher forcing: the start token, then the answers."""
        if not are_token_ids(labels):
            raise InputError("labels must be the answers' token ids, of shape [batch, length], padded with -100.")
        answers = labels.masked_fill(labels < 0, max(self.config.pad_token_id or 0, 0))
        return F.pad(answers, (1, 0), value=self.start_token())

    def _run_encoder(
        self, input_ids: Any, position_ids: Any, mask: Any, kw_args: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Run the encoder, unless `encoder_outputs` is given. Return the decoder's keywords and the encoder's heads."""
        heads: dict[str, Any] = {}
        cross, states = kw_args.get("cross_attention_mask"), kw_args.get("encoder_outputs")
        if cross is None and isinstance(mask, Tensor) and mask.numel() > 1:  # a pad is a key that no query sees
            is_padding = mask.dim() == 2 and (position_ids is None or mask.size(0) != mask.size(1))
            if is_padding:
                cross = mask[:, None, None]
            else:
                pattern = mask if mask.dim() == 4 else mask[None, None]
                cross = pattern.amax(2, keepdim=True)
        encoder_keywords, kw_args = self._keywords_by_side(input_ids, kw_args)
        if states is None:
            states = self.encode(input_ids, position_ids, mask, heads_into=heads, **encoder_keywords)
        return kw_args | {"encoder_outputs": states, "cross_attention_mask": cross}, heads

    def _keywords_by_side(self, input_ids: Any, kw_args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Divide a call's keywords into those for the encoder and those for the decoder. Most go to both."""
        encoders = {key: value for key, value in kw_args.items() if key not in _DECODER_ONLY}
        decoders = dict(kw_args)
        # Beside ids, `inputs_embeds` is meant for a hook, which may be on either side.
        if input_ids is None or not has_embedding_hook(self.decoder.binding.plan):
            decoders.pop("inputs_embeds", None)
        elif not has_embedding_hook(self.encoder.binding.plan):
            encoders.pop("inputs_embeds", None)
        if kw_args.get("decoder_inputs_embeds") is not None:
            decoders["inputs_embeds"] = kw_args["decoder_inputs_embeds"]
        return encoders, decoders

    def start_token(self) -> int:
        """Return the decoder's first token: `decoder_start_token_id`, or else `bos_token_id`, or else 0."""
        if self.config.decoder_start_token_id is not None:
            return self.config.decoder_start_token_id
        return self.config.bos_token_id or 0

    def make_stepper(self) -> Stepper:
        """Return the object through which generation runs the encoder once, and then the decoder step by step."""
        return EncoderDecoderStepper(self)

    def current_config(self) -> TransformerConfig:
        """Return the config as the model now stands, including whether the two sides still share their embeddings."""
        tables = [getattr(side.transformer, "word_embeddings", None) for side in (self.encoder, self.decoder)]
        tied = tables[0] is not None and tables[0].weight is getattr(tables[1], "weight", None)
        return dataclasses.replace(super().current_config(), tie_word_embeddings=tied)  # type: ignore[call-arg]


def _with_sat_names(kw_args: dict[str, Any]) -> dict[str, Any]:
    """Rename transformers' keywords for the ids and masks to SwissArmyTransformer's, and drop those that are None."""
    for hf_name, sat_name in _SAT_KEYWORDS.items():
        if kw_args.get(hf_name) is not None and kw_args.get(sat_name) is not None:
            raise InputError(f"{hf_name} and {sat_name} are two names for one input. Pass only one.")
    return {
        _SAT_KEYWORDS.get(key, key): value for key, value in kw_args.items() if value is not None or key not in _NAMES
    }
