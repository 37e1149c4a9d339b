"""Passes whose positions are split over four ranks, against whole ones. `SAT_TEST_CASES=gpt2,lfm2` picks families."""

import math
import os
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

from families import CASES, saved
from ranks.harness import on_first_rank, run_checks
from ranks.training import CONVOLVED, GEMMA4, RECURRENT
from runs import Relay, Smear
from sat import AutoModel, BaseMixin, hook, layer_state, non_conflict, tokenwise
from sat.errors import InputError, MixinError, ShardingError
from sat.model import BloomModel, ChatGLMModel, GPT2Model, LLaMAModel, MistralModel, MixtralModel
from sat.model.mixins import AdapterMixin, LoraMixin, PrefixTuningMixin, QuantizeMixin
from sat.model.mixins.sequence_parallel import SequenceSplit
from sat.model.registry import model_registry
from sat.mpu.groups import SINGLE_RANK, own_group, world_group
from sat.ops import SequenceShare
from sat.ops.lazy_tensor import LazyTensor
from support import ROOT, Operations, close, ids, randomize, tiny
from user_mixins import CHANGES, NOT_CACHEABLE, CausalFilter, Changes


def result_and_gradients(model, function, group=SINGLE_RANK):
    """What `function(model)` gives when split over `group`, and the mean of the ranks' gradients."""
    model.zero_grad()
    run = partial(function, model)
    output = run() if group.size == 1 else SequenceSplit(model, group).run(run)
    output.sin().mean().backward()
    used = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    of_ranks = group.gather_objects(used)
    return {"result": output.detach()} | {name: sum(grads[name] for grads in of_ranks) / group.size for name in used}


def own_pair():
    return own_group([[rank, rank + 1] for rank in range(0, dist.get_world_size(), 2)])


def compare(model, function, label, whole=None, group=None):
    """`whole` is what the description must blame for a part that is not split. By default there must be none."""
    group = group or world_group()
    try:
        lines = SequenceSplit(model, group).describe()
        assert whole in "".join(lines) if whole else not lines, lines
        lengths = set()
        norm = model.transformer.layers[-1].post_attention_layernorm
        watch = norm.forward

        def watched(model):
            norm.forward = lambda x: lengths.add(x.size(1)) or watch(x)
            return function(model)

        actual = result_and_gradients(model, watched, group)
        del norm.forward
        split, lengths = lengths, set()
        expected = result_and_gradients(model, watched)
        del norm.forward
        close(actual, expected, 1e-4)
        if not whole and max(lengths) >= 2 * group.size:
            assert max(split) <= math.ceil(max(lengths) / group.size), "The pass was not split."
    except Exception as error:
        error.add_note(f"in {label}")
        raise


def family(settings, **changes):
    settings = settings | {"vocab_size": 97, "num_layers": 4} | changes
    return tiny(model_registry.get(settings.pop("model_class")), **settings)


