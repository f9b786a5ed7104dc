"""Building a user's module, and reading what it says of itself."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.index.tokens import Tokenizer
from trainer.models.open_clip.files import clip_tokenizer
from trainer.settings.own_code import OwnCode

LAYER_METHODS = {"media": "image_layers", "text": "text_layers"}
_WORDS_TRIED = 8000


class OwnModel:
    """Code that may be imported. The module is built once, although its tokenizer is needed before its weights."""

    def __init__(self, code: OwnCode) -> None:
        self.code = code
        self._waiting: nn.Module | None = None

    def __deepcopy__(self, memo: dict) -> "OwnModel":
        return self

    def peek(self) -> Any:
        if self._waiting is None:
            loaded = self.code.load()
            net = loaded if isinstance(loaded, nn.Module) else self.code.make(loaded)
            if not isinstance(net, nn.Module):
                raise InputError(f"--model {self.code}: must give a torch.nn.Module, not {type(net).__name__}")
            for method in ("encode_image(images)", "encode_text(tokens)"):
                if not callable(getattr(net, method.partition("(")[0], None)):
                    raise InputError(f"--model {self.code}: needs a method {method} that gives [batch, width] features")
            self._waiting = net
        return self._waiting

    def take(self) -> Any:
        """A module that nobody else has taken, unless the user gave the instance."""
        net, self._waiting = self.peek(), None
        return net

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        tokenizer = getattr(self.peek(), "tokenizer", None)
        return None if tokenizer is None else _CheckedTokenizer(tokenizer, self.code)

    def require_layers(self, flag: str, towers: Iterable[str] = LAYER_METHODS) -> None:
        methods = [LAYER_METHODS[tower] for tower in towers]
        if not any(hasattr(self.peek(), method) for method in methods):
            raise InputError(
                f"{flag} works on a model's named layers, and {self.code} names none. Add a method "
                f"{' or '.join(f'{method}()' for method in methods)} that lists the blocks from input to output."
            )


class _CheckedTokenizer:
    digests_all_words = False

    def __init__(self, inner: Any, name: str) -> None:
        self._inner, self._name = inner, name
        self.vocab_size, self.decode = getattr(inner, "vocab_size", None), getattr(inner, "decode", None)
        if not callable(inner):
            raise self._wrong()
        # Cached tokens are named by this, so it has to notice an edited vocabulary.
        words = [token[:-4] for token in clip_tokenizer().encoder if token.endswith("</w>") and token[:-4].isalpha()]
        ids = self([" ".join(words[start : start + 4]) for start in range(0, _WORDS_TRIED, 4)])
        if self([""]).shape[1] != ids.shape[1]:
            raise self._wrong()
        self.vocabulary_digest = digest(ids.tolist())

    def __call__(self, texts: list[str]) -> np.ndarray:
        given = self._inner(texts)
        try:
            ids = np.asarray(given)
        except ValueError as error:  # rows of several lengths
            raise self._wrong() from error
        if ids.ndim != 2 or len(ids) != len(texts) or ids.dtype.kind not in "iu":
            raise self._wrong()
        return ids.astype(np.int64)

    def _wrong(self) -> InputError:
        return InputError(
            f"{self._name}: its tokenizer must take a list of texts, and give whole numbers [texts, context], always "
            "padded to the same context"
        )
