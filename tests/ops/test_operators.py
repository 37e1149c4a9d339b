"""sat's operators equal plain torch whether or not the C kernel takes their tensors, and compiled code uses them."""

import pytest
import torch
import torch.nn.functional as F

from sat.kernels import linear, native, operators
from sat.kernels.attention import attention
from sat.mpu.groups import SINGLE_RANK
from sat.ops.quantized import QuantizedWeight, product
from support import close, python

needs_kernel = pytest.mark.skipif(not operators.IS_REGISTERED, reason="needs the C kernel and torch 2.10")
BITS = [None, 8, 4]


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def weight_of(bits, outputs, inputs, dtype=torch.float32, group_size=8):
    """The tensors that the operator takes for a weight, and that weight as floats."""
    weight = random(outputs, inputs, dtype=dtype) / inputs**0.5
    if bits is None:
        return [weight], weight
    quantized = QuantizedWeight(weight, bits, group_size, None, SINGLE_RANK, None)
    return [x for x in (quantized.codes, quantized.scales, quantized.offsets) if x is not None], quantized.dense()


def operators_in(function, *inputs, **options):
    """Compile `function`, check it against eager mode, and return how often each graph calls sat's operators."""
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, **options
    )
    for x in inputs:
        close(compiled(x), function(x), 2e-2 if torch.is_autocast_enabled("cpu") else 1e-3)
    return [graph.code.count("torch.ops.sat.") for graph in graphs]


@pytest.mark.skipif(native.EXTENSION is None or torch.__version__ < "2.10", reason="needs the C kernel and torch 2.10")
def test_the_kernel_is_registered_without_importing_the_compiler():
    program = (
        "import sys, sat.kernels.operators as o; print(o.IS_REGISTERED, {'torch._dynamo', 'sympy'} & {*sys.modules})"
    )
    assert python("-c", program).stdout.split() == ["True", "set()"]


@needs_kernel
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_operator_is_the_kernel(bits, dtype):
    stored, dense = weight_of(bits, 37, 136, dtype)
    for shape in ((136,), (1, 1, 136), (3, 5, 136)):
        x = random(*shape, dtype=dtype)
        result = torch.ops.sat.linear(x, *stored)
        with torch.no_grad():
            direct = native.quantized_linear(x, *[*stored, None][:3], None) if bits else native.linear(x, dense, None)
        assert torch.equal(result, direct)
        close(result, F.linear(x, dense), 1e-3 if dtype is torch.float32 else 5e-2)


@pytest.mark.parametrize("bits", BITS)
def test_torch_computes_what_the_kernel_declines(bits):
    stored, dense = weight_of(bits, 37, 136)
    for x in (random(300, 136), random(136, 3).T, random(0, 136), random(*[1] * 9, 136)):
        assert torch.equal(torch.ops.sat.linear(x, *stored), F.linear(x, dense))
    for dtype, inputs in ((torch.float64, 136), (torch.float32, 12)):
        (stored, dense), x = weight_of(bits, 37, inputs, dtype, group_size=6), random(2, inputs, dtype=dtype)
        close(torch.ops.sat.linear(x, *stored), F.linear(x, dense), 1e-3)
    with pytest.raises(RuntimeError):
        torch.ops.sat.linear(random(2, 13), *stored)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("rows", [2, pytest.param(300, marks=pytest.mark.slow)])
def test_the_operator_passes_torchs_checks(bits, rows):
    operator = getattr(torch.ops.sat.linear, f"int{bits}" if bits else "default")
    torch.library.opcheck(operator, (random(rows, 1, 136), *weight_of(bits, 37, 136)[0]))


@needs_kernel
@pytest.mark.parametrize("bits", BITS)
def test_compiled_code_calls_it_for_a_few_rows_without_gradients(bits):
    weight, bias = random(517, 520) / 20, random(517)
    if bits:
        weight = QuantizedWeight(weight, bits, 8, None, SINGLE_RANK, None)

    def layer(x):
        return (product if bits else linear)(x, weight, bias)

    few, many = random(3, 520), random(300, 520)
    assert operators_in(layer, few) == [0]
    with torch.no_grad():
        assert operators_in(layer, few, many, dynamic=False) == [1, 0]
        assert operators_in(layer, few, many, dynamic=True) == [1]


@needs_kernel
@torch.no_grad()
def test_autocast_transforms_and_exports_keep_torchs_matmul():
    weight, x = random(517, 520) / 20, random(3, 520)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return linear(x, weight)

    assert operators_in(lambda x: torch.func.jvp(lambda y: linear(y, weight), (x,), (x,))[1], x) == [0]
    assert operators_in(torch.vmap(Layer()), x) == [0]
    with torch.autocast("cpu"):
        assert operators_in(Layer(), x) == [0]
    assert "ops.sat" not in torch.export.export(Layer(), (x,)).graph_module.code


def attention_inputs(size, dtype=torch.float32, queries=1):
    """Six query heads over two key heads, with keys that are a slice of a longer buffer."""
    key, value = (random(3, 2, room, size, dtype=dtype)[:, :, :77] for room in (80, 81))
    return random(3, 6, queries, size, dtype=dtype), key, value, random(3, 1, 1, 77) > 0, 0.3


@pytest.mark.parametrize(("size", "queries"), [(48, 1), (20, 1), (48, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attend_equals_torchs_attention(size, queries, dtype):
    *tensors, scale = inputs = attention_inputs(size, dtype, queries)
    expected = F.scaled_dot_product_attention(*tensors, scale=scale, enable_gqa=True)
    close(torch.ops.sat.attend(*inputs), expected, 2e-5 if dtype is torch.float32 else 3e-2)


@needs_kernel
@torch.no_grad()
def test_compiled_attention_reads_no_hidden_key():
    query, key, value, mask, scale = inputs = attention_inputs(48)
    torch.library.opcheck(torch.ops.sat.attend.default, inputs)
    assert operators_in(lambda x: attention(x, key, value, mask, 0.0, False, scale), query) == [1]
    expected = torch.ops.sat.attend(*inputs)
    value.masked_fill_(~mask.mT, torch.nan)
    assert torch.equal(torch.ops.sat.attend(*inputs), expected)
