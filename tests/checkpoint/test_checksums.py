"""A flipped bit is found, and a run goes back past it."""

import os
import random
import shutil

import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sat
from runs import BASE, figures, optimizer_state, weights
from sat.checkpoint import checksums, folders, tensor_files
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.tensor_files import read_safetensors, write_safetensors
from sat.cli import main
from sat.errors import CheckpointError, SatError
from sat.model import convert_checkpoint
from sat.model.mixins import LoraMixin
from sat.training.model_io import load_checkpoint
from support import ROOT, byte_tokenizer, edit_json, ids, randomize, tiny, tree


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def verify(folder, *more):
    return main(["inspect", str(folder), "--verify", *more])


def weights_file(folder):
    return max((path for path in folder.rglob("*") if path.suffix in (".pt", ".safetensors")), key=os.path.getsize)


def flip_in(path, tensor, chance):
    """One bit among the bytes of `tensor`, wherever the file holds them."""
    data = tensor.detach().numpy().tobytes()
    bit = 8 * path.read_bytes().index(data) + chance.randrange(8 * len(data))
    flip(path, bit)
    return bit


@pytest.mark.parametrize("format", ["safetensors", "pt", "hf"])
def test_every_reader_finds_a_flipped_bit_and_names_the_file(tmp_path, format):
    model, chance, folder = tiny(), random.Random(0), tmp_path / "saved"
    model.save_pretrained(folder, format)
    path = weights_file(folder)
    readers = [
        lambda: sat.AutoModel.from_pretrained(folder),
        lambda: sat.AutoModel.from_pretrained(folder, dtype="bfloat16", strict=False),
        lambda: load_checkpoint(tiny(), None, folder),
        lambda: convert_checkpoint(folder, tmp_path / "copy", model_parallel_size=2),
        lambda: convert_checkpoint(folder, tmp_path / "copy", format="hf"),
        lambda: sat.train(BASE | {"model": str(folder)}),
    ]
    for read in readers:
        tensor = chance.choice([p for name, p in model.named_parameters() if p.dim() == 1 or "embeddings" in name])
        bit = flip_in(path, tensor, chance)
        with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
            read()
        flip(path, bit)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("format", ["safetensors", "pt"])
@pytest.mark.filterwarnings("ignore:.*SwissArmyTransformer")
@pytest.mark.quick_cases(1)
def test_no_flipped_bit_of_a_shard_or_manifest_gives_another_model(tmp_path, format):
    model, chance = tiny(num_layers=1, hidden_size=8), random.Random(1)
    model.add_mixin("lora", LoraMixin(r=2, lora_alpha=16))
    randomize(model).save_pretrained(tmp_path / "whole")
    convert_checkpoint(tmp_path / "whole", tmp_path / "split", model_parallel_size=2, format=format)
    refused = 0
    for path in sorted((tmp_path / "split/1").iterdir()):
        for bit in chance.sample(range(8 * path.stat().st_size), 25):
            flip(path, bit)
            try:
                loaded = sat.AutoModel.from_pretrained(tmp_path / "split")[0]
                assert torch.equal(loaded(ids())[0], model(ids())[0]), (path, bit)  # padding, say, is never read
            except SatError:
                refused += 1
            flip(path, bit)
    assert refused > 50


def test_a_changed_manifest_and_a_shard_of_another_save_are_refused_until_the_checksums_go(tmp_path):
    for seed in (0, 1):
        model = tiny(seed=seed)
        model.add_mixin("lora", LoraMixin(lora_alpha=16))
        model.save_pretrained(tmp_path / str(seed))
    manifest = tmp_path / "0/1/manifest.json"
    manifest.write_text(manifest.read_text().replace('"lora_alpha": 16', '"lora_alpha": 17'))
    with pytest.raises(CheckpointError, match=r"manifest.json fails its checksum.* delete .*checksums.json"):
        sat.AutoModel.from_pretrained(tmp_path / "0")
    shutil.copyfile(weights_file(tmp_path / "0"), weights_file(tmp_path / "1"))
    with pytest.raises(CheckpointError, match=r"model_states.safetensors fails its checksum"):
        sat.AutoModel.from_pretrained(tmp_path / "1")
    (tmp_path / "0/1/checksums.json").unlink()
    assert sat.AutoModel.from_pretrained(tmp_path / "0")[0].get_mixin("lora").lora_alpha == 17


