"""What importing costs, and the names that outside code relies on."""

import importlib

import pytest

from support import ROOT, python

WITHOUT_EXTRAS = """
import pkgutil, sys, tempfile
sys.modules.update(deepspeed=None, transformers=None, peft=None)  # importing any of them now fails
import sat
assert "torch" not in sys.modules
import torch
state = torch.get_rng_state()
for module in pkgutil.walk_packages(sat.__path__, "sat."):
    module = __import__(module.name, fromlist=["_"])
    for name in getattr(module, "__all__", ()):
        getattr(module, name)
assert torch.equal(state, torch.get_rng_state())
model = sat.model.GPT2Model({"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2})
optimizer, tokens, losses = torch.optim.SGD(model.parameters(), 0.1), torch.arange(8)[None], []
for _ in range(2):
    losses.append(model.loss(tokens))
    losses[-1].backward()
    optimizer.step()
assert losses[1] < losses[0]
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    assert torch.equal(sat.AutoModel.from_pretrained(folder)[0].generate(tokens), model.generate(tokens))
"""

SAT_NAMES = {
    "sat": "AutoModel BaseMixin BaseModel get_args get_tokenizer mpu non_conflict replacable training_main",
    "sat.arguments": "add_data_args add_evaluation_args add_model_config_args add_training_args get_args "
    "add_text_generate_args add_tokenization_args "
    "overwrite_args_by_dict reset_random_seed set_random_seed update_args_with_file",
    "sat.helpers": "check_if_zero3 get_free_port print_all print_parser print_rank0",
    "sat.model": "AutoModel BaseMixin BaseModel ChatGLMModel ChatGLM2Model ChatGLM3Model ChatGLM4Model "
    "GPT2Model ViTModel",
    "sat.model.base_model": "ARGS_DEFAULT AutoModel BaseMixin BaseModel BaseTransformer HOOKS_DEFAULT MetaModel "
    "auto_create get_model get_node_rank model_registry mp_split_model_rank0 non_conflict replacable "
    "standard_attention",
    "sat.generation.autoregressive_sampling": "BaseStrategy filling_sequence get_masks_and_position_ids_default "
    "stream_filling_sequence",
    "sat.generation.sampling_strategies": "BaseStrategy BeamSearchStrategy",
    "sat.model.finetune": "PTuningV2Mixin",
    "sat.model.finetune.lora2": "LoraMixin",
    "sat.model.finetune.prompt_tuning": "PTuningV2Mixin",
    "sat.model.mixins": "BaseMixin CachedAutoregressiveMixin MLPHeadMixin PrefixTuningMixin",
    "sat.model.official": "CachedAutoregressiveModel ChatGLMModel ChatGLM2Model ChatGLM3Model ChatGLM4Model "
    "GPT2Model LLaMAModel ViTModel",
    "sat.model.official.bert_model": "BertModel",
    "sat.model.official.chatglm_model": "ChatGLMModel",
    "sat.model.official.chatglm2_model": "ChatGLM2Model",
    "sat.model.official.chatglm3_model": "ChatGLM3Model",
    "sat.model.official.chatglm4_model": "ChatGLM4Model",
    "sat.model.official.clip_model": "CLIP",
    "sat.model.official.llama_model": "LLaMAModel",
    "sat.model.official.roberta_model": "RobertaModel",
    "sat.model.official.vit_model": "ImagePatchEmbeddingMixin InterpolatedPositionEmbeddingMixin ViTModel ViTProperty "
    "gelu",
    "sat.model.position_embedding.triton_rotary_embeddings": "FastRotaryEmbedding",
    "sat.model.registry": "MetaModel model_registry",
    "sat.model.transformer": "BaseTransformer standard_attention",
    "sat.mpu": "ColumnParallelLinear RowParallelLinear broadcast_data checkpoint get_cuda_rng_tracker "
    "get_model_parallel_rank get_model_parallel_world_size mp_split_model",
    "sat.mpu.initialize": "destroy_model_parallel get_model_parallel_src_rank get_node_rank initialize_model_parallel",
    "sat.mpu.layers": "ColumnParallelLinear RowParallelLinear",
    "sat.mpu.operation": "mp_merge_model_rank0 mp_merge_model_send mp_split_model_rank0 mp_split_model_receive",
    "sat.mpu.utils": "divide split_tensor_along_last_dim",
    "sat.ops.layernorm": "LayerNorm RMSNorm",
    "sat.quantization.kernels": "quantize",
    "sat.resources": "auto_create",
    "sat.resources.urls": "MODEL_URLS",
    "sat.tokenization": "get_tokenizer",
    "sat.training.deepspeed_training": "training_main",
    "sat.training.model_io": "load_checkpoint save_checkpoint",
    "sat.transformer_defaults": "ARGS_DEFAULT HOOKS_DEFAULT attention_fn_default standard_attention",
}
UNSUPPORTED = ("load_hf_dataset", "generate_continually", "timed_name")


def test_everything_imports_quietly_and_runs_without_deepspeed_or_the_oracles():
    result = python("-c", WITHOUT_EXTRAS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("module", SAT_NAMES)
def test_sat_names_resolve(module):
    assert [name for name in SAT_NAMES[module].split() if not hasattr(importlib.import_module(module), name)] == []


def test_the_other_sat_names_are_listed_as_not_supported():
    listed = (ROOT / "docs/from-sat.md").read_text("utf-8").partition("## Not supported")[2]
    assert [name for name in UNSUPPORTED if f"`{name}`" not in listed] == []


def test_the_public_names_signatures_and_flags_that_were_pinned_are_still_there():
    result = python(ROOT / "tests/public_api.py", "--all")
    assert result.returncode == 0, result.stderr
    now, pinned = set(result.stdout.splitlines()), set((ROOT / "tests/public_api.txt").read_text("utf-8").splitlines())
    assert sorted(pinned - now) == [], "These were released. Only add to them, and then pin them again."
