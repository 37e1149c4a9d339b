"""Image preprocessing against transformers' Pillow-based processors, and files as cameras and the web leave them."""

import json
import struct
import zlib

import numpy as np
import PIL
import pytest
import torch
from PIL import Image

from sat.errors import CheckpointError, ConfigError, DownloadError, InputError, ModelNotFoundError
from sat.images import ImageProcessor, load_image
from sat.resources import locate
from support import SHARED, python

FILE = "preprocessor_config.json"
VIT, DEIT, CLIP = ({"image_processor_type": f"{name}ImageProcessor"} for name in ("ViT", "DeiT", "CLIP"))


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


PICTURES = [noise(301, 97), noise(50, 173), noise(224, 224), noise(1, 3)]


def folder_with(folder, settings, model_type=None):
    folder.mkdir(exist_ok=True)
    (folder / FILE).write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def oracle(folder):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil")


def agree(ours, theirs, images=PICTURES, **options):
    expected = theirs(images, return_tensors="pt", **options)["pixel_values"].float()
    torch.testing.assert_close(ours["image"], expected, atol=1e-6, rtol=0)


def shared(name):
    if not (SHARED / "data" / name).is_dir():
        pytest.skip(f"needs the photographs in {SHARED / 'data' / name}")
    return SHARED / "data" / name


@pytest.mark.parametrize(
    ("settings", "model_type"),
    [
        *(({}, name) for name in ("vit", "vit_mae", "deit", "clip")),
        (VIT | {"size": {"height": 30, "width": 41}, "resample": 0, "image_mean": 0.2, "image_std": 0.3}, None),
        (VIT | {"size": [20, 30], "do_normalize": False, "rescale_factor": 0.01, "do_pad": False}, None),
        (VIT | {"size": 32, "do_rescale": False, "do_normalize": False, "do_reduce_labels": None}, None),
        ({"feature_extractor_type": "ViTFeatureExtractor", "size": 32, "resample": 1}, "deit"),
        ({"feature_extractor_type": "DeiTFeatureExtractor", "size": 37, "crop_size": 32}, None),
        (DEIT | {"do_resize": False, "crop_size": {"height": 100, "width": 61}}, None),
        (DEIT | {"size": 32, "do_center_crop": False}, None),
        ({"feature_extractor_type": "CLIPFeatureExtractor", "size": 33, "crop_size": 32}, None),
        ({"image_processor_type": "CLIPImageProcessorFast", "size": {"shortest_edge": 21}, "crop_size": 32}, None),
    ],
)
def test_settings_count_as_in_transformers_before_and_after_saving(settings, model_type, tmp_path):
    folder = folder_with(tmp_path / "in", settings, model_type)
    processor = ImageProcessor.from_folder(folder)
    agree(processor(PICTURES), oracle(folder))
    processor.save_pretrained(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [FILE]
    agree(ImageProcessor.from_folder(tmp_path / "out")(PICTURES), oracle(folder))
    agree(processor(PICTURES), oracle(tmp_path / "out"))


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/vit-mae-base"])
def test_published_settings_on_photographs(name):
    paths = sorted(shared("images").glob("val/*/*"))[::5]
    try:
        folder = locate(name, weights=False)
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs the settings of {name} from the Hugging Face hub: {error}")
    agree(ImageProcessor.from_folder(folder)(paths), oracle(folder), [Image.open(p).convert("RGB") for p in paths])


@pytest.mark.parametrize(
    ("settings", "size", "options"),
    [
        (VIT, (32, 48), {"size": {"height": 32, "width": 48}}),
        (DEIT, 56, {"size": 64, "crop_size": 56}),
        (CLIP, 48, {"size": {"shortest_edge": 48}, "crop_size": 48}),
    ],
)
def test_another_size_keeps_the_share_of_the_picture(settings, size, options, tmp_path):
    agree(ImageProcessor(settings)(PICTURES, size=size), oracle(folder_with(tmp_path, settings)), **options)


def test_an_oblong_size_is_filled_with_the_picture():
    processor, white = ImageProcessor(CLIP), [Image.new("RGB", shape, "white") for shape in ((97, 31), (31, 97))]
    for image in processor.to_images(processor(white, size=(20, 50))["image"]):
        assert image.size == (50, 20) and np.asarray(image).min() == 255


def test_to_images_undoes_the_normalisation_and_clips():
    processor = ImageProcessor(CLIP)
    batch = processor(PICTURES[2])["image"].requires_grad_()
    assert [image.tobytes() for image in processor.to_images(batch)] == [PICTURES[2].tobytes()]
    assert processor.to_images(torch.full((3, 1, 1), 99, dtype=torch.bfloat16))[0].getpixel((0, 0)) == (255, 255, 255)


def test_one_mean_gives_one_channel(tmp_path):
    settings, grey = VIT | {"image_mean": [0.4], "image_std": [0.2]}, PICTURES[2].convert("L")
    processor = ImageProcessor(settings)
    agree(processor(grey), oracle(folder_with(tmp_path, settings)), [grey])
    assert processor.to_images(processor(grey)["image"])[0].tobytes() == grey.tobytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "ConvNextImageProcessor"}, "class ConvNextImageProcessor is not implemented"),
        (VIT | {"do_pad": True}, "option do_pad=True is not implemented"),
        ({"crop_pct": 0.9}, "option crop_pct"),
        ({"do_normalise": False}, "Did you mean 'do_normalize'"),
        (CLIP | {"size": {"shortest_edge": 8, "longest_edge": 9}}, "size is .*longest_edge"),
        (VIT | {"do_center_crop": True}, "crop_size is None"),
        (VIT | {"do_resize": "false"}, "true or false"),
        (VIT | {"resample": 9}, "resample is 9"),
        (VIT | {"image_std": 0}, "image_std is 0"),
        (VIT | {"image_mean": [1, 2]}, "one for each channel"),
    ],
)
def test_what_is_not_implemented_loads_and_saves_but_is_refused_on_use(settings, message, tmp_path):
    processor = ImageProcessor.from_folder(folder_with(tmp_path, settings, "vit"))
    processor.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / FILE).read_bytes() == (tmp_path / FILE).read_bytes()
    with pytest.raises(ConfigError, match=f"{FILE}: .*{message}"):
        processor(PICTURES)


