"""T5 and Flan-T5: an encoder-decoder with RMS norms, no biases, and positions as a bias on the scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sat.config import setting
from sat.errors import ConfigError
from sat.model.official.blocks import LMHeadMixin
from sat.model.official.blocks.mlp import OuterGateMixin
from sat.model.official.blocks.t5 import T5AttentionMixin, T5OutputMixin
from sat.model.official.encoder_decoder_model import EncoderDecoderConfig, EncoderDecoderModel
from sat.model.official.formats.t5 import T5_FORMAT
from sat.model.output import ModelOutput

__all__ = ["T5Config", "T5Model"]


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    max_sequence_length: int = setting(0, "context length (0: any)", low=0)
    layernorm_epsilon: float = setting(1e-6, "epsilon of every norm", low=0)
    eos_token_id: int | tuple[int, ...] | None = setting(1, "tokens that end generation", flag=False)
    pad_token_id: int | None = setting(0, "token that fills finished rows", flag=False)
    decoder_start_token_id: int | None = setting(0, "the decoder's first token", low=0)
    relative_attention_num_buckets: int = setting(32, "buckets of distances", low=4, high=1 << 16)
    relative_attention_max_distance: int = setting(128, "the distance from which all share a bucket", low=2)
    gated_gelu_mlp: bool = setting(False, "a gated MLP whose linear branch lives in a mixin")
    no_share_embeddings: bool = setting(False, "give the head a matrix of its own")
    scale_decoder_outputs: bool | None = setting(None, "divide by the root of the width (default: if tied)", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.force_fields(
            use_bias=False, hidden_act=self.hidden_act or ("gelu_tanh" if self.gated_gelu_mlp else "relu")
        )
        self.force_fields(is_gated_mlp=self.is_gated_mlp and not self.gated_gelu_mlp)  # two layouts of one gate
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ConfigError("relative_attention_max_distance must be over half of relative_attention_num_buckets.")

    @property
    def scales_output(self) -> bool:
        return not self.no_share_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs

    def spelt_out(self) -> dict[str, Any]:
        own = {"scale_decoder_outputs": self.scales_output, "is_gated_mlp": self.is_gated_mlp or self.gated_gelu_mlp}
        return super().spelt_out() | own


class T5Model(EncoderDecoderModel):
    cacheable = True
    config: T5Config
    config_class = T5Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"layernorm_type": "rms", "use_position_table": False}
    hugging_face = T5_FORMAT

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype=params_dtype, **kwargs)
        config = self.config
        for side in (self.encoder, self.decoder):
            own, is_encoder = side.config, side is self.encoder
            sizes = (
                config.relative_attention_num_buckets,
                own.num_attention_heads,
                config.relative_attention_max_distance,
            )
            side.add_mixin("t5-attention", T5AttentionMixin(*sizes, is_encoder, config.init_method_std))
            if config.gated_gelu_mlp:
                side.add_mixin("gated-mlp", OuterGateMixin(own, "gated_h_to_4h_list", activated=False))
            scale = own.hidden_size**-0.5 if config.scales_output and not is_encoder else 1.0
            side.add_mixin("t5-output", T5OutputMixin(config.hidden_dropout, scale))
        if config.no_share_embeddings:
            self.decoder.add_mixin("t5-final", LMHeadMixin.for_model(self.decoder.config))

    def forward(self, enc_input_ids: Any = None, dec_input_ids: Any = None, **kw_args: Any) -> ModelOutput:  # type: ignore[override]
        """As `EncoderDecoderModel.forward`, without positions."""
        return super().forward(enc_input_ids, None, dec_input_ids, None, **kw_args)
