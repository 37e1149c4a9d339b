"""What PEFT writes gives PEFT's logits here, and merges to PEFT's weights."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import CASES
from sat import AutoModel
from sat.cli import main
from sat.errors import CheckpointError
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.model.pretrained import adapters
from support import close, ids, randomize, same_weights, tiny, tiny_hf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The task head is new")
QUERY = {"target_modules": ["q_proj"]}


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def trained_in_peft(base, **options):
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, **options))
    return randomize(adapted, seed=5, trainable_only=True).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", QUERY | {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen3", QUERY | {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen3", QUERY | {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", QUERY | {"modules_to_save": ["lm_head"]}),
        ("qwen3", QUERY | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("qwen3", QUERY | {"modules_to_save": ["norm", "input_layernorm", "q_norm", "k_proj", "mlp"]}),
        ("glm", QUERY | {"modules_to_save": ["gate_up_proj"]}),
        ("mixtral", QUERY | {"modules_to_save": ["gate", "experts"]}),
        ("gpt2", {"modules_to_save": ["wte", "wpe", "ln_f", "c_fc"], "bias": "all"}),
        ("gpt2", {"bias": "lora_only"}),
        ("bloom", {"modules_to_save": ["word_embeddings_layernorm"], "bias": "all"}),
        ("bert", {"modules_to_save": ["cls", "output.LayerNorm"]}),
        ("t5", {"modules_to_save": ["lm_head"]}),
        ("t5", {"modules_to_save": ["shared"]}),
        ("bart", {"modules_to_save": ["shared", "lm_head"]}),
        ("bart", {"modules_to_save": ["embed_tokens"]}),
        ("t5", {"modules_to_save": ["embed_tokens", "relative_attention_bias"]}),
        ("flan-t5", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("vit", QUERY | {"modules_to_save": ["vit.embeddings", "classifier"]}),
    ],
)
@pytest.mark.quick_cases(2)
def test_whole_layers_in_a_peft_adapter_load(name, options, published, tmp_path):
    case = CASES[name]
    theirs = trained_in_peft(case.cls.from_pretrained(published(name)), **options)
    theirs.save_pretrained(tmp_path / "theirs")
    expected, model = case.theirs(theirs, case.inputs()), load(published(name))
    model.load_mixin("lora", tmp_path / "theirs")
    close(case.ours(model, case.inputs()), expected, 2e-4)
    model.save_pretrained(tmp_path / "whole")
    model.save_mixin("lora", tmp_path / "ours")
    model.del_mixin("lora")
    same_weights(model, load(published(name)))
    model.load_mixin("lora", tmp_path / "ours")
    model.get_mixin("lora").merge_lora()
    model.save_pretrained(tmp_path / "merged")
    for folder in ("whole", "merged"):
        close(case.ours(load(tmp_path / folder), case.inputs()), expected, 2e-4)
    if "k_proj" not in options.get("modules_to_save", ()):  # here it is a part of the layer that LoRA adapts
        load(tmp_path / "whole").save_mixin("lora", tmp_path / "back", "peft")
        back = peft.PeftModel.from_pretrained(case.cls.from_pretrained(published(name)), tmp_path / "back")
        close(case.theirs(back, case.inputs()), expected, 2e-4)


def test_the_layers_that_peft_trains_whole_go_on_training(published, tmp_path):
    base = CASES["qwen3"].cls.from_pretrained(published("qwen3"))
    theirs = trained_in_peft(base, modules_to_save=["embed_tokens", "lm_head", "norm"], **QUERY)
    theirs.save_pretrained(tmp_path)
    model = load(published("qwen3"))
    model.load_mixin("lora", tmp_path)
    counts = [sum(p.numel() for p in m.parameters() if p.requires_grad) for m in (model.train_only("lora"), theirs)]
    assert counts[0] == counts[1]


def test_keys_of_a_compiled_model_load(tmp_path):
    theirs = trained_in_peft(tiny_hf(), modules_to_save=["ln_f"])
    theirs.save_pretrained(tmp_path / "adapter")
    tiny_hf().save_pretrained(tmp_path / "base")
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for old, new in (("base_model.", "_orig_mod.base_model."), ("model.trans", "model._orig_mod.trans")):
        save_file({key.replace(old, new, 1): tensor for key, tensor in tensors.items()}, path)
        model = load(tmp_path / "base")
        model.load_mixin("lora", tmp_path / "adapter")
        close(model(ids())[0], theirs(ids()).logits, 1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3", "t5", "bart"])
def test_saved_embedding_layers_replace_the_bases(name, published, tmp_path):
    case = CASES[name]
    theirs = trained_in_peft(case.cls.from_pretrained(published(name)))
    theirs.save_pretrained(tmp_path / "unchanged", save_embedding_layers=True)
    theirs.get_input_embeddings().weight.data += 0.1
    theirs.save_pretrained(tmp_path / "changed", save_embedding_layers=True)
    model = load(published(name))
    model.load_mixin("lora", tmp_path / "changed")
    close(case.ours(model, case.inputs()), case.theirs(theirs, case.inputs()), 2e-4)
    model = load(published(name))
    model.add_mixin("small", QuantizeMixin())
    with pytest.raises(CheckpointError, match=r"word_embeddings.*quantised"):
        model.load_mixin("lora", tmp_path / "changed")
    model.load_mixin("lora", tmp_path / "unchanged")


def test_saved_modules_inside_one_another_are_refused(published, tmp_path):
    base = CASES["bert"].cls.from_pretrained(published("bert"))
    trained_in_peft(base, modules_to_save=["cls", "LayerNorm"]).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="inside another"):
        load(published("bert")).load_mixin("lora", tmp_path)


def test_a_larger_vocabulary_grows_the_model(tmp_path):
    base, tokens = tiny_hf(), torch.tensor([[5, 99, 97, 8]])
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(100)
    theirs, model = trained_in_peft(base, modules_to_save=["wte", "lm_head"]), load(tmp_path / "base")
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model.load_mixin("lora", tmp_path / "adapter")
    close(model(tokens)[0], theirs(tokens).logits, 1e-4)


def test_a_smaller_vocabulary_is_refused_by_its_shape(tmp_path):
    base = tiny_hf()
    base.resize_token_embeddings(90)
    trained_in_peft(base, modules_to_save=["wte", "lm_head"]).save_pretrained(tmp_path, save_embedding_layers=False)
    model = tiny(tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match=r"\[90, 32\], not \[97, 32\]"):
        model.load_mixin("lora", tmp_path)
    same_weights(model, tiny(tie_word_embeddings=True))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_sequence_classifier_of_peft_loads_on_the_plain_base(name, published, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        published("bert-bare" if name == "bert" else name), num_labels=3
    )
    theirs, inputs = trained_in_peft(base, task_type="SEQ_CLS"), CASES[name].inputs()
    theirs.save_pretrained(tmp_path)
    named = adapters.base_of(tmp_path).name
    model = load(named, overwrite_args=adapters.base_settings(tmp_path, type(load(named))))
    model.load_mixin("lora", tmp_path)
    output = model(**inputs)
    close(output.heads["score"] if name == "llama" else output[0], theirs(**inputs).logits, 2e-4)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_fp32_adapter_on_a_bf16_base_merges_to_pefts_weights(name, dora, published, tmp_path):
    base = CASES[name].cls.from_pretrained(published(name), dtype=torch.bfloat16)
    theirs = trained_in_peft(base, target_modules="all-linear", use_dora=dora)
    theirs.save_pretrained(tmp_path / "theirs")
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = load(tmp_path / "merged", dtype="auto")
    first = load(published(name), dtype="bf16")
    first.load_mixin("lora", tmp_path / "theirs")
    first.save_mixin("lora", tmp_path / "ours")
    first.save_pretrained(tmp_path / "whole")
    second = load(published(name), dtype="bf16")
    second.load_mixin("lora", tmp_path / "ours")
    for model in (first, second):
        model.get_mixin("lora").merge_lora()
    assert main(["export", str(tmp_path / "whole"), str(tmp_path / "out"), "--merge-lora", "--dtype", "bf16"]) == 0
    for model in (first, second, load(tmp_path / "out", dtype="auto")):
        torch.testing.assert_close(dict(model.named_parameters()), dict(expected.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize("dora", [False, True])
def test_small_steps_of_a_new_lora_on_a_bf16_base_do_not_round_away(dora):
    model = tiny().bfloat16()
    model.add_mixin("lora", lora := LoraMixin(use_dora=dora))
    trained = [p for p in model.train_only("lora").parameters() if p.requires_grad]
    before = [p.detach().clone() for p in trained]
    for parameter in trained:
        parameter.data += 1e-5
    assert all((now != then).all() for now, then in zip(trained, before, strict=True))
    assert model(ids())[0].dtype == torch.bfloat16
    model.del_mixin("lora")
    model.add_mixin("lora", lora)
    assert all(p.dtype == torch.float32 for p in trained)


@pytest.mark.parametrize("layer", ["0.mlp.dense_4h_to_h", "word_embeddings"])
def test_a_checkpoint_loaded_without_its_lora_keeps_the_layers_that_it_trained(tmp_path, layer):
    model = tiny(tie_word_embeddings=True)
    model.add_mixin("lora", LoraMixin(modules_to_save=layer))
    randomize(model.train_only(f"*.{layer}"), seed=2, trainable_only=True).save_pretrained(tmp_path)
    close(load(tmp_path, mixins={"lora": None})(ids())[0], model(ids())[0])
