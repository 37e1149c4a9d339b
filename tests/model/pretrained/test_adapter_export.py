"""An adapter's files give the model that was saved, in PEFT and here, or the save is refused by name."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import sat
from families import CASES, FAMILIES, for_transformers
from runs import BASE
from sat import AutoModel, BaseMixin, non_conflict
from sat.cli import main, split_main
from sat.errors import CheckpointError, MixinError, SatWarning
from sat.model import GPT2Model, convert_checkpoint
from sat.model.mixins import (
    AdapterMixin,
    LoraMixin,
    QuantizeMixin,
    RecomputeMixin,
    RewardHeadMixin,
    ScoreHeadMixin,
    ValueHeadMixin,
)
from sat.model.pretrained import adapters
from support import byte_tokenizer, close, differ, edit_json, ids, randomize, same_weights, tiny, tiny_hf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The task head is new")
both_formats = pytest.mark.parametrize("format", ["safetensors", "peft"])
WORDS = "transformer.word_embeddings"
DECODERS = [name for name, case in FAMILIES.items() if case.kind == "decoder"]


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def tuned(model, *also, **options):
    """The model with a LoRA, as if that and `also` had trained."""
    model.add_mixin("lora", LoraMixin(**{"r": 2, "lora_alpha": 3} | options))
    return randomize(model.train_only("lora", *also), seed=7, trainable_only=True)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def open_in_peft(folder, **options):
    """From the adapter's folder alone."""
    auto = {
        None: peft.AutoPeftModel,
        "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
        "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
        "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
        "TOKEN_CLS": peft.AutoPeftModelForTokenClassification,
        "FEATURE_EXTRACTION": peft.AutoPeftModelForFeatureExtraction,
    }
    return auto[config_of(folder)["task_type"]].from_pretrained(folder, **options).eval()


@pytest.fixture
def base(tmp_path):
    tiny_hf().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def assert_is_the_same_model(model, folder, format, base):
    fresh = load(base)
    fresh.load_mixin("lora", folder)
    close(fresh(ids())[0], model(ids())[0], 1e-4)
    if format == "peft":
        close(open_in_peft(folder)(ids()).logits, model(ids())[0], 1e-4)


@both_formats
@pytest.mark.parametrize("name", [*FAMILIES, "flan-t5", "bert-bare", "roberta-masked", "vit-bare"])
@pytest.mark.quick_cases(4)
def test_embeddings_norms_biases_and_heads_travel_with_the_adapter(name, format, published, tmp_path):
    case, model = CASES[name], load(published(name))
    left = []
    if format == "peft":  # it has no place for the weights under a LoRA either
        adapted = [key.partition(".matrix_A")[0] for key in tuned(model.fork()).state_dict() if ".matrix_A" in key]
        left = [*(f"{layer}.weight" for layer in adapted), *case.peft_cannot_hold]
    trained = [key for key, _ in model.named_parameters() if not any(part in key for part in left)]
    expected = case.ours(tuned(model, *trained), case.inputs())
    model.save_mixin("lora", tmp_path, format)
    if format == "peft":
        close(case.theirs(open_in_peft(tmp_path), case.inputs()), expected, 2e-4)
    parent = load(published(name))
    fresh = parent.fork()
    fresh.load_mixin("lora", tmp_path)
    close(case.ours(fresh, case.inputs()), expected, 1e-4)
    same_weights(parent, load(published(name)))
    fresh.save_pretrained(tmp_path / "whole")
    close(case.ours(load(tmp_path / "whole"), case.inputs()), expected, 1e-4)
    fresh.del_mixin("lora")
    same_weights(fresh, parent)


