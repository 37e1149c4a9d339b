import importlib.util
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import families
from sat import AutoModel, BaseMixin, non_conflict, tokenwise
from sat.cli import main
from sat.errors import ConfigError, DataError, InputError, SatWarning
from sat.evaluation import accuracy, evaluate, harness, lambada, perplexity
from sat.evaluation.language import Span, score_spans
from sat.model import BertModel, RobertaModel, T5Model
from sat.model.mixins import ScoreHeadMixin
from sat.tokenization import Tokenizer
from support import SHARED, Operations, byte_tokenizer, ids, randomize, tiny, tiny_hf, torchrun

TEXTS = ["The café was shut, so we walked on to the river", "No one came", "It rained for a week and a day", "a b"]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAT_HOME", str(tmp_path / "home"))  # data files are cached there


def reading(*args, **settings):
    model = tiny(*args, **{"vocab_size": 257, "max_sequence_length": 32} | settings)
    model.tokenizer = byte_tokenizer()
    return model


def classifier(cls=BertModel, **settings):
    return reading(cls, **{"task_head": "sequence_classification", "num_labels": 3} | settings)


def write(name, content):
    lines = content if isinstance(content, str) else "".join(json.dumps(record) + "\n" for record in content)
    Path(name).write_text(lines, "utf-8")
    return name


@torch.no_grad()
def log_prob(model, context, token):
    """One plain pass for one token."""
    return model(torch.tensor([context]))[0][0, -1].log_softmax(-1)[token].item()


@torch.no_grad()
def first_choice(model, context):
    return model(torch.tensor([context]))[0][0, -1].argmax().item()


class Following(BaseMixin):
    """After each id of `chain`, the next one is the first choice."""

    def __init__(self, chain):
        super().__init__()
        self.bonus = torch.zeros(257, 257)
        self.bonus[chain[:-1], chain[1:]] = 20

    @non_conflict
    def final_forward(self, logits, old_impl, **kw_args):
        return old_impl(logits, **kw_args) + self.bonus[self.ids]

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        self.ids = input_ids
        return old_impl(input_ids, **kw_args)


# Perplexity


@pytest.mark.parametrize(
    ("length", "stride", "scored_from"),
    [
        # For each window's start, the tokens that it scores.
        (20, 4, {0: range(1, 8), 4: range(8, 12), 8: range(12, 16), 12: range(16, 20)}),
        (20, 8, {0: range(1, 8), 8: range(9, 16), 16: range(17, 20)}),
        (20, 7, {0: range(1, 8), 7: range(8, 15), 14: range(15, 20)}),
        (17, 8, {0: range(1, 8), 8: range(9, 16)}),
        (5, 4, {0: range(1, 5)}),
        (5, 8, {0: range(1, 5)}),
    ],
)
def test_the_first_window_is_full_no_token_counts_twice_and_the_mean_is_over_tokens(length, stride, scored_from):
    model, row = tiny(), ids(1, length)[0].tolist()
    values = [log_prob(model, row[start:at], row[at]) for start, places in scored_from.items() for at in places]
    result = perplexity(model, [row], window=8, stride=stride)
    assert (result.scored_tokens, result.tokens, result.windows) == (len(values), length, len(scored_from))
    assert result.perplexity == pytest.approx(math.exp(-sum(values) / len(values)), rel=1e-5)


@pytest.mark.parametrize("name", [name for name, case in families.FAMILIES.items() if case.kind == "decoder"])
@pytest.mark.quick_cases(6)
def test_each_family_gives_the_loss_of_transformers_on_documents_of_mixed_lengths(name, published):
    ours, theirs = AutoModel.from_pretrained(published(name))[0], families.CASES[name].build()
    rows = [ids(1, length, seed=length) for length in (3, 14, 7)]
    total = sum(theirs(row, labels=row).loss.item() * (row.size(1) - 1) for row in rows)
    assert perplexity(ours, [row[0] for row in rows], window=16).loss == pytest.approx(total / 21, rel=1e-5)


