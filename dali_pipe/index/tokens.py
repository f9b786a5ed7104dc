"""What the index needs to know about a tokenizer, learned by calling it."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.index.clip_bpe import clip_bpe, is_clips_own

# Any callable from a list of texts to padded ids [texts, context], such as open_clip.get_tokenizer(name).
Tokenizer = Callable[[list[str]], Any]

_PROBES = ["", "a", "A photo of 2 Cafés, naïve &amp; <b>bold</b>!? 猫 🙂", "The quick brown zebra's  x_y. " * 200]
_CLIP_VOCABULARY = 49408
# In characters for each token of the context. Ordinary text has four or five to a token.
_LONGEST_WORD, _LONGEST_CAPTION = 16, 64


class TokenCodec:
    """Turns captions into ids without their padding."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        rows = np.asarray(tokenizer(_PROBES))
        self.context_length = int(rows.shape[1])
        self.pad_id = int(rows[0, -1])
        self.vocab_size: int | None = getattr(tokenizer, "vocab_size", None)
        self.start_id = int(rows[1, 0]) if rows[1, 0] == rows[2, 0] else None
        self.end_id = int(rows[3, -1])
        self.fingerprint = digest(rows.tolist(), self.vocab_size, getattr(tokenizer, "vocabulary_digest", ""))
        # Whether the fingerprint tells all: it has the vocabulary, or this is CLIP's own, whose merges fix the rest.
        is_clips = self.vocab_size == _CLIP_VOCABULARY and hasattr(tokenizer, "bpe_ranks")
        self.is_identified = is_clips or (
            hasattr(tokenizer, "vocabulary_digest") and getattr(tokenizer, "digests_all_words", True)
        )
        self.is_quick = is_clips and is_clips_own(tokenizer)
        unknown = getattr(getattr(tokenizer, "tokenizer", tokenizer), "unk_token_id", None)
        self.unknown_id: int | None = None if unknown in (self.pad_id, self.end_id) else unknown

    def is_unreadable(self, ids: Sequence[int]) -> bool:
        """Whether the tokenizer knows too little of this caption to tell it from others."""
        return 3 * sum(token == self.unknown_id for token in ids) > max(1, len(ids) - 1 - (self.start_id is not None))

    def encode(self, captions: list[str]) -> list[list[int]]:
        if not captions:
            return []
        rows = np.asarray(self.tokenizer(list(map(self._bounded, captions))))
        # Count from the right: CLIP's padding id is also a real token.
        real = rows != self.pad_id
        lengths = np.where(real.any(axis=1), self.context_length - real[:, ::-1].argmax(axis=1), 0)
        if self.end_id == self.pad_id:
            lengths = np.minimum(lengths + 1, self.context_length)
        return [row[:length] for row, length in zip(rows.tolist(), lengths.tolist(), strict=True)]

    def encode_many(self, captions: list[str]) -> list[list[int]]:
        """The same, where it pays to set up a quicker way."""
        if not self.is_quick:
            return self.encode(captions)
        is_short = max(map(len, captions), default=0) <= _LONGEST_WORD * (length := self.context_length)
        encoded = map(clip_bpe(self.tokenizer).encode, captions if is_short else map(self._bounded, captions))
        return [ids if len(ids) <= length else [*ids[: length - 1], self.end_id] for ids in encoded]

    def _bounded(self, caption: str) -> str:
        """Drop what lies far beyond the context, since BPE's time grows faster than the length of a word."""
        context = max(self.context_length, 64)
        if len(caption) <= _LONGEST_WORD * context:
            return caption
        kept, room = [], _LONGEST_CAPTION * context
        for run in re.finditer(r"\S+|\s+", caption):
            kept.append(run[0][: min(room, _LONGEST_WORD * context)])
            room -= len(kept[-1])
            if not room:
                break
        return "".join(kept)

    def count_cut(self, full_captions: list[str]) -> int:
        """How many of these captions, which fill the context, lost tokens to it."""
        if not full_captions or "context_length" not in inspect.signature(self.tokenizer).parameters:
            return len(full_captions)
        if self.is_quick:  # an end token that was typed just there hides the cut, as it does below
            encoded = map(clip_bpe(self.tokenizer).encode, map(self._bounded, full_captions))
            return sum(ids[self.context_length - 1] != self.end_id for ids in encoded)
        wider: Any = self.tokenizer
        rows = np.asarray(wider(list(map(self._bounded, full_captions)), context_length=self.context_length + 1))
        return int((rows[:, -2] != self.end_id).sum())

    def adopt(self, stored: Sequence[int], where: str) -> list[int]:
        """Check ids that a file brought along against this tokenizer, and drop their padding."""
        ids = list(stored)
        if min(ids) < 0 or max(ids) >= (self.vocab_size or 1 << 31):
            problem = f"hold id {min(ids) if min(ids) < 0 else max(ids)}, outside the vocabulary of {self.vocab_size}"
        elif self.start_id is not None and ids[0] != self.start_id:
            problem = f"start with {ids[0]}, not with the start token {self.start_id}"
        elif self.end_id not in ids:
            problem = f"lack the end token {self.end_id}"
        elif set(ids[(length := ids.index(self.end_id) + 1) :]) - {self.pad_id}:
            problem = f"have ids other than the padding {self.pad_id} after the end token"
        else:
            return [*ids[: min(length, self.context_length) - 1], self.end_id]
        raise InputError(f"{where}: the stored tokens {problem}. They do not come from this model's tokenizer.")

    def decode(self, ids: list[int]) -> str:
        decode = getattr(self.tokenizer, "decode", None)
        return decode(ids[self.start_id is not None : -1]).strip() if decode else " ".join(map(str, ids))
