"""Gloo cannot send tensors on Apple's GPU, and no other backend runs there. The GPU is mocked."""

from unittest import mock

import pytest
import torch

from sat.errors import ConfigError
from sat.model.settings import as_device
from sat.mpu import groups


@pytest.fixture(autouse=True)
def _apple_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.parametrize(("ranks", "device"), [(1, "mps"), (2, "cpu")])
def test_one_process_takes_the_gpu_and_several_the_cpu(ranks, device, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert as_device("auto").type == as_device(0).type == device
    with mock.patch("torch.distributed.init_process_group") as start, mock.patch("atexit.register"):
        groups.start_distributed()
    assert start.call_args.args == ("gloo",)


def test_asking_for_it_on_several_ranks_is_refused_with_the_cause(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match=r"ranks cannot exchange\. Use 'cpu', or one process"):
        as_device("mps")
