"""The built-in mixins on two ranks, against one."""

import torch
import torch.distributed as dist

from ranks.harness import gathered, on_first_rank, run_checks
from sat import AutoModel, mpu
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin, QuantizeMixin, RecomputeMixin
from stacks import MASK, TOKENS, VOCAB, build, near, results
from support import close, gradients, randomize, tiny


def load(folder, size):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size})[0]


def check_random_stacks_equal_one_rank_before_and_after_saving(folder):
    for seed in range(16):
        mpu.destroy_model_parallel()  # the whole model gets whole mixins
        model, place = build(seed), folder / str(seed)
        expected, total = results(model)
        model.save_pretrained(place / "1")
        on_first_rank(lambda place=place: convert_checkpoint(place / "1", place / "2", model_parallel_size=2))
        split = load(place / "2", 2)
        values, split_total = results(split)
        near(values, expected)
        near(gathered(split, gradients(split, split_total)), gradients(model, total))
        options = {"attention_mask": MASK, "max_new_tokens": 3}
        assert torch.equal(split.generate(TOKENS, **options), model.generate(TOKENS, use_cache=False, **options))
        split.save_pretrained(place / "back")
        close(results(load(place / "back", 1))[0], expected, 0)
        for name in [name for name in split.mixins if name.startswith("lora")]:  # split, then fold
            split.get_mixin(name).merge_lora()
        split.save_pretrained(place / "merged")
        near(results(load(place / "merged", 1))[0], expected)


def check_adapter_files_are_the_same_at_either_size(folder):
    tiny(vocab_size=VOCAB, model_parallel_size=1, tie_word_embeddings=True).save_pretrained(folder / "base")
    dist.barrier()
    model = load(folder / "base", 1)
    model.add_mixin("lora", LoraMixin(r=2, targets=["query_key_value:qv", "dense", "lm_head"], use_dora=True))
    randomize(model.train_only("lora"), trainable_only=True)
    for format in ("safetensors", "peft"):
        model.save_mixin("lora", folder / format, format)
        dist.barrier()
        split, again = load(folder / "base", 2), load(folder / "base", 1)
        split.load_mixin("other-name", folder / format)
        split.save_mixin("other-name", folder / f"{format}-back", format)
        again.load_mixin("lora", folder / f"{format}-back")
        for candidate in (split, again):
            near(results(candidate)[0], results(model)[0])


def check_lora_added_on_ranks_trains_alike_with_dropout_and_recompute(folder):
    torch.manual_seed(dist.get_rank())
    split = tiny(vocab_size=VOCAB, model_parallel_size=1, hidden_dropout=0.1, attention_dropout=0.1)
    split.save_pretrained(folder)
    dist.barrier()
    split = load(folder, 2).train()
    split.add_mixin("lora", LoraMixin(r=2, lora_dropout=0.2, targets=["attention", "mlp", "lm_head"]))
    optimizer = torch.optim.SGD(split.train_only("lora").parameters(), 1.0)
    for _ in range(2):
        gradients(split, split.loss(TOKENS))
        optimizer.step()
    gathered(split, split.state_dict())
    torch.manual_seed(3)
    expected = gradients(split, split.loss(TOKENS))
    with split.using(recompute=RecomputeMixin()):
        torch.manual_seed(3)
        close(gradients(split, split.loss(TOKENS)), expected)
    assert all(grad.any() for grad in expected.values())


def check_quantising_before_or_after_the_split_gives_one_model(folder):
    tiny(vocab_size=VOCAB, model_parallel_size=1, tie_word_embeddings=True).save_pretrained(folder / "base")
    dist.barrier()
    for bits in (8, 4):
        whole, split = load(folder / "base", 1), load(folder / "base", 2)
        for name, model in {"whole": whole, "split": split}.items():
            model.add_mixin("small", QuantizeMixin(bits, group_size=8))
            model.save_pretrained(folder / f"{name}{bits}")
            dist.barrier()
        expected, total = results(whole)
        near(gathered(split, gradients(split, results(split)[1])), gradients(whole, total))
        for model in (split, load(folder / f"whole{bits}", 2), load(folder / f"split{bits}", 1)):
            near(results(model)[0], expected)


if __name__ == "__main__":
    run_checks(globals())
