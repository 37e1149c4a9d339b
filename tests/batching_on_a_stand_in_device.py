"""Run as a script, with the stand-in device on the path: a batch makes one host sync for each call's token."""

import fake_cuda

from sat.generation.batching.batcher import Batcher, Call
from sat.generation.batching.prefixes import PrefixCache
from sat.generation.request import Request
from sat.model import LLaMAModel, MistralModel
from support import ids, tiny

for model in (tiny(), tiny(LLaMAModel), tiny(MistralModel, sliding_window=4)):
    batcher = Batcher(model.cuda().make_stepper(), 64, PrefixCache(10**6))
    batcher.try_out()
    assert batcher.refusal is None, batcher.refusal
    options = [{"max_new_tokens": 6}, {"max_new_tokens": 9, "temperature": 1.0, "seed": 0, "logprobs": 1}]
    options.append({"max_new_tokens": 9, "temperature": 1.0, "seed": 0, "num_return_sequences": 2})
    orders = [(ids(1, 9 - 3 * number)[0], own | {"eos_token_id": []}) for number, own in enumerate(options)]
    calls = [Call(Request(batcher.model, ids, None, own | {"details": True})) for ids, own in orders]
    for call in calls:
        batcher.add(call)
    list(batcher.step())
    fake_cuda.SYNCS.clear()
    for _ in range(3):
        list(batcher.step())
    assert fake_cuda.SYNCS.total() == 3 * len(calls), fake_cuda.SYNCS
    while batcher.running:
        list(batcher.step())
    for call, (prompt, own) in zip(calls, orders, strict=True):
        alone = model.generate(prompt[None], **own, details=True)[0].token_ids
        assert [delta.token for delta in call.deltas if delta.row == 0] == alone
