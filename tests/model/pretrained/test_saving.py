"""What is saved comes back whole, and nothing of the user's is lost."""

import argparse
import json
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from sat import AutoModel, BaseMixin, BaseModel, TransformerConfig, non_conflict
from sat.errors import CheckpointError, DestinationExistsError, MixinError, SatError, SatWarning
from sat.model import GPT2Model, convert_checkpoint
from sat.model.mixins import LoraMixin, SerializedEmbeddingMixin, SerializedLinearMixin
from sat.model.pretrained.convert import skeleton
from sat.model.pretrained.reader import open_checkpoint
from sat.model.recording import arguments
from sat.ops import RMSNorm
from sat.training.model_io import save_checkpoint
from support import (
    byte_tokenizer,
    close,
    edit_json,
    ids,
    python,
    randomize,
    same_weights,
    tiny,
    tiny_args,
    tiny_hf,
    tree,
)


def round_trip(model, folder, format="safetensors", script_adds=(), **options):
    model.save_pretrained(folder, format, script_adds=script_adds)
    loaded = AutoModel.from_pretrained(folder, **options)[0]
    same_weights(loaded, model)
    assert type(loaded) is type(model) and loaded.hook_origins == model.hook_origins
    assert torch.equal(loaded(ids())[0], model(ids())[0])
    return loaded


@pytest.mark.parametrize("format", ["safetensors", "pt", "hf"])
@pytest.mark.parametrize("tied", [True, False])
def test_each_format_keeps_weights_config_ties_and_tokenizer(tmp_path, format, tied):
    dropouts = {"hidden_dropout": 0.2, "attention_dropout": 0.3, "embedding_dropout_prob": 0.4}
    model = tiny(tie_word_embeddings=tied, eos_token_id=[3, 4], **dropouts)
    model.tokenizer = byte_tokenizer()
    loaded = round_trip(model, tmp_path / "a b [ü]", format)
    assert loaded.config == model.config and len(list(loaded.parameters())) == len(list(model.parameters()))
    assert loaded.tokenizer.encode("é<|endoftext|>") == model.tokenizer.encode("é<|endoftext|>")


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 24}])
def test_hugging_face_round_trips_bit_for_bit(tmp_path, settings):
    from transformers import AutoModelForCausalLM

    theirs = tiny_hf(**settings)
    theirs.save_pretrained(tmp_path / "in")
    AutoModel.from_pretrained(tmp_path / "in")[0].save_pretrained(tmp_path / "out", format="hf")
    close(load_file(tmp_path / "out/model.safetensors"), load_file(tmp_path / "in/model.safetensors"), 0)
    again, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and torch.equal(again(ids()).logits, theirs(ids()).logits)


def test_pt_has_the_originals_layout_and_opens_with_weights_only(tmp_path):
    model = tiny(tie_word_embeddings=True)
    save_checkpoint(7, model, None, None, argparse.Namespace(save=tmp_path, mode="inference"))
    content = torch.load(tmp_path / "7/mp_rank_00_model_states.pt", weights_only=True)
    close(content["module"], dict(model.state_dict()), 0)
    config = json.loads((tmp_path / "model_config.json").read_text())
    assert (tmp_path / "latest").read_text() == "7" and content["iteration"] == 7
    assert (config["model_class"], config["layernorm_order"], config["model_parallel_size"]) == ("GPT2Model", "pre", 1)


class Steer(BaseMixin):
    def __init__(self, direction, *layers, activation=F.relu, scale=1.0):
        super().__init__()
        self.direction, self.layers, self.activation = direction, layers, activation
        self.gain = nn.Parameter(torch.full((32,), scale))
        self.register_buffer("steps", torch.tensor(0))

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        output = old_impl(hidden_states, mask, **kw_args)
        return self.activation(output * self.gain + self.direction) if kw_args["layer_id"] in self.layers else output


class Head(BaseMixin):
    def __init__(self, classes):
        super().__init__()
        self.linear = nn.Linear(32, classes)

    def final_forward(self, hidden_states, **kw_args):
        return self.linear(hidden_states)


