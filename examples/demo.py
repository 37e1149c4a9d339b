"""Load GPT-2, change it with a mixin, split it in two, and run the shards on two processes.

python examples/demo.py [MODEL]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from sat import AutoModel, BaseMixin, non_conflict
from sat.helpers import get_free_port

PROMPT, NEW_TOKENS = "On my first day in the city, I went to the", 24


class Obsession(BaseMixin):
    """Nudges one layer's output towards a word."""

    def __init__(self, token_id, layer, strength):
        super().__init__()
        self.token_id, self.layer, self.strength = token_id, layer, strength

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        output = old_impl(hidden_states, mask, **kw_args)
        word = self.transformer.word_embeddings(kw_args["position_ids"].new_tensor(self.token_id))
        return output + self.strength * word if kw_args["layer_id"] == self.layer else output


def run(*arguments):
    return subprocess.run([*map(str, arguments)], check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def main(name="gpt2"):
    model, _ = AutoModel.from_pretrained(name)
    plain = model.generate(PROMPT, max_new_tokens=NEW_TOKENS)
    print(f"1. {name}:\n{PROMPT}{plain}\n")

    model.add_mixin("obsession", Obsession(model.tokenizer.encode(" ocean")[0], layer=5, strength=6.0))
    steered = model.generate(PROMPT, max_new_tokens=NEW_TOKENS)
    print(f"2. With a mixin that dwells on the ocean:\n{PROMPT}{steered}\n")
    print(f"3. model.explain():\n{model.explain()}\n")

    with tempfile.TemporaryDirectory() as folder:
        whole, halves = Path(folder, "whole"), Path(folder, "halves")
        model.save_pretrained(whole)
        print(
            f"4. sat-split-mp:\n{run(Path(sys.executable).with_name('sat-split-mp'), whole, halves, '--mp', 2)}",
            flush=True,
        )
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-port",
            get_free_port(),
        ]
        options = ["--max-new-tokens", NEW_TOKENS, "--device", "cpu", "--import", __file__]
        sharded = run(*torchrun, "-m", "sat", "generate", halves, PROMPT, *options).removesuffix("\n")
    print(f"5. The shards, with the mixin, on two processes:\n{PROMPT}{sharded}\n")
    if sharded != steered or steered == plain:
        sys.exit("The shards gave another text." if sharded != steered else "The mixin changed nothing.")
    print("The text is the same.")


if __name__ == "__main__":
    main(*sys.argv[1:])
