import json
import random

import pytest
import torch
from safetensors.torch import load_file

from sat import AutoModel, BaseMixin, ShardSpec
from sat.checkpoint import lazy_tensor
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.reshard import merge_shards, shard_of
from sat.errors import CheckpointError, DestinationExistsError, SatWarning, ShardingError
from sat.model import convert_checkpoint
from sat.mpu import ColumnParallelLinear, RowParallelLinear
from support import close, edit_json, ids, randomize, same_weights, sat_checkpoint, tiny, tiny_hf, tree


def shards(folder):
    paths = sorted(folder.glob("*/mp_rank_*"))
    return [load_file(p) if p.suffix == ".safetensors" else torch.load(p, weights_only=True)["module"] for p in paths]


def split(source, destination, count, **options):
    convert_checkpoint(source, destination, model_parallel_size=count, **options)
    return shards(destination)


@pytest.mark.parametrize("seed", range(30))
def test_lazy_resharding_equals_chunking_each_segment(seed):
    rng = random.Random(seed)
    before, after, dim, unit = rng.randint(1, 4), rng.randint(1, 5), rng.randint(0, 2), rng.randint(1, 3)
    if seed % 3:
        spec = ShardSpec(dim, [before * after * unit * rng.randint(1, 3) for _ in range(rng.randint(1, 3))], unit)
    else:
        spec = ShardSpec(dim, [rng.randint(1, 11)], pad=True)
    whole = torch.randn(spec.full_shape((3, 4, 5)))

    def chunked(rank, world):
        padding = torch.zeros_like(whole.narrow(dim, 0, 1)).repeat_interleave(-spec.size % world, dim)
        segments = [torch.cat([whole, padding], dim)] if spec.pad else whole.split(spec.segments, dim)
        return torch.cat([segment.chunk(world, dim)[rank] for segment in segments], dim)

    stored = [chunked(rank, before) for rank in range(before)]
    lazy = merge_shards([{"w": LazyTensor.of(shard)} for shard in stored], {"w": spec}, "test")["w"]
    assert torch.equal(lazy.read(), whole) and torch.equal(spec.join(stored), whole)
    for rank in range(after):
        shard = shard_of(lazy, spec, rank, after)
        box = tuple(slice(start := rng.randrange(size), rng.randint(start + 1, size)) for size in shard.shape)
        assert torch.equal(shard.fetch(box), chunked(rank, after)[box])
        assert torch.equal(spec.split(whole, rank, after), chunked(rank, after))


@pytest.mark.parametrize("format", ["safetensors", "pt"])
@pytest.mark.parametrize("family", ["gpt2", "llama-gqa"])
def test_our_split_and_merge_equal_the_originals(tmp_path, family, format):
    whole, halves = sat_checkpoint(f"{family}-mp1"), sat_checkpoint(f"{family}-mp2")
    close(split(whole, tmp_path / "split", 2, format=format), shards(halves), 0)
    close(split(halves, tmp_path / "merged", 1, format=format), shards(whole), 0)


