import pytest

from serving.servers import ADAPTERS, running, serve_arguments, write_models


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return folder, write_models(folder)


@pytest.fixture
def models(saved):
    """The models that the shared server has, by their names there, each loaded on its own."""
    return saved[1]


@pytest.fixture(scope="session")
def server(saved):
    flags = ["--max-body-mb", "3", "--allowed-hosts", "llm.example"]
    with running(saved[0] / "log", *serve_arguments(saved[0], *ADAPTERS), *flags) as client:
        yield client
    assert client.process.returncode == 0
