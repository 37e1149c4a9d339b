"""A `pt` folder is one that the original SwissArmyTransformer opens as the same model, or it is refused by name."""

import argparse
import json
import os

import pytest
import torch

import sat.model.mixins
from sat import AutoModel, BaseMixin, BaseModel, non_conflict
from sat.errors import CheckpointError, SatWarning
from sat.helpers import get_free_port
from sat.model import BertModel, GPT2Model, LLaMAModel, MistralModel, RobertaModel, ViTModel, convert_checkpoint
from sat.model.mixins import (
    AdapterMixin,
    LoraMixin,
    PrefixTuningMixin,
    QuantizeMixin,
    RecomputeMixin,
    ValueHeadMixin,
)
from sat.training.model_io import load_checkpoint, save_checkpoint
from support import ROOT, close, ids, python, randomize, same_weights, tiny

LLAMA = {"use_bias": False, "is_rotary_emb": True, "is_gated_mlp": True}
HEAD = "mixins.lm.lm_head.weight"


def shards(folder):
    return [torch.load(path)["module"] for path in sorted(folder.glob("1/*.pt"))]


def as_sat_writes_it(folder):
    for name in ("manifest.json", "checksums.json"):
        (folder / "1" / name).unlink()


class WithTable(GPT2Model):
    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--table-path")
        return super().add_model_specific_args(parser)


def test_no_key_of_the_config_ends_in_path_unless_it_is_one(tmp_path):
    model = tiny(WithTable, drop_path=0.25, table_path=None)
    model.save_pretrained(tmp_path / "saved", "pt")
    model.save_pretrained(tmp_path / "ours")
    convert_checkpoint(tmp_path / "ours", tmp_path / "converted", format="pt", model_parallel_size=2)
    save_checkpoint(1, model, None, None, argparse.Namespace(save=tmp_path / "script"))
    convert_checkpoint(tmp_path / "converted", tmp_path / "back")
    for name in ("saved", "converted", "script"):
        assert not [key for key in json.loads((tmp_path / name / "model_config.json").read_text()) if "_path" in key]
    for name in ("saved", "converted", "script", "back"):
        assert AutoModel.from_pretrained(tmp_path / name)[0].config.drop_path == 0.25


@pytest.mark.parametrize("tied", [False, True])
def test_a_small_llamas_head_is_split_as_sat_splits_it_in_both_directions(tmp_path, tied):
    model = tiny(LLaMAModel, **LLAMA, vocab_size=90, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "whole")
    convert_checkpoint(tmp_path / "whole", tmp_path / "split", model_parallel_size=2, format="pt")
    for shard, rows in zip(shards(tmp_path / "split"), model.state_dict()[HEAD].chunk(2), strict=True):
        assert torch.equal(shard[HEAD], rows) and len(shard["transformer.word_embeddings.weight"]) == 90
    same_weights(AutoModel.from_pretrained(tmp_path / "split")[0], model)
    as_sat_writes_it(tmp_path / "split")
    same_weights(AutoModel.from_pretrained(tmp_path / "split")[0], model)
    convert_checkpoint(tmp_path / "split", tmp_path / "merged")
    same_weights(AutoModel.from_pretrained(tmp_path / "merged")[0], model)
    with pytest.raises(CheckpointError, match=r"vocabulary of 90 .* not divisible by 4"):
        convert_checkpoint(tmp_path / "whole", tmp_path / "four", model_parallel_size=4, format="pt")


