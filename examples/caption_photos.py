"""Writes a chat for each photo in a folder of classes, as data for `examples/configs/photo-lora.yaml`.

python examples/caption_photos.py PHOTOS/train runs/photos/train.jsonl

PHOTOS/train has a folder of photos for each class. A caption is one model-written sentence with the class's name in it.
"""

import argparse
import json
import os
from pathlib import Path

QUESTION, CAPTION = "Caption this photo.", "From the garden album: {}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, metavar="FOLDER")
    parser.add_argument("output", type=Path, metavar="FILE.jsonl")
    options = parser.parse_args()
    files = sorted(path for path in options.photos.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not files:
        parser.error(f"{options.photos} needs a folder of photos for each class")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with open(options.output, "w", encoding="utf-8") as output:
        for path in files:
            messages = [
                {"role": "user", "content": QUESTION},
                {"role": "assistant", "content": CAPTION.format(path.parent.name)},
            ]
            image = os.path.relpath(path.resolve(), options.output.parent.resolve())  # from the data file's folder
            print(json.dumps({"messages": messages, "images": [image]}), file=output)
    print(f"Wrote {len(files)} chats to {options.output}.")


if __name__ == "__main__":
    main()
