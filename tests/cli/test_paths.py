"""Every command and the main calls, on paths that a shell, a glob, a URL or YAML would read as something else."""

import io
import json
import os
import sys
from pathlib import Path

import pytest

import sat
from runs import figures, write_photos
from sat import AutoModel
from sat.cli import main
from sat.data_utils import open_tokens, read_image_classes, read_label_names
from sat.errors import DataError
from sat.images import ImageProcessor
from sat.model import MAE
from sat.model.mixins import LoraMixin
from sat.tokenization import Tokenizer
from support import byte_tokenizer, close, ids, randomize, same_weights, tiny

NAME = "my runs [v2] (копия) 模型 100%s {0} #1" + " *?" * (os.name != "nt")
TEXT = "The quick brown fox jumps over the lazy dog.\n" * 3


@pytest.fixture(params=[f"~{NAME}", f"~/{NAME}"], ids=["here", "at home"])
def place(request, tmp_path, monkeypatch):
    """A folder as it is typed. Nothing may be written beside it, as a path that is misread would be."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SAT_HOME", f"{request.param}/sat home")
    real(request.param).mkdir()
    yield request.param
    assert [path for path in tmp_path.glob("*/*") if NAME[:7] in path.name or "~" in path.name] == [real(request.param)]


def real(typed):
    return Path.home() / typed[2:] if typed.startswith("~/") else Path.cwd() / typed


def small():
    model = tiny(num_layers=1, vocab_size=257)
    model.tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
    return model


def run(*arguments):
    assert main(arguments) == 0


def test_checkpoints_are_saved_resharded_exported_and_run(place, capsys):
    model, saved = small(), f"{place}/{NAME}"
    model.save_pretrained(saved)
    real(f"{saved}.json").write_text("{}")
    real(f"{saved}.py").write_text("")
    run("split-mp", saved, f"{saved} 2", "--mp", "2", "--format", "pt", "--spec", f"{saved}.json")
    for _ in range(2):
        run("export", f"{saved} 2", f"{saved} hf", "--overwrite", "--import", f"{saved}.py")
    same_weights(AutoModel.from_pretrained(f"{saved} hf")[0], model)
    run("inspect", saved, "--verify")
    run("inspect", f"{saved} 2/1")
    assert "shards: 2" in capsys.readouterr().out
    run("generate", f"{saved} hf", "Hi", "--max-new-tokens", "4", "--device", "cpu", "--draft", saved)
    assert capsys.readouterr().out == model.generate("Hi", max_new_tokens=4) + "\n"


def test_adapters(place):
    model, saved = small(), f"{place}/{NAME}"
    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora"), trainable_only=True).save_pretrained(saved)
    model.save_mixin("lora", f"{saved} ours")
    run("export", saved, f"{saved} peft", "--format", "peft")
    for kind in ("ours", "peft"):
        base = small()
        base.load_mixin("lora", f"{saved} {kind}")
        close(base(ids())[0], model(ids())[0])


def test_text_is_tokenized_and_evaluated(place, capsys):
    model, saved = small(), f"{place}/{NAME}"
    model.save_pretrained(saved)
    model.tokenizer.save_pretrained(f"{saved} tokenizer")
    expected = Tokenizer.from_folder(f"{saved} tokenizer").encode(TEXT)
    real(f"{saved}.txt").write_text(TEXT)
    run("tokenize", f"{place}/*.txt", "--out", f"{saved} ids", "--tokenizer", f"{saved} tokenizer", "--no-eos")
    assert open_tokens(f"{saved} ids")[0].tolist() == expected
    capsys.readouterr()
    for data in (f"{saved}.txt", f"{saved} ids.bin", f"{place}/**/*.idx"):
        run("eval", saved, data, "--json", "--device", "cpu")
    assert len({json.loads(line)["loss"] for line in capsys.readouterr().out.splitlines()}) == 1
    real(f"{saved}.csv").write_text("text,label\na,yes\nb,no\n")
    assert read_label_names([f"{place}/*.csv"]) == ("no", "yes")
    real(f"{place}/notes").touch()
    with pytest.raises(DataError, match="Did you mean 'notes'"):
        open_tokens(f"{place}/note")


@pytest.mark.quick_cases(1)
def test_a_run_trains_and_resumes(place, capsys):
    saved = f"{place}/{NAME}"
    small().save_pretrained(saved)
    real(f"{saved}.txt").write_text(TEXT)
    real(f"{saved}.json").write_text('{"gradient_clipping": 0.5}')
    real(f"{saved}.yaml").write_text("seq_length: 8\ntrain_iters: 3\nlog_interval: 1\nkeep_last: 1\ntensorboard: no\n")
    paths = [f"model={saved}", f"tokenizer={saved}", f"train_data={place}/*.txt", f"deepspeed_config={saved}.json"]
    run("train", f"{saved}.yaml", *paths, f"save={saved} a", "exit_interval=1", "tensorboard=yes")
    run("train", f"{saved}.yaml", *paths, f"save={saved} b", f"load={saved} a", "exit_interval=2")
    run("train", f"{saved}.yaml", *paths, f"save={saved} b")
    assert capsys.readouterr().err.count("Resuming from step") == 2
    assert list(real(f"{saved} a/tensorboard").iterdir()) and not real(f"{saved} b/2").exists()
    settings = {"model": saved, "train_data": f"{saved}.txt", "save": f"{saved} c", "tensorboard": False}
    whole = sat.train(settings | {"seq_length": 8, "train_iters": 3, "clip_grad": 0.5, "log_interval": 1})
    same_weights(AutoModel.from_pretrained(f"{saved} b")[0], whole.cpu())
    assert figures(real(f"{saved} b"))[-1] == figures(real(f"{saved} c"))[-1]


def test_images(place):
    saved, sizes = f"{place}/{NAME}", {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    write_photos(real(f"{saved} photos"))
    assert read_image_classes([f"{saved} photos/*/1*.png"]) == ("blue", "red")
    model = MAE(sizes | {f"dec_{key}": size for key, size in sizes.items()} | {"image_size": 16, "patch_size": 4})
    model.image_processor = ImageProcessor.for_size(16)
    model.save_pretrained(saved)
    assert ImageProcessor.from_folder(saved)([f"{saved} photos/red/0.png"])["image"].shape == (1, 3, 16, 16)
    settings = ["task=mae", f"model={saved}", f"train_data={saved} photos", "train_iters=1", "tensorboard=no"]
    run("train", *settings, f"save={saved} run")
    run("reconstruct", f"{saved} run", f"{saved} photos/red/*.png", "--limit", "2", "--out", f"{saved}.png")
    assert real(f"{saved}.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_that_lacks_the_characters_shows_escapes(tmp_path, monkeypatch):
    small().save_pretrained(tmp_path / "model")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    run("export", str(tmp_path / "model"), str(tmp_path / NAME))
    assert rb"\u6a21\u578b" in output.getvalue()


@pytest.mark.skipif(os.name == "nt", reason="Windows itself drops the name before ..")
def test_two_dots_after_a_link_lead_where_the_system_goes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("disk/runs").mkdir(parents=True)
    Path("runs").symlink_to("disk/runs")
    kept, other = tiny(), tiny(num_layers=1)
    kept.save_pretrained("keep")
    other.save_pretrained("runs/../keep", overwrite=True)
    for folder, model in (("keep", kept), ("disk/keep", other), ("runs/../keep", other)):
        same_weights(AutoModel.from_pretrained(folder)[0], model)
