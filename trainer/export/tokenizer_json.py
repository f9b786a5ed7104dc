"""A model's tokenizer as one file of the tokenizers library, for a server that has no Transformers."""

import re
import string
from pathlib import Path
from typing import Any

from dali_pipe.index.tokens import TokenCodec
from trainer.export.to_transformers import converted_clip_tokenizer
from trainer.runtime.extras import import_extra

FILE = "tokenizer.json"


def _converted_siglip(source: Any, library: Any) -> Any:
    """Transformers has SigLIP's only on SentencePiece, with its cleaning of text written in Python."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(source.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    tokenizer = library.Tokenizer(library.models.Unigram(pieces, source.unk_token_id, model.trainer_spec.byte_fallback))
    steps = library.normalizers
    spaces = steps.Replace(library.Regex(r"\s+"), " ")
    characters = model.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = steps.Sequence(
        [
            *([steps.Lowercase()] if source.do_lower_case else []),
            steps.Replace(library.Regex(f"[{re.escape(string.punctuation)}]"), ""),
            spaces,
            *([steps.Precompiled(characters), spaces] if characters else []),
            steps.Strip(),
        ]
    )
    tokenizer.add_special_tokens(list(source.added_tokens_decoder.values()))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace()
    tokenizer.post_processor = library.processors.TemplateProcessing(
        f"$A {source.eos_token}", special_tokens=[(source.eos_token, source.eos_token_id)]
    )
    return tokenizer


def write_tokenizer(codec: TokenCodec, folder: Path) -> None:
    """It pads and truncates. Of a tokenizer that has no such form, nothing is written."""
    library = import_extra("tokenizers", "transformers")
    source = getattr(codec.tokenizer, "tokenizer", None) or converted_clip_tokenizer(codec.context_length)
    if hasattr(source, "backend_tokenizer"):
        tokenizer = library.Tokenizer.from_str(source.backend_tokenizer.to_str())
    elif type(source).__name__ == "SiglipTokenizer":
        tokenizer = _converted_siglip(source, library)
    else:
        return
    tokenizer.enable_truncation(codec.context_length)
    tokenizer.enable_padding(
        pad_id=codec.pad_id, pad_token=tokenizer.id_to_token(codec.pad_id), length=codec.context_length
    )
    tokenizer.save(str(folder / FILE))
