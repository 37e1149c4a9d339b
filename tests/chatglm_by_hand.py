"""ChatGLM 1 to 4 in plain PyTorch, from a state dict, and small random models with their inputs."""

import math

import torch
import torch.nn.functional as F

import sat.model
from support import ids, tiny

PAD, MASK, GMASK, BOS = 3, 90, 91, 94
_LATER = {"use_bias": False, "use_qkv_bias": True, "num_multi_query_heads": 2, "inner_hidden_size": 40}
_TOKENS = {"pad_token_id": PAD, "mask_token_id": MASK, "gmask_token_id": GMASK, "bos_token_id": BOS}
#: The class and the settings of each version, as SwissArmyTransformer's converters set them.
VERSIONS = {
    1: ("ChatGLMModel", _TOKENS | {"layernorm_order": "post"}),
    2: ("ChatGLM2Model", _LATER),
    3: ("ChatGLM3Model", _LATER | {"base_scale": 0.01}),
    4: ("ChatGLM4Model", _LATER),
}


def chatglm(version, **settings):
    name, usual = VERSIONS[version]
    return tiny(getattr(sat.model, name), **{"vocab_size": 96} | usual | settings)


def text(length=10):
    """Two rows that any version can read. Their contexts end at 5 and at 6, and the second begins with two pads."""
    rows = ids(2, length, vocab=80).clamp(min=PAD + 1)
    rows[0, 2], rows[0, 5] = GMASK, BOS
    rows[1, :2], rows[1, 5], rows[1, 6] = PAD, GMASK, BOS
    return rows


def first_defaults(rows, blank=GMASK):
    """The mask, where 1 attends, and the positions that the first version derives."""
    masks, positions = [], []
    for row in rows.tolist():
        places = range(len(row))
        start, bos, mask = next(j for j in places if row[j] != PAD), row.index(BOS), row.index(blank)
        masks.append([[[min(i, j) >= start and (j <= i or j < bos) for j in places] for i in places]])
        in_context = [0 if j < start else j - start if j < bos else mask - start for j in places]
        positions.append([in_context, [0 if j < bos else j - bos + 1 for j in places]])
    return torch.tensor(masks).float(), torch.tensor(positions)


def _turned(x, positions, base, interleaved):
    count = x.size(-1) // 2
    angles = positions[:, None, :, None] * base ** (-torch.arange(count) / count)
    first = torch.arange(count) * (2 if interleaved else 1)
    second = first + (1 if interleaved else count)
    turned = torch.complex(x[..., first], x[..., second]) * torch.polar(torch.ones_like(angles), angles)
    result = torch.empty_like(x)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def logits_by_hand(version, model, rows, positions, mask):
    weights, config = model.state_dict(), model.config

    def linear(name, x):
        return F.linear(x, weights[name + ".weight"], weights.get(name + ".bias"))

    def norm(name, x):
        if version == 1:
            return F.layer_norm(x, x.shape[-1:], weights[name + ".weight"], weights[name + ".bias"], 1e-5)
        return F.rms_norm(x, x.shape[-1:], weights[name + ".weight"], 1e-5)

    def rotated(x):
        front, back = x.chunk(2, -1)
        if version == 1:
            return torch.cat([_turned(half, positions[:, i], 1e4, False) for i, half in enumerate((front, back))], -1)
        return torch.cat([_turned(front, positions, 1e4 * getattr(config, "base_scale", 1), version < 4), back], -1)

    def attention(layer, x):
        heads, shared = config.num_attention_heads, config.key_heads
        fused = linear(layer + "attention.query_key_value", x).unflatten(-1, (-1, config.head_size)).transpose(1, 2)
        q, k, v = fused.split([heads, shared, shared], 1)
        k, v = (part.repeat_interleave(heads // shared, 1) for part in (rotated(k), v))
        scores = (rotated(q) @ k.mT / math.sqrt(config.head_size)).masked_fill(mask == 0, -1e4)
        return linear(layer + "attention.dense", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def mlp(i, x):
        name = f"transformer.layers.{i}.mlp."
        up = linear(name + "dense_h_to_4h", x)
        if version == 1:
            inner = F.gelu(up, approximate="tanh")
        elif version == 3:
            inner = F.silu(linear(f"mixins.mlp.w2.{i}", x)) * up
        elif config.is_gated_mlp:
            inner = F.silu(linear(name + "dense_h_to_4h_gate", x)) * up
        else:
            inner = F.silu(up) * linear(f"mixins.mlp.w2.{i}", x)
        return linear(name + "dense_4h_to_h", inner)

    x, alpha = weights["transformer.word_embeddings.weight"][rows], math.sqrt(2 * config.num_layers)
    for i in range(config.num_layers):
        layer = f"transformer.layers.{i}."
        normed = norm(layer + "input_layernorm", x)
        if config.layernorm_order == "post":
            x = norm(layer + "post_attention_layernorm", alpha * normed + attention(layer, normed))
            x = alpha * x + mlp(i, x)
        else:
            x = x + attention(layer, normed)
            x = x + mlp(i, norm(layer + "post_attention_layernorm", x))
    return linear("mixins.chatglm-final.lm_head", norm("transformer.final_layernorm", x))
