"""Trains nothing but one steering vector by GRPO, on the problems of configs/grpo-arithmetic.yaml.

python examples/steering_by_reward.py
"""

from pathlib import Path

import torch
import yaml

import sat


class Steering(sat.BaseMixin):
    """Adds one learnt vector to what every layer's MLP gives."""

    def __init__(self, width):
        super().__init__()
        self.vector = torch.nn.Parameter(torch.zeros(width))

    @sat.tokenwise
    @sat.non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + self.vector


def train(**changes):
    config = yaml.safe_load((Path(__file__).parent / "configs/grpo-arithmetic.yaml").read_text())
    config |= {"lr": 0.01, "save": "runs/steering"} | changes
    model, _ = sat.AutoModel.from_pretrained(config.pop("model"))
    model.add_mixin("steering", Steering(model.config.hidden_size))
    return sat.train(config, model)


if __name__ == "__main__":
    print(train().generate([{"role": "user", "content": "What is 31 - 14?"}], max_new_tokens=24))
