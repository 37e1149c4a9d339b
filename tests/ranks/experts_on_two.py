"""Stacked experts on two tensor-parallel ranks, against one: with LoRA, quantised, and under a hook."""

import torch

from families import gradient_of
from ranks.harness import gathered, on_first_rank, run_checks
from sat import AutoModel, BaseMixin, non_conflict
from sat.model import GptOssModel
from sat.model.mixins import LoraMixin, QuantizeMixin
from support import close, ids, randomize, tiny


class WeighByExpert(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * (1 + kw_args["expert_id"] / 10)


def compare(folder, **mixins):
    """The model is a gpt-oss, since the ranks must add its experts' biases only once between them."""
    whole = tiny(GptOssModel, model_parallel_size=1, num_experts=5, inner_hidden_size=16, shared_expert_hidden_size=16)
    for name, mixin in mixins.items():
        whole.add_mixin(name, mixin)
    if "lora" in mixins:
        randomize(whole.train_only("lora"), 2, trainable_only=True)
    on_first_rank(lambda: whole.save_pretrained(folder))
    split = AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": 2})[0]
    if "lora" in mixins:
        split.train_only("lora")
    for tokens in (ids(), ids(1, 1)):
        output, expected = split(tokens)[0], whole(tokens)[0]
        close(output, expected, 1e-4)
        close(gathered(split, gradient_of(split, output)), gradient_of(whole, expected), 1e-4)
    assert torch.equal(*(model.generate(ids(), max_new_tokens=4) for model in (split, whole)))


def check_a_hook_on_each_expert(folder):
    compare(folder, weigh=WeighByExpert())


def check_lora(folder):
    compare(folder, lora=LoraMixin(r=3, targets="mlp"))


def check_dora_under_a_hook(folder):
    compare(folder, lora=LoraMixin(r=3, targets="mlp", use_dora=True), weigh=WeighByExpert())


def check_dora_on_8_bits(folder):
    compare(folder, quantize=QuantizeMixin(8), lora=LoraMixin(r=3, targets="mlp", use_dora=True))


def check_lora_on_4_bits(folder):
    compare(folder, quantize=QuantizeMixin(4, group_size=4), lora=LoraMixin(r=3, targets="mlp"))


if __name__ == "__main__":
    run_checks(globals())
