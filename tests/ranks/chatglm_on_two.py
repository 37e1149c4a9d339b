"""The four ChatGLM classes on two ranks, against one and against SwissArmyTransformer's recorded logits."""

import torch
from safetensors.torch import load_file

from chatglm_by_hand import VERSIONS, chatglm, text
from ranks.harness import gathered, on_first_rank, run_checks
from sat import AutoModel, mpu
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin, RecomputeMixin
from support import SHARED, close, gradients, randomize


def load(folder, size):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size})[0]


def check_split_models_with_lora_learn_and_generate_as_whole_ones(folder):
    for version in VERSIONS:
        for vocabulary in (96, 1003):  # a replicated head, and a sharded one
            mpu.destroy_model_parallel()
            whole, place = chatglm(version, vocab_size=vocabulary, use_bias=True), folder / f"{version}-{vocabulary}"
            whole.add_mixin("lora", LoraMixin(r=2, targets=["attention", "mlp", *["mixins.mlp"] * (version > 1)]))
            randomize(whole)
            on_first_rank(lambda whole=whole, place=place: whole.save_pretrained(place))
            split = load(place, 2)
            split.add_mixin("recompute", RecomputeMixin())
            close(split(text(), parallel_output=True)[0], whole(text())[0], 1e-4)
            for loss in (lambda model: model.loss(text()), lambda model: model(text())[0].sin().mean()):
                close(gathered(split, gradients(split, loss(split))), gradients(whole, loss(whole)), 1e-4)
            assert torch.equal(*(model.generate(text(7), max_new_tokens=6) for model in (split, whole)))


def check_sats_checkpoints_give_their_recorded_logits(folder):
    for name in ("chatglm", "chatglm2", "chatglm3", "chatglm4"):
        source = SHARED / "sat-checkpoints" / f"{name}-mp1"
        if not source.is_dir():  # the test that reports this check then skips
            return
        on_first_rank(lambda s=source, n=name: convert_checkpoint(s, folder / n, model_parallel_size=2, format="pt"))
        recorded = load_file(source / "expected.safetensors")
        for model in (load(source, 2), load(folder / name, 2)):
            assert model.transformer.layers[0].attention.dense.weight.shape == (32, 16)
            rows = recorded["input_ids"]
            close(model(rows, recorded["position_ids"], recorded["attention_mask"])[0], recorded["logits"])
            close(model(rows)[0], recorded["logits_default"])
            if name != "chatglm":
                close(model(rows, attention_mask=recorded["padding_mask"])[0], recorded["logits_padded"])


if __name__ == "__main__":
    run_checks(globals())
