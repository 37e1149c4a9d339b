"""Run as a script, with the stand-in device on the path: inputs on the CPU must follow the model."""

import fake_cuda  # noqa: F401
import torch

from sat.model import (
    CLIP,
    MAE,
    BartModel,
    BertModel,
    Dinov2Model,
    Idefics3Model,
    LlavaModel,
    ModernBertModel,
    SigLIP,
    T5Model,
    ViTModel,
)
from sat.model.mixins import ScoreHeadMixin
from support import byte_tokenizer, close, ids, tiny

text = {"input_ids": ids(), "attention_mask": (torch.arange(9) >= torch.tensor([[3], [0]])).long()}
image, classes, small = torch.randn(2, 3, 8, 8), torch.tensor([1, 0]), {"image_size": 8, "patch_size": 4}
tower = small | {"vision_num_layers": 2, "vision_hidden_size": 8, "vision_num_attention_heads": 2, "image_token_id": 1}
chats = {"input_ids": torch.tensor([[5, 1, 1, 1, 1, 6], [1, 1, 1, 1, 7, 8]]), "image": image}
decoder = tiny()
decoder.add_mixin("score", ScoreHeadMixin(32))
embedder = tiny(vocab_size=257)
embedder.tokenizer = byte_tokenizer()
for model, calls in [
    (
        decoder,
        [
            lambda m: m.loss(**text),
            lambda m: m.log_probs(**text),
            lambda m: m.side_heads(**text)["score"],
            lambda m: m(**text)[0],
            lambda m: m(**text, labels=ids()).loss,
            lambda m: m(**text, labels=ids()).logits,
            lambda m: m(inputs_embeds=torch.ones(2, 9, 32))[0],
            lambda m: m.loss(ids(), position_ids=torch.arange(9)[None] % 5),
            lambda m: m(ids(), torch.arange(9)[None], torch.ones(1, 1, 9, 9).tril(), labels=ids()).loss,
        ],
    ),
    (
        tiny(BertModel),
        [lambda m: m.loss(**text, labels=ids(), token_type_ids=ids() % 2), lambda m: m(**text, labels=ids()).loss],
    ),
    (tiny(BertModel, task_head="sequence_classification"), [lambda m: m(**text, labels=classes).loss]),
    (
        tiny(BertModel, task_head="question_answering"),
        [lambda m: m(**text, labels=ids()[:, :2] % 9).loss],
    ),
    (tiny(ModernBertModel, local_attention=4, task_head="sequence_classification"), [lambda m: m(**text)[0]]),
    (tiny(task_head="sequence_classification", pad_token_id=0), [lambda m: m(**text, labels=classes).loss]),
    (embedder, [lambda m: m.embed(["a", "bcd"], pooling="weighted_mean")]),
    (tiny(BartModel, task_head="sequence_classification"), [lambda m: m(**text, labels=classes).loss]),
    (
        tiny(BartModel),
        [
            lambda m: m.loss(**text, labels=ids()),
            lambda m: m.generate(**text, max_new_tokens=4, no_repeat_ngram_size=2, forced_eos_token_id=2),
        ],
    ),
    (tiny(Dinov2Model, **small), [lambda m: m(image, bool_masked_pos=torch.eye(2, 4))[0]]),
    (tiny(T5Model), [lambda m: m.loss(**text, labels=ids()), lambda m: m(**text, labels=ids()).loss]),
    (tiny(ViTModel, num_classes=2, **small), [lambda m: m.loss(image, classes), lambda m: m(pixel_values=image)[0]]),
    (
        tiny(MAE, dec_hidden_size=32, dec_num_attention_heads=4, dec_num_layers=1, **small),
        [lambda m: m.loss(image, noise=torch.eye(2, 4))],
    ),
    (tiny(CLIP, text_vocab_size=97, eos_token_id=None, **small), [lambda m: m.loss(**text, image=image)]),
    (tiny(SigLIP, text_vocab_size=97, text_num_layers=1, **small), [lambda m: m.loss(**text, image=image)]),
    *(
        (model, [lambda m: m.loss(**chats), lambda m: m.generate(**chats, max_new_tokens=3)])
        for model in (tiny(LlavaModel, **tower), tiny(Idefics3Model, scale_factor=1, **tower))
    ),
]:
    expected = [call(model) for call in calls]
    assert model.cuda().device.type == "cuda"
    close([call(model).cpu() for call in calls], expected)
