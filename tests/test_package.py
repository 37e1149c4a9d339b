"""What importing costs, and the names that outside code relies on."""

import importlib

import pytest

from support import python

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
    "sat": "AutoModel BaseMixin BaseModel mpu non_conflict replacable",
    "sat.arguments": "overwrite_args_by_dict reset_random_seed set_random_seed update_args_with_file",
    "sat.helpers": "check_if_zero3 get_free_port print_all print_parser print_rank0",
    "sat.model": "AutoModel BaseMixin BaseModel GPT2Model",
    "sat.model.base_model": "ARGS_DEFAULT AutoModel BaseMixin BaseModel BaseTransformer HOOKS_DEFAULT MetaModel "
    "auto_create get_model get_node_rank model_registry mp_split_model_rank0 non_conflict replacable "
    "standard_attention",
    "sat.generation.autoregressive_sampling": "BaseStrategy filling_sequence stream_filling_sequence",
    "sat.model.finetune.prompt_tuning": "PTuningV2Mixin",
    "sat.model.mixins": "BaseMixin CachedAutoregressiveMixin MLPHeadMixin PrefixTuningMixin",
    "sat.model.registry": "MetaModel model_registry",
    "sat.model.transformer": "BaseTransformer standard_attention",
    "sat.mpu": "ColumnParallelLinear broadcast_data checkpoint get_cuda_rng_tracker mp_split_model",
    "sat.mpu.initialize": "destroy_model_parallel get_model_parallel_src_rank get_node_rank initialize_model_parallel",
    "sat.mpu.operation": "mp_merge_model_rank0 mp_merge_model_send mp_split_model_rank0 mp_split_model_receive",
    "sat.ops.layernorm": "LayerNorm RMSNorm",
    "sat.resources.urls": "MODEL_URLS",
    "sat.training.model_io": "load_checkpoint save_checkpoint",
    "sat.transformer_defaults": "ARGS_DEFAULT HOOKS_DEFAULT attention_fn_default standard_attention",
}


def test_everything_imports_quietly_and_runs_without_deepspeed_or_the_oracles():
    result = python("-c", WITHOUT_EXTRAS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("module", SAT_NAMES)
def test_sat_names_resolve(module):
    assert [name for name in SAT_NAMES[module].split() if not hasattr(importlib.import_module(module), name)] == []
