import argparse

import pytest
import torch
from safetensors.torch import load_file

from sat import AutoModel, BaseModel
from sat.cli import main
from sat.errors import CheckpointError, ConfigError, MixinError, SatWarning
from sat.model import convert_checkpoint
from sat.model.finetune.lora2 import LoraMixin
from sat.model.mixins import RecomputeMixin, ValueHeadMixin
from sat.training.model_io import load_checkpoint
from support import (
    close,
    differ,
    edit_json,
    gradients,
    ids,
    python,
    randomize,
    same_weights,
    sat_checkpoint,
    tiny,
    tiny_hf,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(model, name="lora", **options):
    model.add_mixin(name, LoraMixin(**{"r": 2, "lora_alpha": 3} | options))
    return randomize(model.train_only(name), trainable_only=True)


def test_the_originals_lora_checkpoint_gives_its_recorded_logits(tmp_path):
    folder = sat_checkpoint("gpt2-lora-mp1")
    recorded = load_file(folder / "expected.safetensors")
    with pytest.raises(CheckpointError, match="build_only=True, add them"):
        AutoModel.from_pretrained(folder)
    convert_checkpoint(folder, tmp_path, model_parallel_size=2)
    for source in (folder, tmp_path):
        model, args = AutoModel.from_pretrained(folder, build_only=True)
        model.add_mixin("lora", LoraMixin(2, r=4, lora_alpha=8), reinit=True)
        load_checkpoint(model, args, load_path=source)
        close(
            model(recorded["input_ids"], recorded["position_ids"], recorded["attention_mask"])[0],
            recorded["logits"],
            1e-4,
        )


PEFT_OPTIONS = [
    {"target_modules": ["c_attn"]},
    {"target_modules": ["c_attn", "c_proj", "c_fc"], "use_rslora": True, "layers_to_transform": [1]},
    {
        "target_modules": ["c_attn", "c_proj"],
        "use_dora": True,
        "rank_pattern": {"1.attn.c_proj": 5},
        "alpha_pattern": {"c_attn": 1},
    },
    {"target_modules": ["c_fc", "lm_head"]},
]


@pytest.mark.parametrize("options", PEFT_OPTIONS)
def test_a_peft_adapter_gives_pefts_logits_and_gradients(tmp_path, options):
    import peft

    theirs = tiny_hf()
    theirs.save_pretrained(tmp_path / "base")
    theirs = randomize(
        peft.get_peft_model(theirs, peft.LoraConfig(r=3, lora_alpha=5, **options)), trainable_only=True
    ).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ours = AutoModel.from_pretrained(tmp_path / "base")[0]
    ours.load_mixin("lora", tmp_path / "adapter")
    close(ours(ids())[0], theirs(ids()).logits, 1e-4)
    grads = gradients(ours.train_only("lora"), ours.loss(ids())), gradients(theirs, theirs(ids(), labels=ids()).loss)
    close(*(torch.stack([grad.norm() for grad in side.values()]).sort().values for side in grads), 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"targets": ["query_key_value:qv", "mlp", "lm_head"], "use_rslora": True},
        {"targets": "query_key_value:k", "use_dora": True, "layer_range": [0]},
    ],
)
def test_our_adapter_gives_our_logits_in_peft(tmp_path, options):
    import peft

    tiny_hf().save_pretrained(tmp_path / "base")
    ours = adapted(AutoModel.from_pretrained(tmp_path / "base")[0], **options)
    ours.save_mixin("lora", tmp_path / "adapter", format="peft")
    close(peft.PeftModel.from_pretrained(tiny_hf(), tmp_path / "adapter")(ids()).logits, ours(ids())[0], 1e-4)


@pytest.mark.slow
def test_adapters_for_the_real_gpt2_in_both_directions(tmp_path, gpt2_folder):
    import peft
    from transformers import AutoModelForCausalLM

    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(gpt2_folder), peft.LoraConfig(lora_alpha=1))
    randomize(theirs, trainable_only=True).eval().save_pretrained(tmp_path / "theirs")
    ours, tokens = AutoModel.from_pretrained("gpt2")[0], ids(vocab=50257)
    plain = ours(tokens)[0]
    ours.load_mixin("lora", tmp_path / "theirs")
    assert (ours(tokens)[0] - theirs(tokens).logits).abs().max() < 1e-3 < (ours(tokens)[0] - plain).abs().mean()
    ours.del_mixin("lora")
    adapted(ours, r=8, lora_alpha=1).save_mixin("lora", tmp_path / "ours", format="peft")
    theirs = peft.PeftModel.from_pretrained(theirs.unload(), tmp_path / "ours")
    assert (ours(tokens)[0] - theirs(tokens).logits).abs().max() < 1e-3 < (ours(tokens)[0] - plain).abs().mean()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_bias": True}, "lora_bias=True"),
        ({"modules_to_save": ["wpe"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 7}, r"of rank 7, but has lora_A \[2, 32\]"),
    ],
)
def test_what_a_peft_adapter_needs_and_we_lack_is_refused_by_name(tmp_path, change, message):
    adapted(tiny()).save_mixin("lora", tmp_path, "peft")
    edit_json(tmp_path / "adapter_config.json", **change)
    model = tiny()
    with pytest.raises(CheckpointError, match=message):
        model.load_mixin("lora", tmp_path)
    same_weights(model, tiny())


