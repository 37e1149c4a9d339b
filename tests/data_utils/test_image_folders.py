"""Folders of images as people keep them, against Pillow by hand."""

import math
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from sat.data_utils import Stream, holds_images, image_samples, read_image_classes
from sat.data_utils.images import random_box
from sat.errors import ConfigError, DataError, SatWarning
from sat.images import ImageProcessor
from support import SHARED

SIZE = (12, 16)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs links, pipes and names of any bytes")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names, form="PNG"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(list(os.fsencode(Path(name).name))).integers(0, 256, (30, 40, 3), np.uint8)
        Image.fromarray(values).save(name, form)


def pets(root="pets", each=5):
    put(*(f"{root}/{label}/{n}.png" for label in ("cat", "dog", "eel") for n in range(each)))
    return root


def opened(source, **options):
    return image_samples(source, **{"processor": ImageProcessor.for_size(SIZE), "size": SIZE} | options)


def names(samples):
    return [Path(sample["name"]).as_posix() for sample in samples]


def by_hand(image):
    return torch.tensor(np.atleast_3d(image.resize(SIZE[::-1], Image.Resampling.BICUBIC))).permute(2, 0, 1)


@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_a_sample_is_the_resized_file_with_the_class_of_its_folder(channels, mode):
    put("pets/Dog/b.png", "pets/cat/deep/er/a.png")
    assert read_image_classes(["pets"]) == ("cat", "Dog")
    options = {"processor": ImageProcessor.for_size(SIZE, channels), "label_names": ["cat", "dog"]}
    samples = opened("pets", **options)
    assert names(samples) == ["pets/Dog/b.png", "pets/cat/deep/er/a.png"]
    assert [sample["labels"] for sample in samples] == [1, 0]
    assert torch.equal(samples[-1]["pixels"], by_hand(Image.open("pets/cat/deep/er/a.png").convert(mode)))
    assert samples[0]["problem"] is None and "labels" not in opened("pets")[0]
    assert opened("pets", augment=True, **options)[0]["pixels"].shape == (channels, *SIZE)


@pytest.mark.parametrize("family", ["ViT", "DeiT", "CLIP"])
def test_without_augmentation_the_pixels_are_the_processors(family):
    processor = ImageProcessor({"image_processor_type": f"{family}ImageProcessor"})
    sample = opened(pets(each=1), processor=processor).sample(1, 3)
    assert torch.equal(processor.normalize(sample["pixels"][None]), processor(sample["name"], size=SIZE)["image"])


def test_a_random_view_is_a_bicubic_crop_and_is_mirrored_half_of_the_time():
    put("one.png")
    image = Image.open("one.png").crop((0, 0, 8, 8))
    image.save("one.png")
    boxes = [(a, b, a + w, b + h) for w in range(1, 9) for h in range(1, 9) for a in range(9 - w) for b in range(9 - h)]
    crops = {by_hand(image.crop(box)).numpy().tobytes() for box in boxes}
    for flip, low, high in [(True, 35, 65), (False, 0, 0)]:
        samples = opened("one.png", augment=True, flip=flip)
        views = [samples.sample(0, epoch)["pixels"].numpy() for epoch in range(100)]
        mirrored = [view for view in views if view.tobytes() not in crops]
        assert low <= len(mirrored) <= high and all(view[:, :, ::-1].tobytes() in crops for view in mirrored)
        assert len({view.tobytes() for view in views}) > 40


