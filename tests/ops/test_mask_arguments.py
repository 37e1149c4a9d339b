"""What a call's mask and positions say: packed documents, the keywords that hooks get, and memory on long inputs."""

import random

import pytest
import torch
import torch.nn.functional as F

from families import FAMILIES, VOCABULARY
from sat import BaseMixin, KVCache, hook, last_positions, non_conflict
from sat.errors import InputError
from sat.evaluation import perplexity
from sat.kernels import attention as kernel
from sat.model import AutoModel, EncoderDecoderModel, GPT2Model, T5Model
from sat.model.mixins import PrefixTuningMixin, ScoreHeadMixin
from sat.model.official.blocks import ALiBiMixin, SlidingWindowMixin
from sat.ops import biases
from support import Operations, close, gradients, ids, tiny

PACKED = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4]])
DOCUMENTS = torch.tensor([[0, 0, 0, 1, 2, 2, 2, 2, 2]])
LEFT_PADDED = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])


class OwnForward(GPT2Model):
    def forward(self, input_ids, position_ids=None, attention_mask=None, **kw_args):
        assert isinstance(attention_mask, torch.Tensor | int)
        return super().forward(input_ids, position_ids, attention_mask, **kw_args)


class SeesAllPositions(BaseMixin):
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args)


class PassOn(BaseMixin):
    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(hidden_states, mask, **kw_args)


def with_route(route, **settings):
    """A model whose loss is fused, or holds the full logits for either of the two reasons."""
    model = tiny(OwnForward if route == "own forward" else GPT2Model, **settings)
    if route == "own head":
        model.add_mixin("head", SeesAllPositions())
    return model


ROUTES = ["fused", "own head", "own forward"]
pytestmark = pytest.mark.filterwarnings("ignore:The loss is holding the full logits")


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "mixtral", "bloom", "gpt-neo", "bert"])
def test_packed_documents_are_each_as_if_alone(published, name, monkeypatch):
    model, draw = AutoModel.from_pretrained(published(name))[0].eval(), random.Random(name)
    for is_long in (False, True):
        if is_long:
            monkeypatch.setattr(biases, "SHORT_QUERIES", 1)
            monkeypatch.setattr(biases, "SHORT_PAIRS", 0)
            for limit in ("MAX_JOINED_LENGTH", "MIN_BLOCK_QUERIES", "MAX_BLOCK_QUERIES"):
                monkeypatch.setattr(f"sat.ops.attention.{limit}", 4)
        tokens = ids(2, 20, VOCABULARY)
        rows = [row.tensor_split(sorted(draw.sample(range(1, 20), 3))) for row in tokens]
        positions = torch.stack([torch.cat([torch.arange(len(document)) for document in row]) for row in rows])
        alone = torch.stack([torch.cat([model(document[None])[0][0] for document in row]) for row in rows])
        close(model(tokens, position_ids=positions)[0], alone)


def test_the_flattening_collators_batch_gives_transformers_loss(published):
    from transformers import DataCollatorWithFlattening

    theirs, model = FAMILIES["llama"].build(), AutoModel.from_pretrained(published("llama"))[0].eval()
    batch = DataCollatorWithFlattening()([{"input_ids": ids(1, n, seed=n)[0].tolist()} for n in (5, 1, 7)])
    close(model.loss(**batch), theirs(**batch, use_cache=False).loss)


@pytest.mark.parametrize("route", ROUTES)
def test_no_document_predicts_the_next_ones_first_token(route):
    model, tokens = with_route(route), ids(1)
    alone = (2 * model.loss(tokens[:, :3]) + 4 * model.loss(tokens[:, 4:])) / 6
    close(gradients(model, model.loss(tokens, position_ids=PACKED)), gradients(model, alone))
    if route != "own forward":  # its None is full attention
        close(model(tokens, PACKED, labels=tokens).loss, alone)


@pytest.mark.parametrize(
    ("positions", "mask"),
    [
        (PACKED, {"attention_mask": -1}),
        (PACKED, {"attention_mask": torch.ones(2, 9)}),
        (torch.tensor([[0, 1, 2, 20, 21, 22, 40, 41, 42]]), {}),
        (torch.tensor([[0, 1, 2, 2, 2, 2, 3, 4, 5]]), {}),
    ],
)
def test_a_row_is_one_document_if_a_mask_is_given_or_its_positions_never_start_again(positions, mask):
    close(tiny()(ids(), positions, **mask)[0], tiny()(ids(), positions, torch.ones(1, 1, 9, 9).tril())[0])


