"""Tiny models and small tools for the tests."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from sat.helpers import get_free_port
from sat.model import GPT2Model

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("SAT_TEST_DATA", ROOT.parent / "shared"))
TINY = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 97, "max_sequence_length": 48}


def sat_checkpoint(name):
    folder = SHARED / "sat-checkpoints" / name
    if not folder.is_dir():
        pytest.skip(f"needs {folder}, a checkpoint written by the original SwissArmyTransformer")
    return folder


def tiny_args(**settings):
    return argparse.Namespace(**TINY | settings)


def randomize(module, seed=0, trainable_only=False):
    """Biases and norms too: at their usual zeros and ones, many faults change nothing."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if trainable_only and not parameter.requires_grad:
                continue
            is_gain = parameter.dim() == 1 and (name.endswith("weight") or "magnitude" in name)
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + is_gain)
    return module


def tiny(cls=GPT2Model, seed=0, **settings):
    return randomize(cls(tiny_args(**settings)), seed).eval()


def tiny_hf(seed=0, **settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 97, "n_positions": 48}
    config = GPT2Config(**sizes | {"bos_token_id": 1, "eos_token_id": 1} | settings)
    return randomize(GPT2LMHeadModel(config), seed).eval()


def ids(batch=2, length=9, vocab=97, seed=1):
    return torch.randint(2, vocab, (batch, length), generator=torch.Generator().manual_seed(seed))


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def differ(a, b):
    return (a - b).abs().max() > 1e-3


def plain_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


def greedy(model, prompt, steps, **keywords):
    """The plain way: no cache, no padding, the whole sequence each time."""
    with torch.no_grad():
        for _ in range(steps):
            prompt = torch.cat([prompt, model(prompt, attention_mask=-1, **keywords)[0][:, -1:].argmax(-1)], 1)
    return prompt


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def byte_tokenizer():
    """A token for each byte, so that most characters take several, and an end token with the id 256."""
    import tokenizers

    from sat.tokenization import Tokenizer

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return Tokenizer(backend)


def python(*arguments, **options):
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "examples")])}
        | options.pop("env", {})
    )
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, **{"timeout": 600} | options)


def torchrun(ranks, *arguments, **options):
    launch = ["--master-addr", "127.0.0.1", "--master-port", get_free_port(), "--nproc-per-node", ranks]
    return python("-m", "torch.distributed.run", *launch, *arguments, env={"OMP_NUM_THREADS": "1"}, **options)


class Operations(TorchDispatchMode):
    """Records each operation that torch runs, with the shapes that it returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple | list) else [result]
        self.seen.append((str(function), [x.shape for x in results if isinstance(x, torch.Tensor)], args))
        return result

    def count(self, fragment):
        return sum(fragment in name for name, _, _ in self.seen)

    def largest(self, last_dim):
        return max(shape.numel() for _, shapes, _ in self.seen for shape in shapes if shape[-1:] == (last_dim,))
