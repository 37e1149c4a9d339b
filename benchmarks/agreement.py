"""Published weights in sat and in transformers, each with its own tokenizer or image processor. Downloads 9 GB.

python benchmarks/agreement.py [--sst2 dev.tsv] [--photos FOLDER] [NAME ...]

It fails if any output differs by more than 1e-3, or any generated text at all.
"""

import argparse
import csv
import importlib.util
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image

from measure import machine
from sat import AutoModel
from sat.generation import GenerationOptions
from sat.generation.chats import encode_chats

TOLERANCE = 1e-3
TEXTS = [
    "Marie Curie moved from Warsaw to Paris in 1891, and later taught at the Sorbonne.",
    "A dull, overlong film; I wouldn't see it again.",
    "Café prices rose 3.5% in São Paulo!",
]
TASKS = [
    "translate English to German: The house is wonderful, and the garden is large.",
    "translate English to French: Where is the station?",
    f"summarize: {' '.join(TEXTS)}",
]
QUESTIONS = ["Where did Marie Curie teach?", "When did she move?", "By how much did prices rise?"]
ARTICLE = (
    "The town's old ferry made its last crossing on Sunday, after ninety years on the river. Hundreds of people lined "
    "both banks to watch it. The council decided in March to retire the boat, because a new bridge two miles upstream "
    "had taken most of its passengers, and repairs to its hull would have cost more than a million pounds. The "
    "captain, who has steered it since 1998, said that he would miss the early mornings most. A group of volunteers "
    "hopes to buy the ferry and turn it into a floating museum. They have until the end of the year to raise the "
    "money, and have so far collected about a third of it. The council has promised them a mooring free of charge."
)


def load(name):
    """Our model, and theirs from the same files."""
    ours = AutoModel.from_pretrained(name)[0]
    config = transformers.AutoConfig.from_pretrained(ours.provenance.source)
    theirs = getattr(transformers, config.architectures[0]).from_pretrained(ours.provenance.source, dtype=torch.float32)
    return ours, theirs, ours.provenance.source


def gap(ours, theirs):
    return float((ours - theirs).abs().max())


