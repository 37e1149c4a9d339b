"""`task: seq2seq` against transformers' T5, on every form of conversation."""

import json

import pytest
import tokenizers
import torch
import transformers

import sat
from families import T5
from runs import figures, lines
from sat.cli.runner import main
from sat.data_utils.seq2seq import seq2seq_samples
from sat.errors import ConfigError, DataError
from sat.evaluation import evaluate
from sat.model import EncoderDecoderModel
from sat.tokenization import Tokenizer
from sat.training.engines.stages import layer_spans
from support import byte_tokenizer, close, differ, randomize, same_weights, tiny

PAIRS = [("What is 1 + 1?", "2"), ("Hi", "Hello to you"), ("Say yes", "yes"), ("Count up to four, please", "1 2 3 4")]
RECORDS = [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS]
RUN = {"task": "seq2seq", "train_data": RECORDS, "shuffle": False, "tensorboard": False, "log_interval": 1}
END = 256


def messages(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def ending_tokenizer(single="$A <|endoftext|>"):
    """A token for each byte, and the end token after every text, as T5's has."""
    backend, special = byte_tokenizer().backend, [("<|endoftext|>", END), ("<s>", END + 1)]
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, special_tokens=special)
    return Tokenizer(backend, {"eos_token": "<|endoftext|>", "pad_token": "<s>"})


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    config = transformers.T5Config(**T5 | {"vocab_size": 260, "eos_token_id": END, "dropout_rate": 0.0})
    randomize(transformers.T5ForConditionalGeneration(config)).save_pretrained(folder)
    ending_tokenizer().save_pretrained(folder)
    return str(folder)


