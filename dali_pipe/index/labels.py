"""From what each part found of labels to the classes of a set."""

from collections.abc import Sequence

from dali_pipe.index.index_file import Labelling
from dali_pipe.sources.class_lists import read_class_list, read_templates
from dali_pipe.sources.classes import Classes, settle_classes
from dali_pipe.sources.record import Declared, SourceOptions


def classes_of_parts(
    parts: Sequence[Labelling], options: SourceOptions, is_shared: bool, templates: str | Sequence[str] | None = None
) -> Classes:
    declarations = [part.declared for part in parts if any(part.declared[:3])] or [Declared()]
    is_pooled = any(other != declarations[0] for other in declarations)
    declared = Declared() if is_pooled else declarations[0]
    labels = sorted({label for part in parts for label in part.labels})
    listed = read_class_list(options.classes, options.encoding) if options.classes else []
    where = f"--classes {options.classes}" if isinstance(options.classes, str) else "a set's --classes"
    classes = settle_classes(labels, declared, listed, where, is_shared)._replace(is_pooled=is_pooled)
    if options.is_format_1 and classes.are_unnamed:
        classes = classes._replace(words=classes.names)
    return classes._replace(templates=read_templates(templates, options.encoding)) if templates else classes


def words_to_caption_with(
    parts: Sequence[Labelling], options: SourceOptions, is_shared: bool
) -> tuple[tuple[str, str], ...] | None:
    """None if the parts' own guesses were right."""
    if options.is_format_1:
        return None
    words = classes_of_parts(parts, options, is_shared).words_by_label()
    words = {label: text for label, text in words.items() if text or not options.caption_template}
    used = (pair for part in parts for pair in part.captioned_as.items())
    return None if all(words.get(label, was) == was for label, was in used) else tuple(sorted(words.items()))
