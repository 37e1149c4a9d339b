"""Writes a tiny sample of each format, with what it must give. When a format's version rises, run this on a new folder:

    python tests/stored_formats.py /tmp/v3 && mv /tmp/v3 tests/fixtures

A manifest records where its base was, so write them in a place whose name says nothing of you.
The old folders stay as they are, for every later release to open.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import sat
from runs import BASE, MODEL, figures, lines
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.resources.archive import write_record
from sat.resources.urls import ArchiveUrl
from sat.tokenization import Tokenizer
from sat.training import Callback
from support import byte_tokenizer, randomize, tiny

SIZES = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 16, "max_sequence_length": 16}
RUN = BASE | {"model": MODEL | SIZES, "train_data": "tokens.jsonl", "seq_length": 6}
#: Its checkpoint also has the critic, the reference, the adapted KL penalty and the place in the pretraining text.
PPO = {"task": "ppo", "model": "policy", "train_data": "prompts.txt", "reward": "letters", "max_new_tokens": 3}
PPO |= {"num_rollouts": 4, "batch_size": 2, "train_iters": 3, "lora_rank": 2, "lr": 1e-2, "adam_eps": 1e-3}
PPO |= {"kl_target": 0.01, "kl_horizon": 8, "ptx_data": "tokens.jsonl", "text_length": 6}
PPO |= {"samples": 0, "tensorboard": False}
#: Its frozen weights are stored once, and its base has a companion file and an attribute that was changed by hand.
LORA = RUN | {"model": "edited", "mixins": {"lora": {"class": "LoraMixin", "r": 2}}}
#: Its folder has a best.json, and its trainer.json the best step, a callback's state and the optimizer's description.
BEST = RUN | {"valid_data": "tokens.jsonl", "test_data": "tokens.jsonl", "eval_interval": 1, "keep_best": "val_error"}
BEST |= {"optimizer": "torch.optim.SGD", "optimizer_args": {"momentum": 0.9}}
del BEST["adam_eps"]
TOKENS = torch.tensor([[3, 1, 4, 15, 9]])
URL = "https://example.com/model.zip"


def logits(model):
    with torch.no_grad():
        return model(TOKENS)[0][0, -1].tolist()


class CountsValidations(Callback):
    """Logs an error that rises with each validation, so the first step is the best unless the count is lost."""

    count = 0

    def on_evaluate(self, state):
        self.count += 1
        state.log({"val_error": self.count})

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def half_run(config, name, callbacks=()):
    """Leaves two steps of the run under `name`. Returns the model of the whole run, which is in "finished"."""
    sat.train(config | {"save": name, "exit_interval": 2}, callbacks=[cls() for cls in callbacks])
    for spare in [*Path(name).glob("*.png"), *Path(name).glob(".lock")]:
        spare.unlink()
    shutil.rmtree(Path(name, "logs"))
    return sat.train(config | {"save": "finished"}, callbacks=[cls() for cls in callbacks])


def write_ppo():
    policy = tiny(**SIZES | {"vocab_size": 257, "hidden_size": 4})
    policy.tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
    policy.save_pretrained("policy")
    Path("prompts.txt").write_text("a\nbb\nccc\ndd\ne\n")
    expected = {"ppo": logits(half_run(PPO, "ppo")), "last_round": figures(Path("finished"))[-1]}
    for spare in ("finished", "policy"):
        shutil.rmtree(spare)
    return expected


def write_lora_run():
    model = tiny(**SIZES)
    model.transformer.final_layernorm.eps = 0.5
    model.save_pretrained("edited")
    Path("edited/generation_config.json").write_text('{"temperature": 0.6}')
    expected = {"lora-run": logits(half_run(LORA, "lora-run"))}
    for spare in ("finished", "edited"):
        shutil.rmtree(spare)
    return expected


def write_best_run():
    expected = {"best": logits(half_run(BEST, "best-run", [CountsValidations])), "lines": figures(Path("finished"))}
    Path("best-run.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("finished")


def write_adapters():
    """Each carries an embedding that has trained beside the LoRA."""
    tiny(**SIZES).save_pretrained("hf", "hf")
    model = sat.AutoModel.from_pretrained("hf")[0]
    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora", "transformer.word_embeddings"), seed=1, trainable_only=True)
    model.save_mixin("lora", "carrying")
    model.save_mixin("lora", "peft", "peft")
    return {"carrying": logits(model)}


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    model, expected = tiny(**SIZES), {}
    model.save_pretrained("pt", "pt")
    write_record(Path("pt"), ArchiveUrl.parse(URL, None), "0" * 64)
    expected["pt"] = logits(model)
    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora"), trainable_only=True).save_pretrained("whole")
    convert_checkpoint("whole", "split", model_parallel_size=2)
    shutil.rmtree("whole")
    model.save_mixin("lora", "adapter")
    expected["split"] = logits(model)
    for bits in (8, 4):
        (model := tiny(**SIZES)).add_mixin("quantize", QuantizeMixin(bits))
        model.save_pretrained(f"int{bits}")
        expected[f"int{bits}"] = logits(model)
    Path("tokens.jsonl").write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in torch.randint(16, (8, 6)).tolist())
    )
    model = half_run(RUN, "run")
    expected |= {"run": logits(model), "losses": [line["loss"] for line in lines(Path("finished"))]}
    shutil.rmtree("finished")
    write_best_run()
    Path("expected.json").write_text(json.dumps(expected | write_ppo() | write_lora_run() | write_adapters()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
