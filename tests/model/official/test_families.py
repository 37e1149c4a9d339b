"""What every family must do, each against transformers or against its own plain path."""

import argparse
import copy
import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import sat.model
from families import CASES, FAMILIES, WINDOW, gradient_of
from sat import AutoModel, KVCache
from sat.cli import split_main
from sat.data_utils import collate
from sat.data_utils.packing import join_samples
from sat.model.families import FAMILIES as BUILT_IN
from sat.model.fast_paths import undeclared_for_packing
from sat.model.mixins import LoraMixin, RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin
from sat.training.model_io import save_checkpoint
from support import close, differ, gradients, python, randomize, same_weights

every_family = pytest.mark.parametrize("name", FAMILIES)
every_case = pytest.mark.parametrize("name", CASES)
GENERATING = [name for name, case in CASES.items() if case.kind in ("decoder", "seq2seq") and case.generates]
DECODERS = [name for name in GENERATING if CASES[name].kind == "decoder"]


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def load_theirs(name, folder):
    model, report = CASES[name].cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def test_no_family_is_left_out_of_this_suite():
    assert {case.cls.config_class.model_type for case in FAMILIES.values()} == {
        family.model_type for family in BUILT_IN if family.model_type
    }


def test_the_table_of_families_agrees_with_their_files():
    files = {path.stem for path in Path(sat.model.official.__file__).parent.glob("[!_]*.py")}
    assert files == {family.file for family in BUILT_IN}
    for family in BUILT_IN:
        cls = getattr(sat.model, family.class_name)
        assert cls.__module__ == f"sat.model.official.{family.file}"
        assert getattr(cls.hugging_face, "model_type", None) == family.model_type


def test_using_one_family_imports_no_other():
    script = "import sys; from sat.model import GPT2Model; print(*(m for m in sys.modules if 'official' in m))"
    imported = {module.rpartition(".")[2] for module in python("-c", script).stdout.split()}
    assert imported & {family.file for family in BUILT_IN} == {"gpt2_model"}


@every_case
@torch.no_grad()
def test_outputs_equal_transformers(name, published):
    case, ours, theirs = CASES[name], load(published(name)), load_theirs(name, published(name))
    for inputs in (case.inputs(padded=False), case.inputs(padded=True)):
        close(case.ours(ours, inputs), case.theirs(theirs, inputs), 1e-4)


@every_family
@pytest.mark.quick_cases(6)
def test_gradients_equal_transformers(name, published, tmp_path):
    case, inputs, ours = CASES[name], CASES[name].inputs(padded=False), load(published(name))
    theirs = load_theirs(name, published(name))
    gradients, expected = gradient_of(ours, case.ours(ours, inputs)), gradient_of(theirs, case.theirs(theirs, inputs))
    with torch.no_grad():  # as weights, the gradients take the name map's route into our layout
        for key, parameter in theirs.named_parameters():
            parameter.copy_(expected.get(key, 0 * parameter))
    theirs.save_pretrained(tmp_path)
    expected = dict(load(tmp_path).named_parameters())
    assert gradients.keys() == {key for key, parameter in ours.named_parameters() if parameter.requires_grad}
    close(gradients, {key: expected[key].data for key in gradients})


@every_case
@pytest.mark.quick_cases(5)
def test_the_export_holds_the_same_tensors_and_transformers_runs_it(name, published, tmp_path):
    case, model = CASES[name], load(published(name))
    model.save_pretrained(tmp_path, "hf")
    before, after = (load_file(folder / "model.safetensors") for folder in (published(name), tmp_path))
    for old, new in case.export_respells.items():
        before = {key.replace(old, new): tensor for key, tensor in before.items()}
    for key in case.export_differs:
        before.pop(key, None)
        after.pop(key, None)
    close(after, before, 0)
    close(case.theirs(load_theirs(name, tmp_path), case.inputs()), case.ours(model, case.inputs()), 1e-4)
    returned = load(tmp_path).config
    assert vars(returned) | returned.spelt_out() == vars(model.config) | model.config.spelt_out()


@every_family
@pytest.mark.parametrize("format", ["safetensors", "pt"])
@pytest.mark.filterwarnings("ignore:SwissArmyTransformer would not")
@pytest.mark.quick_cases(4)
def test_a_save_comes_back(name, format, published, tmp_path):
    case, model = CASES[name], load(published(name))
    if format == "pt":  # as a script saves it. An export would refuse most families
        save_checkpoint(1, model, None, None, argparse.Namespace(save=tmp_path))
    else:
        model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    same_weights(loaded, model)
    assert torch.equal(case.ours(loaded, case.inputs()), case.ours(model, case.inputs()))
    assert loaded.config == model.config and len(list(loaded.parameters())) == len(list(model.parameters()))


