"""Writes FP8 and MXFP4 checkpoints, and decodes their numbers from the formats' definitions, without torch's casts."""

import itertools
import math
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from families import CASES
from support import edit_json

#: It divides no size of the test models, so the last blocks are partial, and a rank's shard starts inside a block.
BLOCK = (10, 7)
_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(BLOCK)}
_WEIGHTS = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "observer": "minmax"}


def _compressed(**weights):
    group = {"targets": ["Linear"], "weights": _WEIGHTS | weights, "input_activations": {"dynamic": True}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


FP8_CONFIGS = {
    "blocks": _BLOCKS,
    "ue8m0 in fp32": _BLOCKS | {"scale_fmt": "ue8m0"},
    "ue8m0 in bytes": _BLOCKS | {"scale_fmt": "ue8m0"},
    "ue8m0": _BLOCKS | {"scale_fmt": "ue8m0"},
    "tensors": {"quant_method": "fp8", "activation_scheme": "static"},
    "channels": _compressed(strategy="channel"),
    "compressed blocks": _compressed(strategy="block", block_structure=list(BLOCK)),
}


def small_float(bits, exponent_bits, mantissa_bits):
    """The number that these bits stand for, with the sign on top."""
    mantissa, exponent = bits % 2**mantissa_bits / 2**mantissa_bits, (bits >> mantissa_bits) % 2**exponent_bits
    size = (mantissa + (exponent > 0)) * 2.0 ** (max(exponent, 1) - (2 ** (exponent_bits - 1) - 1))
    return -size if bits >> (exponent_bits + mantissa_bits) else size


def mxfp4_values(blocks, scales):
    """[experts, outputs, groups, 16] to [experts, inputs, outputs]."""
    values = []
    for group, scale in zip(blocks.view(-1, 16).tolist(), scales.flatten().tolist(), strict=True):
        values += [small_float(half, 2, 1) * 2.0 ** (scale - 127) for byte in group for half in (byte % 16, byte // 16)]
    return torch.tensor(values).view(*blocks.shape[:2], -1).transpose(1, 2).contiguous()


def _random_fp8(shape, scheme, generator):
    """Random codes, their scales as the file stores them, and the weight that they make."""
    block = {"tensors": shape, "channels": (1, shape[1])}.get(scheme, BLOCK)
    grid = [math.ceil(length / size) for length, size in zip(shape, block, strict=True)]
    bits = torch.randint(127, shape, generator=generator) + 128 * torch.randint(2, shape, generator=generator)
    exponents = torch.randint(115, 119, grid, generator=generator)
    stored = scales = 2.0 ** (exponents - 127)
    if "ue8m0" not in scheme:
        stored = scales = scales * (1 + torch.rand(grid, generator=generator))
    if scheme == "channels":
        stored = scales = scales.bfloat16()
    elif scheme == "tensors":
        stored = scales.reshape(())
    elif scheme in ("ue8m0", "ue8m0 in bytes"):
        stored = exponents.byte().view(torch.float8_e8m0fnu if scheme == "ue8m0" else torch.uint8)
    codes, factors = bits.tolist(), scales.tolist()
    places = itertools.product(*map(range, shape))
    values = [small_float(codes[i][j], 4, 3) * factors[i // block[0]][j // block[1]] for i, j in places]
    return bits.byte().view(torch.float8_e4m3fn), stored, torch.tensor(values).view(shape)


def fp8_copy(source, root, scheme):
    """Two copies of a checkpoint with the same new projections: one in FP8 beside bf16, and one in fp32."""
    generator, config = torch.Generator().manual_seed(0), FP8_CONFIGS[scheme]
    quantized = {key: tensor.bfloat16() for key, tensor in load_file(source / "model.safetensors").items()}
    plain = {key: tensor.float() for key, tensor in quantized.items()}
    for key, tensor in list(plain.items()):
        # One of Q, K and V stays in bf16, as a file may choose for any layer.
        if tensor.dim() == 2 and ".layers." in key and not key.endswith((".gate.weight", ".1.self_attn.k_proj.weight")):
            ending = "_scale_inv" if "weight_block_size" in config else "_scale"
            quantized[key], quantized[key + ending], plain[key] = _random_fp8(tensor.shape, scheme, generator)
            if scheme == "tensors":
                quantized[key.replace(".weight", ".input_scale")] = torch.tensor(0.5)
    return _write_both(source, root, quantized, plain, config)


def mxfp4_copy(root):
    """Two copies of a gpt-oss with the same experts: one in MXFP4 beside bf16, and one in fp32."""
    generator, source, case = torch.Generator().manual_seed(0), root / "source", CASES["gpt-oss"]
    # Three groups of inputs, so that two ranks part in the middle of one.
    replace(case, settings=case.settings | {"intermediate_size": 96}).build().save_pretrained(source)
    quantized = {key: tensor.bfloat16() for key, tensor in load_file(source / "model.safetensors").items()}
    plain = {key: tensor.float() for key, tensor in quantized.items()}
    for key in [key for key in plain if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = quantized.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(120, 125, blocks.shape[:-1], generator=generator).byte()
        quantized |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = mxfp4_values(blocks, scales)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return _write_both(source, root, quantized, plain, config)


def _write_both(source, root, quantized, plain, config):
    for name, tensors in (("quantized", quantized), ("plain", plain)):
        shutil.copytree(source, root / name)
        save_file(tensors, root / name / "model.safetensors", {"format": "pt"})
    edit_json(root / "quantized/config.json", quantization_config=config)
    return root / "quantized", root / "plain"
