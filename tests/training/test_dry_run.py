"""The log's FLOPs against torch's own counter, and the dry run's bytes against the tensors of real passes."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import sat
from families import CASES
from runs import lines
from sat import AutoModel, BaseMixin, non_conflict
from sat.cli import main
from sat.errors import ConfigError, ShardingError
from sat.model import GPT2Model, LLaMAModel, MistralModel, MixtralModel, T5Model
from sat.model.mixins import LoraMixin
from sat.model.pretrained.recipes import without_weights
from sat.training import dry_run
from sat.training.activation_sizes import measure_layers
from sat.training.config_files import read_config
from sat.training.engines.ddp import DDPEngine
from sat.training.utilisation import ModelFlops
from support import ROOT, TINY, ids, tiny, tiny_args

DECODERS = [name for name, case in CASES.items() if case.kind == "decoder" and case.generates]
RUN = {"model": {"model_class": "LLaMAModel", **TINY}, "train_data": "generated", "seq_length": 32, "train_iters": 2}
CHANGES = [{}, {"freeze_layers": 1}, {"first_moment_dtype": "bfloat16"}, {"optimizer": "muon"}]
LORA = {"lora": {"class": "LoraMixin", "r": 2}}
LARGE = ROOT / "examples/configs/llama-70b-128k.yaml"


@pytest.mark.parametrize("cls", [GPT2Model, LLaMAModel, MixtralModel])
@pytest.mark.parametrize("has_lora", [False, True])
def test_the_flops_are_those_that_torch_counts(cls, has_lora):
    model, length = tiny(cls, **({"num_experts": 8} if cls is MixtralModel else {})), 40
    if has_lora:
        model.add_mixin("lora", LoraMixin(r=2))
        model.train_only("lora")
    words = torch.randn(1, length, 32, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(inputs_embeds=words)[0].sum().backward()
    flops = ModelFlops.of(model)
    masked = flops.per_pair[None] * length * (length - 1) / 2  # which that kernel computes too
    routers = 2 * 32 * 8 * 6 * length if cls is MixtralModel else 0  # too few to count
    zeros = 2 * 6 * 384 * length if has_lora else 0  # the three parts of a fused QKV run as one block-diagonal matrix
    assert flops.count([length], length) + masked + zeros == pytest.approx(counter.get_total_flops(), abs=routers)


def test_attention_counts_only_the_pairs_in_a_window_and_a_document():
    flops = ModelFlops.of(tiny(MistralModel, sliding_window=5))
    pairs = sum(0 <= i - j < 5 for length in (3, 11) for i in range(length) for j in range(length))
    assert flops.count([3, 11], 0) - 14 * flops.per_token == pairs * 2 * 12 * 32


def test_the_log_has_mfu_and_peak_memory(tmp_path):
    model = sat.train(RUN | {"save": str(tmp_path), "peak_tflops": 0.5, "log_interval": 1})
    per_token = ModelFlops.of(model).count([32], 31) / 32
    for line in lines(tmp_path):
        assert line["mfu"] == pytest.approx(line["tokens_per_second"] * per_token / 0.5e12)
    torch.ones(int(line["peak_memory_gb"] * 1e9) // 4)
    sat.train(RUN | {"save": str(tmp_path), "train_iters": 3})
    assert lines(tmp_path)[-1]["peak_memory_gb"] > line["peak_memory_gb"] and 0 < lines(tmp_path)[-1]["mfu"] < 1


class Widens(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + hidden_states.repeat(1, 1, 50).sin().mean(-1, keepdim=True)


def saved_bytes(model, tokens):
    weights, saved = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}, {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        model.train()(tokens)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


@pytest.mark.parametrize("has_mixin", [False, True])
def test_a_layers_activations_are_those_of_a_real_pass(has_mixin):
    def build(depth):
        model = LLaMAModel(tiny_args(num_layers=depth, max_sequence_length=512))
        if has_mixin:
            model.add_mixin("widens", Widens())
        return model

    layers = measure_layers(without_weights(lambda: build(3)), None, True)
    one_more = saved_bytes(build(3), ids(2, 300)) - saved_bytes(build(2), ids(2, 300))
    assert len(layers) == 3 and 600 * (layers[2].replicated + layers[2].sharded) == pytest.approx(one_more, rel=0.05)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.quick_cases(5)
def test_every_decoder_is_planned_from_its_config(name, published):
    config = read_config({"model": str(published(name)), "bf16": True}, saves_by_default=False)
    memory = dry_run.Planner(config, 1).memory(config)
    assert memory.weights == sum(p.nbytes for p in AutoModel.from_pretrained(published(name))[0].parameters())
    assert memory.peak > memory.weights + memory.optimizer + memory.activations > memory.weights + memory.optimizer


def planned(settings, ranks=1):
    config = read_config(RUN | settings, saves_by_default=False)
    return dry_run.Planner(config, ranks).memory(config)


def held_in_a_run(settings, monkeypatch):
    """The bytes of the weights, the gradients and the optimizer's state at a run's last step."""
    held, step = [], DDPEngine.step

    def measure(engine, *arguments):
        state = [x for own in engine.optimizer.state.values() for x in own.values() if x.dim()]
        groups = (engine.module.parameters(), [p.grad for p in engine.trained.values()], state)
        held.append(tuple(sum(x.nbytes for x in group) for group in groups))
        return step(engine, *arguments)

    monkeypatch.setattr(DDPEngine, "step", measure)
    sat.train(RUN | settings)
    return held[-1]


@pytest.mark.parametrize("changes", CHANGES)
def test_the_state_is_that_of_a_real_run(changes, monkeypatch):
    assert planned(changes)[:3] == held_in_a_run(changes, monkeypatch)


def test_a_lora_on_a_half_precision_base_is_planned_with_or_without_its_weights(tmp_path, monkeypatch):
    tiny(LLaMAModel, use_bias=False).bfloat16().save_pretrained(tmp_path, format="hf")
    settings = {"model": str(tmp_path), "bf16": True, "mixins": LORA}
    held = held_in_a_run(settings, monkeypatch)
    assert planned(settings)[:3] == held
    (tmp_path / "model.safetensors").unlink()
    assert planned(settings)[:3] == held
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "part.safetensors"}}')
    assert planned(settings)[:3] == held


def test_what_a_checkpoint_has_frozen_is_planned_as_frozen(tmp_path, monkeypatch):
    tiny().train_only("transformer.layers.1").save_pretrained(tmp_path)
    assert planned({"model": str(tmp_path)})[:3] == held_in_a_run({"model": str(tmp_path)}, monkeypatch)


class Tabled(BaseMixin):
    """Has a tensor that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.table = torch.linspace(0, 1, 32)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.table


