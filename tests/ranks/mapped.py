"""ZeRO from the weights in `mapped`, which the hub's cache holds, and from the same ones in `copied`."""

from unittest import mock

import sat
from runs import BASE, weights
from sat.checkpoint import mapping
from support import close

LORA = {"bf16": True, "mixins": {"lora": {"class": "LoraMixin", "r": 2}}, "train_only": "lora"}
RUNS = [{"zero_stage": 2, "bf16": True}, {"zero_stage": 3, "bf16": True}, {"zero_stage": 1, **LORA}]

if __name__ == "__main__":
    for number, settings in enumerate(RUNS):
        models = []
        for name in ("mapped", "copied"):
            config = BASE | settings | {"model": {"name": name, "dtype": "auto"}, "train_iters": 2}
            with mock.patch.object(mapping, "map_bytes", wraps=mapping.map_bytes) as map_bytes:
                models.append(sat.train(config | {"save": f"{name}{number}"}))
            assert map_bytes.called == (name == "mapped"), settings
        close(models[0].state_dict(), models[1].state_dict(), 0)
        close(weights(f"mapped{number}"), weights(f"copied{number}"), 0)