def test_the_class_is_never_guessed(tmp_path):
    assert ImageProcessor.from_folder(tmp_path) is None
    (tmp_path / FILE).write_text('{\n"size": 8\n}\n', "utf-8-sig", newline="\r\n")
    with pytest.raises(ConfigError, match="names a class"):
        ImageProcessor.from_folder(tmp_path)(PICTURES)
    (tmp_path / "model_config.json").write_text(json.dumps({"model_class": "ViTModel"}))
    assert ImageProcessor.from_folder(tmp_path)(PICTURES)["image"].shape == (4, 3, 8, 8)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("L", (4, 4), 77), {"format": "PNG"}, (77, 77, 77)),
        (Image.new("1", (4, 4), 1), {"format": "BMP"}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), {"format": "JPEG", "quality": 100}, (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 51)), {"format": "PNG"}, (204, 204, 255)),
        (Image.new("LA", (4, 4), (0, 0)), {"format": "PNG"}, (255, 255, 255)),
        (palette(), {"format": "GIF"}, (10, 20, 30)),
        (palette(), {"format": "PNG", "transparency": 1}, (255, 255, 255)),
        *((Image.new("I;16", (4, 4), 257 * 100), {"format": name}, (100,) * 3) for name in ("PNG", "TIFF", "PPM")),
        (Image.new("I;16", (4, 4), 5), {"format": "PNG", "transparency": 5}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 257 * 5), {"format": "PNG", "transparency": 5}, (5, 5, 5)),
    ],
)
def test_every_mode_becomes_rgb_whatever_the_file_is_called(image, options, colour, tmp_path):
    if image.mode == "I;16" and options["format"] != "TIFF" and PIL.__version__.startswith("10."):
        image = image.convert("I")  # the mode that Pillow 10 writes as 16 bits
    image.save(tmp_path / "picture.jpg", **options)
    assert load_image(tmp_path / "picture.jpg").getpixel((1, 1)) == colour


@pytest.mark.parametrize("name", ["turned.png", "turned.tiff"])
def test_a_turned_photograph_is_set_upright_once(name, tmp_path):
    exif, processor = Image.Exif(), ImageProcessor(VIT)
    exif[0x0112] = 6
    PICTURES[0].transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as opened:
        batch = processor([PICTURES[0], str(tmp_path / name), opened, load_image(tmp_path / name)])["image"]
    assert torch.equal(batch, batch[:1].expand_as(batch))


def test_odd_photographs():
    images = {path.stem: np.asarray(load_image(path), dtype=float) for path in shared("images_odd").glob("odd/*")}
    assert np.abs(images["exif_orientation_6"] - images["exif_upright_reference"]).mean() < 5
    assert all(images[name].shape[2] == 3 and images[name].std() > 20 for name in ("cmyk", "greyscale", "png_named"))


