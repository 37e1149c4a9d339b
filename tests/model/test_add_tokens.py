"""New tokens: in the tables and the tokenizer, under LoRA, and through every format, against transformers and PEFT."""

import pytest
import tokenizers
import torch
from safetensors.torch import load_file

from families import CASES, VOCABULARY, for_transformers, saved
from sat import AutoModel
from sat.cli.runner import main
from sat.errors import CheckpointError, InputError, MixinError
from sat.model import GPT2Model, LLaMAModel
from sat.model.mixins import LoraMixin, PrefixTuningMixin, QuantizeMixin, SerializedLinearMixin
from sat.model.pretrained.convert import convert_checkpoint
from sat.tokenization import Tokenizer
from support import Operations, close, differ, gradients, greedy, ids, plain_loss, randomize, same_weights, tiny

NEW = ["<plan>", "</plan>", "<act>"]
TEXT_MODELS = [
    "llama",
    "qwen3",
    "bert",
    "t5",
    "bart-scaled",
    "modernbert",
    "gpt2",
    "roberta-masked",
    "bert-untied",
    "bloom",
    "roberta",
    "gemma3",
    "gemma4",
]


def words(count):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(count)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend)


def small(cls=LLaMAModel, rows=97, spare=0, **settings):
    model = tiny(cls, vocab_size=rows, **settings)
    model.tokenizer = words(rows - spare)
    return model


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


def with_new(tokens, size):
    tokens = tokens.clone()
    tokens[:, 2:5] = torch.arange(size - 3, size)
    return tokens


