"""`from_pretrained` on each kind of folder, sound and damaged."""

import argparse
import copy
import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sat import AutoModel, BaseMixin, BaseModel
from sat.errors import CheckpointError, ConfigError, SatWarning, ShardingError
from sat.model import GPT2Model, convert_checkpoint
from sat.training.model_io import load_checkpoint, save_checkpoint
from support import close, differ, edit_json, ids, same_weights, sat_checkpoint, tiny, tiny_args, tiny_hf


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


@pytest.fixture
def saved(tmp_path):
    tiny().save_pretrained(tmp_path / "ckpt")
    return tmp_path / "ckpt"


@pytest.fixture
def original(tmp_path):
    """A folder as SwissArmyTransformer writes it: no manifest."""
    tiny().save_pretrained(tmp_path / "ckpt", "pt")
    (tmp_path / "ckpt/1/manifest.json").unlink()
    return tmp_path / "ckpt"


@pytest.fixture
def hf(tmp_path):
    tiny_hf().save_pretrained(tmp_path / "hf")
    return tmp_path / "hf"


@pytest.mark.parametrize("name", ["gpt2-mp1", "gpt2-mp2", "basemodel-sandwich-mp1"])
def test_the_originals_checkpoints_give_their_recorded_logits(name):
    folder = sat_checkpoint(name)
    recorded = load_file(folder / "expected.safetensors")
    model, args = AutoModel.from_pretrained(folder)
    close(
        model(recorded["input_ids"], recorded["position_ids"], recorded["attention_mask"])[0], recorded["logits"], 1e-4
    )
    assert args.model_parallel_size == 1 and not model.training


