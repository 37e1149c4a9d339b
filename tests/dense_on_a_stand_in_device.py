"""Run as a script, with the stand-in device on the path: the dense decoders' own code mixes no devices."""

import fake_cuda
import torch

from chatglm_by_hand import PAD, chatglm, text
from sat.model import GPTNeoXModel, GraniteModel, OLMo3Model, Phi3Model, SmolLM3Model
from support import close, tiny

longrope = {"rope_type": "longrope", "factor": 2, "original_max_position_embeddings": 9}
longrope |= {"short_factor": [1, 1, 1, 1], "long_factor": [2, 3, 4, 5]}
real = text() != PAD
calls = [
    lambda model: model(text())[0],
    lambda model: model(text(), attention_mask=real)[0],
    lambda model: model(text(), attention_mask=real, labels=text()).loss,
    lambda model: model.loss(text(), attention_mask=real),
    lambda model: model.generate(text(7), attention_mask=real[:, :7], max_new_tokens=5),
]


def with_past(model):
    layers = model(text(9))[1:]
    return model(torch.cat([text(9), text()[:, -1:]], 1), past_key_values=[x["past_key_values"] for x in layers])[0]


def with_boolean_mask(model):
    return model(text(), attention_mask=torch.ones(1, 1, 10, 10).triu(1).bool())[0]


for model, more in [
    (tiny(GPTNeoXModel), []),
    (tiny(Phi3Model, rotary_scaling=longrope), []),
    (tiny(OLMo3Model, sliding_window=3, sliding_layers=[0], sliding_rotary_base=5), []),
    (tiny(SmolLM3Model, nope_layers=[1]), []),
    (tiny(GraniteModel, embedding_multiplier=2, residual_multiplier=0.5, logits_scaling=2), []),
    (chatglm(1), [with_past, with_boolean_mask]),
    (chatglm(2), [with_past, with_boolean_mask]),
]:
    expected = [call(model) for call in calls + more]
    model.cuda()
    close([call(model).cpu() for call in calls + more], expected)
    rows = text().cuda()
    fake_cuda.SYNCS.clear()
    model(rows)
    # One read checks the token ids. The first ChatGLM also finds its two tokens, and any 4-D mask takes three.
    allowed = 5 if type(model).__name__ == "ChatGLMModel" else 1
    assert sum(fake_cuda.SYNCS.values()) <= allowed, (type(model), fake_cuda.SYNCS)