class OldStyleSwap(BaseMixin):
    def reinit(self, parent_model=None):
        parent_model.transformer.final_layernorm = nn.Sequential(
            parent_model.transformer.final_layernorm, nn.Linear(32, 32)
        )


@pytest.mark.parametrize("format", ["safetensors", "pt"])
@pytest.mark.parametrize("delete", [True, False])
def test_a_checkpoint_rebuilds_its_mixins_in_order(tmp_path, format, delete):
    model = tiny()
    model.add_mixin("second", Steer(torch.randn(32), 0, 1, activation=torch.tanh))
    model.add_mixin("gone", Steer(1.0, 0))
    model.add_mixin("first", Steer(0.5, 1))
    model.add_mixin("swap", OldStyleSwap(), reinit=True)
    model.del_mixin("gone")
    if delete:
        model.del_mixin("gpt2-final")
    model.add_mixin("head", Head(classes=3), replaces=[] if delete else "gpt2-final")
    model.get_mixin("first").steps += 5
    script_adds = [*model.mixins.keys() - {"gpt2-final"}, *(["gpt2-final"] if delete else [])]
    loaded = round_trip(randomize(model), tmp_path / "a", format, script_adds)
    assert list(round_trip(loaded, tmp_path / "b").mixins) == list(model.mixins)


def test_adding_a_restored_mixin_again_keeps_its_weights(tmp_path):
    model = tiny()
    model.add_mixin("steer", Steer(0.5, 1))
    loaded = round_trip(randomize(model), tmp_path)
    with pytest.raises(MixinError, match="restored it, with other arguments"):
        loaded.add_mixin("steer", Steer(0.6, 1))
    again = Steer(0.5, 1, scale=1.0)
    loaded.add_mixin("steer", again, reinit=True)
    same_weights(loaded, model)
    assert loaded.get_mixin("steer") is again and any(again.gain is p for p in loaded.parameters())
    with pytest.raises(MixinError, match="already has"):
        loaded.add_mixin("steer", Steer(0.5, 1))


def test_an_argument_that_cannot_be_recorded_is_asked_for(tmp_path):
    model = tiny()
    model.add_mixin("steer", Steer(0.5, 1, activation=lambda x: x * 2))
    with pytest.warns(SatWarning, match=r"activation \(a function\)"):
        randomize(model).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"mixins=\{'steer': ...\}"):
        AutoModel.from_pretrained(tmp_path)
    loaded, _ = AutoModel.from_pretrained(tmp_path, mixins={"steer": Steer(0.5, 1, activation=lambda x: x * 2)})
    close(loaded(ids())[0], model(ids())[0])
    assert list(AutoModel.from_pretrained(tmp_path, mixins={"steer": None})[0].mixins) == ["gpt2-final"]


class MyLora(LoraMixin):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixins": {"loar": None}}, "Did you mean 'lora'. It records: lora, second, mine. A merged LoRA"),
        ({"mixins": {"gpt2-final": None}}, "of the architecture, load it and call del_mixin"),
        ({"mixins": {"lora": None}}, "'second' has since wrapped .* leave it out too"),
        ({"mixins": {"mine": None}}, "Without 'mine', .* load with it, and then call del_mixin"),
        ({"mixins": {"lora": None}, "prefix": "transformer."}, "With prefix=, no mixin"),
        ({"mixins": {"lora": LoraMixin}}, "should map the names"),
        ({"mixins": ["lora"]}, "should map the names"),
    ],
)
def test_a_mixin_that_cannot_be_left_out_says_why(tmp_path, options, message, monkeypatch):
    monkeypatch.setattr(MyLora, "renames_weights", False)
    model = tiny(num_layers=1)
    for name, mixin in {"lora": LoraMixin(), "second": LoraMixin(), "mine": MyLora(targets="mlp")}.items():
        model.add_mixin(name, mixin)
    model.save_pretrained(tmp_path)
    with pytest.raises(SatError, match=message):
        AutoModel.from_pretrained(tmp_path, **options)
    loaded = AutoModel.from_pretrained(tmp_path, mixins={"lora": None, "second": None})[0]
    loaded.del_mixin("mine")
    same_weights(loaded, tiny(num_layers=1))


