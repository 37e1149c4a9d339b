"""ModernBERT and DINOv2 beyond the shared suite: their published configs, long inputs, other sizes and training."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import sat
from families import CASES, gradient_of
from sat import AutoModel
from sat.errors import CheckpointError, InputError, SatWarning
from sat.model import ModernBertModel
from sat.model.official.blocks import LayerScaleMixin, SlidingWindowMixin
from sat.testing import check_mixin
from support import close, tiny

#: The keys of answerdotai/ModernBERT-base's config that transformers 5 no longer writes.
OLDER = {"global_attn_every_n_layers": 3, "global_rope_theta": 700.0, "local_rope_theta": 20.0, "layer_norm_eps": 1e-5}
OLDER |= {"position_embedding_type": "absolute", "gradient_checkpointing": False, "reference_compile": None}
#: facebook/dinov2-small's, with smaller sizes.
PROCESSOR = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 14}, "resample": 3}
PROCESSOR |= {"crop_size": {"height": 12, "width": 12}, "image_mean": [0.485, 0.456, 0.406], "do_convert_rgb": True}


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def edited(source, folder, without=(), **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def test_a_modernbert_config_that_names_no_class_opens_with_its_pretraining_head(published, tmp_path):
    assert load(edited(published("modernbert"), tmp_path / "model", ["architectures"])).config.task_head == "masked_lm"


def test_modernberts_published_config_on_a_text_that_goes_by_blocks(published, tmp_path):
    changes = OLDER | {"max_position_embeddings": 2048, "local_attention": 128}
    folder = edited(published("modernbert"), tmp_path / "old", ("layer_types", "rope_parameters"), **changes)
    ours, theirs = load(folder), transformers.AutoModelForMaskedLM.from_pretrained(folder)
    ids = torch.randint(4, 1000, (2, 1100), generator=torch.Generator().manual_seed(0))
    real = torch.arange(1100) < torch.tensor([[1100], [700]])
    labels = ids.masked_fill(~real | (ids % 7 > 0), -100)
    output, expected = (model(ids, attention_mask=real.long(), labels=labels) for model in (ours, theirs))
    close([output.logits[real], output.loss], [expected.logits[real], expected.loss], 5e-4)
    ours.save_pretrained(tmp_path / "out", "hf")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert all(written[key] == OLDER[key] for key in list(OLDER)[:3])  # for transformers 4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("modernbert", "causal_mask", True),
        ("modernbert", "position_embedding_type", "relative_key"),
        ("bart", "encoder_layerdrop", 0.1),
        ("bart", "architectures", ["BartForCausalLM"]),
        ("dinov2", "architectures", ["Dinov2Backbone"]),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(name, key, value, published, tmp_path):
    with pytest.raises(CheckpointError, match=f"sets {key}="):
        load(edited(published(name), tmp_path / "model", **{key: value}))


def test_modernbert_keeps_its_heads_first_layer_for_a_new_task(published):
    with pytest.warns(
        SatWarning, match=r"needs training: mixins.bert-final.classifier.\w+, mixins.bert-final.classifier.\w+\.$"
    ):
        ours = load(published("modernbert"), task_head="sequence_classification", num_labels=3)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(published("modernbert"), num_labels=3)
    theirs.classifier.load_state_dict(ours.get_mixin("bert-final").classifier.state_dict())
    inputs = CASES["modernbert"].inputs()
    close(ours(**inputs)[0], theirs(**inputs).logits, 1e-4)


def test_modernberts_packed_documents_and_left_padding_change_nothing():
    model = tiny(ModernBertModel, num_layers=3, local_attention=4).eval()
    ids = torch.arange(5, 19)[None]
    alone = torch.cat([model(part)[0] for part in ids.split([8, 6], 1)], 1)
    close(model(ids, position_ids=torch.tensor([[*range(8), *range(6)]]))[0], alone, 1e-4)
    close(model(ids, attention_mask=ids > 12)[0][:, 8:], alone[:, 8:], 1e-4)


@pytest.mark.slow
def test_the_new_blocks_pass_check_mixin():
    check_mixin(lambda config: LayerScaleMixin(config.num_layers, config.hidden_size, 0.5))
    check_mixin(lambda: SlidingWindowMixin(3, two_sided=True))


@pytest.mark.parametrize("size", [(12, 12), (8, 20), (28, 28)])
@pytest.mark.quick_cases(1)
def test_dinov2_at_any_size_and_with_hidden_patches(size, published):
    ours, theirs = load(published("dinov2-bare")), transformers.AutoModel.from_pretrained(published("dinov2-bare"))
    image = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    hidden = (torch.arange(size[0] * size[1] // 16) % 3 == 1).expand(2, -1)
    for keywords in ({}, {"bool_masked_pos": hidden}):
        output, expected = ours(image, **keywords), theirs(image, **keywords)
        close([output[0], output.heads["pooled"]], [expected.last_hidden_state, expected.pooler_output], 1e-4)
    assert gradient_of(ours, output[0]).keys() == {name for name, p in ours.named_parameters() if p.requires_grad}
    with pytest.raises(InputError, match="an entry for each patch"):
        ours(image, bool_masked_pos=hidden[:, 1:])


@pytest.fixture
def with_processor(published, tmp_path):
    folder = shutil.copytree(published("dinov2"), tmp_path / "dinov2")
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def test_dinov2s_image_processor_equals_transformers(with_processor):
    image = Image.effect_mandelbrot((50, 30), (-2, -1, 1, 1), 50)
    expected = transformers.BitImageProcessorPil.from_pretrained(with_processor)(image, return_tensors="pt")
    close(load(with_processor).image_processor(image)["image"], expected["pixel_values"])


@pytest.mark.parametrize(("probe", "image_size"), [(True, None), (False, 16)])
@pytest.mark.quick_cases(1)
def test_dinov2_trains_at_its_processors_size_and_reports_the_models_own_loss(
    probe, image_size, with_processor, tmp_path
):
    images = [Image.new("RGB", (20, 20), colour) for colour in ("red", "orange", "blue", "navy")]
    for number, image in enumerate(images):
        (tmp_path / f"photos/{number // 2}").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"photos/{number // 2}/{number}.png")
    run = {"task": "classify", "train_data": str(tmp_path / "photos"), "valid_data": str(tmp_path / "photos")}
    run["model"] = {"name": str(with_processor)} | ({"image_size": image_size} if image_size else {})
    sat.train(
        run | {"probe": probe, "augment": False, "save": str(tmp_path / "run"), "train_iters": 5, "batch_size": 4}
    )
    trained = load(tmp_path / "run")
    trained.save_pretrained(tmp_path / "hf", "hf")
    pixels = trained.image_processor(images)["image"]
    assert pixels.size(-1) == (image_size or 12)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "hf")
    logged = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    expected = theirs(pixels, labels=torch.tensor([0, 0, 1, 1])).loss.item()
    assert [row["val_loss"] for row in logged if "val_loss" in row][-1] == pytest.approx(expected, abs=1e-3)
