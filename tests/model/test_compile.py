"""Hooked models compile into one graph."""

import shutil

import pytest
import torch

from runs import BASE, MODEL
from sat import BaseMixin, hook, non_conflict, train
from support import close, differ, gradients, ids, tiny


class Scale(BaseMixin):
    def __init__(self, factor):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(factor))

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        kw_args["output_this_layer"]["input"] = hidden_states
        return old_impl(hidden_states, **kw_args) * self.factor + kw_args["layer_id"]

    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        return old_impl(q * self.factor, k, v, mask, dropout_fn, **kw_args)

    @hook
    def head_forward(self, hidden_states, **kw_args):
        return hidden_states.sum(-1) * self.factor


def stacked(**settings):
    torch._dynamo.reset()
    model = tiny(**settings)
    model.add_mixin("a", Scale(0.5))
    model.add_mixin("b", Scale(1.5))
    return model


def check(model, compiled, *inputs):
    output, expected = compiled(*inputs), model(*inputs)
    close(list(output), list(expected))
    close(output.heads, expected.heads)
    close(gradients(model, output.logits.square().mean()), gradients(model, expected.logits.square().mean()))


@pytest.mark.parametrize(
    "settings", [{}, {"is_rotary_emb": True, "num_multi_query_heads": 2, "checkpoint_activations": True}]
)
@pytest.mark.slow
def test_two_stacked_hooks_compile_whole(settings):
    model = stacked(**settings)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    check(model, compiled, ids())
    check(model, compiled, ids(), None, torch.tensor([[0] * 3 + [1] * 6, [1] * 9]))
    check(model, compiled, ids(), torch.arange(9)[None], torch.rand(2, 1, 9, 9) > 0.5)
    check(model, compiled, ids(3, 12))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_the_default_backend_compiles_them_too():
    model = stacked(num_layers=1)
    with torch.no_grad():
        close(torch.compile(model, fullgraph=True)(ids())[0], model(ids())[0], 1e-4)


def test_a_compiled_model_notices_a_change_of_mixins():
    model = stacked()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    before = compiled(ids())[0]
    model.del_mixin("a")
    assert differ(compiled(ids())[0], before)
    close(compiled(ids())[0], model(ids())[0])


@pytest.mark.parametrize("method", ["loss", "log_probs"])
@pytest.mark.quick_cases(1)
def test_the_loss_compiles_whole(method):
    model = stacked(tie_word_embeddings=True)
    labels = ids().masked_fill(torch.rand(2, 9) < 0.3, -100)
    function = getattr(model, method)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    close(gradients(model, compiled(ids(), labels).mean()), gradients(model, function(ids(), labels).mean()))


@pytest.mark.slow
def test_the_loss_does_not_compile_again_for_each_length():
    model, graphs = stacked(num_layers=1), []
    compiled = torch.compile(model.loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in range(20, 26):
        close(compiled(ids(length=length)), model.loss(ids(length=length)))
    assert len(graphs) == 2  # the first length, and then any


def test_a_compiled_run_is_one_graph_and_equals_the_plain_run():
    graphs, config = [], BASE | {"model": MODEL | {"num_layers": 1}}
    torch._dynamo.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled = train(config | {"compile": True})
    close(compiled.state_dict(), train(config).state_dict())
    assert len(graphs) == 1
