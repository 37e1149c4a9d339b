"""BART beyond the shared suite: its generation settings, its published files, its task heads and its training."""

import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import sat
from families import CASES, gradient_of
from sat import AutoModel
from sat.cli import main
from sat.errors import ConfigError, InputError, SatWarning
from sat.model import BartModel
from sat.model.mixins import LoraMixin
from sat.tokenization import Tokenizer
from support import close, edit_json, randomize, tiny

#: Those of facebook/bart-large-cnn, with shorter lengths.
SUMMARY = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
SUMMARY |= {"min_length": 7, "max_length": 15, "forced_bos_token_id": 0, "forced_eos_token_id": 2}
PROMPTS = {key: CASES["bart"].inputs()[key] for key in ("input_ids", "attention_mask")}


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def word_tokenizer():
    words = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(4, 1003))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[:4])
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return Tokenizer(backend, tokens | {"tokenizer_class": "PreTrainedTokenizerFast"})


@pytest.fixture
def summarizer(published, tmp_path):
    """Make a BART with these generation settings. A few tokens and the end are likely, so that all settings matter."""

    def make(settings):
        folder = shutil.copytree(published("bart"), tmp_path / "bart")
        tensors = load_file(folder / "model.safetensors")
        tensors["final_logits_bias"][0, [2, 7, 8, 9]] = torch.tensor([7.0, 8.0, 8.0, 8.0])
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        tokens = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 2}
        (folder / "generation_config.json").write_text(json.dumps(tokens | settings))
        word_tokenizer().save_pretrained(folder)
        return load(folder), transformers.BartForConditionalGeneration.from_pretrained(folder), folder

    return make


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_beams": 1},
        {"early_stopping": False, "max_length": 30},
        {"early_stopping": "never", "max_length": 30},
        {"early_stopping": True, "max_length": 30, "min_length": 0, "length_penalty": 1.0},
        {"no_repeat_ngram_size": 1, "forced_bos_token_id": None},
        {"no_repeat_ngram_size": 0, "forced_eos_token_id": None, "num_beams": 2, "repetition_penalty": 1.5},
    ],
)
@pytest.mark.quick_cases(3)
def test_the_files_generation_settings_give_transformers_tokens(changes, summarizer):
    ours, theirs, _ = summarizer(SUMMARY | changes)
    assert torch.equal(ours.generate(**PROMPTS), theirs.generate(**PROMPTS))


def test_the_callers_options_override_the_files(summarizer):
    ours, theirs, _ = summarizer(SUMMARY)
    greedy = theirs.generate(**PROMPTS, num_beams=1)
    for options in ({"num_beams": 1}, {"draft": "prompt"}, {"draft": ours}, {"top_k": 1}):
        assert torch.equal(ours.generate(**PROMPTS, **options), greedy)
    assert torch.equal(torch.stack(list(ours.stream(**PROMPTS)), 1), greedy[:, 1:])
    assert torch.equal(
        ours.generate(**PROMPTS, max_new_tokens=4), theirs.generate(**PROMPTS, max_length=5, min_length=5)
    )
    assert ours.generate(**PROMPTS, min_new_tokens=20).size(1) == 22
    unforced = theirs.generate(**PROMPTS, max_length=5, min_length=5, forced_eos_token_id=None)
    assert torch.equal(ours.generate(**PROMPTS, max_new_tokens=4, forced_eos_token_id=[]), unforced)


@pytest.mark.parametrize("beams", [1, 4])
def test_a_forced_end_is_not_in_the_text_even_at_the_least_length(beams, summarizer):
    ours, theirs, _ = summarizer(SUMMARY)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "num_beams": beams}
    expected = theirs.generate(**ours.tokenizer("w5 w6"), **options)[0]
    assert ours.generate("w5 w6", **options) == ours.tokenizer.decode(expected, skip_special_tokens=True)


