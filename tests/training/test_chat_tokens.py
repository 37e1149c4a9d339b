"""Runs that add tokens or borrow a chat template, and tuned models that stop at the end of their turn."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch

import sat
from runs import figures, weights
from sat import AutoModel
from sat.cli.runner import main
from sat.errors import ConfigError, SatWarning
from sat.model import MistralModel
from sat.tokenization import Tokenizer
from sat.tokenization.turn_end import end_of_turn_ids
from support import byte_tokenizer, close, tiny

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "1?"}]
END_OF_TEXT, START, END = 256, 257, 258
LORA = {"lora": {"class": "LoraMixin", "r": 8, "lora_alpha": 16, "targets": ["attention", "mlp"]}}
RUN = {"model": "base", "train_data": "chats.jsonl", "seq_length": 48, "batch_size": 2, "train_iters": 4, "lr": 2e-2}
RUN |= {"tensorboard": False, "log_interval": 1, "mixins": LORA, "save": "run"}


def write_base(folder, has_template):
    """A base model that ends at <|endoftext|>. If it has the template's tokens, their rows were never trained."""
    model = tiny(MistralModel, vocab_size=257, eos_token_id=END_OF_TEXT, max_sequence_length=64)
    model.tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
    if has_template:
        model.add_tokens(["<|im_start|>", "<|im_end|>"], special=True)
        model.tokenizer.chat_template = CHATML
    model.save_pretrained(folder, "hf")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_base("base", has_template=True)
    write_base("bare", has_template=False)
    Path("chatml.jinja").write_text(CHATML)
    questions = [[{"role": "user", "content": f"{n}?"}] for n in range(8)]
    yes, no = ([{"role": "assistant", "content": text}] for text in ("ok", "no"))
    records = {
        "chats": [{"messages": question + yes} for question in questions],
        "pairs": [{"prompt": question, "chosen": yes, "rejected": no} for question in questions],
        "texts": [{"text": f"a plain document {n}"} for n in range(8)],
    }
    for name, rows in records.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(folder):
    return AutoModel.from_pretrained(folder)[0]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "settings", [{}, {"model": "bare", "chat_template": "chatml.jinja"}, {"model": "bare", "chat_template": "base"}]
)
def test_a_tuned_base_model_stops_after_its_turn_everywhere(settings):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    model = sat.train(RUN | settings | {"train_iters": 40})
    assert model.get_mixin("lora").trainable_token_indices == [START, END]
    prompt = torch.tensor([model.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=True)])
    expected = [*prompt[0].tolist(), *model.tokenizer.encode("ok"), END]
    main(["export", "run", "merged", "--merge-lora"])
    main(["export", "run", "adapter", "--format", "peft"])
    loaded_by_hand = load(settings.get("model", "base"))
    loaded_by_hand.load_mixin("lora", "adapter")
    for each in (model, load("run"), load("merged"), load("adapter"), loaded_by_hand):
        assert each.config.eos_token_id == (END_OF_TEXT, END)
        assert each.generate(prompt, max_new_tokens=9)[0].tolist() == expected
        assert each.generate(QUESTION, max_new_tokens=9) == "ok"
    inputs = AutoTokenizer.from_pretrained("merged").apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    assert AutoModelForCausalLM.from_pretrained("merged").generate(**inputs, max_new_tokens=9)[0].tolist() == expected
    options = {"generation_config": GenerationConfig.from_pretrained("adapter"), "max_new_tokens": 9}
    assert AutoPeftModelForCausalLM.from_pretrained("adapter").generate(**inputs, **options)[0].tolist() == expected

    model.config = load("base").config  # a chat ends at its turn even if the config does not say so
    assert model.generate(QUESTION, max_new_tokens=9) == "ok"
    assert model.generate(QUESTION, max_new_tokens=9, eos_token_id=[]) != "ok"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("passes_model", [False, True])
@pytest.mark.parametrize("settings", [{}, {"mixins": None}, {"model": "bare", "chat_template": "chatml.jinja"}])
def test_a_run_with_new_tokens_resumes_exactly(settings, passes_model):
    config = RUN | settings | {"add_tokens": ["ok"], "add_special_tokens": "<|plan|>"}
    sat.train(config | {"save": "whole"})
    sat.train(config | {"exit_interval": 2})
    sat.train(config, load("run") if passes_model else None)
    assert figures(Path("run")) == figures(Path("whole"))
    close(weights("run"), weights("whole"), 0)
    assert load("run").tokenizer.encode("<|plan|>ok") == [259, 260]
    with pytest.raises(ConfigError, match="another"):
        sat.train(config | {"add_tokens": ["no"]})


