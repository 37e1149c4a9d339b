"""The calls that users of transformers type: `labels=`, `inputs_embeds=`, `.device` and `.dtype`."""

import copy
import gc
import os
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_outputs_to_fp32
from torch.utils.checkpoint import checkpoint

from families import CASES, for_transformers
from sat import AutoModel, BaseMixin, BaseModel, KVCache, hook, non_conflict, tokenwise
from sat.errors import InputError, SatWarning
from sat.model import BertModel, GPT2Model, T5Model
from sat.model.mixins import LoraMixin
from support import ROOT, SHARED, Operations, close, differ, gradients, ids, plain_loss, python, randomize, tiny


def both(name, published):
    return AutoModel.from_pretrained(published(name))[0], CASES[name].cls.from_pretrained(published(name))


def padded(length=9):
    tokens, mask = ids(length=length, vocab=50), torch.arange(length) < torch.tensor([[length - 3], [length]])
    return {"input_ids": tokens, "attention_mask": mask.long()}, tokens.masked_fill(~mask, -100)


class Capped(BaseMixin):
    @tokenwise
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return 2 * torch.tanh(old_impl(hidden_states, **kw_args) / 2)


class Unmarked(BaseMixin):
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states.cumsum(1), **kw_args)


class Penalty(BaseMixin):
    loss_weights = {"penalty": 0.5}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 1)

    @hook
    def head_forward(self, hidden_states, **kw_args):
        return {"penalty": self.linear(hidden_states).square().mean()}


HEADS = {"stock": BaseMixin, "hooked": Capped, "lora": lambda: LoraMixin(r=2, targets=["lm_head"])}


def with_head(make, **settings):
    model = tiny(**settings)
    model.add_mixin("head", make())
    return randomize(model)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert", "roberta", "vit"])
def test_the_loss_and_the_logits_equal_transformers(name, published):
    (model, theirs), (inputs, labels) = both(name, published), padded()
    inputs = CASES[name].inputs() if name == "vit" else inputs
    labels = {"t5": labels[:, 2:].contiguous(), "roberta": torch.tensor([1, 0]), "vit": torch.tensor([1, 0])}.get(
        name, labels
    )
    output, expected = model(**inputs, labels=labels), theirs(**for_transformers(inputs), labels=labels)
    close(output.loss, expected.loss)
    close(output.logits[1], expected.logits[1])
    assert output[0] is output.logits and type(output[0]) is torch.Tensor and model(**CASES[name].inputs()).loss is None
    close(
        gradients(model, output.loss), gradients(model, model.loss(*[None] * (name == "vit"), **inputs, labels=labels))
    )


def test_t5_takes_labels_beside_the_decoders_ids_in_both_spellings(published):
    (model, theirs), source, fed, labels = both("t5", published), *(ids(vocab=50, seed=seed) for seed in range(3))
    expected = theirs(input_ids=source, decoder_input_ids=fed, labels=labels)
    for output in (model(source, decoder_input_ids=fed, labels=labels), model(source, fed, labels=labels)):
        close((output.loss, output.logits), (expected.loss, expected.logits))
    close(output[0], expected.encoder_last_hidden_state)


@pytest.mark.parametrize("make", [*HEADS.values(), Unmarked, Penalty])
@pytest.mark.filterwarnings("ignore:The loss is holding")
def test_every_route_gives_the_loss_method_and_differentiable_logits(make):
    model, (inputs, _) = with_head(make), padded()
    packed = {"input_ids": ids(), "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])}
    for given in (inputs, packed):
        output = model(**given, labels=given["input_ids"])
        found = output.loss + output[0].sin().mean()
        expected = model.loss(**given) + model(**given)[0].sin().mean()
        close((found, gradients(model, found)), (expected, gradients(model, expected)))


@pytest.mark.parametrize("kind", [*HEADS, "t5", "bert"])
def test_a_training_step_holds_no_full_logits_even_in_accelerates_wrapper(kind):
    cls = {"t5": T5Model, "bert": BertModel}.get(kind, GPT2Model)
    model, tokens = with_head(HEADS.get(kind, BaseMixin), cls=cls, vocab_size=1001).train(), ids(4, 40)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    with Operations() as seen:
        output = model(tokens, labels=tokens)
        output.loss.backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert seen.largest(1001) < tokens.numel() * 1001 / 2
    assert output.logits.shape == (4, 40, 1001) and output.logits.dtype is torch.float32


@pytest.mark.parametrize("kind", HEADS)
def test_logits_read_late_are_those_of_the_call(kind):
    model, tokens = with_head(HEADS[kind]), ids()
    expected, output = model(tokens)[0], model(tokens, labels=tokens)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    close(output.logits, expected)
    with model.using(late=LoraMixin(targets=["lm_head"]), capped=Capped()), torch.no_grad():
        expected, output = randomize(model, 3)(tokens)[0], model(tokens, labels=tokens)
    close(output.logits, expected)
    assert not output.logits.requires_grad
    output = model(tokens, labels=tokens)
    randomize(model, 4)
    with pytest.raises(InputError, match=r"Read out\.logits before"):
        output[0]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.float().contiguous(),
        lambda x: x.clone().mul_(3),
        lambda x: x.div_(2),
        Doubled.apply,
        lambda x: Doubled.apply(x.float()),
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    ],
)
def test_unpacked_logits_are_as_good_as_any_tensor(use):
    model, tokens = with_head(Capped), ids()
    logits, *layers = output = model(tokens, labels=tokens)
    assert isinstance(output, list) and len(layers) == 2 and logits.requires_grad
    found, expected = plain_loss(use(logits), tokens), plain_loss(use(model(tokens)[0]), tokens)
    close((found, gradients(model, found)), (expected, gradients(model, expected)))


