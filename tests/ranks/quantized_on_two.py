"""On two ranks: reading FP8 and MXFP4 files, quantising while loading, and decoding from a sharded latent attention."""

import torch

from families import gradient_of, saved
from quantized_files import fp8_copy, mxfp4_copy
from ranks.harness import gathered, on_first_rank, run_checks
from sat import AutoModel, KVCache
from sat.model.mixins import LoraMixin, QuantizeMixin
from support import close, ids, randomize, same_weights


def load(folder, size, **options):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size}, **options)[0]


def check_each_rank_widens_its_own_shard(folder):
    on_first_rank(lambda: fp8_copy(saved("deepseek-v3", folder), folder / "blocks", "blocks"))
    on_first_rank(lambda: fp8_copy(saved("llama", folder), folder / "channels", "channels"))
    on_first_rank(lambda: mxfp4_copy(folder / "mxfp4"))
    for name in ("blocks", "channels", "mxfp4"):
        split = load(folder / name / "quantized", 2)
        same_weights(split, load(folder / name / "plain", 2))
        close(split(ids())[0], load(folder / name / "plain", 1)(ids())[0], 1e-4)


def check_quantising_while_loading_equals_quantising_afterwards(folder):
    for family in ("gpt2", "qwen3-moe"):
        on_first_rank(lambda family=family: saved(family, folder))
        for bits in (8, 4):
            streamed = load(folder / family, 2, quantize=QuantizeMixin(bits, group_size=2))
            afterwards = load(folder / family, 2)
            afterwards.add_mixin("quantize", QuantizeMixin(bits, group_size=2))
            same_weights(streamed, afterwards)
            whole = load(folder / family, 1, quantize=QuantizeMixin(bits, group_size=2))
            close(streamed(ids())[0], whole(ids())[0], 1e-4)


def check_a_decoding_step_of_latent_attention_with_lora_and_8_bits(folder):
    def prepare():
        model = load(saved("deepseek-v3", folder), 1)
        model.add_mixin("small", QuantizeMixin())
        model.add_mixin("lora", LoraMixin(r=2, use_dora=True))
        randomize(model.train_only("lora"), trainable_only=True).save_pretrained(folder / "tuned")

    def last_step(model):
        cache = KVCache()
        with torch.no_grad():
            model(ids()[:, :7], kv_cache=cache)
        return model(ids()[:, 7:], kv_cache=cache)[0]

    on_first_rank(prepare)
    whole, split = load(folder / "tuned", 1), load(folder / "tuned", 2)
    output, expected = last_step(split), last_step(whole)
    close([output, expected, torch.no_grad()(last_step)(split)], [whole(ids())[0][:, 7:]] * 3, 1e-4)
    close(gathered(split, gradient_of(split, output)), gradient_of(whole, expected), 1e-4)


if __name__ == "__main__":
    run_checks(globals())
