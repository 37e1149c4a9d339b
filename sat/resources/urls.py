"""Names that stand for the URL of a zipped checkpoint, or for a hub repository."""

__all__ = ["MODEL_URLS"]

# Users add their own: MODEL_URLS["my-model"] = "https://example.com/my-model.zip#sha256=<hex>"
MODEL_URLS: dict[str, str] = {}

#: SwissArmyTransformer's short names.
HUB_NAMES = {
    **{name: f"google-bert/{name}" for name in ("bert-base-uncased", "bert-large-uncased")},
    **{name: f"FacebookAI/{name}" for name in ("roberta-base", "roberta-large")},
    **{f"t5-{size}": f"google-t5/t5-{size}" for size in ("small", "base", "large")},
    **{f"deit-{size}": f"facebook/deit-{size}-patch16-224" for size in ("tiny", "small", "base")},
    **{f"mae-vit-{size}": f"facebook/vit-mae-{size}" for size in ("base", "large", "huge")},
    **{name: f"google/{name}" for name in ("vit-base-patch16-224", "vit-base-patch16-224-in21k")},
    "clip": "openai/clip-vit-base-patch32",
    "gpt-neo-1.3B": "EleutherAI/gpt-neo-1.3B",
}
