"""Prompts of very different lengths run in groups, and give the tokens of the padded batch."""

import pytest
import torch

from families import FAMILIES
from sat import AutoModel, BaseMixin, KVCache, non_conflict, tokenwise
from sat.generation import grouping
from sat.model import LLaMAModel
from sat.model.mixins import ActivationMixin, LoraMixin
from support import byte_tokenizer, ids, randomize, tiny

LENGTHS = torch.tensor([2, 34, 3, 13, 1, 3, 12])
PROMPTS = ids(7, 34)
BATCH = {"attention_mask": (torch.arange(34) >= 34 - LENGTHS[:, None]).long(), "max_new_tokens": 8}
VECTORS = torch.randn(7, 32, generator=torch.Generator().manual_seed(0))
ENDS = {"eos_token_id": list(range(25))}
OPTIONS = [
    {},
    {"temperature": 1.5, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.3, "min_new_tokens": 2} | ENDS,
    {"num_beams": 3, "no_repeat_ngram_size": 2} | ENDS,
]


@pytest.fixture
def cheap_groups(monkeypatch):
    """Split even these short prompts: into those of up to 3 tokens, of 12 or 13, and of 34."""
    monkeypatch.setattr(grouping, "_CPU_STEP_TOKENS", 1)


@pytest.fixture
def prefills(monkeypatch):
    """The rows and the length of each pass that fills an empty cache."""
    seen, begin_pass = [], KVCache.begin_pass

    def record(cache, new, batch):
        if cache.length == 0:
            seen.append((batch, new))
        begin_pass(cache, new, batch)

    monkeypatch.setattr(KVCache, "begin_pass", record)
    return seen


def adding(term, mark=tokenwise, **traits):
    """A mixin that adds `term(hidden_states, kw_args)` to each MLP's output."""

    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + term(hidden_states, kw_args)

    return type("Adding", (BaseMixin,), {"mlp_forward": mark(non_conflict(mlp_forward)), **traits})()


def assert_equals_the_padded_batch(model, **options):
    expected = model.generate(PROMPTS, use_cache=False, **BATCH | options)
    assert torch.equal(model.generate(PROMPTS, **BATCH | options), expected)


@pytest.mark.parametrize("options", OPTIONS, ids=["greedy", "sampled", "beams"])
def test_groups_give_the_tokens_of_the_padded_batch(options, cheap_groups, prefills):
    model = tiny(LLaMAModel)
    model.add_mixin("lora", LoraMixin())
    randomize(model).add_mixin("steer", adding(lambda x, kw_args: kw_args["vectors"][:, None] * kw_args["gain"]))
    keywords = {"vectors": VECTORS, "gain": torch.tensor(2.0)}
    assert_equals_the_padded_batch(model, **options, **keywords)
    assert prefills == [(4, 3), (2, 13), (1, 34)]


def test_a_shared_keyword_as_long_as_a_group_does_not_follow_its_beams(cheap_groups, prefills):
    model = tiny()
    model.add_mixin("steer", adding(lambda x, kw_args: kw_args["by_layer"][kw_args["layer_id"]]))
    assert_equals_the_padded_batch(model, by_layer=VECTORS[:2], num_beams=2)
    assert len(prefills) == 3


def test_a_stream_of_texts_keeps_the_order_of_its_prompts(cheap_groups, prefills):
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    prompts, options = ["ab", "a rather longer prompt here", "c", "ab"], {"max_new_tokens": 6, "top_k": 9, "seed": 0}
    texts = ["".join(pieces) for pieces in zip(*model.stream(prompts, **options), strict=True)]
    assert texts == model.generate(prompts, use_cache=False, **options)
    assert prefills == [(2, 2), (1, 27)]  # the repeated prompt still runs once


