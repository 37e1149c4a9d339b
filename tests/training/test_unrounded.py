"""ZeRO in half precision saves frozen weights exactly, and such a run resumes in other layouts."""

import pytest

from support import ROOT, tiny, torchrun


@pytest.mark.slow
def test_zero_in_half_precision_keeps_every_weight_exact_and_resumes_in_other_layouts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny(vocab_size=1003)
    model.save_pretrained("base")
    model.transformer.layers[1].mlp.dense_h_to_4h.weight.data[-1, -1] += 1e-5  # on the last rank, and below bf16
    model.save_pretrained("other")
    result = torchrun(2, ROOT / "tests/ranks/unrounded.py")
    assert result.returncode == 0, result.stderr[-4000:]