def test_batches_hold_similar_lengths_and_answers_keep_their_order():
    model, rows = tiny(), [ids(1, length, seed=i)[0].tolist() for i, length in enumerate((3, 30, 4, 29))]
    shapes = []
    model.transformer.word_embeddings.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    scores = score_spans(model, [Span(row, 1) for row in rows], batch_size=2)
    assert shapes == [(2, 29), (2, 3)]
    assert [score.log_prob for score in scores] == pytest.approx([log_prob(model, r[:-1], r[-1]) for r in rows], 1e-5)


def test_only_the_scored_positions_are_projected():
    model = tiny()
    with Operations() as operations:
        score_spans(model, [Span(row, 2) for row in ids(3, 40).tolist()])
    sizes = [s.numel() for name, shapes, _ in operations.seen if "softmax" in name or "mm" in name for s in shapes]
    assert max(size for size in sizes if size % 97 == 0) == 3 * 2 * 97


@pytest.mark.parametrize("is_tokenwise", [True, False])
def test_a_mixins_head_counts(is_tokenwise):
    def final_forward(self, logits, old_impl, **kw_args):
        return old_impl(logits, **kw_args) * 3

    hook = non_conflict(tokenwise(final_forward) if is_tokenwise else final_forward)
    model, rows = tiny(), [ids(1, 6)[0].tolist(), [5, 6, 7]]
    model.add_mixin("sharp", type("Sharp", (BaseMixin,), {"final_forward": hook})())
    values = [log_prob(model, row[:at], row[at]) for row in rows for at in range(1, len(row))]
    assert perplexity(model, rows).loss == pytest.approx(-sum(values) / 7, rel=1e-5)


def test_dropout_is_off_and_each_module_gets_its_mode_back_even_after_an_error():
    model = tiny(hidden_dropout=0.5)
    expected = perplexity(model, ids()).loss
    model.train().transformer.layers[0].eval()
    modes = [module.training for module in model.modules()]
    assert perplexity(model, ids()).loss == expected
    model.transformer.final_layernorm.weight.data[0] = math.nan
    with pytest.raises(InputError, match="NaN"):
        perplexity(model, ids())
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(("limit", "counts"), [(2, (1, 16, 14, True)), (3, (2, 32, 21, True)), (4, (2, 32, 28, False))])
def test_a_limit_counts_windows_and_the_result_says_if_it_cut(limit, counts):
    result = perplexity(tiny(), ids(2, 16), window=8, limit=limit)
    assert (result.documents, result.tokens, result.scored_tokens, result.partial) == counts
    assert ("limit" in str(result)) == result.partial


def test_a_flat_row_of_ids_is_not_taken_for_documents():
    with pytest.raises(DataError, match=r"documents\[0\] is neither"):
        perplexity(tiny(), [5, 6, 7])


# LAMBADA


def test_lambada_needs_every_token_of_the_word_and_sums_them_for_the_perplexity():
    model = reading()
    encode, decode = model.tokenizer.encode, model.tokenizer.decode
    model.add_mixin("following", Following(encode("x ok")))
    pairs = [("long " * 9 + "x", " ok"), ("a wrong last token x", " on"), ("a wrong first one", " ok")]
    pairs = [(encode(context), encode(word)) for context, word in pairs]
    total = 0
    for context, word in pairs:
        row = (context + word)[-33:]
        total += sum(log_prob(model, row[:at], row[at]) for at in range(len(row) - len(word), len(row)))
    result = lambada(model, [decode(context + word) + "\n" for context, word in pairs])
    assert (result.correct, result.passages, result.truncated, result.accuracy) == (1, 3, 1, 1 / 3)
    assert math.log(result.perplexity) == pytest.approx(-total / 3, rel=1e-5)


# Accuracy


def with_score_head():
    model = reading()
    model.add_mixin("classes", randomize(ScoreHeadMixin(32, num_labels=3)))
    return model