def test_positions_do_not_pack_an_image_or_an_encoder_decoder(published):
    vit, pair = AutoModel.from_pretrained(published("vit"))[0].eval(), tiny(EncoderDecoderModel)
    image = torch.randn(2, 3, 12, 12)
    close(vit(None, torch.zeros(2, 10).long(), image=image)[0], vit(image)[0])
    masks = {"enc_attention_mask": torch.ones(1, 1), "dec_attention_mask": -1}
    close(pair(ids(), PACKED, ids(), PACKED).logits, pair(ids(), PACKED, ids(), PACKED, **masks).logits)


def test_a_cache_refuses_packed_documents():
    with pytest.raises(InputError, match="one document in each row"):
        tiny()(ids(), PACKED, kv_cache=KVCache())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_documents_hold_where_values_cannot_be_read():
    model, positions = tiny(), torch.cat([PACKED, torch.arange(9)[None]])
    expected = model(ids(), positions)[0]
    close(torch.compile(model, fullgraph=True, backend="eager")(ids(), positions)[0], expected)
    close(torch.vmap(lambda *row: model(*row)[0][0])(ids()[:, None], positions[:, None]), expected)
    padded = torch.vmap(lambda row, real: model(row, attention_mask=real)[0][0])(ids()[:, None], LEFT_PADDED[:, None])
    close(padded, model(ids(), attention_mask=LEFT_PADDED)[0])


class Marks(BaseMixin):
    """Records `real_tokens` and `document_ids` at each point, and puts `added` tokens before the text."""

    def __init__(self, added=0):
        super().__init__()
        self.seen, self.added = {}, added

    def record(self, point, args, old_impl, kw_args):
        self.seen[point] = kw_args["real_tokens"], kw_args["document_ids"]
        return old_impl(*args, **kw_args)

    @non_conflict
    def word_embedding_forward(self, *args, old_impl, **kw_args):
        return F.pad(self.record("words", args, old_impl, kw_args), (0, 0, self.added, 0))

    @non_conflict
    def embedding_forward(self, *args, old_impl, **kw_args):
        return self.record("embedding", args, old_impl, kw_args)

    @non_conflict
    def mlp_forward(self, *args, old_impl, **kw_args):
        return self.record("mlp", args, old_impl, kw_args)

    @hook
    def head_forward(self, hidden_states, real_tokens, document_ids, **kw_args):
        self.seen["head"] = real_tokens, document_ids
        return hidden_states.sum()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("given", "real", "documents"),
    [
        ({}, None, None),
        ({"attention_mask": torch.ones(2, 9)}, None, None),
        ({"attention_mask": torch.ones(1, 1, 9, 9).tril()}, None, None),
        ({"attention_mask": LEFT_PADDED}, LEFT_PADDED.bool(), None),
        ({"attention_mask": LEFT_PADDED.flip(1), "position_ids": PACKED}, LEFT_PADDED.flip(1).bool(), None),
        ({"attention_mask": LEFT_PADDED[:, None, None] * torch.ones(9, 9).tril()}, LEFT_PADDED.bool(), None),
        ({"position_ids": PACKED}, None, DOCUMENTS.expand(2, -1)),
    ],
)
def test_hooks_are_told_of_padding_and_documents(route, given, real, documents):
    model, marks = with_route(route), Marks()
    model.add_mixin("marks", marks)
    model.loss(ids(), **given, with_heads=True)
    close(marks.seen, dict.fromkeys(["words", "embedding", "mlp", "head"], (real, documents)))


@pytest.mark.parametrize("point", ["word_embedding_forward", "embedding_forward", "mlp_forward"])
def test_a_token_shift_stops_at_documents_and_skips_padding(point):
    def shift(self, *args, old_impl, **kw_args):
        return last_positions(self, old_impl(*args, **kw_args), 2, kw_args).sum(2)

    model, tokens = tiny(), ids()
    model.add_mixin("shift", type("Lag", (BaseMixin,), {point: non_conflict(shift)})())
    close(model(tokens, PACKED)[0][:, 4:], model(tokens[:, 4:])[0])
    close(model(tokens, attention_mask=LEFT_PADDED)[0][:1, 3:], model(tokens[:1, 3:])[0])


