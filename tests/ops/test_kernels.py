"""Each special kernel against torch's plain one, under the rules of several CPUs, whichever this one is."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from sat import BaseMixin, non_conflict
from sat.errors import ConfigError
from sat.kernels import attention, blocked_attention, linear, matmul
from sat.kernels import cpu as cpu_rules
from sat.model import GPT2Model, LLaMAModel
from sat.model.mixins import LoraMixin, RecomputeMixin
from sat.mpu import checkpoint
from sat.mpu.groups import SINGLE_RANK
from sat.ops import log_probs
from sat.torch_private import HAS_ONEDNN
from support import Operations, close, gradients, ids, plain_loss, randomize, tiny_args

AVX512 = {"avx2": True, "avx512_bw": True, "avx512_vl": True, "avx512_dq": True}
CPUS = {
    "skylake": AVX512 | {"cpu_name": "Intel Xeon"},
    "zen2": {"avx2": True, "cpu_name": "AMD EPYC"},
    "zen4": AVX512 | {"avx512_bf16": True, "cpu_name": "AMD EPYC"},
    "arm": {"cpu_name": "Neoverse"},
}
PLAIN = cpu_rules.Rules(enabled=False)
WIDE = {"hidden_size": 512, "num_layers": 1, "inner_hidden_size": 512, "vocab_size": 600, "max_sequence_length": 70}


def use(monkeypatch, cpu):
    monkeypatch.setattr(cpu_rules, "RULES", cpu_rules.rules_for(CPUS[cpu], "auto", HAS_ONEDNN))


def near(actual, expected, tolerance):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert (actual.float() - expected.float()).abs().max() <= tolerance * expected.abs().max()


def wide_model(cls=GPT2Model, **settings):
    model = randomize(cls(tiny_args(**WIDE | settings)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.2 if parameter.dim() == 2 else 1)
    return model


def test_the_rules_follow_the_cpu_and_the_switch():
    rules = {name: cpu_rules.rules_for(cpu, "auto", True) for name, cpu in CPUS.items()}
    assert [name for name in rules if rules[name].uses_onednn(torch.float32, 1)] == ["zen2", "zen4"]
    assert [name for name in rules if rules[name].uses_onednn(torch.float32, 16)] == ["skylake", "zen2", "zen4"]
    assert [name for name in rules if rules[name].onednn_gradients] == ["zen4"]
    assert [name for name in rules if torch.bfloat16 in rules[name].emulated] == ["skylake", "zen2"]
    assert not cpu_rules.rules_for(CPUS["zen4"], "auto", False).uses_onednn(torch.float32, 16)
    assert cpu_rules.rules_for(CPUS["zen4"], "torch", True) == PLAIN
    for choice, has_onednn in (("mkl", True), ("onednn", False)):
        with pytest.raises(ConfigError, match="SAT_MATMUL"):
            cpu_rules.rules_for(CPUS["zen4"], choice, has_onednn)


@pytest.mark.parametrize(
    ("cpu", "cpuinfo"),
    [
        ("skylake", "model name\t: Intel(R) Xeon(R)\nflags\t\t: fpu avx2 avx512f avx512dq avx512bw avx512vl"),
        ("zen2", "model name\t: AMD EPYC 7R32\nflags\t\t: fpu avx avx2"),
        ("zen4", "model name\t: AMD EPYC\nflags\t\t: avx2 avx512dq avx512bw avx512vl avx512_bf16"),
        ("arm", "Features\t: fp asimd bf16\nCPU part\t: 0xd40"),
    ],
    ids=lambda value: value if value in CPUS else "",
)
def test_linux_describes_a_cpu_as_torch_does(cpu, cpuinfo):
    described = cpu_rules.capabilities_from_cpuinfo(f"processor\t: 0\n{cpuinfo}\n\nprocessor\t: 1\n{cpuinfo}\n")
    assert cpu_rules.rules_for(described, "auto", True) == cpu_rules.rules_for(CPUS[cpu], "auto", True)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_a_torch_that_cannot_describe_the_cpu_gets_the_same_rules(monkeypatch):
    expected = cpu_rules.rules_for(cpu_rules.cpu_capabilities(), "auto", True)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert cpu_rules.rules_for(cpu_rules.cpu_capabilities(), "auto", True) == expected


@pytest.mark.parametrize("cpu", CPUS)
def test_linear_and_its_gradients_equal_torchs_for_any_rows_and_strides(monkeypatch, cpu):
    use(monkeypatch, cpu)
    monkeypatch.setattr(matmul, "_SLICE", 100_000)
    draw = random.Random(0)
    torch.manual_seed(0)
    for rows in (0, 1, 2, 3, 5, 8, 17, 60, 128, 135, 160):
        for dtype, tolerance in ((torch.float32, 2e-6), (draw.choice([torch.bfloat16] * 3 + [torch.float16]), 2e-2)):
            weight, bias = torch.randn(520, 512).to(dtype), draw.choice([None, torch.randn(520).to(dtype)])
            whole = torch.randn(512, rows, 2).to(dtype)
            x = draw.choice([whole[..., 0].T, whole.permute(1, 2, 0)[:, -1:], whole[:, :1, 0].T.expand(rows, -1)])
            tensors = [t.requires_grad_(draw.random() < 0.8) for t in (x, weight, bias) if t is not None]
            exact = [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]
            with torch.no_grad():
                quiet = linear(*tensors)
            result, expected = linear(*tensors), F.linear(*exact)
            assert quiet.shape == result.shape == expected.shape and quiet.is_contiguous()
            if rows:
                near(quiet, expected.to(dtype), tolerance)
                near(result, expected.to(dtype), tolerance)
            if rows and expected.requires_grad:
                upstream = torch.randn(result.shape).to(dtype)
                result.mul_(2).backward(upstream)  # hooks edit results in place
                (expected * 2).backward(upstream.double())
                for ours, theirs in zip(tensors, exact, strict=True):
                    if theirs.requires_grad:
                        near(ours.grad, theirs.grad.to(dtype), tolerance)


@pytest.mark.skipif(not HAS_ONEDNN, reason="this build of torch has no oneDNN")
def test_the_chosen_kernels_run_see_new_weights_and_obey_the_switch(monkeypatch):
    weight, x = torch.nn.Parameter(torch.randn(600, 512)), torch.randn(128, 512, requires_grad=True)
    use(monkeypatch, "zen4")
    for _ in range(2):
        weight.data.mul_(-1)  # no version counter sees this
        with Operations() as operations:
            (result := linear(x, weight)).sum().backward()
        near(result, F.linear(x, weight), 2e-6)
        for kernel in ("_linear_pointwise", "convolution_backward", "linear_backward_weights"):
            assert operations.count(kernel) == 1
        with torch.no_grad():
            near(linear(x[:3], weight), result[:3].detach(), 2e-6)
    assert "oneDNN for gradients" in wide_model().explain()
    monkeypatch.setattr(cpu_rules, "RULES", PLAIN)
    with Operations() as operations:
        linear(x, weight).sum().backward()
    assert operations.count("_linear_pointwise") + operations.count("convolution") == 0
    assert "linear layers: torch\n" in wide_model().explain() + "\n"


def test_a_row_of_bf16_flips_no_switch_of_the_process(monkeypatch):
    use(monkeypatch, "zen4")
    monkeypatch.delattr(torch._C, "_set_mkldnn_enabled")
    x, weight = torch.randn(1, 512).bfloat16(), torch.randn(600, 512).bfloat16()
    near(linear(x, weight), F.linear(x.double(), weight.double()).bfloat16(), 1e-2)


@pytest.mark.parametrize("cpu", ["skylake", "zen4"])
def test_second_derivatives_and_transforms_still_work(monkeypatch, cpu):
    use(monkeypatch, cpu)
    x, weight = torch.randn(128, 512, requires_grad=True), (torch.randn(512, 512) / 20).requires_grad_()
    results = []
    for product in (lambda x, w: matmul.activated_linear(F.gelu, (x,), w, None), lambda x, w: F.linear(F.gelu(x), w)):
        first = torch.autograd.grad(product(x, weight).square().sum(), (x, weight), create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), (x, weight))
        results.append([*second, torch.func.grad(lambda w, f=product: f(x, w).square().sum())(weight)])
    for ours, theirs in zip(*results, strict=True):
        near(ours, theirs, 2e-5)


def saved_for_backward(loss):
    """The tensors that the graph holds. Asking through `saved_tensors_hooks` would change which those are."""
    nodes, saved = [loss.grad_fn], []
    for node in nodes:
        nodes += {earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in nodes}
        saved += getattr(node, "saved_tensors", ())
        saved += [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
    return [x for x in saved if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("cls", [GPT2Model, LLaMAModel])
def test_an_mlp_keeps_its_activation_only_if_a_hook_may_edit_it(monkeypatch, cls):
    use(monkeypatch, "skylake")
    model, tokens = wide_model(cls, inner_hidden_size=520), ids(2, 70, 600)

    def step():
        loss = model.loss(tokens)
        return len({x.data_ptr() for x in saved_for_backward(loss) if x.shape == (2, 70, 520)}), gradients(model, loss)

    def halve(_, inputs):
        inputs[0].data.mul_(0.5)  # no version counter sees this

    kept, _ = step()
    model.transformer.layers[0].mlp.dense_4h_to_h.register_forward_pre_hook(halve)
    kept_for_hook, found = step()
    assert kept_for_hook == kept + 1
    monkeypatch.setattr(cpu_rules, "RULES", PLAIN)
    for name, expected in step()[1].items():
        near(found[name], expected, 5e-5)


@pytest.mark.parametrize("path", ["transformer.layers.0.mlp.dense_4h_to_h", "mixins.lm.lm_head"])
@pytest.mark.parametrize("kind", ["hook", "pre_hook"])
def test_a_backward_hook_runs_on_a_layer_whose_weight_a_shortcut_would_use(path, kind):
    model, calls = LLaMAModel(tiny_args()), []
    getattr(model.get_submodule(path), f"register_full_backward_{kind}")(lambda *_: calls.append(path))
    model.loss(ids()).backward()
    assert calls


@pytest.mark.parametrize("cls", [GPT2Model, LLaMAModel])
def test_a_watcher_may_leave_before_a_recomputed_backward(monkeypatch, cls):
    use(monkeypatch, "skylake")
    model, tokens = wide_model(cls, checkpoint_activations=True), ids(2, 70, 600)
    with model.transformer.layers[0].mlp.dense_4h_to_h.register_forward_hook(lambda *_: None):
        loss = model.loss(tokens)
    close(gradients(model, loss), gradients(model, model.loss(tokens)), 0)


def test_a_hook_may_recompute_what_reads_a_norm(monkeypatch):
    class Again(BaseMixin):
        @non_conflict
        def mlp_forward(self, hidden_states, old_impl, **kw_args):
            return checkpoint(lambda x: old_impl(x, **kw_args), hidden_states)

    use(monkeypatch, "skylake")
    model, tokens = wide_model(), ids(2, 70, 600)
    expected = gradients(model, model.loss(tokens))
    model.add_mixin("again", Again())
    close(gradients(model, model.loss(tokens)), expected)


def test_a_batch_of_gradients_goes_back_at_once(monkeypatch):
    use(monkeypatch, "zen4")
    x, weight, upstream = torch.randn(128, 512, requires_grad=True), torch.randn(512, 512), torch.randn(2, 128, 512)
    near(torch.autograd.grad(linear(x, weight), x, upstream, is_grads_batched=True)[0], upstream @ weight, 2e-6)


@pytest.mark.parametrize(
    ("cpu", "cls", "mixin", "autocast"),
    [
        ("skylake", GPT2Model, None, False),
        ("skylake", GPT2Model, RecomputeMixin, True),
        ("zen4", LLaMAModel, RecomputeMixin, False),
        ("zen4", GPT2Model, LoraMixin, False),
    ],
)
def test_a_training_step_equals_the_plain_one_and_repeats(monkeypatch, cpu, cls, mixin, autocast):
    model, tokens = wide_model(cls, tie_word_embeddings=True).train(), ids(2, 70, 600)
    if mixin is not None:
        model.add_mixin("more", mixin())
        randomize(model.mixins["more"])

    def step(loss_of):
        with torch.autocast("cpu", enabled=autocast):
            loss = loss_of(tokens)
        return gradients(model, loss) | {"loss": loss.detach()}

    use(monkeypatch, cpu)
    first, second, by_token = step(model.loss), step(model.loss), step(lambda x: -model.log_probs(x).mean())
    close(first, second, 0)
    monkeypatch.setattr(cpu_rules, "RULES", PLAIN)
    for name, expected in step(lambda x: plain_loss(model(x)[0], x)).items():
        for found in (first, by_token):
            near(found[name], expected, 5e-2 if autocast else 5e-5)


@pytest.mark.parametrize(("slices", "cap"), [(1, None), (1, 2.0), (3, 2.0)])
def test_the_loss_in_slices_of_the_vocabulary_equals_the_plain_one(monkeypatch, slices, cap):
    monkeypatch.setattr(log_probs, "_CPU_SLICE", 16)
    hidden, weight, bias = inputs = [torch.randn(*shape, requires_grad=True) for shape in ((37, 8), (101, 8), (101,))]
    targets, logits = torch.randint(97, (37,)), F.linear(hidden, weight, bias)[:, :97]
    head = log_probs.Projection(weight, bias, 0, 97, 97, SINGLE_RANK, slices, cap=cap)
    expected = -F.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum")
    wanted = [expected, *torch.autograd.grad(expected, inputs)]
    for summed in (True, False):
        found = log_probs.target_log_probs(hidden, targets, head, summed=summed).sum()
        close([found, *torch.autograd.grad(found, inputs)], wanted, 1e-4)


def test_the_switch_for_torchs_kernels_leaves_the_vocabulary_whole(monkeypatch):
    monkeypatch.setattr(log_probs, "_CPU_SLICE", 16)
    head, counts = log_probs.Projection(torch.randn(97, 8), None, 0, 97, 97, SINGLE_RANK, 1), []
    for rules in (cpu_rules.Rules(), PLAIN):
        monkeypatch.setattr(cpu_rules, "RULES", rules)
        with Operations() as operations:
            log_probs.target_log_probs(torch.randn(5, 8), torch.arange(5), head)
        counts.append(operations.count("mm"))
    assert counts == [7, 1]


def test_a_retained_loss_gives_its_gradient_again():
    model = wide_model()
    loss, weights = model.loss(ids(2, 9, 600)), list(model.parameters())
    close(torch.autograd.grad(loss * 3, weights, retain_graph=True), torch.autograd.grad(loss * 3, weights), 0)


@pytest.mark.parametrize("cpu", ["skylake", "zen2"])
def test_decoding_gives_the_plain_tokens(monkeypatch, cpu):
    model, prompts = wide_model().eval(), ids(12, 5, 600)
    use(monkeypatch, cpu)
    fast = model.generate(prompts, max_new_tokens=4)
    monkeypatch.setattr(cpu_rules, "RULES", PLAIN)
    assert torch.equal(fast, model.generate(prompts, max_new_tokens=4, use_cache=False))


@pytest.fixture
def small_blocks(monkeypatch):
    use(monkeypatch, "skylake")
    for name, value in {"_QUERIES": 16, "_BLOCK": 2000, "_MIN_SCORES": 1}.items():
        monkeypatch.setattr(blocked_attention, name, value)


@pytest.mark.parametrize("kind", ["causal", "full", "padding", "bias"])
def test_attention_with_dropout_equals_the_formula_under_the_same_draws(small_blocks, kind):
    torch.manual_seed(0)
    keys = 37 if kind == "causal" else 45
    query, key, value = (torch.randn(2, n, s, 8, requires_grad=True) for n, s in ((4, 37), (2, keys), (2, keys)))
    mask = {"padding": torch.rand(2, 1, 1, keys) < 0.7, "bias": torch.randn(4, 37, keys)}.get(kind)

    def attend(query, key, value):
        torch.manual_seed(1)
        return attention.attention(query, key, value, mask, 0.25, kind == "causal", 0.3)

    with Operations() as operations:  # values that are the identity show the weights
        shown = attend(query, key, torch.eye(keys).expand(2, 2, -1, -1))
    assert operations.count("random_") > 4
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3 + (mask if kind == "bias" else 0)
    allowed = {"causal": torch.ones(37, keys).tril().bool(), "padding": mask}.get(kind, torch.tensor(True))
    weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
    kept = shown != 0
    assert kept[weights > 0].float().mean() == pytest.approx(0.75, abs=0.025)
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, 0], kept[:, 3])
    results, upstream = [], torch.randn(2, 4, 37, 8)
    for output in (attend(query, key, value), (weights * kept / 0.75) @ value.repeat_interleave(2, 1)):
        first = torch.autograd.grad(output, (query, key, value), upstream, create_graph=True)
        results.append([output, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), (query, key))])
    close(*results, 1e-4)


@pytest.mark.skipif(not HAS_ONEDNN, reason="this build of torch has no oneDNN")
@pytest.mark.parametrize(("heads", "causal", "keys"), [(6, True, 37), (2, True, 37), (6, False, 45)])
def test_bf16_attention_in_blocks_is_about_as_exact_as_torchs(small_blocks, monkeypatch, heads, causal, keys):
    use(monkeypatch, "zen4")
    torch.manual_seed(0)
    exact = [torch.randn(2, s, n, 24).transpose(1, 2).requires_grad_() for n, s in ((heads, 37), (2, keys), (2, keys))]
    upstream = torch.randn(2, heads, 37, 24)

    def results(autocast):
        with torch.autocast("cpu", enabled=autocast), Operations() as operations:
            output = attention.attention(*exact, None, 0.0, causal, 0.3).float()
        return operations.count("bmm"), [output, *torch.autograd.grad(output, exact, upstream)]

    state, (products, found) = torch.get_rng_state(), results(True)
    assert products > 4 and torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(cpu_rules, "RULES", PLAIN)
    for ours, fused, expected in zip(found, results(True)[1], results(False)[1], strict=True):
        assert (ours - expected).norm() < 2 * (fused - expected).norm()


def test_recompute_replays_the_dropout_of_blocks(small_blocks):
    model, results = randomize(GPT2Model(tiny_args(attention_dropout=0.3))).train(), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(gradients(model, model.loss(ids(2, 40))))
        model.transformer.checkpoint_activations = True
    close(*results)
    assert model.loss(ids(2, 40)) != model.loss(ids(2, 40))


@pytest.mark.parametrize("autocast", [False, True])
def test_attention_in_an_emulated_type_equals_torchs(monkeypatch, autocast):
    use(monkeypatch, "skylake")
    inputs = [torch.randn(2, 4, 20, 8).to(torch.float32 if autocast else torch.bfloat16) for _ in range(3)]
    bias = torch.randn(20, 20).to(inputs[0].dtype)
    with torch.autocast("cpu", enabled=autocast):
        ours = attention.attention(*inputs, bias, 0.0, False, 0.3)
        near(ours, F.scaled_dot_product_attention(*inputs, bias, scale=0.3), 2e-2)