@pytest.mark.parametrize("build", [classifier, lambda: classifier(RobertaModel), with_score_head])
def test_accuracy_on_a_table_is_that_of_one_row_at_a_time(build):
    model, texts = build(), [*TEXTS, *(text[::-1] for text in TEXTS)]
    room = 30 if isinstance(model, RobertaModel) else 32
    outputs = [model(torch.tensor([model.tokenizer.encode(text)[:room]])) for text in texts]
    choices = [out.heads.get("classes", out[0]).argmax().item() for out in outputs]
    labels = [(choice + (i in (1, 4, 5))) % 3 for i, choice in enumerate(choices)]
    write("dev.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in zip(texts, labels, strict=True)))
    result = evaluate(model, "dev.tsv")
    assert (result.metric, result.correct, result.samples, result.accuracy) == ("accuracy", 5, 8, 5 / 8)
    assert f"2 truncated to {room} tokens" in result.reading
    assert (evaluate(model, "dev.tsv", limit=4).correct, evaluate(model, "dev.tsv", limit=4).partial) == (3, True)


def test_labels_follow_the_models_order_and_not_the_files():
    model = classifier(label_names=("zero", "one", "two"))
    choice = model(**model.tokenizer("a b"))[0].argmax().item()
    write("own.jsonl", [{"text": "a b", "label": model.config.label_names[choice]}, {"text": "a b", "label": choice}])
    write("other.csv", f"review,stars\na b,{'cba'[choice]}\n")
    columns = {"text_column": "review", "label_column": "stars"}
    assert evaluate(model, "own.jsonl").correct == 2
    assert evaluate(model, "other.csv", label_names=list("cba"), **columns).correct == 1


def test_accuracy_passes_on_the_token_types():
    model, rows = classifier(), ids(40, 6)
    model.get_mixin("bert-type").type_embeddings.weight.data *= 30
    types = torch.arange(40)[:, None].expand(-1, 6) % 2
    labels = model(rows, token_type_ids=types)[0].argmax(-1)
    samples = [{"input_ids": r, "token_type_ids": t, "labels": y} for r, t, y in zip(rows, types, labels, strict=True)]
    assert accuracy(model, samples).correct == 40
    assert accuracy(model, [{"input_ids": s["input_ids"], "labels": s["labels"]} for s in samples]).correct < 40


# Files


@pytest.mark.parametrize(
    ("name", "read_as", "documents", "says"),
    [
        ("book.txt", None, [" \n é b\n \n c d\n"], "as it stands"),
        ("book.txt", "lines", [" é b", " c d"], "each line"),
        ("book.txt", "wikitext", ["\n\n é b\n\n\n\n\n c d\n"], "two newlines"),
        ("wiki.test.raw", None, ["\n\n é b\n\n\n\n\n c d\n"], "two newlines"),
        ("wiki.test.raw", "whole", [" \n é b\n \n c d\n"], "as it stands"),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_text_file_is_read_as_the_result_says(name, read_as, documents, says, encoding, newline):
    model = reading()
    Path(name).write_text(" \n é b\n \n c d\n", encoding, newline=newline)
    result = evaluate(model, name, read_as=read_as)
    assert result.loss == perplexity(model, documents).loss and says in result.reading


def test_text_and_ids_in_any_container_give_one_figure():
    model = reading()
    rows = [model.tokenizer.encode(text) for text in TEXTS]
    write("texts.jsonl", [{"text": text} for text in TEXTS])
    write("bodies.jsonl", [{"text": "not this", "body": text} for text in TEXTS])
    write("padded.jsonl", [{"input_ids": [*row, 0, 0], "attention_mask": [1] * len(row) + [0, 0]} for row in rows])
    for i, row in enumerate(rows):
        np.save(f"part{i}.npy", np.array(row, np.uint16))
    results = [evaluate(model, name) for name in ("texts.jsonl", "padded.jsonl", "part*.npy")]
    results.append(evaluate(model, "bodies.jsonl", key="body"))
    assert {(result.loss, result.documents) for result in results} == {(perplexity(model, TEXTS).loss, 4)}


def test_wikitext_has_the_published_number_of_tokens(gpt2_folder):
    if not (path := SHARED / "data/wikitext-2-raw/wiki.test.raw").is_file():
        pytest.skip(f"needs {path}")
    model = tiny(vocab_size=50257)
    model.tokenizer = Tokenizer.from_folder(gpt2_folder)
    assert evaluate(model, path, limit=1).tokens == 287_644


def test_text_that_starts_like_json_and_the_columns_of_a_table_are_scored_as_texts():
    model, prose = reading(), '{"status": "ok"} is the reply.\n'
    assert evaluate(model, write("a.txt", prose)).loss == perplexity(model, prose).loss
    table = "prompt\tresponse\n" + "".join(f"Go on:\t{text}\n" for text in TEXTS)
    assert evaluate(model, write("a.tsv", table), key="response").loss == perplexity(model, TEXTS).loss
    assert evaluate(model, "a.tsv", key="response", metric="lambada").perplexity == lambada(model, TEXTS).perplexity
    for result in (evaluate(model, "text:a.tsv"), evaluate(model, "a.tsv", read_as="whole")):
        assert result.loss == perplexity(model, table).loss


@pytest.mark.parametrize("names", [("0", "1", "2"), ("7", "007", "07"), ("pos", "POS", "Pos")])
def test_each_row_is_scored_against_the_class_that_it_spells(names):
    model = classifier(label_names=names)
    choice = model(**model.tokenizer("sum"))[0].argmax().item()
    # The first class has one row, the second two and the third three.
    write("a.csv", "text,label\n" + "".join(f"sum,{name}\n" * (n + 1) for n, name in enumerate(names)))
    result = evaluate(model, "a.csv")
    assert (result.correct, result.samples) == (choice + 1, 6)


def test_a_classifier_whose_names_lost_their_zeros_still_scores_its_data():
    model = classifier(label_names=("1", "2", "3"))
    choice = model(**model.tokenizer("a b"))[0].argmax().item()
    with pytest.warns(SatWarning, match=f"'0{choice + 1}' as the class"):
        assert evaluate(model, write("a.csv", f"text,label\na b,0{choice + 1}\n")).accuracy == 1


# The command


def test_the_command_shows_escape_codes_in_labels_as_text(capsys):
    classifier(label_names=("a", "b", "\x1b[2Jc")).save_pretrained("ckpt")
    assert main(["eval", "ckpt", write("a.csv", "text,label\nx,\x1b[2Jc\n"), "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"\x1b[2Jc" in printed


def test_the_command_prints_the_metric_the_method_the_counts_and_the_figures(capsys):
    (model := reading()).save_pretrained("ckpt")
    write("Lambada_test.jsonl", [{"text": text} for text in TEXTS])
    assert main(["eval", "ckpt", "Lambada_test.jsonl", "--device", "cpu", "--json"]) == 0
    printed, expected = json.loads(capsys.readouterr().out), lambada(model, TEXTS)
    assert (printed["metric"], printed["perplexity"], printed["passages"]) == ("lambada", expected.perplexity, 4)
    flags = ["--metric", "perplexity", "--window", "8", "--stride", "4", "--device", "cpu"]
    assert main(["eval", "ckpt", "Lambada_test.jsonl", *flags]) == 0
    output, expected = capsys.readouterr(), perplexity(model, TEXTS, window=8, stride=4)
    for part in ("window 8, stride 4", "88 of 92 tokens scored", f"perplexity  {expected.perplexity:.2f}\n"):
        assert part in output.out
    assert output.err == ""


@pytest.mark.parametrize(
    ("build", "name", "content", "flags", "message"),
    [
        (reading, "a.txt", None, "", "a.txt: there is no such file"),
        (reading, "a.txt", "x", "", "a.txt: there is nothing to predict"),
        (reading, "a.txt", "abc", "--window 33", "context length is 32"),
        (reading, "a.txt", "abc", "--window 8 --stride 9", "would skip tokens"),
        (reading, "a.txt", "abc", "--limit 0", "limit is 0"),
        (reading, "a.txt", "abc", "--batch-size 0", "batch_size is 0"),
        (reading, "a.txt", "abc", "--key body", "a.txt is plain text"),
        (reading, "a.txt", "abc", "--metric accuracy", "the model has none"),
        (tiny, "a.txt", "abc", "", "no tokenizer"),
        (lambda: reading(T5Model), "a.txt", "abc", "", "T5Model is not a causal language model"),
        (reading, "a.jsonl", [{"text": "ab"}, {"txt": "c"}], "", "a.jsonl, line 2 has no 'text'"),
        (reading, "a.jsonl", [{"text": "ab"}], "--read-as lines", "a.jsonl is not plain text"),
        (reading, "a.jsonl", [{"prompt": "a", "response": 2}], "", "a.jsonl, line 1: 'response' is a int"),
        (reading, "a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 257]}], "", "a.jsonl, line 2: the id 257"),
        (reading, "lambada.jsonl", [{"text": "a b"}, {"text": " c"}], "", "lambada.jsonl, line 2: ' c' has no last"),
        (reading, "lambada.txt", "a b\n\na river", "--window 4", "lambada.txt, line 3: the last word has 6 tokens"),
        (reading, "lambada.txt", "a b", "--stride 4", "stride has no meaning for the metric lambada"),
        (classifier, "a.tsv", "text\tlabel\nab\t0\ncd\t3\n", "", "a.tsv, line 3: the label '3'"),
        (classifier, "a.tsv", "text\tlabel\nab\tx\n", "--label-names x,y", "the model has 3 classes"),
        (classifier, "a.tsv", "text\tlabel\nab\t0\n", "--metric perplexity", "not a causal language model"),
        (lambda: classifier(num_labels=1), "a.tsv", "text\tlabel\nab\t0\n", "", "has no accuracy"),
    ],
)
def test_bad_input_gets_one_plain_message(capsys, build, name, content, flags, message):
    build().save_pretrained("ckpt")
    if content is not None:
        write(name, content)
    assert main(["eval", "ckpt", name, "--device", "cpu", *flags.split()]) == 1
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and message in output.err


ON_TWO_RANKS = """
from sat.cli import main
for ranks in "21":
    assert main(["eval", "ckpt", "a.txt", "--json", "--device", "cpu", "--batch-size", "2", "--mp", ranks]) == 0
"""


@pytest.mark.slow
def test_two_ranks_that_share_the_model_or_the_data_print_the_figure_of_one():
    (model := reading(vocab_size=1003)).save_pretrained("ckpt")  # large enough to be split, and padded
    expected = evaluate(model, write("a.txt", " ".join(TEXTS) * 2))
    result = torchrun(2, write("script.py", ON_TWO_RANKS))
    assert result.returncode == 0, result.stderr
    losses = [json.loads(line)["loss"] for line in result.stdout.splitlines() if line.startswith("{")]
    assert losses == pytest.approx([expected.loss] * 2, rel=1e-5)


# lm-eval-harness

needs_harness = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm_eval, the eval extra")


def test_without_the_harness_the_adapter_says_what_to_install(monkeypatch):
    monkeypatch.setattr(harness, "_IS_INSTALLED", False)
    with pytest.raises(ImportError, match="pip install lm_eval"):
        harness.SatLM(reading())


@pytest.fixture(params=["$A", "<|endoftext|> $A"], ids=["as-gpt2", "with-a-start-token"])
def ours_and_theirs(request):
    from lm_eval.api.registry import get_model
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    tiny_hf(vocab_size=257, bos_token_id=256, eos_token_id=256).save_pretrained("hf")
    backend, end = byte_tokenizer().backend, "<|endoftext|>"
    backend.post_processor = TemplateProcessing(request.param, special_tokens=[(end, 256)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=end, eos_token=end)
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '>' * add_generation_prompt }}"
    tokenizer.save_pretrained("hf")
    options = {"device": "cpu", "batch_size": 3}
    return [get_model(name).create_from_arg_string("pretrained=hf,max_length=24", options) for name in ("sat", "hf")]


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@needs_harness
def test_the_adapter_scores_as_the_harnesss_own_model_does(ours_and_theirs):
    ours, theirs = ours_and_theirs
    likely = next(
        (text, word)
        for text in "abcdefghijklmnop"
        if (word := ours.tokenizer.decode([first_choice(ours.model, ours.tokenizer.encode(text))])).isascii()
    )
    pairs = requests((TEXTS[0], " bank"), ("", "No one"), ("A space ", "moves"), ("<|endoftext|>a", "b"), likely)
    (our_values, our_flags), (values, flags) = (zip(*lm.loglikelihood(pairs), strict=True) for lm in ours_and_theirs)
    assert our_values == pytest.approx(values, rel=1e-5) and our_flags == flags == (*[False] * 4, True)
    with pytest.raises(InputError, match="adds no token"):
        ours.loglikelihood(requests(("ab", "")))
    texts = requests(*[(text,) for text in [*TEXTS, "x" * 24, "y" * 25]])
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)


@needs_harness
def test_the_adapter_generates_and_renders_chats_as_the_harnesss_own_model_does(ours_and_theirs):
    ours, theirs = ours_and_theirs
    free = {"until": ["never"], "max_gen_toks": 12, "do_sample": False, "temperature": 0.0}
    whole = ours.generate_until(requests(*[(text, free) for text in TEXTS]))
    stops = [next((c for c in text[1:] if c.isascii()), "never") for text in whole]
    asked = requests(*[(text, options) for text in TEXTS for options in (free, free | {"until": stops})])
    answers = ours.generate_until(asked)
    assert answers == theirs.generate_until(asked) and answers[::2] == whole != answers[1::2]
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    for opens in (True, False):
        assert ours.apply_chat_template(chat, opens) == theirs.apply_chat_template(chat, opens)


def image_classifier(family="ViT", head="ForImageClassification"):
    """Saved by transformers, with class folders that it gets right but for the last two of ten pictures."""
    import transformers

    names = ["dog", "cat", "eel"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(
        **sizes, image_size=16, patch_size=8, id2label=dict(enumerate(names))
    )
    theirs = randomize(getattr(transformers, family + head)(config)).eval()
    processor = getattr(transformers, f"{family}ImageProcessorPil")(size=16, crop_size=16)
    images = list(map(Image.fromarray, np.random.default_rng(0).integers(0, 256, (10, 3, 2, 3), np.uint8)))
    batch = processor(images, return_tensors="pt")
    # Centred, or random weights would put every picture in one class.
    for name, parameter in theirs.named_parameters():
        if name.endswith("classifier.bias"):
            parameter.data -= theirs(**batch).logits.mean(0).detach() * (1 if family == "ViT" else 2)
    answers = theirs(**batch).logits.argmax(-1).tolist()
    assert len(set(answers)) == 3
    theirs.save_pretrained("model")
    processor.save_pretrained("model")
    for number, (image, best) in enumerate(zip(images, answers, strict=True)):
        folder = Path("val", names[(best + (number >= 8)) % 3])
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
    return AutoModel.from_pretrained("model")[0]


@pytest.mark.parametrize("kind", [("ViT", "ForImageClassification"), ("DeiT", "ForImageClassificationWithTeacher")])
def test_accuracy_on_class_folders_is_that_of_transformers(kind, capsys):
    model = image_classifier(*kind)
    assert evaluate(model, "val", batch_size=3).correct == 8
    limited, are_right = evaluate(model, "val", limit=5), [int(p.stem) < 8 for p in sorted(Path("val").glob("*/*"))]
    assert (limited.samples, limited.correct, limited.partial) == (5, sum(are_right[::2]), True)
    main(["eval", "model", "val", "--json", "--device", "cpu"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["accuracy"], result["samples"]) == (0.8, 10) and result["reading"].startswith("10 images")


def test_images_that_cannot_be_evaluated():
    model = image_classifier()
    for options in ({"window": 8}, {"metric": "perplexity"}, {"label_names": ["a", "b"]}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            evaluate(model, "val", **options)
    with pytest.raises(InputError, match="BertModel does not classify images"):
        evaluate(classifier(), "val")
    with pytest.raises(DataError, match="holds no image"):
        evaluate(model, write("dev.tsv", "text\tlabel\n"))
    (next(Path("val").iterdir()) / "lost.png").touch()
    with pytest.raises(DataError, match=r"lost\.png is empty.*PNG\.$"):
        evaluate(model, "val")
    model.image_processor = None
    with pytest.raises(InputError, match="no image processor"):
        evaluate(model, "val")
