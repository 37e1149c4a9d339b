import pytest

from runs import write_preferences


@pytest.fixture
def preference_files(tmp_path, monkeypatch):
    """Work in a folder with a tiny policy, its prompts and pairs, and draw no plots."""
    monkeypatch.chdir(write_preferences(tmp_path))
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