def test_the_loss_gradients_and_validation_are_those_of_transformers(t5, tmp_path):
    settings = {"optimizer": "torch.optim.SGD", "lr": 1.0, "weight_decay": 0, "clip_grad": 0, "train_iters": 1}
    settings |= {"batch_size": 2, "gradient_accumulation_steps": 2, "valid_data": RECORDS, "save": "run"}
    model = sat.train(RUN | settings | {"model": t5})
    model.save_pretrained("exported", format="hf")

    theirs, trained = map(transformers.T5ForConditionalGeneration.from_pretrained, (t5, "exported"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=ending_tokenizer().backend, pad_token="<s>")
    batch = tokenizer([p for p, _ in PAIRS], text_target=[a for _, a in PAIRS], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    loss = theirs(**batch).loss
    loss.backward()
    [line] = lines(tmp_path / "run")
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    after = dict(trained.named_parameters())
    for name, parameter in theirs.named_parameters():  # with this optimizer, a step is the gradient
        close(parameter - after[name], parameter.grad, 1e-4)
    expected = trained(**batch).loss.item()
    assert [line["val_loss"], evaluate(model, RECORDS, batch_size=3).loss] == pytest.approx([expected] * 2, rel=1e-4)


def test_every_form_gives_the_same_samples(tmp_path):
    forms = [
        RECORDS,
        [{"instruction": prompt, "input": "", "output": answer} for prompt, answer in PAIRS],
        [{"messages": messages(*pair)} for pair in PAIRS],
        [{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": a}]} for p, a in PAIRS],
    ]
    (tmp_path / "array.json").write_text(json.dumps(forms[3]))
    (tmp_path / "table.csv").write_text("Prompt;Response\n" + "".join(f"{p};{a}\n" for p, a in PAIRS))
    for tokenizer in (ending_tokenizer(), ending_tokenizer("<s> $A <|endoftext|>")):  # the second is like BART's
        expected = [[tokenizer.encode(text) for text in pair] for pair in PAIRS]
        for source in [*forms, "array.json", "table.csv"]:
            samples = seq2seq_samples(source, tokenizer=tokenizer, seq_length=64)
            assert [[sample["input_ids"].tolist(), sample["labels"].tolist()] for sample in samples] == expected


def test_each_answer_of_a_chat_is_learnt_after_the_prompt_that_the_tuned_model_renders(t5):
    chat = [{"role": "system", "content": "Be brief."}, *messages("a", "b", "c", "d")]
    model = sat.train(RUN | {"model": t5, "train_data": [{"messages": chat}], "train_iters": 1})
    model.save_pretrained("exported", format="hf")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("exported")
    samples = seq2seq_samples([{"messages": chat}], tokenizer=ending_tokenizer(), seq_length=64)
    assert [theirs.decode(sample["labels"]) for sample in samples] == ["b<|endoftext|>", "d<|endoftext|>"]
    for sample, count in zip(samples, (2, 4), strict=True):
        assert sample["input_ids"].tolist() == theirs.apply_chat_template(chat[:count], return_dict=False)
    assert theirs.decode(sample["input_ids"]) == "system: Be brief.\nuser: a\nassistant: b\nuser: c<|endoftext|>"
    from_ids = model.generate(torch.tensor(sample["input_ids"])[None], max_new_tokens=4)[0]
    assert model.generate(chat[:4], max_new_tokens=4) == model.tokenizer.decode(from_ids[1:], skip_special_tokens=True)


def test_cuts_are_counted_and_a_split_keeps_each_chat_whole():
    tokenizer = ending_tokenizer()
    records = [{"prompt": "0123456789", "response": "abcdef"}, {"messages": messages("a", "b", "last", "d", "e", "f")}]
    samples = seq2seq_samples(records, tokenizer=tokenizer, seq_length=5, target_length=4)
    texts = [[tokenizer.decode(ids).replace("<|endoftext|>", "$") for ids in sample.values()] for sample in samples]
    assert texts == [["0123$", "abcd"], ["a$", "b$"], ["last$", "d$"], ["r: e$", "f$"]]
    assert "3 with the prompt cut" in samples.describe() and "1 with the answer cut" in samples.describe()
    parts = [seq2seq_samples(records, tokenizer=tokenizer, seq_length=5, share=share) for share in [(0, 0.5), (0.5, 1)]]
    assert list(map(len, parts)) == [1, 3]


def test_a_lora_with_dropout_resumes_exactly_and_the_commands_read_the_same_file(t5, tmp_path, capsys):
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    settings = RUN | {"model": {"name": t5, "hidden_dropout": 0.1}, "mixins": {"lora": {"class": "LoraMixin", "r": 2}}}
    settings |= {"train_data": "pairs.jsonl", "valid_data": "pairs.jsonl", "batch_size": 3, "epochs": 2, "lr": 0.01}
    whole = sat.train(settings | {"save": "whole"})
    for stop in (1, None):
        resumed = sat.train(settings | {"save": "run", "exit_interval": stop})
    same_weights(resumed, whole)
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")
    trained = {name.partition(".")[0] for name, p in whole.named_parameters() if p.requires_grad and p.any()}
    assert {"encoder", "decoder"} <= trained and not whole.encoder.transformer.word_embeddings.weight.requires_grad
    assert differ(*(torch.tensor(line["val_loss"]) for line in lines(tmp_path / "run")[::2]))

    capsys.readouterr()
    main(["eval", "run", "pairs.jsonl", "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(lines(tmp_path / "run")[-1]["val_loss"])
    main(["data", "task=seq2seq", f"model={t5}", "train_data=pairs.jsonl", "shuffle=false"])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("encoder", "decoder", "Hello to you", "pairs.jsonl, line 2"))


def test_any_encoder_decoder_trains_within_its_two_context_lengths(tmp_path):
    model = tiny(EncoderDecoderModel, vocab_size=260, max_sequence_length=12, dec_max_sequence_length=5)
    model.tokenizer = ending_tokenizer("<s> $A <|endoftext|>")
    with pytest.raises(ConfigError, match="decoder takes 4"):
        sat.train(RUN | {"target_length": 5}, model)
    sat.train(RUN | {"train_iters": 3, "lr": 0.01, "save": "run"}, model)
    assert lines(tmp_path / "run")[-1]["loss"] < lines(tmp_path / "run")[0]["loss"]


def test_what_does_not_fit_is_refused_by_name(t5):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    with pytest.raises(ConfigError, match="Set task: seq2seq"):
        sat.train(RUN | {"task": "lm", "model": t5})
    with pytest.raises(ConfigError, match="set task: lm"):
        sat.train(RUN, tiny())
    with pytest.raises(ConfigError, match="a pipeline cuts only one"):
        layer_spans(sat.AutoModel.from_pretrained(t5)[0], sat.training.TrainConfig(pipeline_parallel_size=2))
    for record, message in [
        ({"text": "plain"}, "'prompt' with 'response'"),
        ({"messages": [*messages("a"), call]}, "calls a tool"),
        ({"messages": [*messages("a"), call | {"weight": 0}, *messages("b", "c")]}, "tool"),
        ({"messages": messages("a", "b"), "tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ]:
        with pytest.raises(DataError, match=message):
            sat.train(RUN | {"model": t5, "train_data": [record]})
