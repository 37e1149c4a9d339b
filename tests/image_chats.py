"""Tiny checkpoints of Idefics3 and LLaVA with their processors, as transformers saves them, and chats with images."""

import base64
import functools
import io
import json

import numpy as np
import tokenizers
import transformers
from PIL import Image

from families.case import LLAMA
from families.vision_language import TOWER
from support import byte_tokenizer, randomize

#: The first keeps the order of the parts. The second puts images first, reads only parts, and writes no start token.
TEMPLATES = {
    "idefics3": "<s>{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
    "llava": "{% for m in messages %}{{ m.role }}:{% for p in m.content | selectattr('type', 'equalto', 'image') %}"
    "{{ '<image>\n' }}{% endfor %}{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
}
MARKERS = ["<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
MARKERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
START, END, IMAGE = 257, 258, 259
TEXT = LLAMA | {"model_type": "llama", "vocab_size": 270, "max_position_embeddings": 512}
TEXT |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": 256}


@functools.cache
def saved(family, root):
    """The folder of a model and its processor. It is shared, so copy it before any edit."""
    backend = byte_tokenizer().backend
    backend.add_special_tokens(MARKERS)
    if family == "llava":
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<|endoftext|>", "padding_side": "left"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    if family == "llava":
        tower = TOWER | {"model_type": "clip_vision_model", "image_size": 8}
        config = transformers.LlavaConfig(text_config=dict(TEXT), vision_config=tower, image_token_index=IMAGE)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
        counting = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        processor = transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATES[family], **counting)
    else:
        tower = TOWER | {"image_size": 16}
        config = transformers.Idefics3Config(text_config=dict(TEXT), vision_config=tower, image_token_id=IMAGE)
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATES[family])
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(root / family)
    processor.save_pretrained(root / family)
    return root / family


def their_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()


def their_inputs(folder, chats, add_generation_prompt=True):
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    return dict(processor.apply_chat_template(chats, add_generation_prompt=add_generation_prompt, **options))


def picture(seed):
    """Noise in a shape that depends on the seed, so that the pictures have different numbers of tiles."""
    width, height = [(30, 30), (40, 12), (11, 37)][seed % 3]
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def message(role, *parts):
    """A message of texts and images. None stands for an image part that holds no image."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": [{key: v for key, v in part.items() if v is not None} for part in content]}


def user(*parts):
    return message("user", *parts)


def write_records(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_chats(folder, count=8):
    """Write chats of none, one and two images, as TRL's data has them, and return their file and the whole chats."""
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    records, chats = [], []
    for number in range(count):
        images = [picture(10 * number + index) for index in range((number + 1) % 3)]
        names = [f"photos/{number}-{index}.png" for index in range(len(images))]
        for image, name in zip(images, names, strict=True):
            image.save(folder / name)
        answer = message("assistant", f"It is {number}" + "!" * number)
        records.append({"messages": [user(*[None] * len(images), "What?"), answer], "images": names})
        chats.append([user(*images, "What?"), answer])
    return write_records(folder / "chats.jsonl", records), chats
