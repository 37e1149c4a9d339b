"""The published GPT-2 on two ranks, against one."""

import torch

from ranks.harness import gathered, run_checks
from sat import AutoModel
from support import gradients

TEXTS = ["The quick brown fox jumps over the lazy dog, and then", "In 1969, astronauts"]


def check_text_loss_and_gradients_equal_one_ranks(folder):
    model, split = (AutoModel.from_pretrained("gpt2", overwrite_args={"model_parallel_size": n})[0] for n in (1, 2))
    assert split.transformer.word_embeddings.weight.shape == (25129, 768)
    assert split.generate(TEXTS, max_new_tokens=20) == model.generate(TEXTS, max_new_tokens=20)
    batch = model.tokenizer(TEXTS)
    loss, expected_loss = split.loss(**batch), model.loss(**batch)
    torch.testing.assert_close(loss, expected_loss, atol=1e-4, rtol=0)
    expected = gradients(model, expected_loss)
    for name, grad in gathered(split, gradients(split, loss)).items():
        assert (grad - expected[name]).norm() <= 1e-3 * expected[name].norm(), name


if __name__ == "__main__":
    run_checks(globals())