@pytest.mark.parametrize("format", ["safetensors", "pt"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.quick_cases(1)
def test_any_count_to_any_other_is_exact(tmp_path, monkeypatch, format, tied):
    monkeypatch.setattr(lazy_tensor, "_BLOCK_BYTES", 5000)  # so that tiny tensors take several blocks
    settings = {
        "num_attention_heads": 24,
        "num_multi_query_heads": 12,
        "hidden_size": 48,
        "is_gated_mlp": True,
        "is_decoder": True,
    }
    model = tiny(**settings, tie_word_embeddings=tied, vocab_size=1008 if format == "pt" else 1001).bfloat16()
    model.save_pretrained(tmp_path / "0", format)
    for step, count in enumerate([4, 3, 2, 1], 1):
        assert len(split(tmp_path / str(step - 1), tmp_path / str(step), count, format=format)) == count
        same_weights(AutoModel.from_pretrained(tmp_path / str(step), dtype="auto")[0], model)
    close(shards(tmp_path / "4"), shards(tmp_path / "0"), 0)


@pytest.mark.parametrize("count", [2, 4])
def test_each_shard_holds_its_share_of_q_k_and_v(tmp_path, count):
    model, name = tiny(), "transformer.layers.0.attention.query_key_value"
    for parameter in model.get_submodule(name).parameters():
        for value, part in enumerate(parameter.data.chunk(3), 1):
            part.fill_(value)
    model.save_pretrained(tmp_path / "whole")
    expected = torch.tensor([1.0, 2.0, 3.0]).repeat_interleave(32 // count)
    for shard in split(tmp_path / "whole", tmp_path / "split", count):
        assert torch.equal(shard[f"{name}.bias"], expected) and torch.equal(shard[f"{name}.weight"][:, 0], expected)
    close(split(tmp_path / "split", tmp_path / "joined", 1), shards(tmp_path / "whole"), 0)


def test_the_vocabulary_is_padded_and_heads_must_divide(tmp_path):
    tiny(num_layers=3, vocab_size=50257).save_pretrained(tmp_path / "whole")
    for count, rows in [(2, 25129), (4, 12565)]:
        last = split(tmp_path / "whole", tmp_path / str(count), count)[-1]["transformer.word_embeddings.weight"]
        assert len(last) == rows and not last[50257 - rows * count :].any() and last[: 50257 - rows * count].all()
    before = tree(tmp_path)
    with pytest.raises(ShardingError, match=r"4 heads are not divisible by 3.*1, 2, 4"):
        split(tmp_path / "whole", tmp_path / "3", 3)
    with pytest.raises(CheckpointError, match=r"could not open this split.*50257"):
        split(tmp_path / "whole", tmp_path / "pt", 2, format="pt")
    with pytest.raises(DestinationExistsError):
        split(tmp_path / "whole", tmp_path / "2", 4)
    assert split(tmp_path / "whole", tmp_path / "dry", 2, dry_run=True) == []
    assert tree(tmp_path) == before and len(list(tmp_path.iterdir())) == 3


def test_pt_keeps_the_gpt2_head_whole(tmp_path):
    tiny_hf(vocab_size=1000).save_pretrained(tmp_path / "hf")
    for shard in split(tmp_path / "hf", tmp_path / "split", 2, format="pt"):
        assert (
            len(shard["transformer.word_embeddings.weight"]) == 500
            and len(shard["mixins.gpt2-final.lm_head.weight"]) == 1000
        )
    (tmp_path / "split/1/manifest.json").unlink()  # as the original sees it
    close(AutoModel.from_pretrained(tmp_path / "split")[0](ids())[0], tiny_hf(vocab_size=1000)(ids()).logits)
    convert_checkpoint(tmp_path / "split", tmp_path / "back", format="hf")
    close(load_file(tmp_path / "back/model.safetensors"), load_file(tmp_path / "hf/model.safetensors"), 0)


def test_resharding_in_place(tmp_path):
    tiny().save_pretrained(tmp_path)
    for count in (4, 2):
        assert len(split(tmp_path, tmp_path, count, overwrite=True)) == count
        same_weights(AutoModel.from_pretrained(tmp_path)[0], tiny())


class Sharded(BaseMixin):
    def __init__(self):
        super().__init__()
        self.up = ColumnParallelLinear(32, 24, gather_output=False, stride=[2, 1])
        self.down = RowParallelLinear(24, 32, input_is_parallel=True)
        self.register_sharded("slopes", torch.zeros(3, 4), ShardSpec(1, (4,)))
        self.whole = torch.nn.Parameter(torch.zeros(4))


@pytest.fixture
def with_mixin(tmp_path):
    model = tiny()
    model.add_mixin("own", Sharded())
    randomize(model).save_pretrained(tmp_path / "whole", "pt", script_adds="own")
    return model


def test_a_mixins_parameters_are_split_without_its_class(tmp_path, with_mixin):
    path = tmp_path / "whole/1/manifest.json"
    path.write_text(path.read_text().replace('"Sharded"', '"NotImported"'))
    first, own = split(tmp_path / "whole", tmp_path / "split", 2)[0], with_mixin.get_mixin("own")
    assert torch.equal(first["mixins.own.up.bias"], torch.cat([own.up.bias[:8], own.up.bias[16:20]]))
    assert torch.equal(first["mixins.own.down.weight"], own.down.weight[:, :12])
    assert torch.equal(first["mixins.own.slopes"], own.slopes[:, :2]) and torch.equal(
        first["mixins.own.whole"], own.whole
    )


def test_tensors_that_nothing_explains_are_never_guessed(tmp_path, with_mixin):
    expected = split(tmp_path / "whole", tmp_path / "expected", 2)
    (tmp_path / "whole/1/manifest.json").unlink()
    split(tmp_path / "whole", tmp_path / "copied", 1)  # needs no specs, and must not invent them
    spec = {
        "*.own.up.*": {"dim": 0, "segments": [16, 8]},
        "*.own.down.weight": {"dim": 1},
        "*.slopes": {"dim": 1},
        "*.own.down.bias": None,
    }
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    for name in ("whole", "copied"):
        with pytest.raises(CheckpointError, match=r"does not say how.*mixins.own.slopes.*--replicate"):
            split(tmp_path / name, tmp_path / "split", 2)
        options = {"spec_file": tmp_path / "spec.json", "replicate": ["*.whole"]}
        close(split(tmp_path / name, tmp_path / f"{name}-split", 2, **options), expected, 0)
    with pytest.raises(CheckpointError, match="matches no tensor"):
        split(tmp_path / "whole", tmp_path / "split", 2, replicate=["*.nothing"])


def test_shards_that_are_taken_for_copies_are_caught(tmp_path, with_mixin):
    with pytest.warns(SatWarning, match="would not restore the mixin 'own'"):
        split(tmp_path / "whole", tmp_path / "split", 2, format="pt")
    (tmp_path / "split/1/manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"mixins.own.* should be the same in every shard"):
        split(tmp_path / "split", tmp_path / "merged", 1, replicate=["mixins.own.*"])


def test_copies_that_drifted_by_rounding_load_with_a_warning(tmp_path):
    tiny().save_pretrained(tmp_path / "whole")
    second = split(tmp_path / "whole", tmp_path / "split", 2, format="pt")[1]
    second["transformer.final_layernorm.bias"] += 1e-6
    torch.save({"module": second}, tmp_path / "split/1/mp_rank_01_model_states.pt")
    (tmp_path / "split/1/checksums.json").unlink()
    with pytest.warns(SatWarning, match="final_layernorm.bias differ slightly"):
        same_weights(AutoModel.from_pretrained(tmp_path / "split")[0], tiny())


def test_an_unknown_class_is_split_by_its_names_and_keeps_its_files(tmp_path):
    tiny().save_pretrained(tmp_path / "whole", "pt")
    expected = split(tmp_path / "whole", tmp_path / "expected", 2)
    (tmp_path / "whole/1/manifest.json").unlink()
    (tmp_path / "whole/pieces.model").write_text("pieces")
    edit_json(tmp_path / "whole/model_config.json", model_class="TheirModel", tokenizer_path="pieces.model")
    close(split(tmp_path / "whole", tmp_path / "split", 2), expected, 0)
    assert (tmp_path / "split/pieces.model").read_text() == "pieces"
    edit_json(tmp_path / "whole/model_config.json", num_multi_query_heads=2)
    with pytest.raises(CheckpointError, match=r"query_key_value.weight has shape \[96, 32\]"):
        split(tmp_path / "whole", tmp_path / "wrong", 2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"*.query_key_value.*": {"dim": 0}}, "known to be"),
        ({"*.slopes": {"dim": 1}, "mixins.own.*": None}, "different specs"),
    ],
)
def test_a_glob_cannot_override_a_better_spec(tmp_path, with_mixin, spec, message):
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    with pytest.raises(CheckpointError, match=message):
        split(tmp_path / "whole", tmp_path / "split", 2, spec_file=tmp_path / "spec.json")


@pytest.mark.parametrize("kind", ["ours", "unknown class", "SAT's"])
@pytest.mark.parametrize("layers", [2, 4])
def test_a_config_that_does_not_describe_the_weights_is_refused_before_writing(tmp_path, kind, layers):
    tiny(num_layers=3).save_pretrained(tmp_path / "whole", "pt")
    edit_json(tmp_path / "whole/model_config.json", num_layers=layers)
    if kind == "unknown class":
        edit_json(tmp_path / "whole/model_config.json", model_class="TheirModel")
    if kind == "SAT's":
        (tmp_path / "whole/1/manifest.json").unlink()
    with pytest.raises(CheckpointError, match=f"num_layers to {layers}, but the weights have 3"):
        split(tmp_path / "whole", tmp_path / "split", 2)
    assert not (tmp_path / "split").exists()


@pytest.mark.parametrize("change", [{"use_bias": False}, {"vocab_size": 96}, {"is_gated_mlp": True}])
def test_any_other_setting_that_would_stop_the_copy_from_opening_is_refused(tmp_path, change):
    tiny().save_pretrained(tmp_path / "whole")
    edit_json(tmp_path / "whole/model_config.json", **change)
    with pytest.raises(CheckpointError, match=r"does not (fit the model|describe these weights)"):
        split(tmp_path / "whole", tmp_path / "split", 2)
