"""A torch that lacks one of the private names gives the same results, by the plain paths."""

import torch

from sat import torch_private
from sat.model import LLaMAModel, MixtralModel
from support import close, gradients, ids, python, tiny_args


def results():
    """Train, decode and read deferred logits, at sizes that take the special kernels."""
    found = {}
    sizes = {"hidden_size": 512, "num_layers": 1, "inner_hidden_size": 512, "max_sequence_length": 80}
    for cls, settings in ((LLaMAModel, sizes), (MixtralModel, {"num_experts": 4})):
        torch.manual_seed(0)
        model, tokens = cls(tiny_args(**settings)), ids(3, 50)
        output = model(tokens, labels=tokens)
        found[cls.__name__] = gradients(model, output.loss) | {
            "logits": output.logits.detach().clone(),
            "loss": model.loss(tokens).detach(),
            "tokens": model.generate(tokens[:, :5], max_new_tokens=4),
        }
    return found


def test_this_torch_has_every_name():
    assert torch_private.AVAILABLE


def test_the_fallbacks_give_the_same_results(tmp_path):
    program = f"""
import torch
name = torch._C._len_torch_dispatch_stack
del torch._C._len_torch_dispatch_stack
from sat import torch_private
torch._C._len_torch_dispatch_stack = name  # torch itself needs it
from sat.kernels import native
with torch.no_grad():
    assert not (torch_private.AVAILABLE or torch_private.HAS_ONEDNN or native.is_usable())
import test_torch_private
torch.save(test_torch_private.results(), {str(tmp_path / "results.pt")!r})
"""
    run = python("-c", program)
    assert run.returncode == 0, run.stderr
    close(torch.load(tmp_path / "results.pt"), results())