def test_text_has_no_special_token_and_the_settings_travel(summarizer, tmp_path, capsys):
    ours, theirs, folder = summarizer(SUMMARY)
    expected = ours.tokenizer.decode(theirs.generate(**ours.tokenizer("w5 w6"))[0], skip_special_tokens=True)
    ours.save_pretrained(tmp_path / "own")
    assert load(tmp_path / "own").generate("w5 w6") == expected
    assert ours.generate("w5 w6", max_new_tokens=3).count("w") == 1
    assert not main(["generate", str(folder), "w5 w6"])
    assert capsys.readouterr().out == expected + "\n"


def test_settings_that_are_wrong_or_not_applied_are_named(summarizer):
    ours, _, folder = summarizer({"bad_words_ids": [[5]], "max_length": 3})
    with pytest.warns(SatWarning, match="does not apply.*bad_words_ids"):
        ours.generate(**PROMPTS)
    with pytest.raises(InputError, match="Cannot force the token 5000"):
        tiny(BartModel).generate(torch.tensor([[5]]), forced_bos_token_id=5000, max_new_tokens=2)
    (folder / "generation_config.json").write_text('{"num_beams": "four"}')
    with pytest.raises(ConfigError, match=r"generation_config\.json has a wrong setting: .*num_beams"):
        load(folder).generate(**PROMPTS)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.quick_cases(1)
def test_a_decoder_takes_the_same_options(beams, published):
    """Its n-grams count the prompt's tokens. transformers counts padding too, so it gets each row alone."""
    options = {"no_repeat_ngram_size": 2, "forced_eos_token_id": 2, "max_new_tokens": 12, "num_beams": beams}
    theirs, ids = CASES["gpt2"].cls.from_pretrained(published("gpt2")), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 7]])
    output = load(published("gpt2")).generate(ids, attention_mask=ids != 0, **options)
    for row, prompt in zip(output, ids, strict=True):
        assert torch.equal(row[4:], theirs.generate(prompt[prompt != 0][None], **options)[0, -12:])


def test_the_first_published_files_open(published, tmp_path):
    """They have no head and no prefix, three names for one table, and the generation settings in config.json."""
    theirs = transformers.BartForConditionalGeneration.from_pretrained(published("bart"))
    theirs.final_logits_bias.zero_()
    tensors = {key: tensor.clone() for key, tensor in theirs.model.state_dict().items()}
    save_file(tensors | {"encoder.version": torch.ones(1)}, tmp_path / "model.safetensors")
    config = json.loads((published("bart") / "config.json").read_text()) | SUMMARY | {"architectures": ["BartModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"normalize_before": False, "num_hidden_layers": 3}))
    ours = load(tmp_path)
    assert torch.equal(ours.generate(**PROMPTS), theirs.generate(**PROMPTS, **SUMMARY))
    ours.save_pretrained(tmp_path / "out", "hf")
    close(load_file(tmp_path / "out/model.safetensors")["final_logits_bias"], theirs.final_logits_bias)


def test_the_common_name_for_the_encoders_heads_wins_as_in_transformers(published, tmp_path):
    folder = shutil.copytree(published("bart"), tmp_path / "bart")
    edit_json(folder / "config.json", num_attention_heads=2)
    case = CASES["bart"]
    close(case.ours(load(folder), case.inputs()), case.theirs(case.cls.from_pretrained(folder), case.inputs()), 2e-4)


def test_the_loss_equals_transformers_and_is_fused(published):
    ours, theirs = load(published("bart")), CASES["bart"].cls.from_pretrained(published("bart"))
    labels = PROMPTS["input_ids"].masked_fill(PROMPTS["attention_mask"] == 0, -100)
    close(
        [ours.loss(**PROMPTS, labels=labels), ours(**PROMPTS, labels=labels).loss],
        [theirs(**PROMPTS, labels=labels).loss] * 2,
    )
    assert "LOST" not in str(ours.explain()) and ours.longest_input() == 32
    with pytest.raises(InputError, match=r"35 positions.*Shorten it by 3\."):
        ours.generate(torch.full((1, 35), 5))


@pytest.mark.slow
def test_generation_and_evaluation_stay_within_the_context(summarizer, tmp_path):
    """The position tables have two more rows than the context has tokens."""
    ours, _, folder = summarizer({})
    assert ours.generate(**PROMPTS, eos_token_id=[]).size(1) == 32
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "w4 " * 50, "completion": "w5 " * 50}))
    assert not main(["eval", str(folder), str(tmp_path / "long.jsonl")])