def with_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda png: b"", "is empty"),
        (lambda png: b"<html>", "is not an image"),
        (lambda png: png[:500], "is damaged or cut short"),
        *((lambda png, side=side: with_size(png, side), "is.* over the limit of 80,000,000") for side in (9000, 90000)),
    ],
)
def test_bad_files_are_named(damage, message, tmp_path):
    path = tmp_path / "bad.png"
    PICTURES[0].save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"bad.png {message}"):
        ImageProcessor(VIT)([PICTURES[0], path])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p("nowhere.png"), "nowhere.png does not exist"),
        (lambda p: p("."), "is a folder"),
        (lambda p: p([]), "empty"),
        (lambda p: p([PICTURES[0], torch.ones(3, 4, 4)]), "Image 1 is of type Tensor"),
        (lambda p: p(Image.new("F", (2, 2))), "32-bit"),
        (lambda p: p(Image.new("L", (1, 9000))), "would become 224 x 2016000"),
        (lambda p: p(PICTURES, size=(8, 0)), "size is"),
        (lambda p: p(PICTURES), "Image 1 comes out with.*Pass size="),
        (lambda p: p.to_images(torch.ones(2, 8, 8, 3)), r"\[batch, 3, height, width\]"),
        (lambda p: p.to_images(torch.full((3, 1, 1), torch.nan)), "NaN"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(InputError, match=message):
        call(ImageProcessor(CLIP | {"do_center_crop": False}))


def test_pillow_and_jinja_are_imported_only_when_used():
    result = python("-c", "import sys; sys.modules.update(PIL=None, jinja2=None); import sat.images, sat.tokenization")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_transformers_reads_a_new_models_processor(channels, mode, tmp_path):
    processor = ImageProcessor.for_size((24, 40), channels)
    processor.save_pretrained(tmp_path)
    pictures = [picture.convert(mode) for picture in PICTURES[:3]]
    assert processor.channels == channels and processor(pictures)["image"].shape == (3, channels, 24, 40)
    agree(processor(pictures), oracle(tmp_path), pictures)


@pytest.mark.parametrize("size", [(48, 48), (32, 64)])
@pytest.mark.parametrize("family", ["vit", "deit", "clip"])
def test_a_resized_processor_saves_its_new_size(family, size, tmp_path):
    processor = ImageProcessor.from_folder(folder_with(tmp_path / "old", {"resample": 3}, family))
    processor.resized(size).save_pretrained(tmp_path / "new")
    batch = ImageProcessor.from_folder(tmp_path / "new")(PICTURES[:3])
    assert batch["image"].shape == (3, 3, *size) and processor(PICTURES[0])["image"].shape == (1, 3, 224, 224)
    agree(batch, oracle(tmp_path / "new"), PICTURES[:3])
    if (family, size) != ("clip", (32, 64)):  # no one shorter edge suits an oblong crop of every image
        assert torch.equal(batch["image"], processor(PICTURES[:3], size=size)["image"])


def test_normalize_takes_only_a_batch_of_bytes_and_keeps_its_device():
    processor, pixels = ImageProcessor(CLIP), torch.tensor(np.asarray(PICTURES[2])).permute(2, 0, 1)[None]
    assert torch.equal(processor.normalize(pixels), processor(PICTURES[2])["image"])
    assert processor.normalize(pixels.to("meta")).device.type == "meta"
    for wrong in (pixels.float(), pixels[0], pixels[:, :1], pixels.numpy()):
        with pytest.raises(InputError, match=r"uint8 \[batch, 3"):
            processor.normalize(wrong)


class TestSettingsInsideProcessorConfig:
    """Where transformers 5 saves them for CLIP."""

    NESTED = CLIP | {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}

    def folder(self, path, nested=NESTED):
        path.mkdir(exist_ok=True)
        content = {"processor_class": "CLIPProcessor", "patch_size": 14, "image_processor": nested}
        (path / "processor_config.json").write_text(json.dumps(content))
        return path

    @pytest.mark.parametrize("beside_an_older_file", [False, True])
    def test_they_are_read_and_saved(self, beside_an_older_file, tmp_path):
        if beside_an_older_file:
            folder_with(tmp_path / "in", CLIP)
        ours = ImageProcessor.from_folder(self.folder(tmp_path / "in"))
        agree(ours(PICTURES), oracle(tmp_path / "in"))
        for name, processor in {"same": ours, "resized": ours.resized(16)}.items():
            processor.save_pretrained(tmp_path / name)
            agree(processor(PICTURES), oracle(tmp_path / name))
            assert json.loads((tmp_path / name / "processor_config.json").read_text())["patch_size"] == 14

    def test_a_save_replaces_them_and_keeps_the_rest(self, tmp_path):
        ours = ImageProcessor.for_size(24)
        ours.save_pretrained(self.folder(tmp_path))
        agree(ours(PICTURES), oracle(tmp_path))
        assert torch.equal(ImageProcessor.from_folder(tmp_path)(PICTURES)["image"], ours(PICTURES)["image"])
        assert json.loads((tmp_path / "processor_config.json").read_text())["patch_size"] == 14

    def test_a_file_without_them_leaves_the_older_file_in_force(self, tmp_path):
        (folder_with(tmp_path, DEIT) / "processor_config.json").write_text('{"processor_class": "CLIPProcessor"}')
        agree(ImageProcessor.from_folder(tmp_path)(PICTURES), oracle(tmp_path))

    def test_faults_name_the_file(self, tmp_path):
        with pytest.raises(ConfigError, match=r"processor_config\.json, image_processor: the option do_pad"):
            ImageProcessor.from_folder(self.folder(tmp_path, CLIP | {"do_pad": True}))(PICTURES)
        with pytest.raises(CheckpointError, match=r"processor_config\.json: image_processor should be"):
            ImageProcessor.from_folder(self.folder(tmp_path, "CLIP"))