def test_the_marks_cover_the_positions_that_a_hook_adds_and_not_those_in_the_cache():
    model, marks, cache = tiny(), Marks(added=2), KVCache()
    model.add_mixin("marks", marks)
    model(ids(length=7), torch.arange(9)[None], LEFT_PADDED)
    close([marks.seen[point] for point in ("embedding", "mlp")], [(LEFT_PADDED.bool(), None)] * 2)
    marks.added, more = 0, torch.tensor([[0, 1], [1, 1]])
    model(ids(), attention_mask=LEFT_PADDED, kv_cache=cache)
    model(ids(length=2), attention_mask=torch.cat([LEFT_PADDED, more], 1), kv_cache=cache)
    close(list(marks.seen.values()), [(more.bool(), None)] * 4)


def test_document_ids_that_are_no_tensor_are_left_to_the_hooks():
    model, marks = tiny(), Marks()
    model.add_mixin("marks", marks)
    model(ids(), document_ids="mine")
    assert {documents for _, documents in marks.seen.values()} == {"mine"}


def test_an_override_that_copies_its_mask_still_shows_the_padding():
    class Copies(GPT2Model):
        def forward(self, input_ids, position_ids, attention_mask, **kw_args):
            return super().forward(input_ids, position_ids, attention_mask.float(), **kw_args)

    model, marks = tiny(Copies), Marks()
    model.add_mixin("marks", marks)
    close(model.loss(ids(), attention_mask=LEFT_PADDED), tiny().loss(ids(), attention_mask=LEFT_PADDED))
    close(marks.seen["mlp"][0], LEFT_PADDED.bool())


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(2, 9).long(),),
        (LEFT_PADDED,),
        (LEFT_PADDED.flip(1).bool(),),
        (torch.ones(1, 1, 9, 9).tril(),),
        (LEFT_PADDED, torch.zeros(2, 9).long()),  # BERT's third argument in transformers is the token types
        (torch.ones(2, 9).long(), LEFT_PADDED),
    ],
)
def test_a_mask_in_the_place_of_positions_is_refused(arguments):
    with pytest.raises(InputError, match="attention_mask=mask"):
        tiny()(ids(), *arguments)


def test_a_mask_in_the_place_of_positions_is_refused_with_a_cache_and_by_an_encoder_decoder(published):
    model, cache = tiny(), KVCache()
    model(ids(length=8), kv_cache=cache)
    with pytest.raises(InputError, match="attention_mask=mask"):
        model(ids(length=1), LEFT_PADDED, kv_cache=cache)
    with pytest.raises(InputError, match="attention_mask=mask"):
        tiny(EncoderDecoderModel)(ids(), LEFT_PADDED, ids())
    with pytest.raises(InputError, match="attention_mask=mask"):
        AutoModel.from_pretrained(published("t5"))[0](ids(), LEFT_PADDED, decoder_input_ids=ids())


def test_short_documents_are_not_taken_for_a_mask():
    model, tokens = tiny(), ids(1, 4)
    close(model(tokens, torch.tensor([[0, 1, 0, 1]]))[0].view(2, 2, -1), model(tokens.view(2, 2))[0])
    real = torch.tensor([[0, 0, 1, 1]])  # transformers puts padding at position 1
    close(model(tokens, torch.tensor([[1, 1, 0, 1]]), real)[0][:, 2:], model(tokens[:, 2:])[0])


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bloom", "bert"])
def test_output_attentions_equals_transformers(published, name):
    theirs = FAMILIES[name].cls.from_pretrained(published(name), attn_implementation="eager")
    model, inputs = AutoModel.from_pretrained(published(name))[0].eval(), FAMILIES[name].inputs()
    logits, *layers = model(**inputs, output_attentions=True)
    real = inputs["attention_mask"][:, None, :, None]
    expected = theirs(**inputs, output_attentions=True).attentions
    close([layer["attentions"] * real for layer in layers], [weights * real for weights in expected])
    close(logits, model(**inputs)[0])