@pytest.mark.parametrize("layout", ["whole", "sharded", "bin", "sharded bin", "legacy bin", "bare"])
@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "activation_function": "relu", "n_inner": 20}])
def test_hugging_face_folders_give_transformers_logits(tmp_path, layout, settings):
    if layout == "bare":
        settings = settings | {"tie_word_embeddings": True}
    theirs = tiny_hf(**settings)
    (theirs.transformer if layout == "bare" else theirs).save_pretrained(
        tmp_path, max_shard_size="20kB" if "sharded" in layout else "1GB"
    )
    for path in list(tmp_path.glob("*.safetensors")) if "bin" in layout else ():
        state = load_file(path) if "sharded" in layout else theirs.state_dict()
        torch.save(state, tmp_path / f"pytorch_{path.stem}.bin", _use_new_zipfile_serialization="legacy" not in layout)
        path.unlink()
    if layout == "sharded bin":
        index = tmp_path / "model.safetensors.index.json"
        (tmp_path / "pytorch_model.bin.index.json").write_text(
            index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        )
        index.unlink()
    model = load(tmp_path)
    close(model(ids())[0], theirs(ids()).logits)
    assert sum(p.numel() for p in model.parameters()) == theirs.num_parameters()
    assert all(p.is_contiguous() and p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"activation_function": "mish"}, "activation_function='mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "mamba"}, "'mamba'.*It reads: .*gpt2"),
        ({"n_layer": 3}, r"lacks 12 .*transformer.layers.2.input_layernorm.weight \(transformer.h.2.ln_1.weight\)"),
        ({"n_layer": 1}, r"has 12 that the model does not: .*transformer.h.1."),
        ({"n_positions": 50}, r"wpe.weight\) is \[48, 32\], not \[50, 32\]"),
        ({"n_layer": 10**9}, "holds only 28 tensors"),
        ({"tie_word_embeddings": False}, "lacks 1 .*lm_head.weight"),
        ({"max_position_embeddings": 50}, r"not \[50, 32\]"),
    ],
)
def test_a_config_that_does_not_describe_the_weights_is_refused_by_name(hf, change, message):
    edit_json(hf / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        load(hf)


def test_a_head_that_is_said_to_be_tied_but_differs_is_not_dropped(hf):
    save_file(load_file(hf / "model.safetensors") | {"lm_head.weight": torch.randn(97, 32)}, hf / "model.safetensors")
    with pytest.raises(CheckpointError, match="they differ"):
        load(hf)
    assert differ(load(hf, overwrite_args={"tie_word_embeddings": False})(ids())[0], tiny_hf()(ids()).logits)


def test_loading_changes_neither_arguments_nor_random_state(saved):
    class Noisy(GPT2Model):
        def __init__(self, args, **kwargs):
            args.sizes.append(args.nested.pop("a"))
            super().__init__(args, **kwargs)
            self.scratch = torch.randn(3)

    args, overwrites = argparse.Namespace(num_layers=7, sizes=[1]), {"hidden_dropout": 0.3, "nested": {"a": 1}}
    before = copy.deepcopy((args, overwrites))
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for build_only in (False, True):
        _, returned = Noisy.from_pretrained(saved, args, overwrite_args=overwrites, build_only=build_only)
    assert (args, overwrites) == before and returned.num_layers == 2
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == states


class PassesOn(GPT2Model):
    def __init__(self, args, transformer=None, layernorm_epsilon=9.0, **kwargs):
        super().__init__(args, transformer=transformer, layernorm_epsilon=layernorm_epsilon, drop_path=0.0, **kwargs)


@pytest.mark.parametrize("cls", [GPT2Model, PassesOn])
@pytest.mark.parametrize("key", ["layernorm_epsilon", "hidden_dropout"])
def test_precedence_is_args_then_checkpoint_then_keywords_then_overwrites(tmp_path, cls, key):
    tiny(**{key: 0.2}).save_pretrained(tmp_path)

    def value(**options):
        model, args = cls.from_pretrained(
            tmp_path, argparse.Namespace(**{key: 0.1}, checkpoint_activations=True), **options
        )
        assert getattr(model.config, key) == getattr(args, key) and model.config.checkpoint_activations
        return getattr(args, key)

    assert (value(), value(**{key: 0.3}), value(**{key: 0.3}, overwrite_args={key: 0.4})) == (0.2, 0.3, 0.4)


def test_an_overwrite_that_the_class_ignores_or_that_is_misspelt_is_reported(saved):
    with pytest.warns(SatWarning, match="sets drop_path=0.0 itself"):
        PassesOn.from_pretrained(saved, drop_path=0.5)
    with pytest.raises(ConfigError, match="Did you mean 'num_layers'"):
        load(saved, overwrite_args={"num_layer": 1})
    with pytest.raises(ShardingError, match="torchrun --nproc-per-node 2"):
        load(saved, overwrite_args={"model_parallel_size": 2})
    edit_json(saved / "model_config.json", layernorm_ordr="post")
    with pytest.raises(ConfigError, match=r"model_config.json sets 'layernorm_ordr'.*'layernorm_order'"):
        load(saved)


def test_which_iteration_is_loaded(tmp_path):
    args = argparse.Namespace(save=tmp_path)
    save_checkpoint(100, tiny(seed=1), None, None, args)
    (tmp_path / "latest").unlink()
    same_weights(load(tmp_path), tiny(seed=1))  # one iteration has one meaning
    save_checkpoint(200, tiny(seed=2), None, None, args)
    same_weights(load(tmp_path), tiny(seed=2))
    same_weights(load(tmp_path / "100"), tiny(seed=1))
    same_weights(load(tmp_path, specific_iteration=100), tiny(seed=1))
    with pytest.raises(CheckpointError, match=r"no iteration '5'. It has 100, 200"):
        load(tmp_path, specific_iteration=5)
    for text in ("300", "../elsewhere", ""):
        (tmp_path / "latest").write_text(text)
        with pytest.raises(
            CheckpointError, match=r"latest names the iteration.*It has 100, 200. Pass specific_iteration"
        ):
            load(tmp_path)
    (tmp_path / "latest").unlink()
    with pytest.raises(CheckpointError, match=r"no `latest` file.*It has 100, 200"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(saved, encoding):
    for path in (saved / "latest", saved / "model_config.json", saved / "1/manifest.json"):
        path.write_text(path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    same_weights(load(saved), tiny())


def truncate(path):
    path.write_bytes(path.read_bytes()[:-500])


SHARD = "1/mp_rank_00_model_states.safetensors"
DAMAGE = {
    "not a whole safetensors file": lambda folder: truncate(folder / SHARD),
    "Git LFS": lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "manifest.json is missing": lambda folder: (folder / "1/manifest.json").unlink(),
    "format version 99.*Upgrade": lambda folder: edit_json(folder / "1/manifest.json", version=99),
    "'ties' is missing or malformed": lambda folder: edit_json(folder / "1/manifest.json", ties=[1]),
    "is not a shard spec": lambda folder: edit_json(folder / "1/manifest.json", specs={"a": {"dim": "0"}}),
    "no model_config.json": lambda folder: (folder / "model_config.json").unlink(),
    "line 2, column 1.*not valid JSON": lambda folder: (folder / "model_config.json").write_text('{"a": 1\n"b"}'),
    "sets 'a' twice": lambda folder: (folder / "model_config.json").write_text('{"a": 1, "a": 2}'),
    "nested too deeply": lambda folder: (folder / "model_config.json").write_text("[" * 100000),
    "class Missing is not known.*--import": lambda folder: edit_json(
        folder / "model_config.json", model_class="Missing"
    ),
    "no folder with mp_rank": lambda folder: shutil.rmtree(folder / "1"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(saved, message):
    DAMAGE[message](saved)
    with pytest.raises(CheckpointError, match=message) as caught:
        load(saved)
    assert str(saved) in str(caught.value)


def test_a_folder_above_a_checkpoint_points_to_it(saved):
    with pytest.raises(CheckpointError, match=r"look like checkpoints: .*ckpt"):
        load(saved.parent)


@pytest.mark.parametrize(("format", "suffix"), [("safetensors", "safetensors"), ("pt", "pt")])
def test_a_missing_shard_is_named(saved, tmp_path, format, suffix):
    convert_checkpoint(saved, tmp_path / "split", model_parallel_size=4, format=format)
    (tmp_path / f"split/1/mp_rank_02_model_states.{suffix}").unlink()
    with pytest.raises(CheckpointError, match=f"lacks mp_rank_02_model_states.{suffix}"):
        load(tmp_path / "split")


def test_an_index_cannot_reach_outside_its_folder(hf):
    (hf / "model.safetensors").rename(hf.parent / "outside.safetensors")
    (hf / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../outside.safetensors"}}))
    with pytest.raises(CheckpointError, match="not a file beside it"):
        load(hf)


def test_a_training_save_of_the_original_opens(original):
    path = original / "1/mp_rank_00_model_states.pt"
    state = {"np_rng_state": np.random.get_state(), "random_rng_state": random.getstate(), "best": np.float32(1)}
    state |= {"args": tiny_args(), "optimizer": None, "param_shapes": [{"a": torch.Size([1])}], "names": {"a"}}
    torch.save(torch.load(path) | state, path)
    same_weights(load(original), tiny())
    truncate(path)
    with pytest.raises(CheckpointError, match="not a whole torch file"):
        load(original)


def test_loading_never_runs_code(original):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(original / "ran"),)

    path = original / "1/mp_rank_00_model_states.pt"
    torch.save(torch.load(path) | {"client": Trap()}, path)
    with pytest.raises(CheckpointError, match=r"Python object, \w+.mkdir"):
        load(original)
    assert not (original / "ran").exists()


def test_dtype(tmp_path):
    model = tiny(is_rotary_emb=True)
    model.save_pretrained(tmp_path / "a")
    convert_checkpoint(tmp_path / "a", tmp_path / "b", dtype="bf16")
    for options, dtype in [
        ({}, torch.float32),
        ({"dtype": "auto"}, torch.bfloat16),
        ({"args": argparse.Namespace(fp16=True)}, torch.float16),
    ]:
        loaded = load(tmp_path / "b", **options)
        assert {p.dtype for p in loaded.parameters()} == {dtype}
        assert torch.equal(
            loaded.transformer.position_embeddings.inv_freq, model.transformer.position_embeddings.inv_freq
        )


def test_prefix_picks_one_model_out_of_a_larger_one(original):
    path = original / "1/mp_rank_00_model_states.pt"
    state = {f"decoder.{name}": tensor for name, tensor in tiny(seed=5).state_dict().items()}
    torch.save({"module": state | {"encoder.other": torch.ones(1)}}, path)
    same_weights(load(original, prefix="decoder."), tiny(seed=5))
    with pytest.raises(CheckpointError, match="starts with the prefix 'dec_'"):
        load(original, prefix="dec_")


def test_build_only_needs_no_weights_and_load_checkpoint_fills_them_in(original, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(original / "model_config.json", tmp_path / "bare")
    model, args = AutoModel.from_pretrained(tmp_path / "bare", build_only=True)
    weight = model.transformer.word_embeddings.weight
    assert weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert load_checkpoint(model, args, load_path=original) == 1
    same_weights(model, tiny())
    assert model.transformer.word_embeddings.weight is weight and not model.training


class Probe(BaseMixin):
    def __init__(self):
        super().__init__()
        self.copied = torch.nn.Parameter(torch.zeros(32))

    def reinit(self, parent_model=None):
        self.copied.data.copy_(self.transformer.final_layernorm.weight)


class Probed(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.add_mixin("probe", Probe())


def test_missing_and_extra_weights_are_errors_unless_allowed(saved):
    with pytest.raises(CheckpointError, match=r"lacks 1 .*mixins.probe.copied.*strict=False"):
        Probed.from_pretrained(saved)
    with pytest.raises(CheckpointError, match=r"does not: mixins.gpt2-final.lm_head.weight"):
        BaseModel.from_pretrained(saved)
    with pytest.warns(SatWarning, match="mixins.probe.copied"):
        model, _ = Probed.from_pretrained(saved, argparse.Namespace(mode="finetune"))
    assert torch.equal(model.get_mixin("probe").copied, tiny().transformer.final_layernorm.weight) and model.training
    with pytest.raises(CheckpointError, match=r"layers\.2"):
        load(saved, args=argparse.Namespace(mode="finetune"), overwrite_args={"num_layers": 3})
    with pytest.warns(SatWarning, match="layers.2.*keep their initial values"):
        model = load(saved, overwrite_args={"num_layers": 3}, strict=False)
    assert model.transformer.layers[2].mlp.dense_h_to_4h.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_refused_load_checkpoint_changes_no_weight(original):
    model = tiny(seed=9, max_sequence_length=50)
    with pytest.raises(CheckpointError, match="position_embeddings"):
        load_checkpoint(model, argparse.Namespace(load=original))
    same_weights(model, tiny(seed=9, max_sequence_length=50))


def test_a_name_in_sat_home_is_found(saved):
    same_weights(load("ckpt", home_path=saved.parent), tiny())


def test_a_setting_that_no_shape_would_betray_is_never_defaulted_in_silence(original):
    path = original / "model_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key != "num_attention_heads"}))
    with pytest.raises(ConfigError, match="does not set 'num_attention_heads'"):
        load(original)
    path.write_text(json.dumps({key: value for key, value in config.items() if key != "layernorm_order"}))
    with pytest.warns(SatWarning, match="does not set 'layernorm_order'"):
        load(original)
    with pytest.raises(CheckpointError, match="saved with num_attention_heads=4"):
        load_checkpoint(tiny(num_attention_heads=2), argparse.Namespace(load=original))


def test_overwriting_the_rotary_base_changes_the_frequencies(tmp_path):
    tiny(is_rotary_emb=True).save_pretrained(tmp_path)
    same_weights(load(tmp_path, overwrite_args={"rotary_base": 50}), tiny(is_rotary_emb=True, rotary_base=50))
    edit_json(tmp_path / "model_config.json", rotary_base=50)
    same_weights(load(tmp_path), tiny(is_rotary_emb=True, rotary_base=50))


def test_frequencies_that_were_changed_by_hand_beat_the_rotary_base(tmp_path):
    model = tiny(is_rotary_emb=True)
    model.transformer.position_embeddings.inv_freq /= 2
    model.save_pretrained(tmp_path / "ours")
    with pytest.warns(SatWarning, match="differ from its rotary_base"):
        same_weights(load(tmp_path / "ours"), model)


def test_untying_copies_the_embedding(hf, tmp_path):
    convert_checkpoint(hf, tmp_path / "ours")
    edit_json(tmp_path / "ours/model_config.json", tie_word_embeddings=False, eos_token_id=7)
    convert_checkpoint(tmp_path / "ours", tmp_path / "back", format="hf")
    for model in (
        load(hf, overwrite_args={"tie_word_embeddings": False}),
        load(tmp_path / "ours"),
        load(tmp_path / "back"),
    ):
        assert model.get_mixin("gpt2-final").lm_head.weight is not model.transformer.word_embeddings.weight
        close(model(ids())[0], tiny_hf()(ids()).logits)
    assert model.config.eos_token_id == 7
    with pytest.raises(ConfigError, match="Did you mean 'num_layers'"):
        load(hf, overwrite_args={"n_layer": 1})


def test_shards_beside_their_config_load(original):
    (original / "1/mp_rank_00_model_states.pt").rename(original / "mp_rank_00_model_states.pt")
    same_weights(load(original), tiny())


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("inner", ["", "1"])
def test_a_folder_of_zero3_partitions_is_named_as_that(original, has_config, inner):
    (original / "1/mp_rank_00_model_states.pt").rename(original / "1/z3_rank_00_model_states.pt")
    if not has_config:
        (original / "model_config.json").unlink()
    with pytest.raises(CheckpointError, match="only ZeRO-3 partitions"):
        load(original / inner)
