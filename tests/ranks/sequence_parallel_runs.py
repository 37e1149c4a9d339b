"""Runs under `sequence_parallel_size`. `test_sequence_parallel.py` compares their folders with one process's."""

import sys

import pytest
import torch

import sat
from ranks import training as runs
from ranks.training import run_jobs
from runs import BASE, DROPOUT, MODEL
from sat import BaseMixin, non_conflict, tokenwise
from sat.errors import ShardingError
from sat.model.mixins.sequence_parallel import SequenceParallelMixin


class FirstToken(BaseMixin):
    """Only the first share uses `first`. So DDP's bucket of `first` and `top` is ready earlier on the other ranks."""

    def __init__(self):
        super().__init__()
        self.large = torch.nn.Parameter(torch.full((8192, 32), 0.01))  # it fills a bucket by itself
        self.top = torch.nn.Parameter(torch.full((32,), 0.01))
        self.first = torch.nn.Parameter(torch.full((32,), 0.01))

    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        output = old_impl(hidden_states, **kw_args) + (self.top if kw_args["layer_id"] == 3 else self.large[0])
        is_first = kw_args["position_ids"] == 0
        return output + is_first[..., None] * self.first if is_first.any() else output


class LateTokens(BaseMixin):
    """Only the last share uses `late`, which on a frozen base is all that trains below the last layer."""

    def __init__(self):
        super().__init__()
        self.late, self.top = (torch.nn.Parameter(torch.full((32,), 0.1)) for _ in range(2))

    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        output = old_impl(hidden_states, **kw_args) + (self.top if kw_args["layer_id"] == 3 else 0)
        is_late = kw_args["position_ids"] > 8
        return output + is_late[..., None] * self.late if is_late.any() else output


LATE = {"mixins": {"late": {"class": "LateTokens"}}, "train_only": "late"}
SPLIT = {"sequence_parallel_size": 2}
SMEAR = {"mixins": {"smear": {"class": "Smear"}}}
LAYOUT_KEYS = (*runs.LAYOUT_KEYS, "sequence_parallel_size", "fsdp", "fsdp_shard_size")
BALANCED = {"model_class": "MixtralModel", "num_experts": 4, "add_balancing_loss": True, "balancing_loss_weight": 0.1}
#: `write_policies` saves a policy of each under its name.
FAMILIES = {
    "dense": runs.LLAMA["model"],
    "experts": MODEL | BALANCED | {"inner_hidden_size": 16, "num_layers": 2},
    "hybrid": runs.RECURRENT["model"] | {"num_layers": 2},
}
GRPO = runs.GRPO | {"train_iters": 2, "eval_interval": 2, "roles": "separate", "grpo_epochs": 1, "samples": 0}


def each_task(layout_name, layout):
    """Every family, for `lm` with padded or packed data, and for `grpo`."""
    cases = {}
    for number, (name, model) in enumerate(FAMILIES.items(), len(layout_name)):
        data = runs.PACKED if number % 2 else runs.RAGGED
        cases[f"{layout_name}-lm-{name}"] = (
            SPLIT | layout | data | {"model": model, "checkpoint_activations": number % 3 == 0}
        )
        cases[f"{layout_name}-grpo-{name}"] = SPLIT | layout | GRPO | {"model": name}
    return cases


def two_tasks(layout_name, layout, for_lm, for_grpo):
    cases = each_task(layout_name, layout)
    return {name: cases[name] for name in (f"{layout_name}-lm-{for_lm}", f"{layout_name}-grpo-{for_grpo}")}


