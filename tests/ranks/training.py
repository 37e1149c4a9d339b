"""Runs that are spread over ranks in each way. `test_layouts.py` compares their folders with one process's."""

import datetime
import json
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import optimizers
import sat
from ranks.choosy_mixins import DROPS_LAYERS, PICKS_IN_A_LAYER, PICKS_WEIGHTS
from runs import BASE, DROPOUT, MODEL
from sat.errors import SatWarning, ShardingError
from sat.rlhf.rollouts import draw_tokens
from tool_policy import TOOL_RUN, scripted

LAYOUT_KEYS = (
    "zero_stage",
    "zero_init",
    "offload_optimizer",
    "deepspeed_config",
    "model_parallel_size",
    "pipeline_parallel_size",
    "layers_per_stage",
)
#: Micro-batches in a step, over all replicas.
MICRO_BATCHES = 4
RAGGED = {
    "train_data": "ragged.jsonl",
    "valid_data": "ragged.jsonl",
    "packing": False,
    "train_iters": None,
    "epochs": 1.5,
    "eval_interval": 3,
}
POISONED = RAGGED | {"mixins": {"poison": {"class": "Poison", "token": 1002}}}
HOOKED = {
    "mixins": {"relay": {"class": "Relay"}, "value": {"class": "ValueHeadMixin", "hidden_size": 32}},
    "freeze": "value",
}
UNUSED = {"mixins": HOOKED["mixins"], "weight_decay": 0}
PREFIX = {
    "class": "PrefixTuningMixin",
    "num_layers": 4,
    "hidden_size_per_attention_head": 8,
    "num_attention_heads": 4,
    "prefix_len": 3,
}
LORA = {"model": "base", "mixins": {"lora": {"class": "LoraMixin", "r": 3, "lora_alpha": 30}}, "train_only": "lora"}
DORA = {
    "model": "base",
    "mixins": {"lora": {"class": "LoraMixin", "r": 3, "use_dora": True}, "prefix": PREFIX},
    "checkpoint_activations": True,
}
LLAMA = {"model": MODEL | {"model_class": "LLaMAModel", "tie_word_embeddings": False, "num_multi_query_heads": 2}}
CLASSIFY = {"task": "classify", "model": "encoder", "train_data": "labelled.tsv", "split": "3,1", "eval_interval": 2}
IMAGES = {
    "train_data": "photos",
    "split": "3,1",
    "train_iters": None,
    "epochs": 2,
    "eval_interval": 2,
    "seq_length": None,
}
VISION = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "image_size": 16, "patch_size": 4}
DECODER = {"dec_num_layers": 1, "dec_hidden_size": 16, "dec_num_attention_heads": 2, "norm_pix_loss": True}
MAE = IMAGES | {"task": "mae", "model": VISION | DECODER | {"model_class": "MAE"}}
VIT = IMAGES | {"task": "classify", "model": VISION | {"model_class": "ViTModel"}}
PAIRS = {"model": "policy", "train_data": "pairs.jsonl", "split": "2,1", "eval_interval": 2}
PPO = PAIRS | {"task": "ppo", "train_data": "prompts.txt", "reward": "letters", "max_new_tokens": 5, "temperature": 0.7}
PPO |= {
    "num_rollouts": 11,
    "chunk_size": 4,
    "kl_target": 0.01,
    "kl_horizon": 20,
    "lr": 1e-3,
    "missing_eos_penalty": 0.3,
}
PPO |= {"train_iters": 3, "eval_interval": 3, "samples": 2}
MIXED = PPO | {
    "ptx_data": "ragged.jsonl",
    "perplexity_data": "ragged.jsonl",
    "perplexity_samples": 3,
    "reward": "judge",
}
UNCACHEABLE = PPO | {"mixins": {"sum": {"class": "RunningSum"}}, "roles": "separate", "train_iters": 2}
SEPARATE = MIXED | {"roles": "separate", "whiten_rewards": True, "checkpoint_activations": True}
GRPO = {key: value for key, value in PPO.items() if not key.startswith("kl_")}
GRPO |= {"task": "grpo", "num_rollouts": 15, "num_generations": 3, "grpo_epochs": 2}
WITH_KL = GRPO | {"kl_coef": 0.1, "variant": "grpo", "roles": "separate", "reward": ["letters", "judge"]}
#: The teacher has another family, width, depth and padding. The ranks' batches have unequal numbers of chunks.
DISTILL = {"task": "distill", "model": "policy", "teacher": "teacher", **RAGGED}
ON_POLICY = PAIRS | {"task": "distill", "on_policy": True, "teacher": "teacher", "train_data": "prompts.txt"}
ON_POLICY |= {
    "num_rollouts": 11,
    "chunk_size": 4,
    "max_new_tokens": 5,
    "lr": 1e-3,
    "train_iters": 3,
    "eval_interval": 3,
}
#: This teacher has the student's frozen backbone.
SHARING = {"teacher": "judge", "mixins": {"own": {"class": "LoraMixin", "r": 3, "lora_alpha": 30}}}
#: Rounding decides whether a token at the edge of the range is clipped.
UNCLIPPED = {"clip_range": 9, "value_clip_range": 9}
TOOLS = TOOL_RUN | {"train_iters": 2, "max_turns": 2, "samples": 0, "lr": 1e-3}
FP16 = {"fp16": True, "initial_loss_scale": 2.0**19, "loss_scale_factor": 8, "loss_scale_window": 3}
#: Near its limit, rounding also decides whether a scale overflows.
ONE_OVERFLOW = {"fp16": True, "initial_loss_scale": 2.0**24, "loss_scale_factor": 2**14}
#: The template rewrites earlier turns, so some sides of the pairs are several sequences.
TURNS = PAIRS | {"task": "dpo", "model": "rewriter", "train_data": "turns.jsonl", "seq_length": 16}
#: Every step takes all the chats, whether they are packed or not.
CHATS = {"train_data": "chats.jsonl", "valid_data": "chats.jsonl", "eval_interval": 2}
PACKED = CHATS | {"packing": True, "batch_size": 1}
SMEARED = PACKED | {"mixins": {"smear": {"class": "Smear"}, "prefix": PREFIX}, "train_only": "*"}
LEAKING = PACKED | {"mixins": {"smear": {"class": "Smear", "leaks": True}}}
ALIBI = {"model": MODEL | {"model_class": "BloomModel"}}
WINDOW = {"model": MODEL | {"model_class": "MistralModel", "sliding_window": 3}}
#: The last two layers use the keys of the first two, and each gets an embedding that the first stage makes.
GEMMA4 = MODEL | {"model_class": "Gemma4Model", "sliding_window": 3, "sliding_layers": [0, 2], "logit_cap": 2.0}
GEMMA4 |= {"num_key_sharing_layers": 2, "layer_embedding_size": 4, "global_head_size": 16}
#: With the usual epsilon, its many norms magnify the rounding of fp32 to the size of the tests' tolerance.
GEMMA4 |= {"layernorm_epsilon": 0.1}
GEMMA4_EXPERTS = GEMMA4 | {"num_experts": 3}
SINKS = {"mixins": {"sinks": {"class": "AttentionSinkMixin", "num_layers": 4, "num_attention_heads": 4}}}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 8,
}
RECURRENT = {"model": MODEL | DELTA_NET | {"model_class": "Qwen3_5Model", "attention_layers": [1]}}
CONVOLVED = {"model": MODEL | {"model_class": "LFM2Model", "attention_layers": [2]}}
SGD = {"optimizer": "torch.optim.SGD", "optimizer_args": {"momentum": 0.9}, "adam_eps": None, "lr": 0.1}
ADAGRAD = SGD | {"optimizer": "torch.optim.Adagrad", "optimizer_args": {"initial_accumulator_value": 0.01}}
SIGN = {"optimizer": "SignMomentum", "adam_eps": None}
ROW_NORMED = {"optimizer": "RowNormed", "adam_eps": None, "weight_decay": 0}
#: The validation loss falls, so by this rule the first step stays the best, and the run ends after its third.
BEST = {"keep_best": "val_loss", "greater_is_better": True, "early_stopping_patience": 2}
BEST |= {"split": "9,1", "eval_interval": 1, "keep_last": 2}
SEQ2SEQ = {"task": "seq2seq", "model": "t5", "train_data": "answers.jsonl", "split": "2,1", "eval_interval": 2}
#: A micro-batch leaves many of the experts idle, and other ones on each rank.
MANY_EXPERTS = {"num_experts": 24, "inner_hidden_size": 16, "num_layers": 2}
EXPERTS = {"model": MODEL | MANY_EXPERTS | {"model_class": "GLM4MoEModel", "shared_expert_hidden_size": 8}}
BIASED_EXPERTS = {"model": MODEL | MANY_EXPERTS | {"model_class": "GptOssModel"}}
MIXTRAL = {"model": MODEL | MANY_EXPERTS | {"model_class": "MixtralModel"}}
EXPERT_LORA = {"mixins": {"lora": {"class": "LoraMixin", "r": 3, "lora_alpha": 30, "targets": "mlp"}}}
IN_BLOCKS = {"checkpoint_activations": True, "model": MODEL | {"checkpoint_num_layers": 3}}
#: By default, ZeRO-3 keeps parameters as small as these tests' gathered.
UNPERSISTED = {"deepspeed_config": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}}
#: By the number of ranks. Each is also stopped halfway and resumed, if its name ends in "+".
RUNS = {
    2: {
        "ddp+": {"model": DROPOUT, **RAGGED},
        "ddp-unused": UNUSED,
        "ddp-poisoned": POISONED,
        "ddp-classify": CLASSIFY,
        "ddp-mae+": MAE,
        "zero1+": {"zero_stage": 1, "model": DROPOUT, **RAGGED},
        "zero1-unused": {"zero_stage": 1, **UNUSED},
        "zero1-picks-weights": {"zero_stage": 1, **PICKS_WEIGHTS},
        "zero1-drops-layers": {"zero_stage": 1, **DROPS_LAYERS},
        "zero1-poisoned": {"zero_stage": 1, **POISONED},
        "zero1-half-moment+": {"zero_stage": 1, "first_moment_dtype": "bfloat16"},
        "zero2+": {"zero_stage": 2, "model": DROPOUT, **RAGGED},
        "zero2-offload+": {"zero_stage": 2, "offload_optimizer": True},
        "zero2-json": {"deepspeed_config": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 4000}}},
        "zero2-picks-weights": {"zero_stage": 2, **PICKS_WEIGHTS},
        "zero2-picks-in-a-layer": {"zero_stage": 2, **PICKS_IN_A_LAYER, **IN_BLOCKS},
        "zero2-drops-layers": {"zero_stage": 2, **DROPS_LAYERS, **LLAMA},
        "zero2-bf16+": {"zero_stage": 2, "bf16": True, **POISONED},
        "zero2-fp16+": {"zero_stage": 2, **FP16},
        "zero3+": {"zero_stage": 3, "model": DROPOUT, **RAGGED},
        "zero3-offload": {"zero_stage": 3, "offload_optimizer": True, **POISONED},
        "zero3-picks-weights": {**UNPERSISTED, **PICKS_WEIGHTS},
        "zero3-hooked": {"zero_stage": 3, **HOOKED},
        "zero3-dora": {"zero_stage": 3, **DORA},
        "zero3-classify": {"zero_stage": 3, **CLASSIFY},
        "zero3-mae": {"zero_stage": 3, **MAE},
        "zero3-init+": {"zero_stage": 3, "zero_init": True, **LLAMA},
        "zero3-init-lora-bf16+": {"zero_stage": 3, "zero_init": True, "bf16": True, **LORA},
        "tensor": {"model_parallel_size": 2, **RAGGED},
        "tensor-dropout+": {"model_parallel_size": 2, "model": DROPOUT},
        "tensor-lamb+": {"model_parallel_size": 2, "optimizer": "lamb", **LLAMA},
        "tensor-mae+": {"model_parallel_size": 2, **MAE},
        "pipeline-images": {"pipeline_parallel_size": 2, **VIT},
        "pipeline+": {"layers_per_stage": [1, 3], **RAGGED},
        "pipeline-hooked": {"pipeline_parallel_size": 2, **UNUSED, "checkpoint_activations": True},
        "pipeline-frozen-start": {
            "pipeline_parallel_size": 2,
            **LLAMA,
            "freeze_layers": 2,
            "freeze": "transformer.word_embeddings",
        },
        "pipeline-poisoned": {"pipeline_parallel_size": 2, **POISONED},
        "pipeline-classify": {"pipeline_parallel_size": 2, **CLASSIFY},
        "pipeline-zero1-fp16": {"pipeline_parallel_size": 2, "zero_stage": 1, **FP16},
        "pipeline-gemma4+": {"layers_per_stage": [3, 1], "model": GEMMA4, "checkpoint_activations": True},
        "pipeline-gemma4-experts": {"layers_per_stage": [1, 3], "model": GEMMA4_EXPERTS, **SINKS},
        "tensor-gemma4": {"model_parallel_size": 2, "model": GEMMA4, **SINKS},
        "zero3-gemma4": {"zero_stage": 3, "model": GEMMA4_EXPERTS, **SINKS},
        "packed-ddp+": PACKED,
        "packed-ddp-leaking": LEAKING,
        "packed-tensor": {"model_parallel_size": 2, **SMEARED, **ALIBI},
        "packed-pipeline": {"pipeline_parallel_size": 2, **SMEARED, **WINDOW},
        "packed-zero1": {"zero_stage": 1, **PACKED, **LLAMA},
        "packed-zero2": {"zero_stage": 2, **SMEARED, "checkpoint_activations": True},
        "packed-zero3": {"zero_stage": 3, **SMEARED, **WINDOW},
        "packed-recurrent-ddp": {**SMEARED, **RECURRENT},
        "packed-recurrent-tensor": {"model_parallel_size": 2, **PACKED, **RECURRENT},
        "packed-recurrent-pipeline": {"pipeline_parallel_size": 2, **SMEARED, **RECURRENT},
        "packed-recurrent-zero3": {"zero_stage": 3, "zero_init": True, **PACKED, **RECURRENT},
        "convolved-pipeline": {"pipeline_parallel_size": 2, "checkpoint_activations": True, **RAGGED, **CONVOLVED},
        "packed-zero3-leaking": {"zero_stage": 3, **LEAKING},
        "ppo-ddp+": PPO,
        "ppo-tensor+": {"model_parallel_size": 2, **SEPARATE},
        "ppo-pipeline+": {"layers_per_stage": [1, 3], **MIXED},
        "ppo-zero1-fp16": {"zero_stage": 1, **PPO, **ONE_OVERFLOW, **UNCLIPPED, "critic": "policy"},
        "ppo-zero2-offload": {"zero_stage": 2, "offload_optimizer": True, **MIXED, "top_layers": 1},
        "ppo-zero2-bf16+": {"zero_stage": 2, "bf16": True, **MIXED, **UNCLIPPED, "critic_model": "judge"},
        "ppo-zero3+": {"zero_stage": 3, **MIXED},
        "grpo-ddp+": GRPO,
        "grpo-tensor+": {"model_parallel_size": 2, **WITH_KL},
        "grpo-pipeline+": {"layers_per_stage": [1, 3], **GRPO, "variant": "dr_grpo"},
        "grpo-zero1": {"zero_stage": 1, **GRPO, "variant": "rloo"},
        "grpo-zero2": {"zero_stage": 2, **WITH_KL},
        "grpo-zero3+": {"zero_stage": 3, **GRPO},
        "ppo-zero3-uncacheable": {"zero_stage": 3, **UNCACHEABLE},
        "ppo-pipeline-uncacheable": {"pipeline_parallel_size": 2, **UNCACHEABLE},
        "tools-zero3": {"zero_stage": 3, **TOOLS},
        "tools-pipeline": {"pipeline_parallel_size": 2, **TOOLS},
        "tools-tensor": {"model_parallel_size": 2, **TOOLS},
        "distill-ddp+": DISTILL,
        "distill-tensor": {"model_parallel_size": 2, **DISTILL, "divergence": "reverse"},
        "distill-pipeline+": {"layers_per_stage": [1, 3], **DISTILL},
        "distill-zero1": {"zero_stage": 1, **DISTILL, "distill_temperature": 2},
        "distill-zero2-bf16": {"zero_stage": 2, "bf16": True, **DISTILL},
        "distill-zero3+": {"zero_stage": 3, **DISTILL},
        "distill-zero3-init": {"zero_stage": 3, "zero_init": True, **DISTILL, **SHARING},
        "packed-distill-pipeline": {"pipeline_parallel_size": 2, "task": "distill", "teacher": "base", **PACKED},
        "distill-own-ddp": ON_POLICY,
        "distill-own-tensor": {"model_parallel_size": 2, **ON_POLICY, **SHARING},
        "distill-own-pipeline": {"pipeline_parallel_size": 2, **ON_POLICY},
        "distill-own-zero2": {"zero_stage": 2, **ON_POLICY},
        "distill-own-zero3+": {"zero_stage": 3, **ON_POLICY, **SHARING},
        "reward-zero3": {"zero_stage": 3, "task": "reward", **PAIRS},
        "reward-pipeline": {"pipeline_parallel_size": 2, "task": "reward", **PAIRS},
        "own-task-zero3": {"zero_stage": 3, "task": "imitate", **RAGGED},
        "own-task-pipeline": {"pipeline_parallel_size": 2, "task": "imitate", **RAGGED},
        "own-task-tensor": {"model_parallel_size": 2, "task": "imitate", **RAGGED},
        "ddp-own-optimizer+": ROW_NORMED,
        "zero1-adagrad+": {"zero_stage": 1, **ADAGRAD},
        "zero2-own-optimizer+": {"zero_stage": 2, "offload_optimizer": True, **SIGN},
        "zero2-sgd-bf16+": {"zero_stage": 2, "bf16": True, **SGD},
        "zero3-adagrad+": {"zero_stage": 3, **ADAGRAD},
        "zero3-own-optimizer+": {"zero_stage": 3, **SIGN},
        "tensor-sgd+": {"model_parallel_size": 2, **SGD},
        "pipeline-own-optimizer+": {"pipeline_parallel_size": 2, **SIGN},
        "zero3-best+": {"zero_stage": 3, **BEST},
        "tensor-best": {"model_parallel_size": 2, **BEST},
        "pipeline-best": {"pipeline_parallel_size": 2, **BEST},
        "experts-ddp+": EXPERTS,
        "experts-tensor": {"model_parallel_size": 2, **BIASED_EXPERTS, "checkpoint_activations": True},
        "experts-pipeline": {"pipeline_parallel_size": 2, **EXPERTS},
        "experts-zero2": {"zero_stage": 2, **BIASED_EXPERTS},
        "experts-zero3-init": {"zero_stage": 3, "zero_init": True, **EXPERTS},
        "experts-zero3-lora": {"zero_stage": 3, **BIASED_EXPERTS, **EXPERT_LORA},
        "experts-mixtral-zero2": {"zero_stage": 2, **MIXTRAL},
        "experts-mixtral-zero3": {"zero_stage": 3, **MIXTRAL, "split": "9,1", "eval_interval": 2},
        "seq2seq-ddp+": SEQ2SEQ,
        "seq2seq-tensor": {"model_parallel_size": 2, **SEQ2SEQ},
        "seq2seq-zero3+": {"zero_stage": 3, **SEQ2SEQ},
        "seq2seq-zero2-lora": {"zero_stage": 2, **LORA, **SEQ2SEQ},
        "dpo-ddp+": {"task": "dpo", **PAIRS},
        "dpo-turns-ddp": TURNS,
        "dpo-turns-zero3": {"zero_stage": 3, **TURNS},
        "dpo-turns-pipeline": {"pipeline_parallel_size": 2, **TURNS},
        "dpo-pipeline": {"pipeline_parallel_size": 2, "task": "dpo", **PAIRS},
    },
    8: {
        "tensor-data-zero1+": {"model_parallel_size": 2, "zero_stage": 1, **RAGGED},
        "pipeline-tensor-data": {"model_parallel_size": 2, "pipeline_parallel_size": 2, **RAGGED},
        "pipeline-tensor-data-zero1+": {"model_parallel_size": 2, "pipeline_parallel_size": 2, "zero_stage": 1},
        "four-stages": {"pipeline_parallel_size": 4, **HOOKED},
    },
}
#: Half a run in the first layout, and the rest in the second.
SWITCHES = {
    "zero3-to-tensor": ({"zero_stage": 3}, {"model_parallel_size": 2}),
    "tensor-to-zero1": ({"model_parallel_size": 2}, {"zero_stage": 1}),
    "zero3-to-tensor-adagrad": ({"zero_stage": 3, **ADAGRAD}, {"model_parallel_size": 2, **ADAGRAD}),
    "tensor-to-zero1-sgd": ({"model_parallel_size": 2, **SGD}, {"zero_stage": 1, **SGD}),
    "pipeline-to-ddp": ({"pipeline_parallel_size": 2}, {}),
}
#: Each with a part of the message.
REFUSED = {
    "zero3-drops-layers": (UNPERSISTED | DROPS_LAYERS, r"call different ones: one rank has transformer\.layers\.\d "),
    "zero3-picks-in-a-layer": ({"zero_stage": 3, **PICKS_IN_A_LAYER}, r"gradients differ in order.*\.1\.mlp\..*\.even"),
}


