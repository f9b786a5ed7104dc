"""Labels from the names of folders, on a disk or inside an archive."""

import posixpath
import re
from collections.abc import Iterable

from dali_pipe.sources.record import AUDIO_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.splits import is_mixed, split_of_media

CLASS_TEMPLATE = "a photo of a {}."
AUDIO_CLASS_TEMPLATE = "This is a sound of {}."
_CONTAINER = re.compile(r"(jpeg)?images?|imgs?|photos|pictures|data|audio|wavs?|clips|files", re.IGNORECASE)


def caption_from_label(template: str, label: str) -> str:
    return template.replace("{}", label.replace("_", " "))


def classes_of(names: Iterable[str]) -> dict[str, str]:
    """The class of each folder that holds some of these files. Containers and splits are no classes."""
    folders = set(map(posixpath.dirname, names))
    classes = {}
    for folder in folders:
        *above, last = folder.split("/")
        classes[folder] = above[-1] if above and last.lower() == "images" else last
    splits = {split for name in classes.values() if (split := split_of_media(name))}
    is_alone = len(set(classes.values())) == 1
    return {
        folder: name
        for folder, name in classes.items()
        if name
        and not (_CONTAINER.fullmatch(name) and (is_alone or name.lower() == "images"))
        and not (is_mixed(splits) and split_of_media(name))
    }


def label_by_folder(scan: Scan, sample: Sample, name: str, classes: dict[str, str]) -> None:
    if label := classes.get(posixpath.dirname(name)):
        sample.labels = [label]
        if scan.options.caption_template is None:
            template = AUDIO_CLASS_TEMPLATE if suffix(name) in AUDIO_SUFFIXES else CLASS_TEMPLATE
            sample.captions = [caption_from_label(template, label)]
