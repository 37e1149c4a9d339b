"""The compiled step gives eager's tokens, and what it keeps between steps and calls never goes stale."""

import gc
import random
import shutil
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

from sat import BaseMixin, non_conflict, post_cache, tokenwise, torch_private
from sat.errors import SatWarning
from sat.generation import compiled_step
from sat.model import LLaMAModel, MistralModel
from sat.model.mixins import QuantizeMixin
from sat.ops.fixed_cache import FixedCache
from support import ids, python, tiny

OPTIONS = {"max_new_tokens": 12, "eos_token_id": []}
MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9])
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")


class Steer(BaseMixin):
    def __init__(self, also=lambda: 0):
        super().__init__()
        self.strength, self.also = torch.tensor(0.1), also

    @tokenwise
    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        direction = torch.arange(hidden_states.size(-1)).sin()
        return old_impl(hidden_states, mask, **kw_args) + (self.strength + self.also()) * direction


class KeepsKeys(BaseMixin):
    cacheable = True

    @post_cache
    def attention_fn(self, query, key, *args, old_impl, **kw_args):
        if query.size(2) > 1:
            self.key = key.detach()
        return old_impl(query, key, *args, **kw_args)


def steered(*args, also=lambda: 0, **settings):
    model = tiny(*args, **{"num_layers": 1} | settings)
    model.add_mixin("steer", Steer(also))
    return model


def same_as_eager(model, prompts, **options):
    options = OPTIONS | options
    return torch.equal(model.generate(prompts, compile=True, **options), model.generate(prompts, **options))


@pytest.fixture
def seen(monkeypatch):
    """Runs each graph as it is, in place of inductor. Records graphs, steps through torch.compile, and KV buffers."""
    seen = SimpleNamespace(graphs=[], checked_steps=0, buffers=[])
    run, begin = compiled_step._run, FixedCache.begin_fixed_step

    def counted(*args):
        seen.checked_steps += 1
        return run(*args)

    def recorded(cache):
        slots, places = begin(cache)
        seen.buffers = [weakref.ref(buffer) for slot in slots.values() for buffer in slot[:2]]
        return slots, places

    torch.compiler.reset()
    monkeypatch.setattr(torch_private, "can_compile_cpp", lambda: True)
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda graph, *_: seen.graphs.append(graph) or graph)
    monkeypatch.setattr(compiled_step, "_run", counted)
    monkeypatch.setattr(FixedCache, "begin_fixed_step", recorded)
    yield seen
    torch.compiler.reset()


def alive(buffers):
    return [id(buffer()) for buffer in buffers if buffer() is not None]


# Between steps


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch may not say whether a graph has side effects")
@pytest.mark.parametrize("more", [{}, pytest.param({"num_beams": 2}, marks=pytest.mark.slow)], ids=str)
def test_after_two_steps_the_graph_is_called_directly(more, seen):
    assert same_as_eager(steered(), ids(), attention_mask=MASK, **more)
    assert seen.checked_steps == 2


def test_a_hook_with_a_side_effect_has_it_at_every_step(seen):
    log = []
    model = steered(also=lambda: log.append("called") or 0)
    model.generate(ids(), compile=True, max_new_tokens=5, eos_token_id=[])
    assert len(log) == 1 + 4 + 1  # the prompt, the steps, and the check of the first one
    assert seen.checked_steps == 4


@pytest.mark.parametrize("breaks_graph", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_hook_that_draws_from_python_draws_at_every_step(breaks_graph, seen):
    def draw():
        return random.uniform(0, 1)

    model, results = steered(also=torch.compiler.disable(draw) if breaks_graph else draw), []
    for compiles in (True, False):
        random.seed(0)
        results.append(model.generate(ids(), compile=compiles, **OPTIONS))
    assert torch.equal(*results) and seen.checked_steps == 11


def test_a_stream_notices_a_change_between_its_steps(seen):
    model, results = steered(), []
    for compiles, strength in ((True, 9.0), (False, 9.0), (False, 0.1)):
        model.get_mixin("steer").strength = torch.tensor(0.1)
        stream = model.stream(ids(), compile=compiles, **OPTIONS)
        tokens = [next(stream) for _ in range(6)]
        model.get_mixin("steer").strength = torch.tensor(strength)
        results.append(torch.stack([*tokens, *stream]))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[1], results[2])


# Between calls


@pytest.mark.parametrize(
    ("settings", "more"),
    [({}, {}), ({}, {"num_beams": 2}), ({"sliding_window": 3}, {"max_new_tokens": 25})],
    ids=["plain", "beams", "window"],
)
@pytest.mark.quick_cases(1)
def test_a_second_call_has_the_same_graph_and_the_same_buffers(settings, more, seen):
    model = steered(MistralModel if settings else LLaMAModel, **settings)
    assert same_as_eager(model, ids(2, 20), **more)
    first = seen.buffers
    for buffer in first:
        buffer().fill_(torch.nan)
    assert same_as_eager(model, ids(2, 19, seed=5), **more)
    assert len(seen.graphs) == 1 and alive(seen.buffers) == alive(first) != []


