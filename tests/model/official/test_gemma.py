"""What is particular to Gemma: its published files, its caches, and what its layers hand to later ones."""

import copy
import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import CASES, VOCABULARY
from families.case import SIZES
from sat import AutoModel, BaseMixin, KVCache, non_conflict, pre_cache
from sat.errors import CheckpointError, ConfigError, InputError, MixinError
from sat.model import Gemma4Model, Qwen3Model
from sat.model.official.blocks import SharedKeysMixin
from sat.model.stepper import Stepper
from sat.testing import check_mixin
from support import (
    ROOT,
    SHARED,
    Operations,
    close,
    differ,
    edit_json,
    gradients,
    ids,
    plain_loss,
    python,
    randomize,
    tiny,
)

GEMMAS = ["gemma2", "gemma3", "gemma4", "gemma4-experts"]


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def load_theirs(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def respelt(source, folder, dropped, **added):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in dropped} | added))
    return folder


OLDER_SPELLINGS = {
    "gemma2": {"rope_theta": 300.0, "hidden_act": "gelu", "cache_implementation": "hybrid", "sliding_window_size": 4},
    "gemma3": {
        "rope_theta": 300.0,
        "rope_local_base_freq": 40.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": None,
        "cache_implementation": "hybrid",
    },
}


@pytest.mark.parametrize("name", OLDER_SPELLINGS)
def test_the_configs_of_transformers_4_open(name, published, tmp_path):
    dropped = ("rope_parameters", "layer_types", "tie_word_embeddings", "_sliding_window_pattern")
    folder = respelt(published(name), tmp_path, dropped, **OLDER_SPELLINGS[name])
    close(load(folder)(ids())[0], load_theirs(folder)(ids()).logits, 1e-4)


@pytest.mark.parametrize(("name", "key_heads"), [("gemma4", None), ("gemma4-experts", 2)])
def test_gemma4_opens_as_it_was_published(name, key_heads, published, tmp_path):
    older = {"global_head_dim": 16, "num_global_key_value_heads": key_heads, "expert_intermediate_size": None}
    folder = respelt(published(name), tmp_path, ["per_layer_config"], **older)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    if name == "gemma4":  # the layers that share keys have weights for their own too
        for part in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.3.self_attn.{part}.weight"] = tensors[f"model.layers.1.self_attn.{part}.weight"] + 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    close(load(folder)(ids())[0], load_theirs(folder)(ids()).logits, 1e-4)


VISION = SIZES | {"num_hidden_layers": 1, "patch_size": 4}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
TOWERS = {
    "gemma3": {"vision_config": VISION | {"image_size": 8}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": VISION | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": AUDIO,
    },
}


@pytest.mark.parametrize("name", TOWERS)
def test_a_multimodal_checkpoint_opens_as_its_text_model(name, tmp_path):
    config = transformers.AutoConfig.for_model(name, text_config=copy.deepcopy(CASES[name].settings), **TOWERS[name])
    whole = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    whole.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="left out: .*vision_tower"):
        model = load(tmp_path)
    close(model(ids())[0], whole(ids()).logits, 2e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"vocab_size_per_layer_input": 500}),
        ("gemma4", {"per_layer_config": {"3": {"head_dim": 16}}}),
        ("gemma4", {"per_layer_config": {str(i): {"head_dim": 16, "intermediate_size": 8} for i in (1, 3)}}),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(name, options, published, tmp_path):
    shutil.copytree(published(name), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **options)
    with pytest.raises(CheckpointError, match=f"{next(iter(options))}=.*does not implement"):
        load(tmp_path)


@pytest.mark.parametrize("name", GEMMAS)
@pytest.mark.quick_cases(2)
def test_a_long_text_has_the_fused_loss_of_transformers(name, published, tmp_path):
    folder, text = respelt(published(name), tmp_path, (), max_position_embeddings=1024), ids(1, 600, VOCABULARY)
    model = load(folder)
    assert "loss: fused" in str(model.explain()) and "LOST" not in str(model.explain())
    close(model.loss(text), load_theirs(folder)(text, labels=text).loss, 1e-4)
    close(gradients(model, model.loss(text)), gradients(model, plain_loss(model(text)[0], text)), 1e-4)


@pytest.mark.parametrize("name", GEMMAS)
@torch.no_grad()
def test_the_cache_keeps_a_ring_for_a_window_and_shared_keys_once(name, published):
    model = load(published(name), overwrite_args={"max_sequence_length": 400})
    text, cache = ids(1, 300, VOCABULARY), KVCache(300)
    close(torch.cat([model(part, kv_cache=cache)[0] for part in text.split(30, 1)], 1), model(text)[0], 2e-4)
    windowed, full = (slot.keys.size(2) for slot in cache.key_slots.values())
    assert windowed < 150 and full == 300


