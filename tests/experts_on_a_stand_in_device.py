"""Run as a script, with the stand-in device on the path: experts give the CPU's results, and make few host reads."""

import tempfile

import fake_cuda
import torch

from sat import AutoModel
from sat.model import GLM4MoEModel, GptOssModel, MixtralModel, Qwen3MoEModel
from sat.model.mixins import LoraMixin, QuantizeMixin
from support import gradients, ids, same_weights, tiny

SIZES = {"num_experts": 16, "inner_hidden_size": 16}


def host_reads(model, tokens, trains):
    """Count the syncs that experts and routers cause in one pass. Also return its logits."""
    fake_cuda.SYNCS.clear()
    with torch.set_grad_enabled(trains):
        logits = model(tokens)[0]
        if trains:
            gradients(model, logits.float().sin().sum())
    places = ("experts", "grouped", "routers", "model.layers")
    return sum(n for (place, _), n in fake_cuda.SYNCS.items() if any(name in place for name in places)), logits


def check(model, most):
    model.bfloat16()
    inputs = [(ids(), True), (ids(1, 1), False)]
    expected = [host_reads(model, *one)[1].float() for one in inputs]
    model.cuda()
    for (tokens, trains), logits in zip(inputs, expected, strict=True):
        reads, output = host_reads(model, tokens.cuda(), trains)
        assert reads <= most, (type(model), fake_cuda.SYNCS)
        assert (output.float().cpu() - logits).norm() < 0.05 * logits.norm()


for cls in (Qwen3MoEModel, GLM4MoEModel, GptOssModel):
    check(tiny(cls, **SIZES), most=0)
for rank in (8, 3):
    adapted = tiny(Qwen3MoEModel, **SIZES)
    adapted.add_mixin("quantize", QuantizeMixin(4, group_size=8))
    adapted.add_mixin("lora", LoraMixin(r=rank, targets="experts"))
    check(adapted.train_only("lora"), most=0)
check(tiny(MixtralModel, stack_experts=True, **SIZES), most=0)
check(tiny(MixtralModel, **SIZES), most=2)  # one for each layer

with tempfile.TemporaryDirectory() as folder:
    tiny(Qwen3MoEModel, **SIZES).save_pretrained(folder)
    streamed, afterwards = (AutoModel.from_pretrained(folder, device="cuda", quantize=bits)[0] for bits in (8, None))
    afterwards.add_mixin("quantize", QuantizeMixin(8))
    assert all(tensor.is_cuda for tensor in streamed.state_dict().values())
    same_weights(streamed.cpu(), afterwards.cpu())
