import pytest
import torch

from sat import BaseMixin, BaseModel, non_conflict
from sat.errors import InputError, SatWarning
from sat.transformer_defaults import attention_fn_default
from support import close, differ, ids, tiny

POSITIONS = torch.arange(9)[None]
CAUSAL, FULL = torch.ones(1, 1, 9, 9).tril(), torch.ones(1, 1, 9, 9)


def test_every_spelling_of_causal_agrees():
    model = tiny()
    expected = model(ids(), POSITIONS, CAUSAL)[0]
    for arguments in [
        (),
        (None, None),
        (POSITIONS,),
        (POSITIONS, -1),
        (POSITIONS, CAUSAL[0, 0].bool()),
        (None, torch.ones(2, 9)),
    ]:
        close(model(ids(), *arguments)[0], expected)
    assert differ(model(ids(), POSITIONS, FULL)[0], expected)


def test_a_sat_style_none_is_full_attention_and_warns_on_a_causal_model():
    model = tiny()
    with pytest.warns(SatWarning, match="full attention"):
        close(model(ids(), POSITIONS, None)[0], model(ids(), POSITIONS, FULL)[0])
    close(model(ids(), POSITIONS, torch.ones(1, 1))[0], model(ids(), POSITIONS, FULL)[0])
    base = tiny(BaseModel)
    close(base(ids(), POSITIONS, None)[0], base(ids())[0])
    close(base(ids())[0], base(ids(), POSITIONS, FULL)[0])


@pytest.mark.parametrize("cls_settings", [{}, {"cls": BaseModel}, {"is_rotary_emb": True}])
@pytest.mark.parametrize("real", [[0, 0, 0, 0, 0, 1, 1], [1, 1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0]])
def test_padding_changes_nothing_at_real_tokens(real, cls_settings):
    model, tokens, mask = tiny(**cls_settings), ids(length=7), torch.tensor([real, [1] * 7])
    logits = model(input_ids=tokens, attention_mask=mask)[0]
    assert logits.isfinite().all()
    for row, (row_tokens, keep) in enumerate(zip(tokens, mask.bool(), strict=True)):
        close(logits[row, keep], model(row_tokens[keep][None])[0][0])


def test_with_positions_a_mask_that_fits_only_as_padding_is_padding():
    model, mask = tiny(), torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    close(model(ids(), (mask.cumsum(1) - 1).clamp(min=0), mask)[0], model(ids(), attention_mask=mask)[0])


def test_a_mask_that_fits_both_ways_is_refused_only_if_they_differ():
    tokens, positions = ids(4, 4), torch.arange(4)[None]
    with pytest.raises(InputError, match="4-D"):
        tiny()(tokens, positions, torch.ones(4, 4).tril())
    base = tiny(BaseModel)
    close(base(tokens, positions, torch.ones(4, 4))[0], base(tokens)[0])


def test_a_mask_that_exposes_only_the_first_key_is_not_taken_for_causal():
    mask = torch.zeros(2, 1, 1, 9)
    mask[..., 0] = 1
    close(tiny()(ids(), POSITIONS, mask)[0], tiny()(ids(), POSITIONS, mask.expand(2, 1, 9, 9))[0])
    assert differ(tiny()(ids(), POSITIONS, mask)[0], tiny()(ids())[0])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(2, 9, 9), r"shape \[2, 9, 9\]"),
        (torch.ones(9, 9), r"mask\[None, None\]"),
        (torch.ones(2, 8), "covers 8 positions"),
        (torch.ones(1, 1, 9, 8), "does not fit 9 queries and 9 keys"),
        ((1 - CAUSAL) * -1e9, "additive"),
        (1, "-1 for causal"),
    ],
)
def test_bad_masks_are_explained(mask, message):
    with pytest.raises(InputError, match=message):
        tiny()(ids(), attention_mask=mask)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_changes_the_mask_is_obeyed(in_place, mode):
    class Window(BaseMixin):
        @non_conflict
        def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
            assert mask.dtype == q.dtype
            return old_impl(q, k, v, mask.triu_(-2) if in_place else mask.triu(-2), dropout_fn, **kw_args)

    model = tiny()
    expected = model(ids(), POSITIONS, CAUSAL.triu(-2))[0]
    model.add_mixin("window", Window())
    with mode():
        close(model(ids())[0], expected)


@pytest.mark.parametrize("mask", [CAUSAL, FULL, CAUSAL.triu(-2)])
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("edit", [None, torch.square])
def test_the_default_kernel_takes_a_bias_no_scaling_and_any_function_of_the_weights(mask, scaled, edit):
    q, k, v, bias = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 8), torch.randn(4, 9, 9)
    scores = q @ k.repeat_interleave(2, 1).mT / (8**0.5 if scaled else 1) + bias
    weights = scores.masked_fill(mask == 0, -1e4).softmax(-1)
    output = attention_fn_default(
        q, k, v, mask, attention_dropout=edit, log_attention_weights=bias, scaling_attention_score=scaled
    )
    close(output, (edit(weights) if edit else weights) @ v.repeat_interleave(2, 1))


def test_a_bias_is_not_dropped_under_the_causal_shortcut():
    model, bias = tiny(), torch.randn(1, 4, 9, 9)
    close(
        model(ids(), log_attention_weights=bias)[0],
        model(ids(), POSITIONS, FULL, log_attention_weights=bias + CAUSAL.log())[0],
    )


def test_a_cross_attention_mask_may_be_padding():
    model, encoder, mask = tiny(is_decoder=True), torch.randn(2, 5, 32), torch.tensor([[1, 1, 1, 0, 0]] * 2)
    close(
        model(ids(), encoder_outputs=encoder, cross_attention_mask=mask)[0],
        model(ids(), encoder_outputs=encoder[:, :3])[0],
    )
    with pytest.raises(InputError, match="could be"):
        model(ids(length=2), encoder_outputs=encoder, cross_attention_mask=torch.eye(2, 5))


@pytest.mark.parametrize("batch", [2, 3])
def test_a_sat_style_mask_covers_the_positions_that_a_hook_adds(batch):
    class SoftPrompt(BaseMixin):
        def word_embedding_forward(self, input_ids, **kw_args):
            return torch.nn.functional.pad(self.transformer.word_embeddings(input_ids), (0, 0, 4, 0), value=0.3)

    model = tiny()
    model.add_mixin("soft", SoftPrompt())
    close(model(ids(batch, 5), POSITIONS, CAUSAL[0, 0])[0], model(ids(batch, 5), POSITIONS, -1)[0])
    with pytest.raises(InputError, match="could be"):
        model(ids(9, 5), POSITIONS, CAUSAL[0, 0])


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.warns(SatWarning, match="Did you mean 'labels'"):
        tiny().loss(ids(), label=ids())
