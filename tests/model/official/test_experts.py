"""Stacked experts: their arithmetic, their hooks, their files, and LoRA and quantising on them."""

import copy
import json
import os
import shutil
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import sat
import stored_mixtral
from families import CASES, gradient_of
from sat import AutoModel, BaseMixin, BaseModel, non_conflict
from sat.checkpoint.hf_experts import Stacked
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError, ConfigError, MixinError, SatWarning
from sat.kernels.grouped import grouped_linear, weighted_sum
from sat.model import GLM4MoEModel, GptOssModel, MixtralModel, Qwen3MoEModel
from sat.model.mixins import LoraMixin, QuantizeMixin, SerializedLinearMixin
from sat.model.official.blocks import MixtureOfExperts, RouterMixin, SigmoidRouterMixin
from sat.testing import check_mixin
from support import ROOT, SHARED, Operations, close, differ, edit_json, ids, python, randomize, same_weights, tiny

SMALL = {"num_experts": 6, "expert_hidden_size": 16}


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def theirs_of(name, published):
    return CASES[name].cls.from_pretrained(published(name)).eval()


def outcome(model):
    output = model(ids())[0]
    return output, gradient_of(model, output)


def test_the_grouped_matmul_equals_torchs_and_has_right_gradients():
    x, weights = torch.randn(9, 8, requires_grad=True), torch.randn(5, 4, 8, requires_grad=True)
    ends = torch.tensor([0, 4, 4, 9, 9], dtype=torch.int32)
    close(grouped_linear(x, weights, ends), torch.cat([x[:4] @ weights[1].T, x[4:] @ weights[3].T]))
    if hasattr(F, "grouped_mm"):  # the call that CUDA gets
        close(grouped_linear(x, weights, ends), F.grouped_mm(x, weights.mT, offs=ends))
    inputs = [tensor.detach().double().requires_grad_() for tensor in (x, weights)]
    assert torch.autograd.gradcheck(partial(grouped_linear, ends=ends), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(partial(grouped_linear, ends=ends), inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "outputs"), [(3, 24), (40, 24), (3, 512), (300, 512)])
def test_each_kernel_of_the_grouped_matmul_is_right(rows, outputs, dtype):
    """Small and large matrices take different paths, as do few rows and many."""
    torch.manual_seed(0)
    groups = torch.tensor([0, 2, 2, 2])[torch.arange(rows) % 4].sort().values
    x, weights = torch.randn(rows, 512, dtype=dtype) / 20, torch.randn(4, outputs, 512, dtype=dtype)
    inputs, grad = [x.requires_grad_(), weights.requires_grad_()], torch.randn(rows, outputs, dtype=dtype) / 20
    output = grouped_linear(x, weights, groups.bincount(minlength=4).cumsum(0).int())
    expected = torch.einsum("ri,goi->rgo", x.float(), weights.float())[torch.arange(rows), groups].to(dtype)
    close(*([y, *torch.autograd.grad(y, inputs, grad)] for y in (output, expected)), 1e-4 if x.itemsize == 4 else 2e-2)


@pytest.mark.parametrize("rows", [2, 20])
def test_autocast_casts_no_more_matrices_than_there_are_rows(rows):
    x, weights = torch.randn(rows, 8), torch.randn(6, 4, 8)
    ends = torch.tensor([0, 1, 1, 1, rows, rows], dtype=torch.int32)
    with torch.autocast("cpu", torch.bfloat16), Operations() as operations:
        output = grouped_linear(x, weights, ends)
    assert output.dtype is torch.bfloat16
    close(output.float(), grouped_linear(x, weights, ends), 0.05)
    casts = [shapes[0] for name, shapes, _ in operations.seen if "_to_copy" in name and shapes[0][1:] == (4, 8)]
    assert casts == [(min(rows, 6), 4, 8)]


def test_no_view_of_a_weight_that_zero_3_gathered_is_saved():
    model = tiny(Qwen3MoEModel, **SMALL)
    expected, saved = outcome(model), []
    for parameter in model.parameters():
        parameter.ds_shape = parameter.shape
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        close(outcome(model), expected)
    weight = model.transformer.layers[0].mlp.experts.dense_4h_to_h.weight
    assert [tensor is weight for tensor in saved if tensor.data_ptr() == weight.data_ptr()] == [True]


