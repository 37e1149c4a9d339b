"""Classes from the names of folders."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sat.data_utils.formats.sources import Source
from sat.data_utils.formats.tables import plain_label
from sat.data_utils.images.sources import Images, open_images, printable
from sat.data_utils.labels import Classes, in_class_order
from sat.data_utils.samples import counted
from sat.errors import DataError, listing

_TRAINING = {"train", "training"}
_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "test", "testing"}


def read_image_classes(sources: Sequence[Source]) -> tuple[str, ...]:
    """The class folders of all the sources: in numeric order if all are integers, and sorted otherwise."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not sources:
        raise DataError("There is no source to read classes from. Give a folder of class folders.")
    names = sorted(name for source in sources for name in _class_folders(open_images(source), ()))
    return in_class_order({name.casefold(): name for name in names})


def distinct_names(names: Sequence[str]) -> list[str]:
    """A model's names, with the class number after any that repeats. ImageNet has two cranes."""
    counts = Counter(name.casefold() for name in names)
    return [name if counts[name.casefold()] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def folder_labels(images: Images, classes: Classes) -> np.ndarray:
    """The class number of each of `images.folders`."""
    places = (printable(f"{images.source}, folder {folder}") for folder in images.folders)
    return np.array(list(map(classes.number, _class_folders(images, classes.names), places)), np.int32)


def _class_folders(images: Images, known: Sequence[str]) -> list[str]:
    source, folders = images.source, images.folders
    if folders == ("",):
        raise DataError(
            printable(f"{source} has no class folders. Put each image in a folder named after its class, ")
            + "as in photos/cat/1.jpg, and give the folder above them."
        )
    if "" in folders:  # the root's own images come first
        loose = counted(int((images.folder_of == 0).sum()), "image")
        raise DataError(
            printable(f"{source} has {loose} beside its class folders, such as {images.name(0)}. ")
            + "Move each into the folder of its class, or out of the data."
        )
    keys = {folder.casefold() for folder in folders}
    # "train" is also a fine class, beside "car" and "ship".
    are_splits = keys <= _TRAINING | _HELD_OUT or (keys & _TRAINING and keys & _HELD_OUT)
    if are_splits and not keys <= {name.casefold() for name in known}:
        example = min(folders, key=lambda folder: (folder.casefold() not in _TRAINING, folder))
        raise DataError(
            printable(f"{source} holds the folders {listing(folders)}, which are parts of a data set, not classes. ")
            + printable(f"Name one of them, such as {os.path.join(source, example)}.")
        )
    return [printable(plain_label(folder)) for folder in folders]
