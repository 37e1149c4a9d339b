"""Carries a model's companion files from the folder that it was loaded from to every folder that it is saved to.

Companion files are those beside the weights and the config: the tokenizer, the image processor, the generation
settings, the licence and so on. `sat.companions` lists them by kind.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sat.checkpoint.folders import HF_CONFIG, HuggingFaceFolder
from sat.checkpoint.overwriting import own_companions, with_tokens
from sat.companions import GENERATION_CONFIG, TOKENIZER_FILES, companions_in, kind_of
from sat.errors import CheckpointError
from sat.files import read_json, write_json
from sat.images import ImageProcessor
from sat.model.core import HookedModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.provenance import Companions
from sat.tokenization.chat import template_paths
from sat.tokenization.tokenizer import Tokenizer

_MAX_BYTES = 256 << 20
#: Before transformers had `generation_config.json`, `config.json` held these.
_OLD_GENERATION_SETTINGS = """
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id length_penalty max_length max_new_tokens
    min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences repetition_penalty suppress_tokens
    temperature top_k top_p typical_p
""".split()  # noqa: SIM905
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def load(stored: StoredCheckpoint, adapter: Path | None = None) -> Companions:
    """Read a checkpoint's companion files, and build the tokenizer and the image processor from them.

    If the folder `adapter` has files of some kind, such as a tokenizer, they replace the checkpoint's of that kind.
    """
    paths = _paths(stored)
    if adapter is not None and adapter != stored.folder.root:
        own = {name: adapter / name for name in companions_in(adapter)}
        kinds = {kind_of(name) for name in own}
        paths = own | {name: path for name, path in paths.items() if kind_of(name) not in kinds}
    folders = {kind_of(name): path.parent for name, path in paths.items() if "/" not in name}
    tokenizer = Tokenizer.from_folder(folders["tokenizer"]) if "tokenizer" in folders else None
    processor = ImageProcessor.from_folder(folders["processor"]) if "processor" in folders else None
    if tokenizer is not None:  # the tokenizer saves its own files
        templates = template_paths(folders["tokenizer"]).values()
        paths = {name: path for name, path in paths.items() if name not in TOKENIZER_FILES and path not in templates}
    return Companions(_read(stored, paths), tokenizer, processor)


def files_of_checkpoint(stored: StoredCheckpoint) -> dict[str, bytes]:
    """Read all of a checkpoint's companion files as bytes, by name, without building a tokenizer."""
    return _read(stored, _paths(stored))


def files_of_model(model: HookedModel) -> dict[str, bytes]:
    """Return the companion files to save with a model, besides those that its tokenizer and image processor write.

    If the user has replaced one of those two objects, the files that came with the old one are left out.
    """
    companions = model.provenance.companions
    replaced = {
        "tokenizer": model.tokenizer is not companions.tokenizer,
        "processor": model.image_processor is not companions.image_processor,
    }
    return {name: content for name, content in companions.files.items() if not replaced.get(str(kind_of(name)))}


def kinds_of_model(model: HookedModel) -> set[str]:
    """Return the kinds of companion file, such as "tokenizer", that saving this model writes."""
    objects = {"tokenizer": model.tokenizer, "processor": model.image_processor}
    kinds = {kind for kind, value in objects.items() if value is not None}
    return kinds | {str(kind_of(name)) for name in files_of_model(model)}


def write(files: Mapping[str, bytes], config: Mapping[str, Any], stage: Path) -> None:
    """Write companion files into a staged checkpoint, skipping those that are already there.

    The special tokens in `generation_config.json` are updated to those of `config`.
    """
    for name, content in files.items():
        if not (stage / name).exists():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_bytes(content)
    if GENERATION_CONFIG in files:
        settings = read_json(stage / GENERATION_CONFIG)
        if (updated := with_tokens(settings, config)) != settings:
            write_json(updated, stage / GENERATION_CONFIG)
    if (stage / HF_CONFIG).is_file():
        (stage / HF_CONFIG).touch()  # a companion that is newer than this was put there by the user


def _paths(stored: StoredCheckpoint) -> dict[str, Path]:
    root = stored.folder.root
    names = own_companions(stored.folder)
    if stored.multimodal is not None:  # the text model takes no images
        names = [name for name in names if kind_of(name) != "processor"]
    return {name: root / name for name in names}


def _read(stored: StoredCheckpoint, paths: Mapping[str, Path]) -> dict[str, bytes]:
    """Read the files at `paths`. An older Hugging Face model gets a `generation_config.json` made from its config."""
    files = {}
    for name, path in paths.items():
        if path.stat().st_size > _MAX_BYTES:
            raise CheckpointError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, the limit for a file of this kind.")
        files[name] = path.read_bytes()
    if GENERATION_CONFIG in files:
        read_json(paths[GENERATION_CONFIG])  # damage is an error now, and not at the end of a run
    elif isinstance(stored.folder, HuggingFaceFolder):
        config = {key: value for key, value in stored.folder.config.items() if value is not None}
        if settings := {key: config[key] for key in _OLD_GENERATION_SETTINGS if key in config}:
            settings |= {key: config[key] for key in _TOKENS if key in config}
            files[GENERATION_CONFIG] = (json.dumps(settings, indent=2) + "\n").encode()
    return files
