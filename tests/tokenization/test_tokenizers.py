"""Tokenizers against transformers: the published ones, and tiny ones of the kinds that cannot be fetched."""

import functools
import itertools
import json
import shutil

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, processors

from sat.errors import CheckpointError, DownloadError, InputError, ModelNotFoundError, SatWarning
from sat.resources import locate
from sat.tokenization import Tokenizer
from support import byte_tokenizer, edit_json

BERT, ROBERTA, T5 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"
DISTILBERT, SMOL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = ["bos", "eos", "pad", "unk", "cls", "sep", "mask"]
TEXTS = [
    "Héllo, WÖRLD! It's naïve: cafe\u0301 ﬁn ＡＢ İß, isn't it ? I 'm ' sure ' .",
    "  two  spaces\tand a tab \r\n\n trailing   ",
    "北京欢迎你。こんにちは 안녕 مرحبا",
    "nul\x00 bell\x07 zero\u200bwidth \ufeff\u00a0\u2028 \ufffd",
    "👩‍👩‍👧 😀 costs $1234.50, THEY'LL say",
    "a [MASK] b[SEP] <extra_id_0> c <extra_id_1>d</s> <s>e<|endoftext|> <|im_start|>f <new> g",
    "x" * 120,
    "",
]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
MASKED = "Paris is the <mask> of  <mask>."


def published(name):
    try:
        return locate(name, weights=False)
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs the tokenizer of {name} from the Hugging Face hub: {error}")


@functools.cache
def ours_for(name):
    return Tokenizer.from_folder(published(name))


def oracle(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        (folder / name).write_bytes((value if isinstance(value, str) else json.dumps(value)).encode())
    return folder


def agree(ours, theirs, texts=TEXTS):
    assert len(ours) == len(theirs)
    assert [getattr(ours, f"{r}_token_id") for r in ROLES] == [getattr(theirs, f"{r}_token_id") for r in ROLES]
    for text in texts:
        ids = ours.encode(text)
        assert ids == theirs.encode(text), text
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False)
        assert ours.convert_ids_to_tokens(ids) == theirs.convert_ids_to_tokens(ids)
        for skip in (False, True):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    if theirs.pad_token is None:
        return
    for pair in (None, texts[::-1]):
        for options in ({}, {"truncation": True, "max_length": 11}, {"truncation": True, "max_length": 30}):
            expected = theirs(texts, pair, padding=True, return_tensors="pt", **options)
            for key, tensor in ours(texts, pair, **options).items():
                assert torch.equal(tensor, expected[key]), (key, options)


def agree_after_saving(folder, saved, texts=TEXTS):
    ours, theirs = Tokenizer.from_folder(folder), oracle(folder)
    agree(ours, theirs, texts)
    ours.save_pretrained(saved)
    again = Tokenizer.from_folder(saved)
    agree(again, theirs, texts)
    assert again("a", "b").keys() == ours("a", "b").keys()
    shutil.copy(folder / "config.json", saved)
    agree(ours, oracle(saved), texts)
    return ours


def wordpiece_files(**settings):
    words = (
        "[PAD] [UNK] [CLS] [SEP] [MASK] hello héllo Héllo Hello world 北 京 ##京 two spaces , . ' a b c \u2028 ##s x"
    )
    vocabulary = "".join(f"{word}\n" for word in words.split(" "))
    return {"vocab.txt": vocabulary, "config.json": {"model_type": "bert"}, "tokenizer_config.json": settings}


def bpe_files(model_type, special, suffix=""):
    """Merges that join neighbours across every boundary in TEXTS, so that a wrong split changes the ids."""
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    letters = sorted(to_bytes.alphabet())
    text = to_bytes.pre_tokenize_str("".join(TEXTS) + "".join(TEXTS).lower())[0][0]
    merges = sorted({(a, b + end) for a, b in itertools.pairwise(text) for end in ("", suffix)})
    tokens = dict.fromkeys([*letters, *(x + suffix for x in letters), *map("".join, merges), *special])
    return {
        "vocab.json": {token: i for i, token in enumerate(tokens)},
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges),
        "config.json": {"model_type": model_type},
    }