def tuned(model, lora_first=False, **options):
    if lora_first:
        model.add_mixin("lora", LoraMixin(r=2, **options))
        model.train_only("lora")
    model.add_tokens(NEW, special=True)
    if not lora_first:
        model.add_mixin("lora", LoraMixin(r=2, **options))
        model.train_only("lora")
    return randomize(model, 5, trainable_only=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Gives the folder of a case as transformers wrote it, with a tokenizer that leaves one row spare."""
    root = tmp_path_factory.mktemp("bases")

    def folder(name):
        words(VOCABULARY - 1).save_pretrained(saved(name, root))
        return saved(name, root)

    return folder


def inputs_of(name):
    inputs = CASES[name].inputs(padded=False)
    return {key: with_new(x, VOCABULARY + 2) if key.endswith("input_ids") else x for key, x in inputs.items()}


def logits_of(theirs, inputs):
    return theirs.eval()(**for_transformers(inputs)).logits


@pytest.mark.parametrize(("rows", "spare", "tied"), [(97, 0, True), (999, 1, False), (1003, 8, False)])
def test_new_rows_are_the_mean_and_nothing_else_changes(rows, spare, tied, tmp_path):
    parent, known = small(rows=rows, spare=spare, tie_word_embeddings=tied), rows - spare
    tokens = ids()
    before, model = parent(tokens)[0], parent.fork()
    assert model.add_tokens([*NEW, "w5", "<plan>"]) == 3
    assert model.add_tokens("<plan>") == 0
    assert model.tokenizer.encode("w5 <plan>w6<act>") == [5, known, 6, known + 2]
    after = model(tokens)[0]
    assert after.size(-1) == model.config.vocab_size == max(rows, known + 3)
    close(after[..., :known], before[..., :known], 1e-6)
    close(after[..., known + 2], before[..., :known].mean(-1))
    table = model.transformer.word_embeddings.weight
    close(table[known], table[:known].mean(0))
    assert (model.mixins["lm"].lm_head.weight is table) == tied
    assert len(parent.tokenizer) == known
    assert torch.equal(parent(tokens)[0], before)
    model.save_pretrained(tmp_path)
    same_weights(load(tmp_path), model)
    assert load(tmp_path).tokenizer.encode("<act>") == [known + 2]


def test_only_special_tokens_are_skipped_in_text():
    model = small()
    model.add_tokens(["<a>"])
    model.add_tokens(["<b>"], special=True)
    assert model.tokenizer.decode([97, 98], skip_special_tokens=True) == "<a>"


def test_bad_input_is_refused_and_changes_nothing():
    with pytest.raises(InputError, match="tokenizer"):
        tiny().add_tokens(NEW)
    model = small()
    for wrong in (["<a>", ""], ["<a>", 3]):
        with pytest.raises(InputError):
            model.add_tokens(wrong)
    model.mixins["lm"].lm_head = torch.nn.Linear(32, 97)
    with pytest.raises(MixinError, match="plain Linear"):
        model.add_tokens(NEW)
    assert len(model.tokenizer) == model.config.vocab_size == 97


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(("tied", "slices"), [(True, 1), (False, 1), (False, 50)])
def test_under_lora_the_new_rows_train_as_they_would_in_the_whole_table(lora_first, tied, slices):
    model = tuned(small(tie_word_embeddings=tied), lora_first)
    if slices > 1:
        model.add_mixin("sliced", SerializedLinearMixin(slices))
    assert "fused with the head" in model.explain()
    tokens, merged = with_new(ids(), 100), model.fork()
    merged.get_mixin("lora").merge_lora()
    expected = gradients(merged.requires_grad_(True), plain_loss(merged(tokens)[0], tokens))
    tables = {"input": "transformer.word_embeddings.weight", "output": "mixins.lm.lm_head.weight"}
    if tied:
        tables = {"input": tables["output"]}
    losses = [model.loss(tokens), -model.log_probs(tokens).mean(), plain_loss(model(tokens)[0], tokens)]
    for loss in losses:
        found = gradients(model, loss)
        rows = {name: grad for name, grad in found.items() if "matrix_" not in name}
        close(rows, {f"mixins.lora.token_rows.{key}.weight": expected[name][97:] for key, name in tables.items()})
    with Operations() as seen:
        model.loss(tokens).backward()
    assert not any(shape == (100, 32) and "zeros" in name for name, shapes, _ in seen.seen for shape in shapes)
    assert torch.equal(model.generate(tokens, max_new_tokens=4, eos_token_id=[]), greedy(merged, tokens, 4))


@pytest.mark.parametrize(
    "options", [{"targets": ["lm_head"], "use_dora": True}, {"modules_to_save": ["lm_head"]}, {"targets": ["mlp"]}]
)
def test_a_trained_lora_survives_more_tokens(options, tmp_path):
    model, tokens = tuned(small(GPT2Model, rows=996, tie_word_embeddings=True), **options), with_new(ids(), 999)
    before = model(tokens)[0]
    model.add_tokens(["<x>", "<y>"])
    close(model(tokens)[0][..., :999], before)
    tokens = with_new(ids(), 1001)
    expected = randomize(model, 7, trainable_only=True)(tokens)[0]
    model.save_pretrained(tmp_path)
    close(load(tmp_path)(tokens)[0], expected)
    without = model.fork()
    without.del_mixin("lora")
    assert without(tokens)[0].shape == expected.shape
    model.get_mixin("lora").merge_lora()
    close(model(tokens)[0], expected, 1e-4)


@pytest.mark.parametrize("quantize_first", [False, True])
def test_a_quantised_model_learns_new_tokens(quantize_first, tmp_path):
    small(rows=999).save_pretrained(tmp_path / "base")
    model, tokens = load(tmp_path / "base"), with_new(ids(), 1002)
    if not quantize_first:
        tuned(model)
    model.add_mixin("small", QuantizeMixin(8))
    if quantize_first:
        before = model(ids())[0]
        model.add_tokens(NEW)
        close(model(ids())[0][..., :999], before, 1e-5)
        tuned(model)
    assert gradients(model, model.loss(tokens))["mixins.lora.token_rows.output.weight"].any()
    model.save_pretrained(tmp_path / "whole")
    close(load(tmp_path / "whole")(tokens)[0], model(tokens)[0])
    model.save_mixin("lora", tmp_path / "adapter")
    fresh = load(tmp_path / "base")
    if quantize_first:
        fresh.add_mixin("small", QuantizeMixin(8))
    fresh.load_mixin("lora", tmp_path / "adapter")
    if not quantize_first:
        fresh.add_mixin("small", QuantizeMixin(8))
    close(fresh(tokens)[0], model(tokens)[0], 1e-4)


def test_rows_stay_in_fp32_beside_a_half_precision_model(tmp_path):
    model = tuned(small().bfloat16())
    model.save_pretrained(tmp_path)
    for each in (model, load(tmp_path, dtype="bf16")):
        assert {p.dtype for p in each.parameters() if p.requires_grad} == {torch.float32}
        assert each.loss(with_new(ids(), 100)).isfinite()
    same_weights(load(tmp_path, dtype="bf16").get_mixin("lora"), model.get_mixin("lora"))


def test_a_lora_added_after_loading_still_trains_the_new_rows(tmp_path):
    model = small()
    model.add_tokens(NEW)
    model.save_pretrained(tmp_path)
    model = load(tmp_path)
    model.add_mixin("lora", LoraMixin())
    assert model.get_mixin("lora").trainable_token_indices == [97, 98, 99]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_every_format_gives_the_same_logits(name, base, tmp_path):
    from peft import PeftModel
    from transformers import AutoTokenizer

    model, inputs = tuned(load(base(name)), lora_first=len(name) % 2), inputs_of(name)
    expected = model(**inputs)[0]
    model.save_pretrained(tmp_path / "whole")
    convert_checkpoint(tmp_path / "whole", tmp_path / "split", model_parallel_size=2)
    close(load(tmp_path / "split")(**inputs)[0], expected)

    for format in ("safetensors", "peft"):
        load(tmp_path / "split").save_mixin("lora", tmp_path / format, format)
        assert all(
            t.shape[0] < VOCABULARY
            for t in load_file(next((tmp_path / format).glob("*.safetensors"))).values()
            if t.dim() > 1
        )
        fresh = load(base(name))
        fresh.load_mixin("lora", tmp_path / format)
        for each in (fresh, load(tmp_path / format)):
            close(each(**inputs)[0], expected, 1e-4)
            assert each.tokenizer.encode("w7 <act>") == [7, VOCABULARY + 1]
    theirs = CASES[name].cls.from_pretrained(base(name))
    theirs.resize_token_embeddings(VOCABULARY + 2)
    close(logits_of(PeftModel.from_pretrained(theirs, tmp_path / "peft"), inputs), expected, 1e-4)

    main(["export", str(tmp_path / "whole"), str(tmp_path / "hf"), "--merge-lora"])
    close(logits_of(CASES[name].cls.from_pretrained(tmp_path / "hf"), inputs), expected, 1e-4)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer.encode("w7 <act>", add_special_tokens=False) == [7, VOCABULARY + 1]
    assert tokenizer.decode([7, VOCABULARY + 1], skip_special_tokens=True) == "w7"


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"targets": ["lm_head", "mlp"]}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["word_embeddings"]}),
        ("qwen3", {"targets": ["lm_head", "mlp"], "use_dora": True}),
        ("gpt2", {"targets": ["lm_head", "mlp"]}),
        ("flan-t5", {}),
    ],
)
def test_peft_gets_whole_tables_where_it_would_ignore_single_rows(name, options, base, tmp_path):
    from peft import PeftModel

    model, inputs = tuned(load(base(name)), **options), inputs_of(name)
    expected = model(**inputs)[0]
    model.save_mixin("lora", tmp_path, "peft")
    theirs = CASES[name].cls.from_pretrained(base(name))
    theirs.resize_token_embeddings(VOCABULARY + 2)
    close(logits_of(PeftModel.from_pretrained(theirs, tmp_path), inputs), expected, 1e-4)
    close(load(tmp_path)(**inputs)[0], expected, 1e-4)


def test_peft_is_refused_a_head_that_transformers_would_tie(base, tmp_path):
    with pytest.raises(CheckpointError, match="--merge-lora"):
        tuned(load(base("flan-t5")), targets=["lm_head", "mlp"]).save_mixin("lora", tmp_path, "peft")


def test_the_pt_format_takes_merged_rows_only(tmp_path):
    model, tokens = tuned(small(GPT2Model)), with_new(ids(), 100)
    expected = model(tokens)[0]
    with pytest.raises(CheckpointError, match="merge_lora"):
        model.save_pretrained(tmp_path, "pt", script_adds="lora")
    model.get_mixin("lora").merge_lora()
    model.save_pretrained(tmp_path, "pt")
    close(load(tmp_path)(tokens)[0], expected, 1e-4)


NEW_IDS = [VOCABULARY + 1, VOCABULARY - 1, VOCABULARY]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("whole_tables", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"trainable_token_indices": NEW_IDS}),
        ("llama", {"trainable_token_indices": {"embed_tokens": NEW_IDS, "lm_head": [5, *NEW_IDS]}}),
        ("llama", {"trainable_token_indices": NEW_IDS, "modules_to_save": ["lm_head"]}),
    ],
)
def test_adapters_that_peft_wrote_load(name, options, whole_tables, base, tmp_path):
    from peft import LoraConfig, get_peft_model

    theirs = CASES[name].cls.from_pretrained(base(name))
    theirs.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    theirs = randomize(get_peft_model(theirs, LoraConfig(target_modules=["q_proj"], **options)), 3, trainable_only=True)
    theirs.save_pretrained(tmp_path, save_embedding_layers=whole_tables)
    close(load(tmp_path)(**inputs_of(name))[0], logits_of(theirs, inputs_of(name)), 1e-4)


def test_an_adapter_for_other_tokens_is_refused_and_changes_nothing(tmp_path):
    tuned(small()).save_mixin("lora", tmp_path)
    model = small()
    model.add_tokens(["<other>"])
    with pytest.raises(CheckpointError, match="other ids"):
        model.load_mixin("lora", tmp_path)
    other = small(seed=1)
    with pytest.raises(CheckpointError, match="strict=False"):
        other.load_mixin("lora", tmp_path)
    same_weights(other, small(seed=1))
    assert len(other.tokenizer) == other.config.vocab_size == 97


def test_another_kind_of_mixin_carries_the_grown_tables(tmp_path):
    small().save_pretrained(tmp_path / "base")
    model, tokens = load(tmp_path / "base"), with_new(ids(), 100)
    model.add_tokens(NEW)
    model.add_mixin("prefix", PrefixTuningMixin(2, 8, 4, 3))
    randomize(model.train_only("prefix", "*.word_embeddings"), 2, trainable_only=True)
    model.save_mixin("prefix", tmp_path / "prefix")
    close(load(tmp_path / "prefix")(tokens)[0], model(tokens)[0])


@pytest.mark.slow
def test_a_compiled_model_sees_the_new_tokens():
    model = small()
    loss = torch.compile(model.loss, backend="aot_eager", fullgraph=True)
    loss(ids())
    tokens = with_new(ids(), 100)
    tuned(model)
    close(gradients(model, loss(tokens)), gradients(model, model.loss(tokens)))
    assert differ(loss(tokens), loss(ids()))