@every_family
@pytest.mark.quick_cases(2)
def test_splitting_and_merging_change_no_bit(name, published, tmp_path):
    assert not split_main([str(published(name)), str(tmp_path / "two"), "--mp", "2"])
    assert not split_main([str(tmp_path / "two"), str(tmp_path / "one"), "--mp", "1", "--format", "hf"])
    model, half = load(published(name)), load_file(tmp_path / "two/1/mp_rank_01_model_states.safetensors")
    halved = [
        key for key, tensor in model.state_dict().items() if key in half and 2 * half[key].numel() == tensor.numel()
    ]
    assert any(".attention." in key for key in halved) and any(".mlp." in key for key in halved)
    same_weights(load(tmp_path / "two"), model)
    same_weights(load(tmp_path / "one"), model)


@every_family
@pytest.mark.quick_cases(12)
def test_the_stored_type_is_kept_on_request(name, published, tmp_path):
    case, inputs = CASES[name], CASES[name].inputs()
    load_theirs(name, published(name)).bfloat16().save_pretrained(tmp_path)
    model, plain = load(tmp_path, dtype="auto"), load(tmp_path)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert {p.dtype for p in plain.parameters()} == {torch.float32}
    output, expected = case.ours(model, inputs), case.ours(plain, inputs)
    assert output.dtype is torch.bfloat16 and (output - expected).norm() < 0.1 * expected.norm()


def with_lora(name, published, **options):
    model = load(published(name))
    model.add_mixin("lora", LoraMixin(r=2, lora_alpha=3, **options))
    return randomize(model.train_only("lora"), 5, trainable_only=True)


@every_family
@pytest.mark.parametrize("style", ["all", "some", "shared"])
@pytest.mark.quick_cases(5)
def test_peft_runs_our_lora(name, style, published, tmp_path):
    options = {
        "all": {"targets": list(CASES[name].lora_all), "use_dora": True},
        "some": {"targets": list(CASES[name].lora_some), "use_rslora": True},
        "shared": {"split_fused": False},
    }[style]
    case, model = CASES[name], with_lora(name, published, **options)
    expected = case.ours(model, case.inputs())
    assert differ(expected, case.ours(load(published(name)), case.inputs()))
    model.save_mixin("lora", tmp_path, "peft")
    close(
        case.theirs(peft.PeftModel.from_pretrained(load_theirs(name, published(name)), tmp_path), case.inputs()),
        expected,
        2e-4,
    )
    again = load(published(name))
    again.load_mixin("lora", tmp_path)
    close(case.ours(again, case.inputs()), expected, 1e-4)


@every_family
@pytest.mark.quick_cases(6)
def test_we_run_a_lora_of_peft(name, published, tmp_path):
    case, theirs = CASES[name], load_theirs(name, published(name))
    layers = [key for key, module in theirs.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    targets = [key for i, key in enumerate(layers) if any(map(str.isdigit, key.split("."))) and i % 5 != 1]
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=targets,
        fan_in_fan_out=type(theirs.get_submodule(targets[0])).__name__ == "Conv1D",
        rank_pattern={targets[0]: 3},
        alpha_pattern={targets[1]: 7},
    )
    theirs = randomize(peft.get_peft_model(theirs, config), 5, trainable_only=True).eval()
    theirs.save_pretrained(tmp_path)
    model = load(published(name))
    model.load_mixin("lora", tmp_path)
    close(case.ours(model, case.inputs()), case.theirs(theirs, case.inputs()), 2e-4)


@every_family
@pytest.mark.quick_cases(2)
def test_lora_is_saved_merged_and_left_out(name, published, tmp_path):
    case, model = CASES[name], with_lora(name, published)
    expected = case.ours(model, case.inputs())
    model.save_pretrained(tmp_path / "whole")
    same_weights(load(tmp_path / "whole", mixins={"lora": None}), load(published(name)))
    twin = load(tmp_path / "whole").fork()
    close(case.ours(twin, case.inputs()), expected)
    twin.get_mixin("lora").merge_lora()
    twin.save_pretrained(tmp_path / "merged", "hf")
    close(case.theirs(load_theirs(name, tmp_path / "merged"), case.inputs()), expected, 2e-4)