def test_an_unknown_mixin_class_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    tiny().save_pretrained(tmp_path / "ckpt")
    edit_json(tmp_path / "ckpt/1/manifest.json", mixins=[{"name": "x", "class": "Planted", "module": "planted"}])
    with pytest.raises(CheckpointError, match=r"needs the mixin 'x'.*Planted.*the module planted: import"):
        AutoModel.from_pretrained(tmp_path / "ckpt")


class Custom(BaseModel):
    def __init__(self, args, transformer=None, classes=2, **kwargs):
        super().__init__(args, transformer, **kwargs)
        self.add_mixin("head", Head(classes * args.per_class))

    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--per-class", type=int, default=1)
        return parser


def test_a_users_class_keeps_its_declared_settings_and_constructor_arguments(tmp_path):
    model = Custom(tiny_args(per_class=4, lr=0.1), classes=3, activation_func=F.silu, layernorm=RMSNorm, use_bias=False)
    round_trip(round_trip(randomize(model), tmp_path / "a"), tmp_path / "b")
    assert "lr" not in json.loads((tmp_path / "b/model_config.json").read_text())
    with pytest.warns(SatWarning, match="activation_func"):
        BaseModel(tiny_args(), activation_func=torch.sin).save_pretrained(tmp_path / "c")
    with pytest.raises(CheckpointError, match=r"activation_func.*as keywords"):
        AutoModel.from_pretrained(tmp_path / "c")
    assert (
        AutoModel.from_pretrained(tmp_path / "c", activation_func=torch.sin)[0]
        .transformer.layers[0]
        .mlp.activation_func
        is torch.sin
    )


@pytest.mark.parametrize("tied_in_config", [True, False])
def test_ties_changed_by_hand_are_kept(tmp_path, tied_in_config):
    model = tiny(tie_word_embeddings=tied_in_config)
    table = model.transformer.word_embeddings.weight
    model.get_mixin("gpt2-final").lm_head.weight = nn.Parameter(table * 2) if tied_in_config else table
    for format in ("safetensors", "hf"):
        assert len(list(round_trip(model, tmp_path / format, format).parameters())) == len(list(model.parameters()))


def test_the_codec_round_trips_through_json():
    values = [
        None,
        1,
        2.5,
        float("inf"),
        "$x",
        [1, (2, {3})],
        {"$a": 1, 2: 3},
        range(1, 9, 2),
        slice(None, 3),
        torch.bfloat16,
    ]
    values += [Path("a/b"), argparse.Namespace(a=(1,)), TransformerConfig(num_layers=3), F.gelu, RMSNorm, {}]
    decoded = arguments.decode(json.loads(json.dumps(arguments.encode(values), allow_nan=False)))
    assert decoded == values and list(map(type, decoded)) == list(map(type, values))
    for tensor in (torch.randn(3, 2).bfloat16().T, torch.tensor(True), torch.zeros(0, 2)):
        close(arguments.decode(arguments.encode(tensor)), tensor, 0)
    with pytest.raises(ValueError, match="no dtype"):
        arguments.decode({"$dtype": "load"})


class OwnHook(GPT2Model):
    def mlp_forward(self, hidden_states, **kw_args):
        return hidden_states


def steered():
    model = tiny()
    model.add_mixin("steer", Steer(1.0, 0))
    return model


class SetsEpsilon(BaseMixin):
    def attach(self, edit):
        edit.set(self.transformer.final_layernorm, "eps", 1.0)


class SwapsActivation(BaseMixin):
    def reinit(self, parent_model=None):
        self.transformer.layers[0].mlp.activation_func = F.relu


def edited(mixin, reinit=False):
    model = tiny()
    model.add_mixin("edits", mixin, reinit=reinit)
    return model


