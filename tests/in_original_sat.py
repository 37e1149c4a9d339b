"""Runs under the original SwissArmyTransformer: opens each `pt` folder, and saves its logits beside it."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

import torch

# It assumes a GPU. Its rotary kernel runs in Triton's interpreter.
os.environ["TRITON_INTERPRET"] = "1"
torch.cuda.device = lambda *_: contextlib.nullcontext()
torch.Tensor.cuda = lambda tensor, *_, **__: tensor

import sat.model.official  # noqa: E402
from sat.model import AutoModel  # noqa: E402
from sat.model.finetune import AdapterMixin  # noqa: E402
from sat.model.finetune.lora2 import LoraMixin  # noqa: E402
from sat.model.mixins import MLPHeadMixin, PrefixTuningMixin  # noqa: E402
from sat.training.model_io import load_checkpoint  # noqa: E402

MIXINS = {cls.__name__: cls for cls in (AdapterMixin, LoraMixin, MLPHeadMixin, PrefixTuningMixin)}
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
    sat.mpu.initialize_model_parallel(ranks)

for folder in sys.argv[1:]:
    args = argparse.Namespace(fp16=False, bf16=False, skip_init=True, use_gpu_initialization=False, device="cpu")
    vars(args).update(mode="inference", rank=rank, local_rank=rank, world_size=ranks, model_parallel_size=ranks)
    added = json.loads(Path(folder, "mixin.txt").read_text())
    model, args = AutoModel.from_pretrained(folder, args, build_only=bool(added))
    if added:
        model.add_mixin("mine", MIXINS[added[0]](*added[1:]), reinit=True)
        load_checkpoint(model, args, load_path=folder)
    with torch.no_grad():
        logits = model.eval()(**torch.load(Path(folder, "inputs.pt")))[0]
    torch.save(logits, Path(folder, f"logits-{rank}.pt"))
