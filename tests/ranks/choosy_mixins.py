"""Mixins that use other parameters for other data, so that the ranks' backward passes differ, and their settings."""

import torch
from torch import nn

from sat import BaseMixin, non_conflict


class EvenOrOdd(nn.Module):
    """Scales by one of two weights of the same size."""

    def __init__(self):
        super().__init__()
        self.even, self.odd = nn.Parameter(torch.full((32,), 1.1)), nn.Parameter(torch.full((32,), 0.9))

    def forward(self, x, number):
        return x * (self.odd if number % 2 else self.even)


class PicksWeights(BaseMixin):
    def __init__(self):
        super().__init__()
        self.scale = EvenOrOdd()

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        return self.scale(old_impl(input_ids, **kw_args), input_ids[0, 0])


class _Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, EvenOrOdd()

    def forward(self, x):
        return self.scale(self.inner(x), x[0, 2].argmax())


class PicksInALayer(BaseMixin):
    def attach(self, edit):
        edit.wrap("transformer.layers.1.mlp.dense_4h_to_h", _Scaled)


class DropsLayers(BaseMixin):
    """A batch's first token decides which of four layers it skips."""

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        kw_args["output_cross_layer"]["for_later_layers_dropped"] = int(input_ids[0, 0]) % 4
        return old_impl(input_ids, **kw_args)

    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        if kw_args["layer_id"] == kw_args["for_later_layers_dropped"]:
            return hidden_states
        return old_impl(hidden_states, mask, **kw_args)


def _settings(name):
    """With one sample in a micro-batch, the ranks choose differently."""
    return {"mixins": {"choosy": {"class": name}}, "batch_size": 1, "train_iters": 3}


PICKS_WEIGHTS, PICKS_IN_A_LAYER, DROPS_LAYERS = map(_settings, ("PicksWeights", "PicksInALayer", "DropsLayers"))
