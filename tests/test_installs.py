"""A wheel, an sdist and a git URL install with the C kernel, and an install without a compiler works without it.

Each goes into a folder of its own, beside this environment's torch and setuptools, so nothing is downloaded.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from sat.kernels import native
from sat.model.mixins import QuantizeMixin
from support import ROOT, ids, python, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(native.EXTENSION is None, reason="needs a compiler, and a torch with OpenMP"),
]

NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
PIP_OPTIONS = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
#: Loads the model in argv[1], and continues the ids in argv[2] with its floats and in 8 bits.
USE = """
import json, sys, torch, sat
from sat.model.mixins import QuantizeMixin

model, prompt = sat.AutoModel.from_pretrained(sys.argv[1])[0], torch.tensor(json.loads(sys.argv[2]))
explained, tokens = model.explain(), [model.generate(prompt, max_new_tokens=6).tolist()]
model.add_mixin("quantize", QuantizeMixin(8))
tokens.append(model.generate(prompt, max_new_tokens=6).tolist())
files = [getattr(module, "__file__", None) for name, module in sys.modules.items() if name.split(".")[0] == "sat"]
print(json.dumps({"explained": explained, "tokens": tokens, "files": list(filter(None, files))}))
"""


def run(*arguments, path="", env=(), **options):
    """Run Python with only `path` on its PYTHONPATH, so not the checkout."""
    result = python(*arguments, env={"PYTHONPATH": str(path), **dict(env)}, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a build reads, with nothing built in it."""
    pytest.importorskip("setuptools", minversion="70.1")  # from then on it builds wheels by itself
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "sat", folder / "sat", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".gitignore"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run("-c", "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])", folder, cwd=source)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture
def wheel(sdist, tmp_path):
    run("-m", "pip", "wheel", *PIP_OPTIONS, sdist, cwd=tmp_path)
    return next(tmp_path.glob("*-cp311-abi3-*.whl"))


@pytest.fixture
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "--all"], [*author, "commit", "--message", "The source"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("form", "has_compiler", "has_kernel"),
    [("wheel", False, True), ("sdist", True, True), ("git_url", True, True), ("sdist", False, False)],
    ids=["wheel", "sdist", "git URL", "sdist without a compiler"],
)
def test_an_install_says_whether_it_has_the_kernel_and_generates(form, has_compiler, has_kernel, request, tmp_path):
    site, package = tmp_path / "site", request.getfixturevalue(form)
    install = ["-m", "pip", "install", *PIP_OPTIONS, "--no-compile", "--target", site, package]
    run(*install, env={} if has_compiler else NO_COMPILER, cwd=tmp_path)
    assert bool(list(site.glob("sat/kernels/_native*"))) == has_kernel

    model = tiny(num_layers=1, hidden_size=512)  # wide enough for the kernel to take its matrices
    model.save_pretrained(tmp_path / "model")
    used = json.loads(run("-c", USE, tmp_path / "model", ids().tolist(), path=site, cwd=tmp_path))
    assert all(Path(file).is_relative_to(site) for file in used["files"])
    assert ("sat's C kernel" if has_kernel else "no C kernel") in used["explained"]
    assert torch.equal(torch.tensor(used["tokens"][0]), model.generate(ids(), max_new_tokens=6))
    model.add_mixin("quantize", QuantizeMixin(8))
    assert torch.equal(torch.tensor(used["tokens"][1]), model.generate(ids(), max_new_tokens=6))