def test_boxes_follow_the_recipe_and_fit_any_shape():
    rng = random.Random(0)
    left, top, right, bottom = np.array([random_box(900, 900, (0.2, 0.7), rng) for _ in range(4000)]).T
    area, aspect = (right - left) * (bottom - top) / 900**2, np.log((right - left) / (bottom - top))
    quantiles = np.linspace(0, 1, 5)
    np.testing.assert_allclose(np.quantile(area, quantiles), np.linspace(0.2, 0.7, 5), atol=0.015)
    np.testing.assert_allclose(np.quantile(aspect, quantiles), np.linspace(-1, 1, 5) * math.log(4 / 3), atol=0.015)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 900, 900)
    for width, height, expected in [(1, 1, (1, 1)), (3000, 30, (40, 30)), (1, 500, (1, 1))]:
        left, top, right, bottom = random_box(width, height, (0.2, 1.0), rng)
        assert (right - left, bottom - top) == expected and right <= width and bottom <= height


def test_workers_and_a_pickled_copy_see_the_same_and_global_random_state_is_left_alone():
    stream = Stream(opened(pets(), augment=True, seed=3), seed=0)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    expected = [stream[position] for position in range(30)]
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert len({sample["seed"] for sample in expected}) == 30 and all(0 <= s["seed"] < 2**63 for s in expected)
    loader = DataLoader(pickle.loads(pickle.dumps(stream)), None, sampler=range(29, -1, -1), num_workers=2)
    for ours, theirs in zip(reversed(expected), loader, strict=True):
        assert torch.equal(ours.pop("pixels"), theirs.pop("pixels")) and ours == theirs


def test_shares_divide_each_class_and_change_no_crop():
    whole = {sample["name"]: sample for sample in opened(pets(), augment=True)}
    options = {"augment": True, "label_names": read_image_classes(["pets"])}
    train, held = (opened("pets", share=share, **options) for share in [(0, 0.95), (0.95, 1)])
    assert [sample["labels"] for sample in held] == [0, 1, 2] and sorted(names(train) + names(held)) == names(
        whole.values()
    )
    assert all(torch.equal(s["pixels"], whole[s["name"]]["pixels"]) for s in [*train, *held])
    assert names(opened("pets", share=(0.95, 1), seed=9)) == names(held)


def test_shares_of_a_sorted_flat_folder_and_of_a_folder_for_each_image():
    put(*(f"flat/{label}.{n}.png" for label in ("cat", "dog") for n in range(20)))
    assert {name[5:8] for name in names(opened("flat", share=(0.75, 1)))} == {"cat", "dog"}
    put(*(f"cases/{n}/scan.png" for n in range(10)))
    assert len(opened("cases", share=(0.8, 1))) == 2
    with pytest.raises(DataError, match=r"share .* has 1 image, is empty"):
        opened("cases/0", share=(0.8, 1))


def test_the_fingerprint_follows_names_and_settings_but_not_the_place():
    first = opened(pets()).fingerprint
    shutil.copytree("pets", "else/where", copy_function=shutil.copy)
    Path("else/where/.DS_Store").touch()
    assert opened("else/where", on_bad="skip", flip=False).fingerprint == first
    changes = [{"seed": 1}, {"size": (8, 8)}, {"share": (0, 0.5)}, {"share": (0.5, 1)}, {"augment": True}]
    changes += [{"augment": True, "flip": False}, {"augment": True, "crop_area": (0.5, 1)}]
    changes += [{"label_names": ["cat", "dog", "eel"]}, {"label_names": ["dog", "cat", "eel"]}]
    changes += [{"processor": ImageProcessor.for_size(SIZE, 1)}]
    others = [opened("pets", **change).fingerprint for change in changes]
    os.rename("pets/eel/4.png", "pets/eel/5.png")
    assert len({first, *others, opened("pets").fingerprint}) == len(changes) + 2