def complete_file(files, tmp_path):
    """The content of the `tokenizer.json` for a bare vocabulary."""
    return json.loads(Tokenizer.from_folder(write(tmp_path / "bare", files)).backend.to_str())


@pytest.mark.parametrize(
    "name",
    [BERT, ROBERTA, "dslim/bert-base-NER", DISTILBERT, T5, "google/flan-t5-small", SMOL, "EleutherAI/gpt-neo-125m"],
)
@pytest.mark.quick_cases(1)
def test_published_tokenizers_before_and_after_saving(name, tmp_path):
    agree_after_saving(published(name), tmp_path, [*TEXTS, MASKED])


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_bare_vocabularies_give_the_published_tokenizer(name, tmp_path):
    for path in published(name).iterdir():
        if path.name in ("vocab.txt", "vocab.json", "merges.txt", "config.json"):
            shutil.copy(path, tmp_path)
    agree(Tokenizer.from_folder(tmp_path), oracle(published(name)), [*TEXTS, MASKED])


@pytest.mark.parametrize("name", ["facebook/bart-large-cnn", "FacebookAI/xlm-roberta-base"])
@pytest.mark.quick_cases(1)
def test_special_tokens_that_only_the_model_type_implies(name):
    """BART's vocabulary holds GPT-2's end token too, which is not its own."""
    agree(ours_for(name), oracle(published(name)))


def test_a_file_with_its_own_rule_for_words_is_saved_so_that_transformers_keeps_the_rule(tmp_path):
    file = complete_file(bpe_files("gpt2", ["<|endoftext|>"]), tmp_path)
    file["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, file["pre_tokenizer"]],
    }
    files = {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}, "config.json": {"model_type": "llama"}}
    ours = Tokenizer.from_folder(write(tmp_path / "in", files | {"tokenizer.json": file}))
    assert ours.encode(TEXTS[4]) == tokenizers.Tokenizer.from_str(json.dumps(file)).encode(TEXTS[4]).ids
    ours.save_pretrained(tmp_path / "in")
    agree(ours, oracle(tmp_path / "in"))


GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}
GPT2_FILES, ROBERTA_FILES = bpe_files("gpt2", ["<|endoftext|>"]), bpe_files("roberta", ROBERTA_TOKENS)
TRUNCATION = {"direction": "Left", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
TIDY_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


@pytest.mark.parametrize(
    ("files", "changes", "settings"),
    [
        (GPT2_FILES, {}, GENERIC | {"add_prefix_space": True}),
        (GPT2_FILES, {"truncation": TRUNCATION}, GENERIC),
        (GPT2_FILES, {"dropout": 0.5}, {}),
        (GPT2_FILES, {}, {"model_specific_special_tokens": {"image_token": "<new>"}}),
        (GPT2_FILES, {}, {"clean_up_tokenization_spaces": True, TIDY_BPE: True}),
        (bpe_files("qwen2", []), {}, {"add_prefix_space": True}),
        (ROBERTA_FILES, {"post_processor": None}, {}),
        (ROBERTA_FILES, {}, {"tokenizer_class": "BartTokenizer"}),
        (wordpiece_files(), {"post_processor": None}, {}),
        (wordpiece_files(), {}, {"tokenizer_class": "ElectraTokenizer", "do_lower_case": False}),
        (wordpiece_files(), {}, {"model_input_names": ["input_ids", "attention_mask"]}),
    ],
)
def test_what_settings_change_in_a_complete_file(files, changes, settings, tmp_path):
    file = complete_file(files, tmp_path)
    for key, value in changes.items():
        (file if key in file else file["model"])[key] = value
    files = {"config.json": files["config.json"], "tokenizer.json": file, "tokenizer_config.json": settings}
    agree_after_saving(write(tmp_path / "in", files), tmp_path / "out")


def test_digits_are_split_as_the_published_file_says():
    """transformers rebuilds this tokenizer as GPT-2's, and so loses this step."""
    file = tokenizers.Tokenizer.from_file(str(published(SMOL) / "tokenizer.json"))
    assert ours_for(SMOL).encode("x =  1") == file.encode("x =  1").ids


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": False},
        {"do_lower_case": False, "strip_accents": True, "padding_side": "left", "truncation_side": "left"},
        {"strip_accents": False, "tokenize_chinese_chars": False, "additional_special_tokens": ["<s>", "</s>"]},
    ],
)
def test_wordpiece_options_and_added_tokens(settings, tmp_path):
    folder = write(tmp_path / "in", wordpiece_files(**settings) | {"added_tokens.json": {"<new>": 24, "tab": 25}})
    assert agree_after_saving(folder, tmp_path / "out").encode("<new>", False) == [24]


