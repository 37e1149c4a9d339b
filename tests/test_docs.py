"""Runs the code that the manual shows, a page at a time, and the demo."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: These train, compile or save real models, or start many commands.
SLOW = ("training", "composing", "lora", "checkpoints", "generation", "evaluation", "parallelism")
SLOW += ("quickstart", "from-transformers", "mae", "data", "rlhf", "add-an-architecture", "families", "memory")
LAUNCH = re.compile(r"(?:# )?torchrun --nproc-per-node (\d+) (.*)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_command(line):
    if launch := LAUNCH.match(line):
        return torchrun(launch[1], *shlex.split(launch[2]))
    program, *arguments = shlex.split(line, comments=True)
    installed = shutil.which(program, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return subprocess.run([installed, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.stem in SLOW), id=p.name) for p in PAGES if blocks(p, "python")],
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, request):
    if "gpt2" in "".join(blocks(page, "(?:python|sh)")):
        request.getfixturevalue("gpt2_folder")
    monkeypatch.chdir(tmp_path)
    launched = [block for block in blocks(page, "python") if LAUNCH.match(block)]
    Path("page.py").write_text("\n".join(block for block in blocks(page, "python") if block not in launched), "utf-8")
    results = [python("page.py")]
    for block in launched:
        Path("script.py").write_text(block, "utf-8")
        results.append(run_command(block.splitlines()[0]))
    lines = "".join(blocks(page, "sh")).splitlines()
    results += [run_command(line) for line in lines if line.startswith(("sat", "torchrun"))]
    shutil.rmtree(tmp_path)  # gigabytes
    for result in results:
        assert result.returncode == 0 and "SatWarning" not in result.stderr, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / target if target else page).read_text(encoding="utf-8", errors="replace")
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)]


@pytest.mark.slow
def test_the_demo_steers_gpt2_and_gets_the_same_text_from_its_shards(gpt2_folder):
    result = python(ROOT / "examples/demo.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("saw the ocean") == 2 and "layer_forward: obsession -> default" in result.stdout


@pytest.mark.slow
def test_the_stacking_example_learns_and_reloads(gpt2_folder):
    result = python(ROOT / "examples/stack_mixins.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("soup is a spoonful of moonlight") == 2


@pytest.mark.slow
def test_the_vision_language_example_learns_and_reloads(gpt2_folder):
    result = python(ROOT / "examples/vision_language.py")
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"(\d+) of 20 unseen", result.stdout)[1]) >= 15, result.stdout  # chance is 7
