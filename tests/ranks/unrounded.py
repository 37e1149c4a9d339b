"""Runs that learn nothing, under ZeRO in bf16 and then in other layouts. They must end with the weights of `base`."""

import pytest

import sat
from runs import BASE
from sat.errors import ConfigError
from support import close

RUN = BASE | {"model": "base", "bf16": True, "freeze_layers": 1, "lr": 0, "train_iters": 2}
ZERO_INIT = {"zero_stage": 3, "zero_init": True}
LAYOUTS = [
    (ZERO_INIT, {"model_parallel_size": 2}),  # first, since zero_init must work before anything has started DeepSpeed
    ({"zero_stage": 1}, ZERO_INIT),
    ({"model_parallel_size": 2}, ZERO_INIT),
]

if __name__ == "__main__":
    for number, (first, second) in enumerate(LAYOUTS):
        settings = RUN | {"save": f"run{number}"}
        sat.train(settings | first | {"exit_interval": 1})
        with pytest.raises((ConfigError, sat.mpu.failures.RankError), match="other weights"):
            sat.train(settings | second | {"model": "other"})
        model = sat.train(settings | second)
        whole = {"overwrite_args": {"model_parallel_size": 1}}
        saved, base = (sat.AutoModel.from_pretrained(name, **whole)[0] for name in (settings["save"], "base"))
        close(saved.state_dict(), base.state_dict(), 0)
        if "zero_stage" in second:
            close(model.state_dict(), base.state_dict(), 0)
