"""The same model from each library, behind the same few calls."""

import inspect
import sys
from pathlib import Path

import torch

DROPOUTS = {
    "sat": ("hidden_dropout", "attention_dropout", "embedding_dropout_prob"),
    "transformers": ("attn_pdrop", "resid_pdrop", "embd_pdrop", "attention_dropout"),
}


def _stored_dtype(job):
    """Training keeps fp32 weights, under autocast."""
    return torch.float32 if job.kind == "train" else job.dtype and getattr(torch, job.dtype)


def import_sat(job):
    """Import what loading a model needs, from `job.checkout` if it has one."""
    if job.checkout:
        sys.path.insert(0, job.checkout)
    import sat
    import sat.model.mixins

    if job.checkout and not Path(sat.__file__).is_relative_to(job.checkout):
        raise SystemExit(f"{job.checkout} is not a checkout of sat.")
    return sat.AutoModel


def steering(model, dtype, device):
    """Return a user's mixin that adds a vector to each layer's MLP output. It is zero, so that the sides agree."""
    from sat import BaseMixin, non_conflict, tokenwise

    class Steering(BaseMixin):
        def __init__(self, layers, width):
            super().__init__()
            self.register_buffer("vectors", torch.zeros(layers, width, dtype=dtype, device=device))

        @tokenwise
        @non_conflict
        def mlp_forward(self, hidden_states, old_impl, **kw_args):
            return old_impl(hidden_states, **kw_args) + self.vectors[kw_args["layer_id"]]

    return Steering(model.config.num_layers, model.config.hidden_size)


class Sat:
    def __init__(self, job):
        auto_model = import_sat(job)
        options = {"dtype": _stored_dtype(job), "device": job.device}
        if job.kind == "train":
            options["overwrite_args"] = dict.fromkeys(DROPOUTS["sat"], 0.0)
        if job.bits and "quantize" in inspect.signature(auto_model.from_pretrained).parameters:
            options["quantize"] = job.bits
        if job.width:
            self.model = model = _narrowed(auto_model, job, options)
        else:
            self.model = model = auto_model.from_pretrained(job.model, **options)[0]
        if job.bits and "quantize" not in options:  # a baseline that cannot quantise while it loads
            from sat.model.mixins import QuantizeMixin

            model.add_mixin("quantize", QuantizeMixin(job.bits))
        if job.hooked:
            model.add_mixin("steering", steering(model, next(model.parameters()).dtype, job.device))
        if job.lora:
            from sat.model.mixins import LoraMixin

            model.add_mixin("lora", LoraMixin(r=8, lora_alpha=16, split_fused=False))
            model.train_only("lora")
        self._compile = job.compile
        self.loss = model.loss

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def generate(self, ids, count):
        return self.model.generate(ids, max_new_tokens=count, min_new_tokens=count, compile=self._compile)

    def logits(self, inputs):
        return self.model(inputs)[0]


@torch.no_grad()
def _narrowed(auto_model, job, options):
    """Build the model with a hidden size of `job.width`, and random weights that are the same in every process.

    Every weight matrix has the hidden size as one of its dimensions, so the matmuls all but vanish. The layers, heads,
    head size, MLP size and vocabulary stay, and with them attention, rotary positions, activations and sampling.
    """
    config = auto_model.from_pretrained(job.model, **options)[0].config
    sizes = {"hidden_size_per_attention_head": config.head_size, "inner_hidden_size": config.mlp_size}
    sizes["hidden_size"] = job.width
    model = auto_model.from_pretrained(job.model, build_only=True, overwrite_args=sizes, **options)[0].eval()
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        weight.copy_(torch.randn(weight.shape, generator=generator) / weight.size(-1) ** 0.5)
    return model


class Transformers:
    """transformers at its best: SDPA, inference mode, and torch's GELU in place of the one written in Python."""

    def __init__(self, job):
        import transformers

        config = transformers.AutoConfig.from_pretrained(job.model)
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"
        if job.kind == "train":
            config.update({name: 0.0 for name in DROPOUTS["transformers"] if hasattr(config, name)})
        options = {"config": config, "dtype": _stored_dtype(job), "attn_implementation": "sdpa"}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(job.model, **options)
        self._name = job.model
        if job.lora:
            from peft import LoraConfig, get_peft_model

            lora = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True)
            self.model = get_peft_model(self.model, lora)
        self.model.to(job.device)
        self._options = {"do_sample": False, "pad_token_id": 0}
        if job.compile and job.kind == "train":
            self.model.compile()
        elif job.compile:  # only the step is compiled, over a cache of fixed size
            compiling = transformers.CompileConfig(mode="reduce-overhead" if job.device == "cuda" else "default")
            compiling._compile_all_devices = True
            self._options |= {"cache_implementation": "static", "compile_config": compiling}

    def encode(self, text):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._name).encode(text, add_special_tokens=False)

    def generate(self, ids, count):
        counts = {"max_new_tokens": count, "min_new_tokens": count}
        with torch.inference_mode("compile_config" not in self._options):
            return self.model.generate(ids, attention_mask=torch.ones_like(ids), **counts, **self._options)

    def loss(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss

    def logits(self, inputs):
        return self.model(inputs).logits


def load(job):
    return (Sat if job.side == "sat" else Transformers)(job)
