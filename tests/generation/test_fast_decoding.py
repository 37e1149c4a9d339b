"""Drafts, dropped rows, shared prompts and the compiled step change no token."""

import shutil

import pytest
import torch

from families import FAMILIES
from sat import AutoModel, BaseMixin, non_conflict, post_cache
from sat.cli.runner import main
from sat.errors import ConfigError, InputError, SatWarning
from sat.generation.speculative import continuation
from sat.model.mixins import ActivationMixin, LoraMixin, PrefixTuningMixin
from support import byte_tokenizer, ids, randomize, tiny

GENERATING = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in ("mistral", "bloom", "t5")))
    for name, case in FAMILIES.items()
    if case.kind in ("decoder", "seq2seq")
]
MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9])
OPTIONS = [{}, {"temperature": 0.8, "seed": 3}, {"top_p": 0.7, "top_k": 20, "repetition_penalty": 1.3, "seed": 4}]


class Steer(BaseMixin):
    cacheable = True

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(hidden_states, mask, **kw_args) + 0.1 * torch.arange(32).sin()


class SteerLongPasses(BaseMixin):
    """Of all passes, only those with guesses are this long."""

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(hidden_states, mask, **kw_args) + (1 < hidden_states.size(1) < 9) * torch.arange(32).sin()


class BiasByIndex(BaseMixin):
    cacheable = True

    @post_cache
    def attention_fn(self, q, k, *args, old_impl, **kw_args):
        return old_impl(q, k, *args, **kw_args | {"log_attention_weights": torch.arange(k.size(2)) / k.size(2) * 9})


class TableOfBiases(BaseMixin):
    @post_cache
    def attention_fn(self, q, k, *args, old_impl, **kw_args):
        return old_impl(q, k, *args, **kw_args | {"log_attention_weights": torch.arange(48.0)[: k.size(2)].sin()})


def nearly(model, noise=0.01):
    twin = model.fork(copy="*")
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += noise * torch.randn_like(parameter)
    return twin


def passes(model, monkeypatch):
    """The shape of each pass's ids."""
    seen, encode = [], model.transformer.encode
    monkeypatch.setattr(model.transformer, "encode", lambda ids, *rest: seen.append(ids.shape) or encode(ids, *rest))
    return seen


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_draft_changes_no_token_and_a_good_one_saves_passes(options, batch, monkeypatch):
    model = tiny()
    options = options | {"attention_mask": MASK[:batch], "max_new_tokens": 30}
    expected, close_one = model.generate(ids(batch), **options), nearly(model, 0.002)
    seen, counts = passes(model, monkeypatch), []
    others = [tiny(seed=5, num_layers=1, vocab_size=size, max_sequence_length=20) for size in (97, 120)]
    for draft in (close_one, "prompt", *others):
        seen.clear()
        assert torch.equal(model.generate(ids(batch), draft=draft, **options), expected)
        counts.append(len(seen))
    assert counts[0] <= 14 and max(counts) <= 30


@pytest.mark.parametrize("seed", range(8))
def test_rows_that_end_at_any_time_are_the_same_on_every_fast_path(seed):
    model, prompts = tiny(seed=seed), ids(3, 5, seed=seed)[[0, 1, 0, 2, 1, 0]]
    mask = (torch.arange(5) >= torch.tensor([0, 2, 0, 1, 2, 3])[:, None]).long()
    options = {"attention_mask": mask, "max_new_tokens": 25, "temperature": 1.5, "seed": seed, "min_new_tokens": 2}
    options |= {"eos_token_id": list(range(10))}
    expected = model.generate(prompts, use_cache=False, **options)
    for more in ({}, {"draft": nearly(model), "draft_tokens": 1 + seed}, {"draft": "prompt"}):
        assert torch.equal(model.generate(prompts, **options, **more), expected)


def test_repeated_prompts_and_finished_rows_are_skipped_unless_a_hook_watches(monkeypatch):
    model, prompts = tiny(), ids()[[0, 1] * 4]
    model.add_mixin("lora", LoraMixin())
    options = {"max_new_tokens": 20, "temperature": 2.0, "seed": 0, "eos_token_id": list(range(12))}
    seen = passes(model, monkeypatch)
    expected = model.generate(prompts, **options)
    assert seen[0] == (2, 9) and seen[1] == (8, 1) and seen[-1][0] < 4 and "prompts: skipped" in model.explain()
    seen.clear()
    with model.using(probe=ActivationMixin("mlp_forward")):
        assert torch.equal(model.generate(prompts, **options), expected) and "'probe' has hooks" in model.explain()
    assert {shape[0] for shape in seen} == {8}