def test_export_takes_mixins_that_only_slice_the_work(tmp_path):
    model, ids = edited(SerializedLinearMixin(2)).eval(), torch.arange(8)[None]
    model.add_mixin("lookup", SerializedEmbeddingMixin(2))
    model.save_pretrained(tmp_path, format="hf")
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)[0].eval()(ids)[0], model(ids)[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (steered, "the mixin 'steer'"),
        (lambda: edited(SetsEpsilon()), "the mixin 'edits'"),
        (lambda: edited(SwapsActivation(), reinit=True), "activation_func"),
        (lambda: tiny(OwnHook), "hooks of its own"),
        (lambda: tiny(BaseModel), "no counterpart"),
        (lambda: tiny(layernorm_order="post"), "layernorm_order='post'"),
        (lambda: tiny(is_causal=False), "is_causal=False"),
        (lambda: GPT2Model(tiny_args(), activation_func=F.relu), "activation_func"),
    ],
)
def test_export_refuses_what_transformers_would_compute_differently(tmp_path, build, message):
    with pytest.raises(CheckpointError, match=message):
        build().save_pretrained(tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("old", "new"), [("safetensors", "pt"), ("pt", "hf"), ("hf", "safetensors"), ("hf", "hf")])
def test_overwriting_is_asked_for_and_keeps_other_files(tmp_path, old, new):
    first = tiny(seed=1)
    first.tokenizer = byte_tokenizer()
    first.save_pretrained(tmp_path, old)
    (tmp_path / "notes.txt").write_text("mine")
    before = tree(tmp_path)
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        tiny(seed=2).save_pretrained(tmp_path, new)
    assert tree(tmp_path) == before
    tiny(seed=2).save_pretrained(tmp_path, new, overwrite=True)
    loaded = AutoModel.from_pretrained(tmp_path)[0]
    same_weights(loaded, tiny(seed=2))
    assert (tmp_path / "notes.txt").read_text() == "mine" and loaded.tokenizer is None
    assert not list(tmp_path.glob(".sat*"))


