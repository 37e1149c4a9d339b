"""sat's C kernels against torch in fp64, with each instruction set that this CPU has."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook

from sat.kernels import cpu, linear, native
from sat.model import Qwen3NextModel
from sat.ops import Fp32RMSNorm, OffsetRMSNorm, RMSNorm
from sat.ops.rotary import RotaryEmbedding
from support import close, differ, ids, python, tiny

COMPILER = shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0])
needs_kernel = pytest.mark.skipif(native.EXTENSION is None, reason="sat was installed without its C kernel")
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@pytest.fixture(autouse=True)
def _on_three_threads_without_gradients():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(params=native.EXTENSION.instruction_sets() if native.EXTENSION else [])
def instruction_set(request):
    native.EXTENSION.choose(request.param)
    yield
    native.EXTENSION.choose(native.EXTENSION.instruction_sets()[0])


def rounds_to(actual, exact, dtype, noise=1e-5):
    """`actual` is `exact`, summed in fp32 and rounded to `dtype` once."""
    assert actual.dtype is dtype and actual.shape == exact.shape
    slack = noise * max(1, exact.abs().max()) + exact.abs() * torch.finfo(dtype).eps / 2
    assert ((actual - exact).abs() <= slack).all()


@pytest.mark.skipif(sys.platform != "linux" or not COMPILER, reason="needs Linux and a C compiler")
def test_an_install_with_a_compiler_has_the_kernel():
    assert native.EXTENSION is not None, "Build it with: pip install --editable ."


@every_type
def test_linear_at_odd_sizes(instruction_set, dtype):
    draw = random.Random(0)
    sizes = [(draw.randint(1, 70), draw.randint(1, 140)) for _ in range(60)] + [(1, 1), (1003, 517), (3, 70_001)]
    for outputs, inputs in sizes:
        leading = draw.choice([(), (1,), (draw.randint(2, 19),), (2, 1, 3)])
        x, weight = torch.randn(*leading, inputs).to(dtype), torch.randn(outputs * inputs + 1).to(dtype)
        weight, bias = weight[1:].view(outputs, inputs), draw.choice([None, torch.randn(outputs).to(dtype)])
        exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        rounds_to(native.linear(x, weight, bias), exact, dtype)


@every_type
def test_each_row_by_its_own_matrix(instruction_set, dtype):
    draw = random.Random(1)
    for _ in range(30):
        count, outputs, inputs = draw.randint(1, 9), draw.randint(1, 200), draw.randint(1, 300)
        matrices = torch.randint(count, (draw.randint(1, 9 * count),))
        matrices = draw.choice([matrices, matrices.sort().values])
        x, weight = torch.randn(len(matrices), inputs).to(dtype), torch.randn(count, outputs, inputs).to(dtype)
        exact = torch.einsum("ri,roi->ro", x.double(), weight.double()[matrices])
        rounds_to(native.indexed_linear(x, weight.flatten(0, 1), count, matrices), exact, dtype)


def quantized_matrix(bits, outputs, inputs, block, dtype):
    """Random codes, scales and offsets at odd addresses, and the matrix that they stand for."""
    if bits == 8:
        codes = torch.randint(-128, 128, (outputs * inputs + 1,), dtype=torch.int8)[1:].view(outputs, inputs)
        scales = (torch.rand(outputs) / 64).to(dtype)
        return (codes, scales, None), codes.double() * scales.double()[:, None]
    codes = torch.randint(256, (outputs * inputs // 2 + 1,), dtype=torch.uint8)[1:].view(outputs, -1)
    scales, offsets = (torch.rand(outputs, inputs // block).mul(size).to(dtype) for size in (0.25, -2))
    values = torch.stack([codes % 16, codes // 16], -1).view(outputs, -1, block).double()
    return (codes, scales, offsets), (values * scales[..., None] + offsets[..., None]).flatten(1)


def in_16_bits(*shape, dtype):
    """Rows that rounding to 16 bits with one scale leaves as they are, if they are in fp32."""
    x = torch.randint(-32767, 32768, shape)
    x[..., -1] = 32767
    return (x / 32768).to(dtype)


@every_type
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_at_odd_sizes(instruction_set, dtype, bits):
    draw, noise = random.Random(2), 1e-5 if dtype is torch.float32 else 1e-4
    sizes = [(draw.randint(16, 70), draw.randint(1, 21), 8 * draw.randint(1, 19)) for _ in range(50)]
    for outputs, blocks, block in [*sizes, (1003, 9, 64), (3, 601, 32)]:
        inputs = blocks * block - (draw.randint(0, 7) if bits == 8 else 0)
        stored, weight = quantized_matrix(bits, outputs, inputs, block, dtype)
        x = in_16_bits(*draw.choice([(), (1,), (draw.randint(2, 19),), (2, 1, 3)]), inputs, dtype=dtype)
        bias = draw.choice([None, torch.randn(outputs).to(dtype)])
        exact = F.linear(x.double(), weight, None if bias is None else bias.double())
        rounds_to(native.quantized_linear(x, *stored, bias), exact, dtype, noise)

        count = next(count for count in (5, 3, 2, 1) if outputs % count == 0)
        x, matrices = in_16_bits(7, inputs, dtype=dtype), torch.randint(count, (7,))
        exact = torch.einsum("ri,roi->ro", x.double(), weight.unflatten(0, (count, -1))[matrices])
        rounds_to(native.indexed_linear(x, stored[0], count, matrices, *stored[1:]), exact, dtype, noise)


def test_the_largest_int8_products_do_not_overflow_their_sums(instruction_set):
    codes = torch.full((9, 70_001), -128, dtype=torch.int8)
    result = native.quantized_linear(-torch.ones(2, 70_001), codes, torch.ones(9), None, None)
    torch.testing.assert_close(result, torch.full((2, 9), 128 * 70_001.0))


@pytest.mark.parametrize("bits", [8, 4])
def test_each_row_is_rounded_by_its_own_scale_whatever_its_size(instruction_set, bits):
    stored, weight = quantized_matrix(bits, 301, 576, 64, torch.float32)
    x = torch.randn(7, 576) * torch.tensor([1, 1e-25, 1e25, 0, 1e-42, 1, 1])[:, None]
    x[5, 3], x[6, 575] = torch.nan, -torch.inf
    result, exact = native.quantized_linear(x, *stored, None), x.double() @ weight.T
    assert ((result - exact).norm(dim=1) / exact.norm(dim=1))[:3].max() < 1e-4
    assert result[3:5].abs().max() < 1e-30 and result[5:].isnan().all()
    torch.set_num_threads(1)
    assert torch.equal(torch.stack([native.quantized_linear(row, *stored, None) for row in x[:5]]), result[:5])


@needs_kernel
def test_quantized_tensors_that_do_not_fit_are_left_to_torch():
    x, bias = torch.randn(2, 32), torch.randn(16)
    (bytes_, row_scales, _), (codes, scales, offsets) = (quantized_matrix(b, 16, 32, 8, x.dtype)[0] for b in (8, 4))
    for stored in (
        (bytes_, row_scales[:15], None),
        (bytes_, row_scales.bfloat16(), None),
        (bytes_, row_scales, row_scales),
        (bytes_, None, None),
        (bytes_.view(torch.uint8), scales, offsets),
        (codes, scales, None),
        (codes, scales, offsets[:15]),
        (codes, scales[:15], offsets),
        (codes, scales.repeat(1, 2), offsets.repeat(1, 2)),
        (codes, scales[:, :3].clone(), offsets[:, :3].clone()),
        (bytes_.float(), row_scales, None),
    ):
        assert native.quantized_linear(x, *stored, bias) is None
    assert native.quantized_linear(x, codes[:3], scales[:3], offsets[:3], None) is None
    assert native.quantized_linear(x, codes, scales, offsets, bias) is not None


@every_type
def test_a_rows_bits_depend_neither_on_the_other_rows_nor_on_the_threads(instruction_set, dtype):
    x, weight = torch.randn(11, 333).to(dtype), torch.randn(901, 333).to(dtype)
    x[4, 7], x[5, 0], weight[13, 0] = torch.nan, torch.inf, torch.inf
    together = native.linear(x, weight, None)
    assert torch.equal(together.isfinite(), F.linear(x.double(), weight.double()).isfinite())
    with ThreadPoolExecutor(3) as pool:
        at_once = list(pool.map(torch.no_grad()(lambda row: native.linear(row, weight, None)), x))
    torch.set_num_threads(1)
    for rows in (at_once, [native.linear(row, weight, None) for row in x]):
        torch.testing.assert_close(torch.stack(rows), together, rtol=0, atol=0, equal_nan=True)


@needs_kernel
@every_type
@pytest.mark.parametrize("kind", [RMSNorm, Fp32RMSNorm, OffsetRMSNorm])
def test_a_norm_equals_its_plain_path(kind, dtype, monkeypatch):
    for width in (1, 7, 16, 100, 1027):
        norm, x = kind(width, eps=0.01).to(dtype), torch.randn(3, 2, width).to(dtype).transpose(0, 1)
        norm.weight.normal_()
        assert native.rms_norm(x, norm.weight, 0.01) is not None
        result = norm(x)
        with monkeypatch.context() as patch:
            patch.setattr(native, "EXTENSION", None)
            expected = norm(x)
        torch.testing.assert_close(result, expected)
        assert dtype is torch.float32 or (result == expected).float().mean() > 0.99


@needs_kernel
@every_type
def test_a_layer_norm_equals_torchs(dtype):
    for width in (1, 7, 16, 100, 1027):
        x = (torch.randn(3, width) + torch.tensor([[0], [3], [-20]])).to(dtype)
        gain, bias = torch.randn(2, width).to(dtype)
        for shift in (bias, None):
            exact = F.layer_norm(x.double(), (width,), gain.double(), shift if shift is None else shift.double(), 0.01)
            rounds_to(native.layer_norm(x, gain, shift, 0.01), exact, dtype)
    assert native.layer_norm(x, None, None, 0.01) is None and native.layer_norm(x, gain, bias[1:], 0.01) is None


@needs_kernel
def test_one_position_is_stored_where_it_fits():
    buffers, new = torch.randn(2, 3, 4, 6, 7), torch.randn(2, 3, 1, 4, 7).transpose(2, 3)
    expected = buffers.clone()
    expected[:, :, :, 5:] = new
    assert native.store_position(*buffers, *new, 5) and torch.equal(buffers, expected)
    for other, at in ((new, 6), (new, -1), (new[:, :2], 0), (new[..., :6], 0), (new.bfloat16(), 0), (expected, 0)):
        assert not native.store_position(*buffers, *other, at)
    assert torch.equal(buffers, expected)


@pytest.mark.parametrize("path", ["input_layernorm", "attention", "attention.dense", "mlp", "mlp.dense_h_to_4h"])
def test_what_torch_lets_users_do_to_a_module_takes_effect_without_gradients_too(path):
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    def assign_forward(module):
        module.forward = lambda *args, plain=module.forward, **kwargs: 2 * plain(*args, **kwargs)

    def subclass(module):
        call = {"__call__": lambda self, *args, **kwargs: 2 * torch.nn.Module.__call__(self, *args, **kwargs)}
        module.__class__ = type("Called", (type(module),), call)

    def parametrize(module):
        holder = next(inner for inner in module.modules() if hasattr(inner, "weight"))
        torch.nn.utils.parametrize.register_parametrization(holder, "weight", Doubled())

    for change in (
        lambda module: module.register_forward_hook(lambda _, args, output: 2 * output),
        lambda module: module.register_forward_pre_hook(lambda _, args: (args[0].flip(-1), *args[1:])),
        lambda module: register_module_forward_hook(lambda each, args, output: 2 * output if each is module else None),
        *(assign_forward, subclass, parametrize),
    ):
        model = tiny()
        before, handle = model(ids())[0], change(model.transformer.layers[0].get_submodule(path))
        with handle or contextlib.nullcontext():
            after = model(ids())[0]
            with torch.enable_grad():
                close(after, model(ids())[0], 1e-5)
        assert differ(after, before)


def test_a_patched_layer_norm_takes_effect_without_gradients_too(monkeypatch):
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda self, x: x * self.weight)
    model = tiny()
    without_gradients = model(ids())[0]
    with torch.enable_grad():
        close(without_gradients, model(ids())[0])


@needs_kernel
@every_type
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_positions_equal_their_plain_path(dtype, interleaved, monkeypatch):
    draw = random.Random(3)
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    for _ in range(30):
        batch, length, pairs = draw.randint(1, 3), draw.randint(1, 5), draw.randint(1, 40)
        rotary = RotaryEmbedding(2 * pairs, interleaved=interleaved, scaling=draw.choice([None, yarn]))
        fused = torch.randn(batch, length, 8, 2 * pairs + draw.choice([0, 0, 3])).to(dtype)
        query, key, _ = fused.transpose(1, 2).split([5, 2, 1], 1)
        positions = torch.randint(100_000, (draw.choice([1, batch]), length + 1))[:, 1:]
        assert native.rotate(query, key, positions, rotary.inv_freq, 1, interleaved) is not None
        results = rotary(query, key, positions)
        with monkeypatch.context() as patch:
            patch.setattr(native, "EXTENSION", None)
            expected = rotary(query, key, positions)
        torch.testing.assert_close(results, expected)


@every_type
def test_one_tokens_attention_at_odd_sizes(instruction_set, dtype):
    draw = random.Random(4)
    for _ in range(60):
        batch, groups, heads = draw.randint(1, 3), draw.randint(1, 3), draw.choice([1, 2, 3, 7, 12])
        keys, size, value_size = draw.randint(1, 300), 16 * draw.randint(1, 9), 16 * draw.choice([1, 4, 5, 32])
        query = (torch.randn(batch, 1, groups * heads, size) * draw.choice([1, 30])).to(dtype).transpose(1, 2)
        key, value = (torch.randn(batch, groups, keys + 3, n).to(dtype)[:, :, 2:-1] for n in (size, value_size))
        mask = draw.choice([None, torch.rand(draw.choice([1, batch]), 1, 1, keys) < draw.choice([0.05, 0.9])])
        exact = F.scaled_dot_product_attention(
            *(x.double() for x in (query, key, value)), mask, scale=0.2, enable_gqa=True
        )
        rounds_to(native.attend(query, key, value, mask, 0.2), exact, dtype, 5e-5)


def test_attention_passes_on_a_nan_unless_its_key_is_hidden(instruction_set):
    query, (key, value) = torch.randn(3, 1, 1, 16), torch.randn(2, 3, 1, 70, 16)
    key[0, 0, 66, 0] = value[1, 0, 66, 5] = torch.nan
    assert native.attend(query, key, value, None, 1).isnan().flatten(1).sum(1).tolist() == [16, 1, 0]
    assert native.attend(query, key, value, (torch.arange(70) != 66).view(1, 1, 1, -1), 1).isfinite().all()


@needs_kernel
def test_heads_that_do_not_fit_are_left_to_torch():
    query, key, mask = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 5, 16), torch.ones(2, 1, 1, 5, dtype=torch.bool)
    assert native.attend(query, key, key, mask, 1) is not None
    wide = torch.randn(2, 2, 5, 1024)
    for other in (key[:1], key[:, :1], key[:, :, :4], key[..., :8], wide, wide[..., ::64], key.bfloat16(), key[0]):
        assert native.attend(query, other, key, mask, 1) is None and native.attend(query, key, other, mask, 1) is None
    for other in (mask[..., :4], mask[0], mask.float(), mask.repeat(2, 1, 1, 1), mask.expand(2, 4, 1, 5)):
        assert native.attend(query, key, key, other, 1) is None
    for other in (query[:, :3], query.repeat(1, 1, 2, 1), query.double()):
        assert native.attend(other, key, key, None, 1) is None
    positions, frequencies = torch.zeros(2, 5, dtype=torch.long), torch.rand(8)
    assert native.rotate(key, key, positions, frequencies, 1, False) is not None
    for other in (positions[0], positions[:, :4], positions.repeat(2, 1), positions.float()):
        assert native.rotate(key, key, other, frequencies, 1, False) is None
    for other in (key[:1], key[:, :0], key[:, :, :4], key[..., :8]):
        assert native.rotate(key, other, positions, frequencies, 1, False) is None


@needs_kernel
def test_tensors_that_do_not_fit_are_left_to_torch():
    class Subclass(torch.Tensor):
        pass

    x, weight, bias, freed = torch.randn(2, 8), torch.randn(8, 8), torch.randn(8), torch.randn(8, 8)
    freed.untyped_storage().resize_(0)
    assert native.linear(x, weight, bias) is not None
    others = (weight.T, weight[:, :4].clone(), weight.bfloat16(), weight.double(), weight[None], weight[:0], freed)
    for other in (*others, weight.to("meta"), weight.to_sparse(), weight.as_subclass(Subclass), weight.tolist()):
        assert native.linear(x, other, None) is None
    for other in (bias[:7], bias.bfloat16(), bias[None], weight[:, 0], 1.0):
        assert native.linear(x, weight, other) is None and native.rms_norm(x, other, 0.1) is None
    assert native.linear(x[:0], weight, None) is None and native.linear(x.long(), weight.long(), None) is None
    assert native.indexed_linear(x, weight, 2, torch.tensor([1, 0])) is not None
    for count, matrices in ((2, [0, 2]), (2, [-1, 0]), (2, [0]), (2, [0.0, 1.0]), (3, [0, 1])):
        assert native.indexed_linear(x, weight, count, torch.tensor(matrices)) is None


@needs_kernel
def test_torch_does_the_work_wherever_it_must_see_it(monkeypatch):
    x, other, weight = torch.randn(2, 512), torch.randn(2, 512), torch.randn(512, 512) / 20
    assert torch.equal(linear(x, weight), native.linear(x, weight, None))
    for pre_dispatch in (False, True):
        close(make_fx(lambda x: linear(x, weight), pre_dispatch=pre_dispatch)(x)(other), F.linear(other, weight))
    close(torch.func.jvp(lambda x: linear(x, weight), (x,), (other,))[1], F.linear(other, weight))
    with torch.autocast("cpu"):
        assert linear(x, weight).dtype is torch.bfloat16
    with torch.enable_grad():
        assert linear(x.requires_grad_(), weight).requires_grad
    monkeypatch.setattr(cpu, "RULES", cpu.Rules(enabled=False))
    assert native.linear(x, weight, None) is None


@needs_kernel
def test_a_model_generates_the_same_without_the_kernel_and_says_which_runs(monkeypatch):
    sizes = {"num_layers": 4, "hidden_size": 512, "num_attention_heads": 4, "vocab_size": 600}
    model = Qwen3NextModel(sizes, num_experts=6, num_experts_per_token=2, expert_hidden_size=24).eval()
    prompts = torch.randint(600, (3, 4))

    def results():
        return model(prompts)[0], [model.generate(rows, max_new_tokens=5) for rows in (prompts, prompts[:1])]

    with_kernel = results()
    assert "sat's C kernel" in model.explain()
    monkeypatch.setattr(native, "EXTENSION", None)
    close(with_kernel, results(), 1e-4)
    assert "no C kernel" in model.explain()


@pytest.mark.slow
@needs_kernel
def test_these_tests_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path, monkeypatch):
    runtime = COMPILER and subprocess.getoutput(f"{COMPILER} -print-file-name=libasan.so")
    if not runtime or not os.path.isabs(runtime):
        pytest.skip("needs GCC's libasan")
    sources, built = (Path(native.__file__).parent / "csrc").glob("*.c"), tmp_path / "_native.abi3.so"
    flags = ["-shared", "-fPIC", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([COMPILER, *flags, "-I", sysconfig.get_path("include"), *sources, "-o", built], check=True)
    # The C++ library comes too, or the sanitizer stops at the first exception that torch throws.
    monkeypatch.setenv("LD_PRELOAD", f"{runtime} libstdc++.so.6")
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    script = f"""
import sys, pytest
sys.path.insert(0, {str(tmp_path)!r})
sys.modules["sat.kernels._native"] = __import__("_native")
sys.exit(pytest.main([{__file__!r}, "-m", "not slow", "-p", "no:cacheprovider", "-s"]))
"""
    summary = python("-c", script).stdout.splitlines()[-1]
    assert "passed" in summary and "failed" not in summary and "skipped" not in summary