@every_family
@pytest.mark.quick_cases(7)
def test_saving_memory_changes_no_gradient(name, published):
    case, plain = CASES[name], with_lora(name, published, lora_dropout=0.1).train()
    model, calls = copy.deepcopy(plain), []
    model.add_mixin("recompute", RecomputeMixin())
    layers = [module for key, module in model.named_modules() if key.endswith(".attention")]
    layers = [layer for layer in layers if layer not in set(model.mixins.modules())]  # a frozen tower has no backward
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: calls.append(module))

    def step(model):
        torch.manual_seed(0)
        return gradient_of(model, case.ours(model, case.inputs()))

    close(step(model), step(plain))
    assert len(calls) == 2 * len(layers)
    model.add_mixin("linear", SerializedLinearMixin(2))
    model.add_mixin("table", SerializedEmbeddingMixin(2))
    close(step(model.eval()), step(plain.eval()), 1e-4)


@every_family
@pytest.mark.quick_cases(1)
def test_the_model_compiles_into_one_graph(name, published):
    torch.compiler.reset()
    case, model = CASES[name], load(published(name))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # for experts; torch 2.8 must be told
        close(*(gradient_of(model, case.ours(runner, case.inputs())) for runner in (compiled, model)))


@pytest.mark.parametrize("name", GENERATING)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.quick_cases(24)
def test_generation_equals_transformers_past_any_window(name, beams, published):
    inputs = {key: CASES[name].inputs()[key] for key in ("input_ids", "attention_mask")}
    if CASES[name].pads_prompts_on_the_left:
        inputs = {key: value.flip(1) for key, value in inputs.items()}
    options = {"max_new_tokens": 3 * WINDOW, "num_beams": beams, "repetition_penalty": 1.0 if beams > 1 else 1.3}
    expected = load_theirs(name, published(name)).generate(**inputs, **options, do_sample=False)
    model = load(published(name))
    assert torch.equal(model.generate(**inputs, **options), expected)
    assert torch.equal(model.generate(**inputs, **options, use_cache=False), expected)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.quick_cases(30)
@torch.no_grad()
def test_the_cache_and_padding_change_no_logit(name, published):
    model, inputs = load(published(name)), CASES[name].inputs()
    ids, real, cache = inputs["input_ids"].flip(1), inputs["attention_mask"].flip(1).bool(), KVCache()
    steps = [
        model(ids[:, cache.length : end], attention_mask=real[:, :end], kv_cache=cache)[0] for end in (3, 9, 10, 11, 14)
    ]
    alone = [model(row[mask][None])[0][0] for row, mask in zip(ids, real, strict=True)]
    close(torch.cat(steps, 1)[real], torch.cat(alone), 1e-4)


@pytest.mark.parametrize("name", [name for name in DECODERS if name in FAMILIES])
@pytest.mark.quick_cases(10)
def test_packed_documents_give_what_each_gives_alone(name, published):
    model, row, lengths = load(published(name)), CASES[name].inputs()["input_ids"][0], [WINDOW + 2, 2, WINDOW + 2]
    assert not undeclared_for_packing(model)  # or training would refuse to pack
    documents = [{"input_ids": part.numpy(), "labels": part.numpy()} for part in row.split(lengths)]
    losses = [model.loss(**collate(samples, 0)) for samples in ([join_samples(documents)], documents)]
    close(losses[0], losses[1], 1e-4)
    close(gradients(model, losses[0]), gradients(model, losses[1]), 1e-4)
    restarting = torch.cat([torch.arange(length) for length in lengths])
    alone = torch.cat([model(part[None])[0] for part in row.split(lengths)], 1)
    close(model(row[None], position_ids=restarting[None])[0], alone, 1e-4)


#: Options that change nothing in any model that sat builds. A case lists those of its own family as `harmless`.
HARMLESS = {"use_cache", "pretraining_tp", "initializer_range", "initializer_factor", "classifier_dropout"}


@every_family
def test_every_option_of_transformers_is_read_or_known_to_be_harmless(name, published):
    import transformers

    from sat.checkpoint import hf_config

    family, content = load(published(name)).hugging_face, json.loads((published(name) / "config.json").read_text())
    options = hf_config.Options(content, ())
    for entry in family.fields:
        entry.read(options)
    config, common = CASES[name].cls.config_class(), transformers.PretrainedConfig().to_dict()
    theirs = {key for key in config.to_dict() if key not in config.sub_configs}
    theirs |= {f"{part}.{key}" for part in config.sub_configs for key in getattr(config, part).to_dict()}
    known = {*options.keys_read, *family.fixed, *hf_config._MEANINGFUL}
    harmless = {*HARMLESS, *CASES[name].harmless, *common}
    assert not [key for key in theirs - known - harmless if key.rpartition(".")[2] not in harmless]