#: By the number of ranks. Each is also stopped halfway and resumed, if its name ends in "+".
RUNS = {
    2: {
        **each_task("alone", {}),
        **each_task("fsdp", {"fsdp": True}),
        **each_task("zero3", {"zero_stage": 3}),
        "ragged+": SPLIT | runs.RAGGED,
        "dropout+": SPLIT | {"model": DROPOUT, "checkpoint_activations": True},
        "zero1": SPLIT | {"zero_stage": 1, **runs.PACKED, **runs.CONVOLVED},
        "zero2": SPLIT | {"zero_stage": 2, **runs.PACKED, **runs.WINDOW},
        "zero3-init": SPLIT | {"zero_stage": 3, "zero_init": True, "model": runs.GEMMA4_EXPERTS, **runs.SINKS},
        "bf16": SPLIT | {"bf16": True, **runs.LLAMA},
        # Not the hybrid, whose gradient norm bf16 moves by up to 9% even in one process.
        "fsdp-bf16": SPLIT | {"fsdp": True, "bf16": True, **runs.LLAMA},
        "poisoned": SPLIT | runs.POISONED,
        "undeclared": SPLIT | runs.SMEARED | runs.ALIBI,
        "undeclared-fsdp": SPLIT | {"fsdp": True, **runs.HOOKED},
        "one-share-uses-it": SPLIT | {"mixins": {"first": {"class": "FirstToken"}}, "train_only": "first"},
        "late-share-uses-it": SPLIT | LATE,
        "late-share-uses-it-zero2": SPLIT | LATE | {"zero_stage": 2, "checkpoint_activations": True},
        "all-together": SPLIT | {"fsdp": True, "optimizer": "muon", "async_save": True, **runs.BEST, **SMEAR},
        "dora": SPLIT | runs.DORA,
        "grpo-lora+": SPLIT | runs.GRPO,
        # With the default seed, a draw in the second round is 2e-8 from the edge between two tokens.
        "grpo-kl": SPLIT | runs.WITH_KL | {"seed": 1},
        "tools": SPLIT | runs.TOOLS,
        "ppo": SPLIT | runs.MIXED,
        "ppo-uncacheable": SPLIT | runs.UNCACHEABLE,
        "dpo": SPLIT | runs.TURNS,
        "reward": SPLIT | {"task": "reward", **runs.PAIRS},
        "distill": SPLIT | runs.DISTILL,
        "distill-own": SPLIT | runs.ON_POLICY,
        "classify": SPLIT | runs.CLASSIFY,
        "classify-images": SPLIT | runs.VIT,
        "own-task": SPLIT | {"task": "imitate", **runs.RAGGED},
    },
    4: {
        **two_tasks("data", {}, "experts", "hybrid"),
        **two_tasks("data-zero1", {"zero_stage": 1}, "hybrid", "dense"),
        **two_tasks("data-zero2", {"zero_stage": 2}, "dense", "experts"),
        **two_tasks("data-zero3", {"zero_stage": 3}, "experts", "hybrid"),
        **two_tasks("data-fsdp", {"fsdp": True}, "hybrid", "experts"),
        **two_tasks("tensor", {"model_parallel_size": 2}, "hybrid", "experts"),
        **two_tasks("tensor-fsdp", {"model_parallel_size": 2, "fsdp": True}, "experts", "dense"),
        "four": {"sequence_parallel_size": 4, **runs.PACKED, **runs.LLAMA},
        "tensor-alibi": SPLIT | {"model_parallel_size": 2, **runs.ALIBI, **runs.SINKS, "train_only": "*"},
        "tensor-dropout+": SPLIT | {"model_parallel_size": 2, "model": DROPOUT},
    },
}
#: Half a run on two ranks in the first layout, and the rest in the second.
SWITCHES = {
    "to-data": (SPLIT, {}),
    "to-tensor": (SPLIT | {"fsdp": True}, {"model_parallel_size": 2}),
    "from-zero3": ({"zero_stage": 3}, SPLIT),
    "from-pipeline": ({"pipeline_parallel_size": 2}, SPLIT | {"zero_stage": 1}),
}
REFUSED = {"refused-seq2seq": SPLIT | runs.SEQ2SEQ, "refused-mae": SPLIT | runs.MAE}


def spread(settings, ranks):
    return runs.spread(settings, ranks // settings.get("sequence_parallel_size", 1))


def alone(settings):
    return spread({key: value for key, value in settings.items() if key not in LAYOUT_KEYS}, 1)


def run(name, settings, ranks):
    shares, choose = [], SequenceParallelMixin.position_share
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SequenceParallelMixin, "position_share", lambda *a: shares.append(choose(*a)) or shares[-1])
        model = runs.train(spread(settings, ranks) | {"save": name})
    assert any(shares), "No pass was split."
    assert model.binding.position_share is None and "SequenceParallel" not in model.explain()
    size = settings.get("model_parallel_size", 1)
    saved = sat.AutoModel.from_pretrained(name, overwrite_args={"model_parallel_size": size})[0]
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert list(model.mixins) == list(saved.mixins)
    if name.endswith("+"):
        for stop in (2, None):
            runs.train(spread(settings, ranks) | {"save": f"{name}resumed", "exit_interval": stop})


def switch(name, layouts, ranks):
    for layout, stop in zip(layouts, (2, None), strict=True):
        sat.train(spread(layout, ranks) | {"save": name, "exit_interval": stop})


def refuse(name, settings, ranks):
    with pytest.raises(ShardingError, match=r"sequence_parallel_size is 2, but (T5Model|MAE) has several transformers"):
        sat.train(BASE | settings | {"train_data": "no such file"})


def main(wanted):
    ranks = runs.start_ranks(120)
    jobs = [(run, *pair) for pair in RUNS[ranks].items()]
    if ranks == 2:
        jobs += [(switch, *pair) for pair in SWITCHES.items()] + [(refuse, *pair) for pair in REFUSED.items()]
    run_jobs(jobs, wanted)


if __name__ == "__main__":
    main(sys.argv[1:])
