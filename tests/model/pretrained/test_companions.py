"""What came with a model travels with it, and a save deletes nothing that it does not replace."""

import argparse
import json
import shutil
import time

import pytest
import torch

import sat
from runs import BASE
from sat import AutoModel
from sat.cli import main
from sat.errors import CheckpointError, DestinationExistsError, ModelNotFoundError, SatWarning
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from sat.training.model_io import save_checkpoint
from support import byte_tokenizer, close, differ, edit_json, ids, randomize, same_weights, tiny, tiny_hf, tree

#: A tokenizer that only SentencePiece can run, and other files that sat has no use for itself.
FILES = {
    "generation_config.json": b'{"do_sample": true, "temperature": 0.6, "eos_token_id": 1}',
    "tokenizer.model": b"\x0a\x0epieces",
    "tokenizer_config.json": b'{"tokenizer_class": "LlamaTokenizer"}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/rag.jinja": b"{{ documents }}",
    "1_Pooling/config.json": b"{}",
    "2_Dense/config.json": b"{}",
    "LICENSE": b"Keep this notice.",
    "README.md": b"A model card.",
}


@pytest.fixture
def source(tmp_path):
    tiny_hf().save_pretrained(folder := tmp_path / "source")
    for name, content in (FILES | {".env": b"secret", "train.jsonl": b"{}", "modeling.py": b"code"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def companions(folder):
    return {name: content for name, content in tree(folder).items() if name in FILES}


@pytest.mark.parametrize("format", ["safetensors", "pt", "hf"])
def test_every_companion_follows_a_save_and_a_conversion_and_nothing_else_does(tmp_path, source, format):
    model = load(source)
    convert_checkpoint(source, tmp_path / "converted", format=format)
    shutil.rmtree(source)
    model.fork().save_pretrained(tmp_path / "saved", format)
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        assert companions(folder) == FILES
        assert not {".env", "train.jsonl", "modeling.py"} & tree(folder).keys()


def test_they_follow_a_run_to_transformers_and_leave_the_users_readme_alone(tmp_path, source):
    from transformers import AutoModelForCausalLM

    (tmp_path / "run").mkdir()
    (tmp_path / "run/README.md").write_text("My experiment.")
    sat.train(BASE | {"model": str(source), "train_iters": 1, "save": tmp_path / "run"})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert main(["inspect", str(tmp_path / "run"), "--verify"]) == 0
    assert companions(tmp_path / "out") == FILES | {"README.md": b"My experiment."}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.temperature == 0.6


@pytest.mark.parametrize("format", ["safetensors", "hf"])
def test_saving_over_the_source_keeps_every_other_file(source, format):
    before = tree(source)
    load(source).save_pretrained(source, format, overwrite=True)
    after = tree(source)
    assert {name for name in before if after.get(name) != before[name]} == {"config.json", "model.safetensors"}


def test_generation_settings_follow_an_edited_end_token_and_come_from_an_old_config_too(tmp_path, source):
    from transformers import GenerationConfig

    load(source, eos_token_id=[5, 6]).save_pretrained(tmp_path / "edited", "hf")
    edited = GenerationConfig.from_pretrained(tmp_path / "edited")
    assert (edited.eos_token_id, edited.temperature) == ([5, 6], 0.6)
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", num_beams=3, no_repeat_ngram_size=2)
    load(source).save_pretrained(tmp_path / "old", "hf")
    old = GenerationConfig.from_pretrained(tmp_path / "old")
    assert (old.num_beams, old.no_repeat_ngram_size, old.eos_token_id) == (3, 2, 1)


def test_another_tokenizer_leaves_the_old_ones_files_behind_and_sets_them_aside(tmp_path, source):
    model = load(source)
    model.tokenizer = byte_tokenizer()
    model.save_pretrained(tmp_path / "new", "hf")
    assert not {"tokenizer.model", "chat_template.jinja"} & tree(tmp_path / "new").keys()
    model.save_pretrained(source, "hf", overwrite=True)
    assert load(source).tokenizer.chat_template is None
    for name in ("tokenizer.model", "chat_template.jinja", "additional_chat_templates/rag.jinja"):
        assert (source / f"{name}.old").read_bytes() == FILES[name] and not (source / name).exists()


@pytest.mark.parametrize("format", ["safetensors", "hf"])
def test_an_earlier_models_tokenizer_stays_but_is_not_taken_for_the_new_ones(tmp_path, format):
    first, folder = tiny(), tmp_path / "folder"
    first.tokenizer = byte_tokenizer()
    first.save_pretrained(folder, format)
    (folder / "generation_config.json").write_text('{"top_k": 7, "eos_token_id": 1}')
    tokenizer = (folder / "tokenizer.json").read_bytes()
    for _ in range(2):
        tiny(eos_token_id=9).save_pretrained(folder, format, overwrite=True)
        assert (folder / "tokenizer.json").read_bytes() == tokenizer
        assert load(folder).tokenizer is None and load(folder).config.eos_token_id == 9
    convert_checkpoint(folder, tmp_path / "copy")
    assert not (tmp_path / "copy/tokenizer.json").exists()
    assert json.loads((tmp_path / "copy/generation_config.json").read_text()) == {"top_k": 7, "eos_token_id": 9}
    first.tokenizer.save_pretrained(folder)
    assert load(folder).tokenizer is not None


@pytest.mark.parametrize("format", ["safetensors", "hf"])
def test_no_save_or_split_breaks_a_run(tmp_path, format):
    model, before = sat.train(BASE | {"train_iters": 1, "save": tmp_path}), tree(tmp_path)
    for folder in (tmp_path, tmp_path / "1"):
        with pytest.raises(DestinationExistsError, match="could no longer resume"):
            convert_checkpoint(tmp_path, folder, format=format, overwrite=True)
        with pytest.raises(DestinationExistsError, match="could no longer resume"):
            model.save_pretrained(folder, format, overwrite=True)
    assert main(["split-mp", str(tmp_path), str(tmp_path), "--mp", "2", "--overwrite"]) == 1
    assert tree(tmp_path) == before
    model.save_pretrained(tmp_path / "export", format)


def test_an_adapter_beside_the_weights_is_applied_as_transformers_does(tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    tiny_hf().save_pretrained(folder := tmp_path / "both")
    settings = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    randomize(peft.get_peft_model(tiny_hf(), settings), trainable_only=True).save_pretrained(folder)
    with torch.no_grad():
        expected, plain = AutoModelForCausalLM.from_pretrained(folder)(ids()).logits, tiny_hf()(ids()).logits
    model = load(folder)
    close(model(ids())[0], expected)
    close(load(folder, mixins={"lora": None})(ids())[0], plain)
    assert differ(expected, plain)
    with pytest.raises(CheckpointError, match="PEFT adapter beside its weights"):
        convert_checkpoint(folder, tmp_path / "split", model_parallel_size=2)
    model.get_mixin("lora").merge_lora()
    model.save_pretrained(folder, "hf", overwrite=True)  # the adapter must not be applied a second time
    close(AutoModelForCausalLM.from_pretrained(folder)(ids()).logits, expected)
    assert (folder / "adapter_config.json.old").is_file() and (folder / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize("format", ["safetensors", "peft"])
def test_an_adapters_folder_opens_on_its_base_with_its_new_head_and_tokenizer(published, tmp_path, format):
    base = shutil.copytree(published("bert"), tmp_path / "base")
    with pytest.warns(SatWarning, match="head is new"):
        model = load(base, task_head="sequence_classification", num_labels=3, label_names=["a", "b", "c"])
    model.tokenizer = byte_tokenizer()
    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora", "bert-final"), trainable_only=True)
    model.save_mixin("lora", tmp_path / "adapter", format)
    loaded = load(tmp_path / "adapter")
    close(loaded(ids())[0], model(ids())[0])
    assert loaded.config.label_names == ("a", "b", "c") and loaded.tokenizer is not None
    assert (
        not loaded.transformer.word_embeddings.weight.requires_grad
        and loaded.get_mixin("bert-final").classifier.weight.requires_grad
    )
    base.rename(tmp_path / "moved")
    with pytest.raises(ModelNotFoundError, match="holds an adapter, whose base"):
        load(tmp_path / "adapter")


@pytest.mark.parametrize("format", ["safetensors", "hf"])
@pytest.mark.parametrize("tokenizer_first", [False, True])
def test_a_script_that_saves_the_tokenizer_itself_can_run_again(tmp_path, format, tokenizer_first):
    saves = [
        lambda: tiny().save_pretrained(tmp_path, format, overwrite=True),
        lambda: byte_tokenizer().save_pretrained(tmp_path),
    ]
    for _ in range(3):
        for save in reversed(saves) if tokenizer_first else saves:
            time.sleep(0.02)  # the file system's clock ticks in milliseconds
            save()
        assert load(tmp_path).tokenizer is not None


def test_a_merged_model_saved_over_its_adapter_does_not_get_it_twice(tmp_path):
    from transformers import AutoModelForCausalLM

    tiny().save_pretrained(tmp_path / "base", "hf")
    model = load(tmp_path / "base")
    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora"), trainable_only=True).save_mixin("lora", tmp_path / "out", "peft")
    model.get_mixin("lora").merge_lora()
    model.save_pretrained(tmp_path / "out", "hf", overwrite=True)
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids()).logits, model(ids())[0])


def test_a_script_may_save_beside_its_runs_steps_and_the_run_still_resumes(tmp_path):
    config, args = BASE | {"save": tmp_path / "run", "exit_interval": 2}, argparse.Namespace(save=tmp_path / "run")
    model = sat.train(config)
    with pytest.raises(DestinationExistsError, match=r"has saved step 2 itself.*args.save"):
        save_checkpoint(2, model, None, None, args)
    save_checkpoint(99, randomize(model), None, None, args)
    same_weights(load(tmp_path / "run"), model)
    same_weights(sat.train(config), sat.train(BASE))
    same_weights(load(tmp_path / "run/99"), model)
