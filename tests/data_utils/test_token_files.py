"""Token files, written here from the descriptions of their formats, and as TensorFlow and Megatron wrote them."""

import gzip
import json
import os
import pickle
import random
import struct

import numpy as np
import pytest

from sat.data_utils import language_samples, open_tokens
from sat.errors import DataError, SatWarning
from support import SHARED
from tfrecords import checksum, framed, nested, record

DOCUMENTS = [[5, 300, 7], [], [65000, 0, 128, 127], [9]]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))


def read(path, **options):
    return [document.tolist() for document in open_tokens(path, **options)]


def put(path, content):
    path.write_bytes(content)
    return path


RECORDS = [record(input_ids=document) for document in DOCUMENTS]
INDEX = [f"{sum(map(len, RECORDS[:i]))} {len(RECORDS[i])}\n" for i in range(len(RECORDS))]


@pytest.mark.skipif(not (SHARED / "data").is_dir(), reason=f"needs {SHARED / 'data'}, files from other writers")
def test_files_from_other_writers_give_the_counts_of_their_own_readers():
    expectations = json.loads((SHARED / "data/expected.json").read_text())
    assert any(name.endswith(".gz") for name in expectations)
    for name, expected in expectations.items():
        documents = open_tokens(SHARED / "data" / name)
        ids = np.concatenate(list(documents))
        assert len(documents) == expected.get("records", expected.get("documents")), name
        assert (len(ids), ids.sum(), ids.max()) == (expected["tokens"], expected["token_sum"], expected["max_id"])
        assert ids[:10].tolist() == expected["first_ids"] and ids.dtype == expected.get("dtype", ids.dtype)


def test_the_bytes_that_tensorflow_writes(tmp_path):
    content = bytes.fromhex("1800000000000000 a37f4b22 0a160a140a09") + b"input_ids"
    content += bytes.fromhex("12071a050a0301ac02 15e0e95c")
    assert record(input_ids=[1, 300]) == content
    assert read(put(tmp_path / "no-telling-name.txt", content)) == [[1, 300]]


@pytest.mark.parametrize("packed", [True, False])
def test_integers_of_every_width_in_records_with_other_features(tmp_path, packed):
    rng = random.Random(0)
    documents = [[rng.choice([1, -1]) * rng.getrandbits(rng.randint(1, 31)) for _ in range(n)] for n in range(30)]
    path = put(tmp_path / "a", b"".join(record(packed, z=[1], ids=ids, a=[2**62]) for ids in documents))
    assert read(path, key="ids") == documents
    with pytest.raises(DataError, match=r"record 0 .* no feature 'input_ids', only: a, ids, z"):
        read(path)


def test_a_gzipped_file_is_read_to_its_end_or_refused(tmp_path):
    content = gzip.compress(b"".join(RECORDS) * 100) + gzip.compress(b"".join(RECORDS) * 50)
    assert read(put(tmp_path / "a", content)) == DOCUMENTS * 150
    with pytest.raises(DataError, match="cut short"):
        read(put(tmp_path / "a", content[:-9]))


def test_every_flipped_byte_and_every_cut_inside_a_record_is_noticed(tmp_path):
    content = RECORDS[0] + RECORDS[2]
    for at in range(1, len(content)):
        with pytest.raises(DataError, match=f"record {int(at >= len(RECORDS[0]))} .*CRC"):
            read(put(tmp_path / "a", content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]))
    for at in range(len(RECORDS[0]) + 1, len(content)):
        with pytest.raises(DataError, match=r"record 1 .*truncated"):
            read(put(tmp_path / "a", content[:at]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (framed(b"plain words"), "not a tf.train.Example"),
        (framed(nested(1, nested(1, nested(1, b"input_ids") + nested(2, nested(1, b""))))), "holds bytes"),
        (record(input_ids=[2**40]), "too large"),
        (struct.pack("<Q", 2**50) + checksum(struct.pack("<Q", 2**50)), "over the limit"),
    ],
    ids=["words", "bytes", "large id", "long record"],
)
def test_records_that_hold_no_ids(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path / "a", content))


@pytest.mark.parametrize(
    ("records", "index", "message"),
    [
        (RECORDS, INDEX[:2], "ends after 2 records and the file goes on"),
        (RECORDS[:3], INDEX, "may be truncated"),
        (RECORDS, [INDEX[0], "41 30\n"], "gives record 1 the offset"),
        (RECORDS, [INDEX[0], "41"], "line 2"),
    ],
)
def test_an_index_must_agree_even_when_the_file_is_cached(tmp_path, records, index, message):
    path = put(tmp_path / "a.tfrecord", b"".join(records))
    assert read(path) == DOCUMENTS[: len(records)]
    (tmp_path / "a.index").write_text("".join(index))
    with pytest.raises(DataError, match=message):
        read(path)


