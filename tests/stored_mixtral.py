"""Writes `fixtures/v1/mixtral`: a run stopped halfway, and a LoRA on single experts, with what each should give.

Run it in that folder, with the release that wrote version 1 of the formats on the path, and delete the run's logs.
"""

import tempfile

import torch
from safetensors.torch import save_file

import sat
from sat.model.mixins import LoraMixin

MODEL = {"model_class": "MixtralModel", "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 20}
MODEL |= {"inner_hidden_size": 4, "num_experts": 6, "max_sequence_length": 8, "init_method_std": 0.3}
#: A step has so few tokens that some experts are idle.
RUN = {"model": MODEL, "train_data": "generated:20", "seq_length": 2, "batch_size": 1, "train_iters": 6}
RUN |= {"lr": 1e-2, "adam_eps": 1e-4, "tensorboard": False}
IDS = torch.arange(16).view(2, 8)

if __name__ == "__main__":
    sat.train(RUN | {"save": "run", "exit_interval": 3})
    with tempfile.TemporaryDirectory() as folder:
        model = sat.train(RUN | {"save": folder}).eval()
    logits = {"run": model(IDS)[0].detach()}
    model.add_mixin("lora", LoraMixin(r=2, targets=["dense_h_to_4h", "dense_4h_to_h_3"]))
    for parameter in model.train_only("lora").parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_mixin("lora", "lora")
    save_file(logits | {"lora": model(IDS)[0].detach()}, "logits.safetensors")