def encoder(name, options):
    ours, theirs, folder = load(name)
    tokenizer, gaps = transformers.AutoTokenizer.from_pretrained(folder), []
    for texts in ([TEXTS], [TEXTS, TEXTS[::-1]]):
        expected = theirs(**tokenizer(*texts, padding=True, return_tensors="pt")).logits
        gaps.append(gap(ours(**ours.tokenizer(*texts))[0], expected))
    if "sst-2" not in name or not options.sst2:
        return max(gaps), True, "single texts and pairs"
    with open(options.sst2, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    right = torch.zeros(2)
    for start in range(0, len(rows), 32):
        texts, labels = zip(*((row["sentence"], int(row["label"])) for row in rows[start : start + 32]), strict=True)
        logits = ours(**ours.tokenizer(texts))[0], theirs(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        right += (torch.stack(logits).argmax(-1) == torch.tensor(labels)).sum(1)
        gaps.append(gap(*logits))
    return max(gaps), bool(right[0] == right[1]), f"{right[0]:.0f} and {right[1]:.0f} of {len(rows)} right"


def encoder_decoder(name, options):
    ours, theirs, folder = load(name)
    tokenizer, same = transformers.AutoTokenizer.from_pretrained(folder), True
    batch = tokenizer(TASKS, padding=True, return_tensors="pt")
    for beams in (4, 1):
        answers = theirs.generate(**batch, max_new_tokens=40, num_beams=beams)
        texts = ours.generate(TASKS, max_new_tokens=40, num_beams=beams)
        same &= texts == [text.partition("</s>")[0] for text in tokenizer.batch_decode(answers[:, 1:])]
    logits = ours(**ours.tokenizer(TASKS), decoder_input_ids=answers)[0]
    return gap(logits, theirs(**batch, decoder_input_ids=answers).logits), same, f"greedy and 4 beams: {texts[0]!r}"


def decoder(name, options):
    ours, theirs, folder = load(name)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(folder), " ".join(TEXTS * 7)  # past Neo's window
    if tokenizer.chat_template:
        prompt = [{"role": "user", "content": "What is the capital of France?"}]
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    else:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    answer, text = theirs.generate(ids, max_new_tokens=24, do_sample=False), ours.generate(prompt, max_new_tokens=24)
    same = text == tokenizer.decode(answer[0, ids.size(1) :], skip_special_tokens=True)
    return gap(ours(answer)[0], theirs(answer).logits), same, f"{answer.size(1)} tokens: {text[:50]!r}"


def answers(name, options):
    ours, theirs, folder = load(name)
    tokenizer, questions = transformers.AutoTokenizer.from_pretrained(folder), list(QUESTIONS)
    contexts = [" ".join(TEXTS)] * len(questions)
    batch = tokenizer(questions, contexts, padding=True, return_tensors="pt")
    output = theirs(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    expected = torch.stack([output.start_logits, output.end_logits], -1)
    found = [answer.text for answer in ours.answer(questions, contexts)]
    spans = [
        (batch.token_to_chars(row, first).start, batch.token_to_chars(row, last).end)
        for row, (first, last) in enumerate(expected.argmax(1).tolist())
    ]
    same = found == [contexts[0][start:end] for start, end in spans]
    far = ours.answer(questions[0], " ".join([TEXTS[1]] * 100 + TEXTS)).text
    return gap(ours(**ours.tokenizer(questions, contexts))[0], expected), same, f"{found}; in windows {far!r}"


def summary(name, options):
    """The text is written with the checkpoint's own generation settings, on both sides."""
    ours, theirs, folder = load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(ARTICLE, return_tensors="pt")
    written, text = theirs.generate(**batch), ours.generate(ARTICLE)
    same = text == tokenizer.decode(written[0], skip_special_tokens=True)
    logits = ours(**ours.tokenizer(ARTICLE), decoder_input_ids=written)[0]
    return (
        gap(logits, theirs(**batch, decoder_input_ids=written).logits),
        same,
        f"{written.size(1)} tokens: {text[:60]!r}",
    )


def embeddings(name, options):
    """The other side is sentence-transformers if that is installed, and else its steps for this model, written out."""
    ours, theirs, folder = load(name)
    texts = [*TEXTS, *TASKS, "", ARTICLE * 3]
    if importlib.util.find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        other = "sentence-transformers"
        expected = SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True)
    else:
        tokenizer, other = transformers.AutoTokenizer.from_pretrained(folder), "transformers' normalised mean"
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        total = (theirs(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        expected = torch.nn.functional.normalize(total)
    return gap(ours.embed(texts), expected), True, f"{len(texts)} texts, one cut to 256 tokens, against {other}"


def image_features(name, options):
    ours, theirs, folder = load(name)
    files = sorted(path for path in Path(options.photos or "").rglob("*.JPEG") if options.photos)[::5][:12]
    images = [Image.open(file) for file in files] or [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50)]
    expected = theirs(**transformers.BitImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    output = ours(**ours.image_processor(files or images))
    gaps = [gap(output[0], expected.last_hidden_state), gap(output.heads["pooled"], expected.pooler_output)]
    for size in ((518, 518), (280, 392)):
        image = ours.image_processor(images[:1], size=size)["image"]
        gaps.append(gap(ours(image)[0], theirs(image).last_hidden_state))
    what = f"{len(files)} photos" if files else "a drawn image"
    return max(gaps), True, f"{what}, also at 518 x 518 and 280 x 392"


def decoder_in_fp64(name, options):
    """For logits near 1000, on which transformers' own two attention kernels differ by 0.04 in fp32."""
    in_fp32, same, note = decoder(name, options)
    ours, theirs, folder = load(name)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(" ".join(TEXTS * 7), return_tensors="pt")["input_ids"]
    return gap(ours.double()(ids)[0], theirs.double()(ids).logits), same, f"in fp64, and {in_fp32:.1e} in fp32; {note}"


def vision(name, options):
    ours, theirs, folder = load(name)
    files = sorted(path for path in Path(options.photos or "").rglob("*.JPEG") if options.photos)[::5][:12]
    images = [Image.open(file) for file in files] or [
        Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).convert("RGB")
    ]
    pixels = transformers.ViTImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    inputs, what = ours.image_processor(files or images), f"{len(files)} photos" if files else "a drawn image"
    if "mae" in name:
        noise = torch.rand(len(images), 196, generator=torch.Generator().manual_seed(0))
        expected, loss = theirs(**pixels, noise=noise), ours.loss(**inputs, noise=noise)
        worst = max(gap(ours(**inputs, mask=expected.mask)[0], expected.logits), gap(loss, expected.loss))
        return worst, True, f"{what}; losses {loss:.6f} and {expected.loss:.6f}"
    large = ours.image_processor(images[:2], size=(256, 320))["image"]
    logits, resized = ours(**inputs)[0], theirs(large, interpolate_pos_encoding=True).logits
    label = ours.config.label_names[logits[0].argmax()]
    return (
        max(gap(logits, theirs(**pixels).logits), gap(ours(large)[0], resized)),
        True,
        f"{what}, also at 256 x 320: {label!r}",
    )


def image_chat(name, options):
    ours, theirs, folder = load(name)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    files = sorted(path for path in Path(options.photos or "").rglob("*.JPEG") if options.photos)[::60][:4]
    images = [str(file) for file in files] or [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).convert("RGB")]
    question = {"type": "text", "text": "Describe what you see in one sentence."}
    # The first image is cut into tiles, as published. The others are one tile each, in a batch of 2, 1 and 0 images.
    gaps, same, replies = [], True, []
    for splits, rows in ((True, [images[:1]]), (False, [images[-2:], images[-3:][:1], []])):
        ours.image_processor = ours.image_processor.with_settings(do_image_splitting=splits)
        processor.image_processor.do_image_splitting, processor.tokenizer.padding_side = splits, "left"
        chats = [
            [{"role": "user", "content": [*({"type": "image", "image": i} for i in row), question]}] for row in rows
        ]
        wanted = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
        inputs = processor.apply_chat_template(chats, add_generation_prompt=True, **wanted)
        ids, real = inputs["input_ids"], inputs["attention_mask"].bool()
        prompts = encode_chats(ours.make_stepper(), chats, GenerationOptions())
        same &= [prompt.ids for prompt in prompts] == [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        tiles = ours.image_processor([image for row in rows for image in row])["image"]
        same &= torch.equal(tiles, inputs["pixel_values"][inputs["pixel_attention_mask"].flatten(2).any(2).bool()])
        gaps.append(gap(ours(ids, attention_mask=real, image=tiles)[0][real], theirs(**inputs).logits[real]))
        answers = theirs.generate(**inputs, max_new_tokens=32, do_sample=False)[:, ids.size(1) :]
        texts = ours.generate(chats, max_new_tokens=32)
        same &= texts == processor.batch_decode(answers, skip_special_tokens=True)
        replies.append(f"{len(tiles)} tiles, {ids.size(1)} tokens: {texts[0]!r}")
    return max(gaps), same, f"ids, pixels and text; {'; '.join(replies)}"


CHECKS = {
    "bert-base-uncased": encoder,
    "roberta-base": encoder,
    "dslim/bert-base-NER": encoder,
    "distilbert/distilbert-base-uncased": encoder,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": encoder,
    "FacebookAI/xlm-roberta-base": encoder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": encoder,
    "facebook/bart-large-mnli": encoder,
    "distilbert/distilbert-base-cased-distilled-squad": answers,
    "sentence-transformers/all-MiniLM-L6-v2": embeddings,
    "facebook/bart-large-cnn": summary,
    "t5-small": encoder_decoder,
    "google/flan-t5-small": encoder_decoder,
    "HuggingFaceTB/SmolLM2-135M-Instruct": decoder,
    "EleutherAI/gpt-neo-125m": decoder,
    "EleutherAI/pythia-70m": decoder_in_fp64,
    "google/vit-base-patch16-224": vision,
    "mae-vit-base": vision,
    "facebook/dinov2-small": image_features,
    "HuggingFaceTB/SmolVLM-256M-Instruct": image_chat,
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(CHECKS)}")
    parser.add_argument("--sst2", help="a TSV file with the columns sentence and label")
    parser.add_argument("--photos", help="a folder with .JPEG files, at any depth")
    options, failed = parser.parse_args(), False
    if unknown := [name for name in options.names if name not in CHECKS]:
        parser.error(f"no check for {unknown[0]}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine("transformers"))
    for name in options.names or CHECKS:
        worst, same, note = CHECKS[name](name, options)
        agrees = same and worst <= TOLERANCE
        failed |= not agrees
        print(f"{'ok  ' if agrees else 'FAIL'} {name}: largest difference {worst:.1e}; {note}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
