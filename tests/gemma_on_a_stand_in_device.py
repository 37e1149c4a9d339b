"""Run as a script, with the stand-in device on the path: Gemma and sinks give the CPU's results, with no host reads."""

import fake_cuda
import torch

from sat.model import Gemma2Model, Gemma3Model, Gemma4Model
from sat.model.official.blocks import AttentionSinkMixin
from support import close, ids, tiny

SHARED = {"num_layers": 4, "max_sequence_length": 256, "sliding_window": 4, "sliding_layers": [0, 2], "logit_cap": 3}
PLACES = ("gemma", "scores", "cross_layer", "layernorm", "rotary")

for cls, settings in [
    (Gemma2Model, {"attention_score_cap": 2}),
    (Gemma3Model, {}),
    (Gemma4Model, {"num_key_sharing_layers": 2, "layer_embedding_size": 4, "global_keys_are_values": True}),
    (Gemma4Model, {"num_experts": 4}),
]:
    model, text = tiny(cls, **SHARED, **settings), ids(2, 140)
    model.add_mixin("sinks", AttentionSinkMixin(4, 4))
    loss, generated = model.loss(text), model.generate(text, max_new_tokens=3)
    model.cuda()
    fake_cuda.SYNCS.clear()
    on_device = model.loss(text)
    on_device.backward()
    close(on_device.cpu(), loss, 1e-4)
    assert torch.equal(model.generate(text, max_new_tokens=3).cpu(), generated)
    assert not [place for place, _ in fake_cuda.SYNCS if any(name in place for name in PLACES)], fake_cuda.SYNCS
