"""The manual against the code: its snippets run, and its commands, names, settings and links exist.

`python` and `sh` blocks run. Commands that need a cluster, data or minutes go in `text` blocks, and are only parsed.
A `yaml` block starts with `# NAME`, and is written to that file for the page's commands.
"""

import argparse
import io
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.run import get_args_parser

import sat
from sat.checkpoint.reshard import specs_from_file
from sat.cli import runner
from sat.errors import ConfigError, DownloadError, ModelNotFoundError
from sat.generation import GenerationOptions
from sat.resources import locate
from sat.training import model_setup, setup
from sat.training.config_files import SYNONYMS
from sat.training.task import BUILT_IN_TASKS, task_class
from support import ROOT, byte_tokenizer, python, tiny_hf, torchrun

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
#: These train, compile or save real models, or start many commands.
SLOW = ("training", "composing", "lora", "checkpoints", "generation", "evaluation", "parallelism")
SLOW += (
    "quickstart",
    "from-transformers",
    "mae",
    "data",
    "rlhf",
    "tools",
    "distillation",
    "add-an-architecture",
    "families",
    "memory",
    "cookbook",
    "callbacks",
    "vision-language",
    "encoders",
    "embeddings",
    "serving",
)
LAUNCH = re.compile(r"(?:# )?torchrun --nproc-per-node (\d+) (.*)")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^(?:sat|sat-split-mp|torchrun|deepspeed|python|make) .*", re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    return [body for language, body in FENCE.findall(read(page)) if language in languages]


def prose(page):
    return FENCE.sub("", read(page))


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def commands(page):
    return COMMAND.findall("".join(blocks(page, "sh", "text")))


def write_configs(page):
    for block in blocks(page, "yaml"):
        Path(re.match(r"# (\S+\.yaml)\n", block)[1]).write_text(block, "utf-8")


def run_command(line):
    if launched := LAUNCH.match(line):
        return torchrun(launched[1], *shlex.split(launched[2]))
    program, *arguments = shlex.split(line, comments=True)
    installed = shutil.which(program, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return subprocess.run([installed, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, marks=[pytest.mark.slow] * (p.stem in SLOW), id=p.name)
        for p in PAGES
        if blocks(p, "python") and p.stem != "chat"  # which has the next test
    ],
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, request):
    if "gpt2" in "".join(blocks(page, "python", "sh")):
        request.getfixturevalue("gpt2_folder")
    for name in re.findall(
        r'from_pretrained\("((?:HuggingFaceTB|distilbert|sentence-transformers)/[\w.-]+)"',
        "".join(blocks(page, "python")),
    ):
        try:
            locate(name)
        except (DownloadError, ModelNotFoundError) as error:
            pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    monkeypatch.chdir(tmp_path)
    write_configs(page)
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


