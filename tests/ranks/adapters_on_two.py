"""Adapter files from a split model, against those from a whole one."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from ranks.harness import on_first_rank, run_checks
from sat import AutoModel
from sat.errors import CheckpointError
from sat.model.mixins import LoraMixin, QuantizeMixin
from support import close, ids, randomize, same_weights, tiny

VOCAB = 1003


def load(folder, size):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size})[0]


def write_base(folder, seed=0):
    model = tiny(seed=seed, vocab_size=VOCAB, model_parallel_size=1, tie_word_embeddings=True)
    on_first_rank(lambda: model.save_pretrained(folder, "hf"))
    return folder


def check_changed_weights_are_carried_at_either_size(folder):
    base, tokens = write_base(folder / "base"), ids(vocab=VOCAB)
    whole = load(base, 1)
    whole.add_mixin("lora", LoraMixin(r=2))
    randomize(whole.train_only("lora", "*.word_embeddings", "*.1.mlp", "*.bias"), 3, trainable_only=True)
    on_first_rank(lambda: whole.save_pretrained(folder / "run"))
    for format in ("safetensors", "peft"):
        load(folder / "run", 2).save_mixin("lora", folder / format, format)
        on_first_rank(lambda format=format: whole.save_mixin("lora", folder / f"{format}-whole", format))
        files = [next((folder / name).glob("*.safetensors")) for name in (format, f"{format}-whole")]
        close(*map(load_file, files), 0)
        for size in (1, 2):
            fresh = load(base, size)
            fresh.load_mixin("lora", folder / format)
            close(fresh(tokens)[0], whole(tokens)[0], 1e-4)
            fresh.del_mixin("lora")
            same_weights(fresh, load(base, size))
    with pytest.raises(CheckpointError, match="strict=False"):
        load(write_base(folder / "other", seed=1), 2).load_mixin("lora", folder / "peft")


def check_a_change_on_one_rank_counts_on_both_and_quantising_is_none(folder):
    split = load(write_base(folder / "base"), 2)
    split.add_mixin("lora", LoraMixin(r=2))
    quantized = split.fork()
    quantized.add_mixin("small", QuantizeMixin(4, group_size=8))
    quantized.save_mixin("lora", folder / "plain", "peft")
    assert all("lora_" in key for key in load_file(folder / "plain/adapter_model.safetensors"))
    with torch.no_grad():
        split.transformer.layers[1].attention.dense.original.weight[0, 0] += dist.get_rank()
    with pytest.raises(CheckpointError, match=r"layers\.1\.attention\.dense\.weight"):
        split.save_mixin("lora", folder / "refused", "peft")


if __name__ == "__main__":
    run_checks(globals())