@pytest.mark.parametrize(
    ("model_type", "special", "suffix", "settings"),
    [
        ("clip", ["<|startoftext|>", "<|endoftext|>"], "</w>", {}),
        ("clip", ["<|startoftext|>", "<|endoftext|>"], "</w>", {"pad_token": "!"}),
        ("qwen2", [], "", {}),
        ("qwen3", ["<|endoftext|>"], "", {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}),
        ("gpt_neo", ["<|endoftext|>"], "", {"add_bos_token": True, "add_eos_token": True, "pad_token": "<pad>"}),
        ("roberta", ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "", {"add_prefix_space": True}),
    ],
)
def test_the_kinds_of_byte_level_vocabulary(model_type, special, suffix, settings, tmp_path):
    folder = write(tmp_path / "in", bpe_files(model_type, special, suffix) | {"tokenizer_config.json": settings})
    agree_after_saving(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": True, "add_bos_token": False, "add_eos_token": True, "padding_side": "right"}),
        ("llama", {"add_prefix_space": False}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "add_bos_token": False}),
        ("mistral", {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_eos_token": True}),
        ("mixtral", {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "legacy": True}),
        ("phi3", {"bos_token": "<s>", "eos_token": "</s>", "legacy": False}),
        ("llava", {"bos_token": "<s>", "eos_token": "</s>", "legacy": False}),
        ("llama", {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True, "fill_token": None}),
    ],
)
def test_llama_style_tokenizers(model_type, settings, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdet", "▁a", "▁t", "▁▁"]
    tokens += ["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"]  # Code Llama's
    vocabulary, merges = {token: i for i, token in enumerate(tokens)}, [("▁", "a"), ("▁", "t"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(tokens[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    settings = {"tokenizer_class": "LlamaTokenizer", "pad_token": "<unk>"} | settings
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": settings}
    folder = write(tmp_path / "in", files | {"config.json": {"model_type": model_type}})
    assert "token_type_ids" not in agree_after_saving(folder, tmp_path / "out")("a", "b")


GEMMA = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}


@pytest.mark.parametrize(("model_type", "settings"), [("gemma2", GEMMA), ("gemma3", GEMMA), ("gemma3_text", {})])
def test_gemma_pads_on_the_left_and_puts_no_space_before_a_text(model_type, settings, tmp_path):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdet", "▁a", "▁t", "▁▁"]
    vocabulary, merges = {token: i for i, token in enumerate(tokens)}, [("▁", "a"), ("▁", "t"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(special)
    backend.post_processor = processors.TemplateProcessing("<bos> $A", "<bos> $A <bos>:1 $B:1", [("<bos>", 2)])
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": settings}
    folder = write(tmp_path / "in", files | {"config.json": {"model_type": model_type}})
    assert agree_after_saving(folder, tmp_path / "out").padding_side == "left"


def test_only_pairs_for_models_with_segments_get_token_type_ids():
    assert ours_for(BERT)("a", "b c")["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]
    assert "token_type_ids" not in ours_for(BERT)("a")
    for tokenizer in (ours_for(ROBERTA), ours_for(DISTILBERT), byte_tokenizer()):
        assert list(tokenizer("a", "b")) == ["input_ids", "attention_mask"]


def test_nothing_is_cut_unless_asked(tmp_path):
    tokenizer = Tokenizer.from_folder(write(tmp_path, wordpiece_files(model_max_length=4)))
    assert tokenizer("a b c a b", truncation=True)["input_ids"].tolist() == [[2, 18, 19, 3]]
    assert tokenizer("a b c a b")["input_ids"].size(1) == len(tokenizer.encode("a b c a b")) == 7
    with pytest.raises(InputError, match=r"Text 1 has 5 tokens.*truncation=True"):
        tokenizer(["a", "a b c"], max_length=4)
    with pytest.raises(InputError, match="no room for text beside 3 special tokens"):
        tokenizer("a", "b", truncation=True, max_length=3)
    assert byte_tokenizer().batch_decode(
        byte_tokenizer()("abcd", "efgh", truncation=True, max_length=5)["input_ids"]
    ) == ["abefg"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t("a", truncation=True), "Pass max_length"),
        (lambda t: t("a", truncation="only_second"), "True or False"),
        (lambda t: t("a", max_length=0), "above 0"),
        (lambda t: t(["a", "b"], "c"), "2 texts and text_pair has 1"),
        (lambda t: t(["a", None]), "got NoneType"),
        (lambda t: t(b"a"), "got bytes"),
        (lambda t: t(["a\ud800"]), "not valid Unicode at character 1"),
        (lambda t: t.decode(torch.ones(2, 2)), "batch_decode"),
        (lambda t: t.decode([1, -100]), "-100 is not a token id"),
        (lambda t: t.convert_ids_to_tokens([1, 257]), "No token has the id 257"),
        (lambda t: t.convert_tokens_to_ids(["a", "ab"]), "'ab' is not a token"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(InputError, match=message):
        call(byte_tokenizer())


def test_single_tokens_and_ids():
    tokenizer = byte_tokenizer()
    assert tokenizer.convert_tokens_to_ids("<|endoftext|>") == 256
    assert tokenizer.convert_ids_to_tokens(torch.tensor(256)) == tokenizer.convert_ids_to_tokens(256) == "<|endoftext|>"
    assert tokenizer.convert_tokens_to_ids(["a", "Ġ"]) == tokenizer.encode("a ")


def test_the_kind_comes_from_the_class_then_the_model_and_is_never_guessed(tmp_path):
    files = bpe_files("led", ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"])
    with pytest.warns(SatWarning, match="for led.*RobertaTokenizer"):
        assert Tokenizer.from_folder(write(tmp_path, files)) is None
    (tmp_path / "config.json").unlink()
    with pytest.warns(SatWarning, match="nothing says which kind"):
        assert Tokenizer.from_folder(tmp_path) is None
    write(tmp_path, {"model_config.json": {"model_class": "RobertaModel"}})
    assert len(Tokenizer.from_folder(tmp_path).encode("a")) == 3
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "GPT2TokenizerFast"}})
    assert len(Tokenizer.from_folder(tmp_path).encode("a")) == 1


def test_a_sentencepiece_model_alone_is_no_tokenizer(tmp_path):
    files = {"spiece.model": "x", "tokenizer.model": "x", "tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}}
    assert Tokenizer.from_folder(write(tmp_path, files)) is None


def test_a_save_is_not_mixed_with_what_the_folder_held(tmp_path):
    old = {
        "special_tokens_map.json": {"eos_token": "[SEP]"},
        "chat_template.jinja": "old",
        "added_tokens.json": {"z": 24},
    }
    byte_tokenizer().save_pretrained(write(tmp_path, wordpiece_files() | old))
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.chat_template) == (257, 256, None)


def test_a_save_deletes_no_file(tmp_path):
    for text in ("first", "second"):
        byte_tokenizer().save_pretrained(write(tmp_path, {"chat_template.jinja": text}))
    assert (tmp_path / "chat_template.jinja.old").read_text() == "first"
    assert (tmp_path / "chat_template.jinja.old2").read_text() == "second"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("files", [wordpiece_files(do_lower_case=False), bpe_files("qwen2", [])], ids=["txt", "json"])
def test_files_saved_on_windows_read_like_clean_ones(files, encoding, tmp_path):
    clean = Tokenizer.from_folder(write(tmp_path, files))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8") + "\n  \n", encoding, newline="\r\n")
    assert Tokenizer.from_folder(tmp_path).backend.to_str() == clean.backend.to_str()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (wordpiece_files() | {"vocab.txt": "<html>\n"}, r"vocab.txt has no line '\[UNK\]'"),
        (wordpiece_files(do_lower_case="false"), "tokenizer_config.json.*do_lower_case is 'false'.*true or false"),
        (wordpiece_files(fast_tokenizer_files=["tokenizer.4.0.json"]), "fast_tokenizer_files.*rename"),
        (wordpiece_files(model_input_names=3), "model_input_names is 3.*list of names"),
        (wordpiece_files(pad_token=0), "pad_token is 0.*token's text"),
        (wordpiece_files(added_tokens_decoder={"x": {}}), "added_tokens_decoder"),
        (wordpiece_files() | {"added_tokens.json": {"<new>": 99}}, "added_tokens.json.*'<new>' does not follow on"),
        (bpe_files("gpt2", []) | {"merges.txt": "#version\na b c\n"}, "merges.txt, line 2.*two tokens"),
        (bpe_files("gpt2", []) | {"vocab.json": {"<|endoftext|>": "0"}}, "vocab.json: the id of .* is '0'"),
        (bpe_files("gpt2", []) | {"merges.txt": "q q\n"}, "merges.txt, line 1: vocab.json has no 'qq'"),
        (bpe_files("gpt2", []) | {"merges.txt": ""}, "merges.txt is empty"),
        (bpe_files("roberta", []), "sep_token around each text"),
    ],
)
def test_damaged_files_are_named(files, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        Tokenizer.from_folder(write(tmp_path, files))


def test_settings_change_a_complete_wordpiece_file(tmp_path):
    Tokenizer.from_folder(write(tmp_path, wordpiece_files())).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert Tokenizer.from_folder(tmp_path).encode("Héllo") == oracle(tmp_path).encode("Héllo") == [2, 7, 3]


def test_settings_that_are_assigned_take_effect_and_are_saved(tmp_path):
    from transformers import AutoTokenizer

    tokenizer, texts = byte_tokenizer(), ["a", "bcdef"]
    tokenizer.eos_token_id = 256
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    tokenizer.model_max_length = 3
    expected = [[256, 256, *tokenizer.encode("a")], tokenizer.encode("def")]
    assert tokenizer(texts, truncation=True)["input_ids"].tolist() == expected
    tokenizer.save_pretrained(tmp_path)
    assert Tokenizer.from_folder(tmp_path)(texts, truncation=True)["input_ids"].tolist() == expected
    assert AutoTokenizer.from_pretrained(tmp_path)(texts, truncation=True, padding=True)["input_ids"] == expected
    for name, wrong in {"padding_side": "start", "pad_token": "<new>", "model_max_length": 0}.items():
        with pytest.raises(InputError, match=name):
            setattr(tokenizer, name, wrong)


def test_settings_under_a_name_with_capitals_are_not_passed_over(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").rename(tmp_path / "tokenizer_config.JSON")
    if (tmp_path / "tokenizer_config.json").exists():
        pytest.skip("this file system ignores letter case")
    with pytest.raises(CheckpointError, match=r"Rename it to tokenizer_config\.json"):
        Tokenizer.from_folder(tmp_path)
