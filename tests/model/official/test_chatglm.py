"""The four ChatGLM classes, against SwissArmyTransformer's recorded logits and against their arithmetic written out."""

import argparse
import copy
import importlib
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from chatglm_by_hand import BOS, GMASK, MASK, PAD, VERSIONS, chatglm, first_defaults, logits_by_hand, text
from sat import AutoModel, BaseMixin, KVCache
from sat.errors import CheckpointError, InputError, SatWarning
from sat.generation.autoregressive_sampling import filling_sequence
from sat.generation.sampling_strategies import BaseStrategy
from sat.model import ChatGLMModel, convert_checkpoint
from sat.model.finetune import PTuningV2Mixin
from sat.model.mixins import CachedAutoregressiveMixin, LoraMixin, QuantizeMixin, RecomputeMixin
from support import close, differ, gradients, randomize, same_weights, sat_checkpoint, tiny

every_version = pytest.mark.parametrize("version", VERSIONS)
later_versions = pytest.mark.parametrize("version", [2, 3, 4])
HEAD = "mixins.chatglm-final.lm_head.weight"
CAUSAL = torch.ones(1, 1, 10, 10).tril()


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def defaults(version):
    return first_defaults(text()) if version == 1 else (CAUSAL, torch.arange(10)[None])


@torch.no_grad()
def continued(model, rows, steps):
    for _ in range(steps):
        rows = torch.cat([rows, model(rows)[0][:, -1:].argmax(-1)], 1)
    return rows


@pytest.mark.parametrize("name", ["chatglm", "chatglm2", "chatglm3", "chatglm4"])
def test_sats_checkpoints_give_their_recorded_logits(name):
    folder = sat_checkpoint(f"{name}-mp1")
    model, recorded = load(folder), load_file(folder / "expected.safetensors")
    rows, positions, mask = (recorded[key] for key in ("input_ids", "position_ids", "attention_mask"))
    assert type(model) is getattr(importlib.import_module(f"sat.model.official.{name}_model"), type(model).__name__)
    assert model.state_dict().keys() == torch.load(folder / "1/mp_rank_00_model_states.pt")["module"].keys()
    close(model(rows, positions, mask)[0], recorded["logits"])
    close(model(rows, positions, mask == 0)[0], recorded["logits"])
    close(model(rows)[0], recorded["logits_default"])
    if name != "chatglm":
        close(model(rows, attention_mask=recorded["padding_mask"])[0], recorded["logits_padded"])


@pytest.mark.parametrize(
    ("version", "settings", "mixins"),
    [
        (1, {}, ["chatglm-attn", "chatglm-layer"]),
        (1, {"layernorm_order": "pre"}, ["chatglm-attn", "chatglm-layer"]),
        (2, {}, ["attn", "mlp"]),
        (2, {"use_bias": True, "inner_hidden_size": None}, ["attn", "mlp"]),
        (2, {"is_gated_mlp": True}, ["attn"]),
        (3, {}, ["attn", "mlp"]),
        (3, {"is_gated_mlp": True}, ["attn", "mlp"]),
        (4, {}, ["attn", "mlp"]),
        (4, {"is_gated_mlp": True}, ["attn"]),
    ],
)
def test_each_version_computes_its_arithmetic(version, settings, mixins):
    model, (mask, positions) = chatglm(version, **settings), defaults(version)
    assert list(model.mixins) == ["chatglm-final", *mixins]
    assert ("mixins.mlp.w2.0.bias" in model.state_dict()) == bool(settings.get("use_bias"))
    close(model(text())[0], logits_by_hand(version, model, text(), positions, mask))
    positions, mask = positions * 3 + 1, (torch.rand(2, 1, 10, 10) < 0.6).float()
    for given in (mask, mask == 0):
        close(model(text(), positions, given)[0], logits_by_hand(version, model, text(), positions, mask))
    learning = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert gradients(model, model.loss(text())).keys() == learning


@later_versions
def test_padding_is_counted_and_sees_every_key_and_none_is_causal(version):
    model, positions = chatglm(version), torch.arange(10)[None]
    real = torch.tensor([[1, 1, 1, 0, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1, 1, 1]])
    mask = torch.maximum(CAUSAL * real[:, None, None], 1 - real[:, None, :, None])
    for given in (real, real.bool()):
        close(model(text(), attention_mask=given)[0], logits_by_hand(version, model, text(), positions, mask))
    for given in (None, -1):
        close(model(text(), positions.flip(1), given)[0], model(text(), positions.flip(1), CAUSAL)[0])
    square, real = text()[:, :2], torch.tensor([[0, 1], [1, 1]])  # as many rows as tokens
    close(model(square, positions[:, :2], real)[0][1], model(square[1:])[0][0])


