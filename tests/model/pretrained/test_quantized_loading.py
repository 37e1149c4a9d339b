"""`from_pretrained(quantize=...)` gives what loading and then adding the mixin gives, without holding the floats."""

import pytest
import torch

from families import saved
from sat import AutoModel, BaseMixin
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError, ConfigError, MixinError, SatWarning
from sat.model import GPT2Model
from sat.model.mixins import LoraMixin, QuantizeMixin
from sat.ops import quantizing
from support import ids, randomize, same_weights, tiny, tree


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(quantizing, "_CPU_SLICE", 700)


@pytest.fixture
def read_in_full(monkeypatch):
    """The shapes of the matrices that were read as a whole."""
    shapes, copy_to = [], LazyTensor.copy_to

    def recording(self, target):
        if target.dim() == 2:
            shapes.append(self.shape)
        return copy_to(self, target)

    monkeypatch.setattr(LazyTensor, "copy_to", recording)
    return shapes


def compare(folder, mixin=QuantizeMixin, **options):
    """Check both ways against each other, and return the models."""
    torch.manual_seed(0)
    plain = AutoModel.from_pretrained(folder, **options)[0]
    plain.add_mixin("quantize", mixin())
    torch.manual_seed(0)
    streamed = AutoModel.from_pretrained(folder, quantize=mixin(), **options)[0]
    same_weights(streamed, plain)
    trains = [{name: p.requires_grad for name, p in model.named_parameters()} for model in (streamed, plain)]
    assert trains[0] == trains[1]
    assert list(streamed.named_mixins()) == list(plain.named_mixins())
    assert not any(module.training for module in streamed.modules())
    assert torch.equal(streamed(ids())[0], plain(ids())[0])
    return streamed, plain


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3-moe", "deepseek-v3", "bert"])
def test_it_equals_adding_the_mixin_afterwards(family, bits, tmp_path):
    compare(saved(family, tmp_path), lambda: QuantizeMixin(bits, group_size=8))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "auto"])
def test_the_weights_are_cast_before_they_are_quantised(stored, dtype, tmp_path):
    tiny().to(stored).save_pretrained(tmp_path)
    compare(tmp_path, dtype=dtype)


@pytest.mark.parametrize("targets", ["mlp", "word_embeddings"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_other_layers_are_loaded_as_floats(targets, tied, tmp_path):
    tiny(tie_word_embeddings=tied).save_pretrained(tmp_path)
    compare(tmp_path, lambda: QuantizeMixin(targets=targets))


def test_only_the_matrices_that_stay_floats_are_read_in_full(tmp_path, read_in_full):
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path, "hf")
    model = AutoModel.from_pretrained(tmp_path, quantize=4)[0]
    assert read_in_full == [(48, 32)]  # the position embeddings
    assert model.get_mixin("quantize").bits == 4


def test_the_table_is_quantised_last(tmp_path, monkeypatch):
    """Its codes would otherwise add to the peak that reading a transposed matrix makes."""
    shapes, fill = [], quantizing.fill
    monkeypatch.setattr(quantizing, "fill", lambda weight, *rest: (shapes.append(weight.shape), fill(weight, *rest)))
    tiny(tie_word_embeddings=True).save_pretrained(tmp_path, "hf")
    AutoModel.from_pretrained(tmp_path, quantize=8)
    assert shapes.index((97, 32)) == len(shapes) - 1


@pytest.mark.parametrize("where", ["checkpoint", "safetensors", "peft"])
@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"modules_to_save": ["word_embeddings"]}], ids=str)
def test_with_an_adapter(where, lora, tmp_path, read_in_full):
    tiny().save_pretrained(tmp_path / "base", "hf")
    model = AutoModel.from_pretrained(tmp_path / "base")[0]
    model.add_mixin("lora", LoraMixin(r=2, **lora))
    randomize(model.train_only("lora"), 3, trainable_only=True)
    if where == "checkpoint":
        model.save_pretrained(tmp_path / "tuned")
    else:
        model.save_mixin("lora", tmp_path / "tuned", where)
    compare(tmp_path / "tuned")
    read_in_full.clear()
    AutoModel.from_pretrained(tmp_path / "tuned", quantize=8)
    if not lora:
        assert not {(96, 32), (128, 32), (32, 128), (97, 32)} & set(read_in_full)


class Rescaled(BaseMixin):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.zeros(()))

    def reinit(self, parent_model=None):
        mlp = self.transformer.layers[0].mlp
        self.factor.data = torch.cat([mlp.dense_h_to_4h.weight, mlp.dense_4h_to_h.weight.T]).detach().norm()
        self.transformer.layers[1].attention.dense.weight.data[:3].mul_(2)


class RescaledModel(GPT2Model):
    def __init__(self, args, **kwargs):
        super().__init__(args, **kwargs)
        self.add_mixin("rescaled", Rescaled())


def test_code_that_reads_or_edits_the_floats_during_the_load_finds_them(tmp_path):
    tiny().save_pretrained(tmp_path)
    options = {"overwrite_args": {"mode": "finetune"}}
    with pytest.warns(SatWarning, match="factor"):
        plain = RescaledModel.from_pretrained(tmp_path, **options)[0]
        streamed = RescaledModel.from_pretrained(tmp_path, quantize=8, **options)[0]
    plain.add_mixin("quantize", QuantizeMixin())
    same_weights(streamed, plain)
    assert streamed.mixins["rescaled"].factor > 0


def test_it_saves_and_reloads_alike(tmp_path):
    tiny().save_pretrained(tmp_path / "floats")
    streamed, plain = compare(tmp_path / "floats")
    streamed.save_pretrained(tmp_path / "streamed")
    plain.save_pretrained(tmp_path / "plain")
    assert tree(tmp_path / "streamed") == tree(tmp_path / "plain")
    same_weights(AutoModel.from_pretrained(tmp_path / "streamed")[0], plain)
    same_weights(AutoModel.from_pretrained(tmp_path / "streamed", quantize=8)[0], plain)
    with pytest.raises(MixinError, match="already has a mixin 'quantize'"):
        AutoModel.from_pretrained(tmp_path / "streamed", quantize=4)


def test_a_damaged_matrix_is_refused(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path)
    file = next(tmp_path.rglob("*.safetensors"))
    content = bytearray(file.read_bytes())
    content[content.index(model.transformer.layers[1].mlp.dense_h_to_4h.weight[-1].detach().numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(CheckpointError, match=r"dense_h_to_4h\.weight fails its checksum"):
        AutoModel.from_pretrained(tmp_path, quantize=8)


@pytest.mark.parametrize("wrong", [True, 16, "int8", LoraMixin()])
def test_other_values_are_refused(wrong, tmp_path):
    with pytest.raises(ConfigError, match="Use 8 or 4"):
        AutoModel.from_pretrained(tmp_path, quantize=wrong)
