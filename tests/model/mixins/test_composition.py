"""Any stack of the built-in mixins, in any order. `ranks/stacks_on_two.py` does the same on two ranks."""

import pytest
import torch

from sat import AutoModel, KVCache
from sat.model import convert_checkpoint
from stacks import MASK, TOKENS, build, near, plain_twin, results
from support import close, gradients, same_weights


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.quick_cases(2)
def test_a_random_stack_equals_the_plain_path(tmp_path, seed):
    model = build(seed)
    expected, total = results(plain_twin(seed, model), plain=True)
    expected_gradients = gradients(model, total)
    model.save_pretrained(tmp_path / "1")
    convert_checkpoint(tmp_path / "1", tmp_path / "2", model_parallel_size=2)
    loaded = AutoModel.from_pretrained(tmp_path / "2")[0]
    same_weights(loaded, model)
    for candidate in (model, loaded):
        values, total = results(candidate)
        near(values, expected)
        near(gradients(candidate, total), expected_gradients)
        cache = KVCache()
        with torch.no_grad():
            steps = [
                candidate(TOKENS[:, cache.length : end], attention_mask=MASK[:, :end], kv_cache=cache)[0]
                for end in (6, 7, 9)
            ]
        near({"logits": torch.cat(steps, 1)[MASK.bool()]}, {"logits": expected["logits"]})
    options = {"attention_mask": MASK, "max_new_tokens": 4}
    assert torch.equal(loaded.generate(TOKENS, **options), model.generate(TOKENS, use_cache=False, **options))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.quick_cases(3)
def test_a_random_stack_merges_saves_mixin_by_mixin_and_comes_apart(tmp_path, seed):
    model, base = build(seed), build(seed, only=())
    expected, added = results(model)[0], [name for name in model.mixins if name not in base.mixins]
    merged = model.fork()
    for name in [name for name in added if name.startswith("lora")]:
        merged.get_mixin(name).merge_lora()
    merged.save_pretrained(tmp_path / "merged")
    near(results(AutoModel.from_pretrained(tmp_path / "merged")[0])[0], expected)
    for name in reversed(added):
        model.save_mixin(name, tmp_path / name)
        model.del_mixin(name)
    assert [name for name, _ in model.named_modules()] == [name for name, _ in base.named_modules()]
    base.load_state_dict(model.state_dict())
    assert model.explain() == base.explain() and torch.equal(model(TOKENS)[0], base(TOKENS)[0])
    for name in added:
        base.load_mixin(name, tmp_path / name)
    close(results(base)[0], expected, 0)
