"""A row of packed documents gives the loss and the gradients of those documents alone, and costs what they cost."""

import random

import pytest
import torch

from recurrence import GatedRecurrence, ShortConvolution
from sat import BaseMixin, KVCache, hook, non_conflict, tokenwise
from sat.data_utils import collate
from sat.data_utils.packing import join_samples
from sat.errors import InputError
from sat.model import BloomModel, GPT2Model, GPTNeoModel, LLaMAModel, MistralModel, MixtralModel, Qwen3Model
from sat.model.fast_paths import undeclared_for_packing
from sat.model.loss import log_probs_and_hits
from sat.model.mixins import AdapterMixin, LoraMixin, PrefixTuningMixin, QuantizeMixin
from sat.model.official.blocks import RouterMixin
from sat.testing import MixinCheckError, check_mixin
from support import Operations, close, differ, gradients, ids, randomize, tiny


class CountsFromThree(BaseMixin):
    @hook
    def position_ids_forward(self, position_ids, **kw_args):
        return position_ids + 3


class CappedLogits(BaseMixin):
    @non_conflict
    @tokenwise
    def final_forward(self, logits, old_impl, **kw_args):
        return 3 * old_impl(logits, **kw_args).tanh()


class PenalisesEachRow(BaseMixin):
    """Keeps documents apart in every output, but its loss weighs rows alike."""

    def __init__(self):
        super().__init__()
        self.loss_weights = {"size": 1.0}

    @hook
    def head_forward(self, hidden_states, real_tokens, **kw_args):
        real = torch.ones(hidden_states.shape[:2]) if real_tokens is None else real_tokens
        return {"size": ((hidden_states[..., 0] * real).sum(1) / real.sum(1)).square().mean()}


#: Each is a model's class, its settings, and its added mixins.
BUILT_IN = {
    "learned positions": (GPT2Model, {}, list),
    "rotary": (LLaMAModel, {"num_multi_query_heads": 2}, list),
    "qk norm": (Qwen3Model, {}, list),
    "alibi": (BloomModel, {}, list),
    "window": (MistralModel, {"sliding_window": 5}, list),
    "local layers": (GPTNeoModel, {"sliding_window": 4, "sliding_layers": [1]}, list),
    "experts": (MixtralModel, {"num_experts": 4, "balancing_loss_weight": 0.5}, list),
    "prefix": (GPT2Model, {}, lambda: [PrefixTuningMixin(2, 8, 4, 3)]),
    "alibi and prefix": (BloomModel, {}, lambda: [PrefixTuningMixin(2, 8, 4, 3)]),
    "adapters": (LLaMAModel, {}, lambda: [QuantizeMixin(8), LoraMixin(r=2), AdapterMixin(2, 32, 4)]),
    "tokenwise head": (GPT2Model, {}, lambda: [CappedLogits()]),
}
OTHERS = {
    "layer_state": (GPT2Model, {}, lambda: [ShortConvolution(2, 32), GatedRecurrence(2, 32)]),
    "own positions": (GPT2Model, {}, lambda: [CountsFromThree()]),
}


def build(cls, settings, mixins):
    model = tiny(cls, max_sequence_length=400, **settings)
    for number, mixin in enumerate(mixins()):
        model.add_mixin(f"added{number}", mixin)
    return randomize(model, trainable_only=True)


def documents(lengths, seed=0):
    rng, made = random.Random(seed), []
    for length in lengths:
        tokens = torch.randint(97, (length,), generator=torch.Generator().manual_seed(rng.getrandbits(30))).numpy()
        labels = tokens.copy()
        labels[: rng.randrange(1, length)] = -100
        made.append({"input_ids": tokens, "labels": labels})
    return made


