"""Task heads, and what is particular to the text and image encoders."""

import peft
import pytest
import torch

from families import CASES, for_transformers, gradient_of
from sat import AutoModel, BaseModel
from sat.errors import CheckpointError, ConfigError, InputError, SatWarning
from sat.model import MAE, BertModel, RobertaModel, ViTModel
from sat.model.mixins import LoraMixin, MLPHeadMixin
from sat.model.official.vit_model import (
    ClsMixin,
    ImagePatchEmbeddingMixin,
    InterpolatedPositionEmbeddingMixin,
    ViTProperty,
    gelu,
)
from support import close, differ, ids, randomize, tiny, tiny_args

CLASSES = torch.tensor([1, 0])
TOKEN_CLASSES = torch.tensor([[0, 1, -100, 1] * 3 + [0, 1], [1, 0, 0] * 3 + [-100] * 5])


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def both(name, published):
    return load(published(name)), CASES[name].cls.from_pretrained(published(name))


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("bert", TOKEN_CLASSES),
        ("distilbert", TOKEN_CLASSES),
        ("roberta", CLASSES),
        ("bert-sequence", torch.tensor([[1.0, 0, 1], [0, 0, 1]])),
        ("distilbert-sequence", torch.tensor([0.3, -2.0])),
        ("vit", CLASSES),
        ("mae", None),
        ("mae-normalised", None),
        ("clip", None),
    ],
)
def test_the_loss_equals_transformers(name, labels, published):
    (model, theirs), inputs = both(name, published), CASES[name].inputs()
    inputs |= {} if labels is None else {"labels": labels}
    close(
        model.loss(**inputs), theirs(**for_transformers(inputs), **{"return_loss": True} if name == "clip" else {}).loss
    )


@pytest.mark.parametrize("name", ["bert-bare", "roberta-bare", "deit-bare"])
def test_a_bare_model_has_the_pooled_output_as_a_side_head(name, published, tmp_path):
    (model, theirs), inputs = both(name, published), CASES[name].inputs()
    close(model(**inputs).heads["pooled"], theirs(**for_transformers(inputs)).pooler_output)
    theirs.pooler = None
    theirs.save_pretrained(tmp_path)
    assert load(tmp_path)(**inputs).heads == {}


@pytest.mark.parametrize("name", ["bert-sequence", "roberta", "distilbert-sequence"])
def test_padding_on_the_left_changes_no_class(name, published):
    model, real = load(published(name)), torch.arange(9) >= torch.tensor([[3], [0]])
    close(model(ids(), attention_mask=real)[0][:1], model(ids()[:1, 3:])[0])


def test_a_pretraining_checkpoint_with_its_old_names_opens_and_takes_a_new_head(tmp_path):
    from safetensors.torch import load_file, save_file
    from transformers import BertConfig, BertForPreTraining, BertForSequenceClassification

    theirs = randomize(BertForPreTraining(BertConfig(**CASES["bert"].settings))).eval()
    theirs.save_pretrained(tmp_path / "old")
    tensors = load_file(tmp_path / "old/model.safetensors")
    renamed = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): t
        for k, t in tensors.items()
    }
    save_file(renamed | {"bert.embeddings.position_ids": torch.arange(32)[None]}, tmp_path / "old/model.safetensors")
    close(load(tmp_path / "old")(ids())[0], theirs(ids()).prediction_logits, 1e-4)
    with pytest.warns(SatWarning, match=r"is new, and needs training: mixins.bert-final.classifier.weight"):
        model = load(tmp_path / "old", task_head="sequence_classification", num_labels=3, label_names=["a", "b", "c"])
    assert torch.equal(model.get_mixin("bert-final").pooler.weight, theirs.bert.pooler.dense.weight)
    model.save_pretrained(tmp_path / "new", "hf")
    exported = BertForSequenceClassification.from_pretrained(tmp_path / "new")
    close(exported(ids()).logits, model(ids())[0])
    assert exported.config.id2label == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bert-sequence", {"num_labels": 5}),
        ("bert-sequence", {"task_head": "token_classification"}),
        ("vit", {"num_classes": 2}),
    ],
)
def test_another_task_gets_a_new_classifier_and_says_so(name, change, published):
    with pytest.warns(SatWarning, match="classifier.weight"):
        model = load(published(name), **change)
    before, after = load(published(name)).state_dict(), model.state_dict()
    changed = [key for key in after if after[key].shape != before[key].shape or differ(after[key], before[key])]
    assert [key.split(".")[2] for key in changed] == ["classifier"] * 2 and model.config.label_names is None
    with pytest.raises(CheckpointError, match="classifier"):
        load(published(name), strict=True, **change)


