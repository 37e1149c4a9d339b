import pytest
import torch

from sat.errors import DownloadError, ModelNotFoundError
from sat.resources import locate


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def gpt2_folder():
    try:
        return locate("gpt2")
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs gpt2 from the Hugging Face hub: {error}")