def test_output_attentions_has_an_encoder_decoders_cross_attention(published):
    theirs = FAMILIES["t5"].cls.from_pretrained(published("t5"), attn_implementation="eager")
    model, inputs = AutoModel.from_pretrained(published("t5"))[0].eval(), FAMILIES["t5"].inputs()
    layers, expected = model(**inputs, output_attentions=True)[1:], theirs(**inputs, output_attentions=True)
    close([layer["attentions"] for layer in layers], list(expected.decoder_attentions))
    close([layer["cross_attentions"] for layer in layers], list(expected.cross_attentions))


def test_output_attentions_with_a_cache_has_the_last_keys_in_order():
    model, cache, tokens = tiny(), KVCache(), ids()
    model.add_mixin("window", SlidingWindowMixin(4, [1]))
    expected = model(tokens, output_attentions=True)[1:]
    with torch.no_grad():
        for end in range(1, 10):
            layers = model(tokens[:, end - 1 : end], kv_cache=cache, output_attentions=True)[1:]
            for layer, whole in zip(layers, expected, strict=True):
                weights = layer["attentions"]
                close(F.pad(weights, (end - weights.size(3), 0)), whole["attentions"][:, :, end - 1 : end, :end])


LONG = 2048
NARROW = {"hidden_size": 8, "num_attention_heads": 2, "num_layers": 1, "max_sequence_length": 131072, "vocab_size": 16}
NARROW |= {"is_rotary_emb": True, "num_multi_query_heads": 1}
LONG_CASES = {
    "plain": ({}, None),
    "left": ({"attention_mask": torch.arange(LONG)[None] >= 300}, None),
    "gaps": ({"attention_mask": torch.arange(LONG)[None] % 7 > 0}, None),
    "packed": ({"position_ids": torch.arange(LONG)[None] % 700}, None),
    "window": ({}, lambda: SlidingWindowMixin(64)),
    "alibi": ({}, ALiBiMixin),
    "prefix": ({}, lambda: PrefixTuningMixin(1, 4, 1, 3)),
}


def largest_tensor(work):
    with Operations() as operations:
        work()
    made = [shapes for name, shapes, _ in operations.seen if "detach" not in name]  # detaching a lazy mask is free
    return max(shape.numel() for shapes in made for shape in shapes)


@pytest.mark.parametrize(
    ("case", "route"), [(case, "fused") for case in LONG_CASES] + [("left", r) for r in ROUTES[1:]]
)
@pytest.mark.quick_cases(1)
def test_nothing_holds_a_value_for_each_pair_of_tokens(case, route):
    (given, mixin), model = LONG_CASES[case], with_route(route, **NARROW, checkpoint_activations=case == "packed")
    model.add_mixin("wrapper", PassOn())
    if mixin is not None:
        model.add_mixin("case", mixin())
    assert largest_tensor(lambda: model.loss(ids(1, LONG, 16), **given).backward()) < LONG**2 / 3


def test_evaluating_and_generating_hold_no_value_for_each_pair_of_tokens():
    model, tokens = tiny(**NARROW), ids(2, LONG, 16)
    assert largest_tensor(lambda: perplexity(model, [tokens[0], tokens[1, 500:]])) < LONG**2 / 3
    real = torch.arange(LONG) >= torch.tensor([[0], [500]])
    assert largest_tensor(lambda: model.generate(tokens, attention_mask=real, max_new_tokens=2)) < LONG**2 / 3


@pytest.mark.slow
def test_an_encoder_decoder_holds_no_value_for_each_pair_of_tokens():
    model = tiny(T5Model, hidden_size=8, num_attention_heads=1, num_layers=1, vocab_size=16, max_sequence_length=0)
    tokens, real = ids(1, LONG, 16), torch.arange(LONG)[None] < 1500
    assert largest_tensor(lambda: model.loss(tokens, tokens, attention_mask=real).backward()) < LONG**2 / 3


def test_right_padding_needs_no_mask_in_the_kernel(monkeypatch):
    """As in DPO and a reward model. FlashAttention takes no mask."""
    model, calls, original = tiny(num_multi_query_heads=2), [], kernel.attention
    model.add_mixin("score", ScoreHeadMixin(32))
    monkeypatch.setattr(kernel, "attention", lambda *args: calls.append((args[3], args[5])) or original(*args))
    model.log_probs(ids(), attention_mask=LEFT_PADDED.flip(1))
    model.side_heads(ids(), attention_mask=LEFT_PADDED.flip(1))
    assert calls == [(None, True)] * 4