class Halve(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return 0.5 * old_impl(hidden_states, **kw_args)


def with_mixin(mixin, model=None):
    model = model or tiny()
    model.add_mixin("mine", mixin)
    return model


def exports(model, folder, **options):
    """From the live model, and from its checkpoint."""
    model.save_pretrained(folder / "ours")
    yield lambda: model.save_pretrained(folder / "saved", "pt", **options)
    yield lambda: convert_checkpoint(folder / "ours", folder / "converted", format="pt", **options)


NEVER = {
    "the class MistralModel": lambda: tiny(MistralModel),
    "rotary_base=500000": lambda: tiny(LLaMAModel, **LLAMA, rotary_base=500000),
    "biased_layers": lambda: tiny(LLaMAModel, **LLAMA, biased_layers=["dense_h_to_4h_gate"]),
    "hidden_size_per_attention_head=16": lambda: tiny(LLaMAModel, **LLAMA, hidden_size_per_attention_head=16),
    "head=4 with rotary": lambda: tiny(is_rotary_emb=True, hidden_size_per_attention_head=4),
    "'mine' .it has no ValueHeadMixin": lambda: with_mixin(ValueHeadMixin(32)),
    "'mine' .it has no QuantizeMixin": lambda: with_mixin(QuantizeMixin()),
    "'mine' .its LoraMixin has no targets, use_dora": lambda: with_mixin(LoraMixin(targets="mlp", use_dora=True)),
    "LoraMixin has no split_fused": lambda: with_mixin(LoraMixin(split_fused=False)),
    "AdapterMixin is another function with layernorm_order='pre'": lambda: with_mixin(AdapterMixin(2, 32, 4)),
}


@pytest.mark.parametrize("message", NEVER)
def test_what_sat_would_compute_differently_is_refused(tmp_path, message):
    model = NEVER[message]()
    for export in exports(model, tmp_path, script_adds=["mine"] if "mine" in model.mixins else []):
        with pytest.raises(CheckpointError, match=message):
            export()
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


def test_a_mixin_that_leaves_no_trace_in_the_weights_must_be_named_as_the_scripts(tmp_path):
    model = with_mixin(Halve())
    model.add_mixin("recompute", RecomputeMixin())
    for export in exports(model, tmp_path / "unnamed"):
        with pytest.raises(CheckpointError, match=r"the mixin 'mine'\. .*script_adds=\['mine'\]"):
            export()
    for export in exports(model, tmp_path, script_adds="mine"):
        export()
    close(AutoModel.from_pretrained(tmp_path / "converted")[0](ids())[0], model(ids())[0], 0)
    save_checkpoint(1, model, None, None, argparse.Namespace(save=tmp_path / "script"))  # as SAT's scripts do
    with pytest.raises(CheckpointError, match="Did you mean 'mine'"):
        model.save_pretrained(tmp_path / "typo", "pt", script_adds=["mien"])


def test_mixins_with_weights_are_named_for_the_script_to_add(tmp_path):
    model = with_mixin(LoraMixin(lora_alpha=16))
    model.add_mixin("prefix", PrefixTuningMixin(2, 8, 4, 3))
    for export in exports(model, tmp_path):
        with pytest.warns(SatWarning, match=r"'mine' as LoraMixin\(layer_num=2, r=8, lora_alpha=16\).*'prefix'"):
            export()


@pytest.mark.parametrize("cls", [GPT2Model, BaseModel, BertModel])
def test_sats_adapter_loads_only_on_the_post_norm_layers_that_it_assumes(tmp_path, cls):
    saved, args = randomize(with_mixin(AdapterMixin(2, 32, 4), tiny(cls))), argparse.Namespace(save=tmp_path)
    save_checkpoint(1, saved, None, None, args)
    load_checkpoint(with_mixin(AdapterMixin(2, 32, 4), tiny(cls)), args, tmp_path)  # ours is right in any order
    as_sat_writes_it(tmp_path)
    model = with_mixin(AdapterMixin(2, 32, 4), tiny(cls))
    if cls is BertModel:
        load_checkpoint(model, args, tmp_path)
        same_weights(model, saved)
    else:
        with pytest.raises(CheckpointError, match=r"AdapterMixin \(mixins.mine\).*layernorm_order='pre'"):
            load_checkpoint(model, args, tmp_path)


VISION = {"image_size": 12, "patch_size": 4, "num_classes": 5}
#: For each number of ranks: a class, its settings, and a mixin's class and arguments that a script adds.
OPENED = {
    1: [
        (BaseModel, {"layernorm_order": "sandwich"}, ["MLPHeadMixin", 32, 16, 3]),
        (GPT2Model, {"drop_path": 0.1, "tie_word_embeddings": True}, []),
        (GPT2Model, {"is_rotary_emb": True, "is_gated_mlp": True, "num_multi_query_heads": 2}, []),
        (GPT2Model, {"hidden_size_per_attention_head": 6, "use_bias": False, "use_qkv_bias": True}, []),
        (GPT2Model, {}, ["LoraMixin", 2, 4, 16]),
        (GPT2Model, {}, ["PrefixTuningMixin", 2, 8, 4, 3]),
        (LLaMAModel, LLAMA | {"num_multi_query_heads": 2}, ["LoraMixin", 2, 4, 16]),
        (LLaMAModel, LLAMA | {"use_bias": True, "layernorm_epsilon": 0.1}, []),
        (LLaMAModel, {"use_bias": False, "inner_hidden_size": 48}, []),
        (BertModel, {}, ["AdapterMixin", 2, 32, 8]),
        (RobertaModel, {}, []),
        (ViTModel, VISION, []),
    ],
    2: [
        (GPT2Model, {"vocab_size": 1000}, []),
        (LLaMAModel, LLAMA | {"vocab_size": 90}, []),
        (LLaMAModel, LLAMA | {"vocab_size": 1000, "num_multi_query_heads": 2}, []),
    ],
}


@pytest.mark.slow
@pytest.mark.skipif("SAT_ORIGINAL" not in os.environ, reason="needs $SAT_ORIGINAL, a path that imports the original")
@pytest.mark.parametrize("ranks", OPENED)
def test_the_original_computes_our_logits(tmp_path, ranks):
    expected = {}
    for number, (cls, settings, added) in enumerate(OPENED[ranks]):
        model, folder = tiny(cls, **settings), tmp_path / str(number)
        if added:
            randomize(with_mixin(getattr(sat.model.mixins, added[0])(*added[1:]), model))
        model.save_pretrained(tmp_path / "ours", overwrite=True)
        convert_checkpoint(
            tmp_path / "ours", folder, model_parallel_size=ranks, format="pt", script_adds=["mine"] if added else []
        )
        inputs = {"input_ids": ids(vocab=90), "position_ids": torch.arange(9).repeat(2, 1)}
        inputs |= {"attention_mask": torch.ones(1, 1, 9, 9).tril()}
        if cls is BertModel:
            inputs["token_type_ids"] = ids() % 2
        if cls is ViTModel:
            inputs = {"input_ids": torch.zeros(2, 1, dtype=torch.long), "image": torch.randn(2, 3, 12, 12)}
            inputs |= {"position_ids": None, "attention_mask": torch.ones(1, 1)}
        torch.save(inputs, folder / "inputs.pt")
        (folder / "mixin.txt").write_text(json.dumps(added))
        expected[folder] = model(**inputs)[0]
    launch = ["-m", "torch.distributed.run", "--master-port", get_free_port(), "--nproc-per-node", ranks]
    script, path = ROOT / "tests/in_original_sat.py", {"PYTHONPATH": os.environ["SAT_ORIGINAL"]}
    result = python(*launch, script, *expected, env=path, cwd=tmp_path)
    assert result.returncode == 0, [line for line in result.stderr.splitlines() if "Error" in line]
    for folder, logits in expected.items():
        close(torch.load(folder / "logits-0.pt"), logits, 1e-5)
