"""`model.embed`, against each text run alone through transformers and pooled by the formula."""

import io
import json
import shutil

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from sat import AutoModel
from sat.cli import split_main
from sat.errors import CheckpointError, ConfigError, InputError, SatWarning
from sat.model import BertModel, GPT2Model, T5Model
from sat.model.mixins import LoraMixin
from sat.ops.pooling import POOLINGS, pool
from support import byte_tokenizer, close, differ, randomize, tiny

TEXTS = ["Two words", "a", "The LONGEST of the texts", "", "Mid-sized one"]
FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens"}
FLAGS |= {"weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken"}
DENSE = {"in_features": 32, "out_features": 6, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
LINEAR = randomize(torch.nn.Linear(32, 6)).requires_grad_(False)


def formula(hidden, mode, skipped=0):
    weights, kept = torch.arange(1.0, len(hidden) + 1)[skipped:], hidden[skipped:]
    return {
        "cls": kept[0],
        "max": kept.amax(0),
        "mean": kept.mean(0),
        "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
        "weightedmean": weights @ kept / weights.sum(),
        "lasttoken": kept[-1],
    }[mode]


def tokenizer_with_ends():
    tokenizer = byte_tokenizer()
    tokenizer.backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="S $A E", special_tokens=[("S", 256), ("E", 256)]
    )
    return tokenizer


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