def test_misnamed_images_are_found_and_clutter_is_counted():
    kept = ["UPPER.JPG", "a b [1].Jpeg", "bare", "photo.txt", "x.jfif", "y.jpe", "album.jpg/inner.jpg"]
    put(*(f"d/{name}" for name in kept), form="JPEG")
    forms = ["BMP", "GIF", "PNG", "PPM", "TIFF", "WEBP"]
    for form in forms:
        put(f"d/more/{form}", form=form)
    folders = ["__MACOSX", "@eaDir", ".ipynb_checkpoints", "$RECYCLE.BIN"]
    put("d/._x.jpg", *(f"d/{folder}/a.png" for folder in folders))
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "README.md", "labels.csv", "png"):
        Path("d", name).write_text("BMW,P1 and others")
    os.mkdir("d/empty")
    samples = opened("d")
    assert names(samples) == [f"d/{name}" for name in kept] + [f"d/more/{form}" for form in forms]
    assert "13 images" in samples.describe() and "12 ignored ($RECYCLE.BIN, " in samples.describe()


def test_globs_match_as_pythons_do_also_below_brackets():
    put("a [x]/top.png", "a [x]/cat/1.png", "a [x]/cat/2.jpg", "a [x]/cat/deep/3.png", "a [x]/dog/1.png")
    for pattern in ("*.png", "*/*.png", "**/*.png", "c?t/[12].*", "**/deep/*", "cat/**/*.*"):
        assert sorted(names(opened(f"a [x]/{pattern}"))) == sorted(p.as_posix() for p in Path("a [x]").glob(pattern))
    assert len(opened("a [x]")) == 5 and len(opened("a [x]/c*")) == 3
    assert read_image_classes(["a [x]/*/*.png"]) == ("cat", "dog")


@linux_only
def test_links_are_followed_but_not_back_up():
    put("data/train/cat/1.png", "data/val/cat/2.png", "far/3.png")
    for link, target in [("dog", "far"), ("cat/self", "data/train"), ("cat/up", "data"), ("cat/4.png", "far/3.png")]:
        os.symlink(os.path.abspath(target), f"data/train/{link}")
    os.symlink(os.path.abspath("data/train"), "far/back")
    os.mkfifo("data/train/cat/pipe.png")
    expected = ["data/train/cat/1.png", "data/train/cat/4.png", "data/train/dog/3.png"]
    assert names(opened("data/train")) == names(opened("data/train/**/*.png")) == expected
    os.symlink("unmounted", "data/train/eel")
    with pytest.raises(DataError, match="data/train/eel cannot be read"):
        opened("data/train")


@linux_only
def test_names_of_any_bytes_and_either_spelling_of_an_accent():
    put("nfc/\u00e9.png", "nfc/f.png", "nfd/e\u0301.png", "nfd/f.png")
    composed, apart = opened("nfc"), opened("nfd")
    assert composed.fingerprint == apart.fingerprint and [s["seed"] for s in composed] == [s["seed"] for s in apart]
    put("d/caf\udce9/\udcff.png")
    Path("d/caf\udce9/\udcff\n2.png").touch()
    samples = opened("d", on_bad="skip", label_names=read_image_classes(["d"]))
    assert os.path.exists(samples[1]["name"]) and samples[1]["problem"] is None
    assert b"\n" not in (samples[0]["problem"] + samples.describe()).encode()


def test_a_bad_image_is_named_and_skipped_or_fatal(monkeypatch):
    monkeypatch.setattr("sat.images.loading.MAX_PIXELS", 2000)
    put("d/good.png")
    Path("d/cut.png").write_bytes(Path("d/good.png").read_bytes()[:900])
    Path("d/empty.jpg").touch()
    Image.new("1", (50, 50)).save("d/enormous.png")
    for index, message in enumerate(["cut.png is damaged", "empty.jpg is empty", "enormous.png is 50 x 50, over"]):
        sample = opened("d", on_bad="skip", augment=True)[index]
        assert message in sample["problem"] and torch.equal(sample["pixels"], torch.zeros(3, *SIZE, dtype=torch.uint8))
        with pytest.raises(DataError, match=f"{message}.*bad_images: skip"):
            opened("d")[index]
    os.remove("d/good.png")
    with pytest.raises(DataError, match=r"none of the 3 images .*cut\.png is damaged"):
        opened("d", on_bad="skip")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.png"], "has no class folders"),
        (["cat/1.png", "stray.png"], r"1 image beside its class folders, such as d.stray\.png"),
        (["train/cat/1.png", "test/cat/1.png", "extra/1.png"], r"Name one of them, such as d.train\."),
        (["Val/cat/1.png"], "Name one of them"),
    ],
)
def test_layouts_without_classes_are_refused(files, message):
    put(*(f"d/{name}" for name in files))
    for read in (lambda: read_image_classes(["d"]), lambda: opened("d", label_names=["cat", "dog"])):
        with pytest.raises(DataError, match=message):
            read()
    assert len(opened("d")) == len(files)


