"""A classifier keeps the names and the order of its classes through training, saving and evaluation."""

from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file

import sat
from runs import as_version_1, write_photos
from sat.cli.runner import main
from sat.errors import ConfigError, SatWarning
from sat.evaluation import evaluate
from sat.model import BertModel, ViTModel, convert_checkpoint
from sat.model.mixins import ScoreHeadMixin
from sat.rlhf import score
from support import byte_tokenizer, close, tiny

RUN = {"task": "classify", "model": "base", "train_data": "all.csv", "seq_length": 8, "train_iters": 1}
RUN |= {"tensorboard": False}
LEARN = RUN | {"train_iters": 25, "lr": 1e-2, "batch_size": 6}
TEXTS = {"1": "xxx", "2": "yyy", "3": "zzz"}
FAMILIES = ["decoder", "encoder"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    for name, labels in {"all": "123", "ones": "11", "some": "32"}.items():
        Path(f"{name}.csv").write_text("text,label\n" + "".join(f"{TEXTS[label]},{label}\n" for label in labels * 2))


def load(name):
    return sat.AutoModel.from_pretrained(name)[0]


def base(family, **settings):
    model = tiny(BertModel, vocab_size=257, **settings) if family == "encoder" else tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    return model


def train_as_version_1(config):
    with mock.patch("sat.training.tasks.classify.ClassifyTask._new_head_has_bias", True):
        sat.train(config)
    as_version_1(Path(config["save"]))


def scores(model):
    """For each class by name, its score of each text."""
    output = model(**model.tokenizer(list(TEXTS.values())))
    if "score" in model.mixins:
        return dict(zip(model.get_mixin("score").label_names, output.heads["score"].T, strict=True))
    return dict(zip(model.config.label_names, output[0].T, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_classes_go_through_a_run_a_save_and_a_split_to_the_evaluation(family):
    base(family).save_pretrained("base")
    sat.train(LEARN | {"save": "run"}).save_pretrained("saved")
    convert_checkpoint("run", "split", model_parallel_size=2)
    for name in ("run", "saved", "split"):
        assert list(scores(load(name))) == ["1", "2", "3"]
        assert evaluate(load(name), "ones.csv").accuracy == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("change", "classes"),
    [
        ({}, "231"),
        ({"train_data": "some.csv"}, "231"),
        ({"train_data": "ones.csv"}, "231"),
        ({"label_names": list("123")}, "123"),
        ({"label_names": list("32"), "train_data": "some.csv"}, "32"),
        ({"label_names": list("4321")}, "4321"),
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_a_second_run_keeps_what_each_class_has_learnt(family, change, classes):
    base(family).save_pretrained("base")
    before = scores(sat.train(RUN | {"label_names": list("231"), "save": "first"}))
    for steps in (1, 2):
        sat.train(RUN | change | {"model": "first", "lr": 0, "train_iters": steps, "save": "second"})
    after = scores(load("second"))
    assert "".join(after) == classes
    for name in after.keys() & before.keys():
        close(after[name], before[name])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_passed", [True, False])
def test_a_head_without_names_gets_those_of_the_data(family, is_passed):
    model = base(family, task_head="sequence_classification", num_labels=3)
    if family == "decoder":
        model.add_mixin("score", ScoreHeadMixin(32, 3))
    model.save_pretrained("base")
    sat.train(RUN | {"save": "run"}, model if is_passed else None)
    assert list(scores(load("run"))) == ["1", "2", "3"]


def test_a_passed_head_is_not_taken_for_other_classes_of_the_same_number():
    model = base("decoder")
    model.add_mixin("score", ScoreHeadMixin(32, label_names=["a", "b", "c"]))
    with pytest.raises(ConfigError, match=r"has 3 classes \(a, b, c\)"):
        sat.train(RUN, model)
    with pytest.raises(ConfigError, match="2 label_names, but num_labels is 3"):
        ScoreHeadMixin(32, 3, label_names=["a", "b"])


@pytest.mark.parametrize("probe", [False, True])
def test_an_image_classifier_keeps_its_classes_on_some_of_them(probe):
    names = ("red", "green", "blue")
    sizes = {"image_size": 16, "patch_size": 8, "task_head": "classification", "num_classes": 3}
    first = ViTModel(ViTModel.get_args(num_layers=1, hidden_size=16, num_attention_heads=2, label_names=names, **sizes))
    first.image_processor = sat.images.ImageProcessor.for_size(16)
    first.save_pretrained("vit")
    settings = {"model": "vit", "train_data": write_photos(Path("photos")), "seq_length": None, "probe": probe}
    sat.train(RUN | settings | {"lr": 0, "save": "run"})
    image = first.image_processor("photos/red/0.png")["image"]
    assert load("run").config.label_names == names
    close(load("run")(image)[0], first.eval()(image)[0], 1e-4)


def test_a_version_1_decoder_gets_its_classes_from_the_runs_record():
    base("decoder").save_pretrained("base")
    train_as_version_1(LEARN | {"save": "run"})
    sat.model.convert_checkpoint("run", "split", model_parallel_size=2)
    assert sat.AutoModel.from_pretrained("split")[0].get_mixin("score").label_names is not None
    load("run").save_pretrained("saved")
    assert evaluate(load("saved"), "ones.csv").accuracy == 1
    assert list(scores(sat.train(LEARN | {"save": "run", "train_iters": 26}))) == ["1", "2", "3"]


def test_a_decoders_class_can_be_named_as_a_reward():
    base("decoder").save_pretrained("base")
    model = sat.train(RUN)
    close(score(model, ["x"], ["xx"], label="1", output="logit"), [scores(model)["1"][0].item()])


def test_a_decoders_new_head_has_no_bias_which_peft_could_not_hold():
    base("decoder").save_pretrained("base", "hf")
    sat.train(RUN | {"mixins": {"lora": {"class": "LoraMixin"}}, "save": "run"})
    assert main(["export", "run", "adapter", "--format", "peft"]) == 0
    assert any("score" in key for key in load_file("adapter/adapter_model.safetensors"))


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_version_1_run_resumes_with_the_bias_that_its_head_had(is_passed):
    base("decoder").save_pretrained("base")
    train_as_version_1(RUN | {"save": "run"})
    for steps in (2, 3):
        model = sat.train(RUN | {"save": "run", "train_iters": steps}, load("base") if is_passed else None)
    assert model.get_mixin("score").linear.bias.any()


def write_labels(labels):
    rows = zip(TEXTS.values(), labels, strict=True)
    Path("labels.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return "labels.csv"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_whose_names_lost_their_zeros_keeps_its_classes_in_a_new_run(family):
    base(family).save_pretrained("base")
    before = scores(sat.train(RUN | {"label_names": list("231"), "save": "first"}))
    with pytest.warns(SatWarning, match="'01' as the class '1'"):
        after = scores(sat.train(RUN | {"model": "first", "lr": 0, "train_data": write_labels(["01", "02", "03"])}))
    assert list(after) == list("231")
    close(list(after.values()), list(before.values()))


@pytest.mark.parametrize("names", [["007", "7", "07"], ["a", "A", "b"]])
def test_classes_that_differ_in_zeros_or_case_keep_their_own_weights(names):
    base("decoder").save_pretrained("base")
    run = RUN | {"train_data": write_labels(names)}
    before = scores(sat.train(run | {"label_names": names, "save": "first"}))
    reordered = [names[1], names[0], names[2]]
    after = scores(sat.train(run | {"model": "first", "lr": 0, "label_names": reordered}))
    assert list(after) == reordered
    for name in names:
        close(after[name], before[name])