KILLER = """
import os, shutil, signal, sys, support
root, model, step = sys.argv[1], support.tiny(seed=2, num_layers=3), 0
while True:  # a child is killed before its first change to the file system, the next before its second, and so on
    step += 1
    shutil.copytree(f"{root}/start", f"{root}/{step}")
    if os.fork() == 0:
        events = iter(range(step, 0, -1))
        def count(event, args):
            writes = event == "open" and "r" not in (args[1] or "r")
            changes = writes or event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir")
            if changes and next(events) == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        model.save_pretrained(f"{root}/{step}/ckpt", overwrite=True)
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        sys.exit(print(step) or status)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
@pytest.mark.slow
@pytest.mark.parametrize("existed", [True, False])
def test_a_save_killed_at_any_step_leaves_the_old_or_the_new(tmp_path, existed):
    (tmp_path / "start").mkdir()
    if existed:
        tiny(seed=1).save_pretrained(tmp_path / "start/ckpt")
    result = python("-c", KILLER, tmp_path, env={"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    outcomes = []
    for step in range(1, int(result.stdout) + 1):
        folder = tmp_path / str(step) / "ckpt"
        loaded = AutoModel.from_pretrained(folder)[0] if existed or folder.exists() else None
        outcomes.append(loaded is not None and loaded.config.num_layers == 3)
        if loaded is not None:
            same_weights(loaded, tiny(seed=2, num_layers=3) if outcomes[-1] else tiny(seed=1))
        tiny().save_pretrained(folder, overwrite=True)
        assert not list(folder.parent.rglob(".sat*"))
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 5 and outcomes.count(True) > 1


def test_other_iterations_and_other_files_outlive_a_save_of_another_model(tmp_path):
    args = argparse.Namespace(save=tmp_path)
    save_checkpoint(1, tiny(), None, None, args)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "2").mkdir()
    (tmp_path / "2/eval.json").write_text("mine")
    save_checkpoint(2, tiny(num_attention_heads=2), None, None, args)
    assert AutoModel.from_pretrained(tmp_path)[0].tokenizer is not None
    convert_checkpoint(tmp_path, tmp_path, model_parallel_size=2, overwrite=True)
    convert_checkpoint(tmp_path, tmp_path, format="hf", overwrite=True)
    for folder, heads in [("1", 4), ("2", 2), (".", 2)]:
        close(AutoModel.from_pretrained(tmp_path / folder)[0](ids())[0], tiny(num_attention_heads=heads)(ids())[0])
    before = tree(tmp_path)
    with pytest.raises(DestinationExistsError, match="holds a Hugging Face model"):
        save_checkpoint(3, tiny(), None, None, args)
    assert tree(tmp_path) == before and before["2/eval.json"] == b"mine"


class FromWeights(BaseMixin):
    def __init__(self, options):
        super().__init__()
        self.extra = options.pop("extra", 0)

    def attach(self, edit):
        self.scale = self.transformer.word_embeddings.weight.std().item()

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * (self.scale + self.extra)


class TakesAnything(GPT2Model):
    def __init__(self, *args, **kwargs):
        super().__init__(args[0], **kwargs)
        self.rates = [rate.item() for rate in torch.linspace(0, 1, 2)]  # impossible on the meta device
        self.add_mixin("steer", Steer(args[1], 0))

    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--hidden-sizes", default=[1])
        parser.add_argument("--table-path")
        return parser


def test_recipes_hold_what_the_constructors_were_given_and_see_real_weights(tmp_path):
    model = randomize(TakesAnything(tiny_args(hidden_sizes=[2]), 0.7))
    model.add_mixin("derived", FromWeights({"extra": 2}))
    round_trip(model, tmp_path)
    assert skeleton(open_checkpoint(tmp_path)).hook_origins == model.hook_origins


def test_a_file_that_the_config_names_travels_with_it(tmp_path):
    TakesAnything(tiny_args(table_path="table.txt"), 0.7).save_pretrained(tmp_path / "a")
    (tmp_path / "a/table.txt").write_text("table")
    AutoModel.from_pretrained(tmp_path / "a")[0].save_pretrained(tmp_path / "b")
    assert AutoModel.from_pretrained(tmp_path / "b")[1].table_path == str(tmp_path / "b/table.txt")
    assert (tmp_path / "b/table.txt").read_text() == "table"


@pytest.mark.parametrize("format", ["safetensors", "hf"])
def test_a_resized_table_and_cut_layers_are_saved_as_they_are(tmp_path, format):
    model = tiny(tie_word_embeddings=True, num_layers=3)
    model.transformer.word_embeddings.weight.data = torch.randn(100, 32)
    del model.transformer.layers[1]
    config = round_trip(model, tmp_path, format).config
    assert (config.vocab_size, config.num_layers) == (100, 2)


def test_changes_that_a_checkpoint_cannot_hold_are_reported(tmp_path):
    class Nesting(BaseMixin):
        def __init__(self):
            super().__init__()
            self.inner = BaseModel(tiny_args())
            self.inner.add_mixin("early", BaseMixin())

    model = tiny()
    model.transformer.layers[0].mlp.activation_func = torch.relu
    with pytest.raises(CheckpointError, match="activation_func was replaced"):
        model.save_pretrained(tmp_path, "hf")
    model.add_mixin("nest", Nesting())
    model.get_mixin("nest").inner.add_mixin("late", BaseMixin())
    with pytest.warns(SatWarning, match=r"record that the mixin 'late' was added to mixins.nest.inner, .*activation_f"):
        model.save_pretrained(tmp_path / "a")
    tiny(hidden_act="relu").save_pretrained(tmp_path / "b")
    with pytest.raises(CheckpointError, match="would not restore hidden_act"):
        convert_checkpoint(tmp_path / "b", tmp_path / "c", format="pt")


def test_auto_keeps_each_type_and_a_cast_never_overflows(tmp_path):
    model = tiny().bfloat16()
    model.transformer.final_layernorm.float().weight.data[0] = 1e5
    model.save_pretrained(tmp_path / "a")
    same_weights(AutoModel.from_pretrained(tmp_path / "a", dtype="auto")[0], model)
    with pytest.raises(CheckpointError, match="does not fit float16"):
        convert_checkpoint(tmp_path / "a", tmp_path / "b", dtype="float16")
