"""Run as a script in an empty folder, with the stand-in device on the path: a micro-batch has no host sync."""

import json
from collections import Counter
from pathlib import Path

import fake_cuda
import pytest
import torch

import sat
from ranks.training import MAE, PAIRS, VIT
from runs import BASE, DROPOUT, MODEL, lines, write_chats, write_photos, write_preferences, write_ragged
from sat.errors import InputError
from sat.model import BertModel, GPT2Model, T5Model
from sat.training import LanguageTask
from sat.training.engines.ddp import DDPEngine
from support import byte_tokenizer, close, ids, tiny

# The log asks for these, which the stand-in lacks.
torch.cuda.get_device_name, torch.cuda.max_memory_allocated = lambda *_: "NVIDIA H100", lambda *_: 1 << 30

accumulate, in_micro_batches, optimizers = DDPEngine.accumulate, Counter(), []


def counted(engine, batches, factor):
    fake_cuda.SYNCS.clear()
    metrics = accumulate(engine, batches, factor)
    in_micro_batches.update(fake_cuda.SYNCS)
    optimizers.append(engine.optimizer)
    return metrics


def syncs_of(name, settings, model=None):
    """Train for two steps, check the losses against the CPU's, and return the syncs in the four micro-batches."""
    config = BASE | settings | {"train_iters": 2, "epochs": None, "gradient_accumulation_steps": 2, "eval_interval": 2}
    if model is not None:
        del config["model"]
    losses = []
    for device in ("cpu", "cuda"):
        in_micro_batches.clear()
        sat.train(config | {"device": device, "save": f"{name}-{device}"}, model and model())
        losses.append([line["loss"] for line in lines(Path(f"{name}-{device}")) if "loss" in line])
    assert losses[1] == pytest.approx(losses[0], rel=2e-2 if settings.get("bf16") else 1e-4), name
    assert optimizers[-1].defaults["fused"]
    return in_micro_batches


class OwnLoss(LanguageTask):
    name = "own_loss"

    def loss(self, model, batch):
        assert {x.device for x in batch.values()} == {model.device}
        return super().loss(model, batch)


class OwnModel(GPT2Model):
    def loss(self, input_ids, labels, **kw_args):
        assert input_ids.device == labels.device == self.device
        return super().loss(input_ids, labels, **kw_args)


DDPEngine.accumulate = counted
write_preferences(Path())
write_photos(Path("photos"))
for cls, options in ((BertModel, {}), (T5Model, {"eos_token_id": 256})):
    model = tiny(cls, vocab_size=257, **options)
    model.tokenizer = byte_tokenizer()
    model.save_pretrained(cls.__name__)
Path("labelled.tsv").write_text("text\tlabel\n" + "".join(f"{'ab'[n % 2] * (1 + n % 5)}\t{n % 2}\n" for n in range(16)))
answers = [{"prompt": "p" * (1 + n % 4), "response": "r" * (1 + n % 3)} for n in range(16)]
Path("answers.jsonl").write_text("".join(json.dumps(answer) + "\n" for answer in answers))
ragged, chats = {"train_data": write_ragged(Path("ragged.jsonl"))}, {"train_data": write_chats(Path("chats.jsonl"))}
small = MODEL | {"num_layers": 2}
llama = small | {"model_class": "LLaMAModel", "num_multi_query_heads": 2}
experts = small | {"num_experts": 4, "inner_hidden_size": 16}
lora = {"mixins": {"lora": {"class": "LoraMixin", "r": 2}}, "train_only": "lora"}

for name, settings in {
    "plain": {"model": small},
    "recomputed": {"model": DROPOUT | {"attention_dropout": 0, "checkpoint_activations": True}},
    "flat": {"model": small, "packing": False, **ragged},
    "padded": {"model": small, "packing": False, "mixins": {"sum": {"class": "RunningSum"}}, **ragged},
    "packed": {"model": llama, **chats, **lora},
    "experts": {"model": experts | {"model_class": "Qwen3MoEModel"}, "bf16": True, **chats},
    "mixtral": {"model": experts | {"model_class": "MixtralModel", "stack_experts": True}, "bf16": True, **chats},
    "dpo": PAIRS | {"task": "dpo"},
    "reward": PAIRS | {"task": "reward"},
    "classify": {"task": "classify", "model": "policy", "train_data": "labelled.tsv"},
    "seq2seq": {"task": "seq2seq", "model": "T5Model", "train_data": "answers.jsonl"},
    "vit": VIT,
    "mae": MAE,
}.items():
    assert not syncs_of(name, settings), (name, in_micro_batches)

# Experts that are modules of their own need their numbers of rows on the host: once in each of 2 layers.
assert syncs_of("unstacked", {"model": experts | {"model_class": "MixtralModel"}, "bf16": True}).total() == 4 * 2
# Positions that a hook computes, as BERT's does for padding, are checked on the device.
assert syncs_of("bert", {"task": "classify", "model": "BertModel", "train_data": "labelled.tsv"}).total() <= 4
# A user's code gets its batch on the device.
syncs_of("own_loss", {"model": small, "task": "own_loss", **chats})
syncs_of("own_model", chats, lambda: tiny(OwnModel, vocab_size=1003))

# Bad ids are still found, before the device sees them.
model = tiny().cuda()
for inputs in ({"input_ids": ids() + 97}, {"input_ids": -ids()}, {"input_ids": ids(), "labels": ids() + 97}):
    for device in ("cpu", "cuda"):
        with pytest.raises(InputError, match="vocabulary"):
            model.loss(**{key: x.to(device) for key, x in inputs.items()})
with pytest.raises(InputError, match="context length"):
    model.loss(ids(), position_ids=torch.arange(44, 53)[None])
(edited,) = model.on_device(ids())
close(model.loss(edited).cpu(), model.loss(ids()).cpu())
with pytest.raises(InputError, match="vocabulary"):
    model(edited.add_(97))