@pytest.mark.parametrize("lengths", [(7, 2, 11, 3, 9), (300, 2, 40, 190, 9)], ids=["short", "long"])
@pytest.mark.parametrize("name", BUILT_IN | OTHERS)
@pytest.mark.quick_cases(12)
def test_packed_rows_give_the_unpacked_loss_gradients_and_validation(name, lengths):
    model, alone = build(*(BUILT_IN | OTHERS)[name]), documents(lengths)
    assert bool(undeclared_for_packing(model)) == (name == "own positions")

    def results(samples):
        batch = collate(samples, 0)
        loss = model.loss(**batch)
        extra = {key: batch.pop(key) for key in {"document_ids"} & batch.keys()}
        with torch.no_grad():
            scores = log_probs_and_hits(model, batch["input_ids"], batch["labels"], batch["attention_mask"], extra)
            from_forward = model(**batch, **extra).loss
        return loss, from_forward, gradients(model, loss), [x.sum() / 100 for x in scores]

    expected = results(alone)
    close(results([join_samples(alone)]), expected, 1e-4)
    close(results([join_samples(alone[:4]), join_samples(alone[4:])]), expected, 1e-4)


DOCUMENTS = torch.tensor([[7] * 4 + [3] * 2 + [7] * 3])
MASKS = {"omitted": {}, "causal": {"attention_mask": -1}, "padding": {"attention_mask": torch.ones(2, 9)}}
MASKS["pattern"] = {"attention_mask": torch.ones(1, 1, 9, 9).tril()}


@pytest.mark.parametrize("mask", MASKS)
def test_a_callers_document_ids_part_attention_under_any_mask(mask):
    model, tokens = tiny(), ids()
    parts = tokens.split([4, 2, 3], 1)
    output = model(tokens, labels=tokens, document_ids=DOCUMENTS, **MASKS[mask])
    close(output[0], torch.cat([model(part)[0] for part in parts], 1))
    expected = sum(model.loss(part) * (part.size(1) - 1) for part in parts) / 6
    close([output.loss, model.loss(tokens, document_ids=DOCUMENTS, **MASKS[mask])], [expected] * 2)
    assert differ(output[0], model(tokens)[0])


def test_document_ids_that_cannot_be_obeyed_are_refused():
    with pytest.raises(InputError, match=r"document_ids has shape \[1, 8\]"):
        tiny()(ids(), document_ids=DOCUMENTS[:, 1:])
    with pytest.raises(InputError, match="a cache holds one document"):
        tiny()(ids(), document_ids=DOCUMENTS, kv_cache=KVCache())


@pytest.mark.parametrize("name", ["rotary", "alibi", "window", "prefix"])
@pytest.mark.quick_cases(2)
def test_attention_costs_by_document_in_forward_and_backward(name):
    model = build(*BUILT_IN[name])

    def costs(count):
        with Operations() as seen:
            model.loss(**collate([join_samples(documents([200] * count))], 0)).backward()
        calls = [args for operation, _, args in seen.seen if "scaled_dot_product" in operation]
        pairs = sum(args[0].size(2) * args[2].size(2) for args in calls)
        elements = sum(
            shape.numel() for operation, shapes, _ in seen.seen for shape in shapes if "view" not in operation
        )
        return torch.tensor([pairs, elements])

    few, many = costs(5), costs(20)
    assert (few > 0).all() and (many < 4.8 * few).all()


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_head_sees_only_the_positions_with_a_label(is_packed):
    alone = documents([20, 20])
    for document in alone:
        document["labels"][:] = [-100] * 16 + [5] * 4
    batch = collate([join_samples(alone)] if is_packed else alone, 0)
    for model in (tiny(), build(*BUILT_IN["tokenwise head"])):
        with torch.no_grad(), Operations() as seen:
            log_probs_and_hits(model, batch["input_ids"], batch["labels"], batch["attention_mask"], {})
            model.log_probs(**batch)
        products = [shapes[0] for operation, shapes, _ in seen.seen if "mm" in operation and shapes[0][-1] == 97]
        assert sum(shape[:-1].numel() for shape in products) == 2 * 8


def test_check_mixin_compares_the_packed_loss():
    with pytest.raises(MixinCheckError, match="packed documents: the loss is off") as caught:
        check_mixin(PenalisesEachRow, skip=["compile", "cache", "save and load"])
    assert list(caught.value.failures) == ["packed documents"]


def test_a_subclass_that_adds_code_must_declare_packing_again():
    class Reweighted(RouterMixin):
        @hook
        def head_forward(self, hidden_states, **kw_args):
            return super().head_forward(hidden_states, **kw_args)

    model = tiny(num_experts=2)
    model.add_mixin("router", Reweighted(2, 32, 2))
    assert "'router'" in undeclared_for_packing(model)[0]