def test_an_index_is_no_data_file_and_a_list_of_shards_is_no_index(tmp_path):
    put(tmp_path / "a.tfrecord", b"".join(RECORDS))
    (tmp_path / "a.index").write_text("".join(INDEX))
    assert read(tmp_path) == read(tmp_path / "a.*") == DOCUMENTS
    with pytest.raises(DataError, match="give the TFRecord file"):
        read(tmp_path / "a.index")
    (tmp_path / "a.index").write_text("shards/a.tfrecord\n")
    with pytest.warns(SatWarning, match="read without it"):
        assert read(tmp_path / "a.tfrecord") == DOCUMENTS


@pytest.mark.parametrize("mask", ["input_mask", "attention_mask"])
def test_padding_is_dropped_for_training_only(tmp_path, mask):
    path = put(tmp_path / "a", record(input_ids=[4, 0, 5, 0, 0], **{mask: [1, 1, 1, 0, 0]}))
    assert read(path) == [[4, 0, 5, 0, 0]]
    assert language_samples(path, seq_length=8, vocab_size=9)[0]["input_ids"].tolist() == [4, 0, 5]


SEQUENCES, BOUNDARIES = [[1, 2, 3], [4], [], [5, 6], [100, 7]], [0, 2, 2, 5]
JOINED = [[1, 2, 3, 4], [], [5, 6, 100, 7]]
CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "u2": 8, "u4": 9, "u8": 10}


def megatron(folder, layout="core", dtype="u2", boundaries=BOUNDARIES):
    def longs(*values):
        return struct.pack(f"<{len(values)}q", *values)

    count, lengths, is_fairseq = len(SEQUENCES), [len(ids) for ids in SEQUENCES], "fairseq" in layout
    data, offsets = b"", [0] * count
    for i in reversed(range(count)) if layout == "scattered" else range(count):
        data += b"\xff" * (layout == "scattered")
        offsets[i] = len(data)
        data += (np.array(SEQUENCES[i], dtype) + (layout == "legacy fairseq")).tobytes()
    total, edges = (b"", b"") if is_fairseq else (longs(len(boundaries)), longs(*boundaries))
    if "legacy" in layout:
        index = b"TNTIDX\0\0" + longs(1, CODES[dtype], int(dtype[1]), count, count) + total
        index += longs(*range(count + 1), 0, *np.cumsum(lengths), *lengths) + edges
    else:
        index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[dtype], count) + total
        index += struct.pack(f"<{count}i", *lengths) + longs(*offsets) + edges + bytes(count * (layout == "multimodal"))
    put(folder / "m.v1.bin", data), put(folder / "m.v1.idx", index)
    return folder / "m.v1"


@pytest.mark.parametrize("layout", ["core", "multimodal", "scattered", "fairseq", "legacy", "legacy fairseq"])
def test_every_megatron_layout_and_integer_type(tmp_path, layout):
    expected = SEQUENCES if "fairseq" in layout else JOINED
    for dtype in CODES:
        prefix = megatron(tmp_path, layout, dtype)
        assert read(prefix) == read(f"{prefix}.bin") == read(f"{prefix}.idx") == read(tmp_path) == expected
    packed = language_samples(prefix, seq_length=32, vocab_size=400, eos_token_id=4)[0]["input_ids"].tolist()
    assert packed == ([1, 2, 3, 4, 4, 5, 6, 4, 100, 7] if "fairseq" in layout else [1, 2, 3, 4, 5, 6, 100, 7])


def test_megatron_ids_are_mapped_not_copied(tmp_path):
    documents = open_tokens(megatron(tmp_path))
    assert documents[0][0] == 1 and not (tmp_path / ".home").exists()
    with open(tmp_path / "m.v1.bin", "r+b") as file:
        file.write(b"\x09")
    assert documents[0][0] == 9


