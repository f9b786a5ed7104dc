"""Which classes compete in a set, in which order, and under which words. No selection changes that."""

from collections.abc import Sequence
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.sources.class_lists import Listed
from dali_pipe.sources.class_names import (
    NUMBER,
    SYNSET,
    are_of_imagenet,
    distinct_labels,
    imagenet_templates,
    words_for,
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


def settle_classes(labels: Sequence[str], declared: Declared, listed: Sequence[Listed], where: str) -> Classes:
    """`labels` are the whole set's, sorted. `listed` are the user's classes, if any, and `where` names their file."""
    known = distinct_labels(declared.names)
    known += sorted({*labels} - {*known})
    is_imagenet = are_of_imagenet(known)
    if listed:
        is_imagenet |= len(listed) == 1000 and are_of_imagenet([entry.ids[-1] if entry.ids else "" for entry in listed])
        names = distinct_labels([entry.name for entry in listed])
        words = [words_for(entry.name) for entry in listed]
        columns = _columns(known, listed, bool(declared.names) or all(map(SYNSET.fullmatch, known)), where)
    else:
        by_label = words_of_labels({*known}) | declared.words_by_label()
        names, words, columns = (
            known,
            [by_label[label] for label in known],
            {label: at for at, label in enumerate(known)},
        )
    templates = tuple(declared.templates) or (imagenet_templates() if is_imagenet else ())
    column_of = {label: columns[label] for label in labels if label in columns}
    return Classes(tuple(names), tuple(words), column_of, templates, declared.is_multilabel)


def _spelling(label: str) -> str:
    return str(int(label.removesuffix(".0"))) if NUMBER.fullmatch(label) else label.replace("_", " ").casefold()


def _columns(labels: Sequence[str], listed: Sequence[Listed], have_an_order: bool, where: str) -> dict[str, int]:
    """By id or name; failing that by number, or by the order that the set gives its labels."""
    exact = {entry.name: at for at, entry in reversed(list(enumerate(listed)))}
    exact |= {text: at for at, entry in enumerate(listed) for text in (entry.label, *entry.ids)}
    loose = {_spelling(text): at for text, at in exact.items()}
    words = words_of_labels({*labels})
    tried = {
        label: (exact.get(label), loose.get(_spelling(label)), loose.get(_spelling(words[label]))) for label in labels
    }
    by_name = {label: next(at for at in ats if at is not None) for label, ats in tried.items() if {*ats} - {None}}
    if labels and all(map(NUMBER.fullmatch, labels)):
        numbers = {label: number for label in labels if (number := int(_spelling(label))) >= 0}  # -1 is no label
        ids = [int(text) for entry in listed for text in entry.ids if text.isdecimal()]
        if ids:
            _refuse_a_shift(set(numbers.values()), set(ids), where)
        elif not numbers.keys() <= by_name.keys():
            first = _first_number(set(numbers.values()), len(listed), where)
            return {label: number - first for label, number in numbers.items()}
    # Other words for the same classes, unless those that were recognised show another order.
    if have_an_order and len(labels) == len(listed) and not any(entry.ids for entry in listed):
        moved = [at for at, label in enumerate(labels) if by_name.get(label, at) != at]
        if all(words[labels[at]] == listed[at].name for at in moved):
            return {label: at for at, label in enumerate(labels)}
    return by_name


def _first_number(numbers: set[int], count: int, where: str) -> int:
    lowest, highest = min(numbers), max(numbers)
    if highest >= count + bool(lowest):
        raise InputError(f"{where}: names {count:,} classes, but the labels go from {lowest} to {highest}")
    if lowest and highest < count:
        raise InputError(
            f"{where}: the labels go from {lowest} to {highest}, so it is not known whether its {count:,} classes "
            "count from 0 or from 1. Put each one's number before its name."
        )
    return min(lowest, 1)


def _refuse_a_shift(numbers: set[int], ids: set[int], where: str) -> None:
    if not numbers <= ids and any({number + shift for number in numbers} <= ids for shift in (1, -1)):
        raise InputError(
            f"{where}: counts its classes from {min(ids)}, and the labels go from {min(numbers)} to {max(numbers)}. "
            "Give a list without numbers, in the labels' order."
        )
