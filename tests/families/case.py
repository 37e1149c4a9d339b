"""What a case is, and the sizes that cases share."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import torch

from support import randomize

#: Over 1000 and odd, so that a split divides the vocabulary and pads it.
VOCABULARY, LENGTH, WINDOW = 1003, 14, 4
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = SIZES | TOKENS | {"num_key_value_heads": 2, "max_position_embeddings": 64}
BERT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
DISTIL = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "vocab_size": VOCABULARY}
T5 = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": VOCABULARY}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0}
VIT = SIZES | {"image_size": 12, "patch_size": 4}
MAE = VIT | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
CLIP = {"vision_config": VIT, "projection_dim": 10}
CLIP_TEXT = SIZES | TOKENS | {"hidden_size": 16, "num_hidden_layers": 3, "hidden_act": "gelu"}
TRAINED = {"original_max_position_embeddings": 16}


def rope(rope_type, **values):
    return LLAMA | {"head_dim": 16, "rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **values}}


@dataclass(frozen=True, eq=False)
class Case:
    """A class of transformers with a tiny config, and the facts about it that the shared tests need.

    For other inputs or outputs than those of the `kind`s below, subclass it.
    """

    architecture: str
    kind: str
    settings: dict = field(repr=False)
    _: KW_ONLY
    #: Changes the random model in place before it is saved, say to fill a buffer.
    edit: Callable | None = None
    padding_id: int = 0
    token_types: bool = False
    #: False if the inputs leave no room in the context for new tokens.
    generates: bool = True
    #: False if transformers gives other results for a prompt that is padded on the left, and so must not get one.
    pads_prompts_on_the_left: bool = True
    #: Whether a variant is also sharded over two ranks, as every family is.
    on_two_ranks: bool = False
    #: Options of the config that sat does not read, since they change nothing in this model.
    harmless: tuple[str, ...] = ()
    #: LoRA targets that PEFT can run too: all of them, and a few, with only some parts of a fused layer.
    lora_all: tuple[str, ...] = ("attention", "mlp")
    lora_some: tuple[str, ...] = ("query_key_value:qv", "dense_h_to_4h")
    #: Parts of the names of sat's parameters for which PEFT has no place, as they are outside any layer of their own.
    peft_cannot_hold: tuple[str, ...] = ()
    #: Parts of tensor names as transformers saves them, each with the spelling that an export has.
    export_respells: dict = field(default_factory=dict)
    #: Tensors that the model does not use, which an export may add, drop or change.
    export_differs: tuple[str, ...] = ()

    @property
    def cls(self):
        import transformers

        return getattr(transformers, self.architecture)

    def build(self):
        model = randomize(self.cls(self.cls.config_class(**copy.deepcopy(self.settings)))).eval()
        if self.edit is not None:
            with torch.no_grad():
                self.edit(model)
        return model

    def inputs(self, padded=True):
        """Keywords for our model. The second row is padded on the right."""
        generator = torch.Generator().manual_seed(1)
        ids = torch.randint(4, VOCABULARY - 1, (2, LENGTH), generator=generator)
        real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 5 * padded]])
        if self.kind == "clip":
            ids[torch.arange(2), real.sum(1) - 2] = self.settings["text_config"]["eos_token_id"]
        text = {"input_ids": ids.masked_fill(~real, self.padding_id), "attention_mask": real.long()}
        image = {"image": torch.randn(2, 3, 12, 12, generator=generator)}
        if self.token_types:
            text["token_type_ids"] = torch.randint(2, ids.shape, generator=generator)
        return {
            "decoder": text,
            "encoder": text,
            "seq2seq": text | {"decoder_input_ids": ids[:, 1:].flip(1)},
            "vision": image,
            "mae": image | {"noise": torch.rand(2, 9, generator=generator)},
            "clip": text | image,
        }[self.kind]

    def ours(self, model, inputs):
        return self._at_real_tokens(model(**inputs)[0], inputs)

    def theirs(self, model, inputs):
        output = model(**for_transformers(inputs))
        name = next(name for name in ("logits", "logits_per_image", "last_hidden_state") if name in output)
        return self._at_real_tokens(output[name], inputs)

    def _at_real_tokens(self, output, inputs):
        return output[inputs["attention_mask"].bool()] if self.kind == "decoder" else output


def for_transformers(inputs):
    return {"pixel_values" if key == "image" else key: value for key, value in inputs.items()}
