"""A small vision-language model: a ViT inside a mixin, feeding a frozen GPT-2.

python examples/vision_language.py
python examples/vision_language.py --photos FOLDER --vit google/vit-base-patch16-224 --steps 60

By default a new, tiny ViT learns to have GPT-2 name the colour of a drawn disc. FOLDER has a folder of photos for
each class, and a pretrained ViT stays frozen. The model is saved and loaded again before it captions unseen images.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from sat import AutoModel, BaseMixin, non_conflict
from sat.images import ImageProcessor
from sat.model import ViTModel

#: The image takes the place of this many copies of a character that no caption uses.
SLOTS, PLACEHOLDER = 2, "\0"
PROMPT = PLACEHOLDER * SLOTS + "This is"


class VisionMixin(BaseMixin):
    """Fills the placeholders in the text from the keyword `image`. The length stays, so masks and the cache work."""

    def __init__(self, vit_config, hidden_size, placeholder_id):
        super().__init__()
        self.vit, self.placeholder_id = ViTModel(vit_config), placeholder_id
        self.projection = torch.nn.Linear(self.vit.config.hidden_size, SLOTS * hidden_size)

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, image=None, **kw_args):
        words, cache = old_impl(input_ids, **kw_args), kw_args.get("kv_cache")
        if image is None or (cache is not None and cache.length):  # the cache holds the image already
            return words
        seen = 0.2 * self.projection(self.vit(image)[0][:, 0])  # about as long as a word's embedding
        is_slot = input_ids == self.placeholder_id
        return words.masked_scatter((is_slot & (is_slot.cumsum(1) <= SLOTS))[..., None], seen)


def discs(count):
    for colour in random.choices(["red", "green", "blue"], k=count):
        image, (x, y) = Image.new("RGB", (32, 32), "white"), (random.randint(0, 8) for _ in range(2))
        ImageDraw.Draw(image).ellipse((x, y, x + 23, y + 23), colour)
        yield image, colour


def photos(folder):
    files = sorted(path for path in Path(folder).glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(files) < 40:
        raise SystemExit(f"{folder} needs at least 40 images, in a folder for each class.")
    return [(path, path.parent.name) for path in random.sample(files, len(files))]


def build(vit_name):
    model, args = AutoModel.from_pretrained("gpt2")
    if vit_name:
        vit = AutoModel.from_pretrained(vit_name, task_head="none")[0]
    else:
        sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        vit = ViTModel(sizes, task_head="none", init_method_std=0.2)
        vit.image_processor = ImageProcessor({"image_processor_type": "ViTImageProcessor", "size": 32})
    # A mixin gets settings, not a built model, so that a checkpoint can build it again.
    model.add_mixin("vision", VisionMixin(vit.config, args.hidden_size, *model.tokenizer.encode(PLACEHOLDER)))
    model.get_mixin("vision").vit.load_state_dict(vit.state_dict())
    model.image_processor = vit.image_processor
    return model.train_only("mixins.vision.projection" if vit_name else "vision")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", metavar="FOLDER")
    parser.add_argument("--vit", metavar="NAME", help="a pretrained ViT")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    pairs, model = photos(options.photos) if options.photos else list(discs(220)), build(options.vit)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    for step in range(1, options.steps + 1):
        images, names = zip(*random.sample(pairs[20:], 6), strict=True)
        batch = model.tokenizer([f"{PROMPT} {name}." for name in names])
        labels = batch["input_ids"].clone()
        labels[:, : len(model.tokenizer.encode(PROMPT))] = -100
        loss = model.loss(**batch, **model.image_processor(images), labels=labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = AutoModel.from_pretrained(folder)[0]
    images, names = zip(*pairs[:20], strict=True)
    captions = model.generate([PROMPT] * 20, max_new_tokens=5, stop=".", **model.image_processor(images))
    print(*(f"{name}: This is{caption}." for name, caption in zip(names[:3], captions, strict=False)), sep="\n")
    print(f"{sum(c == f' {name}' for name, c in zip(names, captions, strict=True))} of 20 unseen images named rightly")


if __name__ == "__main__":
    main()