@pytest.mark.parametrize("name", ["pt", "split"])
def test_a_checkpoint_of_version_1_is_checked_too(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/fixtures/v1" / name, tmp_path / name)
    path = weights_file(folder)
    flip(path, 4 * path.stat().st_size + 8000)
    with pytest.raises(CheckpointError, match=path.name):
        convert_checkpoint(folder, tmp_path / "copy")


def test_a_read_checks_the_blocks_under_it_once_and_no_others(tmp_path, monkeypatch):
    rows, path = torch.randn(2500, 1000), tmp_path / "large.safetensors"  # blocks end inside rows 1048 and 2097
    write_safetensors({"rows": LazyTensor.of(rows), "empty": LazyTensor.of(rows[:0])}, path)
    assert torch.equal(load_file(path)["rows"], rows)
    flip(path, 8 * path.stat().st_size - 1)
    hashed, digest = [], xxhash.xxh3_64_hexdigest
    monkeypatch.setattr(xxhash, "xxh3_64_hexdigest", lambda data, seed: hashed.append(len(data)) or digest(data, seed))
    stored = read_safetensors(path)["rows"]
    for box in [(slice(0, 2097), slice(500, 1000)), (slice(1000, 2000), slice(0, 1000))]:
        assert torch.equal(stored.fetch(box), rows[box])
    assert hashed == [4 << 20] * 2
    with pytest.raises(CheckpointError, match="rows fails its checksum"):
        stored.fetch((slice(2097, 2098), slice(0, 1)))


@pytest.mark.parametrize("writer", ["sat", "the library"])
def test_large_tensors_are_read_in_place_where_their_layout_allows(tmp_path, monkeypatch, writer):
    path = tmp_path / "large.safetensors"
    tensors = {"odd": torch.randn(3).half(), "wide": torch.randn(1100, 1000), "half": torch.randn(701, 501).bfloat16()}
    if writer == "sat":
        write_safetensors({name: LazyTensor.of(tensor) for name, tensor in tensors.items()}, path)
    else:
        save_file(tensors, path)
    stored = read_safetensors(path)
    for target in (torch.empty(1000, 1100).T, torch.empty(1100, 1000, dtype=torch.float64)):
        assert torch.equal(stored["wide"].copy_to(target).float(), tensors["wide"])
    monkeypatch.delattr(tensor_files, "safe_open")  # nothing may be mapped from here on
    for name in ("wide", "half"):
        target = torch.zeros(2, *tensors[name].shape, dtype=tensors[name].dtype)
        version = target._version
        stored[name].copy_to(target[1])
        assert torch.equal(target[1], tensors[name]) and not target[0].any() and target._version > version
    with torch.inference_mode():
        assert torch.equal(stored["wide"].copy_to(torch.empty(1100, 1000)), tensors["wide"])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        stored["wide"].copy_to(torch.empty(1100, 1000))


def test_what_is_read_in_place_is_checked(tmp_path):
    model, chance = tiny(vocab_size=40_000, hidden_size=32), random.Random(2)  # a table of two blocks
    model.save_pretrained(tmp_path / "saved")
    path, table = weights_file(tmp_path / "saved"), model.transformer.word_embeddings.weight
    assert torch.equal(sat.AutoModel.from_pretrained(tmp_path / "saved")[0].transformer.word_embeddings.weight, table)
    for row in (0, 20_000, -1):
        bit = flip_in(path, table[row], chance)
        with pytest.raises(CheckpointError, match=r"word_embeddings.weight fails its checksum"):
            sat.AutoModel.from_pretrained(tmp_path / "saved")
        flip(path, bit)
    edit_json(path.with_name("manifest.json"), note="edited")
    stored = checksums.read_weights(path, path.with_name("checksums.json"), path.with_name("manifest.json"))
    with pytest.raises(CheckpointError, match=r"manifest.json fails its checksum"):
        stored["transformer.word_embeddings.weight"].copy_to(torch.empty_like(table))


def test_an_export_that_a_script_has_edited_still_opens(tmp_path):
    tiny().save_pretrained(tmp_path, "hf")
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        metadata, tensors = file.metadata(), {name: 2 * file.get_tensor(name) for name in file.offset_keys()}
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    loaded = sat.AutoModel.from_pretrained(tmp_path)[0]
    assert torch.equal(loaded.transformer.final_layernorm.bias, 2 * tiny().transformer.final_layernorm.bias)


@pytest.mark.parametrize("kind", ["safetensors", "pt", "split", "run"])
@pytest.mark.quick_cases(1)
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
    assert verify(folder) == 0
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
                folders.verify(tmp_path)
            flip(path, bit)
    assert folders.verify(tmp_path) == tmp_path
    with pytest.raises(CheckpointError, match="It holds an adapter"):
        sat.AutoModel.from_pretrained(tmp_path)
    model.save_mixin("lora", tmp_path, "peft", overwrite=True)
    with pytest.raises(CheckpointError, match="cannot be verified"):
        folders.verify(tmp_path)


@pytest.mark.parametrize("name", ["mixin.safetensors", "model_config.json", "1/mp_rank_00_model_states.safetensors"])
def test_a_mixin_and_a_checkpoint_in_one_folder_are_both_checked(tmp_path, name):
    model = tiny()
    model.add_mixin("lora", LoraMixin())
    model.save_pretrained(tmp_path)
    model.save_mixin("lora", tmp_path, overwrite=True)
    assert folders.verify(tmp_path) == tmp_path / "1"
    flip(tmp_path / name, 800)
    with pytest.raises(CheckpointError, match="fails its checksum"):
        folders.verify(tmp_path)


def test_what_cannot_be_verified_says_so_and_no_name_leads_outside(tmp_path, capsys):
    tiny().save_pretrained(tmp_path / "hf", "hf")
    assert verify(tmp_path / "hf") == 1 and "cannot be verified" in capsys.readouterr().err
    tiny().save_pretrained(tmp_path / "ours")
    edit_json(tmp_path / "ours/1/checksums.json", files={"../../hf/config.json": {"bytes": 1}})
    assert verify(tmp_path / "ours") == 1 and "lacks ../../hf/config.json" in capsys.readouterr().err


@pytest.mark.parametrize("harm", [lambda path: flip(path, 200_000), lambda path: path.unlink()], ids=["bit", "file"])
@pytest.mark.quick_cases(1)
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
