"""GPT-2 under llama.cpp. As a program, this writes the GGUF files, which needs the `gguf` package."""

import json
import sys
from pathlib import Path

from benchmarks.measure import run_program, run_python
from benchmarks.speed.job import ENV, PROMPT

TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}
NAMES = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "ln_1": "attn_norm", "ln_2": "ffn_norm"}
NAMES |= {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


class LlamaCpp:
    def __init__(self, programs: Path, scratch: Path, threads: int, device: str):
        self.programs, self.scratch = programs, scratch
        self.options = ["-t", threads, "-ngl", 0 if device == "cpu" else 99]

    def _file(self, kind):
        whole, wanted = self.scratch / "F32.gguf", self.scratch / f"{TYPES[kind]}.gguf"
        if not whole.exists():
            run_python("-m", __name__, self.scratch, env=ENV)
        if not wanted.exists():
            run_program(self.programs / "llama-quantize", whole, wanted, TYPES[kind])
        return wanted

    def turns(self, job):
        """llama-bench reads a prompt and then steps, as the other sides do, but it picks no tokens."""
        from tokenizers import Tokenizer

        model = ["-m", self._file("int8" if job.bits else job.dtype), *self.options]
        work, times = ["-p", 0, "-n", 0, "-pg", f"{job.length},{job.new_tokens - 1}", "-r", 1, "-o", "json"], []
        for _ in range(job.repeats):
            yield
            times += json.loads(run_program(self.programs / "llama-bench", *model, *work).output)[0]["samples_ns"]
        tokenizer = Tokenizer.from_file(str(self.scratch / "tokenizer.json"))
        prompt = tokenizer.decode((tokenizer.encode(PROMPT).ids * job.length)[: job.length])
        greedy = ["-p", prompt, "-n", 16, "-c", 256, "--temp", 0, "--ignore-eos", "-no-cnv", "--no-warmup"]
        run = run_program(self.programs / "llama-completion", *model, *greedy, watch_memory=True)
        tokens = tokenizer.encode(run.output).ids[: job.length + 12]
        peak = run.resident if job.device == "cpu" else 0  # what it holds on a GPU cannot be seen from here
        return {"values": [job.new_tokens / time * 1e9 for time in times], "peak": peak, "tokens": [tokens]}


def write(folder: Path):
    import gguf
    import transformers

    model = transformers.GPT2Model.from_pretrained("gpt2")
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder)
    vocabulary, config = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"], model.config
    file = gguf.GGUFWriter(folder / "F32.gguf", "gpt2")
    file.add_block_count(config.n_layer)
    file.add_context_length(config.n_positions)
    file.add_embedding_length(config.n_embd)
    file.add_feed_forward_length(4 * config.n_embd)
    file.add_head_count(config.n_head)
    file.add_layer_norm_eps(config.layer_norm_epsilon)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    file.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    file.add_bos_token_id(config.bos_token_id)
    file.add_eos_token_id(config.eos_token_id)
    for name, weight in model.named_parameters():
        *path, kind = name.split(".")
        layer, part = (f"blk.{path[1]}.", ".".join(path[2:])) if path[0] == "h" else ("", path[0])
        values = weight.T if layer and weight.dim() == 2 else weight
        file.add_tensor(f"{layer}{NAMES[part]}.{kind}", values.detach().contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
