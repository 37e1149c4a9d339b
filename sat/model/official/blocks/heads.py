"""Output heads, which turn the final hidden states into token logits or class logits, or pass them on."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sat.config import TransformerConfig
from sat.hooks import hook, replacable, rescales_logits, tokenwise
from sat.hooks.marks import projects_with
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.mpu.eval_mode import Dropout
from sat.mpu.layers import VocabParallelHead, normal_init
from sat.ops.activations import get_activation
from sat.ops.pooling import check_pooling, pool
from sat.ops.scores import checked_positive, rescaled_logits


class LMHeadMixin(BaseMixin):
    """Projects the final hidden states to logits over the vocabulary, with an output matrix called `lm_head`.

    The logits are then multiplied by `scale`, and get the soft `cap` if there is one.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = True
    _whole_in_pt = False

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        *,
        init_std: float = 0.02,
        skip_init: bool = False,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        super().__init__()
        self.logit_multiplier = checked_positive("The scale of the logits", scale)
        self.logit_cap = None if cap is None else checked_positive("The cap on the logits", cap)
        self.lm_head = VocabParallelHead(
            hidden_size,
            vocab_size,
            init_method=lambda w: normal_init(w, init_std),
            skip_init=skip_init,
            whole_in_pt=self._whole_in_pt,
        )

    @classmethod
    def for_model(cls, config: TransformerConfig, tied_to: Any = None, **options: Any) -> "LMHeadMixin":
        """Build a head of the config's sizes. If `tied_to` is an embedding module, the head shares its weight.

        `options` are further keywords of the constructor, such as `scale` and `cap`.
        """
        skip = config.skip_init or tied_to is not None
        head = cls(config.vocab_size, config.hidden_size, init_std=config.init_method_std, skip_init=skip, **options)
        if tied_to is not None:
            head.lm_head.weight = tied_to.weight
        return head

    @projects_with("lm_head")
    @rescales_logits(scale="logit_multiplier", cap="logit_cap")
    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        if kw_args.get("parallel_output"):
            logits = self.lm_head(hidden_states, parallel_output=True)
        else:
            logits = self.lm_head(hidden_states)  # users swap in a plain nn.Linear
        return rescaled_logits(logits, self.logit_multiplier, self.logit_cap)


class HiddenStatesMixin(BaseMixin):
    """Makes the model return its final hidden states [batch, length, hidden] in place of logits.

    With `pooler_size`, it also adds BERT's pooler as the side head "pooled": a linear layer and a tanh on the first
    real token.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = True
    returns_hidden_states = True

    def __init__(self, pooler_size: int | None = None) -> None:
        super().__init__()
        self.pooler = None if pooler_size is None else new_linear(pooler_size, pooler_size, std=0.02)

    @replacable
    @tokenwise
    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        return hidden_states

    @hook
    def head_forward(self, hidden_states: Tensor, **kw_args: Any) -> dict[str, Tensor]:
        if self.pooler is None:
            return {}
        return {"pooled": apply_in_own_type(self.pooler, pool(hidden_states, kw_args["real_tokens"], "first")).tanh()}


class ClassifierMixin(BaseMixin):
    """Classifies each sequence, or each token with `per_token`.

    The logits are [batch, classes] or [batch, length, classes]. `pooling` says what stands for a sequence: its "first"
    or "last" real token, or their "mean". The keyword `pooled_tokens` [batch, length] narrows that to some tokens. If
    `pooler` names an activation, a square linear layer with that activation comes before the classifier.
    """

    is_backbone = supports_parallelism = True

    def __init__(
        self,
        hidden_size: int,
        num_classes: int,
        *,
        per_token: bool = False,
        pooler: str | None = None,
        dropout: float = 0.0,
        init_std: float = 0.02,
        pooling: str = "first",
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_pooling(pooling)
        self.per_token, self.pooling, self.dropout = per_token, pooling, Dropout(dropout)
        self.activation = get_activation(pooler) if pooler else None
        self.pooler = new_linear(hidden_size, hidden_size, std=init_std) if pooler else None
        self.classifier = new_linear(hidden_size, num_classes, std=init_std, bias=bias)

    def final_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        x = hidden_states
        if not self.per_token:
            real, chosen = kw_args.get("real_tokens"), kw_args.get("pooled_tokens")
            if chosen is not None:  # a hook may have put positions before the tokens
                chosen = F.pad(chosen, (x.size(1) - chosen.size(1), 0))
            x = pool(x, real, self.pooling, chosen)
        return apply_in_own_type(self.classifier, self.dropout(self.features(x)))

    def features(self, x: Tensor) -> Tensor:
        """Map the pooled hidden states [..., hidden] to the classifier's input."""
        if self.pooler is None or self.activation is None:
            return x
        return self.activation(apply_in_own_type(self.pooler, x))


class ClsMixin(ClassifierMixin):
    """A linear classifier on the class token. This is SwissArmyTransformer's name for ViT's head."""
