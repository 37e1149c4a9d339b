"""The quick ways of choosing a token equal the plain ones, so a seed gives the same tokens."""

import os

import pytest
import torch

from sat.errors import InputError
from sat.generation.sampling import ban_repeated_ngrams, keep_top_k, keep_top_p, penalize_repetition, sample
from support import ROOT, SHARED, python


def random_logits(batch, vocabulary, has_ties):
    logits = 3 * torch.randn(batch, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    logits[:, 1::7] = -torch.inf
    return logits.round() if has_ties else logits


def plain_top_p(logits, p):
    ordered, indices = logits.sort(descending=True, stable=True)
    probabilities = ordered.softmax(-1)
    beyond = probabilities.cumsum(-1) - probabilities >= p
    return logits.masked_fill(beyond.scatter(-1, indices, beyond), -torch.inf)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("vocabulary", [1, 97, 5003])
def test_top_p_keeps_what_a_full_sort_does(vocabulary, has_ties):
    logits = random_logits(6, vocabulary, has_ties)
    for p in (1e-6, 0.3, 0.9, 0.999):
        for form in (logits, logits.view(2, 3, -1), logits[0], logits.double(), logits[::2, ::2]):
            assert torch.equal(keep_top_p(form, p), plain_top_p(form, p))


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (20, None), (None, 0.8), (50, 0.6)])
def test_a_seed_gives_the_tokens_of_multinomial(top_k, top_p, has_ties):
    logits = random_logits(9, 8191, has_ties)
    ours, plain = (torch.Generator().manual_seed(4) for _ in range(2))
    kept = keep_top_k((logits - logits.amax(-1, keepdim=True)) / 1.7, top_k)
    probabilities = (plain_top_p(kept, top_p) if top_p else kept).softmax(-1)
    for _ in range(5):
        expected = torch.multinomial(probabilities, 1, generator=plain)[:, 0]
        assert torch.equal(sample(logits, 1.7, top_k, top_p, ours), expected)


@pytest.mark.parametrize("top_p", [None, 0.5])
def test_sampling_from_no_token_is_refused(top_p):
    with pytest.raises(InputError, match="banned every token"):
        sample(torch.tensor([[0.0, 1.0], [-torch.inf, -torch.inf]]), 1.0, None, top_p, None)


def test_penalties_skip_padding_and_foreign_ids_and_leave_their_input_alone():
    logits, tokens = torch.tensor([[2.0, -2.0, 4.0, 6.0]]), torch.tensor([[3, 0, 9, 0, 1, 0]])
    real = torch.tensor([[False, True, True, True, True, True]])
    assert penalize_repetition(logits, tokens, real, 2).tolist() == [[1, -4, 4, 6]]
    assert ban_repeated_ngrams(logits, tokens, real, 2).tolist() == [[2, -torch.inf, 4, 6]]
    assert logits.tolist() == [[2, -2, 4, 6]]


@pytest.mark.slow
def test_decoding_on_a_gpu_makes_one_host_sync_a_token():
    if not (SHARED / "fake-cuda").is_dir() or not torch.__version__.startswith("2.13"):
        pytest.skip(f"needs the stand-in device in {SHARED}, which is made for torch 2.13")
    path = os.pathsep.join(map(str, [ROOT, SHARED / "fake-cuda"]))
    result = python(ROOT / "tests" / "decoding_on_a_stand_in_device.py", env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