def test_only_a_split_that_pays_is_made(prefills):
    model = tiny(num_layers=1, max_sequence_length=300)
    for rows, expected in ((2, [(2, 200)]), (40, [(39, 5), (1, 200)])):
        mask = torch.ones(rows, 200, dtype=torch.long)
        mask[1:, 5:] = 0
        prefills.clear()
        model.generate(ids(rows, 200), attention_mask=mask, max_new_tokens=20)
        assert prefills == expected


class Counting(BaseMixin):
    rows = 0

    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        self.rows = len(hidden_states)
        return old_impl(hidden_states, **kw_args)


def at_column_33(x, kw_args):
    return (torch.arange(x.size(1)) + (kw_args["key_positions"].size(1) - x.size(1)) == 33)[:, None] * VECTORS[0]


def where_marked(x, kw_args):
    marks = kw_args["marks"]
    return marks[:, :, None] * 0.0 if marks.size(1) == x.size(1) else 0


def from_each_start(x, kw_args):
    """Acts only from a position on, which a trial on one token does not reach."""
    term = torch.zeros_like(x)
    for row, positions in enumerate(kw_args["position_ids"].expand(len(x), -1)):
        term[row, positions >= kw_args["starts"][row]] = 5 * VECTORS[0]
    return term


class FavouringByRow(BaseMixin):
    cacheable = True

    @tokenwise
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + 100 * torch.eye(97)[3 : 3 + len(hidden_states), None]


NEED_THE_PADDED_BATCH = {
    "undeclared": lambda: (adding(at_column_33, mark=lambda hook: hook), {}),
    "only cacheable": lambda: (adding(at_column_33, mark=lambda hook: hook, cacheable=True), {}),
    "observes": lambda: (ActivationMixin("mlp_forward"), {}),
    "records": lambda: (Counting(), {}),
    "rows in a closure": lambda: (adding(lambda x, kw_args: VECTORS[:, None]), {}),
    "rows in a list": lambda: (adding(lambda x, kw_args: VECTORS[kw_args["rows"], None]), {"rows": [*range(7)]}),
    "rows in a list that acts later": lambda: (adding(from_each_start), {"starts": LENGTHS.tolist()}),
    "rows in an array that acts later": lambda: (adding(from_each_start), {"starts": LENGTHS.numpy()}),
    "rows in a head": lambda: (FavouringByRow(), {}),
    "rows by chance": lambda: (adding(lambda x, kw_args: kw_args["table"][0]), {"table": VECTORS}),
    "positions": lambda: (adding(where_marked), {"marks": torch.ones(7, 34)}),
}


@pytest.mark.parametrize("name", NEED_THE_PADDED_BATCH)
def test_a_hook_that_groups_could_change_gets_the_padded_batch(name, cheap_groups, prefills):
    model, (mixin, keywords) = tiny(), NEED_THE_PADDED_BATCH[name]()
    model.add_mixin("hook", mixin)
    assert_equals_the_padded_batch(model, **keywords)
    assert prefills == [(7, 34)]


@pytest.mark.parametrize(("trained", "groups"), [(20, 1), (37, 1), (44, 3)])
def test_longrope_is_split_only_if_no_row_passes_its_trained_length(trained, groups, cheap_groups, prefills):
    scaling = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": trained}
    scaling |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 8.0]}
    assert_equals_the_padded_batch(tiny(LLaMAModel, rotary_scaling=scaling))
    assert len({rows for rows, _ in prefills}) == groups


@pytest.mark.parametrize("name", [name for name, case in FAMILIES.items() if case.kind == "decoder"])
@pytest.mark.quick_cases(1)
def test_each_family_decodes_in_groups(name, published, monkeypatch, prefills):
    monkeypatch.setattr(grouping, "_CPU_STEP_TOKENS", 0)
    model, inputs = AutoModel.from_pretrained(published(name))[0], FAMILIES[name].inputs()
    options = {key: inputs[key] for key in ("input_ids", "attention_mask")} | {"max_new_tokens": 4, "eos_token_id": []}
    assert torch.equal(model.generate(**options), model.generate(**options, use_cache=False))
    assert len(prefills) > 1
