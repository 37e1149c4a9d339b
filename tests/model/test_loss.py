"""Each route of `loss` and `log_probs` against cross entropy on the full logits."""

import pytest
import torch

from sat import BaseMixin, BaseModel, non_conflict, tokenwise
from sat.errors import InputError, SatWarning
from sat.model import GPT2Model
from support import Operations, close, gradients, ids, plain_loss, tiny


class SoftCap(BaseMixin):
    def __init__(self):
        super().__init__()
        self.cap = torch.nn.Parameter(torch.tensor(2.0))

    @tokenwise
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return self.cap * torch.tanh(old_impl(hidden_states, **kw_args) / self.cap)


class Smoothed(SoftCap):
    """An override loses the mark, rightly: this one mixes positions."""

    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states.cumsum(1) * self.cap, **kw_args)


class Hotter(GPT2Model):
    def forward(self, input_ids, position_ids=None, attention_mask=None, **kw_args):
        return [super().forward(input_ids, position_ids, attention_mask, **kw_args)[0] / 3]


def with_mixin(mixin, **settings):
    model = tiny(**settings)
    model.add_mixin("extra", mixin)
    return model


def with_plain_head(**settings):
    model = tiny(**settings)
    model.get_mixin("gpt2-final").lm_head = torch.nn.Linear(32, model.config.vocab_size)
    return model


def with_torch_hook(**settings):
    model = tiny(**settings)
    model.get_mixin("gpt2-final").lm_head.register_forward_hook(lambda module, args, output: output / 2)
    return model


LEAN = {
    "fused": tiny,
    "fused and tied": lambda **settings: tiny(tie_word_embeddings=True, **settings),
    "default head": lambda **settings: tiny(BaseModel, is_causal=True, **settings),
    "chunked": lambda **settings: with_mixin(SoftCap(), **settings),
    "a plain nn.Linear": with_plain_head,
    "a torch hook on the head": with_torch_hook,
}


@pytest.mark.parametrize("build", LEAN.values(), ids=LEAN)
def test_loss_and_log_probs_equal_the_plain_ones_with_their_gradients(build):
    model, tokens = build(), ids(3, 20)
    labels = ids(3, 20, seed=2).masked_fill(torch.rand(3, 20) < 0.3, -100)
    loss, expected = model.loss(tokens, labels), plain_loss(model(tokens)[0], labels)
    close(loss, expected)
    close(gradients(model, 3 * loss), gradients(model, 3 * expected))
    weights, values = torch.randn(3, 19), model.log_probs(tokens)
    expected = model(tokens)[0][:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    close(values, expected)
    close(gradients(model, (weights * values).sum()), gradients(model, (weights * expected).sum()), 2e-4)
    with torch.no_grad():
        close(model.loss(tokens), -expected.mean())


@pytest.mark.parametrize("build", LEAN.values(), ids=LEAN)
@pytest.mark.parametrize("method", ["loss", "log_probs"])
def test_the_full_logits_never_exist(build, method):
    model, tokens, kept = build(vocab_size=211), ids(8, 41), []

    def keep(tensor):
        kept.append(tensor.numel() if tensor.shape[-1:] == (211,) and len(tensor) != 32 else 0)
        return tensor

    with Operations() as operations:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            result = getattr(model, method)(tokens).sum()
        result.backward()
    assert operations.largest(last_dim=211) <= 8 * 40 * 211 / 4
    assert kept and sum(kept) == 0


@pytest.mark.parametrize("build", [lambda: with_mixin(Smoothed()), lambda: tiny(Hotter)])
def test_an_unmarked_head_or_an_own_forward_gets_the_full_logits_and_a_warning(build):
    model = build()
    with pytest.warns(SatWarning, match="full logits"):
        loss = model.loss(ids())
    close(loss, plain_loss(model(ids())[0], ids()))


@pytest.mark.parametrize("build", [tiny, LEAN["chunked"]])
@pytest.mark.parametrize("left", [True, False])
def test_padding_is_skipped_and_a_real_end_token_is_not(build, left):
    model, short, long = build(), torch.tensor([[5, 6, 1]]), torch.tensor([[5, 6, 7, 8, 1]])
    tokens = torch.tensor([[1, 1, 5, 6, 1] if left else [5, 6, 1, 1, 1], [5, 6, 7, 8, 1]])
    mask = torch.tensor([[0, 0, 1, 1, 1] if left else [1, 1, 1, 0, 0], [1] * 5])
    close(model.loss(tokens, attention_mask=mask), (2 * model.loss(short) + 4 * model.loss(long)) / 6)
    expected = torch.nn.functional.pad(model.log_probs(short)[0], (2, 0) if left else (0, 2))
    close(model.log_probs(tokens, attention_mask=mask)[0], expected)


@pytest.mark.parametrize("build", [tiny, LEAN["chunked"]])
@pytest.mark.parametrize("tokens", [ids(), ids(length=1)])
def test_no_labels_give_a_zero_loss_and_zero_gradients(build, tokens):
    model = build()
    loss = model.loss(tokens, torch.full_like(tokens, -100))
    assert loss == 0 and not any(grad.any() for grad in gradients(model, loss).values())


def test_the_loss_is_causal_on_an_architecture_that_is_not():
    model = tiny(BaseModel)
    close(model.loss(ids()), plain_loss(model(ids(), attention_mask=-1)[0], ids()))


def test_a_frozen_head_gets_no_gradient_work():
    model = tiny()
    model.get_mixin("gpt2-final").requires_grad_(False)
    with Operations() as operations:
        loss = model.loss(ids())
    close(gradients(model, loss), gradients(model, plain_loss(model(ids())[0], ids())))
    assert not operations.count("addmm_")


@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_stays_near_fp32(autocast):
    model = tiny(tie_word_embeddings=True)
    expected = gradients(model, model.loss(ids(4, 30)))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = (model if autocast else model.bfloat16()).loss(ids(4, 30))
    assert loss.dtype == torch.float32
    for name, grad in gradients(model, loss).items():
        assert (grad - expected[name]).norm() < 0.08 * expected[name].norm(), name


@pytest.mark.parametrize("build", [tiny, LEAN["chunked"]])
@pytest.mark.parametrize(
    ("labels", "message"),
    [(torch.full((2, 9), 97), "label 97"), (torch.full((2, 9), -1), "label -1"), (ids(length=8), "9 positions for 8")],
)
def test_bad_labels_are_explained(build, labels, message):
    with pytest.raises(InputError, match=message):
        build().loss(ids(), labels)


def test_a_four_dimensional_padding_mask_keeps_the_loss_causal():
    mask = torch.tensor([[1] * 6 + [0] * 3, [1] * 9])
    close(tiny().loss(ids(), attention_mask=mask[:, None, None]), tiny().loss(ids(), attention_mask=mask))


def test_a_mask_of_keys_for_each_head_keeps_the_loss_causal():
    model, mask = tiny(), torch.ones(2, 4, 1, 9)
    mask[:, 0, :, 2] = 0
    expected = plain_loss(model(ids(), attention_mask=mask * torch.ones(9, 9).tril())[0], ids())
    close(model.loss(ids(), attention_mask=mask), expected)


def test_rows_added_to_the_head_count():
    model = tiny()
    head = model.get_mixin("gpt2-final").lm_head
    head.weight = torch.nn.Parameter(torch.cat([head.weight, torch.randn(20, 32)]))
    close(model.loss(ids()), plain_loss(model(ids())[0], ids()))
