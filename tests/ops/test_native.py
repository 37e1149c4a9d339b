"""sat's C kernels against torch in fp64, with each instruction set that this CPU has."""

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

from sat.kernels import cpu, linear, native
from sat.model import Qwen3NextModel
from sat.ops import Fp32RMSNorm, OffsetRMSNorm, RMSNorm
from support import close, python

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


def rounds_to(actual, exact, dtype):
    """`actual` is `exact`, summed in fp32 and rounded to `dtype` once."""
    assert actual.dtype is dtype and actual.shape == exact.shape
    slack = 1e-5 * max(1, exact.abs().max()) + exact.abs() * torch.finfo(dtype).eps / 2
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
    close(make_fx(lambda x: linear(x, weight))(x)(other), F.linear(other, weight))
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
