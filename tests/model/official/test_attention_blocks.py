"""Sinks, soft caps, scales and the RMS norms, against the arithmetic written out and against transformers."""

import pytest
import torch

from sat import BaseMixin, non_conflict, rescales_logits
from sat.errors import ConfigError, MixinError
from sat.model import DeepseekV3Model, Gemma2Model, LLaMAModel
from sat.model.loss import log_probs
from sat.model.mixins import LoraMixin, SerializedEmbeddingMixin
from sat.model.official.blocks import (
    AttentionCapMixin,
    AttentionScaleMixin,
    AttentionSinkMixin,
    EmbeddingScaleMixin,
    LogitCapMixin,
    LogitScaleMixin,
    QKNormMixin,
    UnscaledAttentionMixin,
)
from sat.ops import Fp32RMSNorm, KVCache, OffsetRMSNorm
from sat.ops.attention import attention
from sat.ops.masks import MaskSpec, mask_from
from sat.ops.scores import rescaled_logits
from sat.testing import check_mixin
from support import Operations, close, gradients, ids, randomize, tiny


def written_out(q, k, v, allowed, bias, scale, cap, sinks):
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = q @ k.mT * scale
    if cap:
        scores = cap * (scores / cap).tanh()
    shares = (scores + bias).exp() * allowed
    return shares / (shares.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])) @ v


