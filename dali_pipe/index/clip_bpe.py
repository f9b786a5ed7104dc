"""The ids of open_clip's own tokenizer, several times as fast, for indexing."""

import functools
import itertools
from typing import Any

_MOST_WORDS = 1 << 19


class ClipBpe(dict[str, tuple[int, ...]]):
    """The ids of each word that it has met. CLIP's pattern never reaches across a space."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers.models import BPE

        self._tokenizer, self._start, self._end = tokenizer, tokenizer.sot_token_id, tokenizer.eot_token_id
        self._merge = BPE(tokenizer.encoder, list(tokenizer.bpe_ranks), end_of_word_suffix="</w>").tokenize
        self._specials = {tokenizer.decoder[number]: number for number in tokenizer.all_special_ids}

    def __missing__(self, word: str) -> tuple[int, ...]:
        if len(self) > _MOST_WORDS:
            self.clear()
        pieces = self._tokenizer.pat.findall(word)
        if pieces != [word]:
            ids = tuple([number for piece in pieces for number in self[piece]])
        else:
            ids = self._of_piece(word)
        self[word] = ids
        return ids

    def _of_piece(self, piece: str) -> tuple[int, ...]:
        if piece in self._specials:
            return (self._specials[piece],)
        if not (piece.isascii() and piece.isprintable()):
            piece = piece.encode().decode("latin-1").translate(self._tokenizer.byte_encoder)
        return tuple([token.id for token in self._merge(piece)])

    def encode(self, caption: str) -> list[int]:
        """With the start and the end token, and uncut."""
        is_clean = caption.isascii() and caption.isprintable() and "&" not in caption  # ftfy would leave it as it is
        words = (caption.lower() if is_clean else self._tokenizer.clean_fn(caption)).split()
        return [self._start, *itertools.chain.from_iterable(map(self.__getitem__, words)), self._end]


def is_clips_own(tokenizer: Any) -> bool:
    """Not a subclass of it, nor one that cleans or cuts in another way."""
    kind = type(tokenizer)
    is_open_clips = kind.__name__ == "SimpleTokenizer" and kind.__module__.startswith("open_clip")
    return is_open_clips and not tokenizer.reduction_fn and tokenizer.clean_fn.__name__ == "_clean_lower"


clip_bpe = functools.lru_cache(4)(ClipBpe)
