"""Refusing captions in a language that the tokenizer does not know."""

import logging
from collections import Counter
from collections.abc import Sequence

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.tokens import TokenCodec

log = logging.getLogger("daliclip")
_SAMPLES_SEEN = 10_000
_ADVICE = "Choose a model whose text encoder knows this language"


def check_captions_are_known(dataset: Dataset, codec: TokenCodec) -> None:
    if codec.unknown_id is None:
        return
    counts, unreadable, examples = Counter[int](), Counter[int](), {}
    for part, entry in dataset.spread(_SAMPLES_SEEN):
        for at in range(entry.caption_count):
            counts[part.source] += 1
            if codec.is_unreadable(entry.tokens(at).tolist()):
                unreadable[part.source] += 1
                examples[part.source] = entry, at
    for source, (entry, at) in examples.items():
        share, example = unreadable[source] / counts[source], "".join(entry.texts().captions[at : at + 1])[:40]
        finding = (
            f"{dataset.sources[source]}: {share:.0%} of its captions are mostly unknown tokens, such as {example!r}"
        )
        if share > 0.5:
            raise InputError(f"{finding}. {_ADVICE}, or leave them out with --where.")
        log.info(finding)


def encode_known(texts: Sequence[str], codec: TokenCodec, names: Sequence[str] = ()) -> list[list[int]]:
    """For queries and prompts. Of prompts, the classes' `names` are judged, since a template's words are known."""
    encoded = codec.encode(list(texts))
    judged = zip(names, codec.encode(list(names)), strict=True) if names else zip(texts, encoded, strict=True)
    unreadable = [text for text, ids in judged if codec.unknown_id is not None and codec.is_unreadable(ids)]
    if 2 * len(unreadable) > len(names or texts):
        raise InputError(f"{unreadable[0][:40]!r} is mostly unknown tokens to this model. {_ADVICE}.")
    return encoded
