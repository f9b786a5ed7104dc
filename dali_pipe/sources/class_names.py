"""The words that a label stands for, where no list says."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence

SYNSET = re.compile(r"n\d{8}")
NUMBER = re.compile(r"-?\d{1,18}(?:\.0)?")
_NUMBERED = re.compile(r"(\d{1,6} *[-._)]|0\d{1,5} ) *(\d?[^\W\d].*)")  # 001 - Dog bark, 001.Black_footed_Albatross
_REPEAT = re.compile(r" #\d+$")


@functools.cache
def imagenet() -> dict[str, str]:
    """Each synset of ImageNet-1k, in its order, with the name that published zero-shot scores use."""
    import open_clip
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), open_clip.IMAGENET_CLASSNAMES, strict=True))


def are_of_imagenet(labels: Collection[str]) -> bool:
    return bool(labels) and all(map(SYNSET.fullmatch, labels)) and {*labels} <= imagenet().keys()


def imagenet_templates() -> tuple[str, ...]:
    import open_clip

    return tuple(template("{}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES)


@functools.cache
def _wordnet() -> dict[str, str]:
    from timm.data import ImageNetInfo

    descriptions = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
    return {synset: synonyms.split(",")[0] for synset, synonyms in descriptions.items()} | imagenet()


def distinct_labels(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes named 'missile'. The second is labelled 'missile #2'."""
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        seen[name] += 1
        labels.append(f"{name} #{seen[name]}" if seen[name] > 1 else name)
    return labels


def words_for(label: str) -> str:
    if synset := SYNSET.match(label):  # Stanford Dogs adds the name: n02085620-Chihuahua
        label = label[synset.end() :].lstrip("-_ ") or _wordnet().get(label, label)
    if re.match(r"/\w/", label):  # Places365's and SUN397's lists: /c/church/indoor
        label = label[3:].replace("/", " ")
    return label.replace("_", " ")


def are_imagenets_synonyms(names: Sequence[str]) -> bool:
    """As Hugging Face lists its classes: 'tench, Tinca tinca' and so on."""
    if len(names) != 1000 or not names[0].startswith("tench"):
        return False
    return sum(name.split(",")[0] == usual for name, usual in zip(names, imagenet().values(), strict=True)) > 500


def words_of_labels(labels: Collection[str]) -> dict[str, str]:
    """Empty words, if the labels are only numbers or unknown synsets."""
    words = {label: words_for(bare if (bare := _REPEAT.sub("", label)) in labels else label) for label in labels}
    if all(NUMBER.fullmatch(word) or SYNSET.fullmatch(word) for word in words.values()):
        return dict.fromkeys(labels, "")
    numbered = [match for label in labels if (match := _NUMBERED.fullmatch(label))]
    if len({match[1] for match in numbered}) == len(labels) > 1 < len({match[2] for match in numbered}):
        return {match[0]: words_for(match[2]) for match in numbered}
    return words
