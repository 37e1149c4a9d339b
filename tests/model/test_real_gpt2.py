"""The published GPT-2 against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from sat import AutoModel
from sat.model import convert_checkpoint
from sat.tokenization import Tokenizer
from support import close, same_weights

TEXTS = ["The capital of France is", "In a shocking finding, scientists discovered a herd of unicorns", "Привет"]


@pytest.fixture(scope="module")
def ours(gpt2_folder):
    return AutoModel.from_pretrained("gpt2")[0]


@pytest.fixture(scope="module")
def theirs(gpt2_folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(gpt2_folder)


@pytest.fixture(scope="module")
def their_tokenizer(gpt2_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(gpt2_folder, padding_side="left", pad_token="<|endoftext|>")


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_logits_alone_and_padded(ours, theirs, mode):
    with mode():
        for side in ("left", "right"):
            batch = ours.tokenizer(TEXTS, padding_side=side)
            logits = ours(**batch).logits
            for row, tokens, real in zip(logits, batch["input_ids"], batch["attention_mask"].bool(), strict=True):
                expected = theirs(tokens[real][None]).logits
                assert (row[real] - expected[0]).abs().max() < 1e-3
                assert (ours(tokens[real][None])[0] - expected).abs().max() < 1e-3


def test_published_log_probabilities(ours):
    close(ours.log_probs(torch.tensor([[23073, 11, 339, 561]]))[0], torch.tensor([-3.3213, -4.9980, -3.8690]), 1e-4)


@pytest.mark.parametrize("options", [{"max_new_tokens": 24}, {"max_new_tokens": 10, "num_beams": 3}])
@pytest.mark.slow
def test_text_alone_and_in_a_batch(ours, theirs, their_tokenizer, options):
    batch = their_tokenizer(TEXTS, return_tensors="pt", padding=True)
    output = theirs.generate(**batch, **options, pad_token_id=50256)
    expected = their_tokenizer.batch_decode(output[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
    assert ours.generate(TEXTS, **options) == expected
    assert [ours.generate(text, **options) for text in TEXTS] == expected
    assert torch.equal(ours.generate(**batch, **options), output)


def test_the_tokenizer_from_either_kind_of_file(ours, their_tokenizer, gpt2_folder, tmp_path):
    shutil.copy(gpt2_folder / "vocab.json", tmp_path)
    merges = (gpt2_folder / "merges.txt").read_text(encoding="utf-8")
    (tmp_path / "merges.txt").write_text(merges + "\n", encoding="utf-8-sig", newline="\r\n")
    text = "  Don't\n\nstop  😀 #1<|endoftext|> naïve"
    for tokenizer in (ours.tokenizer, Tokenizer.from_folder(tmp_path)):
        assert tokenizer.encode(text) == their_tokenizer.encode(text) and tokenizer.eos_token_id == 50256
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_export_loads_in_transformers(ours, theirs, scratch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ours.save_pretrained(scratch, format="hf")
    same_weights(AutoModelForCausalLM.from_pretrained(scratch), theirs)
    assert AutoTokenizer.from_pretrained(scratch).encode(TEXTS[2]) == ours.tokenizer.encode(TEXTS[2])


@pytest.mark.slow
def test_one_to_four_to_three_to_one_is_bit_exact(ours, gpt2_folder, scratch):
    source = "gpt2"
    for count in (4, 3, 1):
        convert_checkpoint(source, scratch / str(count), model_parallel_size=count)
        source = scratch / str(count)
    convert_checkpoint(source, scratch / "hf", format="hf")
    published = load_file(gpt2_folder / "model.safetensors")
    expected = {f"transformer.{name}": tensor for name, tensor in published.items() if not name.endswith(".attn.bias")}
    close(load_file(scratch / "hf/model.safetensors"), expected, 0)
    assert AutoModel.from_pretrained(scratch / "3")[0].generate(TEXTS, max_new_tokens=5) == ours.generate(
        TEXTS, max_new_tokens=5
    )


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (["vocab.json", "merges.txt"], {"add_bos_token": True}),
        (["tokenizer.json"], {"add_prefix_space": True, "pad_token": "<pad>"}),
    ],
)
def test_the_tokenizers_settings_count_as_in_transformers(gpt2_folder, tmp_path, files, settings):
    from transformers import AutoTokenizer

    for name in [*files, "config.json"]:
        shutil.copy(gpt2_folder / name, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Tokenizer.from_folder(tmp_path).encode("a b<pad>") == AutoTokenizer.from_pretrained(tmp_path).encode(
        "a b<pad>"
    )
