"""Every decoder family as a classifier of sequences or tokens, or as a bare backbone, against transformers."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import sat
from families import FAMILIES, gradient_of
from sat import AutoModel
from sat.cli import split_main
from sat.errors import CheckpointError, ConfigError, InputError
from sat.model import GPT2Model, LLaMAModel
from sat.model.mixins import LoraMixin, ScoreHeadMixin
from sat.rlhf import roles, score
from support import TINY, byte_tokenizer, close, randomize, same_weights, tiny

SEQUENCES, TOKENS = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
NAMES = {0: "no", 1: "so", 2: "yes"}


def decoders_with(auto_class):
    cases = {name: case for name, case in FAMILIES.items() if case.kind == "decoder" and "image" not in case.inputs()}
    return [name for name, case in cases.items() if case.cls.config_class in auto_class._model_mapping]


def published_as(auto_class, name, folder, **settings):
    case = FAMILIES[name]
    config = case.cls.config_class(**copy.deepcopy(case.settings) | settings)
    randomize(auto_class.from_config(config)).save_pretrained(folder)
    return auto_class.from_pretrained(folder).eval()


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def reopened(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert json.loads((folder / "config.json").read_text())["architectures"] == [type(model).__name__]
    return model.eval()


@pytest.mark.parametrize("name", decoders_with(SEQUENCES))
@pytest.mark.quick_cases(4)
def test_a_sequence_classifier_opens_trains_and_exports(name, tmp_path):
    theirs, inputs = published_as(SEQUENCES, name, tmp_path / "a", id2label=NAMES), FAMILIES[name].inputs()
    ours, labels = load(tmp_path / "a"), torch.tensor([2, 0])
    assert ours.config.label_names == ("no", "so", "yes")
    output, expected = ours(**inputs, labels=labels), theirs(**inputs, labels=labels)
    close(
        [output.logits, output.loss, ours.loss(**inputs, labels=labels)], [expected.logits, *[expected.loss] * 2], 1e-4
    )
    close(ours(inputs["input_ids"])[0], expected.logits, 1e-4)  # without a mask, the pad token is still not read

    output.loss.backward(), expected.loss.backward()
    for model in (ours, theirs):
        torch.optim.SGD(model.parameters(), 0.05).step()
    ours.save_pretrained(tmp_path / "b", "hf")
    exported = reopened(SEQUENCES, tmp_path / "b")
    assert exported.config.id2label == NAMES
    close(exported.state_dict(), theirs.state_dict(), 1e-4)


@pytest.mark.parametrize("name", decoders_with(TOKENS))
@pytest.mark.quick_cases(2)
def test_a_token_classifier_opens_and_exports(name, tmp_path):
    theirs, inputs = published_as(TOKENS, name, tmp_path / "a", num_labels=4), FAMILIES[name].inputs()
    ours, real = load(tmp_path / "a"), inputs["attention_mask"].bool()
    labels = (inputs["input_ids"] % 4).masked_fill(~real, -100)
    output, expected = ours(**inputs, labels=labels), theirs(**inputs, labels=labels)
    close([output.logits[real], output.loss], [expected.logits[real], expected.loss], 1e-4)
    ours.save_pretrained(tmp_path / "b", "hf")
    close(reopened(TOKENS, tmp_path / "b").state_dict(), theirs.state_dict(), 0)


@pytest.mark.parametrize("name", decoders_with(transformers.AutoModel))
@pytest.mark.quick_cases(2)
def test_a_backbone_without_a_language_head_gives_hidden_states(name, tmp_path):
    theirs = published_as(transformers.AutoModel, name, tmp_path / "a", tie_word_embeddings=False)
    ours, inputs = load(tmp_path / "a"), FAMILIES[name].inputs(padded=False)
    close(ours(**inputs)[0], theirs(**inputs).last_hidden_state, 1e-4)
    ours.save_pretrained(tmp_path / "b", "hf")
    close(reopened(transformers.AutoModel, tmp_path / "b").state_dict(), theirs.state_dict(), 0)


@pytest.mark.filterwarnings("ignore:These parts")
@pytest.mark.slow
def test_a_classifier_on_a_multimodal_checkpoint_opens_for_text(tmp_path):
    case, tower = FAMILIES["gemma3"], {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {"text_config": copy.deepcopy(case.settings), "vision_config": tower | {"image_size": 8, "patch_size": 4}}
    config = transformers.Gemma3Config(**parts, mm_tokens_per_image=4, id2label=NAMES)
    theirs = randomize(transformers.Gemma3ForSequenceClassification(config)).eval()
    theirs.save_pretrained(tmp_path)
    close(load(tmp_path)(**case.inputs())[0], theirs(**case.inputs()).logits, 1e-4)


def test_a_tied_backbone_is_still_a_language_model(tmp_path):
    published_as(transformers.AutoModel, "gpt2", tmp_path)
    assert load(tmp_path).generate(torch.tensor([[5, 6]]), max_new_tokens=2, eos_token_id=[]).shape == (1, 4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.quick_cases(1)
def test_a_language_model_gets_a_new_classifier_and_keeps_it(name, published, tmp_path):
    inputs = FAMILIES[name].inputs()
    with pytest.warns(sat.errors.SatWarning, match="task head is new.*task-head.classifier.weight"):
        model = load(published(name), task_head="sequence_classification", num_labels=3)
    same_weights(model.transformer, load(published(name)).transformer)
    with pytest.raises(InputError, match="does not predict the next token"):
        model.generate(inputs["input_ids"])
    with pytest.raises(CheckpointError, match="task_head='sequence_classification'"):
        model.save_pretrained(tmp_path / "for-sat", "pt")
    model.save_pretrained(tmp_path / "own")
    assert not split_main([str(tmp_path / "own"), str(tmp_path / "two"), "--mp", "2"])
    assert not split_main([str(tmp_path / "two"), str(tmp_path / "hf"), "--mp", "1", "--format", "hf"])
    close(load(tmp_path / "two")(**inputs)[0], model(**inputs)[0])
    close(reopened(SEQUENCES, tmp_path / "hf")(**inputs).logits, model(**inputs)[0], 1e-4)
    if name == "llama":
        with pytest.raises(CheckpointError, match="lm_head"):
            load(tmp_path / "hf", task_head="causal_lm")
    else:  # its language head is its embedding matrix
        close(load(tmp_path / "hf", task_head="causal_lm")(**inputs)[0], load(published(name))(**inputs)[0])


@pytest.mark.slow
def test_padding_on_the_left_changes_nothing_and_the_model_compiles():
    model = tiny(LLaMAModel, task_head="sequence_classification", num_labels=3, pad_token_id=0).eval()
    ids = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 5, 6, 0]])
    output = model(ids, attention_mask=ids != 0)[0]
    close(output, torch.cat([model(row[row != 0][None])[0] for row in ids]))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(gradient_of(model, compiled(ids, attention_mask=ids != 0)[0]), gradient_of(model, output))


def test_a_language_models_saved_settings_gain_nothing(tmp_path):
    """A stored run knows its model by them, and a script may have a `num_labels` for a head of its own."""
    tiny(GPT2Model).save_pretrained(tmp_path)
    assert not {"task_head", "num_labels"} & json.loads((tmp_path / "model_config.json").read_text()).keys()
    with pytest.raises(ConfigError, match="2 label_names, but num_labels is 3"):
        tiny(GPT2Model, task_head="sequence_classification", num_labels=3, label_names=["a", "b"])


@pytest.mark.parametrize(("name", "task"), [("llama", "SEQ_CLS"), ("gpt2", "SEQ_CLS"), ("llama", "TOKEN_CLS")])
@pytest.mark.parametrize("base_is_classifier", [True, False])
@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
@pytest.mark.quick_cases(3)
def test_peft_adapters_go_both_ways(name, task, base_is_classifier, published, tmp_path):
    auto_class, inputs = SEQUENCES if task == "SEQ_CLS" else TOKENS, FAMILIES[name].inputs(padded=False)
    base = tmp_path / "base" if base_is_classifier else published(name)
    if base_is_classifier:
        published_as(auto_class, name, base, num_labels=3)
    theirs = peft.get_peft_model(auto_class.from_pretrained(base, num_labels=3), peft.LoraConfig(r=2, task_type=task))
    randomize(theirs, 5, trainable_only=True).eval().save_pretrained(tmp_path / "theirs")
    is_side_head = task == "SEQ_CLS" and not base_is_classifier
    output = load(tmp_path / "theirs")(**inputs)
    close(output.heads["score"] if is_side_head else output[0], theirs(**inputs).logits, 2e-4)

    head = "sequence_classification" if task == "SEQ_CLS" else "token_classification"
    ours = load(base, task_head=head, num_labels=3, _new=())
    ours.add_mixin("lora", LoraMixin(r=2))
    randomize(ours.train_only("lora", "task-head"), 5, trainable_only=True).save_mixin(
        "lora", tmp_path / "ours", "peft"
    )
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["task_type"] == task
    theirs = peft.PeftModel.from_pretrained(auto_class.from_pretrained(base, num_labels=3), tmp_path / "ours").eval()
    close([theirs(**inputs).logits, load(tmp_path / "ours")(**inputs)[0]], [ours(**inputs)[0]] * 2, 2e-4)


def with_tokenizer(folder, **settings):
    tokenizer = byte_tokenizer()
    theirs = published_as(SEQUENCES, "llama", folder, eos_token_id=256, pad_token_id=256, **settings)
    tokenizer.save_pretrained(folder)
    return theirs, tokenizer


def test_task_classify_trains_the_checkpoints_own_head_and_the_run_exports(tmp_path):
    _, tokenizer = with_tokenizer(tmp_path / "base", id2label={0: "other", 1: "ones"})
    rows = [{"text": text, "label": "ones" if "1" in text else "other"} for text in ("111", "ab", "1", "xyz") * 2]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = {"task": "classify", "model": str(tmp_path / "base"), "train_data": str(tmp_path / "texts.jsonl")}
    sat.train(run | {"save": str(tmp_path / "run"), "train_iters": 12, "batch_size": 8, "lr": 0.01})
    model = load(tmp_path / "run")
    assert list(model.mixins) == ["task-head"] and model.config.label_names == ("other", "ones")
    model.save_pretrained(tmp_path / "hf", "hf")
    logits = reopened(SEQUENCES, tmp_path / "hf")(**tokenizer(["111", "ab", "1", "xyz"])).logits
    assert logits.argmax(-1).tolist() == [1, 0, 1, 0]


def test_a_classifier_is_a_reward_model_a_critic_and_the_start_of_task_reward(tmp_path):
    theirs, tokenizer = with_tokenizer(tmp_path / "hf", num_labels=1)
    load(tmp_path / "hf").save_pretrained(tmp_path / "own")
    expected = theirs(**tokenizer(["qa", "q: yes"])).logits[:, 0].detach()
    for source in (tmp_path / "hf", tmp_path / "own", load(tmp_path / "hf")):
        close(torch.tensor(score(source, ["q", "q:"], ["a", " yes"])), expected, 1e-4)
    for folder in ("hf", "own"):
        critic = roles.load_language_model(str(tmp_path / folder), load(tmp_path / "hf"), "critic")
        roles.add_value_head(critic)
        close(critic.side_heads(**tokenizer("qa"))["value"][:, -1], expected[:1], 1e-4)

    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "q", "chosen": "a", "rejected": "b"}))
    run = {"task": "reward", "model": str(tmp_path / "hf"), "train_data": str(tmp_path / "pairs.jsonl")}
    sat.train(run | {"save": str(tmp_path / "run"), "train_iters": 1, "batch_size": 1, "lr": 1e-9, "normalize": False})
    head = load(tmp_path / "run").get_mixin("score").linear.weight
    close(head.data, load_file(tmp_path / "hf/model.safetensors")["score.weight"], 1e-6)


class ScorerByKeyword(GPT2Model):
    def __init__(self, args, num_labels=2, **kwargs):
        super().__init__(args, **kwargs)
        self.add_mixin("mine", ScoreHeadMixin(32, num_labels))


class ScorerByAttribute(LLaMAModel):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.add_mixin("mine", ScoreHeadMixin(32, len(args.label_names.split(","))))


class ScorerByFlags(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.add_mixin("mine", ScoreHeadMixin(32, args.num_labels, pooling=args.task_head))

    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--task-head", default="last")
        parser.add_argument("--num-labels", type=int, default=2)
        return super().add_model_specific_args(parser)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ScorerByKeyword(TINY, num_labels=3),
        lambda: ScorerByAttribute(LLaMAModel.get_args(**TINY, label_names="a,b,c")),
        lambda: ScorerByFlags(ScorerByFlags.get_args(**TINY, task_head="first", num_labels=3)),
    ],
)
def test_a_subclass_may_use_the_names_of_these_settings_for_a_head_of_its_own(build, tmp_path):
    model, text = randomize(build()).eval(), torch.arange(12).view(2, 6)
    model.save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    again = load(tmp_path / "second")
    assert again(text)[0].shape == (2, 6, TINY["vocab_size"]) and again(text).heads["mine"].shape == (2, 3)
    close(again(text).heads["mine"], model(text).heads["mine"])


@pytest.mark.parametrize("task", ["classify", "reward"])
def test_a_task_leaves_a_subclasss_own_task_head_flag_alone(task, tmp_path):
    model = ScorerByFlags(ScorerByFlags.get_args(**TINY | {"vocab_size": 300}, task_head="first", num_labels=3))
    model.tokenizer = byte_tokenizer()
    model.save_pretrained(tmp_path / "base")
    rows = [{"text": "a", "label": label} for label in "xy"]
    rows = rows if task == "classify" else [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = {"task": task, "model": str(tmp_path / "base"), "train_data": str(tmp_path / "data.jsonl"), "train_iters": 1}
    trained = sat.train(run | {"normalize": False} if task == "reward" else run)
    assert "score" in trained.mixins and trained.get_mixin("mine").linear.out_features == 3