def test_a_text_that_loops_is_guessed_from_itself(monkeypatch):
    assert continuation([1, 2, 3, 4, 9, 2, 3, 7, 1, 2, 3], 2) == [4, 9]
    assert continuation([5, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1] and continuation([1, 2, 3, 2], 4) == []
    model = tiny()
    model.transformer.position_embeddings.weight.data.zero_()
    seen = passes(model, monkeypatch)
    model.generate(ids(1), max_new_tokens=38, draft="prompt")
    assert len(seen) < 30


@pytest.mark.parametrize("name", GENERATING)
@pytest.mark.quick_cases(1)
def test_each_family_takes_a_draft_and_compiles_into_one_step(name, published, graphs):
    model, inputs = AutoModel.from_pretrained(published(name))[0], FAMILIES[name].inputs()
    options = {key: inputs[key] for key in ("input_ids", "attention_mask")} | {"max_new_tokens": 12, "eos_token_id": []}
    expected = model.generate(**options)
    for more in ({"draft": nearly(model)}, {"draft": "prompt"}, {"compile": True}):
        assert torch.equal(model.generate(**options, **more), expected)
    assert len(graphs) == 1


def test_mixins_beams_and_drafts_compose_with_the_compiled_step(graphs):
    model = tiny(num_layers=1)
    model.add_mixin("prefix", PrefixTuningMixin(1, 8, 4, 3))
    model.add_mixin("lora", LoraMixin())
    randomize(model).add_mixin("steer", Steer())
    for more in ({}, {"max_new_tokens": 20}, {"draft": "prompt"}, {"num_beams": 2}):
        options = {"attention_mask": MASK, "max_new_tokens": 9} | more
        assert torch.equal(model.generate(ids(), compile=True, **options), model.generate(ids(), **options))
        assert len(graphs) == 1 + ("num_beams" in more)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_the_default_backend_compiles_the_step():
    model, options = tiny(num_layers=1), {"attention_mask": MASK, "max_new_tokens": 9}
    assert torch.equal(model.generate(ids(), compile=True, **options), model.generate(ids(), **options))


def test_a_hook_that_a_fast_path_would_change_turns_it_off_aloud(graphs):
    model = tiny(num_layers=1)
    cases = {SteerLongPasses(): {"draft": tiny()}, BiasByIndex(): {"compile": True, "draft": "prompt"}}
    for mixin, options in (cases | {TableOfBiases(): {"compile": True}}).items():
        with model.using(odd=mixin), pytest.warns(SatWarning, match=f"without (the )?{next(iter(options))}"):
            fast = model.generate(ids(), max_new_tokens=9, **options)
            assert torch.equal(fast, model.generate(ids(), max_new_tokens=9))


def test_a_torch_hook_on_the_head_sees_every_row():
    model = tiny()
    model.get_mixin("gpt2-final").lm_head.register_forward_hook(lambda _, x, y: y + 99 * torch.eye(4, 97)[:, None])
    assert model.generate(ids(1).repeat(4, 1), max_new_tokens=1)[:, -1].tolist() == [0, 1, 2, 3]


def test_drafts_that_cannot_work_are_refused():
    model, other = tiny(vocab_size=257), tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    other.tokenizer = type("Other", (), {"encode": lambda self, text: [1]})()
    for draft, message in (((model, None), "is a tuple"), ("gpt2", "is 'gpt2'"), (other, "another tokenizer")):
        with pytest.raises(InputError, match=message):
            model.generate("a", draft=draft)
    with pytest.raises(ConfigError, match="Beam search takes no draft"):
        model.generate("a", draft="prompt", num_beams=2)
    with model.using(own=ActivationMixin("mlp_forward")), pytest.raises(InputError, match="'own' observes"):
        model.generate("a", draft="prompt")
    scaling = {"rope_type": "dynamic", "factor": 2, "original_max_position_embeddings": 8}
    with pytest.raises(InputError, match="dynamic rotary"):
        tiny(is_rotary_emb=True, rotary_scaling=scaling).generate(ids(), draft="prompt")


def test_the_command_takes_a_draft(tmp_path, capsys):
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    model.save_pretrained(tmp_path / "m")
    for draft in ("prompt", str(tmp_path / "m")):
        main(["generate", str(tmp_path / "m"), "abc", "--max-new-tokens", "9", "--draft", draft])
        assert capsys.readouterr().out == model.generate("abc", max_new_tokens=9) + "\n"
