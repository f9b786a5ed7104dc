"""Whether two tokenizers, of any of the libraries, give the same ids."""

from typing import Any

from dali_pipe.index.tokens import TokenCodec

_CAPTIONS = [
    "a harbor full of boats",
    "",
    "Two Tennis Courts, seen from above!",
    "a very long caption about fields and roads " * 40,
]
_WORDS_TRIED = 300
CLIP_NAMES = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}  # open_clip's to Transformers'


def _vocabulary(tokenizer: Any) -> dict[str, int]:
    inner = getattr(tokenizer, "tokenizer", tokenizer)  # open_clip's and ours wrap Transformers'
    entries = inner.get_vocab() if hasattr(inner, "get_vocab") else getattr(inner, "encoder", {})
    return {CLIP_NAMES.get(token, token): number for token, number in entries.items()}


def probe_captions(tokenizer: Any) -> list[str]:
    """Ordinary, empty and over-long captions, and one with the last token of the vocabulary, where added ones go."""
    codec = TokenCodec(tokenizer)
    marks = (codec.start_id, codec.end_id, codec.pad_id)
    # open_clip repairs Unicode before it tokenizes, so other tokens would not come through as they are.
    plain = ((number, token) for token, number in _vocabulary(tokenizer).items() if token.isascii())
    last = sorted(entry for entry in plain if entry[0] not in marks)[-1:]
    return _CAPTIONS + [f"a {token} by the sea" for _, token in last]


def tokenizer_difference(ours: Any, theirs: Any) -> str | None:
    """Compares the whole vocabularies, and the ids of captions and of words from all over them."""
    known, exported = _vocabulary(ours), _vocabulary(theirs)
    if odd := known.items() ^ exported.items():
        return f"its vocabulary differs in {len(odd):,} token(s), such as {min(odd)[0]!r}"
    words = sorted(word for token in known if (word := token.removesuffix("</w>")).isascii() and word.isalnum())
    texts = probe_captions(ours) + words[:: len(words) // _WORDS_TRIED + 1]
    for text, expected, ids in zip(texts, *(TokenCodec(each).encode(texts) for each in (ours, theirs)), strict=True):
        if ids != expected:
            return f"it tokenizes {text[:40]!r} differently"
    return None
