"""Labels from the names of folders, on a disk or inside an archive."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable

from dali_pipe.sources.class_names import words_of_labels
from dali_pipe.sources.record import AUDIO_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.splits import is_mixed, split_of_media

CLASS_TEMPLATE = "a photo of a {}."
AUDIO_CLASS_TEMPLATE = "This is a sound of {}."
_CONTAINER = re.compile(r"(jpeg)?images?|imgs?|photos|pictures|data|audio|wavs?|clips|files", re.IGNORECASE)


def classes_of(scan: Scan, names: Iterable[str]) -> dict[str, str]:
    """The class of each folder that holds some of these files. Containers and splits are no classes."""
    folders = set(map(posixpath.dirname, names))
    classes = {}
    for folder in folders:
        *above, last = folder.split("/")
        classes[folder] = above[-1] if above and last.lower() == "images" else last
    splits = {split for name in classes.values() if (split := split_of_media(name))}
    is_alone = len(set(classes.values())) == 1
    classes = {
        folder: name
        for folder, name in classes.items()
        if name
        and not (_CONTAINER.fullmatch(name) and (is_alone or name.lower() == "images"))
        and not (is_mixed(splits) and split_of_media(name))
    }
    classes = classes if scan.options.is_format_1 else _nested(classes) or classes
    scan.class_words = words_of_labels({*classes.values()})
    return classes


def _nested(classes: dict[str, str]) -> dict[str, str]:
    """SUN397 has a/abbey and c/church/indoor. In an even tree, as photo/dog and art/dog, the last name counts."""
    paths = {
        folder: [step for step in folder.split("/") if not (_CONTAINER.fullmatch(step) or split_of_media(step))]
        for folder in classes
    }
    shared = len(os.path.commonprefix([steps[:-1] for steps in paths.values()]))  # type: ignore[arg-type]
    paths = {folder: steps[shared:] for folder, steps in paths.items()}
    if all(len(steps) > 1 and steps[0] == steps[1][0] for steps in paths.values()):  # sorted under their initials
        return {folder: " ".join(steps[1:]) for folder, steps in paths.items()}
    distinct = {tuple(steps) for steps in paths.values() if steps}
    last_names = Counter(steps[-1] for steps in distinct if len(steps) > 1)
    shallow = {steps[0] for steps in distinct if len(steps) == 1}
    is_uneven = shallow and shallow.isdisjoint(last_names) and max(last_names.values(), default=0) > 1
    return {folder: " ".join(steps) or classes[folder] for folder, steps in paths.items()} if is_uneven else {}


def label_by_folder(scan: Scan, sample: Sample, name: str, classes: dict[str, str]) -> None:
    if label := classes.get(posixpath.dirname(name)):
        sample.labels = [label]
        if scan.options.caption_template is None:
            template = AUDIO_CLASS_TEMPLATE if suffix(name) in AUDIO_SUFFIXES else CLASS_TEMPLATE
            sample.captions = scan.captions_from(template, sample.labels)
