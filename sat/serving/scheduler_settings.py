"""The scheduler's settings. They are apart from it so that `sat --help` can list them without importing torch."""

from dataclasses import dataclass

from sat.config import Config, setting


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(Config):
    """How much a server runs at once, and how much it keeps."""

    max_rows: int = setting(32, "most answers that are generated at once", low=1)
    max_queue: int = setting(256, "most prompts that wait for a row", low=1)
    chunk_tokens: int | None = setting(
        None, "prompt tokens that are read between two steps (default: 256 on a CPU, else 2048)", low=1
    )
    prefix_cache_mb: int = setting(512, "memory for prompts whose beginnings may come again; 0 keeps none", low=0)
    fallback_context: int = setting(8192, "context length of a model that has none, such as BLOOM or T5", low=2)