@pytest.mark.parametrize("length", [9, 300])
@pytest.mark.parametrize("kind", ["causal", "full", "window", "packed", "padded", "tensor", "biased", "cached"])
@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True), (1.5, True)])
def test_caps_and_sinks_equal_the_arithmetic_written_out(length, kind, cap, has_sinks):
    torch.manual_seed(0)
    queries, steps = length - 4 * (kind == "cached"), torch.arange(length)
    q, k, v = torch.randn(2, 4, queries, 8), torch.randn(2, 2, length, 8), torch.randn(2, 2, length, 8)
    sinks = torch.randn(4) if has_sinks else None
    bias = torch.randn(1, 4, queries, length) if kind == "biased" else None
    leaves = [x.requires_grad_() for x in (q, k, v, sinks, bias) if x is not None]
    spec = {
        "full": MaskSpec(causal=False),
        "window": MaskSpec(window=5),
        "packed": MaskSpec(documents=torch.stack([steps // 7, steps // 140])),
        "padded": MaskSpec(real=torch.stack([steps >= 3, steps < length - 2])),
    }.get(kind, MaskSpec())
    known = mask_from(spec, queries, length, torch.float32, q.device)
    allowed = known.description.build()
    mask = allowed if kind == "tensor" else known.tensor
    ours = attention(q, k, v, mask, None, bias, attention_scale=0.6, attention_score_cap=cap, attention_sinks=sinks)
    expected = written_out(q, k, v, allowed, 0 if bias is None else bias, 0.6, cap, sinks)
    close(ours, expected)
    weights = torch.randn_like(ours)
    close(torch.autograd.grad(ours, leaves, weights), torch.autograd.grad(expected, leaves, weights), 1e-4)


@pytest.mark.parametrize("keywords", [{"attention_score_cap": 5.0}, {"attention_sinks": torch.zeros(2)}])
def test_caps_and_sinks_neither_build_nor_save_all_the_scores(keywords):
    length, saved = 2048, []
    q = torch.randn(1, 2, length, 4, requires_grad=True)
    mask = mask_from(MaskSpec(), length, length, q.dtype, q.device).tensor
    with Operations() as operations:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            output = attention(q, q, q, mask, **keywords)
        output.sum().backward()
    assert max(shape.numel() for _, shapes, _ in operations.seen for shape in shapes) <= 2 * 256 * (length + 1)
    assert sum(saved) <= 4 * q.numel()


@pytest.mark.parametrize(
    "factory",
    [
        lambda: AttentionSinkMixin(2, 4),
        pytest.param(lambda: AttentionCapMixin(0.5), marks=pytest.mark.slow),
        pytest.param(lambda: AttentionScaleMixin(2), marks=pytest.mark.slow),
        pytest.param(lambda: QKNormMixin(2, 8, norm="offset_rms"), marks=pytest.mark.slow),
    ],
)
def test_the_blocks_pass_check_mixin(factory):
    check_mixin(factory, skip=["compile"])


def test_a_window_with_sinks_and_a_cap_keeps_only_its_last_keys():
    model, text = tiny(LLaMAModel, sliding_window=4, max_sequence_length=400), ids(1, 300)
    model.add_mixin("sinks", randomize(AttentionSinkMixin(2, 4)))
    model.add_mixin("cap", AttentionCapMixin(0.5))
    cache = KVCache(300)
    with torch.no_grad():
        close(torch.cat([model(part, kv_cache=cache)[0] for part in text.split(10, 1)], 1), model(text)[0])
    assert all(slot.keys.size(2) < 150 for slot in cache.key_slots.values())


@pytest.mark.parametrize(
    ("factory", "setting"),
    [
        (lambda: AttentionScaleMixin(0.5), {"query_pre_attn_scalar": 4}),
        (UnscaledAttentionMixin, {"query_pre_attn_scalar": 1}),
        (lambda: AttentionCapMixin(0.3), {"attention_score_cap": 0.3}),
    ],
)
def test_an_added_scale_or_cap_replaces_the_architectures(factory, setting):
    model = tiny(Gemma2Model, attention_score_cap=50.0)
    model.add_mixin("mine", factory())
    close(model(ids())[0], tiny(Gemma2Model, **{"attention_score_cap": 50.0} | setting)(ids())[0])


def test_a_hook_can_turn_off_the_scale_of_latent_attention():
    unscaled, by_one = tiny(DeepseekV3Model), tiny(DeepseekV3Model)
    unscaled.add_mixin("mine", UnscaledAttentionMixin())
    by_one.add_mixin("mine", AttentionScaleMixin(1))
    close(unscaled(ids())[0], by_one(ids())[0])


def test_explain_says_what_rules_out_the_fused_kernel():
    model = tiny()
    model.add_mixin("scale", AttentionScaleMixin(2))
    assert "attention: SDPA" in str(model.explain())
    model.add_mixin("sinks", AttentionSinkMixin(2, 4))
    model.add_mixin("cap", AttentionCapMixin(0.5))
    assert "attention: in blocks of queries, since SDPA cannot apply 'sinks', 'cap'" in str(model.explain())


def test_wrong_arguments_are_refused():
    with pytest.raises(MixinError, match="2 layers of 8 heads"):
        tiny().add_mixin("sinks", AttentionSinkMixin(2, 8))
    with pytest.raises(ConfigError, match="above 0"):
        AttentionCapMixin(0)
    with pytest.raises(ConfigError, match="needs an RMSNorm"):
        QKNormMixin(2, 8, norm="layer")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norms_start_and_round_as_in_transformers(dtype):
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

    x = torch.randn(50, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    for ours, theirs in [(OffsetRMSNorm(64), Gemma2RMSNorm(64)), (Fp32RMSNorm(64), Olmo2RMSNorm(64))]:
        assert torch.equal(ours.weight, theirs.weight)
        close(randomize(ours).to(dtype)(x), randomize(theirs).to(dtype)(x), 1e-6)


# Logit scales and caps


class HalvedLogitsMixin(BaseMixin):
    def __init__(self, is_learnt=False):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(0.5)) if is_learnt else 0.5

    @non_conflict
    @rescales_logits(scale="factor")
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.factor


STACKS = {
    "scale": (lambda: [LogitScaleMixin(3)], True),
    "cap": (lambda: [LogitCapMixin(0.7)], True),
    "around a cap": (lambda: [LogitScaleMixin(3), LogitCapMixin(2), HalvedLogitsMixin()], True),
    "in slices": (lambda: [LogitCapMixin(0.7), SerializedEmbeddingMixin(3)], True),
    "trainable rows": (lambda: [LogitCapMixin(0.7), LoraMixin(r=2, trainable_token_indices=[3, 40])], True),
    "two caps": (lambda: [LogitCapMixin(2), LogitCapMixin(1)], False),
    "learnt": (lambda: [HalvedLogitsMixin(is_learnt=True)], False),
}


@pytest.mark.parametrize("name", STACKS)
def test_the_loss_stays_fused_and_right_under_a_logit_scale_or_cap(name):
    (mixins, is_fused), model, text = STACKS[name], tiny(), ids()
    for number, mixin in enumerate(mixins()):
        model.add_mixin(f"m{number}", mixin)
    assert ("loss: fused" in str(model.explain())) == is_fused

    def plain(temperature):
        return (model(text)[0][:, :-1] / temperature).log_softmax(-1).gather(2, text[:, 1:, None])[..., 0]

    close(model.loss(text), -plain(1).mean())
    close(gradients(model, model.loss(text)), gradients(model, -plain(1).mean()))
    ours, weights = log_probs(model, text, None, None, None, {}, False, temperature=0.6), torch.linspace(-1, 2, 8)
    close(ours, plain(0.6))
    close(gradients(model, (ours * weights).sum()), gradients(model, (plain(0.6) * weights).sum()), 1e-4)


def test_the_scales_and_the_cap_do_what_they_say():
    model, text = tiny(LLaMAModel), ids()
    expected = 2 * torch.tanh(model(inputs_embeds=5 * model.transformer.word_embeddings(text))[0] * 3 / 2)
    model.add_mixin("embeddings", EmbeddingScaleMixin(5))
    model.add_mixin("scale", LogitScaleMixin(3))
    model.add_mixin("cap", LogitCapMixin(2))
    close(model(text)[0], expected)
    assert rescaled_logits(torch.tensor([-torch.inf, -1e9]), cap=2).tolist() == [-torch.inf, -2]