@pytest.mark.slow
@needs_compiler
def test_a_smaller_call_runs_in_the_memory_of_a_larger_one():
    model, addresses = tiny(num_layers=1, max_sequence_length=256), []
    torch.compiler.reset()
    for rows, new_tokens in ((3, 125), (2, 12), (3, 125)):
        assert same_as_eager(model, ids(rows), max_new_tokens=new_tokens)
        ((keys, values, _),) = compiled_step._KEPT[model.first_weight().untyped_storage()].slots.values()
        addresses.append((keys.untyped_storage(), values.untyped_storage()))
    assert addresses[0] == addresses[1] == addresses[2]


def test_a_torch_hook_that_is_added_after_a_call_runs_in_the_next(seen):
    model, shown = tiny(num_layers=1), []
    model.generate(ids(), compile=True, **OPTIONS)
    model.transformer.layers[0].mlp.register_forward_hook(lambda _, args, output: shown.append(output.size(1)))
    model.generate(ids(), compile=True, max_new_tokens=4, eos_token_id=[])
    assert shown.count(1) == 3


def test_open_streams_and_threads_never_share_buffers(seen):
    model, prompts = steered(), [ids(seed=seed) for seed in range(4)]
    expected = [model.generate(prompt, **OPTIONS)[:, 9:] for prompt in prompts]
    model.generate(prompts[0], compile=True, **OPTIONS)
    streams = [model.stream(prompt, compile=True, **OPTIONS) for prompt in prompts]
    in_turns = torch.stack([torch.stack(tokens) for tokens in zip(*streams, strict=True)], -1)
    assert torch.equal(in_turns, torch.stack(expected))
    results = {}

    def run(i):
        results[i] = model.generate(prompts[i], compile=True, **OPTIONS)[:, 9:]

    threads = [threading.Thread(target=run, args=[i]) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(results[i], expected[i]) for i in range(4))


def test_buffers_that_do_not_suit_the_next_call_are_left(seen):
    model = tiny(num_layers=1)
    with torch.inference_mode():
        assert same_as_eager(model, ids())
    assert same_as_eager(model, ids()) and same_as_eager(model, ids(3))
    with model.using(steer=Steer()):
        assert same_as_eager(model, ids(3))


def test_keys_that_a_hook_has_kept_survive_the_next_call(seen):
    model = tiny(num_layers=1)
    model.add_mixin("keeps", KeepsKeys())
    model.generate(ids(), compile=True, **OPTIONS)
    key = model.get_mixin("keeps").key
    before = key.clone()
    model.generate(ids(seed=5), compile=True, **OPTIONS)
    assert torch.equal(key, before) and not torch.equal(model.get_mixin("keeps").key, before)


@pytest.mark.parametrize("how", ["deleted", "cast", "idle"])
def test_the_buffers_are_freed(how, seen, monkeypatch):
    model = tiny(num_layers=1)
    model.generate(ids(), compile=True, **OPTIONS)
    assert alive(seen.buffers)
    if how == "deleted":
        del model
    elif how == "cast":
        model.double()
    else:
        monkeypatch.setattr(compiled_step, "KEEP_SECONDS", 0.01)
        model.generate(ids(), compile=True, **OPTIONS)
    deadline = time.monotonic() + 30
    while alive(seen.buffers) and time.monotonic() < deadline:
        gc.collect()
    assert not alive(seen.buffers)


# With inductor


def test_without_a_cpp_compiler_generation_says_so_and_goes_on(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    with pytest.warns(SatWarning, match=r"without compile: it needs a C\+\+ compiler"):
        assert same_as_eager(tiny(), ids())


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_the_cpp_step_gives_the_tokens_of_eager(bits):
    model = steered(LLaMAModel, hidden_size=576, inner_hidden_size=536, num_multi_query_heads=2)
    if bits:
        model.add_mixin("quantize", QuantizeMixin(bits))
    torch.compiler.reset()
    assert same_as_eager(model, ids(), attention_mask=MASK)


@pytest.mark.slow
@needs_compiler
def test_a_second_process_compiles_nothing(tmp_path):
    program = """
import sys, torch
from support import ids
from generation.test_compiled_step import same_as_eager, steered
assert same_as_eager(steered(), ids(2, int(sys.argv[1])))
counters = torch._dynamo.utils.counters["inductor"]
print(counters["fxgraph_cache_miss"], counters["fxgraph_cache_hit"])
"""
    for length, misses_and_hits in (("9", ["1", "0"]), ("14", ["0", "1"])):
        run = python("-c", program, length, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
        assert run.stdout.split() == misses_and_hits, run.stderr
