"""Encoder-decoders, and mixins on a model that is made of several."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from families import CASES, for_transformers, gradient_of
from sat import AutoModel, BaseMixin, BaseModel, KVCache, hook, non_conflict
from sat.cli import main
from sat.errors import CheckpointError, ConfigError, InputError, MixinError, SatWarning
from sat.generation.autoregressive_sampling import BaseStrategy, filling_sequence
from sat.model import EncoderDecoderModel, T5Model
from sat.model.mixins import LoraMixin, RecomputeMixin, ValueHeadMixin
from sat.model.official.blocks import HiddenStatesMixin, ViTProperty
from support import Operations, close, differ, edit_json, ids, randomize, same_weights, tiny, tiny_args

SOURCE, TARGET = ids(), ids(length=5, seed=2)
REAL = torch.arange(9) < torch.tensor([[9], [6]])


class ScaleMLP(BaseMixin):
    def __init__(self, factor):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(factor))

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return self.factor * old_impl(hidden_states, **kw_args)


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def logits(model):
    return model(input_ids=SOURCE, attention_mask=REAL, decoder_input_ids=TARGET)[0]


def test_sats_call_has_the_encoders_output_first():
    model = tiny(T5Model)
    masks = {"enc_attention_mask": REAL[:, None, None], "dec_attention_mask": torch.ones(1, 1, 5, 5).tril()}
    for more in ({}, {"cross_attention_mask": REAL[:, None, None]}):
        encoded, scores, *layers = output = model(SOURCE, TARGET, **masks, **more)
        close(scores, logits(model))
        assert encoded.shape == (2, 9, 32) and len(layers) == 2 and output.logits is scores
    close(model.decode(TARGET, encoder_outputs=model.encode(SOURCE))[0], model(SOURCE, TARGET).logits)


def test_t5_has_sats_keys_in_sats_layout(published):
    layout = {"gated_gelu_mlp": True, "is_gated_mlp": False}
    keys = tiny(T5Model, no_share_embeddings=True, **layout).state_dict().keys()
    for side in ("encoder", "decoder"):
        own = ["t5-attention.relative_attention_bias.weight", "gated-mlp.gated_h_to_4h_list.1.weight"]
        assert {f"{side}.transformer.word_embeddings.weight", *(f"{side}.mixins.{key}" for key in own)} < keys
    assert "decoder.mixins.t5-final.lm_head.weight" in keys and not [
        k for k in keys if k.endswith(".bias") or "position" in k
    ]
    close(logits(load(published("flan-t5"), overwrite_args=layout)), logits(load(published("flan-t5"))))


@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_the_loss_equals_transformers(name, published):
    model, labels = load(published(name)), TARGET.masked_fill(~REAL[:, 3:8], -100)
    expected = CASES[name].cls.from_pretrained(published(name))(input_ids=SOURCE, attention_mask=REAL, labels=labels)
    close(model.loss(SOURCE, labels, attention_mask=REAL), expected.loss)
    picked = expected.logits.log_softmax(-1).gather(2, TARGET[..., None])[..., 0]
    close(model.log_probs(SOURCE, labels, attention_mask=REAL), picked * (labels >= 0))


def test_t5_files_as_transformers_4_wrote_them(published, tmp_path):
    import json

    for name, tied in (("t5", True), ("flan-t5", False)):
        folder = shutil.copytree(published(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": tied}
        newer = ("scale_decoder_outputs", "dense_act_fn", "is_gated_act")
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in newer}))
        tensors = load_file(folder / "model.safetensors")
        copies = {
            f"{key}.weight": tensors["shared.weight"].clone()
            for key in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
        }
        save_file(copies | tensors, folder / "model.safetensors")
        same_weights(load(folder), load(published(name)))
        assert torch.equal(logits(load(folder)), logits(load(published(name))))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match=r"ties lm_head.weight to shared.weight, but they differ"):
        load(folder)


def test_generation_runs_the_encoder_and_its_projections_once():
    model = tiny(EncoderDecoderModel, dec_num_layers=3).train()
    calls = []
    for module in (model.encoder, model.decoder.transformer.layers[2].cross_attention.key_value):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    tokens = model.generate(SOURCE, attention_mask=REAL, max_new_tokens=6)
    assert len(calls) == 2 and model.encoder.training and tokens.shape == (2, 7)
    assert torch.equal(
        model.eval()(input_ids=SOURCE, attention_mask=REAL, decoder_input_ids=tokens[:, :-1])[0].argmax(-1),
        tokens[:, 1:],
    )
    assert torch.equal(model.generate(SOURCE[1, :6], max_new_tokens=6), tokens[1])
    with pytest.raises(InputError, match="no option 'decoder_input_ids'"):
        model.generate(SOURCE, decoder_input_ids=TARGET)


@torch.no_grad()
def test_the_cache_changes_no_logit_of_t5_at_any_distance(published):
    model, cache, target = load(published("t5")), KVCache(), ids(length=20, seed=3)
    states = model.encode(SOURCE)
    steps = [
        model.decode(target[:, cache.length : end], encoder_outputs=states, kv_cache=cache)[0]
        for end in (1, 2, 9, 19, 20)
    ]
    close(torch.cat(steps, 1), model(SOURCE, target).logits)


def test_the_loss_of_an_untied_t5_never_holds_the_full_logits():
    model = tiny(T5Model, vocab_size=40000, no_share_embeddings=True)
    with Operations() as operations:
        model.loss(SOURCE, ids(2, 300, 40000)).backward()
    assert operations.largest(40000) < 600 * 40000 / 2


def test_mixins_on_either_side_and_on_both_are_saved_in_their_order(tmp_path):
    model = tiny(T5Model)
    model.add_mixin("lora", LoraMixin(r=2))
    model.encoder.add_mixin("lora", LoraMixin(r=3, targets="attention.dense"))
    model.add_mixin("decoder.scale", ScaleMLP(0.5))
    model.decoder.add_mixin("value", ValueHeadMixin(32))
    model.del_mixin("encoder.t5-attention")
    expected = randomize(model)(input_ids=SOURCE, decoder_input_ids=TARGET)
    model.save_pretrained(tmp_path / "whole")
    loaded = load(tmp_path / "whole")
    output = loaded(input_ids=SOURCE, decoder_input_ids=TARGET)
    close([output[0], output.heads], [expected[0], expected.heads], 0)
    assert (
        loaded.get_mixin("decoder.scale") is loaded.decoder.get_mixin("scale") and "decoder.value" in loaded.explain()
    )
    trained = gradient_of(loaded.train_only("encoder.lora", "decoder.scale"), logits(loaded))
    assert len(trained) == 5 and all(len(g) in (3, 32) for key, g in trained.items() if "matrix" in key)
    assert differ(logits(load(tmp_path / "whole", mixins={"decoder.scale": None})), logits(model))
    with pytest.raises(CheckpointError, match=r"'decoder.scale'.*the mixin 'lora'"):
        model.save_pretrained(tmp_path / "hf", "hf")
    with pytest.raises(CheckpointError, match="another model"):
        model.decoder.save_pretrained(tmp_path / "decoder")


def test_one_sides_lora_goes_to_files_and_back(published, tmp_path):
    model = load(published("t5"))
    model.add_mixin("decoder.lora", LoraMixin(r=2))
    expected = logits(randomize(model.train_only("decoder.lora"), trainable_only=True))
    for format, name in (("safetensors", "decoder.lora"), ("peft", "lora")):
        model.save_mixin("decoder.lora", tmp_path / format, format)
        other = load(published("t5"))
        other.load_mixin(name, tmp_path / format)
        close(logits(other), expected)
    model.save_pretrained(tmp_path / "whole")
    assert not main(["export", str(tmp_path / "whole"), str(tmp_path / "merged"), "--merge-lora"])
    close(logits(load(tmp_path / "merged")), expected, 1e-4)


def test_lora_on_a_tied_head_merges_without_touching_the_table(tmp_path):
    model = tiny(T5Model)
    table = model.encoder.transformer.word_embeddings.weight.clone()
    model.add_mixin("lora", LoraMixin(targets="lm_head"))
    expected = logits(randomize(model.train_only("lora"), trainable_only=True))
    model.get_mixin("lora").merge_lora()
    model.save_pretrained(tmp_path)
    close(logits(load(tmp_path)), expected)
    assert torch.equal(load(tmp_path).decoder.transformer.word_embeddings.weight, table)


def test_a_refused_mixin_leaves_both_sides_as_they_were():
    model = tiny(T5Model, dec_num_layers=3)
    expected = logits(model)
    with pytest.raises(MixinError, match=r"as 'encoder.scale' or 'decoder.scale'"):
        model.add_mixin("scale", ScaleMLP(0.5))
    with pytest.raises(MixinError, match="layers are 0 to 1"):
        model.add_mixin("recompute", RecomputeMixin([2]))
    with model.using(lora=LoraMixin(layer_range=[2]), recompute=RecomputeMixin()):
        assert all(path.startswith("decoder.transformer.layers.2.") for path in model.get_mixin("lora").layers())
    assert torch.equal(logits(model), expected) and model.explain().count("recomputed layers: none") == 2


def test_layers_cut_from_one_side_are_recorded(tmp_path):
    model = tiny(T5Model, num_layers=3)
    del model.encoder.transformer.layers[2:]
    for format in ("safetensors", "hf"):
        model.save_pretrained(tmp_path / format, format)
        close(logits(load(tmp_path / format)), logits(model))


def test_sides_that_the_caller_built(tmp_path):
    def sides():
        encoder = BaseModel(tiny_args(hidden_size=16))
        encoder.add_mixin("final", HiddenStatesMixin())
        return {"encoder": encoder, "decoder": BaseModel(tiny_args(is_decoder=True, cross_attn_hidden_size=16))}

    model = randomize(EncoderDecoderModel(tiny_args(), **sides())).eval()
    close(model(SOURCE, None, TARGET[:, :3]).logits, model(SOURCE, None, TARGET).logits[:, :3])
    with pytest.warns(SatWarning, match="cannot record these arguments"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, **sides())), logits(model))
    with pytest.raises(ConfigError, match="is_decoder"):
        EncoderDecoderModel(tiny_args(), decoder=BaseModel(tiny_args()))
    with pytest.raises(ConfigError, match="tie_word_embeddings=False"):
        tiny(EncoderDecoderModel, dec_hidden_size=16)
    with pytest.raises(ConfigError, match=r"dec_\* settings: hidden_size 30"):
        tiny(EncoderDecoderModel, dec_hidden_size=30)


class Penalty(BaseMixin):
    def __init__(self, value):
        super().__init__()
        self.value, self.loss_weights = value, {"penalty": 0.5}

    @hook
    def head_forward(self, hidden_states, **kw_args):
        return {"penalty": hidden_states.new_tensor(self.value)}


@pytest.mark.parametrize("name", ["t5", "mae", "clip"])
def test_every_parts_side_heads_are_returned_and_count_in_the_loss(name, published):
    model, inputs = load(published(name)), CASES[name].inputs()
    scored = {"labels" if key == "decoder_input_ids" else key: value for key, value in inputs.items()}
    (first, second), plain = model.parts, model.loss(**scored)
    model.add_mixin(f"{first}.penalty", Penalty(2.0))
    assert model(**inputs).heads["penalty"] == 2
    close(model.loss(**scored), plain + 1)
    model.add_mixin(f"{second}.penalty", Penalty(4.0))
    loss, heads = model.loss(**scored, with_heads=True)
    close(loss, plain + 3)
    for found in (heads, model(**inputs).heads):
        assert (found[f"{first}.penalty"], found[f"{second}.penalty"]) == (2, 4)


def test_the_loss_ignores_none_of_the_calls_inputs():
    model = tiny(T5Model)
    close(model.loss(SOURCE, TARGET, enc_attention_mask=REAL), model.loss(SOURCE, TARGET, attention_mask=REAL))
    for key in ("decoder_input_ids", "dec_input_ids", "decoder_attention_mask"):
        with pytest.raises(InputError, match=f"Leave out {key}"):
            model.log_probs(SOURCE, TARGET, **{key: TARGET})
    with pytest.raises(InputError, match="two names"):
        model(SOURCE, TARGET, attention_mask=REAL, enc_attention_mask=REAL)
    with pytest.raises(InputError, match="2 texts and the decoder 4"):
        model(SOURCE, TARGET.repeat(2, 1))


@pytest.mark.parametrize(
    ("name", "part"), [("t5", "encoder"), ("flan-t5", "decoder"), ("clip", "text_encoder"), ("clip", "image_encoder")]
)
def test_a_part_saves_and_opens_alone(name, part, published, tmp_path):
    model = getattr(load(published(name)), part)
    model.save_pretrained(tmp_path / "part")
    given = torch.randn(2, 3, 12, 12) if part == "image_encoder" else SOURCE
    more = {"encoder_outputs": torch.randn(2, 3, 32)} if part == "decoder" else {}
    close(load(tmp_path / "part")(given, **more)[0], model(given, **more)[0])


@pytest.mark.parametrize("resized", [["encoder"], ["decoder"], ["encoder", "decoder"]])
def test_a_resized_mae_opens_again(resized, published, tmp_path):
    model, inputs = load(published("mae")), {"image": torch.randn(1, 3, 16, 16), "noise": torch.rand(1, 16)}
    for part in resized:
        model.get_mixin(f"{part}.pos_embedding").reinit(property=ViTProperty(16, 4))
    model.save_pretrained(tmp_path / "mae", "hf" if len(resized) == 2 else "safetensors")
    close(load(tmp_path / "mae")(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize("name", ["mae", "clip"])
def test_pixel_values_is_another_name_for_the_image(name, published):
    model, inputs = load(published(name)), CASES[name].inputs()
    close(model(**for_transformers(inputs))[0], model(**inputs)[0])
    close(model.loss(**for_transformers(inputs)), model.loss(**inputs))
    with pytest.raises(InputError, match="Pass image= once"):
        model(**inputs | {"image": None})


def test_filling_sequence_takes_the_decoder():
    model, seq = tiny(T5Model), torch.tensor([0, -1, -1, -1])
    with pytest.raises(InputError, match=r"pass model\.decoder"):
        filling_sequence(model, seq, 1)
    filled = filling_sequence(model.decoder, seq, 1, BaseStrategy(top_k=1), encoder_outputs=model.encode(SOURCE[:1]))
    assert torch.equal(filled[0], model.generate(SOURCE[:1], max_new_tokens=3))


def test_a_subclass_passes_on_no_transformer_and_has_no_hooks():
    class Hooked(T5Model):
        def mlp_forward(self, hidden_states, **kw_args):
            return hidden_states

    model = T5Model(tiny_args(), transformer=None)
    with pytest.raises(ConfigError, match="for each part"):
        T5Model(tiny_args(), transformer=model.transformer)
    with pytest.raises(MixinError, match=r"defines mlp_forward.*self\.encoder or self\.decoder"):
        tiny(Hooked)


def test_generate_says_that_a_model_writes_no_text(published, capsys):
    assert main(["generate", str(published("mae")), "Hi"]) == 1
    assert "does not predict the next token" in capsys.readouterr().err


def test_only_a_part_with_a_head_generates(published):
    model = tiny(T5Model)
    with pytest.raises(InputError, match="hidden states, not logits"):
        model.encoder.generate(SOURCE)
    assert model.explain().count("KV cache: on") == 1 and "prefill" not in load(published("mae")).explain()