def test_classes_over_several_sources():
    put("a/10/x.png", "a/9/x.png", "b/02/x.png", "c/train/x.png", "c/car/x.png")
    assert read_image_classes(["a", "b"]) == ("02", "9", "10") and read_image_classes("c") == ("car", "train")
    assert [sample["labels"] for sample in opened("a", label_names=["02", "9", "10"])] == [2, 1]
    with pytest.raises(DataError, match="c, folder car: the label 'car' is none of the classes: cat, train"):
        opened("c", label_names=["cat", "train"])


def test_holds_images_and_sources_that_do_not():
    Path(pets(each=1), "labels.csv").write_text("text,label\n")
    assert all(map(holds_images, ["pets", Path("pets/cat"), "pets/*/*.png", "pets/cat/0.png", "generated-images:3"]))
    assert not any(map(holds_images, ["pets/labels.csv", "pets/*.csv", "pest", "generated", ""]))
    for source, message in [("pest", "Did you mean 'pets'"), ("pets/*.csv", r"holds no image; 1 ignored \(labels")]:
        with pytest.raises(DataError, match=message):
            opened(source)


@pytest.mark.parametrize("wrong", [{"on_bad": "warn"}, {"crop_area": (0, 1)}, {"size": 8}, {"processor": None}])
def test_wrong_settings_are_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        opened("generated", **wrong)


def test_generated_pictures_are_fixed_and_differ():
    classes = read_image_classes(["generated-images"])
    samples = opened("generated-images:8", label_names=classes)
    assert [classes[sample["labels"]] for sample in samples] == ["circle", "diamond", "square", "triangle"] * 2
    assert len({sample["pixels"].numpy().tobytes() for sample in samples}) == 8 and len(opened("generated")) == 512
    assert torch.equal(samples[5]["pixels"], opened("generated", seed=1).sample(5, 2)["pixels"])
    large = opened("generated", size=(224, 224))[5]["pixels"].permute(1, 2, 0).numpy()
    assert (by_hand(Image.fromarray(large)).int() - samples[5]["pixels"]).abs().max() < 8
    with pytest.raises(ConfigError, match="generated-images:N"):
        opened("generated-images:0")


def test_real_odd_files():
    if not (folder := SHARED / "data" / "images_odd").is_dir():
        pytest.skip(f"needs the photographs in {folder}")
    pixels = {Path(sample["name"]).stem: sample["pixels"] for sample in opened(folder)}
    assert (pixels["exif_orientation_6"].float() - pixels["exif_upright_reference"]).abs().mean() < 2
    for name in ("cmyk", "greyscale", "png_named"):
        assert torch.equal(pixels[name], by_hand(Image.open(folder / "odd" / f"{name}.JPEG").convert("RGB")))


def test_class_folders_keep_their_leading_zeros_and_fit_an_older_classifier():
    for name in ("a/007", "a/7", "b/01", "b/02"):
        Path(name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(f"{name}/x.png")
    assert read_image_classes(["a"]) == ("007", "7")
    assert [sample["labels"] for sample in opened("a", label_names=["7", "007"])] == [1, 0]
    with pytest.warns(SatWarning, match="'01' as the class '1'"):
        assert [sample["labels"] for sample in opened("b", label_names=["2", "1"])] == [1, 0]
