"""Run as a script, with the stand-in device on the path: decoding makes one host sync a token, and notices a NaN."""

import fake_cuda
import pytest
import torch

from sat import BaseMixin, non_conflict, tokenwise
from sat.errors import InputError
from sat.generation import grouping
from sat.generation.decoder import Decoder
from sat.generation.loop import decode
from sat.generation.sampling import CallbackStrategy
from sat.model import LLaMAModel, MixtralModel, Qwen3MoEModel
from sat.mpu.groups import SINGLE_RANK
from sat.rlhf.rollouts import draw_tokens
from support import byte_tokenizer, ids, tiny

FEW, MANY = 3, 8
PROMPTS = ids(4)
PADDED = {"attention_mask": (torch.arange(9) >= torch.tensor([0, 7, 3, 7])[:, None]).long()}
SAMPLED = {"temperature": 1.5, "seed": 1}
PENALTIES = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "may_end": False, "eos_token_id": [1]}


class Halve(BaseMixin):
    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) / 2


def generating(model, method="generate", may_end=True, **options):
    def run(steps):
        counts = {"max_new_tokens": steps, "min_new_tokens": 0 if may_end else steps}
        return list(getattr(model, method)(PROMPTS.cuda(), **counts, **options))

    return run


def rolling_out(model):
    """Decode as `sample_responses` does, with ranks that stop together."""

    def run(steps):
        draws = torch.rand(steps, 4, generator=torch.Generator().manual_seed(0)).cuda()
        decoder = Decoder(model.make_stepper(), PROMPTS.cuda(), PADDED["attention_mask"].bool().cuda(), steps, True, {})
        strategy = CallbackStrategy(lambda logits, i: draw_tokens(logits, 0.9, draws[i]), [1], steps, SINGLE_RANK)
        return list(decode(decoder, strategy))

    return run


def check(name, run, expected=1):
    """Count the syncs of a longer call beyond those of a shorter one, which leaves out the prefill's."""
    counts = []
    for steps in (FEW, MANY):
        fake_cuda.SYNCS.clear()
        run(steps)
        counts.append(fake_cuda.SYNCS.copy())
    assert counts[1].total() - counts[0].total() == expected * (MANY - FEW), (name, counts[1] - counts[0])


gpt2, llama = tiny().cuda(), tiny(LLaMAModel).cuda()
gpt2.tokenizer = llama.tokenizer = byte_tokenizer()
llama.add_mixin("halve", Halve())
cases = {
    "greedy": {},
    "padded": PADDED,
    "sampled": SAMPLED | {"top_k": 30, "top_p": 0.9},
    "penalties": PADDED | PENALTIES | SAMPLED,
    "min_new_tokens": {"may_end": False, "eos_token_id": [1]},
    "beams": PADDED | PENALTIES | {"num_beams": 2},
    "biases": SAMPLED | {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {3: 2}},
    "processors": PADDED | SAMPLED | {"logits_processors": [lambda ids, logits: logits + ids[:, -1:]]},
    "logprobs": SAMPLED | {"logprobs": 2, "num_return_sequences": 2},
    "regex": SAMPLED | {"regex": "[a-z]+", "logprobs": 0},
    "beams with a regex": {"regex": "[a-z]+", "num_beams": 2, "num_return_sequences": 2},
    "stream": PADDED | {"method": "stream"},
}
for model in (gpt2, llama):
    for name, options in cases.items():
        check(name, generating(model, **options))
    check("rollouts", rolling_out(model))

# One row ends after the shorter call would have, and so leaves the batch only in the longer one.
new_tokens = torch.stack(generating(gpt2, **SAMPLED)(MANY))[:, 9:].tolist()
check("finished rows", generating(gpt2, eos_token_id=new_tokens[0][FEW], **SAMPLED))
unchanged = {"logits_processors": [lambda ids, logits: logits]}
check("finished rows and processors", generating(gpt2, eos_token_id=new_tokens[0][FEW], **SAMPLED, **unchanged))
with pytest.raises(InputError, match="No token can be chosen"):
    generating(gpt2, logits_processors=[lambda ids, logits: logits - torch.inf])(FEW)

experts = {"num_experts": 8, "inner_hidden_size": 16}
check("experts", generating(tiny(Qwen3MoEModel, **experts, num_experts_per_token=2).bfloat16().cuda()))
check("stacked Mixtral", generating(tiny(MixtralModel, stack_experts=True, **experts).bfloat16().cuda()))
check("Mixtral, with one more in each layer", generating(tiny(MixtralModel, **experts).bfloat16().cuda()), 3)

for options in (PADDED, PADDED | {"num_beams": 2}):
    expected = tiny().generate(PROMPTS, max_new_tokens=MANY, **options)
    assert torch.equal(gpt2.generate(PROMPTS.cuda(), max_new_tokens=MANY, **options).cpu(), expected)

grouping._ACCELERATOR_STEP_TOKENS = 0
check("groups", generating(llama, **PADDED, **SAMPLED))

with torch.no_grad():
    gpt2.transformer.position_embeddings.weight[10] = torch.nan
for run in (rolling_out(gpt2), *(generating(gpt2, **more) for more in ({}, SAMPLED, PADDED, {"num_beams": 2}))):
    with pytest.raises(InputError, match="position 11 are not finite"):
        run(MANY)
