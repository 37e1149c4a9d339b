"""The same model from each library, behind the same few calls."""

import torch

DROPOUTS = {"sat": ("hidden_dropout", "attention_dropout", "embedding_dropout_prob")}
DROPOUTS["transformers"] = (
    *("attn_pdrop", "resid_pdrop", "embd_pdrop"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "attention_dropout"),
)


def _stored_dtype(job):
    """Training keeps fp32 weights, under autocast."""
    return torch.float32 if job.kind == "train" else getattr(torch, job.dtype)


class Sat:
    def __init__(self, job):
        from sat import AutoModel, BaseMixin, non_conflict

        class PassOn(BaseMixin):
            cacheable = True

            @non_conflict
            def mlp_forward(self, hidden_states, old_impl, **kw_args):
                return old_impl(hidden_states, **kw_args)

        options = {"dtype": _stored_dtype(job), "device": job.device}
        dropouts = dict.fromkeys(DROPOUTS["sat"], 0.0) if job.kind == "train" and not job.dropout else {}
        self.model = model = AutoModel.from_pretrained(job.model, overwrite_args=dropouts, **options)[0]
        if job.hooked:
            model.add_mixin("hook", PassOn())
        if job.bits:
            from sat.model.mixins import QuantizeMixin

            model.add_mixin("quantize", QuantizeMixin(job.bits))
        if job.lora:
            from sat.model.mixins import LoraMixin

            model.add_mixin("lora", LoraMixin(r=8, lora_alpha=16, split_fused=False))
            model.train_only("lora")
        draft = job.draft if job.draft in (None, "prompt") else AutoModel.from_pretrained(job.draft, **options)[0]
        self._options = {"compile": job.compile, "draft": draft}
        self.loss = torch.compile(model.loss) if job.compile and job.kind == "train" else model.loss

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def generate(self, ids, count):
        return self.model.generate(ids, max_new_tokens=count, min_new_tokens=count, **self._options)

    def logits(self, inputs):
        return self.model(inputs)[0]


class Transformers:
    def __init__(self, job):
        import transformers

        config = transformers.AutoConfig.from_pretrained(job.model)
        if job.tuned and getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"
        if job.kind == "train" and not job.dropout:
            config.update({name: 0.0 for name in DROPOUTS["transformers"] if hasattr(config, name)})
        options = {"config": config, "dtype": _stored_dtype(job), "attn_implementation": "sdpa"}
        self.model = getattr(transformers, config.architectures[0]).from_pretrained(job.model, **options)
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
