"""The kernel, working from descriptions, equals attention under the same masks written out."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sat.errors import InputError, MixinError
from sat.kernels.attention import fused_attention
from sat.ops import alibi_bias, biases, lazy_bias, relative_bias, with_bias, with_prefix, with_window
from sat.ops.attention import attention
from sat.ops.lazy_tensor import LazyTensor
from sat.ops.masks import MaskSpec, last_keys, mask_from, window_of
from support import close


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(biases, "SHORT_QUERIES", 1)
    monkeypatch.setattr(biases, "SHORT_PAIRS", 0)
    for name, value in {"MAX_JOINED_LENGTH": 4, "MIN_BLOCK_QUERIES": 2, "MAX_BLOCK_QUERIES": 5}.items():
        monkeypatch.setattr(f"sat.ops.attention.{name}", value)


def lazy_mask(spec=None, queries=6, keys=6):
    return mask_from(spec or MaskSpec(), queries, keys, torch.float32, torch.device("cpu")).tensor


def is_built(x):
    return x.description.values is not None


def formula(q, k, v, mask, bias):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT / q.size(-1) ** 0.5 + bias
    return scores.masked_fill(mask == 0, -1e9).softmax(-1) @ v


def random_spec(draw, keys):
    real = torch.ones(2, keys, dtype=torch.bool)
    for row in real:
        for kind in draw.sample(["left", "right", "gap", "none", "none"], 2):
            count = draw.randint(1, keys // 2)
            row[{"left": slice(count), "right": slice(-count, None), "gap": count, "none": slice(0)}[kind]] = False
    documents = (torch.rand(draw.choice([1, 2]), keys) < 0.2).cumsum(1)
    return MaskSpec(draw.choice([None, real]), draw.random() < 0.7, draw.choice([None, documents]))


@pytest.mark.parametrize("seed", range(6))
def test_any_description_gives_what_its_tensor_gives(small_blocks, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(40):
        keys = draw.randint(6, 24)
        queries, spec = draw.choice([keys, keys, keys, 1, draw.randint(2, keys)]), random_spec(draw, keys)
        window, prefix = draw.choice([None, None, draw.randint(1, keys + 2)]), draw.choice([0, 0, 3])
        q = torch.randn(2, 4, queries, 8, requires_grad=True)
        k, v = (torch.randn(2, 2, keys + prefix, 8, requires_grad=True) for _ in "kv")
        table, given = torch.randn(4, queries + keys - 1, requires_grad=True), torch.randn(keys, requires_grad=True)

        slopes, positions, offsets = torch.rand(4), torch.arange(keys)[None], torch.arange(keys)
        offsets = offsets - offsets[-queries:, None]
        kinds = [
            (alibi_bias(slopes, positions, queries), slopes[:, None, None] * offsets),
            (relative_bias(table, queries), table[:, offsets + keys - 1]),
            (given, given),
        ]
        keywords, expected_bias = {}, torch.zeros(queries, keys) + 0 * (table.sum() + given.sum())
        for bias, values in draw.sample(kinds, draw.choice([0, 0, 0, 1, 2])):
            keywords, expected_bias = with_bias(keywords, bias), expected_bias + values
        mask, bias = lazy_mask(spec, queries, keys), keywords.get("log_attention_weights")
        if window:
            mask = with_window(mask, window, queries, keys)
        if prefix:
            mask, bias = with_prefix(mask, bias, prefix, keys)
        output = attention(q, k, v, mask, None, bias)
        assert not is_built(mask) and not (isinstance(bias, LazyTensor) and is_built(bias))

        expected = formula(q, k, v, mask, F.pad(expected_bias, (0, prefix)))
        sees = mask.any(-1, keepdim=True)  # a row of nothing but padding has no right answer
        upstream, inputs = torch.randn_like(output) * sees, (q, k, v, table, given)
        close(output * sees, expected * sees)
        close(output, attention(q, k, v, mask * 1, None, bias))
        close(*(torch.autograd.grad(x, inputs, upstream, materialize_grads=True) for x in (output, expected)), 1e-4)

        # Among real queries the tensor is the plain definition.
        allowed = (offsets <= (0 if spec.causal else keys)) & (offsets > -(window or keys))
        allowed, real = allowed.expand(2, -1, -1), torch.ones(2, keys).bool() if spec.real is None else spec.real
        if spec.documents is not None:
            allowed = allowed & (spec.documents[:, -queries:, None] == spec.documents[:, None])
        allowed, asking = F.pad(allowed & real[:, None], (0, prefix), value=True), real[:, -queries:]
        assert torch.equal(mask.expand(2, 1, queries, keys + prefix)[:, 0][asking].bool(), allowed[asking])


def test_blocks_draw_the_same_dropout_in_the_backward_pass(small_blocks):
    q, k = torch.randn(2, 1, 2, 20, 8)
    v = torch.eye(20).repeat(1, 2, 1, 1).requires_grad_()  # the output is then the weights
    weights = attention(q, k, v, with_window(lazy_mask(None, 20, 20), 7, 20, 20), torch.nn.Dropout(0.5))
    assert 0.3 < (weights != 0).sum() / (2 * (20 * 7 - 21)) < 0.7
    upstream = torch.randn_like(weights)
    close(torch.autograd.grad(weights, v, upstream)[0], weights.mT @ upstream)


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[1], upstream * ctx.saved_tensors[0]


def gradient_through_a_function(mask):
    x = torch.ones(1, 1, 6, 6, requires_grad=True)
    return torch.autograd.grad(Times.apply(x, mask).sum(), x)[0]


USES = {
    "arithmetic": lambda mask: 1 - (1 - mask),
    "in a list": lambda mask: torch.cat([mask[..., :2], mask], -1)[..., 2:],
    "as a keyword": lambda mask: torch.mul(torch.ones(1), other=mask),
    "numpy": lambda mask: torch.from_numpy(mask.numpy()),
    "list": lambda mask: torch.tensor(mask.tolist()),
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "deepcopy": copy.deepcopy,
    "cast": lambda mask: mask.to(torch.float64).float(),
    "contiguous": lambda mask: mask.contiguous(),
    "autograd Function": gradient_through_a_function,
    "from C++": lambda mask: torch.empty(1, 1, 6, 6).copy_(torch.tensor(1.0)) * torch.asarray(mask, copy=True),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_gets_a_plain_tensor(use):
    result = USES[use](lazy_mask())
    assert type(result) is torch.Tensor and torch.equal(result, torch.ones(1, 1, 6, 6).tril())


def test_asking_about_a_mask_does_not_build_it():
    mask = lazy_mask()
    assert isinstance(mask, torch.Tensor) and mask.shape == mask.size() == (1, 1, 6, 6) and mask.dim() == 4
    assert (mask.dtype, mask.device.type, mask.requires_grad, len(mask)) == (torch.float32, "cpu", False, 1)
    assert mask.to(torch.float32) is mask and mask.new_ones(2).tolist() == [1, 1]
    assert not is_built(mask)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("outer", [None, False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_passes_a_mask_on_unbuilt(reentrant, outer):
    def attend(x, mask):
        return checkpoint(lambda x, mask: attention(x, x, x, mask), x * 2, mask, use_reentrant=reentrant)

    mask, x, results = lazy_mask(), torch.randn(1, 2, 6, 8), []
    for given in (mask, torch.ones(6, 6).tril()):
        leaf = x.clone().requires_grad_()
        (
            attend(leaf, given) if outer is None else checkpoint(attend, leaf, given, use_reentrant=outer)
        ).sum().backward()
        results.append(leaf.grad)
    close(*results)
    assert not is_built(mask)


EDITS = {
    "method": lambda mask: mask.triu_(-1),
    "view": lambda mask: mask[0, 0].triu_(-1),
    "assignment": lambda mask: mask.__setitem__(..., mask.triu(-1)),
    "out": lambda mask: torch.mul(mask, mask.triu(-1), out=mask),
    "data": lambda mask: mask.data.triu_(-1),
    "numpy": lambda mask: torch.from_numpy(mask.numpy()).triu_(-1),
    "detached": lambda mask: mask.detach().triu_(-1),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_is_obeyed(edit, mode):
    with mode():
        x, mask = torch.randn(1, 2, 6, 8), with_window(lazy_mask(), 4, 6, 6)
        assert mask.sum() == 18 and window_of(mask, {}) == 4
        EDITS[edit](mask)
        close(attention(x, x, x, mask), formula(x, x, x, torch.ones(6, 6).tril().triu(-1), 0))
        assert window_of(mask, {}) is None


@pytest.mark.parametrize("route", ["read first without gradients", "autograd Function", "reentrant checkpoint"])
def test_a_lazy_bias_passes_its_gradient_on(small_blocks, route):
    table, x = torch.randn(2, 11, requires_grad=True), torch.randn(1, 2, 6, 6, requires_grad=True)
    bias = relative_bias(table * 2, 6)
    assert isinstance(bias, LazyTensor) and bias.requires_grad
    if route == "autograd Function":
        product = Times.apply(x, bias)
    elif route == "reentrant checkpoint":
        product = checkpoint(torch.mul, x, bias, use_reentrant=True)
    else:
        with torch.no_grad():
            bias.sum()
        product = x * bias
    product.sum().backward()
    offsets = torch.arange(6) - torch.arange(6)[:, None]
    close(table.grad, torch.autograd.grad((x * 2 * table[:, offsets + 5]).sum(), table)[0])


def test_bad_biases_are_explained(small_blocks):
    table, x = torch.randn(6, 6, requires_grad=True), torch.randn(1, 2, 6, 8)
    with pytest.raises(MixinError, match="Pass it too"):
        lazy_bias(lambda queries, keys: table[queries, keys], 6, 6)
    with pytest.raises(InputError, match="does not fit 6 queries and 6 keys"):
        attention(x, x, x, lazy_mask(), None, torch.zeros(6, 7))


def test_cutting_to_the_last_keys_stays_lazy(small_blocks):
    real, positions = torch.arange(12) >= torch.tensor([[0], [6]]), torch.arange(12)[None]
    mask, bias = with_window(lazy_mask(MaskSpec(real), 3, 12), 5, 3, 12), alibi_bias(torch.rand(2), positions, 3)
    cut = [last_keys(x, 7) for x in (mask, bias)]
    assert window_of(cut[0], {}) == 5 and not any(map(is_built, [mask, bias, *cut]))
    close([x * 1 for x in cut], [mask[..., -7:], bias[..., -7:]])
    assert last_keys(None, 7) is None and last_keys(positions, 7).tolist() == [[*range(5, 12)]]
    assert last_keys(torch.ones(1, 1), 7).shape == (1, 1)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("kind", ["none", "padding", "bias"])
def test_a_gpu_is_never_given_grouped_heads_with_a_mask_or_in_fp32(monkeypatch, kind, queries):
    q, (k, v), calls = torch.randn(2, 6, queries, 8), torch.randn(2, 2, 2, 7, 8), []
    mask = {"padding": torch.arange(7) >= torch.tensor([0, 3])[:, None, None, None], "bias": torch.randn(6, queries, 7)}
    original, mask = F.scaled_dot_product_attention, mask.get(kind)
    expected = original(q, k, v, mask, scale=0.3, enable_gqa=True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **kw: calls.append((a, kw)) or original(*a, **kw))
    close(fused_attention(q, k, v, mask, 0.0, False, 0.3), expected)
    [((query, key, *_), options)] = calls
    assert query.size(1) == key.size(1) and not options["enable_gqa"]
    assert queries > 1 or key is k  # a decoding step does not copy the cache
    fused_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), None, 0.0, False, 0.3)
    assert calls[1][1]["enable_gqa"]
