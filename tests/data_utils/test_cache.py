"""The data cache is private, bounded and checked; and so is private what `sat tokenize` makes of private data."""

import gc
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sat.cli import main
from sat.data_utils import labelled_samples, language_samples, open_tokens, tokenizing
from sat.errors import ConfigError, DataError
from support import ROOT, byte_tokenizer, python
from tfrecords import record

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX's file modes")
TOKENIZER = byte_tokenizer()
CACHE = Path("home/.data-cache")


@pytest.fixture(autouse=True)
def _in_scratch_with_an_open_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SAT_DATA_CACHE_GB", raising=False)
    monkeypatch.chdir(tmp_path)
    before = os.umask(0)
    yield
    os.umask(before)


def corpus(name, seed=0, documents=50, length=1000):
    """A file that takes 200 kB in the cache."""
    rows = np.random.default_rng(seed).integers(0, 200, (documents, length)).tolist()
    Path(name).write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return rows


def samples(source, **options):
    return language_samples(source, **{"seq_length": 1000, "vocab_size": 300, "packing": False} | options)


def rows(dataset):
    return [sample["input_ids"].tolist() for sample in dataset]


def mode(path):
    return Path(path).stat().st_mode & 0o777


def flip(path, at):
    """As a failing disk does, which leaves the file's dates alone."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cached_bytes():
    return sum(path.stat().st_size for path in CACHE.rglob("*") if path.is_file())


class TestPrivacy:
    @pytest.mark.parametrize("cache_dir", [None, "chosen"])
    def test_only_the_owner_can_read_the_cache(self, cache_dir):
        Path("a.txt").write_text("a secret")
        Path("a.csv").write_text("text,label\nsecret,yes\nother,no\n")
        samples("a.txt", tokenizer=TOKENIZER, cache_dir=cache_dir)
        labelled_samples("a.csv", seq_length=16, tokenizer=TOKENIZER, cache_dir=cache_dir)
        written = list(Path(cache_dir or CACHE).rglob("*"))
        assert len(written) > 10 and [path for path in written if mode(path) & 0o077] == []

    def test_a_cache_that_was_opened_up_and_one_of_an_earlier_version_are_closed(self):
        corpus("a")
        samples("a", cache_dir=".")
        [root] = Path().glob("v3*")
        root.chmod(0o755)
        old = Path("v2/tokens-" + "0" * 32)
        old.mkdir(parents=True)
        (old / "entry.json").write_text("{}")
        Path("v1/the-users-own").mkdir(parents=True)
        samples("a", cache_dir=".")
        assert (mode(root), mode("v2"), mode("v1")) == (0o700, 0o700, 0o777)

    @pytest.mark.parametrize(
        ("file", "folder", "expected"),
        [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600)],
    )
    def test_sat_tokenize_writes_for_those_who_can_read_the_source(self, file, folder, expected, monkeypatch):
        os.umask(0o022)
        TOKENIZER.save_pretrained("bytes")
        Path("in").mkdir(folder)
        Path("public.txt").write_text("public")
        Path("in/a.txt").write_text("a secret")
        Path("in/a.txt").chmod(file)
        pieces, staged = tokenizing.TextEncoder.encode_documents, set()

        def watched(*arguments):
            staged.update(mode(path) for path in Path("out").glob(".*/bin"))
            return pieces(*arguments)

        monkeypatch.setattr(tokenizing.TextEncoder, "encode_documents", watched)
        assert main(["tokenize", "public.txt", "in/a.txt", "--out", "out/a", "--tokenizer", "bytes"]) == 0
        assert staged == {mode("out/a.bin")} == {mode("out/a.idx")} == {expected}


class TestDamage:
    def test_a_flipped_bit_in_any_file_is_repaired(self):
        expected = corpus("a", documents=4)
        fingerprint = samples("a").fingerprint
        files = [path for path in CACHE.glob("*/*-*/*") if path.stat().st_size]
        assert len(files) >= 8
        for path in files:
            for at in (0, path.stat().st_size // 2, -2):
                flip(path, at)
                again = samples("a")
                assert (rows(again), again.fingerprint) == (expected, fingerprint), path

    def test_a_large_entry_is_checked_as_it_is_read_and_not_at_opening(self, monkeypatch):
        monkeypatch.setattr("sat.data_utils.storage.arrays._CHECKED_AT_OPENING", 1000)
        expected = corpus("a")
        samples("a")
        [tokens] = CACHE.rglob("tokens")
        flip(tokens, 4 * 30_500)
        dataset = pickle.loads(pickle.dumps(samples("a")))  # as a loader's worker has it
        assert dataset[0]["input_ids"].tolist() == expected[0]
        with pytest.raises(DataError, match=r"tokens is damaged.*built again"):
            dataset[30]
        assert rows(samples("a")) == expected

    def test_a_large_entry_that_was_written_to_is_checked_at_opening(self, monkeypatch):
        monkeypatch.setattr("sat.data_utils.storage.arrays._CHECKED_AT_OPENING", 1000)
        expected = corpus("a")
        samples("a")
        [tokens] = CACHE.rglob("tokens")
        flip(tokens, 4 * 30_500)
        os.utime(tokens, (1, 1))
        assert rows(samples("a")) == expected

    def test_fingerprints_are_those_that_stored_runs_hold(self):
        Path("a.txt").write_text("one two three")
        Path("a.csv").write_text("text,label\nsecret,yes\nother,no\n")
        assert samples("a.txt", tokenizer=TOKENIZER).fingerprint == "6657313187466280"
        assert labelled_samples("a.csv", seq_length=16, tokenizer=TOKENIZER).fingerprint == "8a7f857eb12daf48"


class TestSizeBound:
    @pytest.fixture(autouse=True)
    def _room_for_three_files(self, monkeypatch):
        monkeypatch.setenv("SAT_DATA_CACHE_GB", "0.0008")

    def fill(self, seeds):
        for seed in seeds:
            corpus("other", seed)
            open_tokens("other")
            gc.collect()

    def test_the_least_recently_used_entries_go(self):
        corpus("a")
        open_tokens("a")
        [tokens] = CACHE.rglob("tokens")
        written = tokens.stat().st_mtime_ns
        for seed in range(1, 7):
            self.fill([seed])
            open_tokens("a")
            assert cached_bytes() <= 800_000
        assert tokens.stat().st_mtime_ns == written and len(list(CACHE.rglob("tokens"))) == 3

    def test_data_in_use_stays_even_beyond_the_bound(self):
        expected = [corpus(f"{seed}.jsonl", seed) for seed in range(5)]
        dataset = samples("*.jsonl")
        self.fill([7, 8])
        assert rows(dataset) == [row for file in expected for row in file]
        del dataset
        self.fill([9, 10])
        assert cached_bytes() <= 800_000

    @pytest.mark.slow
    def test_data_stays_while_another_process_uses_it_and_goes_once_that_is_killed(self):
        expected = corpus("a")
        program = (
            "from sat.data_utils import open_tokens; documents = open_tokens('a'); print(flush=True); input(); "
            "print(documents[7].sum(), flush=True); input()"
        )
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        with subprocess.Popen([sys.executable, "-c", program], env=environment, **options) as job:
            try:
                job.stdout.readline()
                [tokens] = CACHE.rglob("tokens")
                self.fill(range(1, 6))
                print(file=job.stdin)
                assert int(job.stdout.readline()) == sum(expected[7])
            finally:
                job.kill()
        self.fill([6])
        assert not tokens.exists() and cached_bytes() <= 800_000

    def test_what_a_killed_build_left_goes_too(self):
        self.fill([1])
        [root] = CACHE.iterdir()
        (root / f"tokens-{'0' * 32}.new").mkdir()
        (root / f"tokens-{'0' * 32}.new/tokens").write_bytes(bytes(900_000))
        self.fill([2])
        assert cached_bytes() <= 800_000

    @pytest.mark.parametrize("text", ["10GB", "-1", "nan"])
    def test_a_bound_that_is_no_size(self, text, monkeypatch):
        monkeypatch.setenv("SAT_DATA_CACHE_GB", text)
        with pytest.raises(ConfigError, match="SAT_DATA_CACHE_GB"):
            self.fill([1])


def test_only_tfrecords_need_google_crc32c():
    corpus("a", documents=2)
    Path("b").write_bytes(record(input_ids=[1, 2]))
    program = (
        "import sys; sys.modules['google_crc32c'] = None; import sat.training; from sat.data_utils import open_tokens; "
        "print(len(open_tokens('a'))); open_tokens('b')"
    )
    result = python("-c", program)
    assert result.stdout == "2\n" and "DataError: b is a TFRecord" in result.stderr and "pip install" in result.stderr