@pytest.mark.parametrize("layout", ["core", "legacy"])
def test_damaged_megatron_pairs(tmp_path, layout):
    for suffix, damage, message in [
        ("bin", lambda content: content[:-1], "sequence 4 outside"),
        ("idx", lambda content: content[:-3], "truncated or damaged"),
        ("idx", lambda content: content[:12], "truncated or damaged"),
        ("idx", lambda content: content.replace(b"\0\0\1", b"\0\0\2", 1), "version is 2"),
        ("idx", lambda content: content.replace(b"\x08", b"\x06", 1), "floats"),
    ]:
        prefix, path = megatron(tmp_path, layout), tmp_path / f"m.v1.{suffix}"
        put(path, damage(path.read_bytes()))
        with pytest.raises(DataError, match=message):
            read(prefix)
    for boundaries, message in [([0, 3, 2, 5], "document 1 ends before"), ([0, 2], "do not run from 0 to 5")]:
        with pytest.raises(DataError, match=message):
            read(megatron(tmp_path, layout, boundaries=boundaries))
    for missing in ("bin", "idx"):
        prefix = megatron(tmp_path, layout)
        os.remove(f"{prefix}.{missing}")
        with pytest.raises(DataError, match=f"has no m.v1.{missing}"):
            read(prefix)


@pytest.mark.parametrize("protocol", range(6))
def test_pickles(tmp_path, protocol):
    square = np.arange(6).reshape(2, 3)
    for content, expected in [
        ([4, 5, 6], [[4, 5, 6]]),
        (DOCUMENTS, DOCUMENTS),
        ([np.array(ids, ">u2") for ids in DOCUMENTS], DOCUMENTS),
        (list(np.arange(3)), [[0, 1, 2]]),
        (square, square.tolist()),
        (square.T, square.T.tolist()),
        ({"input_ids": DOCUMENTS}, DOCUMENTS),
        ({"shape": (4, (1,)), 7: None, "input_ids": tuple(map(tuple, DOCUMENTS))}, DOCUMENTS),
        ([list(range(30_000))], [list(range(30_000))]),
    ]:
        assert read(put(tmp_path / "a", pickle.dumps(content, protocol))) == expected
    assert read(put(tmp_path / "a", gzip.compress(pickle.dumps([1, 2], protocol) * 2))) == [[1, 2], [1, 2]]


def test_an_array_as_python_2_pickled_it(tmp_path):
    content = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(I2\ntcnumpy\ndtype\n"
    content += b"(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\x05\\xff'\ntb."
    assert read(put(tmp_path / "a", content)) == [[5, 255]]


@pytest.mark.parametrize("protocol", range(6))
def test_no_tuple_is_hashed(tmp_path, protocol):
    pair = (1, (2,))
    for extra in [{pair: 1}, {"a": pair, "b": 2, pair: 3}, *[{pair}, {frozenset([1]): 1}] * (protocol >= 4)]:
        with pytest.raises(DataError, match="as a key, or in a set"):
            read(put(tmp_path / "a", pickle.dumps({"input_ids": [1], "extra": extra}, protocol)))


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(DataError, match="runs no code"):
        read(put(tmp_path / "a", pickle.dumps([Maker()])))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([[1], [2.5]]), "document 1 .*float"),
        (pickle.dumps([[[1]]]), "list among"),
        (pickle.dumps(["words"]), "a str"),
        (pickle.dumps(np.ones(2)), "not of whole numbers"),
        (pickle.dumps(np.array([1], object)), "not of whole numbers"),
        (pickle.dumps(DOCUMENTS)[:-5], "truncated"),
        (b'{"input_ids": [1]}\n\n{"input_ids": [true]}', "line 3: there is a bool"),
        (b'{"input_ids": ' + b"[" * 100_000, "nested too deeply"),
        (b'{"input_ids": [1], "input_ids": [2]}', "twice"),
        (b'{"input_id": [1]}', "Did you mean 'input_id'"),
        (b"Some words", "sat tokenize"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "is an image"),
        (b"PAR1\x15\x04", "Parquet"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_hold_no_ids(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path / "a", content))


def test_npy_and_jsonl(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(4, dtype=">u2"))
    assert read(path) == [[0, 1, 2, 3]]
    np.save(path, np.arange(4).reshape(2, 2))
    assert read(path) == [[0, 1], [2, 3]]
    with pytest.raises(DataError, match="truncated"):
        read(put(path, path.read_bytes()[:-1]))
    for array, message in [(np.ones(3), "whole numbers"), (np.arange(6).reshape(2, 3).T, "column by column")]:
        np.save(path, array)
        with pytest.raises(DataError, match=message):
            read(path)
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps({"ids": ids}) for ids in DOCUMENTS))
    assert read(path, key="ids") == DOCUMENTS


def test_a_folder_gives_each_file_once_and_none_of_windows_own(tmp_path):
    (folder := tmp_path / "data/inner").mkdir(parents=True)
    put(folder / "a.pkl", pickle.dumps(DOCUMENTS))
    put(folder / "desktop.ini", "[.ShellClassInfo]".encode("utf-16"))
    put(folder / "~$a.xlsx", b"owner")
    (folder / "up").symlink_to(folder.parent)
    assert read(folder.parent) == DOCUMENTS