@pytest.mark.parametrize("name", ["bert-sequence", "roberta", "distilbert-sequence"])
def test_a_peft_adapter_brings_its_classifier_and_takes_it_away_again(name, published, tmp_path):
    (model, theirs), case = both(name, published), CASES[name]
    plain = case.ours(model, case.inputs())
    targets = ["q_lin", "v_lin"] if "distil" in name else ["query", "value"]
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=targets))
    randomize(theirs, 3, trainable_only=True).eval().save_pretrained(tmp_path / "theirs")
    model.load_mixin("lora", tmp_path / "theirs")
    expected = case.theirs(theirs, case.inputs())
    close(case.ours(model, case.inputs()), expected)
    model.save_mixin("lora", tmp_path / "ours", "peft")
    close(
        case.theirs(peft.PeftModel.from_pretrained(both(name, published)[1], tmp_path / "ours"), case.inputs()),
        expected,
    )
    model.save_pretrained(tmp_path / "whole")
    merged = load(tmp_path / "whole")
    merged.get_mixin("lora").merge_lora()
    close(case.ours(merged, case.inputs()), expected)
    model.del_mixin("lora")
    assert torch.equal(case.ours(model, case.inputs()), plain)


def test_lora_trains_its_copy_of_the_classifier(published):
    model = load(published("vit"))
    model.add_mixin("lora", LoraMixin(modules_to_save="classifier"))
    trained = gradient_of(model.train_only("lora"), model.loss(torch.randn(2, 3, 12, 12), CLASSES))
    assert [key for key in trained if "matrix_" not in key] == [
        f"mixins.cls.classifier.{p}" for p in ("weight", "bias")
    ]


def test_sats_way_of_fine_tuning_bert():
    model = tiny(BertModel)
    model.del_mixin("bert-final")
    model.add_mixin("classification_head", MLPHeadMixin(32, 8, 3))
    mask = torch.ones(2, 1, 1, 9)
    assert model(ids(), torch.arange(9)[None], mask, token_type_ids=ids() % 2)[0].shape == (2, 9, 3)


def test_sats_roberta_has_no_token_types_and_still_exports(tmp_path):
    from transformers import AutoModelForMaskedLM

    model = tiny(RobertaModel, num_types=2)
    assert not [key for key in model.state_dict() if "bert-type" in key]
    close(model(ids())[0], model(ids(), torch.arange(2, 11)[None], None)[0])
    model.save_pretrained(tmp_path, "hf")
    close(AutoModelForMaskedLM.from_pretrained(tmp_path)(ids()).logits, model(ids())[0], 1e-4)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert", lambda model: model.generate(ids()), "does not predict the next token"),
        ("bert", lambda model: model.log_probs(ids()), "does not predict the next token"),
        ("clip", lambda model: model.generate(ids()), "does not predict the next token"),
        ("bert", lambda model: model.loss(ids()), "needs labels"),
        ("bert", lambda model: model(ids(), token_type_ids=ids()), "2 types"),
        ("bert-bare", lambda model: model.loss(ids(), ids()), "no task head"),
        ("bert-sequence", lambda model: model.loss(ids(), ids()), r"shape \[2\]"),
        ("bert-sequence", lambda model: model.loss(ids(), CLASSES + 2), "label 3"),
        ("roberta", lambda model: model(ids(length=31)), "31 positions, numbered up to 32"),
        ("vit", lambda model: model(image=torch.zeros(1, 3, 12, 13)), "sides that 4 divides"),
        ("vit", lambda model: model(image=torch.zeros(1, 3, 12, 12, dtype=torch.uint8)), "uint8"),
        ("vit", lambda model: model(torch.zeros(3, 12, 12)), "image="),
        ("vit", lambda model: model(ids(), image=torch.zeros(2, 3, 12, 12)), "1 special tokens"),
        ("clip", lambda model: model.encode_text(ids() + 4), "lacks the end token 3"),
        ("mae", lambda model: model(torch.zeros(2, 3, 12, 12), mask=torch.ones(2, 9)), "All 9 patches"),
        ("mae", lambda model: model.loss(torch.zeros(2, 3, 12, 12), mask=torch.zeros(2, 9)), "No patch is hidden"),
        ("mae", lambda model: model(torch.zeros(2, 3, 12, 12), mask=torch.ones(2, 9).triu()), "as many patches"),
        ("mae", lambda model: model(torch.zeros(2, 3, 12, 12), noise=torch.rand(2, 8)), r"shape \[2, 9\]"),
    ],
)
def test_a_call_that_cannot_be_right_says_why(name, call, message, published):
    with pytest.raises(InputError, match=message):
        call(load(published(name)))