def test_the_chat_page_runs_from_top_to_bottom(tmp_path, monkeypatch, capsys):
    """A tiny model stands in, in a folder of the real one's name. `test_chat_lora.py` trains the real one."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples/data", "examples/data")
    name, tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct", byte_tokenizer()
    tiny_hf(vocab_size=257, n_positions=256, bos_token_id=256, eos_token_id=256).save_pretrained(name)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(name)
    question = io.BytesIO(b"What is the capital of Norway?")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(question)))

    page, printed, variables = DOCS / "chat.md", {}, {}
    write_configs(page)
    for line in "".join(blocks(page, "sh")).splitlines():
        _, *words = shlex.split(line)
        assert runner.main(words) == 0, line
        printed[words[0]] = capsys.readouterr().out
    exec("".join(blocks(page, "python")), variables)
    assert 'TRAINED "Ahoy, matey!' in printed["data"]
    assert variables["reply"] and printed["chat"].startswith(variables["reply"])


def check_command(program, *words):
    if program == "torchrun":
        launched = get_args_parser().parse_args(words)
        check_command("python", *["-m"] * launched.module, launched.training_script, *launched.training_script_args)
    elif (program, words[:2]) in (("python", ("-m", "sat")), ("deepspeed", ("--module", "sat"))):
        check_command("sat", *words[2:])
    elif program == "python":
        check_script(words)
    elif program == "make":
        assert f"\n{words[0]}:" in read(ROOT / "Makefile")
    else:
        args = {"sat": runner.main, "sat-split-mp": runner.split_main}[program](words)
        if words[0] == "train":
            args.run(args)


def check_script(words):
    """A script builds its parser as it runs, so its flags are looked up in its text."""
    path = ROOT / (words[1].replace(".", "/") if words[0] == "-m" else words[0])
    source = "".join(map(read, path.glob("*.py") if path.is_dir() else [path.with_suffix(".py")]))
    if path.name != "harness":  # whose flags are lm-eval-harness's
        assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []


@pytest.fixture
def only_parsing(tmp_path, monkeypatch):
    """A command returns its arguments, and `sat train` stops once it has checked its config."""
    monkeypatch.setattr(runner, "_run", lambda parser, words: parser.parse_args(words))
    monkeypatch.setattr(setup, "make_task", lambda config: config)  # a task may look for its data
    monkeypatch.setattr(setup, "run", lambda config, *_, **__: model_setup.check_config(config, has_model=False))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples/configs", "examples/configs")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_on_a_page_parse(page, only_parsing):
    write_configs(page)
    scripts = [code for code in quoted(prose(page)) if re.match(r"python (-m )?\S+[./]|make ", code)]
    for line in commands(page) + scripts:
        check_command(*shlex.split(line, comments=True))


@pytest.mark.parametrize(
    "line",
    [
        "sat eval gpt2 notes.txt --windows 8",
        "sat train examples/configs/dpo.yaml bet=0.1",
        "torchrun --nproc-per-node 2 -m sat train model=gpt2 mixins.lora.class=Lora",
        "python benchmarks/mae.py --round 2",
    ],
)
def test_a_wrong_command_would_be_noticed(line, only_parsing):
    with pytest.raises((SystemExit, ConfigError, AssertionError)):
        check_command(*line.split())


def test_no_block_escapes_the_tests():
    for page in PAGES:
        languages = {language for language, _ in FENCE.findall(read(page))}
        assert languages <= {"python", "sh", "text", "yaml"} | ({"json"} if page.stem == "checkpoints" else set()), page
        lines = "".join(blocks(page, "sh")).splitlines()
        assert all(COMMAND.match(line) or line.startswith("pip install .") for line in lines), page
        assert "python" in languages or not any(line.startswith(("sat", "torchrun")) for line in lines), page
        assert all(block.split()[1] in "".join(commands(page)) for block in blocks(page, "yaml")), page


def test_the_spec_file_divides_the_tensors_that_it_names(tmp_path):
    (block,) = blocks(DOCS / "checkpoints.md", "json")
    (tmp_path / "spec.json").write_text(block)
    shapes = {"up.weight": (1024, 8), "up.bias": (1024,), "down.weight": (8, 512), "down.bias": (8,)}
    tensors = {f"mixins.mine.{name}": torch.empty(shape) for name, shape in shapes.items()}
    specs = specs_from_file(tmp_path / "spec.json", tensors, 1)
    halves = [(specs[name].split(whole, 0, 2) if specs[name] else whole).shape for name, whole in tensors.items()]
    assert halves == [(512, 8), (512,), (8, 256), (8,)]


def test_the_reference_has_the_flags_of_each_command():
    common, *rows = read(DOCS / "reference.md").partition("## Commands")[2].partition("\n## ")[0].split("\n| [")
    for name, command in runner._COMMANDS.items():
        runner._prepare(parser := argparse.ArgumentParser(), command)
        flags = {action.option_strings[-1] for action in parser._actions if action.option_strings}
        (row,) = [row for row in rows if re.match(rf"`sat[ -]{name} ", row)]
        listed, everywhere = (set(re.findall(r"--[a-z][\w-]*", text)) for text in (row, common))
        assert listed == flags - everywhere, name


def test_every_setting_is_explained():
    words = {word for page in PAGES for code in quoted(prose(page)) for word in re.findall(r"\w+", code)}
    words |= {SYNONYMS[word] for word in words & SYNONYMS.keys()}
    classes = [sat.TransformerConfig, GenerationOptions, *(task_class(name).config_class for name in BUILT_IN_TASKS)]
    assert {name for cls in classes for name in cls.field_names()} - words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_and_files_on_a_page_exist(page):
    text = prose(page).partition("## Not supported")[0]
    for name in re.findall(r"(?<![\w.])sat(?:\.\w+)+", " ".join(quoted(text))):
        pkgutil.resolve_name(name)
    for path in re.findall(r"\b(?:examples|benchmarks|tests)/[\w./-]*\w", " ".join(quoted(text))):
        assert (ROOT / path).exists(), path


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []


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
def test_the_recurrence_example_passes_its_checks_learns_and_reloads(gpt2_folder):
    result = python(ROOT / "examples/recurrence.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on two ranks too") == result.stdout.count("soup is a spoonful of moonlight") == 2


@pytest.mark.slow
def test_the_vision_language_example_learns_and_reloads(gpt2_folder):
    result = python(ROOT / "examples/vision_language.py")
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"(\d+) of 20 unseen", result.stdout)[1]) >= 15, result.stdout  # chance is 7