@pytest.mark.slow
def test_the_classifier_has_transformers_loss_and_ignores_left_padding(published):
    case, labels = CASES["bart-sequence"], torch.tensor([2, 0])
    ours, theirs = load(published("bart-sequence")), case.cls.from_pretrained(published("bart-sequence"))
    inputs = case.inputs()
    expected = theirs(**inputs, labels=labels)
    close([ours(**inputs, labels=labels).loss, ours.loss(**inputs, labels=labels)], [expected.loss] * 2, 1e-4)
    on_the_left = {key: torch.stack([value[0], value[1].roll(5)]) for key, value in inputs.items()}
    close(ours(**on_the_left)[0], expected.logits, 1e-4)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    close(*(gradient_of(ours, runner(**inputs)[0]) for runner in (compiled, ours)))
    with pytest.raises(InputError, match="does not predict the next token"):
        ours.generate(**inputs)


@pytest.mark.slow
def test_a_classifiers_peft_adapter_goes_both_ways(published, tmp_path):
    inputs, cls = CASES["bart-sequence"].inputs(), CASES["bart-sequence"].cls
    with pytest.warns(SatWarning, match="task head is new"):
        ours = load(published("bart"), task_head="sequence_classification", num_labels=3)
    ours.add_mixin("lora", LoraMixin(r=2))
    randomize(ours.train_only("lora", "decoder.task-head"), trainable_only=True).save_mixin("lora", tmp_path, "peft")
    theirs = peft.PeftModel.from_pretrained(cls.from_pretrained(published("bart"), num_labels=3), tmp_path)
    close([theirs(**inputs).logits, load(tmp_path)(**inputs)[0]], [ours(**inputs)[0]] * 2, 2e-4)
    theirs.save_pretrained(tmp_path / "theirs")
    close(load(tmp_path / "theirs")(**inputs)[0], ours(**inputs)[0], 2e-4)


@pytest.mark.parametrize("task", ["seq2seq", "classify"])
@pytest.mark.slow
def test_sat_train_teaches_it_and_transformers_runs_the_result(task, tmp_path):
    torch.manual_seed(0)
    model = BartModel({"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 1003})
    model.tokenizer = word_tokenizer()
    model.save_pretrained(tmp_path / "base", "hf")
    prompts, answers = ["w4 w5", "w6"], ["w7 w8 w9", "w10"]
    fields = ("prompt", "completion") if task == "seq2seq" else ("text", "label")
    rows = [json.dumps(dict(zip(fields, pair, strict=True))) for pair in zip(prompts, answers, strict=True)]
    (tmp_path / "data.jsonl").write_text("\n".join(rows))
    run = {"task": task, "model": str(tmp_path / "base"), "train_data": str(tmp_path / "data.jsonl")}
    sat.train(run | {"save": str(tmp_path / "run"), "train_iters": 60, "batch_size": 2, "lr": 0.01})
    trained, inputs = load(tmp_path / "run"), model.tokenizer(prompts)
    trained.save_pretrained(tmp_path / "hf", "hf")
    if task == "seq2seq":
        written = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf").generate(**inputs)
        assert trained.generate(prompts) == model.tokenizer.batch_decode(written, True) == answers
        assert written[:, 1].tolist() == [0, 0]  # it has learnt the start token that the published models write
    else:
        theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")
        assert [theirs.config.id2label[int(best)] for best in theirs(**inputs).logits.argmax(-1)] == answers
