"""GPT-2 and LLaMA models under llama.cpp. As a program, this writes a GGUF file, which needs the `gguf` package."""

import json
import re
import sys
from pathlib import Path
from statistics import median

from benchmarks.measure import run_program, run_python
from benchmarks.speed.job import ENV, PROMPT, Job, Turns

#: llama.cpp's type for a job's `bits`, or without those for its `dtype`.
TYPES = {"float32": "F32", "bfloat16": "BF16", 8: "Q8_0", 4: "Q4_0"}
#: llama.cpp's name for each module of transformers, by architecture.
NAMES = {
    "gpt2": {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_f": "output_norm",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    },
    "llama": {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    },
}
#: How many of llama.cpp's tokens are checked.
CHECKED_TOKENS = 12


def type_of(job: Job) -> str:
    return TYPES[job.bits or job.dtype]


class LlamaCpp:
    """Runs the programs in the folder `programs`, on GGUF files that it writes under `scratch` when first needed."""

    def __init__(self, programs: Path, scratch: Path, threads: int, device: str):
        self.programs, self.scratch = programs, scratch
        self.options = ["-t", threads, "-ngl", 0 if device == "cpu" else 99]
        #: Once it has run: the instruction sets that it was built for. Some packaged builds have only SSE3.
        self.build = ""

    def turns(self, job: Job) -> Turns:
        """Time llama-bench, which reads a prompt and then steps as the other sides do, but picks no tokens.

        Each turn runs with and without flash attention, and the setting with the better median counts.
        """
        file = self._file(job)
        tokens = self._greedy_tokens(file, job)
        work = ["-p", 0, "-n", 0, "-pg", f"{job.length},{job.new_tokens - 1}", "-fa", "0,1", "-r", 1, "-o", "json"]
        rates = {}
        for _ in range(job.repeats):
            yield
            for run in json.loads(run_program(self.programs / "llama-bench", "-m", file, *self.options, *work).output):
                rates.setdefault(run["flash_attn"], []).append(job.new_tokens / run["avg_ns"] * 1e9)
        return {"values": max(rates.values(), key=median), "tokens": [tokens]}

    def _file(self, job):
        folder = self.scratch / job.model.replace("/", "--")
        exact, wanted = folder / "F32.gguf", folder / f"{type_of(job)}.gguf"
        if not exact.exists():
            run_python("-m", __name__, job.model, folder, env=ENV)
        if not wanted.exists():
            run_program(self.programs / "llama-quantize", exact, wanted, type_of(job))
        return wanted

    def _greedy_tokens(self, file, job):
        """Return the prompt with its first new tokens, which show that the file holds the right model."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(file.parent / "tokenizer.json"))
        prompt = (tokenizer.encode(PROMPT).ids * job.length)[: job.length]
        greedy = ["-n", CHECKED_TOKENS + 4, "-c", 256, "--temp", 0, "--ignore-eos", "-no-cnv", "--no-warmup"]
        program = self.programs / "llama-completion"
        run = run_program(program, "-m", file, *self.options, "-p", tokenizer.decode(prompt), *greedy)
        self.build = " ".join(re.findall(r"\b((?:SSE|AVX|AMX|NEON|DOTPROD|SVE)\w*) = 1", run.errors))
        return tokenizer.encode(run.output).ids[: job.length + CHECKED_TOKENS]


def write(name: str, folder: Path):
    """Write the model `name` in fp32 to `folder`/F32.gguf, with its tokenizer beside it."""
    import gguf
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    config, architecture = model.config, model.config.model_type
    if architecture not in NAMES or not config.tie_word_embeddings:
        raise SystemExit(f"Only GPT-2 and LLaMA models with a tied head can be written for llama.cpp, not {name}.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    file = gguf.GGUFWriter(folder / "F32.gguf", architecture)
    _add_sizes(file, config)
    _add_tokenizer(file, config, json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"])
    _add_chat(file, tokenizer)
    for path, weight in model.state_dict().items():
        *modules, kind = path.split(".")
        layer, module = (f"blk.{modules[1]}.", ".".join(modules[2:])) if len(modules) > 1 else ("", modules[0])
        if architecture == "gpt2" and layer and weight.dim() == 2:
            weight = weight.T
        if module.endswith(("q_proj", "k_proj")):  # llama.cpp rotates neighbours, and transformers a head's halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        file.add_tensor(f"{layer}{NAMES[architecture][module]}.{kind}", weight.contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _add_sizes(file, config):
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        file.add_feed_forward_length(4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    file.add_feed_forward_length(config.intermediate_size)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_rope_dimension_count(config.head_dim)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(file, config, bpe):
    """Add a byte-level BPE. GPT-2's rule for splitting words serves every model, since the prompt is plain English."""
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    file.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    file.add_add_bos_token(False)
    file.add_bos_token_id(config.bos_token_id)
    file.add_eos_token_id(config.eos_token_id)


def _add_chat(file, tokenizer):
    """Add what llama-server needs to read a chat: the template, and which tokens are special."""
    from gguf import TokenType

    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    file.add_token_types([TokenType.CONTROL if i in special else TokenType.NORMAL for i in range(len(tokenizer))])
    if tokenizer.chat_template:
        file.add_chat_template(tokenizer.chat_template)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
