"""The commands of `benchmarks.serving`, on a tiny model."""

import asyncio
import random
from dataclasses import replace

import pytest

from benchmarks.serving import soak, speed
from benchmarks.serving.client import Answer
from benchmarks.serving.servers import BASE, sat_command, serving
from benchmarks.serving.soak_requests import good_request
from sat import AutoModel
from support import ROOT, byte_tokenizer, python, tiny_hf


@pytest.fixture
def folder(tmp_path):
    for package in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
        pytest.importorskip(package)
    tiny_hf(vocab_size=257, n_positions=2048, bos_token_id=256, eos_token_id=256).save_pretrained(tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}>"
    tokenizer.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_the_rate_counts_only_the_time_in_which_a_request_is_open():
    answer = Answer(usage={"completion_tokens": 10})
    requests = [speed.Timed(answer, start, start, end) for start, end in [(9, 10), (0, 3), (1, 2), (2, 4)]]
    assert speed.tokens_per_second(requests) == 40 / 5


@pytest.mark.slow
def test_the_server_passes_the_soak_test(folder):
    options = ["--model", folder, "--requests", 800, "--growth", 25]  # so small a model is slow to fill its cache
    result = python("-m", "benchmarks.serving", "soak", *options, cwd=ROOT)
    assert result.returncode == 0 and "Wrong answers: 0 of" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_the_soak_test_finds_a_wrong_answer_and_a_failed_request(folder):
    good = good_request(random.Random(0), {BASE: AutoModel.from_pretrained(folder)[0]})
    with serving(*sat_command(folder)) as server:  # which lacks the adapter that some dropped requests name
        run = soak.Soak(server, [good, replace(good, text="other")], 2048)
        asyncio.run(run.run(100, 20, seed=0))
    assert 0 < run.wrong < run.compared and any("Status 404" in fault for fault in run.faults)
