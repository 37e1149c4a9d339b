"""Names that stand for the URL of a zipped checkpoint."""

__all__ = ["MODEL_URLS"]

# Users add their own: MODEL_URLS["my-model"] = "https://example.com/my-model.zip#sha256=<hex>"
MODEL_URLS: dict[str, str] = {}