def test_an_output_is_copied_whole_and_freed_at_once():
    model, tokens = tiny(), ids()
    with torch.no_grad():
        twin = copy.deepcopy(model(tokens, labels=tokens))
    close((twin.loss, twin[0]), (model.loss(tokens), model(tokens)[0]))
    gc.disable()
    try:
        output = model(tokens, labels=tokens, output_hidden_states=True)
        output.loss.backward()
        alive = weakref.ref(output[-1]["hidden_states"])
        del output
        assert alive() is None
    finally:
        gc.enable()


class Margin(BaseMixin):
    @tokenwise
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        self.seen = [*getattr(self, "seen", []), kw_args["labels"]]
        return old_impl(hidden_states, **kw_args) - F.one_hot(kw_args["labels"], 97)


class MarginInAHelper(BaseMixin):
    @tokenwise
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) - self._margin(**kw_args)

    def _margin(self, labels, **kw_args):
        return F.one_hot(labels, 97)


@pytest.mark.parametrize("cls", [Margin, MarginInAHelper])
def test_a_head_that_reads_the_labels_gets_them_whole(cls):
    model, tokens, mixin = tiny(), ids(), cls()
    expected = model(tokens)[0] - F.one_hot(tokens, 97)
    with model.using(margin=mixin):
        output = model(tokens, labels=tokens)
    close((output[0], output.loss), (expected, plain_loss(expected, tokens)))
    assert cls is MarginInAHelper or [labels is tokens for labels in mixin.seen] == [True]


@pytest.mark.parametrize("cls", [GPT2Model, BaseModel, BertModel])
@pytest.mark.parametrize("labels", [torch.tensor([3, 1]), torch.ones(2, 9), ids() + 97, -ids(), ["a", "b"]])
def test_labels_with_another_purpose_are_an_error_only_for_the_loss(cls, labels):
    class Reads(BaseMixin):
        @non_conflict
        def mlp_forward(self, hidden_states, old_impl, **kw_args):
            assert kw_args["labels"] is labels
            return old_impl(hidden_states, **kw_args)

    model = tiny(cls)
    expected = model(ids())[0]
    with model.using(reads=Reads()):
        output = model(ids(), labels=labels)
    close(output[0], expected)
    with pytest.raises(InputError, match=r"label|both directions"):
        _ = output.loss
    output.loss = 5
    assert output.loss == 5


def test_sats_call_has_a_loss_under_its_own_mask_and_none_if_it_could_see_the_answers():
    model, tokens, positions = tiny(BaseModel), ids(), torch.arange(9)[None]
    close(model(tokens, positions, torch.ones(1, 1, 9, 9).tril(), labels=tokens).loss, model.loss(tokens))
    with pytest.raises(InputError, match="attention_mask=-1"):
        _ = model(tokens, labels=tokens).loss


@pytest.mark.slow
def test_lent_weights_and_compiled_code_give_the_same():
    model, other, tokens = tiny(num_layers=1), tiny(num_layers=1, seed=1), ids()
    weights = {name: p.detach() for name, p in other.named_parameters()}
    compiled = torch.compile(other, fullgraph=True, backend="eager")
    for output in (
        torch.func.functional_call(model, weights, tokens, {"labels": tokens}),
        compiled(tokens, labels=tokens),
    ):
        close((output.loss, output[0]), (other.loss(tokens), other(tokens)[0]))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "roberta", "t5"])
def test_inputs_embeds_equals_transformers(name, published):
    (model, theirs), (inputs, labels) = both(name, published), padded()
    x = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    given = {"inputs_embeds": x, "attention_mask": inputs["attention_mask"]}
    given["labels"] = torch.tensor([1, 0]) if name == "roberta" else labels
    given |= {"token_type_ids": ids() % 2} if name == "bert" else {}
    output, expected = model(**given), theirs(**given)
    close((output.loss, output.logits[1], model.loss(**given)), (expected.loss, expected.logits[1], expected.loss))
    close(torch.autograd.grad(output.loss, x), torch.autograd.grad(expected.loss, x))
    if name == "t5":
        given = {"input_ids": inputs["input_ids"], "decoder_inputs_embeds": x}
        close(model(**given)[0], theirs(**given).logits)