def test_the_first_version_derives_its_mask_and_positions():
    model, rows = chatglm(1), text()
    assert (model.bos_token_id, model.mask_token_id, model.gmask_token_id, model.pad_token_id) == (
        BOS,
        MASK,
        GMASK,
        PAD,
    )
    rows[0, 1], rows[0, 8:] = MASK, PAD  # gMASK wins, and later pads are ordinary tokens
    for batch, blank in ((rows, GMASK), (rows.masked_fill(rows == GMASK, MASK), MASK)):
        mask, positions = first_defaults(batch, blank)
        close(model.get_inputs(batch), (mask == 0, positions))
    close(model(rows, positions)[0], model(rows, positions, torch.ones(1, 1, 10, 10))[0])
    close(model(text(), attention_mask=text() != PAD)[0], model(text())[0])
    close(model(text(), attention_mask=CAUSAL)[0], model(text(), defaults(1)[1], CAUSAL)[0])


def test_the_first_version_says_what_its_input_lacks():
    model, mixed = chatglm(1), text()
    mixed[1, 5] = MASK
    for rows in (text()[:, :6], text().masked_fill(text() == GMASK, 7), mixed):
        with pytest.raises(ValueError, match=r"BOS token \(94\).*gMASK token \(91\)"):
            model(rows)
    with pytest.raises(InputError, match=r"\[batch or 1, 2, length\]"):
        model(text(), torch.arange(10)[None])
    with pytest.raises(InputError, match="from input_ids"):
        model(inputs_embeds=torch.zeros(1, 3, 32))
    with pytest.raises(InputError, match="cannot pack"):
        model.loss(text(), document_ids=torch.arange(10)[None] // 5)


@every_version
def test_the_loss_is_fused_and_skips_what_the_context_shows(version):
    model, labels = chatglm(version), text()
    assert "LOST" not in model.explain() and "fused with the head" in model.explain()
    if version == 1:
        labels[0, :5] = labels[1, :6] = -100
    expected = F.cross_entropy(model(text())[0][:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    mask, positions = defaults(version)
    close(model.loss(text()), expected)
    close(model.loss(text(), position_ids=positions), expected)
    close(model.loss(text(), position_ids=positions, attention_mask=mask == 0), expected)
    close(model(text(), labels=text()).loss, expected)


@later_versions
def test_packed_and_padded_rows_have_the_loss_of_each_alone(version):
    model, row = chatglm(version), text()[:1]
    expected = torch.cat([model.log_probs(row[:, :4]), torch.zeros(1, 1), model.log_probs(row[:, 4:])], 1)
    positions = torch.cat([torch.arange(4), torch.arange(6)])[None]
    close(model.log_probs(row, position_ids=positions), expected)
    close(model(row, positions)[0][:, 4:], model(row[:, 4:])[0])
    close(model(row, attention_mask=torch.arange(10)[None] >= 4, labels=row).loss, model.loss(row[:, 4:]))


@every_version
def test_past_key_values_run_only_the_last_token(version):
    model, rows = chatglm(version), text()
    padding = {} if version == 1 else {"attention_mask": (rows != PAD).long()}
    past = None
    for end in (8, 9, 10):
        given = {key: value[:, :end] for key, value in padding.items()}
        logits, *layers = model(rows[:, :end], past_key_values=past, **given)
        assert logits.size(1) == (1 if past else end)
        past = [layer["past_key_values"] for layer in layers]
        close(logits[:, -1], model(rows[:, :end], **given)[0][:, -1])
    assert [x.shape for x in past[1]] == [(10, 2, 4, 8) if version == 1 else (2, 2, 10, 8)] * 2
    mask, positions = defaults(version)
    whole, *layers = model(rows, positions, mask == 0)
    past = [[x[:9] if version == 1 else x[:, :, :9] for x in layer["past_key_values"]] for layer in layers]
    close(model(rows, positions, mask == 0, past)[0], whole[:, -1:])
    with pytest.raises(InputError, match="holds 9 positions, and the input has 8"):
        model(rows[:, :8], past_key_values=past)


@every_version
@pytest.mark.parametrize("way", ["cached", "uncached", "draft", "compiled"])
@pytest.mark.quick_cases(6)
def test_generation_gives_the_text_of_plain_calls(version, way, graphs):
    model, prompts = chatglm(version), text(7)
    options = {"uncached": {"use_cache": False}, "draft": {"draft": chatglm(version)}, "compiled": {"compile": True}}
    options = options.get(way, {}) | {"max_new_tokens": 8}
    assert torch.equal(model.generate(prompts, **options), continued(model, prompts, 8))
    padded = model.generate(prompts, attention_mask=prompts != PAD, **options)
    assert torch.equal(padded[1:, 2:], continued(model, prompts[1:, 2:], 8))
    assert bool(graphs) == (way == "compiled")


@every_version
@torch.no_grad()
def test_beams_and_a_callers_cache_change_nothing(version):
    model, cache = chatglm(version), KVCache()
    options = {"attention_mask": text(7) != PAD, "max_new_tokens": 6, "num_beams": 3}
    assert torch.equal(model.generate(text(7), **options), model.generate(text(7), **options, use_cache=False))
    steps = [model(text()[:, cache.length : end], kv_cache=cache)[0] for end in (7, 8, 10)]
    close(torch.cat(steps, 1)[:, 2:], model(text())[0][:, 2:])


@pytest.mark.parametrize("version", [1, 2])
def test_a_subclass_with_a_forward_of_its_own_generates_and_learns_alike(version):
    model, plain = chatglm(version), chatglm(version)

    def forward(self, input_ids, position_ids=None, attention_mask=None, **kw_args):
        return type(plain).forward(self, input_ids, position_ids, attention_mask, **kw_args)

    model.forward = forward.__get__(model)
    assert torch.equal(model.generate(text(7), max_new_tokens=6), plain.generate(text(7), max_new_tokens=6))
    with pytest.warns(SatWarning, match="overrides forward"):
        close(model.loss(text(), attention_mask=text() != PAD), plain.loss(text(), attention_mask=text() != PAD))


@every_version
def test_lora_recomputes_merges_and_is_saved(version, tmp_path):
    model = chatglm(version)
    model.add_mixin("lora", LoraMixin(r=2, targets=["attention", "mlp", *["mixins.mlp"] * (version > 1)]))
    randomize(model.train_only("lora"), trainable_only=True).train()
    expected, recomputing = model(text())[0], copy.deepcopy(model)
    assert differ(expected, chatglm(version)(text())[0])
    assert ("mixins.mlp.w2.0.matrix_A.0" in model.state_dict()) == (version > 1)
    recomputing.add_mixin("recompute", RecomputeMixin())
    for loss in (lambda model: model.loss(text()), lambda model: model(text())[0].sin().mean()):
        close(gradients(recomputing, loss(recomputing)), gradients(model, loss(model)))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    loaded.get_mixin("lora").merge_lora()
    close(loaded(text())[0], expected)


@every_version
@pytest.mark.quick_cases(1)
def test_a_chatglm_compiles_into_one_graph(version):
    torch.compiler.reset()
    model, inputs = chatglm(version), {"input_ids": text(), "attention_mask": (text() != PAD).long()}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(*(gradients(model, runner(**inputs)[0].sin().mean()) for runner in (compiled, model)))


@every_version
def test_half_precision_and_quantising_stay_near(version):
    model = chatglm(version)
    expected, quantized = model(text())[0], copy.deepcopy(model)
    quantized.add_mixin("quantize", QuantizeMixin(8))
    for other in (quantized, model.bfloat16()):
        assert 0 < (other(text())[0] - expected).norm() < 0.05 * expected.norm()


@every_version
def test_stored_frequencies_count_only_in_later_versions_in_fp32(version):
    plain, model = chatglm(version), chatglm(version)
    name = "mixins.chatglm-attn.rotary_emb.inv_freq" if version == 1 else "mixins.attn.rotary_pos_emb.inv_freq"
    model.load_state_dict(model.state_dict() | {name: torch.tensor([0.5, 0.3])})
    assert differ(model(text())[0], plain(text())[0]) == (version > 1)
    assert torch.equal(model.bfloat16()(text())[0], plain.bfloat16()(text())[0])


def test_a_new_rotary_base_wins_over_the_stored_frequencies(tmp_path):
    chatglm(2).save_pretrained(tmp_path)
    close(load(tmp_path, overwrite_args={"rotary_base": 5.0})(text())[0], chatglm(2, rotary_base=5.0)(text())[0])


@every_version
def test_shards_are_laid_out_as_sats_in_both_directions(version, tmp_path):
    model = chatglm(version, use_bias=True, inner_hidden_size=None)
    model.save_pretrained(tmp_path / "whole")
    convert_checkpoint(tmp_path / "whole", tmp_path / "split", model_parallel_size=2, format="pt")
    assert json.loads((tmp_path / "split/model_config.json").read_text())["inner_hidden_size"] == 128
    whole = model.state_dict()
    for rank in range(2):
        shard = torch.load(tmp_path / f"split/1/mp_rank_0{rank}_model_states.pt")["module"]
        for name in whole:
            if name == HEAD or ".w2." in name:
                assert torch.equal(shard[name], whole[name].chunk(2)[rank])
            elif name.endswith(("inv_freq", "word_embeddings.weight")):
                assert torch.equal(shard[name], whole[name])
    for name in ("manifest.json", "checksums.json"):  # SAT writes neither
        (tmp_path / "split/1" / name).unlink()
    same_weights(load(tmp_path / "split"), model)
    convert_checkpoint(tmp_path / "split", tmp_path / "merged", model_parallel_size=1)
    same_weights(load(tmp_path / "merged"), model)


def test_a_rotation_that_sat_lacks_is_not_exported_for_it(tmp_path):
    with pytest.raises(CheckpointError, match="rotary_interleaved=True"):
        chatglm(4, rotary_interleaved=True).save_pretrained(tmp_path, "pt")


class PastedImageMixin(BaseMixin):
    def __init__(self, length):
        super().__init__()
        self.length, self.projection = length, torch.nn.Linear(5, 32)

    def word_embedding_forward(self, input_ids, output_cross_layer, **kw_args):
        words = self.transformer.word_embeddings(input_ids)
        if kw_args["pre_image"] > input_ids.size(1):
            return words
        start, features = kw_args["pre_image"], self.projection(kw_args["image"]).expand(len(words), -1, -1)
        return torch.cat([words[:, :start], features, words[:, start + self.length :]], 1)


class ChatGLMWithImages(ChatGLMModel):
    def __init__(self, args, transformer=None, **kwargs):
        super().__init__(args, transformer=transformer, **kwargs)
        self.add_mixin("eva", PastedImageMixin(args.image_length))

    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--image-length", type=int, default=2)
        return super().add_model_specific_args(parser)


def test_a_subclass_in_the_manner_of_visualglm_trains_saves_and_fills(tmp_path):
    flags = ChatGLMWithImages.add_model_specific_args(argparse.ArgumentParser()).parse_args(["--gmask-token-id", "7"])
    assert (flags.gmask_token_id, flags.bos_token_id, flags.image_length) == (7, None, 2)
    model = tiny(ChatGLMWithImages, **VERSIONS[1][1], image_length=2)
    model.add_mixin("ptuning", randomize(PTuningV2Mixin(2, 8, 4, 3)))
    prompt, image = torch.tensor([[9, 8, PAD, PAD, 7, GMASK, BOS]]), {"image": torch.randn(1, 2, 5), "pre_image": 2}
    learnt = gradients(model, model(F.pad(prompt, (0, 2), value=PAD), **image)[0][:, 6].sin().mean())
    assert learnt["mixins.eva.projection.weight"].any()
    model.save_pretrained(tmp_path)
    model, expected = load(tmp_path), prompt
    for _ in range(5):
        expected = torch.cat([expected, model(expected, **image)[0][:, -1:].argmax(-1)], 1)
    assert torch.equal(model.generate(prompt, max_new_tokens=5, **image), expected)
    model.add_mixin("auto-regressive", CachedAutoregressiveMixin())
    blanks = F.pad(prompt[0], (0, 5), value=-1)
    for inputs in (first_defaults(blanks[None]), model.get_inputs(blanks[None])):
        filled = filling_sequence(
            model, blanks, 1, BaseStrategy(top_k=1), get_masks_and_position_ids=lambda seq, x=inputs: (seq, *x), **image
        )
        assert torch.equal(filled[0], expected)
