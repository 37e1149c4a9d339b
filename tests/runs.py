"""Configs, data, mixins and a task for tiny training runs, and readers for what a run leaves in its folder."""

import json
import random
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from sat import AutoModel, BaseMixin, last_positions, non_conflict
from sat.model.mixins import LoraMixin, RewardHeadMixin
from sat.rlhf import register_reward
from sat.tokenization import Tokenizer
from sat.training import LanguageTask, Task
from support import byte_tokenizer, randomize, tiny

MODEL = {"model_class": "GPT2Model", "num_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
MODEL |= {"vocab_size": 1003, "max_sequence_length": 16, "tie_word_embeddings": True, "init_method_std": 0.1}
#: The clipping is active, and the large epsilon keeps Adam from magnifying the rounding in gradients that are zero.
BASE = {"model": MODEL, "train_data": "generated:100", "seq_length": 12, "batch_size": 2, "train_iters": 4}
BASE |= {"lr": 1e-2, "adam_eps": 1e-4, "clip_grad": 0.5, "weight_decay": 0.1, "log_interval": 1, "tensorboard": False}
DROPOUT = MODEL | {"hidden_dropout": 0.1, "attention_dropout": 0.1}


class RunningSum(BaseMixin):
    """Mixes positions but keeps no state, so that decoding with the KV cache would give other logits."""

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        output, real = old_impl(hidden_states, **kw_args), kw_args["real_tokens"]
        return output + 0.3 * (output if real is None else output * real[..., None]).cumsum(1)


class Relay(BaseMixin):
    """Has a weight that every layer uses, and hands tensors from each layer to the next."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((32,), 0.3))

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        kw_args["output_cross_layer"].update(
            earlier=hidden_states.tanh(), depth=torch.tensor([kw_args["layer_id"] + 1])
        )
        skip = kw_args["earlier"] / kw_args["depth"] if kw_args["layer_id"] else 0
        return old_impl(hidden_states, mask, **kw_args) + self.gain * skip


class Smear(BaseMixin):
    """Adds the position before to each MLP's input. It starts at zero, and declares nothing.

    With `leaks` it ignores where documents start.
    """

    def __init__(self, leaks=False):
        super().__init__()
        self.gain, self.leaks = torch.nn.Parameter(torch.zeros(32)), leaks

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        marks = kw_args | {"document_ids": None} if self.leaks else kw_args
        return old_impl(hidden_states + self.gain * last_positions(self, hidden_states, 2, marks)[:, :, 0], **kw_args)


class Poison(BaseMixin):
    """Makes the gradient NaN for any batch that holds `token`, and leaves its loss finite."""

    def __init__(self, token):
        super().__init__()
        self.token = token

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        words = old_impl(input_ids, **kw_args)
        if words.requires_grad and (input_ids == self.token).any():
            words.register_hook(lambda grad: grad * torch.nan)
        return words


class Imitate(LanguageTask):
    """Learns the predictions of the model in the folder "base". It is written as a user's task would be."""

    name = "imitate"
    reductions: ClassVar = {"largest_kl": "max", "tokens_seen": "sum"}
    evaluate = Task.evaluate

    def add_models(self, model):
        self.add_model("teacher", AutoModel.from_pretrained("base")[0].requires_grad_(False), saved=False)

    def prepare_batch(self, batch):
        teacher = self.extra_models["teacher"]
        return batch | {"target": self.run.infer(lambda _, ids: teacher(ids)[0].log_softmax(-1), batch["input_ids"])}

    def loss(self, model, batch):
        log_probs, is_real = model(batch["input_ids"])[0].log_softmax(-1), batch["labels"][:, 1:] != -100
        kl = (batch["target"].exp() * (batch["target"] - log_probs)).sum(-1)[:, :-1] * is_real
        return kl.sum(), {"largest_kl": kl.max(), "tokens_seen": is_real.sum()}


@register_reward
def letters(prompts, responses):
    return [
        sum(map(str.isascii, response)) / 2 + len(prompt) / 50
        for prompt, response in zip(prompts, responses, strict=True)
    ]


def write_preferences(folder):
    """A policy whose responses end at all lengths, a reward model over it, prompts, and pairs of which "a"s win."""
    policy = tiny(**{key: MODEL[key] for key in MODEL if key != "model_class"}, eos_token_id=tuple(range(256, 400)))
    policy.tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
    policy.save_pretrained(folder / "policy")
    policy.add_mixin("lora", LoraMixin(r=2))
    policy.add_mixin("score", RewardHeadMixin(32))
    randomize(policy.train_only("lora", "score"), trainable_only=True).save_pretrained(folder / "judge")
    (folder / "prompts.txt").write_text("".join(f"{'p' * (number % 4)}{number}\n" for number in range(30)))
    pairs = [{"prompt": f"{n}:", "chosen": "a" * (1 + n % 5), "rejected": "b" * (1 + n % 3)} for n in range(30)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder


def write_ragged(path, count=23):
    """Documents of very different lengths. Only the eleventh has the token 1002."""
    chance = random.Random(0)
    documents = [[chance.randrange(2, 1000) for _ in range(chance.choice([2, 3, 11, 12]))] for _ in range(count)]
    documents[10][0] = 1002
    path.write_text("".join(json.dumps({"input_ids": document}) + "\n" for document in documents))
    return str(path)


def write_chats(path):
    """Twelve exchanges of unequal lengths, as token ids with labels. They fill four rows of 12 tokens."""
    chance, records = random.Random(0), []
    for length in (7, 3, 2, 5, 5, 2, 9, 3, 4, 2, 2, 3):
        tokens, prompt = [chance.randrange(2, 1000) for _ in range(length)], chance.randrange(1, length)
        records.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_photos(folder, broken=False):
    """Two classes of smooth pictures in many sizes, one reddish and one bluish."""
    chance = np.random.default_rng(0)
    for number in range(20):
        colours = chance.integers(0, 160, (3, 3, 3), np.uint8)
        colours[..., 2 * (number % 2)] += 90
        path = folder / ("red", "blue")[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(colours).resize((20 + number, 40 - number), Image.Resampling.BICUBIC).save(path)
    if broken:
        (folder / "red/12.png").write_bytes((folder / "red/12.png").read_bytes()[:100])
    return str(folder)


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def figures(folder):
    """Return the run's metrics without the speed, which is the only one that may differ between equal runs."""
    measured = ("tokens_per_second", "samples_per_second", "mfu", "peak_memory_gb")
    return [{key: value for key, value in line.items() if key not in measured} for line in lines(folder)]


def weights(folder):
    return AutoModel.from_pretrained(folder, dtype="auto")[0].state_dict()


def optimizer_state(folder):
    tag = (folder / "latest").read_text()
    return [load_file(path) for path in sorted((folder / tag).glob("*_states.*")) if "model" not in path.name]


def as_version_1(run):
    """Rewrite a run in format version 1, which recorded no fingerprints, stretches or frozen set."""
    for step in (path.parent for path in run.glob("*/trainer.json")):
        state, manifest = (json.loads((step / name).read_text()) for name in ("trainer.json", "manifest.json"))
        state["identity"] = {key: value for key, value in state["identity"].items() if key != "fingerprints"}
        state = {key: value for key, value in state.items() if key != "stretches"} | {"version": 1}
        state["task"].pop("new_head_has_bias", None)
        for recipe in manifest["mixins"]:
            recipe["kwargs"] = {
                k: v for k, v in recipe["kwargs"].items() if k not in ("label_names", "response_prefix")
            }
        (step / "trainer.json").write_text(json.dumps(state))
        (step / "manifest.json").write_text(json.dumps(manifest | {"frozen": []}))
        (step / "checksums.json").unlink()
    (run / "run.json").write_text(json.dumps({"format": "sat-run", "version": 1, "config": state["config"]}))
