"""A flipped bit is found, and a run goes back past it."""

import random
import shutil

import pytest
import torch

import sat
from runs import BASE, figures, optimizer_state, weights
from sat.checkpoint import checksums, verification
from sat.cli import main
from sat.errors import CheckpointError
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from support import byte_tokenizer, edit_json, tiny, tree


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def verify(folder, *more):
    return main(["inspect", str(folder), "--verify", *more])


def test_the_checksum_is_crc32c():
    assert checksums.extend(checksums.extend(0, b"1234"), b"56789") == 0xE3069283


@pytest.mark.parametrize("kind", ["safetensors", "pt", "split", "run"])
def test_one_flipped_bit_in_any_file_is_found(tmp_path, capsys, kind):
    folder, model, chance = tmp_path / "checked [é]", tiny(), random.Random(0)
    model.tokenizer = byte_tokenizer()
    if kind == "run":
        sat.train(BASE | {"save": folder, "train_iters": 1})
    elif kind == "split":
        model.save_pretrained(tmp_path / "whole")
        convert_checkpoint(tmp_path / "whole", folder, model_parallel_size=2)
    else:
        model.save_pretrained(folder, kind)
    assert verify(folder) == 0 and not list(folder.rglob("*.crc32c"))
    for path in [
        *(folder / "1").iterdir(),
        folder / "model_config.json",
        folder / "latest",
        *folder.glob("tokenizer*"),
    ]:
        for bit in chance.sample(range(8 * path.stat().st_size), 8):
            flip(path, bit)
            assert verify(folder) == 1, (path, bit)
            assert path.name in (message := capsys.readouterr().err) or path.name == "checksums.json", message
            flip(path, bit)
    assert verify(folder) == 0


def test_one_flipped_bit_in_a_saved_mixin_is_found(tmp_path):
    model, chance = tiny(), random.Random(0)
    model.add_mixin("lora", LoraMixin())
    model.save_mixin("lora", tmp_path)
    for path in list(tmp_path.iterdir()):
        for bit in chance.sample(range(8 * path.stat().st_size), 8):
            flip(path, bit)
            with pytest.raises(CheckpointError, match=None if "checksums" in path.name else path.name):
                verification.verify(tmp_path)
            flip(path, bit)
    assert verification.verify(tmp_path) == tmp_path
    with pytest.raises(CheckpointError, match="It holds an adapter"):
        sat.AutoModel.from_pretrained(tmp_path)
    model.save_mixin("lora", tmp_path, "peft", overwrite=True)
    with pytest.raises(CheckpointError, match="cannot be verified"):
        verification.verify(tmp_path)


@pytest.mark.parametrize("name", ["mixin.safetensors", "model_config.json", "1/mp_rank_00_model_states.safetensors"])
def test_a_mixin_and_a_checkpoint_in_one_folder_are_both_checked(tmp_path, name):
    model = tiny()
    model.add_mixin("lora", LoraMixin())
    model.save_pretrained(tmp_path)
    model.save_mixin("lora", tmp_path, overwrite=True)
    assert verification.verify(tmp_path) == tmp_path / "1"
    flip(tmp_path / name, 800)
    with pytest.raises(CheckpointError, match="fails its checksum"):
        verification.verify(tmp_path)


def test_what_cannot_be_verified_says_so_and_no_name_leads_outside(tmp_path, capsys):
    tiny().save_pretrained(tmp_path / "hf", "hf")
    assert verify(tmp_path / "hf") == 1 and "cannot be verified" in capsys.readouterr().err
    tiny().save_pretrained(tmp_path / "ours")
    edit_json(tmp_path / "ours/1/checksums.json", files={"../../hf/config.json": {"bytes": 1}})
    assert verify(tmp_path / "ours") == 1 and "lacks ../../hf/config.json" in capsys.readouterr().err


@pytest.mark.parametrize("harm", [lambda path: flip(path, 200_000), lambda path: path.unlink()], ids=["bit", "file"])
def test_a_run_goes_back_to_its_last_sound_step_and_ends_as_if_unharmed(tmp_path, capsys, harm):
    config, whole, hurt = BASE | {"save_interval": 1}, tmp_path / "whole", tmp_path / "hurt"
    sat.train(config | {"save": whole})
    shutil.copytree(whole, hurt)
    harm(hurt / "4/mp_rank_00_model_states.safetensors")
    (hurt / "3/mp_rank_00_optimizer_states.safetensors").write_bytes(b"")
    damaged = tree(hurt / "4")
    capsys.readouterr()
    sat.train(config | {"save": hurt})
    said = capsys.readouterr().err
    assert "step 4 is damaged, so the run goes back to step 2" in said and "step 3 is damaged" in said
    assert figures(hurt) == figures(whole) and tree(hurt / "4.damaged") == damaged
    torch.testing.assert_close(*([weights(run), optimizer_state(run)] for run in (hurt, whole)), atol=0, rtol=0)
    assert verify(hurt) == verify(hurt, "--iteration", "1") == 0
    for step in "1234":
        flip(hurt / step / "trainer.json", 100)
    with pytest.raises(CheckpointError, match=r"4.trainer.json fails its checksum, and no earlier step is sound"):
        sat.train(config | {"save": hurt})
