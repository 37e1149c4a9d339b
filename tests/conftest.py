import importlib.metadata
import random
import re
from collections import defaultdict

import pytest
import torch

import families
from sat.errors import DownloadError, ModelNotFoundError
from sat.resources import locate


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Of a test marked `quick_cases(n)`, n cases stay quick and the others become slow. They are the same each time."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick_cases") and not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0]].append(item)
    for name, group in cases.items():
        (count,) = group[0].get_closest_marker("quick_cases").args
        random.Random(name).shuffle(group)
        for item in group[count:]:
            item.add_marker(pytest.mark.slow)


#: transformers 5.13, beside which the oldest versions are tested, ignores Gemma 2's cap and gpt-oss's limit, refuses
#: one spelling of Phi-3's config, needs torchvision for Idefics3, and reads tools and named templates in another way.
NEEDS_A_RECENT_ORACLE = re.compile(
    r"gemma2|gpt-oss|mxfp4_weights|phi3-options3|test_image_chats|test_images_in_messages"
    r"|test_tiles_and_sources.*transformers|gets_the_schema|named_templates_are_read|passes_tools_and_variables"
)


@pytest.fixture(autouse=True)
def _has_a_recent_oracle(request):
    if NEEDS_A_RECENT_ORACLE.search(request.node.nodeid) and importlib.metadata.version("transformers") == "5.13.1":
        pytest.skip("needs a newer transformers to compare with")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def gpt2_folder():
    try:
        return locate("gpt2")
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs gpt2 from the Hugging Face hub: {error}")


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of a case of `families`, by name."""
    root = tmp_path_factory.mktemp("published")
    return lambda name: families.saved(name, root)


@pytest.fixture(scope="session", autouse=True)
def _own_data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAT_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Traces as `compile=True` does, but runs each graph as it is."""
    seen = []
    monkeypatch.setattr("sat.torch_private.can_compile_cpp", lambda: True)
    torch._dynamo.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: seen.append(graph) or graph):
        yield seen