def ragged(length, seed, batch=2):
    """Keywords for the loss: padding anywhere, or documents of any lengths, and labels that are mostly skipped."""
    generator = torch.Generator().manual_seed(seed)
    tokens = ids(batch, length, seed=seed)
    labels = tokens.masked_fill(torch.arange(length) < seed % 3 * length // 3, -100)
    if seed % 2:
        documents = (torch.rand(batch, length, generator=generator) < 4 / length).cumsum(1)
        return {"input_ids": tokens, "labels": labels, "document_ids": documents}
    real = torch.rand(batch, length, generator=generator) < 0.8
    return {"input_ids": tokens, "labels": labels, "attention_mask": real}


def check_every_family_has_the_same_logits_losses_and_gradients(folder):
    names = [name for name, case in CASES.items() if case.kind in ("decoder", "encoder", "vision")]
    names = os.environ["SAT_TEST_CASES"].split(",") if "SAT_TEST_CASES" in os.environ else names
    on_first_rank(lambda: [saved(name, folder) for name in names])
    pair = own_pair()
    for name in names[dist.get_rank() // 2 :: dist.get_world_size() // 2]:
        case, model = CASES[name], AutoModel.from_pretrained(folder / name)[0]
        if model.part_names:  # BART with the head of an encoder
            continue
        compare(model, partial(case.ours, inputs=case.inputs()), name, group=pair)
        if case.kind == "decoder" and model.predicts_tokens:
            model.transformer.checkpoint_activations = True
            compare(model, lambda model, case=case: model.loss(**case.inputs()), f"the loss of {name}", group=pair)


def check_any_heads_lengths_padding_and_documents(folder):
    chance = random.Random(0)
    for seed, (heads, key_heads) in enumerate([(1, 1), (2, 1), (3, 3), (4, 2), (6, 2), (6, 3), (10, 2), (8, 8)]):
        sizes = {"num_attention_heads": heads, "num_multi_query_heads": key_heads, "hidden_size": 4 * heads}
        model = tiny(MistralModel, sliding_window=5, checkpoint_activations=seed % 3 == 0, **sizes)
        inputs = ragged(chance.randrange(8, 30), seed)
        compare(model, lambda model, inputs=inputs: model.log_probs(**inputs), sizes)
        compare(model, lambda model, inputs=inputs: model(**inputs).loss, sizes)


def check_hybrids_and_shared_keys_with_padding_and_documents(folder):
    for settings in (RECURRENT["model"], CONVOLVED["model"], GEMMA4):
        model = family(settings)
        for seed in range(4):
            compare(model, lambda model, seed=seed: model.log_probs(**ragged(13 + seed, seed)), (settings, seed))
    pattern = torch.ones(1, 1, 11, 11).tril()
    compare(family(RECURRENT["model"]), lambda model: model(ids(2, 11), None, pattern)[0], "a mask pattern")


def check_a_row_too_short_to_split_and_generation_run_whole(folder):
    model = tiny()
    split = SequenceSplit(model, world_group())
    close(split.run(lambda: model(ids(2, 3))[0]), model(ids(2, 3))[0])
    for options in ({}, {"use_cache": False}):
        generate = partial(model.generate, ids(), max_new_tokens=4, **options)
        assert torch.equal(split.run(generate), generate())
    assert not model.hooks.keys() & {"layer_forward", "attention_forward"} and "sequence" not in model.explain()


def check_rotary_scaling_follows_the_whole_length(folder):
    trained = {"factor": 4.0, "original_max_position_embeddings": 12}
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    for scaling in ({"rope_type": "dynamic"}, longrope):
        for cls in (LLaMAModel, model_registry.get("Qwen3Model")):
            sizes = {"hidden_size": 32, "num_attention_heads": 4, "hidden_size_per_attention_head": 8}
            model = tiny(cls, rotary_scaling=scaling | trained, checkpoint_activations=True, **sizes)
            compare(model, lambda model: model(ids(2, 17))[0], scaling)


def check_a_mask_for_each_head_and_a_prefix_language_model(folder):
    model = tiny(num_attention_heads=4)
    mask = (torch.rand(2, 4, 11, 11, generator=torch.Generator().manual_seed(0)) < 0.6).float()
    compare(model, lambda model: model(ids(2, 11), None, mask)[0], "a mask for each head")
    marks = {"bos_token_id": 3, "mask_token_id": 1, "gmask_token_id": 2, "pad_token_id": 0}
    tokens = torch.tensor([[9, 8, 7, 2, 3, 6, 5, 11, 12, 13, 14]])
    compare(tiny(ChatGLMModel, **marks), lambda model: model.loss(tokens), "ChatGLM")


def check_long_masks_and_biases_stay_lazy(folder):
    length = 1100
    inputs = ragged(length, 1, batch=1)
    for cls, settings in ((BloomModel, {}), (MistralModel, {"sliding_window": 50}), (LLaMAModel, {})):
        model = tiny(cls, max_sequence_length=length, num_layers=1, **settings)
        compare(model, lambda model: model.loss(**inputs), cls)
        with Operations() as operations:
            result_and_gradients(model, lambda model: model.loss(**inputs), world_group())
        assert not [shape for _, shapes, _ in operations.seen for shape in shapes if shape[-2:] == (length, length)]


def check_the_balancing_loss_counts_every_real_token(folder):
    model = tiny(MixtralModel, num_experts=4, add_balancing_loss=True, balancing_loss_weight=1.0)
    compare(model, lambda model: model.loss(**ragged(13, 0)), "the loss")
    compare(model, lambda model: model(**ragged(13, 0)).heads["balancing_loss"], "the side head")
    compare(model, lambda model: model(ids(2, 13))[1]["router_logits"], "the router's logits")
    compare(model, lambda model: model(ids(2, 13), output_hidden_states=True)[1]["hidden_states"], "hidden states")


def check_a_users_hook_is_right_whatever_it_does(folder):
    for point in ("layer_forward", "attention_forward", "mlp_forward", "embedding_forward"):
        for change in sorted(CHANGES.keys() - {"counter", "own memory"}):
            model = tiny(checkpoint_activations=True)
            model.add_mixin("own", Changes(change, point))
            blamed = None if point == "embedding_forward" else f"{point} of 'own'"
            compare(model, lambda model: model.log_probs(**ragged(17, 0)), (point, change), blamed)
        for change in ("steer", "by position", "convolution"):
            model = tiny()
            model.add_mixin("own", Changes(change, point, "tokenwise"))
            for seed in range(2):
                compare(model, lambda model, seed=seed: model.log_probs(**ragged(17, seed)), (point, change))


class DeclaredSmear(Smear):
    supports_sequence_parallelism = True


class DeclaredRelay(Relay):
    supports_sequence_parallelism = True


class Shifted(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(NOT_CACHEABLE["shift"](None, x, {}))


class Wraps(BaseMixin):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def attach(self, edit):
        edit.wrap(self.path, Shifted)


class Kernel(BaseMixin):
    def attention_fn(self, q, k, v, mask, dropout_fn, **kw_args):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class DeclaredKernel(Kernel):
    supports_sequence_parallelism = True


class Summaries(BaseMixin):
    """Hands on a keyword that has positions only from the second layer on, and reads one in `output_cross_layer`."""

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        onward = kw_args["output_cross_layer"]
        for earlier in (kw_args.get("earlier"), onward.get("for_later_layers_first")):
            if earlier is not None:
                hidden_states = hidden_states + earlier.mean(1, keepdim=True)
        output = old_impl(hidden_states, mask, **kw_args)
        onward["earlier"] = output.tanh() if kw_args["layer_id"] else output.mean(1, keepdim=True)
        onward.setdefault("for_later_layers_first", output.tanh())
        return output


def check_what_an_undeclared_hook_hands_on_is_whole_in_every_layer(folder):
    for recomputes in (False, True):
        model = tiny(num_layers=3, checkpoint_activations=recomputes)
        model.add_mixin("own", Summaries())
        compare(model, lambda model: model.loss(ids(2, 13)), recomputes, "layer_forward of 'own'")


def documented_mixin():
    names = {}
    exec((ROOT / "docs/long-contexts.md").read_text("utf-8").split("```python\n")[1].split("```")[0], names)
    return names["RunningMean"]()


class Penalty(BaseMixin):
    """Reports its MLPs' outputs in the way that `reduce` says, and makes a loss of them."""

    def __init__(self, reduce, declared):
        super().__init__()
        self.reduce, self.loss_weights, self.supports_sequence_parallelism = reduce, {"penalty": 1.0}, declared

    @non_conflict
    def mlp_forward(self, x, old_impl, **kw_args):
        output = old_impl(x, **kw_args)
        kw_args["output_this_layer"]["size"] = self.reduce(output)
        return output

    @hook
    def head_forward(self, x, layer_outputs, **kw_args):
        return {"penalty": sum(layer["size"].square().mean() for layer in layer_outputs)}


def check_mixins_and_modules_run_on_a_share_only_if_they_declare_it(folder):
    cases = [
        ({"lora": LoraMixin(r=2, use_dora=True), "adapter": AdapterMixin(2, 32, 4)}, None),
        ({"smear": DeclaredSmear(), "relay": DeclaredRelay(), "kernel": DeclaredKernel()}, None),
        ({"penalty": Penalty(lambda x: x.mean(-1), True)}, None),
        ({"penalty": Penalty(lambda x: x.mean(), False)}, "mlp_forward of 'penalty'"),
        ({"mean": documented_mixin()}, None),
        ({"kernel": Kernel()}, "attention_fn of 'kernel'"),
        ({"prefix": PrefixTuningMixin(2, 8, 4, 3), "relay": DeclaredRelay()}, "token mixer of layers 0, 1"),
        ({"filter": CausalFilter(), "relay": Relay()}, "all of layers 0, 1"),
        ({"wraps": Wraps("transformer.layers.1.attention.dense")}, "token mixer of layers 1 "),
        ({"wraps": Wraps("transformer.layers.0.mlp.dense_h_to_4h"), "relay": DeclaredRelay()}, "all of layers 0 "),
        ({"wraps": Wraps("transformer.layers.1.mlp.dense_h_to_4h"), "relay": DeclaredRelay()}, "a Shifted"),
    ]
    for mixins, whole in cases:
        model = tiny(hidden_size=32, num_attention_heads=4)
        for name, mixin in mixins.items():
            model.add_mixin(name, mixin)
        compare(randomize(model), lambda model: model.loss(ids(2, 13)), list(mixins), whole)
    model = tiny()
    model.add_mixin("quantize", QuantizeMixin())
    compare(model, lambda model: model.loss(ids(2, 13)), "quantised")
    model.transformer.layers[0].attention.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    compare(model, lambda model: model.loss(ids(2, 13)), "a torch hook", "torch hooks on a SelfAttention")


class Stateful(BaseMixin):
    @non_conflict
    @tokenwise
    def mlp_forward(self, x, old_impl, **kw_args):
        return old_impl(x + layer_state(self, kw_args).get("sum", 0), **kw_args)


class AddsAPosition(BaseMixin):
    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        output = old_impl(hidden_states, mask, **kw_args)
        return torch.cat([output.mean(1, keepdim=True), output], 1) if kw_args["layer_id"] == 1 else output


def check_what_cannot_be_right_is_refused_by_name(folder):
    def loss_with(mixin):
        model = tiny()
        model.add_mixin("own", mixin)
        return SequenceSplit(model, world_group()).run(lambda: model.loss(ids(2, 13)))

    with pytest.raises(MixinError, match=r"Stateful uses layer_state.*Take @tokenwise"):
        loss_with(Stateful())
    with pytest.raises(MixinError, match=r"Layer 0 reports 'size'.*has shape \[\]"):
        loss_with(Penalty(lambda x: x.mean(), True))
    with pytest.raises(MixinError, match="Layer 1 turns 13 positions into 14"):
        loss_with(AddsAPosition())
    with pytest.raises(ShardingError, match="the final norm has a Shifted"):
        loss_with(Wraps("transformer.final_layernorm"))
    model = tiny()
    labels = ids(2, 13).index_fill(1, torch.tensor([12]), 500)  # only the last rank has this position
    output = SequenceSplit(model, world_group()).run(lambda: model(ids(2, 13), labels=labels))
    with pytest.raises(InputError, match="The label 500"):
        output.loss  # noqa: B018
    model.transformer.hooks["mlp_forward"] = lambda x, **kw_args: x
    with pytest.raises(ShardingError, match="edited by hand"):
        SequenceSplit(model, world_group())


def check_dropout_differs_by_share_and_is_replayed_and_rows_are_dropped_whole(folder):
    ranks = dist.get_world_size()

    def hidden_states(model):
        torch.manual_seed(3)
        tokens = torch.full((8, 4 * ranks), 5)
        return model(tokens, torch.zeros_like(tokens), output_hidden_states=True)[2]["hidden_states"]

    # Every position has the same input, and so differs from the others only by its dropout.
    model = tiny(GPT2Model, hidden_dropout=0.5, embedding_dropout_prob=0.0, attention_dropout=0.1).train()
    plain = result_and_gradients(model, hidden_states, world_group())
    model.transformer.checkpoint_activations = True
    close(result_and_gradients(model, hidden_states, world_group()), plain)
    assert not torch.allclose(plain["result"][:, 1:4], plain["result"][:, 5:8], atol=0.05)

    states = result_and_gradients(tiny(drop_path=0.5).train(), hidden_states, world_group())["result"]
    close(states, states[:, :1].expand_as(states))
    assert len(states[:, 0, 0].round(decimals=3).unique()) > 1


def bytes_kept(model, function, group):
    """The bytes, other than weights, that the graph of `function(model)` holds for the backward pass."""
    weights, kept = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def pack(x):
        if not isinstance(x, LazyTensor):  # asking for a lazy mask's storage would build it
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        alive.append(x)
        return x

    alive, run = [], partial(function, model)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        run() if group.size == 1 else SequenceSplit(model, group).run(run)
    return sum(size for place, size in kept.items() if place not in weights)


def check_activations_fall_with_the_ranks(folder):
    """It prints the bytes that docs/long-contexts.md shows."""
    world, length = world_group(), 4096
    groups = {group.size: group for group in (SINGLE_RANK, own_pair(), world)}
    sizes = {"hidden_size": 64, "num_attention_heads": 8, "num_multi_query_heads": 4, "max_sequence_length": length}
    models = {
        "dense": tiny(LLaMAModel, num_layers=4, **sizes),
        "experts": tiny(MixtralModel, num_layers=4, num_experts=4, add_balancing_loss=True, **sizes),
        "convolved": family(CONVOLVED["model"], **sizes),
        "recurrent": family(RECURRENT["model"], **sizes, linear_num_key_heads=4),
    }
    for name, model in models.items():
        for recomputes in (False, True):
            model.transformer.checkpoint_activations = recomputes
            kept = {
                n: bytes_kept(model, lambda model: model.loss(ids(1, length)), group) for n, group in groups.items()
            }
            if world.rank == 0:
                print(name, "with recompute" if recomputes else "without recompute", kept)
            assert all(size < 1.15 * kept[1] / n for n, size in kept.items()), (name, kept)


def check_exchanges_are_their_own_adjoints(folder):
    share = SequenceShare(world_group(), 11)
    whole = torch.randn(2, 5, 11, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    by_heads = share.to_heads(share.cut(whole, 2), 1, 2)
    assert torch.equal(by_heads, share.own_heads(whole, 1))
    back = share.gather(share.from_heads(by_heads, 1, 2, 5), 2)
    assert torch.equal(back, whole)
    back.square().sum().backward()
    close(world_group().all_reduce(whole.grad) / dist.get_world_size(), 2 * whole.detach())


if __name__ == "__main__":
    run_checks(globals())