@both_formats
@pytest.mark.parametrize("also", [WORDS, "*layernorm", "*.bias", "*.1.mlp"])
@pytest.mark.quick_cases(4)
def test_only_what_differs_from_the_base_is_carried(base, tmp_path, format, also):
    model = tuned(load(base), also)
    model.save_mixin("lora", tmp_path / "adapter", format)
    assert_is_the_same_model(model, tmp_path / "adapter", format, base)
    (weights,) = (tmp_path / "adapter").glob("*.safetensors")
    assert not any("wpe" in key or "position" in key for key in load_file(weights))


@both_formats
def test_an_edit_by_hand_of_a_frozen_weight_is_carried(base, tmp_path, format):
    model = tuned(load(base))
    model.transformer.final_layernorm.weight.data[20] += 1
    model.save_mixin("lora", tmp_path / "adapter", format)
    assert_is_the_same_model(model, tmp_path / "adapter", format, base)


@both_formats
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("bert", {"task_head": "sequence_classification", "num_labels": 3}),
        ("bert-bare", {"task_head": "token_classification", "num_labels": 3}),
        ("roberta-masked", {"task_head": "sequence_classification", "num_labels": 3}),
        ("distilbert-masked", {"task_head": "sequence_classification", "num_labels": 3}),
        ("vit-bare", {"task_head": "classification", "num_classes": 3}),
    ],
)
@pytest.mark.parametrize("targets", [None, ["attention", "mixins"]])
@pytest.mark.quick_cases(2)
def test_a_new_head_is_carried_with_its_class_names(name, head, targets, format, published, tmp_path):
    model = tuned(load(published(name), label_names=("a", "b", "c"), **head), targets=targets)
    case, inputs = CASES[name], CASES[name].inputs()
    model.save_mixin("lora", tmp_path, format)
    # transformers 5.13, the oracle at the floors, leaves the layers random when it gives a bare ViT a head.
    if format == "peft" and not (name == "vit-bare" and transformers.__version__.startswith("5.13.")):
        close(open_in_peft(tmp_path, num_labels=3)(**for_transformers(inputs)).logits, model(**inputs)[0], 2e-4)
    with pytest.raises(CheckpointError, match=f"'task_head': '{head['task_head']}'"):
        load(published(name)).load_mixin("lora", tmp_path)
    named = adapters.base_of(tmp_path)
    fresh = load(named.name, overwrite_args=adapters.base_settings(tmp_path, type(model)))
    fresh.load_mixin("lora", tmp_path)
    close(case.ours(fresh, inputs), case.ours(model, inputs), 1e-4)
    assert fresh.config.label_names == ("a", "b", "c")
    fresh.del_mixin("lora")
    assert fresh.config.label_names is None


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.quick_cases(3)
def test_a_decoders_score_head_makes_a_sequence_classifier(name, published, tmp_path):
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    model, inputs = load(published(name)), CASES[name].inputs()
    model.add_mixin("score", ScoreHeadMixin(model.config.hidden_size, bias=False, label_names=["a", "b", "c"]))
    expected = tuned(model, "score", WORDS).side_heads(**inputs)["score"]
    model.save_mixin("lora", tmp_path, "peft")
    if CASES[name].cls.config_class in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        close(open_in_peft(tmp_path, num_labels=3)(**inputs).logits, expected, 2e-4)
    fresh = load(published(name))
    fresh.load_mixin("lora", tmp_path)
    close(fresh.side_heads(**inputs)["score"], expected, 1e-4)
    assert fresh.get_mixin("score").label_names == ("a", "b", "c")
    fresh.del_mixin("lora")
    same_weights(fresh, load(published(name)))


def test_a_reward_heads_gain_is_folded_in_and_its_offset_is_refused(base, tmp_path):
    model = load(base)
    model.add_mixin("score", head := RewardHeadMixin(32))
    tuned(model, "score")
    head.gain.fill_(2.5)
    model.save_mixin("lora", tmp_path / "adapter", "peft")
    tokens = ids(batch=1)
    close(open_in_peft(tmp_path / "adapter", num_labels=1)(tokens).logits[:, 0], model.side_heads(tokens)["score"])
    head.offset.fill_(1)
    with pytest.raises(CheckpointError, match=r"mixins\.score\.offset"):
        model.save_mixin("lora", tmp_path / "other", "peft")


