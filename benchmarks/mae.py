"""A ViT-B MAE training step beside transformers, each in fresh processes, and whether the loader keeps ahead of it.

python benchmarks/mae.py [PHOTOS] [--batch 8] [--device cuda]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import machine, peak_bytes, run_python, spread

MODEL = "facebook/vit-mae-base"


def build(side, device):
    """The model and its loss. The positions are fixed on both sides."""
    if side == "transformers":
        from transformers import ViTMAEForPreTraining

        model = ViTMAEForPreTraining.from_pretrained(MODEL).to(device)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("position_embeddings" not in name and "pos_embed" not in name)
        return model, lambda image, noise: model(image, noise=noise).loss
    from sat import AutoModel

    model, _ = AutoModel.from_pretrained(MODEL, device=device)
    return model, lambda image, noise: model.loss(image, noise=noise)


def work(args):
    import torch

    model, loss_of = build(args.side, args.device)
    trained = [p for p in model.train().parameters() if p.requires_grad]
    optimizer, (image, noise) = torch.optim.AdamW(trained, 1e-5, fused=True), torch.load(args.inputs)
    result = {"losses": [], "norms": [], "seconds": []}
    for _ in range(args.steps):
        start, loss = time.perf_counter(), loss_of(image.to(args.device), noise.to(args.device))
        loss.backward()
        result["norms"].append(torch.nn.utils.get_total_norm([p.grad for p in trained]).item())
        optimizer.step()
        optimizer.zero_grad()
        result["losses"].append(loss.item())
        result["seconds"].append(time.perf_counter() - start)
    print(json.dumps(result | {"peak": peak_bytes(args.device)}))


def gradient_gap(image, noise, folder):
    """The largest difference in any gradient, over the largest gradient. Ours get their names through an export."""
    (ours, our_loss), (theirs, their_loss) = (build(side, "cpu") for side in ("sat", "transformers"))
    our_loss(image, noise).backward()
    their_loss(image, noise).backward()
    for parameter in ours.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    ours.save_pretrained(folder, "hf")
    renamed = dict(type(theirs).from_pretrained(folder).named_parameters())
    pairs = [(renamed[name].detach(), p.grad) for name, p in theirs.named_parameters() if p.requires_grad]
    return max((a - b).abs().max() for a, b in pairs) / max(b.abs().max() for _, b in pairs)


def load(source, count):
    """Batches as the trainer gets them from one worker. Returns the images, and how many come in a second."""
    from sat.data_utils import Stream, image_samples
    from sat.images import ImageProcessor

    processor = ImageProcessor.for_size((224, 224))
    stream = Stream([image_samples(source, processor=processor, size=(224, 224), augment=True)], seed=0)
    start, pixels = time.perf_counter(), [stream[at]["pixels"] for at in range(count)]
    return processor, pixels, count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", default="generated-images")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5, help="in each process; the first is not timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--inputs", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return work(args)
    import torch

    from sat.images.drawing import draw_scene

    print(machine("transformers"))
    results = {"sat": [], "transformers": []}
    with tempfile.TemporaryDirectory() as scratch:
        processor, pixels, rate = load(args.photos, max(args.batch, 200))
        for number in range(20):  # about the size of ImageNet's files
            draw_scene(number, "circle", 500).crop((0, 60, 500, 435)).save(Path(scratch, f"{number}.jpg"), quality=95)
        large_rate = load(scratch, 200)[2]
        noise = torch.rand(args.batch, 196, generator=torch.Generator().manual_seed(0))
        torch.save(
            [processor.normalize(torch.stack(pixels[: args.batch])), noise], inputs := Path(scratch, "inputs.pt")
        )
        shared = [f"--inputs={inputs}", f"--device={args.device}", f"--steps={args.steps}"]
        for _ in range(args.rounds):
            for side, runs in results.items():
                runs.append(run_python(__file__, "--side", side, *shared).result)
        image, noise = torch.load(inputs)
        print(f"Gradients differ by {gradient_gap(image[:2], noise[:2], Path(scratch, 'model')):.1e} of the largest.")
    ours, theirs = (runs[0] for runs in results.values())
    gaps = {
        key: max(abs(a / b - 1) for a, b in zip(ours[key], theirs[key], strict=True)) for key in ("losses", "norms")
    }
    if max(gaps.values()) > 1e-3:
        raise SystemExit(f"The sides do other work: {ours} against {theirs}.")
    print(f"Over {args.steps} steps, losses differ by {gaps['losses']:.1e} and gradient norms by {gaps['norms']:.1e}.")
    seconds = [[value for run in runs for value in run["seconds"][1:]] for runs in results.values()]
    peaks = [[run["peak"] / 1e6 for run in runs] for runs in results.values()]
    print("\n| | sat | transformers | Ratio |\n|---|---|---|---|")
    for label, (a, b), digits in (("Seconds a step", seconds, 2), ("Peak MB", peaks, 0)):
        print(f"| {label} | {spread(a, digits)} | {spread(b, digits)} | {median(a) / median(b):.2f} |")
    print(
        f"\nThe model takes {args.batch / median(seconds[0]):.1f} images a second. One loader process gives "
        f"{rate:.0f} of these, and {large_rate:.0f} JPEGs of 500 x 375."
    )


if __name__ == "__main__":
    main()
