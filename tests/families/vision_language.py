"""The cases of SigLIP, and of the language models that read images."""

import torch

from families.case import LLAMA, SIZES, TOKENS, VIT, VOCABULARY, WINDOW, Case

IMAGE_TOKEN = VOCABULARY - 1
TOWER = VIT | {"hidden_size": 16, "intermediate_size": 24}
SIGLIP_TEXT = SIZES | TOKENS | {"hidden_size": 16, "num_hidden_layers": 3, "projection_size": 32}
#: The text model's options are read by its own family, whose case checks them.
TEXT_OPTIONS = (*LLAMA, "hidden_act", "rms_norm_eps", "rope_parameters", "attention_dropout", "attention_bias")
TEXT_OPTIONS += ("mlp_bias", "head_dim", "tie_word_embeddings")


class ImageChatCase(Case):
    """The first row has two tiles, and the second has one. Tests that take only the ids see a text model."""

    def inputs(self, padded=True):
        inputs, vision = super().inputs(padded), self.settings["vision_config"]
        count = (vision["image_size"] // vision["patch_size"] // self.settings.get("scale_factor", 1)) ** 2
        if "Llava" in self.architecture:
            count += "siglip" not in vision["model_type"]
            count -= self.settings.get("vision_feature_select_strategy") != "full"
        for row, start in ((0, 1), (0, 2 + count), (1, 2)):
            inputs["input_ids"][row, start : start + count] = IMAGE_TOKEN
        side = vision["image_size"]
        return inputs | {"image": torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(2))}

    def theirs(self, model, inputs):
        if "Llava" not in self.architecture:
            inputs = inputs | {"image": padded_by_row(inputs["image"])}
        return super().theirs(model, inputs)


def padded_by_row(tiles):
    return torch.cat([tiles, 0 * tiles[:1]]).unflatten(0, (2, 2))


def idefics3(name, text=LLAMA, vision=None, **settings):
    parts = {"text_config": {"model_type": "llama"} | text, "vision_config": TOWER | (vision or {"image_size": 16})}
    settings = {"image_token_id": IMAGE_TOKEN, "scale_factor": 2, "pad_token_id": 0} | parts | settings
    return ImageChatCase(
        f"{name}ForConditionalGeneration", "decoder", settings, harmless=(*TEXT_OPTIONS, "_pad_token_id")
    )


def llava(text, tower, vision=None, **settings):
    vision = TOWER | {"model_type": f"{tower}_vision_model", "image_size": 8, "num_hidden_layers": 3} | (vision or {})
    return ImageChatCase(
        "LlavaForConditionalGeneration",
        "decoder",
        {"text_config": text, "vision_config": vision, "image_token_index": IMAGE_TOKEN} | settings,
        harmless=(*TEXT_OPTIONS, "image_seq_length", "projection_dim", "vision_config.vocab_size"),
        export_respells={"vision_tower.": "vision_tower.vision_model."},
    )


QWEN = LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
FAMILIES = {
    "siglip": Case(
        "SiglipModel",
        "clip",
        {"vision_config": VIT, "text_config": SIGLIP_TEXT},
        edit=lambda model: model.logit_scale.fill_(1.5),
        peft_cannot_hold=("logit_", "pooling.pro"),
    ),
    "idefics3": idefics3("Idefics3"),
    "smolvlm": idefics3("SmolVLM", vision={"image_size": 26}, scale_factor=3, tie_word_embeddings=True),
    "llava": llava(LLAMA | {"model_type": "llama"}, "clip"),
}
VARIANTS = {
    "siglip-spare-pixels": Case(
        "SiglipModel", "clip", {"vision_config": VIT | {"patch_size": 5}, "text_config": SIGLIP_TEXT}
    ),
    "llava-interleave": llava(
        QWEN | {"tie_word_embeddings": True},
        "siglip",
        {"vision_use_head": False, "image_size": 9},
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    ),
    "llava-layers": llava(
        LLAMA | {"model_type": "mistral", "sliding_window": WINDOW},
        "siglip",
        vision_feature_layer=[1, -2],
        multimodal_projector_bias=False,
        projector_hidden_act="silu",
    ),
}
