"""Damaged and oversized files are read or refused by name, quickly and in little memory.

`python tests/test_fuzz.py N` tries N random changes of each sample.
"""

import io
import json
import os
import pickle
import random
import struct
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support import python, tiny
from tfrecords import example, framed

DOCUMENTS = [[5, 300, 7], [], [65000, 0, 128, 127], [9]]
EXAMPLE = example(input_ids=DOCUMENTS[0])
ODD_VALUES = [None, True, -1, 0, 3, 2**40, 1.5, "", "x", "../x", [], [[]], [-1], {}, {"a": None}]
SPARE_MEMORY, SECONDS = 1 << 30, 20


def changed_bytes(content, chance):
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, size = chance.randrange(len(data) + 1), chance.choice([1, 1, 1, 2, 4, 8])
        new = [chance.randbytes(size), b"\xff" * size, b"\0" * size, b"\x7f", b"", data[at : at + size] * 2]
        data[at : len(data) if chance.random() < 0.05 else at + size] = chance.choice(new)
    return bytes(data)


def changed_json(content, chance):
    places = []

    def visit(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
            places.append((holder, key))
            visit(holder[key])

    visit(root := json.loads(content))
    holder, key = chance.choice(chance.choice([places, [place for place in places if "segments" not in place[0]]]))
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD_VALUES)
    return json.dumps(root).encode()


def read_tokens(path):
    from sat.data_utils import open_tokens

    return [document.tolist() for document in open_tokens(path)]


def load(path):
    from sat import AutoModel

    return AutoModel.from_pretrained(path.parts[0])


def samples():
    """Yield valid files to damage: a name, the path, the content, a function that changes it, and its reader."""
    from sat.model.mixins import LoraMixin

    model = tiny(num_layers=1, hidden_size=8, num_attention_heads=2)
    model.save_pretrained("pt", "pt")
    model.add_mixin("lora", LoraMixin(r=2, layer_range=range(1)))
    model.save_pretrained("ours")
    Path("pair.bin").write_bytes(np.array([i for ids in DOCUMENTS for i in ids], "<u2").tobytes())
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ4i4q5q", 1, 8, 4, 5, 3, 0, 4, 1, 0, 6, 6, 14, *range(5))
    legacy = b"TNTIDX\0\0" + struct.pack("<6Q19q", 1, 8, 2, 4, 4, 5, *range(5), 0, 3, 3, 7, 8, 3, 0, 4, 1, *range(5))
    arrays = {"input_ids": [np.array(ids, "<i4") for ids in DOCUMENTS]}
    yield "TFRecord framing", "a.tfrecord", framed(EXAMPLE) * 2, changed_bytes, read_tokens
    yield "TFRecord example", "a.tfrecord", framed(EXAMPLE), lambda _, c: framed(changed_bytes(EXAMPLE, c)), read_tokens
    yield "Megatron index", "pair.idx", index, changed_bytes, read_tokens
    yield "legacy Megatron index", "pair.idx", legacy, changed_bytes, read_tokens
    for content, protocol in ((DOCUMENTS, 0), (DOCUMENTS, 2), (arrays, 2), (arrays, 5)):
        yield "pickle", "a.pkl", pickle.dumps(content, protocol), changed_bytes, read_tokens
    for name, file, change in (
        ("manifest", "ours/1/manifest.json", changed_json),
        ("model config", "ours/model_config.json", changed_json),
        (".pt shard", "pt/1/mp_rank_00_model_states.pt", changed_bytes),
    ):
        yield name, file, Path(file).read_bytes(), change, load


