"""Recognising captions that are only a class name in a template."""

import functools
import re
from collections.abc import Mapping, Sequence


def possible_templates(captions: Sequence[str], labels: Sequence[str], words: Mapping[str, str]) -> frozenset[str]:
    """The templates that turn a sample's labels into its captions. A set's own is one that all its samples share."""
    if not labels or len(captions) != len(labels):
        return frozenset()
    return _fitting(tuple(captions), tuple((label, words.get(label) or label) for label in labels))


@functools.lru_cache(1 << 15)  # so that the samples of a class share one set
def _fitting(captions: tuple[str, ...], labels: tuple[tuple[str, str], ...]) -> frozenset[str]:
    caption, candidates = captions[0], set()
    for name in {*labels[0]}:
        # The name may occur in the template's own words too, as "a" does in "a photo of a a."
        places = [match.span() for match in re.finditer(re.escape(name), caption)][:20]
        candidates |= {f"{caption[:start]}{{}}{caption[end:]}" for start, end in places}
        candidates |= {caption.replace(name, "{}")} if places else set()
    return frozenset(
        template
        for template in candidates
        if all(
            text in (template.replace("{}", name) for name in names)
            for text, names in zip(captions, labels, strict=True)
        )
    )
