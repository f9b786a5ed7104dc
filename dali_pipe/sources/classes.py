"""Which classes compete in a set, in which order, and under which words. No selection changes that."""

from collections.abc import Sequence
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.sources.class_lists import Listed
from dali_pipe.sources.class_names import (
    NUMBER,
    SYNSET,
    are_imagenets_synonyms,
    are_of_imagenet,
    distinct_labels,
    imagenet,
    imagenet_templates,
    words_of_labels,
)
from dali_pipe.sources.record import Declared


class Classes(NamedTuple):
    names: tuple[str, ...]  # for people, and each once
    words: tuple[str, ...]  # for prompts; empty strings if only numbers are known
    column_of: dict[str, int]  # for each of the data's labels that is among the classes
    templates: tuple[str, ...] = ()  # empty for the usual prompt
    is_multilabel: bool = False  # then a sample without a label is known to show none of the classes
    is_pooled: bool = False  # whether they come from sets that each have a list of their own

    @property
    def are_unnamed(self) -> bool:
        return bool(self.words) and not any(self.words)

    def words_by_label(self) -> dict[str, str]:
        return {label: self.words[column] for label, column in self.column_of.items()}


def ask_for_names(source: str, classes: Classes) -> InputError:
    return InputError(
        f"{source}: its labels are numbers or codes ({', '.join(classes.names[:3])}), which make no prompts. Give "
        "--classes a file with their names, or `--classes imagenet`."
    )


def settle_classes(
    labels: Sequence[str], declared: Declared, listed: Sequence[Listed], where: str, is_shared: bool = False
) -> Classes:
    """`labels` are the whole set's, sorted. `listed` are the user's classes, if any, and `where` names their file.

    A list that `is_shared` with other sets is only for those of them that it names, or that have no names.
    """
    known = distinct_labels(declared.names)
    known += sorted({*labels} - {*known})
    words = words_of_labels({*known}) | declared.words_by_label()
    if not declared.words and are_imagenets_synonyms(declared.names):
        words |= dict(zip(known, imagenet().values(), strict=False))
    is_imagenet = are_of_imagenet(known) or (not declared.words and are_imagenets_synonyms(declared.names))
    are_synsets, columns = all(map(SYNSET.fullmatch, known)), {}
    if listed:
        have_an_order = are_synsets or (bool(declared.names) and not is_shared)
        columns = _columns({label: words[label] for label in known}, listed, have_an_order, where)
    if listed and not (is_shared and any(words.values()) and 2 * len(columns) <= len(known)):
        is_imagenet |= len(listed) == 1000 and are_of_imagenet([(of.name, *of.ids)[-1] for of in listed])
        names, in_order = distinct_labels([entry.name for entry in listed]), _words_of_list(listed)
    else:
        names, in_order = known, [words[label] for label in known]
        columns = {label: at for at, label in enumerate(known)}
    templates = tuple(declared.templates) or (imagenet_templates() if is_imagenet else ())
    column_of = {label: columns[label] for label in labels if label in columns}
    return Classes(tuple(names), tuple(in_order), column_of, templates, declared.is_multilabel)


def _words_of_list(listed: Sequence[Listed]) -> list[str]:
    words = words_of_labels({entry.name for entry in listed})
    return [words[entry.name] or entry.name for entry in listed]  # digits may be named by their numbers


def _spelling(label: str) -> str:
    return str(int(label.removesuffix(".0"))) if NUMBER.fullmatch(label) else label.replace("_", " ").casefold()


def _columns(words: dict[str, str], listed: Sequence[Listed], have_an_order: bool, where: str) -> dict[str, int]:
    """`words` are by label. By id or name; failing that by number, or by the order that the set gives its labels."""
    spellings = reversed(list(enumerate(zip(listed, _words_of_list(listed), strict=True))))
    exact = {text: at for at, (entry, in_words) in spellings for text in (in_words, entry.name)}
    exact |= {text: at for at, entry in enumerate(listed) for text in (entry.label, *entry.ids)}
    loose = {_spelling(text): at for text, at in exact.items()}
    tried = {of: (exact.get(of), loose.get(_spelling(of)), loose.get(_spelling(words[of]))) for of in words}
    by_name = {label: next(at for at in ats if at is not None) for label, ats in tried.items() if {*ats} - {None}}
    ids = {int(text): at for at, entry in enumerate(listed) for text in entry.ids if text.isdecimal()}
    if words and all(map(NUMBER.fullmatch, words)):
        numbers = {label: number for label in words if (number := int(_spelling(label))) >= 0}  # -1 is no label
        if ids:
            _refuse_a_shift(set(numbers.values()), set(ids), where)
        elif not numbers.keys() <= by_name.keys():
            first = _first_number(set(numbers.values()), listed, where)
            return {label: number - first for label, number in numbers.items()}
        return by_name
    if not have_an_order or len(words) != len(listed) or len({*by_name.values()}) == len(words):
        return by_name
    # Other words for the same classes, unless those that were recognised show another order.
    order = [ids[number] for number in sorted(ids)] if len(ids) == len(listed) else range(len(listed))
    in_order = dict(zip(words, order, strict=True))
    if (moved := [label for label in by_name if by_name[label] != in_order[label]]) and 5 * len(moved) > len(by_name):
        raise InputError(
            f"{where}: is not in the set's order (see {moved[0]!r}), and has other names than its labels. Give a JSON "
            "object from the labels to the names."
        )
    return in_order


def _first_number(numbers: set[int], listed: Sequence[Listed], where: str) -> int:
    lowest, highest, count = min(numbers), max(numbers), len(listed)
    if highest >= count + bool(lowest):
        raise InputError(f"{where}: names {count:,} classes, but the labels go from {lowest} to {highest}")
    # With one name too many, the first may be a header or a background.
    if (lowest and highest < count) or len(numbers) == highest + 1 == count - 1:
        raise InputError(
            f"{where}: the labels go from {lowest} to {highest}, so it is not known whether its {count:,} classes "
            f"count from 0 or from 1, and which label {listed[0].name[:40]!r} has. Number them in the file."
        )
    return min(lowest, 1)


def _refuse_a_shift(numbers: set[int], ids: set[int], where: str) -> None:
    if not numbers <= ids and any({number + shift for number in numbers} <= ids for shift in (1, -1)):
        raise InputError(
            f"{where}: counts its classes from {min(ids)}, and the labels go from {min(numbers)} to {max(numbers)}. "
            "Give a list without numbers, in the labels' order."
        )
