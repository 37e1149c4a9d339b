"""Weights are mapped from the hub's cache and copied from anywhere else, and a model cannot tell which."""

import copy
import gc
import io
import json
import shutil
import struct
import sys
from pathlib import Path

import psutil
import pytest
import torch

from sat import AutoModel
from sat.checkpoint import mapping
from sat.checkpoint.tensor_files import read_safetensors
from sat.errors import CheckpointError
from sat.kernels.memory import WeightPool, copy_into
from support import ROOT, ids, same_weights, tiny, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux maps weights.")
CPU = torch.device("cpu")


def is_mapped(tensor, file):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return str(file) in line
    return False


def build(seed=0):
    return tiny(seed=seed, vocab_size=9001).bfloat16()  # a table that is large enough to map


def load(folder, dtype="auto"):
    return AutoModel.from_pretrained(folder, dtype=dtype)[0]


def table(model):
    return model.transformer.word_embeddings.weight


def move_into_cache(file, root):
    blob = root / "models--org--model/blobs" / ("0" * 64)
    blob.parent.mkdir(parents=True)
    file.rename(blob)
    file.symlink_to(blob)
    if not mapping.is_safe_to_map(file):
        pytest.skip("The temporary folder is not on a local disk.")
    return blob


@pytest.fixture(params=["hf", "safetensors"])
def cached(request, tmp_path):
    """A model, its folder, and the file of the hub's cache that has its weights."""
    model = build()
    model.save_pretrained(tmp_path / "model", request.param)
    return model, tmp_path / "model", move_into_cache(next(tmp_path.rglob("*.safetensors")), tmp_path)


def test_a_mapped_model_equals_the_saved_one_and_leaves_with_its_pages(cached):
    model, folder, blob = cached
    loaded = load(folder)
    assert is_mapped(table(loaded), blob)
    same_weights(loaded, model)
    assert torch.equal(loaded(ids())[0], model(ids())[0])
    assert str(blob) not in [file.path for file in psutil.Process().open_files()]
    del loaded
    gc.collect()
    cast = load(folder, "float32")
    assert str(blob) not in Path("/proc/self/maps").read_text()
    same_weights(cast, model.float())


def test_training_changes_neither_the_file_nor_another_model(cached):
    model, folder, blob = cached
    before, loaded, other = blob.read_bytes(), load(folder), load(folder)
    fork = other.fork()
    for trained in (loaded, fork, model):
        trained.loss(ids()).backward()
        torch.optim.SGD(trained.parameters(), lr=1).step()
    same_weights(loaded, model)
    same_weights(fork, model)
    assert not torch.equal(table(loaded), table(other))
    same_weights(other, build())
    assert blob.read_bytes() == before


@pytest.mark.slow
def test_zero_trains_mapped_weights_as_it_does_copies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mapped", "copied"):
        build().save_pretrained(name, "hf")
    blob = move_into_cache(tmp_path / "mapped/model.safetensors", tmp_path)
    result = torchrun(2, ROOT / "tests/ranks/mapped.py")
    assert result.returncode == 0, result.stderr[-4000:]
    assert blob.read_bytes() == Path("copied/model.safetensors").read_bytes()


def test_it_outlives_its_folder(cached):
    model, folder, blob = cached
    loaded = load(folder)
    build(seed=1).save_pretrained(folder, "hf" if (folder / "config.json").exists() else "safetensors", overwrite=True)
    assert not torch.equal(table(load(folder)), table(model))
    shutil.rmtree(folder)
    blob.unlink()
    same_weights(loaded, model)


def test_copies_and_shared_memory(cached):
    model, folder, _ = cached
    loaded, file = load(folder), io.BytesIO()
    torch.save(table(loaded), file)
    assert file.tell() < table(model).nbytes + 4096
    same_weights(copy.deepcopy(loaded), model)
    same_weights(loaded.share_memory(), model)
    assert table(loaded).is_shared()


def test_a_blob_that_repositories_share_is_mapped(cached, tmp_path):
    """For a download by Xet, huggingface_hub leaves only a link in the repository's own folder."""
    model, folder, blob = cached
    shared = tmp_path / "blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    blob.symlink_to(shared)
    assert not is_mapped(table(load(folder)), shared)  # another program's folder may look the same
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    loaded = load(folder)
    assert is_mapped(table(loaded), shared)
    same_weights(loaded, model)


def test_any_other_file_may_be_rewritten_under_a_model(tmp_path):
    model = build()
    model.save_pretrained(tmp_path, "hf")
    loaded = load(tmp_path)
    assert not is_mapped(table(loaded), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    same_weights(loaded, model)


def test_a_network_file_system_is_not_mapped(cached, monkeypatch):
    _, folder, blob = cached
    monkeypatch.setattr(mapping, "_LOCAL_FILE_SYSTEMS", set())
    assert not is_mapped(table(load(folder)), blob)


def test_a_mapped_tensor_is_checked_before_the_model_gets_it(tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "model")
    blob = move_into_cache(next(tmp_path.rglob("*.safetensors")), tmp_path)
    content = bytearray(blob.read_bytes())
    content[content.index(table(model)[-1].detach().view(torch.uint8).numpy().tobytes())] ^= 1
    blob.write_bytes(content)
    with pytest.raises(CheckpointError, match=r"word_embeddings\.weight fails its checksum"):
        load(tmp_path / "model")


@pytest.mark.parametrize(("start", "maps"), [(256, True), (264, False), (259, False)])
def test_only_an_aligned_tensor_is_mapped_but_any_is_read(start, maps, tmp_path):
    values = torch.randn(448, 301)
    entries = {"x": {"dtype": "F32", "shape": [448, 301], "data_offsets": [0, values.nbytes]}}
    entries["one"] = {"dtype": "F32", "shape": [], "data_offsets": [values.nbytes, values.nbytes + 4]}
    header = json.dumps(entries).encode().ljust(start - 8)
    file = tmp_path / "x.safetensors"
    file.write_bytes(struct.pack("<Q", len(header)) + header + values.numpy().tobytes() + struct.pack("<f", 1.5))
    move_into_cache(file, tmp_path)
    stored, one = read_safetensors(file).values()
    assert torch.equal(stored.mapped(), values) if maps else stored.mapped() is None
    assert torch.equal(stored.fetch((slice(3, 90), slice(7, 8))), values[3:90, 7:8])
    assert torch.equal(stored.transposed().copy_to(torch.empty(301, 448)), values.T)
    assert one.read().tolist() == 1.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(64, 64), (192, 77), (128, 33), (65, 128), (4096, 1)])
def test_the_fast_transpose_equals_a_plain_copy(shape, dtype):
    values = torch.randn(shape[0], shape[1] + 5).to(dtype)[:, 2:-3].T
    target = torch.zeros(shape[1], shape[0] + 3)
    copy_into(target[:, 3:], values)
    assert torch.equal(target[:, 3:], values.float()) and not target[:, :3].any()


def test_a_pooled_weight_gives_back_its_memory_and_not_its_neighbours():
    pool = WeightPool()
    shapes = [(257, 129), (4099, 4001), (131, 257)]
    before, middle, after = (pool.empty(shape, torch.float32, CPU).fill_(1) for shape in shapes)
    assert middle.untyped_storage().nbytes() == middle.nbytes
    row, resident = middle[-1], psutil.Process().memory_info().rss
    del middle
    assert row.all()
    del row
    assert psutil.Process().memory_info().rss < resident - 50e6
    assert before.all() and after.all()