@pytest.fixture
def described(published, tmp_path):
    """Make a sentence-transformers folder from the case `name`, with these modules after the pooling."""

    def make(*after, name="bert-bare", pooling=None, text=None, model=None):
        folder = shutil.copytree(published(name), tmp_path / "model")
        tokenizer_with_ends().save_pretrained(folder)
        kinds = ["Transformer", "Pooling", *after]
        modules = [
            {
                "idx": i,
                "name": str(i),
                "path": f"{i}_{kind}" if i else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for i, kind in enumerate(kinds)
        ]
        write(folder, "modules.json", modules)
        write(
            folder, "1_Pooling/config.json", {"word_embedding_dimension": 32, **(pooling or {"pooling_mode": "mean"})}
        )
        write(folder, "sentence_bert_config.json", text or {"max_seq_length": 32, "do_lower_case": False})
        write(folder, "config_sentence_transformers.json", {"__version__": {}, **(model or {})})
        if "Dense" in after:
            path = f"{kinds.index('Dense')}_Dense"
            write(folder, f"{path}/config.json", DENSE)
            save_file({f"linear.{k}": v for k, v in LINEAR.state_dict().items()}, folder / path / "model.safetensors")
        return folder

    return make


def load(folder, **options):
    return AutoModel.from_pretrained(folder, **options)[0]


@torch.no_grad()
def expected(folder, *modes, texts=TEXTS, skipped=0):
    theirs, tokenizer = transformers.AutoModel.from_pretrained(folder), tokenizer_with_ends()
    states = [theirs(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts]
    return torch.stack([torch.cat([formula(hidden, mode, skipped) for mode in modes]) for hidden in states])


def test_every_pooling_in_the_older_spelling_joins_in_its_fixed_order(described):
    folder = described(pooling={f"pooling_mode_{flag}": True for flag in reversed(FLAGS.values())})
    close(load(folder).embed(TEXTS, batch_size=2), expected(folder, *FLAGS), 1e-4)


@pytest.mark.parametrize("name", ["bert-bare", "qwen3"])
def test_prompts_lower_case_and_a_pooling_that_skips_the_prompt(name, described):
    modes = list(reversed(FLAGS))
    folder = described(
        name=name,
        pooling={"pooling_mode": modes, "include_prompt": False},
        text={"do_lower_case": True},
        model={"prompts": {"query": "Q: ", "document": ""}, "default_prompt_name": "query"},
    )
    model, lower = load(folder), [text.lower() for text in TEXTS]
    with_prompt = expected(folder, *modes, texts=["q: " + text for text in lower], skipped=4)
    close([model.embed(TEXTS), model.embed(iter(TEXTS), prompt="Q: ")], [with_prompt] * 2, 1e-4)
    close(model.embed(TEXTS, prompt_name="document"), expected(folder, *modes, texts=lower), 1e-4)
    with pytest.raises(InputError, match=r"no prompt 'querry'\. Did you mean 'query'"):
        model.embed(TEXTS, prompt_name="querry")


def test_dense_and_normalize_modules_and_the_callers_overrides(described):
    folder = described("Dense", "Normalize")
    model, dense = load(folder), LINEAR(expected(folder, "mean")).tanh()
    close(model.embed(TEXTS), F.normalize(dense), 1e-4)
    close(model.embed(TEXTS, normalize=False), dense, 1e-4)
    close(model.embed(TEXTS[0], pooling="first"), F.normalize(LINEAR(expected(folder, "cls")).tanh())[0], 1e-4)
    assert model.embed([]).shape == (0, 6)

    (folder / "2_Dense/model.safetensors").unlink()
    torch.save({f"linear.{k}": v for k, v in LINEAR.state_dict().items()}, folder / "2_Dense/pytorch_model.bin")
    write(folder, "config_sentence_transformers.json", {"truncate_dim": 4})
    close(load(folder).embed(TEXTS), F.normalize(dense)[:, :4], 1e-4)
    torch.save({"linear.weight": io.StringIO}, folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(CheckpointError, match="holds more than tensors"):
        load(folder).embed(TEXTS)


def test_a_long_text_is_cut_between_its_special_tokens(described):
    folder = described(text={"max_seq_length": 8})
    with pytest.warns(SatWarning, match="reads 8 tokens"):
        cut = load(folder).embed(TEXTS)
    close(cut, expected(folder, "mean", texts=[text[:6] for text in TEXTS]), 1e-4)
    close(load(folder).embed(TEXTS, max_length=32), expected(folder, "mean"), 1e-4)
    with pytest.raises(InputError, match="from 1 to 32"):
        load(folder).embed(TEXTS, max_length=33)


@pytest.mark.parametrize(("name", "mode"), [("bert", "mean"), ("modernbert", "mean"), ("llama", "lasttoken")])
@pytest.mark.quick_cases(2)
def test_without_the_files_an_encoder_gives_its_mean_and_a_decoder_its_last_token(name, mode, published):
    model = load(published(name)).train()
    model.tokenizer = tokenizer_with_ends()
    with pytest.warns(SatWarning, match="came with no modules"):
        close(model.embed(TEXTS), expected(published(name), mode), 1e-4)
    pooling = mode.removesuffix("token")
    close(model.embed(TEXTS, pooling=pooling, normalize=True), F.normalize(expected(published(name), mode)), 1e-4)
    assert model.training and model.bfloat16().embed(TEXTS, pooling=pooling).dtype is torch.float32


def test_batches_hold_texts_of_like_length(described):
    model, shapes = load(described()), []
    model.transformer.word_embeddings.register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    model.embed(["a" * 20, "b", "c" * 19, "d"], batch_size=2)
    assert shapes == [(2, 22), (2, 3)]


def test_the_files_travel_with_saves_splits_exports_and_adapters(described, tmp_path):
    folder = described("Dense", "Normalize", model={"prompts": {"query": "q: "}, "default_prompt_name": "query"})
    write(folder, "3_Normalize/config.json", {"module_input_name": "sentence_embedding"})
    model = load(folder)
    before = model.embed(TEXTS)
    model.save_pretrained(tmp_path / "own")
    assert not split_main([str(tmp_path / "own"), str(tmp_path / "two"), "--mp", "2"])
    assert not split_main([str(tmp_path / "two"), str(tmp_path / "hf"), "--mp", "1", "--format", "hf"])
    for name in ("own", "two", "hf"):
        close(load(tmp_path / name).embed(TEXTS), before)
    assert (tmp_path / "hf/3_Normalize/config.json").is_file()

    model.add_mixin("lora", LoraMixin(r=2))
    randomize(model.train_only("lora"), trainable_only=True).save_mixin("lora", tmp_path / "adapter", "peft")
    assert differ(model.embed(TEXTS), before)
    close(load(tmp_path / "adapter").embed(TEXTS), model.embed(TEXTS))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LayerNorm"}, "module 2 is .*LayerNorm"),
        ("modules.json", {"type": "custom_st.Dense"}, "module 2 is custom_st.Dense"),
        ("modules.json", {"kwargs": ["task"]}, r"kwargs=\['task'\]"),
        ("modules.json", {"path": "../2_Dense"}, "did not come with the model"),
        ("1_Pooling/config.json", {"pooling_mode": "latent"}, "pooling_mode=.*latent"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median=True"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "activation_function='os.system'"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
        ("2_Dense/config.json", {"out_features": 5}, "do not fit its config.json"),
        ("sentence_bert_config.json", {"max_seq_length": "8"}, "max_seq_length cannot be '8'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task='fill-mask'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type='SparseEncoder'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "default_prompt_name"),
    ],
)
@pytest.mark.quick_cases(5)
def test_anything_else_in_the_files_is_refused_by_name(file, change, message, described):
    folder = described("Dense")
    content = json.loads((folder / file).read_text())
    (content[-1] if isinstance(content, list) else content).update(change)
    write(folder, file, content)
    model = load(folder)  # everything but `embed` works
    with pytest.raises(CheckpointError, match=message):
        model.embed(TEXTS)


def test_bad_calls_are_explained():
    model = tiny(GPT2Model, vocab_size=257)
    with pytest.raises(InputError, match="no tokenizer"):
        model.embed("a")
    model.tokenizer = byte_tokenizer()
    for texts, message in (
        (["a", None], "Text 1 is a NoneType"),
        (["a", ""], "Text 1 is empty"),
        ("\ud800", "Unicode"),
    ):
        with pytest.raises(InputError, match=message):
            model.embed(texts, pooling="last")
    with pytest.raises(ConfigError, match=r"pooling is 'cls'\. Use one of first"):
        model.embed("a", pooling="cls")
    with pytest.raises(InputError, match="T5Model has several"):
        tiny(T5Model).embed("a")


def test_a_layer_called_embed_is_still_found():
    model = tiny(BertModel)
    model.embed = torch.nn.Linear(2, 3)
    assert model.embed(torch.ones(2)).shape == (3,)


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_leaves_out_padding_on_either_side(mode):
    hidden = torch.randn(1, 5, 3, generator=torch.Generator().manual_seed(0))
    padded, real = F.pad(hidden, (0, 0, 2, 1), value=torch.nan), F.pad(torch.ones(1, 5, dtype=torch.bool), (2, 1))
    close(pool(padded, real, mode), pool(hidden, None, mode))
