"""MAE pretraining, its reconstructions, and turning its encoder into a classifier or a linear probe."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import sat
from ranks.training import DECODER, VISION
from runs import figures, lines, optimizer_state, weights, write_photos
from sat import AutoModel, BaseMixin, non_conflict
from sat.cli.runner import main
from sat.data_utils import Stream, image_samples
from sat.errors import CheckpointError, ConfigError, DataError, InputError
from sat.evaluation import evaluate, reconstruct
from sat.evaluation.reconstruction import mask_noise
from sat.images import ImageProcessor
from sat.model import MAE, DeiTModel, ViTModel
from sat.model.finetune import LoraMixin
from sat.training.config_files import read_config
from sat.training.tasks.classify import ProbeTask
from support import ROOT, SHARED, close, randomize, tree

NEW = VISION | DECODER | {"model_class": "MAE"}
RUN = {"task": "mae", "model": NEW, "batch_size": 5, "train_iters": 4, "lr": 1e-2, "adam_eps": 1e-4}
RUN |= {"log_interval": 1, "eval_interval": 2, "tensorboard": False}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("mae") / "model", randomize(MAE(VISION | DECODER))
    model.image_processor = ImageProcessor.for_size((16, 16))
    model.save_pretrained(folder, "hf")
    return folder


@pytest.mark.parametrize("normalised", [False, True])
def test_a_run_follows_a_plain_transformers_loop(normalised, pretrained, photos, tmp_path):
    model = {"name": pretrained} | ({} if normalised else {"norm_pix_loss": False})  # the checkpoint's holds
    settings = {"model": model, "lr_decay_style": "constant", "weight_decay": 0, "clip_grad": 0, "batch_size": 2}
    ours = sat.train(RUN | settings | {"train_data": photos, "gradient_accumulation_steps": 3, "save": tmp_path})
    theirs = transformers.ViTMAEForPreTraining.from_pretrained(pretrained, norm_pix_loss=normalised)
    trained = [p for name, p in theirs.named_parameters() if "position_emb" not in name and "pos_embed" not in name]
    optimizer = torch.optim.Adam(trained, 1e-2, eps=1e-4)
    stream = Stream(
        [image_samples(photos, processor=ours.image_processor, size=(16, 16), augment=True, seed=1234)], seed=1234
    )
    for step, line in enumerate(lines(tmp_path)):
        samples = [stream[at] for at in range(6 * step, 6 * step + 6)]
        image = ours.image_processor.normalize(torch.stack([sample["pixels"] for sample in samples]))
        noise = mask_noise([sample["seed"] for sample in samples], 16)
        loss = theirs(image, noise=noise.float()).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in trained])
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert step == 3
    close(ours(image, noise=noise)[0], theirs(image, noise=noise.float()).logits, 1e-3)


def test_a_resumed_run_with_workers_has_the_same_crops_masks_and_pictures(photos, tmp_path):
    settings = RUN | {"train_data": photos, "split": "3,1", "train_iters": 7}
    sat.train(settings | {"save": tmp_path / "whole"})
    for stop in (3, None):
        sat.train(settings | {"save": tmp_path / "parts", "exit_interval": stop, "num_workers": 2})
    whole, parts = ([read(tmp_path / name) for read in (weights, optimizer_state)] for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert figures(tmp_path / "parts") == figures(tmp_path / "whole")
    pictures = tree(tmp_path / "whole/reconstructions")
    assert pictures == tree(tmp_path / "parts/reconstructions") and len(set(pictures.values())) == 4


def test_masks_differ_by_sample_and_epoch_and_the_encoder_sees_only_its_share(photos):
    class Watch(BaseMixin):
        @non_conflict
        def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
            assert hidden_states.size(1) == 1 + 4
            seen.extend(map(tuple, kw_args["visible"].tolist() if kw_args["layer_id"] == 0 else ()))
            return old_impl(hidden_states, mask, **kw_args)

    model, seen = MAE(VISION | DECODER), []
    model.add_mixin("encoder.watch", Watch())
    fixed = model.encoder.transformer.position_embeddings.weight.clone()
    sat.train({"task": "mae", "train_data": photos, "epochs": 2, "train_only": "encoder", "lr": 0.1}, model)
    assert len(set(seen)) == len(seen) == 40 and torch.equal(
        model.encoder.transformer.position_embeddings.weight, fixed
    )


def test_a_small_model_learns_to_beat_the_mean(photos, tmp_path):
    settings = {"model": NEW | {"norm_pix_loss": False, "init_method_std": 0.1}, "train_iters": 150, "batch_size": 10}
    sat.train(RUN | settings | {"train_data": photos, "valid_data": photos, "eval_interval": 150, "save": tmp_path})
    last = lines(tmp_path)[-1]
    processor, errors = ImageProcessor.for_size((16, 16)), []
    samples = image_samples(photos, processor=processor, size=(16, 16), seed=1234)
    for sample in (samples[index] for index in range(20)):
        patches = processor.normalize(sample["pixels"][None])[0].unfold(1, 4, 4).unfold(2, 4, 4).flatten(1, 2)
        seen = mask_noise([sample["seed"]], 16)[0] < 4
        errors.append((patches[:, ~seen] - patches[:, seen].mean((1, 2, 3), keepdim=True)).square().mean())
    assert last["val_baseline"] == pytest.approx(float(torch.stack(errors).mean()), rel=1e-5)
    assert last["val_loss"] < last["val_baseline"]


def test_a_broken_image_is_named_once_and_counted_or_is_fatal(tmp_path, capsys):
    settings = RUN | {"train_data": write_photos(tmp_path / "photos", broken=True), "train_iters": 8}
    sat.train(settings | {"save": tmp_path / "run"})
    assert capsys.readouterr().err.count("12.png") == 1 and lines(tmp_path / "run")[-1]["skipped_samples"] == 2
    with pytest.raises(DataError, match=r"12\.png"):
        sat.train(settings | {"bad_images": "error", "reconstructions": 0})


def test_a_skipped_image_adds_nothing_to_the_step(tmp_path):
    settings = RUN | {"train_data": write_photos(tmp_path / "photos", broken=True), "batch_size": 20, "train_iters": 1}
    sat.train(settings | {"save": tmp_path / "with"})
    (tmp_path / "photos/red/12.png").unlink()
    sat.train(settings | {"batch_size": 19, "save": tmp_path / "without"})
    close(weights(tmp_path / "with"), weights(tmp_path / "without"))


def test_odd_files_train(tmp_path):
    if not (SHARED / "data/images_odd").is_dir():
        pytest.skip("needs the odd images in the shared data")
    sat.train(RUN | {"train_data": SHARED / "data/images_odd", "bad_images": "error", "save": tmp_path})
    assert all(np.isfinite(line["loss"]) for line in lines(tmp_path))


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_flat_white_images_have_a_finite_loss_in_half_precision(half, tmp_path):
    Image.new("RGB", (16, 16), "white").save(tmp_path / "white.png")
    settings = {"train_data": tmp_path / "white.png", half: True, "initial_loss_scale": 4, "save": tmp_path / "run"}
    sat.train(RUN | settings)
    assert all(line["loss"] < 1 and line["grad_norm"] is not None for line in lines(tmp_path / "run"))


def test_a_step_with_a_nan_loss_reaches_no_weight_and_no_checkpoint(photos, tmp_path):
    class Spoil(BaseMixin):
        @non_conflict
        def final_forward(self, hidden_states, old_impl, **kw_args):
            calls.append(self.training)
            return old_impl(hidden_states, **kw_args) + (torch.nan if self.training and sum(calls) == 2 else 0)

    model, calls = MAE(VISION | DECODER), []
    model.add_mixin("decoder.spoil", Spoil())
    sat.train(
        {key: RUN[key] for key in RUN if key != "model"} | {"train_data": photos, "save": tmp_path, "save_interval": 1},
        model,
    )
    first, second, third = (
        AutoModel.from_pretrained(tmp_path, specific_iteration=i)[0].state_dict() for i in (1, 2, 3)
    )
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    assert lines(tmp_path)[-1]["skipped"] == 1 and all(tensor.isfinite().all() for tensor in third.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": NEW | {"mask_ratio": 0}}, "sees 16 of 16"),
        ({"model": NEW | {"mask_ratio": 1}}, "sees 0 of 16"),
        ({"model": NEW | {"mask_ratio": 0.95}}, "sees 0 of 16"),
        ({"model": NEW | {"patch_size": 1, "in_channels": 1}}, "no variance"),
        ({"model": NEW | {"in_channels": 4}}, "1 channel or 3"),
        ({"model": VISION | {"model_class": "ViTModel"}}, "ViTModel is none"),
        ({"mask_ratio": 0.5}, r"model\.mask_ratio=0\.5"),
        ({"base_lr": 1e-3}, "lr and base_lr"),
        ({"crop_area": [1, 0.2]}, "rising"),
        ({"task": "classify"}, "MAE is none"),
        ({"task": "classify", "label_column": "y"}, "no meaning for images"),
    ],
)
def test_what_cannot_train_is_refused(changes, message, photos):
    with pytest.raises(ConfigError, match=message):
        sat.train(RUN | {"train_data": photos} | changes)


def test_the_papers_configs_scale_the_rate_and_have_its_sizes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "64")
    for name, millions in (("base", 111.9), ("large", 329.5)):
        config = read_config(ROOT / f"examples/configs/mae-vit-{name}.yaml")
        with torch.device("meta"):
            model = MAE({key: value for key, value in config.model.items() if key != "model_class"})
        assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions
        assert config.lr == pytest.approx(1.5e-4 * 4096 / 256)
    path = ROOT / "examples/configs/mae-vit-base.yaml"
    assert read_config(path, ["model_parallel_size=4", "gradient_accumulation_steps=2"]).lr == pytest.approx(1.2e-3)
    changed = read_config(path, ["lr=0.5", "train_iters=3", "warmup_steps=1"])
    assert (changed.lr, changed.epochs, changed.warmup_epochs) == (0.5, None, None)


def test_the_small_config_runs_without_data(tmp_path):
    assert main(["train", str(ROOT / "examples/configs/mae-small.yaml"), "train_iters=2", f"save={tmp_path}"]) == 0
    assert (tmp_path / "reconstructions/step_000002.png").is_file()


@pytest.mark.parametrize("kind", ["ViTMAEModel", "ViTForImageClassification"])
def test_an_encoder_alone_gets_a_new_decoder_and_says_so(kind, pretrained, photos, tmp_path, capsys):
    theirs = randomize(getattr(transformers, kind).from_pretrained(pretrained), 5)
    if kind != "ViTMAEModel":
        theirs.config.__class__ = transformers.ViTConfig
    theirs.save_pretrained(tmp_path / "encoder")
    ImageProcessor.for_size(16).save_pretrained(tmp_path / "encoder")
    capsys.readouterr()
    settings = {"model": {"name": tmp_path / "encoder"} | DECODER, "lr": 0, "save": tmp_path / "run"}
    model = sat.train(RUN | settings | {"train_data": photos})
    unused = "" if kind == "ViTMAEModel" else " Not loaded: mixins.cls."
    assert f"encoder.{unused} New: decoder." in capsys.readouterr().err
    image, noise = torch.randn(2, 3, 16, 16), {"noise": torch.arange(16.0).expand(2, -1)}
    expected = theirs(image, **noise)[0] if kind == "ViTMAEModel" else theirs.vit(image)[0]
    visible = {"visible": torch.arange(4).expand(2, -1)} if kind == "ViTMAEModel" else {}
    close(model.encoder(image, **visible)[0], expected, 1e-4)
    assert main(["reconstruct", str(tmp_path / "encoder"), photos, "-o", str(tmp_path / "none.png")]) == 1
    assert "no decoder" in capsys.readouterr().err and not (tmp_path / "none.png").exists()


def test_a_checkpoint_that_lacks_some_of_its_decoder_is_refused(pretrained, photos):
    with pytest.raises(CheckpointError, match=r"decoder\.transformer\.layers\.1"):
        sat.train(RUN | {"model": {"name": pretrained, "dec_num_layers": 2}, "train_data": photos})


def test_a_checkpoint_trains_at_another_size(pretrained, photos, tmp_path):
    sat.train(RUN | {"model": {"name": pretrained, "image_size": 24}, "train_data": photos, "lr": 0, "save": tmp_path})
    model, before = (AutoModel.from_pretrained(folder)[0] for folder in (tmp_path, pretrained))
    image, noise = model.image_processor(f"{photos}/red/0.png")["image"], torch.rand(1, 36)
    assert image.shape == (1, 3, 24, 24) and model.config.image_size == (24, 24)
    close(model(image, noise=noise)[0], before(image, noise=noise)[0])


@pytest.mark.parametrize("normalised", [False, True])
def test_the_exact_target_gives_the_image_back(normalised):
    model, image = MAE(VISION | DECODER | {"norm_pix_loss": normalised}), torch.randn(2, 3, 16, 24)
    image[0] = 2.0
    close(model.pixels(model.targets(image), image), image, 1e-4)
    assert not model.patch_errors(model.targets(image), image).any()


def test_the_grid_shows_the_original_the_masked_image_and_the_prediction(pretrained, photos):
    model = AutoModel.from_pretrained(pretrained, overwrite_args={"norm_pix_loss": False})[0].train()
    picture = np.asarray(reconstruct(model, [f"{photos}/red/0.png", f"{photos}/blue/1.png"], seed=3))
    image = model.image_processor(f"{photos}/blue/1.png")["image"]
    theirs = transformers.ViTMAEForPreTraining.from_pretrained(pretrained)
    output = theirs(image, noise=mask_noise([(3, 1)], 16).float())
    hidden = output.mask.view(4, 4).repeat_interleave(4, 0).repeat_interleave(4, 1).bool()
    for place, filling in enumerate([image, 0 * image, theirs.unpatchify(output.logits)]):
        expected = np.asarray(model.image_processor.to_images(torch.where(hidden, filling, image))[0], int)
        assert abs(picture[150:278:8, 4 + 132 * place :][:, :128:8] - expected).max() <= 1
    assert model.training


def test_the_command_states_its_use_of_true_statistics_and_replaces_nothing_unasked(
    pretrained, photos, tmp_path, capsys
):
    command = ["reconstruct", str(pretrained), photos, f"{photos}/red/0.png", "--limit=3", f"--out={tmp_path}/a/b.png"]
    assert main(command) == 0
    out, errors = capsys.readouterr()
    assert "3 of 21 images" in out and "true mean and variance" in errors
    before = tree(tmp_path)
    assert main([*command, "--seed=1"]) == 1 and "--overwrite" in capsys.readouterr().err and tree(tmp_path) == before
    assert main([*command, "--overwrite", "--mask-ratio=1"]) == 1 and tree(tmp_path) == before
    assert main([*command, "--overwrite", "--mask-ratio=0.5"]) == 0 and tree(tmp_path).keys() == before.keys()
    assert tree(tmp_path) != before


@pytest.mark.parametrize(
    "way",
    [{}, {"probe": True}, {"mixins": {"lora": {"class": "LoraMixin"}}, "train_only": "lora"}],
    ids=["whole", "probe", "lora"],
)
@pytest.mark.quick_cases(1)
def test_the_encoder_becomes_a_classifier_and_goes_to_transformers(way, pretrained, photos, tmp_path, capsys):
    settings = {"task": "classify", "model": pretrained, "train_data": photos, "valid_data": photos, "train_iters": 60}
    sat.train(RUN | settings | way | {"eval_interval": 60, "lr": 3e-2 if way else 3e-3, "save": tmp_path / "run"})
    report = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("Loaded"))
    assert "Not loaded: decoder." in report and "mixins.cls" in report.partition("New")[2]
    assert ("New: lora, " in report) == ("mixins" in way)
    model, source = (AutoModel.from_pretrained(folder)[0] for folder in (tmp_path / "run", pretrained))
    assert lines(tmp_path / "run")[-1]["val_accuracy"] == pytest.approx(evaluate(model, photos).accuracy) == 1
    kept = model.transformer.layers[1].mlp.dense_4h_to_h.weight
    assert torch.equal(kept, source.encoder.transformer.layers[1].mlp.dense_4h_to_h.weight) == bool(way)
    assert "mask_ratio" not in json.loads((tmp_path / "run/model_config.json").read_text())
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "hf"), *["--merge-lora"] * ("mixins" in way)]) == 0
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "hf")
    pixels = transformers.ViTImageProcessorPil.from_pretrained(tmp_path / "hf")(
        Image.open(f"{photos}/red/0.png"), return_tensors="pt"
    )
    close(theirs(**pixels).logits, model(**model.image_processor(f"{photos}/red/0.png"))[0], 1e-4)
    assert theirs.config.id2label == {0: "blue", 1: "red"}


def test_a_run_and_its_encoder_alone_go_to_transformers(photos, tmp_path):
    model = sat.train(RUN | {"train_data": photos, "save": tmp_path / "run"})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "mae")]) == 0
    model.encoder.save_pretrained(tmp_path / "vit", "hf")
    image, noise = torch.randn(2, 3, 16, 16), torch.rand(2, 16)
    theirs = transformers.ViTMAEForPreTraining.from_pretrained(tmp_path / "mae")
    close(theirs(image, noise=noise).loss, model.loss(image, noise=noise))
    close(transformers.AutoModel.from_pretrained(tmp_path / "vit")(image)[0], model.encoder(image)[0])


CLASSIFY = RUN | {"task": "classify", "train_iters": 1, "lr": 0}


def classifier(folder, names, cls=ViTModel, **settings):
    model = randomize(cls(VISION | {"num_classes": len(names), "label_names": names} | settings))
    model.image_processor = ImageProcessor.for_size(16)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("theirs", "settings", "given", "ours", "is_kept"),
    [
        (("cat", "dog"), {}, None, ("blue", "red"), False),
        (("Red", "Blue"), {}, None, ("Red", "Blue"), True),
        (("red", "blue"), {}, ["blue", "red"], ("blue", "red"), False),
        (("blue", "red"), {"cls": DeiTModel, "task_head": "distilled"}, None, ("blue", "red"), True),
        (("blue", "red"), {"problem_type": "multi_label_classification"}, None, ("blue", "red"), True),
    ],
)
def test_a_head_is_kept_only_for_its_own_classes(theirs, settings, given, ours, is_kept, photos, tmp_path, capsys):
    before, image = classifier(tmp_path, theirs, **settings).eval(), torch.randn(2, 3, 16, 16)
    model = sat.train(CLASSIFY | {"model": tmp_path, "train_data": photos, "label_names": given})
    assert ("New:" not in capsys.readouterr().err) == torch.equal(model(image)[0], before(image)[0]) == is_kept
    assert model.config.label_names == ours and evaluate(model, photos).samples == 20


def test_a_model_with_two_classes_of_one_name_reads_numbered_folders(photos, tmp_path):
    model = classifier(tmp_path / "model", ("crane", "crane"))  # as in ImageNet: the bird and the machine
    for number, name in enumerate(("blue", "red")):
        shutil.copytree(f"{photos}/{name}", tmp_path / f"data/{number}")
    trained = sat.train(CLASSIFY | {"model": tmp_path / "model", "train_data": tmp_path / "data"})
    assert evaluate(trained, tmp_path / "data").correct == evaluate(model, photos, label_names=["blue", "red"]).correct


def test_a_limit_takes_generated_images_of_every_class(tmp_path):
    model = classifier(tmp_path, ("circle", "diamond", "square", "triangle"))
    model.mixins["cls"].classifier.weight.data.zero_()
    assert evaluate(model, "generated-images:32", limit=8).accuracy == 0.25


@pytest.mark.parametrize(
    ("task", "model", "changes", "message"),
    [
        ("classify", {"mask_ratio": 0.5}, {}, "mask_ratio has no effect"),
        ("classify", {"num_classes": 7}, {}, "num_classes is 7"),
        ("classify", {"task_head": "none"}, {}, "task_head is 'none'"),
        ("classify", {"label_names": ["a", "b"]}, {}, "beside model"),
        ("classify", {}, {"train_data": "no-such-photos", "flip": False}, "no-such-photos: there is no such"),
        ("classify", {}, {"train_data": __file__}, "holds no image"),
        ("classify", {}, {"seq_length": 8}, "seq_length has no meaning"),
        ("mae", {}, {"tokenizer_type": "absent"}, "tokenizer has no meaning"),
        ("mae", {}, {"augment": False, "crop_area": [0.5, 1]}, "crop_area has no effect"),
    ],
)
def test_no_setting_is_ignored_and_no_path_is_taken_for_text(task, model, changes, message, pretrained, photos):
    with pytest.raises((ConfigError, DataError), match=message):
        sat.train(RUN | {"task": task, "model": {"name": pretrained} | model, "train_data": photos} | changes)


def test_what_a_vit_cannot_bring_to_an_mae_is_refused(photos, tmp_path):
    model, settings = classifier(tmp_path / "vit", ("a", "b")), RUN | {"train_data": photos}
    vit = {"name": tmp_path / "vit"} | DECODER
    with pytest.raises(ConfigError, match="num_classes has no effect"):
        sat.train(settings | {"model": vit | {"num_classes": 5}})
    lora = {"model": vit, "mixins": {"lora": {"class": "LoraMixin"}}}
    with pytest.raises(ConfigError, match="decoder is new"):
        sat.train(settings | lora | {"train_only": "lora"})
    sat.train(settings | lora | {"train_only": ["lora", "decoder"], "train_iters": 1})
    model.add_mixin("lora", LoraMixin())
    model.save_pretrained(tmp_path / "lora")
    with pytest.raises(ConfigError, match="--merge-lora"):
        sat.train(settings | {"model": {"name": tmp_path / "lora"} | DECODER})


def test_an_encoder_keeps_its_preprocessing_and_a_guess_at_it_is_stated(pretrained, photos, tmp_path):
    AutoModel.from_pretrained(pretrained)[0].encoder.save_pretrained(tmp_path, "hf")
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.warns(match="ImageNet's"):
        sat.train(CLASSIFY | {"model": tmp_path, "train_data": photos})


def test_an_oblong_crop_is_the_same_in_training_after_resuming_and_in_use(photos, tmp_path):
    model = MAE(VISION | DECODER)
    sizes = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
    model.image_processor = ImageProcessor({"image_processor_type": "DeiTImageProcessor"} | sizes)
    model.save_pretrained(tmp_path / "model")
    settings = {"model": {"name": tmp_path / "model", "image_size": [16, 24]}, "train_data": photos, "augment": False}
    for steps in (1, 2):
        processor = sat.train(RUN | settings | {"train_iters": steps, "save": tmp_path / "run"}).image_processor
    sample = image_samples(photos, processor=processor, size=(16, 24))[0]
    assert torch.equal(processor.normalize(sample["pixels"][None]), processor(sample["name"])["image"])


def test_a_prediction_of_nan_is_not_drawn_as_grey(pretrained, photos):
    model = AutoModel.from_pretrained(pretrained)[0]
    model.decoder.mixins["mask_forward"].decoder_pred.bias.data.fill_(torch.nan)
    with pytest.raises(InputError, match="NaN"):
        reconstruct(model, f"{photos}/red/0.png")


def test_an_encoder_takes_the_default_number_of_classes(pretrained, photos):
    names = ["blue", "red", *map(str, range(ViTModel.config_class.num_classes - 2))]  # that of ImageNet-21k
    model = sat.train(CLASSIFY | {"model": pretrained, "train_data": photos, "label_names": names})
    assert model.config.num_classes == len(names)


def test_a_probe_is_logistic_regression_on_standardised_features(pretrained, photos, tmp_path, monkeypatch):
    settings = {"task": "classify", "model": pretrained, "train_data": photos, "probe": True, "augment": False}
    settings |= {
        "batch_size": 20,
        "lr_decay_style": "constant",
        "weight_decay": 0,
        "clip_grad": 0,
        "valid_data": photos,
    }
    start = sat.train(RUN | settings | {"lr": 0})
    plain = sat.train(RUN | settings | {"lr": 0, "probe": False})
    image = start.image_processor(sorted(Path(photos).glob("*/*")))["image"]
    close(start(image)[0], plain(image)[0], 1e-4)  # standardising changes no output
    counts, encode = [], ProbeTask._encode
    monkeypatch.setattr(ProbeTask, "_encode", lambda *call: counts.append(len(call[2])) or encode(*call))
    for stop in (2, None):
        model = sat.train(RUN | settings | {"save": tmp_path, "exit_interval": stop})
    features = AutoModel.from_pretrained(pretrained)[0].encoder(image)[0][:, 0].detach()
    features, head = (
        (features - features.mean(0)) / (features.var(0, correction=0) + 1e-6).sqrt(),
        start.mixins["cls"].classifier,
    )
    optimizer = torch.optim.Adam(head.parameters(), 1e-2, eps=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(features), torch.arange(20) // 10).backward()
        optimizer.step()
    close(model(image)[0], head(features), 1e-3)
    assert counts == [20, 20]
