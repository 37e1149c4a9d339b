"""The time and memory that it takes to index a folder of images, beside a sorted os.walk.

python benchmarks/image_index.py [--files 1000000] [--classes 1000] [--repeats 3]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import psutil

from measure import machine, run_python, spread

_LINKS = 1000  # NTFS allows a file 1,023


def make_tree(root: Path, files: int, classes: int) -> None:
    """Hard links to a few tiny JPEGs, named as in ImageNet."""
    from PIL import Image

    for label in range(classes):
        folder = root / f"n{label:08}"
        folder.mkdir()
        for count, number in enumerate(range(label, files, classes)):
            path = f"{folder}/{folder.name}_{number}.JPEG"
            if count % _LINKS == 0:
                Image.new("RGB", (8, 8)).save(original := path)
            else:
                os.link(original, path)


def walk(root: str) -> list[str]:
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
    return sorted(path for path in paths if path.lower().endswith((".jpeg", ".jpg", ".png")))


def index(method: str, root: str) -> None:
    """Runs in a fresh process. Every method imports the same, so that their peaks compare."""
    from PIL import Image

    from sat.data_utils import image_samples
    from sat.images import ImageProcessor

    Image.init()
    options = {"processor": ImageProcessor.for_size((224, 224)), "size": (224, 224)}
    methods = {
        "nothing": list,
        "os.walk, sorted": lambda: walk(root),
        "sat": lambda: image_samples(root, **options),
        "sat, a share of 90%": lambda: image_samples(root, share=(0.0, 0.9), **options),
    }
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    found = methods[method]()
    seconds, kept = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    print(json.dumps({"seconds": seconds, "kept": kept, "count": len(found)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=1000, help="1 puts all files in one folder")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return index(*args.child)
    print(f"{machine()}\n{args.files:,} files in {args.classes:,} folders, with a warm file cache\n")
    print("| Method | Files | Seconds | Peak MiB | Kept MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        make_tree(Path(root), args.files, args.classes)
        floor = run_python(__file__, "--child", "nothing", root, watch_memory=True).private
        for method in ("os.walk, sorted", "sat", "sat, a share of 90%"):
            watched = run_python(__file__, "--child", method, root, watch_memory=True)
            seconds = [run_python(__file__, "--child", method, root).result["seconds"] for _ in range(args.repeats)]
            peak, kept = (watched.private - floor) / 2**20, watched.result["kept"] / 2**20
            print(f"| {method} | {watched.result['count']:,} | {spread(seconds)} | {peak:.0f} | {kept:.0f} |")


if __name__ == "__main__":
    main()
