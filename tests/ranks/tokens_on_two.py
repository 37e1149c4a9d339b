"""New tokens and a half-precision base on two ranks, against one whole model or plain data parallelism."""

import torch
from safetensors.torch import load_file

import sat
from ranks.harness import gathered, on_first_rank, run_checks
from runs import BASE, lines, weights
from sat import AutoModel
from sat.model import MistralModel
from sat.model.mixins import LoraMixin
from support import byte_tokenizer, close, gradients, ids, plain_loss, randomize, tiny

#: They fill the spare rows of both ranks, and then grow the table.
NEW = [f"<{number}>" for number in range(750)]


def load(folder, size):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size})[0]


def write_base(folder, rows, dtype=torch.float32, **settings):
    model = tiny(MistralModel, vocab_size=rows, model_parallel_size=1, **settings).to(dtype)
    model.tokenizer = byte_tokenizer()
    on_first_rank(lambda: model.save_pretrained(folder, "hf"))
    return folder


def check_a_split_model_gets_the_rows_and_gradients_of_a_whole_one(folder):
    for rows, tied, new in ((997, True, NEW), (1003, False, NEW), (1003, False, NEW[:2])):
        place = folder / f"{rows}-{len(new)}"
        base = write_base(place / "base", rows, tie_word_embeddings=tied)
        whole, split, tokens = load(base, 1), load(base, 2), ids(vocab=257 + len(new))
        tokens[:, 3] = 258
        for model in (whole, split):
            model.add_tokens(new)
        close(gathered(split, split.state_dict()), dict(whole.state_dict()), 0)
        for model in (whole, split):
            model.add_mixin("lora", LoraMixin(targets=[]))
            randomize(model.train_only("lora"), 3, trainable_only=True)
        expected = gradients(whole, whole.loss(tokens))
        close(gradients(split, split.loss(tokens)), expected, 1e-4)
        close(gradients(split, plain_loss(split(tokens)[0], tokens)), expected, 1e-4)
        split.save_mixin("lora", place / "adapter")
        assert all("token_rows" in key for key in load_file(place / "adapter/mixin.safetensors"))
        close(load(place / "adapter", 2)(tokens)[0], whole(tokens)[0], 1e-4)
        split.get_mixin("lora").merge_lora()
        split.save_pretrained(place / "merged", "hf")
        close(load(place / "merged", 1)(tokens)[0], whole(tokens)[0], 1e-4)


def check_every_engine_trains_new_rows_on_a_base_that_stays_in_bf16(folder):
    base = write_base(folder / "base", 1003, torch.bfloat16, tie_word_embeddings=True)
    config = BASE | {"model": str(base), "bf16": True, "add_tokens": NEW, "train_iters": 3}
    config |= {"mixins": {"lora": {"class": "LoraMixin", "r": 2}}}
    layouts = {
        "ddp": {},
        "zero1": {"zero_stage": 1},
        "zero2": {"zero_stage": 2},
        "zero3": {"zero_stage": 3, "zero_init": True},
        "pipeline": {"pipeline_parallel_size": 2, "gradient_accumulation_steps": 2},
        "tensor": {"model_parallel_size": 2, "gradient_accumulation_steps": 2},
    }
    for name, layout in layouts.items():
        sat.train(config | layout | {"save": str(folder / name), "exit_interval": 2})
        model = sat.train(config | layout | {"save": str(folder / name)})
        assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.bfloat16}, name
        assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}, name
        close(*(torch.tensor([line["loss"] for line in lines(folder / run)]) for run in (name, "ddp")), 5e-3)
        saved, expected = weights(folder / name), weights(folder / "ddp")
        for key, tensor in saved.items():
            close(tensor, expected[key], 2e-2 if "matrix_" in key or "token_rows" in key else 0)


def check_fp16_trains_on_a_base_that_stays_in_fp16(folder):
    base = write_base(folder / "fp16-base", 1003, torch.float16)
    config = BASE | {"model": str(base), "fp16": True, "initial_loss_scale": 16, "add_tokens": NEW[:2]}
    config |= {"mixins": {"lora": {"class": "LoraMixin", "r": 2}}}
    sat.train(config | {"model": {"name": str(base), "dtype": "float32"}, "save": str(folder / "wide")})
    layouts = {
        "fp16-ddp": {},
        "fp16-pipeline": {"pipeline_parallel_size": 2, "gradient_accumulation_steps": 2},
        "fp16-tensor": {"model_parallel_size": 2, "gradient_accumulation_steps": 2},
    }
    for name, layout in layouts.items():
        sat.train(config | layout | {"save": str(folder / name), "exit_interval": 2})
        model = sat.train(config | layout | {"save": str(folder / name)})
        assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.float16}, name
        close(*(torch.tensor([line["loss"] for line in lines(folder / run)]) for run in (name, "wide")), 2e-3)


if __name__ == "__main__":
    run_checks(globals())
