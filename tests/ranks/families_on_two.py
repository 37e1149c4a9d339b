"""Every family on two ranks, against one. To check only some cases, name them: `SAT_TEST_CASES=gpt2,t5`."""

import contextlib
import os

import torch
import torch.distributed as dist

from families import CASES, FAMILIES, gradient_of, saved
from pangu import PanGuModel
from ranks.harness import gathered, on_first_rank, run_checks
from sat import AutoModel, mpu
from sat.model import EncoderDecoderModel, LLaMAModel, T5Model, convert_checkpoint
from sat.model.mixins import LoraMixin, RecomputeMixin
from support import close, ids, randomize, same_weights, tiny

NAMES = [name for name, case in CASES.items() if name in FAMILIES or case.on_two_ranks]
if "SAT_TEST_CASES" in os.environ:
    NAMES = os.environ["SAT_TEST_CASES"].split(",")


def load(folder, size, **options):
    return AutoModel.from_pretrained(folder, overwrite_args={"model_parallel_size": size}, **options)[0]


def each_case(folder):
    root = folder.parent / "published"
    on_first_rank(lambda: [saved(name, root) for name in NAMES])
    return [(name, CASES[name], root / name) for name in NAMES]


@contextlib.contextmanager
def naming(name):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {name}")
        raise


def compare(case, split, whole):
    output, expected = (case.ours(model, case.inputs()) for model in (split, whole))
    close(output, expected, 1e-4)
    close(gathered(split, gradient_of(split, output)), gradient_of(whole, expected), 1e-4)


def check_outputs_gradients_and_text_equal_one_ranks(folder):
    for name, case, source in each_case(folder):
        with naming(name):
            on_first_rank(lambda s=source, n=name: convert_checkpoint(s, folder / n, model_parallel_size=2))
            whole, split = load(source, 1), load(folder / name, 2)
            same_weights(split, load(source, 2))
            assert sum(p.numel() for p in split.parameters()) < 0.8 * sum(p.numel() for p in whole.parameters())
            compare(case, split, whole)
            if case.kind in ("decoder", "seq2seq") and case.generates:
                inputs = {key: case.inputs()[key] for key in ("input_ids", "attention_mask")}
                assert torch.equal(*(model.generate(**inputs, max_new_tokens=6) for model in (split, whole)))
                loss, expected = (model.loss(**inputs, labels=inputs["input_ids"]) for model in (split, whole))
                close(gathered(split, gradient_of(split, loss)), gradient_of(whole, expected), 1e-4)
            split.save_pretrained(folder / f"{name}-back", "hf")
            same_weights(load(folder / f"{name}-back", 1), whole)


def check_lora_and_recompute_on_a_split_model(folder):
    for name, case, source in each_case(folder):
        with naming(name):
            mpu.destroy_model_parallel()
            whole = load(source, 1)
            whole.add_mixin("lora", LoraMixin(r=2))
            randomize(whole.train_only("lora"), trainable_only=True)
            on_first_rank(lambda whole=whole, name=name: whole.save_mixin("lora", folder / name, "peft"))
            whole, split = load(source, 1), load(source, 2)
            for model in (whole, split):
                model.load_mixin("lora", folder / name)
            split.add_mixin("recompute", RecomputeMixin())
            compare(case, split, whole)
            split.save_mixin("lora", folder / f"{name}-back", "peft")
            again = load(source, 1)
            again.load_mixin("lora", folder / f"{name}-back")
            same_weights(again, whole)


def check_the_models_that_transformers_lacks(folder):
    sides = {"input_ids": ids(), "decoder_input_ids": ids(seed=2)}
    for cls, settings, inputs in (
        (PanGuModel, {}, {"input_ids": ids()}),
        (LLaMAModel, {"num_multi_query_heads": 2}, {"input_ids": ids()}),
        (T5Model, {"gated_gelu_mlp": True, "no_share_embeddings": True}, sides),
        (EncoderDecoderModel, {"dec_hidden_size": 16, "tie_word_embeddings": False}, sides),
    ):
        whole = tiny(cls, model_parallel_size=1, **settings)
        on_first_rank(lambda whole=whole, cls=cls: whole.save_pretrained(folder / cls.__name__))
        split = load(folder / cls.__name__, 2)
        close(gathered(split, gradient_of(split, split(**inputs)[0])), gradient_of(whole, whole(**inputs)[0]))


def check_ranks_with_different_seeds_train_alike(folder):
    """The hidden patches, the dropout and the routing must agree, or the whole tensors would drift apart."""
    for name, case, source in each_case(folder):
        with naming(name):
            model, inputs = load(source, 2).train(), {k: v for k, v in case.inputs().items() if k != "noise"}
            torch.manual_seed(dist.get_rank())
            gathered(model, gradient_of(model, case.ours(model, inputs)))


if __name__ == "__main__":
    run_checks(globals())
