"""Latent attention: what its cache holds, that decoding agrees with a plain pass, and DeepSeek-V3's published files."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from families import CASES
from quantized_files import fp8_copy
from sat import AutoModel, BaseMixin, BaseModel, KVCache, pre_cache
from sat.errors import CheckpointError, ConfigError, MixinError, SatWarning
from sat.model import DeepseekV3Model
from sat.model.mixins import LoraMixin, PrefixTuningMixin, QuantizeMixin, SerializedLinearMixin
from sat.model.official.blocks import LatentAttention, SlidingWindowMixin
from support import Operations, close, differ, edit_json, ids, randomize, same_weights, tiny

RANK, ROTARY = 10, 4


class LatentDecoder(BaseModel):
    def layer_spec(self, spec):
        spec = spec.replace(mixer=partial(LatentAttention, rank=RANK, query_rank=14, value_size=8))
        return spec.replace(rotary_base=50.0) if spec.layer_id else spec


class SquashesKeys(BaseMixin):
    cacheable = True

    @pre_cache
    def attention_fn(self, q, k, v, *args, old_impl, **kw_args):
        return old_impl(q, k.tanh(), v.sin(), *args, **kw_args)


def latent_model(**settings):
    return tiny(LatentDecoder, **{"is_causal": True, "is_rotary_emb": True, "rotary_dim": ROTARY} | settings)


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


@torch.no_grad()
def decoded(model, tokens, cache, ends=(4, 7, 8, 9)):
    return torch.cat([model(tokens[:, cache.length : end], kv_cache=cache)[0] for end in ends], 1)


def hook_the_projection(model):
    model.transformer.layers[0].attention.key_value_up.register_forward_hook(lambda _, __, output: output.sin())


def adding(*makers):
    def change(model):
        for number, make in enumerate(makers):
            model.add_mixin(f"added{number}", make())

    return change


#: Each with whether the cache still holds only the latent, and whether a step still leaves it unexpanded.
CHANGES = {
    "none": (adding(), True, True),
    "lora": (adding(partial(LoraMixin, r=2)), True, True),
    "dora on lora": (adding(partial(LoraMixin, r=2), partial(LoraMixin, r=2, use_dora=True)), True, True),
    "8 bits": (adding(QuantizeMixin), True, True),
    "lora on 4 bits": (adding(partial(QuantizeMixin, 4), partial(LoraMixin, r=2)), True, True),
    "in slices": (adding(partial(SerializedLinearMixin, 2)), True, None),
    "torch hook": (hook_the_projection, True, False),
    "hook on the keys": (adding(SquashesKeys), False, True),
    "window": (adding(partial(SlidingWindowMixin, 3)), False, True),
    "prefix": (adding(partial(PrefixTuningMixin, 2, 8, 4, 3)), False, True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_decoding_equals_one_pass_and_caches_only_the_latent(name):
    (change, is_latent, is_absorbed), model, cache = CHANGES[name], latent_model(), KVCache(16)
    change(model)
    randomize(model, trainable_only=True).eval()
    assert name in ("none", "in slices") or differ(model(ids())[0], latent_model()(ids())[0])
    close(decoded(model, ids(), cache), model(ids())[0], 1e-4)
    assert (cache.nbytes == 2 * 2 * 16 * (RANK + ROTARY) * 4) == is_latent  # layers, rows, room, width, bytes
    assert str(model.explain()).count("latent cache: on" if is_latent else "latent cache: LOST") == 1
    with Operations() as operations, torch.no_grad():
        model(ids(length=1), kv_cache=cache)
    expands = any(shape.numel() == 2 * 10 * 4 * 12 for _, shapes, _ in operations.seen for shape in shapes)
    assert is_absorbed is None or expands != is_absorbed  # that is rows, positions, heads, and a key's and value's size


def test_a_long_prompt_in_pieces_and_half_precision():
    model, tokens = latent_model(max_sequence_length=200), ids(length=150)
    expected = model(tokens)[0]
    close(decoded(model, tokens, KVCache(), (5, 100, 149, 150)), expected, 1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = decoded(model, tokens, KVCache(), (148, 149, 150))
    for logits in (mixed, decoded(model.bfloat16(), tokens, KVCache(), (148, 149, 150))):
        assert (logits - expected)[:, -2:].norm() < 0.05 * expected[:, -2:].norm()


def test_caches_join_and_go_back():
    model, tokens, caches = latent_model(), ids(), [KVCache(), KVCache()]
    for row, cache in enumerate(caches):
        decoded(model, tokens[row : row + 1], cache, (8,))
    joined = KVCache.join(caches)
    joined.truncate(6)
    close(decoded(model, tokens, joined, (7, 9)), model(tokens)[0][:, 6:], 1e-4)


def test_values_of_another_width_need_no_matrix_of_scores():
    model = latent_model(max_sequence_length=1024, hidden_size_per_attention_head=12)
    with Operations() as operations:
        model.loss(ids(1, 1024)).backward()
    assert max(shape.numel() for _, shapes, _ in operations.seen for shape in shapes) < 1024 * 1024  # one head's scores


@pytest.mark.parametrize("size", [8, 12])
def test_a_prefix_is_refused_if_keys_and_values_differ_in_size(size):
    model = latent_model(hidden_size_per_attention_head=12)
    model.add_mixin("prefix", PrefixTuningMixin(2, size, 4, 3))
    with pytest.raises(MixinError, match=r"keys of size 12 and values of size 8.*LoraMixin"):
        model(ids())


def test_a_head_must_have_a_part_that_is_not_rotated():
    with pytest.raises(ConfigError, match="rotary_dim that is smaller"):
        latent_model(rotary_dim=None)


def test_a_new_deepseek_exports_to_transformers(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}
    sizes = {"latent_rank": RANK, "dense_layers": [0], "expert_hidden_size": 8, "shared_expert_hidden_size": 8}
    model = tiny(DeepseekV3Model, **sizes, rotary_scaling=scaling, yarn_score_weight=1.0)
    model.save_pretrained(tmp_path, "hf")
    close(CASES["deepseek-v3"].cls.from_pretrained(tmp_path)(ids()).logits, model(ids())[0], 1e-4)


def test_the_published_files_open_as_they_are(published, tmp_path):
    """They are in FP8, have transformers 4's config with options of their own code, and a layer for drafting."""
    quantized, plain = fp8_copy(published("deepseek-v3"), tmp_path, "blocks")
    config = json.loads((quantized / "config.json").read_text())
    rope = config.pop("rope_parameters")
    for key in ("head_dim", "qk_head_dim", "rope_interleave", "output_router_logits"):
        config.pop(key, None)
    config |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {k: v for k, v in rope.items() if k != "rope_type"},
    }
    config |= {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}, "ep_size": 1}
    config |= {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
    (quantized / "config.json").write_text(json.dumps(config | {"aux_loss_alpha": 0.001, "seq_aux": True}))
    tensors = {key: tensor.clone() for key, tensor in load_file(quantized / "model.safetensors").items()}
    tensors |= {key.replace("layers.1.", "layers.2."): t.clone() for key, t in tensors.items() if "layers.1." in key}
    for name in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head", "shared_head.norm"):
        tensors[f"model.layers.2.{name}.weight"] = torch.ones(3)
    save_file(tensors, quantized / "model.safetensors")
    with pytest.warns(SatWarning, match=r"left out: model\.layers\.2\."):
        model = load(quantized)
    same_weights(model, load(plain))
    close(model(ids())[0], CASES["deepseek-v3"].cls.from_pretrained(plain)(ids()).logits, 1e-4)
    model.save_pretrained(tmp_path / "export", "hf")
    written = json.loads((tmp_path / "export/config.json").read_text())
    assert written["num_nextn_predict_layers"] == 0 and not {"auto_map", "quantization_config"} & written.keys()


@pytest.mark.parametrize("change", [{"num_key_value_heads": 2}, {"scoring_func": "softmax"}, {"topk_method": "greedy"}])
def test_options_that_sat_lacks_are_refused(change, published, tmp_path):
    folder = shutil.copytree(published("deepseek-v3"), tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(CheckpointError, match=f"sets {next(iter(change))}="):
        load(folder)
