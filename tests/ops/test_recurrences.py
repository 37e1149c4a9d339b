"""The gated delta rule and the causal convolution, each against its definition written out position by position."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sat.errors import InputError
from sat.ops import causal_conv, chunked_delta_rule, delta_rule_step
from support import Operations, close


def delta_inputs(length, dtype=torch.float64, decay=0.2, key_heads=2):
    """Query, key, value, log_decay, beta and state, for 2 rows and 4 heads."""
    torch.manual_seed(length)
    query, key = F.normalize(torch.randn(2, 2, length, key_heads, 5), dim=-1)
    value, state = torch.randn(2, length, 4, 3), torch.randn(2, 4, 5, 3)
    log_decay, beta = -decay * torch.rand(2, length, 4), torch.rand(2, length, 4)
    return [x.to(dtype) for x in (query, key, value, log_decay, beta, state)]


def written_out(query, key, value, log_decay, beta, state):
    """The form in the paper: S = decay * (I - beta k k') S + beta k v'."""
    key_head, outputs = torch.arange(4) // (4 // key.size(2)), []
    for t in range(value.size(1)):
        q, k, v = query[:, t, key_head, :, None], key[:, t, key_head, :, None], value[:, t, :, :, None]
        decay, b = log_decay[:, t, :, None, None].exp(), beta[:, t, :, None, None]
        state = decay * (torch.eye(5) - b * k @ k.mT) @ state + b * k @ v.mT
        outputs.append((state.mT @ q)[..., 0])
    return torch.stack(outputs, 1), state


def step_by_step(*inputs):
    *sequences, state = inputs
    outputs = []
    for position in zip(*(x.split(1, 1) for x in sequences), strict=True):
        output, state = delta_rule_step(*position, state)
        outputs.append(output)
    return torch.cat(outputs, 1), state


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    return [*results, *torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)]


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 128, 131])
@pytest.mark.parametrize("form", [chunked_delta_rule, step_by_step])
def test_the_delta_rule_equals_the_recurrence_in_values_and_gradients(form, length):
    inputs = delta_inputs(length, key_heads=2 + 2 * (length % 2))
    expected, before = with_gradients(written_out, inputs), [x.clone() for x in inputs]
    close(with_gradients(form, inputs), expected, 1e-10)
    close(list(form(*inputs)), expected[:2], 1e-10)
    close(inputs, before, 0)


def test_a_step_in_place_gives_the_same_and_reuses_the_state():
    inputs = delta_inputs(1)
    expected, found = written_out(*inputs), delta_rule_step(*inputs, in_place=True)
    close(found, expected, 1e-10)
    assert found[1].data_ptr() == inputs[-1].data_ptr()


@pytest.mark.parametrize("chunk_size", [1, 3, 8, 100])
def test_neither_the_chunk_size_nor_a_break_between_calls_matters(chunk_size):
    *sequences, state = delta_inputs(21)
    first, middle = chunked_delta_rule(*(x[:, :10] for x in sequences), chunk_size=chunk_size)
    second, last = chunked_delta_rule(*(x[:, 10:] for x in sequences), middle, chunk_size)
    close((torch.cat([first, second], 1), last), written_out(*sequences, 0 * state), 1e-10)


@pytest.mark.parametrize("strong", [-30.0, -1e4, -1e30, -torch.inf])
@pytest.mark.parametrize("form", [chunked_delta_rule, step_by_step])
def test_weak_decay_stays_exact_after_strong_decay(form, strong):
    inputs = delta_inputs(70)
    inputs[3][0, [0, 5, 63, 64]] = inputs[3][1, :, 0] = strong
    found = with_gradients(form, [x.float() for x in inputs])
    close([x.double() for x in found], with_gradients(written_out, inputs), 2e-5)


def test_a_key_that_repeats_without_decay_does_not_blow_up():
    query, key, value, log_decay, beta, state = delta_inputs(200)
    inputs = [query, key[:, :1].expand_as(key), value, 0 * log_decay, 1 - 0.01 * beta, state]
    found = with_gradients(chunked_delta_rule, [x.float() for x in inputs])
    close([x.double() for x in found], with_gradients(written_out, inputs), 2e-4)


@pytest.mark.parametrize("form", [chunked_delta_rule, step_by_step])
def test_bf16_is_rounded_only_at_the_end_also_under_autocast(form):
    inputs = delta_inputs(200, torch.bfloat16, decay=0.01)
    expected = with_gradients(written_out, [x.double() for x in inputs])
    with torch.autocast("cpu", torch.bfloat16):
        output, state = form(*inputs)
    assert (output.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    close(state.double(), expected[1])
    torch.testing.assert_close(output.double(), expected[0], rtol=2**-8, atol=2e-5)
    for gradient, exact in zip(with_gradients(form, inputs)[2:], expected[2:], strict=True):
        assert (gradient - exact).norm() < 0.02 * exact.norm()


def test_strong_decay_sends_no_denormal_number_into_a_matmul():
    with Operations() as operations:
        chunked_delta_rule(*delta_inputs(130, torch.float32, decay=20))
    factors = [x for name, _, arguments in operations.seen if "bmm" in name for x in arguments]
    assert factors and not any(((x != 0) & (x.abs() < torch.finfo().tiny)).any() for x in factors)


def test_the_memory_of_the_chunked_form_is_linear_in_the_length():
    def elements(length):
        inputs = delta_inputs(length)
        with Operations() as operations:
            with_gradients(chunked_delta_rule, inputs)
        return sum(shape.numel() for _, shapes, _ in operations.seen for shape in shapes)

    assert elements(1024) < 4.1 * elements(256)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_compiled_graph_serves_every_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(chunked_delta_rule, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (9, 64, 131):
            inputs = delta_inputs(length)
            close(with_gradients(compiled, inputs), with_gradients(written_out, inputs), 1e-10)


def test_shapes_that_would_broadcast_are_refused():
    query, key, value, log_decay, beta, state = delta_inputs(4)
    with pytest.raises(InputError, match=r"beta \[2, 4, 1\].*\[batch, length, heads\]"):
        chunked_delta_rule(query, key, value, log_decay, beta[..., :1], state)
    with pytest.raises(InputError, match="one position, but got 4"):
        delta_rule_step(query, key, value, log_decay, beta)
    with pytest.raises(InputError, match="chunk_size"):
        chunked_delta_rule(query, key, value, log_decay, beta, chunk_size=0)
    with pytest.raises(InputError, match=r"\[channels, 1, kernel size\]"):
        causal_conv(torch.zeros(2, 4, 3), torch.zeros(3, 2))
    with pytest.raises(InputError, match=r"4 positions, but real_tokens has shape \[2, 3\]"):
        causal_conv(torch.zeros(2, 4, 3), torch.zeros(3, 1, 2), real_tokens=torch.ones(2, 3, dtype=torch.bool))
    with pytest.raises(InputError, match=r"history of \[2, 1, 3\]"):
        causal_conv(torch.zeros(2, 4, 3), torch.zeros(3, 1, 2), history=torch.zeros(2, 2, 3))


def test_a_convolutions_gradient_has_the_strides_of_its_weight():
    """Otherwise DistributedDataParallel prints a warning, and copies the gradient at each step."""
    weight = torch.nn.Parameter(torch.randn(6, 1, 4))
    causal_conv(torch.randn(2, 5, 6), weight)[0].square().sum().backward()
    assert weight.grad.stride() == weight.stride()


def conv_written_out(x, weight, bias, history, real, documents):
    """Return the outputs at the real tokens, and the history."""
    outputs, histories = [], []
    for row, seen in enumerate(history):
        document = None
        for t in real[row].nonzero()[:, 0]:
            if document not in (None, documents[row, t]):
                seen = 0 * seen
            document, window = documents[row, t], torch.cat([seen, x[row, t, None]])
            outputs.append((window * weight[:, 0].T).sum(0) + bias)
            seen = window[1:]
        histories.append(seen)
    return torch.stack(outputs), torch.stack(histories)


@pytest.mark.parametrize(("kernel_size", "length"), [(1, 1), (1, 5), (2, 9), (4, 1), (4, 2), (4, 12)])
def test_the_convolution_skips_padding_and_starts_again_at_each_document(kernel_size, length):
    torch.manual_seed(0)
    shapes = [(6, length, 5), (5, 1, kernel_size), (5,), (6, kernel_size - 1, 5)]
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    for is_padded, is_packed in itertools.product([False, True], repeat=2):
        real = torch.rand(6, length) < (0.7 if is_padded else 2)
        real[0], real[1] = True, not is_padded
        documents = (torch.rand(6, length) < 0.3 * is_packed).cumsum(1)
        marks = {"real_tokens": real if is_padded else None, "document_ids": documents if is_packed else None}

        def ours(*inputs, real=real, marks=marks):
            output, history = causal_conv(*inputs, **marks)
            return output[real], history

        def expected(*inputs, real=real, documents=documents):
            return conv_written_out(*inputs, real, documents)

        close(with_gradients(ours, inputs), with_gradients(expected, inputs), 1e-10)
