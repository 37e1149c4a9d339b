"""The processors of SigLIP, LLaVA, Idefics3 and SmolVLM against transformers', and the forms that an image may have."""

import base64
import io
import json
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from sat.errors import ConfigError, InputError
from sat.images import ImageProcessor, load_image
from sat.images.loading import image_size
from sat.images.tiles import Tiling

TILES = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
PROCESSORS = [
    ("Siglip", {"size": {"height": 20, "width": 24}}),
    ("Llava", {"size": {"shortest_edge": 20}, "crop_size": {"height": 20, "width": 20}}),
    ("Llava", {"size": {"shortest_edge": 20}, "crop_size": {"height": 20, "width": 20}, "do_pad": True}),
    ("Idefics3", TILES),
    ("Idefics3", TILES | {"do_resize": False}),
    ("Idefics3", TILES | {"size": {"longest_edge": 16}}),
    ("Idefics3", TILES | {"size": {"longest_edge": 41}}),
    ("Idefics3", TILES | {"size": {"height": 20, "width": 50}}),
    ("SmolVLM", TILES | {"do_image_splitting": False}),
]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize(("name", "settings"), PROCESSORS)
def test_the_pixels_and_the_grid_are_those_of_transformers(name, settings, tmp_path):
    theirs = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    theirs.save_pretrained(tmp_path)
    ours, has_tiles = ImageProcessor.from_folder(tmp_path), "max_image_size" in settings
    for size in [(30, 30), (61, 20), (19, 45), (9, 7), (100, 13), (33, 32)]:
        expected = theirs(noise(*size), return_tensors="pt", **{"return_row_col_info": True} if has_tiles else {})
        pixels = expected["pixel_values"]
        assert torch.equal(ours(noise(*size))["image"], pixels.reshape(-1, *pixels.shape[-3:]))
        assert ours.grid(size) == ((expected["rows"][0][0], expected["cols"][0][0]) if has_tiles else (0, 0))


@pytest.mark.parametrize(("longest", "side"), [(2048, 512), (1536, 384), (1456, 364), (5000, 512)])
def test_the_grid_is_that_of_transformers_at_the_published_sizes(longest, side):
    theirs = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": longest}, max_image_size={"longest_edge": side}
    )
    draw = random.Random(0)
    for _ in range(200):
        width, height = draw.randint(20, 3000), draw.randint(20, 3000)
        assert (
            Tiling(longest, side, True).grid((width, height)) == theirs.get_number_of_image_patches(height, width)[1:]
        )


def test_a_changed_setting_is_checked_and_saved(tmp_path):
    processor = ImageProcessor({"image_processor_type": "Idefics3ImageProcessor"} | TILES)
    processor.with_settings(do_image_splitting=False).save_pretrained(tmp_path)
    assert [len(p(noise(30, 30))["image"]) for p in (processor, ImageProcessor.from_folder(tmp_path))] == [10, 1]
    with pytest.raises(ConfigError, match="Did you mean 'do_image_splitting'"):
        processor.with_settings(do_image_spliting=False)


def test_a_changed_processor_keeps_the_token_count_that_transformers_4_saved_beside_it(tmp_path):
    transformers.Idefics3ImageProcessorPil(**TILES).save_pretrained(tmp_path / "old")
    (tmp_path / "old/processor_config.json").write_text('{"image_seq_len": 4}')
    ImageProcessor.from_folder(tmp_path / "old").with_settings(do_resize=False).save_pretrained(tmp_path / "new")
    assert json.loads((tmp_path / "new/processor_config.json").read_text()) == {"image_seq_len": 4}


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_every_form_of_an_image_gives_the_same_picture_and_size(format, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(noise(9, 5), format, exif=exif)
    (tmp_path / "a").write_bytes(content)
    expected = load_image(tmp_path / "a")
    assert expected.size == ((5, 9) if orientation == 6 else (9, 5))
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    for source in (str(tmp_path / "a"), content, url, Image.open(io.BytesIO(content))):
        assert image_size(source) == expected.size
        assert load_image(source).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("HTTPS://example.invalid/a.png", "is a URL"),
        ("file:///a.png", "is a URL"),
        ("data:image/png;base64,@@", "not a valid data: URL"),
        ("data:image/png,abc", "not a valid data: URL"),
        (b"", "is empty"),
        (b"text", "is not an image"),
        (3, "but got int"),
    ],
)
def test_what_is_no_image_is_refused(source, message):
    for read in (load_image, image_size):
        with pytest.raises(InputError, match=message):
            read(source)
