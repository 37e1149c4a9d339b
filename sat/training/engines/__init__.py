"""The engines, which turn a task's loss into new weights on one rank or many, and the table that chooses one.

To add an engine, subclass `Engine` and give it a row in `ENGINES`. The rest of the trainer asks an engine what it does,
as with `shards_parameters`, and never which one it is.
"""

from collections.abc import Callable

from sat.training.config import TrainConfig
from sat.training.engines.base import Engine
from sat.training.engines.ddp import DDPEngine
from sat.training.engines.fsdp import FSDPEngine
from sat.training.engines.pipeline import PipelineDDPEngine, PipelineZeroEngine
from sat.training.engines.zero import ZeroEngine
from sat.training.engines.zero3 import Zero3Engine

#: Each engine, with the configs that it serves. The first match is taken. Tensor parallelism is part of the model,
#: and works under all of them.
ENGINES: dict[type[Engine], Callable[[TrainConfig], bool]] = {
    FSDPEngine: lambda config: config.fsdp,
    PipelineZeroEngine: lambda config: config.stages > 1 and config.zero_stage > 0,
    PipelineDDPEngine: lambda config: config.stages > 1,
    Zero3Engine: lambda config: config.zero_stage == 3,
    ZeroEngine: lambda config: config.zero_stage > 0,
    DDPEngine: lambda config: True,
}


def engine_class(config: TrainConfig) -> type[Engine]:
    """Return the engine that runs this config."""
    return next(engine for engine, serves in ENGINES.items() if serves(config))
