"""Datasets of the Hugging Face hub: downloading one by name, and choosing the data files in a folder of one."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, DataError, did_you_mean, listing, warn
from sat.files import read_json
from sat.resources.hub import describe_error

PREFIX = "hf:"
_PART = r"\w[\w.-]*"
#: What the name of a dataset on the hub looks like.
NAME = re.compile(rf"{_PART}/{_PART}")
_SOURCE = re.compile(
    rf"{PREFIX}(?P<name>{NAME.pattern})(/(?P<config>[^:@]+))?(:(?P<split>[^@]+))?(@(?P<revision>{_PART}(/{_PART})*))?"
)
_FIRST_WITHOUT_SCRIPTS = 4  # earlier versions of `datasets` can run a repository's code
#: The words by which the hub tells a file's split, and the split that each means.
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_STATE, _INFO, _DICT = "state.json", "dataset_info.json", "dataset_dict.json"


# By name


@functools.cache  # a run opens a source once for each part of `split`, and they must all see the same rows
def load(source: str) -> tuple[Any, list[Path]]:
    """Download `hf:ORG/NAME[/CONFIG][:SPLIT][@REVISION]`, or find it in the cache of `datasets`.

    Returns the `Dataset`, and the Arrow files that hold exactly its rows. A slice such as `train[:100]` has none.
    """
    parts = _SOURCE.fullmatch(source)
    if parts is None:
        raise DataError(
            f"{source!r} should be {PREFIX}ORG/NAME, then /CONFIG, :SPLIT and @REVISION where they are needed, "
            f"as in {PREFIX}nyu-mll/glue/sst2:train."
        )
    name, split = parts["name"], parts["split"]
    if os.path.exists(name):  # `datasets` would read it in place of the hub's
        raise DataError(f"{source} is also a path here. Give {name} to read that, or start from another folder.")
    datasets = _import_datasets(source)
    try:
        dataset = datasets.load_dataset(name, parts["config"], split=split, revision=parts["revision"])
    except Exception as error:  # its errors have no common base class
        hint = "A configuration is named as in hf:ORG/NAME/CONFIG:SPLIT, and a private or gated dataset needs HF_TOKEN."
        raise DataError(f"Cannot load {source}: {describe_error(error, lines=2)}. {hint}") from None
    if split is None:
        if len(dataset) > 1:
            example = f"{source.partition('@')[0]}:{'train' if 'train' in dataset else next(iter(dataset))}"
            raise DataError(f"{source} has the splits {listing(map(str, dataset))}. Name one, as in {example}")
        [dataset] = dataset.values()
    elif not re.fullmatch(_PART, split):
        return dataset, []
    return dataset, [Path(file["filename"]) for file in dataset.cache_files]


def _import_datasets(source: str) -> Any:
    fix = "Install it with: pip install 'sat-transformers[datasets]'"
    try:
        import datasets
    except ImportError:
        raise DataError(f"{source} needs the datasets library. {fix}") from None
    version = getattr(datasets, "__version__", "0")  # a folder named datasets imports too
    if int(version.partition(".")[0]) < _FIRST_WITHOUT_SCRIPTS:
        raise DataError(f"{source} needs version {_FIRST_WITHOUT_SCRIPTS} or later of the datasets library. {fix}")
    return datasets


# In a folder


def saved_files(folder: Path) -> list[Path] | None:
    """Return the data files of a folder that `save_to_disk` wrote, or None for any other folder.

    Only those that its state lists count, because `map` and `shuffle` leave Arrow files of their own beside them.
    """
    if (folder / _DICT).is_file():
        splits = sorted(child for child in folder.iterdir() if (child / _STATE).is_file())
        if len(splits) != 1:
            example = folder / "train" if folder / "train" in splits or not splits else splits[0]
            found = listing(split.name for split in splits)
            raise DataError(f"{folder} holds the splits {found}, which must not be mixed. Name one, as in {example}")
        return saved_files(splits[0])
    if not is_saved_metadata(folder / _STATE):
        return None
    try:
        names = [str(file["filename"]) for file in read_json(folder / _STATE)["_data_files"]]
    except (CheckpointError, KeyError, TypeError):
        raise DataError(f"{folder / _STATE} does not list the dataset's files. Save the dataset again.") from None
    present = os.listdir(folder)
    for name in names:
        if name not in present:
            raise DataError(f"{folder} lacks {name!r}, which {_STATE} lists. Copy it.{did_you_mean(name, present)}")
    return [folder / name for name in names]


def is_saved_metadata(path: Path) -> bool:
    """Return whether a file is one that the `datasets` library keeps beside a saved dataset's own rows."""
    if path.name in (_STATE, _INFO) or path.match("cache-*.arrow"):
        return path.with_name(_STATE).is_file() and path.with_name(_INFO).is_file()
    return path.name == _DICT


def is_repository(folder: Path) -> bool:
    """Return whether a folder is a copy of a hub repository, or lies directly in one, as its `data` folder does."""
    for place in (folder, folder.absolute().parent):
        attributes = place / ".gitattributes"
        if attributes.is_file() and b"*.parquet filter=lfs" in attributes.read_bytes():
            return True
    return False


def check_one_split(source: Path, root: Path, files: list[Path], is_strict: bool) -> None:
    """Raise, or without `is_strict` warn, if the names of the files below `root` put them in different splits."""
    examples: dict[str, Path] = {}
    for file in files:
        words = re.split(r"[\W\d_]+", os.path.relpath(file, root).lower())
        split = next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)
        if split is not None:
            examples.setdefault(split, file)
    if len(examples) < 2:
        return
    first = examples.get("train") or next(iter(examples.values()))
    pattern = first.with_name(re.sub(r"\d+(-of-\d+.*(?=\.))?", "*", first.name))
    message = (
        f"{source} holds files of different splits: {listing(examples.values())}. "
        f"Name the files of one, as in '{pattern}', or list several as separate sources."
    )
    if is_strict:
        raise DataError(message)
    warn(f"{message} They are read as one set.")
