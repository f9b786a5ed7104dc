"""Recognising captions that are only a class name in a template."""

import functools
import re
from collections.abc import Sequence

from dali_pipe.sources.class_folders import caption_from_label


def possible_templates(captions: Sequence[str], labels: Sequence[str]) -> frozenset[str]:
    """The templates that turn a sample's labels into its captions. A set's own is one that all its samples share."""
    if not labels or len(captions) != len(labels):
        return frozenset()
    return _fitting(tuple(captions), tuple(labels))


@functools.lru_cache(1 << 15)  # so that the samples of a class share one set
def _fitting(captions: tuple[str, ...], labels: tuple[str, ...]) -> frozenset[str]:
    caption, candidates = captions[0], set()
    for name in {labels[0], caption_from_label("{}", labels[0])}:
        # The name may occur in the template's own words too, as "a" does in "a photo of a a."
        places = [match.span() for match in re.finditer(re.escape(name), caption)][:20]
        candidates |= {f"{caption[:start]}{{}}{caption[end:]}" for start, end in places}
        candidates |= {caption.replace(name, "{}")} if places else set()
    return frozenset(
        template
        for template in candidates
        if all(
            text in (caption_from_label(template, label), template.replace("{}", label))
            for text, label in zip(captions, labels, strict=True)
        )
    )