class Doubling(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return 2 * old_impl(hidden_states, **kw_args)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: m.transformer.layers[1].attention.dense.original.weight.data.mul_(2),
            r"layers\.1\.attention\.dense",
        ),
        (lambda m: m.add_mixin("twice", Doubling()), "'twice'"),
        (lambda m: m.add_mixin("narrow", AdapterMixin(2, 32, 4)), "'narrow'"),
        (lambda m: m.add_mixin("score", randomize(ScoreHeadMixin(32, 2))), r"mixins\.score\.linear\.bias"),
        (lambda m: m.add_mixin("score", ScoreHeadMixin(32, 2, "first", bias=False)), "'score'.*first token"),
        (lambda m: m.transformer.layers.pop(1), "num_layers"),
    ],
)
def test_what_peft_cannot_hold_is_refused_by_name(base, tmp_path, change, message):
    model = tuned(load(base), layer_range=[0] if message == "num_layers" else None)
    change(model)
    with pytest.raises(CheckpointError, match=message):
        model.save_mixin("lora", tmp_path / "adapter", "peft")
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(("name", "key"), [("clip", "logit_scale"), ("mae", "decoder.transformer.word_embeddings")])
def test_a_parameter_outside_any_layer_is_refused_for_peft(name, key, published, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        tuned(load(published(name)), key).save_mixin("lora", tmp_path, "peft")


def test_a_changed_setting_is_refused_for_peft_and_required_by_our_format(base, tmp_path):
    model = tuned(load(base, layernorm_epsilon=0.5))
    with pytest.raises(CheckpointError, match=r"layernorm_epsilon=0\.5"):
        model.save_mixin("lora", tmp_path / "adapter", "peft")
    model.save_mixin("lora", tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=r"'layernorm_epsilon': 0\.5"):
        load(base).load_mixin("lora", tmp_path / "adapter")
    fresh = load(base, layernorm_epsilon=0.5)
    fresh.load_mixin("lora", tmp_path / "adapter")
    close(fresh(ids())[0], model(ids())[0])


def test_mixins_that_leave_the_logits_alone_and_other_adapters_stay_behind(base, tmp_path):
    model = tuned(load(base))
    alone = model.fork()
    model.add_mixin("value", ValueHeadMixin(32))
    model.add_mixin("recompute", RecomputeMixin())
    model.add_mixin("second", LoraMixin(modules_to_save="0.mlp"))
    randomize(model.train_only("second"), trainable_only=True)
    for format in ("safetensors", "peft"):
        model.save_mixin("lora", tmp_path / format, format)
        assert_is_the_same_model(alone, tmp_path / format, format, base)


@pytest.mark.parametrize("case", ["bf16", "bf16 and back", "fp16", "int8", "int4", "int4 of bf16"])
def test_a_cast_or_quantised_base_has_not_changed(base, tmp_path, case):
    model = load(base, dtype="bf16" if "bf16" in case else "fp16" if case == "fp16" else "fp32")
    if case.startswith("int"):
        model.add_mixin("small", QuantizeMixin(int(case[3])))
    if case in ("bf16 and back", "int4 of bf16"):
        model.float()
    tuned(model).save_mixin("lora", tmp_path / "adapter", "peft")
    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    model.del_mixin("lora")
    for target in (model, load(base)):
        target.load_mixin("lora", tmp_path / "adapter")


@both_formats
def test_a_weight_that_changed_before_it_was_quantised_is_refused(base, tmp_path, format):
    model = load(base)
    model.transformer.layers[0].mlp.dense_h_to_4h.weight.data += 0.01
    model.add_mixin("small", QuantizeMixin(8))
    with pytest.raises(CheckpointError, match=r"layers\.0\.mlp\.dense_h_to_4h\.weight"):
        tuned(model).save_mixin("lora", tmp_path / "adapter", format)


def test_the_base_is_known_through_a_run_and_a_split(base, tmp_path):
    tiny_hf(vocab_size=1003).save_pretrained(base)
    lora = {"lora": {"class": "LoraMixin", "r": 2}}
    config = {"model": str(base), "mixins": lora, "train_only": ["lora", WORDS], "save": str(tmp_path / "run")}
    model = sat.train(BASE | config | {"train_iters": 2}).eval()
    convert_checkpoint(tmp_path / "run", tmp_path / "split", model_parallel_size=2)
    assert main(["export", str(tmp_path / "split"), str(tmp_path / "adapter"), "--format", "peft"]) == 0
    assert config_of(tmp_path / "adapter")["base_model_name_or_path"] == str(base)
    assert_is_the_same_model(model, tmp_path / "adapter", "peft", base)


def test_a_version_1_run_names_its_base_in_its_record(base, tmp_path):
    model = tuned(load(base), WORDS)
    model.save_pretrained(tmp_path / "run")
    edit_json(tmp_path / "run/1/manifest.json", version=1)
    (tmp_path / "run/1/checksums.json").unlink()
    (tmp_path / "run/run.json").write_text(json.dumps({"version": 1, "config": {"model": {"name": str(base)}}}))
    load(tmp_path / "run").save_mixin("lora", tmp_path / "adapter", "peft")
    assert_is_the_same_model(model, tmp_path / "adapter", "peft", base)


def test_after_a_full_fine_tune_the_base_is_the_save_that_transformers_opens(base, tmp_path):
    model = randomize(load(base), seed=3)
    model.save_pretrained(tmp_path / "theirs", "hf")
    model.save_pretrained(tmp_path / "ours")
    tuned(model)
    for number in range(8):
        model.save_pretrained(tmp_path / f"step-{number}")
    assert len(json.loads((tmp_path / "step-7/1/manifest.json").read_text())["bases"]) <= 5
    load(tmp_path / "step-7").save_mixin("lora", tmp_path / "adapter", "peft")
    assert_is_the_same_model(model, tmp_path / "adapter", "peft", tmp_path / "theirs")


def test_a_hub_base_is_named_by_its_repository_and_commit(base, tmp_path):
    commit = "0123456789" * 4
    shutil.copytree(base, tmp_path / "cache/models--team--small/snapshots" / commit)
    model = tuned(load("team/small", revision=commit, cache_dir=tmp_path / "cache", local_files_only=True), WORDS)
    model.save_pretrained(tmp_path / "run")
    for format in ("safetensors", "peft"):
        load(tmp_path / "run").save_mixin("lora", tmp_path / format, format)
        named = adapters.base_of(tmp_path / format)
        assert (named.name, named.revision) == ("team/small", commit)
    config = config_of(tmp_path / "peft")
    assert (config["base_model_name_or_path"], config["revision"]) == ("team/small", commit)
    close(peft.PeftModel.from_pretrained(tiny_hf(), tmp_path / "peft")(ids()).logits, model(ids())[0], 1e-4)


def test_without_its_base_an_export_carries_what_trained_or_asks_for_it(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tuned(load(base), WORDS)
    model.save_pretrained("run")
    moved = base.rename(tmp_path / "moved")
    loaded = load("run")
    loaded.transformer.final_layernorm.bias.data += 1
    with pytest.warns(SatWarning, match="base="):
        loaded.save_mixin("lora", "guessed", "peft")
    close(peft.PeftModel.from_pretrained(tiny_hf(), "guessed")(ids()).logits, loaded(ids())[0], 1e-4)
    with pytest.raises(CheckpointError, match="--base"):
        loaded.requires_grad_(True).save_mixin("lora", "refused", "peft")
    assert main(["export", "run", "adapter", "--format", "peft", "--base", "moved"]) == 0
    assert str(moved) in capsys.readouterr().out
    assert_is_the_same_model(model, Path("adapter"), "peft", moved)


@both_formats
def test_a_model_built_in_memory_carries_what_trains(tmp_path, format):
    model, fresh = tuned(tiny(), WORDS), tiny()
    model.save_mixin("lora", tmp_path, format)
    fresh.load_mixin("lora", tmp_path)
    close(fresh(ids())[0], model(ids())[0])


@both_formats
def test_another_base_of_the_same_sizes_is_refused(base, tmp_path, format):
    tuned(load(base)).save_mixin("lora", tmp_path / "adapter", format)
    sibling = load(base)
    for parameter in sibling.parameters():
        parameter.data += 0.003 * torch.randn_like(parameter)
    with pytest.raises(CheckpointError, match=r"made for .*base.*strict=False"):
        sibling.load_mixin("lora", tmp_path / "adapter")
    assert "lora" not in sibling.mixins
    sibling.load_mixin("lora", tmp_path / "adapter", strict=False)
    convert_checkpoint(base, tmp_path / "copy", model_parallel_size=2, dtype="bf16")
    copy = load(tmp_path / "copy")
    for _ in range(2):  # an adapter also goes on top of one that was merged
        copy.load_mixin("lora", tmp_path / "adapter")
        copy.get_mixin("lora").merge_lora()
        copy.del_mixin("lora")


def test_deleting_restores_the_base_in_the_type_that_the_model_has_by_then(base, tmp_path):
    tuned(load(base), WORDS).save_mixin("lora", tmp_path / "adapter")
    model = load(base)
    model.load_mixin("lora", tmp_path / "adapter")
    quantized = model.fork()
    model.bfloat16().del_mixin("lora")
    same_weights(model, load(base, dtype="bf16"))
    quantized.add_mixin("small", QuantizeMixin())
    with pytest.raises(MixinError, match="Delete the QuantizeMixin first"):
        quantized.del_mixin("lora")


class WithLora(GPT2Model):
    def __init__(self, args, **options):
        super().__init__(args, **options)
        self.add_mixin("lora", LoraMixin(r=2))


def test_a_checkpoint_whose_constructor_adds_the_lora_is_not_its_base(base, tmp_path):
    with pytest.warns(SatWarning, match="matrix_A"):
        model = WithLora.from_pretrained(base)[0]
    randomize(model.train_only("lora", WORDS), trainable_only=True).save_pretrained(tmp_path / "run")
    load(tmp_path / "run").save_mixin("lora", tmp_path / "adapter")
    assert_is_the_same_model(model, tmp_path / "adapter", "safetensors", base)


def test_the_fix_that_a_refusal_gives_works(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tuned(load(base), "transformer")
    model.save_pretrained("run")
    assert main(["export", "run", "adapter", "--format", "peft"]) == 1
    assert "--without" in capsys.readouterr().err
    assert main(["export", "run", "plain", "--without", "lora"]) == 0
    assert main(["export", "run", "adapter", "--format", "peft", "--base", "plain"]) == 0
    assert_is_the_same_model(model, Path("adapter"), "peft", "plain")


@pytest.mark.parametrize(
    "damage",
    [{"ties": {"a": "b"}}, {"base_description": {"samples": {"a": ["x"]}}}, {"base_description": {"checkpoint": 3}}],
)
def test_a_damaged_description_names_its_file(base, tmp_path, damage):
    tuned(load(base)).save_mixin("lora", tmp_path / "adapter")
    edit_json(tmp_path / "adapter/mixin.json", **damage)
    with pytest.raises(CheckpointError, match=r"adapter.mixin\."):
        load(base).load_mixin("lora", tmp_path / "adapter")


def test_a_second_file_under_one_name_takes_back_what_the_first_carried(base, tmp_path):
    tuned(load(base), WORDS).save_mixin("lora", tmp_path / "first")
    plain, model = tuned(load(base)), load(base)
    plain.save_mixin("lora", tmp_path / "second")
    model.load_mixin("lora", tmp_path / "first")
    assert differ(model(ids())[0], plain(ids())[0])
    model.load_mixin("lora", tmp_path / "second")
    same_weights(model, plain)


@both_formats
def test_the_tokenizer_travels_but_does_not_replace_a_checkpoints(base, tmp_path, format):
    (base / "README.md").write_text("The base's card")
    model = tuned(load(base))
    model.tokenizer = byte_tokenizer()
    model.save_mixin("lora", tmp_path / "adapter", format)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")) == 257
    (tmp_path / "adapter/README.md").write_text("The adapter's card")
    model.save_mixin("lora", tmp_path / "adapter", format, overwrite=True)
    assert (tmp_path / "adapter/README.md").read_text() == "The adapter's card"
    model.save_mixin("lora", base, format, overwrite=True)
    assert not (base / "tokenizer.json").exists()


@pytest.mark.parametrize(
    "command", [["export"], ["export", "--dtype", "bf16", "--without", "value"], ["split", "--mp", "1"]]
)
def test_the_commands_take_the_mixins_that_a_script_adds(tmp_path, command):
    model = tiny()
    model.add_mixin("lora", LoraMixin(r=2))
    if "value" in command:
        model.add_mixin("value", ValueHeadMixin(32))
    model.save_pretrained(tmp_path / "run")
    run = split_main if command[0] == "split" else lambda rest: main(["export", *rest])
    arguments = [str(tmp_path / "run"), str(tmp_path / "out"), "--format", "pt", *command[1:]]
    with pytest.raises(SatWarning, match="--script-adds"):  # the tests make our warnings errors
        run(arguments)
    assert run([*arguments, "--script-adds", "lora"]) == 0


def test_a_checkpoints_lora_stays_fp32_when_its_base_is_loaded_in_bf16(base, tmp_path):
    (model := tuned(load(base))).save_pretrained(tmp_path / "tuned")
    loaded, key = load(tmp_path / "tuned", dtype="bf16"), "transformer.layers.0.attention.dense.matrix_A.0"
    assert torch.equal(loaded.state_dict()[key], model.state_dict()[key]) and loaded(ids())[0].dtype == torch.bfloat16


def test_a_split_passes_its_source_on_as_the_base_and_a_full_run_becomes_it(base, tmp_path):
    tiny_hf(vocab_size=1003).save_pretrained(base)
    convert_checkpoint(base, tmp_path / "split", model_parallel_size=2)
    tuned(load(tmp_path / "split")).save_mixin("lora", tmp_path / "first", "peft")
    assert config_of(tmp_path / "first")["base_model_name_or_path"] == str(base)
    model = sat.train(BASE | {"model": str(base), "save": str(tmp_path / "run")})
    tuned(model).save_mixin("lora", tmp_path / "second", "peft")
    assert config_of(tmp_path / "second")["base_model_name_or_path"] == str(tmp_path / "run")


def test_a_decoder_that_was_trained_to_classify_opens_in_peft(tmp_path):
    model = tiny(vocab_size=257, pad_token_id=256, tie_word_embeddings=True)
    model.tokenizer = sat.tokenization.Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
    model.save_pretrained(tmp_path / "base", "hf")
    (tmp_path / "data.tsv").write_text("text\tlabel\n" + "".join(f"w{i}\t{'abc'[i % 3]}\n" for i in range(12)))
    config = {"task": "classify", "model": str(tmp_path / "base"), "mixins": {"lora": {"class": "LoraMixin"}}}
    model = sat.train(BASE | config | {"train_data": str(tmp_path / "data.tsv"), "save": tmp_path / "run"})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--format", "peft"]) == 0
    close(open_in_peft(tmp_path / "adapter", num_labels=3)(ids()).logits, model.side_heads(ids())["score"], 1e-4)