def test_only_the_new_rows_have_optimizer_state_and_the_old_ones_keep_their_bits():
    from safetensors.torch import load_file

    sat.train(RUN | {"add_tokens": ["ok"], "weight_decay": 0.5})
    states = [load_file(path) for path in Path("run/4").glob("*optim*")]
    assert {len(t) for state in states for key, t in state.items() if t.dim() == 2 and "matrix_" not in key} == {3}
    before, after = weights("base"), weights("run")
    for name in ("transformer.word_embeddings.weight", "mixins.lm.lm_head.weight"):
        assert torch.equal(after[name][:259], before[name])


def test_tokens_that_a_second_lora_adds_are_learnt(capsys):
    first = sat.train(RUN | {"add_tokens": ["no"], "train_iters": 1})
    assert "New: lora.\n" in capsys.readouterr().err
    config = RUN | {"model": "run", "mixins": {"second": LORA["lora"]}, "add_tokens": ["ok"], "save": "second"}
    sat.train(config | {"exit_interval": 2})
    model = sat.train(config)
    lora = model.get_mixin("lora")
    assert not torch.equal(lora.token_rows["output"].weight[-1], model.mixins["lm"].lm_head.weight[-1])
    for path, layer in first.get_mixin("lora").layers().items():
        close(lora.layers()[path].own_parameters(), layer.own_parameters(), 0)


def test_plain_text_changes_neither_the_end_tokens_nor_what_trains():
    model = sat.train(RUN | {"train_data": "texts.jsonl", "train_iters": 1})
    assert model.config.eos_token_id == END_OF_TEXT
    assert not model.get_mixin("lora").token_rows


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "ppo"])
def test_preference_tuning_on_chats_stores_the_end_of_turn(task):
    config = {"task": task, "model": "base", "train_data": "pairs.jsonl", "train_iters": 1, "tensorboard": False}
    if task == "ppo":
        config |= {"max_new_tokens": 3, "num_rollouts": 4, "batch_size": 2}
    sat.train(
        config | {"save": "run"},
        reward=(lambda prompts, responses: [len(r) for r in responses]) if task == "ppo" else None,
    )
    assert load("run").config.eos_token_id == (END_OF_TEXT, END)


@pytest.mark.slow
def test_new_tokens_train_beside_an_adapter_that_is_no_lora():
    prefix = {"class": "PrefixTuningMixin", "num_layers": 2, "hidden_size_per_attention_head": 8}
    config = RUN | {"mixins": {"prefix": prefix | {"num_attention_heads": 4, "prefix_len": 2}}, "add_tokens": "ok"}
    sat.train(config | {"exit_interval": 2})
    model = sat.train(config)
    rows = model.get_mixin("tokens").token_rows["output"].weight
    assert not torch.equal(rows[-1], model.mixins["lm"].lm_head.weight[-1])
    with pytest.warns(SatWarning, match="cannot be learnt"):
        sat.train(config | {"save": None, "train_only": "prefix"})


@pytest.mark.parametrize(
    ("template", "message"),
    [("absent.jinja", "no such file"), ("bare", "has no chat template"), (CHATML, "into a .jinja file")],
)
def test_a_wrong_chat_template_is_explained(template, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(RUN | {"chat_template": template})


#: What each model's published generation settings or model card give as the end of an answer and of a tool call.
PUBLISHED = {
    "qwen3": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "gemma3": ["<end_of_turn>"],
    "phi3": ["<|end|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "mistral_nemo": ["<|endoftext|>"],  # it writes the tokenizer's own end token
}


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_end_of_turn_of_published_templates(name):
    pytest.importorskip("trl")
    from importlib.util import find_spec

    from sat.training.chat_tokens import add_configured_tokens
    from sat.training.config import TrainConfig

    path = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(f"this version of TRL has no {path.name}")
    model = load("bare")
    model.tokenizer.bos_token = "<|endoftext|>"
    add_configured_tokens(model, TrainConfig(chat_template=str(path)))
    assert model.tokenizer.convert_ids_to_tokens(end_of_turn_ids(model.tokenizer)) == PUBLISHED[name]


def test_a_base_model_that_ends_at_token_0_stops_at_the_templates_token_2():
    from transformers import AutoModelForCausalLM

    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "user", "assistant", "ok", *(f"{n}?" for n in range(8))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "ok"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(names[:3])
    model = tiny(MistralModel, vocab_size=len(names), eos_token_id=0, max_sequence_length=64)
    model.tokenizer = Tokenizer(backend, {"eos_token": names[0], "chat_template": CHATML})
    model.save_pretrained("zero", "hf")
    model = sat.train(RUN | {"model": "zero", "mixins": None, "train_iters": 10})
    main(["export", "run", "exported"])
    prompt = torch.tensor([model.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=True)])
    for each in (load("run"), AutoModelForCausalLM.from_pretrained("exported")):
        assert each.generate(prompt, max_new_tokens=9)[0].tolist() == [*prompt[0].tolist(), 5, 2]
