"""A user's mixin for the server to run. `sat serve --import` reads this file."""

import torch

from sat import BaseMixin, non_conflict, tokenwise


class Steering(BaseMixin):
    """Adds a random vector, whose entries are about `size`, to the output of each layer's MLP."""

    def __init__(self, layers: int, width: int, size: float):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.vectors = torch.nn.Parameter(size * torch.randn(layers, width, generator=generator))

    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.vectors[kw_args["layer_id"]]


def steered(model, size: float, folder):
    """Return a fork of `model` with the mixin, which is also saved in `folder`."""
    fork = model.fork()
    fork.add_mixin("steering", Steering(model.config.num_layers, model.config.hidden_size, size))
    fork.save_mixin("steering", folder)
    return fork.eval()
