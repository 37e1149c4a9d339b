"""ModernBERT, DINOv2 and BART beside transformers, at their published base sizes with random weights.

python benchmarks/encoders.py [--rounds N]

The two sides take turns, and each figure is the best of its rounds.
"""

import argparse
import tempfile
import time

import torch
import transformers

from measure import machine
from sat import AutoModel

BART_BASE = {"d_model": 768, "encoder_layers": 6, "decoder_layers": 6, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072}
BART_BASE |= {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
SUMMARY = {"num_beams": 4, "no_repeat_ngram_size": 3, "min_new_tokens": 30, "max_new_tokens": 32}


def both(theirs):
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return AutoModel.from_pretrained(folder)[0], theirs.eval()


def compare(what, models, work, rounds):
    seconds = [[], []]
    for _ in range(rounds):
        for model, times in zip(models, seconds, strict=True):
            start = time.perf_counter()
            work(model)
            times.append(time.perf_counter() - start)
    ours, theirs = map(min, seconds)
    print(f"{what}: {ours:.2f} s, and {theirs:.2f} s in transformers: {theirs / ours:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine("transformers"))
    torch.manual_seed(0)
    short, long, images = torch.randint(5, 999, (4, 128)), torch.randint(5, 999, (1, 4096)), torch.randn(4, 3, 224, 224)

    # Six of ModernBERT's 22 layers, which have the same mix of local and global ones.
    models = both(transformers.ModernBertForSequenceClassification(transformers.ModernBertConfig(num_hidden_layers=6)))
    labels = torch.tensor([0, 1, 1, 0])
    compare("ModernBERT, gradients of 4 x 128", models, lambda m: m(short, labels=labels).loss.backward(), rounds)
    with torch.no_grad():
        compare("ModernBERT, 4 x 128 tokens", models, lambda model: model(short), rounds)
        compare("ModernBERT, 4,096 tokens", models, lambda model: model(long), rounds)
        small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        compare("DINOv2-small, 4 images", both(transformers.Dinov2Model(small)), lambda model: model(images), rounds)
        models = both(transformers.BartForConditionalGeneration(transformers.BartConfig(**BART_BASE)))
        compare("BART-base, 32 tokens in 4 beams", models, lambda model: model.generate(short[:1], **SUMMARY), rounds)


if __name__ == "__main__":
    main()
