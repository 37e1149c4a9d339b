"""Writes a tiny sample of each format, with what it must give. When a format's version rises, run this on a new folder:

    python tests/stored_formats.py tests/fixtures/v2

The old folders stay as they are, for every later release to open.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import sat
from runs import BASE, MODEL, lines
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.resources.home import write_record
from sat.resources.source import Source
from support import randomize, tiny

SIZES = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 16, "max_sequence_length": 16}
RUN = BASE | {"model": MODEL | SIZES, "train_data": "tokens.jsonl", "seq_length": 6}
TOKENS = torch.tensor([[3, 1, 4, 15, 9]])
URL = "https://example.com/model.zip"


def logits(model):
    with torch.no_grad():
        return model(TOKENS)[0][0, -1].tolist()


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    model, expected = tiny(**SIZES), {}
    model.save_pretrained("pt", "pt")
    write_record(Path("pt"), Source.parse(URL, None), "0" * 64)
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
    sat.train(RUN | {"save": "run", "exit_interval": 2})
    model = sat.train(RUN | {"save": "finished"})
    expected |= {"run": logits(model), "losses": [line["loss"] for line in lines(Path("finished"))]}
    for spare in ("finished", "run/logs"):
        shutil.rmtree(spare)
    for spare in ("run/loss.png", "run/.lock"):
        Path(spare).unlink(missing_ok=True)
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