def test_an_adapter_file_is_small_and_knows_its_base(tmp_path):
    model = adapted(tiny())
    model.save_mixin("lora", tmp_path)
    assert sum(x.numel() for x in load_file(tmp_path / "mixin.safetensors").values()) == 2 * 4 * 2 * 64
    with pytest.raises(CheckpointError, match="num_attention_heads 4, not 2"):
        tiny(num_attention_heads=2).load_mixin("lora", tmp_path)
    with pytest.raises(MixinError, match="other arguments"):
        adapted(tiny(), lora_alpha=9).load_mixin("lora", tmp_path)
    other = randomize(adapted(tiny()), seed=4, trainable_only=True)
    other.load_mixin("lora", tmp_path)
    same_weights(other, model)


@pytest.mark.parametrize("dora", [False, True])
def test_it_starts_as_the_base_and_a_base_checkpoint_loads_under_it(tmp_path, dora):
    tiny(seed=1).save_pretrained(tmp_path)
    model = tiny()
    model.add_mixin("lora", LoraMixin(r=2, use_dora=dora))
    close(model(ids())[0], tiny()(ids())[0])
    with pytest.warns(SatWarning, match="matrix_A"):
        load_checkpoint(model, argparse.Namespace(load=tmp_path))
    close(model(ids())[0], tiny(seed=1)(ids())[0])
    report = model.load_state_dict(tiny().state_dict(), strict=False)
    assert not report.unexpected_keys and not any("original" in key for key in report.missing_keys)
    close(model(ids())[0], tiny()(ids())[0])


def test_cross_attention_and_an_odd_head_size_are_adapted_by_default():
    model, keywords = (
        adapted(tiny(is_decoder=True, hidden_size_per_attention_head=6), layer_num=1),
        {"encoder_outputs": torch.randn(2, 3, 32)},
    )
    layers = {
        path.removeprefix("transformer.layers."): len(layer.matrix_A)
        for path, layer in model.get_mixin("lora").layers().items()
    }
    cross = {"0.cross_attention.query": 1, "0.cross_attention.key_value": 2, "0.cross_attention.dense": 1}
    assert layers == {"0.attention.query_key_value": 3, "0.attention.dense": 1} | cross
    before = model(ids(), **keywords)[0]
    model.get_mixin("lora").merge_lora()
    close(model(ids(), **keywords)[0], before)


@pytest.mark.parametrize("settings", [{"tie_word_embeddings": True}, {"cls": BaseModel}])
def test_merging_a_tied_head_leaves_the_embedding_alone(tmp_path, settings):
    model = adapted(tiny(**settings), targets="lm_head")
    before = model(ids())[0]
    model.get_mixin("lora").merge_lora()
    model.save_pretrained(tmp_path)
    for merged in (model, AutoModel.from_pretrained(tmp_path)[0]):
        close(merged(ids())[0], before)
        assert torch.equal(
            merged.transformer.word_embeddings.weight, tiny(**settings).transformer.word_embeddings.weight
        )


@pytest.mark.parametrize("dora", [False, True])
def test_recompute_gives_adapters_equal_gradients_under_a_frozen_base_and_dropout(dora):
    model = adapted(tiny(hidden_dropout=0.1, attention_dropout=0.1), lora_dropout=0.1, use_dora=dora).train()
    torch.manual_seed(1)
    plain = gradients(model, model.loss(ids()))
    model.add_mixin("recompute", RecomputeMixin())
    torch.manual_seed(1)
    close(gradients(model, model.loss(ids())), plain)
    assert len(plain) == 16 + 8 * dora and all(grad.any() for grad in plain.values())
    torch.optim.AdamW(model.parameters(), 0.1).step()
    model.del_mixin("lora")
    same_weights(model, tiny())


MERGE_TWICE = """
import sys, sat
model, _ = sat.AutoModel.from_pretrained(sys.argv[1])
model.get_mixin("lora").merge_lora()
model.get_mixin("lora").merge_lora()
model.save_pretrained(sys.argv[2])
"""


def test_a_mid_run_checkpoint_merges_once_in_a_new_process(tmp_path):
    model = adapted(tiny())
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(1, 5):
        gradients(model, model.loss(ids()))
        optimizer.step()
        if step == 2:
            model.save_pretrained(tmp_path / "run")
            expected = model(ids())[0]
    result = python("-c", MERGE_TWICE, tmp_path / "run", tmp_path / "merged")
    assert result.returncode == 0, result.stderr
    merged = AutoModel.from_pretrained(tmp_path / "merged")[0]
    close(merged(ids())[0], expected)
    assert merged.state_dict().keys() == tiny().state_dict().keys() and differ(model(ids())[0], expected)