def test_the_embeddings_are_scaled_and_rounded_as_in_transformers(published):
    model = load(published("gemma3"), dtype=torch.bfloat16)
    theirs = load_theirs(published("gemma3"), dtype=torch.bfloat16)
    embeddings = theirs.get_input_embeddings()(ids())
    assert torch.equal(model.transformer.word_embeddings(ids()), embeddings)
    assert torch.equal(model(inputs_embeds=embeddings)[0], model(ids())[0])


def test_inputs_embeds_need_the_embeddings_of_the_layers_too(published):
    model = load(published("gemma4"))
    embeddings, rows = model.transformer.word_embeddings(ids()), model.get_mixin("layer-embeddings").look_up(ids())
    close(model(inputs_embeds=embeddings, per_layer_inputs=rows)[0], model(ids())[0])
    with pytest.raises(InputError, match="per_layer_inputs="):
        model(inputs_embeds=embeddings)


@torch.no_grad()
def test_layers_that_share_keys_run_only_on_the_end_of_a_prompt(published):
    model, text = load(published("gemma4"), overwrite_args={"max_sequence_length": 700}), ids(2, 600)
    real = torch.arange(600) >= torch.tensor([[0], [17]])
    expected = model(text, attention_mask=real)[0][:, -3:]
    for positions in (3, 600):
        with Operations() as operations:
            close(Stepper(model).predict(text, real, KVCache(), {}, 3)[0], expected, 1e-4)
        assert operations.largest(96) == 2 * positions * 96  # in their MLPs, which are twice as wide
        model.add_mixin(f"hook-{positions}", WithoutOneLayer(None))  # a user's hook gets every position


class WithoutOneLayer(BaseMixin):
    def __init__(self, skipped):
        super().__init__()
        self.skipped = skipped

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return hidden_states if kw_args["layer_id"] == self.skipped else old_impl(hidden_states, mask, **kw_args)


def test_a_hook_may_skip_any_layer_that_shares_no_keys(published):
    model, theirs = load(published("gemma4")), load_theirs(published("gemma4"))
    theirs.model.layers[2].register_forward_hook(lambda layer, inputs, output: inputs[0])
    model.add_mixin("skip", WithoutOneLayer(2))
    close(model(ids())[0], theirs(ids()).logits, 1e-4)
    model.get_mixin("skip").skipped = 1
    with pytest.raises(MixinError, match="must not skip the attention of layer 1"):
        model(ids())


class EachLayerTwice(BaseMixin):
    cacheable = True

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(old_impl(hidden_states, mask, **kw_args), mask, **kw_args)


@torch.no_grad()
def test_a_hook_may_repeat_the_layers_that_share_keys(published):
    model, cache = load(published("gemma4")), KVCache()
    model.add_mixin("twice", EachLayerTwice())
    close(torch.cat([model(part, kv_cache=cache)[0] for part in ids().split(3, 1)], 1), model(ids())[0], 1e-4)


class KeysByLayer(BaseMixin):
    cacheable = True

    @pre_cache
    def attention_fn(self, q, k, *args, old_impl, **kw_args):
        return old_impl(q, k * (2 + kw_args["layer_id"]), *args, **kw_args)


@torch.no_grad()
def test_shared_keys_are_the_same_with_a_cache_whatever_the_order_of_the_hooks():
    model, cache = tiny(Qwen3Model, num_layers=3), KVCache()
    before = model(ids())[0]
    model.add_mixin("shared", SharedKeysMixin([None, None, 0]))
    assert differ(model(ids())[0], before)
    model.add_mixin("by-layer", KeysByLayer())
    close(torch.cat([model(part, kv_cache=cache)[0] for part in ids().split(3, 1)], 1), model(ids())[0])
    assert len(cache.key_slots) == 2


@pytest.mark.slow
def test_sharing_keys_passes_check_mixin():
    check_mixin(lambda: SharedKeysMixin([None, 0]))


def test_impossible_sharing_is_refused():
    with pytest.raises(ConfigError, match="Name an earlier one"):
        SharedKeysMixin([1, None])
    with pytest.raises(ConfigError, match="one with the sliding window and one without"):
        tiny(Gemma4Model, sliding_window=4, sliding_layers=[0], num_key_sharing_layers=1)


@pytest.mark.slow
def test_gemma_reads_nothing_on_the_host_of_a_device():
    if not (SHARED / "fake-cuda").is_dir() or not torch.__version__.startswith("2.13"):
        pytest.skip(f"needs the stand-in device in {SHARED}, which is made for torch 2.13")
    path = os.pathsep.join(map(str, [ROOT, SHARED / "fake-cuda"]))
    result = python(ROOT / "tests" / "gemma_on_a_stand_in_device.py", env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
