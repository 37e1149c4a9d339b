"""FP8 and MXFP4 files, against weights that are decoded here from their bits, one number at a time."""

import json
import math
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantized_files import BLOCK, FP8_CONFIGS, fp8_copy, mxfp4_copy, mxfp4_values
from sat import AutoModel
from sat.checkpoint import tensor_files
from sat.checkpoint.dequantize import Quantization
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.cli import split_main
from sat.errors import CheckpointError
from sat.model.mixins import LoraMixin
from support import close, edit_json, ids, same_weights


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


@pytest.mark.parametrize("scheme", FP8_CONFIGS)
def test_fp8_weights_load_exactly(scheme, published, tmp_path):
    quantized, plain = fp8_copy(published("llama"), tmp_path, scheme)
    same_weights(load(quantized), load(plain))
    same_weights(load(quantized, dtype="auto"), load(plain, dtype=torch.bfloat16))


def test_a_split_and_an_export_hold_plain_weights(published, tmp_path):
    import transformers

    quantized, plain = fp8_copy(published("mixtral"), tmp_path, "blocks")
    assert not split_main([str(quantized), str(tmp_path / "two"), "--mp", "2"])
    same_weights(load(tmp_path / "two", dtype="auto"), load(plain, dtype=torch.bfloat16))
    assert not split_main(
        [str(quantized), str(tmp_path / "converted"), "--mp", "1", "--format", "hf", "--dtype", "fp32"]
    )
    load(quantized).save_pretrained(tmp_path / "saved", "hf")
    for folder in (tmp_path / "converted", tmp_path / "saved"):
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        close(load_file(folder / "model.safetensors"), load_file(plain / "model.safetensors"), 0)
    close(transformers.AutoModelForCausalLM.from_pretrained(folder)(ids()).logits, load(plain)(ids())[0], 1e-4)


def test_mxfp4_weights_load_and_split_exactly(tmp_path):
    import transformers

    quantized, plain = mxfp4_copy(tmp_path)
    model = load(quantized)
    same_weights(model, load(plain))
    close(model(ids())[0], transformers.GptOssForCausalLM.from_pretrained(plain)(ids()).logits, 1e-4)
    assert not split_main([str(quantized), str(tmp_path / "two"), "--mp", "2"])
    same_weights(load(tmp_path / "two", dtype="auto"), load(plain, dtype=torch.bfloat16))
    model.save_pretrained(tmp_path / "export", "hf")
    assert "quantization_config" not in json.loads((tmp_path / "export/config.json").read_text())
    close(load_file(tmp_path / "export/model.safetensors"), load_file(plain / "model.safetensors"), 0)


def test_a_files_header_is_parsed_once_however_many_tensors_are_read(published, monkeypatch):
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda *arguments: opened.append(1) or safe_open(*arguments))
    load(published("mixtral"))
    assert len(opened) == 1


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_an_adapter_does_not_take_the_widened_weights_for_changes(published, tmp_path, dtype):
    model = load(fp8_copy(published("llama"), tmp_path, "blocks")[0], dtype=dtype)
    model.add_mixin("lora", LoraMixin(r=2))
    model.save_mixin("lora", tmp_path / "adapter", "peft")
    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))


def random_box(shape, chance):
    return tuple(slice(*sorted(chance.sample(range(size + 1), 2))) for size in shape)


def recorded(tensor, reads):
    return LazyTensor(tuple(tensor.shape), tensor.dtype, lambda box: reads.append(tensor[box].numel()) or tensor[box])


def test_any_part_of_stacked_fp8_experts_reads_only_its_own_codes():
    codes, scales, reads = torch.randn(3, 11, 13).to(torch.float8_e4m3fn), torch.rand(3, 3, 3), []
    stored = {"experts": recorded(codes, reads), "experts_scale_inv": LazyTensor.of(scales)}
    (widened,) = Quantization("fp8", (4, 5)).widened(stored, torch.float32).values()
    expected = codes.float() * torch.kron(scales, torch.ones(1, 4, 5))[:, :11, :13]
    assert not reads
    for seed in range(30):
        box = random_box(codes.shape, random.Random(seed))
        assert torch.equal(widened.fetch(box), expected[box]) and reads[-1] == expected[box].numel()


def test_any_part_of_mxfp4_experts_equals_its_bits_and_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = (
        torch.randint(256, (3, 6, 4, 16), dtype=torch.uint8),
        torch.randint(110, 135, (3, 6, 4), dtype=torch.uint8),
    )
    reads = []
    stored = {"proj_blocks": recorded(blocks, reads), "proj_scales": LazyTensor.of(scales)}
    widened, expected = Quantization("mxfp4").widened(stored, None)["proj"], mxfp4_values(blocks, scales).bfloat16()
    assert not reads and torch.equal(expected, convert_moe_packed_tensors(blocks, scales))
    for seed in range(30):
        box = random_box(expected.shape, random.Random(seed))
        assert torch.equal(widened.fetch(box), expected[box])
        assert reads[-1] <= math.prod(expected[box].shape[::2]) * (expected[box].size(1) + 62) / 2


CHANNELS = FP8_CONFIGS["channels"]


def with_weights(**changes):
    return CHANNELS | {
        "config_groups": {"group_0": {"weights": CHANNELS["config_groups"]["group_0"]["weights"] | changes}}
    }


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method='gptq'"),
        ({"quant_method": ["awq"]}, "quant_method="),
        ({"load_in_8bit": True}, "quantization_config={'load_in_8bit'"),
        ("fp8", "quantization_config='fp8'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size="),
        ({"quant_method": "mxfp4", "rotation": "hadamard"}, "rotation='hadamard'"),
        (CHANNELS | {"format": "pack-quantized"}, "format='pack-quantized'"),
        (CHANNELS | {"transform_config": {"config_groups": {}}}, "transform_config="),
        (CHANNELS | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme="),
        (with_weights(type="int"), "group_0.weights.type='int'"),
        (with_weights(symmetric=False), "symmetric=False"),
        (with_weights(strategy="group"), "strategy='group'"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(option, message, published, tmp_path):
    folder = shutil.copytree(published("llama"), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=option)
    with pytest.raises(CheckpointError, match=f"config.json sets .*{message}"):
        load(folder)


def test_scales_that_are_missing_or_do_not_fit_are_refused(published, tmp_path):
    folder, _ = fp8_copy(published("llama"), tmp_path, "blocks")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, BLOCK[1]]})
    with pytest.raises(CheckpointError, match=r"Cannot read model.layers.0.*scales should be \[1, "):
        load(folder)
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match="weight_scale_inv"):
        load(folder, strict=False)
    edit_json(folder / "config.json", quantization_config=FP8_CONFIGS["blocks"])
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj\.weight .* lack its scales"):
        load(folder, strict=False)