def test_torch_func_differentiates_experts():
    model = tiny(Qwen3MoEModel, **SMALL)

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (ids(),))[0].sin().mean()

    close(torch.func.grad(loss)(dict(model.named_parameters())), outcome(model)[1])


def test_the_weighted_sum_of_many_rows_has_right_derivatives():
    torch.manual_seed(0)
    rows, weights = torch.randn(300, 256, requires_grad=True), torch.randn(100, 3, requires_grad=True)
    order, grad = torch.randperm(300), torch.randn(100, 256)

    def results(y):
        first = torch.autograd.grad(y, (rows, weights), grad, retain_graph=True)
        again = torch.autograd.grad(y, (rows, weights), grad, create_graph=True)
        return y, first, torch.autograd.grad(sum(one.sin().mean() for one in again), (rows, weights))

    expected = torch.zeros(100, 256).index_add(0, order // 3, rows * weights.flatten()[order, None])
    close(results(weighted_sum(rows, order, weights)), results(expected), 1e-4)


class GatedSharedExpertModel(BaseModel):
    def layer_spec(self, spec):
        mlp = partial(MixtureOfExperts, width=8, shared_width=12, gate_shared=True)
        return spec.replace(mlp=mlp, num_experts=5, hidden_act="silu")


class FixedRouting(BaseMixin):
    def routing_forward(self, hidden_states, **kw_args):
        tokens = hidden_states.flatten(0, 1)
        return tokens[:, :3].sigmoid(), torch.tensor([[4, 1, -1], [1, 1, 2]], dtype=torch.int32).repeat(
            len(tokens) // 2, 1
        )


def test_the_mixture_is_the_sum_written_out():
    model, x = tiny(GatedSharedExpertModel), torch.randn(1, 2, 32)
    model.add_mixin("router", FixedRouting())
    mlp = model.transformer.layers[0].mlp

    def expert(index, token):
        def project(name, x):
            layer = mlp.experts.get_submodule(name)
            return F.linear(x, layer.weight.chunk(5)[index], None if layer.bias is None else layer.bias.chunk(5)[index])

        return project("dense_4h_to_h", F.silu(project("dense_h_to_4h_gate", token)) * project("dense_h_to_4h", token))

    (a, b), weights = x[0], x[0, :, :3].sigmoid()
    first = weights[0, 0] * expert(4, a) + weights[0, 1] * expert(1, a)  # the choice -1 adds nothing
    second = (weights[1, 0] + weights[1, 1]) * expert(1, b) + weights[1, 2] * expert(2, b)
    shared = mlp.shared_expert(x) * (x @ mlp.shared_expert_gate.weight.T).sigmoid()
    close(mlp(x), torch.stack([first, second]) + shared)
    with torch.no_grad():  # one token takes another path
        close(mlp.experts(a[None], weights[:1], torch.tensor([[4, 1, -1]])), first[None])
        close(mlp.experts(b[None], weights[1:], torch.tensor([[1, 1, 2]], dtype=torch.int32)), second[None])


class ScaleOneExpert(BaseMixin):
    def __init__(self, expert, factor):
        super().__init__()
        self.expert, self.factor, self.seen = expert, factor, []

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        if not torch.compiler.is_compiling():
            self.seen.append((kw_args["expert_id"], len(hidden_states)))
        return old_impl(hidden_states, **kw_args) * (self.factor if kw_args["expert_id"] == self.expert else 1)


@pytest.mark.parametrize("expert", [0, 4, 6], ids=["first", "later", "shared"])
def test_an_mlp_hook_gets_each_expert_by_its_id(expert):
    model = tiny(GLM4MoEModel, shared_expert_hidden_size=8, **SMALL)
    edited = copy.deepcopy(model)
    model.add_mixin("scale", ScaleOneExpert(expert, 3.0))
    for layer in edited.transformer.layers:
        routed = layer.mlp.experts.dense_4h_to_h.weight.data.chunk(6)
        [*routed, layer.mlp.shared_expert.dense_4h_to_h.weight.data][expert].mul_(3)
    (output, gradients), (expected, wanted) = outcome(model), outcome(edited)
    close(output, expected, 1e-4)
    close(*({key: value for key, value in one.items() if "4h_to_h" not in key} for one in (gradients, wanted)), 1e-4)


def test_under_a_hook_the_backward_pass_makes_each_stack_once():
    model = tiny(Qwen3MoEModel, num_layers=1, num_experts=7, expert_hidden_size=10)
    model.add_mixin("scale", ScaleOneExpert(0, 2.0))
    loss = model.loss(ids())
    with Operations() as operations:
        loss.backward()
    assert sum((7 * 32, 10) in shapes for name, shapes, _ in operations.seen if "detach" not in name) == 1


@pytest.mark.parametrize("cls", [Qwen3MoEModel, MixtralModel])
@torch.no_grad()
def test_one_token_costs_the_same_with_many_more_experts(cls):
    def matmuls(experts):
        model = tiny(cls, num_experts=experts, inner_hidden_size=8)
        with Operations() as operations:
            model(ids(1, 1))
        return operations.count("mm.")

    assert matmuls(64) == matmuls(4) > 0


@pytest.mark.parametrize("cls", [Qwen3MoEModel, MixtralModel])
def test_an_idle_expert_gets_a_gradient_of_zero(cls):
    model = tiny(cls, num_experts=16, inner_hidden_size=8)
    gradients = gradient_of(model, model(ids(1, 1))[0])
    assert len(gradients) == len(list(model.parameters()))
    downs = [value for key, value in gradients.items() if "layers.0.mlp" in key and "4h_to_h" in key]
    assert torch.cat(downs).view(16, -1).any(1).sum() == 2


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_the_balancing_loss_equals_transformers(name, published):
    inputs = CASES[name].inputs()
    expected = theirs_of(name, published)(**inputs, output_router_logits=True).aux_loss
    close(load(published(name)).side_heads(**inputs)["balancing_loss"], expected)


def test_serialized_experts_hold_fewer_rows_at_once():
    model = tiny(Qwen3MoEModel, num_experts=4, expert_hidden_size=10)
    expected = outcome(model)
    model.add_mixin("serialized", SerializedLinearMixin(3))
    close(outcome(model), expected)
    with Operations() as operations, torch.no_grad():
        model(ids())
    activations = [shapes[0] for name, shapes, _ in operations.seen if "silu" in name]
    assert activations == [(2 * 18 // 3, 10)] * 6


def test_the_correction_of_scores_keeps_its_precision(published):
    expected = load(published("glm4-moe")).get_mixin("router").corrections[1].bias
    assert not torch.equal(expected, expected.bfloat16().float())
    for model in (load(published("glm4-moe"), dtype="bf16"), load(published("glm4-moe")).bfloat16()):
        assert torch.equal(model.get_mixin("router").corrections[1].bias, expected)
        assert model(ids())[-1]["router_logits"].dtype is torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [({"groups": 3}, "equal groups"), ({"groups": 4, "top_k": 3}, "cannot choose 3"), ({"top_groups": 2}, "2 of 1")],
)
def test_impossible_groups_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        SigmoidRouterMixin(2, 32, 8, **options)


@pytest.mark.slow
@pytest.mark.parametrize("router", [RouterMixin, partial(SigmoidRouterMixin, scale=2.0)])
def test_the_routers_pass_the_checks_for_mixins(router):
    check_mixin(lambda config: router(2, 32, 5, loss_weight=0.1), tiny(GatedSharedExpertModel, is_causal=True))


# Files


@pytest.mark.parametrize("options", [{}, {"transposed": True, "interleaved": True}])
def test_any_part_of_a_stack_is_read_rightly(options):
    stack, layout = torch.randn(3, 8, 5), Stacked("name", experts=3, parts=2, **options)
    halves = (stack[:, ::2], stack[:, 1::2]) if options else stack.chunk(2, 1)
    stored = stack.mT if options else stack
    parts = layout.to_sat([LazyTensor.of(stored)])
    for part, half in zip(parts, halves, strict=True):
        for box in [(slice(0, 12), slice(0, 5)), (slice(3, 9), slice(1, 4)), (slice(4, 8), slice(0, 5))]:
            assert torch.equal(part.fetch(box), half.flatten(0, 1)[box])
    box = (slice(1, 3), slice(1, 4), slice(2, 5))
    assert torch.equal(layout.to_hf(parts)[0].fetch(box), stored[box])


def test_both_layouts_on_disk_open(published, tmp_path):
    shutil.copy(published("qwen3-moe") / "config.json", tmp_path)
    state = theirs_of("qwen3-moe", published).state_dict()
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in load_file(published("qwen3-moe") / "model.safetensors")
    assert state["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    save_file(state, tmp_path / "model.safetensors")
    same_weights(load(tmp_path), load(published("qwen3-moe")))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, key: tensors.pop(key), r"experts\.2\.up_proj\.weight is missing"),
        (lambda tensors, key: tensors.update({key: tensors[key][1:]}), r"experts\.2\.up_proj\.weight is \[11, 32\]"),
        (lambda tensors, key: [tensors.pop(k) for k in list(tensors) if ".experts.5." in k], "should stack 6 experts"),
    ],
)
def test_a_damaged_expert_is_named(damage, message, published, tmp_path):
    shutil.copy(published("qwen3-moe") / "config.json", tmp_path)
    tensors = load_file(published("qwen3-moe") / "model.safetensors")
    damage(tensors, "model.layers.0.mlp.experts.2.up_proj.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_more_experts_than_tensors_come_back(tmp_path):
    model = tiny(Qwen3MoEModel, num_layers=1, num_experts=512, expert_hidden_size=2)
    for format in ("safetensors", "hf"):
        model.save_pretrained(tmp_path / format, format)
        same_weights(load(tmp_path / format), model)


#: The keys of the published files that transformers 5 spells otherwise, or does not know.
PUBLISHED = {
    "qwen3-moe": {"num_experts": 6, "rope_theta": 1e6, "rope_scaling": None, "max_window_layers": 48},
    "glm4-moe": {"rope_theta": 1e6, "rope_scaling": None, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1},
    "gpt-oss": {"rope_theta": 150000, "experts_per_token": 2, "initial_context_length": 4096},
}


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.filterwarnings("ignore:These parts of .* are left out. model.layers.2. ")
def test_a_config_in_the_published_spelling_opens(name, published, tmp_path):
    shutil.copytree(published(name), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_parameters", "swiglu_alpha", "num_mtp_layers", *["num_local_experts"] * (name != "gpt-oss")):
        config.pop(key, None)
    (tmp_path / "config.json").write_text(json.dumps(config | PUBLISHED[name]))
    case = CASES[name]
    expected = case.theirs(case.cls.from_pretrained(tmp_path), case.inputs())
    if name == "glm4-moe":  # a layer for multi-token prediction follows the last
        tensors = load_file(tmp_path / "model.safetensors")
        extra = {key.replace("layers.1.", "layers.2."): t.clone() for key, t in tensors.items() if "layers.1." in key}
        save_file(tensors | extra | {"model.layers.2.enorm.weight": torch.ones(32)}, tmp_path / "model.safetensors")
    close(case.ours(load(tmp_path), case.inputs()), expected, 1e-4)


def test_another_kind_of_router_is_refused(published, tmp_path):
    shutil.copytree(published("glm4-moe"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", scoring_func="softmax")
    with pytest.raises(CheckpointError, match="scoring_func='softmax'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("cls", "setting"),
    [
        (Qwen3MoEModel, {"shared_expert_hidden_size": 16}),
        (GLM4MoEModel, {"dense_layers": (1,)}),
        (GLM4MoEModel, {"shared_expert_hidden_size": 24}),
        (GptOssModel, {"normalize_routing": False}),
    ],
)
def test_an_export_refuses_experts_that_the_family_lacks(cls, setting, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        tiny(cls, **SMALL | {"inner_hidden_size": 16} | setting).save_pretrained(tmp_path, "hf")


def test_mixtral_with_stacked_experts_is_the_same_model(published, tmp_path):
    plain, model = load(published("mixtral")), load(published("mixtral"), stack_experts=True)
    assert isinstance(model.transformer.layers[0].mlp, MixtureOfExperts)
    tokens = ids()
    close(model(tokens)[0], plain(tokens)[0])
    model.save_pretrained(tmp_path / "own")
    load(tmp_path / "own").save_pretrained(tmp_path / "hf", "hf")
    close(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "hf", published("mixtral"))), 0)
    model.add_mixin("lora", LoraMixin(r=2, targets="mlp"))
    randomize(model.train_only("lora"), 5, trainable_only=True).save_mixin("lora", tmp_path / "lora", "peft")
    plain.load_mixin("lora", tmp_path / "lora")
    theirs = peft.PeftModel.from_pretrained(theirs_of("mixtral", published), tmp_path / "lora")
    for logits in (plain(tokens)[0], theirs(tokens).logits):
        close(logits, model(tokens)[0], 2e-4)


def test_a_stored_mixtral_run_resumes_and_takes_its_stored_lora(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/fixtures/v1/mixtral", tmp_path, dirs_exist_ok=True)
    expected = load_file(tmp_path / "logits.safetensors")
    model = sat.train(stored_mixtral.RUN | {"save": tmp_path / "run"}).eval()
    assert "Resuming from step 3" in "".join(capsys.readouterr())
    close(model(stored_mixtral.IDS)[0], expected["run"])
    model.load_mixin("lora", tmp_path / "lora")
    close(model(stored_mixtral.IDS)[0], expected["lora"])


# LoRA and quantising


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_lora_on_experts_equals_its_merged_weights(dora, hooked):
    model = tiny(GptOssModel, **SMALL)
    plain = model(ids())[0]
    model.add_mixin("lora", LoraMixin(r=2, lora_alpha=3, targets="experts", use_dora=dora))
    close(model(ids())[0], plain)
    randomize(model.train_only("lora"), 3, trainable_only=True)
    merged = model.fork()
    merged.get_mixin("lora").merge_lora()
    if hooked:
        model.add_mixin("scale", ScaleOneExpert(0, 1.0))
    output, gradients = outcome(model)
    assert differ(output, plain) and all(gradient.any() for gradient in gradients.values())
    close(output, merged(ids())[0], 1e-4)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("qwen3-moe", ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]),
        ("glm4-moe", ["experts.gate_up_proj"]),
        ("gpt-oss", ["experts.down_proj", "experts.gate_up_proj"]),
        ("gpt-oss", ["1.mlp.experts.down_proj", "router.weight"]),
        ("mixtral", ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_pefts_lora_on_experts_goes_there_and_back(name, parameters, published, tmp_path):
    patterns = {"rank_pattern": {parameters[0]: 3}, "alpha_pattern": {parameters[-1]: 7}}
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj"], target_parameters=parameters, **patterns)
    case, model = CASES[name], load(published(name))
    theirs = randomize(peft.get_peft_model(theirs_of(name, published), config), 5, trainable_only=True).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    expected = case.theirs(theirs, case.inputs())
    model.load_mixin("lora", tmp_path / "theirs")
    close(case.ours(model, case.inputs()), expected, 2e-4)
    model.save_mixin("lora", tmp_path / "ours", "peft")
    back = peft.PeftModel.from_pretrained(theirs_of(name, published), tmp_path / "ours")
    close(case.theirs(back, case.inputs()), expected, 2e-4)


def test_peft_runs_a_lora_on_some_of_mixtrals_experts(published, tmp_path):
    case, model = CASES["mixtral"], load(published("mixtral"))
    model.add_mixin("lora", LoraMixin(r=2, targets=["dense_h_to_4h", "dense_h_to_4h_gate_2"], lora_dropout=0.1))
    randomize(model.train_only("lora"), 5, trainable_only=True).eval()
    with pytest.warns(SatWarning, match="lora_dropout=0"):
        model.save_mixin("lora", tmp_path, "peft")
    theirs = peft.PeftModel.from_pretrained(theirs_of("mixtral", published), tmp_path)
    close(case.theirs(theirs, case.inputs()), case.ours(model, case.inputs()), 2e-4)


def test_an_adapter_with_a_pair_for_each_expert_opens(published, tmp_path):
    """As PEFT wrote them for transformers 4."""
    model, expected = load(published("qwen3-moe")), load(published("qwen3-moe"))
    lora_a, lora_b = torch.randn(2, 32), torch.randn(12, 2)
    module = "base_model.model.model.layers.2.mlp.experts.4.up_proj"
    tensors = {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    model.load_mixin("lora", tmp_path)
    expected.transformer.layers[2].mlp.experts.dense_h_to_4h.weight.data[48:60] += 0.5 * lora_b @ lora_a
    close(model(ids())[0], expected(ids())[0], 1e-4)
    edit_json(tmp_path / "adapter_config.json", r=3)
    with pytest.raises(CheckpointError, match=r"experts\.4\.up_proj .* rank 3"):
        expected.load_mixin("lora", tmp_path)


def test_dora_on_experts_is_refused_for_peft(published, tmp_path):
    model = load(published("qwen3-moe"))
    model.add_mixin("lora", LoraMixin(targets="mlp", use_dora=True))
    with pytest.raises(CheckpointError, match="DoRA on experts"):
        model.train_only("lora").save_mixin("lora", tmp_path, "peft")


@pytest.mark.parametrize(
    ("bits", "how"), [(8, "eager"), (4, "eager"), (4, "hooked"), pytest.param(4, "compiled", marks=pytest.mark.slow)]
)
@pytest.mark.filterwarnings("ignore:The weights are floats again")
def test_quantised_experts_equal_their_rounded_weights(bits, how, tmp_path):
    model = tiny(GptOssModel, **SMALL)
    model.add_mixin("quantize", QuantizeMixin(bits, group_size=8))
    model.add_mixin("lora", LoraMixin(r=2, targets=["experts", "attention"]))
    randomize(model.train_only("lora"), 3, trainable_only=True).save_pretrained(tmp_path)
    assert not any(".experts." in key and key.endswith("weight") for key, _ in model.named_parameters())
    rounded = load(tmp_path)
    rounded.del_mixin("quantize")
    if how == "hooked":
        model.add_mixin("scale", ScaleOneExpert(0, 1.0))
    torch.compiler.reset()
    runner = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    for tokens in (ids(), ids(1, 1)):  # more rows than experts, and fewer
        output, expected = runner(tokens)[0], rounded.train_only("lora")(tokens)[0]
        close((output, gradient_of(model, output)), (expected, gradient_of(rounded, expected)), 1e-4)
    with torch.no_grad():
        close(model(tokens)[0], expected, 1e-4)


@pytest.mark.slow
def test_experts_read_nothing_on_the_host_of_a_device():
    if not (SHARED / "fake-cuda").is_dir() or not torch.__version__.startswith("2.13"):
        pytest.skip(f"needs the stand-in device in {SHARED}, which is made for torch 2.13")
    path = os.pathsep.join(map(str, [ROOT, SHARED / "fake-cuda"]))
    result = python(ROOT / "tests" / "experts_on_a_stand_in_device.py", env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("router", "message"),
    [
        (lambda: RouterMixin(2, 32, 8), "among 8 experts, but layer 0 has 6"),
        (lambda: SigmoidRouterMixin(2, 32, 4), "among 4 experts, but layer 0 has 6"),
        (lambda: RouterMixin(2, 32, 6, dense_layers=[1]), "Layer 1 has experts but no router"),
        (lambda: RouterMixin(1, 32, 6), "Layer 1 has experts but no router"),
    ],
)
def test_a_router_that_does_not_fit_the_experts_is_refused(router, message):
    model = tiny(Qwen3MoEModel, **SMALL)
    model.del_mixin("router")
    with pytest.raises(MixinError, match=message):
        model.add_mixin("router", router())