def oversized():
    """Yield files that ask for too much time or memory: the path, the content, and its reader."""
    from sat.images.loading import load_image
    from sat.resources.archive import unpack
    from sat.training.config_files import read_settings

    def nested(first, template):
        return "\n".join([first, *(template.format(i + 1, ", ".join([f"*a{i}"] * 9)) for i in range(12))]).encode()

    def config(**changes):
        return json.dumps(json.loads(Path("ours/model_config.json").read_text()) | changes).encode()

    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("config.json", "{}")
        file.filelist[0].file_size = 1 << 40
    yield "a.zip", archive.getvalue(), lambda path: unpack(path, Path("unpacked"), "a.zip")
    yield "a.yaml", nested("a0: &a0 [1]", "a{0}: &a{0} [{1}]"), read_settings
    wide = "a0: &a0 {" + ", ".join(f"k{i}: 1" for i in range(1000)) + "}"
    yield "a.yaml", nested(wide, "a{0}: &a{0} {{<<: [{1}]}}"), read_settings
    yield "a.yaml", b"a: " + b"[" * 2000, read_settings
    yield "a.pkl", b"\x80\x02]r\xff\xff\xff\x7fK\x01a.", read_tokens
    yield "a.pkl", b"\x80\x05\x96" + struct.pack("<Q", 1 << 34), read_tokens
    yield "a.pkl", b"\x80\x02})" + b"\x85" * 1_000_000 + b"K\x01s.", read_tokens  # a key of nested tuples
    yield "a.pkl", b"\x80\x02})" + b"2\x86" * 100 + b"K\x01s.", read_tokens  # and one that doubles at each level
    yield "a.pkl", pickle.dumps([np.zeros(20_000, "u1")] * 100_000), read_tokens
    yield "a.jsonl", b'{"input_ids": ' + b"[" * 100_000, read_tokens
    yield "a.jsonl", b'{"input_ids": [' + b"1, " * (30 << 20), read_tokens
    yield "a.bmp", b"BM" + struct.pack("<IIIIiiHH24x", 0, 0, 54, 40, 60_000, 60_000, 1, 24), load_image
    yield "ours/model_config.json", b"[" * 100_000, load
    yield "ours/model_config.json", b'{"hidden_size": ' + b"9" * 100_000 + b"}", load
    manifest = json.loads(Path("ours/1/manifest.json").read_text())
    manifest["mixins"][0]["kwargs"]["layer_range"] = {"$range": [0, 1 << 40, 1]}
    yield "ours/1/manifest.json", json.dumps(manifest).encode(), load
    for key in ("num_layers", "hidden_size", "vocab_size", "max_sequence_length", "inner_hidden_size", "num_experts"):
        yield "ours/model_config.json", config(**{key: 1 << 36}), load


def attempt(file, content, read):
    """Put `content` in the file and read it. Return "read", "refused", or what went wrong."""
    from sat.errors import SatError
    from sat.resources.archive import BadArchiveError

    path, start = Path(file), time.process_time()
    before = path.read_bytes() if path.exists() else b""
    path.write_bytes(content)
    try:
        read(path)
        outcome = "read"
    except (SatError, BadArchiveError) as error:
        outcome = f"only the memory cap stopped it: {error}" if "MemoryError" in str(error) else "refused"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    path.write_bytes(before)
    return outcome if time.process_time() - start < SECONDS else "it took too long"


def main(count):
    import resource

    import psutil

    cases, counts, faults = list(samples()), Counter(), []
    limit = psutil.Process().memory_info().data + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    for name, file, content, change, read in cases:
        assert attempt(file, content, read) == "read", name
        for seed in range(count):
            outcome = attempt(file, change(content, random.Random(seed)), read)
            counts[name, outcome if outcome in ("read", "refused") else "FAILED"] += 1
            faults += [f"{name}, seed {seed}: {outcome:.300}"] * (outcome not in ("read", "refused"))
    for file, content, read in oversized():
        outcome = attempt(file, content, read)
        counts["oversized", "refused" if outcome == "refused" else "FAILED"] += 1
        faults += [f"{file}, {content[:40]!r}: {outcome:.300}"] * (outcome != "refused")
    print(*(f"{name}: {number} {outcome}" for (name, outcome), number in sorted(counts.items())), *faults, sep="\n")
    return bool(faults)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on a process's memory")
def test_damaged_and_oversized_files_are_read_or_refused():
    result = python(__file__, 60)
    assert result.returncode == 0 and "refused" in result.stdout, result.stdout + result.stderr


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SAT_HOME"] = f"{scratch}/home"
        sys.exit(main(int(sys.argv[1])))