@pytest.mark.parametrize("mixins", [{"quantize": {"class": "QuantizeMixin"}, **LORA}, {"own": {"class": "Tabled"}}])
@pytest.mark.parametrize("zero_stage", [0, 1])
def test_tensors_that_are_no_parameters_can_be_planned(mixins, zero_stage):
    model = RUN["model"] | {"model_class": "GPT2Model"}
    is_half = "quantize" in mixins
    assert planned({"model": model, "mixins": mixins, "bf16": is_half, "zero_stage": zero_stage}, 2).activations > 0


def test_what_a_run_would_refuse_is_not_planned(tmp_path):
    with pytest.raises(ShardingError, match="fsdp_shard_size is 8, which does not divide the 4 ranks"):
        planned({"fsdp": True, "fsdp_shard_size": 8}, 4)
    with pytest.raises(ConfigError, match="seq_length is 500, but the model takes at most"):
        planned({"model": RUN["model"] | {"model_class": "GPT2Model"}, "seq_length": 500})
    tiny(T5Model).save_pretrained(tmp_path)
    with pytest.raises(ShardingError, match="T5Model has several transformers"):
        planned({"task": "seq2seq", "model": str(tmp_path), "sequence_parallel_size": 2}, 2)


def test_blocks_of_layers_are_planned_as_they_are_recomputed():
    def memory(layers_in_a_block, **layout):
        model = RUN["model"] | {"num_layers": 8, "checkpoint_num_layers": layers_in_a_block}
        return planned(RUN | {"model": model, "checkpoint_activations": True, **layout}, 2)

    assert memory(4, fsdp=True) == memory(1, fsdp=True)
    # A block keeps only its input, and the final norm keeps its input and its output.
    assert memory(4).activations / memory(1).activations == pytest.approx((2 + 2) / (8 + 2))


def test_the_advice_undoes_the_layout_that_the_config_has():
    config = read_config(RUN | {"zero_stage": 3, "model_parallel_size": 2}, saves_by_default=False)
    assert list(dry_run.report(config, 4, 1))[-1].endswith(": zero_stage=0 model_parallel_size=null")


def test_a_frozen_layer_includes_the_gate_that_llama_keeps_in_a_mixin():
    gates = sat.train(RUN | {"freeze_layers": 1}).mixins["mlp"].gate_proj
    assert [gate.weight.requires_grad for gate in gates] == [False, True]


def test_the_command_names_the_first_layout_that_fits_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["train", "model.model_class=LLaMAModel", "model.num_layers=24", "model.hidden_size=256", "seq_length=4096"]
    words += ["model.num_attention_heads=4", "model.vocab_size=1000", "batch_size=1", "--dry-run", "--ranks", "4"]
    found = []
    for gigabytes in ("100", "1", "0.3", "0.01"):
        assert main([*words, "--memory-gb", gigabytes]) == 0
        found.append(capsys.readouterr().out)
    assert "That fits" in found[0] and "the plain one" in found[0] and "does not fit" in found[1]
    assert found[1].endswith(": fsdp=true checkpoint_activations=true\n") and "sequence_parallel_size" in found[2]
    assert "None of the usual layouts fits" in found[3] and not list(tmp_path.iterdir())
    assert main([*words, "model_parallel_size=3"]) == main([*words[:-3], "--ranks", "2"]) == 1


@pytest.mark.slow
def test_the_plan_for_70b_is_the_one_in_the_manual():
    config, page = read_config(LARGE), (ROOT / "docs/scaling.md").read_text("utf-8")
    rows = [row.split(" | ") for row in page.partition("## A plan")[2].splitlines() if row.startswith("| `")]
    planner = dry_run.Planner(config, 1)
    for settings, ranks, *figures in rows:
        planner.ranks = int(ranks)
        memory = planner.memory(read_config(LARGE, settings.strip("|` ").split()))
        expected = [sum(memory[:3]), memory.activations, memory.peak]
        assert [figure.strip("|* ") for figure in figures] == [f"{size / 1e9:,.0f} GB" for size in expected]
    assert len(rows) > 3