def spread(settings, ranks):
    stages = settings.get("pipeline_parallel_size", len(settings.get("layers_per_stage", [0])))
    return (
        BASE
        | settings
        | {"gradient_accumulation_steps": MICRO_BATCHES * stages * settings.get("model_parallel_size", 1) // ranks}
    )


def alone(settings):
    return spread({key: value for key, value in settings.items() if key not in LAYOUT_KEYS}, 1)


def train(settings):
    """In half precision each engine rounds in its own way, and would sample other tokens. So there they are fixed."""

    def fixed(logits, temperature, draws):
        return (draws * logits.size(1)).long(), *draw_tokens(logits, temperature, draws)[1:]

    if hasattr(optimizers, settings.get("optimizer", "")):
        settings = settings | {"optimizer": getattr(optimizers, settings["optimizer"])}
    is_half = settings.get("bf16") or settings.get("fp16")
    with mock.patch("sat.rlhf.rollouts.draw_tokens", fixed if is_half else draw_tokens), warnings.catch_warnings():
        if settings.get("mixins") == UNCACHEABLE["mixins"]:
            warnings.filterwarnings("ignore", "Generating without the KV cache")
        with scripted():  # which affects only runs with tools
            return sat.train(settings)


def run(name, settings, ranks):
    model = train(spread(settings, ranks) | {"save": name})
    size = settings.get("model_parallel_size", 1)
    saved = sat.AutoModel.from_pretrained(name, overwrite_args={"model_parallel_size": size})[0]
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    example = torch.ones(1, 3, 16, 16) if settings.get("train_data") == "photos" else torch.tensor([[5, 6, 7]])
    noise = {"noise": torch.arange(16)[None]} if settings.get("task") == "mae" else {}
    if settings.get("task") == "seq2seq":
        noise = {"decoder_input_ids": example}
    torch.testing.assert_close(model(example, **noise)[0], saved(example, **noise)[0])
    if name.endswith("+"):
        for stop in (2, None):
            train(spread(settings, ranks) | {"save": f"{name}resumed", "exit_interval": stop})


def switch(name, layouts, ranks):
    for layout, stop in zip(layouts, (2, None), strict=True):
        sat.train(spread(layout, ranks) | {"save": name, "exit_interval": stop})


def refuse(name, case, ranks):
    settings, message = case
    with pytest.raises(ShardingError, match=message):
        sat.train(spread(settings, ranks))


def start_ranks(timeout=60):
    """Join the launch, with sat's warnings as errors, and return its size."""
    warnings.simplefilter("error", SatWarning)
    sat.mpu.groups.start_distributed(datetime.timedelta(seconds=timeout))
    return dist.get_world_size()


def run_jobs(jobs, wanted, stops_at_failure=True):
    """Run those of the (function, name, settings) that are `wanted`, and report how each ended on this rank."""
    ranks, report = dist.get_world_size(), {}
    for job, name, settings in jobs:
        if name in wanted:
            try:
                job(name, settings, ranks)
                report[name] = ""
            except Exception:
                report[name] = f"Rank {dist.get_rank()}: {traceback.format_exc()}"
                if stops_at_failure:
                    raise
            finally:
                Path(f"report-{ranks}-{dist.get_rank()}.json").write_text(json.dumps(report))


def main(wanted):
    import deepspeed

    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it works on a CPU, slowly
    ranks = start_ranks()
    jobs = [(run, *pair) for pair in RUNS[ranks].items()]
    if ranks == 2:
        jobs += [(switch, *pair) for pair in SWITCHES.items()] + [(refuse, *pair) for pair in REFUSED.items()]
    run_jobs(jobs, wanted)


if __name__ == "__main__":
    main(sys.argv[1:])