def test_inputs_embeds_goes_through_the_cache_and_the_hooks_get_no_ids():
    class Watches(BaseMixin):
        @non_conflict
        def word_embedding_forward(self, input_ids, old_impl, **kw_args):
            seen.append(input_ids)
            return old_impl(input_ids, **kw_args)

    model, cache, seen = tiny(), KVCache(), []
    expected, x = model(ids())[0], model.transformer.word_embeddings(ids())
    with model.using(watch=Watches()):
        steps = [model(inputs_embeds=x[:, :5], kv_cache=cache)[0], model(ids()[:, 5:], kv_cache=cache)[0]]
    close(torch.cat(steps, 1), expected)
    assert seen[0] is None


class AddsEmbeddings(BaseMixin):
    def word_embedding_forward(self, input_ids, **kw_args):
        return self.transformer.word_embeddings(input_ids) + kw_args["inputs_embeds"]


def test_ids_and_embeddings_together_need_a_hook_that_takes_both():
    model, t5, x = tiny(), tiny(T5Model), torch.randn(2, 9, 32)
    for call in (model, tiny(BertModel), lambda *a, **k: t5(*a, ids(), **k)):
        with pytest.raises(InputError, match="both input_ids and inputs_embeds"):
            call(ids(), inputs_embeds=x)
    expected = model(inputs_embeds=model.transformer.word_embeddings(ids()) + x)[0]
    with model.using(adds=AddsEmbeddings()):
        close(model(ids(), inputs_embeds=x)[0], expected)
    for side in (t5.encoder, t5.decoder):
        with side.using(adds=AddsEmbeddings()):
            assert differ(t5(ids(), ids(), inputs_embeds=x).logits, t5(ids(), ids(), inputs_embeds=0 * x).logits)
    with pytest.raises(InputError, match="inputs_embeds must be"):
        model(inputs_embeds=ids())


@pytest.mark.parametrize("cls", [GPT2Model, T5Model])
def test_device_and_dtype_follow_the_weights(cls):
    model = tiny(cls)
    assert (model.device, model.dtype) == (torch.device("cpu"), torch.float32)
    model.to("meta", torch.bfloat16)
    assert (model.device, model.dtype) == (torch.device("meta"), torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", ["on_a_stand_in_device.py", "training_on_a_stand_in_device.py", "limits_on_a_stand_in_device.py"]
)
def test_inputs_on_the_cpu_follow_the_model_to_its_device(script, tmp_path):
    if not (SHARED / "fake-cuda").is_dir() or not torch.__version__.startswith("2.13"):
        pytest.skip(f"needs the stand-in device in {SHARED}, which is made for torch 2.13")
    path = os.pathsep.join(map(str, [ROOT, SHARED / "fake-cuda"]))
    result = python(ROOT / "tests" / script, env={"PYTHONPATH": path}, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


class Tempered(BaseMixin):
    def __init__(self):
        super().__init__()
        self.temperature = 2.0
        self.register_buffer("offset", torch.zeros(97))

    @non_conflict
    @tokenwise
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) / self.temperature + self.offset


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.get_mixin("it"), "temperature", 0.5),
        lambda model: model.get_mixin("it").offset.add_(1),
        lambda model: model.load_state_dict(tiny(seed=1).state_dict(), strict=False),
        lambda model: model.half(),
    ],
)
def test_logits_that_are_read_late_are_those_of_the_call(change):
    model = tiny()
    model.add_mixin("it", Tempered())
    with torch.no_grad():
        expected, output = model(ids())[0], model(ids(), labels=ids())
    change(model)
    close(output.logits, expected)


def test_a_four_dimensional_padding_mask_gives_the_causal_loss_and_leaves_the_logits_alone():
    model, tokens = tiny(), ids()
    mask = torch.tensor([[1] * 6 + [0] * 3, [1] * 9])[:, None, None]
    expected = plain_loss(model(tokens)[0], tokens.masked_fill(mask[:, 0, 0] == 0, -100))
    with pytest.warns(SatWarning, match="second, causal pass"):
        output = model(tokens, attention_mask=mask, labels=tokens)
    close(output.loss, expected)
    close(gradients(model, output.loss), gradients(model, expected))
    close(model.loss(tokens, attention_mask=mask), expected)
    close(output.logits, model(tokens, attention_mask=mask)[0])


def test_a_padding_mask_gives_no_next_token_loss_on_an_architecture_that_is_not_causal():
    output = tiny(is_causal=False)(ids(), attention_mask=torch.ones(2, 1, 1, 9), labels=ids())
    with pytest.raises(InputError, match="both directions"):
        output.loss.backward()
