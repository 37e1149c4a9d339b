"""A quantised model equals a plain one with the rounded weights, which are near the old ones."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import sat
from families import FAMILIES
from runs import BASE, MODEL, weights
from sat import AutoModel, BaseModel, torch_private
from sat.errors import CheckpointError, ConfigError, InputError, MixinError, SatWarning
from sat.kernels import native
from sat.kernels import quantized as kernels
from sat.model import GPT2Model, Qwen3MoEModel
from sat.model.mixins import LoraMixin, QuantizeMixin, RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin
from sat.ops import quantized
from sat.quantization.kernels import quantize
from support import close, differ, gradients, greedy, ids, randomize, same_weights, tiny


def rounded(bits, cls=GPT2Model, **settings):
    model = tiny(cls, is_causal=True, **settings)
    model.add_mixin("small", QuantizeMixin(bits, group_size=16))
    return model


def as_floats(model):
    twin = copy.deepcopy(model)
    with pytest.warns(SatWarning, match="stay rounded"):
        twin.del_mixin("small")
    return twin


@pytest.mark.parametrize("bits", [8, 4])
def test_each_weight_is_the_nearest_of_its_levels(bits):
    model, plain = rounded(bits), tiny()
    ours, weight = (m.transformer.layers[0].mlp.dense_4h_to_h.weight for m in (model, plain))
    if bits == 8:
        expected = torch.fake_quantize_per_channel_affine(
            weight, weight.abs().amax(1).detach() / 127, torch.zeros(32, dtype=torch.int32), 0, -127, 127
        )
    else:
        groups = weight.view(-1, 16)
        levels = torch.lerp(*groups.aminmax(dim=1, keepdim=True), torch.linspace(0, 1, 16))
        expected = levels.gather(1, (groups[..., None] - levels[:, None]).abs().argmin(2)).view_as(weight)
    close(ours.dense(), expected)
    assert ours.codes.nbytes == weight.numel() * bits // 8


def test_a_tables_narrow_column_keeps_its_precision():
    model = tiny(tie_word_embeddings=True)
    table = model.transformer.word_embeddings.weight.data
    table[:, 3], table[5] = 2 + table[:, 3] / 100, 0
    table[5, 3] = 2
    model.add_mixin("small", QuantizeMixin(4))
    error = (model.transformer.word_embeddings(torch.arange(97)) - table).abs()
    assert error.max() < 5e-3 and error[:, 3].max() < 5e-5
    for wrong in (-1, 97):
        with pytest.raises(InputError, match="vocabulary has 97"):
            model(torch.tensor([[wrong]]))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_on_top_has_the_gradients_of_the_plain_path(bits, lora_first, monkeypatch):
    monkeypatch.setattr(quantized, "CPU_SLICE", 700)
    model = tiny(tie_word_embeddings=True)
    mixins = {"linear": SerializedLinearMixin(2), "embed": SerializedEmbeddingMixin(), "again": RecomputeMixin([0])}
    mixins |= {"lora": LoraMixin(r=2, targets=["attention", "mlp", "lm_head"], use_dora=bits == 4)}
    for name, mixin in [*mixins.items(), ("small", QuantizeMixin(bits))][:: 1 if lora_first else -1]:
        model.add_mixin(name, mixin)
    plain = as_floats(randomize(model.train_only("lora"), trainable_only=True)).train_only("lora")
    close(gradients(model, model.loss(ids())), gradients(plain, plain.loss(ids())), 1e-4)
    assert torch.equal(model.generate(ids(), max_new_tokens=5), greedy(plain, ids(), 5))
    with pytest.raises(MixinError, match="Delete the QuantizeMixin first"):
        model.get_mixin("lora").merge_lora()
    plain.get_mixin("lora").merge_lora()
    close(plain(ids())[0], model(ids())[0], 1e-4)


def test_the_floats_are_freed_and_the_backward_pass_keeps_none():
    model, saved = tiny(), []
    old = weakref.ref(model.transformer.layers[1].mlp.dense_h_to_4h.weight)
    quantize(model, 8)
    gc.collect()
    assert old() is None and isinstance(model.transformer.word_embeddings.weight, torch.Tensor)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        model(ids())
    assert saved and not {(128, 32), (32, 128)} & set(saved) and "8 matrices in 8 bits" in model.explain()
    first, second = (m.transformer.layers[0].attention.dense.weight.codes for m in (model, model.fork()))
    assert first.data_ptr() == second.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [8, 4])
def test_the_kernel_agrees_with_floats(dtype, bits):
    model = rounded(bits, num_layers=1, hidden_size=256, vocab_size=1031).to(dtype)
    for layer in (model.transformer.layers[0].mlp.dense_h_to_4h, model.get_mixin("gpt2-final").lm_head):
        for rows in (1, 5, 300):
            x = torch.randn(rows, 1, 256).to(dtype)
            with torch.no_grad():
                fast = layer(x)
            expected = F.linear(x, layer.weight.dense(), layer.bias)
            assert (fast - expected).abs().max() < (1e-4 if dtype is torch.float32 else 0.02) * expected.abs().max()
            assert native.EXTENSION is None or rows == 300 or not torch.equal(fast, expected)
            with torch.no_grad(), torch.autocast("cpu"):
                assert layer(x).dtype is torch.bfloat16 and (layer(x) - fast).abs().max() < 0.02 * fast.abs().max()
            close(layer(x.requires_grad_()), expected, 1e-5 if dtype is torch.float32 else 0.1)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_experts_by_the_kernel_agree_with_floats(bits):
    sizes = {"num_layers": 1, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 97}
    model = Qwen3MoEModel(sizes, num_experts=16, num_experts_per_token=3, expert_hidden_size=80).eval()
    model.add_mixin("small", QuantizeMixin(bits))
    with torch.no_grad():
        for inputs in (ids(), ids()[:1, :1]):
            close(model(inputs)[0], as_floats(model)(inputs)[0], 1e-4)


def test_torchs_4_bit_kernel_is_given_the_layout_that_it_documents(monkeypatch):
    def documented(x, codes, group_size, scales_and_zeros):
        scales, zeros = scales_and_zeros.permute(2, 1, 0).repeat_interleave(group_size, 2)
        return F.linear(x, (torch.stack([codes >> 4, codes & 15], -1).flatten(1) - 8.0) * scales + zeros)

    weight, x = rounded(4).transformer.layers[0].mlp.dense_4h_to_h.weight, torch.randn(3, 128)
    stored = (weight.codes, weight.scales, weight.offsets)
    inputs = (x.bfloat16(), *stored)
    with FakeTensorMode() as fake:  # torch's own checks of the shapes and types
        assert kernels._int4(*(fake.from_tensor(t) for t in inputs)).shape == (3, 32)
    monkeypatch.setattr(torch_private, "int4_matmul", documented)
    close(kernels._int4(x, *stored), F.linear(x, weight.dense()), 1e-5)


@pytest.mark.parametrize(("bits", "dtype", "cls"), [(8, torch.bfloat16, GPT2Model), (4, torch.float32, BaseModel)])
def test_a_checkpoint_comes_back_and_reshards(bits, dtype, cls, tmp_path):
    model = rounded(bits, cls, vocab_size=1001, **{"tie_word_embeddings": True} if cls is GPT2Model else {}).to(dtype)
    model.save_pretrained(tmp_path / "one")
    sat.model.convert_checkpoint(tmp_path / "one", tmp_path / "two", model_parallel_size=2)
    for name in ("one", "two"):
        loaded = AutoModel.from_pretrained(tmp_path / name, dtype="auto")[0]
        same_weights(loaded, model)
        close(loaded(ids())[0], model(ids())[0], 0)
    with pytest.warns(SatWarning, match="stay rounded"):
        floats = AutoModel.from_pretrained(tmp_path / "two", dtype="auto", mixins={"small": None})[0]
    same_weights(floats, as_floats(model))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.quick_cases(8)
def test_every_family_quantises(name, published, tmp_path):
    case, model = FAMILIES[name], AutoModel.from_pretrained(published(name))[0]
    before = case.ours(model, case.inputs())
    model.add_mixin("small", QuantizeMixin())
    model.save_pretrained(tmp_path / "ours")
    after = case.ours(AutoModel.from_pretrained(tmp_path / "ours")[0], case.inputs())
    close(after, case.ours(as_floats(model), case.inputs()), 1e-4)
    assert differ(after, before) and (after - before).abs().mean() < 0.05 * before.abs().mean()
    with pytest.raises(CheckpointError, match="the mixin 'small'"):
        model.save_pretrained(tmp_path / "theirs", "hf")


def test_it_compiles_whole():
    model = rounded(4, num_layers=1)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(gradients(model, compiled(ids())[0].square().mean()), gradients(model, model(ids())[0].square().mean()))


def test_a_run_with_lora_on_top_resumes_bit_for_bit(tmp_path):
    mixins = {"small": {"class": "QuantizeMixin", "bits": 4}, "lora": {"class": "LoraMixin"}}
    config = BASE | {"model": MODEL | {"num_layers": 1}, "mixins": mixins, "train_only": "lora", "bf16": True}
    for name, stop in (("whole", None), ("parts", 2), ("parts", None)):
        sat.train(config | {"save": tmp_path / name, "exit_interval": stop})
    close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), 0)


def test_what_cannot_work_is_refused_and_changes_nothing():
    model = rounded(8)
    for options in ({"bits": 3}, {"group_size": 5}):
        with pytest.raises(ConfigError):
            QuantizeMixin(**options)
    with pytest.raises(MixinError, match="quantised already"):
        model.add_mixin("again", QuantizeMixin(4))
    with pytest.raises(MixinError, match="takes a model or its transformer"):
        quantize(model.transformer.layers, 8)
    other = GPT2Model(model.config, model.transformer)
    with pytest.raises(MixinError, match="belongs to 2 models"):
        quantize(other.transformer, 8)
    same_weights(model, rounded(8))


class Tower(sat.BaseMixin):
    def __init__(self):
        super().__init__()
        self.model = tiny(num_layers=1)


def test_quantising_a_transformer_is_recorded_in_its_model_and_spares_the_models_in_mixins(tmp_path):
    original = tiny()
    original.add_mixin("tower", Tower())
    model = original.fork()
    assert quantize(model.transformer, 8) is model.transformer and "quantize" not in original.mixins
    close(model(ids())[0], quantize(original, 8)(ids())[0], 0)
    assert "8 matrices in 8 bits" in model.explain() and "12 matrices in 8 bits" in original.explain()
    model.save_pretrained(tmp_path)
    same_weights(AutoModel.from_pretrained(tmp_path)[0], model)


def test_quantised_weights_count_as_frozen_and_a_fork_can_have_its_own():
    model, total = rounded(8), sum(p.numel() for p in tiny().parameters())
    assert f"of {total:,} trainable" in model.trainable_summary() and f"{total:,} parameters" in model.explain()
    assert not any(p.requires_grad for p in as_floats(model.requires_grad_(False)).parameters())
    model.fork(copy="*").load_state_dict(rounded(8, seed=1).state_dict())
    same_weights(model, rounded(8))


def test_what_another_mixin_trains_whole_stays_floats_and_a_shared_transformer_does_not_save(tmp_path):
    model, name = tiny(), "0.mlp.dense_4h_to_h"
    model.add_mixin("lora", LoraMixin(modules_to_save=name))
    model.add_mixin("small", QuantizeMixin())
    assert model.transformer.layers[0].mlp.dense_4h_to_h.weight.requires_grad
    with pytest.raises(MixinError, match="which is quantised"):
        rounded(8).add_mixin("lora", LoraMixin(modules_to_save=name))
    model = tiny()
    other = GPT2Model(model.config, model.transformer)
    model.add_mixin("small", QuantizeMixin())
    with pytest.raises(CheckpointError, match="another model on this transformer"):
        other.save_pretrained(tmp_path / "other")


@pytest.mark.parametrize("unaligned", ["input", "codes"])
def test_the_int8_kernel_takes_tensors_at_any_address(unaligned):
    model = rounded(8, num_layers=1, hidden_size=256).bfloat16()
    layer, x = model.transformer.layers[0].mlp.dense_h_to_4h, torch.randn(1, 1, 257).bfloat16()[..., 1:]
    with torch.no_grad():
        expected = layer(x.clone())
        if unaligned == "codes":
            x, codes = x.clone(), next(buffer for buffer in layer.buffers() if buffer.dtype is torch.int8)
            codes.data = F.pad(codes.flatten(), (1, 0))[1:].view_as(codes)
        assert (layer(x) - expected).abs().max() <= 0.02 * expected.abs().max()