def test_export_merges_or_writes_the_adapter(tmp_path, monkeypatch, capsys):
    from transformers import AutoModelForCausalLM

    monkeypatch.chdir(tmp_path)
    model, base = adapted(tiny()), tiny()
    model.add_mixin("value", ValueHeadMixin(32))
    model.save_pretrained("run")
    assert main(["export", "run", "hf"]) == 1 and "--merge-lora" in capsys.readouterr().err
    assert (
        main(["export", "run", "hf", "--merge-lora", "--without", "value"])
        == main(["export", "run", "peft", "--format", "peft"])
        == 0
    )
    base.load_mixin("lora", "peft")
    for logits in (AutoModelForCausalLM.from_pretrained("hf")(ids()).logits, base(ids())[0]):
        close(logits, model(ids())[0])


def test_the_outer_of_two_adapters_waits_for_the_inner():
    model = adapted(adapted(tiny(), "a", use_dora=True), "b")
    with pytest.raises(MixinError, match="Merge or delete that one first"):
        model.get_mixin("b").merge_lora()
    assert sum(p.requires_grad for p in model.parameters()) == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["query_key_val"]}, "Did you mean 'query_key_value'"),
        ({"targets": ["dense:q"]}, "has no parts 'q'"),
        ({"layer_range": [5]}, "layers are 0 to 1"),
        ({"layer_range": []}, "would adapt nothing"),
        ({"layer_range": [0], "targets": ["attention", "1.mlp"]}, "nothing for the target '1.mlp'"),
        ({"use_rslora": "false"}, "True or False"),
        ({"r": 0}, "rank"),
        ({"qlora": True}, "qlora"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises((MixinError, ConfigError), match=message):
        adapted(tiny(), **options)


@pytest.mark.parametrize("dora", [False, True])
def test_the_same_object_comes_back_with_its_weights(dora):
    model = adapted(tiny(), use_dora=dora)
    lora, expected = model.get_mixin("lora"), model(ids())[0]
    model.del_mixin("lora")
    for _ in range(2):
        with model.using(again=lora):
            close(model(ids())[0], expected)
    with pytest.raises(MixinError, match="Make a new one"):
        tiny(hidden_size=16).add_mixin("lora", lora)


def test_a_dora_over_another_adapter_loads_only_over_it(tmp_path):
    model = adapted(adapted(tiny(), "a"), "b", use_dora=True)
    model.save_mixin("b", tmp_path)
    with pytest.raises(CheckpointError, match="learnt over other adapters"):
        tiny().load_mixin("b", tmp_path)
    with pytest.raises(CheckpointError, match="Merge that one first"):
        model.save_mixin("b", tmp_path / "peft", "peft")


def test_another_models_lora_on_a_shared_transformer_is_not_lost_or_shared(tmp_path):
    first = tiny(BaseModel)
    second = BaseModel({}, transformer=first.transformer)
    adapted(first, targets=["attention", "lm_head"])
    twin, expected = second.fork(), second(ids())[0]
    with pytest.raises(CheckpointError, match="another model on this transformer"):
        second.save_pretrained(tmp_path)
    randomize(first, seed=3, trainable_only=True).get_mixin("lora").merge_lora()
    close(twin(ids())[0], expected)
    second.save_pretrained(tmp_path)
    close(AutoModel.from_pretrained(tmp_path)[0](ids())[0], first(ids())[0])


def test_what_trains_may_be_fp32_on_a_bf16_backbone():
    model = adapted(tiny().bfloat16(), use_dora=True)
    model.add_mixin("value", ValueHeadMixin(32, init_std=0.1))
    trained = [p for p in model.train_only("lora", "value").parameters() if p.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    loss, heads = model.loss(ids(), with_heads=True)
    (loss + heads["value"].mean()).backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in trained)


@pytest.mark.parametrize("change", [{"lora_alpha": float("nan")}, {"alpha_pattern": {"c_attn": "n/a"}}])
def test_a_peft_config_with_no_number_for_alpha_is_refused(tmp_path, change):
    model = tiny()
    model.add_mixin("lora", LoraMixin(r=2))
    model.save_mixin("lora", tmp_path, "peft")
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=r"adapter_config\.json: .* finite numbers"):
        tiny().load_mixin("lora", tmp_path)


def test_an_optimizer_from_before_a_merge_goes_on_training_the_merged_weights():
    model = adapted(tiny()).requires_grad_(True)
    twin, optimizer = model.fork(), torch.optim.SGD(model.parameters(), 0.1)
    expected = twin(ids())[0]
    model.get_mixin("lora").merge_lora()
    close(twin(ids())[0], expected)
    merged = model.transformer.layers[0].attention.dense.weight.clone()
    gradients(model, model.loss(ids()))
    optimizer.step()
    assert differ(model.transformer.layers[0].attention.dense.weight, merged)