@pytest.mark.parametrize("name", ["vit", "deit", "mae", "clip"])
@pytest.mark.parametrize("size", [(20, 20), (8, 24)])
def test_other_resolutions_interpolate_as_in_transformers(name, size, published):
    (model, theirs), case = both(name, published), CASES[name]
    inputs = case.inputs() | {"image": torch.randn(2, 3, *size)}
    if name == "mae":
        # transformers stretches the decoder's table as one line of patches. We resize it as the grid that it is.
        table, grid = theirs.decoder.decoder_pos_embed, (size[0] // 4, size[1] // 4)
        patches = torch.nn.functional.interpolate(table[0, 1:].T.reshape(1, -1, 3, 3), grid, mode="bicubic")
        table.data = torch.cat([table[:, :1], patches.flatten(2).mT], 1)
        inputs["noise"] = torch.rand(2, grid[0] * grid[1])
    close(case.ours(model, inputs), case.theirs(theirs, inputs | {"interpolate_pos_encoding": True}), 1e-4)


def test_a_table_resized_for_good_is_saved_at_its_new_size(published, tmp_path):
    model, image = load(published("vit")), torch.randn(2, 3, 16, 20)
    expected = model(image)[0]
    model.get_mixin("pos_embedding").reinit(property=ViTProperty([16, 20], 4, 1, 0))
    assert model.transformer.position_embeddings.weight.shape == (21, 32) and model.transformer.property.seq_len == 21
    for format in ("safetensors", "hf"):
        model.save_pretrained(tmp_path / format, format)
        close(load(tmp_path / format)(pixel_values=image)[0], expected)
    with pytest.raises(ConfigError, match="Only the image size"):
        model.get_mixin("pos_embedding").reinit(property=ViTProperty(16, 8, 1, 0))


def test_sats_vit_mixins_make_the_same_model_by_hand(tmp_path):
    settings = {"image_size": [8, 12], "patch_size": 4, "pre_len": 2, "post_len": 1, "num_classes": 5, "vocab_size": 3}
    vit, sequence = tiny(ViTModel, **settings), ViTProperty([8, 12], 4, 2, 1)
    assert (sequence.grid_size, sequence.num_patches, sequence.seq_len) == ((2, 3), 6, vit.config.max_sequence_length)
    model = BaseModel(tiny_args(vocab_size=3, max_sequence_length=9), activation_func=gelu).eval()
    model.transformer.property = sequence
    model.add_mixin("patch_embedding", ImagePatchEmbeddingMixin(3, 32, sequence))
    model.add_mixin("pos_embedding", InterpolatedPositionEmbeddingMixin())
    model.add_mixin("cls", ClsMixin(32, 5))
    model.load_state_dict(vit.state_dict())
    image = torch.randn(2, 3, 8, 12)
    call = {"input_ids": torch.arange(3).expand(2, 3), "position_ids": None, "attention_mask": torch.ones(1, 1)}
    close(model(**call, image=image)[0], vit(image)[0])
    own = {"mixins.patch_embedding.proj.weight", "mixins.cls.classifier.bias", "transformer.position_embeddings.weight"}
    assert own < vit.state_dict().keys()


def test_mae_hides_the_patches_that_it_reports(published):
    model, image = load(published("mae")), torch.randn(2, 3, 12, 12)
    output = model(image)
    mask = output.heads["mask"]
    assert mask.sum(1).tolist() == [6, 6] and torch.equal(model.unpatchify(model.patchify(image)), image)
    scrambled = model.unpatchify(model.patchify(image) + 9 * mask[..., None])
    close(model(scrambled, mask=mask)[0], output[0])
    assert differ(model(scrambled, mask=1 - mask)[0], model(image, mask=1 - mask)[0])
    assert model.encoder(image)[0].shape == (2, 10, 32)


def test_a_new_mae_has_fixed_sine_cosine_positions():
    model = MAE(tiny_args(image_size=[8, 12], patch_size=4, dec_num_layers=1, dec_hidden_size=16))
    table = model.decoder.transformer.position_embeddings.weight
    rates = torch.tensor([1, 0.1, 0.01, 0.001])
    close(table[6], torch.cat([(2 * rates).sin(), (2 * rates).cos(), rates.sin(), rates.cos()]))  # row 1, column 2
    assert not table[0].any() and not table.requires_grad and model.decoder.config.mlp_size == 64


def test_clip_gives_each_embedding_alone(published):
    (model, theirs), inputs = both("clip", published), CASES["clip"].inputs()
    expected = theirs(**for_transformers(inputs))
    close(model.encode_image(inputs.pop("image")), expected.image_embeds)
    close(model.encode_text(**inputs), expected.text_embeds)


@pytest.mark.parametrize("types", [torch.zeros(2, 3).long(), torch.zeros(2, 9), [0] * 9])
def test_token_types_must_line_up_with_the_ids(types):
    with pytest.raises(InputError, match="token_type_ids must be integers like input_ids"):
        tiny(BertModel)(ids(), token_type_ids=types)


def test_a_distilled_deit_takes_other_classes(published):
    with pytest.warns(SatWarning, match="distillation_classifier"):
        model = load(published("deit"), num_classes=3)
    assert model(**CASES["deit"].inputs())[0].shape == (2, 3)


def test_another_image_size_at_load_time_points_to_interpolation(published):
    with pytest.raises(CheckpointError, match="Leave image_size out"):
        load(published("vit"), image_size=16)
