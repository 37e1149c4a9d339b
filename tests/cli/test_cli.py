import io
import json
import shlex
import sys

import pytest
import torch

from sat import AutoModel
from sat.cli import main, split_main
from support import byte_tokenizer, python, same_weights, tiny, torchrun

PLUGIN = """
import sat

class Louder(sat.BaseMixin):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    @sat.non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.factor
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny(vocab_size=257, max_sequence_length=100)
    model.tokenizer = byte_tokenizer()
    model.save_pretrained("ckpt")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_p": 0.9, "seed": 3},
        {"num_beams": 2},
        {"min_p": 0.2, "seed": 3, "frequency_penalty": 2, "regex": "[a-f]+"},
    ],
)
def test_generate_prints_what_the_library_returns(model, capsys, options):
    flags = [text for key, value in options.items() for text in ("--" + key.replace("_", "-"), str(value))]
    assert main(["generate", "ckpt", "Hi", "--max-new-tokens", "9", "--device", "cpu", *flags]) == 0
    assert capsys.readouterr().out == model.generate("Hi", max_new_tokens=9, **options) + "\n"


def test_generate_takes_a_schema_as_text_or_as_a_file(model, capsys, tmp_path):
    schema = '{"enum": ["left", "right"]}'
    (tmp_path / "schema.json").write_text(schema)
    for argument in (schema, "schema.json"):
        assert main(["generate", "ckpt", "Hi", "--device", "cpu", "--json-schema", argument]) == 0
        assert capsys.readouterr().out in ('"left"\n', '"right"\n')
    for argument, message in (("{enum}", "--json-schema is not JSON"), ("missing.json", "missing.json")):
        assert main(["generate", "ckpt", "Hi", "--json-schema", argument]) == 1
        assert message in capsys.readouterr().err


def test_generate_quantises_as_the_library_does(model, capsys):
    assert main(["generate", "ckpt", "Hi", "--max-new-tokens", "30", "--device", "cpu", "--quantize", "4"]) == 0
    small = AutoModel.from_pretrained("ckpt", quantize=4)[0]
    rounded, exact = (each.generate("Hi", max_new_tokens=30) + "\n" for each in (small, model))
    assert capsys.readouterr().out == rounded != exact


def test_generate_reads_a_prompt_as_windows_pipes_it(model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\r\nb\r\n".encode("utf-16"))))
    assert main(["generate", "ckpt", "-", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == model.generate("é\nb") + "\n"


def test_split_export_and_inspect(model, capsys):
    assert split_main(["ckpt", "two", "--mp", "2"]) == main(["export", "two", "hf"]) == 0
    same_weights(AutoModel.from_pretrained("hf")[0], model)
    capsys.readouterr()
    assert main(["inspect", "two", "--tensors"]) == 0
    text = capsys.readouterr().out
    for part in ["shards: 2", "num_layers: 2", "final_forward: gpt2-final", "query_key_value.weight: [48, 32] float32"]:
        assert part in text
    assert f"{sum(p.numel() for p in model.parameters()):,} parameters" in text


def test_inspect_shows_escape_codes_in_a_key_as_text(model, tmp_path, capsys):
    path = tmp_path / "ckpt/1/manifest.json"
    mixin = {"name": "a\x1b[2J", "class": "Unknown", "module": "b", "kwargs": {"c\x1b[31m": 1}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mixins": [mixin]}))
    main(["inspect", "ckpt"])
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err and r"c\x1b[31m=1" in printed.out


def is_gloo_greeting(line):
    """torch 2.8 prints "[Gloo] Rank 0 is connected to 1 peer ranks...", and two ranks can mix their lines."""
    return torch.__version__ < "2.13" and ("Gloo" in line or "peer ranks" in line or line.isdigit() or not line)


@pytest.mark.slow
def test_generate_under_torchrun_prints_once(model):
    result = torchrun(2, "-m", "sat", "generate", "ckpt", "Hi", "--max-new-tokens", "5", "--device", "cpu")
    assert result.returncode == 0, result.stderr
    printed = [line for line in result.stdout.splitlines() if not is_gloo_greeting(line)]
    assert printed == (model.generate("Hi", max_new_tokens=5) + "\n").splitlines()


def test_import_makes_a_users_mixin_known(model, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    manifest = json.loads((tmp_path / "ckpt/1/manifest.json").read_text())
    manifest["mixins"] = [{"name": "loud", "class": "Louder", "module": "__main__", "kwargs": {"factor": 3}}]
    (tmp_path / "ckpt/1/manifest.json").write_text(json.dumps(manifest))
    without = python("-m", "sat", "generate", "ckpt", "Hi")
    assert without.returncode == 1 and "--import FILE.py" in without.stderr and "Traceback" not in without.stderr
    shown = python("-m", "sat", "inspect", "ckpt", "--import", "plugin.py").stdout
    assert "Louder(factor=3)" in shown and "mlp_forward: loud -> default" in shown


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("split-mp ckpt out --mp 3", "4 heads are not divisible by 3"),
        ("split-mp ckpt out --mp 0", "1 or more"),
        ("split-mp ckpt ckpt --mp 2", "--overwrite"),
        ("split-mp ./ckp out --mp 2", "Did you mean"),
        ("split-mp ckpt ckpt/latest/out --mp 2", "latest"),
        ("split-mp ckpt out --mp 2 --spec none.json", "none.json"),
        ("export ckpt out --dtype int3", "Use float32"),
        ("generate ckpt Hi --max-new-tokens 500", "context length of 100"),
        ("generate ckpt Hi --temperature -1", "at least 0"),
        ("generate ckpt Hi --device abacus", "Use 'cpu'"),
        ("generate ckpt Hi --mp 2", "torchrun"),
        ("train model=ckpt --lr 1", "'--lr' is not key=value"),
        ("train model=ckpt --train-iters 1", "write train_iters=VALUE"),
        ("inspect ckpt --import broken", "Did you mean broken.py?"),
        ("train lr=1 broken.py", "A config file goes first"),
        ("train model=ckpt train_data=. save=out", "would read its own files as data"),
        ("train model=ckpt train_data=text:. save=out", "would read its own files as data"),
        ("generate broken.py ckpt", "The order is: sat generate MODEL PROMPT"),
        ("eval broken.py gpt2", "The order is: sat eval MODEL DATA"),
        ("tokenize broken.py --out broken.py/out --tokenizer ckpt", "broken.py is a file, so nothing can be put"),
        ("tokenize ckpt/1/*.safetensors --out out", "holds a model's weights"),
        ("train ckpt", "ckpt is a folder"),
        ("inspect ckpt --import none.py", "no such Python file"),
        ("inspect ckpt --import broken.py", "broken.py, line 2: ZeroDivisionError"),
    ],
)
def test_bad_input_gets_one_plain_message(model, tmp_path, capsys, command, message):
    (tmp_path / "broken.py").write_text("\n1 / 0")
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate ckpt Hi --max_new_tokens 5", "Did you mean --max-new-tokens?"),
        ("eval ckpt a.txt --batchsize=5", "Did you mean --batch-size?"),
        ("generate ckpt Once upon a time", "in quotes"),
        ("export ckpt '' --overwrite", "DST: it is empty"),
    ],
)
def test_arguments_that_do_not_parse_get_a_hint(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(command))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "generate", "inspect", "export", "split-mp"])
def test_help_has_an_example_and_needs_no_torch(command):
    result = python("-X", "importtime", "-m", "sat", *command.split(), "--help")
    assert result.returncode == 0 and "example" in result.stdout and " torch" not in result.stderr
